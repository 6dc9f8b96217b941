//! Reports members that share a node, and moves one once another node can take it.

use kube::api::DeleteParams;

use super::{Etcds, Observed, storage};
use crate::{
    api::{
        matryoshka::{EtcdState, MEMBERS_SHARE_NODE},
        problem::{Problem, Reason},
    },
    controllers::placement::{Attempts, Spread, Trial},
    etcd::{Cluster, Step},
    render::etcd::Plan,
    runtime::{ConditionStatus, ReconcileContext, ReconcileResult, Report, catch_problem},
};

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
    pub(super) fn placement_trial(&self, plan: &Plan<'_>) -> Trial<'_> {
        self.trials.of(&plan.namespace(), &plan.name, &plan.app)
    }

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
        let trial = self.placement_trial(plan);
        // A move leaves no member to spare for a while, so everything else comes first. The trial pod has this
        // release's template, so its result doesn't hold for members that keep an earlier release's.
        let is_settled = cluster.next_step() == Step::Idle
            && seen.set.as_ref().is_some_and(|set| set.contents.revision.is_some())
            && !plan.keeps_template;
        // A follower moves, so that the leader needn't change.
        let leader = cluster.slots.iter().find(|(_, slot)| slot.is_leader()).map(|(ordinal, _)| *ordinal);
        let spread = if is_settled { Spread::of(&seen.placement(), leader) } else { Spread::Unsettled };
        let Some((wanted, attempts)) = trial.due_move(spread, attempts, ctx, report).await? else { return Ok(()) };
        // A class that waits for the first consumer may tie a volume to its node or zone, so the member needs a new one.
        // With any other class, the trial's claim would get a real volume, in a place chosen without regard to the pod.
        // A claim above `storage.size` is kept too, because a smaller volume would lower etcd's quota.
        let class = plan.storage.storage_class_name.as_deref();
        let has_new_volume = seen.claims.get(&wanted.index).is_some_and(|claim| claim.requested <= plan.size)
            && catch_problem(ctx.waits_for_first_consumer(class).await)?.unwrap_or(false);
        let spec = plan.moved_member(wanted.index, has_new_volume, storage::smallest_volume(plan, seen))?;
        let pod = &seen.pods[&wanted.index];
        if !trial.evict_if_fits(pod, spec, &wanted, attempts, ctx, report).await? {
            return Ok(());
        }
        // The claim goes once the pod has stopped. The next pod then has no data, so its member is removed and joins
        // again, like any that has lost its volume.
        if let Some(claim) = seen.claims.get(&wanted.index).filter(|_| has_new_volume) {
            let why = "its member moves to another node";
            ctx.delete(&self.caches.claims, &claim.name, &claim.uid, DeleteParams::default(), why).await?;
        }
        let message = format!("moving {} to another node", pod.name);
        Err(Problem::new(Reason::ChangingMembers, message).into())
    }
}
