use k8s_openapi::ByteString;
use proptest::prelude::*;

use super::*;
use crate::{
    hosts::tests::bash,
    testing::{seeded, yaml},
};

const IMAGES: &str = "format: bottlerocket, bottlerocketConfig: {bootstrapImage: b, pauseImage: p";

fn render(spec: Value, join_url: Option<&str>) -> String {
    let member = Member {
        name: "m".into(),
        join_url: join_url.map(String::from),
        ca_certificate: "CRT\n".into(),
        ca_key: "KEY\n".into(),
    };
    let login = [("username".into(), "u\n".into()), ("password".into(), "p\"".into())].into();
    let inputs = Inputs([(Source::new(SourceKind::Secret, MIRROR_LOGIN, "").unwrap(), login)].into());
    Plan::new(&serde_json::from_value(spec).unwrap()).unwrap().render(&member, &inputs).unwrap()
}

fn settings(spec: Value, join_url: Option<&str>) -> Value {
    toml::from_str::<Value>(&render(spec, join_url)).unwrap()["settings"].take()
}

fn decoded(value: &Value) -> String {
    String::from_utf8(serde_json::from_value::<ByteString>(value.clone()).unwrap().0).unwrap()
}

#[test]
fn an_empty_spec_runs_etcdadm_init_or_join() {
    for (url, command) in [(None, "etcdadm init --version 3.5."), (Some("https://a:2379"), "etcdadm join ")] {
        let text = render(json!({}), url);
        assert!(text.starts_with("## template: jinja\n#cloud-config\n") && text.contains(command), "{text}");
        assert_eq!(yaml::<Value>(&text)["write_files"][2], root_file("/etc/etcd/pki/ca.key", "0600", "KEY\n"));
    }
    assert!(!render(json!({"omitCAKey": true}), None).contains("KEY"));
    assert!(render(json!({"cloudInitConfig": {"version": "v3.5.16"}}), None).contains("--version 3.5.16"));
}

#[test]
fn a_member_joins_at_the_first_url_that_works() {
    let data: Value = yaml(&render(json!({}), Some("https://a:1,https://[fd00::1]:2,https://c:3")));
    let command = data["runcmd"].as_array().unwrap().last().unwrap().as_str().unwrap();
    let command = command.replace(">/run/cluster-api/bootstrap-success.complete", "");
    let stub = "etcdadm() { echo \"$2\"; [[ $2 == *:2 ]]; }";
    assert_eq!(bash(&format!("{stub}\n{command}")).trim(), "https://a:1\nhttps://[fd00::1]:2\nsuccess");
}

#[test]
fn only_the_users_own_etcdadm_gets_the_cipher_suites_as_a_flag() {
    for (spec, has_flag) in [("", false), ("etcdadmBuiltin: true", true), ("etcdadmInstallCommands: [a]", true)] {
        let text = render(yaml(&format!("{{cipherSuites: A, {spec}}}")), None);
        assert_eq!([text.contains("--cipher-suites A"), text.contains("ETCD_CIPHER_SUITES=A")], [has_flag, !has_flag]);
    }
}

#[test]
fn a_mirror_without_a_ca_is_still_verified() {
    let data: Value = yaml(&render(yaml("{registryMirror: {endpoint: 'm.test:1/v2'}}"), None));
    let addition: Value = toml::from_str(&decoded(&data["write_files"][3]["content"])).unwrap();
    let expected = "{mirrors: {public.ecr.aws: {endpoint: ['https://m.test:1/v2']}}, configs: {'m.test:1': {auth: {username: u, password: 'p\"'}}}}";
    assert_eq!(addition["plugins"]["io.containerd.grpc.v1.cri"]["registry"], yaml::<Value>(expected));
}

#[test]
fn the_bootstrap_container_gets_positional_arguments() {
    for (more, url, command) in [
        (
            ", etcdImage: 'e:3.5.1'}",
            None,
            "EtcdadmInit e 3.5.1 TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
        ),
        (
            ", etcdImage: 'r:5000/etcd:v3.5.1@sha256:ab'}, cipherSuites: 'A,B'",
            Some("https://a"),
            "EtcdadmJoin r:5000/etcd 3.5.1 A,B https://a",
        ),
    ] {
        let inner = decoded(
            &settings(yaml(&format!("{{{IMAGES}{more}}}")), url)["host-containers"]["kubeadm-bootstrap"]["user-data"],
        );
        let inner: Value = yaml(&inner);
        assert_eq!(
            (&inner["runcmd"], &inner["write_files"][0]["path"]),
            (&json!(command), &json!("/var/lib/etcd/pki/ca.crt"))
        );
    }
}

