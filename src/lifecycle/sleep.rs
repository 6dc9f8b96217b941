//! Decides when a control plane sleeps, with its pods stopped, and when it wakes.
//!
//! To sleep, the gateway (the proxy that control planes share) starts to hold connections, and then the pods stop. On a
//! wake, the API server starts first, and the controllers follow.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Action, Observed, Progress, Record, Step,
    admit::{Work, check_overlaps},
};
use crate::{
    api::matryoshka::{RequestResult, SLEEP_ANNOTATION, SleepStage, UNTIL_WOKEN, WAKE_ANNOTATION},
    net::gateway_mode::GatewayMode,
    util::time::later,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sleep {
    pub stage: SleepStage,
    /// When the stage began.
    pub since: Timestamp,
    /// The gateway's last report of activity before the sleep. Any other report wakes the control plane.
    pub last_use: Option<String>,
    pub is_until_woken: bool,
    /// The generation of the spec that the pods last ran with.
    pub generation: Option<i64>,
    /// The wake waits for the pods to stop, or for other control planes to finish waking.
    pub is_wake_requested: bool,
}

#[derive(Clone, Debug, Default)]
pub struct SleepFacts {
    /// The values of the sleep annotation and of the wake annotation.
    pub sleep_request: Option<String>,
    pub wake_request: Option<String>,
    /// The gateway's last report of activity.
    pub last_use: Option<String>,
    /// For how long the control plane has been healthy with no new activity.
    pub idle_for: Duration,
    pub is_healthy: bool,
    /// This ControlPlane has never been ready. If its saved state says that it sleeps, a deleted ControlPlane of the
    /// same name left that state.
    pub is_new: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SleepTask {
    /// Fails if the tenant has a ready node.
    CheckNodes,
    /// Waits until every replica of the gateway holds new connections.
    AwaitGateway,
    StopComponents,
    /// Waits until few enough other control planes are waking.
    AwaitWakePermit,
    /// Releases the Leases of the pods that are gone, which the new controllers would otherwise wait out.
    ReleaseLeases,
}

impl Sleep {
    /// A stage that misses its deadline ends the sleep, and all pods then run as usual.
    fn deadline(&self) -> Option<Timestamp> {
        let seconds = match self.stage {
            SleepStage::Asleep => return None,
            SleepStage::Holding | SleepStage::Stopping | SleepStage::Starting => 600,
            SleepStage::Resuming => 15,
        };
        Some(later(self.since, SignedDuration::from_secs(seconds)))
    }
}

pub fn gateway_mode(record: &Record, idle_after: Option<Duration>) -> GatewayMode {
    match record.sleep.as_ref().filter(|sleep| sleep.stage != SleepStage::Resuming) {
        Some(sleep) if sleep.stage == SleepStage::Starting || sleep.is_wake_requested => GatewayMode::Hold,
        Some(sleep) if sleep.is_until_woken => GatewayMode::Refuse,
        Some(_) => GatewayMode::HoldAndWake,
        None => idle_after.map_or(GatewayMode::Forward, |idle| GatewayMode::ForwardAndReport(idle.as_secs() / 4)),
    }
}

fn new_request<'a>(record: &Record, key: &str, value: &'a Option<String>) -> Option<&'a String> {
    value.as_ref().filter(|value| !record.has_handled_value(key, value))
}

fn record_result(record: &mut Record, key: &str, token: &str, result: Result<&str, String>) {
    record.mark_value_handled(key, token);
    record.last_sleep_request = Some(RequestResult::new(token, result.map(String::from)));
}

/// Returns how long the control plane still has to be idle before it sleeps. The gateway's last report can be up to a
/// quarter of `idleAfter` older than the last use, so that quarter is added.
fn idle_time_left(seen: &Observed) -> Option<Duration> {
    seen.desired.idle_after.map(|idle| (idle + idle / 4).saturating_sub(seen.sleep.idle_for))
}

/// Whether there is work on the data or the keys, which needs the control plane awake.
fn has_work(record: &Record, seen: &Observed) -> bool {
    let is_rotation = |action: &Action| matches!(action, Action::Rotate(_));
    let is_requested = seen.requests.iter().any(|request| is_rotation(&request.action) && !record.has_handled(request));
    is_requested || record.running().next().is_some()
}

/// Only a healthy control plane may sleep, because nothing is repaired while it sleeps.
fn check_may_sleep(record: &Record, seen: &Observed) -> Result<(), String> {
    check_overlaps(Work::Sleep, record, seen, false)
        .map_err(|until| format!("the control plane can't sleep until {until}"))?;
    match seen.sleep.is_healthy && !has_work(record, seen) {
        true => Ok(()),
        false => Err("the control plane can't sleep while it is unhealthy or being changed. Check it with \
                      `matryoshka status`, and repeat the request when its UpToDate condition is True"
            .into()),
    }
}

fn reason_to_wake(record: &Record, sleep: &Sleep, seen: &Observed) -> Option<&'static str> {
    let (facts, may_wake_unasked) = (&seen.sleep, !sleep.is_until_woken);
    let reasons = [
        (new_request(record, WAKE_ANNOTATION, &facts.wake_request).is_some(), "a user asked for it"),
        (may_wake_unasked && facts.last_use.is_some() && facts.last_use != sleep.last_use, "a client has connected"),
        (may_wake_unasked && sleep.generation != seen.desired.generation, "the spec has changed"),
        (facts.is_new, "the ControlPlane was recreated"),
        (has_work(record, seen), "an operation needs the control plane"),
    ];
    reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
}

