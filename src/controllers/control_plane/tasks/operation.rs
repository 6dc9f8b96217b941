//! Does the I/O for each stage of a restore, a recovery, a move to another etcd, and an upgrade. A *job* here is a pod
//! that verifies a backup, or loads it into a shared etcd.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::{RETRY, await_stopped, job_slot, waiting};
use crate::{
    api::problem::{Problem, Reason},
    backup::{Job, Load, Task},
    controllers::{
        control_plane::{Scope, access::Access, backups, origin, probe, refresh},
        jobs::JobState,
    },
    lifecycle::{Action, Observed, Operation, OperationTask, Outcome, Progress, StoreName, upgrade::check_kubelets},
    render::{
        backup::{
            JobRequirements, JobTemplate,
            schedule::{RESTORE, UPGRADE},
        },
        control_plane::{Plan, relocate_problem, shared_connection},
        etcd,
    },
    runtime::{ReconcileResult, catch_problem},
};

type TaskResult = ReconcileResult<Progress<Outcome>>;

fn done() -> TaskResult {
    Ok(Progress::Done(Outcome::default()))
}

pub async fn run(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    access: &Access,
    seen: &Observed,
    task: OperationTask,
) -> TaskResult {
    let Some(operation) = &plan.record.operation else { return done() };
    let move_target = plan.record.move_target();
    backups::protect(scope, operation.backup.as_ref()).await?;
    match task {
        OperationTask::VerifyBackup => verify_backup(scope, plan, operation).await,
        OperationTask::CheckTarget => match &access.target_store {
            Some(membership) => Ok(membership.clone().map(|_| Outcome::default()).into()),
            None => await_own_etcd(scope, plan),
        },
        OperationTask::CheckKubelets => ask_kubelets(scope, plan, access).await,
        OperationTask::BackUp => back_up(scope, plan, operation).await,
        OperationTask::StopComponents => {
            // A force-deleted pod's process runs on for a while, and could still write to an etcd that stays up. So the
            // grace period is skipped only if the control plane's own etcd is about to be rebuilt.
            let skips_grace = move_target.is_none() && plan.record.datastore.is_managed();
            match await_stopped(scope, plan, seen, skips_grace).await? {
                Progress::Waiting(problem) => Ok(Progress::Waiting(problem)),
                // The Backup's keys are merged now, because the Backup may be deleted once its data is loaded. Errors
                // are ignored, because a Backup that can't be read must not hold up a recovery.
                _ => Ok(Progress::Done(catch_problem(merge_keys(scope, plan, operation).await)?.unwrap_or_default())),
            }
        }
        OperationTask::LoadData => {
            let loaded = match move_target.unwrap_or(&plan.record.datastore).shared() {
                Some(store) => load_into_shared_etcd(scope, plan, operation, store).await?,
                None => await_rebuild(scope, plan, operation),
            };
            match loaded {
                // Restored data may need the Backup's encryption keys. A move, or a recovery from a surviving member,
                // keeps the current data, whose keys the control plane already has.
                Progress::Done(Outcome { summary, is_from_backup: true, has_lower_revision, .. })
                    if move_target.is_none() =>
                {
                    let keys = merge_keys(scope, plan, operation).await?;
                    // None means that the Backup is gone. A clone has new keys, and can't read encrypted data with
                    // them.
                    if keys.is_encrypted.is_none() && operation.is_clone() {
                        let name = operation.backup.as_deref().unwrap_or_default();
                        return Ok(Progress::Failed(format!(
                            "Backup {name:?} was deleted before its encryption keys were copied to this clone; \
                             create a Backup of that name with spec.existing"
                        )));
                    }
                    Ok(Progress::Done(Outcome { summary, is_from_backup: true, has_lower_revision, ..keys }))
                }
                other => Ok(other),
            }
        }
        OperationTask::RefreshTenant if seen.components.is_serving => {
            refresh_tenant(scope, plan, access, operation).await
        }
        OperationTask::RefreshTenant => waiting("starting on the new data"),
    }
}

