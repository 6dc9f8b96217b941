//! Cloud pools. The test's API server also acts as the tenant's, and no machine-controller runs.

use std::{collections::BTreeSet, fs};

use serde_json::{Value, json};

use crate::{
    harness::{Operator, Team, assert_contains, condition, declare_kind, host_file, shell, yaml},
    samples::documents,
};

const SYSTEM: &str = "operatingSystem: {ubuntu: {}}";

/// Creates a ControlPlane `c` whose Service points to the test's own API server.
fn tenant(namespace: &str) -> (Team, Operator) {
    let team = Team::new(namespace);
    Operator::install(&team, true);
    team.create("ControlPlane/c", "spec: {version: 1.34.3}");
    team.patch("ControlPlane/c/status", "status: {version: v1.34.3, kubeconfigSecret: c-kubeconfig}");
    let service =
        team.create("Service/c", "metadata: {labels: {matryoshka.onmetal.de/app: c}}, spec: {ports: [{port: 6443}]}");
    shell(&format!("ip address add {} dev lo", service["spec"]["clusterIP"]));
    let files = [("ca.crt", "ca.crt"), ("tls.crt", "admin.crt"), ("tls.key", "admin.key")];
    let files: Value =
        files.map(|(key, file)| (key, fs::read_to_string(host_file(file)).unwrap())).into_iter().collect();
    team.create("Secret/c-operator", &format!("stringData: {files}"));
    let operator = Operator::run(&team, &["--namespace", namespace, "--controllers=nodedeployment"]).ready();
    (team, operator)
}

fn config(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["providerSpec"]["value"]
}

#[test]
fn a_pool_waits_for_machine_controller_and_then_reconciles_its_machine_deployment() {
    let ((team, mut operator), inside) = (tenant("clouds"), Team { namespace: "kube-system".into() });
    let (pool, copy) = ("NodeDeployment/a", "MachineDeployment/a");
    let template = format!("template: {{cloud: {{hetzner: {{type: t}}}}, {SYSTEM}}}");
    team.create(
        pool,
        &format!("spec: {{clusterName: c, replicas: 2, credentialsSecret: {{name: cloud}}, {template}}}"),
    );
    team.await_reason(pool, "SecretMissing");
    team.create("Secret/cloud", "stringData: {unrelated: x}");
    assert_contains(&team.await_reason(pool, "KeyMissing"), "none of the keys token");
    team.patch("Secret/cloud", "stringData: {token: \"one\\n\"}");
    assert_contains(&team.await_reason(pool, "ControllerMissing"), "Install Kubermatic's machine-controller");

    declare_kind("cluster.k8s.io/v1alpha1", "MachineDeployment");
    assert_contains(&team.await_reason(pool, "RollingOut"), "waiting for machine-controller");
    assert_eq!(inside.get("Secret/a-cloud-credentials")["data"], json!({"token": "b25l"}));
    let counts = "replicas: 3, updatedReplicas: 1, readyReplicas: 3, availableReplicas: 2, unavailableReplicas: 1";
    inside.patch(&format!("{copy}/status"), &format!("status: {{observedGeneration: 1, {counts}}}"));
    team.await_reason(pool, "Ready");
    let status = team.get(pool)["status"].take();
    assert!(yaml(&format!("{{{counts}}}")).as_object().unwrap().iter().all(|(name, count)| status[name] == *count));

    // No machine is replaced by machine-controller's defaults, by new credentials or by an operator restart.
    let before =
        inside.patch(copy, "spec: {template: {spec: {providerSpec: {value: {cloudProviderSpec: {image: i}}}}}}");
    team.patch("Secret/cloud", "stringData: {token: two}");
    inside.until("Secret/a-cloud-credentials", |secret| secret["data"]["token"] == "dHdv");
    operator.assert_settled(&team, pool);
    assert_eq!(inside.get(copy)["metadata"]["resourceVersion"], before["metadata"]["resourceVersion"]);
    team.kubectl("scale nodedeployment a --replicas 5");
    assert_eq!(
        inside.until(copy, |found| found["spec"]["replicas"] == 5)["spec"]["template"],
        before["spec"]["template"]
    );
    inside.patch(copy, "spec: {replicas: 1, paused: true}");
    inside.until(copy, |found| found["spec"]["replicas"] == 5 && found["spec"]["paused"] != true);
    team.patch(pool, "spec: {minReplicas: 1, maxReplicas: 4}");
    inside.until(copy, |found| found["spec"]["replicas"] == 4);
    inside.patch(copy, "spec: {replicas: 2}");
    team.until(pool, |found| condition(found, "FieldsIgnored").to_string().contains("autoscaler has chosen 2"));

    team.patch(pool, "spec: {template: {versions: {kubelet: 1.30.1}}}");
    assert_contains(&team.await_reason(pool, "VersionRefused"), "spec.template.versions.kubelet: v1.30.1 doesn't fit");
    assert_eq!(inside.get(copy)["spec"]["template"], before["spec"]["template"]);

    inside.patch(copy, "metadata: {finalizers: [machines.test/busy]}");
    team.delete(pool);
    team.await_reason(pool, "Deleting");
    assert!(inside.get("Secret/a-cloud-credentials").is_object());
    inside.patch(copy, "metadata: {finalizers: []}");
    team.await_gone(pool);
    assert_eq!(inside.get(copy), Value::Null);
    inside.await_gone("Secret/a-cloud-credentials");

    inside.create("MachineDeployment/theirs", "spec: {replicas: 7}");
    team.create("NodeDeployment/theirs", &format!("spec: {{clusterName: c, {template}}}"));
    team.create("NodeDeployment/kept", &format!("spec: {{clusterName: c, deletionPolicy: Retain, {template}}}"));
    team.await_reason("NodeDeployment/theirs", "NotOwned");
    inside.until("MachineDeployment/kept", Value::is_object);
    team.kubectl("delete nodedeployments theirs kept");
    assert_eq!(inside.names("MachineDeployment"), ["kept", "theirs"]);

    check_every_cloud(&team, &inside);
}