pub(super) fn task(record: &Record, seen: &Observed) -> Option<SleepTask> {
    let Some(sleep) = &record.sleep else {
        let wants_to_sleep = match new_request(record, SLEEP_ANNOTATION, &seen.sleep.sleep_request) {
            // The nodes are checked because a live one would wake the control plane at once. Connections don't end a
            // sleep that lasts until a user wakes it, so that needs no check.
            Some(token) => !token.ends_with(UNTIL_WOKEN),
            None => idle_time_left(seen) == Some(Duration::ZERO),
        };
        return (wants_to_sleep && check_may_sleep(record, seen).is_ok()).then_some(SleepTask::CheckNodes);
    };
    let wants_to_wake = sleep.is_wake_requested || reason_to_wake(record, sleep, seen).is_some();
    match sleep.stage {
        SleepStage::Holding => Some(SleepTask::AwaitGateway),
        SleepStage::Stopping => Some(SleepTask::StopComponents),
        SleepStage::Asleep => wants_to_wake.then_some(SleepTask::AwaitWakePermit),
        SleepStage::Starting => None,
        SleepStage::Resuming => Some(SleepTask::ReleaseLeases),
    }
}

pub(super) fn advance(step: &mut Step, result: Option<&Progress>, seen: &Observed) {
    match step.record.sleep.clone() {
        None => while_awake(step, result, seen),
        Some(sleep) => while_asleep(step, sleep, result == Some(&Progress::Done(())), seen),
    }
    step.record.sleep.as_ref().and_then(Sleep::deadline).into_iter().for_each(|deadline| step.requeue_at(deadline));
}

fn while_awake(step: &mut Step, node_check: Option<&Progress>, seen: &Observed) {
    let request = new_request(&step.record, SLEEP_ANNOTATION, &seen.sleep.sleep_request);
    let wake_request = new_request(&step.record, WAKE_ANNOTATION, &seen.sleep.wake_request);
    if let Some(token) = wake_request {
        record_result(&mut step.record, WAKE_ANNOTATION, token, Ok("The control plane is awake"));
    }
    // The control plane tries to sleep if a user asks, or if it is idle and nobody has just asked to wake it. Otherwise
    // this returns, and steps again when the idle time will be over.
    match idle_time_left(seen) {
        _ if request.is_some() => {}
        Some(Duration::ZERO) if wake_request.is_none() => {}
        Some(left) => return step.requeue_at(later(seen.now, left.try_into().unwrap_or_default())),
        None => return,
    }
    let is_until_woken = request.is_some_and(|token| token.ends_with(UNTIL_WOKEN));
    let may_sleep = match (check_may_sleep(&step.record, seen), node_check) {
        (Err(why), _) => Err(why),
        // A live node would wake it at once, unless it sleeps until a user wakes it.
        _ if is_until_woken => Ok(()),
        (_, Some(Progress::Done(()))) => Ok(()),
        (_, Some(Progress::Failed(why))) => Err(why.clone()),
        (_, Some(Progress::Waiting(problem))) => Err(problem.message.clone()),
        // An operation has only just ended, so the next reconcile checks the nodes.
        (_, None) => return,
    };
    if let Some(token) = request {
        record_result(
            &mut step.record,
            SLEEP_ANNOTATION,
            token,
            may_sleep.clone().map(|()| "The control plane is going to sleep"),
        );
    }
    step.record.sleep = may_sleep.ok().map(|()| Sleep {
        stage: SleepStage::Holding,
        since: seen.now,
        last_use: seen.sleep.last_use.clone(),
        is_until_woken,
        generation: seen.desired.generation,
        is_wake_requested: false,
    });
}

/// Advances every stage of sleep, from holding the clients to resuming after a wake.
fn while_asleep(step: &mut Step, mut sleep: Sleep, is_done: bool, seen: &Observed) {
    let is_waking = sleep.is_wake_requested || sleep.stage.is_waking();
    if let Some(token) = new_request(&step.record, SLEEP_ANNOTATION, &seen.sleep.sleep_request) {
        sleep.is_until_woken |= !is_waking && token.ends_with(UNTIL_WOKEN);
        let result = if is_waking {
            Err("the control plane is waking; repeat the request when it is ready".into())
        } else {
            Ok("The control plane sleeps")
        };
        record_result(&mut step.record, SLEEP_ANNOTATION, token, result);
    }
    if let Some(reason) = reason_to_wake(&step.record, &sleep, seen)
        && !is_waking
    {
        step.event("Normal", "Woken", format!("Waking, because {reason}"));
        (sleep.is_wake_requested, sleep.is_until_woken) = (true, false);
    }
    if let Some(token) = new_request(&step.record, WAKE_ANNOTATION, &seen.sleep.wake_request) {
        record_result(&mut step.record, WAKE_ANNOTATION, token, Ok("The control plane wakes"));
    }
    // None ends the sleep, and all pods then run as usual.
    let next = match sleep.stage {
        // An operation stops and starts the components by itself.
        _ if step.record.is_stopped_by_operation() => None,
        SleepStage::Holding if sleep.is_wake_requested => None,
        SleepStage::Holding if is_done => Some(SleepStage::Stopping),
        // The pods stop even if a wake is requested, so that no held connection reaches a pod that is about to stop.
        SleepStage::Stopping if is_done => Some(SleepStage::Asleep),
        SleepStage::Asleep if is_done && sleep.is_wake_requested => Some(SleepStage::Starting),
        SleepStage::Starting if seen.components.is_serving => Some(SleepStage::Resuming),
        SleepStage::Resuming if is_done => None,
        _ if sleep.deadline().is_some_and(|deadline| seen.now >= deadline) => None,
        stage => Some(stage),
    };
    let since = if next == Some(sleep.stage) { sleep.since } else { seen.now };
    sleep.is_wake_requested &= next != Some(SleepStage::Starting);
    step.record.sleep = next.map(|stage| Sleep { stage, since, ..sleep });
}
