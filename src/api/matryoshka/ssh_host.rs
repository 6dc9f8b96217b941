//! The SSHHost kind: an inventory entry for a Linux host that a NodeDeployment may take as a worker.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::SecretReference;
use crate::api::schema;

/// How to log in to the host.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "SSHHost",
    doc = "A Linux host that a NodeDeployment may take. The operator doesn't connect to it until then.",
    namespaced,
    category = "matryoshka",
    printcolumn(name = "Address", type_ = "string", json_path = ".spec.ip"),
    printcolumn(
        name = "Failed",
        type_ = "date",
        json_path = ".metadata.annotations.matryoshka\\.onmetal\\.de/failed-at"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct SSHHostSpec {
    /// The IP address or DNS name to connect to. It is also the Node's name, with `-` for each `:`.
    #[schemars(length(min = 1, max = 253))]
    pub ip: String,
    /// The SSH port. Default: 22.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// Root, or a user who may run anything with sudo. Default: `root`.
    pub username: Option<String>,
    /// A Secret with `ssh-privatekey` (and its `passphrase`), `password`, or both.
    pub credentials_secret: SecretReference,
    /// The trusted host keys. Default: the key that the host presents when a pool first takes it.
    #[schemars(length(max = 16), inner(length(max = 4096)))]
    pub host_keys: Option<Vec<String>>,
    /// Labels for the Node, such as its site. The pool's labels take precedence.
    #[schemars(transform = schema::label_values)]
    pub labels: Option<BTreeMap<String, String>>,
    /// Taints for the Node, in addition to the pool's.
    #[schemars(length(max = 32), transform = schema::taints)]
    pub taints: Option<Vec<Taint>>,
}
