//! Tests the steps that provision a host over SSH: their inputs, and the logic of their scripts.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

use super::{
    steps::{self, Action, NodeConfig, Step},
    tests::{bash, settings},
    *,
};
use crate::{
    api::version::Version,
    render::{cluster::ControlPlaneHost, inputs::Inputs},
    testing::yaml,
};

const ALLOW_CGROUP_V1_BY_FLAG: &str = "kubeletExtraArgs: {fail-cgroupv1: 'false'}";
const IGNORE_SYSTEM_VERIFICATION: &str = "ignorePreflightErrors: [SystemVerification]";
const ALLOW_CGROUP_V1_BY_CONFIG: &str =
    "clusterType: baremetal, kubeadm: {KubeletConfiguration: {failCgroupV1: false}}";

fn plan(version: &str, cluster: &str, control_plane: Option<ControlPlaneHost>) -> Vec<Step> {
    let host = NodeConfig {
        owner: "o".into(),
        address: Address::new(&yaml("{ip: 192.0.2.1}"), "").unwrap(),
        version: Version::parse(version).unwrap(),
        endpoint: "api.test:6443".into(),
        authority: Vec::new(),
        authority_hash: String::new(),
        rotated_ca: None,
        image_registry: "registry.k8s.io".into(),
        names: Vec::new(),
        families: vec![4],
        uses_ipvs: false,
        max_pods: None,
        taints: json!([]),
        control_plane,
    };
    steps::plan(&host, &settings(cluster, "").unwrap(), &Inputs(Default::default()), &BTreeMap::new()).unwrap()
}

fn master(etcd_patch: Option<&str>) -> Option<ControlPlaneHost> {
    Some(ControlPlaneHost {
        documents: vec![json!({})],
        files: Vec::new(),
        revision: "r".into(),
        etcd_revision: "e".into(),
        etcd_patch: etcd_patch.map(String::from),
        data_directory: Some("/var/lib/etcd".into()),
        skips_addons: false,
        may_init: true,
    })
}

fn script(steps: &[Step], name: &str) -> Script {
    let mut actions = steps.iter().filter(|step| step.name == name).flat_map(|step| &step.actions);
    actions.find_map(|action| if let Action::Run(script) = action { Some(script.clone()) } else { None }).unwrap()
}

/// Runs `commands` instead of the script's `main`, in a temporary directory. Returns stdout and stderr.
fn run(script: &Script, commands: &str) -> String {
    let (directory, text) = (tempfile::tempdir().unwrap(), script.text());
    fs::create_dir(directory.path().join("done")).unwrap();
    let path = directory.path().display();
    let text = text.strip_suffix("main\n").unwrap();
    bash(&format!("{text}\nexec 2>&1; set -eo pipefail; STATE={path}; LOCK={path}/lock; cd {path}\n{commands}\n"))
}

/// Returns the preflight step's output on a 1.34 node that has already passed the step.
fn recheck(script: &Script, host: &str) -> String {
    let node = "claim_host() { :; }; has_joined() { true; }; echo v1.34.3 >version; echo $digest >done/$name";
    run(script, &format!("{node}; has_cgroup_v2() {{ false; }}; containerd() {{ echo a b v1.6.20; }}; {host}\nmain"))
}

