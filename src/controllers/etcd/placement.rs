//! Moves a member off a node that runs several, once another node can take it.
//!
//! The scheduler only prefers to keep members apart, so two share a node if one started while its own was down or
//! drained. Nothing in Kubernetes separates them again, and the loss of that node would then cost the quorum.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{Attempts, Etcds, Observed, storage};
use crate::{
    api::{
        matryoshka::{EtcdState, MEMBERS_SHARE_NODE},
        names,
        problem::{Problem, Reason},
    },
    controllers::jobs::JobSlot,
    etcd::{Cluster, Move, Step},
    render::etcd::Plan,
    runtime::{ConditionStatus, Lifetime, ReconcileContext, ReconcileResult, Report, catch_problem},
    util::time::later,
};

/// The scheduler rejects a trial pod until its claim exists, so an earlier refusal isn't final.
const TRIAL_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);

enum Verdict {
    Pending,
    Fits { has_new_volume: bool },
    Refused(String),
}

pub fn report(plan: &Plan<'_>, seen: &Observed, attempts: Option<&Attempts>, report: &mut Report<EtcdState>) {
    let placement = seen.placement();
    let Some((node, members)) = placement.most_shared() else { return };
    let members: Vec<String> = members.iter().map(|ordinal| plan.pod_name(*ordinal)).collect();
    let obstacle = attempts.and_then(|attempts| attempts.obstacle.as_ref());
    let message = format!(
        "node {node} runs several members, which fail together: {}. The operator moves one as soon as another node can \
         take it{}",
        members.join(", "),
        obstacle.map_or(String::new(), |obstacle| format!(", but {obstacle}"))
    );
    report.condition(MEMBERS_SHARE_NODE, ConditionStatus::True, MEMBERS_SHARE_NODE, &message);
}

impl Etcds {
    /// Returns a problem if it has begun to move a member.
    pub(super) async fn ensure_spread(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        cluster: &Cluster,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
        attempts: &mut Option<Attempts>,
    ) -> ReconcileResult<()> {
        if ctx.suspended_by.is_some() {
            return Ok(());
        }
        let slot = self.placement_slot(plan);
        // A move leaves no member to spare for a while, so everything else comes first. The trial pod has this
        // release's template, and says nothing about another's.
        let is_settled = cluster.next_step() == Step::Idle
            && seen.set.as_ref().is_some_and(|set| set.contents.revision.is_some())
            && !plan.keeps_template;
        let leader = cluster.slots.iter().find(|(_, slot)| slot.is_leader()).map(|(ordinal, _)| *ordinal);
        let Some(wanted) = seen.placement().next_move(leader).filter(|_| is_settled) else {
            attempts.take_if(|_| is_settled);
            return slot.clear(ctx).await.map(drop);
        };
        let now = Instant::now();
        let attempts = attempts.get_or_insert_with(|| Attempts::new(now));
        let Some(due) = attempts.next_trial else { return Ok(()) };
        let etcd = format!("{}/{}", plan.namespace(), plan.name);
        let wait = if now < due { Some(due - now) } else { self.move_lease.acquire(&etcd, now).err() };
        if let Some(wait) = wait {
            report.requeue_after(wait);
            return slot.clear(ctx).await.map(drop);
        }
        // A trial that fails, as on a quota, leaves a healthy etcd ready.
        let verdict = catch_problem(self.try_move(plan, seen, &wanted, ctx, report).await)?;
        match verdict.unwrap_or_else(|problem| Verdict::Refused(format!("it {problem}"))) {
            Verdict::Pending => Ok(()),
            Verdict::Refused(obstacle) => {
                self.move_lease.release(&etcd);
                attempts.record_refusal(obstacle, now);
                // The next reconcile reports the obstacle, and deletes the trial pod.
                report.requeue_after(Duration::ZERO);
                Ok(())
            }
            Verdict::Fits { has_new_volume } => {
                slot.clear(ctx).await?;
                // The pod stops gracefully, so no request fails. If the next pod has no data, its member is removed and
                // joins again, like any that has lost its volume.
                let why = "it shares a node with another member, and another node can take it";
                if has_new_volume {
                    self.discard(wanted.ordinal, seen, why, ctx).await?;
                } else {
                    self.restart(wanted.ordinal, seen, why, ctx).await?;
                }
                attempts.record_move(now);
                let message = format!("moving {} to another node", plan.pod_name(wanted.ordinal));
                Err(Problem::new(Reason::ChangingMembers, message).into())
            }
        }
    }

