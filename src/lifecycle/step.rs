//! One step of a control plane's state machine: advance what is running, admit new requests, and say what is left to
//! do. A step turns the saved state, the [`Record`], into the next one.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    Action, Decision, Observed, Operation, Outcome, Progress, Record, Request, Source, Stage, TaskResults,
    admit::{Work, admit, check_overlaps},
    datastore, encryption, restore, rotation, sleep, upgrade,
};
use crate::{
    api::{
        matryoshka::{OperationPhase, OperationState, OperationType, UnfinishedOperation},
        problem::{Problem, Reason},
    },
    util::time::later,
};

/// `recoveryPolicy: Automatic` starts a recovery after the data has been lost for this long.
const RECOVERY_DELAY: Duration = Duration::from_secs(15);
const RECOVERY_INTERVAL: SignedDuration = SignedDuration::from_mins(10);
pub const CANCELLED_BEFORE_START: &str = "the operation was cancelled before it started";

#[derive(Debug, Default)]
pub struct Step {
    /// The record to save, before anything is rendered from it.
    pub record: Record,
    /// The Events to publish once the record is saved.
    pub events: Vec<Event>,
    /// When to step again, even if nothing changes.
    pub next_step_at: Option<Timestamp>,
    pub operations: Vec<UnfinishedOperation>,
    /// The state of the running restore, recovery or move.
    pub data_operation: Option<Problem>,
    /// Why a part of the spec can't be met until a person acts.
    pub blocker: Option<Problem>,
    /// The progress of other work, such as an upgrade or a rotation. The status shows a fault of the pods in
    /// preference.
    pub progress: Option<Problem>,
    pub may_back_up: bool,
    /// Completes the sentence "The update waits until ...", if an update of the class or the operator may not start.
    pub update_waits_until: Option<&'static str>,
}

#[derive(Debug)]
pub struct Event {
    pub type_: &'static str,
    pub reason: &'static str,
    pub message: String,
}

impl Step {
    pub(super) fn event(&mut self, type_: &'static str, reason: &'static str, message: String) {
        self.events.push(Event { type_, reason, message });
    }

    pub(super) fn requeue_at(&mut self, time: Timestamp) {
        self.next_step_at = Some(self.next_step_at.map_or(time, |earlier| earlier.min(time)));
    }
}

pub fn step(record: &Record, seen: &Observed, results: &TaskResults) -> Step {
    let mut step = Step { record: record.clone(), ..Step::default() };
    let mut waiting = None;
    let mut rotation_waiting = Some("the control plane is suspended".to_string());
    let mut pending = Vec::new();
    if !seen.is_suspended {
        // The task results belong to the stages in `record`, so those stages advance before any new work starts.
        let cleanup = advance_cleanup(&mut step.record, results.cleanup.as_ref());
        datastore::record_facts(&mut step.record, seen);
        rotation_waiting = rotation::advance(&mut step, results, seen);
        // Data that was loaded into a datastore which the control plane has just left doesn't count.
        let result = if step.record.datastore == record.datastore { results.operation.clone() } else { None };
        waiting = advance_operation(&mut step, result, seen);
        pending = admit_requests(&mut step, &mut waiting, seen);
        pending.extend(cleanup);
        sleep::advance(&mut step, results.sleep.as_ref(), seen);
        forget_reported(&mut step.record, seen);
    }
    let is_stuck = is_stuck(&step.record, waiting.as_ref(), seen);
    step.may_back_up = check_overlaps(Work::ScheduledBackup, &step.record, seen, is_stuck).is_ok();
    step.update_waits_until = check_overlaps(Work::PlatformUpdate, &step.record, seen, is_stuck).err();
    describe_operation(&mut step, waiting, seen);
    describe_rotation(&mut step, record, rotation_waiting, seen);
    step.progress = step.progress.take().or(pending.into_iter().next());
    step
}

