//! Building blocks that all rendered pods and workloads share.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        core::v1::{
            Capabilities, Container, ContainerPort, HTTPGetAction, PersistentVolumeClaim, PersistentVolumeClaimSpec,
            PodAffinityTerm, PodAntiAffinity, PodSecurityContext, Probe, ResourceRequirements, SeccompProfile,
            SecurityContext, TopologySpreadConstraint, VolumeMount, VolumeResourceRequirements,
            WeightedPodAffinityTerm,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::ObjectMeta;
use serde_json::{Value, json};

use crate::api::names::APP_LABEL;

/// Holds a checksum of the Secrets and ConfigMaps that a pod reads, so that the pod restarts when they change.
pub const CHECKSUM_ANNOTATION: &str = "matryoshka.onmetal.de/checksum";
const NON_ROOT_ID: i64 = 65532;

pub fn restricted_context() -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(NON_ROOT_ID),
        run_as_group: Some(NON_ROOT_ID),
        fs_group: Some(NON_ROOT_ID),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".into(), localhost_profile: None }),
        ..Default::default()
    }
}

pub fn restricted_container(name: &str, capabilities: &[String]) -> Container {
    Container {
        name: name.into(),
        // A crashed container's last log lines become its termination message, so the operator needs no access to logs.
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(Capabilities {
                add: (!capabilities.is_empty()).then(|| capabilities.to_vec()),
                drop: Some(vec!["ALL".into()]),
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

pub fn requests(cpu: &str, memory: &str) -> ResourceRequirements {
    let amounts = [("cpu", cpu), ("memory", memory)].map(|(name, amount)| (name.into(), Quantity(amount.into())));
    ResourceRequirements { requests: Some(amounts.into()), ..Default::default() }
}

/// Returns the resources from the spec, or else requests for `cpu` and `memory`.
pub fn resources_or_default(from_spec: &Option<ResourceRequirements>, cpu: &str, memory: &str) -> ResourceRequirements {
    from_spec.clone().unwrap_or_else(|| requests(cpu, memory))
}

pub fn ports(ports: &[(&str, u16)]) -> Vec<ContainerPort> {
    let port = |&(name, number): &(&str, u16)| ContainerPort {
        name: Some(name.into()),
        container_port: number.into(),
        ..Default::default()
    };
    ports.iter().map(port).collect()
}

pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.into(), mount_path: path.into(), ..Default::default() }
}

pub fn http_probe(path: &str, port: IntOrString) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction { path: Some(path.into()), port, ..Default::default() }),
        ..Default::default()
    }
}

pub fn volume_claim(metadata: ObjectMeta, storage_class_name: Option<String>, bytes: u64) -> PersistentVolumeClaim {
    let requests = Some([("storage".into(), Quantity(super::quantity::text(bytes)))].into());
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".into()]),
        storage_class_name,
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..Default::default()
    };
    PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
}

pub fn app_labels(app: &str) -> BTreeMap<String, String> {
    [(APP_LABEL.into(), app.into())].into()
}

pub fn app_selector(app: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(app_labels(app)), match_expressions: None }
}

/// Prefers different zones. A single replica gets the constraint too, so that scaling restarts no pod.
pub fn zone_spread(app: &str) -> Vec<TopologySpreadConstraint> {
    vec![TopologySpreadConstraint {
        max_skew: 1,
        topology_key: "topology.kubernetes.io/zone".into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        label_selector: Some(app_selector(app)),
        ..Default::default()
    }]
}

/// Prefers different nodes, but still allows a single node. A second spread constraint beside [`zone_spread`] wouldn't
/// work, because the scheduler ignores all of a pod's constraints on a node that lacks the zone label.
pub fn node_anti_affinity(app: &str) -> PodAntiAffinity {
    let pod_affinity_term = PodAffinityTerm {
        topology_key: "kubernetes.io/hostname".into(),
        label_selector: Some(app_selector(app)),
        // Count only pods of the same revision. Otherwise, during a Deployment's rollout, the old pods would make all
        // nodes look equally full. A StatefulSet's pods lack this label, so Kubernetes ignores the key for them.
        match_label_keys: Some(vec!["pod-template-hash".into()]),
        ..Default::default()
    };
    let preferred = vec![WeightedPodAffinityTerm { weight: 100, pod_affinity_term }];
    PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(preferred), ..Default::default() }
}

/// Adds to the user's tolerations, so that a pod without data leaves a dead node after 20 s, and not after five minutes.
pub fn with_quick_eviction(tolerations: &Value) -> Vec<Value> {
    let mut all = tolerations.as_array().cloned().unwrap_or_default();
    for key in ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"] {
        // An empty key or effect matches all.
        let matches = |given: &Value, wanted| given.as_str().is_none_or(|text| text.is_empty() || text == wanted);
        if !all.iter().any(|given| matches(&given["key"], key) && matches(&given["effect"], "NoExecute")) {
            all.push(json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 20}));
        }
    }
    all
}

/// Use this only with several replicas: a budget for a single pod would block every drain, or protect nothing. With
/// `may_evict_unready`, a tenant whose pods all fail doesn't block drains in the host cluster.
pub fn disruption_budget(metadata: ObjectMeta, app: &str, may_evict_unready: bool) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(app_selector(app)),
        unhealthy_pod_eviction_policy: may_evict_unready.then(|| "AlwaysAllow".into()),
        ..Default::default()
    };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}

/// Returns the metadata of a pod that runs once. It asks the common service meshes not to add a proxy, which would
/// never exit.
pub fn run_once_metadata(name: String, mut labels: BTreeMap<String, String>) -> ObjectMeta {
    let owned = |(key, value): (&str, &str)| (key.into(), value.into());
    labels.extend([("sidecar.istio.io/inject", "false"), ("kuma.io/sidecar-injection", "disabled")].map(owned));
    let annotations = [("linkerd.io/inject", "disabled"), ("consul.hashicorp.com/connect-inject", "false")].map(owned);
    ObjectMeta { name: Some(name), labels: Some(labels), annotations: Some(annotations.into()), ..Default::default() }
}
