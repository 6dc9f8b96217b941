use std::net::TcpListener;

use crate::{
    harness::{Operator, assert_contains, condition, until},
    setup,
};

#[test]
fn a_hosted_cluster_composes_a_control_plane_and_shows_only_public_credentials() {
    let (team, mut operator) = setup("hosted-cluster");
    team.create(
        "Cluster/a",
        "spec: {clusterType: managed, version: v1.34.3, tenantID: t, criType: docker, controlPlane: {replicas: 2}}",
    );
    assert_contains(&team.await_reason("Cluster/a", "StorageUnavailable"), "ControlPlane \"a\": etcd");
    let (cluster, plane) = (team.get("Cluster/a"), team.get("ControlPlane/a"));
    assert_eq!([&cluster["status"]["phase"], &cluster["status"]["dnsIP"]], ["Initializing", "10.244.255.10"]);
    assert_contains(condition(&cluster, "FieldsIgnored")["message"].as_str().unwrap(), "spec.criType");
    assert_eq!(
        (&plane["spec"]["replicas"], &plane["spec"]["network"]["serviceCIDRs"][0]),
        (&2.into(), &"10.244.255.0/24".into())
    );
    let credential = team.until("ClusterCredential/a", |found| found["etcdAPIClientCert"].is_string());
    assert_eq!(credential["caCert"], team.get("Secret/a-ca")["data"]["tls.crt"]);
    assert!(!credential.to_string().contains("Key\"") && !credential.to_string().contains(".key"), "{credential}");

    assert_contains(
        &team.matryoshka("delete a").unwrap_err(),
        "kubectl delete cluster.devops.k8s.io a -n hosted-cluster",
    );

    team.patch("Cluster/a", "spec: {controlPlane: {replica: 3}}");
    assert_contains(&team.await_reason("Cluster/a", "Rejected"), ".spec.replica");
    team.patch("Cluster/a", "spec: {pause: true, controlPlane: {replica: null, replicas: 3}}");
    assert_contains(&team.await_reason("Cluster/a", "Suspended"), "spec.pause");
    team.patch("Cluster/a", "spec: {pause: false}");
    team.until("ControlPlane/a", |found| found["spec"]["replicas"] == 3);

    drop(operator);
    operator = Operator::run(&team, &["--namespace", &team.namespace, "--inline-credentials"]).ready();
    let credential = team.until("ClusterCredential/a", |found| found["caKey"].is_string());
    assert_contains(credential["extData"]["external-admin.conf"].as_str().unwrap(), "client-key-data");
    team.patch("Cluster/a", "spec: {pause: true}");
    team.delete("Cluster/a");
    ["Cluster/a", "ControlPlane/a", "ClusterCredential/a"].iter().for_each(|object| team.await_gone(object));
    assert!(team.get("Secret/a-ca").is_object());
    drop(operator);
}

#[test]
fn an_old_version_is_not_supported_until_it_is_raised_and_a_foreign_ca_is_never_overwritten() {
    let (team, _operator) = setup("old-cluster");
    team.create("ClusterCredential/a", "clusterName: a, caKey: a2V5");
    team.create("Cluster/a", "spec: {clusterType: hosted, version: v1.19.6}");
    team.await_reason("Cluster/a", "VersionRefused");
    assert_eq!(team.get("Cluster/a")["status"]["phase"], "NotSupport");
    team.patch("Cluster/a", "spec: {version: v1.34.3}");
    assert_contains(&team.await_reason("Cluster/a", "RootLost"), "holds a CA that no Secret has");
    assert!(team.get("ControlPlane/a").is_null() && team.get("ClusterCredential/a")["caKey"] == "a2V5");
}

