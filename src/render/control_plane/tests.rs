use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::matryoshka::RESTORE_ANNOTATION,
    lifecycle::RouteKind,
    pki,
    render::{
        credentials::{DesiredSecret, ExistingSecret},
        gateway::Gateway,
    },
    testing::{seeded, yaml},
    util::files::secret_files,
};

pub(super) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    helper_image: "platform.example/matryoshka:1".into(),
    image_registry: None,
    backup_store: None,
    gateway: Some(Gateway { domain: "gw.test".into(), port: 8443, ..Default::default() }),
});

pub(super) fn resource(spec: &str) -> ControlPlane {
    yaml(&format!("{{metadata: {{name: a, namespace: team}}, spec: {{version: 1.34.3, {spec}}}}}"))
}

pub(super) fn assigned() -> ServiceAddresses {
    let cluster_ips = vec!["10.96.0.7".parse().unwrap(), "fd00:96::7".parse().unwrap()];
    ServiceAddresses { cluster_ips, port: Some(6443), node_port: Some(30_001), load_balancer: Vec::new() }
}

#[test]
fn the_endpoint_and_the_advertised_address_follow_the_exposure() {
    let ipv6 = "network: {serviceCIDRs: ['fd00:112::/108']}";
    for (spec, url, advertised) in [
        ("".into(), "https://a.team.svc:6443", "10.96.0.7:6443"),
        (ipv6.into(), "https://a.team.svc:6443", "[fd00:96::7]:6443"),
        ("expose: {host: API.test, port: 443}".into(), "https://api.test:443", "192.0.0.64:6443"),
        ("expose: {type: NodePort, host: 192.0.2.7}".into(), "https://192.0.2.7:30001", "192.0.2.7:30001"),
        ("expose: {type: NodePort, host: 127.0.0.1}".into(), "https://127.0.0.1:30001", "192.0.0.64:6443"),
        ("expose: {advertiseAddress: 192.0.2.9}".into(), "https://192.0.2.9:6443", "192.0.2.9:6443"),
        ("expose: {host: 'fd00::1'}".into(), "https://[fd00::1]:6443", "192.0.0.64:6443"),
        (format!("{ipv6}, expose: {{host: 'fd00::1'}}"), "https://[fd00::1]:6443", "[fd00::1]:6443"),
        ("expose: {type: SharedGateway}".into(), "https://a.team.gw.test:8443", "192.0.0.64:6443"),
        (
            "expose: {type: Ingress, host: a.test, advertiseAddress: 192.0.2.9}".into(),
            "https://a.test:443",
            "192.0.0.64:6443",
        ),
        (
            format!("{ipv6}, expose: {{type: SharedGateway, host: B.test, port: 1}}"),
            "https://b.test:1",
            "[fd6d:6174:7279::1]:6443",
        ),
        ("expose: {host: a.test, advertiseAddress: 192.0.2.9}".to_string(), "https://a.test:6443", "192.0.2.9:6443"),
    ] {
        let resource = resource(&spec);
        let endpoint = Plan::new(&resource, None, &SETTINGS).unwrap().endpoint(&assigned()).unwrap();
        assert_eq!((endpoint.url().as_str(), endpoint.advertised.unwrap().to_string().as_str()), (url, advertised));
    }
}

#[test]
fn pods_go_through_their_agent_if_the_load_balancer_has_only_a_hostname() {
    let resource = resource("expose: {type: LoadBalancer}, tunnel: {enabled: false}");
    let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
    let endpoint_with = |address| {
        let load_balancer = crate::pki::AltName::parse(address).into_iter().collect();
        plan.endpoint(&ServiceAddresses { load_balancer, ..assigned() }).unwrap()
    };
    let advertised_and_sidecar = |endpoint: &Endpoint| {
        let has_sidecar = plan.api_server(endpoint, &plan.wanted_pods()).unwrap().spec.sidecar.is_some();
        (endpoint.advertised.unwrap().to_string(), has_sidecar)
    };
    assert_eq!(advertised_and_sidecar(&endpoint_with("192.0.2.7")), ("192.0.2.7:6443".into(), false));
    let mut endpoint = endpoint_with("lb.test");
    assert_eq!(advertised_and_sidecar(&endpoint), ("192.0.0.64:6443".into(), true));
    endpoint.retain_advertised("10.96.0.7".parse().ok());
    assert_eq!(advertised_and_sidecar(&endpoint), ("10.96.0.7:6443".into(), false));
}

