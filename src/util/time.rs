//! Arithmetic on times that are stored in Kubernetes objects.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// Adds a duration without overflow. A tenant can edit stored times, and plain addition panics at the end of the range.
pub fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

/// Drops the fraction of a second, as storing a time in a status does, so that the time is the same when read back.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
