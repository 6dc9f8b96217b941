//! The Kubeconfig kind, which writes a kubeconfig file to a Secret.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SecretSelector, is_false};
use crate::api::status::Status;

/// The kubeconfig file to write.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "Kubeconfig",
    doc = "Writes a Secret that holds a kubeconfig file, with all referenced data embedded.",
    namespaced,
    category = "matryoshka",
    status = "KubeconfigStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Secret", type_ = "string", json_path = ".spec.secretName"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct KubeconfigSpec {
    /// The Secret to write. An existing Secret that something else created is never changed.
    pub secret_name: String,
    /// The Secret's type, which Kubernetes doesn't let change. Default: `Opaque`.
    #[schemars(length(min = 1, max = 253))]
    pub secret_type: Option<String>,
    /// Labels for the Secret.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_labels: BTreeMap<String, String>,
    /// The key that holds the file. Default: `kubeconfig`.
    pub kubeconfig_key: Option<String>,
    /// More keys that hold the same file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(min = 1, max = 253)))]
    pub additional_keys: Vec<String>,
    /// The API servers.
    pub clusters: Vec<NamedCluster>,
    /// The identities.
    pub users: Vec<NamedUser>,
    /// Pairs of a cluster and a user.
    pub contexts: Vec<NamedContext>,
    /// The context that clients use unless told otherwise.
    pub current_context: String,
    /// Leaves the Secret as it is and stops all changes and repair.
    #[serde(default, skip_serializing_if = "is_false")]
    pub suspend: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NamedCluster {
    /// What contexts call this cluster.
    pub name: String,
    /// How to reach the cluster.
    pub cluster: Cluster,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Cluster {
    /// The API server's URL. An IPv6 address goes in brackets.
    pub server: String,
    /// The name to verify the server's certificate against, in place of the URL's.
    pub tls_server_name: Option<String>,
    /// Don't verify the server's certificate.
    #[serde(default, rename = "insecureSkipTLSVerify", skip_serializing_if = "is_false")]
    pub insecure_skip_tls_verify: bool,
    /// A proxy to connect through.
    #[serde(rename = "proxyURL")]
    pub proxy_url: Option<String>,
    /// Ask for responses without compression, which is faster on a fast network.
    #[serde(default, skip_serializing_if = "is_false")]
    pub disable_compression: bool,
    /// The CAs that verify the server. Default key: `ca.crt`.
    pub certificate_authority_secret: Option<SecretSelector>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NamedUser {
    /// What contexts call this user.
    pub name: String,
    /// The user's credentials.
    pub user: User,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct User {
    /// The client certificate. Default key: `tls.crt`.
    pub client_certificate_secret: Option<SecretSelector>,
    /// The client certificate's private key. Default key: `tls.key`.
    pub client_key_secret: Option<SecretSelector>,
    /// A bearer token; white space around it is dropped. Default key: `token`.
    pub token_secret: Option<SecretSelector>,
    /// The name for basic authentication.
    pub username: Option<String>,
    /// The password for basic authentication; a final line break is dropped. Default key: `password`.
    pub password_secret: Option<SecretSelector>,
    /// A user to impersonate.
    #[serde(rename = "as")]
    pub as_user: Option<String>,
    /// Groups to impersonate.
    pub as_groups: Option<Vec<String>>,
    /// The UID to impersonate.
    #[serde(rename = "asUID", skip_serializing_if = "Option::is_none")]
    pub as_uid: Option<String>,
    /// More attributes of the user to impersonate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub as_user_extra: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NamedContext {
    /// The context's name.
    pub name: String,
    /// The context's cluster, user and namespace.
    pub context: Context,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Context {
    /// The name of one of `clusters`.
    pub cluster: String,
    /// The name of one of `users`.
    pub user: String,
    /// The namespace that clients use unless told otherwise.
    pub namespace: Option<String>,
}

pub type KubeconfigStatus = Status<WrittenSecret>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WrittenSecret {
    /// The Secret that was last written.
    pub secret_name: Option<String>,
}
