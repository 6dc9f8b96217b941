//! Starts the cluster anew from a survivor or a backup: stop all members, seed one volume, discard the others.
//! The usual steps then grow it back. Until the seed has succeeded, nothing is lost by giving up.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::{Etcds, Observed};
use crate::{
    api::{
        matryoshka::{Etcd, EtcdMember, EtcdState, Rebuild},
        names,
        problem::{Problem, Reason},
    },
    backup::{Job, Location, Seed, Task},
    controllers::{
        jobs::{JobSlot, JobState},
        observed::check_nodes,
    },
    etcd::Admission,
    render::{
        backup::{JobRequirements, JobTemplate},
        etcd::{
            FOUNDED_ANNOTATION, Plan, claim_name,
            rebuild::{Choice, REBUILD_ANNOTATION, Rebuilding, best_survivor},
        },
    },
    runtime::{Lifetime, ReconcileContext, ReconcileResult, Report},
};

/// For a volume that can't be read, as on a node that is down, once another has data.
const PATIENCE: SignedDuration = SignedDuration::from_mins(2);

/// One pass of one rebuild.
struct Work<'a> {
    etcds: &'a Etcds,
    plan: &'a Plan<'a>,
    seen: &'a Observed,
    wish: &'a Rebuild,
    runner: JobTemplate,
    state: Rebuilding,
    ctx: &'a mut ReconcileContext,
    report: &'a mut Report<EtcdState>,
}

fn waiting<T>(message: impl Into<String>) -> ReconcileResult<T> {
    Err(Problem::new(Reason::Restoring, message).into())
}

impl Etcds {
    /// Fails for as long as one is under way.
    pub(super) async fn rebuild(
        &self,
        resource: &Etcd,
        plan: &Plan<'_>,
        seen: &mut Observed,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        let noted = Rebuilding::of(resource.annotations());
        let is_asked =
            |wish: &&Rebuild| noted.as_ref().is_none_or(|noted| noted.token != wish.token || noted.outcome.is_none());
        let Some(wish) = resource.spec.rebuild.as_ref().filter(is_asked) else {
            for ordinal in 0..5 {
                self.slot(plan, ordinal).clear(ctx).await?;
            }
            report.details.rebuilt = noted.and_then(|it| it.answer());
            return Ok(());
        };
        if plan.storage.ephemeral {
            return Err(Problem::invalid("spec.rebuild", "ephemeral storage has no volume to put the data on").into());
        }
        ctx.check_not_suspended("rebuild the cluster")?;
        let fresh = Rebuilding {
            token: wish.token.clone(),
            since: Timestamp::now(),
            choice: None,
            is_seeded: false,
            outcome: None,
        };
        let is_noted = noted.as_ref().is_some_and(|noted| noted.token == wish.token);
        let state = noted.filter(|_| is_noted).unwrap_or(fresh);
        if !is_noted {
            let notes = json!({REBUILD_ANNOTATION: json!(state).to_string(), FOUNDED_ANNOTATION: "true"});
            ctx.edit_own_metadata(json!({"annotations": notes})).await?;
        }
        ctx.ensure(&self.caches.config_maps, &plan.admission(&Admission::Closed), Lifetime::Owned).await?;
        self.keep_set(plan, seen, 0, ctx).await?;
        (report.details.ready_replicas, report.details.leader) = (Some(0), None);
        report.requeue_after(Duration::from_secs(5));
        let runner = JobTemplate::new(resource, &self.settings)?;
        let mut work = Work { etcds: self, plan, seen, wish, runner, state, ctx, report };
        let outcome = work.advance().await?;
        work.state.outcome = Some(outcome.clone());
        work.note().await?;
        let (severity, message) = outcome.map_or_else(|why| ("Warning", why), |done| ("Normal", done));
        ctx.event(severity, "Rebuild", &message).await;
        waiting("starting the members")
    }

    fn slot(&self, plan: &Plan<'_>, ordinal: usize) -> JobSlot<'_> {
        JobSlot { caches: &self.caches, app: names::app_label("Rebuild", &plan.pod_name(ordinal)) }
    }
}

impl Work<'_> {
    async fn note(&mut self) -> ReconcileResult<()> {
        self.ctx.annotate(REBUILD_ANNOTATION, &json!(self.state).to_string()).await
    }

    /// What was done, or why the old data stays.
    async fn advance(&mut self) -> ReconcileResult<Result<String, String>> {
        let backup = self.etcds.caches.backup(self.wish.backup.as_ref(), self.ctx);
        // Whether it is still good is the seed's to find out, which may have got halfway.
        let note = backup.as_ref().and_then(|backup| backup.info.as_ref());
        let good = note.and_then(|note| Some((&note.location, note.index.as_ref()?)));
        let choice = match self.state.choice {
            Some(choice) => choice,
            None => {
                let survivor = if self.wish.from_survivor {
                    self.find_survivor(good.map(|(_, it)| it.revision)).await?
                } else {
                    None
                };
                let choice = match (survivor, good) {
                    (Some(seat), _) => Choice { seat, is_from_backup: false },
                    (None, Some((_, index))) if let Err(why) = self.plan.check_restore(index) => return Ok(Err(why)),
                    (None, Some(_)) => Choice { seat: self.free_seat()?, is_from_backup: true },
                    (None, None) if self.wish.from_survivor => {
                        return Ok(Err("no member has data, and there is no good backup".into()));
                    }
                    (None, None) => return Ok(Err("there is no such good backup".into())),
                };
                self.state.choice = Some(choice);
                self.note().await.map(|()| choice)?
            }
        };
        if !self.state.is_seeded {
            let location = good.map(|(location, _)| location.clone()).filter(|_| choice.is_from_backup);
            if choice.is_from_backup && location.is_none() {
                return waiting("its Backup is gone; make one of that name with spec.existing");
            }
            if let Err(why) = self.seed(choice.seat, location).await? {
                return Ok(Err(why));
            }
            self.state.is_seeded = true;
            self.note().await?;
        }
        for ordinal in self.seen.claims.keys().filter(|ordinal| **ordinal != choice.seat) {
            self.etcds.discard(*ordinal, self.seen, "the cluster was rebuilt on another volume", self.ctx).await?;
        }
        let first = self.plan.pod_name(choice.seat);
        // The others have nothing to lose while they wait for it.
        self.report.details.members =
            vec![EtcdMember { name: first.clone(), id: String::new(), learner: false, healthy: false }];
        Ok(Ok(match (choice.is_from_backup, &self.wish.backup) {
            (true, Some(name)) => format!("Restored Backup {name:?}"),
            _ => format!("Rebuilt etcd from the data of {first}"),
        }))
    }

