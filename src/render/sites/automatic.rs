//! Generates a NodeGroup's automatic NodeUnits: one for each combination of values that Nodes have for the label keys
//! in `spec.autofindnodekeys`.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::digest;
use kube::{ResourceExt, core::ObjectMeta};

use super::{
    Node,
    node::Attribute,
    unit::{self, Rule},
};
use crate::{
    api::{
        names,
        site::{self, NodeUnit, NodeUnitSpec, Selector},
    },
    util::hash::sha256,
};

/// Holds the labels that an automatic unit was created for, even if somebody edits its selector.
const FOUND_ANNOTATION: &str = "matryoshka.onmetal.de/found-by";

/// Label keys and their values.
pub(super) type Combination = BTreeMap<String, String>;

/// Returns the group that generated the unit. Once a user adds settings, the unit is the user's, and this returns None.
pub(super) fn generated_by(unit: &NodeUnit) -> Option<&str> {
    let NodeUnitSpec { unschedulable, nodes, setnode, taints, .. } = &unit.spec;
    let has_settings = *unschedulable || nodes.is_some() || setnode.is_some() || taints.is_some();
    if has_settings { None } else { owner(unit) }
}

pub(super) fn owner(unit: &NodeUnit) -> Option<&str> {
    let owner = unit.owner_references().iter().find(|owner| owner.controller == Some(true))?;
    (owner.kind == "NodeGroup" && owner.api_version.starts_with(site::GROUP)).then_some(&owner.name)
}

/// Returns the distinct values of `keys` on the Nodes. Labels that users' own units set (`user_rules`) count too.
pub(super) fn combinations(keys: &[String], nodes: &[&Node], user_rules: &[Rule]) -> BTreeSet<Combination> {
    let combination = |node: &&Node| {
        let original = node.original();
        let units = unit::matching_units(user_rules, &node.name, &original);
        let value =
            |key: &String| unit::value(&Attribute::Label(key.clone()), &original, units.iter().copied()).cloned();
        keys.iter().map(|key| Some((key.clone(), value(key)?))).collect()
    };
    if keys.is_empty() { Default::default() } else { nodes.iter().filter_map(combination).collect() }
}

/// Returns the name of the combination's existing unit, or else a free name. The candidates are the joined values, and
/// a name that ends with a hash. Returns None if other units have taken both.
pub(super) fn name(combination: &Combination, units: &BTreeMap<String, NodeUnit>) -> Option<String> {
    let joined = combination.values().cloned().collect::<Vec<_>>().join("-");
    // The name becomes a label key on Nodes, which has at most 63 characters, so a longer one is hashed.
    let plain = match joined.len() {
        ..64 => Some(joined.clone()).filter(|name| names::is_subdomain(name)),
        _ => Some(hex::encode(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, joined.as_bytes()).as_ref())),
    };
    let stem = joined.to_lowercase().replace(['_', '.'], "-");
    let hashed = format!("{stem:.52}-{}", &hex::encode(sha256(text(combination).as_bytes()))[..10]);
    let names = || plain.clone().into_iter().chain([hashed.trim_start_matches('-').into()]);
    let represents = |unit: &NodeUnit| {
        unit.annotations().get(FOUND_ANNOTATION) == Some(&text(combination))
            || (unit.spec.selector == Some(selector(combination)) && unit.spec.nodes.as_ref().is_none_or(Vec::is_empty))
    };
    names().find(|name| units.get(name).is_some_and(represents)).or(names().find(|name| !units.contains_key(name)))
}

pub(super) fn unit(name: &str, group: &str, combination: &Combination) -> NodeUnit {
    let mut annotations = combination.clone();
    annotations.insert(FOUND_ANNOTATION.into(), text(combination));
    let name = Some(name.into());
    let labels = Some([(group.into(), "autofindnodekeys".into())].into());
    let metadata = ObjectMeta { name, labels, annotations: Some(annotations), ..Default::default() };
    NodeUnit {
        metadata,
        spec: NodeUnitSpec { selector: Some(selector(combination)), ..Default::default() },
        status: None,
    }
}

fn selector(combination: &Combination) -> Selector {
    Selector { match_labels: Some(combination.clone()), ..Default::default() }
}

fn text(combination: &Combination) -> String {
    combination.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}
