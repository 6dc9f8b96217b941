mod files;
mod merging;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::matryoshka::{KubeAPIServer, KubeControllerManager, KubeScheduler},
    render::{Settings, inputs::Inputs},
    testing::yaml,
};

const API_SERVER: &str = "
version: 1.34.3
etcd: {servers: ['https://etcd:2379']}
authentication: {}
serviceAccount: {issuer: ours, keySecret: {name: sa}, signingKeySecret: {name: sa}}";
const CONTROLLER_MANAGER: &str = "{version: 1.34.3, generic: {kubeconfigSecret: {name: k}}, shared: {}}";
const TUNNEL: &str = "secureServing: {secret: {name: tls}}, sidecar: {tunnel: true}";
const SCHEDULER: &str = "{version: 1.34.3, componentConfig: {kubeconfigSecret: {name: k}}}";

/// The top-level fields of `changes` replace those of `base`.
fn plan<C: Component + DeserializeOwned>(name: &str, base: &str, changes: &str) -> Result<Plan, Problem> {
    plan_with_file::<C>(name, base, changes, "")
}

/// Every Secret or ConfigMap that a flag takes its configuration from has `file` under the key `other`.
fn plan_with_file<C: Component + DeserializeOwned>(
    name: &str,
    base: &str,
    changes: &str,
    file: &str,
) -> Result<Plan, Problem> {
    let mut spec: BTreeMap<String, Value> = yaml(base);
    spec.extend(yaml::<BTreeMap<String, Value>>(&format!("{{{changes}}}")));
    let component: C = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap();
    let files =
        configuration_sources(&component).into_iter().map(|source| (source, [("other".into(), file.into())].into()));
    Plan::with_files(
        &component,
        &Settings { helper_image: "helper".into(), ..Default::default() },
        &Inputs(files.collect()),
    )
}

/// Every source exists and has every key that these tests use. The source named `changed` has different contents.
fn render(plan: Plan, changed: &str) -> Value {
    let keys = ["tls.crt", "tls.key", "ca.crt", "kubeconfig", "token.csv", "other"];
    let digests = |byte| keys.map(|key| (key.to_string(), [byte; 32])).into();
    let sources = plan.sources().into_iter().map(|source| (source.clone(), digests((source.name() == changed).into())));
    json!(plan.render(&Inputs(sources.collect())).unwrap())
}

fn api_server(changes: &str) -> Value {
    render(plan::<KubeAPIServer>("a", API_SERVER, changes).unwrap(), "")
}

fn controller_manager(changes: &str) -> Value {
    render(plan::<KubeControllerManager>("a", CONTROLLER_MANAGER, changes).unwrap(), "")
}

fn scheduler(changes: &str) -> Value {
    render(plan::<KubeScheduler>("a", SCHEDULER, changes).unwrap(), "")
}

fn pod(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]
}

fn main(deployment: &Value) -> &Value {
    &pod(deployment)["containers"][0]
}

fn flag<'a>(deployment: &'a Value, name: &str) -> Vec<&'a str> {
    let command = main(deployment)["command"].as_array().unwrap();
    command.iter().filter_map(|argument| argument.as_str()?.strip_prefix(&format!("--{name}="))).collect()
}

#[test]
fn the_defaults_match_the_upstream_api() {
    let server = api_server("version: v1.22.4");
    let manager = controller_manager("");
    let scheduler = scheduler("");
    assert_eq!(main(&server)["image"], "registry.k8s.io/kube-apiserver:v1.22.4");
    assert_eq!(main(&server)["ports"], json!([{"name": "https", "containerPort": 443, "protocol": "TCP"}]));
    assert_eq!(server["spec"]["selector"], json!({"matchLabels": {"matryoshka.onmetal.de/app": "kubeapiserver-a"}}));
    for (deployment, name, value) in [
        (&server, "anonymous-auth", "false"),
        (&server, "service-cluster-ip-range", "100.64.0.0/24"),
        (&server, "authorization-mode", "Node,RBAC"),
        (&server, "allow-privileged", "false"),
        (&server, "service-account-signing-key-file", "/srv/kubernetes/service-account-skey/tls.key"),
        (&manager, "controllers", "*"),
        (&manager, "cluster-name", "kubernetes"),
        (&manager, "use-service-account-credentials", "true"),
        (&scheduler, "kubeconfig", "/srv/kubernetes/kubeconfig/kubeconfig"),
        (&scheduler, "leader-elect", "true"),
    ] {
        assert_eq!(flag(deployment, name), [value]);
    }
}

#[test]
fn switches_are_sorted_and_a_selector_names_its_key() {
    let server = api_server(
        "featureGates: {C: true, A: false, B: true}, runtimeConfig: {z/v1: true, api/alpha: false},
         serviceAccount: {issuer: i, keySecret: {name: s, key: tls.crt}, signingKeySecret: {name: s, key: other}}",
    );
    assert_eq!(flag(&server, "feature-gates"), ["A=false,B=true,C=true"]);
    assert_eq!(flag(&server, "runtime-config"), ["api/alpha=false,z/v1=true"]);
    assert_eq!(flag(&server, "service-account-key-file"), ["/srv/kubernetes/service-account-key/tls.crt"]);
    assert_eq!(flag(&server, "service-account-signing-key-file"), ["/srv/kubernetes/service-account-skey/other"]);
}

