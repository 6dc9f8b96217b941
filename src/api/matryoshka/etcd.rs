//! The Etcd kind, which runs an etcd cluster as a StatefulSet, and the settings that a ControlPlane shares with it.

use k8s_openapi::{api::core::v1::ResourceRequirements, apimachinery::pkg::api::resource::Quantity};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ContainerOverlay, KeyAlgorithm, Overlay, PodOverlay, Provenance, Rebuild, RequestResult, SecretReference,
    certificate::go_duration, component::flag_items, is_false,
};
use crate::api::{schema, status::Status};

/// The etcd cluster to run.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "Etcd",
    doc = "Runs a TLS-only etcd cluster behind a Service of the same name. The Secret `<name>-client` holds a client certificate.",
    namespaced,
    category = "matryoshka",
    status = "EtcdStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Members", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Size", type_ = "string", json_path = ".status.databaseSize"),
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
pub struct EtcdSpec {
    #[serde(flatten)]
    pub settings: EtcdSettings,
    #[serde(flatten)]
    pub provenance: Provenance,
    /// Requests and limits of the pods that back up and restore. Default: those of a member.
    #[schemars(transform = schema::embedded)]
    pub job_resources: Option<ResourceRequirements>,
    /// The certificates. Without `caSecret`, the operator creates the CA as the Secret `<name>-ca`.
    pub pki: Option<Pki>,
    /// What happens to the volumes and the generated CA when this resource is deleted. Default: `Retain`.
    pub deletion_policy: Option<DeletionPolicy>,
    /// Stops all members and recreates the cluster from one member's data or a backup. The other volumes are deleted.
    pub rebuild: Option<Rebuild>,
    /// The namespaces whose ControlPlanes may store their data here. A trailing `*` is a wildcard. Setting this turns
    /// on etcd's authentication permanently.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(length(min = 1, max = 63), regex(pattern = r"^([a-z0-9][-a-z0-9]*)?\*?$")))]
    pub shared_with: Vec<String>,
    /// Stops all members, and keeps their volumes. Certificates are still renewed.
    #[serde(default, skip_serializing_if = "is_false")]
    pub asleep: bool,
    /// Leaves the pods running and stops all changes, repair and maintenance.
    #[serde(default, skip_serializing_if = "is_false")]
    pub suspend: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdSettings {
    /// The etcd version, from 3.5. Upgrade one minor version at a time; a minor downgrade is refused. Default: the
    /// newest known patch of the minor that a ControlPlane was created with, or of 3.5 for an Etcd.
    #[schemars(length(max = 127), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^v?[0-9]+[.][0-9]+[.][0-9]+(-[0-9A-Za-z_.-]+)?$')",
        "message": "must be a full etcd version, such as 3.7.5",
    }]))]
    pub version: Option<String>,
    /// Replaces `quay.io/coreos/etcd:v<version>`. It must hold `etcd`, `etcdctl` and `etcdutl` in `/usr/local/bin`.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// How many members: 1, 3 or 5. Default: 1.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self in [1, 3, 5]", "message": "must be 1, 3 or 5"}]))]
    pub replicas: Option<i32>,
    /// Each member's volume.
    pub storage: Option<Storage>,
    /// Flags as `--name=value` or `--name`. Those that set a member's identity, addresses or TLS are refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), transform = flag_items)]
    pub extra_args: Vec<String>,
    /// Changes to the StatefulSet and its pods.
    pub overlay: Option<Overlay<EtcdPodOverlay>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Storage {
    /// At least `1Gi`. Raising it grows the volumes. etcd's quota is a quarter of it, up to `8Gi`. Default: `8Gi`.
    #[schemars(transform = schema::embedded)]
    pub size: Option<Quantity>,
    /// The StorageClass of new volumes. Default: the host cluster's default.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
    /// Use no volume, so a member's data is lost with its pod. Can't change once there is data.
    #[serde(default, skip_serializing_if = "is_false")]
    pub ephemeral: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdPodOverlay {
    #[serde(flatten)]
    pub pod: PodOverlay,
    /// Changes to the `etcd` container.
    pub etcd_container: Option<ContainerOverlay>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pki {
    /// Your own CA, as `tls.crt` and `tls.key`. It is only read, and can't be swapped for another later.
    pub ca_secret: Option<SecretReference>,
    /// The type of new keys. Existing root keys don't change. Default: `ECDSA-P256`.
    pub key_algorithm: Option<KeyAlgorithm>,
    /// The lifetime of leaf certificates, which are renewed after two thirds of it. At least `5m`. Default: `8760h`.
    #[schemars(transform = go_duration)]
    pub leaf_duration: Option<String>,
    /// The lifetime of generated CAs, which are renewed with the same key. Default: `87600h`.
    #[schemars(transform = go_duration)]
    pub ca_duration: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// The type of an Etcd condition that its ControlPlane copies.
pub const MEMBERS_SHARE_NODE: &str = "MembersShareNode";

pub type EtcdStatus = Status<EtcdState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdState {
    /// The URL for clients.
    pub endpoint: Option<String>,
    /// The Secret with a client certificate and the CA.
    pub client_secret: Option<String>,
    /// The lowest version that a member runs.
    pub version: Option<String>,
    /// The members, as etcd last listed them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<EtcdMember>,
    /// Voting members that are healthy.
    pub ready_replicas: Option<i32>,
    /// The name of the leader.
    pub leader: Option<String>,
    /// The size of the largest member's database, rounded up to 8 MiB so that the status changes rarely.
    pub database_size: Option<String>,
    /// The size at which etcd refuses writes.
    pub quota: Option<String>,
    /// Whether etcd's authentication is on, so that tenants can share it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_shared: bool,
    /// Another namespace that has a tenant's data here, if there is one. The chart's policy then refuses a deletion.
    pub used_by: Option<String>,
    /// How the last `rebuild` ended.
    pub rebuilt: Option<RequestResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EtcdMember {
    /// The name of the member and of its pod.
    pub name: String,
    /// The member ID, as etcdctl prints it.
    pub id: String,
    /// Whether the member is still catching up, and doesn't vote yet.
    #[serde(default, skip_serializing_if = "is_false")]
    pub learner: bool,
    /// Whether the member responds, has a leader and is up to date.
    pub healthy: bool,
}
