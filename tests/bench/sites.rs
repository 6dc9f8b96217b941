//! Measures the sites controller with 2,000 Nodes in 50 NodeUnits.

use std::{collections::BTreeSet, thread::sleep, time::Instant};

use serde_json::{Value, json};

use crate::{
    Results, SETTLE,
    harness::{Operator, Team, condition, until},
};

const NODES: usize = 2000;
const UNITS: usize = 50;

/// Returns a Node with the labels, conditions and image list that make a real Node large.
fn node(index: usize) -> String {
    let mut labels: Value =
        (0..12).map(|n| (format!("node.example.com/feature-{n}"), format!("value-{index}"))).collect();
    labels["zone"] = format!("zone-{}", index % UNITS).into();
    let annotations: Value = (0..6).map(|n| (format!("node.example.com/note-{n}"), "x".repeat(80))).collect();
    let image = |n| json!({"names": [format!("images.test/{n}@sha256:{}", "0".repeat(64)), format!("images.test/{n}:v1")], "sizeBytes": 1});
    let images: Value = (0..30).map(image).collect();
    format!(
        "metadata: {{labels: {labels}, annotations: {annotations}}}, status: {{images: {images}, {}}}",
        conditions("True", 0)
    )
}

fn conditions(ready: &str, second: usize) -> String {
    let each = |type_, status| json!({"type": type_, "status": status, "lastHeartbeatTime": format!("2030-01-01T00:00:{second:02}Z")});
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"].map(|type_| each(type_, "False"));
    format!("conditions: {}", pressures.into_iter().chain([each("Ready", ready)]).collect::<Value>())
}

/// Runs `work`, waits for any late writes, and returns the API paths that the operator wrote.
fn written(operator: &Operator, work: impl FnOnce()) -> Vec<String> {
    let before = operator.writes().len();
    work();
    sleep(SETTLE);
    paths_of(&operator.writes()[before..])
}

fn paths_of(writes: &[String]) -> Vec<String> {
    writes.iter().map(|write| write.split(['"', '?']).nth(3).unwrap().into()).collect()
}

fn most_per_node(paths: &[String]) -> f64 {
    let mut nodes: Vec<_> = paths.iter().filter(|path| path.contains("/nodes/")).collect();
    nodes.sort();
    assert_eq!(BTreeSet::from_iter(&nodes).len(), NODES);
    nodes.chunk_by(|one, next| one == next).map(<[_]>::len).max().unwrap() as f64
}

pub fn measure(results: &mut Results) {
    let team = Team::new("bench");
    Operator::install(&team, false);
    (0..NODES).for_each(|index| drop(team.create(&format!("Node/n{index}"), &node(index))));
    let operator = Operator::run(&team, &["--controllers=sites"]).ready();
    let converge = |selector: &str| {
        let is_done =
            |unit: &Value| condition(unit, "Ready")["status"] == "True" && unit["status"]["readyrate"] == "40/40";
        until(|| team.list("NodeUnit").iter().filter(|unit| is_done(unit)).count(), |count| *count == UNITS);
        assert_eq!(team.kubectl(&format!("get nodes -o name -l '{selector}'")).lines().count(), NODES);
    };

    let set = "setnode: {labels: {tier: edge}, annotations: {note: x}, taints: [{key: edge, effect: NoSchedule}]}";
    let (started, mut seconds) = (Instant::now(), 0.0);
    let paths = written(&operator, || {
        team.create("NodeGroup/site", "spec: {selector: {matchLabels: {kind: site}}}");
        for index in 0..UNITS {
            let spec = format!("spec: {{selector: {{matchLabels: {{zone: zone-{index}}}}}, {set}}}");
            team.create(&format!("NodeUnit/u{index}"), &format!("metadata: {{labels: {{kind: site}}}}, {spec}"));
        }
        converge("site,tier=edge");
        seconds = started.elapsed().as_secs_f64();
    });
    results.report("2,000 Nodes into 50 units and a group", seconds, "s", None);
    results.report("Most writes of one Node", most_per_node(&paths), "", Some(1.0));

    let others = |paths: Vec<String>, own: &[&str]| {
        assert!(own.iter().all(|end| paths.iter().any(|path| path.ends_with(end))), "{paths:?}");
        paths.iter().filter(|path| !own.iter().any(|end| path.ends_with(end))).count() as f64
    };
    let paths = written(&operator, || drop(team.patch("Node/n0", "metadata: {labels: {zone: zone-1}}")));
    results.report(
        "A Node moves: writes beyond it and its two units",
        others(paths, &["/n0", "/u0/status", "/u1/status"]),
        "",
        Some(0.0),
    );
    let paths =
        written(&operator, || drop(team.patch("Node/n2/status", &format!("status: {{{}}}", conditions("False", 1)))));
    results.report("A Node fails: writes beyond its unit", others(paths, &["/u2/status"]), "", Some(0.0));
    let beat = |index, second| {
        drop(team.patch(&format!("Node/n{index}/status"), &format!("status: {{{}}}", conditions("True", second))))
    };
    written(&operator, || {
        beat(2, 2);
        team.patch("Node/n0", "metadata: {labels: {zone: zone-0}}");
    });
    let paths = written(&operator, || (0..NODES).for_each(|index| beat(index, 3)));
    results.report("Writes for a heartbeat of every Node", paths.len() as f64, "", Some(0.0));
    results.report("Memory, at its peak", operator.peak_mebibytes(), "MiB", Some(64.0));

    let before = operator.writes().len();
    drop(operator);
    team.kubectl("delete nodegroups,nodeunits --all --wait=false");
    team.create("NodeGroup/found", "spec: {autofindnodekeys: [zone]}");
    let operator = Operator::run(&team, &["--controllers=sites"]).ready();
    converge("found,!site,!tier");
    sleep(SETTLE);
    let paths = paths_of(&operator.writes()[before..]);
    results.report("Switch to automatic units at startup: most writes of a Node", most_per_node(&paths), "", Some(1.0));
    results.report("Memory for that, at its peak", operator.peak_mebibytes(), "MiB", Some(64.0));
}
