//! Renders the StatefulSet and the pods of etcd's members.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetUpdateStrategy},
    core::v1::{
        ConfigMapEnvSource, Container, EnvFromSource, EnvVar, EnvVarSource, EphemeralVolumeSource, Lifecycle,
        LifecycleHandler, ObjectFieldSelector, PersistentVolumeClaim, PersistentVolumeClaimTemplate,
        PersistentVolumeClaimVolumeSource, Pod, PodSpec, PodTemplateSpec, Probe, SecretVolumeSource, SleepAction,
        Volume,
    },
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::ObjectMeta;
use serde_json::json;

use super::{CLIENT_PORT, MEMBER_NAME, METRICS_PORT, PEER_PORT, Plan, TLS_DIRECTORY, claim_name};
use crate::{
    api::{names, problem::Problem, version::Version},
    render::{
        credentials::OLDEST_FILE,
        flags::{self, Flags},
        inputs::{Inputs, Source, SourceKind},
        overlay, pod,
        references::{self, Reference},
    },
    util::hash::sha256,
};

const HTTP_PORT: u16 = 2382;
/// The operator needs about a second to move the leadership, and more in a busy host cluster.
const STOP_DELAY_SECONDS: i64 = 5;

/// Users can't set flags with these prefixes, because that could disconnect a member or split the cluster.
const RESERVED_FLAGS: [&str; 16] = [
    "name",
    "data-dir",
    "wal-dir",
    "config-file",
    "force-new-cluster",
    "listen-",
    "advertise-",
    "initial-advertise-",
    "initial-cluster",
    "discovery",
    "cert-file",
    "key-file",
    "trusted-ca-file",
    "client-cert-",
    "peer-",
    "auto-tls",
];

/// A StatefulSet that lacks only the checksum of what its pods read.
pub struct Members {
    set: StatefulSet,
    /// The Secrets and ConfigMaps that the pods read.
    pub(in crate::render) read: Vec<Reference>,
}

impl Members {
    pub fn sources(&self) -> BTreeSet<Source> {
        self.read.iter().map(|reference| reference.source.clone()).collect()
    }

    pub fn pod(self) -> PodSpec {
        self.set.spec.and_then(|spec| spec.template.spec).unwrap_or_default()
    }

    pub fn render(mut self, digests: &Inputs<[u8; 32]>) -> Result<StatefulSet, Problem> {
        references::add_checksum(&mut self.set.spec.get_or_insert_default().template, &self.read, digests)?;
        Ok(self.set)
    }
}