    async fn run(&mut self, ordinal: usize, task: Task, location: Option<Location>) -> ReconcileResult<JobState> {
        let (slot, member) = (self.etcds.slot(self.plan, ordinal), self.plan.pod_name(ordinal));
        if self.seen.pods.contains_key(&ordinal) {
            return Ok(JobState::Running(self.wait_for_stop(ordinal)));
        }
        let needs = JobRequirements::new(Job { task, location })?
            .member(claim_name(&self.plan.name, ordinal))
            .for_request(&self.wish.token);
        match slot.run(&member, &self.runner, &needs, self.ctx, self.report).await? {
            JobState::Failed(failure, pod) if failure.is_unfinished => {
                slot.retry(&pod, self.state.since, self.ctx, self.report).await?;
                Ok(JobState::Running(Problem::new(
                    Reason::JobFailed,
                    format!("{}. It is tried again", failure.message),
                )))
            }
            state => Ok(state),
        }
    }

    /// A volume that couldn't be read is never given up for a backup, as it may hold more.
    async fn find_survivor(&mut self, backup: Option<i64>) -> ReconcileResult<Option<usize>> {
        let (mut revisions, mut unread) = (BTreeMap::new(), None);
        for (ordinal, claim) in
            self.seen.claims.iter().filter(|(_, it)| it.may_hold_data && !it.is_lost && !it.is_terminating)
        {
            let cure = |why: &str| format!("reading claim {}: {why}. To go on without it, delete it", claim.name);
            match self.run(*ordinal, Task::Inspect, None).await? {
                JobState::Done(answer) => revisions.extend(answer.as_i64().map(|revision| (*ordinal, revision))),
                JobState::Running(problem) if problem.reason.is_routine() && !self.is_late() => {
                    unread = Some(Problem::new(Reason::Restoring, "looking for the member with the most data"));
                }
                JobState::Running(problem) => unread = Some(Problem::new(problem.reason, cure(&problem.message))),
                JobState::Failed(failure, _) => unread = Some(Problem::new(Reason::JobFailed, cure(&failure.message))),
                JobState::Serving(_) => {}
            }
        }
        match unread.filter(|_| revisions.is_empty() || !self.is_late()) {
            Some(problem) => Err(problem.into()),
            None => Ok(best_survivor(&revisions, backup)),
        }
    }

    fn is_late(&self) -> bool {
        Timestamp::now().duration_since(self.state.since) > PATIENCE
    }

    /// The first, unless its pod doesn't stop.
    fn free_seat(&mut self) -> ReconcileResult<usize> {
        let seats = 0..if self.is_late() { self.plan.replicas } else { 1 };
        let free = seats.into_iter().find(|seat| !self.seen.pods.contains_key(seat));
        free.ok_or_else(|| self.wait_for_stop(0).into())
    }

    /// Returns why the member's pod is still there.
    fn wait_for_stop(&mut self, ordinal: usize) -> Problem {
        let stopping = format!("waiting for pod {} to stop", self.plan.pod_name(ordinal));
        let fault = check_nodes(self.seen.pods.get(&ordinal), self.report).err();
        fault.unwrap_or(Problem::new(Reason::Restoring, stopping))
    }

    async fn seed(&mut self, seat: usize, location: Option<Location>) -> ReconcileResult<Result<(), String>> {
        for other in (0..5).filter(|other| *other != seat) {
            self.etcds.slot(self.plan, other).clear(self.ctx).await?;
        }
        match self.seen.claims.get(&seat) {
            None if location.is_none() => return Ok(Err("the survivor's volume is gone".into())),
            None => self.ctx.create(&self.plan.claim(seat)).await?,
            Some(claim) if claim.is_lost || claim.is_terminating => {
                self.etcds.slot(self.plan, seat).clear(self.ctx).await?;
                self.etcds.discard(seat, self.seen, "its volume no longer exists", self.ctx).await?;
                return waiting(format!("waiting for claim {} to go", claim.name));
            }
            Some(_) => {}
        }
        let (member, peer_url) = (self.plan.pod_name(seat), self.plan.peer_url(seat));
        let seed = Seed { token: self.wish.token.clone(), member, peer_url, is_clone: self.wish.clone };
        match self.run(seat, Task::Seed(seed), location).await? {
            JobState::Done(_) => Ok(Ok(())),
            JobState::Failed(failure, _) => Ok(Err(failure.message)),
            JobState::Running(problem) if !problem.reason.is_routine() => Err(problem.into()),
            _ => {
                self.etcds.diagnose_volume(seat, self.seen, self.ctx).await?;
                waiting(format!("putting the data on claim {}", claim_name(&self.plan.name, seat)))
            }
        }
    }
}
