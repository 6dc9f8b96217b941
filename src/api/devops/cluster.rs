//! The Cluster kind: a whole cluster, whose control plane runs either as a ControlPlane or on dedicated hosts.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Customization, Host, NodeSettings, PhaseSummary, Upgrade};
use crate::api::{is_false, matryoshka::DeletionPolicy, schema, status::Status};

/// The cluster to build. A hosted cluster needs only `clusterType` and `version`.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "devops.k8s.io",
    version = "v1",
    kind = "Cluster",
    doc = "A whole cluster, whose control plane is a ControlPlane or runs on dedicated hosts.",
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
    /// `hosted` (or `managed`) for a ControlPlane of the same name, `baremetal` for kubeadm on `machines`. Immutable.
    pub cluster_type: Option<String>,
    /// The Kubernetes version: at least 1.30 for `hosted` and 1.31 for `baremetal`. Upgrade one minor at a time.
    pub version: Option<String>,
    /// The owner, which is copied to the ClusterCredential.
    #[serde(rename = "tenantID")]
    pub tenant_id: Option<String>,
    /// A name for display only.
    pub display_name: Option<String>,
    /// The pod range, or one per IP family separated by a comma. Immutable. Default: `10.244.0.0/16`.
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: Option<String>,
    /// The Service ranges, written like `clusterCIDR`. Immutable. Default: its last `maxClusterServiceNum` addresses.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: Option<String>,
    /// The DNS domain of Services. Immutable. Default: `cluster.local`.
    pub dns_domain: Option<String>,
    /// Extra names for the API server's certificate. For `hosted`, clients and workers connect to the first.
    #[schemars(length(max = 100))]
    pub public_alternative_names: Option<Vec<String>>,
    /// Optional features, addresses, files and hooks.
    pub features: Option<Features>,
    /// The sizes of the Service range and of each node's range.
    pub properties: Option<Properties>,
    /// The control-plane hosts for `baremetal`, usually one or three. The first runs `kubeadm init`.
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
    /// The controller manager's flags, by name without dashes.
    pub controller_manager_extra_args: Option<BTreeMap<String, String>>,
    /// The scheduler's flags, by name without dashes.
    pub scheduler_extra_args: Option<BTreeMap<String, String>>,
    /// Where the data is stored. Default: a dedicated etcd.
    pub etcd: Option<ClusterEtcd>,
    /// For `hosted`: fields of a ControlPlane's spec, merged over those that are derived from this spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub control_plane: Option<Value>,
    /// For `baremetal`: fields merged over kubeadm's files, under the keys `ClusterConfiguration`, `KubeletConfiguration` and `KubeProxyConfiguration`. A kubelet gets changes when it joins or is upgraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub kubeadm: Option<Value>,
    /// Fields of flannel's `Backend`, such as `Type: host-gw`.
    pub network_args: Option<BTreeMap<String, String>>,
    /// `centos`, `rhel`, `debian` or `ubuntu`. A host of another distribution family is refused. Default: Debian or RHEL.
    pub os_type: Option<String>,
    /// Only `containerd` is supported.
    pub cri_type: Option<String>,
    /// Ignored. See `networkDevice` and the hook `cniInstall`.
    pub network_type: Option<String>,
    /// Ignored. Use `metadata.finalizers`.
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
    /// Run kube-proxy in `ipvs` mode. Default: false.
    pub ipvs: Option<bool>,
    /// Add a range of the other IP family to `clusterCIDR` and `serviceCIDR`, if they have only one.
    pub ipv6_dual_stack: Option<bool>,
    /// For `hosted`: expose the API through a load balancer.
    #[serde(rename = "publicLB")]
    pub public_lb: Option<bool>,
    /// Like `publicLB`, with the annotations for an internal load balancer on AWS, Azure, Google Cloud and OpenStack.
    #[serde(rename = "internalLB")]
    pub internal_lb: Option<bool>,
    /// For `baremetal`: let any pod run on the control-plane hosts.
    pub enable_master_schedule: Option<bool>,
    /// An address in front of the API servers. You provide it.
    pub ha: Option<HighAvailability>,
    /// An alternative to `spec.upgrade`, which takes precedence.
    pub upgrade: Option<Upgrade>,
    /// Ignored. Install GPU drivers with a hook.
    pub gpu_type: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HighAvailability {
    /// A virtual IP that moves between the hosts, with port 6443.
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
    /// The load balancer's IP address or DNS name.
    pub vip: String,
    /// The load balancer's port. For `hosted`, a port from 30000 to 32767 is also used as the node port.
    #[schemars(range(min = 1, max = 65535))]
    pub vport: i32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Properties {
    /// The number of Service addresses if `serviceCIDR` is unset: a power of two from 32 to 32768. Default: 256.
    pub max_cluster_service_num: Option<i32>,
    /// The maximum number of pods per node, and the size of its range: 16, 32, 64, 128 or 256. Default: 256.
    pub max_node_pod_num: Option<i32>,
    /// Ignored. Kubernetes has no such setting.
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
    /// etcd's data directory. Immutable. Default: `/var/lib/etcd`.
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
    /// For `baremetal`: the path of the client certificate on each host.
    pub cert_file: Option<String>,
    /// For `baremetal`: the path of the client key on each host.
    pub key_file: Option<String>,
}

pub type ClusterStatus = Status<ClusterState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterState {
    #[serde(flatten)]
    pub summary: PhaseSummary,
    /// The lowest version among the API servers.
    pub version: Option<String>,
    /// Where the API is served.
    pub addresses: Option<Vec<ClusterAddress>>,
    /// The Secret with the admin's kubeconfig, under the keys `kubeconfig` and `value`.
    pub kubeconfig_secret: Option<String>,
    /// The primary range for pods.
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: Option<String>,
    /// The pod range of the second IP family.
    #[serde(rename = "secondaryClusterCIDR")]
    pub secondary_cluster_cidr: Option<String>,
    /// The primary range for Services.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: Option<String>,
    /// The Service range of the second IP family.
    #[serde(rename = "secondaryServiceCIDR")]
    pub secondary_service_cidr: Option<String>,
    /// The prefix length of a node's range, in the primary family.
    #[serde(rename = "nodeCIDRMaskSize")]
    pub node_cidr_mask_size: Option<i32>,
    /// The prefix length of a node's IPv4 range.
    #[serde(rename = "nodeCIDRMaskSizeIPv4")]
    pub node_cidr_mask_size_ipv4: Option<i32>,
    /// The prefix length of a node's IPv6 range.
    #[serde(rename = "nodeCIDRMaskSizeIPv6")]
    pub node_cidr_mask_size_ipv6: Option<i32>,
    /// The address of the cluster's DNS.
    #[serde(rename = "dnsIP")]
    pub dns_ip: Option<String>,
    /// The control plane's components.
    pub components: Option<Vec<ComponentState>>,
    /// Totals over all nodes, at most a minute old.
    pub resource: Option<Totals>,
    /// The IP addresses that `registry.mirrors` names.
    #[serde(rename = "registryIPs")]
    pub registry_ips: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterAddress {
    /// `Real` for one API server, `Advertise` for their load balancer or virtual IP, `Public` for clients, `Internal` within the host cluster.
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
    /// The nodes' total capacity.
    #[schemars(transform = schema::embedded)]
    pub capacity: BTreeMap<String, Quantity>,
    /// The part of the capacity that is available to pods.
    #[schemars(transform = schema::embedded)]
    pub allocatable: BTreeMap<String, Quantity>,
    /// What the pods on the nodes request.
    #[schemars(transform = schema::embedded)]
    pub allocated: BTreeMap<String, Quantity>,
}
