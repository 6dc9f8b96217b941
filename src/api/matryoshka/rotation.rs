//! The fields of a ControlPlane for encryption at rest, and for the rotation of its root keys. The roots are its three
//! CAs, the key that signs service-account tokens, and the key that encrypts Secrets.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::certificate::go_duration;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct EncryptionAtRest {
    /// A change rewrites every Secret, with no downtime. Default: true for a new control plane, otherwise unchanged.
    pub enabled: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RotationSettings {
    /// How long tokens of the old service-account key stay valid. Kubelets refresh a token at 80% of its life. Default: `1h`.
    #[schemars(transform = go_duration)]
    pub token_overlap: Option<String>,
}

// A control plane's record ConfigMap stores these variants by name, so never rename one.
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

// A control plane's record ConfigMap stores these variants by name, so never rename one.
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
    /// The root keys being replaced.
    pub roots: Vec<Root>,
    /// In order: both keys are trusted, the new key signs, the tenant switches over, the old key is dropped.
    pub stage: RotationStage,
    /// When the stage began.
    pub since: Time,
    /// The first 100 Nodes that still depend on the old CA.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// The old service-account key is kept at least until then.
    pub old_tokens_valid_until: Option<Time>,
}
