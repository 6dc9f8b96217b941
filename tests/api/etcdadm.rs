use serde_json::json;

use crate::{
    harness::{Operator, assert_contains, condition, install_cluster_api, until},
    setup,
};

const LABEL: &str = "metadata: {labels: {cluster.x-k8s.io/cluster-name: store}}";

#[test]
fn of_ten_configs_created_at_once_exactly_one_initializes_etcd() {
    let (team, mut operator) = setup("etcdadm-race");
    // A second operator makes this a real race, as during a change of leader.
    let rival = Operator::run(&team, &["--namespace", &team.namespace]).ready();
    let names: Vec<String> = (0..10).map(|index| format!("m{index}")).collect();
    std::thread::scope(|scope| {
        names
            .iter()
            .for_each(|name| drop(scope.spawn(|| team.create(&format!("EtcdadmConfig/{}", name.clone()), LABEL))))
    });
    let count = |reason: &str| {
        team.list("EtcdadmConfig").iter().filter(|each| condition(each, "Ready")["reason"] == reason).count()
    };
    until(|| (count("Ready"), count("WaitingForInit")), |counts| *counts == (1, 9));
    drop(rival);

    team.create("Secret/store-etcd-init", "stringData: {address: \"fd00::1\\r\\n\"}");
    until(|| count("Ready"), |ready| *ready == 10);
    let (initializers, joiners): (Vec<_>, Vec<_>) =
        names.iter().partition(|name| team.file(name, "value").contains("etcdadm init"));
    assert_eq!(initializers.len(), 1);
    let authority = team.file("store-managed-etcd", "tls.crt");
    for name in &joiners {
        assert_contains(&team.file(name, "value"), "https://[fd00::1]:2379");
        assert_contains(&team.file(name, "value"), authority.lines().nth(2).unwrap());
        assert_eq!(team.file(name, "format"), "cloud-config");
    }
    let joiner = format!("EtcdadmConfig/{}", joiners[0]);
    operator.assert_settled(&team, &joiner);
    team.patch("Secret/store-etcd-init", "stringData: {address: 'fd00::2'}");
    let corrected = team.until(&joiner, |found| condition(found, "FieldsIgnored").is_object());
    assert_contains(&condition(&corrected, "FieldsIgnored").to_string(), "data joins https://[fd00::1]:2379");

    names.iter().for_each(|name| team.delete(&format!("EtcdadmConfig/{name}")));
    let kept = ["store-apiserver-etcd-client", "store-etcd", "store-etcd-init", "store-managed-etcd"];
    until(|| team.names("Secret"), |names| *names == kept);
    assert_eq!(team.file("store-etcd", "tls.crt"), authority);
    team.delete("Secret/store-managed-etcd");
    team.create("EtcdadmConfig/late", LABEL);
    team.await_reason("EtcdadmConfig/late", "RootLost");
}

#[test]
fn a_foreign_public_secret_is_accepted_only_with_the_same_ca() {
    let (team, _operator) = setup("etcdadm-foreign");
    team.create("Secret/store-etcd", "stringData: {tls.crt: another}");
    team.create("EtcdadmConfig/first", LABEL);
    assert_contains(&team.await_reason("EtcdadmConfig/first", "NotOwned"), "Secret \"store-etcd\"");
    let authority = team.file("store-managed-etcd", "tls.crt").replace('\n', "\r\n");
    team.patch("Secret/store-etcd", &format!("stringData: {}", json!({"tls.crt": authority})));
    team.await_reason("EtcdadmConfig/first", "Ready");
}

#[test]
fn a_ca_that_etcdadm_cannot_load_is_refused() {
    let (team, _operator) = setup("etcdadm-ecdsa");
    team.create("KubeCertificate/ca", "spec: {secretName: store-managed-etcd, isCA: true}");
    team.await_reason("KubeCertificate/ca", "Ready");
    team.create("EtcdadmConfig/first", LABEL);
    assert_contains(&team.await_reason("EtcdadmConfig/first", "InvalidSecret"), "has no RSA key");
    assert!(!team.names("Secret").contains(&"first".into()));
}

