//! Tests how a user's flags merge with the fields that set the same flags.

use super::*;

#[test]
fn a_users_list_adds_to_the_fields() {
    let server = api_server(
        "featureGates: {A: true}, runtimeConfig: {a/v1: true}, admissionPlugins: [NodeRestriction],
         aggregation: {certificateAuthoritySecret: {name: p}, keySecret: {name: p}, allowedNames: [ours]},
         extraArgs: [--feature-gates=B=true, --runtime-config=b/v1=true, --enable-admission-plugins=AlwaysPullImages,
           --service-account-key-file=/old.pub, --requestheader-allowed-names=theirs, --requestheader-group-headers=G]",
    );
    for (name, values) in [
        ("feature-gates", &["B=true,A=true"][..]),
        ("runtime-config", &["b/v1=true,a/v1=true"]),
        ("enable-admission-plugins", &["AlwaysPullImages,NodeRestriction"]),
        ("service-account-key-file", &["/old.pub", "/srv/kubernetes/service-account-key/tls.key"]),
        ("requestheader-allowed-names", &["theirs,ours"]),
        ("requestheader-group-headers", &["G,X-Remote-Group"]),
    ] {
        assert_eq!(flag(&server, name), values);
    }
}

#[test]
fn a_default_flag_is_dropped_if_a_user_flag_conflicts_with_it() {
    let server = api_server("extraArgs: [--service-account-signing-endpoint=/s, --admission-control=A]");
    let manager = controller_manager(
        "csrSigningController: {clusterSigningSecret: {name: s}}, extraArgs: [--cluster-signing-kubelet-client-key-file=/k]",
    );
    for (deployment, name) in [
        (&server, "service-account-key-file"),
        (&server, "service-account-signing-key-file"),
        (&server, "enable-admission-plugins"),
        (&manager, "cluster-signing-cert-file"),
        (&manager, "cluster-signing-key-file"),
    ] {
        assert!(flag(deployment, name).is_empty(), "{name}");
    }
}

#[test]
fn a_field_that_a_flag_overrides_is_reported() {
    let server = |changes: &str| plan::<KubeAPIServer>("a", API_SERVER, changes).unwrap().ignored;
    let manager = |changes: &str| plan::<KubeControllerManager>("a", CONTROLLER_MANAGER, changes).unwrap().ignored;
    for (ignored, start) in [
        (server("port: 1, extraArgs: [--secure-port=2]"), "spec.port: is overridden by --secure-port"),
        (
            server("featureGates: {A: true, B: true}, extraArgs: ['--feature-gates=A=false,B=1']"),
            "spec.featureGates.A: ",
        ),
        (server("featureGates: {A: true}, removeArgs: [feature-gates]"), "spec.featureGates: "),
        (server("extraArgs: [--service-account-issuer=a]"), "spec.serviceAccount.issuer: "),
        (server("audit: {policy: {rules: [{}]}}, extraArgs: [--audit-policy-file=/a]"), "spec.audit.policy: "),
        (
            server("extraArgs: [--authorization-mode=RBAC]"),
            "spec.extraArgs: --authorization-mode replaces the default authorizers, and lacks Node",
        ),
        (server(&format!("{TUNNEL}, extraArgs: [--egress-selector-config-file=/a]")), "spec.sidecar.tunnel: "),
        (manager("extraArgs: ['--master=https://a']"), "spec.extraArgs: --master"),
        (manager("extraArgs: [--controllers=job]"), "spec.extraArgs: --controllers has no *"),
    ] {
        assert!(ignored.len() == 1 && ignored[0].starts_with(start), "{start}: {ignored:?}");
    }
    let agreeing = "port: 1, extraArgs: [--secure-port=1, --disable-admission-plugins=LimitRanger, --allow-privileged]";
    assert_eq!([server(agreeing), manager("extraArgs: [--controllers=-ttl]")].concat(), [""; 0]);
}
