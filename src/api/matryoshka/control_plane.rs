//! ControlPlane. Its defaults are applied in code and not stored, but for `replicas`.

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

/// The control plane to host. `version` alone gives a working one.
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
    /// The ControlPlaneClass that supplies what this spec leaves out. Default: the platform's default, if there is one.
    #[schemars(length(min = 1, max = 253))]
    pub class_name: Option<String>,
    /// The prefix of the Secrets' names, which can't change. Default: the label `cluster.x-k8s.io/cluster-name`, or else the name.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: Option<String>,
    /// How many API servers. Above 1, the controller manager and the scheduler each get a standby.
    #[serde(default = "one")]
    #[schemars(range(min = 1))]
    pub replicas: i32,
    /// Replaces the registry of every default image, in the host and in the tenant. The images keep their paths.
    #[schemars(length(min = 1, max = 253))]
    pub image_registry: Option<String>,
    /// For an image as `matryoshka images` lists it: its digest, as `sha256:…`, or a whole reference in its place.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 500))]
    pub images: BTreeMap<String, String>,
    /// For every pod that it has in the host, etcd and jobs too. The same field in a part's overlay wins.
    pub pods: Option<PodSettings>,
    /// Each container's requests and limits, in place of ours. Those in a part's overlay win.
    pub resources: Option<Resources>,
    /// `Retain` keeps etcd's volumes and the root keys, and the same name adopts them. Default: `Retain`.
    pub deletion_policy: Option<DeletionPolicy>,
    /// The tenant's own network. It can't change, but a second family may be added.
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
    /// How the roots are replaced, when `matryoshka rotate` asks for it.
    pub rotation: Option<RotationSettings>,
    /// The first is the `iss` of new service-account tokens, and all are accepted. Default: `https://kubernetes.default.svc.<dnsDomain>`.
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
    /// What runs in the tenant. A field that someone changes there is theirs from then on.
    pub addons: Option<Addons>,
    /// Where backups go, and when they are made. Without it, they are made only on request, on a volume.
    pub backup: Option<BackupPolicy>,
    /// The backup to start from. It is read only while the control plane has no data.
    pub restore_from: Option<RestoreFrom>,
    /// Takes over the keys of another control plane, whose etcd is `etcd.external`. Remove it once that one has stopped.
    pub import: Option<Import>,
    /// With `Automatic`, an etcd that has lost most of its volumes is recovered unasked. Default: `Manual`.
    pub recovery_policy: Option<RecoveryPolicy>,
    /// When it goes to zero pods, until the next connection.
    pub sleep: Option<SleepPolicy>,
    /// For Cluster API. While one of its Clusters owns this, the operator writes here what follows from `expose`.
    pub control_plane_endpoint: Option<ApiEndpoint>,
    /// Leaves the pods running and stops all changes and repair, also of the resources that this one owns.
    #[serde(default, skip_serializing_if = "is_false")]
    pub suspend: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Import {
    /// Has `ca.crt`, `ca.key` and `sa.key`, and may have `front-proxy-ca.crt`, `front-proxy-ca.key` and `encryption.yaml`. It is copied once.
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
    /// An Etcd of its own, named `<name>-etcd`.
    pub managed: Option<EtcdSettings>,
    /// An Etcd that has this namespace in its `sharedWith`.
    pub shared: Option<SharedEtcd>,
    /// An etcd that you run. Deleting the control plane never removes its keys there.
    pub external: Option<EtcdConnection>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SharedEtcd {
    /// Its name.
    #[schemars(length(min = 1, max = 52))]
    pub name: String,
    /// Default: that of the control plane.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedKeys {
    /// The Etcd's namespace.
    pub namespace: String,
    /// The Etcd's name.
    pub name: String,
    /// The start of all its keys.
    pub prefix: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tuning<Pod> {
    /// Flags as `--name=value` or `--name`. Each replaces our flag of that name, but lists and maps merge with ours.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), transform = flag_items)]
    pub extra_args: Vec<String>,
    /// Names of our flags, or of the class's, to leave out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(length(max = 128)))]
    pub remove_args: Vec<String>,
    /// Feature gates to turn on or off.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub feature_gates: BTreeMap<String, bool>,
    /// Replaces the image that `version` implies. Change the two together: it then waits for its turn in the upgrade.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// Changes to the Deployment and its pods.
    pub overlay: Option<Overlay<Pod>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SchedulerTuning {
    #[serde(flatten)]
    pub tuning: Tuning<SchedulerPodOverlay>,
    /// The fields of a KubeSchedulerConfiguration, such as `profiles`. We add `clientConnection.kubeconfig`.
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
    /// NodeUnit and NodeGroup for the tenant. Their controller runs beside the API server.
    pub sites: Option<Sites>,
    /// A Secret of the type `kubernetes.io/dockerconfigjson` for their images. It is copied to the tenant's `kube-system`.
    pub image_pull_secret: Option<SecretReference>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Sites {
    /// When false, the controller is removed. The CRDs stay, and so does what is on the Nodes. Default: false.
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
    /// When false, what we installed is removed. Default: true.
    pub enabled: Option<bool>,
    /// Default: the CoreDNS that kubeadm installs with this version of Kubernetes.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// How many pods to run. Default: 2.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeProxy {
    /// When false, what we installed is removed. Default: true.
    pub enabled: Option<bool>,
    /// Replaces the image that `version` implies.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// `nftables` needs 1.31. Default: `iptables`.
    pub mode: Option<ProxyMode>,
    /// Flags as `--name=value` or `--name`. Each replaces our flag of that name.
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

/// Each part's condition and name, in the order in which they start.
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
    /// The URL that clients dial.
    pub endpoint: Option<String>,
    /// Earlier hosts, which the serving certificate keeps until `spec.expose.dropHosts` names them.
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
    /// When the first of its certificates would expire, if it weren't renewed.
    pub certificates_expire_at: Option<Time>,
    /// The newest Backup that is good.
    pub last_backup: Option<String>,
    /// When that was taken.
    pub last_backup_at: Option<Time>,
    /// The Backup that a recovery would use if no etcd member had newer data.
    pub recovery_backup: Option<String>,
    /// The operations that are running or waiting.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<UnfinishedOperation>,
    /// How the last restore, recovery or move ended.
    pub last_request: Option<RequestResult>,
    /// The rotation that is under way.
    pub rotation: Option<RotationState>,
    /// How the last rotation ended.
    pub last_rotation: Option<RequestResult>,
    /// Where it has keys in a shared etcd. A move has two such places for a while.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_keys: Vec<SharedKeys>,
    /// Absent while it is awake.
    pub sleep: Option<SleepState>,
    /// The answer to the last request to sleep or to wake.
    pub last_sleep_request: Option<RequestResult>,
    /// When it first was ready.
    pub first_ready_at: Option<Time>,
    /// What it has taken from its class and from the operator, which may since have changed.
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VersionCount {
    /// With its `v`.
    pub version: String,
    /// How many pods have it.
    pub replicas: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Initialization {
    /// True from the first time that it is available.
    pub control_plane_initialized: bool,
}
