//! The group `devops.k8s.io/v1`, with kok-operator's names.

mod cluster;
mod credential;
mod host;
mod machine;

pub use cluster::*;
pub use credential::*;
pub use host::*;
pub use machine::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problem::{Problem, Reason};

pub const GROUP: &str = "devops.k8s.io";
/// Names a step. It and those after it run again, and the annotation is removed.
pub const RESTORE_ANNOTATION: &str = "k8s.io/step.restore";

/// The summary that Cluster and Machine share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PhaseSummary {
    /// `Initializing`, then `Running` from the first time that it is ready; or `Failed`, `NotSupport` or `Terminating`.
    pub phase: Option<String>,
    /// The reason of what is left to do, if anything is.
    pub reason: Option<String>,
    /// Its message.
    pub message: Option<String>,
    /// Whether an upgrade or another change of a host is under way.
    pub locked: Option<bool>,
}

impl PhaseSummary {
    /// `unfinished` is what is left to do although it is ready.
    pub fn update(&mut self, problem: Option<&Problem>, unfinished: Option<&Problem>) {
        let phase = match problem.map(|problem| problem.reason) {
            Some(Reason::Deleting) => "Terminating",
            None => "Running",
            Some(_) if self.phase.as_deref() == Some("Running") => "Running",
            Some(Reason::VersionRefused) => "NotSupport",
            Some(reason) if reason.stalls() => "Failed",
            Some(_) => "Initializing",
        };
        let left = problem.or(unfinished);
        self.phase = Some(phase.into());
        self.reason = left.map(|problem| format!("{:?}", problem.reason));
        self.message = left.map(|problem| problem.message.clone());
    }
}
