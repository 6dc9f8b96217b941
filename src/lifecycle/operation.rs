//! The stages that a restore, a recovery, a move and an upgrade go through, with their deadlines, and how they end.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Action, Record, Request};
use crate::{
    api::matryoshka::{OperationPhase, OperationState, Rebuild},
    util::time::later,
};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Stage {
    /// The operator checks that the operation can succeed, while the control plane serves.
    Checking,
    /// The operator backs up the current data, while the control plane serves.
    BackingUp,
    /// The API server and the controllers stop, so that none of them acts on data that it has cached.
    Stopping,
    /// A move takes the backup that it then loads. No write can be missed, because the API servers are down.
    Saving,
    /// The data is replaced.
    Loading,
    /// The components start on the new data.
    Starting,
    RollingAPIServers,
    RollingControllers,
}

impl Stage {
    /// Whether the operation has changed nothing so far.
    pub fn is_preparation(self) -> bool {
        matches!(self, Self::Checking | Self::BackingUp)
    }

    pub fn stops_components(self) -> bool {
        matches!(self, Self::Stopping | Self::Saving | Self::Loading)
    }

    /// Whether the control plane doesn't serve.
    pub fn is_disruptive(self) -> bool {
        self.stops_components() || self == Self::Starting
    }

    /// The stages that copy data leave time for a full etcd on a slow link. The others leave time for a new host node.
    fn time_limit(self) -> SignedDuration {
        SignedDuration::from_mins(match self {
            Self::Checking | Self::BackingUp => 120,
            Self::Saving | Self::Loading => 60,
            Self::Stopping => 10,
            Self::Starting | Self::RollingAPIServers | Self::RollingControllers => 30,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    pub request: Request,
    pub id: String,
    pub stage: Stage,
    pub started_at: Timestamp,
    /// When the stage began.
    pub since: Timestamp,
    /// The Backup that is loaded.
    pub backup: Option<String>,
    /// How often loading has failed and started again, and when it starts next.
    pub attempt: u32,
    pub retry_at: Option<Timestamp>,
    /// The operation has replaced one that was loading data, so the old data may be gone.
    pub may_have_changed_data: bool,
    /// The revision that the shared etcd's marker key had before loading. A load deletes that key first, so the old
    /// data is untouched for as long as the marker has this revision.
    pub marker_revision: Option<i64>,
    /// While this is set, the pods get the settings that last worked, so that an untested edit of the spec can't keep
    /// them from starting after a restore. The value is the spec's generation from before the pods stopped.
    pub pinned_at_generation: Option<i64>,
    /// This field and the next two are copied from the [`super::Outcome`] of loading.
    pub summary: String,
    pub has_foreign_tokens: bool,
    pub has_lower_revision: bool,
}

impl Operation {
    pub fn new(request: Request, stage: Stage, now: Timestamp) -> Self {
        Self {
            id: request.new_id(now),
            stage,
            started_at: now,
            since: now,
            backup: request.action.backup().cloned(),
            attempt: 0,
            retry_at: None,
            may_have_changed_data: false,
            marker_revision: None,
            pinned_at_generation: None,
            summary: String::new(),
            has_foreign_tokens: false,
            has_lower_revision: false,
            request,
        }
    }

    pub(super) fn enter(&mut self, stage: Stage, now: Timestamp) {
        (self.stage, self.since, self.retry_at) = (stage, now, None);
    }

    pub fn deadline(&self) -> Timestamp {
        later(self.since, self.stage.time_limit())
    }

    /// Whether the operation can end now and leave the control plane as it was.
    pub(super) fn can_roll_back(&self) -> bool {
        match self.request.action {
            Action::Restore { .. } | Action::Recover { .. } => {
                self.stage <= Stage::Stopping && !self.may_have_changed_data
            }
            // A move never changes the old copy.
            Action::Move(_) => self.stage <= Stage::Loading,
            _ => false,
        }
    }

    /// Returns a token that is new for each attempt to load the data.
    pub fn attempt_token(&self) -> String {
        if self.attempt == 0 { self.id.clone() } else { format!("{}-{}", self.id, self.attempt) }
    }

    /// Returns the request to the Etcd that makes it load the data.
    pub(super) fn rebuild(&self) -> Rebuild {
        Rebuild {
            token: self.attempt_token(),
            from_survivor: matches!(self.request.action, Action::Recover { .. }),
            backup: self.backup.clone(),
            clone: self.is_clone(),
        }
    }

    pub fn is_clone(&self) -> bool {
        matches!(self.request.action, Action::InitialRestore { is_clone: true, .. })
    }

    /// Returns the end of the name of the Backup that the current stage takes.
    pub fn backup_suffix(&self) -> String {
        match &self.request.action {
            Action::Move(_) if self.stage >= Stage::Saving => format!("move-{}", self.id),
            Action::Upgrade(version) => {
                format!("before-{}-{}", version.to_lowercase().replace(['_', '.'], "-"), self.id)
            }
            action => format!("before-{}-{}", action.noun(), self.id),
        }
    }

    pub(super) fn state(&self, phase: OperationPhase, message: String) -> OperationState {
        OperationState { phase, message, ..OperationState::in_stage(self.stage, self.started_at, self.deadline()) }
    }
}

impl Record {
    /// Ends the running operation. A move that ends before its data has arrived leaves a copy to clean up.
    pub(super) fn end_operation(&mut self, phase: OperationPhase, message: String, now: Timestamp) {
        self.cleanup.extend(self.move_target().cloned());
        if let Some(operation) = self.operation.take() {
            let state = operation.state(phase, message);
            self.finish(operation.request, operation.id, state, now);
        }
    }
}
