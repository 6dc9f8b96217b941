//! Keeps the Deployment of a KubeAPIServer, KubeControllerManager or KubeScheduler, and says how it fares.

mod pods;
mod rollout;

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Pod},
    jiff::{SignedDuration, Timestamp},
};
use kube::api::ApiResource;
use pods::PodState;
use rollout::Rollout;

use crate::{
    api::{
        matryoshka::Replicas,
        problem::{Problem, Reason},
    },
    render::{
        Settings,
        component::{Component, Plan},
        inputs::SourceKind,
        names::APP_LABEL,
    },
    runtime::{Cache, Controller, Halt, Lifetime, Pass, Report, Runtime, Truth, watch_sources},
};

/// A pod that shows no fault gets this long before we look for the cause in its events.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);

pub struct Components {
    deployments: Arc<Cache<Rollout>>,
    pods: Arc<Cache<PodState>>,
    settings: Settings,
}

impl Components {
    pub async fn start(runtime: &Arc<Runtime>, settings: Settings) -> Arc<Self> {
        watch_sources(runtime, SourceKind::ConfigMap).await;
        Arc::new(Self {
            deployments: Cache::labelled(runtime, ApiResource::erase::<Deployment>(&()), APP_LABEL).await,
            pods: Cache::labelled(runtime, ApiResource::erase::<Pod>(&()), APP_LABEL).await,
            settings,
        })
    }

    async fn build(
        &self,
        component: &impl Component,
        pass: &mut Pass,
        report: &mut Report<Replicas>,
    ) -> Result<Deployment, Halt> {
        let plan = Plan::new(component, &self.settings)?;
        report.ignored.clone_from(&plan.ignored);
        report.details.selector = Some(plan.selector.clone());
        let digests = pass.digests(plan.sources()).await?;
        Ok(plan.finish(&digests)?)
    }

    /// Why a rollout that hasn't finished is held up, if its pods tell.
    async fn diagnose(&self, app: &str, pass: &mut Pass, report: &mut Report<Replicas>) -> Result<(), Halt> {
        let pods = pass.group(&self.pods, app);
        let mut unready: Vec<_> = pods.iter().filter_map(|pod| pod.unready.as_ref()).collect();
        unready.sort_by_key(|pod| std::cmp::Reverse(pod.created));
        if let Some(problem) = unready.iter().find_map(|pod| pod.problem.clone()) {
            return Err(problem.into());
        }
        let Some(pod) = unready.first() else { return Ok(()) };
        let remaining = PATIENCE - Timestamp::now().duration_since(pod.since);
        if let Ok(remaining) = Duration::try_from(remaining) {
            report.look_again_in = Some(remaining);
            return Ok(());
        }
        report.look_again_in = Some(PATIENCE.unsigned_abs());
        let cause = pass.last_warning(&pod.uid).await?.unwrap_or("its log may say why".into());
        Err(Problem::new(Reason::PodNotReady, format!("pod {} is not ready: {cause}", pod.name)).into())
    }
}

impl<C: Component + Sync> Controller<C> for Components {
    type Details = Replicas;

    fn is_suspended(component: &C) -> bool {
        component.common().suspend
    }

    async fn reconcile(&self, component: &C, pass: &mut Pass, report: &mut Report<Replicas>) -> Result<String, Halt> {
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
            self.diagnose(&component.app_label(), pass, report).await?;
        }
        Ok(progress?)
    }
}
