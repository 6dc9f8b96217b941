use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{Team, assert_contains, request, shell, until, yaml},
    scheduler, setup,
};

fn installed(plural: &str) -> Value {
    let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.matryoshka.onmetal.de");
    request("GET", &path, "application/json", &Value::Null).unwrap()
}

#[test]
fn every_enum_value_round_trips_with_the_optional_fields_absent() {
    let (team, _operator) = setup("enums");
    let algorithms = ["ECDSA-P256", "ECDSA-P384", "RSA-2048", "RSA-3072", "RSA-4096"];
    let choices = algorithms.map(|name| format!("keyAlgorithm: {name}")).into_iter();
    for (index, choice) in choices.chain(["usages: [Server, Client]".into(), String::new()]).enumerate() {
        let (object, spec) = (format!("KubeCertificate/c{index}"), format!("{{secretName: c{index}, {choice}}}"));
        assert_eq!(team.create(&object, &format!("spec: {spec}"))["spec"], yaml(&spec));
        team.await_reason(&object, "Ready");
    }
    for (name, given, stored) in [("a", "", "ServiceAccount"), ("b", "controllerCredentials: Global", "Global")] {
        let object = format!("KubeControllerManager/{name}");
        let spec =
            format!("spec: {{version: 1.34.3, generic: {{kubeconfigSecret: {{name: k}}}}, shared: {{{given}}}}}");
        assert_eq!(team.create(&object, &spec)["spec"]["shared"]["controllerCredentials"], stored);
        team.await_reason(&object, "SecretMissing");
    }
    for (index, (type_, family, mode, policy)) in [
        ("ClusterIP", "IPv4", "iptables", "Retain"),
        ("NodePort", "IPv6", "nftables", "Delete"),
        ("LoadBalancer", "IPv6, IPv4", "ipvs", "Delete"),
    ]
    .into_iter()
    .enumerate()
    {
        let (object, spec) = (
            format!("ControlPlane/p{index}"),
            format!(
                "{{version: 1.34.3, replicas: 1, deletionPolicy: {policy}, addons: {{kubeProxy: {{mode: {mode}}}}},
              expose: {{type: {type_}, host: a.test, ipFamilies: [{family}]}}}}"
            ),
        );
        assert_eq!(team.create(&object, &format!("spec: {spec}"))["spec"], yaml(&spec));
        team.await_reason(&object, "StorageUnavailable");
    }
}

#[test]
fn admission_refuses_bad_input_and_names_the_field() {
    let team = Team::new("admission");
    for (kind, spec, words) in [
        ("KubeScheduler", scheduler("").replace("1.34.3", "latest"), "must be a full Kubernetes version"),
        ("KubeScheduler", scheduler("replicas: -1"), "spec.replicas"),
        ("KubeScheduler", scheduler("extraArgs: [--v, '4']"), "spec.extraArgs[1]"),
        ("KubeScheduler", scheduler("overlay: {spec: {tolerations: [{keys: a}]}}"), "tolerations[0].keys"),
        ("ControlPlane", "spec: {version: '1.34'}".into(), "must be a full Kubernetes version"),
        ("ControlPlane", "spec: {version: 1.34.3, sleep: {idleAfter: 1s}}".into(), "from 10s to 8760h"),
        ("ControlPlane", "spec: {version: 1.34.3, sleep: {idleAfter: 99999999999999999999h}}".into(), "idleAfter"),
        ("Etcd", "spec: {sharedWith: [team-*, '*-a']}".into(), "spec.sharedWith[1]"),
        ("ControlPlane", "spec: {version: 1.34.3, expose: {type: NodePort}}".into(), "spec.expose.host"),
        ("ControlPlane", "spec: {version: 1.34.3, etcd: {managed: {replicas: 2}}}".into(), "must be 1, 3 or 5"),
        ("KubeCertificate", "spec: {secretName: a, duration: 1y}".into(), "such as 8760h"),
        ("KubeCertificate", "spec: {secretName: a, issuerSecret: {name: a}}".into(), "must differ from secretName"),
    ] {
        assert_contains(&team.try_create(&format!("{kind}/a"), &spec).unwrap_err(), words);
    }
}

