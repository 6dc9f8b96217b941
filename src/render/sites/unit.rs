//! Turns a NodeUnit into a rule that says which Nodes it matches and what it sets on them.

use std::collections::BTreeSet;

use super::node::{Attribute, Attributes, RECORD_ANNOTATION};
use crate::api::{
    names,
    problem::Problem,
    selector::Expression,
    site::{NodeUnitSpec, Selector},
};

/// Each Node of a unit gets the label `<unit's name>=<this value>`, as SuperEdge's API specifies.
const MEMBER_LABEL_VALUE: &str = "nodeunits.superedge.io";
/// The longest supported chain of units in which each selects on a value that the previous one sets.
const LONGEST_CHAIN: usize = 8;

/// The tests of a selector, which must all hold. An empty selector matches nothing.
pub struct Requirements(Vec<(Attribute, Expression)>);

impl Requirements {
    pub fn new(selector: Option<&Selector>) -> Self {
        let Selector { match_labels, match_expressions, annotations } = selector.cloned().unwrap_or_default();
        let pairs = |map: Option<_>| {
            map.into_iter().flatten().map(|(key, value): (String, String)| Expression::equals(&key, &value))
        };
        let labels = pairs(match_labels).chain(match_expressions.into_iter().flatten());
        let labels = labels.map(|test| (Attribute::Label(test.key.clone()), test));
        Self(labels.chain(pairs(annotations).map(|test| (Attribute::Annotation(test.key.clone()), test))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches<'a>(&self, value: impl Fn(&Attribute) -> Option<&'a String>) -> bool {
        !self.is_empty() && self.0.iter().all(|(attribute, test)| test.holds_for(value(attribute)))
    }
}

pub(super) struct Rule {
    pub name: String,
    nodes: BTreeSet<String>,
    requirements: Requirements,
    pub attributes: Attributes,
    /// The first invalid entry. Invalid entries are skipped, and the rest of the unit applies.
    pub problem: Option<Problem>,
}

impl Rule {
    pub fn new(name: &str, spec: &NodeUnitSpec) -> Self {
        let nodes = spec.nodes.iter().flatten().cloned().collect();
        let requirements = Requirements::new(spec.selector.as_ref());
        let mut rule = Self { name: name.into(), nodes, requirements, attributes: Attributes::new(), problem: None };
        let set = spec.setnode.clone().unwrap_or_default();
        for (key, value) in set.labels.iter().flatten() {
            rule.label("spec.setnode.labels", key, value);
        }
        for (key, value) in set.annotations.into_iter().flatten() {
            let field = "spec.setnode.annotations";
            let check = match key.as_str() {
                RECORD_ANNOTATION => {
                    Err(Problem::invalid(field, format!("{key} is reserved for the operator; remove it")))
                }
                _ => names::check_annotation_key(field, &key),
            };
            rule.add(check, Attribute::Annotation(key), value);
        }
        for (index, taint) in set.taints.into_iter().flatten().enumerate() {
            let check = names::check_taint(&format!("spec.setnode.taints[{index}]"), &taint);
            rule.add(check, Attribute::of_taint(&taint), taint.value.unwrap_or_default());
        }
        rule.attributes.extend(spec.unschedulable.then(|| (Attribute::Cordon, String::new())));
        rule.label("metadata.name", name, MEMBER_LABEL_VALUE);
        rule
    }

    pub fn label(&mut self, field: &str, key: &str, value: &str) {
        let (key, value) = (key.to_string(), value.to_string());
        self.add(names::check_labels(field, [(&key, &value)]), Attribute::Label(key), value);
    }

    fn add(&mut self, check: Result<(), Problem>, attribute: Attribute, value: String) {
        match check {
            Ok(()) => drop(self.attributes.insert(attribute, value)),
            Err(problem) => drop(self.problem.get_or_insert(problem)),
        }
    }
}

/// Returns the Node's effective value of an attribute. If several units set it, the first by name wins, so
/// `units` must be sorted by name.
pub(super) fn value<'a>(
    attribute: &Attribute,
    original: &'a Attributes,
    units: impl IntoIterator<Item = &'a Rule>,
) -> Option<&'a String> {
    units.into_iter().find_map(|unit| unit.attributes.get(attribute)).or_else(|| original.get(attribute))
}

/// Returns the units that match a Node, in the order given. A selector sees what other units set, but never what its
/// own unit sets. `rules` must be sorted by name. Each call starts from `original`, the Node's values without any unit,
/// so a membership can't sustain itself or flap.
///
/// Each round matches against what the previous round's units set. If the result still changes after [`LONGEST_CHAIN`]
/// rounds, the last round's result is returned, and no problem is reported.
pub(super) fn matching_units<'a>(rules: &'a [Rule], node: &str, original: &Attributes) -> Vec<&'a Rule> {
    let mut matched: Vec<&Rule> = Vec::new();
    for _ in 0..LONGEST_CHAIN {
        let is_match = |rule: &&Rule| {
            let others = || matched.iter().copied().filter(|other| other.name != rule.name);
            rule.nodes.contains(node) || rule.requirements.matches(|attribute| value(attribute, original, others()))
        };
        let next: Vec<&Rule> = rules.iter().filter(is_match).collect();
        if next.iter().map(|rule| &rule.name).eq(matched.iter().map(|rule| &rule.name)) {
            break;
        }
        matched = next;
    }
    matched
}
