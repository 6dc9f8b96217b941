//! The test cluster has no node, so these tests end where a pod would have to run. The scenarios cover the rest.

use std::{collections::BTreeSet, io::Read, net::TcpListener};

use serde_json::{Value, json};

use crate::{
    harness::{Operator, Team, assert_contains, condition, shell, until},
    setup,
};

const A: &str = "ControlPlane/a";
const ROOTS: [&str; 5] = ["a-ca", "a-encryption", "a-etcd", "a-proxy", "a-sa"];

/// Creates a control plane, and waits until only etcd's volume is missing.
fn setup_waiting_for_volume(namespace: &str, more: &str) -> (Team, Operator) {
    let (team, operator) = setup(namespace);
    team.create(A, &format!("spec: {{version: 1.34.3, {more}}}"));
    await_volume(&team);
    (team, operator)
}

#[track_caller]
fn await_volume(team: &Team) -> String {
    let message = team.await_reason(A, "StorageUnavailable");
    team.await_reason("Kubeconfig/a", "Ready");
    message
}

fn server_of(team: &Team) -> String {
    let file = team.file("a-kubeconfig", "value");
    file.lines().find_map(|line| line.trim().strip_prefix("server: ")).unwrap_or_default().replace('"', "")
}

fn verify(team: &Team, check: &str) -> String {
    let (authority, leaf) = (team.file("a-admin", "ca.crt"), team.file("a-apiserver", "tls.crt"));
    shell(&format!("openssl verify -x509_strict {check} -CAfile <(echo '{authority}') <(echo '{leaf}') 2>&1 || true"))
}

fn flags(team: &Team) -> String {
    team.get("Deployment/a")["spec"]["template"]["spec"]["containers"][0]["command"].to_string()
}

fn roots(team: &Team) -> [Value; 5] {
    ROOTS.map(|name| team.get(&format!("Secret/{name}"))["data"].take())
}

#[test]
fn a_missing_storage_class_is_named_and_waiting_writes_nothing() {
    let (team, mut operator) = setup_waiting_for_volume("cp-settled", "replicas: 2");
    assert_contains(
        &await_volume(&team),
        "etcd: claim data-a-etcd-0 has no volume: the host cluster has no default StorageClass",
    );
    let secret = team.get("Secret/a-kubeconfig");
    assert_eq!(secret["type"], "cluster.x-k8s.io/secret");
    assert_eq!(secret["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"], "a");
    until(|| team.list("Pod").len(), |pods| *pods == 3);
    team.until(A, |found| found["status"]["replicas"] == 2);
    // The KubeAPIServer's status keeps changing until it reports that its pods are slow to start.
    team.await_reason("KubeAPIServer/a", "PodStarting");
    operator.assert_settled(&team, A);
    operator.assert_settled(&team, "Etcd/a-etcd");
    assert_eq!(team.list("Event?fieldSelector=reason=Updated"), [""; 0], "each object is written once");

    team.kubectl("scale controlplane a --replicas 1");
    team.until("Deployment/a", |deployment| deployment["spec"]["replicas"] == 1);
    until(|| team.names("PodDisruptionBudget"), Vec::is_empty);
}

#[test]
fn children_do_not_inherit_the_labels_of_a_gitops_tool() {
    let (team, _operator) = setup("cp-gitops");
    let labels = "{app.kubernetes.io/instance: tracked, cluster.x-k8s.io/cluster-name: c}";
    team.create(A, &format!("metadata: {{labels: {labels}, annotations: {{id: tracked}}}}, spec: {{version: 1.34.3}}"));
    await_volume(&team);
    assert!(team.get("Secret/c-ca").is_object() && team.get("Secret/a-ca").is_null());
    assert!(!team.kubectl("get all,secrets,configmaps,etcds,kubeapiservers,kubeconfigs -o yaml").contains("tracked"));
}

#[test]
fn a_new_hostname_keeps_the_ca_and_the_old_hostname_is_served_until_it_is_dropped() {
    let (team, _operator) = setup_waiting_for_volume("cp-host", "expose: {host: old.test}");
    let before = roots(&team);
    team.patch(A, "spec: {expose: {host: new.test, port: 443}}");
    until(|| server_of(&team), |server| server == "https://new.test:443");
    assert_contains(&verify(&team, "-verify_hostname new.test"), "OK");
    assert_contains(&verify(&team, "-verify_hostname old.test"), "OK");
    team.patch(A, "spec: {expose: {dropHosts: [OLD.test]}}");
    until(|| verify(&team, "-verify_hostname old.test"), |verdict| verdict.contains("mismatch"));
    assert_eq!(roots(&team), before);
}

