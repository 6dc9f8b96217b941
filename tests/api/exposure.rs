//! Tests exposure by hostname: hostname claims, the real gateway, and routes for third-party proxies.

use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::{
    harness::{
        Operator, Process, Team, assert_contains, condition, eventually,
        network::{self, assert_echoes, client_hello, greet},
        shell, until,
    },
    setup,
};

const WAITING: &str = "StorageUnavailable";

/// The gateway runs in the test's namespace too.
fn with_gateway(namespace: &str, arguments: &[&str]) -> (Team, Operator, Process, SocketAddr) {
    let team = Team::new(namespace);
    Operator::install(&team, true);
    let flags = ["--namespace", namespace, "--gateway-domain=gw.test", "--gateway-namespace", namespace];
    let operator = Operator::run(&team, &flags).ready();
    let (gateway, address) = network::gateway(&team, &[&["--namespace", namespace], arguments].concat());
    (team, operator, gateway, address)
}

fn shared(host: &str) -> String {
    format!("spec: {{version: 1.34.3, expose: {{type: SharedGateway, host: {host}}}}}")
}

/// Creates a Service like the operator's, which a tenant could also forge, and starts a server behind it.
fn service(team: &Team, name: &str, hosts: &str, port: u16) {
    let metadata = format!(
        "{{labels: {{matryoshka.onmetal.de/gateway: 'true'}}, annotations: {{matryoshka.onmetal.de/hosts: '{hosts}'}}}}"
    );
    let service =
        team.create(&format!("Service/{name}"), &format!("metadata: {metadata}, spec: {{ports: [{{port: {port}}}]}}"));
    network::serve((service["spec"]["clusterIP"].as_str().unwrap().parse::<std::net::IpAddr>().unwrap(), port).into());
}

fn holders(team: &Team) -> Vec<String> {
    let claims = team.list("ConfigMap?labelSelector=matryoshka.onmetal.de/gateway");
    claims.iter().map(|claim| format!("{} {}", claim["data"]["host"], claim["data"]["name"]).replace('"', "")).collect()
}

#[test]
fn a_hostname_stays_with_its_first_holder_until_the_data_is_deleted() {
    let (team, operator, _gateway, _) = with_gateway("gw-claims", &[]);
    team.create("ControlPlane/a", &shared("API.test"));
    assert_contains(&team.await_reason("ControlPlane/a", "InvalidSpec"), "gatewayDomains");
    team.create(
        "ControlPlaneClass/gw-claims",
        "spec: {default: true, namespaces: [gw-claims], gatewayDomains: [api.test, new.test]}",
    );
    team.await_reason("ControlPlane/a", WAITING);
    for host in ["api.test", "c.gw-claims.gw.test", "b.other.gw.test"] {
        team.create("ControlPlane/b", &shared(host));
        assert_contains(&team.await_reason("ControlPlane/b", "HostTaken"), host);
        assert!(team.get("Service/b").is_null());
        team.delete("ControlPlane/b");
    }
    team.patch("ControlPlane/a", "spec: {expose: {host: new.test}}");
    team.until("ControlPlane/a", |found| found["status"]["formerHosts"] == json!(["api.test"]));
    assert_eq!(holders(&team), ["api.test a", "new.test a"]);
    team.patch("ControlPlane/a", "spec: {expose: {dropHosts: [api.test]}}");
    until(|| holders(&team), |holders| *holders == ["new.test a"]);

    team.kubectl("delete controlplane a --cascade=foreground");
    team.create("ControlPlane/b", &shared("new.test"));
    team.await_reason("ControlPlane/b", "HostTaken");
    team.matryoshka("delete a --purge --yes").unwrap();
    operator.reconcile(&team, "ControlPlane/b");
    team.await_reason("ControlPlane/b", WAITING);
    assert_eq!(holders(&team), ["new.test b"]);

    // A claim that exists stays, as after an upgrade from a release without `gatewayDomains`.
    team.patch("ControlPlaneClass/gw-claims", "spec: {gatewayDomains: null}");
    team.patch("ControlPlane/b", "spec: {replicas: 2}");
    team.await_reason("ControlPlane/b", WAITING);
}

