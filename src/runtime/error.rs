//! The two ways in which a reconcile ends early.

use crate::{
    api::problem::{Problem, Reason},
    util::errors::describe,
};

pub type ReconcileResult<T> = Result<T, ReconcileError>;

#[derive(Debug)]
pub enum ReconcileError {
    /// The resource isn't ready, and the status says why.
    Problem(Problem),
    /// Something changed between our read and our write. The reconcile is retried, and no status is written.
    Conflict,
}

/// Turns a problem into a value, for a caller that reports it and continues. A conflict still ends the reconcile.
pub fn catch_problem<T>(result: ReconcileResult<T>) -> ReconcileResult<Result<T, Problem>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(ReconcileError::Problem(problem)) => Ok(Err(problem)),
        Err(conflict) => Err(conflict),
    }
}

impl From<Problem> for ReconcileError {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl ReconcileError {
    /// Classifies a failed request to the host cluster. `object` is for the message, and reads like `Secret "name"`.
    pub(super) fn of_request(verb: &str, object: &str, error: kube::Error) -> Self {
        let failed = |reason, why: &str| Problem::new(reason, format!("couldn't {verb} {object}: {why}")).into();
        let kube::Error::Api(status) = &error else { return failed(Reason::RequestFailed, &describe(&error)) };
        let causes = || status.details.iter().flat_map(|details| &details.causes);
        // An object that is gone when it is patched or deleted has changed since it was read, like one that conflicts.
        if status.code == 409 || (status.code == 404 && ["delete", "patch"].contains(&verb)) {
            Self::Conflict
        } else if let Some(immutable) = causes().find(|cause| cause.message.contains("field is immutable")) {
            let hint = "Undo the change, or delete the object so that the operator recreates it";
            failed(Reason::Rejected, &format!("{} can't change. {hint}", immutable.field))
        } else if [400, 413, 422].contains(&status.code) || status.message.contains("failed to create typed patch") {
            failed(Reason::Rejected, &status.message)
        } else if causes().any(|cause| cause.reason == "NamespaceTerminating") {
            failed(Reason::Deleting, "its namespace is being deleted")
        } else if status.message.contains("exceeded quota") {
            failed(Reason::QuotaExceeded, &status.message)
        } else {
            failed(Reason::RequestFailed, &status.message)
        }
    }
}
