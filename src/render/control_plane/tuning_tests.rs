//! Tests that the user's flags and configuration get from a ControlPlane into the commands of its pods.

use serde_json::{Value, json};

use super::{
    Plan,
    tests::{SETTINGS, assigned, resource},
};
use crate::{
    api::{matryoshka::ControlPlane, problem::Problem},
    render::{
        component::{self, Component},
        inputs::Inputs,
    },
};

fn at(minor: u32, spec: &str) -> ControlPlane {
    let mut resource = resource(spec);
    resource.spec.version = format!("1.{minor}.0");
    resource
}

fn pod_template(component: Result<impl Component, Problem>) -> Value {
    let plan = component::Plan::new(&component.unwrap(), &SETTINGS).unwrap();
    let keys =
        ["tls.crt", "tls.key", "ca.crt", "kubeconfig", "encryption.yaml", crate::render::credentials::TRUSTED_FILE];
    let sources = plan.sources().into_iter().map(|source| (source, keys.map(|key| (key.into(), [0; 32])).into()));
    json!(plan.render(&Inputs(sources.collect())).unwrap().spec.unwrap().template)
}

/// Returns the pod templates of the API server, the controller manager and the scheduler.
fn pod_templates(resource: &ControlPlane) -> [Value; 3] {
    let plan = Plan::new(resource, None, &SETTINGS).unwrap();
    let endpoint = plan.endpoint(&assigned()).unwrap();
    let release = plan.wanted_pods();
    [
        pod_template(plan.api_server(&endpoint, &release)),
        pod_template(plan.controller_manager(&release)),
        pod_template(plan.scheduler(&release)),
    ]
}

fn flag<'a>(pod: &'a Value, name: &str) -> Vec<&'a str> {
    let command = pod["spec"]["containers"][0]["command"].as_array().unwrap();
    command.iter().filter_map(|argument| argument.as_str()?.strip_prefix(&format!("--{name}="))).collect()
}

fn file(pod: &Value, flag: &str) -> Value {
    let text = pod["metadata"]["annotations"][format!("matryoshka.onmetal.de/{flag}")].as_str();
    serde_json::from_str(text.unwrap()).unwrap()
}

fn provider(issuer: &str) -> String {
    format!("{{issuer: {{audiences: [a], {issuer}}}, claimMappings: {{username: {{expression: a}}}}}}")
}

#[test]
fn the_controllers_that_joining_needs_stay_on() {
    let [_, manager, _] = pod_templates(&resource("controllerManager: {extraArgs: ['--controllers=*,-ttl']}"));
    assert_eq!(flag(&manager, "controllers"), ["*,-ttl,bootstrapsigner,tokencleaner"]);
}

#[test]
fn the_api_server_publishes_the_endpoint() {
    for (expose, authority) in [
        ("type: NodePort, host: api.shop.test, nodePort: 31443", "api.shop.test:31443"),
        ("type: SharedGateway", "a.team.gw.test:8443"),
        ("host: 'fd00::1', port: 443", "[fd00::1]:443"),
    ] {
        let [server, ..] = pod_templates(&resource(&format!("expose: {{{expose}}}")));
        assert_eq!(flag(&server, "service-account-jwks-uri"), [format!("https://{authority}/openid/v1/jwks")]);
        assert_eq!(flag(&server, "external-hostname"), [authority]);
    }
    let [server, ..] = pod_templates(&resource("apiServer: {extraArgs: [--external-hostname=own.test]}"));
    assert!(flag(&server, "service-account-jwks-uri").is_empty());
}

#[test]
fn the_schedulers_configuration_reaches_its_pod() {
    let [.., scheduler] = pod_templates(&resource("scheduler: {configuration: {parallelism: 3}}"));
    let file = file(&scheduler, "config");
    assert_eq!(file["parallelism"], 3);
    assert_eq!(file["clientConnection"]["kubeconfig"], flag(&scheduler, "kubeconfig")[0]);
}

/// The spec is hashed, so a new field that is serialized when absent would restart every tenant's pods.
#[test]
fn the_fields_that_were_added_are_absent_unless_given() {
    let spec = json!(resource(&format!("scheduler: {{}}, authentication: {{jwt: [{}]}}", provider("url: a"))).spec);
    assert_eq!(spec["scheduler"], json!({"image": null, "overlay": null}));
    assert!(!spec.to_string().contains("egressSelectorType"));
}

#[test]
fn a_provider_in_the_cluster_is_reached_through_the_agents() {
    for (more, is_tunnelled) in [("", true), ("tunnel: {enabled: false}", false)] {
        let issuer = provider("url: 'https://dex.auth.svc:5556', egressSelectorType: cluster");
        let resource = resource(&format!("authentication: {{jwt: [{issuer}]}}, {more}"));
        let written = file(&pod_templates(&resource)[0], "authentication-config");
        assert_eq!(written["jwt"][0]["issuer"]["egressSelectorType"], json!(is_tunnelled.then_some("cluster")));
        let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
        let inside = plan.tenant_objects(&plan.endpoint(&assigned()).unwrap(), &plan.version, b"").unwrap();
        let grants = inside.iter().filter(|each| each.object["metadata"]["name"] == "matryoshka:agent-services");
        assert_eq!(grants.map(|each| each.is_wanted).collect::<Vec<_>>(), [is_tunnelled; 2]);
    }
}