async fn verify_backup(scope: &mut Scope<'_>, plan: &Plan<'_>, operation: &Operation) -> TaskResult {
    let name = operation.backup.clone().unwrap_or_default();
    let settings = &scope.controller.settings;
    let failed = |why: &str| Ok(Progress::Failed(format!("Backup {name:?}: {why}")));
    let Some(backup) = scope.caches.backup(Some(&name), scope.ctx) else { return failed("it has been deleted") };
    let (location, index) = match backup.good() {
        Ok(good) => good,
        Err(problem) if problem.reason.is_temporary() => return Ok(Progress::Waiting(problem)),
        Err(problem) => return Ok(Progress::Failed(problem.message)),
    };
    // Only the control plane's own etcd needs this check. A shared etcd accepts a snapshot of any version, because the
    // job copies the keys out of a temporary etcd of a matching version.
    if let Some(resource) = plan.etcd()
        && let Err(why) = etcd::Plan::new(&resource, settings)?.check_restore(index)
    {
        return failed(&why);
    }
    let slot = job_slot(scope.caches, plan);
    let template = JobTemplate::new(&plan.job_model(), settings)?;
    let job = async {
        // Before the job starts, any lost Secret with a CA or a key is recreated from the Backup.
        if scope.ctx.group(&scope.caches.pods, &slot.app).is_empty() {
            origin::restore_roots(plan, &backup.contents(scope.ctx).await?, true, scope.ctx).await?;
        }
        let requirements = JobRequirements::new(Job { task: Task::Check, location: Some(location.clone()) })?;
        slot.run(&plan.name, &template, &requirements.for_request(&operation.id), scope.ctx, scope.report).await
    };
    match catch_problem(job.await)? {
        Ok(JobState::Done(_)) => done(),
        // The control plane still serves, so only the stage's time limit ends the retries.
        Ok(JobState::Failed(failure, pod)) if failure.is_unfinished || failure.is_transient => {
            slot.retry(&pod, operation.since, scope.ctx, scope.report).await?;
            Ok(Progress::Waiting(Problem::new(Reason::JobFailed, failure.message)))
        }
        Ok(JobState::Failed(failure, _)) => failed(&failure.message),
        Ok(JobState::Running(problem)) if !problem.reason.is_routine() => Ok(Progress::Waiting(problem)),
        Ok(_) => waiting(format!("verifying Backup {name:?}")),
        // A temporary error, such as an exceeded quota, is retried. An object with another owner fails the operation.
        Err(problem) if problem.reason.needs_retry() && problem.reason != Reason::NotOwned => Err(problem.into()),
        Err(problem) if problem.reason.is_routine() => Ok(Progress::Waiting(problem)),
        // The Backup's controller recreates its Secret from the platform's store.
        Err(problem) if problem.reason == Reason::SecretMissing && location.is_in_platform_store() => {
            Ok(Progress::Waiting(problem))
        }
        Err(problem) => Ok(Progress::Failed(problem.message)),
    }
}

/// Waits for the Etcd that a move leads to. It first starts empty, to show that its volumes and its image work before
/// the API servers are stopped.
fn await_own_etcd(scope: &mut Scope<'_>, plan: &Plan<'_>) -> TaskResult {
    let Some(etcd) = scope.ctx.cached(&scope.children.etcds, &plan.children.etcd) else {
        return waiting(format!("creating Etcd {:?} to move the data into", plan.children.etcd));
    };
    let Err(problem) = etcd.contents.ready.clone() else { return done() };
    let problem = relocate_problem(problem, "etcd.managed");
    Ok(Progress::Waiting(Problem::new(problem.reason, format!("the move waits for the new etcd: {problem}"))))
}

async fn ask_kubelets(scope: &mut Scope<'_>, plan: &Plan<'_>, access: &Access) -> TaskResult {
    scope.report.retry_every(RETRY);
    let tenant = probe::operator_client(plan, &access.endpoint, scope.ctx).await?;
    let nodes = async { tenant?.nodes("Version").await }.await.map_err(|error| {
        let message = format!("spec.version: {} waits until the kubelets' versions can be read: {error}", plan.version);
        Problem::new(Reason::UpgradeHeld, message)
    })?;
    Ok(check_kubelets(&plan.version, &nodes).map(|()| Outcome::default()).into())
}

async fn back_up(scope: &mut Scope<'_>, plan: &Plan<'_>, operation: &Operation) -> TaskResult {
    let cause = if matches!(operation.request.action, Action::Upgrade(_)) { UPGRADE } else { RESTORE };
    let Err(problem) = backups::ensure_backup(scope, plan, cause, &operation.backup_suffix()).await? else {
        return done();
    };
    let advice = match &operation.request.action {
        Action::Upgrade(_) => return Ok(Progress::Waiting(problem)),
        _ if problem.reason.is_routine() || !operation.stage.is_preparation() => "",
        Action::Move(_) => ". To cancel the move to another etcd, revert spec.etcd",
        _ => ". To restore without this backup, run `matryoshka restore` again with --no-save",
    };
    Ok(Progress::Waiting(Problem::new(problem.reason, format!("backing up the current data: {problem}{advice}"))))
}

/// Adds the Backup's encryption keys to the control plane's, if the Backup still exists.
async fn merge_keys(scope: &mut Scope<'_>, plan: &Plan<'_>, operation: &Operation) -> ReconcileResult<Outcome> {
    let Some(backup) = scope.caches.backup(operation.backup.as_ref(), scope.ctx) else { return Ok(Outcome::default()) };
    let contents = backup.read_contents(scope.ctx).await?;
    let has_foreign_tokens = origin::merge_keys(plan, &contents, scope.ctx).await?;
    Ok(Outcome { is_encrypted: Some(contents.root("encryption").is_some()), has_foreign_tokens, ..Outcome::default() })
}