#[test]
fn a_service_gets_no_hostname_that_it_does_not_own() {
    let (team, _operator, _gateway, address) = with_gateway("gw-routes", &[]);
    let leads_to = |name: &str| greet(address, &client_hello(name)).map(|(_, port)| port);
    service(&team, "a", "a.gw-routes.gw.test,b.gw-routes.gw.test,api.test,free.test", 7001);
    service(&team, "b", "b.gw-routes.gw.test,api.test", 7002);
    let claim = "metadata: {labels: {matryoshka.onmetal.de/gateway: 'true'}}, data: {namespace: gw-routes, name: b}";
    team.create("ConfigMap/host.api.test", claim);
    until(|| leads_to("api.test"), |port| *port == Some(7002));
    let names = ["A.gw-routes.gw.test", "b.gw-routes.gw.test", "free.test", "192.0.2.1"];
    assert_eq!(names.map(leads_to), [Some(7001), Some(7002), None, None]);
    team.delete("Service/b");
    until(|| leads_to("api.test"), Option::is_none);
}

#[test]
fn a_tenant_at_its_limit_does_not_block_others_and_open_connections_outlast_the_listener() {
    let (team, _operator, mut gateway, address) =
        with_gateway("gw-limits", &["--connections-per-tenant=2", "--shutdown-delay=0s", "--drain-timeout=10m"]);
    let open = |name: &str| greet(address, &client_hello(&format!("{name}.gw-limits.gw.test"))).ok_or("refused");
    service(&team, "a", "a.gw-limits.gw.test", 7001);
    service(&team, "b", "b.gw-limits.gw.test", 7002);
    let (first, second) = (eventually(|| open("a")), open("a").unwrap());
    assert!(open("a").is_err());
    assert_eq!(gateway.metric(r#"gateway_connections_total{outcome="over_limit"}"#), 1);
    let (mut other, _) = eventually(|| open("b"));
    drop(first);
    drop((eventually(|| open("a")), second));

    shell(&format!("kill -TERM {}", gateway.id()));
    until(|| TcpStream::connect(address).is_err(), |is_closed| *is_closed);
    assert_echoes(&mut other);
    drop(other);
    assert!(gateway.await_exit().success());
}

#[test]
fn a_route_follows_the_type_and_a_missing_proxy_changes_nothing() {
    const A: &str = "ControlPlane/a";
    let (team, _operator) = setup("routes");
    let get =
        |kind: &str| team.kubectl(&format!("get {kind} a --ignore-not-found -o json")).parse().unwrap_or(Value::Null);
    assert_contains(
        &team.try_create(A, "spec: {version: 1.34.3, expose: {type: Ingress}}").unwrap_err(),
        "spec.expose.host",
    );
    team.create(A, "spec: {version: 1.34.3, expose: {type: Ingress, host: a.test, annotations: {mine: 'x'}}}");
    team.await_reason(A, WAITING);
    let ingress = get("ingress");
    assert_eq!(ingress["metadata"]["annotations"]["mine"], "x");
    assert_eq!(ingress["spec"]["rules"][0]["host"], "a.test");

    team.patch(A, "spec: {expose: {type: SharedGateway}}");
    assert_contains(&team.await_reason(A, "InvalidSpec"), "the platform has no shared gateway");
    team.patch(A, "spec: {expose: {type: TLSRoute, host: b.test, parentRefs: [{name: g}]}}");
    assert_contains(&team.await_reason(A, "RouteRefused"), "install the Gateway API");
    assert_eq!(get("ingress"), ingress);

    // The CRD serves only the older API version.
    shell(
        "kubectl create -f - <<<'{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
           metadata: {name: tlsroutes.gateway.networking.k8s.io, annotations: {api-approved.kubernetes.io: unapproved}},
           spec: {group: gateway.networking.k8s.io, scope: Namespaced, names: {kind: TLSRoute, plural: tlsroutes},
             versions: [{name: v1alpha2, served: true, storage: true,
               schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}'",
    );
    let endpoint = |reason: &str| team.until(A, |found| condition(found, "EndpointReady")["reason"] == reason);
    endpoint("AddressPending");
    assert_eq!(
        (get("ingress"), get("tlsroute")["spec"]["hostnames"].take()),
        (Value::Null, json!(["b.test", "a.test"]))
    );
    let refusal =
        "{parentRef: {name: g}, conditions: [{type: Accepted, status: \"False\", reason: NotAllowedByListeners}]}";
    team.kubectl(&format!("patch tlsroute a --type merge --patch 'status: {{parents: [{refusal}]}}'"));
    let found = endpoint("RouteRefused");
    assert_contains(&condition(&found, "EndpointReady")["message"].to_string(), "NotAllowedByListeners");

    team.patch(A, "spec: {expose: {type: ClusterIP}}");
    until(|| get("tlsroute"), Value::is_null);
}
