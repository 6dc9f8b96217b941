//! Decides in which of a NodeGroup's NodeUnits a workload is ready, for the group's `workloadstatus`.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, Taint, Toleration};
use kube::{
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    core::Selector,
};
use serde_json::{Value, json};

use super::{Group, Layout, Requirements};
use crate::api::{
    names,
    problem::Problem,
    site::{Workload, WorkloadState},
};

/// Each kind, with its API group and its other spellings. The misspelled `statuefulset` is part of the NodeGroup API.
const KINDS: [(&str, &str, &[&str]); 8] = [
    ("Pod", "", &[]),
    ("Service", "", &[]),
    ("Job", "batch", &[]),
    ("CronJob", "batch", &[]),
    ("Deployment", "apps", &["deploy"]),
    ("ReplicaSet", "apps", &[]),
    ("DaemonSet", "apps", &["ds"]),
    ("StatefulSet", "apps", &["statuefulset", "st"]),
];

/// Returns the workload's kind, and the list parameters that select its objects.
pub fn locate(workload: &Workload, field: &str) -> Result<(ApiResource, ListParams), Problem> {
    let type_ = workload.type_.as_deref().unwrap_or_default().to_lowercase();
    let entry = KINDS.iter().find(|(kind, _, others)| kind.to_lowercase() == type_ || others.contains(&type_.as_str()));
    let choices = || format!("must be one of {}", KINDS.map(|(kind, ..)| kind).join(", "));
    let (kind, group, _) = entry.ok_or_else(|| Problem::invalid(format!("{field}.type"), choices()))?;
    let parts = workload.name.as_deref().unwrap_or_default().rsplitn(2, '/').zip(["name", "namespace"]);
    let terms = parts.map(|(text, part)| {
        names::check_object_name(format!("{field}.name"), text).map(|()| format!("metadata.{part}={text}"))
    });
    let selection = ListParams::default().fields(&terms.collect::<Result<Vec<_>, _>>()?.join(","));
    Ok((ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind)), selection))
}

/// Returns the list parameters for the object's unfinished pods, or None if it can have no pods. A CronJob has no
/// selector, so its pods are found through its active Jobs. An empty selector would list unrelated pods, so it gives
/// None.
pub fn pods_of(kind: &str, object: &DynamicObject) -> Option<ListParams> {
    let name = object.metadata.name.as_ref()?;
    let namespace = object.metadata.namespace.as_ref()?;
    let fields = format!("metadata.namespace={namespace},status.phase!=Succeeded,status.phase!=Failed");
    let selector = match kind {
        "Pod" => return Some(ListParams::default().fields(&format!("{fields},metadata.name={name}"))),
        "Service" => json!({"matchLabels": object.data["spec"]["selector"]}),
        "CronJob" => {
            let jobs: Value =
                object.data["status"]["active"].as_array()?.iter().map(|job| job["name"].clone()).collect();
            json!({"matchExpressions": [{"key": "job-name", "operator": "In", "values": jobs}]})
        }
        _ => object.data["spec"]["selector"].clone(),
    };
    let selector: k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector =
        serde_json::from_value(selector).ok()?;
    let selector = Selector::try_from(selector).ok().filter(|selector| !selector.selects_all())?;
    Some(ListParams::default().fields(&fields).labels_from(&selector))
}

#[derive(Default)]
pub struct WorkloadPods {
    /// Whether any object has the workload's name.
    pub is_found: bool,
    /// For each Node, whether all of the workload's pods on it are ready.
    nodes: BTreeMap<String, bool>,
    /// The first pod's tolerations, which are assumed to apply to all pods.
    tolerations: Option<Vec<Toleration>>,
}

impl WorkloadPods {
    pub fn add(&mut self, pod: Pod) {
        let (Some(spec), None) = (pod.spec, pod.metadata.deletion_timestamp) else { return };
        let mut conditions = pod.status.into_iter().flat_map(|status| status.conditions.into_iter().flatten());
        let is_ready = conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True");
        self.tolerations.get_or_insert(spec.tolerations.unwrap_or_default());
        *self.nodes.entry(spec.node_name.unwrap_or_default()).or_insert(true) &= is_ready;
    }

    pub fn state(&self, workload: &Workload, group: &Group, layout: &Layout) -> WorkloadState {
        let mut state = WorkloadState { workloadname: workload.name.clone().unwrap_or_default(), ..Default::default() };
        let selector = Requirements::new(workload.selector.as_ref());
        let units = layout.units.iter().filter(|(name, _)| group.units.contains(*name));
        for (name, unit) in
            units.filter(|(_, unit)| selector.is_empty() || selector.matches(|attribute| unit.metadata.get(attribute)))
        {
            // The minimum is true if all of the workload's pods in the unit are ready, and None if it has none there.
            // A unit without pods is left out if the workload doesn't tolerate the unit's taints.
            match unit.members.keys().filter_map(|node| self.nodes.get(node)).min() {
                Some(true) => state.readyunit.push(name.clone()),
                None if !unit.spec.taints.iter().flatten().all(|taint| self.tolerates(taint)) => {}
                _ => state.notreadyunit.push(name.clone()),
            }
        }
        state
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        let text = |text: &Option<String>| text.clone().unwrap_or_default();
        let fits = |toleration: &Toleration| {
            ["", &taint.key].contains(&text(&toleration.key).as_str())
                && ["", &taint.effect].contains(&text(&toleration.effect).as_str())
                && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
        };
        taint.effect == "PreferNoSchedule" || self.tolerations.iter().flatten().any(fits)
    }
}
