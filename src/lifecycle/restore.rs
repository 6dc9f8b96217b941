//! The operations that replace a control plane's data: a restore, a recovery, and a move to another etcd.
//!
//! All three stop the components (the API server, the controller manager and the scheduler), load data, and start the
//! components again. A move is a restore of a backup that it takes once the API servers have stopped.

use k8s_openapi::jiff::SignedDuration;

use super::{
    Action, BackupFacts, Datastore, Marker, Observed, Operation, Outcome, Progress, Record, Request, Source, Stage,
    Step, admit::Obstacle, encryption::Encryption,
};
use crate::{
    api::{
        matryoshka::OperationPhase,
        problem::{Problem, Reason},
    },
    util::time::later,
};

/// A load that failed and can't be given up is tried again after this pause, times the number of attempts up to ten.
const RETRY_PAUSE: SignedDuration = SignedDuration::from_secs(30);

fn refuse<T>(why: impl Into<String>) -> Result<T, Obstacle> {
    Err(Obstacle::Refuse(why.into()))
}

fn usable_backup<'a>(record: &Record, name: &str, seen: &'a Observed) -> Result<&'a BackupFacts, Obstacle> {
    let Some(backup) = seen.backup(name) else {
        return refuse(format!("there is no Backup {name:?} in this namespace. Request a restore of one that exists"));
    };
    match backup.obstacle() {
        Some(problem) if problem.reason.is_temporary() => {
            Err(Obstacle::WaitUntil(format!("its backup is ready. {problem}")))
        }
        Some(problem) => refuse(&problem.message),
        None if backup.identity.is_none() || backup.identity != record.identity => refuse(format!(
            "Backup {name:?} is of another control plane. Choose one of this control plane's backups, or copy the \
             other control plane with `matryoshka clone`"
        )),
        None => Ok(backup),
    }
}

pub(super) fn check_restore(record: &Record, backup: &str, seen: &Observed) -> Result<(), Obstacle> {
    if !record.has_volumes() && record.datastore.shared().is_none() {
        return refuse(
            "a restore needs a shared etcd or a managed one with volumes, and this control plane's etcd is \
             ephemeral or external",
        );
    }
    let Some((_, version)) = &usable_backup(record, backup, seen)?.contents else { return Ok(()) };
    let wanted = &seen.desired.version;
    let mismatch = format!("Backup {backup:?} was taken with Kubernetes {version}, and spec.version is {wanted}");
    match wanted.minors_after(version) {
        _ if wanted < version => refuse(format!("{mismatch}. Raise spec.version to {version} first")),
        2.. => refuse(format!(
            "{mismatch}. Data can't skip a minor, so set spec.version to {version} first. If any node's kubelet is \
             newer than that, replace the node after the restore"
        )),
        _ => Ok(()),
    }
}

pub(super) fn check_recovery(record: &Record, backup: Option<&String>, seen: &Observed) -> Result<(), Obstacle> {
    match backup {
        _ if !record.has_volumes() => {
            refuse("a recovery needs a managed etcd with volumes. On a shared etcd, restore a backup instead")
        }
        _ if seen.etcd.has_quorum => {
            refuse("etcd has a quorum, so it needs no recovery. To go back to a backup, use `matryoshka restore`")
        }
        Some(name) => usable_backup(record, name, seen).map(drop),
        None => Ok(()),
    }
}

pub(super) fn check_move(record: &Record, target: &Datastore, seen: &Observed) -> Result<(), Obstacle> {
    if seen.desired.has_encryption_flag || seen.keys.as_ref().is_some_and(|keys| keys.has_own_encryption) {
        return refuse(
            "the API server uses a custom encryption configuration, so values might not decrypt under another etcd \
             prefix. Change spec.etcd back",
        );
    }
    if let Datastore::External { prefix } = &record.datastore {
        let keeps_prefix = prefix == Datastore::DEFAULT_PREFIX && target.is_managed();
        let keys = seen.keys.as_ref().ok_or(Obstacle::WaitUntil("the control plane's keys are usable".into()))?;
        if keys.binds_values_to_keys && !keeps_prefix {
            return refuse(
                "the imported encryption key is of a kind whose values don't decrypt under another etcd prefix. \
                 Change spec.etcd back, and run `matryoshka rotate --only encryption-key` first",
            );
        }
    }
    match record.cleanup.contains(target) {
        true => Err(Obstacle::WaitUntil(format!("an earlier copy of the data has been deleted from {target}"))),
        false => Ok(()),
    }
}

