//! A ControlPlane that has no pods while nobody uses it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{certificate::go_duration, is_false};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SleepPolicy {
    /// How long it may have no connection through the shared gateway, and no ready node. At least `10s`; `0s` is never. Default: never.
    #[schemars(transform = go_duration)]
    pub idle_after: Option<String>,
}

/// Stored, in the record: never rename one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum SleepStage {
    Holding,
    Stopping,
    Asleep,
    Starting,
    Resuming,
}

impl SleepStage {
    pub fn is_waking(self) -> bool {
        matches!(self, Self::Starting | Self::Resuming)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SleepState {
    /// The gateway holds new connections, the pods stop, it sleeps, the API server starts, and the controllers follow.
    pub stage: SleepStage,
    /// When the stage began.
    pub since: Time,
    /// No connection wakes it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub until_woken: bool,
}