#[test]
fn a_load_balancers_hostname_is_never_advertised() {
    let (team, _operator) = setup_waiting_for_volume("cp-balancer", "expose: {type: LoadBalancer}");
    assert_eq!(condition(&team.get(A), "EndpointReady")["reason"], "AddressPending");
    assert!(team.get(A)["status"]["endpoint"].is_null());
    let service = team.patch("Service/a/status", "status: {loadBalancer: {ingress: [{hostname: lb.test}]}}");
    until(|| server_of(&team), |server| server == "https://lb.test:6443");
    assert_contains(&verify(&team, "-verify_hostname lb.test"), "OK");
    assert_contains(&flags(&team), &format!("--advertise-address={}", service["spec"]["clusterIP"].as_str().unwrap()));
    assert!(!flags(&team).contains("lb.test"));

    team.patch("Service/a/status", "status: {loadBalancer: {ingress: [{ip: 192.0.2.7}]}}");
    until(|| flags(&team), |flags| flags.contains("--advertise-address=192.0.2.7"));
    assert_contains(&verify(&team, "-verify_ip 192.0.2.7"), "OK");
}

#[test]
fn a_lost_root_key_stalls_the_control_plane_even_after_it_is_recreated() {
    let (team, mut operator) = setup_waiting_for_volume("cp-lost", "");
    for name in ROOTS {
        let (object, root) = (format!("Secret/{name}"), team.get(&format!("Secret/{name}")));
        team.patch(&object, "stringData: {tls.key: rubbish, encryption.yaml: rubbish}");
        assert_contains(&team.await_reason(A, "RootLost"), name);
        team.delete(&object);
        operator.restart();
        team.until(A, |found| {
            condition(found, "Stalled")["message"].as_str().is_some_and(|text| text.contains("is gone"))
        });
        let metadata = json!({"annotations": root["metadata"]["annotations"]});
        team.create(&object, &format!("metadata: {metadata}, type: {}, data: {}", root["type"], root["data"]));
        await_volume(&team);
        assert_eq!(team.get(&object)["data"], root["data"]);
    }
    team.kubectl("delete controlplane a --cascade=foreground");
    team.delete("Secret/a-sa");
    team.create(A, "spec: {version: 1.34.3}");
    assert_contains(&team.await_reason(A, "RootLost"), "matryoshka delete a -n cp-lost --purge");
    assert!(team.get("Secret/a-sa").is_null() && team.list("Deployment").is_empty());
}

#[test]
fn the_encryption_key_of_an_external_etcd_is_kept_under_any_deletion_policy() {
    let (team, _operator) = setup("cp-outside");
    team.create(
        A,
        "spec: {version: 1.34.3, deletionPolicy: Delete, etcd: {external: {servers: ['https://etcd.test']}}}",
    );
    team.await_reason("Kubeconfig/a", "Ready");
    team.kubectl("delete controlplane a --cascade=foreground");
    until(|| team.names("Secret"), |names| *names == ["a-encryption"]);
}

#[test]
fn a_record_with_the_latest_possible_timestamps_does_not_crash_the_operator() {
    let (team, operator) = setup_waiting_for_volume("cp-end-of-time", "");
    let stored = || team.get("ConfigMap/a-record")["data"]["record.json"].as_str().map(serde_json::from_str::<Value>);
    let mut record = stored().unwrap().unwrap();
    record["trust"]["rotation"] = json!({
        "request": {"token": "a", "source": "Annotation", "action": {"rotate": []}}, "id": "a", "roots": ["service-account-key"],
        "stage": "Waiting", "startedAt": "9999-12-30T21:59:59Z", "since": "9999-12-30T21:59:59Z", "oldNodes": [], "summary": "",
    });
    team.patch("ConfigMap/a-record", &format!("data: {}", json!({"record.json": record.to_string()})));
    team.until(A, |found| found["status"]["rotation"]["stage"] == "Waiting");
    operator.reconcile(&team, A);
}

