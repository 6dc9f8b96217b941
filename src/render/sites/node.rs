//! What a Node holds, what of that is ours, and the one patch that changes it.
//!
//! An annotation records each value that we set and the one that it covered. It changes in the
//! same write, so removal is exact whatever happened to the units in between.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Node as NodeObject, Taint},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const RECORD_ANNOTATION: &str = "matryoshka.onmetal.de/sites";

/// A place on a Node that holds one value. Stored: never rename a variant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Slot {
    Label(String),
    Annotation(String),
    /// Key and effect.
    Taint(String, String),
    Cordon,
}

pub type Marks = BTreeMap<Slot, String>;

impl Slot {
    pub fn of_taint(taint: &Taint) -> Self {
        Self::Taint(taint.key.clone(), taint.effect.clone())
    }
}

impl std::fmt::Display for Slot {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Label(key) => write!(out, "label {key}"),
            Self::Annotation(key) => write!(out, "annotation {key}"),
            Self::Taint(key, effect) => write!(out, "taint {key}:{effect}"),
            Self::Cordon => write!(out, "cordon"),
        }
    }
}

pub fn marks_of(metadata: &ObjectMeta) -> Marks {
    let labels = metadata.labels.iter().flatten().map(|(key, value)| (Slot::Label(key.clone()), value.clone()));
    let annotations = metadata.annotations.iter().flatten().filter(|(key, _)| {
        ![RECORD_ANNOTATION, "kubectl.kubernetes.io/last-applied-configuration"].contains(&key.as_str())
    });
    labels.chain(annotations.map(|(key, value)| (Slot::Annotation(key.clone()), value.clone()))).collect()
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Change {
    at: Slot,
    set: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub is_ready: bool,
    marks: Marks,
    /// They are in `marks` too. A patch must give the whole list, with the times.
    taints: Vec<Taint>,
    record: Option<String>,
}

impl Node {
    pub fn of(node: &NodeObject) -> Self {
        let spec = node.spec.clone().unwrap_or_default();
        let (taints, mut marks) = (spec.taints.unwrap_or_default(), marks_of(&node.metadata));
        marks.extend(taints.iter().map(|taint| (Slot::of_taint(taint), taint.value.clone().unwrap_or_default())));
        marks.extend((spec.unschedulable == Some(true)).then(|| (Slot::Cordon, String::new())));
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Self {
            name: node.name_any(),
            is_ready: conditions.any(|each| each.type_ == "Ready" && each.status == "True"),
            marks,
            taints,
            record: node.annotations().get(RECORD_ANNOTATION).cloned(),
        }
    }

    /// What it would hold without us. Whoever changes or removes a value of ours makes that the Node's own.
    pub fn own(&self) -> Marks {
        let mut own = self.marks.clone();
        let record: Vec<Change> =
            self.record.as_ref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        for Change { at, was, .. } in
            record.into_iter().filter(|change| self.marks.get(&change.at) == Some(&change.set))
        {
            match was {
                Some(value) => own.insert(at, value),
                None => own.remove(&at),
            };
        }
        own
    }

    /// A merge patch that leaves it with `own` and, over that, `wanted`. None if it is so.
    pub(super) fn change(&self, mut own: Marks, wanted: Marks) -> Option<Value> {
        let covering = wanted.into_iter().filter(|(slot, value)| own.get(slot) != Some(value));
        let record: Vec<_> = covering.map(|(at, set)| Change { was: own.get(&at).cloned(), at, set }).collect();
        let text = (!record.is_empty()).then(|| json!(record).to_string());
        own.extend(record.into_iter().map(|change| (change.at, change.set)));
        let result = own;
        if result == self.marks && text == self.record {
            return None;
        }
        let mut patch = json!({"metadata": {"annotations": {RECORD_ANNOTATION: text}}});
        for slot in self.marks.keys().chain(result.keys()).filter(|slot| self.marks.get(slot) != result.get(slot)) {
            let value = result.get(slot);
            match slot {
                Slot::Label(key) => patch["metadata"]["labels"][key] = json!(value),
                Slot::Annotation(key) => patch["metadata"]["annotations"][key] = json!(value),
                Slot::Taint(..) => patch["spec"]["taints"] = json!(self.taints_for(&result)),
                Slot::Cordon => patch["spec"]["unschedulable"] = json!(value.map(|_| true)),
            }
        }
        Some(patch)
    }

    fn taints_for(&self, marks: &Marks) -> Vec<Taint> {
        let taint = |(slot, value): (&Slot, &String)| {
            let Slot::Taint(key, effect) = slot else { return None };
            let present = self.taints.iter().find(|each| Slot::of_taint(each) == *slot);
            Some(Taint {
                key: key.clone(),
                effect: effect.clone(),
                value: Some(value.clone()).filter(|value| !value.is_empty()),
                time_added: present.and_then(|each| each.time_added.clone()),
            })
        };
        marks.iter().filter_map(taint).collect()
    }
}
