//! Takes a restore or a recovery through its stages. Each pass changes the record alone, and the children follow from that.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::DeleteParams;

use super::{
    ControlPlanes, moving, origin, probe,
    refresh::{self, Sweep},
    requests::Vigil,
};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState},
        names,
        problem::{Problem, Reason},
    },
    backup::{Index, Job, Task},
    controllers::jobs::{JobSlot, JobState},
    render::{
        backup::{JobRequirements, JobTemplate, schedule::RESTORE},
        control_plane::{
            Endpoint, Plan,
            operation::{Move, Operation, Stage},
        },
        etcd,
    },
    runtime::{ReconcileContext, ReconcileError, ReconcileResult, Report},
    util::time::later,
};

const STOPPING: &str = "stopping the API servers and the controllers";
const STARTING: &str = "starting on the new data";

pub type Step = Result<(), Problem>;

/// How the new data's arrival in its store stands.
pub enum Arrival {
    /// What was done, and whether the data is the backup's.
    Done {
        said: String,
        is_from_backup: bool,
    },
    Pending(Problem),
    /// Why the old data stays.
    Failed(String),
}

pub fn progress(message: impl Into<String>) -> Step {
    Err(Problem::new(Reason::Restoring, message))
}

impl ControlPlanes {
    /// The inner error says how far it is.
    pub(super) async fn operate(
        &self,
        resource: &ControlPlane,
        plan: &mut Plan<'_>,
        vigil: &mut Vigil,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Step> {
        let slot = JobSlot { caches: &self.caches, app: names::app_label("Restore", &plan.name) };
        if ctx.check_not_suspended("").is_err() {
            return Ok(plan
                .record
                .operation
                .as_ref()
                .map_or(Ok(()), |_| ctx.check_not_suspended("go on with the restore")));
        }
        self.accept(resource, plan, vigil, ctx, report);
        let has_job = |it: &Operation| {
            it.stage == Stage::Checking || (it.stage == Stage::Rebuilding && !plan.record.home.is_own())
        };
        if !plan.record.operation.as_ref().is_some_and(has_job) {
            slot.clear(ctx).await?;
        }
        let Some(mut operation) = plan.record.operation.clone() else { return Ok(Ok(())) };
        let step = match operation.stage {
            Stage::Checking if let Some(Move { to, .. }) = &operation.moving => {
                Ok(self.check_move(plan, &operation, to, ctx).await?)
            }
            Stage::Checking => self.check(plan, &operation, &slot, ctx, report).await?,
            Stage::Stopping => {
                if !self.stop_components(plan, ctx).await? {
                    return Ok(self.check_nodes(plan, ctx, report).and(progress(STOPPING)));
                }
                self.learn_keys(plan, &mut operation, ctx).await?;
                Ok(Ok(()))
            }
            Stage::Saving => {
                let suffix = format!("move-{}", operation.rebuild.token);
                operation.rebuild.backup = Some(format!("{}-{suffix}", plan.name));
                // The API is down meanwhile, so the first fault ends the move.
                match self.back_up(plan, RESTORE, &suffix, ctx).await? {
                    Err(problem) if !problem.reason.is_routine() => Err(problem.message),
                    saved => Ok(saved.or_else(|problem| progress(format!("saving the data to move it: {problem}")))),
                }
            }
            Stage::Rebuilding => {
                let arrival = match plan.record.home.shared() {
                    Some(store) => self.load(plan, (&operation, store), &slot, ctx, report).await?,
                    None => self.await_etcd(plan, &operation, ctx),
                };
                match arrival {
                    Arrival::Done { said, is_from_backup } => {
                        self.take_in(plan, &mut operation, said, is_from_backup, ctx).await?.map(Ok)
                    }
                    Arrival::Pending(problem) => Ok(Err(problem)),
                    Arrival::Failed(why) => Err(why),
                }
            }
            Stage::Starting => return Ok(progress(STARTING)),
        };
        match step {
            // It has no data to go back to, so it keeps trying.
            Err(why) if operation.is_origin => {
                let due = later(operation.since, SignedDuration::from_secs(30));
                report.requeue_at(due);
                if Timestamp::now() >= due {
                    let again = Operation::new(
                        &operation.token,
                        &operation.rebuild.token,
                        operation.rebuild.clone(),
                        Timestamp::now(),
                    );
                    plan.record.operation = Some(Operation { rebuild: again.rebuild, since: again.since, ..operation });
                }
                return Ok(Err(Problem::new(
                    Reason::JobFailed,
                    format!(
                        "spec.restoreFrom: {why}. It is tried again. {}",
                        names::purge_advice(&plan.name, plan.own_metadata())
                    ),
                )));
            }
            Err(why) => moving::abandon(plan, why),
            Ok(Err(problem)) => return Ok(Err(problem)),
            Ok(Ok(())) => {
                let message;
                (operation.stage, message) = match operation.stage {
                    Stage::Checking => (Stage::Stopping, STOPPING),
                    Stage::Stopping if operation.moving.is_some() => (Stage::Saving, "saving the data to move it"),
                    Stage::Stopping | Stage::Saving => (Stage::Rebuilding, "putting the data in place"),
                    _ => (Stage::Starting, STARTING),
                };
                match (&operation.moving, operation.stage) {
                    (Some(Move { to, .. }), Stage::Rebuilding) => plan.record.home = to.clone(),
                    (Some(Move { from, .. }), Stage::Starting) => plan.record.vacated = Some(from.clone()),
                    _ => {}
                }
                plan.record.operation = Some(operation);
                return Ok(progress(message));
            }
        }
        Ok(Ok(()))
    }

    /// While the tenant still runs: that the backup is this cluster's and whole, and that the present state is saved.
    async fn check(
        &self,
        plan: &Plan<'_>,
        operation: &Operation,
        slot: &JobSlot<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Result<Step, String>> {
        let name = operation.rebuild.backup.clone().unwrap_or_default();
        let Some(backup) = self.caches.backup(Some(&name), ctx) else {
            return Ok(Err(format!("there is no Backup {name:?} in this namespace")));
        };
        let location = match backup.good() {
            Ok((_, index)) if let Err(why) = self.check_etcd_version(plan, index)? => {
                return Ok(Err(format!("Backup {name:?}: {why}")));
            }
            Ok((location, _)) if backup.is_of(&plan.record) => location.clone(),
            Ok(_) => return Ok(Err(format!("Backup {name:?} is of another control plane; make a clone of it"))),
            Err(problem) if problem.reason.is_routine() => return Ok(Ok(progress(problem.message))),
            Err(problem) => return Ok(Err(problem.message)),
        };
        let runner = JobTemplate::new(&plan.job_model(), &self.settings)?;
        let work = async {
            if ctx.group(&self.caches.pods, &slot.app).is_empty() {
                origin::put_back_roots(plan, &backup.contents(ctx).await?, true, ctx).await?;
            }
            let needs = JobRequirements::new(Job { task: Task::Check, location: Some(location) })?
                .for_request(&operation.rebuild.token);
            slot.run(&plan.name, &runner, &needs, ctx, report).await
        };
        let checked = match work.await {
            Ok(JobState::Done(_)) => Ok(()),
            Ok(JobState::Failed(failure, pod)) if failure.is_unfinished => {
                slot.retry(&pod, operation.since, ctx, report).await?;
                progress(failure.message)
            }
            Ok(JobState::Failed(failure, _)) => return Ok(Err(format!("Backup {name:?}: {}", failure.message))),
            Ok(JobState::Running(problem)) if !problem.reason.is_routine() => Err(problem),
            Ok(_) => progress(format!("reading Backup {name:?} through")),
            Err(ReconcileError::Problem(problem))
                if !problem.reason.needs_retry() || problem.reason == Reason::NotOwned =>
            {
                return Ok(Err(problem.message));
            }
            Err(halt) => return Err(halt),
        };
        let can_save = plan.record.sleep.is_some()
            || !plan.record.home.is_own()
            || ctx.cached(&self.kinds.etcds, &plan.children.etcd).is_some_and(|etcd| etcd.contents.ready_replicas > 0);
        if checked.is_err() || !operation.saves_first || !can_save {
            return Ok(Ok(checked));
        }
        let suffix = format!("before-restore-{}", operation.rebuild.token);
        self.await_backup(plan, &suffix, "To go on without, ask again with --no-save", ctx).await.map(Ok)
    }

    /// A shared store takes any backup, as the job copies the keys out of a scratch etcd that fits it.
    fn check_etcd_version(&self, plan: &Plan<'_>, index: &Index) -> Result<Result<(), String>, Problem> {
        let Some(resource) = plan.etcd() else { return Ok(Ok(())) };
        Ok(etcd::Plan::new(&resource, &self.settings)?.check_restore(index))
    }

    /// Holds up an operation until the present state is in a good backup.
    pub(super) async fn await_backup(
        &self,
        plan: &Plan<'_>,
        suffix: &str,
        way_out: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Step> {
        let Err(problem) = self.back_up(plan, RESTORE, suffix, ctx).await? else { return Ok(Ok(())) };
        let doing = format!("saving the present state: {problem}");
        Ok(match problem.reason.is_routine() {
            true => progress(doing),
            false => Err(Problem::new(problem.reason, format!("{doing}. {way_out}"))),
        })
    }

    /// They hold no data, and an API server without etcd can't drain, so they get no grace period. True once all are gone.
    pub(super) async fn stop_components(&self, plan: &Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
        // A process outlives its pod's object for a while, and here its store stays up.
        let may_still_write =
            plan.record.operation.as_ref().is_some_and(|it| it.moving.is_some() || !plan.record.home.is_own());
        let mut is_quiet = true;
        for (name, app) in plan.children.components() {
            is_quiet &= ctx.cached(&self.caches.deployments, name).is_none_or(|it| it.judge(0).is_ok());
            for pod in ctx.group(&self.caches.pods, &app).iter().filter(|pod| !pod.is_finished) {
                is_quiet = false;
                if pod.is_terminating() && !may_still_write {
                    ctx.delete_quietly(&self.caches.pods, &pod.name, &pod.uid, DeleteParams::default().grace_period(0))
                        .await?;
                }
            }
        }
        Ok(is_quiet)
    }

    /// Before its data comes, as the Backup may be gone by then. One that can't be read mustn't hold up a recovery.
    async fn learn_keys(
        &self,
        plan: &mut Plan<'_>,
        operation: &mut Operation,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some(backup) = self.caches.backup(operation.rebuild.backup.as_ref(), ctx) else { return Ok(()) };
        if let Ok(contents) = backup.read_contents(ctx).await {
            operation.has_foreign_tokens = origin::take_over_keys(plan, &contents, ctx).await?;
        }
        Ok(())
    }

    fn await_etcd(&self, plan: &Plan<'_>, operation: &Operation, ctx: &mut ReconcileContext) -> Arrival {
        let etcd = ctx.cached(&self.kinds.etcds, &plan.children.etcd);
        let state = etcd
            .as_ref()
            .and_then(|etcd| etcd.contents.rebuilding.clone())
            .filter(|it| it.token == operation.rebuild.token);
        if let Some((outcome, choice)) = state.and_then(|state| Some((state.outcome?, state.choice))) {
            let is_from_backup = choice.is_some_and(|it| it.is_from_backup);
            return outcome.map_or_else(Arrival::Failed, |said| Arrival::Done { said, is_from_backup });
        }
        let said = etcd.and_then(|etcd| etcd.contents.ready.clone().err()).filter(|it| it.reason != Reason::RollingOut);
        let said = said.map(|it| Problem::new(it.reason, format!("etcd: {it}")));
        Arrival::Pending(said.unwrap_or(Problem::new(Reason::Restoring, "waiting for etcd's controller")))
    }

    /// Brings the record and the keys in line with the new data.
    async fn take_in(
        &self,
        plan: &mut Plan<'_>,
        operation: &mut Operation,
        done: String,
        is_from_backup: bool,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Result<(), String>> {
        (operation.done, operation.since) = (done, Timestamp::now());
        if let Some(Move { to, .. }) = &operation.moving {
            operation.done = format!("Moved to {to}. {}", operation.done);
            return Ok(Ok(()));
        }
        if !is_from_backup {
            operation.has_foreign_tokens = false;
            return Ok(Ok(()));
        }
        let Some(used) = self.caches.backup(operation.rebuild.backup.as_ref(), ctx) else {
            return Ok(if operation.rebuild.clone {
                Err("its Backup is gone, and with it the keys".into())
            } else {
                Ok(())
            });
        };
        // The data has last run what the backup had, so the spec may go back to that too.
        if let Some(index) = used.info.as_ref().and_then(|note| note.index.as_ref()) {
            plan.record.version = Some(index.kubernetes_version.clone());
            plan.record.last_restore = Some((used.name.clone(), operation.since));
        }
        let contents = used.read_contents(ctx).await?;
        operation.has_foreign_tokens = origin::take_over_keys(plan, &contents, ctx).await?;
        Ok(Ok(()))
    }

    /// Ends an operation once the API answers on the new data. The inner error says why it hasn't.
    pub(super) async fn conclude(
        &self,
        plan: &mut Plan<'_>,
        operation: Operation,
        endpoint: &Endpoint,
        sweep: &mut Sweep,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Step> {
        if ctx.check_not_suspended("").is_err()
            || !ctx.group(&self.caches.pods, &plan.children.components()[0].1).iter().any(|pod| pod.is_ready())
        {
            return Ok(progress(STARTING));
        }
        let refreshed = match probe::as_operator(plan, endpoint, ctx).await? {
            Ok((tenant, _)) => {
                let forgotten = refresh::forget_authorities(&tenant, plan, ctx).await?;
                async {
                    forgotten.and(refresh::release_leases(&tenant, plan, operation.since).await)?;
                    Ok(!operation.has_foreign_tokens || sweep.reissue_tokens(&tenant, &operation.rebuild.token).await?)
                }
                .await
            }
            Err(error) => Err(error),
        };
        if !matches!(refreshed, Ok(true)) {
            // Quickly at first: the host's proxy takes a moment to lead to a pod that just became ready.
            let waited = Timestamp::now().duration_since(operation.since).unsigned_abs();
            report.requeue_after((waited / 40).max(Duration::from_millis(250)));
            let is_late = waited > Duration::from_secs(60);
            return Ok(refreshed.err().filter(|_| is_late).map_or(progress(STARTING), |error| Err(error.problem())));
        }
        if operation.moving.is_some() {
            let severity = if operation.done.contains(moving::REVISION_FELL) { "Warning" } else { "Normal" };
            ctx.event(severity, "Moved", &operation.done).await;
        }
        plan.record.finish(Ok(operation.done));
        Ok(Ok(()))
    }
}
