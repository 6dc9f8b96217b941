//! How specs name Secrets. No reference leaves the resource's namespace.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct SecretSelector {
    /// A Secret in the same namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The key to read, in place of the field's default.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
}

impl SecretSelector {
    pub fn key_or<'a>(&'a self, default: &'a str) -> &'a str {
        if self.key.is_empty() { default } else { &self.key }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct SecretReference {
    /// A Secret in the same namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
}
