//! Tests that default settings lose no data, and that the status reports data that is at risk.

use serde_json::{Value, json};

use crate::{
    fixtures::*,
    harness::{Operator, Team, assert_contains, condition, eventually, shell, until},
    setup,
};

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

fn render_chart(team: &Team, values: &str, templates: &str) -> String {
    let namespace = &team.namespace;
    format!(
        "helm template matryoshka charts/matryoshka -n {namespace} --set '{values}' --show-only=templates/{templates}"
    )
}

/// Runs kubectl, and returns its output even if it fails.
fn attempt(team: &Team, arguments: &str) -> String {
    team.kubectl(&format!("{arguments} 2>&1 || true"))
}

/// Installs the chart's deletion policies. The tests share one host, so the policies are limited to one namespace.
fn protect_from_deletion(team: &Team, namespace: &str) {
    let selector = format!("namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {namespace}}}}}");
    let policies = render_chart(team, "replicas=1", "deletion-protection.yaml");
    shell(&format!("{policies} | sed 's|namespaceSelector: {{}}|{selector}|' | kubectl create -f -"));
}

#[test]
fn a_deletion_is_refused_until_a_change_to_retain_is_applied() {
    let (team, mut operator) = setup("safe-retain");
    protect_from_deletion(&team, "safe-retain");
    team.create(A, "spec: {version: 1.34.3, deletionPolicy: Delete}");
    team.await_reason(A, "StorageUnavailable");
    team.until(A, |found| found["status"]["appliedDeletionPolicy"] == "Delete");
    let try_deleting = || attempt(&team, "delete controlplane a --dry-run=server");

    operator.kill();
    for policy in ["Retain", "null"] {
        team.patch(A, &format!("spec: {{deletionPolicy: {policy}}}"));
        until(try_deleting, |answer| answer.contains("ControlPlane a would still lose its data"));
    }
    let set_class_values =
        |values: &str| team.patch("ControlPlane/a/status", &format!("status: {{platform: {values}}}"));
    set_class_values("{defaults: {deletionPolicy: Delete}}");
    assert_contains(&try_deleting(), "deleted");
    team.patch(A, "spec: {deletionPolicy: Retain}");
    assert_contains(&try_deleting(), "would still lose its data");
    set_class_values("{locked: [deletionPolicy]}");
    assert_contains(&try_deleting(), "deleted");
    set_class_values("{defaults: null, locked: null}");
    annotate(&team, "purge", team.get(A)["metadata"]["uid"].as_str().unwrap());
    assert_contains(&try_deleting(), "deleted");
    annotate(&team, "purge", "of an earlier control plane");

    operator.respawn();
    eventually(|| Some(attempt(&team, "delete controlplane a")).filter(|answer| answer.contains("deleted")).ok_or(()));
    team.await_gone("StatefulSet/a-etcd");
    for kept in ["PersistentVolumeClaim/data-a-etcd-0", "Secret/a-ca", "Secret/a-encryption", "ConfigMap/a-record"] {
        let metadata = team.get(kept)["metadata"].take();
        let has_owner = metadata["ownerReferences"].as_array().is_some_and(|owners| !owners.is_empty());
        assert!(metadata.is_object() && metadata["deletionTimestamp"].is_null() && !has_owner, "{kept}: {metadata}");
    }
}

#[test]
fn a_root_secret_is_deleted_only_under_suspension_or_with_its_namespace() {
    let (team, mut operator) = setup("safe-roots");
    protect_from_deletion(&team, "safe-roots");
    team.create(A, "spec: {version: 1.34.3, deletionPolicy: Delete}");
    let try_deleting = |secret| attempt(&team, &format!("delete secret {secret} --dry-run=server"));
    for root in ["a-ca", "a-proxy", "a-sa", "a-etcd", "a-encryption"] {
        until(|| try_deleting(root), |answer| answer.contains("holds a root key of ControlPlane a"));
    }
    assert_contains(&try_deleting("a-apiserver"), "deleted");
    team.patch(A, "spec: {suspend: true}");
    until(|| try_deleting("a-ca"), |answer| answer.contains("deleted"));
    team.patch(A, "spec: {suspend: null}");
    until(|| try_deleting("a-ca"), |answer| answer.contains("holds a root key"));

    // Neither this rule nor a pending change to Retain may hold up the deletion of the namespace.
    operator.kill();
    team.patch(A, "spec: {deletionPolicy: Retain}");
    shell("kubectl delete namespace safe-roots --timeout 120s");
}

