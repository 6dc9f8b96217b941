//! The Machine kind: a Linux host that the operator joins to a cluster over SSH.

use k8s_openapi::api::core::v1::NodeAddress;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Customization, Host, NodeSettings, PhaseSummary};
use crate::api::{is_false, schema, status::Status};

/// The host, and the cluster that it joins. These settings are merged over the Cluster's.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "devops.k8s.io",
    version = "v1",
    kind = "Machine",
    doc = "A Linux host that is joined as a node over SSH, kept at the cluster's version, and reset on deletion.",
    namespaced,
    shortname = "mc",
    category = "matryoshka",
    status = "MachineStatus",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.machineInfo.kubeletVersion"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Message", type_ = "string", priority = 1, json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
pub struct MachineSpec {
    /// A Cluster in the same namespace, or else a ControlPlane. Immutable once provisioning has started.
    #[schemars(length(min = 1, max = 253))]
    pub cluster_name: String,
    /// The host. Its `ip` is immutable once provisioning has started.
    pub machine: Option<Host>,
    /// Files, hooks and steps to skip, in addition to the Cluster's.
    pub feature: Option<Customization>,
    #[serde(flatten)]
    pub settings: NodeSettings,
    /// `hosted` or `baremetal`, for information only. A mismatch with the Cluster is reported.
    #[serde(rename = "type")]
    pub type_: Option<String>,
    /// The owner, for information only.
    #[serde(rename = "tenantID")]
    pub tenant_id: Option<String>,
    /// Ignored. Use `metadata.finalizers`.
    pub finalizers: Option<Vec<String>>,
    /// Stops all changes to the host and its Node, but not deletion.
    #[serde(default, skip_serializing_if = "is_false")]
    pub pause: bool,
}

pub type MachineStatus = Status<MachineState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineState {
    #[serde(flatten)]
    pub summary: PhaseSummary,
    /// The Node's addresses.
    #[schemars(transform = schema::embedded)]
    pub addresses: Option<Vec<NodeAddress>>,
    /// The Node's `status.nodeInfo`.
    #[schemars(transform = schema::embedded)]
    pub machine_info: Option<MachineInfo>,
    /// A hash of the last fully applied settings. While it matches, the operator doesn't log in. Empty during a change.
    pub applied_hash: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MachineInfo {
    #[serde(rename = "machineID")]
    machine_id: Option<String>,
    #[serde(rename = "systemUUID")]
    system_uuid: Option<String>,
    #[serde(rename = "bootID")]
    boot_id: Option<String>,
    kernel_version: Option<String>,
    os_image: Option<String>,
    container_runtime_version: Option<String>,
    pub kubelet_version: Option<String>,
    kube_proxy_version: Option<String>,
    operating_system: Option<String>,
    architecture: Option<String>,
}
