//! Rebuilds the cluster from a surviving member or a backup: stop all members, seed one volume, and delete the others.
//! To seed a volume is to put the data of a one-member cluster on it. The usual membership steps then add the other
//! members back. Until seeding has succeeded, cancelling the rebuild loses nothing.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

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
    backup::{FETCH_PORT, Job, Location, Seed, Task},
    controllers::{
        jobs::{JobSlot, JobState},
        observed::{VolumeClaim, check_nodes},
    },
    etcd::JoinPolicy,
    render::{
        backup::{JobRequirements, JobTemplate},
        etcd::{
            BOOTSTRAPPED_ANNOTATION, Plan, claim_name,
            rebuild::{Choice, REBUILD_ANNOTATION, Rebuilding, newest_member},
        },
    },
    runtime::{Lifetime, ReconcileContext, ReconcileResult, Report},
};

/// How long to wait for a volume that can't be read, such as one on a dead node, once another volume has data.
const VOLUME_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);

/// The state of a rebuild during one reconcile.
struct RebuildRun<'a> {
    etcds: &'a Etcds,
    plan: &'a Plan<'a>,
    seen: &'a Observed,
    request: &'a Rebuild,
    job_template: JobTemplate,
    state: Rebuilding,
    ctx: &'a mut ReconcileContext,
    report: &'a mut Report<EtcdState>,
}

fn waiting<T>(message: impl Into<String>) -> ReconcileResult<T> {
    Err(Problem::new(Reason::Restoring, message).into())
}

impl Etcds {
    /// Returns a problem while a rebuild is in progress, which ends the reconcile.
    pub(super) async fn rebuild_if_requested(
        &self,
        resource: &Etcd,
        plan: &Plan<'_>,
        seen: &mut Observed,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        let recorded = Rebuilding::of(resource.annotations());
        let is_pending = |request: &&Rebuild| {
            recorded.as_ref().is_none_or(|recorded| recorded.token != request.token || recorded.outcome.is_none())
        };
        let Some(request) = resource.spec.rebuild.as_ref().filter(is_pending) else {
            for ordinal in 0..5 {
                self.slot(plan, ordinal).clear(ctx).await?;
            }
            self.server_slot(plan).clear(ctx).await?;
            report.details.rebuilt = recorded.and_then(|state| state.answer());
            return Ok(());
        };
        if plan.storage.ephemeral {
            let message = "an etcd with ephemeral storage has no volume to rebuild on; remove this field";
            return Err(Problem::invalid("spec.rebuild", message).into());
        }
        ctx.check_not_suspended("rebuild the cluster")?;
        let fresh = Rebuilding {
            token: request.token.clone(),
            since: Timestamp::now(),
            lacked_quorum: report.details.leader.is_none(),
            choice: None,
            has_begun_seeding: false,
            is_seeded: false,
            outcome: None,
        };
        let recorded = recorded.filter(|recorded| recorded.token == request.token);
        let is_recorded = recorded.is_some();
        let state = recorded.unwrap_or(fresh);
        // The Etcd is also marked as bootstrapped, so that a pod without data can't start an empty cluster.
        if !is_recorded {
            let annotations = json!({REBUILD_ANNOTATION: json!(state).to_string(), BOOTSTRAPPED_ANNOTATION: "true"});
            ctx.edit_own_metadata(json!({"annotations": annotations})).await?;
        }
        ctx.ensure(&self.caches.config_maps, &plan.join_policy(&JoinPolicy::Closed), Lifetime::Owned).await?;
        self.ensure_stateful_set(plan, seen, 0, ctx).await?;
        (report.details.ready_replicas, report.details.leader) = (Some(0), None);
        report.requeue_after(Duration::from_secs(5));
        let job_template = JobTemplate::new(resource, &self.settings)?;
        let mut rebuild = RebuildRun { etcds: self, plan, seen, request, job_template, state, ctx, report };
        let outcome = rebuild.advance().await?;
        rebuild.state.outcome = Some(outcome.clone());
        rebuild.save_state().await?;
        let (severity, message) = outcome.map_or_else(|why| ("Warning", why), |done| ("Normal", done));
        ctx.event(severity, "Rebuild", &message).await;
        waiting("starting the members")
    }

