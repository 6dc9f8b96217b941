//! The ordered steps that turn a host into a node. No I/O.
//!
//! The steps' names are condition types, so they must not change. A "master" is a control-plane host.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Address, Script, Settings, quote_for_systemd, script::File};
use crate::{
    api::{problem::Problem, version::Version},
    render::{
        cluster::{self, ControlPlaneHost},
        control_plane::rotation::{AUTHORITY_LABEL, node_mark},
        inputs::Inputs,
        token,
    },
    util::{encoding::to_yaml, hash::short_hash},
};

pub const CRI_SOCKET: &str = "unix:///run/containerd/containerd.sock";

const CONTAINERD_VERSION: &str = "2.3.4";

pub const CONNECTION: &str = "EnsureConnection";
pub const MARK_NODE: &str = "EnsureMarkNode";
pub const MARK_CONTROL_PLANE: &str = "EnsureMarkControlPlane";
pub const RESET: &str = "Reset";
const COPY_FILES: &str = "EnsureCopyFiles";
const PRE_INSTALL: &str = "EnsurePreInstallHook";
const PREFLIGHT: &str = "EnsurePreflight";
const NAMES: &str = "EnsureRegistryHosts";
const SYSTEM: &str = "EnsureSystem";
const COMPONENTS: &str = "EnsureK8sComponent";
const RUNTIME: &str = "EnsureCRI";
const UPGRADE: &str = "EnsureUpgrade";
const KUBELET: &str = "EnsureKubelet";
pub const JOIN_NODE: &str = "EnsureJoinNode";
/// The misspelling is deliberate, because existing manifests use this name.
pub const JOIN_CONTROL_PLANE: &str = "EnsureJoinControlePlane";
const REBUILD: &str = "EnsureRebuildControlPlane";
const ETCD_PATCH: &str = "EnsureEtcdPatch";
const AUTHORITY: &str = "EnsureAuthority";
const NODE_READY: &str = "EnsureNodeReady";
const POST_INSTALL: &str = "EnsurePostInstallHook";

pub fn can_be_skipped(name: &str) -> bool {
    let steps =
        [COPY_FILES, PRE_INSTALL, PREFLIGHT, NAMES, SYSTEM, RUNTIME, KUBELET, REBUILD, NODE_READY, POST_INSTALL];
    steps.iter().chain(&[MARK_NODE, MARK_CONTROL_PLANE]).chain(&cluster::SKIPPABLE).any(|step| *step == name)
}

pub struct Step {
    pub name: &'static str,
    pub is_skipped: bool,
    pub actions: Vec<Action>,
}

pub enum Action {
    Run(Script),
    /// Drains the Node if it runs an older version.
    Drain {
        is_master: bool,
    },
    /// Waits until the Node reports the target version and, optionally, is ready.
    AwaitNode {
        must_be_ready: bool,
    },
    /// Uncordons the Node after an upgrade, and waits for the cluster's pods to be ready.
    Resume,
}

/// What a host needs to know to become a node of its cluster.
pub struct NodeConfig {
    /// Identifies the Machine and its cluster's CA. It is stored in a file on the host.
    pub owner: String,
    pub address: Address,
    pub version: Version,
    /// The API server's host and port, for `kubeadm join`.
    pub endpoint: String,
    /// The cluster's CA certificate, as PEM.
    pub authority: Vec<u8>,
    pub authority_hash: String,
    /// The new CA after a rotation, as PEM.
    pub rotated_ca: Option<String>,
    pub image_registry: String,
    /// Lines for `/etc/hosts`.
    pub names: Vec<String>,
    /// The IP families, 4 or 6, with the primary first.
    pub families: Vec<u8>,
    pub uses_ipvs: bool,
    pub max_pods: Option<i32>,
    /// The Node registers with these taints, so that no pod is scheduled before they are set.
    pub taints: Value,
    pub control_plane: Option<ControlPlaneHost>,
}

