use serde_json::{Value, json};

use crate::{
    harness::{Team, assert_contains, condition, request, until},
    setup,
};

const E: &str = "Etcd/e";
const CLAIM: &str = "PersistentVolumeClaim/data-e-0";

fn storage_class(name: &str, can_grow: bool) {
    let class =
        json!({"metadata": {"name": name}, "provisioner": "test.example/none", "allowVolumeExpansion": can_grow});
    request("POST", "/apis/storage.k8s.io/v1/storageclasses", "application/json", &class).unwrap();
}

/// Binds the claim as a provisioner would, because the test cluster has none.
fn bind(team: &Team, size: &str) {
    team.until(CLAIM, Value::is_object);
    team.patch(CLAIM, "spec: {volumeName: volume}");
    team.patch(&format!("{CLAIM}/status"), &format!("status: {{phase: Bound, capacity: {{storage: {size}}}}}"));
}

fn requested(team: &Team) -> Value {
    team.get(CLAIM)["spec"]["resources"]["requests"]["storage"].take()
}

fn await_quota(team: &Team, bytes: u64) {
    team.until("StatefulSet/e", |set| set.to_string().contains(&format!("--quota-backend-bytes={bytes}\"")));
}

#[test]
fn a_larger_size_grows_the_claim_and_then_the_quota() {
    let (team, _operator) = setup("etcd-grow");
    storage_class("growing", true);
    team.create(E, "spec: {storage: {size: 4Gi, storageClassName: growing}}");
    bind(&team, "4Gi");
    let pod = team.until("Pod/e-0", Value::is_object)["metadata"]["uid"].take();
    team.start_pods();
    team.patch(E, "spec: {storage: {size: 8Gi}}");
    until(|| requested(&team), |size| size == "8Gi");
    let set = team.until("StatefulSet/e", |set| set["spec"]["volumeClaimTemplates"].to_string().contains("8Gi"));
    team.until("Pod/e-0", |found| found["metadata"]["ownerReferences"][0]["uid"] == set["metadata"]["uid"]);
    assert_eq!(team.get("Pod/e-0")["metadata"]["uid"], pod);
    await_quota(&team, 1 << 30);
    bind(&team, "8Gi");
    await_quota(&team, 2 << 30);

    team.patch(E, "spec: {storage: {size: 2Gi}}");
    team.until(E, |found| condition(found, "FieldsIgnored")["message"].to_string().contains("can't shrink"));
    team.patch(E, "spec: {storage: {ephemeral: true}}");
    assert_contains(&team.await_reason(E, "InvalidSpec"), "spec.storage.ephemeral");
    assert_eq!(requested(&team), "8Gi");
}

#[test]
fn a_claim_that_never_had_a_volume_follows_the_spec() {
    let (team, _operator) = setup("etcd-class");
    team.create(E, "spec: {}");
    assert_contains(&team.await_reason(E, "StorageUnavailable"), "no default StorageClass");
    team.patch(E, "spec: {storage: {storageClassName: other}}");
    team.until(CLAIM, |claim| claim["spec"]["storageClassName"] == "other");
    team.patch(E, "spec: {storage: {ephemeral: true}}");
    team.until("Pod/e-0", |pod| pod["spec"]["volumes"].to_string().contains("emptyDir"));
    team.await_gone(CLAIM);
}

#[test]
fn a_lost_ca_is_not_replaced_while_a_volume_may_hold_data() {
    let (team, _operator) = setup("etcd-root");
    team.create(E, "spec: {}");
    bind(&team, "8Gi");
    team.await_reason(E, "RollingOut");
    team.delete("Secret/e-ca");
    assert_contains(&team.await_reason(E, "RootLost"), "\"e-ca\"");
    assert!(team.get("Secret/e-ca").is_null());
}

#[test]
fn claims_that_are_restored_from_snapshots_each_get_a_pod_once_they_are_labelled() {
    let (team, _operator) = setup("etcd-restored");
    team.create(E, "spec: {}");
    team.await_reason(E, "StorageUnavailable");
    team.kubectl("delete etcd/e pvc/data-e-0 --cascade=foreground");
    let spec = "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}},
        dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: s}}";
    let uids =
        || team.list("PersistentVolumeClaim").iter().map(|claim| claim["metadata"]["uid"].clone()).collect::<Vec<_>>();
    (0..3).for_each(|ordinal| drop(team.create(&format!("PersistentVolumeClaim/data-e-{ordinal}"), spec)));
    let before = uids();
    team.create(E, "spec: {replicas: 3}");
    assert_contains(&team.await_reason(E, "NotOwned"), "label it matryoshka.onmetal.de/app=etcd-e");
    team.kubectl("label pvc --all matryoshka.onmetal.de/app=etcd-e");
    until(|| team.names("Pod"), |pods| pods == &["e-0", "e-1", "e-2"]);
    team.await_reason(E, "StorageUnavailable");
    assert_eq!(uids(), before);
}

#[test]
fn a_pod_of_an_earlier_stateful_set_is_adopted() {
    let (team, _operator) = setup("etcd-stale-owner");
    team.create(E, "spec: {storage: {ephemeral: true}}");
    let owner = team.until("Pod/e-0", Value::is_object)["metadata"]["ownerReferences"][0]["uid"].take();
    // The garbage collector can't look up this API version, so it leaves the pod, as when it has missed a deletion.
    let earlier =
        json!({"apiVersion": "apps/v0", "kind": "StatefulSet", "name": "e", "uid": "earlier", "controller": true});
    let patch = json!({"metadata": {"ownerReferences": [earlier]}});
    let pod = team.kubectl(&format!("patch pod e-0 --type merge --patch '{patch}' -o 'jsonpath={{.metadata.uid}}'"));
    let adopted = team.until("Pod/e-0", |found| found["metadata"]["ownerReferences"][0]["uid"] == owner);
    assert_eq!(adopted["metadata"]["uid"], pod.trim());
}
