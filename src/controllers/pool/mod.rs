//! Reconciles a NodeDeployment, also called a pool. Its workers are cloud machines or SSH hosts.

mod cloud;
mod hosts;

use std::sync::Arc;

use kube::{ResourceExt, api::ApiResource};

use super::host_caches::HostCaches;
use crate::{
    api::{
        matryoshka::{NodeDeployment, NodeDeploymentState, SSHHost},
        problem::Problem,
    },
    runtime::{Cache, Controller, ReconcileContext, ReconcileResult, Report, Runtime},
};

pub struct Pools {
    caches: Arc<HostCaches>,
    inventory: Arc<Cache<hosts::CachedHost>>,
}

impl Pools {
    pub async fn start(runtime: &Arc<Runtime>, caches: Arc<HostCaches>) -> Arc<Self> {
        Arc::new(Self { caches, inventory: Cache::whole(runtime, ApiResource::erase::<SSHHost>(&())).await })
    }
}

impl Controller<NodeDeployment> for Pools {
    type Details = NodeDeploymentState;
    type Memory = hosts::FailureTimers;

    const FINALIZER: Option<&'static str> = Some("matryoshka.onmetal.de/workers");

    fn is_suspended(_: &NodeDeployment) -> bool {
        false
    }

    async fn reconcile(
        &self,
        pool: &NodeDeployment,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeDeploymentState>,
        timers: &mut hosts::FailureTimers,
    ) -> ReconcileResult<String> {
        let provider = &pool.spec.template.cloud;
        report.details.provider = Some(provider.clouds.keys().next().map_or("hosts".into(), String::clone));
        report.details.replicas.get_or_insert(0);
        match &provider.hosts {
            Some(hosts) => self.reconcile_hosts(pool, hosts, ctx, report, timers).await,
            None => cloud::reconcile(&self.caches, pool, ctx, report).await,
        }
    }

    async fn finalize(
        &self,
        pool: &NodeDeployment,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeDeploymentState>,
        _: &mut hosts::FailureTimers,
    ) -> ReconcileResult<()> {
        match pool.spec.template.cloud.hosts {
            // `kubectl delete --cascade=orphan` sets this finalizer, and asks to keep the workers.
            _ if pool.finalizers().iter().any(|finalizer| finalizer == "orphan") => Ok(()),
            Some(_) => self.remove_hosts(ctx).await,
            None => cloud::remove(&self.caches, pool, ctx, report).await,
        }
    }

    fn summarize(report: &mut Report<NodeDeploymentState>, problem: Option<&Problem>) {
        let unfinished = problem.or(report.unfinished.as_ref()).cloned();
        report.outcome("UpToDate", &unfinished.map_or(Ok("Every worker matches the spec".into()), Err));
    }
}
