//! Pools of SSH hosts. The Machine controller is off, so nothing connects to a host and the tests set each status.

use serde_json::Value;

use crate::harness::{Operator, Team, assert_contains, condition, until};

const A: &str = "NodeDeployment/a";

fn inventory(namespace: &str, hosts: u8) -> (Team, Operator) {
    let team = Team::new(namespace);
    Operator::install(&team, true);
    team.create("ControlPlane/c", "spec: {version: 1.34.3}");
    for number in 1..=hosts {
        let spec =
            format!("spec: {{ip: 192.0.2.{number}, credentialsSecret: {{name: key}}, labels: {{site: s{number}}}}}");
        team.create(&format!("SSHHost/h{number}"), &format!("metadata: {{labels: {{rack: r1}}}}, {spec}"));
    }
    let operator = Operator::run(&team, &["--namespace", namespace, "--controllers=nodedeployment,cluster"]).ready();
    (team, operator)
}

fn pool(replicas: u8, hosts: &str) -> String {
    format!("spec: {{clusterName: c, replicas: {replicas}, template: {{cloud: {{hosts: {{{hosts}}}}}}}}}")
}

fn machine(number: u8) -> String {
    format!("Machine/host-192.0.2.{number}")
}

fn report(team: &Team, number: u8, reason: &str) {
    let generation = &team.until(&machine(number), Value::is_object)["metadata"]["generation"];
    let status = if reason == "Ready" { "True" } else { "False" };
    let ready = format!(
        "type: Ready, status: '{status}', reason: {reason}, message: m, observedGeneration: {generation}, lastTransitionTime: '2020-01-01T00:00:00Z'"
    );
    team.patch(&format!("{}/status", machine(number)), &format!("status: {{conditions: [{{{ready}}}]}}"));
}

fn taken(team: &Team) -> String {
    team.names("Machine").concat().replace("host-192.0.2.", "")
}

#[test]
fn no_host_is_given_to_two_pools_or_taken_from_a_machine() {
    let (team, mut operator) = inventory("pool-race", 7);
    let rival = Operator::run(&team, &["--namespace=pool-race", "--controllers=nodedeployment,cluster"]).ready();
    team.create("SSHHost/twin", "spec: {ip: 192.0.2.1, credentialsSecret: {name: key}}");
    team.create("Machine/by-hand", "spec: {clusterName: c, machine: {ip: 192.0.2.7}}");
    team.create(
        "NodeDeployment/none",
        &pool(1, "selector: {matchExpressions: [{key: rack, operator: In, values: [r2]}]}"),
    );
    assert_contains(&team.await_reason("NodeDeployment/none", "TooFewHosts"), "Of the 0 SSHHost(s)");
    std::thread::scope(|scope| {
        for (name, team) in ["a", "b", "c", "d"].map(|name| (name, &team)) {
            scope.spawn(move || team.create(&format!("NodeDeployment/{name}"), &pool(2, "")));
        }
    });
    let sizes = || team.list("NodeDeployment").iter().filter_map(|it| it["status"]["replicas"].as_i64()).sum::<i64>();
    until(|| (sizes(), taken(&team)), |found| *found == (6, "by-hand123456".into()));
    drop(rival);
    assert!(
        team.list("NodeDeployment").iter().filter(|it| condition(it, "Ready")["reason"] == "TooFewHosts").count() > 1
    );
    operator.assert_settled(&team, A);
    assert_contains(&condition(&team.get(A), "FieldsIgnored").to_string(), "has the same address");
    team.kubectl("delete nodedeployments --all");
    assert_eq!(taken(&team), "by-hand");
}