#[test]
fn components_leave_a_dead_node_after_20_seconds_unless_the_user_tolerates_it() {
    for (tolerations, seconds) in [
        ("", json!([20, 20])),
        ("{key: pool, operator: Exists}", json!([null, 20, 20])),
        (
            "{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 90}",
            json!([90, 20]),
        ),
        ("{operator: Exists, effect: NoSchedule}", json!([null, 20, 20])),
        ("{operator: Exists}", json!([null])),
    ] {
        let resource = resource(&format!("pods: {{tolerations: [{tolerations}]}}"));
        let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
        let pod = json!(plan.scheduler(&plan.wanted_pods()).unwrap().spec)["overlay"]["spec"].take();
        let all: Vec<_> = pod["tolerations"].as_array().unwrap().iter().map(|it| &it["tolerationSeconds"]).collect();
        assert_eq!(json!(all), seconds, "{tolerations}");
    }
}

#[test]
fn replicas_prefer_different_nodes_and_unhealthy_pods_can_be_evicted() {
    let nodes = "nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {}}]}";
    for (spec, etcd_policy) in [
        (format!("pods: {{{nodes}}}"), Some("AlwaysAllow")),
        ("etcd: {managed: {storage: {ephemeral: true}}}".into(), None),
    ] {
        let resource = resource(&spec);
        let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
        let etcd = plan.etcd().unwrap();
        let etcd = crate::render::etcd::Plan::new(&etcd, &SETTINGS).unwrap();
        let scheduler = json!(plan.scheduler(&plan.wanted_pods()).unwrap().spec)["overlay"]["spec"].take();
        for pod in [json!(etcd.members(3, etcd.size).unwrap().pod()), scheduler] {
            let term = &pod["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][0];
            assert_eq!(term["podAffinityTerm"]["topologyKey"], "kubernetes.io/hostname");
            assert_eq!(pod["topologySpreadConstraints"].as_array().unwrap().len(), 1);
            assert_eq!(pod["affinity"]["nodeAffinity"].is_object(), spec.starts_with("pods"));
        }
        let budgets = plan.disruption_budgets().into_iter().chain([etcd.disruption_budget()]);
        let policies: Vec<_> = budgets.map(|budget| budget.spec.unwrap().unhealthy_pod_eviction_policy).collect();
        assert_eq!(json!(policies), json!(["AlwaysAllow", "AlwaysAllow", "AlwaysAllow", etcd_policy]));
    }
}

#[test]
fn a_shared_etcd_turns_off_list_from_cache_snapshot_unless_the_spec_sets_it() {
    let gates = |spec: &str| {
        let resource = resource(spec);
        let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
        let server = plan.api_server(&plan.endpoint(&assigned()).unwrap(), &plan.wanted_pods()).unwrap();
        json!(server.spec.component.feature_gates)
    };
    let shared = |gates| format!("etcd: {{shared: {{name: s}}}}, apiServer: {{featureGates: {{{gates}}}}}");
    assert_eq!(gates(""), json!({}));
    assert_eq!(gates(&shared("A: true")), json!({"A": true, "ListFromCacheSnapshot": false}));
    assert_eq!(gates(&shared("ListFromCacheSnapshot: true")), json!({"ListFromCacheSnapshot": true}));
}

#[test]
fn an_ingress_has_no_path_on_openshift() {
    let resource = resource("expose: {type: Ingress, host: a.test}");
    let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
    let kind = RouteKind::Ingress;
    let path = |is_openshift| {
        let path = plan.route(kind, &kind.resources()[0], is_openshift)["spec"]["rules"][0]["http"]["paths"][0].take();
        json!([path["path"], path["pathType"]])
    };
    assert_eq!([false, true].map(path), [json!(["/", "Prefix"]), json!([null, "ImplementationSpecific"])]);
}

#[test]
fn a_server_that_authorises_everyone_needs_no_anonymous_paths() {
    Plan::new(&resource("apiServer: {extraArgs: [--authorization-mode=AlwaysAllow]}"), None, &SETTINGS).unwrap();
}

#[test]
fn an_error_names_the_field_of_the_control_plane_spec() {
    let jwt = |mappings: &str, more: &str| {
        format!(
            "authentication: {{jwt: [{{issuer: {{url: 'https://a.test', audiences: [a]}}, claimMappings: {{{mappings}}}, {more}}}]}}"
        )
    };
    for (spec, start) in [
        ("sleep: {idleAfter: 5s}", "spec.sleep.idleAfter: must be from 10s"),
        ("etcd: {shared: {name: a/b}}", "spec.etcd.shared.name: "),
        ("etcd: {shared: {name: s}, managed: {}}", "spec.etcd: give one of"),
        (
            "etcd: {shared: {name: s}}, apiServer: {removeArgs: [etcd-compaction-interval]}",
            "spec.apiServer.extraArgs: the operator sets --etcd-comp",
        ),
        ("network: {serviceCIDRs: [10.0.0.0]}", "spec.network.serviceCIDRs[0]: "),
        ("network: {serviceCIDRs: [10.0.0.0/30]}", "spec.network.serviceCIDRs[0]: 10.0.0.0/30 must be from /12"),
        ("network: {podCIDRs: [10.0.0.0/16, 10.1.0.0/16]}", "spec.network.podCIDRs: give at most one"),
        ("network: {podCIDRs: [10.112.0.0/17]}", "spec.network.podCIDRs: 10.112.0.0/17 is within"),
        ("network: {serviceCIDRs: [10.0.0.0/16], podCIDRs: ['fd00::/56']}", "spec.network.podCIDRs: serviceCIDRs and"),
        ("network: {dnsDomain: 'a { b'}", "spec.network.dnsDomain: "),
        ("expose: {type: NodePort}", "spec.expose.host: is required"),
        ("expose: {host: 'https://a.test'}", "spec.expose.host: "),
        ("expose: {advertiseAddress: 169.254.0.1}", "spec.expose.advertiseAddress: "),
        ("expose: {type: SharedGateway, host: 192.0.2.7}", "spec.expose.host: must be a DNS name"),
        ("expose: {type: Ingress}", "spec.expose.host: must be a DNS name"),
        ("expose: {type: TLSRoute, host: a.test}", "spec.expose.parentRefs: is required"),
        ("expose: {dropHosts: ['https://a.test']}", "spec.expose.dropHosts[0]: "),
        ("apiServer: {extraArgs: [--secure-port=7443]}", "spec.apiServer.extraArgs: with a sidecar"),
        ("etcd: {managed: {replicas: 2}}", "spec.etcd.managed.replicas: "),
        ("etcd: {managed: {storage: {size: 8G0}}}", "spec.etcd.managed.storage.size: "),
        ("scheduler: {extraArgs: [v]}", "spec.scheduler.extraArgs"),
        ("addons: {kubeProxy: {extraArgs: [v]}}", "spec.addons.kubeProxy.extraArgs"),
        ("pki: {leafDuration: 1m}", "spec.pki.leafDuration: "),
        ("rotation: {tokenOverlap: 9000h}", "spec.rotation.tokenOverlap: "),
        (
            "encryption: {enabled: true}, apiServer: {extraArgs: [--encryption-provider-config=a]}",
            "spec.apiServer.extraArgs: ",
        ),
        (
            "authentication: {oidc: {issuerURL: 'https://a.test?b', clientID: a}}",
            "spec.authentication.oidc.issuerURL: ",
        ),
        (
            "authentication: {oidc: {issuerURL: 'https://kubernetes.default.svc.cluster.local', clientID: a}}",
            "spec.authentication.oidc.issuerURL: must differ",
        ),
        ("authentication: {oidc: {issuerURL: 'https://a.test', clientID: ''}}", "spec.authentication.oidc.clientID: "),
        (
            "authentication: {oidc: {issuerURL: 'https://a.test', clientID: a, certificateAuthority: LS0t}}",
            "spec.authentication.oidc.certificateAuthority: ",
        ),
        (
            "authentication: {oidc: {issuerURL: 'https://a.test', clientID: a, groupsClaim: ''}}",
            "spec.authentication.oidc.groupsClaim: ",
        ),
        (
            "authentication: {oidc: {issuerURL: 'https://a.test', clientID: a}}, apiServer: {extraArgs: [--oidc-client-id=b]}",
            "spec.authentication: can't be combined",
        ),
        (&jwt("username: {claim: sub}", ""), "spec.authentication.jwt[0].claimMappings.username.prefix: "),
        (&jwt("username: {claim: sub, expression: a}", ""), "spec.authentication.jwt[0].claimMappings.username: "),
        (
            &jwt("username: {expression: a}, extra: [{key: a.k8s.io/b, valueExpression: a}]", ""),
            "spec.authentication.jwt[0].claimMappings.extra[0].key: ",
        ),
        (
            &jwt("username: {expression: a}", "claimValidationRules: [{claim: a, message: b}]"),
            "spec.authentication.jwt[0].claimValidationRules[0]: ",
        ),
        (
            "authentication: {oidc: {issuerURL: 'https://a.test', clientID: a, usernamePrefix: 'system:'}}",
            "spec.authentication.oidc.usernamePrefix: ",
        ),
        (
            "audit: {policy: {rules: [{level: None, resources: [{resources: [Secret]}]}]}}",
            "spec.audit.policy.rules[0].resources: give plurals",
        ),
        ("audit: {policy: {rules: []}}", "spec.audit.policy.rules: "),
        (
            "audit: {policy: {rules: [{level: None}, {level: None, nonResourceURLs: [/a*b]}]}}",
            "spec.audit.policy.rules[1].nonResourceURLs: ",
        ),
        (
            "audit: {policy: {rules: [{level: None, nonResourceURLs: [/a], namespaces: [b]}]}}",
            "spec.audit.policy.rules[0].nonResourceURLs: ",
        ),
        (
            "audit: {policy: {rules: [{level: None, resources: [{group: apps/v1}]}]}}",
            "spec.audit.policy.rules[0].resources: ",
        ),
        (
            "audit: {webhook: {url: 'http://a.test', tokenSecret: {name: a}}}",
            "spec.audit.webhook.url: must be an https URL",
        ),
        ("audit: {webhook: {url: 'https://a.test', tokenSecret: {name: ../a}}}", "spec.audit.webhook.tokenSecret: "),
    ] {
        let resource = resource(spec);
        let planned =
            Plan::new(&resource, None, &SETTINGS).and_then(|plan| plan.credentials(&plan.endpoint(&assigned())?));
        let message = planned.unwrap_err().message;
        assert!(message.starts_with(start), "{spec}: {message}");
    }
}

#[test]
fn the_image_registry_applies_to_every_image() {
    let resource = resource("imageRegistry: mirror.example/k8s/");
    let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
    let endpoint = plan.endpoint(&assigned()).unwrap();
    let pods = plan.wanted_pods();
    let tenant_objects = plan.tenant_objects(&endpoint, &plan.version, b"").unwrap();
    let all = json!([
        plan.etcd(),
        plan.api_server(&endpoint, &pods).unwrap(),
        plan.controller_manager(&pods).unwrap(),
        plan.scheduler(&pods).unwrap(),
        tenant_objects.into_iter().map(|each| each.object).collect::<Value>(),
    ]);
    let text = all.to_string();
    assert_eq!(text.matches("\"image\":\"mirror.example/k8s/").count(), 7, "{text}");
    assert!(!text.contains("registry.k8s.io") && !text.contains("quay.io"));
}

#[test]
fn an_api_server_lists_enough_etcd_members_to_reach_any_quorum() {
    for (replicas, members) in [(1, 0), (3, 2), (5, 3)] {
        let resource = resource(&format!("etcd: {{managed: {{replicas: {replicas}}}}}"));
        let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
        let server = plan.api_server(&plan.endpoint(&assigned()).unwrap(), &plan.wanted_pods()).unwrap();
        let members = (0..members).map(|ordinal| format!("https://a-etcd-{ordinal}.a-etcd-peers:2379"));
        assert_eq!(server.spec.etcd.servers, [vec!["https://a-etcd:2379".to_string()], members.collect()].concat());
    }
}

#[test]
fn a_record_in_the_first_format_can_be_read() {
    let stored = r#"{"clusterName": "c", "serviceCIDRs": ["10.9.0.0/16"], "podCIDRs": ["10.8.0.0/16"], "dnsDomain": "d.test",
        "caSecret": "c-ca", "externalPrefix": null, "version": "v1.34.3", "nodePort": 30001}"#;
    let record = Record::read("a-record", &[("record.json".into(), stored.into())].into()).unwrap();
    assert_eq!(Plan::new(&resource(""), Some(&record), &SETTINGS).unwrap().record, record);
}

