//! The kinds are cluster-scoped, so only one test at a time may use them. Ignored tests run after the others.

use serde_json::{Value, json};

use crate::{
    harness::{Operator, Team, assert_contains, until},
    samples::documents,
};

fn ready(status: &str) -> String {
    format!("status: {{conditions: [{{type: Ready, status: '{status}'}}]}}")
}

/// Returns everything on a Node that a unit could change.
fn attributes(team: &Team, node: &str) -> Value {
    let node = team.get(&format!("Node/{node}"));
    json!([node["metadata"]["labels"], node["metadata"]["annotations"], node["spec"]])
}

#[test]
fn units_and_groups_mark_nodes_and_leave_no_trace() {
    let _lock = crate::NODES.lock();
    let team = Team::new("sites");
    Operator::install(&team, false);
    let mut operator = Operator::run(&team, &["--controllers=sites"]).ready();
    let own = "metadata: {labels: {zone: west, tier: own}, annotations: {room: '1'}}";
    team.create("Node/one", &format!("{own}, spec: {{taints: [{{key: k, effect: NoExecute}}]}}, {}", ready("True")));
    team.create("Node/two", "metadata: {labels: {zone: east}}, spec: {unschedulable: true}");
    let before = [attributes(&team, "one"), attributes(&team, "two")];

    let set =
        "setnode: {labels: {tier: set}, annotations: {note: x}, taints: [{key: k, value: v, effect: NoSchedule}]}";
    team.create(
        "NodeUnit/u",
        &format!(
            "spec: {{nodes: [two, absent], selector: {{annotations: {{room: '1'}}}}, unschedulable: true, {set}}}"
        ),
    );
    team.create(
        "NodeGroup/sites",
        "spec: {autofindnodekeys: [zone], workload: [{name: sites/web, type: deploy}, {name: web, type: Service}]}",
    );
    for object in ["NodeUnit/u", "NodeGroup/sites", "NodeUnit/west", "NodeUnit/east"] {
        team.await_reason(object, "Ready");
    }
    let (one, unit) = (attributes(&team, "one"), team.get("NodeUnit/u"));
    let member = "nodeunits.superedge.io";
    assert_eq!(one[0], json!({"zone": "west", "tier": "set", "u": member, "west": member, "sites": "west"}));
    assert!(one[1]["note"] == "x" && one[2]["unschedulable"] == true);
    assert_eq!(one[2]["taints"].as_array().unwrap().len(), before[0][2]["taints"].as_array().unwrap().len() + 1);
    assert_eq!(json!([unit["status"]["readyrate"], unit["status"]["notreadynodes"]]), json!(["1/2", ["two"]]));
    assert_eq!((&unit["metadata"]["generation"], &unit["spec"]["type"]), (&1.into(), &"edge".into()));
    team.patch("Node/two/status", &ready("True"));
    team.until("NodeUnit/u", |unit| unit["status"]["readynodes"] == json!(["one", "two"]));

    team.kubectl("label namespace sites pod-security.kubernetes.io/enforce-");
    let pods = "metadata: {labels: {app: web}}, spec: {nodeName: one, containers: [{name: c, image: i}]}";
    team.create("Deployment/web", &format!("spec: {{selector: {{matchLabels: {{app: web}}}}, template: {{{pods}}}}}"));
    team.create("Service/web", "spec: {selector: {app: web}, ports: [{port: 80}]}");
    until(|| team.list("Pod").len(), |pods| *pods == 1);
    team.start_pods();
    operator.reconcile(&team, "NodeGroup/sites");
    let expected =
        ["sites/web", "web"].map(|name| json!({"workloadname": name, "readyunit": ["west"], "notreadyunit": ["east"]}));
    team.until("NodeGroup/sites", |group| group["status"]["workloadstatus"] == json!(expected));
    operator.assert_settled(&team, "NodeGroup/sites");

    team.patch("Node/two", "metadata: {labels: {zone: west, tier: null}}");
    team.await_gone("NodeUnit/east");
    assert_eq!([&attributes(&team, "two")[0]["sites"], &attributes(&team, "two")[0]["tier"]], ["west", "set"]);
    team.patch("Node/two", "metadata: {labels: {zone: east}}");
    team.create("NodeUnit/v", "spec: {nodes: [one], setnode: {labels: {tier: other}}}");
    assert_contains(&team.await_reason("NodeUnit/v", "Conflict"), "differ on its label tier");
    assert_contains(&team.try_create(&format!("NodeUnit/{}", "a".repeat(64)), "spec: {}").unwrap_err(), "at most 63");
    assert_contains(
        &team.try_patch("NodeUnit/u", "spec: {setnode: {labels: {tier: 'a b'}}}").unwrap_err(),
        "spec.setnode.labels.tier",
    );
    team.patch(
        "NodeUnit/v",
        &format!("spec: {{setnode: {{labels: null, annotations: {{big: {}}}}}}}", "x".repeat(200_000)),
    );
    assert_contains(&team.await_reason("NodeUnit/v", "Rejected"), "couldn't patch Node \"one\"");

    let everything = "spec: {selector: {matchExpressions: [{key: k, operator: NotIn}]}}";
    assert_contains(&team.try_create("NodeUnit/all", everything).unwrap_err(), "NotIn need values");
    team.patch("NodeUnit/west", "spec: {setnode: {labels: {mine: kept}}}");
    team.until("NodeUnit/west", |unit| unit["metadata"]["ownerReferences"].is_null());

    drop(operator);
    team.kubectl("delete nodegroups,nodeunits --all");
    let _operator = Operator::run(&team, &["--controllers=sites"]).ready();
    until(|| [attributes(&team, "one"), attributes(&team, "two")], |now| *now == before);

    team.kubectl("create -f examples/sites.yaml");
    team.await_reason("NodeGroup/site", "Ready");
}

#[test]
#[ignore = "needs MATRYOSHKA_UPSTREAM"]
fn the_upstream_samples_become_ready() {
    let team = Team::new("site-samples");
    Operator::install(&team, false);
    let _operator = Operator::run(&team, &["--controllers=sites"]).ready();
    for (_, sample) in documents("superedge") {
        let object = format!("{}/{}", sample["kind"].as_str().unwrap(), sample["metadata"]["name"].as_str().unwrap());
        team.create(&object, &format!("spec: {}", sample["spec"]));
        team.await_reason(&object, "Ready");
    }
}