/// Returns the newest good backup. Of the backups from before the last restore, only the restored one qualifies,
/// because the others hold data that the user chose to discard.
pub fn recovery_backup<'a>(record: &Record, backups: &'a [BackupFacts]) -> Option<&'a String> {
    let is_eligible = |backup: &&BackupFacts| {
        let (Some((taken_at, _)), None) = (&backup.contents, backup.obstacle()) else { return false };
        let is_rejected = record.last_restore.as_ref().is_some_and(|(used, at)| *used != backup.name && taken_at < at);
        !is_rejected && backup.identity.is_some() && backup.identity == record.identity
    };
    backups.iter().rfind(is_eligible).map(|backup| &backup.name)
}

/// Returns a new restore, recovery or move. `replaced` is the running operation that it replaces, if any.
pub(super) fn start(record: &Record, request: Request, replaced: Option<Operation>, seen: &Observed) -> Operation {
    let mut operation = Operation::new(request, Stage::Checking, seen.now);
    // etcd has no quorum, so a recovery has nothing to back up and skips the preparation.
    if let Action::Recover { backup } = &operation.request.action {
        operation.backup = backup.as_ref().or(recovery_backup(record, &seen.backups)).cloned();
        operation.stage = Stage::Stopping;
    }
    update_pin(&mut operation, false, seen);
    // A move never changes the data in use, so nothing carries over from one. From any other operation, the new one
    // takes over the pinned pod settings (see `update_pin`).
    let Some(replaced) = replaced.filter(|replaced| replaced.request.action.move_target().is_none()) else {
        return operation;
    };
    operation.pinned_at_generation = replaced.pinned_at_generation.or(operation.pinned_at_generation);
    if replaced.stage == Stage::Loading || (replaced.stage == Stage::Stopping && replaced.may_have_changed_data) {
        // The data may be half replaced, so the components must stay down, and there is nothing to back up.
        operation.stage = Stage::Stopping;
        operation.may_have_changed_data = true;
        operation.marker_revision = replaced.marker_revision;
    }
    operation
}

/// Returns what the operation waits for, if it stays in its stage.
pub(super) fn advance(
    step: &mut Step,
    mut operation: Operation,
    result: Progress<Outcome>,
    seen: &Observed,
) -> Option<Problem> {
    if let Some((why, blocks_move)) = cancellation(&operation, seen) {
        give_up(step, OperationPhase::Cancelled, why.into(), blocks_move, seen);
        return None;
    }
    let is_move = operation.request.action.move_target().is_some();
    let result = interpret(&step.record, &operation, result, seen);
    let waiting = match check_before_stopping(&step.record, &operation, result, seen) {
        Progress::Done(outcome) => {
            complete_stage(step, operation, outcome, seen);
            return None;
        }
        Progress::Failed(why) if operation.can_roll_back() || is_untouched(&step.record, &operation, seen) => {
            give_up(step, OperationPhase::Failed, why, true, seen);
            return None;
        }
        Progress::Failed(why) => schedule_retry(step, &mut operation, &why, seen),
        Progress::Waiting(problem) => problem,
    };
    let is_overdue = seen.now >= operation.deadline();
    // Two operations keep waiting past their deadline: a recovery, which has no working state to return to, and a move
    // that is only preparing, while the control plane still serves.
    let keeps_waiting =
        matches!(operation.request.action, Action::Recover { .. }) || (is_move && operation.stage.is_preparation());
    if is_overdue && operation.can_roll_back() && !keeps_waiting {
        let why = format!("the stage {:?} missed its deadline: {waiting}", operation.stage);
        give_up(step, OperationPhase::Failed, why, true, seen);
        return None;
    }
    update_pin(&mut operation, is_overdue || !waiting.reason.is_routine(), seen);
    step.record.operation = Some(operation);
    Some(waiting)
}

/// Pins the pod settings to those that last worked, if a restore begins while the control plane serves. If the restore
/// gets stuck and the spec has been edited since, the pin is removed, because the edit may fix the problem.
fn update_pin(operation: &mut Operation, is_stuck: bool, seen: &Observed) {
    let is_restore = matches!(operation.request.action, Action::Restore { .. });
    let pin = &mut operation.pinned_at_generation;
    if operation.stage.is_preparation() && is_restore && seen.components.is_serving {
        *pin = seen.desired.generation;
    }
    pin.take_if(|generation| is_stuck && Some(*generation) != seen.desired.generation);
}

