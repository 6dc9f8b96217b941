use json_patch::merge;
use proptest::prelude::*;
use serde_json::json;

use super::{node::RECORD_ANNOTATION, workload::WorkloadPods, *};
use crate::{
    testing::{seeded, yaml},
    util::encoding::without_nulls,
};

#[derive(Debug, Default)]
struct World {
    nodes: BTreeMap<String, Value>,
    units: BTreeMap<String, NodeUnit>,
    groups: BTreeMap<String, NodeGroup>,
}

impl World {
    fn node(&mut self, name: &str, fields: &str) -> &mut Self {
        merge(self.nodes.entry(name.into()).or_insert(json!({"metadata": {"name": name}})), &yaml(fields));
        self
    }

    fn unit(&mut self, name: &str, spec: &str) -> &mut Self {
        self.units.insert(name.into(), NodeUnit::new(name, yaml(spec)));
        self
    }

    fn group(&mut self, name: &str, spec: &str) -> &mut Self {
        self.groups.insert(name.into(), NodeGroup::new(name, yaml(spec)));
        self
    }

    fn plan(&self) -> (Layout, Vec<(usize, Value)>) {
        let decode = |node: &Value| serde_json::from_value(without_nulls(node.clone())).unwrap();
        let nodes: Vec<Node> = self.nodes.values().map(|node| Node::of(&decode(node))).collect();
        plan(&Vec::from_iter(&nodes), &Vec::from_iter(self.units.values()), &Vec::from_iter(self.groups.values()))
    }

    /// Does what the controller and the garbage collector would. One write of each Node must be enough.
    fn settle(&mut self) -> Layout {
        let (layout, changes) = self.plan();
        changes.iter().for_each(|(index, patch)| merge(self.nodes.values_mut().nth(*index).unwrap(), patch));
        self.units.retain(|_, unit| generated_by(unit).is_none_or(|group| self.groups.contains_key(group)));
        for _ in 0..2 {
            for (name, group) in self.plan().0.groups {
                self.units.retain(|unit, _| !group.unwanted.contains(unit));
                for mut unit in group.automatic(&name) {
                    let owner = json!({"apiVersion": "site.superedge.io/v1alpha1", "kind": "NodeGroup", "name": name, "uid": "u", "controller": true});
                    unit.metadata.owner_references = Some(vec![serde_json::from_value(owner).unwrap()]);
                    self.units.insert(unit.name_any(), unit);
                }
            }
        }
        assert_eq!(self.plan().1, [], "{self:#?}");
        layout
    }

    /// Returns a Node's attributes as `kind:key` and value, without the operator's record.
    fn held(&self, name: &str) -> BTreeMap<String, String> {
        let (node, mut held) = (&self.nodes[name], BTreeMap::new());
        for kind in ["labels", "annotations"] {
            let all = node["metadata"][kind].as_object().into_iter().flatten();
            let all = all.filter(|(key, value)| *key != RECORD_ANNOTATION && !value.is_null());
            held.extend(all.map(|(key, value)| (format!("{kind}:{key}"), value.as_str().unwrap().into())));
        }
        for taint in node["spec"]["taints"].as_array().into_iter().flatten() {
            let [key, effect, value] =
                ["key", "effect", "value"].map(|field| taint[field].as_str().unwrap_or_default());
            assert_eq!(held.insert(format!("{effect}:{key}"), value.into()), None);
        }
        held.extend((node["spec"]["unschedulable"] == true).then(|| ("cordon".into(), String::new())));
        held
    }

    fn labels(&self, name: &str) -> String {
        let all = self.held(name).into_iter();
        let all = all.filter_map(|(key, value)| Some(format!("{}={value}", key.strip_prefix("labels:")?)));
        all.collect::<Vec<_>>().join(" ").replace("=nodeunits.superedge.io", "")
    }
}

fn zoned(world: &mut World, zones: &[(&str, &str)]) {
    for (name, labels) in zones {
        world.node(name, &format!("metadata: {{labels: {{{labels}}}}}"));
    }
}

