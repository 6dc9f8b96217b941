//! Ensures the Deployment of a KubeAPIServer, KubeControllerManager or KubeScheduler, and reports its rollout.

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
    runtime::{
        Cache, ConditionStatus, Controller, ReconcileContext, ReconcileError, ReconcileResult, Report, catch_problem,
    },
};

/// The controller for all three kinds.
pub struct Components {
    pub deployments: Arc<Cache<Rollout>>,
    pub pods: Arc<Cache<PodState>>,
    pub network_policies: Arc<NetworkPolicies>,
    pub settings: Settings,
}

/// Delays a rollout until the pods' Secrets and ConfigMaps have stopped changing. Secrets change in bursts, for example
/// at a renewal, and each change would start pods that the next change stops.
#[derive(Default)]
pub struct InputDebounce {
    checksum: Option<String>,
    /// How many reconciles in a row have been delayed.
    delays: u8,
}

impl InputDebounce {
    const DELAY: Duration = Duration::from_millis(1500);
    const MAX_DELAYS: u8 = 5;

    /// If the inputs' checksum differs from that of the last reconcile, sleeps and then returns `Conflict`. The inputs
    /// may have changed again during the sleep, so the next reconcile must read them before anything is written.
    async fn retry_if_inputs_changed(
        &mut self,
        deployment: &Deployment,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let annotations =
            deployment.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref());
        let checksum =
            annotations.and_then(|annotations| annotations.get(CHECKSUM_ANNOTATION)).cloned().unwrap_or_default();
        if self.checksum.replace(checksum.clone()).is_none_or(|earlier| earlier == checksum)
            || self.delays == Self::MAX_DELAYS
        {
            self.delays = 0;
            return Ok(());
        }
        self.delays += 1;
        ctx.release_concurrency_permit();
        tokio::time::sleep(Self::DELAY).await;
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
        Ok(plan.render(&digests)?)
    }
}

impl<C: Component + Sync> Controller<C> for Components {
    type Details = Replicas;
    type Memory = InputDebounce;

    const IS_FIRST_STATUS_AWAITED: bool = false;

    fn is_suspended(component: &C) -> bool {
        component.common().suspend
    }

    async fn reconcile(
        &self,
        component: &C,
        ctx: &mut ReconcileContext,
        report: &mut Report<Replicas>,
        debounce: &mut InputDebounce,
    ) -> ReconcileResult<String> {
        let existing = ctx.cached(&self.deployments, &component.deployment_name());
        let built = self.build(component, ctx, report).await;
        if let Ok(deployment) = &built {
            debounce.retry_if_inputs_changed(deployment, ctx).await?;
        }
        // What the condition DeploymentFailure says if the build or the apply fails.
        let (status, reason) = if built.is_err() {
            (ConditionStatus::True, "BuildError")
        } else {
            (ConditionStatus::Unknown, "ApplyError")
        };
        // If another operator release rendered this resource, its pod template stays until its ControlPlane is updated.
        let keeps_template = self.settings.keeps_template(&component.common().provenance);
        let applied = match built {
            Ok(deployment) => rollout::ensure(&self.deployments, &deployment, keeps_template, ctx).await,
            Err(error) => Err(error),
        };

        // The status reports the existing Deployment even if the apply has failed.
        let applied = catch_problem(applied)?;
        let rollout = applied.clone().ok().or(existing).filter(|rollout| ctx.owns(&rollout.ownership));
        rollout::mirror(rollout.as_deref(), report);
        if let Err(problem) = applied {
            report.condition("DeploymentFailure", status, reason, &problem.message);
            return Err(problem.into());
        }
        report.condition("DeploymentFailure", ConditionStatus::False, "Applied", "The Deployment matches the spec");

        let progress = rollout.ok_or(ReconcileError::Conflict)?.judge(component.common().replicas);
        if progress.as_ref().is_err_and(|problem| problem.reason == Reason::RollingOut) {
            let pods = ctx.group(&self.pods, &component.app_label());
            diagnose(&pods, ctx, report).await?;
        }
        Ok(progress?)
    }
}
