//! Tracks which of a Node's labels, annotations and taints the operator set, and builds the patch that changes them.
//!
//! An annotation records each value that the operator set and the value that it replaced. The annotation changes in the
//! same write, so the original values can be restored whatever happens to the NodeUnits in between.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Node as NodeObject, Taint},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Holds the list of changes that the operator has made to a Node.
pub const RECORD_ANNOTATION: &str = "matryoshka.onmetal.de/sites";

/// Identifies one value on a Node. This is stored in an annotation, so never rename a variant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Attribute {
    Label(String),
    Annotation(String),
    /// The taint's key and effect.
    Taint(String, String),
    Cordon,
}

pub type Attributes = BTreeMap<Attribute, String>;

impl Attribute {
    pub fn of_taint(taint: &Taint) -> Self {
        Self::Taint(taint.key.clone(), taint.effect.clone())
    }
}

impl std::fmt::Display for Attribute {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Label(key) => write!(out, "label {key}"),
            Self::Annotation(key) => write!(out, "annotation {key}"),
            Self::Taint(key, effect) => write!(out, "taint {key}:{effect}"),
            Self::Cordon => write!(out, "cordon"),
        }
    }
}

pub fn attributes_of(metadata: &ObjectMeta) -> Attributes {
    let labels = metadata.labels.iter().flatten().map(|(key, value)| (Attribute::Label(key.clone()), value.clone()));
    let annotations = metadata.annotations.iter().flatten().filter(|(key, _)| {
        ![RECORD_ANNOTATION, "kubectl.kubernetes.io/last-applied-configuration"].contains(&key.as_str())
    });
    labels.chain(annotations.map(|(key, value)| (Attribute::Annotation(key.clone()), value.clone()))).collect()
}

/// The operator gave the attribute `at` the value `set`. `was` is the value before, if the Node had one.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Change {
    at: Attribute,
    set: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub is_ready: bool,
    attributes: Attributes,
    /// The taints are in `attributes` too, but a patch must give the whole list, with the timestamps.
    taints: Vec<Taint>,
    /// The text of [`RECORD_ANNOTATION`].
    record: Option<String>,
}

impl Node {
    pub fn of(node: &NodeObject) -> Self {
        let spec = node.spec.clone().unwrap_or_default();
        let taints = spec.taints.unwrap_or_default();
        let mut attributes = attributes_of(&node.metadata);
        attributes
            .extend(taints.iter().map(|taint| (Attribute::of_taint(taint), taint.value.clone().unwrap_or_default())));
        attributes.extend((spec.unschedulable == Some(true)).then(|| (Attribute::Cordon, String::new())));
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        Self {
            name: node.name_any(),
            is_ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            attributes,
            taints,
            record: node.annotations().get(RECORD_ANNOTATION).cloned(),
        }
    }

    /// Returns what the Node would have without the operator. A value that somebody else has changed counts as
    /// original.
    pub fn original(&self) -> Attributes {
        let mut original = self.attributes.clone();
        let record: Vec<Change> =
            self.record.as_ref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        for Change { at, was, .. } in
            record.into_iter().filter(|change| self.attributes.get(&change.at) == Some(&change.set))
        {
            match was {
                Some(value) => original.insert(at, value),
                None => original.remove(&at),
            };
        }
        original
    }

    /// Returns a merge patch that gives the Node `original` overlaid with `wanted`, or None if nothing changes.
    pub(super) fn patch_for(&self, mut original: Attributes, wanted: Attributes) -> Option<Value> {
        let differing = wanted.into_iter().filter(|(attribute, value)| original.get(attribute) != Some(value));
        let record: Vec<_> = differing.map(|(at, set)| Change { was: original.get(&at).cloned(), at, set }).collect();
        let text = (!record.is_empty()).then(|| json!(record).to_string());
        original.extend(record.into_iter().map(|change| (change.at, change.set)));
        let result = original;
        if result == self.attributes && text == self.record {
            return None;
        }
        let mut patch = json!({"metadata": {"annotations": {RECORD_ANNOTATION: text}}});
        for attribute in self
            .attributes
            .keys()
            .chain(result.keys())
            .filter(|attribute| self.attributes.get(attribute) != result.get(attribute))
        {
            let value = result.get(attribute);
            match attribute {
                Attribute::Label(key) => patch["metadata"]["labels"][key] = json!(value),
                Attribute::Annotation(key) => patch["metadata"]["annotations"][key] = json!(value),
                Attribute::Taint(..) => patch["spec"]["taints"] = json!(self.taints_for(&result)),
                Attribute::Cordon => patch["spec"]["unschedulable"] = json!(value.map(|_| true)),
            }
        }
        Some(patch)
    }

    fn taints_for(&self, attributes: &Attributes) -> Vec<Taint> {
        let taint = |(attribute, value): (&Attribute, &String)| {
            let Attribute::Taint(key, effect) = attribute else { return None };
            let existing = self.taints.iter().find(|taint| Attribute::of_taint(taint) == *attribute);
            Some(Taint {
                key: key.clone(),
                effect: effect.clone(),
                value: Some(value.clone()).filter(|value| !value.is_empty()),
                time_added: existing.and_then(|taint| taint.time_added.clone()),
            })
        };
        attributes.iter().filter_map(taint).collect()
    }
}