/// Checks each cloud's MachineDeployment. Each spec goes through `matryoshka convert` first.
fn check_every_cloud(team: &Team, inside: &Team) {
    let cases = yaml(include_str!("clouds.yaml"));
    assert_eq!(cases.as_object().unwrap().len(), 12);
    for (cloud, case) in cases.as_object().unwrap() {
        let render = |name: &str, case: &Value, mut more: Value| {
            let template = json!({"cloud": {cloud: case["node"]}, "operatingSystem": {"ubuntu": {}}});
            let file = host_file(&format!("{name}.json"));
            fs::write(&file, json!({"name": name, "spec": {"template": template}}).to_string()).unwrap();
            let converted = yaml(&team.matryoshka(&format!("convert --cluster-name c -f {file}")).unwrap());
            (more["template"], more["clusterName"]) = (converted["spec"]["template"].clone(), "c".into());
            more["datacenter"] = json!({cloud: case["datacenter"]});
            team.create(&format!("NodeDeployment/{name}"), &format!("spec: {more}"));
            let pool = team.until(&format!("NodeDeployment/{name}"), |pool| condition(pool, "Ready").is_object());
            assert_eq!(condition(&pool, "FieldsIgnored"), &Value::Null);
            assert_eq!(condition(&pool, "Stalled"), &Value::Null);
            config(&inside.get(&format!("MachineDeployment/{name}"))).clone()
        };
        let least = render(&format!("{cloud}-least"), &case["least"], json!({}));
        assert_eq!(least["cloudProviderSpec"], case["least"]["spec"], "{cloud}");

        let (expected, files) = with_credentials(cloud, case);
        team.create(&format!("Secret/{cloud}"), &format!("stringData: {files}"));
        let full = render(cloud, case, json!({"projectID": "p", "credentialsSecret": {"name": cloud}}));
        assert_eq!(full["cloudProvider"], case["provider"].as_str().unwrap_or(cloud));
        assert_eq!(full["cloudProviderSpec"], expected, "{cloud}");
    }
}

