//! Tests the configuration files that the operator writes and those that a user mounts.

use super::*;

const KUBECONFIG: &str = "/srv/kubernetes/kubeconfig/kubeconfig";

fn written(deployment: &Value, flag: &str) -> Value {
    let annotations = &deployment["spec"]["template"]["metadata"]["annotations"];
    serde_json::from_str(annotations[format!("matryoshka.onmetal.de/{flag}")].as_str().unwrap()).unwrap()
}

fn api_server_with_file(name: &str, more: &str, file: &str) -> Plan {
    let changes = format!(
        "extraArgs: [--{name}=/etc/a/other], overlay: {{spec: {{additionalVolumes: [{{name: v, configMap: {{name: m}}}}],
         apiServerContainer: {{additionalVolumeMounts: [{{name: v, mountPath: /etc/a}}]}}}}}}, {more}"
    );
    plan_with_file::<KubeAPIServer>("a", API_SERVER, &changes, file).unwrap()
}

#[test]
fn the_schedulers_configuration_gets_the_connection() {
    let deployment = scheduler("configuration: {profiles: [{schedulerName: b}], clientConnection: {qps: 9}}");
    let expected = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": KUBECONFIG, "qps": 9},
        "profiles": [{"schedulerName": "b"}],
    });
    assert_eq!(written(&deployment, "config"), expected);
    assert_eq!(flag(&deployment, "config"), ["/srv/kubernetes/config/config.json"]);
    assert_eq!(flag(&deployment, "leader-elect"), ["true"]);
    assert!(flag(&scheduler("configuration: {leaderElection: {leaderElect: false}}"), "leader-elect").is_empty());
}

#[test]
fn conflicts_with_the_schedulers_configuration_are_reported() {
    for (changes, start) in [
        ("configuration: {}, extraArgs: [--config=/a]", "spec.configuration: can't be combined with --config"),
        ("configuration: {}, removeArgs: [config]", "spec.configuration: can't be combined with config in removeArgs"),
        ("configuration: {}, version: 1.24.0", "spec.configuration: needs version 1.25"),
        ("configuration: {clientConnection: a}", "spec.configuration.clientConnection: "),
        ("configuration: {clientConnection: {kubeconfig: /a}}", "spec.configuration.clientConnection.kubeconfig: "),
        ("configuration: {}, extraArgs: [--kube-api-qps=9]", "spec.extraArgs: the scheduler ignores --kube-api-qps"),
        (
            "configuration: {leaderElection: {leaderElect: false}}, extraArgs: [--leader-elect]",
            "spec.configuration.leaderElection.leaderElect: ",
        ),
    ] {
        let planned = plan::<KubeScheduler>("a", SCHEDULER, changes);
        let message = planned.map_or_else(|problem| problem.message, |plan| plan.ignored.concat());
        assert!(message.starts_with(start), "{changes}: {message}");
    }
}

#[test]
fn a_mounted_scheduler_configuration_must_name_a_kubeconfig() {
    let items = "items: [{key: other, path: in/c.yaml}]";
    for (volume, mount, path) in [
        ("configMap: {name: m}".into(), "mountPath: /etc/p/", "/etc/p/other"),
        ("secret: {secretName: m}".into(), "mountPath: /c.yaml, subPath: other", "/c.yaml"),
        (format!("configMap: {{name: m, {items}}}"), "mountPath: /etc/p, subPath: in", "/etc/p/c.yaml"),
        (
            format!("projected: {{sources: [{{secret: {{name: m, {items}}}}}]}}"),
            "mountPath: /etc/p",
            "/etc/p/in/c.yaml",
        ),
    ] {
        let refusal = |more: &str, file: &str| {
            let changes = format!(
                "extraArgs: [--config={path}, {more}], overlay: {{spec: {{additionalVolumes: [{{name: v, {volume}}}],
                 schedulerContainer: {{additionalVolumeMounts: [{{name: v, {mount}}}]}}}}}}"
            );
            plan_with_file::<KubeScheduler>("a", SCHEDULER, &changes, file).err().map(|problem| problem.message)
        };
        let advice = format!("clientConnection: {{kubeconfig: {KUBECONFIG}}}");
        assert!(refusal("", "profiles: []").unwrap().contains(&advice), "{volume}");
        assert_eq!(refusal("", &advice), None);
        assert_eq!(refusal("'--master=http://localhost:8001'", "profiles: []"), None);
    }
}

#[test]
fn a_mounted_authentication_configuration_may_govern_anonymous_requests() {
    let with = |file| render(api_server_with_file("authentication-config", "", file), "");
    assert_eq!(flag(&with("jwt: []"), "anonymous-auth"), ["false"]);
    let server = with("anonymous: {enabled: true, conditions: [{path: /a}]}");
    assert!(flag(&server, "anonymous-auth").is_empty());
    assert!(main(&server)["readinessProbe"]["exec"].is_object());
}

#[test]
fn a_mounted_file_that_omits_required_settings_is_reported() {
    let egress = written(&api_server(TUNNEL), "egress-selector-config-file").to_string();
    for (name, file, notes) in [
        ("egress-selector-config-file", egress.as_str(), 0),
        ("egress-selector-config-file", "egressSelections: [{name: etcd}]", 1),
        ("authorization-config", "authorizers: [{type: Webhook}, {type: Node}, {type: RBAC}]", 0),
        ("authorization-config", "authorizers: [{type: Webhook}, {type: RBAC}]", 1),
    ] {
        assert_eq!(api_server_with_file(name, TUNNEL, file).ignored.len(), notes, "{file}");
    }
}

#[test]
fn an_issuer_keeps_its_egress_type_where_the_selector_has_it() {
    let own = "extraArgs: [--egress-selector-config-file=/a]";
    for (type_, more, is_kept) in [
        ("cluster", TUNNEL, true),
        ("cluster", "", false),
        ("controlplane", TUNNEL, false),
        ("controlplane", own, true),
    ] {
        let server = api_server(&format!(
            "authentication: {{configuration: {{jwt: [{{issuer: {{egressSelectorType: {type_}}}}}]}}}}, {more}"
        ));
        let file = written(&server, "authentication-config");
        assert_eq!(file["jwt"][0]["issuer"]["egressSelectorType"], json!(is_kept.then_some(type_)), "{type_} {more}");
    }
    let older = "version: 1.33.0, authentication: {configuration: {jwt: [{issuer: {egressSelectorType: cluster}}]}}";
    let problem = plan::<KubeAPIServer>("a", API_SERVER, older).err().unwrap();
    assert!(problem.message.starts_with("spec.authentication.configuration.jwt[0].issuer.egressSelectorType: needs"));
}