#[test]
fn a_change_reaches_one_host_at_a_time_and_none_while_paused() {
    let (team, operator) = inventory("pool-roll", 3);
    team.create(A, &pool(2, ""));
    [1, 2].into_iter().for_each(|number| report(&team, number, "Ready"));
    team.await_reason(A, "Ready");
    assert_eq!(team.get(&machine(2))["spec"]["machine"]["labels"]["site"], "s2");
    let changed = || team.list("Machine").iter().filter(|it| it["spec"]["machine"]["labels"]["tier"] == "b").count();

    team.patch(A, "spec: {paused: true, template: {labels: {tier: b}}}");
    team.until(A, |found| condition(found, "UpToDate")["reason"] == "Paused");
    team.patch(
        A,
        "spec: {paused: false, template: {cloud: {hosts: {feature: {files: [{src: secret/a/b, dst: relative}]}}}}}",
    );
    assert_contains(&team.await_reason(A, "InvalidSpec"), "spec.template.cloud.hosts.feature.files[0].dst");
    assert_eq!(changed(), 0);
    team.patch(A, "spec: {template: {cloud: {hosts: {feature: null}}}}");
    until(changed, |count| *count > 0);
    let first = if team.get(&machine(1))["metadata"]["generation"] == 2 { 1 } else { 2 };
    report(&team, first, "StepFailed");
    team.await_reason(A, "StepFailed");
    operator.reconcile(&team, A);
    assert_eq!(changed(), 1);
    report(&team, first, "Ready");
    until(changed, |count| *count == 2);
    report(&team, 3 - first, "Ready");
    team.until(A, |found| condition(found, "UpToDate")["status"] == "True" && found["status"]["updatedReplicas"] == 2);
}

#[test]
fn a_host_that_keeps_failing_is_removed_once_a_spare_is_ready() {
    let (team, operator) = inventory("pool-replace", 3);
    team.create(A, &pool(2, "replaceAfter: 1s"));
    // An outage of the cluster's API doesn't count against a host.
    report(&team, 2, "Unreachable");
    report(&team, 1, "NodeNotReady");
    until(|| taken(&team), |names| names == "123");
    report(&team, 3, "Ready");
    operator.reconcile(&team, A);
    assert_eq!(taken(&team), "123");
    report(&team, 2, "Ready");
    until(|| taken(&team), |names| names == "23");
    assert!(team.get("SSHHost/h1")["metadata"]["annotations"]["matryoshka.onmetal.de/failed-at"].is_string());

    team.delete("SSHHost/h2");
    let stuck = team.until(A, |found| condition(found, "UpToDate")["reason"] == "TooFewHosts");
    assert_contains(&condition(&stuck, "UpToDate").to_string(), "no spare SSHHost can replace");
    team.kubectl("annotate sshhost h1 matryoshka.onmetal.de/failed-at-");
    report(&team, 1, "Ready");
    until(|| taken(&team), |names| names == "13");
    team.kubectl("delete nodedeployment a --cascade=orphan");
    assert_eq!(taken(&team), "13");
}

#[test]
fn a_host_key_stays_pinned_after_its_machine_is_gone() {
    let (team, _operator) = inventory("pool-pins", 1);
    team.create(A, &pool(1, ""));
    let revision = |found: Value| found["metadata"]["annotations"]["matryoshka.onmetal.de/revision"].clone();
    let first = revision(team.until(&machine(1), Value::is_object));
    team.patch(
        &machine(1),
        r#"metadata: {annotations: {matryoshka.onmetal.de/record: '{"hostKey": "ssh-ed25519 AAAA"}'}}"#,
    );
    team.until("SSHHost/h1", |found| {
        found["metadata"]["annotations"].to_string().contains("192.0.2.1 ssh-ed25519 AAAA")
    });
    team.patch(A, "spec: {replicas: 0}");
    team.await_gone(&machine(1));
    team.patch(A, "spec: {replicas: 1}");
    let second = team.until(&machine(1), Value::is_object);
    assert_eq!(second["spec"]["machine"]["hostKeys"][0], "ssh-ed25519 AAAA");
    assert_eq!(revision(second), first);
}