#[test]
fn the_gateway_may_write_only_the_leases_that_record_use() {
    let team = Team::new("safe-gateway");
    let objects = render_chart(&team, "gateway.enabled=true,gateway.domain=gw.test", "gateway-{rbac,policy}.yaml");
    shell(&format!("{objects} | kubectl create -f -"));
    let lease =
        |name: &str| json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}});
    let as_gateway = |arguments: &str| {
        attempt(&team, &format!("--as system:serviceaccount:safe-gateway:matryoshka-gateway {arguments}"))
    };
    let create = |name| as_gateway(&format!("create -f - <<<'{}'", lease(name)));
    // `kubectl patch` would first read the Lease, which the gateway may not.
    let patch = |name| as_gateway(&format!("apply --server-side -f - <<<'{}'", lease(name)));
    let delete =
        |name| as_gateway(&format!("delete --raw /apis/coordination.k8s.io/v1/namespaces/safe-gateway/leases/{name}"));
    let refusal = "The gateway may write only Leases";

    until(
        || as_gateway(&format!("create --dry-run=server -f - <<<'{}'", lease("other"))),
        |answer| answer.contains(refusal),
    );
    team.kubectl(&format!("create -f - <<<'{}'", lease("leader")));
    assert_contains(&patch("leader"), refusal);
    assert_contains(&delete("leader"), refusal);
    assert_contains(&create("use.team.a"), "created");
    assert_contains(&patch("use.team.a"), "serverside-applied");
    assert_contains(&delete("use.team.a"), "Success");
}

#[test]
fn backed_up_turns_false_when_a_scheduled_backup_is_overdue() {
    let (team, _operator) = setup("safe-overdue");
    running(&team, "");
    good_backup(&team, "old", "v1.34.3", LONG_AGO);
    assert_eq!(condition(&team.get(A), "BackedUp")["status"], "True");
    // Cluster API's pause keeps the operator from creating the scheduled Backup.
    team.patch(A, "metadata: {annotations: {cluster.x-k8s.io/paused: ''}}, spec: {backup: {schedule: '@daily'}}");
    team.until(A, |found| condition(found, "BackedUp")["reason"] == "BackupOverdue");
    assert_eq!(team.names("Backup"), ["old"]);
    for command in ["status a -o json", "doctor a -o json"] {
        assert_contains(&team.matryoshka(command).unwrap_err(), "BackupOverdue");
    }
}

#[test]
fn scheduled_backups_go_on_while_the_control_plane_is_suspended() {
    let (team, _operator) = setup("safe-suspended");
    running(&team, "backup: {schedule: '@daily'}");
    let scheduled = until(|| team.list("Backup"), |backups| backups.len() == 1).remove(0)["metadata"].take();
    team.patch(A, "spec: {suspend: true}");
    team.until(A, |found| condition(found, "Suspended")["status"] == "True");
    let backup = format!("Backup/{}", scheduled["name"].as_str().unwrap());
    team.patch(&backup, "spec: {deletionPolicy: Retain}");
    team.delete(&backup);
    team.until(&backup, |found| found.is_object() && found["metadata"]["uid"] != scheduled["uid"]);
}

#[test]
fn a_lost_root_key_names_the_backup_that_has_it_and_a_purge_lists_that_backup() {
    let (team, _operator) = setup("safe-root");
    running(&team, "");
    good_backup(&team, "saved", "v1.34.3", LONG_AGO);
    team.delete("Secret/a-sa");
    let message = team.await_reason(A, "RootLost");
    let [restore, purge] =
        ["matryoshka restore a -n safe-root --backup saved", "--purge"].map(|text| message.find(text));
    assert!(restore.is_some() && restore < purge, "{message}");
    assert_contains(&team.matryoshka("delete a --purge --yes").unwrap(), "root keys: saved\nTo bring it back");
}

#[test]
fn source_ranges_that_nothing_would_enforce_never_publish_the_api() {
    let (team, _operator) = setup("safe-ranges");
    let ranges = "sourceRanges: [192.0.2.0/24]";
    team.create(A, &format!("spec: {{version: 1.34.3, expose: {{type: NodePort, host: a.test, {ranges}}}}}"));
    assert_contains(&team.await_reason(A, "InvalidSpec"), "spec.expose.sourceRanges: ");
    assert!(team.get("Service/a").is_null());
    team.patch(A, "spec: {expose: {type: LoadBalancer}}");
    team.await_reason(A, "StorageUnavailable");
    team.patch(A, "spec: {expose: {type: NodePort}}");
    team.await_reason(A, "InvalidSpec");
    let service = team.get("Service/a")["spec"].take();
    assert_eq!([&service["type"], &service["loadBalancerSourceRanges"][0]], ["LoadBalancer", "192.0.2.0/24"]);
}

