//! Decides whether a control plane's rollout of a change to its class or to the operator has ended or has failed.
//!
//! The rollout's state is in the status, and not in the record's ConfigMap. A tenant can edit that ConfigMap, and a
//! failed update stops the updates of all other tenants.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::{
    api::{
        matryoshka::PlatformUpdateState,
        problem::{Problem, Reason},
    },
    util::time::later,
};

/// The time limit for a control plane that was healthy. It leaves room for a pod that waits for a new host node.
const TIME_LIMIT: SignedDuration = SignedDuration::from_mins(20);
/// The time limit for a control plane that has a fault of its own, and so can't show whether the update works.
const UNHEALTHY_TIME_LIMIT: SignedDuration = SignedDuration::from_mins(2);

/// Whether the cause is in the tenant's own spec, objects or data, so that the updated pods aren't to blame.
fn is_tenants_fault(reason: Reason) -> bool {
    use Reason::*;
    let of_spec = matches!(reason, InvalidSpec | HostTaken | NotShared | NotOwned | Conflict);
    let of_objects =
        matches!(reason, SecretMissing | ConfigMapMissing | KeyMissing | InvalidSecret | InvalidIssuer | RootLost);
    let of_work = matches!(reason, Restoring | Moving | JobFailed | DeadlineExceeded | FallingAsleep | Asleep | Waking);
    of_spec || of_objects || of_work || reason == StoreFull
}

/// Returns the update's next state, or None once it has ended. `unfinished` is what keeps the pods from being up to
/// date.
pub fn advance(
    mut update: PlatformUpdateState,
    unfinished: Option<&Problem>,
    generation: Option<i64>,
    now: Timestamp,
) -> Option<PlatformUpdateState> {
    let reason = unfinished?.reason;
    // After an edit of the spec, either the edit or the update may have broken the pods, so the update isn't blamed.
    let is_edited = !update.has_failed && update.generation.is_some() && update.generation != generation;
    if is_tenants_fault(reason) && !update.has_failed {
        return None;
    }
    update.was_healthy &= !is_edited;
    let is_overdue = now > later(update.since.0, if update.was_healthy { TIME_LIMIT } else { UNHEALTHY_TIME_LIMIT });
    update.has_failed = update.was_healthy && (is_overdue || !reason.is_routine());
    // An update that can't be blamed for the fault ends at its time limit, so that it doesn't hold up other tenants.
    (update.was_healthy || !is_overdue).then_some(update)
}