/// If this fails, raise `TEMPLATE_HASH_PREFIX`. Otherwise the release would restart the pods of every held tenant.
#[test]
fn the_template_hash_is_that_of_earlier_releases_and_ignores_sleep() {
    let resource = resource("");
    let mut plan = Plan::new(&resource, None, &SETTINGS).unwrap();
    let endpoint = plan.endpoint(&assigned()).unwrap();
    let spec = json!({"version": "1.34.3", "replicas": 1, "backup": {}, "fieldOfALaterRelease": true});
    assert_eq!(plan.template_hash(&spec, &endpoint, None), "1:67a5efccf2ec903c");
    plan.workloads.runs_api_servers = false;
    assert_eq!(plan.template_hash(&spec, &endpoint, None), "1:67a5efccf2ec903c");
}

#[test]
fn every_field_of_the_spec_is_in_the_template_hash_or_changes_no_pod() {
    let others =
        "backup className controlPlaneEndpoint encryption import recoveryPolicy restoreFrom rotation sleep suspend";
    let listed: BTreeSet<&str> = TEMPLATE_FIELDS.split(' ').chain(others.split(' ')).collect();
    let schema = json!(schemars::schema_for!(ControlPlaneSpec));
    assert_eq!(listed, schema["properties"].as_object().unwrap().keys().map(String::as_str).collect());
}

