//! Restarting the only member stops the cluster, so a pod with the new template must first show that it can start.

use k8s_openapi::jiff::SignedDuration;

use super::{Etcds, Observed, storage};
use crate::{
    api::{
        matryoshka::EtcdState,
        names,
        problem::{Problem, Reason},
    },
    controllers::{jobs::JobSlot, observed::last_words},
    etcd::{Cluster, Step},
    render::etcd::Plan,
    runtime::{ReconcileContext, ReconcileError, ReconcileResult, Report},
    util::time::later,
};

impl Etcds {
    /// Fails for as long as the step must wait.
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
        let problem = match slot.await_end(&trial, ctx, report).await {
            Ok(Ok((_, end))) if end.is_success => return Ok(()),
            Ok(Ok((_, end))) => {
                // The fault may have been the node's.
                slot.clear_at(later(end.at, SignedDuration::from_mins(2)), ctx, report).await?;
                Problem::new(Reason::Crashing, format!("{}: {}", end.reason, last_words(&end.words)))
            }
            Ok(Err(problem)) | Err(ReconcileError::Problem(problem)) => problem,
            Err(ReconcileError::Conflict) => return Err(ReconcileError::Conflict),
        };
        let member = plan.pod_name(ordinal);
        Err(match problem.reason.is_routine() {
            true if problem.reason == Reason::PodStarting => {
                Problem::new(problem.reason, format!("trying the new template before {member} restarts: {problem}"))
            }
            true => Problem::new(Reason::RollingOut, format!("trying the new template before {member} restarts")),
            false => Problem::new(
                problem.reason,
                format!(
                    "{member} runs on as it was until you delete it, as a trial of the new template fails: {problem}"
                ),
            ),
        }
        .into())
    }
}
