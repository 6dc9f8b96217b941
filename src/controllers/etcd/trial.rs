//! Restarting the only member stops the cluster, so a pod with the new template must first show that it can start.

use k8s_openapi::jiff::SignedDuration;

use super::{Etcds, Observed, storage};
use crate::{
    api::{
        matryoshka::EtcdState,
        problem::{Problem, Reason},
    },
    controllers::{jobs::Slot, observed::last_words},
    etcd::{Cluster, Step},
    render::{etcd::Plan, later, names},
    runtime::{Halt, Pass, Report},
};

impl Etcds {
    /// Fails for as long as the step must wait.
    pub(super) async fn try_template(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        cluster: &Cluster,
        step: Step,
        pass: &mut Pass,
        report: &mut Report<EtcdState>,
    ) -> Result<(), Halt> {
        let slot = Slot { common: &self.common, app: names::app_label("Trial", &plan.name) };
        let ordinal = match step {
            Step::Restart(ordinal) if cluster.is_alone(ordinal) => ordinal,
            _ => return slot.clear(pass).await.map(drop),
        };
        let trial = plan.trial(&slot.app, ordinal, storage::smallest_volume(plan, seen))?;
        let problem = match slot.await_end(&trial, pass, report).await {
            Ok(Ok((_, end))) if end.is_success => return Ok(()),
            Ok(Ok((_, end))) => {
                // The fault may have been the node's.
                slot.clear_at(later(end.at, SignedDuration::from_mins(2)), pass, report).await?;
                Problem::new(Reason::Crashing, format!("{}: {}", end.reason, last_words(&end.words)))
            }
            Ok(Err(problem)) | Err(Halt::Problem(problem)) => problem,
            Err(Halt::Outdated) => return Err(Halt::Outdated),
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
