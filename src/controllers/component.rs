//! Ensures the Deployment of a KubeAPIServer, KubeControllerManager or KubeScheduler, and reports its rollout.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::PodSpec},
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    network_policies::NetworkPolicies,
    observed::{
        PodState, diagnose,
        rollout::{self, Rollout},
    },
    placement::{Attempts, Placement, Spread, Trial, Trials},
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
    pub trials: Trials,
    pub network_policies: Arc<NetworkPolicies>,
    pub settings: Settings,
}

#[derive(Default)]
pub struct Memory {
    debounce: InputDebounce,
    /// This is None while no replicas share a node.
    moves: Option<Attempts>,
}

/// Delays a rollout until the pods' Secrets and ConfigMaps have stopped changing. Secrets change in bursts, for example
/// at a renewal, and each change would start pods that the next change stops.
#[derive(Default)]
struct InputDebounce {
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

    fn placement_trial(&self, component: &impl Component) -> Trial<'_> {
        self.trials.of(&component.namespace().unwrap_or_default(), &component.deployment_name(), &component.app_label())
    }

    /// Evicts a pod that shares its node with another replica, once a different node can take it. `template` is None
    /// while no pod may move, as during a rollout.
    async fn ensure_spread(
        &self,
        component: &impl Component,
        template: Option<PodSpec>,
        ctx: &mut ReconcileContext,
        report: &mut Report<Replicas>,
        attempts: &mut Option<Attempts>,
    ) -> ReconcileResult<()> {
        let trial = self.placement_trial(component);
        let Some(template) = template else { return trial.clear(ctx).await.map(drop) };
        let mut pods = ctx.group(&self.pods, &component.app_label());
        // The scheduler counts a pod that is stopping, and would keep the new one away from its node.
        let stopping_until = pods.iter().filter_map(|pod| pod.deleted_at).find(|end| Timestamp::now() < *end);
        stopping_until.into_iter().for_each(|end| report.requeue_at(end));
        pods.retain(|pod| !pod.is_gone);
        let is_settled = stopping_until.is_none() && pods.iter().all(|pod| pod.is_ready());
        let nodes = pods.iter().enumerate().filter_map(|(index, pod)| Some((index, pod.node.as_deref()?)));
        let spread = if is_settled { Spread::of(&Placement::new(nodes), None) } else { Spread::Unsettled };
        let Some((wanted, attempts)) = trial.due_move(spread, attempts, ctx, report).await? else { return Ok(()) };
        let (pod, earlier_obstacle) = (&pods[wanted.index], attempts.obstacle.clone());
        trial.evict_if_fits(pod, template, &wanted, attempts, ctx, report).await?;
        if let Some(obstacle) = attempts.obstacle.as_ref().filter(|_| attempts.obstacle != earlier_obstacle) {
            let sharing = format!("Pod {} shares a node with another replica", pod.name);
            let message = format!("{sharing}. The operator would move it, but {obstacle}");
            ctx.event("Normal", "ReplicasShareNode", &message).await;
        }
        Ok(())
    }
}

impl<C: Component + Sync> Controller<C> for Components {
    type Details = Replicas;
    type Memory = Memory;

    const IS_FIRST_STATUS_AWAITED: bool = false;

    fn is_suspended(component: &C) -> bool {
        component.common().suspend
    }

    async fn reconcile(
        &self,
        component: &C,
        ctx: &mut ReconcileContext,
        report: &mut Report<Replicas>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        if C::ALL_REPLICAS_SERVE {
            self.placement_trial(component).expire(ctx, report).await?;
        }
        let existing = ctx.cached(&self.deployments, &component.deployment_name());
        let built = self.build(component, ctx, report).await;
        if let Ok(deployment) = &built {
            memory.debounce.retry_if_inputs_changed(deployment, ctx).await?;
        }
        // What the condition DeploymentFailure says if the build or the apply fails.
        let (status, reason) = if built.is_err() {
            (ConditionStatus::True, "BuildError")
        } else {
            (ConditionStatus::Unknown, "ApplyError")
        };
        // If another operator release rendered this resource, its pod template stays until its ControlPlane is updated.
        let keeps_template = self.settings.keeps_template(&component.common().provenance);
        let (applied, template) = match built {
            Ok(deployment) => (
                rollout::ensure(&self.deployments, &deployment, keeps_template, ctx).await,
                deployment.spec.and_then(|spec| spec.template.spec).filter(|_| !keeps_template),
            ),
            Err(error) => (Err(error), None),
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

        let (rollout, app) = (rollout.ok_or(ReconcileError::Conflict)?, component.app_label());
        rollout::delete_stale_replica_sets(&component.deployment_name(), &rollout, &app, &self.pods, ctx).await?;
        let progress = rollout.judge(component.common().replicas);
        if C::ALL_REPLICAS_SERVE && component.common().replicas > 1 && ctx.suspended_by.is_none() {
            let template = template.filter(|_| progress.is_ok());
            self.ensure_spread(component, template, ctx, report, &mut memory.moves).await?;
        }
        if progress.as_ref().is_err_and(|problem| problem.reason == Reason::RollingOut) {
            diagnose(&ctx.group(&self.pods, &app), ctx, report).await?;
        }
        Ok(progress?)
    }
}