/// Returns what is left of the cleanup.
fn advance_cleanup(record: &mut Record, result: Option<&Progress>) -> Option<Problem> {
    if result == Some(&Progress::Done(())) && !record.cleanup.is_empty() {
        record.cleanup.remove(0);
    }
    let doing = format!(
        "deleting the copy of the data that a change of spec.etcd has left unused in {}",
        record.cleanup.first()?
    );
    Some(match result {
        Some(Progress::Waiting(problem)) if !problem.reason.is_routine() => {
            Problem::new(problem.reason, format!("{doing}: {problem}"))
        }
        _ => Problem::new(Reason::Moving, doing),
    })
}

fn advance_operation(step: &mut Step, result: Option<Progress<Outcome>>, seen: &Observed) -> Option<Problem> {
    let operation = step.record.operation.clone()?;
    let result = result.unwrap_or_else(|| Progress::Waiting(progress(&operation)));
    match operation.request.action {
        Action::Upgrade(_) => upgrade::advance(step, operation, result, seen),
        _ => restore::advance(step, operation, result, seen),
    }
}

/// Says what the operation's stage does.
fn progress(operation: &Operation) -> Problem {
    let message = match &operation.request.action {
        Action::Upgrade(version) => upgrade::describe(operation.stage, version),
        _ => restore::describe(operation).into(),
    };
    Problem::new(operation.request.action.reason(), message)
}

fn is_stuck(record: &Record, waiting: Option<&Problem>, seen: &Observed) -> bool {
    let Some(operation) = &record.operation else { return false };
    let has_failing_pods = operation.stage >= Stage::RollingAPIServers && seen.components.fault.is_some();
    seen.now >= operation.deadline() || has_failing_pods || waiting.is_some_and(|problem| !problem.reason.is_routine())
}

/// Returns the users' unhandled requests, followed by those that the spec implies. An automatic recovery comes first. A
/// refused version or a failed move is noted in `step.blocker` instead.
fn new_requests(step: &mut Step, seen: &Observed) -> Vec<Request> {
    let (record, desired) = (&step.record, &seen.desired);
    let mut requests: Vec<Request> =
        seen.requests.iter().filter(|request| !record.has_handled(request)).cloned().collect();
    requests.extend(rotation::encryption_request(record, seen));
    match upgrade::request(record, seen) {
        Ok(request) => requests.extend(request),
        Err(refusal) => step.blocker = Some(refusal),
    }
    if record.datastore != desired.datastore && record.move_target() != Some(&desired.datastore) {
        match record.failed_move.as_ref().filter(|failure| failure.token == desired.move_token()) {
            None => requests.push(Request::new(
                &desired.move_token(),
                Source::Spec,
                Action::Move(desired.datastore.clone()),
            )),
            Some(failure) => {
                let why = format!("{}. To retry the move, make any change to the spec", failure.message);
                step.blocker = Some(data_stays(record, Reason::JobFailed, &why));
            }
        }
    }
    let is_repair =
        |request: &Request| matches!(request.action.type_(), OperationType::Restore | OperationType::Recover);
    let is_repairing = record.running().map(|(request, _)| request).chain(&requests).any(is_repair);
    if let Some(lost_for) = seen.etcd.lost_for
        && desired.recovers_automatically
        && record.has_volumes()
        && !is_repairing
    {
        let due = later(seen.now, RECOVERY_DELAY.saturating_sub(lost_for).try_into().unwrap_or_default());
        match record.last_automatic_recovery.map_or(due, |last| due.max(later(last, RECOVERY_INTERVAL))) {
            due if due > seen.now => step.requeue_at(due),
            _ => requests.insert(0, Request::new("recoveryPolicy", Source::Spec, Action::Recover { backup: None })),
        }
    }
    requests
}

fn data_stays(record: &Record, reason: Reason, why: &str) -> Problem {
    Problem::new(reason, format!("spec.etcd: the data stays in {}: {why}", record.datastore))
}

