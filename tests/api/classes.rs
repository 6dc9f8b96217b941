//! Tests classes, and updates of a class or the operator. The scenarios `platform` and `fleet` cover running pods.

use serde_json::{Value, json};

use crate::{
    harness::{Operator, Team, assert_contains, condition, shell, until},
    setup,
};

const A: &str = "ControlPlane/a";

/// Creates a class that is the default in the team's namespace only.
fn class(team: &Team, more: &str) -> String {
    let class = format!("ControlPlaneClass/{}", team.namespace);
    team.create(&class, &format!("spec: {{default: true, namespaces: [{}], {more}}}", team.namespace));
    class
}

/// Creates a control plane, and marks its pods as ready.
fn create_running(team: &Team, name: &str) {
    team.create(&format!("ControlPlane/{name}"), "spec: {version: 1.34.3}");
    until(|| (team.start_pods(), team.get(&format!("Deployment/{name}-scheduler"))).1, Value::is_object);
    team.roll_out(&format!("KubeScheduler/{name}-scheduler"));
    team.roll_out(&format!("KubeControllerManager/{name}-controller-manager"));
}

#[track_caller]
fn await_platform(team: &Team, object: &str, reason: &str) -> String {
    let found = team.until(object, |found| condition(found, "PlatformCurrent")["reason"] == reason);
    condition(&found, "PlatformCurrent")["message"].as_str().unwrap().into()
}

fn pod(team: &Team, workload: &str) -> Value {
    team.get(workload)["spec"]["template"]["spec"].take()
}

#[test]
fn a_missing_class_is_waited_for_and_a_lock_must_be_a_field() {
    let (team, _operator) = setup("class-missing");
    team.create(A, "spec: {version: 1.34.3, className: class-missing}");
    assert_contains(&team.await_reason(A, "ClassMissing"), "spec.className: this namespace has no ControlPlaneClass");
    assert!(team.get("Secret/a-ca").is_null());
    assert_contains(&team.try_create("ControlPlaneClass/typo", "spec: {locked: [pod]}").unwrap_err(), "spec.locked[0]");
    assert_contains(
        &team.try_create("ControlPlaneClass/typo", "spec: {defaults: {version: 1.34.3}}").unwrap_err(),
        "unknown field",
    );
    class(&team, "defaults: {expose: {type: NodePort, host: a.test}, etcd: {managed: {storage: {size: 2Gi}}}}");
    team.await_reason(A, "StorageUnavailable");
    assert_eq!(team.get("Service/a")["spec"]["type"], "NodePort");
    assert_eq!(team.get("PersistentVolumeClaim/data-a-etcd-0")["spec"]["resources"]["requests"]["storage"], "2Gi");
}

#[test]
fn a_class_edit_keeps_fixed_fields_and_an_invalid_or_deleted_class_changes_nothing() {
    let (team, mut operator) = setup("class-edits");
    let class = class(&team, "defaults: {network: {dnsDomain: first.test}}");
    create_running(&team, "a");
    team.patch(&class, "spec: {defaults: {backup: {schedule: never}}}");
    assert_contains(
        &await_platform(&team, A, "InvalidClass"),
        "with ControlPlaneClass \"class-edits\", spec.backup.schedule",
    );
    let edit =
        "backup: null, network: {dnsDomain: second.test}, expose: {type: LoadBalancer}, pods: {nodeSelector: {a: b}},
        etcd: {managed: {version: 3.7.5, storage: {ephemeral: true}}}";
    team.patch(&class, &format!("spec: {{defaults: {{{edit}}}}}"));
    for workload in ["Deployment/a", "Deployment/a-scheduler", "StatefulSet/a-etcd"] {
        until(|| pod(&team, workload), |pod| pod["nodeSelector"] == json!({"a": "b"}));
    }
    assert_contains(&pod(&team, "Deployment/a").to_string(), "svc.first.test");
    let store = team.get("Etcd/a-etcd")["spec"].take();
    assert_eq!(
        (&store["version"], &store["storage"], &team.get("Service/a")["spec"]["type"]),
        (&json!("3.6.18"), &Value::Null, &json!("ClusterIP"))
    );

    team.patch(A, "spec: {className: absent}");
    team.patch(&class, "spec: {defaults: {pods: {nodeSelector: {a: c}}}}");
    until(|| pod(&team, "Deployment/a"), |pod| pod["nodeSelector"] == json!({"a": "c"}));
    team.patch(A, "spec: {className: null}");
    team.delete(&class);
    operator.restart();
    operator.reconcile(&team, A);
    assert_eq!(team.get(A)["status"]["platform"]["class"], "class-edits");
    assert_eq!(pod(&team, "Deployment/a")["nodeSelector"], json!({"a": "c"}));
}