#[test]
fn an_upgrade_is_checked_against_the_hosts_cgroups_before_the_drain() {
    let steps = plan("1.35.4", "", None);
    let position = |name| steps.iter().position(|step| step.name == name).unwrap();
    assert!(position("EnsurePreflight") < position("EnsureK8sComponent").min(position("EnsureUpgrade")));

    let preflight = |version, cluster: &str| script(&plan(version, cluster, None), "EnsurePreflight");
    let fixes = |script: &Script| {
        let output = recheck(script, "");
        assert_eq!(output.is_empty(), !output.contains("refuses cgroup v1"), "{output}");
        ["fail-cgroupv1", "SystemVerification"].map(|fix| output.contains(fix))
    };
    for (version, cluster, expected) in [
        ("1.34.9", "".into(), [false, false]),
        ("1.35.4", "".into(), [true, true]),
        ("1.35.4", ALLOW_CGROUP_V1_BY_FLAG.into(), [false, true]),
        ("1.35.4", IGNORE_SYSTEM_VERIFICATION.into(), [true, false]),
        ("1.37.3", format!("{ALLOW_CGROUP_V1_BY_FLAG}, {IGNORE_SYSTEM_VERIFICATION}"), [false, false]),
        ("1.37.3", format!("{ALLOW_CGROUP_V1_BY_CONFIG}, ignorePreflightErrors: [All]"), [false, false]),
        ("1.37.3", format!("{ALLOW_CGROUP_V1_BY_CONFIG}, kubeletExtraArgs: {{fail-cgroupv1: 'true'}}"), [true, true]),
        ("1.37.3", ALLOW_CGROUP_V1_BY_CONFIG.replace("baremetal", "hosted"), [true, true]),
    ] {
        assert_eq!(fixes(&preflight(version, &cluster)), expected, "{version} {cluster}");
    }
    let open = preflight("1.35.4", IGNORE_SYSTEM_VERIFICATION);
    assert!(open.needs_kubelet_config() && !preflight("1.35.4", ALLOW_CGROUP_V1_BY_FLAG).needs_kubelet_config());
    assert_eq!(fixes(&open.clone().with_kubelet_config(&Value::Null)), [true, false]);
    assert_eq!(fixes(&open.clone().with_kubelet_config(&json!({"failCgroupV1": false}))), [false, false]);
    assert_eq!(recheck(&open, "has_cgroup_v2() { true; }"), "");
    assert_eq!(recheck(&open, "echo v1.35.4 >version"), "");
    assert!(run(&open, "has_joined() { false; }; has_cgroup_v2() { false; }; step").contains("refuses cgroup v1"));
}

#[test]
fn containerd_1_and_a_removed_flag_are_refused_only_for_kubelets_that_dropped_them() {
    let output = |version, cluster, host: &str| {
        let preflight = script(&plan(version, cluster, None), "EnsurePreflight");
        recheck(&preflight, &format!("has_cgroup_v2() {{ true; }}; {host}"))
    };
    let absent = "containerd() { false; }";
    let old = "downloads: {containerdVersion: v1.7.9}";
    assert_eq!(output("1.37.3", "", ""), "");
    assert!(output("1.38.0", "", "").contains("needs containerd 2, not 1.6.20"));
    assert_eq!(output("1.38.0", old, "containerd() { echo a b 2.0.0; }"), "");
    assert_eq!(output("1.38.0", "", absent), "");
    assert!(output("1.38.0", old, absent).contains("not 1.7.9"));
    let pause = "kubeletExtraArgs: {pod-infra-container-image: a}";
    assert!(
        output("1.35.4", pause, "").contains("no flag pod-infra-container-image")
            && output("1.34.9", pause, "").is_empty()
    );
}

#[test]
fn only_the_users_settings_relax_kubeadm_and_the_kubelet() {
    let upgrade = "has_joined() { true; }; is_first() { false; }; as_node() { echo \"$*\"; }; echo old >version; step";
    let strict = plan("1.37.3", "", master(None));
    let relaxed = plan("1.37.3", &format!("{ALLOW_CGROUP_V1_BY_CONFIG}, {IGNORE_SYSTEM_VERIFICATION}"), master(None));
    assert_eq!(run(&script(&strict, "EnsureUpgrade"), upgrade), "kubeadm upgrade node\n");
    assert_eq!(
        run(&script(&relaxed, "EnsureUpgrade"), &upgrade.replace("false", "true")),
        "kubeadm upgrade apply v1.37.3 --yes --ignore-preflight-errors=systemverification\n"
    );
    // The script ends at its first change to systemd.
    let kubelet = "KUBEADM_FLAGS=flags; UNIT=unit; echo 'A=\"--a --pod-infra-container-image=r/pause:3\"' >flags
        node_addresses() { :; }; systemctl() { [[ $1 == cat ]] || exit; }; put() { cat - flags; }; step";
    for (steps, is_relaxed) in [(&strict, false), (&relaxed, true)] {
        let files = run(&script(steps, steps::JOIN_CONTROL_PLANE), "echo \"$join_config $init_config\"");
        assert_eq!(files.matches("ignorePreflightErrors").count(), if is_relaxed { 2 } else { 0 }, "{files}");
        let unit = run(&script(steps, "EnsureKubelet"), kubelet);
        assert_eq!(unit.contains("--fail-cgroupv1=false"), is_relaxed, "{unit}");
        assert!(unit.ends_with("A=\"--a\"\n"), "{unit}");
    }
    // These settings must restart a job that fails without them, but must not rerun steps on a finished host.
    assert_eq!(steps::digest(&strict), steps::digest(&relaxed));
    assert_ne!(steps::full_digest(&strict), steps::full_digest(&relaxed));
}

