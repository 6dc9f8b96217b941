//! Restores, recoveries, moves and rotations, up to the point where a job would have to run. The scenario `operations`
//! goes on from there.

use serde_json::{Value, json};

use crate::{
    fixtures::*,
    harness::{Team, assert_contains, condition, until},
    setup,
};

const TAKEN: &str = "2026-01-01T00:00:00Z";
const ABSENT_STORE: &str = "{shared: {name: absent}}";
const NO_ETCD: &str = "there is no Etcd";

#[track_caller]
fn await_phase(team: &Team, name: &str, phase: &str) -> String {
    let found = team.until(&format!("ControlPlaneOperation/{name}"), |found| found["status"]["phase"] == phase);
    found["status"]["message"].as_str().unwrap().into()
}

/// Waits until `kubectl get` shows these words for one of the operations.
#[track_caller]
fn await_listed(team: &Team, words: &str) {
    until(|| team.kubectl("get hcpo --no-headers"), |table| table.contains(words));
}

fn api_server_replicas(team: &Team) -> Value {
    team.get("KubeAPIServer/a")["spec"]["replicas"].take()
}

#[test]
fn an_operation_shows_its_phase_can_be_cancelled_and_runs_only_once() {
    let (team, mut operator) = setup("op-resource");
    let restore = |name: &str, backup: &str| {
        team.create(
            &format!("ControlPlaneOperation/{name}"),
            &format!("spec: {{controlPlane: a, type: Restore, backup: {backup}}}"),
        )
    };
    restore("early", "saved");
    assert_contains(&await_phase(&team, "early", "Pending"), "there is no ControlPlane");
    restore("withdrawn", "saved");
    team.patch("ControlPlaneOperation/withdrawn", "spec: {cancel: true}");
    await_phase(&team, "withdrawn", "Cancelled");
    running(&team, "");
    assert_contains(&await_phase(&team, "early", "Skipped"), "Use a new name");
    team.kubectl("wait hcpo/early hcpo/withdrawn --for 'jsonpath={.status.finishedAt}' --timeout 0");
    assert_contains(&team.matryoshka("restore a --backup absent --yes").unwrap_err(), "there is no Backup \"absent\"");
    good_backup(&team, "saved", "v1.34.3", TAKEN);
    restore("typo", "absent");
    assert_contains(&await_phase(&team, "typo", "Failed"), "there is no Backup \"absent\"");

    restore("undo", "saved");
    await_phase(&team, "undo", "Running");
    let status = team.get("ControlPlaneOperation/undo")["status"].take();
    assert!(status["stage"] == "Checking" && status["startedAt"].as_str() < status["deadline"].as_str(), "{status}");
    for command in ["status a", "doctor a"] {
        let output = team.matryoshka(command).unwrap_or_else(|output| output);
        assert_contains(&output, "operation undo");
        assert_contains(&output, "Running in the stage Checking");
    }
    assert_contains(
        &team.try_patch("ControlPlaneOperation/undo", "spec: {backup: other}").unwrap_err(),
        "only cancel can change",
    );
    operator.restart();
    team.patch("ControlPlaneOperation/undo", "spec: {cancel: true}");
    await_phase(&team, "undo", "Cancelled");
    assert!(team.get("ControlPlaneOperation/undo")["status"]["finishedAt"].is_string());
    until(|| record(&team)["finished"].take(), |finished| *finished == json!([]));
    team.delete("ControlPlaneOperation/undo");
    restore("undo", "saved");
    await_phase(&team, "undo", "Skipped");
    assert_eq!((record(&team)["operation"].take(), api_server_replicas(&team)), (Value::Null, 1.into()));

    for (spec, rule) in [
        ("type: Restore", "backup is required"),
        ("type: Upgrade", "only the operator"),
        ("type: Recover, roots: [ca]", "roots applies"),
    ] {
        assert_contains(
            &team.try_create("ControlPlaneOperation/bad", &format!("spec: {{controlPlane: a, {spec}}}")).unwrap_err(),
            rule,
        );
    }
}

