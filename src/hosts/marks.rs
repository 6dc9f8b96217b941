//! A Machine's labels and taints on its Node. Those that it no longer asks for are removed, and no others.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    api::{devops::Host, names, problem::Problem},
    render::sites::{self, Slot},
};

/// On the Node: what we last set.
const ANNOTATION: &str = "matryoshka.onmetal.de/marks";
const ROLE: &str = "node-role.kubernetes.io/control-plane";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Marks {
    labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

fn is_same(one: &Taint, other: &Taint) -> bool {
    (&one.key, &one.effect) == (&other.key, &other.effect)
}

impl Marks {
    pub fn check(host: &Host, field: &str) -> Result<(), Problem> {
        names::check_labels(&format!("{field}.labels"), host.labels.iter().flatten())?;
        let mut taints = host.taints.iter().flatten().enumerate();
        taints.try_for_each(|(index, taint)| names::check_taint(&format!("{field}.taints[{index}]"), taint))
    }

    /// `takes_pods` is None for a worker.
    pub fn of(host: &Host, takes_pods: Option<bool>) -> Self {
        let mut marks = Self { labels: host.labels.clone().unwrap_or_default(), taints: Vec::new() };
        marks.labels.extend(takes_pods.map(|_| (ROLE.into(), String::new())));
        let own = (takes_pods == Some(false)).then(|| Taint {
            key: ROLE.into(),
            effect: "NoSchedule".into(),
            ..Default::default()
        });
        for taint in own.iter().chain(host.taints.iter().flatten()) {
            marks.taints.retain(|earlier| !is_same(earlier, taint));
            marks.taints.push(Taint { value: taint.value.clone().filter(|value| !value.is_empty()), ..taint.clone() });
        }
        marks
    }

    /// A merge patch, or None if the Node is as it should be.
    pub fn change(&self, node: &Node) -> Option<Value> {
        let noted = node.annotations().get(ANNOTATION);
        let earlier: Self = noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let present = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
        // What a NodeUnit has put over ours is left alone, or the two would take turns for ever.
        let own = sites::Node::of(node).own();
        let has = |wanted: &Taint| own.get(&Slot::of_taint(wanted)) == Some(&wanted.value.clone().unwrap_or_default());
        let note = json!(self).to_string();
        let has_labels = self.labels.iter().all(|(key, value)| own.get(&Slot::Label(key.clone())) == Some(value));
        if noted == Some(&note) && has_labels && self.taints.iter().all(has) {
            return None;
        }
        let is_ours = |taint: &&Taint| earlier.taints.iter().chain(&self.taints).any(|each| is_same(each, taint));
        let taints: Vec<&Taint> = present.iter().filter(|taint| !is_ours(taint)).chain(&self.taints).collect();
        let labels: Value =
            earlier.labels.keys().chain(self.labels.keys()).map(|key| (key, json!(self.labels.get(key)))).collect();
        let metadata =
            json!({"resourceVersion": node.resource_version(), "labels": labels, "annotations": {ANNOTATION: note}});
        Some(json!({"metadata": metadata, "spec": {"taints": taints}}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn only_what_we_set_is_ever_removed() {
        let mut node: Value =
            yaml("{metadata: {labels: {theirs: x}}, spec: {taints: [{key: theirs, effect: NoSchedule}]}}");
        for (marks, labels, taints) in [
            ("{labels: {a: '1'}, taints: [{key: a, value: '1', effect: NoExecute}]}", "{theirs: x, a: '1'}", 2),
            ("{labels: {b: '2'}, taints: [{key: a, value: '2', effect: NoExecute}]}", "{theirs: x, b: '2'}", 2),
            ("{labels: {}, taints: []}", "{theirs: x}", 1),
        ] {
            let change = |node: &Value| yaml::<Marks>(marks).change(&serde_json::from_value(node.clone()).unwrap());
            let fields = change(&node).unwrap();
            json_patch::merge(&mut node, &fields);
            assert_eq!(node["metadata"]["labels"], yaml::<Value>(labels));
            assert_eq!(node["spec"]["taints"].as_array().unwrap().len(), taints);
            assert_eq!(node["spec"]["taints"][0]["key"], "theirs");
            assert_eq!(change(&node), None);
        }
    }
}