#[test]
fn an_api_server_never_starts_on_another_prefix_than_its_data_has() {
    let (team, mut operator) = setup("safe-prefix");
    running(&team, "etcd: {external: {servers: [e]}}");
    let flags = || team.get("Deployment/a")["spec"]["template"]["spec"]["containers"][0]["command"].to_string();
    let own_prefix = "--etcd-prefix=/control-planes/safe-prefix/a\"";
    assert_contains(&flags(), own_prefix);
    team.patch(A, "spec: {apiServer: {extraArgs: [--etcd-prefix=/other]}}");
    assert_contains(&team.await_reason(A, "InvalidSpec"), "would hide the cluster's data");
    assert_contains(&flags(), own_prefix);

    // Only the record says whether the data is under the default prefix of an earlier release.
    team.until(A, |found| found["metadata"]["annotations"]["matryoshka.onmetal.de/founded"].is_string());
    operator.kill();
    team.patch(A, "spec: {apiServer: null}");
    team.delete("ConfigMap/a-record");
    operator.respawn();
    team.until(A, |found| found["status"]["observedGeneration"] == found["metadata"]["generation"]);
    await_message(&team, "Ready", "spec.etcd.external.prefix: ");
    assert_contains(&flags(), own_prefix);
}

#[test]
fn every_count_of_pods_has_a_maximum() {
    let (team, _operator) = setup("safe-counts");
    team.create("KubeScheduler/many", &crate::scheduler("replicas: 101"));
    assert_contains(&team.await_reason("KubeScheduler/many", "InvalidSpec"), "spec.replicas: must be at most 100");
    let accepts = |fields: &str| {
        team.try_create(A, &format!("spec: {{version: 1.34.3, {fields}}}")).as_ref().is_ok_and(Value::is_object)
    };
    assert!(!accepts("replicas: 101") && !accepts("addons: {coreDNS: {replicas: 1001}}"));
    assert!(accepts("suspend: true, replicas: 100, addons: {coreDNS: {replicas: 1000}}"));
}

#[test]
fn files_in_a_bucket_are_deleted_only_by_retention_or_on_request() {
    let (team, _operator) = setup("safe-bucket");
    running(&team, "backup: {enabled: false, keep: 1}");
    for (name, day) in [("mistake", 1), ("pruned", 2), ("newest", 3)] {
        good_backup(&team, name, "v1.34.3", &format!("2020-01-0{day}T00:00:00Z"));
        team.patch(&format!("Backup/{name}"), "spec: {deletionPolicy: null}");
    }
    team.delete("Backup/mistake");
    team.await_gone("Backup/mistake");
    team.kubectl("label hcpb pruned newest matryoshka.onmetal.de/cause=schedule");
    let deletions = |backup| team.names(&format!("Pod?labelSelector=matryoshka.onmetal.de/app=backup-{backup}"));
    until(|| deletions("pruned"), |pods| pods.len() == 1 && pods[0].starts_with("pruned-forget-"));
    assert!(deletions("mistake").is_empty() && deletions("newest").is_empty());
}

#[test]
fn a_suspended_control_plane_renews_a_certificate_that_is_due_and_repairs_nothing_else() {
    let (team, mut operator) = setup("safe-renewal");
    running(&team, "");
    team.patch(A, "spec: {suspend: true}");
    team.until("Kubeconfig/a", |found| condition(found, "Suspended").is_object());
    let kubeconfig = team.file("a-kubeconfig", "value");
    operator.kill();
    team.delete("Secret/a-apiserver");
    shell(&format!(
        "cd $(mktemp -d -p $HOST_DIRECTORY)
         echo '{}' >ca.crt; echo '{}' >ca.key
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=due -days 1 -CA ca.crt -CAkey ca.key \\
           -addext basicConstraints=CA:FALSE -keyout key -out crt 2>/dev/null
         kubectl -n safe-renewal patch secret a-admin --patch \"data: {{tls.crt: $(base64 -w0 crt), tls.key: $(base64 -w0 key)}}\"",
        team.file("a-ca", "tls.crt"),
        team.file("a-ca", "tls.key"),
    ));
    let due = team.file("a-admin", "tls.crt");
    operator.respawn();
    until(|| team.file("a-admin", "tls.crt"), |certificate| *certificate != due);
    let renewed = team.get("Secret/a-admin")["data"]["tls.crt"].take();
    until(
        || team.file("a-kubeconfig", "value"),
        |file| *file != kubeconfig && file.contains(renewed.as_str().unwrap()),
    );
    assert!(team.get("Secret/a-apiserver").is_null());
}