#[test]
fn an_annotation_and_a_change_of_the_spec_each_create_an_operation() {
    let (team, _operator) = setup("op-mirror");
    running(&team, "");
    answer_to(&team, "restore", "no token");
    team.patch(A, &format!("spec: {{etcd: {ABSENT_STORE}}}"));
    // No API server runs here, so the operator can't tell that the tenant has no nodes.
    assert_contains(&team.await_reason(A, "InvalidSpec"), "force-move");
    annotate(&team, "force-move", "true");
    await_listed(&team, NO_ETCD);
    await_listed(&team, "write the annotation as BACKUP@TOKEN");
    team.kubectl(
        "get hcpo -o name | grep a-move- | xargs kubectl -n op-mirror patch --type merge -p 'spec: {cancel: true}'",
    );
    await_listed(&team, "the operation was cancelled");
    assert!(record(&team)["failedMove"].is_object());
}

#[test]
fn a_mistyped_shared_etcd_stops_neither_backups_nor_requests() {
    let (team, operator) = setup("op-mistyped");
    running(&team, "");
    annotate(&team, "force-move", "true");
    team.patch(A, &format!("spec: {{etcd: {ABSENT_STORE}}}"));
    (0..2).for_each(|_| operator.reconcile(&team, A));
    team.patch(A, "spec: {backup: {schedule: '@daily'}}");
    until(|| team.list("Backup").len(), |count| *count == 1);
    assert_contains(&answer_to(&team, "restore", "absent@1")["message"].to_string(), "there is no Backup");
    await_listed(&team, NO_ETCD);
}

#[test]
fn a_stuck_restore_is_stalled_and_another_replaces_it() {
    let (team, operator) = setup("op-stuck");
    running(&team, "");
    good_backup(&team, "saved", "v1.34.3", TAKEN);
    team.patch(A, &format!("spec: {{etcd: {ABSENT_STORE}}}"));
    (0..2).for_each(|_| operator.reconcile(&team, A));
    let home = "{shared: {namespace: op-stuck, name: absent}}";
    let restore =
        "token: gone@1, stage: Rebuilding, rebuild: {token: abc, backup: gone}, savesFirst: false, isOrigin: false";
    set_unversioned_record(&team, &format!("home: {home}, operation: {{{restore}, since: '{TAKEN}'}}"));
    annotate(&team, "restore", "saved@2");
    until(|| record(&team), |record| record["operation"]["backup"] == "saved");
    assert_contains(&await_phase(&team, "a-restore-abc", "Cancelled"), "has replaced this operation");
    let mut overdue = record(&team);
    overdue["operation"]["since"] = TAKEN.into();
    set_record(&team, &overdue);
    let name = format!("a-restore-{}", overdue["operation"]["id"].as_str().unwrap());
    await_phase(&team, &name, "Stalled");
    assert_contains(&team.matryoshka("doctor a").unwrap_err(), &format!("✗ operation {name}"));
}

#[test]
fn a_failed_move_does_not_start_again_after_another_request() {
    let (team, mut operator) = setup("op-failed-move");
    running(&team, "");
    let metadata = team.patch(A, &format!("spec: {{etcd: {ABSENT_STORE}}}"))["metadata"].take();
    (0..2).for_each(|_| operator.reconcile(&team, A));
    let token = format!("spec.etcd@{:.4}{}", metadata["uid"].as_str().unwrap(), metadata["generation"]);
    set_unversioned_record(&team, &format!("answer: {{token: {token}, succeeded: false, message: it broke}}"));
    operator.reconcile(&team, A);
    answer_to(&team, "restore", "no token");
    operator.restart();
    operator.reconcile(&team, A);
    assert_eq!(record(&team)["operation"], Value::Null);
}

#[test]
fn an_import_holds_encryption_and_rotation() {
    let (team, operator) = setup("op-import");
    running(&team, "encryption: {enabled: false}, etcd: {external: {servers: [e]}}");
    set_unversioned_record(&team, "isImported: true, externalPrefix: /registry");
    let network = "network: {serviceCIDRs: [10.112.0.0/16], podCIDRs: [10.245.0.0/16]}";
    team.patch(A, &format!("spec: {{import: {{secret: {{name: old}}}}, {network}, encryption: {{enabled: true}}}}"));
    (0..3).for_each(|_| operator.reconcile(&team, A));
    assert_eq!(record(&team)["trust"]["rotation"], Value::Null);
    team.patch(A, "spec: {import: null}");
    team.until("Secret/a-encryption", Value::is_object);
}

