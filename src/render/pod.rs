//! What all the pods and workloads that we render have in common.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        core::v1::{
            Capabilities, Container, PodAffinityTerm, PodAntiAffinity, PodSecurityContext, ResourceRequirements,
            SeccompProfile, SecurityContext, TopologySpreadConstraint, WeightedPodAffinityTerm,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::ObjectMeta;

use crate::api::names::APP_LABEL;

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
        // Puts a crashed binary's last words in the pod's status, so we need no right to read logs.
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

/// Those that are given, or else these requests.
pub fn sized(given: &Option<ResourceRequirements>, cpu: &str, memory: &str) -> ResourceRequirements {
    given.clone().unwrap_or_else(|| requests(cpu, memory))
}

pub fn app_labels(app: &str) -> BTreeMap<String, String> {
    [(APP_LABEL.into(), app.into())].into()
}

pub fn app_selector(app: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(app_labels(app)), match_expressions: None }
}

/// Prefers different zones. It is there for one replica too, so that scaling rolls nothing.
pub fn zone_spread(app: &str) -> Vec<TopologySpreadConstraint> {
    vec![TopologySpreadConstraint {
        max_skew: 1,
        topology_key: "topology.kubernetes.io/zone".into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        label_selector: Some(app_selector(app)),
        ..Default::default()
    }]
}

/// Prefers different nodes, so that one node is still enough. A second spread constraint wouldn't do, as the scheduler
/// ignores all of a pod's constraints on a node that lacks the zone label.
pub fn node_anti_affinity(app: &str) -> PodAntiAffinity {
    let pod_affinity_term = PodAffinityTerm {
        topology_key: "kubernetes.io/hostname".into(),
        label_selector: Some(app_selector(app)),
        // In a Deployment's rollout the old pods would make all nodes look alike. Other pods lack the label.
        match_label_keys: Some(vec!["pod-template-hash".into()]),
        ..Default::default()
    };
    let preferred = vec![WeightedPodAffinityTerm { weight: 100, pod_affinity_term }];
    PodAntiAffinity { preferred_during_scheduling_ignored_during_execution: Some(preferred), ..Default::default() }
}

/// For several replicas only: a budget on a single pod would block every drain, or protect nothing.
/// With `may_evict_unready`, a tenant whose pods all fail doesn't block the host's drains.
pub fn disruption_budget(metadata: ObjectMeta, app: &str, may_evict_unready: bool) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(app_selector(app)),
        unhealthy_pod_eviction_policy: may_evict_unready.then(|| "AlwaysAllow".into()),
        ..Default::default()
    };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}

/// Returns the metadata of a pod that runs once. It asks the common service meshes not to add a proxy, which would never exit.
pub fn run_once_metadata(name: String, mut labels: BTreeMap<String, String>) -> ObjectMeta {
    let owned = |(key, value): (&str, &str)| (key.into(), value.into());
    labels.extend([("sidecar.istio.io/inject", "false"), ("kuma.io/sidecar-injection", "disabled")].map(owned));
    let annotations = [("linkerd.io/inject", "disabled"), ("consul.hashicorp.com/connect-inject", "false")].map(owned);
    ObjectMeta { name: Some(name), labels: Some(labels), annotations: Some(annotations.into()), ..Default::default() }
}