/// The edited images simulate fields that an earlier release rendered differently.
#[test]
fn a_new_release_only_renews_certificates_until_the_update_may_start() {
    let (team, operator) = setup("class-release");
    create_running(&team, "a");
    drop(operator);
    team.kubectl("set image deployment/a-scheduler kube-scheduler=earlier");
    team.kubectl("set image statefulset/a-etcd etcd=earlier");
    let images = || {
        [("Deployment/a", 1), ("Deployment/a-scheduler", 0), ("StatefulSet/a-etcd", 0)]
            .map(|(workload, index)| pod(&team, workload)["containers"][index]["image"].take())
    };
    let (before, checksum) = (images(), || team.get("Deployment/a-scheduler")["spec"]["template"]["metadata"].take());
    let start = |limit| Operator::run(&team, &["--namespace=class-release", "--helper-image=next", limit]).ready();

    let operator = start("--max-rolling=0");
    await_platform(&team, A, "WaitingForTurn");
    let old_checksum = checksum();
    team.delete("Secret/a-scheduler");
    until(checksum, |checksum| *checksum != old_checksum);
    team.patch(A, "metadata: {annotations: {matryoshka.onmetal.de/hold: 'true'}}, spec: {recoveryPolicy: Manual}");
    drop(operator);
    let operator = start("--max-rolling=1");
    await_platform(&team, A, "Held");
    operator.reconcile(&team, "Etcd/a-etcd");
    assert_eq!(images(), before);

    team.patch(A, "metadata: {annotations: {matryoshka.onmetal.de/hold: null}}");
    until(images, |images| {
        *images == ["next", "registry.k8s.io/kube-scheduler:v1.34.3", "quay.io/coreos/etcd:v3.6.18"]
    });
}

#[test]
fn a_protected_control_plane_or_etcd_blocks_the_deletion_of_its_own_namespace_only() {
    let (team, other) = (Team::new("protected"), Team::new("not-protected"));
    // Other tests on this host delete root Secrets, so the policy for those is pointed at another kind.
    shell(
        "helm template protected charts/matryoshka --show-only templates/deletion-protection.yaml \
           | sed 's/resources: .secrets./resources: [podtemplates]/' | kubectl create -f -",
    );
    other.create(A, "spec: {version: 1.34.3}");
    team.create("ControlPlane/free", "spec: {version: 1.34.3}");
    team.create(A, "metadata: {annotations: {matryoshka.onmetal.de/protected: 'true'}}, spec: {version: 1.34.3}");
    let answer = |what: &str| team.kubectl(&format!("delete {what} --dry-run=server 2>&1 || true"));
    for what in ["controlplane a", "namespace protected"] {
        until(|| answer(what), |answer| answer.contains("ControlPlane a is protected"));
    }
    // A refused purge must leave no annotation, or a later plain deletion would destroy the data.
    team.patch("ControlPlane/a/status", "status: {sharedKeys: [{namespace: stores, name: pool, prefix: /a/}]}");
    assert_contains(&team.matryoshka("delete a --purge --yes").unwrap_err(), "is protected");
    assert_eq!(team.get(A)["metadata"]["annotations"]["matryoshka.onmetal.de/purge"], Value::Null);
    ["controlplane free", "namespace not-protected"].iter().for_each(|what| assert_contains(&answer(what), "deleted"));
    team.patch(A, "metadata: {annotations: {matryoshka.onmetal.de/protected: null}}");
    until(|| answer("namespace protected"), |answer| answer.contains("deleted"));
    team.create("Etcd/pool", "metadata: {annotations: {matryoshka.onmetal.de/protected: 'true'}}, spec: {}");
    for what in ["etcd pool", "namespace protected"] {
        until(|| answer(what), |answer| answer.contains("Etcd pool is protected"));
    }
    assert_contains(&answer("namespace not-protected"), "deleted");
}

#[test]
fn an_invalid_class_says_so_in_its_own_status() {
    let team = Team::new("class-status");
    Operator::install(&team, false);
    let _operator = Operator::run(&team, &["--controllers=controlplaneclass"]).ready();
    let class = class(&team, "defaults: {backup: {schedule: hourly}}");
    assert_contains(&team.await_reason(&class, "InvalidSpec"), "spec.defaults.backup.schedule: ");
    team.patch(&class, "spec: {defaults: {backup: {schedule: '@hourly'}}}");
    team.await_reason(&class, "Ready");
}
