//! Arithmetic on times that are stored in Kubernetes objects.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

/// Adds a duration without overflow. A tenant can edit stored times, and plain addition panics at the end of the range.
pub fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

/// Drops the fraction of a second, as a status does, so that the time which is read back is equal.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
