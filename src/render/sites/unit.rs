//! One unit as a rule: which Nodes it takes, and what it gives them.

use std::collections::BTreeSet;

use super::node::{Marks, RECORD_ANNOTATION, Slot};
use crate::api::{
    names,
    problem::Problem,
    selector::Expression,
    site::{NodeUnitSpec, Selector},
};

/// The value of the label that a unit's name is the key of.
const MEMBER: &str = "nodeunits.superedge.io";
/// How long a chain of units may be in which each selects by what the one before sets.
const LONGEST_CHAIN: usize = 8;

pub struct Terms(Vec<(Slot, Expression)>);

impl Terms {
    pub fn new(selector: Option<&Selector>) -> Self {
        let Selector { match_labels, match_expressions, annotations } = selector.cloned().unwrap_or_default();
        let pairs = |all: Option<_>| {
            all.into_iter().flatten().map(|(key, value): (String, String)| Expression::equals(&key, &value))
        };
        let labels = pairs(match_labels).chain(match_expressions.into_iter().flatten());
        let labels = labels.map(|test| (Slot::Label(test.key.clone()), test));
        Self(labels.chain(pairs(annotations).map(|test| (Slot::Annotation(test.key.clone()), test))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn hold_for<'a>(&self, value: impl Fn(&Slot) -> Option<&'a String>) -> bool {
        !self.is_empty() && self.0.iter().all(|(slot, test)| test.holds_for(value(slot)))
    }
}

pub(super) struct Rule {
    pub name: String,
    nodes: BTreeSet<String>,
    terms: Terms,
    pub marks: Marks,
    /// The first entry that no Node could hold. Such entries are left out, and the rest applies.
    pub fault: Option<Problem>,
}

impl Rule {
    pub fn new(name: &str, spec: &NodeUnitSpec) -> Self {
        let (nodes, terms) = (spec.nodes.iter().flatten().cloned().collect(), Terms::new(spec.selector.as_ref()));
        let mut rule = Self { name: name.into(), nodes, terms, marks: Marks::new(), fault: None };
        let set = spec.setnode.clone().unwrap_or_default();
        for (key, value) in set.labels.iter().flatten() {
            rule.label("spec.setnode.labels", key, value);
        }
        for (key, value) in set.annotations.into_iter().flatten() {
            let field = "spec.setnode.annotations";
            let check = match key.as_str() {
                RECORD_ANNOTATION => Err(Problem::invalid(field, format!("{key} is the operator's own; remove it"))),
                _ => names::check_labels(field, [(&key.to_lowercase(), &String::new())]),
            };
            rule.add(check, Slot::Annotation(key), value);
        }
        for (index, taint) in set.taints.into_iter().flatten().enumerate() {
            let check = names::check_taint(&format!("spec.setnode.taints[{index}]"), &taint);
            rule.add(check, Slot::of_taint(&taint), taint.value.unwrap_or_default());
        }
        rule.marks.extend(spec.unschedulable.then(|| (Slot::Cordon, String::new())));
        rule.label("metadata.name", name, MEMBER);
        rule
    }

    pub fn label(&mut self, field: &str, key: &str, value: &str) {
        let (key, value) = (key.to_string(), value.to_string());
        self.add(names::check_labels(field, [(&key, &value)]), Slot::Label(key), value);
    }

    fn add(&mut self, check: Result<(), Problem>, slot: Slot, value: String) {
        match check {
            Ok(()) => drop(self.marks.insert(slot, value)),
            Err(problem) => drop(self.fault.get_or_insert(problem)),
        }
    }
}

/// What the Node holds in a slot. Of several units, the first by name wins.
pub(super) fn value<'a>(slot: &Slot, own: &'a Marks, units: impl IntoIterator<Item = &'a Rule>) -> Option<&'a String> {
    units.into_iter().find_map(|unit| unit.marks.get(slot)).or_else(|| own.get(slot))
}

/// The units that take a Node, in the order given. A selector sees what other units set, but never what its own
/// does. As each search starts from the Node's own marks, membership can neither latch nor flap.
pub(super) fn taking<'a>(rules: &'a [Rule], node: &str, own: &Marks) -> Vec<&'a Rule> {
    let mut taken: Vec<&Rule> = Vec::new();
    for _ in 0..LONGEST_CHAIN {
        let takes = |rule: &&Rule| {
            let others = || taken.iter().copied().filter(|other| other.name != rule.name);
            rule.nodes.contains(node) || rule.terms.hold_for(|slot| value(slot, own, others()))
        };
        let next: Vec<&Rule> = rules.iter().filter(takes).collect();
        if next.iter().map(|rule| &rule.name).eq(taken.iter().map(|rule| &rule.name)) {
            break;
        }
        taken = next;
    }
    taken
}
