//! A ControlPlane that has no pods while nobody uses it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{certificate::go_duration, is_false};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SleepPolicy {
    /// How long it may have no connection through the shared gateway, and no ready node. From `10s` to `8760h`; `0s` is never. Default: never.
    #[schemars(transform = idle_time)]
    pub idle_after: Option<String>,
}

/// A sleeper with an invalid spec can't wake, so the host refuses it.
fn idle_time(schema: &mut Schema) {
    go_duration(schema);
    let rule = "duration(self) == duration('0s') || (duration(self) >= duration('10s') && duration(self) <= duration('8760h'))";
    if let Some(rules) = schema.get_mut("x-kubernetes-validations").and_then(Value::as_array_mut) {
        rules.push(json!({"rule": rule, "message": "must be from 10s to 8760h, or 0s for never"}));
    }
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
