//! Limits how long a finalizer may delay a deletion.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::core::ObjectMeta;

use crate::{
    api::problem::{Problem, Reason},
    runtime::{ReconcileError, ReconcileResult},
};

const TIMEOUT_ANNOTATION: &str = "matryoshka.onmetal.de/deletion-timeout";

pub struct DeletionTimeout {
    pub waited: SignedDuration,
    pub limit: SignedDuration,
}

impl DeletionTimeout {
    pub fn of(metadata: &ObjectMeta) -> Self {
        let requested =
            metadata.annotations.as_ref().and_then(|annotations| annotations.get(TIMEOUT_ANNOTATION)?.parse().ok());
        let waited = metadata.deletion_timestamp.as_ref().map(|time| Timestamp::now().duration_since(time.0));
        Self { waited: waited.unwrap_or_default(), limit: requested.unwrap_or(SignedDuration::from_mins(10)) }
    }

    /// Until the timeout, returns the problem as an error, which blocks the deletion. After it, returns `Ok(problem)`.
    pub fn wait_for(&self, problem: Problem) -> ReconcileResult<Problem> {
        if self.waited < self.limit { Err(waiting(problem, self.limit)) } else { Ok(problem) }
    }
}

pub fn waiting(problem: Problem, limit: SignedDuration) -> ReconcileError {
    Problem::new(Reason::Deleting, format!("{problem}. After {limit:#}, the deletion continues anyway")).into()
}
