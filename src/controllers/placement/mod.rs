//! Decides when a replica may leave a node that runs several, by asking the scheduler through a trial pod.
//!
//! The scheduler only prefers to keep replicas apart, so two share a node if one started while the others were down or
//! drained. Nothing in Kubernetes separates them again, and the loss of that node would then take both.

mod limits;
mod nodes;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::core::v1::PodSpec,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
pub use limits::Attempts;
use limits::MoveLease;
pub use nodes::{Move, Placement};

use super::observed::{PodState, delete_pods};
use crate::{
    api::names,
    render::placement,
    runtime::{Cache, Lifetime, ReconcileContext, ReconcileResult, Report, catch_problem},
    util::time::later,
};

const TRIAL_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);

/// The state that the trials of one controller share.
pub struct Trials {
    pods: Arc<Cache<PodState>>,
    lease: MoveLease,
}

/// The trial of one workload.
pub struct Trial<'a> {
    shared: &'a Trials,
    owner: String,
    app: String,
    /// Names the workload in the whole host cluster.
    holder: String,
}

/// How a workload's replicas are spread over the nodes.
pub enum Spread<'a> {
    /// Pods are starting, stopping or about to change, so none may move.
    Unsettled,
    Even,
    Uneven(Move<'a>),
}

enum Verdict {
    Pending,
    Fits,
    Refused(String),
}

impl<'a> Spread<'a> {
    /// The replica with the index `pinned` never moves.
    pub fn of(placement: &Placement<'a>, pinned: Option<usize>) -> Self {
        placement.next_move(pinned).map_or(Self::Even, Self::Uneven)
    }
}

impl Trials {
    pub fn new(pods: Arc<Cache<PodState>>) -> Self {
        Self { pods, lease: MoveLease::default() }
    }

    /// `name` is the workload's, and `app` is the app label of its pods.
    pub fn of(&self, namespace: &str, name: &str, app: &str) -> Trial<'_> {
        let holder = format!("{namespace}/{app}");
        Trial { shared: self, owner: name.into(), app: names::app_label("Placement", app), holder }
    }
}

impl Trial<'_> {
    /// Deletes the trial pod. Returns true if there was none.
    pub async fn clear(&self, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
        delete_pods(&self.shared.pods, &self.app, ctx).await
    }

    /// Deletes a trial pod that nothing waits for, as when its workload has stopped or failed meanwhile.
    pub async fn expire<D: Clone>(&self, ctx: &mut ReconcileContext, report: &mut Report<D>) -> ReconcileResult<()> {
        let pods = ctx.group(&self.shared.pods, &self.app);
        match pods.first().map(|pod| later(pod.created, TRIAL_TIMEOUT * 4)).filter(|_| ctx.suspended_by.is_none()) {
            Some(expiry) if Timestamp::now() < expiry => report.requeue_at(expiry),
            Some(_) => drop(self.clear(ctx).await?),
            None => {}
        }
        Ok(())
    }

    /// Returns the move to try in this reconcile. If a move isn't due yet, requeues for when it will be.
    pub async fn due_move<'n, 'm, D: Clone>(
        &self,
        spread: Spread<'n>,
        attempts: &'m mut Option<Attempts>,
        ctx: &mut ReconcileContext,
        report: &mut Report<D>,
    ) -> ReconcileResult<Option<(Move<'n>, &'m mut Attempts)>> {
        match spread {
            Spread::Unsettled => {}
            Spread::Even => *attempts = None,
            Spread::Uneven(wanted) => {
                let now = Instant::now();
                let attempts = attempts.get_or_insert_with(|| Attempts::new(now));
                let Some(due) = attempts.next_trial else { return Ok(None) };
                match if now < due { Err(due - now) } else { self.shared.lease.acquire(&self.holder, now) } {
                    Ok(()) => return Ok(Some((wanted, attempts))),
                    Err(wait) => report.requeue_after(wait),
                }
            }
        }
        self.clear(ctx).await.map(|_| None)
    }

    /// Evicts the pod if one with this spec fits on another node, and returns whether it did. A trial that fails, as on
    /// a quota, is only recorded, so that a healthy workload stays ready.
    pub async fn evict_if_fits<D: Clone>(
        &self,
        pod: &PodState,
        spec: PodSpec,
        wanted: &Move<'_>,
        attempts: &mut Attempts,
        ctx: &mut ReconcileContext,
        report: &mut Report<D>,
    ) -> ReconcileResult<bool> {
        let obstacle = match catch_problem(self.ask_scheduler(spec, wanted, ctx, report).await)? {
            Ok(Verdict::Pending) => return Ok(false),
            Ok(Verdict::Fits) => {
                self.clear(ctx).await?;
                let why = "it shares a node with another replica, and another node can take it";
                let Err(problem) = catch_problem(ctx.evict(&self.shared.pods, &pod.name, &pod.uid, why).await)? else {
                    attempts.record_move(Instant::now());
                    return Ok(true);
                };
                format!("it {problem}")
            }
            Ok(Verdict::Refused(obstacle)) => obstacle,
            Err(problem) => format!("it {problem}"),
        };
        self.shared.lease.release(&self.holder);
        attempts.record_refusal(obstacle, Instant::now());
        // The next reconcile reports the obstacle, and deletes the trial pod.
        report.requeue_after(Duration::ZERO);
        Ok(false)
    }

    async fn ask_scheduler<D: Clone>(
        &self,
        spec: PodSpec,
        wanted: &Move<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<D>,
    ) -> ReconcileResult<Verdict> {
        if let Some(obstacle) = placement::obstacle(&spec) {
            return Ok(Verdict::Refused(obstacle.into()));
        }
        if !ctx.may_have_other_node(&wanted.excluded_nodes).await? {
            return Ok(Verdict::Refused("the host cluster has no other schedulable node".into()));
        }
        let has_new_claim = spec.volumes.iter().flatten().any(|volume| volume.ephemeral.is_some());
        let trial = placement::trial(&self.owner, &self.app, spec, &wanted.excluded_nodes);
        let pods = ctx.group(&self.shared.pods, &self.app);
        let Some(pod) = pods.iter().find(|pod| pod.name == trial.name_any() && !pod.is_terminating()) else {
            if self.clear(ctx).await? {
                ctx.apply(&trial, None, Lifetime::Owned).await?;
            }
            return Ok(Verdict::Pending);
        };
        let deadline = later(pod.created, TRIAL_TIMEOUT);
        let refusal = pod.why_unscheduled().map(without_preemption);
        // The scheduler rejects a pod until its claim exists, so its first refusal may not be final.
        let may_change = refusal.is_none() || has_new_claim;
        Ok(match refusal {
            Some(why) if why.contains("didn't match pod affinity rules") => Verdict::Fits,
            _ if may_change && Timestamp::now() < deadline => {
                report.requeue_at(deadline);
                Verdict::Pending
            }
            why => Verdict::Refused(format!("the scheduler found none: {}", why.unwrap_or("it gave no reason"))),
        })
    }
}

/// The scheduler goes on to say what evicting other pods would achieve. The real pod would evict none, because it fits
/// on its old node.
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
