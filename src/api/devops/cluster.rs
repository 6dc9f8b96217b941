//! Cluster.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Customization, Host, NodeSettings, PhaseSummary, Upgrade};
use crate::api::{is_false, matryoshka::DeletionPolicy, schema, status::Status};

/// The cluster to build. `clusterType` and `version` are enough for a hosted one.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "devops.k8s.io",
    version = "v1",
    kind = "Cluster",
    doc = "A whole cluster, whose control plane is a ControlPlane or runs on hosts of its own.",
    namespaced,
    shortname = "vc",
    category = "matryoshka",
    status = "ClusterStatus",
    printcolumn(name = "DNSIP", type_ = "string", json_path = ".status.dnsIP"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Message", type_ = "string", priority = 1, json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterSpec {
    /// `hosted` (or `managed`) for a ControlPlane of the same name, `baremetal` for kubeadm on `machines`. It can't change.
    pub cluster_type: Option<String>,
    /// The Kubernetes version: from 1.30 for `hosted`, from 1.31 for `baremetal`. Raise it by one minor at a time to upgrade.
    pub version: Option<String>,
    /// The owner, which is copied to the ClusterCredential.
    #[serde(rename = "tenantID")]
    pub tenant_id: Option<String>,
    /// For people to read.
    pub display_name: Option<String>,
    /// The range for pods, or one of each family with a comma between. It can't change. Default: `10.244.0.0/16`.
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: Option<String>,
    /// The ranges for Services, likewise. Default: the last `maxClusterServiceNum` addresses of `clusterCIDR`.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: Option<String>,
    /// The domain of its Services, which can't change. Default: `cluster.local`.
    pub dns_domain: Option<String>,
    /// More names for the API server's certificate. For `hosted`, the first is also what clients and workers dial.
    #[schemars(length(max = 100))]
    pub public_alternative_names: Option<Vec<String>>,
    /// Switches, addresses, files and hooks.
    pub features: Option<Features>,
    /// The sizes of the network.
    pub properties: Option<Properties>,
    /// The control-plane hosts of `baremetal`, usually one or three. The first founds the cluster.
    #[schemars(length(max = 7))]
    pub machines: Option<Vec<Host>>,
    #[serde(flatten)]
    pub settings: NodeSettings,
    /// Replaces `registry.k8s.io` in the names of Kubernetes' images.
    #[schemars(length(min = 1, max = 253))]
    pub image_registry: Option<String>,
    /// `Retain` keeps the root keys, and etcd's volumes or, on each control-plane host, an archive in `/var/backups/matryoshka`. Default: `Retain`.
    pub deletion_policy: Option<DeletionPolicy>,
    /// The API server's flags, by name without dashes.
    pub api_server_extra_args: Option<BTreeMap<String, String>>,
    /// The controller manager's.
    pub controller_manager_extra_args: Option<BTreeMap<String, String>>,
    /// The scheduler's.
    pub scheduler_extra_args: Option<BTreeMap<String, String>>,
    /// Where the data is stored. Default: an etcd of its own.
    pub etcd: Option<ClusterEtcd>,
    /// For `hosted`: fields of a ControlPlane's spec, merged over those that follow from this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub control_plane: Option<Value>,
    /// For `baremetal`: fields merged over kubeadm's files, under the keys `ClusterConfiguration`, `KubeletConfiguration` and `KubeProxyConfiguration`. A kubelet gets its own when it joins or is upgraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub kubeadm: Option<Value>,
    /// Fields of flannel's `Backend`, such as `Type: host-gw`.
    pub network_args: Option<BTreeMap<String, String>>,
    /// `centos`, `debian` or `ubuntu`. A host of the other family is refused. Default: either family.
    pub os_type: Option<String>,
    /// `containerd`. No other applies.
    pub cri_type: Option<String>,
    /// Doesn't apply: see `networkDevice` and the hook `cniInstall`.
    pub network_type: Option<String>,
    /// Doesn't apply: finalizers are in `metadata`.
    pub finalizers: Option<Vec<String>>,
    /// Stops all changes to the cluster and its Machines, but not deletion.
    #[serde(default, skip_serializing_if = "is_false")]
    pub pause: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Features {
    #[serde(flatten)]
    pub customization: Customization,
    /// Run kube-proxy in the mode `ipvs`. Default: false.
    pub ipvs: Option<bool>,
    /// Add a range of the other family to `clusterCIDR` and `serviceCIDR`, if they name just one.
    pub ipv6_dual_stack: Option<bool>,
    /// For `hosted`: expose it by a load balancer.
    #[serde(rename = "publicLB")]
    pub public_lb: Option<bool>,
    /// For `hosted`: the same, with the annotations that make it internal on AWS, Azure, Google Cloud and OpenStack.
    #[serde(rename = "internalLB")]
    pub internal_lb: Option<bool>,
    /// For `baremetal`: let any pod run on the control-plane hosts.
    pub enable_master_schedule: Option<bool>,
    /// An address in front of the API servers. You provide it.
    pub ha: Option<HighAvailability>,
    /// Stands in for `spec.upgrade`.
    pub upgrade: Option<Upgrade>,
    /// Doesn't apply: install GPU drivers with a hook.
    pub gpu_type: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HighAvailability {
    /// An address that moves between the hosts, with port 6443.
    pub kube: Option<VirtualAddress>,
    /// A load balancer.
    pub third_party: Option<LoadBalancer>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VirtualAddress {
    /// The IP address.
    pub vip: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LoadBalancer {
    /// Its IP address or DNS name.
    pub vip: String,
    /// Its port. For `hosted`, one from 30000 to 32767 is also the node port.
    #[schemars(range(min = 1, max = 65535))]
    pub vport: i32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Properties {
    /// How many addresses Services get, without `serviceCIDR`: a power of two from 32 to 32768. Default: 256.
    pub max_cluster_service_num: Option<i32>,
    /// The most pods on a node, and so the size of its range: 16, 32, 64, 128 or 256. Default: 256.
    pub max_node_pod_num: Option<i32>,
    /// Doesn't apply: Kubernetes has no such setting.
    pub oversold_ratio: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClusterEtcd {
    /// For `baremetal`: a member on each control-plane host.
    pub local: Option<LocalEtcd>,
    /// An etcd that you run.
    pub external: Option<ExternalEtcd>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalEtcd {
    /// It can't change. Default: `/var/lib/etcd`.
    pub data_dir: Option<String>,
    /// etcd's flags, by name without dashes.
    pub extra_args: Option<BTreeMap<String, String>>,
    /// More names for the serving certificate.
    #[serde(rename = "serverCertSANs")]
    pub server_cert_sans: Option<Vec<String>>,
    /// More names for the peer certificate.
    #[serde(rename = "peerCertSANs")]
    pub peer_cert_sans: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExternalEtcd {
    /// The members' client URLs.
    pub endpoints: Vec<String>,
    /// For `baremetal`: the path of the CA on each host. For `hosted`, name Secrets in `controlPlane.etcd.external`.
    pub ca_file: Option<String>,
    /// Likewise, the client certificate.
    pub cert_file: Option<String>,
    /// Likewise, its key.
    pub key_file: Option<String>,
}

pub type ClusterStatus = Status<ClusterState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterState {
    #[serde(flatten)]
    pub standing: PhaseSummary,
    /// The lowest version among its API servers.
    pub version: Option<String>,
    /// Where the API is served.
    pub addresses: Option<Vec<ClusterAddress>>,
    /// The Secret with the admin's kubeconfig, under the keys `kubeconfig` and `value`.
    pub kubeconfig_secret: Option<String>,
    /// The primary range for pods.
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: Option<String>,
    /// That of the second family.
    #[serde(rename = "secondaryClusterCIDR")]
    pub secondary_cluster_cidr: Option<String>,
    /// The primary range for Services.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: Option<String>,
    /// That of the second family.
    #[serde(rename = "secondaryServiceCIDR")]
    pub secondary_service_cidr: Option<String>,
    /// The prefix length of a node's range, in the primary family.
    #[serde(rename = "nodeCIDRMaskSize")]
    pub node_cidr_mask_size: Option<i32>,
    /// The same for IPv4.
    #[serde(rename = "nodeCIDRMaskSizeIPv4")]
    pub node_cidr_mask_size_ipv4: Option<i32>,
    /// The same for IPv6.
    #[serde(rename = "nodeCIDRMaskSizeIPv6")]
    pub node_cidr_mask_size_ipv6: Option<i32>,
    /// The address of the cluster's DNS.
    #[serde(rename = "dnsIP")]
    pub dns_ip: Option<String>,
    /// The parts of the control plane.
    pub components: Option<Vec<ComponentState>>,
    /// Totals over all nodes, at most a minute old.
    pub resource: Option<Totals>,
    /// The IP addresses that `registry.mirrors` names.
    #[serde(rename = "registryIPs")]
    pub registry_ips: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterAddress {
    /// `Real` for one API server, `Advertise` for what is in front of them, `Public` for what clients dial, `Internal` for inside the host.
    #[serde(rename = "type")]
    pub type_: String,
    /// An IP address or a DNS name.
    pub host: String,
    /// The port.
    pub port: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ComponentState {
    /// `etcd`, `kube-apiserver`, `kube-controller-manager` or `kube-scheduler`.
    #[serde(rename = "type")]
    pub type_: String,
    /// How many pods are `desired`, `current`, `available` and `updated`.
    pub replicas: Replicas,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Replicas {
    pub desired: i32,
    pub current: i32,
    pub available: i32,
    pub updated: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Totals {
    /// All that the nodes have.
    #[schemars(transform = schema::embedded)]
    pub capacity: BTreeMap<String, Quantity>,
    /// What pods may have of that.
    #[schemars(transform = schema::embedded)]
    pub allocatable: BTreeMap<String, Quantity>,
    /// What the pods on the nodes request.
    #[schemars(transform = schema::embedded)]
    pub allocated: BTreeMap<String, Quantity>,
}