/// Returns the case's `cloudProviderSpec` with references to its credentials, and the data of their Secret.
fn with_credentials(cloud: &str, case: &Value) -> (Value, Value) {
    let (mut expected, mut files) = (case["spec"].clone(), json!({}));
    for path in case["credentials"].as_array().unwrap().iter().map(|path| path.as_str().unwrap()) {
        let key = path.rsplit('/').next().unwrap();
        let reference = json!({"namespace": "kube-system", "name": format!("{cloud}-cloud-credentials"), "key": key});
        path.split('/').fold(&mut expected, |parent, step| &mut parent[step])["secretKeyRef"] = reference;
        files[key] = "secret".into();
    }
    (expected, files)
}

#[test]
#[ignore = "needs MATRYOSHKA_UPSTREAM"]
fn rendered_provider_specs_have_the_shape_of_the_upstream_examples() {
    let examples = documents("machine-controller");
    for (cloud, case) in yaml(include_str!("clouds.yaml")).as_object().unwrap() {
        let provider = case["example"].as_str().or(case["provider"].as_str()).unwrap_or(cloud);
        let mut examples = examples.iter().map(|(_, example)| config(example));
        let example = examples
            .rfind(|it| it["cloudProvider"] == provider && it["cloudProviderSpec"]["datastoreCluster"].is_null());
        let (rendered, _) = with_credentials(cloud, case);
        let unshown = extra_keys(&rendered, &example.unwrap()["cloudProviderSpec"]);
        assert_eq!(json!(unshown), *case.get("unshown").unwrap_or(&json!([])), "{cloud}");
    }
}

/// Returns the rendered keys that the example lacks, and asserts that the shared keys have the same types.
fn extra_keys<'a>(rendered: &'a Value, example: &Value) -> BTreeSet<&'a str> {
    let mut keys = BTreeSet::new();
    for (key, value) in rendered.as_object().into_iter().flatten() {
        let theirs = &example[key];
        if theirs.is_null() {
            keys.insert(key.as_str());
        } else if value["secretKeyRef"].is_null() && theirs["secretKeyRef"].is_null() {
            let shape = |it: &Value| (it.is_object(), it.is_array(), it.is_boolean());
            assert!(shape(value) == shape(theirs) && (theirs.is_number() || !value.is_number()), "{key}");
            let is_users = ["tags", "labels"].contains(&key.as_str()) && value.is_object();
            let (inner, theirs) = (value.get(0).unwrap_or(value), theirs.get(0).unwrap_or(theirs));
            keys.extend(extra_keys(inner, theirs).into_iter().filter(|_| !is_users));
        }
    }
    keys
}

#[test]
fn two_providers_or_none_are_refused_at_apply() {
    let team = Team::new("cloud-schema");
    let create = |template: &str| {
        team.try_create("NodeDeployment/a", &format!("spec: {{clusterName: c, template: {{{template}}}}}"))
    };
    for (template, words) in [
        (format!("cloud: {{gcp: {{}}, vsphere: {{}}}}, {SYSTEM}"), "spec.template.cloud: Invalid value"),
        (format!("cloud: {{gcp: {{}}, hosts: {{}}}}, {SYSTEM}"), "give exactly one of alibaba, anexia"),
        (format!("cloud: {{}}, {SYSTEM}"), "spec.template.cloud: Invalid value"),
        (SYSTEM.into(), "spec.template.cloud: Required value"),
        ("cloud: {gcp: {}}".into(), "spec.template.operatingSystem: Invalid value"),
        ("cloud: {gcp: {}}, operatingSystem: {rhel: {}, ubuntu: {}}".into(), "give exactly one of amzn2"),
        (format!("cloud: {{hetzner: {{}}}}, {SYSTEM}"), "spec.template.cloud.hetzner.type: Required value"),
    ] {
        assert_contains(&create(&template).unwrap_err(), words);
    }
    create("cloud: {gcp: {tags: null}, aws: null}, operatingSystem: {ubuntu: {}, rhel: null}, taints: null").unwrap();
    let change = |fields| team.try_patch("NodeDeployment/a", fields).unwrap_err();
    assert_contains(&change("spec: {clusterName: other}"), "can't change");
    assert_contains(
        &change("spec: {template: {cloud: {gcp: null, hosts: {}}}}"),
        "can't change between hosts and a cloud",
    );
}
