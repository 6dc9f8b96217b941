//! Does the I/O for going to sleep and for waking. A sleeping control plane's pods are stopped, and the gateway, which
//! is the proxy that control planes share, can hold a client's connection until they have started again.

use std::time::{Duration, Instant};

use super::{await_stopped, waiting};
use crate::{
    api::matryoshka::{ControlPlaneState, SleepStage},
    controllers::control_plane::{Scope, access::Access, probe, refresh, wake_limiter::WakePermit},
    lifecycle::{
        Observed, Progress,
        sleep::{Sleep, SleepTask},
    },
    render::control_plane::Plan,
    runtime::{ReconcileResult, Report},
};

/// The time that every gateway replica needs to start holding connections, and to report a connection that began just
/// before.
const GATEWAY_DELAY: Duration = Duration::from_secs(2);
/// How long a waking control plane may keep its permit, so that one that can't start doesn't block the others.
const PERMIT_TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct SleepMemory {
    /// Since when the Service has told the gateway to hold connections.
    holding_since: Option<Instant>,
    permit: Option<WakePermit>,
}

impl SleepMemory {
    /// Drops the timer and the wake permit if the current stage doesn't need them, or if the permit has expired.
    pub fn retain_for(&mut self, sleep: Option<&Sleep>, seen: &Observed, report: &mut Report<ControlPlaneState>) {
        if sleep.is_none_or(|sleep| sleep.stage != SleepStage::Holding) {
            self.holding_since = None;
        }
        let time_left = sleep.and_then(|sleep| match sleep.stage {
            SleepStage::Asleep => Some(PERMIT_TIME_LIMIT),
            SleepStage::Starting => PERMIT_TIME_LIMIT.checked_sub(seen.now.duration_since(sleep.since).unsigned_abs()),
            _ => None,
        });
        match time_left {
            Some(left) if self.permit.is_some() && !seen.is_suspended => report.requeue_after(left),
            _ => self.permit = None,
        }
    }

    /// Lets another control plane wake. One whose reconcile fails must not hold up the others.
    pub fn release_wake_permit(&mut self) {
        self.permit = None;
    }
}

pub async fn run(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    access: &Access,
    seen: &Observed,
    task: SleepTask,
) -> ReconcileResult<Progress> {
    let memory = &mut scope.memory.sleep;
    match task {
        SleepTask::CheckNodes => {
            let tenant = probe::operator_client(plan, &access.endpoint, scope.ctx).await?;
            Ok(match async { tenant?.nodes("Status").await }.await {
                Ok(nodes) => match nodes.iter().find(|(_, status)| status.starts_with("Ready")) {
                    Some((node, _)) => Progress::Failed(format!(
                        "the tenant's Node {node:?} is Ready and needs its API server. Stop the nodes, or run \
                             `matryoshka sleep` with --until-woken"
                    )),
                    None => Progress::Done(()),
                },
                Err(error) => Progress::Failed(format!("the operator can't list the tenant's nodes: {error}")),
            })
        }
        SleepTask::AwaitGateway => {
            let waited = memory.holding_since.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = GATEWAY_DELAY.checked_sub(waited) else { return Ok(Progress::Done(())) };
            scope.report.requeue_after(left);
            waiting("waiting for the gateway to hold connections")
        }
        // A managed etcd stops next, so the pods needn't get their grace period. A shared or external one stays up.
        SleepTask::StopComponents => await_stopped(scope, plan, seen, plan.record.datastore.is_managed()).await,
        SleepTask::AwaitWakePermit => {
            let permit = memory.permit.get_or_insert_with(|| scope.controller.wakes.enqueue(scope.ctx.notifier()));
            if permit.is_granted() {
                Ok(Progress::Done(()))
            } else {
                waiting("waiting for other control planes to wake")
            }
        }
        SleepTask::ReleaseLeases => {
            scope.report.requeue_after(Duration::from_millis(100));
            let since = plan.record.sleep.as_ref().map_or(seen.now, |sleep| sleep.since);
            let tenant = probe::operator_client(plan, &access.endpoint, scope.ctx).await?;
            let released = async { refresh::release_leases(&tenant?, plan, since).await }.await;
            Ok(released.map_err(|error| error.problem()).into())
        }
    }
}
