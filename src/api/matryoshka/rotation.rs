//! The keys of a ControlPlane: encryption at rest, and their rotation.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::certificate::go_duration;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct EncryptionAtRest {
    /// A change rewrites every Secret, with no downtime. Default: true for a new control plane, and otherwise as it is.
    pub enabled: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RotationSettings {
    /// How long tokens of the old service-account key stay valid. Kubelets refresh a token at 80% of its life. Default: `1h`.
    #[schemars(transform = go_duration)]
    pub token_overlap: Option<String>,
}

/// Stored, in the record: never rename one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Root {
    Ca,
    EtcdCa,
    FrontProxyCa,
    ServiceAccountKey,
    EncryptionKey,
}

impl Root {
    /// Returns the names, separated by commas.
    pub fn list(roots: &[Self]) -> String {
        roots.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl std::fmt::Display for Root {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(out)
    }
}

/// Stored, in the record: never rename one.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
pub enum RotationStage {
    Trusting,
    Moving,
    Waiting,
    Dropping,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RotationState {
    /// The annotation's value, or `spec.encryption`.
    pub token: String,
    /// What is being replaced.
    pub roots: Vec<Root>,
    /// Both keys are trusted, the new one signs, the tenant follows, and the old one goes.
    pub stage: RotationStage,
    /// When the stage began.
    pub since: Time,
    /// The first 100 Nodes that still depend on the old CA.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// Until when the old service-account key is kept, at the least.
    pub old_tokens_valid_until: Option<Time>,
}
