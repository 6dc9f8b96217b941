//! The kinds that build whole clusters and join Linux hosts over SSH. The group `devops.k8s.io/v1` and its field names
//! come from the kok-operator project.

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
/// Names a step of a host's setup. The operator runs that step and all later ones again, then removes the annotation.
pub const RESTORE_ANNOTATION: &str = "k8s.io/step.restore";

/// The summary that Cluster and Machine share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PhaseSummary {
    /// `Initializing`, then `Running` once the resource has been ready; or `Failed`, `NotSupport` or `Terminating`.
    pub phase: Option<String>,
    /// Why the resource isn't ready or isn't up to date.
    pub reason: Option<String>,
    /// The message for `reason`.
    pub message: Option<String>,
    /// Whether a host is being upgraded or otherwise changed.
    pub locked: Option<bool>,
}

impl PhaseSummary {
    /// `problem` says why the resource isn't ready. `unfinished` says why a resource that is ready isn't up to date.
    pub fn update(&mut self, problem: Option<&Problem>, unfinished: Option<&Problem>) {
        let phase = match problem.map(|problem| problem.reason) {
            Some(Reason::Deleting) => "Terminating",
            None => "Running",
            Some(_) if self.phase.as_deref() == Some("Running") => "Running",
            Some(Reason::VersionRefused) => "NotSupport",
            Some(reason) if reason.stalls() => "Failed",
            Some(_) => "Initializing",
        };
        let pending = problem.or(unfinished);
        self.phase = Some(phase.into());
        self.reason = pending.map(|problem| format!("{:?}", problem.reason));
        self.message = pending.map(|problem| problem.message.clone());
    }
}
