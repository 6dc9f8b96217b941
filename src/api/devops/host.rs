//! The fields that say how to reach a Linux host and set it up. Cluster and Machine share these types.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::util::intstr::IntOrString};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{matryoshka::SecretReference, schema};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Host {
    /// The IP address or DNS name to connect to. It is also the Node's name, with `-` for each `:`.
    #[schemars(length(min = 1, max = 253))]
    pub ip: String,
    /// The SSH port. Default: 22.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// Root, or a user who may run anything with sudo. Default: `root`.
    pub username: Option<String>,
    /// A Secret with `ssh-privatekey` (and its `passphrase`), `password`, or both. The password is also used for sudo.
    pub credentials_secret: Option<SecretReference>,
    /// The password, visible to anyone who can read this object. Prefer `credentialsSecret`.
    pub password: Option<String>,
    /// The private key in base64, visible to anyone who can read this object. Prefer `credentialsSecret`.
    #[schemars(extend("format" = "byte"))]
    pub private_key: Option<String>,
    /// The private key's passphrase, in base64.
    #[schemars(extend("format" = "byte"))]
    pub pass_phrase: Option<String>,
    /// The trusted host keys, as in a `.pub` file or from `ssh-keyscan`. Default: the key seen on the first login.
    #[schemars(length(max = 16), inner(length(max = 4096)))]
    pub host_keys: Option<Vec<String>>,
    /// Labels for the Node.
    pub labels: Option<BTreeMap<String, String>>,
    /// Taints for the Node.
    #[schemars(length(max = 64), transform = schema::embedded)]
    pub taints: Option<Vec<Taint>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Customization {
    /// Steps to count as done without running them.
    #[schemars(length(max = 64))]
    pub skip_conditions: Option<Vec<String>>,
    /// Files to put on the host before anything else.
    #[schemars(length(max = 64))]
    pub files: Option<Vec<HostFile>>,
    /// `preInstall` and `postInstall` are commands, which run as root in bash, and again when they change. On a Cluster, `cniInstall: flannel` installs flannel.
    pub hooks: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HostFile {
    /// `configmap/NAME/KEY` or `secret/NAME/KEY`, in the same namespace.
    pub src: String,
    /// The absolute path on the host. The original file is restored when the Machine is deleted.
    pub dst: String,
    /// The octal mode. Default: `0600` from a Secret and `0644` from a ConfigMap. In a directory whose name ends in
    /// `bin`, it is `0700` and `0755`.
    #[schemars(pattern(r"^[0-7]{3,4}$"))]
    pub mode: Option<String>,
}

/// Settings that a Cluster applies to all of its hosts, and that a Machine can override.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSettings {
    /// The interface whose addresses the Node gets. Default: the one that has the host's `ip`.
    #[schemars(length(max = 15))]
    pub network_device: Option<String>,
    /// The kubelet's flags, by name without dashes.
    pub kubelet_extra_args: Option<BTreeMap<String, String>>,
    /// kubeadm's preflight checks to ignore on join and upgrade, such as `SystemVerification`. Default: none.
    #[schemars(length(max = 64), inner(length(max = 128), pattern(r"^[-A-Za-z0-9_.]+$")))]
    pub ignore_preflight_errors: Option<Vec<String>>,
    /// Where containerd pulls images from.
    pub registry: Option<Registry>,
    /// Where a host downloads missing binaries. A mirror must have the layout and checksum files of the original.
    pub downloads: Option<Downloads>,
    /// How workers follow the cluster's version.
    pub upgrade: Option<Upgrade>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Registry {
    /// The mirrors, keyed by the registry's hostname.
    pub mirrors: Option<BTreeMap<String, Mirror>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Mirror {
    /// URLs to try in order, before the registry itself.
    pub endpoint: Option<Vec<String>>,
    /// More URLs, tried after those in `endpoint`.
    pub endpoints: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Downloads {
    /// Default: `https://dl.k8s.io/release`.
    pub kubernetes: Option<String>,
    /// Default: `https://github.com/containerd/containerd/releases/download`.
    pub containerd: Option<String>,
    /// The version to install if the host lacks containerd 1.6 or later of its own. Default: `2.3.4`.
    pub containerd_version: Option<String>,
    /// Default: `https://github.com/opencontainers/runc/releases/download`.
    pub runc: Option<String>,
    /// The version to install if the host lacks runc. Default: `1.3.3`.
    pub runc_version: Option<String>,
    /// Default: `https://github.com/containernetworking/plugins/releases/download`.
    pub cni_plugins: Option<String>,
    /// The version to install if `/opt/cni/bin` has no plugins. Default: `1.8.0`.
    pub cni_plugins_version: Option<String>,
    /// The URL of an HTTP proxy for these downloads, with no login.
    pub proxy: Option<String>,
    /// The CA for these downloads as PEM, used instead of the CAs that the host trusts.
    #[schemars(length(max = 65536))]
    pub certificate_authority: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Upgrade {
    /// With `Manual`, a worker waits until its Node has the label `platform.k8s.io/need-upgrade`. Default: `Auto`.
    pub mode: Option<UpgradeMode>,
    /// How each node is drained, and when the next may start.
    pub strategy: Option<UpgradeStrategy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum UpgradeMode {
    Auto,
    Manual,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeStrategy {
    /// How many of the cluster's pods, or what percentage, may be unready when the next node starts. Default: `0%`.
    #[schemars(transform = schema::embedded)]
    pub max_unready: Option<IntOrString>,
    /// Evict the node's pods first, as their disruption budgets allow. Default: true.
    pub drain_node_before_upgrade: Option<bool>,
}