#[test]
fn a_baremetal_cluster_makes_machines_and_deletes_only_its_own() {
    let (team, mut operator) = setup("metal-cluster");
    team.create("Machine/other", "spec: {clusterName: b}");
    team.create("Machine/worker", "spec: {clusterName: a}");
    let hosts = |numbers: &[u8]| {
        numbers
            .iter()
            .map(|last| format!("{{ip: 192.0.2.{last}, credentialsSecret: {{name: absent}}}},"))
            .collect::<String>()
    };
    team.create(
        "Cluster/a",
        &format!("spec: {{clusterType: baremetal, version: 1.34.3, machines: [{}]}}", hosts(&[1, 2])),
    );
    assert_contains(&team.await_reason("Cluster/a", "SecretMissing"), "Machine \"a-192-0-2-");
    assert_contains(&until(|| team.file("a-kubeconfig", "value"), |file| !file.is_empty()), "https://192.0.2.1:6443");
    team.patch("Cluster/a", &format!("spec: {{machines: [{}]}}", hosts(&[1])));
    team.await_gone("Machine/a-192-0-2-2");
    assert_contains(&team.await_reason("Machine/other", "InvalidSpec"), "spec.machine: is required");
    team.until("Cluster/a", |found| condition(found, "EnsureExtKubeconfig")["status"] == "True");
    operator.assert_settled(&team, "Cluster/a");
    team.delete("Cluster/a");
    team.await_gone("Cluster/a");
    assert_eq!(team.names("Machine"), ["other"]);
}

#[test]
fn the_operator_connects_to_loopback_only_if_an_allowed_range_names_it() {
    let (team, operator) = setup("reach");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    team.create("Machine/typo", "spec: {clusterName: b, machine: {ip: 127.0.0.1, password: a}}");
    assert_contains(&team.await_reason("Machine/typo", "ClusterNotReady"), "no Cluster or ControlPlane \"b\"");
    team.create("ControlPlane/a", "spec: {version: 1.34.3, suspend: true}");
    for (name, host) in [("number", "127.0.0.1"), ("mapped", "'::ffff:127.0.0.1'"), ("name", "localhost")] {
        let (object, port) = (format!("Machine/{name}"), listener.local_addr().unwrap().port());
        team.create(
            &object,
            &format!("spec: {{clusterName: a, machine: {{ip: {host}, port: {port}, password: hidden-word}}}}"),
        );
        team.until(&object, |found| found["status"]["phase"] == "Failed");
    }
    assert_contains(&team.await_reason("Machine/name", "AddressRefused"), "hosts.allowedRanges");
    assert!(listener.accept().is_err());

    drop(operator);
    let _operator =
        Operator::run(&team, &["--namespace", &team.namespace, "--allowed-host-ranges=127.0.0.0/8"]).ready();
    let silent = until(|| listener.accept(), Result::is_ok);
    team.delete("Machine/number");
    team.await_gone("Machine/number");
    drop(silent);
}

#[test]
fn a_machine_without_its_credentials_is_deleted_and_reports_the_skipped_reset() {
    let (team, _operator) = setup("doomed-hosts");
    let record = r#"{"ip":"192.0.2.1","owner":"o","cluster":"a"}"#;
    let spec = "spec: {clusterName: a, machine: {ip: 192.0.2.1, credentialsSecret: {name: gone}}}";
    team.create(
        "Machine/a",
        &format!("metadata: {{annotations: {{matryoshka.onmetal.de/record: '{record}'}}}}, {spec}"),
    );
    team.await_reason("Machine/a", "SecretMissing");
    team.delete("Machine/a");
    team.await_gone("Machine/a");
    assert_contains(&team.await_event("a", "ResetSkipped"), "Secret \"gone\" doesn't exist");
}

#[test]
fn a_machine_whose_record_is_damaged_is_deleted_and_reports_the_skipped_reset() {
    let (team, _operator) = setup("damaged-record");
    let metadata = "finalizers: [finalizers.k8s.io/machine], annotations: {matryoshka.onmetal.de/record: '{'}";
    team.create(
        "Machine/a",
        &format!("metadata: {{{metadata}}}, spec: {{clusterName: a, machine: {{ip: 192.0.2.1}}}}"),
    );
    team.delete("Machine/a");
    team.await_gone("Machine/a");
    assert_contains(&team.await_event("a", "ResetSkipped"), "record annotation is damaged");
}

#[test]
fn a_cluster_that_does_not_own_the_control_plane_leaves_its_machines() {
    let (team, _operator) = setup("foreign-cluster");
    team.create("ControlPlane/a", "spec: {version: 1.34.3}");
    team.create("Machine/worker", "spec: {clusterName: a}");
    team.await_reason("Machine/worker", "InvalidSpec");
    team.create("Cluster/a", "spec: {clusterType: hosted, version: v1.34.3}");
    team.await_reason("Cluster/a", "NotOwned");
    team.delete("Cluster/a");
    team.await_gone("Cluster/a");
    assert_eq!(team.names("Machine"), ["worker"]);
}