#[test]
fn automatic_units_follow_the_nodes_and_never_take_another_units_name() {
    let mut world = World::default();
    zoned(&mut world, &[("1", "zone: west-1, rack: r7"), ("2", "zone: '1', rack: r7-west"), ("3", "zone: west-1")]);
    zoned(&mut world, &[("4", "zone: EU_1, rack: ''"), ("5", "zone: a, rack: b")]);
    zoned(&mut world, &[("6", &format!("zone: {0}, rack: {0}", "x".repeat(32)))]);
    world.unit("b-a", "nodes: ['3']").group("sites", "autofindnodekeys: [zone, rack]");
    let units = world.settle().groups.remove("sites").unwrap().units;
    assert_eq!(units.iter().map(String::len).collect::<BTreeSet<_>>(), [14, 15, 9, 20, 40].into(), "{units:?}");
    assert_eq!(world.labels("1"), "r7-west-1 rack=r7 sites=r7-west-1 zone=west-1");
    assert_eq!(world.labels("3"), "b-a zone=west-1");
    assert!(units.iter().all(|name| names::is_subdomain(name)) && !units.contains("b-a"));

    let before = world.labels("2");
    world.nodes.remove("1");
    world.settle();
    assert_eq!((world.labels("2"), world.units.contains_key("r7-west-1")), (before, false));
    world.groups.clear();
    world.settle();
    assert_eq!((world.labels("5"), world.units.len()), ("rack=b zone=a".into(), 1));
}

#[test]
fn two_groups_share_a_unit_and_it_outlives_the_one_that_made_it() {
    let mut world = World::default();
    zoned(&mut world, &[("n", "zone: a")]);
    world.group("one", "autofindnodekeys: [zone]").group("zone", "autofindnodekeys: [zone]").settle();
    assert_eq!(world.labels("n"), "a one=a zone=a");
    world.groups.remove("one");
    world.settle();
    assert_eq!((world.labels("n"), generated_by(&world.units["a"])), ("a zone=a".into(), Some("zone")));
    world.node("n", "metadata: {labels: {zone: b}}").settle();
    assert_eq!(world.labels("n"), "b zone=b");
}

#[test]
fn an_automatic_unit_that_a_user_edited_is_released() {
    let mut world = World::default();
    zoned(&mut world, &[("n", "zone: a")]);
    world.group("g", "autofindnodekeys: [zone]").settle();
    world.units.get_mut("a").unwrap().spec.setnode = Some(yaml("labels: {k: v}"));
    assert_eq!(world.settle().groups["g"].user_edited, ["a"]);
    assert_eq!(world.labels("n"), "a g=a k=v zone=a");
    world.nodes.clear();
    world.settle();
    assert!(world.units["a"].spec.setnode.is_some());
}

#[test]
fn past_the_limit_a_group_keeps_what_it_has() {
    let mut world = World::default();
    zoned(&mut world, &[("n", "zone: a")]);
    world.group("g", "autofindnodekeys: [zone]").settle();
    (0..MAX_AUTOMATIC_UNITS).for_each(|n| zoned(&mut world, &[(&format!("n{n}"), &format!("zone: z{n}"))]));
    assert!(world.settle().groups["g"].problem.as_ref().unwrap().message.contains("1001 NodeUnits"));
    assert_eq!((world.labels("n"), world.units.len()), ("a g=a zone=a".into(), 1));
}

#[test]
fn a_selector_sees_what_other_units_set_but_membership_never_sustains_itself() {
    let mut world = World::default();
    zoned(&mut world, &[("n", "seed: s")]);
    let exists = |key, operator| format!("selector: {{matchExpressions: [{{key: {key}, operator: {operator}}}]}}");
    world.unit("a", &format!("{{{}, setnode: {{labels: {{zone: z}}}}}}", exists("seed", "Exists")));
    world.unit("b", &exists("a", "Exists")).unit("c", &exists("c", "DoesNotExist")).unit("d", &exists("d", "Exists"));
    world.unit("empty", "selector: {matchLabels: {}}").group("g", "{autofindnodekeys: [zone], selector: {}}").settle();
    assert_eq!(world.labels("n"), "a b c g=z seed=s z zone=z");
    world.unit("a", &exists("b", "Exists")).settle();
    assert_eq!(world.labels("n"), "c seed=s");
}

#[test]
fn a_conflict_or_a_bad_entry_is_reported_and_the_rest_applies() {
    let mut world = World::default();
    world.node("n", "{}").group("g", "nodeunits: [b, a, absent]").unit("b", "nodes: ['n', absent]");
    let layout = world.unit("a", "{nodes: ['n'], setnode: {labels: {'not a key': x, k: v}}}").settle();
    assert_eq!(world.labels("n"), "a b g=a k=v");
    assert!(layout.units["a"].problem.as_ref().unwrap().message.starts_with("spec.setnode.labels: \"not a key\""));
    assert_eq!(layout.units["b"].problem.as_ref().unwrap().reason, Reason::Conflict);
    assert_eq!(layout.groups["g"].problem, layout.units["b"].problem);
    assert_eq!((layout.groups["g"].units.len(), layout.units["b"].members.len()), (2, 1));
}