/// Returns why the operation is cancelled, and whether a move then stays cancelled until the spec changes.
fn cancellation(operation: &Operation, seen: &Observed) -> Option<(&'static str, bool)> {
    let request = &operation.request;
    let is_withdrawn =
        request.source != Source::Spec && !seen.requests.iter().any(|other| other.token == request.token);
    match &request.action {
        _ if !operation.can_roll_back() => None,
        Action::Move(target) if *target != seen.desired.datastore => Some(("spec.etcd has changed again", false)),
        _ if seen.cancelled.contains(&request.resource_name(&seen.name, &operation.id)) => {
            Some(("the operation was cancelled", true))
        }
        _ if is_withdrawn && operation.stage.is_preparation() => Some(("the request was withdrawn", false)),
        _ => None,
    }
}

fn give_up(step: &mut Step, phase: OperationPhase, why: String, blocks_move: bool, seen: &Observed) {
    let was_moving = step.record.move_target().is_some();
    step.record.end_operation(phase, why, seen.now);
    if was_moving && blocks_move {
        // The spec may have changed since the move began. The failure gets the current generation's token, so that only
        // a later change starts the move again.
        step.record.failed_move = step.record.last_request.clone();
        step.record.failed_move.iter_mut().for_each(|failure| failure.token = seen.desired.move_token());
    }
}

/// Returns what a task's result means for the operation's stage.
fn interpret(record: &Record, operation: &Operation, result: Progress<Outcome>, seen: &Observed) -> Progress<Outcome> {
    let components = &seen.components;
    let is_move = operation.request.action.move_target().is_some();
    let wait = |reason: Reason, message: String| Progress::Waiting(Problem::new(reason, message));
    match (operation.stage, result) {
        (Stage::BackingUp, _) if !needs_backup(record, operation, seen) => Progress::Done(Outcome::default()),
        // The API is down while a move saves and loads, so the first failure ends the move.
        (Stage::Saving, Progress::Waiting(problem))
            if !problem.reason.is_routine() && problem.reason != Reason::RequestFailed =>
        {
            Progress::Failed(problem.message)
        }
        (Stage::Loading, Progress::Waiting(problem)) if is_move && problem.reason == Reason::JobFailed => {
            Progress::Failed(problem.message)
        }
        (Stage::Starting, Progress::Waiting(_)) if let Some(fault) = &components.fault => wait(
            fault.reason,
            format!(
                "the API server doesn't start on the new data: {fault}. If the data is the cause, restore an earlier backup"
            ),
        ),
        (_, result) => result,
    }
}

/// Holds an operation in its preparation until the serving pods are known to be able to start again, and until a shared
/// etcd answers. Otherwise returns `result` unchanged.
fn check_before_stopping(
    record: &Record,
    operation: &Operation,
    result: Progress<Outcome>,
    seen: &Observed,
) -> Progress<Outcome> {
    if !operation.stage.is_preparation() || !matches!(result, Progress::Done(_)) {
        return result;
    }
    let (components, action) = (&seen.components, &operation.request.action);
    let (noun, reason) = (action.noun(), action.reason());
    // A restore with pinned pod settings restarts the pods as they last worked, so it needn't wait for the new
    // settings.
    let is_untested = components.has_untested_settings && operation.pinned_at_generation.is_none();
    let wait_message = format!(
        "the {noun} waits for a rollout to finish, because it stops the control plane's pods, which might not start \
         again with untested settings"
    );
    Progress::Waiting(match (&components.unfinished_rollout, record.datastore.shared()) {
        (Some(problem), _) if components.is_serving => Problem::new(
            if problem.reason.is_routine() { reason } else { problem.reason },
            format!("{wait_message}: {problem}"),
        ),
        _ if components.is_serving && is_untested => Problem::new(reason, wait_message),
        (_, Some(store)) if seen.marker == Marker::Unknown => {
            Problem::new(Reason::StoreNotReady, format!("the {noun} waits for {store} to answer"))
        }
        _ => return result,
    })
}

/// Whether the operation backs up the current data first. A restore skips that if the user says so, or if the data is
/// missing or its etcd is down, because the restore would otherwise wait for a backup that can't be taken.
fn needs_backup(record: &Record, operation: &Operation, seen: &Observed) -> bool {
    // If the control plane served when the restore began, an etcd without a quorum may only be restarting.
    let has_served = operation.pinned_at_generation.is_some();
    let can_back_up = has_served || record.sleep.is_some() || seen.etcd.has_quorum || !record.datastore.is_managed();
    match operation.request.action {
        Action::Restore { saves_first, .. } => saves_first && can_back_up && !record.is_data_missing,
        _ => true,
    }
}

/// Whether a load that has failed left the old data complete.
fn is_untouched(record: &Record, operation: &Operation, seen: &Observed) -> bool {
    match operation.request.action {
        _ if operation.stage != Stage::Loading => false,
        Action::InitialRestore { .. } => false,
        // The Etcd puts new data in place only after it has been prepared in full.
        _ if record.datastore.is_managed() => !operation.may_have_changed_data,
        // A load into a shared etcd first deletes the key that marks the data as complete, so the data is intact if
        // that key still has its earlier revision.
        _ => operation.marker_revision.map(Marker::Present) == Some(seen.marker),
    }
}

