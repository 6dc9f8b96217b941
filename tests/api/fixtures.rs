//! Puts a ControlPlane named `a` into states that this host can't reach by itself, because it has no node.

use serde_json::{Value, json};

use crate::harness::{Team, condition, until, yaml};

pub const A: &str = "ControlPlane/a";

/// Creates the control plane, and reports its pods as ready until all three components have rolled out.
pub fn running(team: &Team, fields: &str) {
    team.create(A, &format!("spec: {{version: 1.34.3, {fields}}}"));
    until(|| (team.start_pods(), team.get("Deployment/a-scheduler")).1, Value::is_object);
    team.roll_out("KubeScheduler/a-scheduler");
    team.roll_out("KubeControllerManager/a-controller-manager");
    until(|| record(team), |record| record["version"].is_string());
}

pub fn record(team: &Team) -> Value {
    serde_json::from_str(team.get("ConfigMap/a-record")["data"]["record.json"].as_str().unwrap_or("null")).unwrap()
}

pub fn set_record(team: &Team, record: &Value) {
    team.patch("ConfigMap/a-record", &format!("data: {}", json!({"record.json": record.to_string()})));
}

/// Replaces the record with one as release 0.1 wrote it, with these fields added. That also tests the migration.
pub fn set_unversioned_record(team: &Team, fields: &str) {
    let (mut unversioned, current) = (yaml(&format!("{{{fields}}}")), record(team));
    let network = "serviceCIDRs: [10.112.0.0/16], podCIDRs: [10.245.0.0/16], dnsDomain: cluster.local";
    let mut usual = yaml(&format!("{{clusterName: a, caSecret: a-ca, version: v1.34.3, {network}}}"));
    (usual["identity"], usual["encryption"]) = (current["identity"].clone(), current["encryption"].clone());
    for (field, value) in usual.as_object().unwrap() {
        unversioned.as_object_mut().unwrap().entry(field).or_insert(value.clone());
    }
    set_record(team, &unversioned);
}

/// Creates a Backup that counts as good. Its keys and spec are real ones, and it has no data.
pub fn good_backup(team: &Team, name: &str, version: &str, taken_at: &str) {
    let files = "--from-file key=tests/api/format-1/key --from-file tests/api/format-1/cluster.json.age";
    let secret = format!("{name}-contents");
    team.kubectl(&format!("create secret generic {secret} {files} --from-literal AWS_ACCESS_KEY_ID=a --from-literal AWS_SECRET_ACCESS_KEY=a"));
    let mut index: Value = serde_json::from_str(include_str!("format-1/index.json")).unwrap();
    (index["kubernetesVersion"], index["takenAt"]) = (version.into(), taken_at.into());
    let store =
        json!({"s3": {"bucket": "bucket", "endpoint": "https://s3.test", "credentialsSecret": {"name": secret}}});
    let info = json!({"cluster": record(team)["identity"], "index": index, "location": {"store": store, "keySecret": {"name": secret}, "path": name}});
    let annotations = json!({"matryoshka.onmetal.de/backup": info.to_string()});
    team.create(
        &format!("Backup/{name}"),
        &format!("metadata: {{annotations: {annotations}}}, spec: {{controlPlane: a, deletionPolicy: Retain}}"),
    );
    team.await_reason(&format!("Backup/{name}"), "Ready");
    team.until(A, |found| found["status"]["lastBackup"] == name);
}

pub fn annotate(team: &Team, name: &str, value: &str) {
    team.patch(A, &format!("metadata: {{annotations: {{matryoshka.onmetal.de/{name}: '{value}'}}}}"));
}

/// Sets the annotation, and returns `status.lastRequest` once that answers it.
#[track_caller]
pub fn answer_to(team: &Team, name: &str, value: &str) -> Value {
    annotate(team, name, value);
    team.until(A, |found| found["status"]["lastRequest"]["token"] == value)["status"]["lastRequest"].take()
}

#[track_caller]
pub fn await_message(team: &Team, type_: &str, words: &str) -> Value {
    team.until(A, |found| condition(found, type_)["message"].as_str().is_some_and(|message| message.contains(words)))
}
