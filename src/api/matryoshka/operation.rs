//! The ControlPlaneOperation kind, and the annotations on a ControlPlane that request an operation, sleep or a wake.
//! A token in an annotation is any text that tells one request from the next.

use std::fmt::Debug;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::CustomResource;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Root, is_false};
use crate::{api::status::Status, util::time::whole_second};

/// The value is `BACKUP@TOKEN`, optionally followed by [`NO_SAVE`].
pub const RESTORE_ANNOTATION: &str = "matryoshka.onmetal.de/restore";
pub const NO_SAVE: &str = "@no-save";
/// The value is a token, optionally followed by [`WITH_BACKUP`] and the name of a Backup.
pub const RECOVER_ANNOTATION: &str = "matryoshka.onmetal.de/recover";
pub const WITH_BACKUP: &str = "@backup=";
/// The value is a token, or `ROOT,ROOT@TOKEN` to rotate only those roots.
pub const ROTATE_ANNOTATION: &str = "matryoshka.onmetal.de/rotate";
/// The value is a token, optionally followed by [`UNTIL_WOKEN`].
pub const SLEEP_ANNOTATION: &str = "matryoshka.onmetal.de/sleep";
/// With this suffix, the control plane sleeps even if it has ready nodes, and no connection wakes it.
pub const UNTIL_WOKEN: &str = "@until-woken";
/// The value is a token.
pub const WAKE_ANNOTATION: &str = "matryoshka.onmetal.de/wake";

const IMMUTABLE: &str = "only cancel can change; create a ControlPlaneOperation with a new name";

fn immutable(schema: &mut Schema) {
    schema.insert("x-kubernetes-validations".into(), json!([{"rule": "self == oldSelf", "message": IMMUTABLE}]));
}

/// The request. Only `cancel` can change.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "ControlPlaneOperation",
    doc = "One restore, recovery, key rotation, move or upgrade of a ControlPlane. Each name runs only once.",
    namespaced,
    shortname = "hcpo",
    status = "ControlPlaneOperationStatus",
    printcolumn(name = "Control plane", type_ = "string", json_path = ".spec.controlPlane"),
    printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Stage", type_ = "string", priority = 1, json_path = ".status.stage"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.controlPlane == oldSelf.controlPlane && self.type == oldSelf.type && has(self.backup) == has(oldSelf.backup) \
            && has(self.noSave) == has(oldSelf.noSave) && has(self.roots) == has(oldSelf.roots)",
        "message": IMMUTABLE,
    },
    {
        "rule": "self.type == 'Recover' || has(self.backup) == (self.type == 'Restore')",
        "message": "backup is required for Restore, optional for Recover, and not allowed otherwise",
    },
    {"rule": "!has(self.noSave) || self.type == 'Restore'", "message": "noSave applies only to Restore"},
    {"rule": "!has(self.roots) || self.type == 'Rotate'", "message": "roots applies only to Rotate"},
    {
        "rule": "has(self.target) == (self.type in ['Move', 'Upgrade'])",
        "message": "only the operator creates a Move or an Upgrade, and sets target; change spec.etcd or spec.version of the ControlPlane",
    },
]))]
pub struct ControlPlaneOperationSpec {
    /// The name of a ControlPlane in the same namespace.
    #[schemars(length(min = 1, max = 47))]
    pub control_plane: String,
    /// You can request `Restore`, `Recover` and `Rotate`. The operator creates a `Move` or an `Upgrade` when the ControlPlane's spec changes.
    #[serde(rename = "type")]
    pub type_: OperationType,
    /// The Backup to restore. A recovery uses it only if no etcd member has newer data. Default for `Recover`: the ControlPlane's `status.recoveryBackup`.
    #[schemars(length(max = 400), transform = immutable)]
    pub backup: Option<String>,
    /// Skips the backup of the current data that a restore takes first.
    #[serde(default, skip_serializing_if = "is_false")]
    #[schemars(transform = immutable)]
    pub no_save: bool,
    /// The roots to rotate. Default: all that the operator manages.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 5), transform = immutable)]
    pub roots: Vec<Root>,
    /// The etcd that a move leads to, or the version that an upgrade leads to.
    #[schemars(length(max = 400), transform = immutable)]
    pub target: Option<String>,
    /// Cancels the operation if that is still safe. If it isn't, the status says so.
    #[serde(default, skip_serializing_if = "is_false")]
    pub cancel: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum OperationType {
    #[default]
    Restore,
    Recover,
    Rotate,
    Move,
    Upgrade,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum OperationPhase {
    #[default]
    Pending,
    Running,
    Stalled,
    Succeeded,
    Failed,
    Cancelled,
    Skipped,
}

impl OperationPhase {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Stalled)
    }
}

pub type ControlPlaneOperationStatus = Status<OperationState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OperationState {
    /// `Stalled` means that the stage has missed its deadline and is still being retried.
    #[serde(default)]
    pub phase: OperationPhase,
    /// The current stage, or the one in which the operation ended.
    pub stage: Option<String>,
    /// What the operation is waiting for, what it did, or why it failed.
    #[serde(default)]
    pub message: String,
    /// When the operation started.
    pub started_at: Option<Time>,
    /// When the current stage will be overdue.
    pub deadline: Option<Time>,
    /// When the operation ended.
    pub finished_at: Option<Time>,
}

impl OperationState {
    pub fn in_stage(stage: impl Debug, started_at: Timestamp, deadline: Timestamp) -> Self {
        Self {
            stage: Some(format!("{stage:?}")),
            started_at: Some(Time(whole_second(started_at))),
            deadline: Some(Time(whole_second(deadline))),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnfinishedOperation {
    /// The name of the ControlPlaneOperation.
    pub name: String,
    #[serde(flatten)]
    pub state: OperationState,
}
