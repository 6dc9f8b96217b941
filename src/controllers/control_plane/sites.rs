//! Keeps the controller of a tenant's sites running beside its API server.

use super::{ControlPlanes, Outcome};
use crate::{
    api::{
        matryoshka::ControlPlaneState,
        problem::{Problem, Reason},
    },
    controllers::observed::{diagnose, rollout},
    render::control_plane::Plan,
    runtime::{Lifetime, ReconcileContext, ReconcileResult, Report, catch_problem},
};

impl ControlPlanes {
    /// None if the add-on is off.
    pub(super) async fn keep_sites(
        &self,
        plan: &Plan<'_>,
        is_serving: bool,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Option<Outcome>> {
        let (name, kubeconfigs) = (&plan.children.sites, &self.kinds.kubeconfigs);
        if !plan.has_sites() {
            if ctx.cached(kubeconfigs, name).is_some_and(|child| ctx.owns(&child.ownership)) {
                ctx.prune(&self.caches.deployments, name).await?;
                ctx.prune_secret(&plan.secret("sites")).await?;
                ctx.prune(kubeconfigs, name).await?;
            }
            return Ok(None);
        }
        let keep = async {
            ctx.ensure(kubeconfigs, &plan.sites_kubeconfig(), Lifetime::Owned).await?;
            let digests = ctx.digests([plan.sites_source()?].into()).await?;
            if digests.0.is_empty() || !is_serving {
                return Err(Problem::new(Reason::RollingOut, "waiting for the API server").into());
            }
            let wanted = plan.sites_deployment(&digests)?;
            let rollout = rollout::ensure(&self.caches.deployments, &wanted, plan.is_frozen, ctx).await?;
            diagnose(&ctx.group(&self.caches.pods, &plan.sites_app()), ctx, report).await?;
            Ok(rollout.judge(1)?)
        };
        catch_problem(keep.await).map(Some)
    }
}
