//! The steps that make a host a node, in order. No I/O. Their names are condition types, and so never change.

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

const CONTAINERD_VERSION: &str = "2.1.5";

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
/// Spelt as the manifests that name it have it.
pub const JOIN_CONTROL_PLANE: &str = "EnsureJoinControlePlane";
const REBUILD: &str = "EnsureRebuildControlPlane";
const ETCD_PATCH: &str = "EnsureEtcdPatch";
const AUTHORITY: &str = "EnsureAuthority";
const NODE_READY: &str = "EnsureNodeReady";
const POST_INSTALL: &str = "EnsurePostInstallHook";

pub fn can_be_skipped(name: &str) -> bool {
    let own = [COPY_FILES, PRE_INSTALL, PREFLIGHT, NAMES, SYSTEM, RUNTIME, KUBELET, REBUILD, NODE_READY, POST_INSTALL];
    own.iter().chain(&[MARK_NODE, MARK_CONTROL_PLANE]).chain(&cluster::SKIPPABLE).any(|each| *each == name)
}

pub struct Step {
    pub name: &'static str,
    pub is_skipped: bool,
    pub actions: Vec<Action>,
}

pub enum Action {
    Run(Script),
    /// If the Node has another version.
    Drain {
        is_master: bool,
    },
    /// Until it has the version, and is ready if that is asked.
    AwaitNode {
        must_be_ready: bool,
    },
    /// After an upgrade: lets pods back, and waits for them.
    Resume,
}

/// What the host's cluster tells it.
pub struct Membership {
    /// Names the Machine and its cluster's CA, in a file on the host.
    pub owner: String,
    pub address: Address,
    pub version: Version,
    /// The host and port at which it joins.
    pub endpoint: String,
    pub authority: Vec<u8>,
    pub authority_hash: String,
    /// The CA that a rotation has led to, as PEM.
    pub rotated_authority: Option<String>,
    pub image_registry: String,
    /// Lines for `/etc/hosts`.
    pub names: Vec<String>,
    /// 4 or 6, the primary first.
    pub families: Vec<u8>,
    pub uses_ipvs: bool,
    pub max_pods: Option<i32>,
    /// The Node starts with these, so that no pod lands on it before they are set.
    pub taints: Value,
    pub control_plane: Option<ControlPlaneHost>,
}

