//! The commands that need no cluster.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use k8s_openapi::ByteString;
use serde_json::{Value, json};

/// Runs the binary. Returns its standard output if it succeeds, and its standard error if it fails.
fn run(arguments: &str, input: &str) -> Result<String, String> {
    let mut child = Command::new(env!("CARGO_BIN_EXE_matryoshka"))
        .args(arguments.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn items(arguments: &str, input: &str) -> Vec<Value> {
    let list: Value = serde_json::from_str(&run(&format!("{arguments} -o json"), input).unwrap()).unwrap();
    list["items"].as_array().unwrap().clone()
}

fn resource(kind: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: matryoshka.onmetal.de/v1alpha1, kind: {kind}, metadata: {{name: a}}, spec: {{{spec}}}}}\n"
    )
}

fn secret(data: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: Secret, metadata: {{name: s}}, stringData: {{{data}}}}}\n")
}

fn kubeconfig(server: &str, user: &str) -> String {
    let spec = format!(
        "secretName: out, currentContext: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
         clusters: [{{name: c, cluster: {{server: '{server}'}}}}], users: [{{name: u, user: {{{user}}}}}]"
    );
    resource("Kubeconfig", &spec)
}

#[test]
fn rendering_the_example_again_with_its_secrets_gives_the_same_output() {
    let first = items("render -f examples/components", "");
    let count = |kind| first.iter().filter(|object| object["kind"] == kind).count();
    assert_eq!((count("Deployment"), count("Secret")), (3, 12));
    let earlier = json!({"apiVersion": "v1", "kind": "List", "items": first});
    assert_eq!(items("render -f examples/components -f -", &earlier.to_string()), first);
}

#[test]
fn a_control_plane_is_rendered_down_to_its_workloads() {
    let first = items("render -f examples", "");
    let count = |kind| first.iter().filter(|object| object["kind"] == kind).count();
    assert_eq!(
        ["Etcd", "StatefulSet", "KubeAPIServer", "Deployment", "PodDisruptionBudget"].map(count),
        [2, 2, 2, 6, 4]
    );
    assert!(
        first
            .iter()
            .any(|object| object["metadata"]["name"] == "demo-kubeconfig" && object["data"]["value"].is_string())
    );
    let earlier = json!({"apiVersion": "v1", "kind": "List", "items": first});
    assert_eq!(items("render -f examples -f -", &earlier.to_string()), first);
}

#[test]
fn a_dry_run_prints_a_manifest_that_renders() {
    let manifest = run("create a --dry-run -n team --expose nodeport --host fd00::1 --ephemeral", "").unwrap();
    let service = &items("render -f -", &manifest)[0];
    assert_eq!((&service["metadata"]["namespace"], &service["spec"]["type"]), (&json!("team"), &json!("NodePort")));
    let plain: Value = serde_json::from_str(&run("create a --dry-run -o json", "").unwrap()).unwrap();
    assert_eq!(plain["spec"], json!({"version": "1.37.4"}));
    assert!(run("create a --dry-run --version 1.29.4", "").unwrap_err().contains("must be 1.30 or later"));
}

