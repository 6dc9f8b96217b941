//! Renders a pod that asks the scheduler whether another pod would fit on a different node.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, Pod, PodAffinityTerm, PodSpec};
use serde_json::json;

use super::pod;
use crate::util::hash::sha256;

/// Returns why a trial can't tell where such a pod would go, as a clause of a message.
pub fn obstacle(spec: &PodSpec) -> Option<&'static str> {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let (together, apart) = (affinity.pod_affinity.unwrap_or_default(), affinity.pod_anti_affinity.unwrap_or_default());
    let has_terms = |terms: Option<Vec<PodAffinityTerm>>| terms.is_some_and(|terms| !terms.is_empty());
    if spec.node_name.is_some() {
        Some("the overlay names a node")
    } else if has_terms(together.required_during_scheduling_ignored_during_execution)
        || has_terms(apart.required_during_scheduling_ignored_during_execution)
        || spec.topology_spread_constraints.iter().flatten().any(|rule| rule.when_unsatisfiable == "DoNotSchedule")
    {
        Some("it can't test the overlay's required pod affinity or topology spread")
    } else if apart.preferred_during_scheduling_ignored_during_execution.unwrap_or_default().is_empty() {
        Some("the overlay has removed the preference for different nodes")
    } else {
        None
    }
}

/// Returns a pod like `spec` that may run on none of the excluded nodes. Its name starts with `owner`.
///
/// The scheduler has no dry run, and a pod that it placed would use up the volume that the real one needs. So this pod
/// requires an affinity that no pod satisfies. The scheduler checks that after taints, resources and volumes, and so
/// blames it only for nodes that have room.
pub fn trial(owner: &str, app: &str, mut spec: PodSpec, excluded_nodes: &[&str]) -> Pod {
    let affinity = spec.affinity.get_or_insert_default();
    let nodes = affinity.node_affinity.get_or_insert_default();
    let terms = &mut nodes.required_during_scheduling_ignored_during_execution.get_or_insert_default();
    let terms = &mut terms.node_selector_terms;
    terms.resize_with(terms.len().max(1), Default::default);
    for term in terms {
        term.match_fields.get_or_insert_default().extend(excluded_nodes.iter().copied().map(other_node));
    }
    let unsatisfiable = PodAffinityTerm {
        topology_key: "kubernetes.io/hostname".into(),
        label_selector: Some(pod::app_selector("no-such-pod")),
        ..Default::default()
    };
    let pods = affinity.pod_affinity.get_or_insert_default();
    pods.required_during_scheduling_ignored_during_execution = Some(vec![unsatisfiable]);
    // Nothing may run even if an admission webhook rewrites the affinity.
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        (container.command, container.args) = (Some(vec!["/no-such-program".into()]), None);
    }
    spec.restart_policy = Some("Never".into());
    let name = format!("{owner}-placement-{:.4}", hex::encode(sha256(json!(spec).to_string().as_bytes())));
    Pod { metadata: pod::run_once_metadata(name, pod::app_labels(app)), spec: Some(spec), status: None }
}

/// A requirement on a field takes only one value.
fn other_node(node: &str) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: "metadata.name".into(), operator: "NotIn".into(), values: Some(vec![node.into()]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn every_term_of_the_users_node_affinity_excludes_the_nodes() {
        let zone = |name| format!("{{matchExpressions: [{{key: zone, operator: In, values: [{name}]}}]}}");
        let required = format!("{{nodeSelectorTerms: [{}, {}]}}", zone("a"), zone("b"));
        let affinity = format!("{{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {required}}}}}");
        let pod =
            json!(trial("demo", "app", yaml(&format!("{{containers: [], affinity: {affinity}}}")), &["one", "two"]));
        let terms = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        for (index, zone) in ["a", "b"].into_iter().enumerate() {
            let term = &terms["nodeSelectorTerms"][index];
            assert_eq!(term["matchExpressions"][0]["values"], json!([zone]));
            assert_eq!(term["matchFields"], json!([other_node("one"), other_node("two")]));
        }
    }

    #[test]
    fn only_a_pod_that_merely_prefers_other_nodes_is_tried() {
        let preferred = format!("podAntiAffinity: {}", json!(pod::node_anti_affinity("app")));
        let together = "podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: a}]}";
        let spread = "topologySpreadConstraints: [{maxSkew: 1, topologyKey: a, whenUnsatisfiable: DoNotSchedule}]";
        for (fields, is_tried) in [
            (format!("affinity: {{{preferred}}}"), true),
            (format!("affinity: {{{preferred}, {together}}}"), false),
            (format!("affinity: {{{preferred}}}, {spread}"), false),
            (format!("affinity: {{{preferred}}}, nodeName: one"), false),
            ("affinity: {podAntiAffinity: {}}".into(), false),
        ] {
            assert_eq!(obstacle(&yaml(&format!("{{containers: [], {fields}}}"))).is_none(), is_tried, "{fields}");
        }
    }
}
