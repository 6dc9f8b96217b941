//! The sleep fields of a ControlPlane. A sleeping control plane runs no pods.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{certificate::go_duration, is_false};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SleepPolicy {
    /// Sleeps after this long with no connection through the shared gateway and no ready node. `10s` to `8760h`, or `0s` for never. Default: never.
    #[schemars(transform = idle_time)]
    pub idle_after: Option<String>,
}

/// Makes the CRD refuse a value out of range, because a sleeping control plane with an invalid spec can't wake.
fn idle_time(schema: &mut Schema) {
    go_duration(schema);
    let rule = "duration(self) == duration('0s') || (duration(self) >= duration('10s') && duration(self) <= duration('8760h'))";
    if let Some(rules) = schema.get_mut("x-kubernetes-validations").and_then(Value::as_array_mut) {
        rules.push(json!({"rule": rule, "message": "must be from 10s to 8760h, or 0s for never"}));
    }
}

// A control plane's record ConfigMap stores these variants by name, so never rename one.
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
    /// In order: the gateway holds new connections, pods stop, asleep, the API server starts, controllers start.
    pub stage: SleepStage,
    /// When the stage began.
    pub since: Time,
    /// If true, connections don't wake the control plane.
    #[serde(default, skip_serializing_if = "is_false")]
    pub until_woken: bool,
}