#[test]
fn a_unit_is_ready_for_a_workload_when_it_has_pods_and_all_are_ready() {
    let mut world = World::default();
    for name in ["ready", "mixed", "none", "tainted", "tolerated"] {
        let taints = if name.starts_with('t') { format!("{{key: {name}, effect: NoSchedule}}") } else { String::new() };
        world.node(name, "{}").unit(name, &format!("{{nodes: [{name}], taints: [{taints}]}}"));
    }
    world.units.get_mut("none").unwrap().labels_mut().insert("tier".into(), "a".into());
    let layout = world.group("g", "nodeunits: [ready, mixed, none, tainted, tolerated]").settle();
    let mut pods = WorkloadPods::default();
    for (node, ready) in [("ready", "True"), ("mixed", "False"), ("mixed", "True")] {
        pods.add(yaml(&format!(
            "{{spec: {{nodeName: {node}, tolerations: [{{key: tolerated, operator: Exists}}]}}, status: {{conditions: [{{type: Ready, status: '{ready}'}}]}}}}"
        )));
    }
    let state = |workload| json!(pods.state(&yaml(workload), &layout.groups["g"], &layout));
    assert_eq!(state("{}"), yaml::<Value>("{readyunit: [ready], notreadyunit: [mixed, none, tolerated]}"));
    assert_eq!(state("selector: {matchLabels: {tier: a}}"), yaml::<Value>("notreadyunit: [none]"));
}

/// Selectors use `labels:zone` and `annotations:tier`. Both users and units set the other attributes.
const ATTRIBUTES: [&str; 6] =
    ["labels:k", "annotations:k", "NoSchedule:k", "NoExecute:k", "labels:zone", "annotations:tier"];

#[derive(Clone, Debug)]
struct UnitModel {
    named: Option<u8>,
    zone: Option<(bool, u8)>,
    tier: Option<u8>,
    sets: BTreeMap<usize, u8>,
    cordons: bool,
}

#[derive(Clone, Debug)]
enum Step {
    /// A user sets an attribute of a Node, and creates the Node if needed.
    Mark(u8, usize, u8),
    NewNode(u8, BTreeMap<usize, u8>, bool),
    DeleteNode(u8),
    Unit(u8, Option<UnitModel>),
    /// A group's named units, and whether it generates units by zone.
    Group(u8, Option<(BTreeSet<u8>, bool)>),
    /// The operator runs. It was down during the steps before.
    Run,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    use prop::{collection::*, option};
    let few = || 0..3u8;
    let unit = (option::of(few()), option::of((any::<bool>(), few())), option::weighted(0.2, few()));
    let unit = (unit, btree_map(0..4usize, few(), 0..4), any::<bool>())
        .prop_map(|((named, zone, tier), sets, cordons)| UnitModel { named, zone, tier, sets, cordons });
    let step = prop_oneof![
        2 => (few(), 0..6usize, few()).prop_map(|(node, attribute, value)| Step::Mark(node, attribute, value)),
        2 => (few(), btree_map(0..6usize, few(), 0..6), any::<bool>()).prop_map(|(n, all, c)| Step::NewNode(n, all, c)),
        1 => few().prop_map(Step::DeleteNode),
        4 => (few(), option::weighted(0.8, unit)).prop_map(|(name, unit)| Step::Unit(name, unit)),
        2 => (0..2u8, option::of((btree_set(few(), 0..3), any::<bool>()))).prop_map(|(n, group)| Step::Group(n, group)),
        4 => Just(Step::Run),
    ];
    vec(step, 1..40)
}

/// `fields` has `labels`, `annotations` and `taints`.
fn set(fields: &mut Value, attribute: &str, value: &str) {
    let (kind, key) = attribute.split_once(':').unwrap();
    if !kind.starts_with("No") {
        return fields[kind][key] = value.into();
    }
    let others = fields["taints"].as_array().into_iter().flatten().filter(|each| each["effect"] != kind).cloned();
    fields["taints"] = others.chain([json!({"key": key, "effect": kind, "value": value})]).collect();
}

/// Tracks what users did and the expected result, independently of the planner.
#[derive(Default)]
struct Model {
    original: BTreeMap<String, BTreeMap<String, String>>,
    units: BTreeMap<u8, UnitModel>,
    groups: BTreeMap<u8, (BTreeSet<u8>, bool)>,
}

impl Model {
    fn mark(&mut self, world: &mut World, node: &str, attribute: &str, value: u8) {
        let value = format!("v{value}");
        // Setting what is there already changes nothing that anyone could see.
        if world.nodes.contains_key(node) && world.held(node).get(attribute) == Some(&value) {
            return;
        }
        let object = world.node(node, "{}").nodes.get_mut(node).unwrap();
        set(&mut object[if attribute.starts_with("No") { "spec" } else { "metadata" }], attribute, &value);
        self.original.entry(node.into()).or_default().insert(attribute.into(), value);
    }

