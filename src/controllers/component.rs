//! Keeps the Deployment of a KubeAPIServer, KubeControllerManager or KubeScheduler, and says how it fares.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::Deployment;

use super::fence::Fence;
use super::observed::{
    PodState, diagnose,
    rollout::{self, Rollout},
};
use crate::{
    api::{matryoshka::Replicas, problem::Reason},
    render::{
        Settings,
        component::{Component, Plan},
    },
    runtime::{Cache, Controller, Halt, Lifetime, Pass, Report, Truth},
};

pub struct Components {
    pub deployments: Arc<Cache<Rollout>>,
    pub pods: Arc<Cache<PodState>>,
    pub fence: Arc<Fence>,
    pub settings: Settings,
}

impl Components {
    async fn build(
        &self,
        component: &impl Component,
        pass: &mut Pass,
        report: &mut Report<Replicas>,
    ) -> Result<Deployment, Halt> {
        let plan = Plan::new(component, &self.settings)?;
        report.ignored.clone_from(&plan.ignored);
        report.details.selector = Some(plan.selector.clone());
        self.fence.limit_egress(pass).await?;
        let digests = pass.digests(plan.sources()).await?;
        Ok(plan.finish(&digests)?)
    }
}

impl<C: Component + Sync> Controller<C> for Components {
    type Details = Replicas;
    type Memory = ();

    fn is_suspended(component: &C) -> bool {
        component.common().suspend
    }

    async fn reconcile(
        &self,
        component: &C,
        pass: &mut Pass,
        report: &mut Report<Replicas>,
        (): &mut (),
    ) -> Result<String, Halt> {
        let existing = pass.get(&self.deployments, &component.deployment_name()).await?;
        let built = self.build(component, pass, report).await;
        let failure = if built.is_err() { (Truth::True, "BuildError") } else { (Truth::Unknown, "ApplyError") };
        let applied = match built {
            Ok(deployment) => pass.apply(&deployment, existing.as_ref().map(|each| &each.claim), Lifetime::Owned).await,
            Err(halt) => Err(halt),
        };

        // What is running is reported also when it can't be changed.
        let (written, problem) = match applied {
            Ok(written) => (written.map(|object| self.deployments.written(object)), None),
            Err(Halt::Problem(problem)) => (None, Some(problem)),
            Err(Halt::Outdated) => return Err(Halt::Outdated),
        };
        let rollout = written.or(existing).filter(|rollout| pass.owns(&rollout.claim));
        rollout::mirror(rollout.as_deref(), report);
        if let Some(problem) = problem {
            report.condition("DeploymentFailure", failure.0, failure.1, &problem.message);
            return Err(problem.into());
        }
        report.condition("DeploymentFailure", Truth::False, "Applied", "The Deployment is as the spec asks");

        let progress = rollout.ok_or(Halt::Outdated)?.judge(component.common().replicas);
        if progress.as_ref().is_err_and(|problem| problem.reason == Reason::RollingOut) {
            let pods = pass.group(&self.pods, &component.app_label());
            diagnose(&pods, pass, report).await?;
        }
        Ok(progress?)
    }
}
