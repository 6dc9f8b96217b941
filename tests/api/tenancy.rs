//! Tests the chart's isolation of tenants. The scenario `tenancy` tests the same with running pods.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use crate::harness::{Operator, Team, assert_contains, condition, eventually, shell, until};

fn install(team: &Team, values: &str) {
    shell(&format!(
        "helm template matryoshka charts/matryoshka --namespace {} --set 'crds.install=false,{values}' \
           --show-only templates/rbac.yaml --show-only templates/tenant-roles.yaml --show-only templates/admission-policy.yaml \
           | kubectl create --validate=false -f -",
        team.namespace
    ));
}

/// Returns a non-empty value of the schema's type.
fn sample(schema: &Value) -> Value {
    match schema["type"].as_str() {
        Some("boolean") => true.into(),
        Some("integer") => 1.into(),
        Some("array") => json!([sample(&schema["items"])]),
        Some("object") if schema["additionalProperties"].is_object() => json!({"a": "b"}),
        Some("object") if schema["properties"]["nameservers"].is_object() => json!({"nameservers": ["a"]}),
        Some("object") => {
            let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let telling = ["hostPath", "hostPort"].into_iter().filter(|name| schema["properties"][name].is_object());
            required.chain(telling).map(|name| (name, sample(&schema["properties"][name]))).collect()
        }
        _ => "a".into(),
    }
}

