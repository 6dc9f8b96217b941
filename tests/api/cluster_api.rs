//! Tests Cluster API's control-plane contract. The scenario `cluster-api` runs its real controllers.

use serde_json::{Value, json};

use crate::{
    harness::{Team, assert_contains, condition, host_file, install_cluster_api, shell, until, yaml},
    setup,
};

const PLANE: &str = "ControlPlane/plane";

fn adopt(team: &Team) {
    install_cluster_api();
    let reference = "controlPlaneRef: {apiGroup: matryoshka.onmetal.de, kind: ControlPlane, name: plane}";
    let uid = &team.create("capi.Cluster/site", &format!("spec: {{{reference}}}"))["metadata"]["uid"];
    let owner =
        format!("{{apiVersion: cluster.x-k8s.io/v1beta2, kind: Cluster, name: site, uid: {uid}, controller: true}}");
    team.patch(
        PLANE,
        &format!("metadata: {{labels: {{cluster.x-k8s.io/cluster-name: site}}, ownerReferences: [{owner}]}}"),
    );
}

#[track_caller]
fn assert_secrets(team: &Team, prefix: &str) {
    let all =
        [("ca", "tls.key"), ("etcd", "tls.key"), ("proxy", "tls.key"), ("sa", "tls.key"), ("kubeconfig", "value")];
    for (suffix, key) in all {
        let secret = team.until(&format!("Secret/site-{suffix}"), |secret| secret["data"][key].is_string());
        assert_eq!(secret["type"], "cluster.x-k8s.io/secret");
        assert_eq!(secret["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"], "site");
        assert_eq!(secret["data"], team.get(&format!("Secret/{prefix}-{suffix}"))["data"]);
        assert!(key == "value" || secret["data"]["tls.crt"].is_string());
    }
}

#[test]
fn an_adopted_control_plane_publishes_its_endpoint_and_secrets_and_can_be_paused() {
    let (team, mut operator) = setup("capi");
    team.create(PLANE, "spec: {version: v1.34.3, replicas: 2, expose: {host: api.site.test}}");
    team.await_reason("Kubeconfig/plane", "Ready");
    assert_eq!(team.get(PLANE)["metadata"]["generation"], 1);
    adopt(&team);
    team.until(PLANE, |found| found["spec"]["controlPlaneEndpoint"] == json!({"host": "api.site.test", "port": 6443}));
    assert_secrets(&team, "plane");
    assert_eq!(team.get(PLANE)["metadata"]["annotations"]["clusterctl.cluster.x-k8s.io/block-move"], "true");

    let expected = yaml(
        "{replicas: 2, readyReplicas: 0, availableReplicas: 0, upToDateReplicas: 2, externalManagedControlPlane: true,
          versions: [{version: v1.34.3, replicas: 2}], selector: matryoshka.onmetal.de/app=kubeapiserver-plane, initialization: null}",
    );
    team.until(PLANE, |found| condition(found, "Paused").is_object());
    let found = team.until(PLANE, |object| {
        expected.as_object().unwrap().iter().all(|(name, value)| object["status"][name] == *value)
    });
    assert_eq!([&condition(&found, "Available")["status"], &condition(&found, "Paused")["status"]], ["False"; 2]);
    assert_eq!(team.get(&format!("{PLANE}/scale"))["status"], json!({"replicas": 2, "selector": expected["selector"]}));

    team.patch(PLANE, "spec: {expose: {host: 'fd00::1'}}");
    team.until(PLANE, |found| found["spec"]["controlPlaneEndpoint"]["host"] == "fd00::1");
    until(|| team.file("site-kubeconfig", "value"), |file| file.contains("https://[fd00::1]:6443"));

    let annotation = |value| format!("metadata: {{annotations: {{cluster.x-k8s.io/paused: {value}}}}}");
    for (replicas, object, pause, resume) in [
        (1, "capi.Cluster/site", "spec: {paused: true}".into(), "spec: {paused: false}".into()),
        (3, PLANE, annotation("''"), annotation("null")),
    ] {
        team.patch(object, &pause);
        team.kubectl(&format!("scale controlplane plane --replicas {replicas}"));
        assert_contains(&team.await_reason(PLANE, "Suspended"), "paused");
        assert_eq!(condition(&team.get(PLANE), "Paused")["status"], "True");
        let servers = team.get("KubeAPIServer/plane");
        assert!(servers["spec"]["suspend"] == true && servers["spec"]["replicas"] != replicas);
        team.patch(object, &resume);
        operator.reconcile(&team, PLANE);
        team.until("Deployment/plane", |found| found["spec"]["replicas"] == replicas);
    }
    team.await_reason("KubeAPIServer/plane", "PodStarting");
    operator.assert_settled(&team, PLANE);
}

#[test]
fn a_control_plane_made_from_a_template_names_its_secrets_after_the_cluster() {
    let (team, _operator) = setup("capi-class");
    team.kubectl("create -f examples/cluster-api/class.yaml");
    assert_contains(
        &team
            .try_patch(
                "ControlPlaneTemplate/hosted?fieldValidation=Strict",
                "spec: {template: {spec: {version: v1.34.3}}}",
            )
            .unwrap_err(),
        "unknown field",
    );
    let mut template = team.get("ControlPlaneTemplate/hosted")["spec"]["template"].take();
    (template["spec"]["version"], template["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"]) =
        ("v1.34.3".into(), "site".into());
    team.create(PLANE, &format!("metadata: {}, spec: {}", template["metadata"], template["spec"]));
    adopt(&team);
    assert_secrets(&team, "site");
    assert_eq!(team.get("Secret/plane-ca"), Value::Null);

    // Cluster API copies the endpoint only once, so the field must stay empty until the load balancer has an address.
    team.until(PLANE, |found| {
        condition(found, "Paused").is_object() && found["status"]["kubeconfigSecret"].is_string()
    });
    assert_eq!(team.get(PLANE)["spec"]["controlPlaneEndpoint"], Value::Null);
    team.patch("Service/plane/status", "status: {loadBalancer: {ingress: [{ip: 192.0.2.9}]}}");
    team.until(PLANE, |found| found["spec"]["controlPlaneEndpoint"]["host"] == "192.0.2.9");
}