#[test]
fn ephemeral_data_is_not_rebuilt_although_the_spec_now_asks_for_volumes() {
    let (team, _operator) = setup("op-ephemeral");
    running(&team, "etcd: {managed: {storage: {ephemeral: true}}}");
    team.patch(A, "spec: {etcd: null}");
    annotate(&team, "recover", "1");
    let found = team.until(A, |found| found["status"]["lastRequest"].is_object() || api_server_replicas(&team) == 0);
    assert_contains(&found["status"]["lastRequest"]["message"].to_string(), "needs a managed etcd with volumes");
}

#[test]
fn an_etcd_that_is_left_before_it_has_data_is_deleted() {
    let (team, _operator) = setup("op-leak");
    team.create(A, "spec: {version: 1.34.3}");
    team.await_reason(A, "StorageUnavailable");
    team.patch(A, &format!("spec: {{etcd: {ABSENT_STORE}}}"));
    team.await_gone("Etcd/a-etcd");
    team.await_gone("PersistentVolumeClaim/data-a-etcd-0");
}

#[test]
fn recover_shows_the_backup_that_it_would_use_and_its_request_names_that() {
    let (team, _operator) = setup("op-recover");
    running(&team, "");
    good_backup(&team, "older", "v1.34.3", TAKEN);
    set_unversioned_record(&team, "lastRestore: [older, '2026-03-01T00:00:00Z']");
    good_backup(&team, "rejected", "v1.34.3", "2026-02-01T00:00:00Z");
    assert_contains(&team.matryoshka("recover a").unwrap_err(), &format!("Backup older of {TAKEN}"));
    team.matryoshka("recover a --yes --timeout 0s").unwrap_err();
    assert_contains(
        &team.get(A)["metadata"]["annotations"]["matryoshka.onmetal.de/recover"].to_string(),
        "@backup=older",
    );
}

#[test]
fn a_restore_during_a_stalled_rollout_goes_back_to_the_pods_that_worked() {
    let (team, _operator) = setup("op-stalled-rollout");
    running(&team, "");
    good_backup(&team, "saved", "v1.34.3", TAKEN);
    let has_flag = || team.get("KubeAPIServer/a")["spec"].to_string().contains("no-such-flag");
    team.patch(A, "spec: {apiServer: {extraArgs: [--no-such-flag=1]}}");
    until(has_flag, |has_flag| *has_flag);
    annotate(&team, "restore", "saved@1");
    until(has_flag, |has_flag| !has_flag);
    team.patch(A, "metadata: {annotations: {matryoshka.onmetal.de/restore: null}}");
    until(has_flag, |has_flag| *has_flag);
}

#[test]
fn a_backup_of_another_version_is_refused_before_anything_stops() {
    let (team, _operator) = setup("op-versions");
    running(&team, "");
    for (name, version, taken_at, cure) in [
        ("old", "v1.32.3", TAKEN, "set spec.version to v1.32.3"),
        ("new", "v1.35.0", "2026-02-01T00:00:00Z", "Raise spec.version"),
    ] {
        good_backup(&team, name, version, taken_at);
        assert_contains(&answer_to(&team, "restore", &format!("{name}@1"))["message"].to_string(), cure);
    }
    assert_eq!(api_server_replicas(&team), 1);
}

#[test]
fn an_unfinished_backup_is_dropped_with_its_restore() {
    let (team, _operator) = setup("op-abandoned");
    running(&team, "");
    let labels = "labels: {matryoshka.onmetal.de/cause: restore}";
    team.create(
        "Backup/a-before-restore-abc",
        &format!("metadata: {{{labels}}}, spec: {{controlPlane: a, deletionPolicy: Retain}}"),
    );
    team.await_gone("Backup/a-before-restore-abc");
}

#[test]
fn the_rewrite_of_secrets_is_said_to_wait_for_a_restore() {
    let (team, _operator) = setup("op-rewrite");
    running(&team, "");
    let restore = "token: b@1, stage: Starting, rebuild: {token: abc, backup: b}, savesFirst: false, isOrigin: false";
    set_unversioned_record(
        &team,
        &format!("encryption: {{rewritten: []}}, operation: {{{restore}, since: '{TAKEN}'}}"),
    );
    let found = await_message(&team, "Encrypted", "after the restore");
    assert_eq!(condition(&found, "Stalled")["reason"], "DeadlineExceeded");
}