/// Starts, delays or refuses each new request, and returns why the delayed ones wait. `waiting` is what the running
/// operation waits for. It is cleared if a request replaces that operation.
fn admit_requests(step: &mut Step, waiting: &mut Option<Problem>, seen: &Observed) -> Vec<Problem> {
    let mut pending = Vec::new();
    for request in new_requests(step, seen) {
        if request.source == Source::Resource && seen.cancelled.contains(&request.token) {
            dismiss(step, request, OperationPhase::Cancelled, CANCELLED_BEFORE_START.into(), seen);
            continue;
        }
        match admit(&step.record, &request, seen, is_stuck(&step.record, waiting.as_ref(), seen)) {
            Decision::Start => start(step, request, false, seen),
            Decision::ReplaceRunning => {
                *waiting = None;
                start(step, request, true, seen);
            }
            Decision::Wait(problem) => {
                let state = OperationState { message: problem.message.clone(), ..Default::default() };
                let is_resource = request.source == Source::Resource;
                step.operations.extend(is_resource.then_some(UnfinishedOperation { name: request.token, state }));
                pending.push(problem);
            }
            // The spec repeats its requests at every step, so their refusals aren't recorded as failed operations.
            Decision::Refuse(why) if request.action.type_() == OperationType::Move => {
                step.blocker = Some(data_stays(&step.record, Reason::InvalidSpec, &why));
            }
            Decision::Refuse(_) if request.source == Source::Spec => {}
            Decision::Refuse(why) => dismiss(step, request, OperationPhase::Failed, why, seen),
        }
    }
    pending
}

/// Ends a request that never started.
fn dismiss(step: &mut Step, request: Request, phase: OperationPhase, message: String, seen: &Observed) {
    if request.action.type_() == OperationType::Rotate && phase == OperationPhase::Failed {
        step.event("Warning", "RotationRefused", format!("The rotation {:?} was refused: {message}", request.token));
    }
    step.record.mark_handled(&request);
    let id = request.new_id(seen.now);
    step.record.finish(request, id, OperationState { phase, message, ..Default::default() }, seen.now);
}

fn start(step: &mut Step, request: Request, replaces: bool, seen: &Observed) {
    let record = &mut step.record;
    let replaced = if replaces { record.operation.clone() } else { None };
    match &replaced {
        // The replaced operation has already loaded its data, so it counts as a success.
        Some(replaced) if replaced.stage == Stage::Starting => {
            record.end_operation(OperationPhase::Succeeded, replaced.summary.clone(), seen.now)
        }
        Some(_) => {
            let message = format!("the {} {:?} has replaced this operation", request.action.noun(), request.token);
            record.end_operation(OperationPhase::Cancelled, message, seen.now);
        }
        None => {}
    }
    record.mark_handled(&request);
    match request.action.type_() {
        OperationType::Rotate => rotation::start(record, request, seen),
        OperationType::Upgrade => record.operation = Some(upgrade::start(record, request, seen)),
        type_ => {
            if (type_, request.source) == (OperationType::Recover, Source::Spec) {
                record.last_automatic_recovery = Some(seen.now);
            }
            record.operation = Some(restore::start(record, request, replaced, seen));
        }
    }
}

/// Drops the results that their ControlPlaneOperation now shows, and those of a ControlPlaneOperation that is deleted.
fn forget_reported(record: &mut Record, seen: &Observed) {
    record.finished.retain(|finished| {
        let request = &finished.request;
        let is_deleted = request.source == Source::Resource && !seen.requests.contains(request);
        !is_deleted && !seen.reported.contains(&request.resource_name(&seen.name, &finished.id))
    });
}

