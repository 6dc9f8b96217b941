//! From all Nodes, NodeUnits and NodeGroups, to what each of them should say.

mod automatic;
mod node;
#[cfg(test)]
mod tests;
mod unit;
pub mod workload;

use std::collections::{BTreeMap, BTreeSet};

use automatic::maker;
use kube::ResourceExt;
use node::{Marks, marks_of};
pub use node::{Node, Slot};
use serde_json::Value;
use unit::{Rule, Terms};

use crate::api::{
    names,
    problem::{Problem, Reason},
    site::{NodeGroup, NodeGroupSpec, NodeUnit, NodeUnitSpec},
};

/// For each group. A key with a value for each Node would otherwise make thousands.
const MOST_AUTOMATIC_UNITS: usize = 1000;

#[derive(Debug, Default)]
pub struct Layout {
    pub units: BTreeMap<String, Unit>,
    pub groups: BTreeMap<String, Group>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Unit {
    /// What the rest follows from.
    pub spec: NodeUnitSpec,
    metadata: Marks,
    /// Each Node's name, and whether it is ready.
    pub members: BTreeMap<String, bool>,
    pub problem: Option<Problem>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Group {
    /// What the rest follows from.
    pub spec: NodeGroupSpec,
    pub units: BTreeSet<String>,
    /// The automatic units that it uses, and for those that it keeps itself, their labels.
    found: BTreeMap<String, Option<automatic::Combination>>,
    /// Units that it made, and no group uses.
    pub unwanted: Vec<String>,
    /// Units that it owns, and that a person has made theirs.
    pub given_away: Vec<String>,
    pub problem: Option<Problem>,
}

impl Group {
    /// The units that it is to make.
    pub fn automatic(&self, name: &str) -> impl Iterator<Item = NodeUnit> {
        self.found.iter().filter_map(move |(unit, labels)| Some(automatic::unit(unit, name, labels.as_ref()?)))
    }
}

/// For a message: those of the names that nothing has.
pub fn passed_over(names: &Option<Vec<String>>, exists: impl Fn(&String) -> bool, kind: &str) -> String {
    let missing: Vec<&String> = names.iter().flatten().filter(|name| !exists(name)).take(10).collect();
    if missing.is_empty() { String::new() } else { format!(". No {kind} is named {missing:?}") }
}

/// Also returns a merge patch for each Node that needs one, by its index. An automatic unit counts from
/// before it is made until it is no longer wanted, so that no Node is written twice for one change.
pub fn plan(nodes: &[&Node], units: &[&NodeUnit], groups: &[&NodeGroup]) -> (Layout, Vec<(usize, Value)>) {
    let mut units: BTreeMap<_, _> = units.iter().map(|unit| (unit.name_any(), (*unit).clone())).collect();
    let group = |group: &&NodeGroup| (group.name_any(), Group { spec: group.spec.clone(), ..Default::default() });
    let mut layout = Layout { groups: groups.iter().map(group).collect(), ..Default::default() };
    layout.find_units(nodes, &mut units);
    let rules: Vec<Rule> = units.into_iter().map(|(name, unit)| layout.add_unit(name, unit)).collect();
    let changes = nodes.iter().enumerate().filter_map(|(index, node)| Some((index, layout.place(node, &rules)?)));
    let changes = changes.collect();
    (layout, changes)
}

impl Layout {
    fn find_units(&mut self, nodes: &[&Node], units: &mut BTreeMap<String, NodeUnit>) {
        let written = units.iter().filter(|(_, unit)| maker(unit).is_none());
        let written: Vec<Rule> = written.map(|(name, unit)| Rule::new(name, &unit.spec)).collect();
        for (name, group) in &mut self.groups {
            let (field, keys) = ("spec.autofindnodekeys", group.spec.autofindnodekeys.clone().unwrap_or_default());
            let any = String::new();
            group.problem = (names::check_labels("metadata.name", [(name, &any)]))
                .and(names::check_labels(field, keys.iter().map(|key| (key, &any))))
                .err();
            let theirs = units.iter().filter(|(_, unit)| automatic::owner(unit) == Some(name) && maker(unit).is_none());
            group.given_away = theirs.map(|(unit, _)| unit.clone()).collect();
            let combinations = automatic::combinations(&keys, nodes, &written);
            let is_over_limit = combinations.len() > MOST_AUTOMATIC_UNITS;
            if is_over_limit {
                let count = combinations.len();
                let cure =
                    format!("these give {count} units, and the limit is {MOST_AUTOMATIC_UNITS}; choose other keys");
                group.problem = Some(Problem::invalid(field, cure));
                // What it has made stays as it is.
                for (unit, made) in units.iter().filter(|(_, unit)| maker(unit) == Some(name)) {
                    group.found.insert(unit.clone(), made.spec.selector.clone().and_then(|each| each.match_labels));
                }
            }
            for combination in combinations.into_iter().filter(|_| !is_over_limit) {
                let Some(unit) = automatic::name(&combination, units) else {
                    let message = format!("{field}: other units have both names for {combination:?}; rename one");
                    group.problem = Some(Problem::new(Reason::Conflict, message));
                    continue;
                };
                let is_ours = units.get(&unit).is_none_or(|existing| maker(existing) == Some(name));
                units.entry(unit.clone()).or_insert_with(|| automatic::unit(&unit, name, &combination));
                group.found.insert(unit, is_ours.then_some(combination));
            }
        }
        let is_found = |name: &String| self.groups.values().any(|group| group.found.contains_key(name));
        let unwanted: Vec<_> = units.extract_if(.., |name, unit| maker(unit).is_some() && !is_found(name)).collect();
        for (name, unit) in unwanted {
            if let Some(group) = maker(&unit).and_then(|group| self.groups.get_mut(group)) {
                group.unwanted.push(name);
            }
        }
    }

    fn add_unit(&mut self, name: String, unit: NodeUnit) -> Rule {
        let (mut rule, metadata) = (Rule::new(&name, &unit.spec), marks_of(&unit.metadata));
        for (key, group) in &mut self.groups {
            if group.found.contains_key(&name)
                || group.spec.nodeunits.iter().flatten().any(|each| *each == name)
                || Terms::new(group.spec.selector.as_ref()).hold_for(|slot| metadata.get(slot))
            {
                group.units.insert(name.clone());
                rule.label("its NodeGroup's name", key, &name);
            }
        }
        self.units
            .insert(name, Unit { spec: unit.spec, metadata, members: BTreeMap::new(), problem: rule.fault.clone() });
        rule
    }

    fn place(&mut self, node: &Node, rules: &[Rule]) -> Option<Value> {
        let own = node.own();
        let mut wanted: BTreeMap<&Slot, (&String, &Rule)> = BTreeMap::new();
        for rule in unit::taking(rules, &node.name, &own) {
            let unit = self.units.entry(rule.name.clone()).or_default();
            unit.members.insert(node.name.clone(), node.is_ready);
            for (slot, value) in &rule.marks {
                let (winning, winner) = *wanted.entry(slot).or_insert((value, rule));
                if winning == value {
                    continue;
                }
                let conflict = || {
                    let (node, winner, loser) = (&node.name, &winner.name, &rule.name);
                    let message = format!(
                        "Node {node:?} is in the units {winner:?} and {loser:?}, which differ on its {slot}. \
                         The first by name wins; take the Node out of one"
                    );
                    Problem::new(Reason::Conflict, message)
                };
                unit.problem.get_or_insert_with(conflict);
                if let Some(group) = if let Slot::Label(key) = slot { self.groups.get_mut(key) } else { None } {
                    group.problem.get_or_insert_with(conflict);
                }
            }
        }
        node.change(own, wanted.into_iter().map(|(slot, (value, _))| (slot.clone(), value.clone())).collect())
    }

    /// Lays a Node's failed write at the door of its units and their groups.
    pub fn blame(&mut self, node: &str, problem: &Problem) {
        for (name, unit) in self.units.iter_mut().filter(|(_, unit)| unit.members.contains_key(node)) {
            let groups = self.groups.values_mut().filter(|group| group.units.contains(name));
            for noted in groups.map(|group| &mut group.problem).chain([&mut unit.problem]) {
                noted.get_or_insert_with(|| problem.clone());
            }
        }
    }
}