    fn slot(&self, plan: &Plan<'_>, ordinal: usize) -> JobSlot<'_> {
        JobSlot { caches: &self.caches, app: names::app_label("Rebuild", &plan.pod_name(ordinal)) }
    }

    fn server_slot(&self, plan: &Plan<'_>) -> JobSlot<'_> {
        JobSlot { caches: &self.caches, app: names::app_label("Rebuild", &format!("{}-backup", plan.name)) }
    }
}

impl RebuildRun<'_> {
    async fn save_state(&mut self) -> ReconcileResult<()> {
        self.ctx.annotate(REBUILD_ANNOTATION, &json!(self.state).to_string()).await
    }

    /// Returns what was done, or why the old data was kept.
    async fn advance(&mut self) -> ReconcileResult<Result<String, String>> {
        let backup = self.etcds.caches.backup(self.request.backup.as_ref(), self.ctx);
        // The seed job checks whether the backup is still intact, because an earlier attempt may have got halfway.
        let info = backup.as_ref().and_then(|backup| backup.info.as_ref());
        let restorable = info.and_then(|info| Some((&info.location, info.index.as_ref()?)));
        let choice = match self.state.choice {
            Some(choice) => choice,
            None => {
                let revision = restorable.map(|(_, index)| index.revision);
                let survivor = if self.request.from_survivor { self.find_survivor(revision).await? } else { None };
                let choice = match (survivor, restorable) {
                    (Some(ordinal), _) => Choice { ordinal, is_from_backup: false },
                    (None, Some((_, index))) if let Err(why) = self.plan.check_restore(index) => return Ok(Err(why)),
                    (None, Some(_)) => Choice { ordinal: self.restore_target().await?, is_from_backup: true },
                    (None, None) if self.request.from_survivor => {
                        return Ok(Err("no member has data, and there is no good backup".into()));
                    }
                    (None, None) => return Ok(Err("spec.rebuild.backup names no good backup".into())),
                };
                self.state.choice = Some(choice);
                self.save_state().await.map(|()| choice)?
            }
        };
        if !self.state.is_seeded {
            let location = if choice.is_from_backup { restorable.map(|(location, _)| location.clone()) } else { None };
            if choice.is_from_backup && location.is_none() {
                return waiting(
                    "the Backup in spec.rebuild.backup is gone; recreate it under the same name with spec.existing",
                );
            }
            if let Err(why) = self.seed(choice.ordinal, location).await? {
                return Ok(Err(why));
            }
            self.state.is_seeded = true;
            self.save_state().await?;
        }
        for ordinal in self.seen.claims.keys().filter(|ordinal| **ordinal != choice.ordinal) {
            self.etcds.discard(*ordinal, self.seen, "etcd was rebuilt on another member's volume", self.ctx).await?;
        }
        let first = self.plan.pod_name(choice.ordinal);
        // List only this member, so that the other pods, which start empty, don't count as members that lost data.
        self.report.details.members =
            vec![EtcdMember { name: first.clone(), id: String::new(), learner: false, healthy: false }];
        Ok(Ok(match (choice.is_from_backup, &self.request.backup) {
            (true, Some(name)) => format!("Restored Backup {name:?}"),
            _ => format!("Rebuilt etcd from the data of {first}"),
        }))
    }

    async fn run(&mut self, ordinal: usize, task: Task, location: Option<Location>) -> ReconcileResult<JobState> {
        let slot = self.etcds.slot(self.plan, ordinal);
        let member = self.plan.pod_name(ordinal);
        if self.seen.pods.contains_key(&ordinal) {
            return Ok(JobState::Running(self.wait_for_stop(ordinal)));
        }
        let requirements = JobRequirements::new(Job { task, location })?
            .member(claim_name(&self.plan.name, ordinal))
            .for_request(&self.request.token);
        match slot.run(&member, &self.job_template, &requirements, self.ctx, self.report).await? {
            JobState::Failed(failure, pod) if failure.needs_retry(self.state.since) => {
                slot.retry(&pod, self.state.since, self.ctx, self.report).await?;
                let message = format!("{}. The job will be retried", failure.message);
                Ok(JobState::Running(Problem::new(Reason::JobFailed, message)))
            }
            state => Ok(state),
        }
    }

    /// Returns the revision on each volume that could be read, and why another couldn't.
    async fn inspect_volumes(&mut self) -> ReconcileResult<(BTreeMap<usize, i64>, Option<Problem>)> {
        let (mut revisions, mut unread) = (BTreeMap::new(), None);
        let is_candidate = |claim: &VolumeClaim| claim.may_hold_data && !claim.is_lost && !claim.is_terminating;
        for (ordinal, claim) in self.seen.claims.iter().filter(|(_, claim)| is_candidate(claim)) {
            let hint =
                |why: &str| format!("reading claim {}: {why}. Delete the claim to continue without it", claim.name);
            match self.run(*ordinal, Task::Inspect, None).await? {
                JobState::Done(answer) => revisions.extend(answer.as_i64().map(|revision| (*ordinal, revision))),
                JobState::Running(problem) if problem.reason.is_routine() && !self.has_timed_out() => {
                    unread = Some(Problem::new(Reason::Restoring, "looking for the member with the most data"));
                }
                JobState::Running(problem) => unread = Some(Problem::new(problem.reason, hint(&problem.message))),
                JobState::Failed(failure, _) => unread = Some(Problem::new(Reason::JobFailed, hint(&failure.message))),
                JobState::Serving(_) => {}
            }
        }
        Ok((revisions, unread))
    }

    /// A backup is never chosen over a volume that couldn't be read, because that volume may hold newer data.
    async fn find_survivor(&mut self, backup_revision: Option<i64>) -> ReconcileResult<Option<usize>> {
        let (revisions, unread) = self.inspect_volumes().await?;
        match unread {
            Some(problem) if revisions.is_empty() || !self.has_timed_out() => Err(problem.into()),
            _ => Ok(newest_member(&revisions, backup_revision)),
        }
    }

    fn has_timed_out(&self) -> bool {
        Timestamp::now().duration_since(self.state.since) > VOLUME_TIMEOUT
    }

    /// Returns the ordinal to restore to. Only that volume keeps its old data, and without a quorum no backup has saved
    /// that data first, so then it is the one with the highest revision. Otherwise it is 0, unless that pod doesn't stop.
    async fn restore_target(&mut self) -> ReconcileResult<usize> {
        if self.state.lacked_quorum && self.seen.claims.len() > 1 {
            match self.inspect_volumes().await? {
                (_, Some(unread)) if !self.has_timed_out() => return Err(unread.into()),
                (revisions, _) if let Some(newest) = newest_member(&revisions, None) => return Ok(newest),
                _ => {}
            }
        }
        let ordinals = 0..if self.has_timed_out() { self.plan.replicas } else { 1 };
        let free = ordinals.into_iter().find(|ordinal| !self.seen.pods.contains_key(ordinal));
        free.ok_or_else(|| self.wait_for_stop(0).into())
    }

    /// Returns why the member's pod is still there.
    fn wait_for_stop(&mut self, ordinal: usize) -> Problem {
        let stopping = format!("waiting for pod {} to stop", self.plan.pod_name(ordinal));
        let fault = check_nodes(self.seen.pods.get(&ordinal), self.report).err();
        fault.unwrap_or(Problem::new(Reason::Restoring, stopping))
    }

    /// Runs a second pod that serves a backup from its volume, because that volume and the member's may be on different
    /// nodes or in different zones. The inner error says why the backup can't be read.
    async fn serve_backup(&mut self, location: &Location) -> ReconcileResult<Result<SocketAddr, String>> {
        let slot = self.etcds.server_slot(self.plan);
        let job = Job { task: Task::Fetch, location: Some(location.clone()) };
        let requirements = JobRequirements::new(job)?.for_request(&self.request.token);
        match slot.run(&self.plan.name, &self.job_template, &requirements, self.ctx, self.report).await? {
            JobState::Serving(address) => {
                if !std::mem::replace(&mut self.state.has_begun_seeding, true) {
                    self.save_state().await?;
                }
                Ok(Ok((address, FETCH_PORT).into()))
            }
            // Once the seed job has started, the old data may have been moved aside, so the rebuild can't give up here.
            JobState::Failed(failure, pod) if failure.needs_retry(self.state.since) || self.state.has_begun_seeding => {
                slot.retry(&pod, self.state.since, self.ctx, self.report).await?;
                Err(Problem::new(Reason::JobFailed, format!("{}. The job will be retried", failure.message)).into())
            }
            JobState::Failed(failure, _) => Ok(Err(failure.message)),
            JobState::Running(problem) if !problem.reason.is_routine() => Err(problem.into()),
            _ => waiting("starting a pod that reads the backup's volume"),
        }
    }

    async fn seed(&mut self, ordinal: usize, location: Option<Location>) -> ReconcileResult<Result<(), String>> {
        for other in (0..5).filter(|other| *other != ordinal) {
            self.etcds.slot(self.plan, other).clear(self.ctx).await?;
        }
        match self.seen.claims.get(&ordinal) {
            None if location.is_none() => return Ok(Err("the survivor's volume is gone".into())),
            None => self.ctx.create(&self.plan.claim(ordinal)).await?,
            Some(claim) if claim.is_lost || claim.is_terminating => {
                self.etcds.slot(self.plan, ordinal).clear(self.ctx).await?;
                self.etcds.discard(ordinal, self.seen, "its volume no longer exists", self.ctx).await?;
                return waiting(format!("waiting for claim {} to be deleted", claim.name));
            }
            Some(_) => {}
        }
        let server = match location.as_ref().filter(|location| location.claim_name().is_some()) {
            Some(location) => match self.serve_backup(location).await? {
                Ok(address) => Some(address),
                Err(why) => return Ok(Err(why)),
            },
            None => None,
        };
        let member = self.plan.pod_name(ordinal);
        let peer_url = self.plan.peer_url(ordinal);
        let seed = Seed { token: self.request.token.clone(), member, peer_url, is_clone: self.request.clone, server };
        match self.run(ordinal, Task::Seed(seed), location).await? {
            JobState::Done(_) => Ok(Ok(())),
            JobState::Failed(failure, _) => Ok(Err(failure.message)),
            JobState::Running(problem) if !problem.reason.is_routine() => Err(problem.into()),
            _ => {
                self.etcds.diagnose_volume(ordinal, self.seen, self.ctx).await?;
                waiting(format!("putting the data on claim {}", claim_name(&self.plan.name, ordinal)))
            }
        }
    }
}
