//! Takes the next step with the members, or says what it waits for.

use std::time::Duration;

use kube::api::DeleteParams;
use serde_json::json;

use super::{
    Etcds, Observed,
    survey::{self, Survey},
};
use crate::{
    api::{
        matryoshka::EtcdState,
        problem::{Problem, Reason},
    },
    controllers::observed::{check_nodes, diagnose},
    etcd::{Cluster, Step, Volume},
    render::etcd::{Plan, SERVING_LABEL, claim_name},
    runtime::{ReconcileContext, ReconcileError, ReconcileResult, Report},
    util::errors::describe,
};

const BUSY_POLL: Duration = Duration::from_secs(1);
const WAITING_POLL: Duration = Duration::from_secs(3);

impl Etcds {
    pub(super) async fn restart(
        &self,
        ordinal: usize,
        seen: &Observed,
        why: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some(pod) = seen.pods.get(&ordinal).filter(|pod| !pod.is_gone) else { return Ok(()) };
        ctx.delete(&self.caches.pods, &pod.name, &pod.uid, DeleteParams::default(), why).await
    }

    /// A pod that may now start would otherwise sit out a back-off of up to five minutes.
    async fn hurry(&self, ordinal: usize, seen: &Observed, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let pod = seen.pods.get(&ordinal).filter(|pod| survey::volume(pod) == Volume::Empty);
        match pod.and_then(|pod| pod.exit()) {
            Some(exit) if exit.restarts >= 3 => self.restart(ordinal, seen, "it may now start", ctx).await,
            _ => Ok(()),
        }
    }