#[test]
fn invalid_and_ignored_fields_are_named() {
    for (spec, start) in [
        ("format: bottlerocket", "spec.bottlerocketConfig: is required"),
        (&format!("{IMAGES}, etcdImage: 'r:5000/etcd'}}"), "spec.bottlerocketConfig.etcdImage: must be an image"),
        (&format!("{IMAGES}}}"), "spec.bottlerocketConfig.etcdImage: must be an image"),
        (&format!("{IMAGES}, etcdImage: 'e:1'}}, cipherSuites: 'a b'"), "spec.cipherSuites: "),
        (
            &format!(
                "{IMAGES}, etcdImage: 'e:1', customHostContainers: [{{name: admin, image: i, superpowered: true}}]}}"
            ),
            "spec.bottlerocketConfig.customHostContainers: ",
        ),
        (
            &format!("{IMAGES}, etcdImage: 'e:1'}}, postEtcdadmCommands: [a]"),
            "spec.postEtcdadmCommands: Bottlerocket has no shell",
        ),
        ("registryMirror: {endpoint: 'a/../../b'}", "spec.registryMirror.endpoint: "),
        ("cloudInitConfig: {version: latest}", "spec.cloudInitConfig.version: "),
        ("files: [{path: a}]", "spec.files[0].path: "),
        ("files: [{path: /a, permissions: '0999'}]", "spec.files[0].permissions: "),
        ("users: [{name: a, passwdFrom: {secret: {name: ../a, key: b}}}]", "spec.users[0].passwdFrom: "),
    ] {
        let spec = yaml(&format!("{{{spec}}}"));
        let message = Plan::new(&spec).map_or_else(|problem| problem.message, |plan| plan.ignored.join(""));
        assert!(message.starts_with(start), "{message}");
    }
}

const SPECIAL_TEXT: &str = "([^\\x00]|[\"'`$()\\\\\n\t:#= -]|yes|0644){1,24}";

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn any_text_survives_cloud_config_and_its_shell(text in SPECIAL_TEXT) {
        let spec = json!({
            "etcdadmBuiltin": true,
            "proxy": {"httpProxy": text},
            "cloudInitConfig": {"installDir": text},
            "files": [{"path": "/a", "content": text}],
            "users": [{"name": text, "sshAuthorizedKeys": [text]}],
        });
        let data: Value = yaml(&render(spec, None));
        prop_assert_eq!(&data["write_files"][4]["content"], &text);
        prop_assert_eq!(&data["users"], &json!([{"name": text, "ssh_authorized_keys": [text]}]));
        let commands: Vec<&str> = data["runcmd"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        let stubs = "systemctl() { :; }; etcdadm() { printf '%s|%s' \"$5\" \"$http_proxy\"; false; }";
        prop_assert_eq!(bash(&format!("{stubs}\n{}", commands.join("\n"))), format!("{text}|{text}"));
    }

    #[test]
    fn the_toml_parses_back_to_the_values_given(text in SPECIAL_TEXT) {
        let name = format!("x{text}");
        let spec = json!({
            "format": "bottlerocket",
            "bottlerocketConfig": {
                "etcdImage": "e:1", "bootstrapImage": text, "pauseImage": text, "controlImage": text,
                "customHostContainers": [{"name": name, "superpowered": false, "image": text, "userData": text}],
                "customBootstrapContainers": [{"name": name, "image": text, "mode": "once"}],
                "kernel": {"sysctlSettings": {&text: text}},
                "boot": {"bootKernelParameters": {&text: [text, "b"]}},
            },
            "proxy": {"httpsProxy": text, "noProxy": [text]},
            "ntp": {"enabled": true, "servers": [text]},
            "users": [{"name": "a", "sshAuthorizedKeys": [text]}],
            "registryMirror": {"endpoint": "m.test", "caCert": text},
            "certBundles": [{"name": name, "data": text}],
        });
        let found = settings(spec, None);
        prop_assert_eq!(&found["host-containers"][&name], &json!({"enabled": true, "superpowered": false, "source": text, "user-data": text}));
        prop_assert_eq!(&found["bootstrap-containers"], &json!({&name: {"essential": false, "mode": "once", "source": text}}));
        prop_assert_eq!(&found["network"], &json!({"hostname": "m", "https-proxy": text, "no-proxy": [text]}));
        prop_assert_eq!(&found["kernel"], &json!({"sysctl": {&text: text}}));
        prop_assert_eq!(&found["boot"], &json!({"reboot-to-reconcile": true, "kernel-parameters": {&text: [text, "b"]}}));
        prop_assert_eq!(&found["container-registry"]["credentials"][1], &json!({"registry": "m.test", "username": "u", "password": "p\""}));
        for pointer in ["/ntp/time-servers/0", "/kubernetes/pod-infra-container-image", "/host-containers/control/source"] {
            prop_assert_eq!(found.pointer(pointer).unwrap(), &text);
        }
        prop_assert_eq!([&name, "registry-mirror-ca"].map(|bundle| decoded(&found["pki"][bundle]["data"])), [text.clone(), text.clone()]);
        prop_assert_eq!(decoded(&found["host-containers"]["admin"]["user-data"]), json!({"ssh": {"authorized-keys": [text]}}).to_string());
    }
}
