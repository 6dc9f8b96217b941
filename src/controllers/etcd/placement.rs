//! Reports members that share a node, and moves one once another node can take it.

use std::time::Instant;

use kube::api::DeleteParams;

use super::{Etcds, Observed, storage};
use crate::{
    api::{
        matryoshka::{EtcdState, MEMBERS_SHARE_NODE},
        problem::{Problem, Reason},
    },
    controllers::placement::{Attempts, Trial},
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
        // release's template, and says nothing about another's.
        let is_settled = cluster.next_step() == Step::Idle
            && seen.set.as_ref().is_some_and(|set| set.contents.revision.is_some())
            && !plan.keeps_template;
        // A follower moves, so that the leader needn't change.
        let leader = cluster.slots.iter().find(|(_, slot)| slot.is_leader()).map(|(ordinal, _)| *ordinal);
        let Some(wanted) = seen.placement().next_move(leader).filter(|_| is_settled) else {
            attempts.take_if(|_| is_settled);
            return trial.clear(ctx).await.map(drop);
        };
        let attempts = attempts.get_or_insert_with(|| Attempts::new(Instant::now()));
        if !trial.is_due(attempts, ctx, report).await? {
            return Ok(());
        }
        // A volume that was made for its pod's node may be tied to that node or its zone. Any other class would give
        // the trial a real volume, and wouldn't put it where the pod should go. A smaller volume would lower etcd's quota.
        let class = plan.storage.storage_class_name.as_deref();
        let has_new_volume = seen.claims.get(&wanted.index).is_some_and(|claim| claim.requested <= plan.size)
            && catch_problem(ctx.waits_for_first_consumer(class).await)?.unwrap_or(false);
        let spec = plan.moved_member(wanted.index, has_new_volume, storage::smallest_volume(plan, seen))?;
        let (pod, why) =
            (&seen.pods[&wanted.index], "it shares a node with another member, and another node can take it");
        let fits = trial.run(spec, &wanted, attempts, ctx, report).await?;
        if !(fits && ctx.evict(&self.caches.pods, &pod.name, &pod.uid, why).await) {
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
