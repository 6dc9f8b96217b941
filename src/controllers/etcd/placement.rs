//! Moves a member off a node that runs several, once another node can take it.
//!
//! The scheduler only prefers to keep members apart, so two share a node if one started while its own was down or
//! drained. Nothing in Kubernetes separates them again, and the loss of that node would then cost the quorum.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::{Etcds, Observed, storage};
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

/// The scheduler says this of a node that passes all of its other checks.
const FITS_BUT_FOR_AFFINITY: &str = "didn't match pod affinity rules";
/// The scheduler rejects a trial pod until its claim exists, so an earlier refusal isn't final.
const TRIAL_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
const MIN_TRIAL_INTERVAL: Duration = Duration::from_secs(10);
const MAX_TRIAL_INTERVAL: Duration = Duration::from_mins(10);
const MAX_MOVE_INTERVAL: Duration = Duration::from_hours(24);

/// The attempts to separate the members since they began to share a node.
pub struct Attempts {
    since: Instant,
    next_trial: Instant,
    moves: u32,
    /// Why the last trial moved no member.
    obstacle: Option<String>,
}

enum Verdict {
    Pending,
    Fits,
    Refused(String),
}

impl Attempts {
    fn new(now: Instant) -> Self {
        Self { since: now, next_trial: now, moves: 0, obstacle: None }
    }

    /// A node that was briefly away is used soon, and a host that never has room sees few trial pods.
    fn record_refusal(&mut self, obstacle: String, now: Instant) {
        self.next_trial = now + ((now - self.since) / 4).clamp(MIN_TRIAL_INTERVAL, MAX_TRIAL_INTERVAL);
        self.obstacle = Some(obstacle);
    }

    /// The scheduler may choose a shared node again, as for an overlay's affinity. So each move waits four times as long
    /// as the one before.
    fn record_move(&mut self, now: Instant) {
        let interval = Duration::from_mins(1).saturating_mul(4u32.saturating_pow(self.moves));
        self.next_trial = now + interval.min(MAX_MOVE_INTERVAL);
        self.moves += 1;
        self.obstacle = None;
    }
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
        if now < attempts.next_trial {
            report.requeue_after(attempts.next_trial - now);
            return slot.clear(ctx).await.map(drop);
        }
        // A trial that fails, as on a quota, leaves a healthy etcd ready.
        let (verdict, has_new_volume) = catch_problem(self.try_move(plan, seen, &wanted, ctx, report).await)?
            .unwrap_or_else(|problem| (Verdict::Refused(format!("it {problem}")), false));
        match verdict {
            Verdict::Pending => Ok(()),
            Verdict::Refused(obstacle) => {
                attempts.record_refusal(obstacle, now);
                report.requeue_after(Duration::ZERO);
                Ok(())
            }
            Verdict::Fits => {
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

    fn placement_slot(&self, plan: &Plan<'_>) -> JobSlot<'_> {
        JobSlot { caches: &self.caches, app: names::app_label("Placement", &plan.name) }
    }

    /// Asks the scheduler through a trial pod. Also returns whether the member would get a new volume.
    async fn try_move(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        wanted: &Move<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<(Verdict, bool)> {
        if !ctx.may_have_other_node(&wanted.excluded_nodes).await? {
            return Ok((Verdict::Refused("the host cluster has no other schedulable node".into()), false));
        }
        // A volume that was made for its pod's node may be tied to that node or its zone. Any other class would give
        // the trial a real volume, and wouldn't put it where the pod should go.
        let claim_class = seen.claims.get(&wanted.ordinal).and_then(|claim| claim.class.as_ref());
        let has_new_volume = match plan.storage.storage_class_name.as_ref().or(claim_class) {
            Some(class) if !class.is_empty() && !plan.storage.ephemeral => ctx.waits_for_first_consumer(class).await?,
            _ => false,
        };
        let slot = self.placement_slot(plan);
        let trial = plan.placement_trial(&slot.app, wanted, has_new_volume, storage::smallest_volume(plan, seen))?;
        let pods = ctx.group(&self.caches.pods, &slot.app);
        let Some(pod) = pods.iter().find(|pod| pod.name == trial.name_any() && !pod.is_terminating()) else {
            if slot.clear(ctx).await? {
                ctx.apply(&trial, None, Lifetime::Owned).await?;
            }
            return Ok((Verdict::Pending, has_new_volume));
        };
        let deadline = pod.unready.as_ref().map(|unready| later(unready.created, TRIAL_TIMEOUT));
        let verdict = match (pod.why_unscheduled(), deadline.filter(|deadline| Timestamp::now() < *deadline)) {
            (Some(why), _) if why.contains(FITS_BUT_FOR_AFFINITY) => Verdict::Fits,
            (_, Some(deadline)) => {
                report.requeue_at(deadline);
                Verdict::Pending
            }
            (why, None) => {
                Verdict::Refused(format!("the scheduler found none: {}", why.unwrap_or("it gave no reason")))
            }
        };
        Ok((verdict, has_new_volume))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_that_do_not_help_slow_down_to_one_a_day() {
        let now = Instant::now();
        let mut attempts = Attempts::new(now);
        let minutes: Vec<u64> = (0..40)
            .map(|_| {
                attempts.record_move(now);
                (attempts.next_trial - now).as_secs() / 60
            })
            .collect();
        assert_eq!((&minutes[..7], minutes[39]), (&[1, 4, 16, 64, 256, 1024, 1440][..], 1440));
    }

    #[test]
    fn trials_that_are_refused_slow_down_to_one_in_ten_minutes() {
        let start = Instant::now();
        let wait_after = |seconds| {
            let (mut attempts, now) = (Attempts::new(start), start + Duration::from_secs(seconds));
            attempts.record_refusal(String::new(), now);
            (attempts.next_trial - now).as_secs()
        };
        assert_eq!([0, 120, 86_400].map(wait_after), [10, 30, 600]);
    }
}