/// Returns the host's steps. When a step's number in `repeats` rises, that step and all later ones run again.
pub fn plan(
    host: &NodeConfig,
    settings: &Settings,
    inputs: &Inputs<Vec<u8>>,
    repeats: &BTreeMap<String, i64>,
) -> Result<Vec<Step>, Problem> {
    let (pre_install, post_install) = (&settings.pre_install, &settings.post_install);
    let hooks =
        |commands: &Vec<String>| Script::new(include_str!("scripts/hooks.sh"), 30).input_list("hooks", commands);
    let upgrade = Script::new(include_str!("scripts/upgrade.sh"), 20)
        .input("version", &host.version)
        .context("node", host.address.node_name())
        .context("ignored_checks", settings.ignored_checks().join(","));
    let is_master = host.control_plane.is_some();
    let run = |script| vec![Action::Run(script)];
    let mut steps = vec![
        (COPY_FILES, run(Script::new(include_str!("scripts/files.sh"), 5).input_files(settings.files(inputs)?))),
        (PRE_INSTALL, run(hooks(pre_install))),
        (PREFLIGHT, run(preflight(host, settings))),
        (NAMES, run(names(host))),
        (SYSTEM, run(system(host))),
        (COMPONENTS, run(components(host, settings))),
        (RUNTIME, run(runtime(host, settings))),
        (UPGRADE, vec![Action::Drain { is_master }, Action::Run(upgrade)]),
        (KUBELET, run(kubelet(host, settings))),
        (if is_master { JOIN_CONTROL_PLANE } else { JOIN_NODE }, run(join(host, settings))),
    ];
    steps.extend(host.control_plane.as_ref().map(|master| (REBUILD, run(rebuild(host, master)))));
    let patch = host.control_plane.as_ref().and_then(|master| etcd_patch(host, master));
    steps.extend(patch.map(|script| (ETCD_PATCH, run(script))));
    steps.extend(host.rotated_ca.as_deref().map(|authority| (AUTHORITY, run(switch_ca(authority)))));
    // A Node is ready only with a network plugin, which can't be installed until a control-plane host is done.
    steps.push((NODE_READY, vec![Action::AwaitNode { must_be_ready: !is_master }, Action::Resume]));
    steps.push((POST_INSTALL, run(hooks(post_install))));

    let mut round = 0;
    let to_step = |(name, mut actions): (&'static str, Vec<Action>)| {
        round = repeats.get(name).map_or(round, |number| round.max(*number));
        let is_skipped = settings.skipped.contains(name) && can_be_skipped(name);
        // A drained Node must be uncordoned even if the step is skipped.
        actions.retain(|action| !is_skipped || matches!(action, Action::Resume));
        let add_common_variables = |action| match action {
            Action::Run(script) => Action::Run(
                with_step_and_owner(script.input("round", round), name, &host.owner)
                    .context("bin", format!("/opt/matryoshka/{}/bin", host.version))
                    .context("authority", String::from_utf8_lossy(&host.authority)),
            ),
            other => other,
        };
        Step { name, is_skipped, actions: actions.into_iter().map(add_common_variables).collect() }
    };
    Ok(steps.into_iter().map(to_step).collect())
}

/// Returns a hash that changes when any step must run again.
pub fn digest(steps: &[Step]) -> String {
    digest_by(steps, Script::digest)
}

/// Like [`digest`], but also covers the scripts' context, which reruns no finished step but may fix a failing one.
pub fn full_digest(steps: &[Step]) -> String {
    digest_by(steps, Script::full_digest)
}

fn digest_by(steps: &[Step], digest: fn(&Script) -> String) -> String {
    let actions = steps.iter().flat_map(|step| &step.actions);
    let digests = actions.map(|action| if let Action::Run(script) = action { digest(script) } else { "-".into() });
    short_hash(digests.collect::<String>(), 16)
}

/// Returns the step that resets a host. With `keeps_copy`, the host keeps an archive of etcd's data and the keys.
pub fn reset(owner: &str, data_directory: Option<&str>, keeps_copy: bool) -> Step {
    let script = Script::new(include_str!("scripts/reset.sh"), 10)
        .input("data_directory", data_directory.unwrap_or_default())
        .input("keeps_copy", keeps_copy)
        .context("bin", "/usr/local/bin");
    Step { name: RESET, is_skipped: false, actions: vec![Action::Run(with_step_and_owner(script, RESET, owner))] }
}

/// Returns the script that switches a node to a new CA. It runs once per CA key, however often the CA is renewed.
pub fn switch_ca(authority: &str) -> Script {
    Script::new(include_str!("scripts/authority.sh"), 3)
        .input("mark", ca_label_patch(authority))
        .context("new_authority", authority)
}

/// Returns the merge patch that labels a Node as having this CA.
pub fn ca_label_patch(authority: &str) -> Value {
    json!({"metadata": {"labels": {AUTHORITY_LABEL: token::authority_hash(authority.as_bytes()).map(|hash| node_mark(&hash))}}})
}

fn with_step_and_owner(script: Script, name: &str, owner: &str) -> Script {
    script.context("name", name).input("owner", owner)
}

