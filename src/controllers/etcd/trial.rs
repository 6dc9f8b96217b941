//! Tests a new pod template in a trial pod before etcd's only member restarts. That restart stops the cluster, so the
//! template must first be known to start.

use k8s_openapi::jiff::SignedDuration;

use super::{Etcds, Observed, storage};
use crate::{
    api::{
        matryoshka::EtcdState,
        names,
        problem::{Problem, Reason},
    },
    controllers::{jobs::JobSlot, observed::last_error},
    etcd::{Cluster, Step},
    render::etcd::Plan,
    runtime::{ReconcileContext, ReconcileResult, Report, catch_problem},
    util::time::later,
};

impl Etcds {
    /// Returns a problem while the step must wait for the trial.
    pub(super) async fn try_template(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        cluster: &Cluster,
        step: Step,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        let slot = JobSlot { caches: &self.caches, app: names::app_label("Trial", &plan.name) };
        let ordinal = match step {
            Step::Restart(ordinal) if cluster.is_alone(ordinal) => ordinal,
            _ => return slot.clear(ctx).await.map(drop),
        };
        let trial = plan.trial(&slot.app, ordinal, storage::smallest_volume(plan, seen))?;
        let problem = match catch_problem(slot.await_termination(&trial, ctx, report).await)?.flatten() {
            Ok((_, end)) if end.is_success => return Ok(()),
            Ok((_, end)) => {
                // Repeat the trial later, because the node may have caused the failure.
                slot.clear_at(later(end.at, SignedDuration::from_mins(2)), ctx, report).await?;
                let error = last_error(&end.message);
                let why = if error.is_empty() { end.reason.clone() } else { format!("{}: {error}", end.reason) };
                Problem::new(Reason::Crashing, why)
            }
            Err(problem) => problem,
        };
        let member = plan.pod_name(ordinal);
        let trying = format!("testing the new pod spec in a temporary pod before restarting {member}");
        let kept = format!("pod {member}, etcd's only member, keeps its old spec unless you delete the pod");
        let (reason, message) = match problem.reason {
            Reason::PodStarting => (Reason::PodStarting, format!("{trying}: {problem}")),
            reason if reason.is_routine() => (Reason::RollingOut, trying),
            reason => (reason, format!("{kept}, because a test pod with the new spec fails: {problem}")),
        };
        Err(Problem::new(reason, message).into())
    }
}