    /// Fails with what holds this pod up, if it or its volume tells.
    async fn diagnose(
        &self,
        ordinal: usize,
        seen: &Observed,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        self.diagnose_volume(ordinal, seen, ctx).await?;
        match (seen.pods.get(&ordinal), &seen.set) {
            // Exiting for want of data is how a pod asks to join.
            (Some(pod), _) if pod.has_asked_to_join() => Ok(()),
            (Some(pod), _) => diagnose(std::slice::from_ref(pod), ctx, report).await,
            (None, Some(set)) if set.contents.revision.is_some() => {
                let refusal = ctx.last_warning(&set.ownership.uid).await?.filter(|text| text.contains("forbidden"));
                let Some(refusal) = refusal else { return Ok(()) };
                let reason = if refusal.contains(" quota") { Reason::QuotaExceeded } else { Reason::PodRejected };
                Err(Problem::new(reason, refusal).into())
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn advance(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        survey: &Survey,
        cluster: &Cluster,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<String> {
        for (ordinal, seat) in &cluster.seats {
            if let Some(pod) = seen.pods.get(ordinal).filter(|pod| !pod.is_gone && pod.is_serving != seat.is_voter()) {
                let label = json!({"metadata": {"labels": {SERVING_LABEL: seat.is_voter().to_string()}}});
                ctx.patch(&self.caches.pods, &pod.name, label).await?;
            }
            if seat.health.is_none() && seen.claims.get(ordinal).is_some_and(|claim| claim.is_lost) {
                self.discard(*ordinal, seen, "its volume no longer exists", ctx).await?;
            }
        }
        if let Some((leader, status)) = survey.leader().filter(|_| cluster.is_full) {
            // The API server's own compaction needs a write, which a full store refuses.
            ctx.check_not_suspended("compact the store")?;
            leader
                .compact(status.header.revision)
                .await
                .unwrap_or_else(|error| tracing::warn!(%error, "couldn't compact"));
        }

        if cluster.is_irreplaceable() && cluster.seats.values().any(|seat| seat.is_outdated) {
            report.ignored.push(
                "changes to etcd's pod wait until you delete it, as the only copy of the data goes with it".into(),
            );
        }
        let step = cluster.next_step();
        self.try_template(plan, seen, cluster, step, ctx, report).await?;
        let (reason, doing) = describe_step(plan, cluster, step);
        match step {
            Step::Rest if seen.set.as_ref().is_some_and(|set| set.contents.revision.is_some()) => return Ok(doing),
            Step::Rest => {
                return Err(Problem::new(Reason::RollingOut, "waiting for the host's StatefulSet controller").into());
            }
            Step::AwaitSpace => report.retry_every(WAITING_POLL),
            Step::AwaitJoining(ordinal) | Step::AwaitMember(ordinal) => {
                report.retry_every(if matches!(step, Step::AwaitJoining(_)) { BUSY_POLL } else { WAITING_POLL });
                if cluster.seats[&ordinal].member.is_some_and(|member| !member.has_started) {
                    self.hurry(ordinal, seen, ctx).await?;
                }
                check_nodes(seen.pods.get(&ordinal), report).map_err(|it| with_volume_cure(it, plan, ordinal))?;
                self.diagnose(ordinal, seen, ctx, report).await?;
            }
            Step::Restart(ordinal) => self.restart(ordinal, seen, "its template changed", ctx).await?,
            Step::Discard(ordinal) => self.discard(ordinal, seen, "it belongs to no member", ctx).await?,
            _ => {
                ctx.check_not_suspended(&doing)?;
                report.requeue_after(BUSY_POLL);
                // etcd refuses a change that would be unsafe just now, as in the 5 s after another.
                if let Err(error) = self.call(plan, survey, cluster, step, ctx).await? {
                    return Err(Problem::new(reason, format!("{doing}: {}", describe(&error))).into());
                }
                ctx.event("Normal", &format!("{reason:?}"), &format!("Done: {doing}")).await;
                report.requeue_after(Duration::ZERO);
            }
        }
        Err(Problem::new(
            if cluster.is_full && reason == Reason::RollingOut { Reason::StoreFull } else { reason },
            doing,
        )
        .into())
    }

    async fn call(
        &self,
        plan: &Plan<'_>,
        survey: &Survey,
        cluster: &Cluster,
        step: Step,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Result<(), crate::etcd::Error>> {
        let (leader, _) = survey.leader().ok_or(ReconcileError::Conflict)?;
        let id = |ordinal| cluster.seats[&ordinal].member.map(|member| member.id).ok_or(ReconcileError::Conflict);
        Ok(match step {
            Step::AddLearner(ordinal) => leader.add_learner(plan.peer_url(ordinal)).await,
            Step::Promote(ordinal) => leader.promote(id(ordinal)?).await,
            Step::Remove(ordinal) => leader.remove(id(ordinal)?).await,
            Step::MoveLeader { to, .. } => self.move_leader(plan, leader, id(to)?, ctx).await?,
            Step::Defragment(ordinal) => {
                survey.answers.get(&ordinal).ok_or(ReconcileError::Conflict)?.0.defragment().await
            }
            Step::Disarm => leader.disarm().await,
            _ => return Err(ReconcileError::Conflict),
        })
    }

    /// With no quorum, only what can't lose data is done. Returns why there is none.
    pub(super) async fn revive(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        survey: &Survey,
        is_founding: bool,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<Problem> {
        report.retry_every(WAITING_POLL);
        for ordinal in seen.pods.keys().filter(|ordinal| !survey.answers.contains_key(ordinal)) {
            if survey.seat(*ordinal, seen).is_stuck_on_old_revision() {
                self.restart(*ordinal, seen, "its template changed", ctx).await?;
            }
        }
        // A pod that waits to join has no data to lose.
        let listed = &report.details.members;
        let votes = |ordinal: &usize| {
            listed.is_empty() || listed.iter().any(|each| !each.learner && each.name == plan.pod_name(*ordinal))
        };
        let voters: Vec<usize> = (0..seen.pod_count()).filter(votes).collect();
        let count = voters.len();
        let empty =
            voters.iter().filter(|ordinal| seen.pods.get(ordinal).is_some_and(|pod| pod.has_asked_to_join())).count();
        if is_founding {
            self.hurry(0, seen, ctx).await?;
        } else if empty * 2 >= count.max(1) {
            let cure = if plan.storage.ephemeral {
                "Delete all its pods to start empty".into()
            } else {
                format!("{}. {}", plan.how_to_recover(), plan.how_to_start_over())
            };
            return Ok(Problem::new(
                Reason::DataLost,
                format!("{empty} of {count} members have lost their data. {cure}"),
            ));
        }
        for ordinal in voters.into_iter().filter(|ordinal| !survey.answers.contains_key(ordinal)) {
            self.diagnose(ordinal, seen, ctx, report).await?;
        }
        let answering = survey.answers.len();
        Ok(match &survey.failure {
            Some(failure) if answering == 0 && seen.pods.values().any(|pod| pod.is_ready()) => {
                Problem::new(Reason::Unreachable, format!("the operator can't reach the pods on port 2379: {failure}"))
            }
            _ if answering == 0 || count == 1 => Problem::new(Reason::RollingOut, "waiting for etcd to start"),
            _ => Problem::new(
                Reason::QuorumLost,
                format!(
                    "{answering} of {count} pods answer, and have no leader. Wait for the others if they can come back. {}",
                    plan.how_to_recover()
                ),
            ),
        })
    }
}

/// A local volume would tie the member's next pod to the lost node. Call only while the others hold the quorum.
fn with_volume_cure(problem: Problem, plan: &Plan<'_>, ordinal: usize) -> Problem {
    if plan.storage.ephemeral {
        return problem;
    }
    let command = format!("kubectl -n {} delete pvc {}", plan.namespace(), claim_name(&plan.name, ordinal));
    Problem::new(problem.reason, format!("{problem}. The other members have the data, so then run: {command}"))
}

fn describe_step(plan: &Plan<'_>, cluster: &Cluster, step: Step) -> (Reason, String) {
    let about = |reason, text: &str, ordinal| (reason, text.replace("{}", &plan.pod_name(ordinal)));
    match step {
        Step::AddLearner(ordinal) => about(Reason::ChangingMembers, "adding {} as a learner", ordinal),
        Step::AwaitJoining(ordinal) => about(Reason::ChangingMembers, "waiting for {} to join", ordinal),
        Step::Promote(ordinal) => about(Reason::ChangingMembers, "promoting {}", ordinal),
        Step::Remove(ordinal) => about(Reason::ChangingMembers, "removing the member {}", ordinal),
        Step::Discard(ordinal) => about(Reason::ChangingMembers, "deleting the old volume of {}", ordinal),
        Step::AwaitMember(ordinal) if cluster.seats[&ordinal].is_healthy() => {
            about(Reason::RollingOut, "waiting for pod {} to be ready", ordinal)
        }
        Step::AwaitMember(ordinal) => {
            about(Reason::MemberDown, "waiting for {} to be healthy; the others hold the quorum", ordinal)
        }
        Step::MoveLeader { from, .. } => about(Reason::RollingOut, "moving the leadership away from {}", from),
        Step::Restart(ordinal) => about(Reason::RollingOut, "restarting {}", ordinal),
        Step::Defragment(ordinal) => about(Reason::RollingOut, "defragmenting {}", ordinal),
        Step::Disarm => (Reason::RollingOut, "there is room again; letting writes in".into()),
        Step::AwaitSpace => (
            Reason::StoreFull,
            "the store is full, and refuses writes; delete a tenth of the data, or raise storage.size".into(),
        ),
        Step::Rest => (Reason::RollingOut, format!("{0} of {0} members are healthy", plan.replicas)),
    }
}
