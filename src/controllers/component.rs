//! Keeps the Deployment of a KubeAPIServer, KubeControllerManager or KubeScheduler, and says how it fares.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::apps::v1::Deployment;

use super::{
    network_policies::NetworkPolicies,
    observed::{
        PodState, diagnose,
        rollout::{self, Rollout},
    },
};
use crate::{
    api::{matryoshka::Replicas, problem::Reason},
    render::{
        CHECKSUM_ANNOTATION, Settings,
        component::{Component, Plan, configuration_sources},
    },
    runtime::{Cache, ConditionStatus, Controller, ReconcileContext, ReconcileError, ReconcileResult, Report},
};

pub struct Components {
    pub deployments: Arc<Cache<Rollout>>,
    pub pods: Arc<Cache<PodState>>,
    pub network_policies: Arc<NetworkPolicies>,
    pub settings: Settings,
}

/// Secrets change in bursts, as at a renewal, and each change would start pods that the next one stops.
#[derive(Default)]
pub struct Burst {
    checksum: Option<String>,
    pauses: u8,
}

impl Burst {
    const PAUSE: Duration = Duration::from_millis(1500);
    const MOST_PAUSES: u8 = 5;

    /// Ends the pass after a pause, if what the pods read has changed since the last.
    async fn sit_out(&mut self, deployment: &Deployment, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let annotations =
            deployment.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref());
        let checksum = annotations.and_then(|all| all.get(CHECKSUM_ANNOTATION)).cloned().unwrap_or_default();
        if self.checksum.replace(checksum.clone()).is_none_or(|earlier| earlier == checksum)
            || self.pauses == Self::MOST_PAUSES
        {
            self.pauses = 0;
            return Ok(());
        }
        self.pauses += 1;
        ctx.release_permit();
        tokio::time::sleep(Self::PAUSE).await;
        Err(ReconcileError::Conflict)
    }
}

impl Components {
    async fn build(
        &self,
        component: &impl Component,
        ctx: &mut ReconcileContext,
        report: &mut Report<Replicas>,
    ) -> ReconcileResult<Deployment> {
        let files = ctx.files(configuration_sources(component)).await?;
        let plan = Plan::with_files(component, &self.settings, &files)?;
        report.ignored.clone_from(&plan.ignored);
        report.details.selector = Some(plan.selector.clone());
        self.network_policies.limit_egress(ctx).await?;
        let digests = ctx.digests(plan.sources()).await?;
        Ok(plan.finish(&digests)?)
    }
}

impl<C: Component + Sync> Controller<C> for Components {
    type Details = Replicas;
    type Memory = Burst;

    const IS_FIRST_STATUS_AWAITED: bool = false;

    fn is_suspended(component: &C) -> bool {
        component.common().suspend
    }

    async fn reconcile(
        &self,
        component: &C,
        ctx: &mut ReconcileContext,
        report: &mut Report<Replicas>,
        burst: &mut Burst,
    ) -> ReconcileResult<String> {
        let existing = ctx.cached(&self.deployments, &component.deployment_name());
        let built = self.build(component, ctx, report).await;
        if let Ok(deployment) = &built {
            burst.sit_out(deployment, ctx).await?;
        }
        let failure = if built.is_err() {
            (ConditionStatus::True, "BuildError")
        } else {
            (ConditionStatus::Unknown, "ApplyError")
        };
        let is_frozen = self.settings.must_leave(&component.common().provenance);
        let applied = match built {
            Ok(deployment) => rollout::ensure(&self.deployments, &deployment, is_frozen, ctx).await,
            Err(halt) => Err(halt),
        };

        // What is running is reported also when it can't be changed.
        let (written, problem) = match applied {
            Ok(written) => (Some(written), None),
            Err(ReconcileError::Problem(problem)) => (None, Some(problem)),
            Err(ReconcileError::Conflict) => return Err(ReconcileError::Conflict),
        };
        let rollout = written.or(existing).filter(|rollout| ctx.owns(&rollout.ownership));
        rollout::mirror(rollout.as_deref(), report);
        if let Some(problem) = problem {
            report.condition("DeploymentFailure", failure.0, failure.1, &problem.message);
            return Err(problem.into());
        }
        report.condition("DeploymentFailure", ConditionStatus::False, "Applied", "The Deployment is as the spec asks");

        let progress = rollout.ok_or(ReconcileError::Conflict)?.judge(component.common().replicas);
        if progress.as_ref().is_err_and(|problem| problem.reason == Reason::RollingOut) {
            let pods = ctx.group(&self.pods, &component.app_label());
            diagnose(&pods, ctx, report).await?;
        }
        Ok(progress?)
    }
}