fn schedule_retry(step: &mut Step, operation: &mut Operation, why: &str, seen: &Observed) -> Problem {
    let pause = RETRY_PAUSE * (operation.attempt.min(9) as i32 + 1);
    let due = *operation.retry_at.get_or_insert(later(seen.now, pause));
    step.requeue_at(due);
    if seen.now >= due {
        operation.attempt = operation.attempt.saturating_add(1);
        operation.retry_at = None;
        if operation.request.action == (Action::Recover { backup: None }) {
            operation.backup = recovery_backup(&step.record, &seen.backups).cloned();
        }
    }
    let (prefix, advice) = match operation.request.action {
        Action::InitialRestore { .. } => (
            "spec.restoreFrom: ",
            "To start over, delete the control plane and its data with `matryoshka delete NAME --purge`, and create \
             it again",
        ),
        _ => (
            "",
            "The data in etcd may be incomplete, so the API stays down. To try another backup, run \
             `matryoshka restore NAME --backup BACKUP`",
        ),
    };
    Problem::new(Reason::JobFailed, format!("{prefix}{why}. The job will be retried. {advice}"))
}

fn complete_stage(step: &mut Step, mut operation: Operation, outcome: Outcome, seen: &Observed) {
    let record = &mut step.record;
    let target = operation.request.action.move_target().cloned();
    let may_be_encrypted = outcome.is_encrypted.is_some_and(|is_encrypted| is_encrypted || record.encryption.is_some());
    if may_be_encrypted && !seen.desired.has_encryption_flag {
        // The restored data may use any of the keys, so all of it has to be rewritten.
        record.encryption = Some(Encryption::default());
    }
    operation.has_foreign_tokens |= outcome.has_foreign_tokens;
    let next = match operation.stage {
        Stage::Checking if needs_backup(record, &operation, seen) => Stage::BackingUp,
        Stage::Checking | Stage::BackingUp => {
            operation.marker_revision = if let Marker::Present(revision) = seen.marker { Some(revision) } else { None };
            Stage::Stopping
        }
        Stage::Stopping if target.is_some() => Stage::Saving,
        Stage::Stopping => Stage::Loading,
        Stage::Saving => {
            operation.backup = Some(format!("{}-{}", seen.name, operation.backup_suffix()));
            Stage::Loading
        }
        Stage::Loading => {
            (record.has_data, record.is_data_missing) = (true, false);
            operation.summary = outcome.summary;
            operation.has_lower_revision = outcome.has_lower_revision;
            // A recovery that used a surviving member's data has loaded none of the backup's service-account tokens.
            operation.has_foreign_tokens &= outcome.is_from_backup;
            if let Some(target) = target {
                operation.summary = format!("Moved to {target}. {}", operation.summary);
                record.cleanup.push(std::mem::replace(&mut record.datastore, target));
                record.is_ephemeral = false;
            } else if let Some(name) = operation.backup.as_ref()
                && outcome.is_from_backup
            {
                // The data is now of the backup's version, so the spec may go back to that version too.
                let version = seen
                    .backup(name)
                    .and_then(|backup| backup.contents.as_ref())
                    .map(|(_, version)| version.tag.clone());
                record.version = version.or(record.version.take());
                record.last_restore = Some((name.clone(), seen.now));
            }
            Stage::Starting
        }
        Stage::Starting | Stage::RollingAPIServers | Stage::RollingControllers => {
            record.end_operation(OperationPhase::Succeeded, operation.summary.clone(), seen.now);
            if target.is_some() {
                step.event(if operation.has_lower_revision { "Warning" } else { "Normal" }, "Moved", operation.summary);
            }
            return;
        }
    };
    operation.enter(next, seen.now);
    record.operation = Some(operation);
}

/// Describes the operation's stage, for when the stage's task has reported no progress.
pub(super) fn describe(operation: &Operation) -> &'static str {
    match operation.stage {
        Stage::Checking if operation.backup.is_some() => "checking the backup",
        Stage::Checking => "checking the etcd that the data moves to",
        Stage::BackingUp => "backing up the current data",
        Stage::Stopping => "stopping the API servers and the controllers",
        Stage::Saving => "saving the data to move it",
        Stage::Loading => "loading the data",
        Stage::Starting | Stage::RollingAPIServers | Stage::RollingControllers => "starting on the new data",
    }
}