#[test]
fn a_ca_that_the_user_supplies_is_used_and_never_written() {
    let (team, operator) = setup("cp-own");
    team.create(A, "spec: {version: 1.34.3, deletionPolicy: Delete, pki: {caSecret: {name: theirs}}}");
    assert_contains(&team.await_reason(A, "SecretMissing"), "spec.pki.caSecret");
    shell(&format!(
        "cd $(mktemp -d -p $HOST_DIRECTORY)
         openssl req -x509 -newkey rsa:2048 -nodes -subj /DC=a/DC=b/CN=theirs -addext keyUsage=critical,keyCertSign -keyout key -out crt
         for name in a-proxy theirs; do kubectl -n {} create secret tls $name --cert crt --key key; done",
        team.namespace
    ));
    await_volume(&team);
    assert_eq!(team.file("a-admin", "ca.crt"), team.file("theirs", "tls.crt"));
    assert_eq!(team.file("a-front-proxy-client", "ca.crt"), team.file("a-proxy", "tls.crt"));
    assert_contains(&verify(&team, "-verify_hostname kubernetes.default.svc"), "OK");
    assert!(!operator.writes().iter().any(|write| write.contains("/theirs") || write.contains("/a-proxy")));
    team.matryoshka("delete a --purge --yes").unwrap();
    assert_eq!(team.names("Secret"), ["a-proxy", "theirs"]);
}

#[test]
fn root_keys_and_services_of_other_owners_are_left_alone() {
    let (team, _operator) = setup_waiting_for_volume("cp-neighbour", "");
    team.create("ControlPlane/b", "spec: {version: 1.34.3, clusterName: a}");
    assert_contains(&team.await_reason("ControlPlane/b", "NotOwned"), "Secret \"a-ca\" belongs to ControlPlane/a");
    let service = team.create("Service/c", "spec: {ports: [{port: 80}]}");
    team.create("ControlPlane/c", "spec: {version: 1.34.3}");
    assert_contains(&team.await_reason("ControlPlane/c", "NotOwned"), "Service \"c\"");
    assert_eq!(team.get("Service/c"), service);
}

#[test]
fn an_invalid_field_is_reported_and_changes_nothing() {
    let (team, _operator) = setup_waiting_for_volume("cp-invalid", "");
    let before = team.get("KubeAPIServer/a")["spec"].take();
    for (field, value, words) in [
        ("clusterName", "b", "spec.clusterName: can't change"),
        ("network", "{dnsDomain: other.test}", "spec.network.dnsDomain: can't change"),
        ("network", "{podCIDRs: [10.9.0.0/16]}", "spec.network.podCIDRs: the cluster already uses"),
        ("etcd", "{external: {servers: ['https://e']}}", "spec.etcd: can't change"),
        ("etcd", "{managed: {extraArgs: [--data-dir=/tmp]}}", "spec.etcd.managed.extraArgs: "),
        ("expose", "{extraSANs: [ok.test, 'no way']}", "spec.expose.extraSANs[1]: "),
        ("apiServer", "{extraArgs: [--secure-port=x]}", "spec.apiServer.extraArgs: "),
    ] {
        team.patch(A, &format!("spec: {{{field}: {value}}}"));
        assert_contains(&team.await_reason(A, "InvalidSpec"), words);
        assert_eq!(team.get("KubeAPIServer/a")["spec"], before);
        team.patch(A, &format!("spec: {{{field}: null}}"));
    }
    await_volume(&team);
}

#[test]
fn suspending_propagates_to_children_and_resuming_keeps_a_child_that_a_user_suspended() {
    let (team, _operator) = setup_waiting_for_volume("cp-suspend", "");
    let is_suspended = |object| team.get(object)["spec"]["suspend"] == true;
    team.patch("Etcd/a-etcd", "spec: {suspend: true}");
    team.patch(A, "spec: {suspend: true, replicas: 2}");
    team.await_reason(A, "Suspended");
    assert!(is_suspended("KubeAPIServer/a") && is_suspended("Kubeconfig/a"));
    assert_eq!(team.get("KubeAPIServer/a")["spec"]["replicas"], 1);
    team.patch(A, "spec: {suspend: false}");
    team.until("Deployment/a", |deployment| deployment["spec"]["replicas"] == 2);
    assert!(!is_suspended("Kubeconfig/a") && is_suspended("Etcd/a-etcd"));
}

