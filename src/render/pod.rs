//! What all the pods and workloads that we render have in common.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        core::v1::{
            Capabilities, Container, PodSecurityContext, ResourceRequirements, SeccompProfile, SecurityContext,
            TopologySpreadConstraint,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::ObjectMeta;

use super::names::APP_LABEL;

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

/// A wish and no demand, so that one node is enough. It is there for one replica too, so that scaling rolls nothing.
pub fn spread(app: &str) -> Vec<TopologySpreadConstraint> {
    let across = |key: &str| TopologySpreadConstraint {
        max_skew: 1,
        topology_key: key.into(),
        when_unsatisfiable: "ScheduleAnyway".into(),
        label_selector: Some(app_selector(app)),
        ..Default::default()
    };
    vec![across("kubernetes.io/hostname"), across("topology.kubernetes.io/zone")]
}

/// For several replicas only: a budget on a single pod would block every drain, or protect nothing.
pub fn disruption_budget(metadata: ObjectMeta, app: &str) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(app_selector(app)),
        ..Default::default()
    };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}