#[test]
fn etcd_gets_its_patch_only_after_the_image_is_pulled() {
    assert!(plan("1.33.4", "", master(None)).iter().all(|step| step.name != "EnsureEtcdPatch"));
    let patch = script(&plan("1.33.4", "", master(Some("3.5.26-0"))), "EnsureEtcdPatch");
    let image = |present: &str, host: &str| {
        let manifest = format!("MANIFEST=./etcd.yaml; echo '    image: m.test:5000/etcd:{present}' >$MANIFEST");
        let programs =
            "kubeadm() { grep -q 'imageTag: .*3.5.26-0' \"$5\"; }; kubectl() { echo \"$(<$MANIFEST) true\"; }";
        let output = run(&patch, &format!("{manifest}; {programs}; {host}\n(step) || true; cat $MANIFEST"));
        output.replace("    image: m.test:5000/etcd:", "")
    };
    for (present, expected) in [("3.5.9-0", "3.5.26-0\n"), ("3.5.30-0", "3.5.30-0\n"), ("3.4.1-0", "3.4.1-0\n")] {
        assert_eq!(image(present, ""), expected);
    }
    let output = image("3.5.24-0", "kubeadm() { false; }");
    assert!(output.starts_with("nothing was changed") && output.ends_with("\n3.5.24-0\n"), "{output}");
    let output = image("3.5.24-0", "kubectl() { false; }; sleep() { SECONDS=$((SECONDS + 100)); }");
    assert!(output.ends_with("so it was rolled back to 3.5.24-0\n3.5.24-0\n"), "{output}");
}

/// If one of these hashes changed, upgrading the operator would make it log in to every host.
#[test]
fn an_unchanged_spec_keeps_its_hash() {
    let digests = [plan("1.34.3", "", None), plan("1.35.4", "", master(None))].map(|steps| steps::digest(&steps));
    assert_eq!(digests, ["ef2e984dadaf86dc185cd988ed47f35a", "445121f01f29a97b869aee1d7494f914"]);
}

#[test]
fn only_a_containerd_that_the_operator_installed_follows_the_default_version() {
    let runtime = script(&plan("1.37.3", "", None), "EnsureCRI");
    for (installed, is_ours, expected) in [
        ("", false, "yes"),
        ("v1.5.9", false, "yes"),
        ("1.6.20~ds1", false, "no"),
        ("v2.1.5", true, "yes"),
        ("v2.4.0", true, "no"),
    ] {
        let made = if is_ours { "/usr/local/bin/containerd" } else { "" };
        let host = format!("echo {made} >made; containerd() {{ [[ '{installed}' ]] && echo a b {installed}; }}");
        assert_eq!(
            run(&runtime, &format!("{host}; needs_containerd && echo yes || echo no")).trim(),
            expected,
            "{installed}"
        );
    }
    let same_kubernetes =
        "echo /usr/local/bin/containerd >made; echo v1.37.3 >version; containerd() { echo a b v2.1.5; }";
    assert_eq!(run(&runtime, &format!("{same_kubernetes}; needs_containerd || echo no")).trim(), "no");
}

#[test]
fn a_missing_bridge_module_is_installed_or_named() {
    let system = script(&plan("1.37.3", "", None), "EnsureSystem");
    let host = "modprobe() { :; }; uname() { echo 6.12.0; }; has_bridge_filter() { [[ -e installed ]]; }";
    let installed = run(&system, &format!("{host}; dnf() {{ echo \"$4\" | tee installed; }}; ensure_modules"));
    assert_eq!(installed.trim(), "kernel-modules-extra-6.12.0");
    let missing = run(&system, &format!("{host}; dnf() {{ false; }}; (ensure_modules) || true"));
    assert!(missing.contains("kernel 6.12.0 lacks the module br_netfilter"), "{missing}");
}