impl Plan<'_> {
    /// Plans a StatefulSet of `count` pods. `volume_size` is the size of the smallest member's volume.
    pub fn members(&self, count: usize, volume_size: u64) -> Result<Members, Problem> {
        let overlay = self.etcd.spec.settings.overlay.clone().unwrap_or_default();
        let metadata = overlay.metadata.unwrap_or_default();
        let spec = overlay.spec.unwrap_or_default();
        let container_overlay = spec.etcd_container.unwrap_or_default();
        let variables = container_overlay.additional_env.iter().flatten().map(|variable| variable.name.as_str());
        let mut pod = self.pod(volume_size, &variables.chain(["POD_NAME"]).collect::<Vec<_>>())?;
        overlay::merge_container(&mut pod.containers[0], container_overlay);
        overlay::merge_pod(&mut pod, spec.pod)?;
        pod.affinity.get_or_insert_default().pod_anti_affinity.get_or_insert(pod::node_anti_affinity(&self.app));
        // The claim template supplies `data`. The emptyDir stood in for it while the overlay's mounts were checked.
        if !self.storage.ephemeral {
            pod.volumes.get_or_insert_default().retain(|volume| volume.name != "data");
        }

        let mut read = references::of(&pod)?;
        // A change of the join policy's ConfigMap must restart no member.
        read.retain(|used| used.source.kind == SourceKind::Secret || used.source.name() != self.join_policy_name());
        // The first reference is the members' TLS Secret. etcd rereads its certificate for each connection, but reads
        // its CAs only at startup. It accepts a new CA's certificates through the cross-signed CA certificate. So a
        // rotation needs only one restart, to forget the old CA, and only the oldest CA goes into the checksum.
        read[0].keys = Some(vec![OLDEST_FILE.into()]);

        names::check_labels("spec.overlay.metadata.labels", metadata.labels.iter().flatten())?;
        let labels = |required| Some(metadata.labels.clone().into_iter().flatten().chain(required).collect());
        let pod_metadata = ObjectMeta {
            labels: labels(self.serving_labels()),
            annotations: metadata.annotations.clone(),
            finalizers: metadata.finalizers,
            ..Default::default()
        };
        let data = ObjectMeta { name: Some("data".into()), ..Default::default() };
        let spec = StatefulSetSpec {
            replicas: count.try_into().ok(),
            service_name: Some(self.peers_name()),
            selector: pod::app_selector(&self.app),
            // No member is ready without a quorum, and only the operator can tell when a member may restart.
            pod_management_policy: Some("Parallel".into()),
            update_strategy: Some(StatefulSetUpdateStrategy { type_: Some("OnDelete".into()), rolling_update: None }),
            volume_claim_templates: (!self.storage.ephemeral).then(|| vec![self.volume_claim(data)]),
            template: PodTemplateSpec { metadata: Some(pod_metadata), spec: Some(pod) },
            ..Default::default()
        };
        let labels = labels(pod::app_labels(&self.app));
        let metadata = ObjectMeta { labels, annotations: metadata.annotations, ..self.metadata(self.name.clone()) };
        Ok(Members { set: StatefulSet { metadata, spec: Some(spec), status: None }, read })
    }

    /// Returns a pod that succeeds only if a member's pod would be admitted and scheduled, its image pulled and its
    /// flags accepted. The pod lists the member's volume claim without mounting it, so that it is scheduled like that
    /// member.
    pub fn trial(&self, app: &str, ordinal: usize, volume_size: u64) -> Result<Pod, Problem> {
        let mut pod = self.members(1, volume_size)?.pod();
        pod.containers.truncate(1);
        let main = &mut pod.containers[0];
        main.command.get_or_insert_default().push("--version".into());
        main.ports = None;
        main.readiness_probe = None;
        main.liveness_probe = None;
        main.volume_mounts.get_or_insert_default().retain(|mount| mount.name != "data");
        pod.volumes.get_or_insert_default().push(self.volume_of(ordinal));
        // The trial runs while the member still does, so rules that keep members apart must not apply to it.
        pod.affinity.iter_mut().for_each(|affinity| affinity.pod_anti_affinity = None);
        pod.init_containers = None;
        pod.topology_spread_constraints = None;
        pod.restart_policy = Some("Never".into());
        let name = format!("{}-trial-{:.4}", self.name, hex::encode(sha256(json!(pod).to_string().as_bytes())));
        Ok(Pod { metadata: pod::run_once_metadata(name, pod::app_labels(app)), spec: Some(pod), status: None })
    }

    /// Returns the pod that a member would have on another node, with a new volume or with its own. Kubernetes creates
    /// and deletes the claim of the new volume together with the pod.
    pub fn moved_member(&self, ordinal: usize, has_new_volume: bool, volume_size: u64) -> Result<PodSpec, Problem> {
        let mut pod = self.members(1, volume_size)?.pod();
        let data = if has_new_volume {
            let spec = self.claim(ordinal).spec.unwrap_or_default();
            let volume_claim_template = Some(PersistentVolumeClaimTemplate { metadata: None, spec });
            let ephemeral = Some(EphemeralVolumeSource { volume_claim_template });
            Volume { name: "data".into(), ephemeral, ..Default::default() }
        } else {
            self.volume_of(ordinal)
        };
        pod.volumes.get_or_insert_default().extend((!self.storage.ephemeral).then_some(data));
        Ok(pod)
    }

    fn volume_of(&self, ordinal: usize) -> Volume {
        let claim = PersistentVolumeClaimVolumeSource { claim_name: claim_name(&self.name, ordinal), read_only: None };
        Volume { name: "data".into(), persistent_volume_claim: Some(claim), ..Default::default() }
    }

    fn volume_claim(&self, metadata: ObjectMeta) -> PersistentVolumeClaim {
        pod::volume_claim(metadata, self.storage.storage_class_name.clone(), self.size)
    }

    /// Returns the volume claim that the StatefulSet would create for this member.
    pub fn claim(&self, ordinal: usize) -> PersistentVolumeClaim {
        self.volume_claim(self.metadata(claim_name(&self.name, ordinal)))
    }

    fn pod(&self, volume_size: u64, variables: &[&str]) -> Result<PodSpec, Problem> {
        let flags = self.flags(volume_size)?;
        let arguments = flags.arguments().map(|argument| flags::escape(&argument, variables));
        let health = |path| pod::http_probe(path, IntOrString::Int(METRICS_PORT.into()));
        let pod_name = ObjectFieldSelector { field_path: "metadata.name".into(), api_version: None };
        let pod_name = EnvVarSource { field_ref: Some(pod_name), ..Default::default() };
        let join_policy = ConfigMapEnvSource { name: self.join_policy_name(), optional: None };
        let sleep = LifecycleHandler { sleep: Some(SleepAction { seconds: STOP_DELAY_SECONDS }), ..Default::default() };
        let main = Container {
            image: Some(self.image.clone()),
            command: Some(["/usr/local/bin/etcd".into()].into_iter().chain(arguments).collect()),
            env: Some(vec![EnvVar { name: "POD_NAME".into(), value: None, value_from: Some(pod_name) }]),
            env_from: Some(vec![EnvFromSource { config_map_ref: Some(join_policy), ..Default::default() }]),
            ports: Some(pod::ports(&[("client", CLIENT_PORT), ("peer", PEER_PORT), ("metrics", METRICS_PORT)])),
            // A full database still serves the reads and deletes that free up space.
            readiness_probe: Some(Probe {
                period_seconds: Some(1),
                timeout_seconds: Some(5),
                ..health("/health?exclude=NOSPACE")
            }),
            // A restart doesn't fix a lost quorum, and must not interrupt a defragmentation or a slow start.
            liveness_probe: Some(Probe {
                initial_delay_seconds: Some(120),
                timeout_seconds: Some(10),
                failure_threshold: Some(18),
                ..health("/health?exclude=NOSPACE&exclude=CORRUPT&serializable=true")
            }),
            lifecycle: self.delays_stop.then(|| Lifecycle { pre_stop: Some(sleep), ..Default::default() }),
            volume_mounts: Some(vec![pod::mount("tls", TLS_DIRECTORY), pod::mount("data", "/var/lib/etcd")]),
            resources: Some(pod::requests("50m", "64Mi")),
            ..pod::restricted_container("etcd", &[])
        };
        let tls = SecretVolumeSource { secret_name: Some(super::member_secret(&self.name)), ..Default::default() };
        Ok(PodSpec {
            automount_service_account_token: Some(false),
            // etcd reads every ETCD_* variable as a flag, and a Service named etcd would set some.
            enable_service_links: Some(false),
            security_context: Some(pod::restricted_context()),
            topology_spread_constraints: Some(pod::zone_spread(&self.app)),
            volumes: Some(vec![
                Volume { name: "tls".into(), secret: Some(tls), ..Default::default() },
                Volume { name: "data".into(), empty_dir: Some(Default::default()), ..Default::default() },
            ]),
            containers: vec![main],
            ..Default::default()
        })
    }

    fn flags(&self, volume_size: u64) -> Result<Flags, Problem> {
        let mut flags = Flags::new(&self.etcd.spec.settings.extra_args, &[])?;
        if let Some(start) = RESERVED_FLAGS.iter().find(|start| flags.user_sets_any(|name| name.starts_with(*start))) {
            let advice = format!("flags that start with --{start} are reserved for the operator; remove the flag");
            return Err(Problem::invalid("spec.extraArgs", advice));
        }
        flags.set("name", "$(POD_NAME)");
        flags.set("data-dir", "/var/lib/etcd/data");
        // For the address 0.0.0.0, Go listens on both IPv4 and IPv6.
        flags.set("listen-client-urls", format!("https://0.0.0.0:{CLIENT_PORT}"));
        // gRPC finishes its requests at shutdown only if HTTP has a separate port. An API server doesn't use HTTP.
        let is_shared = !self.etcd.spec.shared_with.is_empty();
        if (is_shared || self.control_plane().is_some()) && self.version >= Version::parse("3.5.8")? {
            flags.set("listen-client-http-urls", format!("https://127.0.0.1:{HTTP_PORT}"));
        }
        flags.set("listen-peer-urls", format!("https://0.0.0.0:{PEER_PORT}"));
        flags.set("listen-metrics-urls", format!("http://0.0.0.0:{METRICS_PORT}"));
        flags.set("advertise-client-urls", self.url_of("$(POD_NAME)", CLIENT_PORT));
        flags.set("initial-advertise-peer-urls", self.url_of("$(POD_NAME)", PEER_PORT));
        for side in ["", "peer-"] {
            flags.set(&format!("{side}client-cert-auth"), true);
            for (flag, key) in [("cert-file", "tls.crt"), ("key-file", "tls.key"), ("trusted-ca-file", "ca.crt")] {
                flags.set(&format!("{side}{flag}"), format!("{TLS_DIRECTORY}/{key}"));
            }
        }
        // Peers are identified by their certificate's name, because DNS lags behind a pod's new address.
        flags.set("peer-cert-allowed-cn", MEMBER_NAME);
        let stage = if self.version.release >= (3, 6) { "" } else { "experimental-" };
        flags.set(&format!("{stage}peer-skip-client-san-verification"), true);
        flags.set(&format!("{stage}watch-progress-notify-interval"), "5s");
        flags.set("quota-backend-bytes", self.quota(volume_size));
        // An API server compacts its own etcd every five minutes, so a longer retention is only a fallback. API servers
        // don't compact a shared etcd. There the retention is short, because Kubernetes expects at most ten minutes of
        // history, and etcd keeps up to twice the retention.
        flags.set("auto-compaction-mode", "periodic");
        flags.set("auto-compaction-retention", if is_shared { "4m" } else { "30m" });
        flags.set("snapshot-count", 10_000);
        // After each compaction, the leader compares the members' hashes, and names one that differs from the majority.
        // etcd 3.5 doesn't name it, and the check at startup stops a sound member as readily as a corrupt one, so either
        // would turn one bad member into an outage. etcd refuses the old flag together with this gate.
        if self.version.release >= (3, 6) && !flags.user_sets("experimental-compact-hash-check-enabled") {
            flags.set("feature-gates", "CompactHashCheck=true");
        }
        Ok(flags)
    }
}