/// Waits for the Etcd's controller to load the data. `lifecycle::posture` asks for that in the Etcd's `spec.rebuild`.
fn await_rebuild(scope: &mut Scope<'_>, plan: &Plan<'_>, operation: &Operation) -> Progress<Outcome> {
    let etcd = scope.ctx.cached(&scope.children.etcds, &plan.children.etcd);
    let state = etcd.as_ref().and_then(|etcd| etcd.contents.rebuilding.clone());
    let state = state.filter(|state| state.token == operation.attempt_token());
    if let Some((outcome, choice)) = state.and_then(|state| Some((state.outcome?, state.choice))) {
        let is_from_backup = choice.is_some_and(|choice| choice.is_from_backup);
        return outcome.map_or_else(Progress::Failed, |summary| {
            Progress::Done(Outcome { summary, is_from_backup, ..Outcome::default() })
        });
    }
    Progress::Waiting(match etcd.and_then(|etcd| etcd.contents.ready.clone().err()) {
        Some(problem) if problem.reason != Reason::RollingOut => {
            Problem::new(problem.reason, format!("etcd: {problem}"))
        }
        _ => Problem::new(Reason::Working, format!("waiting for Etcd {:?} to load the data", plan.children.etcd)),
    })
}

/// Runs the job that replaces the tenant's etcd keys with those of the backup.
async fn load_into_shared_etcd(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    operation: &Operation,
    store: &StoreName,
) -> TaskResult {
    let name = operation.backup.clone().unwrap_or_default();
    let secret = store.object_name(&plan.name);
    let info = scope.caches.backup(Some(&name), scope.ctx).and_then(|backup| backup.info.clone());
    let Some((location, index)) = info.and_then(|info| Some((info.location, info.index?))) else {
        let message =
            format!("Backup {name:?} is gone; restore another, or create one of that name with spec.existing");
        return Ok(Progress::Waiting(Problem::new(Reason::NoBackup, message)));
    };
    if plan.record.identity.is_none() || scope.ctx.secret(&secret).await?.is_none() {
        return waiting(format!("waiting for the shared {store}"));
    }
    let connection = shared_connection(store, &plan.namespace(), &plan.name, &plan.record);
    let prefix = plan.shared_keys(store).prefix;
    let load = Load { servers: connection.servers.clone(), prefix, is_clone: operation.is_clone() };
    let requirements = JobRequirements::new(Job { task: Task::Load(load), location: Some(location) })?;
    let requirements = requirements.for_request(&operation.attempt_token()).etcd(&connection)?;
    let slot = job_slot(scope.caches, plan);
    let template = JobTemplate::new(&plan.job_model_for(&index), &scope.controller.settings)?;
    match slot.run(&plan.name, &template, &requirements, scope.ctx, scope.report).await? {
        JobState::Done(revision) => {
            let old_revision = index.revision;
            let new_revision = revision.as_i64().unwrap_or_default();
            // Clients of another etcd may have seen a revision that this one hasn't reached.
            let has_old_clients =
                matches!(operation.request.action, Action::Move(_) | Action::InitialRestore { is_clone: false, .. });
            let has_lower_revision = has_old_clients && new_revision < old_revision;
            let warning = format!(
                ". The revision fell from {old_revision} to {new_revision}, so restart the kubelets and every other \
                 client that watches"
            );
            let summary = format!("Restored Backup {name:?}{}", if has_lower_revision { &warning } else { "" });
            Ok(Progress::Done(Outcome { summary, is_from_backup: true, has_lower_revision, ..Outcome::default() }))
        }
        JobState::Running(problem) if !problem.reason.is_routine() => Ok(Progress::Waiting(problem)),
        JobState::Running(_) | JobState::Serving(_) => waiting(format!("loading the data into the shared {store}")),
        JobState::Failed(failure, pod) if failure.needs_retry(operation.since) => {
            slot.retry(&pod, operation.since, scope.ctx, scope.report).await?;
            Ok(Progress::Waiting(Problem::new(Reason::JobFailed, failure.message)))
        }
        JobState::Failed(failure, _) => Ok(Progress::Failed(failure.message)),
    }
}

async fn refresh_tenant(scope: &mut Scope<'_>, plan: &Plan<'_>, access: &Access, operation: &Operation) -> TaskResult {
    scope.memory.probe.forget_applied_objects();
    let trusted_cas = refresh::trusted_cas(plan, scope.ctx).await?;
    let tenant = probe::operator_client(plan, &access.endpoint, scope.ctx).await?;
    let refreshed = async {
        let tenant = tenant?;
        refresh::set_trusted_cas(&tenant, &trusted_cas).await?;
        refresh::release_leases(&tenant, plan, operation.since).await?;
        match operation.has_foreign_tokens {
            true => scope.memory.secret_rewrite.reissue_tokens(&tenant, &operation.id).await,
            false => Ok(true),
        }
    };
    let refreshed = refreshed.await;
    let waited = Timestamp::now().duration_since(operation.since).unsigned_abs();
    // The host's Service proxy takes a moment to find a new pod, so early failures are retried quickly and not
    // reported.
    scope.report.requeue_after((waited / 40).clamp(Duration::from_millis(250), Duration::from_secs(30)));
    match refreshed {
        Ok(true) => done(),
        Err(error) if waited > Duration::from_secs(60) => Ok(Progress::Waiting(error.problem())),
        _ => waiting("starting on the new data"),
    }
}