#[test]
fn the_commands_say_unknown_once_the_operators_lease_has_expired() {
    let team = Team::new("safe-stale");
    Operator::install(&team, true);
    let flags = ["--namespace=safe-stale", "--leader-elect", "--leader-election-id=safe-stale.ac80ddf4.onmetal.de"];
    let mut operator = Operator::run(&team, &flags).ready();
    team.create(A, "spec: {version: 1.34.3}");
    team.await_reason(A, "StorageUnavailable");
    assert_contains(&team.matryoshka("list").unwrap(), "StorageUnavailable");
    operator.kill();
    team.patch("Lease/safe-stale.ac80ddf4.onmetal.de", "spec: {renewTime: '2020-01-01T00:00:00.000000Z'}");
    assert_contains(&team.matryoshka("list").unwrap(), "Unknown   NoOperator");
    assert_contains(&team.matryoshka("status a").unwrap_err(), "no operator holds the Lease safe-stale/");
}

#[test]
fn a_deleted_bare_metal_cluster_keeps_its_hosts_and_doctor_reports_them() {
    let (team, _operator) = setup("safe-metal");
    protect_from_deletion(&team, "safe-metal");
    team.create(
        "Cluster/a",
        "metadata: {annotations: {matryoshka.onmetal.de/protected: 'true'}},
         spec: {clusterType: baremetal, version: v1.34.3, machines: [{ip: 192.0.2.81, password: a}]}",
    );
    let machine = "Machine/a-192-0-2-81";
    team.until(machine, |found| found["metadata"]["finalizers"].is_array());
    let record = json!({"ip": "192.0.2.81", "owner": "a", "cluster": "a", "isAccepted": true}).to_string();
    team.patch(machine, &format!("metadata: {{annotations: {{matryoshka.onmetal.de/record: '{record}'}}}}"));
    for object in ["clusters.devops.k8s.io a", "namespace safe-metal"] {
        until(
            || attempt(&team, &format!("delete {object} --dry-run=server")),
            |answer| answer.contains("Cluster a is protected"),
        );
    }
    team.patch("Cluster/a", "metadata: {annotations: {matryoshka.onmetal.de/protected: null}}");
    team.kubectl("delete clusters.devops.k8s.io a --timeout 60s");
    let report = team.matryoshka("doctor").unwrap_or_else(|output| output);
    assert_contains(&report, "the host 192.0.2.81 keeps running");
    assert_contains(&report, "kubectl -n safe-metal delete configmap left-behind.safe-metal");
}

const SCHEDULED: &str = "labels: {matryoshka.onmetal.de/cause: schedule}";

#[test]
fn an_unfinished_backup_of_an_earlier_cluster_never_saves_its_namesake() {
    let (team, _operator) = setup("safe-namesake");
    running(&team, "");
    let info = json!({"cluster": "earlier", "location": {"store": {"platform": {}}, "keySecret": {}, "path": "a/a/1"}});
    let annotations = format!("annotations: {}", json!({"matryoshka.onmetal.de/backup": info.to_string()}));
    team.create("Backup/manual", &format!("metadata: {{{annotations}}}, spec: {{controlPlane: a}}"));
    team.create("Backup/automatic", &format!("metadata: {{{annotations}, {SCHEDULED}}}, spec: {{controlPlane: a}}"));
    assert_contains(&team.await_reason("Backup/manual", "Conflict"), "was begun for an earlier ControlPlane");
    team.await_gone("Backup/automatic");
}

#[test]
fn a_backup_that_only_points_to_stored_files_does_not_hold_up_the_schedule() {
    let (team, _operator) = setup("safe-pointer");
    let existing = "existing: {store: {platform: {}}, path: safe-pointer/a}";
    team.create("Backup/pointer", &format!("metadata: {{{SCHEDULED}}}, spec: {{controlPlane: a, {existing}}}"));
    running(&team, "backup: {schedule: '@daily'}");
    until(|| team.list("Backup"), |backups| backups.len() == 2);
}