/// A field that is added to the overlays fails this test until somebody has decided whether tenants may set it.
#[test]
fn every_field_of_an_overlay_is_reserved_or_known_to_be_harmless() {
    let team = Team::new("reserved");
    install(&team, "watchNamespaces={reserved}");
    team.kubectl("create rolebinding tenant --clusterrole matryoshka:reserved:tenant --user tenant");
    let rule_against = |overlay: Value| {
        let spec = json!({"version": "1.34.3", "etcd": {"managed": {"overlay": {"spec": overlay}}}});
        let object = json!({"apiVersion": "matryoshka.onmetal.de/v1alpha1", "kind": "ControlPlane", "metadata": {"name": "a"}, "spec": spec});
        let answer = team.kubectl(&format!("create --as tenant --dry-run=server -f - <<<'{object}' 2>&1 || true"));
        match answer.split_once("the rule \"") {
            Some((_, rest)) => rest.split('"').next().unwrap().to_string(),
            None if answer.contains("/a created") => "none".into(),
            None => answer,
        }
    };
    until(|| rule_against(json!({"hostPID": true})), |rule| rule == "host");

    for (rule, fields) in [
        (
            "placement",
            r#""metadata": {"name": "a"}, "spec": {"version": "1.34.3", "pods": {"tolerations": [{"key": "a"}]}}"#,
        ),
        ("images", r#""metadata": {"name": "a"}, "spec": {"version": "1.34.3", "images": {"a": "b"}}"#),
        (
            "flags",
            r#""metadata": {"name": "a"}, "spec": {"version": "1.34.3", "scheduler": {"configuration": {"a": 1}}}"#,
        ),
        (
            "hold",
            r#""metadata": {"name": "a", "annotations": {"matryoshka.onmetal.de/hold": ""}}, "spec": {"version": "1.34.3"}"#,
        ),
    ] {
        let object = format!(r#"{{"apiVersion": "matryoshka.onmetal.de/v1alpha1", "kind": "ControlPlane", {fields}}}"#);
        let answer = team.kubectl(&format!("create --as tenant --dry-run=server -f - <<<'{object}' 2>&1 || true"));
        assert_contains(&answer, &format!("the rule \"{rule}\" reserves"));
    }

    let crd: Value =
        serde_json::from_str(&fs::read_to_string("charts/matryoshka/generated/etcds.json").unwrap()).unwrap();
    let pod = crd
        .pointer(
            "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/overlay/properties/spec/properties",
        )
        .unwrap();
    let mut verdicts = BTreeMap::<String, Vec<&str>>::new();
    for (name, schema) in pod.as_object().unwrap().iter().filter(|(name, _)| *name != "etcdContainer") {
        verdicts.entry(rule_against(json!({name: sample(schema)}))).or_default().push(name);
    }
    for (name, schema) in pod["etcdContainer"]["properties"].as_object().unwrap() {
        verdicts.entry(rule_against(json!({"etcdContainer": {name: sample(schema)}}))).or_default().push(name);
    }
    assert_eq!(
        verdicts.into_iter().map(|(rule, fields)| format!("{rule}: {}", fields.join(" "))).collect::<Vec<_>>(),
        [
            "flags: additionalEnv additionalEnvFrom",
            "host: additionalVolumes hostIPC hostNetwork hostPID additionalPorts additionalVolumeDevices",
            "images: additionalContainers additionalInitContainers additionalVolumeMounts",
            "network: dnsConfig dnsPolicy hostAliases",
            "none: additionalImagePullSecrets additionalReadinessGates affinity enableServiceLinks \
             hostname nodeSelector setHostnameAsFQDN subdomain topologySpreadConstraints imagePullPolicy resources",
            "placement: nodeName preemptionPolicy priority priorityClassName schedulerName tolerations",
            "privilege: runtimeClassName securityContext shareProcessNamespace securityContext",
            "service-account: automountServiceAccountToken serviceAccountName",
        ]
    );
}

#[test]
fn listed_namespaces_are_served_and_get_network_policies_with_no_other_permission() {
    let (team, second, third) = (Team::new("fenced"), Team::new("fenced-too"), Team::new("not-fenced"));
    install(&team, "watchNamespaces={fenced,fenced-too},networkPolicies.enabled=true");
    let rules = r#"--network-policy={"operator": {"podSelector": {}}, "egress": [{"ports": [{"port": 53}]}]}"#;
    let mut operator = Operator::run(&team, &["--namespaces=fenced,fenced-too", rules]).ready();
    team.create("ControlPlane/a", "spec: {version: 1.34.3}");
    second.create("Etcd/b", "spec: {}");
    third.create("Etcd/b", "spec: {}");
    let policies = |team: &Team| team.kubectl("get networkpolicies -o 'jsonpath={.items[*].metadata.name}'");
    until(|| [&team, &second].map(policies), |names| *names == ["a-etcd matryoshka-egress", "b matryoshka-egress"]);
    assert!(third.get("Etcd/b")["status"].is_null());

    // Several controllers apply this policy, and must not take it over from each other.
    team.await_reason("KubeAPIServer/a", "PodStarting");
    team.kubectl(r#"patch networkpolicy matryoshka-egress --type merge --patch '{"spec": {"egress": [{}]}}'"#);
    until(
        || team.kubectl("get networkpolicy matryoshka-egress -o 'jsonpath={.spec.egress[*].ports[*].port}'"),
        |ports| ports == "53",
    );
    operator.assert_settled(&team, "Etcd/a-etcd");
}

#[test]
fn a_ca_that_expires_soon_is_reported() {
    let (team, _operator) = crate::setup("ending");
    shell(
        "cd $(mktemp -d -p $HOST_DIRECTORY)
         at() { date -u -d \"$1\" +%Y%m%d%H%M%SZ; }
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=theirs -keyout key -out crt \
           -not_before $(at '-5 years') -not_after $(at '300 days') 2>/dev/null
         kubectl --namespace ending create secret tls theirs --cert crt --key key",
    );
    team.create("ControlPlane/a", "spec: {version: 1.34.3, pki: {caSecret: {name: theirs}}}");
    let warning = eventually(|| {
        let found = team.get("ControlPlane/a");
        condition(&found, "AuthorityExpiring")["message"].as_str().map(String::from).ok_or(found)
    });
    assert_contains(&warning, "The CA in Secret \"theirs\" expires at");
}

#[test]
fn by_default_only_a_control_planes_etcd_gets_a_policy_and_a_users_own_takes_its_place() {
    let team = Team::new("guarded");
    Operator::install(&team, true);
    let _operator =
        Operator::run(&team, &["--namespace=guarded", r#"--network-policy={"operator": {"podSelector": {}}}"#]).ready();
    team.kubectl("create -f - <<<'{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: c-etcd}, spec: {podSelector: {}}}'");
    team.create("Etcd/alone", "spec: {}");
    for (name, more) in [("a", ""), ("b", "apiServer: {overlay: {spec: {hostNetwork: true}}}"), ("c", "")] {
        team.create(&format!("ControlPlane/{name}"), &format!("spec: {{version: 1.34.3, {more}}}"));
    }
    ["alone", "a-etcd", "b-etcd", "c-etcd"]
        .iter()
        .for_each(|name| drop(team.await_reason(&format!("Etcd/{name}"), "StorageUnavailable")));
    let open_ports =
        "'.items[] | [.metadata.name, (.spec.ingress[]? | select(.from | not).ports[].port)] | join(\" \")'";
    assert_eq!(
        team.kubectl(&format!("get networkpolicies -o json | jq -r {open_ports}")).trim(),
        "a-etcd 2381\nb-etcd 2379 2381\nc-etcd"
    );
}