#[test]
fn validation_checks_the_values_that_are_used() {
    let jwt = |issuers: &[&str]| {
        format!("authentication: {{jwt: [{}]}}", issuers.iter().map(|it| provider(it)).collect::<Vec<_>>().join(", "))
    };
    let own_issuer = "apiServer: {extraArgs: ['--service-account-issuer=https://own.test']}";
    let egress = jwt(&["url: 'https://a.test', egressSelectorType: cluster"]);
    let any_group = "audit: {policy: {rules: [{level: None, resources: [{group: '*'}]}]}}";
    let proxy = |fields: &str| format!("addons: {{kubeProxy: {{{fields}}}}}");
    let egress_field = Some("spec.authentication.jwt[0].issuer.egressSelectorType");
    for (minor, spec, refused) in [
        (34, format!("{own_issuer}, {}", jwt(&["url: 'https://kubernetes.default.svc.cluster.local'"])), None),
        (
            34,
            format!("{own_issuer}, {}", jwt(&["url: 'https://own.test'"])),
            Some("spec.authentication.jwt[0].issuer.url"),
        ),
        (34, jwt(&["url: 'https://a.test'", "url: 'https://b.test', discoveryURL: 'https://a.test'"]), None),
        (
            34,
            jwt(&["url: 'https://a.test', discoveryURL: 'https://a.test/'"]),
            Some("spec.authentication.jwt[0].issuer.discoveryURL"),
        ),
        (33, egress.clone(), egress_field),
        (34, format!("{egress}, apiServer: {{featureGates: {{AllBeta: false}}}}"), egress_field),
        (32, "apiServer: {featureGates: {AnonymousAuthConfigurableEndpoints: false}}".into(), None),
        (34, "apiServer: {extraArgs: [--feature-gates=AllBeta=false]}".into(), None),
        (34, "apiServer: {removeArgs: [authorization-mode]}".into(), None),
        (34, "etcd: {shared: {name: s}}, apiServer: {extraArgs: [--etcd-compaction-interval=0]}".into(), None),
        (35, any_group.into(), Some("spec.audit.policy.rules[0].resources")),
        (36, any_group.into(), None),
        (30, proxy("mode: nftables"), Some("spec.addons.kubeProxy.mode")),
        (30, proxy("extraArgs: [--proxy-mode=nftables]"), Some("spec.addons.kubeProxy.extraArgs")),
        (30, proxy("mode: nftables, extraArgs: [--feature-gates=NFTablesProxyMode=true]"), None),
    ] {
        let problem = Plan::new(&at(minor, &spec), None, &SETTINGS).err();
        assert_eq!(problem.as_ref().and_then(|it| it.message.split(':').next()), refused, "{spec}: {problem:?}");
    }
}

#[test]
fn a_field_that_a_flag_overrides_is_reported_as_the_user_wrote_it() {
    for (spec, fields) in [
        ("apiServer: {extraArgs: [--service-account-issuer=a, --secure-port=1, --client-ca-file=/a]}", ""),
        ("apiServer: {extraArgs: [--service-cluster-ip-range=10.112.0.0/16]}", ""),
        ("apiServer: {extraArgs: [--service-cluster-ip-range=10.9.0.0/16]}", "spec.network.serviceCIDRs"),
        (
            "serviceAccountIssuers: [a], apiServer: {extraArgs: [--service-account-issuer=b]}",
            "spec.serviceAccountIssuers",
        ),
        (
            "serviceAccountIssuers: [a], controllerManager: {extraArgs: [--service-cluster-ip-range=10.9.0.0/16]}, \
             apiServer: {extraArgs: [--service-cluster-ip-range=10.9.0.0/16, --service-account-issuer=b]}",
            "spec.network.serviceCIDRsspec.serviceAccountIssuers",
        ),
        ("scheduler: {featureGates: {A: true}, extraArgs: [--feature-gates=A=false]}", "spec.scheduler.featureGates.A"),
        (
            "audit: {policy: {rules: [{level: None}]}}, apiServer: {extraArgs: [--audit-policy-file=/a]}",
            "spec.audit.policy",
        ),
        ("apiServer: {extraArgs: [--egress-selector-config-file=/a]}", "spec.tunnel"),
        ("apiServer: {extraArgs: [--advertise-address=192.0.2.1]}", "spec.apiServer.extraArgs"),
        ("addons: {kubeProxy: {mode: ipvs, extraArgs: [--proxy-mode=iptables]}}", "spec.addons.kubeProxy.mode"),
        ("addons: {kubeProxy: {extraArgs: [--config=/a]}}", "spec.addons.kubeProxy.extraArgs"),
    ] {
        let ignored = Plan::new(&resource(spec), None, &SETTINGS).unwrap().ignored;
        assert_eq!(ignored.iter().filter_map(|note| note.split(':').next()).collect::<String>(), fields, "{spec}");
    }
}

#[test]
fn readiness_expects_what_the_final_settings_lead_to() {
    for (spec, has_leases, creates_service_accounts) in [
        ("controllerManager: {extraArgs: ['--controllers=*,-ttl', --leader-elect=true]}", [true, true], true),
        ("controllerManager: {extraArgs: [--controllers=-serviceaccount-controller]}", [true, true], false),
        ("controllerManager: {extraArgs: [--controllers=job, --leader-elect=false]}", [false, true], false),
        ("scheduler: {configuration: {profiles: []}}", [true, true], true),
        ("scheduler: {configuration: {leaderElection: {resourceName: a}}}", [true, false], true),
        ("scheduler: {configuration: {leaderElection: {leaderElect: false}}}", [true, false], true),
        ("scheduler: {extraArgs: [--config=/a]}", [true, false], true),
    ] {
        let resource = resource(spec);
        let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
        assert_eq!(
            (plan.leases().map(|it| it.is_some()), plan.creates_service_accounts()),
            (has_leases, creates_service_accounts),
            "{spec}"
        );
    }
}
