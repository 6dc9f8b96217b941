//! What goes on whatever else is wrong, and what no upgrade or rollback of the operator may damage.

use serde_json::{Value, json};

use crate::{
    fixtures::*,
    harness::{Operator, Team, assert_contains, condition, until},
    setup,
};

fn sidecar_image(team: &Team) -> Value {
    team.get("Deployment/a")["spec"]["template"]["spec"]["containers"][1]["image"].take()
}

/// Returns a held control plane, and the next release of the operator.
fn held_across_a_release(namespace: &str, while_down: impl FnOnce(&Team)) -> (Team, Operator) {
    let (team, operator) = setup(namespace);
    running(&team, "");
    annotate(&team, "hold", "true");
    drop(operator);
    while_down(&team);
    let operator = Operator::run(&team, &["--namespace", namespace, "--helper-image=next"]).ready();
    (team, operator)
}

fn rendered_by(team: &Team) -> String {
    team.get("KubeAPIServer/a")["spec"]["renderedBy"].to_string()
}

#[test]
fn renewals_and_backups_go_on_with_the_last_valid_spec() {
    let (team, mut operator) = setup("keep-invalid");
    running(&team, "backup: {schedule: '@daily'}");
    team.create("Service/other", "spec: {type: NodePort, ports: [{port: 80, nodePort: 31999}]}");
    for (field, value, reason) in [
        ("apiServer", "{extraArgs: [--encryption-provider-config=/mine]}", "InvalidSpec"),
        ("expose", "{type: NodePort, host: a.test, nodePort: 31999}", "Rejected"),
    ] {
        let scheduled = until(|| team.list("Backup"), |backups| backups.len() == 1).remove(0)["metadata"].take();
        team.patch(A, &format!("spec: {{{field}: {value}}}"));
        team.await_reason(A, reason);
        operator.restart();
        team.delete("Secret/a-scheduler");
        team.until("Secret/a-scheduler", Value::is_object);
        let backup = format!("Backup/{}", scheduled["name"].as_str().unwrap());
        team.patch(&backup, "spec: {deletionPolicy: Retain}");
        team.delete(&backup);
        team.until(&backup, |found| found.is_object() && found["metadata"]["uid"] != scheduled["uid"]);
        team.await_reason(A, reason);
        assert_eq!(team.get(A)["status"]["endpoint"], "https://a.keep-invalid.svc:6443");
        team.patch(A, &format!("spec: {{{field}: null}}"));
    }
}

#[test]
fn an_edit_of_the_record_during_a_reconcile_is_never_overwritten() {
    let (team, _operator) = setup("keep-edits");
    // The operator reads this Service live in each reconcile, between reading the record and saving it.
    running(&team, "expose: {adoptService: absent}");
    for port in 30_000..30_040 {
        let mut edited = record(&team);
        assert!(
            port == 30_000 || edited["nodePort"] == port - 1,
            "{} isn't the last edit, {}",
            edited["nodePort"],
            port - 1
        );
        edited["nodePort"] = port.into();
        annotate(&team, "poke", &port.to_string());
        set_record(&team, &edited);
        // The operator writes the record back in its own layout.
        team.until("ConfigMap/a-record", |found| found["data"]["record.json"].as_str().unwrap().contains('\n'));
    }
}

#[test]
fn a_record_of_a_later_schema_is_refused_and_left_alone() {
    let (team, operator) = setup("keep-schema");
    running(&team, "");
    let mut later = record(&team);
    (later["schema"], later["fieldOfALaterRelease"]) = (2.into(), true.into());
    set_record(&team, &later);
    team.patch(A, "spec: {replicas: 2}");
    (0..2).for_each(|_| operator.reconcile(&team, A));
    assert_eq!((record(&team), team.get("KubeAPIServer/a")["spec"]["replicas"].take()), (later, 1.into()));
    assert_contains(&team.await_reason(A, "UnsupportedRecord"), "schema 2");
}

#[test]
fn a_tenants_own_mistake_during_its_update_does_not_halt_the_fleet() {
    let (team, operator) = setup("keep-fleet");
    running(&team, "etcd: {external: {servers: [e]}}");
    drop(operator);
    let since = team.get(A)["metadata"]["creationTimestamp"].take();
    team.patch(
        "ControlPlane/a/status",
        &format!("status: {{platform: {{turn: {{since: {since}, wasSound: true, generation: 1}}}}}}"),
    );
    team.patch(A, "spec: {backup: {schedule: nonsense}}");
    let _operator = Operator::run(&team, &["--namespace=keep-fleet"]).ready();
    team.await_reason(A, "InvalidSpec");
    let reason = condition(&team.get(A), "PlatformCurrent")["reason"].clone();
    assert!(reason == "RollingOut" || reason == "PlatformCurrent", "{reason}");
}

#[test]
fn a_held_tenant_sleeps_and_wakes_without_taking_the_new_release() {
    let (team, _operator) = held_across_a_release("keep-held-sleep", |_| ());
    let image = sidecar_image(&team);
    // Only a control plane that has been ready stays asleep.
    team.patch("ControlPlane/a/status", "status: {firstReadyAt: '2026-01-01T00:00:00Z'}");
    team.until(A, |found| {
        condition(found, "PlatformCurrent")["reason"] == "Held" && found["status"]["firstReadyAt"].is_string()
    });
    set_unversioned_record(&team, "sleep: {stage: Asleep, since: '2026-01-01T00:00:00Z', isUntilWoken: true}");
    for workload in ["Deployment/a", "Deployment/a-scheduler", "StatefulSet/a-etcd"] {
        team.until(workload, |found| found["spec"]["replicas"] == 0);
    }
    assert!(!rendered_by(&team).contains("next"), "{}", rendered_by(&team));
    annotate(&team, "wake", "1");
    for workload in ["Deployment/a", "StatefulSet/a-etcd"] {
        team.until(workload, |found| found["spec"]["replicas"] == 1);
    }
    assert_eq!((rendered_by(&team).contains("next"), sidecar_image(&team)), (false, image));
}

#[test]
fn a_release_that_hashes_the_spec_differently_rolls_no_held_tenant() {
    let earlier_hash =
        |team: &Team| drop(team.patch("ControlPlane/a/status", "status: {platform: {basis: 0123456789abcdef}}"));
    let (team, operator) = held_across_a_release("keep-held-hash", earlier_hash);
    (0..2).for_each(|_| operator.reconcile(&team, A));
    assert!(!rendered_by(&team).contains("next"), "{}", rendered_by(&team));
    team.patch(A, "spec: {apiServer: {extraArgs: [--v=1]}}");
    until(|| rendered_by(&team), |release| release.contains("next"));
}

#[test]
fn an_unreadable_status_is_reported_and_not_replaced() {
    let beyond_the_last_time = json!("9999-12-31T23:59:59Z");
    let spoil = |team: &Team| {
        drop(team.patch("ControlPlane/a/status", &format!("status: {{firstReadyAt: {beyond_the_last_time}}}")))
    };
    let (team, operator) = held_across_a_release("keep-status", spoil);
    operator.reconcile(&team, A);
    assert_eq!(team.get(A)["status"]["firstReadyAt"], beyond_the_last_time);
    assert_contains(&team.await_event("a", "UnreadableStatus"), "can't read the status");
    assert!(!rendered_by(&team).contains("next"));
}
