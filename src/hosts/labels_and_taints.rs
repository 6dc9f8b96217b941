//! The labels and taints that a Machine sets on its Node. The operator removes only those that it set earlier.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{devops::Host, names, problem::Problem},
    render::sites::{self, Attribute},
};

/// A Node annotation that records the labels and taints which the operator last set.
const ANNOTATION: &str = "matryoshka.onmetal.de/marks";
const ROLE: &str = "node-role.kubernetes.io/control-plane";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LabelsAndTaints {
    labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

fn has_same_key_and_effect(one: &Taint, other: &Taint) -> bool {
    (&one.key, &one.effect) == (&other.key, &other.effect)
}

impl LabelsAndTaints {
    pub fn check(host: &Host, field: &str) -> Result<(), Problem> {
        names::check_labels(&format!("{field}.labels"), host.labels.iter().flatten())?;
        let mut taints = host.taints.iter().flatten().enumerate();
        taints.try_for_each(|(index, taint)| names::check_taint(&format!("{field}.taints[{index}]"), taint))
    }

    /// `allows_workloads` says whether a control-plane host runs ordinary pods. It is None for a worker.
    pub fn of(host: &Host, allows_workloads: Option<bool>) -> Self {
        let mut desired = Self { labels: host.labels.clone().unwrap_or_default(), taints: Vec::new() };
        desired.labels.extend(allows_workloads.map(|_| (ROLE.into(), String::new())));
        let role_taint = (allows_workloads == Some(false)).then(|| Taint {
            key: ROLE.into(),
            effect: "NoSchedule".into(),
            ..Default::default()
        });
        for taint in role_taint.iter().chain(host.taints.iter().flatten()) {
            desired.taints.retain(|earlier| !has_same_key_and_effect(earlier, taint));
            desired
                .taints
                .push(Taint { value: taint.value.clone().filter(|value| !value.is_empty()), ..taint.clone() });
        }
        desired
    }

    /// Returns a merge patch for the Node, or None if the Node is up to date.
    pub fn patch(&self, node: &Node) -> Option<Value> {
        let annotation = node.annotations().get(ANNOTATION);
        let earlier: Self = annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let node_taints = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
        // Compare with the values from before any NodeUnit overrode them. Otherwise the Machine and the NodeUnit
        // would overwrite each other forever.
        let original = sites::Node::of(node).original();
        let has_taint = |wanted: &Taint| {
            original.get(&Attribute::of_taint(wanted)) == Some(&wanted.value.clone().unwrap_or_default())
        };
        let encoded = json!(self).to_string();
        let has_labels =
            self.labels.iter().all(|(key, value)| original.get(&Attribute::Label(key.clone())) == Some(value));
        if annotation == Some(&encoded) && has_labels && self.taints.iter().all(has_taint) {
            return None;
        }
        let is_managed = |taint: &&Taint| {
            earlier.taints.iter().chain(&self.taints).any(|managed| has_same_key_and_effect(managed, taint))
        };
        let taints: Vec<&Taint> = node_taints.iter().filter(|taint| !is_managed(taint)).chain(&self.taints).collect();
        let labels: Value =
            earlier.labels.keys().chain(self.labels.keys()).map(|key| (key, json!(self.labels.get(key)))).collect();
        let metadata =
            json!({"resourceVersion": node.resource_version(), "labels": labels, "annotations": {ANNOTATION: encoded}});
        Some(json!({"metadata": metadata, "spec": {"taints": taints}}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn only_labels_and_taints_that_the_operator_set_are_removed() {
        let mut node: Value =
            yaml("{metadata: {labels: {theirs: x}}, spec: {taints: [{key: theirs, effect: NoSchedule}]}}");
        for (desired, labels, taints) in [
            ("{labels: {a: '1'}, taints: [{key: a, value: '1', effect: NoExecute}]}", "{theirs: x, a: '1'}", 2),
            ("{labels: {b: '2'}, taints: [{key: a, value: '2', effect: NoExecute}]}", "{theirs: x, b: '2'}", 2),
            ("{labels: {}, taints: []}", "{theirs: x}", 1),
        ] {
            let change =
                |node: &Value| yaml::<LabelsAndTaints>(desired).patch(&serde_json::from_value(node.clone()).unwrap());
            let fields = change(&node).unwrap();
            json_patch::merge(&mut node, &fields);
            assert_eq!(node["metadata"]["labels"], yaml::<Value>(labels));
            assert_eq!(node["spec"]["taints"].as_array().unwrap().len(), taints);
            assert_eq!(node["spec"]["taints"][0]["key"], "theirs");
            assert_eq!(change(&node), None);
        }
    }
}