/// Returns the phase of running work, and its state as a condition shows it.
fn with_deadline(step: &mut Step, problem: Problem, deadline: Timestamp, seen: &Observed) -> (OperationPhase, Problem) {
    if seen.now < deadline || seen.is_suspended {
        step.next_step_at = step.next_step_at.into_iter().chain((seen.now < deadline).then_some(deadline)).min();
        return (OperationPhase::Running, problem);
    }
    // `UpgradeHeld` keeps its reason past the deadline, because it lasts for as long as the user keeps old nodes.
    let reason = if problem.reason == Reason::UpgradeHeld { problem.reason } else { Reason::DeadlineExceeded };
    (OperationPhase::Stalled, Problem::new(reason, format!("{problem}. This stage was due to end at {deadline:.0}")))
}

/// Adds running work to `step.operations`. `why_not_cancelled` is shown if a user has set its `spec.cancel`.
fn list_unfinished(step: &mut Step, name: String, mut state: OperationState, why_not_cancelled: &str, seen: &Observed) {
    if seen.cancelled.contains(&name) && !seen.is_suspended {
        state.message = format!("spec.cancel has no effect, because {why_not_cancelled}. Progress: {}", state.message);
    }
    step.operations.push(UnfinishedOperation { name, state });
}

fn describe_operation(step: &mut Step, waiting: Option<Problem>, seen: &Observed) {
    let Some(operation) = step.record.operation.clone() else { return };
    let stage_progress = progress(&operation);
    let is_upgrade = operation.request.action.type_() == OperationType::Upgrade;
    let problem = match waiting {
        _ if seen.is_suspended => Problem::new(Reason::Suspended, format!("suspended while {stage_progress}")),
        Some(problem) if problem.reason.is_routine() => Problem::new(stage_progress.reason, problem.message),
        None if is_upgrade && let Some(fault) = &seen.components.fault => {
            Problem::new(stage_progress.reason, format!("{stage_progress}: {fault}"))
        }
        waiting => waiting.unwrap_or(stage_progress),
    };
    let (phase, problem) = with_deadline(step, problem, operation.deadline(), seen);
    let why_not_cancelled = match is_upgrade {
        true => "an upgrade is controlled by the ControlPlane's spec.version; change that field instead",
        false => "the data may have changed already. To undo the operation, restore a backup once it has ended",
    };
    let name = operation.request.resource_name(&seen.name, &operation.id);
    list_unfinished(step, name, operation.state(phase, problem.message.clone()), why_not_cancelled, seen);
    match is_upgrade {
        false => step.data_operation = Some(problem),
        true if problem.reason.is_routine() => step.progress = Some(problem),
        true => step.blocker = Some(problem),
    }
}

fn describe_rotation(step: &mut Step, earlier: &Record, waiting: Option<String>, seen: &Observed) {
    let Some(rotation) = step.record.trust.rotation.clone() else {
        let message = waiting.unwrap_or("rewriting the Secrets".into());
        let rewrite = encryption::needs_rewrite(&step.record, seen)
            .then(|| Problem::new(Reason::Rotating, format!("encryption: {message}")));
        step.progress = step.progress.take().or(rewrite);
        return;
    };
    let doing = rotation.describe();
    let is_new_stage = earlier
        .trust
        .rotation
        .as_ref()
        .is_none_or(|earlier| (&earlier.id, earlier.stage) != (&rotation.id, rotation.stage));
    if is_new_stage {
        step.event("Normal", "Rotating", format!("Began {doing}"));
    }
    let message = match waiting {
        Some(waiting) if !is_new_stage => format!("{doing}: {waiting}"),
        _ => doing,
    };
    let (phase, problem) = with_deadline(step, Problem::new(Reason::Rotating, message), rotation.deadline(seen), seen);
    let name = rotation.request.resource_name(&seen.name, &rotation.id);
    list_unfinished(
        step,
        name,
        rotation.state(phase, problem.message.clone(), seen),
        "a rotation can't be undone once it has created keys",
        seen,
    );
    step.progress = step.progress.take().or(Some(problem));
}