    fn take(&mut self, step: Step, world: &mut World) {
        match step {
            // The operator runs after each edit, because it can't see an edit that was undone before it ran.
            Step::Mark(node, attribute, value) => {
                self.mark(world, &format!("n{node}"), ATTRIBUTES[attribute], value);
                world.settle();
            }
            Step::NewNode(node, attributes, is_cordoned) => {
                self.take(Step::DeleteNode(node), world);
                let node = format!("n{node}");
                world.node(&node, &format!("spec: {{unschedulable: {is_cordoned}}}"));
                self.original.insert(node.clone(), world.held(&node));
                attributes
                    .into_iter()
                    .for_each(|(attribute, value)| self.mark(world, &node, ATTRIBUTES[attribute], value));
            }
            Step::DeleteNode(node) => {
                drop((self.original.remove(&format!("n{node}")), world.nodes.remove(&format!("n{node}"))))
            }
            Step::Unit(name, None) => drop((self.units.remove(&name), world.units.remove(&format!("u{name}")))),
            Step::Unit(name, Some(unit)) => {
                let mut spec =
                    json!({"unschedulable": unit.cordons, "nodes": unit.named.map(|node| [format!("n{node}")])});
                if let Some((is_in, zone)) = unit.zone {
                    let operator = if is_in { "In" } else { "NotIn" };
                    spec["selector"]["matchExpressions"] =
                        json!([{"key": "zone", "operator": operator, "values": [format!("v{zone}")]}]);
                }
                unit.tier.iter().for_each(|tier| set(&mut spec["selector"], ATTRIBUTES[5], &format!("v{tier}")));
                unit.sets.iter().for_each(|(attribute, value)| {
                    set(&mut spec["setnode"], ATTRIBUTES[*attribute], &format!("v{value}"))
                });
                world.unit(&format!("u{name}"), &spec.to_string());
                self.units.insert(name, unit);
            }
            Step::Group(name, None) => drop((self.groups.remove(&name), world.groups.remove(&format!("g{name}")))),
            Step::Group(name, Some((units, finds))) => {
                let named: Vec<_> = units.iter().map(|unit| format!("u{unit}")).collect();
                let spec = json!({"nodeunits": named, "autofindnodekeys": finds.then_some(["zone"])});
                world.group(&format!("g{name}"), &spec.to_string());
                self.groups.insert(name, (units, finds));
            }
            Step::Run => {
                world.settle();
                self.original.keys().for_each(|node| assert_eq!(world.held(node), self.expected(node), "{node}"));
            }
        }
    }

    /// The units write in reverse order of their names, so that the first wins.
    fn expected(&self, node: &str) -> BTreeMap<String, String> {
        let original = &self.original[node];
        let member = || "nodeunits.superedge.io".to_string();
        let mut held = original.clone();
        for (group, _) in self.groups.iter().filter(|(_, (_, finds))| *finds) {
            let found = original.get(ATTRIBUTES[4]).into_iter();
            held.extend(
                found.flat_map(|zone| {
                    [(format!("labels:{zone}"), member()), (format!("labels:g{group}"), zone.clone())]
                }),
            );
        }
        let has = |attribute: usize, value: u8| original.get(ATTRIBUTES[attribute]) == Some(&format!("v{value}"));
        for (name, unit) in self.units.iter().rev() {
            let tests = [unit.zone.map(|(is_in, zone)| has(4, zone) == is_in), unit.tier.map(|tier| has(5, tier))];
            if tests.into_iter().flatten().min() == Some(true) || unit.named.is_some_and(|n| node == format!("n{n}")) {
                held.insert(format!("labels:u{name}"), member());
                held.extend(
                    unit.sets.iter().map(|(attribute, value)| (ATTRIBUTES[*attribute].into(), format!("v{value}"))),
                );
                held.extend(unit.cordons.then(|| ("cordon".into(), String::new())));
                let groups = self.groups.iter().filter(|(_, (units, _))| units.contains(name));
                held.extend(groups.map(|(group, _)| (format!("labels:g{group}"), format!("u{name}"))));
            }
        }
        held
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_node_holds_exactly_what_is_asked_for_and_what_it_had(steps in steps()) {
        let (mut model, mut world) = (Model::default(), World::default());
        let ending = (0..3).flat_map(|name| [Step::Unit(name, None), Step::Group(name, None)]);
        steps.into_iter().chain([Step::Run]).chain(ending).chain([Step::Run]).for_each(|step| model.take(step, &mut world));
        prop_assert!(world.units.is_empty());
        prop_assert!(world.nodes.values().all(|node| node["metadata"]["annotations"][RECORD_ANNOTATION].is_null()));
    }
}