fn preflight(host: &NodeConfig, settings: &Settings) -> Script {
    let data_directory = host.control_plane.as_ref().and_then(|master| master.data_directory.as_deref());
    let mut ports = vec!["10250"];
    ports.extend(host.control_plane.iter().flat_map(|_| ["6443", "10257", "10259"]));
    ports.extend(data_directory.iter().flat_map(|_| ["2379", "2380"]));
    let checks = settings.ignored_checks();
    // From 1.35 the kubelet refuses cgroup v1 by default. If the spec doesn't decide, the value is "unknown" until the
    // controller has read the cluster's KubeletConfiguration.
    let allows_cgroup_v1 = settings.allows_cgroup_v1().or((!host.version.since(35)).then_some(true));
    Script::new(include_str!("scripts/preflight.sh"), 1)
        .context("version", &host.version)
        .context("minor", host.version.minor())
        .context("allows_cgroup_v1", allows_cgroup_v1.map_or("unknown".into(), |allows| allows.to_string()))
        .context("skips_verification", checks.contains(&"systemverification") || checks.contains(&"all"))
        .context("has_pause_flag", settings.kubelet_flags.contains_key("pod-infra-container-image"))
        .context("containerd_version", settings.downloads.containerd_version.as_deref().unwrap_or(CONTAINERD_VERSION))
        .input("family", settings.os_family)
        .input("device", &settings.device)
        .input("data_directory", data_directory.unwrap_or_default())
        .input_list("ports", ports)
}

fn names(host: &NodeConfig) -> Script {
    let script = Script::new(include_str!("scripts/names.sh"), 1).input_list("lines", &host.names);
    // The input makes the step run again on a host whose names an earlier release wrote only once.
    if host.names.is_empty() { script } else { script.input("survives_boot", true) }
}

fn system(host: &NodeConfig) -> Script {
    let ipvs =
        if host.uses_ipvs { vec!["ip_vs", "ip_vs_rr", "ip_vs_wrr", "ip_vs_sh", "nf_conntrack"] } else { Vec::new() };
    let sysctls = |family: &u8| match family {
        4 => ["net.bridge.bridge-nf-call-iptables"].as_slice(),
        _ => {
            &["net.bridge.bridge-nf-call-ip6tables", "net.ipv6.conf.all.forwarding", "net.ipv6.conf.default.forwarding"]
        }
    };
    Script::new(include_str!("scripts/system.sh"), 15)
        .input_list("modules", ["overlay", "br_netfilter"].into_iter().chain(ipvs))
        .input_list("settings", host.families.iter().flat_map(sysctls).chain(&["net.ipv4.ip_forward"]))
}

/// Adds the variables that a script needs to call `fetch`.
fn download_script(body: &'static str, settings: &Settings) -> Script {
    Script::new(body, 20)
        .context("download_proxy", settings.downloads.proxy.as_deref().unwrap_or_default())
        .context("download_authority", settings.downloads.certificate_authority.as_deref().unwrap_or_default())
}

fn components(host: &NodeConfig, settings: &Settings) -> Script {
    let kubectl = host.control_plane.as_ref().map(|_| "kubectl");
    download_script(include_str!("scripts/components.sh"), settings)
        .input("version", &host.version)
        .input_list("programs", ["kubeadm", "kubelet"].into_iter().chain(kubectl))
        .input("source", settings.downloads.kubernetes.as_deref().unwrap_or("https://dl.k8s.io/release"))
}

fn runtime(host: &NodeConfig, settings: &Settings) -> Script {
    let downloads = &settings.downloads;
    let mut script = download_script(include_str!("scripts/runtime.sh"), settings);
    for (name, source, project, version, default) in [
        (
            "containerd",
            &downloads.containerd,
            "containerd/containerd",
            &downloads.containerd_version,
            CONTAINERD_VERSION,
        ),
        ("runc", &downloads.runc, "opencontainers/runc", &downloads.runc_version, "1.3.3"),
        ("cni", &downloads.cni_plugins, "containernetworking/plugins", &downloads.cni_plugins_version, "1.8.0"),
    ] {
        let source = source.clone().unwrap_or(format!("https://github.com/{project}/releases/download"));
        script = script
            .input(&format!("{name}_source"), source)
            .context(&format!("{name}_version"), version.as_deref().unwrap_or(default));
    }
    script.input("version", &host.version).input("registry", &host.image_registry).input_files(settings.mirror_files())
}

fn kubelet(host: &NodeConfig, settings: &Settings) -> Script {
    let defaults = [
        ("hostname-override", Some(host.address.node_name())),
        ("max-pods", host.max_pods.map(|limit| limit.to_string())),
    ];
    let defaults = defaults.into_iter().filter_map(|(name, value)| Some((name.to_string(), value?)));
    let quoted_flag = |(name, value)| quote_for_systemd(&format!("--{name}={value}")).replace('$', "$$");
    // An upgrade gives the kubelet the configuration stored in the cluster, which may not have this field yet.
    let cgroup_flag = settings.fails_cgroup_v1.filter(|fails| !fails && host.version.since(35));
    Script::new(include_str!("scripts/kubelet.sh"), 3)
        .context("minor", host.version.minor())
        .context("cgroup_flag", cgroup_flag.map_or("", |_| "--fail-cgroupv1=false"))
        .input("version", &host.version)
        .input("address", &host.address.host)
        .input("device", &settings.device)
        .input_list("families", host.families.iter().map(u8::to_string))
        .input("flags", defaults.chain(settings.kubelet_flags.clone()).map(quoted_flag).collect::<Vec<_>>().join(" "))
}

