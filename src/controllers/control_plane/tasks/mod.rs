//! Runs the tasks that `lifecycle::tasks` chooses: operations, rotations, sleep and cleanup. A task only reports its
//! progress, and never changes the record, which is the ConfigMap that holds the control plane's lifecycle state.

mod operation;
mod rotation;
mod sleep;

use std::time::Duration;

use kube::api::DeleteParams;
pub use rotation::old_tokens_valid_until;
pub use sleep::SleepMemory;

use super::{Scope, access::Access, shared_store};
use crate::{
    api::{
        names,
        problem::{Problem, Reason},
    },
    controllers::{
        jobs::JobSlot,
        observed::{Caches, check_nodes},
    },
    lifecycle::{Datastore, Observed, OperationTask, Progress, Task, TaskResults},
    render::control_plane::Plan,
    runtime::{ReconcileResult, catch_problem},
};

const RETRY: Duration = Duration::from_secs(5);

pub async fn run(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    access: &Access,
    seen: &Observed,
    tasks: &[Task],
) -> ReconcileResult<TaskResults> {
    let needs_job =
        |task: &Task| matches!(task, Task::Operation(OperationTask::VerifyBackup | OperationTask::LoadData));
    if !seen.is_suspended && !tasks.iter().any(needs_job) {
        job_slot(scope.caches, plan).clear(scope.ctx).await?;
    }
    scope.memory.sleep.retain_for(plan.record.sleep.as_ref(), seen, scope.report);
    let mut results = TaskResults::default();
    for task in tasks {
        match *task {
            Task::Operation(task) => {
                results.operation = or_waiting(operation::run(scope, plan, access, seen, task).await, scope)?
            }
            Task::Rotation(task) => {
                results.rotation =
                    or_waiting(rotation::run(scope, plan, access, task, &mut results.old_nodes).await, scope)?
            }
            Task::Sleep(task) => results.sleep = or_waiting(sleep::run(scope, plan, access, seen, task).await, scope)?,
            Task::CleanUp => results.cleanup = or_waiting(clean_up(scope, plan).await, scope)?,
        }
    }
    Ok(results)
}

/// Turns a task's `Problem` into `Progress::Waiting` and schedules a retry, so that the reconcile continues.
fn or_waiting<T>(result: ReconcileResult<Progress<T>>, scope: &mut Scope<'_>) -> ReconcileResult<Option<Progress<T>>> {
    let result = catch_problem(result)?.inspect_err(|_| scope.report.retry_every(RETRY));
    Ok(Some(result.unwrap_or_else(Progress::Waiting)))
}

fn waiting<T>(message: impl Into<String>) -> ReconcileResult<Progress<T>> {
    Ok(Progress::Waiting(Problem::new(Reason::Working, message)))
}

/// Returns the handle that manages the one job pod, which verifies a backup or loads it into a shared etcd.
fn job_slot<'a>(caches: &'a Caches, plan: &Plan<'_>) -> JobSlot<'a> {
    JobSlot { caches, app: names::app_label("Restore", &plan.name) }
}

/// Reports whether the pods of the API server and the controllers have stopped.
///
/// With `skips_grace`, terminating pods are deleted with no grace period. That is safe, because they hold no data, and
/// an API server without etcd has no requests that it could finish.
async fn await_stopped(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    seen: &Observed,
    skips_grace: bool,
) -> ReconcileResult<Progress> {
    let pods = plan.children.components().map(|(_, app)| scope.ctx.group(&scope.caches.pods, &app));
    for pod in pods.iter().flatten().filter(|pod| skips_grace && pod.is_terminating() && !pod.is_finished) {
        scope
            .ctx
            .delete_quietly(&scope.caches.pods, &pod.name, &pod.uid, DeleteParams::default().grace_period(0))
            .await?;
    }
    if seen.components.are_stopped {
        Ok(Progress::Done(()))
    } else {
        check_nodes(pods.iter().flatten(), scope.report)?;
        waiting("stopping the API servers and the controllers")
    }
}

/// Deletes the unused copy of the data in the first datastore that the record lists.
async fn clean_up(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<Progress> {
    let (ctx, name) = (&mut *scope.ctx, &plan.children.etcd);
    match plan.record.cleanup.first() {
        // A tenant can edit the record, and a mistake there must not delete the data that is in use.
        Some(store) if *store == plan.record.datastore => {}
        Some(Datastore::Shared(store)) => shared_store::leave(scope, plan, store).await?,
        Some(Datastore::Managed) => match ctx.cached(&scope.children.etcds, name) {
            Some(etcd) if ctx.owns(&etcd.ownership) => {
                ctx.prune(&scope.children.etcds, name).await?;
                return waiting(format!("waiting for Etcd {name:?} to be deleted"));
            }
            // This control plane doesn't own the Etcd of that name, so it must not delete that Etcd's volumes.
            Some(_) => {}
            None => {
                let claims = ctx.group(&scope.caches.claims, &names::app_label("Etcd", name));
                for claim in claims.iter().filter(|claim| !claim.is_terminating) {
                    ctx.delete(
                        &scope.caches.claims,
                        &claim.name,
                        &claim.uid,
                        DeleteParams::default(),
                        "the data has moved",
                    )
                    .await?;
                }
                if !claims.is_empty() {
                    return waiting(format!("waiting for the volumes of Etcd {name:?} to be deleted"));
                }
            }
        },
        Some(Datastore::External { .. }) | None => {}
    }
    Ok(Progress::Done(()))
}