    /// Deletes a trial pod that nothing waits for, as when the Etcd has fallen asleep or lost its quorum meanwhile.
    pub(super) async fn expire_placement_trial(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        let slot = self.placement_slot(plan);
        let pods = ctx.group(&self.caches.pods, &slot.app);
        match pods.iter().find_map(|pod| pod.unready.as_ref()).filter(|_| ctx.suspended_by.is_none()) {
            Some(unready) => slot.clear_at(later(unready.created, TRIAL_TIMEOUT * 4), ctx, report).await,
            None => Ok(()),
        }
    }

    fn placement_slot(&self, plan: &Plan<'_>) -> JobSlot<'_> {
        JobSlot { caches: &self.caches, app: names::app_label("Placement", &plan.name) }
    }

    /// Asks the scheduler through a trial pod.
    async fn try_move(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        wanted: &Move<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<Verdict> {
        let volume_size = storage::smallest_volume(plan, seen);
        if plan.has_required_pod_rules(volume_size)? {
            return Ok(Verdict::Refused("it can't test the overlay's required pod affinity or topology spread".into()));
        }
        if !ctx.may_have_other_node(&wanted.excluded_nodes).await? {
            return Ok(Verdict::Refused("the host cluster has no other schedulable node".into()));
        }
        // A volume that was made for its pod's node may be tied to that node or its zone. Any other class would give
        // the trial a real volume, and wouldn't put it where the pod should go. A smaller volume would lower etcd's quota.
        let has_new_volume = seen.claims.get(&wanted.ordinal).is_some_and(|claim| claim.requested <= plan.size)
            && ctx.waits_for_first_consumer(plan.storage.storage_class_name.as_deref()).await?;
        let slot = self.placement_slot(plan);
        let trial = plan.placement_trial(&slot.app, wanted, has_new_volume, volume_size)?;
        let pods = ctx.group(&self.caches.pods, &slot.app);
        let Some(pod) = pods.iter().find(|pod| pod.name == trial.name_any() && !pod.is_terminating()) else {
            if slot.clear(ctx).await? {
                ctx.apply(&trial, None, Lifetime::Owned).await?;
            }
            return Ok(Verdict::Pending);
        };
        let deadline = pod.unready.as_ref().map(|unready| later(unready.created, TRIAL_TIMEOUT));
        let refusal = pod.why_unscheduled().map(without_preemption);
        Ok(match (refusal, deadline.filter(|deadline| Timestamp::now() < *deadline)) {
            (Some(why), _) if why.contains("didn't match pod affinity rules") => Verdict::Fits { has_new_volume },
            (_, Some(deadline)) => {
                report.requeue_at(deadline);
                Verdict::Pending
            }
            (why, None) => {
                Verdict::Refused(format!("the scheduler found none: {}", why.unwrap_or("it gave no reason")))
            }
        })
    }
}

/// The scheduler goes on to say what evicting other pods would achieve. A member would evict none, because it fits on
/// its old node.
fn without_preemption(refusal: &str) -> &str {
    refusal.split_once(" preemption:").map_or(refusal, |(before, _)| before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_has_room_only_after_preemption_is_not_counted() {
        let refusal = "0/3 nodes are available: 1 Insufficient cpu. preemption: 0/3 nodes are available: 1 node(s) didn't \
                       match pod affinity rules.";
        assert_eq!(without_preemption(refusal), "0/3 nodes are available: 1 Insufficient cpu.");
    }
}
