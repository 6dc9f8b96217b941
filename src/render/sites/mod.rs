//! Computes the desired state of all Nodes, NodeUnits and NodeGroups together. These kinds describe sites: a NodeUnit
//! (a unit) is a set of Nodes, on which it sets labels, annotations and taints. A NodeGroup (a group) is a set of
//! units. A group can generate automatic units, one for each combination of values of some Node labels.

mod automatic;
mod node;
#[cfg(test)]
mod tests;
mod unit;
pub mod workload;

use std::collections::{BTreeMap, BTreeSet};

use automatic::generated_by;
use kube::ResourceExt;
pub use node::{Attribute, Node};
use node::{Attributes, attributes_of};
use serde_json::Value;
use unit::{Requirements, Rule};

use crate::api::{
    names,
    problem::{Problem, Reason},
    site::{NodeGroup, NodeGroupSpec, NodeUnit, NodeUnitSpec},
};

/// The limit for each group. Without it, a label that differs on every Node would create thousands of units.
const MAX_AUTOMATIC_UNITS: usize = 1000;

/// The computed state of every unit and group, by name.
#[derive(Debug, Default)]
pub struct Layout {
    pub units: BTreeMap<String, Unit>,
    pub groups: BTreeMap<String, Group>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Unit {
    /// The spec that the other fields were computed from.
    pub spec: NodeUnitSpec,
    /// The NodeUnit's own labels and annotations, which groups and workloads select on.
    metadata: Attributes,
    /// Each Node's name, and whether it is ready.
    pub members: BTreeMap<String, bool>,
    pub problem: Option<Problem>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Group {
    /// The spec that the other fields were computed from.
    pub spec: NodeGroupSpec,
    pub units: BTreeSet<String>,
    /// The automatic units that the group uses. The value holds the labels that the unit selects, or None if
    /// a user or another group manages the unit.
    automatic_units: BTreeMap<String, Option<automatic::Combination>>,
    /// Units that the group generated and that no group uses any more.
    pub unwanted: Vec<String>,
    /// Units that the group owns but that a user has edited, so the group must release them.
    pub user_edited: Vec<String>,
    pub problem: Option<Problem>,
}

impl Group {
    /// Returns the automatic units that the group must create. `name` is the group's name.
    pub fn automatic(&self, name: &str) -> impl Iterator<Item = NodeUnit> {
        self.automatic_units
            .iter()
            .filter_map(move |(unit, labels)| Some(automatic::unit(unit, name, labels.as_ref()?)))
    }
}

/// Returns a sentence to append to a message, which lists the names that don't exist.
pub fn describe_missing(names: &Option<Vec<String>>, exists: impl Fn(&String) -> bool, kind: &str) -> String {
    let missing: Vec<&String> = names.iter().flatten().filter(|name| !exists(name)).take(10).collect();
    if missing.is_empty() { String::new() } else { format!(". No {kind} is named {missing:?}") }
}

/// Returns the layout, and a merge patch for each Node that needs one, by the Node's index. The plan assumes that
/// automatic units are already created or deleted, so that no Node is written twice for one change.
pub fn plan(nodes: &[&Node], units: &[&NodeUnit], groups: &[&NodeGroup]) -> (Layout, Vec<(usize, Value)>) {
    let mut units: BTreeMap<_, _> = units.iter().map(|unit| (unit.name_any(), (*unit).clone())).collect();
    let group = |group: &&NodeGroup| (group.name_any(), Group { spec: group.spec.clone(), ..Default::default() });
    let mut layout = Layout { groups: groups.iter().map(group).collect(), ..Default::default() };
    layout.plan_automatic_units(nodes, &mut units);
    let rules: Vec<Rule> = units.into_iter().map(|(name, unit)| layout.add_unit(name, unit)).collect();
    let changes = nodes.iter().enumerate().filter_map(|(index, node)| Some((index, layout.assign_node(node, &rules)?)));
    let changes = changes.collect();
    (layout, changes)
}

impl Layout {
    /// Adds to `units` the automatic units that the groups need, and removes those that no group needs any more.
    fn plan_automatic_units(&mut self, nodes: &[&Node], units: &mut BTreeMap<String, NodeUnit>) {
        let user_units = units.iter().filter(|(_, unit)| generated_by(unit).is_none());
        let user_rules: Vec<Rule> = user_units.map(|(name, unit)| Rule::new(name, &unit.spec)).collect();
        for (name, group) in &mut self.groups {
            let field = "spec.autofindnodekeys";
            let keys = group.spec.autofindnodekeys.clone().unwrap_or_default();
            // The group's name becomes a label key on Nodes. Only keys are checked here, so the value is empty.
            let no_value = String::new();
            group.problem = (names::check_labels("metadata.name", [(name, &no_value)]))
                .and(names::check_labels(field, keys.iter().map(|key| (key, &no_value))))
                .err();
            let edited =
                units.iter().filter(|(_, unit)| automatic::owner(unit) == Some(name) && generated_by(unit).is_none());
            group.user_edited = edited.map(|(unit, _)| unit.clone()).collect();
            let combinations = automatic::combinations(&keys, nodes, &user_rules);
            let is_over_limit = combinations.len() > MAX_AUTOMATIC_UNITS;
            if is_over_limit {
                let count = combinations.len();
                let advice = format!(
                    "these label keys would generate {count} NodeUnits, and the limit is {MAX_AUTOMATIC_UNITS}; choose \
                     keys with fewer distinct values"
                );
                group.problem = Some(Problem::invalid(field, advice));
                // The group keeps the units that it has already generated.
                for (unit, old) in units.iter().filter(|(_, unit)| generated_by(unit) == Some(name)) {
                    group
                        .automatic_units
                        .insert(unit.clone(), old.spec.selector.clone().and_then(|selector| selector.match_labels));
                }
                continue;
            }
            for combination in combinations {
                let Some(unit) = automatic::name(&combination, units) else {
                    let message = format!(
                        "{field}: can't generate a NodeUnit for the labels {combination:?}, because other NodeUnits \
                         have the names that the operator could give it; recreate one of them under another name"
                    );
                    group.problem = Some(Problem::new(Reason::Conflict, message));
                    continue;
                };
                let is_ours = units.get(&unit).is_none_or(|existing| generated_by(existing) == Some(name));
                units.entry(unit.clone()).or_insert_with(|| automatic::unit(&unit, name, &combination));
                group.automatic_units.insert(unit, is_ours.then_some(combination));
            }
        }
        let is_used = |name: &String| self.groups.values().any(|group| group.automatic_units.contains_key(name));
        let unwanted: Vec<_> =
            units.extract_if(.., |name, unit| generated_by(unit).is_some() && !is_used(name)).collect();
        for (name, unit) in unwanted {
            if let Some(group) = generated_by(&unit).and_then(|group| self.groups.get_mut(group)) {
                group.unwanted.push(name);
            }
        }
    }

    /// Adds the unit to the layout and to its groups. The returned rule also sets each group's label.
    fn add_unit(&mut self, name: String, unit: NodeUnit) -> Rule {
        let mut rule = Rule::new(&name, &unit.spec);
        let metadata = attributes_of(&unit.metadata);
        for (key, group) in &mut self.groups {
            if group.automatic_units.contains_key(&name)
                || group.spec.nodeunits.iter().flatten().any(|listed| *listed == name)
                || Requirements::new(group.spec.selector.as_ref()).matches(|attribute| metadata.get(attribute))
            {
                group.units.insert(name.clone());
                rule.label("its NodeGroup's name", key, &name);
            }
        }
        self.units
            .insert(name, Unit { spec: unit.spec, metadata, members: BTreeMap::new(), problem: rule.problem.clone() });
        rule
    }

    /// Adds the Node to its units, reports their conflicts, and returns the Node's merge patch if it needs one.
    fn assign_node(&mut self, node: &Node, rules: &[Rule]) -> Option<Value> {
        let original = node.original();
        let mut wanted: BTreeMap<&Attribute, (&String, &Rule)> = BTreeMap::new();
        for rule in unit::matching_units(rules, &node.name, &original) {
            let unit = self.units.entry(rule.name.clone()).or_default();
            unit.members.insert(node.name.clone(), node.is_ready);
            for (attribute, value) in &rule.attributes {
                let (winning, winner) = *wanted.entry(attribute).or_insert((value, rule));
                if winning == value {
                    continue;
                }
                let conflict = || {
                    let (node, winner, loser) = (&node.name, &winner.name, &rule.name);
                    let message = format!(
                        "Node {node:?} is in the units {winner:?} and {loser:?}, which differ on its {attribute}. \
                         The first unit by name wins; remove the Node from one of them"
                    );
                    Problem::new(Reason::Conflict, message)
                };
                unit.problem.get_or_insert_with(conflict);
                if let Some(group) = if let Attribute::Label(key) = attribute { self.groups.get_mut(key) } else { None }
                {
                    group.problem.get_or_insert_with(conflict);
                }
            }
        }
        node.patch_for(
            original,
            wanted.into_iter().map(|(attribute, (value, _))| (attribute.clone(), value.clone())).collect(),
        )
    }

    /// Reports a failed write to a Node on the Node's units and their groups.
    pub fn report_node_failure(&mut self, node: &str, problem: &Problem) {
        for (name, unit) in self.units.iter_mut().filter(|(_, unit)| unit.members.contains_key(node)) {
            let groups = self.groups.values_mut().filter(|group| group.units.contains(name));
            for reported in groups.map(|group| &mut group.problem).chain([&mut unit.problem]) {
                reported.get_or_insert_with(|| problem.clone());
            }
        }
    }
}
