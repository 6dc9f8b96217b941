//! The audit log of a ControlPlane.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SecretReference, SecretSelector};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AuditLog {
    /// What to record. Default: the metadata of every request, but for health checks and Leases.
    pub policy: Option<AuditPolicy>,
    /// Where to post the events, in batches. Without it they go to the API server's standard output.
    pub webhook: Option<AuditWebhook>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditPolicy {
    /// The first that matches a request decides, and a request that none matches isn't recorded.
    #[schemars(length(min = 1))]
    pub rules: Vec<AuditRule>,
    #[serde(flatten)]
    pub omissions: AuditOmissions,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditOmissions {
    /// Stages that give no event.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omit_stages: Vec<AuditStage>,
    /// Leave `managedFields` out of the bodies.
    pub omit_managed_fields: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditRule {
    /// Above `Metadata`, the events hold bodies, those of Secrets too.
    pub level: AuditLevel,
    /// Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
    /// Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub user_groups: Vec<String>,
    /// Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub verbs: Vec<String>,
    /// Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<AuditResources>,
    /// An empty name stands for what has no namespace. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// In place of `resources` and `namespaces`: paths, which may end in `*`.
    #[serde(default, rename = "nonResourceURLs", skip_serializing_if = "Vec::is_empty")]
    pub non_resource_urls: Vec<String>,
    #[serde(flatten)]
    pub omissions: AuditOmissions,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditResources {
    /// The API group, or from 1.36 `*` for all. Default: the core one.
    #[serde(default)]
    pub group: String,
    /// Plurals, as in `pods` or `pods/log`. Default: all of the group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    /// It needs `resources`. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resource_names: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum AuditLevel {
    None,
    Metadata,
    Request,
    RequestResponse,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum AuditStage {
    RequestReceived,
    ResponseStarted,
    ResponseComplete,
    Panic,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditWebhook {
    /// An `http` or `https` URL. The Secrets below need `https`.
    #[schemars(pattern("^https?://"))]
    pub url: String,
    /// The receiver's CA. Default key: `ca.crt`. Default: those of the API server's image.
    pub certificate_authority_secret: Option<SecretSelector>,
    /// A bearer token to send. Default key: `token`.
    pub token_secret: Option<SecretSelector>,
    /// A client certificate to show, as `tls.crt` and `tls.key`.
    pub client_certificate_secret: Option<SecretReference>,
}
