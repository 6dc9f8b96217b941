//! The Kubeconfig controller, which writes the kubeconfig's Secret.

use kube::ResourceExt;

use crate::{
    api::matryoshka::{Kubeconfig, WrittenSecret},
    render::{inputs::Source, kubeconfig::Plan},
    runtime::{Controller, INHERITED_SUSPENSION, Lifetime, Ownership, ReconcileContext, ReconcileResult, Report},
};

pub struct Kubeconfigs;

/// The result of the last check, so that a reconcile triggered by the operator's own write reads no Secrets.
pub struct Checked {
    generation: Option<i64>,
    /// The Secrets' revision before they were read.
    revision: u64,
    /// The resource version of the Secret, if the check wrote it.
    written: Option<u64>,
}

impl Controller<Kubeconfig> for Kubeconfigs {
    type Details = WrittenSecret;
    type Memory = Option<Checked>;

    fn is_suspended(kubeconfig: &Kubeconfig) -> bool {
        kubeconfig.spec.suspend
    }

    async fn reconcile(
        &self,
        kubeconfig: &Kubeconfig,
        ctx: &mut ReconcileContext,
        report: &mut Report<WrittenSecret>,
        checked: &mut Option<Checked>,
    ) -> ReconcileResult<String> {
        let name = &kubeconfig.spec.secret_name;
        let generation = kubeconfig.metadata.generation;
        let plan = Plan::new(kubeconfig)?;
        let names: Vec<String> = plan.sources().iter().map(Source::name).chain([&**name]).map(String::from).collect();
        if checked.as_ref().is_none_or(|last| {
            last.generation != generation || ctx.secrets_revision(names.iter(), last.written.as_slice()) > last.revision
        }) {
            let revision = ctx.secrets_revision(names.iter(), &[]);
            let inputs = ctx.files(plan.sources()).await?;
            let secret = plan.render(&inputs)?;
            let existing = ctx.secret(name).await?.map(|existing| Ownership::new(&existing.metadata));
            let written = match &existing {
                // A suspended ControlPlane still renews its certificates, and its kubeconfigs must follow them.
                Some(existing) if kubeconfig.annotations().contains_key(INHERITED_SUSPENSION) => {
                    ctx.renew_secret(&secret, existing).await?
                }
                existing => ctx.apply_secret(&secret, existing.as_ref(), Lifetime::Owned).await?,
            };
            *checked = Some(Checked { generation, revision, written });
        }
        if let Some(earlier) = report.details.secret_name.as_ref().filter(|earlier| *earlier != name) {
            ctx.prune_secret(earlier).await?;
        }
        report.details.secret_name = Some(name.clone());
        Ok(format!("Secret {name:?} is up to date"))
    }
}