#[test]
fn data_is_rendered_once_and_a_deleted_first_member_is_replaced() {
    let (team, _operator) = setup("etcdadm-once");
    team.create("EtcdadmConfig/first", LABEL);
    team.await_reason("EtcdadmConfig/first", "Ready");
    team.create("EtcdadmConfig/second", LABEL);
    assert_contains(&team.await_reason("EtcdadmConfig/second", "WaitingForInit"), "Secret \"store-etcd-init\"");
    team.patch("EtcdadmConfig/first", "spec: {preEtcdadmCommands: [later]}");
    team.await_reason("EtcdadmConfig/first", "Ready");
    assert_contains(&condition(&team.get("EtcdadmConfig/first"), "FieldsIgnored").to_string(), "changed since");
    assert!(!team.file("first", "value").contains("later"));
    team.delete("EtcdadmConfig/first");
    team.until("EtcdadmConfig/second", |found| found["status"]["role"] == "init");
}

#[test]
fn with_cluster_api_a_config_waits_for_its_machine_and_publishes_the_first_members_address() {
    install_cluster_api();
    let (team, _operator) = setup("etcdadm-capi");
    team.create("capi.Cluster/store", "spec: {paused: true}");
    let spec = "spec: {format: bottlerocket, bottlerocketConfig: {etcdImage: 'e:1', bootstrapImage: b, pauseImage: p}}";
    let adopt = |name: &str, metadata: &str| {
        team.create(&format!("EtcdadmConfig/{name}"), &format!("{metadata}, {spec}"));
        team.await_reason(&format!("EtcdadmConfig/{name}"), "WaitingForOwner");
        let machine = team.create(&format!("capi.Machine/{name}-machine"), "spec: {clusterName: store}");
        let owner = json!({"apiVersion": machine["apiVersion"], "kind": "Machine", "name": machine["metadata"]["name"], "uid": machine["metadata"]["uid"]});
        team.patch(&format!("EtcdadmConfig/{name}"), &format!("metadata: {{ownerReferences: [{owner}]}}"));
    };
    adopt("first", "metadata: {}");
    assert_contains(&team.await_reason("EtcdadmConfig/first", "Suspended"), "spec.paused");
    team.patch("capi.Cluster/store", "spec: {paused: false}");
    team.await_reason("EtcdadmConfig/first", "Ready");
    assert_contains(&team.file("first", "value"), "hostname = \"first-machine\"");
    assert_eq!(team.get("ConfigMap/store-etcd-lock")["data"]["lock-information"], r#"{"machineName":"first-machine"}"#);

    adopt("second", LABEL);
    team.await_reason("EtcdadmConfig/second", "WaitingForInit");
    team.patch(
        "capi.Machine/first-machine/status",
        "status: {addresses: [{type: ExternalIP, address: 192.0.2.2}, {type: InternalIP, address: 192.0.2.1}]}",
    );
    let second = team.until("EtcdadmConfig/second", |found| found["status"]["ready"] == true);
    assert_eq!([&second["status"]["role"], &second["status"]["dataSecretName"]], ["join", "second"]);
    assert_eq!(second["status"]["initialization"]["dataSecretCreated"], true);
    assert_eq!(team.file("store-etcd-init", "clientUrls"), "https://192.0.2.1:2379");
    assert_eq!(team.get("Secret/store-etcd-init")["metadata"]["ownerReferences"][0]["kind"], "Cluster");

    team.patch("capi.Machine/second-machine/status", "status: {addresses: [{type: InternalIP, address: 192.0.2.3}]}");
    team.delete("capi.Machine/first-machine");
    // The patch triggers a reconcile, which would otherwise take up to a minute.
    team.patch("EtcdadmConfig/second", "spec: {cipherSuites: A}");
    until(|| team.file("store-etcd-init", "address"), |address| address == "192.0.2.3");
}