#[test]
fn a_control_plane_that_is_restored_from_a_backup_does_not_run_old_requests_again() {
    let mut source = Plan::new(&resource(""), None, &SETTINGS).unwrap().record;
    source.mark_value_handled(RESTORE_ANNOTATION, "old@once");
    let in_backup = Record::from_json("it", source.for_backup().to_json()).unwrap();
    let restored = restored_record(&resource(""), in_backup, "latest".into(), false, Timestamp::now());
    assert!(restored.has_handled_value(RESTORE_ANNOTATION, "old@once"));
}

#[test]
fn as_time_passes_every_leaf_is_renewed_and_every_root_key_is_kept() {
    let resource = resource("");
    let plan = Plan::new(&resource, None, &SETTINGS).unwrap();
    let wanted = plan.credentials(&plan.endpoint(&assigned()).unwrap()).unwrap();
    let stored = |desired: &[DesiredSecret]| -> BTreeMap<String, ExistingSecret> {
        desired
            .iter()
            .map(|each| {
                (each.secret.name_any(), ExistingSecret { files: secret_files(each.secret.clone()), is_ours: true })
            })
            .collect()
    };
    let start: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
    let (first, dates) = wanted.render(&BTreeMap::new(), start).unwrap();
    let secrets = |desired: &[DesiredSecret]| desired.iter().map(|each| each.secret.clone()).collect::<Vec<_>>();
    let early = dates.next_renewal - SignedDuration::from_secs(1);
    assert_eq!(secrets(&wanted.render(&stored(&first), early).unwrap().0), secrets(&first));

    // At the last of these times, the CAs have expired too.
    for now in [
        dates.next_renewal,
        dates.first_expiry + SignedDuration::from_hours(1),
        start + SignedDuration::from_hours(100_000),
    ] {
        let (later, dates) = wanted.render(&stored(&first), now).unwrap();
        assert!(dates.next_renewal > now);
        for ((name, before), after) in stored(&first).iter().zip(stored(&later).values()) {
            let keeps_key = ["a-ca", "a-encryption", "a-etcd", "a-proxy", "a-sa", "a-signer"].contains(&name.as_str());
            let key = if name == "a-encryption" { "encryption.yaml" } else { "tls.key" };
            assert_eq!(before.files[key] == after.files[key], keeps_key, "{name}");
            assert!(
                after.files.get("tls.crt").and_then(|file| pki::expiry(file)).is_none_or(|end| end > now),
                "{name}"
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_accepted_network_is_accepted_again_under_its_own_record(
        services in prop::collection::vec("10\\.[0-3]\\.0\\.[01]/(8|16|24)|fd00:[0-3]::/(64|108|112)|.{0,5}", 0..3),
        pods in prop::collection::vec("10\\.[0-3]\\.0\\.0/(8|16|24)|fd00:[0-3]::/(48|56)", 0..3),
    ) {
        let mut given = resource("");
        given.spec.network = serde_json::from_value(json!({"serviceCIDRs": services, "podCIDRs": pods})).unwrap();
        if let Ok(plan) = Plan::new(&given, None, &SETTINGS) {
            for again in [&given, &resource("")] {
                prop_assert_eq!(&Plan::new(again, Some(&plan.record), &SETTINGS).unwrap().record, &plan.record);
            }
            for (range, dns) in plan.network.services.iter().zip(plan.network.service_addresses(10)) {
                prop_assert!(range.contains(&dns));
            }
        }
    }
}

#[test]
fn a_webhook_is_dialled_directly_only_at_the_hosts_that_the_spec_names() {
    let direct_hosts = |spec: &str| Plan::new(&resource(spec), None, &SETTINGS).and_then(|plan| plan.direct_hosts());
    let own_flag = "apiServer: {extraArgs: [--authorization-webhook-config-file=/a]}";
    let own_proxy =
        "apiServer: {overlay: {spec: {apiServerContainer: {additionalEnv: [{name: https_proxy, value: a}]}}}}";
    for (spec, hosts) in [
        ("".into(), json!([])),
        (
            "audit: {webhook: {url: 'http://[fd00::1]/a'}}, tunnel: {directHosts: [a.test]}".into(),
            json!(["a.test", "[fd00::1]:80"]),
        ),
        ("tunnel: {enabled: false}".into(), Value::Null),
        ("apiServer: {overlay: {spec: {apiServerContainer: {additionalEnvFrom: []}}}}".into(), json!([])),
        (own_proxy.into(), Value::Null),
        (own_flag.into(), Value::Null),
        (
            format!("{own_flag}, tunnel: {{directHosts: ['a.test:8443', 10.0.0.0/8]}}"),
            json!(["a.test:8443", "10.0.0.0/8"]),
        ),
    ] {
        assert_eq!(json!(direct_hosts(&spec).unwrap()), hosts, "{spec}");
    }
    for host in ["https://a.test", "*.test", "$(A)", "a@b:1"] {
        let problem = direct_hosts(&format!("tunnel: {{directHosts: ['{host}']}}")).unwrap_err();
        assert!(problem.message.starts_with("spec.tunnel.directHosts[0]: "), "{host}");
    }
}