#[test]
fn a_kubeconfig_embeds_its_secrets_as_text() {
    let user = "tokenSecret: {name: s}, username: 'yes', passwordSecret: {name: s}, as: 'a: b', asGroups: [g]";
    let input = secret(r#"token: "\ufeffabc\r\n", password: " p#: \n""#) + &kubeconfig("https://[fd00::1]:6443", user);
    let file: ByteString =
        serde_json::from_value(items("render -f -", &input)[0]["data"]["kubeconfig"].clone()).unwrap();
    let file: Value = serde_saphyr::from_slice(&file.0).unwrap();
    let expected = json!({"token": "abc", "username": "yes", "password": " p#: ", "as": "a: b", "as-groups": ["g"]});
    assert_eq!(file["users"][0]["user"], expected);
    assert_eq!(file["clusters"][0]["cluster"], json!({"server": "https://[fd00::1]:6443"}));
}

#[test]
fn invalid_input_fails_and_names_the_file_the_object_and_the_field() {
    let scheduler =
        |spec| resource("KubeScheduler", &format!("componentConfig: {{kubeconfigSecret: {{name: s}}}}, {spec}"));
    let token = "tokenSecret: {name: s}";
    for (input, words) in [
        (scheduler("version: 1.34.3, replica: 2"), "spec.replica: unknown field; did you mean replicas?"),
        (scheduler("version: 1.34"), "spec.version: must be a string"),
        (scheduler("version: '1.34'"), "spec.version: \"1.34\" must be a full"),
        (scheduler("replicas: 1"), "spec.version: is required"),
        (scheduler("version: 1.34.3, replicas: -1"), "spec.replicas: must be at least 0"),
        (scheduler("version: 1.34.3, overlay: {spec: {affinity: {x: 1}}}"), "spec.overlay.spec.affinity.x: unknown"),
        (scheduler("version: 1.34.3"), "spec.componentConfig.kubeconfigSecret: Secret \"s\" doesn't exist"),
        (scheduler("version: 1.34.3") + &secret("config: x"), "has no key \"kubeconfig\"; it has [\"config\"]"),
        (resource("KubeCertificate", "secretName: s") + &secret(""), "spec.secretName: Secret \"s\" belongs to"),
        (
            resource("KubeCertificate", "secretName: x, usages: [server]"),
            "spec.usages[0]: must be one of Server, Client",
        ),
        (resource("KubeAPIserver", ""), "kind: must be one of"),
        (kubeconfig("https://fd00::1:6443", ""), "spec.clusters[0].cluster.server: must be a URL"),
        (kubeconfig("https://a", token) + &secret(r#"token: "a\nb""#), "must be a single line"),
        (kubeconfig("https://a", token) + &secret("token: ' '"), "is empty"),
        (kubeconfig("https://a", "").replace("user: u", "user: v"), "spec.contexts[0].context.user: \"v\" is not"),
    ] {
        let error = run("render -f -", &input).unwrap_err();
        assert!(error.starts_with("error: standard input: Kube") && error.contains(" \"a\": "), "{error}");
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn crds_and_completions_are_printed() {
    assert_eq!(items("crds Kubeconfig", "")[0]["metadata"]["name"], "kubeconfigs.matryoshka.onmetal.de");
    assert!(run("crds pods", "").unwrap_err().contains("choose from"));
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&format!("completions {shell}"), "").unwrap().contains("leader-elect"));
    }
}

#[test]
fn a_kubermatic_node_deployment_converts_from_any_file_format() {
    let rhel =
        json!({"distUpgradeOnBoot": false, "rhelSubscriptionManagerPassword": "hunter2", "rhsmOfflineToken": ""});
    let template = json!({
        "cloud": {"aws": {"instanceType": "t3.small", "ami": "", "tags": null, "assignPublicIP": false}, "gcp": null},
        "operatingSystem": {"rhel": rhel},
        "labels": {"system/cluster": "c", "system/project": "p"},
    });
    let reply =
        json!({"id": "x", "name": "a", "status": {}, "spec": {"replicas": 2, "paused": null, "template": template}});
    let converted = items("convert -n team -f -", &reply.to_string());
    let spec = &converted[0]["spec"];
    assert_eq!(converted[0]["metadata"], json!({"name": "a", "namespace": "team"}));
    assert_eq!(json!([spec["clusterName"], spec["projectID"], spec["replicas"]]), json!(["c", "p", 2]));
    assert_eq!(spec["template"]["cloud"], json!({"aws": {"instanceType": "t3.small", "assignPublicIP": false}}));
    assert!(!spec.to_string().contains("hunter2"));
    for saved in
        [format!("\u{feff}{reply:#}\n").replace('\n', "\r\n"), format!("[{reply}]"), format!("---\n# a\n---\n{reply}")]
    {
        assert_eq!(items("convert -n team -f -", &saved), converted);
    }
    let text = reply.to_string();
    for (input, cause) in [
        (
            text.replace("instanceType", "instanceTyp"),
            "spec.template.cloud.aws.instanceTyp: unknown field; did you mean instanceType?",
        ),
        (text.replace(r#""gcp":null"#, r#""gcp":{}"#), "spec.template.cloud: give exactly one"),
        (text.replace("system/cluster", "other"), "give --cluster-name"),
        (format!("[{text},{text}]"), "appears twice"),
        (converted[0].to_string(), "this kind can't be converted"),
        ("[]".into(), "contains no node deployment"),
    ] {
        let error = run("convert -f -", &input).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_class_in_the_input_is_rendered_with_the_images_that_are_listed() {
    let plane = resource("ControlPlane", "version: 1.33.4, imageRegistry: mine.test, addons: {sites: {enabled: true}}");
    let all = items("render -f examples/platform/class.yaml -f - --image-registry m.test", &plane);
    let listed = run("images --version 1.33.4 --image-registry m.test", "").unwrap();
    let pods: Vec<_> = all.iter().filter_map(|object| object.pointer("/spec/template/spec")).collect();
    assert_eq!(pods.len(), 5);
    for pod in pods {
        assert_eq!(pod["priorityClassName"], "control-planes");
        for container in pod["containers"].as_array().unwrap() {
            assert!(listed.contains(&format!(" {}\n", container["image"].as_str().unwrap())), "{container}");
            assert!(container["resources"]["limits"].is_object(), "{container}");
        }
    }
    let typo = resource("ControlPlaneClass", "locked: [pods.toleration]");
    assert!(run("render -f -", &typo).unwrap_err().contains("did you mean pods.tolerations?"));
}