#[test]
fn a_repeated_flag_keeps_its_order_and_a_default_that_conflicts_is_dropped() {
    let server = api_server(
        "extraArgs: [--service-account-issuer=b, --service-account-issuer=a, --authorization-config=/a,
                     --oidc-issuer-url=u, '--disable-admission-plugins=LimitRanger']",
    );
    assert_eq!(flag(&server, "service-account-issuer"), ["b", "a", "ours"]);
    assert!(flag(&server, "authorization-mode").is_empty() && flag(&server, "authentication-config").is_empty());
    assert!(!flag(&server, "enable-admission-plugins")[0].contains("LimitRanger"));
}

#[test]
fn probes_sit_on_the_real_container_and_follow_the_final_flags() {
    for (deployment, action, target) in [
        (api_server(""), "httpGet", "443"),
        (api_server("port: 6443, extraArgs: [--secure-port=7443]"), "httpGet", "7443"),
        (api_server("version: 1.30.3, authentication: {anonymous: true}"), "httpGet", "/readyz"),
        (api_server("version: 1.31.4"), "exec", "--address=127.0.0.1:443"),
        (api_server("extraArgs: [--anonymous-auth=false]"), "exec", "--token-directory"),
        (api_server("extraArgs: ['--bind-address=fd00::1']"), "exec", "--address=[fd00::1]:443"),
        (controller_manager(""), "httpGet", "10257"),
        (controller_manager("extraArgs: [--authorization-always-allow-paths=/metrics]"), "tcpSocket", "10257"),
        (scheduler(""), "httpGet", "/readyz"),
        (scheduler("version: 1.30.3"), "httpGet", "/healthz"),
    ] {
        assert_eq!(pod(&deployment)["containers"].as_array().unwrap().len(), 1);
        let probe = main(&deployment)["readinessProbe"][action].to_string();
        assert!(probe.contains(target), "{target} in {probe}");
        assert!(main(&deployment)["livenessProbe"][action].is_object());
        let startup = &main(&deployment)["startupProbe"];
        assert_eq!(startup[action], main(&deployment)["livenessProbe"][action]);
        assert!(startup["periodSeconds"].as_i64().unwrap() * startup["failureThreshold"].as_i64().unwrap() >= 300);
        assert_eq!(pod(&deployment)["initContainers"].is_array(), action == "exec");
    }
}

#[test]
fn anonymous_requests_reach_the_health_paths_and_those_that_the_user_adds() {
    let server = api_server("authentication: {configuration: {anonymous: {conditions: [{path: /a}]}, jwt: []}}");
    let file = &server["spec"]["template"]["metadata"]["annotations"]["matryoshka.onmetal.de/authentication-config"];
    let file: Value = serde_json::from_str(file.as_str().unwrap()).unwrap();
    let paths = ["/healthz", "/livez", "/readyz", "/a"].map(|path| json!({"path": path}));
    assert_eq!((&file["anonymous"], &file["jwt"]), (&json!({"enabled": true, "conditions": paths}), &json!([])));
    assert!(flag(&server, "anonymous-auth").is_empty());
}

#[test]
fn an_empty_section_equals_an_absent_one() {
    let manager = controller_manager("serviceAccountController: {}, csrSigningController: {}");
    assert_eq!(manager, controller_manager(""));
}

#[test]
fn a_long_name_gives_valid_labels() {
    let name = format!("0.{}", "a".repeat(251));
    let deployment = render(plan::<KubeScheduler>(&name, SCHEDULER, "").unwrap(), "");
    let labels: BTreeMap<String, String> = serde_json::from_value(deployment["metadata"]["labels"].clone()).unwrap();
    names::check_labels("labels", &labels).unwrap();
}

/// Takes the fields from the schema, so that this test fails if a new field is not merged.
#[test]
fn every_overlay_field_changes_the_pod() {
    fn example(name: &str, schema: &Value) -> Value {
        match schema["type"].as_str().unwrap() {
            "boolean" => json!(true),
            "integer" => json!(7),
            "string" => json!("text"),
            "array" if name.ends_with("VolumeMounts") => {
                json!([{"name": names::volume("kubeconfig"), "mountPath": "/x"}])
            }
            "array" => json!([{"name": "x"}]),
            _ => json!({}),
        }
    }
    let crd = json!(<KubeScheduler as kube::CustomResourceExt>::crd().spec.versions[0].schema);
    let overlay = crd.pointer("/openAPIV3Schema/properties/spec/properties/overlay/properties/spec").unwrap();
    let fields = |schema: &Value| schema["properties"].as_object().unwrap().clone().into_iter();
    let of_pod = fields(overlay).filter(|(name, _)| name != "schedulerContainer");
    let of_container = fields(&overlay["properties"]["schedulerContainer"]);
    let specs: Vec<Value> = (of_pod.map(|(name, schema)| json!({&name: example(&name, &schema)})))
        .chain(of_container.map(|(name, schema)| json!({"schedulerContainer": {&name: example(&name, &schema)}})))
        .collect();
    assert_eq!(specs.len(), 37);
    for spec in specs {
        assert_ne!(pod(&scheduler(&format!("overlay: {{spec: {spec}}}"))), pod(&scheduler("")), "{spec}");
    }
}