#[test]
fn the_deletion_policy_decides_which_objects_are_kept() {
    let (team, _operator) = setup_waiting_for_volume("cp-delete", "");
    let before = roots(&team);
    let left = || {
        team.kubectl("get matryoshka,all,secrets,configmaps,pvc -o name").lines().map(String::from).collect::<Vec<_>>()
    };
    let set_policy = |policy: &str| {
        team.patch(A, &format!("spec: {{deletionPolicy: {policy}}}"));
        await_volume(&team);
        let is_owned =
            |claim: &Value| claim["metadata"]["ownerReferences"].as_array().is_some_and(|all| !all.is_empty());
        team.until("PersistentVolumeClaim/data-a-etcd-0", |claim| is_owned(claim) == (policy == "Delete"));
        team.until(A, |found| found["status"]["appliedDeletionPolicy"] == policy);
    };
    for cascade in ["foreground", "background"] {
        set_policy("Delete");
        set_policy("Retain");
        team.kubectl(&format!("delete controlplane a --cascade={cascade}"));
        let kept = ROOTS.map(|name| format!("secret/{name}")).join(" ")
            + " configmap/a-record persistentvolumeclaim/data-a-etcd-0";
        until(left, |left| left.join(" ") == kept);
        team.create(A, "spec: {version: 1.34.3}");
        await_volume(&team);
        assert_eq!(roots(&team), before);
    }
    set_policy("Delete");
    let claim = || team.get("PersistentVolumeClaim/data-a-etcd-0")["metadata"].take();
    let before = claim();
    for part in ["statefulset", "etcd"] {
        team.kubectl(&format!("delete {part} a-etcd --cascade=foreground"));
        team.until("Pod/a-etcd-0", Value::is_object);
        assert_eq!(claim(), before, "deleting the {part} reached the volume");
    }
    team.kubectl("delete controlplane a --cascade=foreground");
    until(left, Vec::is_empty);
}

#[test]
fn the_namespace_can_be_deleted_with_the_secrets_first() {
    let (team, _operator) = setup_waiting_for_volume("cp-namespace", "");
    team.kubectl("delete secrets --all");
    team.await_reason(A, "RootLost");
    team.kubectl("delete namespace cp-namespace --timeout 120s");
}

#[test]
fn an_external_etcd_gets_no_etcd_resource() {
    let (team, _operator) = setup("cp-external");
    let store = "{servers: ['https://e:2379'], certificateAuthoritySecret: {name: e}, prefix: /a}";
    team.create(A, &format!("spec: {{version: 1.34.3, etcd: {{external: {store}}}}}"));
    assert_contains(&team.await_reason(A, "SecretMissing"), "spec.etcd.external.certificateAuthoritySecret");
    team.create("Secret/e", "stringData: {ca.crt: x}");
    until(
        || flags(&team),
        |flags| flags.contains("--etcd-prefix=/a") && flags.contains("--etcd-servers=https://e:2379"),
    );
    assert!(team.list("Etcd").is_empty() && team.get("Secret/a-etcd").is_null());
    assert_contains(&team.matryoshka("etcdctl a -- version").unwrap_err(), "external etcd");
}

#[test]
fn unresponsive_tenants_do_not_block_other_reconciles() {
    let (team, _operator) = setup("cp-silent");
    let (listener, mut callers) = (TcpListener::bind("0.0.0.0:7444").unwrap(), Vec::new());
    listener.set_nonblocking(true).unwrap();
    // Nine control planes are more than the operator reconciles concurrently.
    for name in (0..9).map(|index| format!("silent-{index}")) {
        let spec = "spec: {version: 1.34.3, expose: {port: 7444}, etcd: {external: {servers: [e]}}}";
        team.create(&format!("ControlPlane/{name}"), spec);
        let service = team.until(&format!("Service/{name}"), Value::is_object);
        shell(&format!("ip address add {} dev lo", service["spec"]["clusterIP"]));
    }
    let tenants_being_called = || {
        team.start_pods();
        callers.extend(listener.incoming().map_while(Result::ok));
        callers
            .retain(|mut caller| caller.set_nonblocking(true).is_ok() && caller.read_to_end(&mut Vec::new()).is_err());
        callers.iter().map(|caller| caller.local_addr().unwrap()).collect::<BTreeSet<_>>().len()
    };
    until(tenants_being_called, |count| *count == 9);
}

#[test]
fn a_service_gets_its_node_port_back_unless_another_has_taken_it() {
    let (team, mut operator) = setup_waiting_for_volume("node-port", "expose: {type: NodePort, host: a.test}");
    let node_port = |service: &Value| service["spec"]["ports"][0]["nodePort"].clone();
    let port = node_port(&team.get("Service/a"));
    team.await_reason("KubeAPIServer/a", "PodStarting");
    operator.assert_settled(&team, A);
    let move_port = || {
        team.kubectl(
            r#"patch service a --type json -p '[{"op": "replace", "path": "/spec/ports/0/nodePort", "value": 30017}]'"#,
        )
    };
    move_port();
    team.until("Service/a", |service| node_port(service) == port);

    operator.kill();
    move_port();
    team.create("Service/other", &format!("spec: {{type: NodePort, ports: [{{port: 80, nodePort: {port}}}]}}"));
    let _operator = Operator::run(&team, &["--namespace", &team.namespace]).ready();
    until(
        || team.kubectl("get events"),
        |events| events.contains(&format!("Node port {port} is taken, so the Service has 30017")),
    );
    until(|| server_of(&team), |server| server == "https://a.test:30017");
}