/// Each step from one that `repeats` names on runs again when its number rises.
pub fn plan(
    host: &Membership,
    settings: &Settings,
    inputs: &Inputs<Vec<u8>>,
    repeats: &BTreeMap<String, i64>,
) -> Result<Vec<Step>, Problem> {
    let hooks =
        |index: usize| Script::new(include_str!("scripts/hooks.sh"), 30).with_list("hooks", &settings.hooks[index]);
    let upgrade = Script::new(include_str!("scripts/upgrade.sh"), 20)
        .with("version", &host.version)
        .knowing("node", host.address.node_name())
        .knowing("ignored_checks", settings.ignored_checks().join(","));
    let is_master = host.control_plane.is_some();
    let run = |script| vec![Action::Run(script)];
    let mut steps = vec![
        (COPY_FILES, run(Script::new(include_str!("scripts/files.sh"), 5).with_files(settings.files(inputs)?))),
        (PRE_INSTALL, run(hooks(0))),
        (PREFLIGHT, run(preflight(host, settings))),
        (NAMES, run(Script::new(include_str!("scripts/names.sh"), 1).with_list("lines", &host.names))),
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
    steps.extend(host.rotated_authority.as_deref().map(|authority| (AUTHORITY, run(move_to(authority)))));
    // A control-plane host must be done before there can be a network plugin, which a ready Node needs.
    steps.push((NODE_READY, vec![Action::AwaitNode { must_be_ready: !is_master }, Action::Resume]));
    steps.push((POST_INSTALL, run(hooks(1))));

    let mut round = 0;
    let finish = |(name, mut actions): (&'static str, Vec<Action>)| {
        round = repeats.get(name).map_or(round, |number| round.max(*number));
        let is_skipped = settings.skipped.contains(name) && can_be_skipped(name);
        // Pods must come back to a drained node in any case.
        actions.retain(|action| !is_skipped || matches!(action, Action::Resume));
        let complete = |action| match action {
            Action::Run(script) => Action::Run(
                identify(script.with("round", round), name, &host.owner)
                    .knowing("bin", format!("/opt/matryoshka/{}/bin", host.version))
                    .knowing("authority", String::from_utf8_lossy(&host.authority)),
            ),
            other => other,
        };
        Step { name, is_skipped, actions: actions.into_iter().map(complete).collect() }
    };
    Ok(steps.into_iter().map(finish).collect())
}

/// Changes when any step has more to do.
pub fn digest(steps: &[Step]) -> String {
    digest_by(steps, Script::digest)
}

/// Also changes with a setting that repeats no step, but that may be the cure for one that fails.
pub fn full_digest(steps: &[Step]) -> String {
    digest_by(steps, Script::full_digest)
}

fn digest_by(steps: &[Step], digest: fn(&Script) -> String) -> String {
    let scripts = steps.iter().flat_map(|step| &step.actions);
    let digests = scripts.map(|action| if let Action::Run(script) = action { digest(script) } else { "-".into() });
    short_hash(digests.collect::<String>(), 16)
}

/// With `keeps_copy`, the host keeps an archive of etcd's data and of its keys.
pub fn reset(owner: &str, data_directory: Option<&str>, keeps_copy: bool) -> Step {
    let script = Script::new(include_str!("scripts/reset.sh"), 10)
        .with("data_directory", data_directory.unwrap_or_default())
        .with("keeps_copy", keeps_copy)
        .knowing("bin", "/usr/local/bin");
    Step { name: RESET, is_skipped: false, actions: vec![Action::Run(identify(script, RESET, owner))] }
}

/// It runs once for each key, however often the certificate is renewed.
pub fn move_to(authority: &str) -> Script {
    Script::new(include_str!("scripts/authority.sh"), 3)
        .with("mark", moved_mark(authority))
        .knowing("new_authority", authority)
}

/// The change to a Node that says that it has this CA.
pub fn moved_mark(authority: &str) -> Value {
    json!({"metadata": {"labels": {AUTHORITY_LABEL: token::authority_hash(authority.as_bytes()).map(|hash| node_mark(&hash))}}})
}

fn identify(script: Script, name: &str, owner: &str) -> Script {
    script.knowing("name", name).with("owner", owner)
}

fn preflight(host: &Membership, settings: &Settings) -> Script {
    let data_directory = host.control_plane.as_ref().and_then(|master| master.data_directory.as_deref());
    let mut ports = vec!["10250"];
    ports.extend(host.control_plane.iter().flat_map(|_| ["6443", "10257", "10259"]));
    ports.extend(data_directory.iter().flat_map(|_| ["2379", "2380"]));
    let checks = settings.ignored_checks();
    let allows_cgroup_v1 = settings.allows_cgroup_v1().or((!host.version.since(35)).then_some(true));
    Script::new(include_str!("scripts/preflight.sh"), 1)
        .knowing("version", &host.version)
        .knowing("minor", host.version.release.1)
        .knowing("allows_cgroup_v1", allows_cgroup_v1.map_or("unknown".into(), |allows| allows.to_string()))
        .knowing("skips_verification", checks.contains(&"systemverification") || checks.contains(&"all"))
        .knowing("has_pause_flag", settings.kubelet_flags.contains_key("pod-infra-container-image"))
        .knowing("containerd_version", settings.downloads.containerd_version.as_deref().unwrap_or(CONTAINERD_VERSION))
        .with("family", settings.os_family)
        .with("device", &settings.device)
        .with("data_directory", data_directory.unwrap_or_default())
        .with_list("ports", ports)
}

fn system(host: &Membership) -> Script {
    let ipvs = ["ip_vs", "ip_vs_rr", "ip_vs_wrr", "ip_vs_sh", "nf_conntrack"].into_iter().filter(|_| host.uses_ipvs);
    let settings = |family: &u8| match family {
        4 => ["net.bridge.bridge-nf-call-iptables"].as_slice(),
        _ => {
            &["net.bridge.bridge-nf-call-ip6tables", "net.ipv6.conf.all.forwarding", "net.ipv6.conf.default.forwarding"]
        }
    };
    Script::new(include_str!("scripts/system.sh"), 15)
        .with_list("modules", ["overlay", "br_netfilter"].into_iter().chain(ipvs))
        .with_list("settings", host.families.iter().flat_map(settings).chain(&["net.ipv4.ip_forward"]))
}

/// For a script that calls `fetch`.
fn downloading(body: &'static str, settings: &Settings) -> Script {
    Script::new(body, 20)
        .knowing("download_proxy", settings.downloads.proxy.as_deref().unwrap_or_default())
        .knowing("download_authority", settings.downloads.certificate_authority.as_deref().unwrap_or_default())
}

fn components(host: &Membership, settings: &Settings) -> Script {
    downloading(include_str!("scripts/components.sh"), settings)
        .with("version", &host.version)
        .with_list("programs", ["kubeadm", "kubelet"].into_iter().chain(host.control_plane.as_ref().map(|_| "kubectl")))
        .with("source", settings.downloads.kubernetes.as_deref().unwrap_or("https://dl.k8s.io/release"))
}

fn runtime(host: &Membership, settings: &Settings) -> Script {
    let given = &settings.downloads;
    let mut script = downloading(include_str!("scripts/runtime.sh"), settings);
    for (name, source, project, version, usual) in [
        ("containerd", &given.containerd, "containerd/containerd", &given.containerd_version, CONTAINERD_VERSION),
        ("runc", &given.runc, "opencontainers/runc", &given.runc_version, "1.3.3"),
        ("cni", &given.cni_plugins, "containernetworking/plugins", &given.cni_plugins_version, "1.8.0"),
    ] {
        let source = source.clone().unwrap_or(format!("https://github.com/{project}/releases/download"));
        script = script
            .with(&format!("{name}_source"), source)
            .knowing(&format!("{name}_version"), version.as_deref().unwrap_or(usual));
    }
    script.with("version", &host.version).with("registry", &host.image_registry).with_files(settings.mirror_files())
}

fn kubelet(host: &Membership, settings: &Settings) -> Script {
    let ours = [
        ("hostname-override", Some(host.address.node_name())),
        ("max-pods", host.max_pods.map(|most| most.to_string())),
    ];
    let ours = ours.into_iter().filter_map(|(name, value)| Some((name.to_string(), value?)));
    let word = |(name, value)| quote_for_systemd(&format!("--{name}={value}")).replace('$', "$$");
    // An upgrade gives the kubelet the configuration that the cluster has stored, which may not have this field yet.
    let cgroup_flag = settings.fails_cgroup_v1.filter(|fails| !fails && host.version.since(35));
    Script::new(include_str!("scripts/kubelet.sh"), 3)
        .knowing("minor", host.version.release.1)
        .knowing("cgroup_flag", cgroup_flag.map_or("", |_| "--fail-cgroupv1=false"))
        .with("version", &host.version)
        .with("address", &host.address.host)
        .with("device", &settings.device)
        .with_list("families", host.families.iter().map(u8::to_string))
        .with("flags", ours.chain(settings.kubelet_flags.clone()).map(word).collect::<Vec<_>>().join(" "))
}

/// What kubeadm's files for founding and for joining share.
fn own_configuration(host: &Membership, kind: &str, ignored_checks: &[&str]) -> Value {
    let mut own = json!({
        "apiVersion": if host.version.since(31) { cluster::KUBEADM } else { "kubeadm.k8s.io/v1beta3" },
        "kind": kind,
        "nodeRegistration": {"name": host.address.node_name(), "criSocket": CRI_SOCKET, "taints": host.taints},
    });
    if !ignored_checks.is_empty() {
        own["nodeRegistration"]["ignorePreflightErrors"] = json!(ignored_checks);
    }
    own
}

fn founding_configuration(host: &Membership, master: &ControlPlaneHost, ignored_checks: &[&str]) -> String {
    let mut own = own_configuration(host, "InitConfiguration", ignored_checks);
    own["localAPIEndpoint"] = json!({"advertiseAddress": host.address.host.to_string()});
    own["patches"] = json!({"directory": cluster::PATCHES});
    // kubeadm always makes one, and we make our own.
    own["bootstrapTokens"] = json!([{"ttl": "1m"}]);
    own["skipPhases"] = json!(master.skips_addons.then_some("addon").as_slice());
    [&own].into_iter().chain(&master.documents).map(|document| format!("---\n{}", to_yaml(document))).collect()
}

fn master_files(master: &ControlPlaneHost) -> impl Iterator<Item = File> {
    master.files.iter().map(|(path, content)| (path.clone(), "0600".into(), content.clone()))
}

fn join(host: &Membership, settings: &Settings) -> Script {
    let ignored_checks = settings.ignored_checks();
    let mut joining = own_configuration(host, "JoinConfiguration", &ignored_checks);
    let discovery =
        json!({"apiServerEndpoint": host.endpoint, "token": "TOKEN", "caCertHashes": [host.authority_hash]});
    joining["discovery"] = json!({"bootstrapToken": discovery});
    if host.control_plane.is_some() {
        joining["controlPlane"] = json!({"localAPIEndpoint": {"advertiseAddress": host.address.host.to_string()}});
        joining["patches"] = json!({"directory": cluster::PATCHES});
    }
    let founder = host.control_plane.as_ref().filter(|master| master.may_found);
    Script::new(include_str!("scripts/join.sh"), 15)
        .knowing_files(host.control_plane.iter().flat_map(master_files))
        .knowing("version", &host.version)
        // As JSON, in which a token of digits alone stays text.
        .knowing("joining", joining)
        .knowing(
            "founding",
            founder.map(|master| founding_configuration(host, master, &ignored_checks)).unwrap_or_default(),
        )
}

fn rebuild(host: &Membership, master: &ControlPlaneHost) -> Script {
    Script::new(include_str!("scripts/rebuild.sh"), 10)
        .with("revision", &master.revision)
        .with("etcd_revision", &master.etcd_revision)
        .with("has_proxy", if master.skips_addons { "" } else { "true" })
        .knowing_files(master_files(master))
        .knowing("node", host.address.node_name())
        .knowing("server", format!("https://{}", host.address.host.with_port(cluster::API_PORT)))
        .knowing("configuration", founding_configuration(host, master, &[]))
}

fn etcd_patch(host: &Membership, master: &ControlPlaneHost) -> Option<Script> {
    let (tag, mut patched) = (master.etcd_patch.as_deref()?, master.clone());
    patched.documents[0]["etcd"]["local"]["imageTag"] = tag.into();
    let script = Script::new(include_str!("scripts/etcd_patch.sh"), 20)
        .with("tag", tag)
        // With other settings for etcd, the rebuild puts kubeadm's own tag back.
        .with("etcd_revision", &master.etcd_revision)
        .knowing("node", host.address.node_name())
        .knowing("server", format!("https://{}", host.address.host.with_port(cluster::API_PORT)))
        .knowing("configuration", founding_configuration(host, &patched, &[]));
    Some(script)
}