#[test]
fn an_overlay_appends_or_replaces_and_leaves_sidecars_unchanged() {
    let deployment = scheduler(
        "overlay: {metadata: {labels: {a: b}}, spec: {securityContext: {runAsNonRoot: true},
           additionalVolumes: [{name: v, emptyDir: {}}], additionalContainers: [{name: side}],
           schedulerContainer: {imagePullPolicy: Never}}}",
    );
    assert_eq!(pod(&deployment)["securityContext"], json!({"runAsNonRoot": true}));
    assert_eq!(pod(&deployment)["volumes"].as_array().unwrap().len(), 2);
    assert_eq!(pod(&deployment)["containers"][1], json!({"name": "side"}));
    assert_eq!(deployment["metadata"]["labels"]["a"], "b");
    assert_eq!(deployment["spec"]["template"]["metadata"]["labels"]["a"], "b");
}

#[test]
fn the_checksum_follows_all_that_the_final_pod_reads() {
    let overlay = "overlay: {spec: {
        additionalVolumes: [{name: a, configMap: {name: map}}, {name: b, projected: {sources: [{secret: {name: part}}]}}],
        additionalInitContainers: [{name: c, envFrom: [{secretRef: {name: all}}]}],
        schedulerContainer: {additionalEnv: [{name: A, valueFrom: {secretKeyRef: {name: one, key: other}}}]}}}";
    let with = |changed| render(plan::<KubeScheduler>("a", SCHEDULER, overlay).unwrap(), changed);
    for changed in ["k", "map", "part", "all", "one"] {
        assert_ne!(with(changed), with(""), "{changed}");
    }
    assert_eq!(with("unrelated"), with(""));
}

#[test]
fn bad_input_names_its_field() {
    for (changes, field) in [
        ("advertiseAddress: lb.example", "spec.advertiseAddress"),
        ("serviceCIDRs: [10.0.0.0/16, 10.1.0.0/16]", "spec.serviceCIDRs"),
        ("serviceCIDRs: [10.0.0.0]", "spec.serviceCIDRs[0]"),
        ("featureGates: {'A=true,B': true}", "spec.featureGates"),
        ("secureServing: {secret: {name: ../x}}", "spec.secureServing.secret"),
        ("authentication: {tokenSecret: {name: a, key: ../x}}", "spec.authentication.tokenSecret"),
        ("version: 1.29.4, authentication: {configuration: {}}", "spec.authentication.configuration"),
        ("audit: {policy: {}}", "spec.audit.policy.rules"),
        ("selector: {}", "spec.selector"),
        ("overlay: {spec: {additionalContainers: [{name: kube-apiserver}]}}", "spec.overlay.spec"),
    ] {
        let problem = plan::<KubeAPIServer>("a", API_SERVER, changes).err().unwrap();
        assert!(problem.message.starts_with(&format!("{field}: ")), "{problem}");
    }
}

#[test]
fn a_field_without_effect_is_reported() {
    let changes = "removeArgs: [event-ttl, nothing], overlay: {metadata: {name: x}},
                   etcd: {servers: [a], keySecret: {name: a, key: b}}";
    let ignored = plan::<KubeAPIServer>("a", API_SERVER, changes).unwrap().ignored;
    let fields: Vec<_> = ignored.iter().map(|text| text.split_once(':').unwrap().0).collect();
    assert_eq!(fields, ["spec.removeArgs", "spec.overlay.metadata.name", "spec.etcd.keySecret.key"]);
}

#[test]
fn no_volume_keeps_a_node_from_being_scaled_down() {
    const ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    let listed = |deployment: Value| deployment["spec"]["template"]["metadata"]["annotations"][ANNOTATION].clone();
    let server = api_server(TUNNEL);
    let scratch: Vec<_> =
        pod(&server)["volumes"].as_array().unwrap().iter().filter_map(|volume| volume.get("emptyDir")).collect();
    assert_eq!(scratch, [&json!({"medium": "Memory"})]);
    assert_eq!(listed(server), Value::Null);

    let with = |metadata: &str| {
        let volumes = "[{name: a, emptyDir: {}}, {name: b, emptyDir: {}}]";
        listed(api_server(&format!(
            "version: 1.31.4, overlay: {{metadata: {{{metadata}}}, spec: {{additionalVolumes: {volumes}}}}}"
        )))
    };
    let helper = names::volume("helper");
    assert_eq!(with(""), format!("a,b,{helper}"));
    assert_eq!(with(&format!("annotations: {{{ANNOTATION}: b}}")), format!("b,{helper}"));
}
