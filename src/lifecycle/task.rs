//! The work that each stage needs. The controller does it, and passes the results to [`super::step`].
//!
//! Tasks follow from the saved [`Record`], so no work begins before its stage is stored. Every task is safe to repeat.

use super::{Action, Observed, Record, Stage, rotation, sleep, upgrade};
use crate::api::problem::Problem;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Operation(OperationTask),
    Rotation(rotation::RotationTask),
    Sleep(sleep::SleepTask),
    /// Deletes the copy of the data in the first datastore of the record's `cleanup`.
    CleanUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OperationTask {
    /// Reads the whole backup, and puts back any root key that is missing.
    VerifyBackup,
    /// Waits until the datastore that a move leads to works.
    CheckTarget,
    CheckKubelets,
    /// Takes the backup that [`super::Operation::backup_suffix`] names.
    BackUp,
    /// Waits until the components' pods are gone, and adds the backup's encryption keys to the control plane's.
    StopComponents,
    /// Replaces the data, in the datastore that a move leads to or else in the current one.
    LoadData,
    /// Waits until the API answers, and then updates the tenant's objects that refer to old pods or keys.
    RefreshTenant,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress<T = ()> {
    Done(T),
    Waiting(Problem),
    /// Repeating the task wouldn't help. The attempt that failed has changed no data, but an earlier one may have.
    Failed(String),
}

impl<T> From<Result<T, Problem>> for Progress<T> {
    fn from(result: Result<T, Problem>) -> Self {
        result.map_or_else(Self::Waiting, Self::Done)
    }
}

/// What an operation's task has found out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// What was loaded, in words.
    pub summary: String,
    /// The loaded data is the backup's, and not that of a surviving etcd member.
    pub is_from_backup: bool,
    /// The backup has encryption keys. None if the backup's keys weren't read.
    pub is_encrypted: Option<bool>,
    /// The backup's service-account tokens were signed with another key than the control plane's.
    pub has_foreign_tokens: bool,
    /// The datastore's revision is lower than one that clients have seen.
    pub has_lower_revision: bool,
}

/// Each result is None if there was no such task.
#[derive(Clone, Debug, Default)]
pub struct TaskResults {
    pub operation: Option<Progress<Outcome>>,
    pub rotation: Option<Progress>,
    /// The nodes that the rotation's task has seen with the old CA.
    pub old_nodes: Vec<String>,
    pub sleep: Option<Progress>,
    pub cleanup: Option<Progress>,
}

pub fn tasks(record: &Record, seen: &Observed) -> Vec<Task> {
    if seen.is_suspended {
        return Vec::new();
    }
    // After a move, the old copy of the data is deleted only once the control plane works on the new one.
    let works = seen.components.is_serving && seen.components.unfinished_rollout.is_none();
    let is_settled = record.operation.as_ref().is_none_or(|operation| !operation.stage.is_disruptive());
    let may_clean_up = !record.has_data || (works && is_settled && !record.is_data_missing);
    let tasks = [
        operation_task(record, seen).map(Task::Operation),
        rotation::task(record, seen).map(Task::Rotation),
        sleep::task(record, seen).map(Task::Sleep),
        (may_clean_up && !record.cleanup.is_empty()).then_some(Task::CleanUp),
    ];
    tasks.into_iter().flatten().collect()
}

fn operation_task(record: &Record, seen: &Observed) -> Option<OperationTask> {
    let operation = record.operation.as_ref()?;
    Some(match (operation.stage, &operation.request.action) {
        (Stage::Checking, Action::Move(_)) => OperationTask::CheckTarget,
        (Stage::Checking, Action::Upgrade(_)) => {
            upgrade::needs_kubelet_check(record, seen).then_some(OperationTask::CheckKubelets)?
        }
        (Stage::Checking, _) => OperationTask::VerifyBackup,
        (Stage::BackingUp | Stage::Saving, _) => OperationTask::BackUp,
        (Stage::Stopping, _) => OperationTask::StopComponents,
        (Stage::Loading, _) => OperationTask::LoadData,
        (Stage::Starting, _) => OperationTask::RefreshTenant,
        (Stage::RollingAPIServers | Stage::RollingControllers, _) => return None,
    })
}
