//! Collects what a reconcile found, and builds the status from it. This module does no I/O.

use std::time::Duration;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use super::pacing::{Requeue, set_earliest};
use crate::api::{
    problem::{Problem, Reason},
    status::Status,
};

/// The length in bytes at which the message of a condition or an Event is cut.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

pub struct Report<Details> {
    /// The kind's own status fields. They start as a copy of the last status, so that a failed reconcile loses nothing.
    pub details: Details,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    /// Why the spec isn't fully met, although the resource may be ready.
    pub unfinished: Option<Problem>,
    pub(super) next: Requeue,
    conditions: Vec<Condition>,
    previous: Vec<Condition>,
    generation: Option<i64>,
    now: Time,
}

impl<Details: Clone> Report<Details> {
    pub(super) fn new(previous: &Status<Details>, generation: Option<i64>, now: Timestamp) -> Self {
        Self {
            details: previous.details.clone(),
            ignored: Vec::new(),
            unfinished: None,
            next: Requeue::default(),
            conditions: Vec::new(),
            previous: previous.conditions.clone(),
            generation,
            now: Time(crate::util::time::whole_second(now)),
        }
    }

    /// Sets a condition. A condition that a reconcile doesn't set is removed from the status.
    pub fn condition(&mut self, type_: &str, status: ConditionStatus, reason: &str, message: &str) {
        let status = format!("{status:?}");
        let unchanged = self.previous.iter().find(|old| old.type_ == type_ && old.status == status);
        self.conditions.push(Condition {
            type_: type_.into(),
            status,
            reason: reason.into(),
            message: shorten(message),
            observed_generation: self.generation,
            last_transition_time: unchanged.map_or(&self.now, |old| &old.last_transition_time).clone(),
        });
    }

    /// Sets a condition to true with its own type as the reason, or to false with the problem's reason.
    pub fn outcome(&mut self, type_: &str, outcome: &Result<String, Problem>) {
        match outcome {
            Ok(message) => self.condition(type_, ConditionStatus::True, type_, message),
            Err(Problem { reason, message }) => {
                self.condition(type_, ConditionStatus::False, &format!("{reason:?}"), message)
            }
        }
    }

    /// Carries the wanted conditions over from the last status, for a reconcile that ends before it can evaluate them.
    pub fn retain_conditions(&mut self, is_wanted: impl Fn(&str) -> bool) {
        let is_set = |type_: &str| self.conditions.iter().any(|condition| condition.type_ == type_);
        let kept = self.previous.iter().filter(|old| is_wanted(&old.type_) && !is_set(&old.type_));
        let kept: Vec<_> = kept.map(|old| Condition { observed_generation: self.generation, ..old.clone() }).collect();
        self.conditions.extend(kept);
    }

    pub fn requeue_after(&mut self, delay: Duration) {
        set_earliest(&mut self.next.within, delay);
    }

    pub fn requeue_at(&mut self, time: Timestamp) {
        set_earliest(&mut self.next.at, time);
    }

    /// Requests a periodic reconcile that may repeat forever. With many tenants the period is lengthened.
    pub fn poll_every(&mut self, period: Duration) {
        set_earliest(&mut self.next.poll, period);
    }

    /// Like [`Self::poll_every`], for a resource that is unhealthy or waits. These polls have a budget of their own.
    pub fn retry_every(&mut self, period: Duration) {
        set_earliest(&mut self.next.retry, period);
    }

    /// Returns how long the last status has had a condition with one of these reasons.
    pub fn failing_for(&self, reasons: &[Reason]) -> Option<Duration> {
        let is_listed = |old: &&Condition| reasons.iter().any(|reason| old.reason == format!("{reason:?}"));
        let since = self.previous.iter().filter(is_listed).map(|old| old.last_transition_time.0).max()?;
        Some(self.now.0.duration_since(since).unsigned_abs())
    }

    /// Returns the condition's last reason, if it was set for this generation. A true condition's reason is its type.
    pub fn last_reason(&self, type_: &str) -> Option<&str> {
        let condition =
            self.previous.iter().find(|old| old.type_ == type_ && old.observed_generation == self.generation);
        condition.map(|old| old.reason.as_str())
    }

    /// Whether this reconcile has set the condition to true, and the last status had it as false.
    pub fn has_turned_true(&self, type_: &str) -> bool {
        let has = |conditions: &[Condition], status: &str| {
            conditions.iter().any(|condition| condition.type_ == type_ && condition.status == status)
        };
        has(&self.previous, "False") && has(&self.conditions, "True")
    }

    /// Builds the status. Beside `Ready`, a problem sets `Stalled` if a user must act, and otherwise `Reconciling`,
    /// which are the conditions that kstatus reads. A resource that is stopped on purpose, such as a sleeping one, gets
    /// neither.
    pub(super) fn finish(mut self, outcome: &Result<String, Problem>, suspended_by: Option<&str>) -> Status<Details> {
        let controller_conditions = std::mem::take(&mut self.conditions);
        self.outcome("Ready", outcome);
        let unfinished = outcome.clone().err().or(self.unfinished.take());
        if let Some(Problem { reason, message }) = unfinished.filter(|problem| !problem.reason.is_at_rest()) {
            let type_ = if reason.stalls() { "Stalled" } else { "Reconciling" };
            self.condition(type_, ConditionStatus::True, &format!("{reason:?}"), &message);
        }
        if let Some(field) = suspended_by {
            self.outcome("Suspended", &Ok(format!("{field} stops all changes and repair")));
        }
        if !self.ignored.is_empty() {
            self.condition("FieldsIgnored", ConditionStatus::True, "NoEffect", &self.ignored.join("; "));
        }
        self.conditions.extend(controller_conditions);
        Status { observed_generation: self.generation, conditions: self.conditions, details: self.details }
    }
}

pub(super) fn shorten(message: &str) -> String {
    match message.len() {
        ..=MAX_MESSAGE_BYTES => message.into(),
        _ => format!("{}…", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finish(previous: &Status<()>, second: i64, outcome: Result<&str, Reason>) -> Status<()> {
        let outcome = outcome.map(String::from).map_err(|reason| Problem::new(reason, "why"));
        Report::new(previous, Some(1), Timestamp::new(second, 5).unwrap()).finish(&outcome, None)
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut status = Status::default();
        for (second, outcome, since, types) in [
            (1, Err(Reason::SecretMissing), 1, "Ready Reconciling"),
            (2, Err(Reason::InvalidSpec), 1, "Ready Stalled"),
            (3, Ok("one"), 3, "Ready"),
            (4, Ok("two"), 3, "Ready"),
        ] {
            status = finish(&status, second, outcome);
            assert_eq!(status.conditions[0].last_transition_time.0, Timestamp::from_second(since).unwrap());
            assert_eq!(
                status.conditions.iter().map(|condition| condition.type_.as_str()).collect::<Vec<_>>().join(" "),
                types
            );
        }
        assert_eq!(finish(&status, 5, Ok("two")), status);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(shorten(&"€".repeat(400)), format!("{}…", "€".repeat(333)));
    }
}
