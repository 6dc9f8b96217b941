//! Keeps the controller of a tenant's sites running beside its API server.

use super::{ControlPlanes, Outcome};
use crate::{
    api::{
        matryoshka::ControlPlaneState,
        problem::{Problem, Reason},
    },
    controllers::observed::{diagnose, rollout},
    render::control_plane::Plan,
    runtime::{Halt, Lifetime, Pass, Report},
};

impl ControlPlanes {
    /// None if the add-on is off.
    pub(super) async fn keep_sites(
        &self,
        plan: &Plan<'_>,
        is_serving: bool,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
    ) -> Result<Option<Outcome>, Halt> {
        let (name, kubeconfigs) = (&plan.parts.sites, &self.kinds.kubeconfigs);
        if !plan.has_sites() {
            if pass.cached(kubeconfigs, name).is_some_and(|child| pass.owns(&child.claim)) {
                pass.prune(&self.common.deployments, name).await?;
                pass.prune_secret(&plan.secret("sites")).await?;
                pass.prune(kubeconfigs, name).await?;
            }
            return Ok(None);
        }
        let keep = async {
            pass.ensure(kubeconfigs, &plan.sites_kubeconfig(), Lifetime::Owned).await?;
            let digests = pass.digests([plan.sites_source()?].into()).await?;
            if digests.0.is_empty() || !is_serving {
                return Err(Problem::new(Reason::RollingOut, "waiting for the API server").into());
            }
            let wanted = plan.sites_deployment(&digests)?;
            let rollout = rollout::keep(&self.common.deployments, &wanted, plan.is_frozen, pass).await?;
            diagnose(&pass.group(&self.common.pods, &plan.sites_app()), pass, report).await?;
            Ok(rollout.judge(1)?)
        };
        match keep.await {
            Ok(message) => Ok(Some(Ok(message))),
            Err(Halt::Problem(problem)) => Ok(Some(Err(problem))),
            Err(Halt::Outdated) => Err(Halt::Outdated),
        }
    }
}