#[test]
fn a_name_that_fits_no_service_is_refused_and_the_longest_works() {
    let (team, _operator) = setup("service-names");
    for name in ["1st", "a.b", &"a".repeat(48)] {
        let refusal = team.try_create(&format!("ControlPlane/{name}"), "spec: {version: 1.34.3}").unwrap_err();
        assert_contains(&refusal, "start with a letter and use at most 47");
    }
    let name = "a".repeat(47);
    team.create(&format!("ControlPlane/{name}"), "spec: {version: 1.34.3}");
    // Once the API server is ready, the controller manager and the scheduler start too.
    until(|| (team.start_pods(), team.list("Pod").len()), |(_, pods)| *pods == 4);
}

/// A GitOps tool would show anything that the server drops or rewrites as permanent drift.
#[test]
fn the_crds_are_stored_as_they_are_written() {
    let plain = "walk(if type == \"number\" then . + 0 else . end) | del(.conversion, .names.listKind)";
    shell(&format!(
        "for file in $(find charts/matryoshka/generated -name '*.json'); do
           diff <(jq -S '.spec | {plain}' $file) <(kubectl get -f $file -o json | jq -S '.spec | {plain}') >&2
         done"
    ));
}

/// A dozen more kinds of the size of a component would still fit.
#[test]
fn there_is_room_under_the_size_limits() {
    let largest = fs::read_to_string("charts/matryoshka/generated/controlplanes.json").unwrap();
    assert!(largest.len() < 240 * 1024, "{}", largest.len());
    let release = shell(
        "chart=$(mktemp -d -p $HOST_DIRECTORY)/matryoshka
         cp -R charts/matryoshka $chart
         cd $chart/generated
         for n in $(seq 12); do sed \"s/kubeapiserver/kind$n&/g; s/KubeAPIServer/Kind$n/g\" kubeapiservers.json >kind$n.json; done
         helm install room $chart --dry-run=client -o json | gzip | base64 -w0 | wc -c",
    );
    assert!(release.trim().parse::<usize>().unwrap() < 1024 * 1024 * 3 / 4, "{release}");
}

/// Collects the places where `ours` rejects, drops or defaults something that `theirs` doesn't.
fn differences(ours: &Value, theirs: &Value, path: &str, found: &mut Vec<String>) {
    if ours.is_null() {
        return found.push(format!("{path}: missing"));
    }
    for keyword in ["type", "default", "x-kubernetes-int-or-string"] {
        if ours[keyword] != theirs[keyword] {
            found.push(format!("{path}: {keyword} is {}, not {}", ours[keyword], theirs[keyword]));
        }
    }
    for limit in ["minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "pattern", "enum"] {
        if !ours[limit].is_null() && ours[limit] != theirs[limit] && path != ".spec.version" {
            found.push(format!("{path}: a new {limit}"));
        }
    }
    let required = |schema: &Value| schema["required"].as_array().cloned().unwrap_or_default();
    let newly_required = required(ours).into_iter().filter(|name| !required(theirs).contains(name));
    found.extend(newly_required.map(|name| format!("{path}: {name} is newly required")));
    for (name, field) in theirs["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !path.is_empty() || ["spec", "status"].contains(&name.as_str()))
    {
        differences(&ours["properties"][name], field, &format!("{path}.{name}"), found);
    }
    for keyword in ["items", "additionalProperties"].into_iter().filter(|keyword| theirs[keyword].is_object()) {
        differences(&ours[keyword], &theirs[keyword], &format!("{path}[]"), found);
    }
}

#[test]
#[ignore = "needs MATRYOSHKA_UPSTREAM"]
fn our_schemas_are_supersets_of_the_upstream_ones() {
    let mut found = Vec::new();
    for plural in ["kubeapiservers", "kubecontrollermanagers", "kubeschedulers", "kubeconfigs"] {
        let theirs = yaml(
            &fs::read_to_string(crate::samples::upstream("matryoshka").join(format!("crds/{plural}.yaml"))).unwrap(),
        );
        let ours = installed(plural);
        let schema = |crd: &Value| crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone();
        differences(&schema(&ours), &schema(&theirs), "", &mut found);
        for name in ["kind", "plural", "singular", "listKind"] {
            assert_eq!(ours["spec"]["names"][name], theirs["spec"]["names"][name]);
        }
        assert_eq!(ours["spec"]["versions"][0]["subresources"]["status"], json!({}));
    }
    found.sort();
    found.dedup();
    assert!(found.is_empty(), "{}", found.join("\n"));
}
