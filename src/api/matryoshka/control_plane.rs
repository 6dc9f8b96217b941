//! The ControlPlane kind: a whole control plane that runs as pods in the host cluster. The cluster that it serves is
//! called the tenant. The spec's defaults are applied in code and not stored, except for `replicas`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    ApiServerPodOverlay, AuditLog, BackupPolicy, ControllerManagerPodOverlay, DeletionPolicy, EncryptionAtRest,
    EtcdConnection, EtcdSettings, Expose, Logins, Overlay, Pki, PlatformState, PodSettings, RecoveryPolicy,
    RequestResult, Resources, RestoreFrom, RotationSettings, RotationState, SchedulerPodOverlay, SecretReference,
    SleepPolicy, SleepState, Tunnel, UnfinishedOperation,
    component::{flag_items, one},
    is_false,
};
use crate::api::{schema, status::Status};

/// The control plane to host. Only `version` is required.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "ControlPlane",
    doc = "A whole hosted control plane: etcd, certificates, API server, controller manager, scheduler and add-ons.",
    namespaced,
    shortname = "hcp",
    category = "matryoshka",
    status = "ControlPlaneStatus",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".status.endpoint"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"UpToDate\")].reason"),
    printcolumn(name = "Class", type_ = "string", priority = 1, json_path = ".status.platform.class"),
    printcolumn(
        name = "Platform",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"PlatformCurrent\")].reason"
    ),
    printcolumn(name = "Last backup", type_ = "date", priority = 1, json_path = ".status.lastBackupAt"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"UpToDate\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlaneSpec {
    /// The Kubernetes version, from 1.30, with or without its `v`. Raise it by one minor at a time to upgrade.
    #[schemars(length(max = 63), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^v?[0-9]+[.][0-9]+[.][0-9]+(-[0-9A-Za-z_.-]+)?$')",
        "message": "must be a full Kubernetes version, such as 1.37.0",
    }]))]
    pub version: String,
    /// The ControlPlaneClass that supplies this spec's defaults. Default: the default class, if there is one.
    #[schemars(length(min = 1, max = 253))]
    pub class_name: Option<String>,
    /// The prefix of the Secrets' names, which can't change. Default: the label `cluster.x-k8s.io/cluster-name`, or else the name.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: Option<String>,
    /// The number of API servers. Above 1, the controller manager and the scheduler each get a standby.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = 100))]
    pub replicas: i32,
    /// Replaces the registry of every default image, in the host and tenant clusters. Image paths are kept.
    #[schemars(length(min = 1, max = 253))]
    pub image_registry: Option<String>,
    /// Maps an image that `matryoshka images` lists to its digest, as `sha256:…`, or to another image.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 500))]
    pub images: BTreeMap<String, String>,
    /// Settings for all pods in the host cluster, including etcd and jobs. A component's overlay wins.
    pub pods: Option<PodSettings>,
    /// Replaces each container's default requests and limits. A component's overlay wins.
    pub resources: Option<Resources>,
    /// `Retain` keeps etcd's volumes and the root keys for a control plane of the same name. Default: `Retain`.
    pub deletion_policy: Option<DeletionPolicy>,
    /// The tenant's network. It can't change, except to add a second IP family.
    pub network: Option<Network>,
    /// How clients and workers reach the API.
    pub expose: Option<Expose>,
    /// How the API server reaches workers that accept no inbound connection.
    pub tunnel: Option<Tunnel>,
    /// Where the data is stored. A change between `managed` and `shared` moves it; `external` can't change. Default: `managed`.
    pub etcd: Option<Store>,
    /// The certificates. Without `caSecret`, the cluster's CA is the Secret `<clusterName>-ca`.
    pub pki: Option<Pki>,
    /// Encryption of the tenant's Secrets in etcd, with the keys in the Secret `<clusterName>-encryption`.
    pub encryption: Option<EncryptionAtRest>,
    /// Settings for the rotation of root keys by `matryoshka rotate`.
    pub rotation: Option<RotationSettings>,
    /// Accepted issuers of service-account tokens. New tokens use the first. Default: `https://kubernetes.default.svc.<dnsDomain>`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(min = 1, max = 512)))]
    pub service_account_issuers: Vec<String>,
    /// Identity providers whose tokens the API accepts.
    pub authentication: Option<Logins>,
    /// The audit log. An empty object turns it on.
    pub audit: Option<AuditLog>,
    /// Changes to the API server.
    pub api_server: Option<Tuning<ApiServerPodOverlay>>,
    /// Changes to the controller manager.
    pub controller_manager: Option<Tuning<ControllerManagerPodOverlay>>,
    /// Changes to the scheduler.
    pub scheduler: Option<SchedulerTuning>,
    /// The tenant's add-ons. The operator doesn't revert a field that is edited in the tenant.
    pub addons: Option<Addons>,
    /// Where and when backups are taken. Default: daily and before each upgrade, to the platform's store.
    pub backup: Option<BackupPolicy>,
    /// The backup to start from. It is read only while the control plane has no data.
    pub restore_from: Option<RestoreFrom>,
    /// Imports the keys of another control plane, whose etcd is `etcd.external`. Remove this once that one has stopped.
    pub import: Option<Import>,
    /// `Automatic` recovers an etcd that has lost most of its volumes. Default: `Manual`.
    pub recovery_policy: Option<RecoveryPolicy>,
    /// When to scale to zero pods until the next connection.
    pub sleep: Option<SleepPolicy>,
    /// The operator sets this from `expose` while a Cluster API Cluster owns the control plane.
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// Stops all changes and repairs, including those of child resources. The pods, scheduled backups and renewals of certificates go on.
    #[serde(default, skip_serializing_if = "is_false")]
    pub suspend: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Import {
    /// Holds `ca.crt`, `ca.key`, `sa.key`, and optionally `front-proxy-ca.crt`, `front-proxy-ca.key` and `encryption.yaml`. It is copied once.
    pub secret: SecretReference,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// The ranges for Service IPs, one per family, the primary first. Default: `10.112.0.0/16`, or `fd00:112::/108`.
    #[serde(default, rename = "serviceCIDRs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2), inner(length(max = 49)))]
    pub service_cidrs: Vec<String>,
    /// The ranges for pods, of the same families. Default: `10.245.0.0/16`, or `fd00:245::/56`.
    #[serde(default, rename = "podCIDRs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2), inner(length(max = 49)))]
    pub pod_cidrs: Vec<String>,
    /// The domain of the tenant's Services. Default: `cluster.local`.
    #[schemars(length(min = 1, max = 200))]
    pub dns_domain: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.managed), has(self.shared), has(self.external)].filter(given, given).size() <= 1",
    "message": "give one of managed, shared and external",
}]))]
pub struct Store {
    /// A dedicated Etcd, named `<name>-etcd`.
    pub managed: Option<EtcdSettings>,
    /// An Etcd that has this namespace in its `sharedWith`.
    pub shared: Option<SharedEtcd>,
    /// An etcd that you run. Deleting the control plane never removes its keys there. To move the data out, remove this field.
    pub external: Option<EtcdConnection>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SharedEtcd {
    /// The Etcd's name.
    #[schemars(length(min = 1, max = 52))]
    pub name: String,
    /// Default: the control plane's.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedKeys {
    /// The Etcd's namespace.
    pub namespace: String,
    /// The Etcd's name.
    pub name: String,
    /// The prefix of the tenant's keys.
    pub prefix: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tuning<Pod> {
    /// Flags as `--name=value` or `--name`. Each replaces the default flag of that name, but lists and maps merge.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), transform = flag_items)]
    pub extra_args: Vec<String>,
    /// Names of default or class flags to leave out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 128)))]
    pub remove_args: Vec<String>,
    /// Feature gates to turn on or off.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub feature_gates: BTreeMap<String, bool>,
    /// Replaces the image that `version` implies. Change both together, so that the upgrade keeps its order.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// Changes to the Deployment and its pods.
    pub overlay: Option<Overlay<Pod>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SchedulerTuning {
    #[serde(flatten)]
    pub tuning: Tuning<SchedulerPodOverlay>,
    /// KubeSchedulerConfiguration fields, such as `profiles`. The operator adds `clientConnection.kubeconfig`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub configuration: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Addons {
    /// The tenant's DNS.
    #[serde(rename = "coreDNS")]
    pub core_dns: Option<CoreDns>,
    /// The tenant's Service proxy.
    pub kube_proxy: Option<KubeProxy>,
    /// NodeUnits and NodeGroups for the tenant. Their controller runs in the host cluster.
    pub sites: Option<Sites>,
    /// A `kubernetes.io/dockerconfigjson` Secret for the add-ons' images. It is copied to the tenant's `kube-system`.
    pub image_pull_secret: Option<SecretReference>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Sites {
    /// False removes the controller, but not the CRDs or its changes to Nodes. Default: false.
    pub enabled: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApiEndpoint {
    /// A DNS name or an IP address.
    #[schemars(length(max = 512))]
    pub host: Option<String>,
    /// The port.
    pub port: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CoreDns {
    /// False removes the add-on. Default: true.
    pub enabled: Option<bool>,
    /// Default: the CoreDNS that kubeadm installs with this version of Kubernetes.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// The number of pods. Default: 2.
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeProxy {
    /// False removes the add-on. Default: true.
    pub enabled: Option<bool>,
    /// Replaces the image that `version` implies.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// `nftables` needs 1.31. Default: `iptables`.
    pub mode: Option<ProxyMode>,
    /// Flags as `--name=value` or `--name`. Each replaces the default flag of that name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), transform = flag_items)]
    pub extra_args: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProxyMode {
    #[default]
    Iptables,
    Nftables,
    Ipvs,
}

/// Each component's condition type and display name, in the order in which the components start.
pub const PARTS: [(&str, &str); 8] = [
    ("EtcdReady", "etcd"),
    ("APIServerReady", "API server"),
    ("EndpointReady", "endpoint"),
    ("ControllerManagerReady", "controller manager"),
    ("SchedulerReady", "scheduler"),
    ("AddonsReady", "add-ons"),
    ("TunnelReady", "tunnel"),
    ("SitesReady", "sites"),
];

pub type ControlPlaneStatus = Status<ControlPlaneState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlaneState {
    /// The lowest version among the API servers that are ready, with its `v`.
    pub version: Option<String>,
    /// The URL of the API.
    pub endpoint: Option<String>,
    /// Earlier hostnames, which stay in the serving certificate until `spec.expose.dropHosts` lists them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_hosts: Vec<String>,
    /// The Secret with the admin's kubeconfig, under the keys `kubeconfig` and `value`.
    pub kubeconfig_secret: Option<String>,
    /// API server pods of any revision.
    pub replicas: Option<i32>,
    /// API server pods that are ready.
    pub ready_replicas: Option<i32>,
    /// API server pods that have been ready for long enough.
    pub available_replicas: Option<i32>,
    /// API server pods of the current revision.
    pub up_to_date_replicas: Option<i32>,
    /// The versions of the API server pods, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<VersionCount>,
    /// For Cluster API.
    pub initialization: Option<Initialization>,
    /// Always true. It tells Cluster API that the control plane has no Nodes.
    pub external_managed_control_plane: Option<bool>,
    /// The API server pods' selector, for autoscalers.
    pub selector: Option<String>,
    /// When the first certificate expires, unless it is renewed.
    pub certificates_expire_at: Option<Time>,
    /// The Secrets with keys that can't be issued again. The chart's policy refuses their deletion.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub root_secrets: Vec<String>,
    /// The newest good Backup.
    pub last_backup: Option<String>,
    /// When `lastBackup` was taken.
    pub last_backup_at: Option<Time>,
    /// The Backup that a recovery would use if no etcd member had newer data.
    pub recovery_backup: Option<String>,
    /// The operations that are running or waiting.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<UnfinishedOperation>,
    /// How the last restore, recovery or move ended.
    pub last_request: Option<RequestResult>,
    /// The rotation in progress.
    pub rotation: Option<RotationState>,
    /// How the last rotation ended.
    pub last_rotation: Option<RequestResult>,
    /// The tenant's key ranges in shared etcds. There are two during a move.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_keys: Vec<SharedKeys>,
    /// The sleep stage. Absent while the control plane is awake.
    pub sleep: Option<SleepState>,
    /// The result of the last sleep or wake request.
    pub last_sleep_request: Option<RequestResult>,
    /// When the control plane first became ready.
    pub first_ready_at: Option<Time>,
    /// What deleting the ControlPlane would do now. After a change to `Retain`, it stays `Delete` until the data is safe.
    pub applied_deletion_policy: Option<DeletionPolicy>,
    /// The Lease of the operator that wrote this status, as `namespace/name`. While it is expired, the status is stale.
    pub operator_lease: Option<String>,
    /// The class and operator settings in use. Newer ones may be pending.
    pub platform: Option<PlatformState>,
    /// Earlier values of the spec that the operator can fall back on.
    pub specs: Option<FallbackSpecs>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FallbackSpecs {
    /// Renewals, backups and operations use this spec while the current one is invalid.
    #[schemars(schema_with = "schema::any_object")]
    pub last_valid: Value,
    /// Set during a rollout: the pod settings that last worked, which a restore starts with.
    #[serde(default)]
    #[schemars(schema_with = "schema::any_object")]
    pub last_working: Option<Value>,
    /// The last `spec.etcd.external`, which is used until the data has moved out of that etcd.
    #[serde(default)]
    #[schemars(schema_with = "schema::any_object")]
    pub external_etcd: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VersionCount {
    /// The version, with its `v`.
    pub version: String,
    /// The number of pods.
    pub replicas: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Initialization {
    /// True once the API has been available.
    pub control_plane_initialized: bool,
}
