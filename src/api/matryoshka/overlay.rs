//! Users' changes to the pods that the operator renders.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, Container, ContainerPort, EnvFromSource, EnvVar, HostAlias, LocalObjectReference, PodDNSConfig,
    PodReadinessGate, PodSecurityContext, ResourceRequirements, SecurityContext, Toleration, TopologySpreadConstraint,
    Volume, VolumeDevice, VolumeMount,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::schema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Overlay<Spec> {
    /// Metadata for the workload and its pods.
    pub metadata: Option<OverlayMetadata>,
    /// A field that starts with `additional` appends. Any other replaces the default, even if empty.
    pub spec: Option<Spec>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct OverlayMetadata {
    /// Labels for the workload and its pods.
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations for the workload and its pods.
    pub annotations: Option<BTreeMap<String, String>>,
    /// Finalizers for the pods.
    pub finalizers: Option<Vec<String>>,
    /// Doesn't apply: the workload has the resource's name.
    pub name: Option<String>,
    /// Doesn't apply: the workload is in the resource's namespace.
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::embedded_fields)]
pub struct PodOverlay {
    /// More volumes. A change to a Secret or ConfigMap among them rolls the pods. `resources.claims` of a volume claim
    /// doesn't apply.
    pub additional_volumes: Option<Vec<Volume>>,
    /// More init containers.
    pub additional_init_containers: Option<Vec<Container>>,
    /// Sidecars.
    pub additional_containers: Option<Vec<Container>>,
    /// Secrets to pull the images with.
    pub additional_image_pull_secrets: Option<Vec<LocalObjectReference>>,
    /// Pod conditions that must be true for a pod to be ready.
    pub additional_readiness_gates: Option<Vec<PodReadinessGate>>,
    /// Where the pod resolves names.
    pub dns_policy: Option<String>,
    /// Resolver settings on top of `dnsPolicy`.
    pub dns_config: Option<PodDNSConfig>,
    /// Labels that the node must have.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The node to run on, bypassing the scheduler.
    pub node_name: Option<String>,
    /// The service account in the host cluster. Its token is mounted only with `automountServiceAccountToken`.
    pub service_account_name: Option<String>,
    /// Mount a token for the host cluster. Default: false.
    pub automount_service_account_token: Option<bool>,
    /// Use the node's network.
    pub host_network: Option<bool>,
    /// See the node's processes.
    #[serde(rename = "hostPID")]
    pub host_pid: Option<bool>,
    /// Use the node's IPC namespace.
    #[serde(rename = "hostIPC")]
    pub host_ipc: Option<bool>,
    /// Let the containers see each other's processes.
    pub share_process_namespace: Option<bool>,
    /// Replaces the default: non-root, user, group and `fsGroup` 65532, and the `RuntimeDefault` seccomp profile.
    pub security_context: Option<PodSecurityContext>,
    /// The pod's hostname.
    pub hostname: Option<String>,
    /// The headless Service that gives the pod a DNS name.
    pub subdomain: Option<String>,
    /// Make the full DNS name the hostname.
    #[serde(rename = "setHostnameAsFQDN")]
    pub set_hostname_as_fqdn: Option<bool>,
    /// Entries for `/etc/hosts`.
    pub host_aliases: Option<Vec<HostAlias>>,
    /// Which nodes and pods to be near, or away from.
    pub affinity: Option<Affinity>,
    /// Node taints to tolerate.
    pub tolerations: Option<Vec<Toleration>>,
    /// How to spread replicas.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The scheduler of the host cluster that places the pods.
    pub scheduler_name: Option<String>,
    /// The pods' PriorityClass.
    pub priority_class_name: Option<String>,
    /// The pods' priority, which must agree with their class.
    pub priority: Option<i32>,
    /// Whether the pods may evict others.
    pub preemption_policy: Option<String>,
    /// The pods' RuntimeClass.
    pub runtime_class_name: Option<String>,
    /// Put the namespace's Services in the environment.
    pub enable_service_links: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::embedded_fields)]
pub struct ContainerOverlay {
    /// More ports.
    pub additional_ports: Option<Vec<ContainerPort>>,
    /// Environment variables. A flag can use one as `$(NAME)`.
    pub additional_env: Option<Vec<EnvVar>>,
    /// Secrets and ConfigMaps to take variables from.
    pub additional_env_from: Option<Vec<EnvFromSource>>,
    /// More mounts.
    pub additional_volume_mounts: Option<Vec<VolumeMount>>,
    /// Block devices.
    pub additional_volume_devices: Option<Vec<VolumeDevice>>,
    /// Requests and limits. Default: none for a standalone component, and otherwise requests that fit an idle cluster.
    pub resources: Option<ResourceRequirements>,
    /// When to pull the image.
    pub image_pull_policy: Option<String>,
    /// Replaces the default: a read-only root, no privilege escalation, and no capabilities except the API server's
    /// `NET_BIND_SERVICE`.
    pub security_context: Option<SecurityContext>,
}
