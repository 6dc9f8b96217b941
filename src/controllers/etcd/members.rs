//! Performs the next step on etcd's members, or reports what that step is waiting for.

use std::time::Duration;

use kube::api::DeleteParams;
use serde_json::json;

use super::{
    Etcds, Observed, handover,
    probe::{self, Probe},
};
use crate::{
    api::{
        matryoshka::EtcdState,
        problem::{Problem, Reason},
    },
    controllers::observed::{check_nodes, diagnose},
    etcd::{Cluster, Step, Volume},
    render::etcd::{Plan, SERVING_LABEL, claim_name},
    runtime::{ReconcileContext, ReconcileResult, Report},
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

    /// A member of a shared etcd that has no preStop hook comes from an earlier release. It fails the requests that it is
    /// serving when it stops, so its clients are paused meanwhile.
    async fn restart_shared_member(
        &self,
        plan: &Plan<'_>,
        ordinal: usize,
        seen: &Observed,
        probe: &Probe,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let why = "its template changed";
        let stops_at_once = seen.pods.get(&ordinal).is_some_and(|pod| !pod.delays_stop) && ctx.suspended_by.is_none();
        let Some(((member, _), (leader, _))) =
            probe.answers.get(&ordinal).zip(probe.leader()).filter(|_| stops_at_once)
        else {
            return self.restart(ordinal, seen, why, ctx).await;
        };
        let _pauses = handover::pause_clients(plan, leader, ctx).await?;
        self.restart(ordinal, seen, why, ctx).await?;
        handover::await_stop(member).await;
        Ok(())
    }

    /// Restarts a pod without data that has just been allowed to start or join the cluster. The pod would otherwise
    /// wait out a crash back-off of up to five minutes.
    async fn skip_backoff(&self, ordinal: usize, seen: &Observed, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let pod = seen.pods.get(&ordinal).filter(|pod| probe::volume(pod) == Volume::Empty);
        match pod.and_then(|pod| pod.exit()) {
            Some(exit) if exit.restarts >= 3 => {
                self.restart(ordinal, seen, "it can now start, and a new pod skips the CrashLoopBackOff", ctx).await
            }
            _ => Ok(()),
        }
    }

    /// Fails with the reason why this pod isn't running, if the pod or its volume shows one.
    async fn diagnose(
        &self,
        ordinal: usize,
        seen: &Observed,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        self.diagnose_volume(ordinal, seen, ctx).await?;
        match (seen.pods.get(&ordinal), &seen.set) {
            // A pod asks to join by exiting because it has no data, so that is no fault.
            (Some(pod), _) if pod.has_asked_to_join() => Ok(()),
            (Some(pod), _) => diagnose(std::slice::from_ref(pod), ctx, report).await,
            // The pod doesn't exist. If admission refused it, only the StatefulSet's Events say so.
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
        probe: &Probe,
        (cluster, mut step): (&Cluster, Step),
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<String> {
        for (ordinal, slot) in &cluster.slots {
            // The client Service selects on this label. Only voters get it as true, because a learner passes its probes
            // but rejects requests.
            if let Some(pod) = seen.pods.get(ordinal).filter(|pod| !pod.is_gone && pod.is_serving != slot.is_voter()) {
                let label = json!({"metadata": {"labels": {SERVING_LABEL: slot.is_voter().to_string()}}});
                ctx.patch(&self.caches.pods, &pod.name, label).await?;
            }
            // With a second owner, the pod survives a deletion of its StatefulSet, and the next one adopts it.
            if let Some(pod) = seen.pods.get(ordinal).filter(|pod| pod.is_ready() && !pod.is_owned_by_etcd)
                && ctx.suspended_by.is_none()
            {
                ctx.add_as_owner(&self.caches.pods, &pod.name, &pod.uid).await?;
            }
            if slot.health.is_none() && seen.claims.get(ordinal).is_some_and(|claim| claim.is_lost) {
                self.discard(*ordinal, seen, "its volume no longer exists", ctx).await?;
            }
        }
        if let Some((leader, status)) = probe.leader()
            && cluster.is_full
        {
            // The API server's own compaction needs a write, which a full store refuses.
            ctx.check_not_suspended("compact the store")?;
            leader
                .compact(status.header.revision)
                .await
                .unwrap_or_else(|error| tracing::warn!(%error, "couldn't compact"));
        }

        if cluster.is_irreplaceable() && cluster.slots.values().any(|slot| slot.is_outdated) {
            report.ignored.push(
                "changes to etcd's pod wait until you delete it. Deleting the pod loses all data, because its \
                 ephemeral storage holds the only copy"
                    .into(),
            );
        }
        if is_rollout(cluster, step)
            && let Some(waiting) = self.wait_for_tenants(plan, probe, ctx, report).await?
        {
            step = Step::Idle;
            report.unfinished.get_or_insert(waiting);
        }
        self.try_template(plan, seen, cluster, step, ctx, report).await?;
        let (reason, activity) = describe_step(plan, cluster, step);
        match step {
            Step::Idle if seen.set.as_ref().is_some_and(|set| set.contents.revision.is_some()) => return Ok(activity),
            Step::Idle => {
                return Err(Problem::new(Reason::RollingOut, "waiting for the StatefulSet controller").into());
            }
            Step::AwaitSpace | Step::AwaitRestore => report.retry_every(WAITING_POLL),
            Step::AwaitJoining(ordinal) | Step::AwaitMember(ordinal) => {
                report.retry_every(if matches!(step, Step::AwaitJoining(_)) { BUSY_POLL } else { WAITING_POLL });
                if cluster.slots[&ordinal].member.is_some_and(|member| !member.has_started) {
                    self.skip_backoff(ordinal, seen, ctx).await?;
                }
                check_nodes(seen.pods.get(&ordinal), report).map_err(|fault| with_volume_hint(fault, plan, ordinal))?;
                self.diagnose(ordinal, seen, ctx, report).await?;
            }
            Step::Restart(ordinal) if report.details.is_shared && !cluster.is_alone(ordinal) => {
                self.restart_shared_member(plan, ordinal, seen, probe, ctx).await?
            }
            Step::Restart(ordinal) => self.restart(ordinal, seen, "its template changed", ctx).await?,
            Step::Discard(ordinal) => self.discard(ordinal, seen, "it belongs to no etcd member", ctx).await?,
            _ => {
                ctx.check_not_suspended(&activity)?;
                report.requeue_after(BUSY_POLL);
                // etcd refuses a change that would be unsafe now, such as one within 5 s of the previous change.
                if let Err(error) = self.send_step(plan, probe, cluster, step, ctx).await? {
                    return Err(Problem::new(reason, format!("{activity}: {}", describe(&error))).into());
                }
                ctx.event("Normal", &format!("{reason:?}"), &format!("Done: {activity}")).await;
                report.requeue_after(Duration::ZERO);
            }
        }
        let reason = if cluster.is_full && reason == Reason::RollingOut { Reason::StoreFull } else { reason };
        Err(Problem::new(reason, activity).into())
    }

    async fn send_step(
        &self,
        plan: &Plan<'_>,
        probe: &Probe,
        cluster: &Cluster,
        step: Step,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Result<(), crate::etcd::Error>> {
        let bug = || Problem::new(Reason::RequestFailed, format!("etcd's state doesn't allow the step {step:?}"));
        let (leader, _) = probe.leader().ok_or_else(bug)?;
        let id = |ordinal| cluster.slots[&ordinal].member.map(|member| member.id).ok_or_else(bug);
        Ok(match step {
            Step::AddLearner(ordinal) => leader.add_learner(plan.peer_url(ordinal)).await,
            Step::Promote(ordinal) => leader.promote(id(ordinal)?).await,
            Step::Remove(ordinal) => leader.remove(id(ordinal)?).await,
            Step::MoveLeader { to, .. } => handover::move_leader(plan, leader, id(to)?, ctx).await?,
            Step::Defragment(ordinal) => probe.answers.get(&ordinal).ok_or_else(bug)?.0.defragment().await,
            Step::RemoveCorrupt(ordinal) => leader.remove(id(ordinal)?).await,
            Step::ClearAlarm => leader.clear_space_alarm().await,
            Step::ClearCorruptAlarm(id) => leader.clear_corrupt_alarm(id).await,
            _ => return Err(bug().into()),
        })
    }

    /// Without a quorum, the operator makes only repairs that can't lose data. Returns why there is no quorum.
    pub(super) async fn repair_without_quorum(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        probe: &Probe,
        is_bootstrapping: bool,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<Problem> {
        report.retry_every(WAITING_POLL);
        for ordinal in seen.pods.keys().filter(|ordinal| !probe.answers.contains_key(ordinal)) {
            if probe.slot(*ordinal, seen).is_stuck_on_old_revision() {
                self.restart(*ordinal, seen, "its template changed", ctx).await?;
            }
        }
        // Without a quorum etcd can't list its members, so the voters come from the last status. Other pods don't
        // count, because a pod that waits to join has no data to lose.
        let last_members = &report.details.members;
        let is_voter = |ordinal: &usize| {
            last_members.is_empty()
                || last_members.iter().any(|member| !member.learner && member.name == plan.pod_name(*ordinal))
        };
        let voters: Vec<usize> = (0..seen.pod_count()).filter(is_voter).collect();
        let count = voters.len();
        let empty =
            voters.iter().filter(|ordinal| seen.pods.get(ordinal).is_some_and(|pod| pod.has_asked_to_join())).count();
        if is_bootstrapping {
            self.skip_backoff(0, seen, ctx).await?;
        } else if empty * 2 >= count.max(1) {
            // With half of the voters empty, the others can never form a quorum again.
            let hint = if plan.storage.ephemeral {
                "To start again with no data, delete all of this etcd's pods".into()
            } else {
                format!("{}. {}", plan.how_to_recover(), plan.how_to_start_over())
            };
            let message = format!("{empty} of {count} members have lost their data. {hint}");
            return Ok(Problem::new(Reason::DataLost, message));
        }
        for ordinal in voters.into_iter().filter(|ordinal| !probe.answers.contains_key(ordinal)) {
            self.diagnose(ordinal, seen, ctx, report).await?;
        }
        let answering = probe.answers.len();
        Ok(match &probe.failure {
            Some(failure) if answering == 0 && seen.pods.values().any(|pod| pod.is_ready()) => {
                let message = format!(
                    "the operator can't reach the pods on port 2379: {failure}. If this persists, check that no \
                     NetworkPolicy blocks that port, and that their nodes aren't overloaded"
                );
                Problem::new(Reason::Unreachable, message)
            }
            _ if answering == 0 || count == 1 => Problem::new(Reason::RollingOut, "waiting for etcd to start"),
            _ => Problem::new(
                Reason::QuorumLost,
                format!(
                    "{answering} of {count} etcd pods answer, and they have no leader. Wait for the other pods if \
                     they can come back. {}",
                    plan.how_to_recover()
                ),
            ),
        })
    }
}

/// Whether the step replaces a healthy member with its new template while the others serve. Restarting a member that
/// has failed doesn't count, and neither does moving the leadership to restart a learner's snapshot transfer.
fn is_rollout(cluster: &Cluster, step: Step) -> bool {
    let (Step::Restart(ordinal) | Step::MoveLeader { from: ordinal, .. }) = step else { return false };
    let member = &cluster.slots[&ordinal];
    let is_repair = cluster.is_full || cluster.learner().is_some();
    member.is_outdated && member.is_healthy() && !is_repair && !cluster.is_alone(ordinal)
}

/// Adds the advice to delete the member's claim, because a local volume would tie the member's next pod to the lost
/// node. Call this only while the other members have a quorum.
fn with_volume_hint(problem: Problem, plan: &Plan<'_>, ordinal: usize) -> Problem {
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
        Step::RemoveCorrupt(ordinal) => {
            about(Reason::ChangingMembers, "removing the member {}, whose data differs from the others'", ordinal)
        }
        Step::ClearCorruptAlarm(_) => {
            (Reason::ChangingMembers, "clearing the CORRUPT alarm, because its member has been removed".into())
        }
        Step::AwaitRestore => (
            // `DataLost` would start an automatic recovery, which might keep only the corrupt member's data.
            Reason::NotWorking,
            "the members' data differs, and no majority agrees, so etcd refuses all requests. Restore a backup with --no-save".into(),
        ),
        Step::Discard(ordinal) => about(Reason::ChangingMembers, "deleting the old volume of {}", ordinal),
        Step::AwaitMember(ordinal) if cluster.slots[&ordinal].is_healthy() => {
            about(Reason::RollingOut, "waiting for pod {} to be ready", ordinal)
        }
        Step::AwaitMember(ordinal) => {
            about(Reason::MemberDown, "waiting for {} to be healthy; the others hold the quorum", ordinal)
        }
        Step::MoveLeader { from, .. } => about(Reason::RollingOut, "moving the leadership away from {}", from),
        Step::Restart(ordinal) => about(Reason::RollingOut, "restarting {}", ordinal),
        Step::Defragment(ordinal) => about(Reason::RollingOut, "defragmenting {}", ordinal),
        Step::ClearAlarm => (Reason::RollingOut, "clearing the NOSPACE alarm, because there is free space".into()),
        Step::AwaitSpace => (
            Reason::StoreFull,
            "the database is full and refuses writes; delete data to below 90% of quota, or raise storage.size".into(),
        ),
        Step::Idle => (Reason::RollingOut, format!("{0} of {0} members are healthy", plan.replicas)),
    }
}