/// Returns the fields that kubeadm's InitConfiguration and JoinConfiguration share.
fn common_configuration(host: &NodeConfig, kind: &str, ignored_checks: &[&str]) -> Value {
    let mut config = json!({
        "apiVersion": if host.version.since(31) { cluster::KUBEADM } else { "kubeadm.k8s.io/v1beta3" },
        "kind": kind,
        "nodeRegistration": {"name": host.address.node_name(), "criSocket": CRI_SOCKET, "taints": host.taints},
    });
    if !ignored_checks.is_empty() {
        config["nodeRegistration"]["ignorePreflightErrors"] = json!(ignored_checks);
    }
    config
}

fn init_configuration(host: &NodeConfig, master: &ControlPlaneHost, ignored_checks: &[&str]) -> String {
    let mut config = common_configuration(host, "InitConfiguration", ignored_checks);
    config["localAPIEndpoint"] = json!({"advertiseAddress": host.address.host.to_string()});
    config["patches"] = json!({"directory": cluster::PATCHES});
    // kubeadm always creates a token. The operator uses only its own tokens, so kubeadm's can expire quickly.
    config["bootstrapTokens"] = json!([{"ttl": "1m"}]);
    config["skipPhases"] = json!(master.skips_addons.then_some("addon").as_slice());
    [&config].into_iter().chain(&master.documents).map(|document| format!("---\n{}", to_yaml(document))).collect()
}

fn master_files(master: &ControlPlaneHost) -> impl Iterator<Item = File> {
    master.files.iter().map(|(path, content)| (path.clone(), "0600".into(), content.clone()))
}

/// Runs `kubeadm init` on the host that may create the cluster, and `kubeadm join` on any other. The script replaces
/// `TOKEN` with a bootstrap token. The values are set with `context` and not with `input`, so that a change to them
/// doesn't make a host join again.
fn join(host: &NodeConfig, settings: &Settings) -> Script {
    let ignored_checks = settings.ignored_checks();
    let mut joining = common_configuration(host, "JoinConfiguration", &ignored_checks);
    let discovery =
        json!({"apiServerEndpoint": host.endpoint, "token": "TOKEN", "caCertHashes": [host.authority_hash]});
    joining["discovery"] = json!({"bootstrapToken": discovery});
    if host.control_plane.is_some() {
        joining["controlPlane"] = json!({"localAPIEndpoint": {"advertiseAddress": host.address.host.to_string()}});
        joining["patches"] = json!({"directory": cluster::PATCHES});
    }
    let first_host = host.control_plane.as_ref().filter(|master| master.may_init);
    Script::new(include_str!("scripts/join.sh"), 15)
        .context_files(host.control_plane.iter().flat_map(master_files))
        .context("version", &host.version)
        // JSON keeps an all-digit token a string.
        .context("join_config", joining)
        .context(
            "init_config",
            first_host.map(|master| init_configuration(host, master, &ignored_checks)).unwrap_or_default(),
        )
}

fn rebuild(host: &NodeConfig, master: &ControlPlaneHost) -> Script {
    Script::new(include_str!("scripts/rebuild.sh"), 10)
        .input("revision", &master.revision)
        .input("etcd_revision", &master.etcd_revision)
        .input("has_proxy", if master.skips_addons { "" } else { "true" })
        .context_files(master_files(master))
        .context("node", host.address.node_name())
        .context("server", format!("https://{}", host.address.host.with_port(cluster::API_PORT)))
        .context("configuration", init_configuration(host, master, &[]))
}

fn etcd_patch(host: &NodeConfig, master: &ControlPlaneHost) -> Option<Script> {
    let (tag, mut patched) = (master.etcd_patch.as_deref()?, master.clone());
    patched.documents[0]["etcd"]["local"]["imageTag"] = tag.into();
    let script = Script::new(include_str!("scripts/etcd_patch.sh"), 20)
        .input("tag", tag)
        // When etcd's settings change, the rebuild step restores kubeadm's default tag, so this step must rerun.
        .input("etcd_revision", &master.etcd_revision)
        .context("node", host.address.node_name())
        .context("server", format!("https://{}", host.address.host.with_port(cluster::API_PORT)))
        .context("configuration", init_configuration(host, &patched, &[]));
    Some(script)
}
