use std::{
    io::Write,
    process::{Command, Stdio},
};

use proptest::prelude::*;

use super::*;
use crate::{
    api::devops::Host,
    testing::{seeded, yaml},
    util::files::Files,
};

const HOST_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f";

pub fn bash(script: &str) -> String {
    let mut shell = Command::new("bash").arg("-s").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    shell.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    String::from_utf8(shell.wait_with_output().unwrap().stdout).unwrap()
}

pub fn settings(cluster: &str, machine: &str) -> Result<Settings, Problem> {
    Settings::of_cluster(&yaml(&format!("{{{cluster}}}")))?
        .with_machine(&yaml(&format!("{{clusterName: c, {machine}}}")))
}

#[test]
fn a_machines_settings_are_merged_over_its_clusters() {
    let cluster = "kubeletExtraArgs: {a: '1', b: '1', node-labels: 'x=1,y=1'}, upgrade: {mode: Manual, strategy: {maxUnready: 50%}}, features: {hooks: {preInstall: one}}";
    let both = settings(
        cluster,
        "kubeletExtraArgs: {b: '2', node-labels: y=2}, upgrade: {mode: Auto}, feature: {hooks: {preInstall: two}}",
    )
    .unwrap();
    assert_eq!(both.kubelet_flags, yaml("{a: '1', b: '2', node-labels: 'y=2,x=1'}"));
    assert_eq!((both.is_upgraded_by_label, both.max_unready.of(9)), (false, 4));
    assert_eq!(both.pre_install, ["one", "two"]);
}

#[test]
fn ignored_fields_are_reported_and_invalid_ones_are_refused() {
    let machine = "feature: {hooks: {installType: a}, skipConditions: [EnsureEth], files: [{src: /var/run/secrets/token, dst: /a}]}";
    let found = settings("", machine).unwrap();
    let fields: Vec<_> = found.ignored.iter().filter_map(|text| text.split(':').next()).collect();
    assert_eq!(fields, ["spec.feature.skipConditions", "spec.feature.hooks.installType", "spec.feature.files[0].src"]);
    assert!(found.sources().is_empty());
    for (machine, start) in [
        ("feature: {files: [{src: secret/a/b, dst: etc/a}]}", "spec.feature.files[0].dst: "),
        ("feature: {files: [{src: secret/a/b, dst: \"/a\\n/etc\"}]}", "spec.feature.files[0].dst: "),
        ("feature: {files: [{src: secret/../b, dst: /a}]}", "spec.feature.files[0].src: "),
        ("feature: {hooks: {preInstall: \"a\\0b\"}}", "spec.feature.hooks.preInstall: must not contain a NUL"),
        ("registry: {mirrors: {'..': {}}}", "spec.registry.mirrors...: "),
        ("downloads: {kubernetes: 'https://user:word@a.test'}", "spec.downloads.kubernetes: "),
        ("downloads: {runc: 'file:///etc'}", "spec.downloads.runc: "),
        ("upgrade: {strategy: {maxUnready: 101%}}", "spec.upgrade.strategy.maxUnready: "),
    ] {
        let message = settings("", machine).err().unwrap().message;
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn mirrors_keep_their_order() {
    let found = settings("registry: {mirrors: {'*': {endpoint: [z.test], endpoints: ['http://192.0.2.1:5000/']}}}", "")
        .unwrap();
    let (path, _, text) = found.mirror_files().next().unwrap();
    let text = String::from_utf8(text).unwrap();
    assert_eq!(path, "/etc/containerd/certs.d/_default/hosts.toml");
    assert!(text.find("https://z.test").unwrap() < text.find("http://192.0.2.1:5000").unwrap());
    assert_eq!(text.parse::<toml::Table>().unwrap()["host"].as_table().unwrap().len(), 2);
    assert_eq!(found.mirror_addresses(), ["192.0.2.1"]);
}

#[test]
fn credentials_tolerate_a_byte_order_mark_and_a_trailing_newline() {
    let host: Host = yaml(&format!("{{ip: 'FD00::1', password: inline, hostKeys: ['a.test {HOST_KEY} note']}}"));
    let secret = Files::from([("password".into(), "\u{feff}a b \r\n".into())]);
    let login = Login::new(&host, "spec", Some(&secret), Some("unused")).unwrap();
    assert_eq!((login.password.unwrap().as_str(), login.address.node_name().as_str()), ("a b ", "fd00--1"));
    assert_eq!(login.host_keys[0].to_openssh().unwrap(), HOST_KEY);
    for (host, start) in [
        ("{ip: a}", "spec.credentialsSecret: "),
        ("{ip: a, password: a, hostKeys: ['SHA256:a']}", "spec.hostKeys[0]: "),
    ] {
        assert!(Login::new(&yaml(host), "spec", None, None).err().unwrap().message.starts_with(start));
    }
}

#[test]
fn systemd_quoting_escapes_specifiers_quotes_and_line_breaks() {
    assert_eq!(quote_for_systemd("a \"%H\\\n"), r#""a \"%%H\\\x0a""#);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

    #[test]
    fn any_text_reaches_a_script_unchanged(text in "([^\\x00]|[\"'`$()\\\\\n;!* -])*") {
        let script = Script::new("main() { printf '%s|%s' \"$one\" \"${list[1]}\"; }", 1).input("one", &text).input_list("list", ["", &text]);
        prop_assert_eq!(bash(&script.text()), format!("{text}|{text}"));
    }
}
