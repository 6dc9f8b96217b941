//! The fields of a ControlPlane that configure its API server's audit log.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SecretReference, SecretSelector};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AuditLog {
    /// What to record. Default: the metadata of every request, except health checks and Leases.
    pub policy: Option<AuditPolicy>,
    /// Where to post the events, in batches. Without it they go to the API server's standard output.
    pub webhook: Option<AuditWebhook>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditPolicy {
    /// The first rule that matches a request applies. A request that matches no rule isn't recorded.
    #[schemars(length(min = 1))]
    pub rules: Vec<AuditRule>,
    #[serde(flatten)]
    pub omissions: AuditOmissions,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditOmissions {
    /// Stages that produce no event.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omit_stages: Vec<AuditStage>,
    /// Leave `managedFields` out of the bodies.
    pub omit_managed_fields: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditRule {
    /// Above `Metadata`, events include bodies, even those of Secrets.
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
    /// An empty name matches cluster-scoped resources. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// URL paths, which may end in `*`. Excludes `resources` and `namespaces`.
    #[serde(default, rename = "nonResourceURLs", skip_serializing_if = "Vec::is_empty")]
    pub non_resource_urls: Vec<String>,
    #[serde(flatten)]
    pub omissions: AuditOmissions,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditResources {
    /// The API group, or from 1.36 `*` for all. Default: the core group.
    #[serde(default)]
    pub group: String,
    /// Plurals, as in `pods` or `pods/log`. Default: all of the group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    /// Requires `resources`. Default: all.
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
    /// The receiver's CA. Default key: `ca.crt`. Default: the CAs in the API server's image.
    pub certificate_authority_secret: Option<SecretSelector>,
    /// A bearer token to send. Default key: `token`.
    pub token_secret: Option<SecretSelector>,
    /// A client certificate to present, as `tls.crt` and `tls.key`.
    pub client_certificate_secret: Option<SecretReference>,
}
