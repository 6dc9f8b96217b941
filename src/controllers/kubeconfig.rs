//! Keeps a Kubeconfig's Secret written.

use crate::{
    api::matryoshka::{Kubeconfig, WrittenSecret},
    render::kubeconfig::Plan,
    runtime::{Claim, Controller, Halt, Lifetime, Pass, Report},
};

pub struct Kubeconfigs;

impl Controller<Kubeconfig> for Kubeconfigs {
    type Details = WrittenSecret;
    type Memory = ();

    fn is_suspended(kubeconfig: &Kubeconfig) -> bool {
        kubeconfig.spec.suspend
    }

    async fn reconcile(
        &self,
        kubeconfig: &Kubeconfig,
        pass: &mut Pass,
        report: &mut Report<WrittenSecret>,
        (): &mut (),
    ) -> Result<String, Halt> {
        let name = &kubeconfig.spec.secret_name;
        let plan = Plan::new(kubeconfig)?;
        let inputs = pass.files(plan.sources()).await?;
        let secret = plan.finish(&inputs)?;
        let existing = pass.secret(name).await?.map(|existing| Claim::new(&existing.metadata));
        pass.apply(&secret, existing.as_ref(), Lifetime::Owned).await?;
        if let Some(earlier) = report.details.secret_name.as_ref().filter(|earlier| *earlier != name) {
            pass.prune_secret(earlier).await?;
        }
        report.details.secret_name = Some(name.clone());
        Ok(format!("Secret {name:?} is up to date"))
    }
}