#[test]
fn a_new_control_plane_takes_the_clusters_network_and_reports_what_differs_later() {
    install_cluster_api();
    let (team, operator) = setup("capi-network");
    let reference = "controlPlaneRef: {apiGroup: matryoshka.onmetal.de, kind: ControlPlane, name: plane}";
    let network = "clusterNetwork: {pods: {cidrBlocks: [192.168.0.0/16]}, services: {cidrBlocks: [10.128.0.0/12]}}";
    let uid = &team.create("capi.Cluster/plane", &format!("spec: {{{reference}, {network}}}"))["metadata"]["uid"];
    team.create(PLANE, "spec: {version: v1.34.3, network: {serviceCIDRs: [10.96.0.0/16]}, expose: {host: api.test}}");
    let record = team.until("ConfigMap/plane-record", Value::is_object)["data"].to_string();
    assert!(record.contains("192.168.0.0/16") && !record.contains("10.128.0.0"), "{record}");

    let owner = format!("{{apiVersion: cluster.x-k8s.io/v1beta2, kind: Cluster, name: plane, uid: {uid}}}");
    team.patch(PLANE, &format!("metadata: {{ownerReferences: [{owner}]}}"));
    let found = team.until(PLANE, |found| condition(found, "FieldsIgnored").is_object());
    let ignored = condition(&found, "FieldsIgnored").to_string();
    assert_contains(&ignored, "spec.clusterNetwork.services: is ignored, because the control plane uses 10.96.0.0/16");
    assert!(!ignored.contains("clusterNetwork.pods"), "{ignored}");

    let has_conflict = |found: &Value| condition(found, "EndpointReady")["reason"] == "Conflict";
    team.patch("capi.Cluster/plane", "spec: {controlPlaneEndpoint: {host: balancer.test, port: 6443}}");
    operator.reconcile(&team, PLANE);
    team.until(PLANE, has_conflict);
    team.patch(PLANE, "spec: {expose: {extraSANs: [balancer.test]}}");
    team.until(PLANE, |found| !has_conflict(found));
}

#[test]
fn the_gateway_is_no_part_of_the_provider() {
    let directory = host_file("provider-with-gateway");
    shell(&format!("scripts/provider.sh {directory} --set gateway.enabled=true,gateway.domain=a.test"));
    let names = |file| {
        let text = std::fs::read_to_string(format!("{directory}/{file}")).unwrap();
        let objects: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
        let deployments = objects.into_iter().filter(|object| object["kind"] == "Deployment");
        (
            Vec::from_iter(deployments.map(|object| object["metadata"]["name"].clone())),
            text.contains("x-k8s.io/provider"),
        )
    };
    assert_eq!(names("control-plane-components.yaml"), (vec!["matryoshka".into()], true));
    assert_eq!(names("gateway.yaml"), (vec!["matryoshka-gateway".into()], false));
}

#[test]
fn the_provider_files_meet_the_clusterctl_contract() {
    let (team, directory) = (Team::new("matryoshka-system"), host_file("provider"));
    shell(&format!("scripts/provider.sh {directory}"));
    let read = |file| std::fs::read_to_string(format!("{directory}/{file}")).unwrap();
    assert_eq!(yaml(&read("metadata.yaml"))["releaseSeries"][0]["contract"], "v1beta2");
    let text = read("control-plane-components.yaml");
    assert!(!text.contains("${") && !text.contains("$$"), "clusterctl would substitute it");
    team.kubectl(&format!(
        "apply --server-side --force-conflicts --dry-run=server -f {directory}/control-plane-components.yaml"
    ));
    let objects: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
    assert!(
        objects
            .iter()
            .all(|object| object["metadata"]["labels"]["cluster.x-k8s.io/provider"] == "control-plane-matryoshka")
    );
    let objects_with = |pointer: &str, value: &str| {
        Vec::from_iter(objects.iter().filter(|object| object.pointer(pointer) == Some(&value.into())))
    };
    assert_eq!(
        (
            objects_with("/kind", "Namespace").len(),
            objects_with("/spec/template/spec/containers/0/name", "manager").len()
        ),
        (1, 1)
    );
    let kinds = objects_with("/metadata/labels/cluster.x-k8s.io~1v1beta2", "v1alpha1");
    assert_eq!(Vec::from_iter(kinds.iter().map(|object| &object["spec"]["names"]["listKind"])).len(), 2);
    let rule = &objects_with("/metadata/labels/cluster.x-k8s.io~1aggregate-to-manager", "true")[0]["rules"][0];
    assert_eq!(
        rule["resources"],
        kinds.iter().map(|object| object["spec"]["names"]["plural"].clone()).collect::<Value>()
    );
    assert_eq!(rule["verbs"], json!(["get", "list", "watch", "create", "update", "patch", "delete"]));

    install_cluster_api();
    let variables = "CLUSTER_NAME=a KUBERNETES_VERSION=v1.34.3";
    let filled =
        format!("<({variables} bash -c \"cat <<END\n$(grep -v '^#' {directory}/cluster-template.yaml)\nEND\")");
    assert_eq!(team.kubectl(&format!("create --dry-run=server -o name -f {filled}")).lines().count(), 2);
}
