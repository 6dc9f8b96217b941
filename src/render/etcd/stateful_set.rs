//! The members' pods.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod, PodSpec},
};
use serde_json::{Value, json};

use super::{CLIENT_PORT, MEMBER_NAME, PEER_PORT, Plan, TLS_DIRECTORY, claim_name};
use crate::{
    api::{names, problem::Problem, version::Version},
    render::{
        credentials::OLDEST_FILE,
        flags::{self, Flags},
        inputs::{Inputs, Source, SourceKind},
        overlay, pod, quantity,
        references::{self, Reference},
        typed,
    },
    util::hash::sha256,
};

const METRICS_PORT: u16 = 2381;
const HTTP_PORT: u16 = 2382;
/// The operator needs about a second to move the leadership, and more on a busy host.
const STOP_DELAY_SECONDS: u32 = 5;

/// Changing one of these would cut a member off, or split the cluster.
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
    pub(in crate::render) read: Vec<Reference>,
}

impl Members {
    pub fn sources(&self) -> BTreeSet<Source> {
        self.read.iter().map(|reference| reference.source.clone()).collect()
    }

    pub fn pod(self) -> PodSpec {
        self.set.spec.and_then(|spec| spec.template.spec).unwrap_or_default()
    }

    pub fn finish(mut self, digests: &Inputs<[u8; 32]>) -> Result<StatefulSet, Problem> {
        references::seal(&mut self.set.spec.get_or_insert_default().template, &self.read, digests)?;
        Ok(self.set)
    }
}

impl Plan<'_> {
    /// `count` pods, whose smallest volume has `volume_size`.
    pub fn members(&self, count: usize, volume_size: u64) -> Result<Members, Problem> {
        let overlay = self.etcd.spec.settings.overlay.clone().unwrap_or_default();
        let (metadata, spec) = (overlay.metadata.unwrap_or_default(), overlay.spec.unwrap_or_default());
        let container_overlay = spec.etcd_container.unwrap_or_default();
        let variables = container_overlay.additional_env.iter().flatten().map(|each| each.name.as_str());
        let mut pod = self.pod(volume_size, &variables.chain(["POD_NAME"]).collect::<Vec<_>>())?;
        overlay::merge_container(&mut pod.containers[0], container_overlay);
        overlay::merge_pod(&mut pod, spec.pod)?;
        pod.affinity.get_or_insert_default().pod_anti_affinity.get_or_insert(pod::node_anti_affinity(&self.app));
        if !self.storage.ephemeral {
            pod.volumes.get_or_insert_default().retain(|volume| volume.name != "data");
        }

        // etcd reads its certificate anew for each connection, but its CAs only as it starts. It accepts a new CA's leaves by
        // their bridge, so a rotation needs just one round of restarts, to forget the old CA.
        let mut read = references::of(&pod)?;
        read.retain(|each| each.source.kind == SourceKind::Secret || each.source.name() != self.admission_name());
        read[0].keys = Some(vec![OLDEST_FILE.into()]);

        names::check_labels("spec.overlay.metadata.labels", metadata.labels.iter().flatten())?;
        let labels = |ours| metadata.labels.clone().into_iter().flatten().chain(ours).collect();
        let mut own_metadata = self.metadata(self.name.clone());
        (own_metadata.labels, own_metadata.annotations) =
            (Some(labels(pod::app_labels(&self.app))), metadata.annotations.clone());
        let set = typed(json!({
            "metadata": own_metadata,
            "spec": {
                "replicas": count,
                "serviceName": self.peers_name(),
                "selector": pod::app_selector(&self.app),
                // No member is ready without a quorum, and only we can tell when one may restart.
                "podManagementPolicy": "Parallel",
                "updateStrategy": {"type": "OnDelete"},
                "volumeClaimTemplates": (!self.storage.ephemeral).then(|| [self.claim_template()]),
                "template": {
                    "metadata": {
                        "labels": labels(self.serving_labels()),
                        "annotations": metadata.annotations,
                        "finalizers": metadata.finalizers,
                    },
                    "spec": pod,
                },
            },
        }));
        Ok(Members { set, read })
    }

    /// Ends well only if a member could be admitted, placed and pulled, and its flags read. Naming the member's claim places
    /// it where that is, and no container mounts it.
    pub fn trial(&self, app: &str, ordinal: usize, volume_size: u64) -> Result<Pod, Problem> {
        let mut pod = self.members(1, volume_size)?.pod();
        pod.containers.truncate(1);
        let main = &mut pod.containers[0];
        main.command.get_or_insert_default().push("--version".into());
        (main.ports, main.readiness_probe, main.liveness_probe) = (None, None, None);
        main.volume_mounts.get_or_insert_default().retain(|mount| mount.name != "data");
        let claim = json!({"name": "data", "persistentVolumeClaim": {"claimName": claim_name(&self.name, ordinal)}});
        pod.volumes.get_or_insert_default().push(typed(claim));
        pod.affinity.iter_mut().for_each(|affinity| affinity.pod_anti_affinity = None);
        (pod.init_containers, pod.topology_spread_constraints, pod.restart_policy) = (None, None, Some("Never".into()));
        let name = format!("{}-trial-{:.4}", self.name, hex::encode(sha256(json!(pod).to_string().as_bytes())));
        Ok(Pod { metadata: pod::run_once_metadata(name, pod::app_labels(app)), spec: Some(pod), status: None })
    }

    fn claim_template(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data"},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.storage.storage_class_name,
                "resources": {"requests": {"storage": quantity::text(self.size)}},
            },
        })
    }

    /// As the StatefulSet would make it.
    pub fn claim(&self, ordinal: usize) -> PersistentVolumeClaim {
        PersistentVolumeClaim {
            metadata: self.metadata(claim_name(&self.name, ordinal)),
            ..typed(self.claim_template())
        }
    }

    fn pod(&self, volume_size: u64, variables: &[&str]) -> Result<PodSpec, Problem> {
        let flags = self.flags(volume_size)?;
        let arguments = flags.arguments().map(|argument| flags::escape(&argument, variables));
        let main = pod::restricted_container("etcd", &[]);
        let health = |path| json!({"path": path, "port": METRICS_PORT});
        Ok(typed(json!({
            "automountServiceAccountToken": false,
            // etcd takes any ETCD_* variable as a flag, and a Service named etcd would set some.
            "enableServiceLinks": false,
            "securityContext": pod::restricted_context(),
            "topologySpreadConstraints": pod::zone_spread(&self.app),
            "volumes": [{"name": "tls", "secret": {"secretName": super::member_secret(&self.name)}}, {"name": "data", "emptyDir": {}}],
            "containers": [{
                "name": main.name,
                "image": self.image,
                "command": (["/usr/local/bin/etcd".into()].into_iter().chain(arguments).collect::<Vec<_>>()),
                "env": [{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
                "envFrom": [{"configMapRef": {"name": self.admission_name()}}],
                "ports": [
                    {"name": "client", "containerPort": CLIENT_PORT},
                    {"name": "peer", "containerPort": PEER_PORT},
                    {"name": "metrics", "containerPort": METRICS_PORT},
                ],
                // A full store still serves the reads and deletes that free it.
                "readinessProbe": {"httpGet": health("/health?exclude=NOSPACE"), "periodSeconds": 1, "timeoutSeconds": 5},
                // Restarting doesn't mend a lost quorum, and mustn't cut a defragmentation or a long start short.
                "livenessProbe": {
                    "httpGet": health("/health?exclude=NOSPACE&exclude=CORRUPT&serializable=true"),
                    "initialDelaySeconds": 120,
                    "timeoutSeconds": 10,
                    "failureThreshold": 18,
                },
                "lifecycle": self.delays_stop.then(|| json!({"preStop": {"sleep": {"seconds": STOP_DELAY_SECONDS}}})),
                "volumeMounts": [{"name": "tls", "mountPath": TLS_DIRECTORY}, {"name": "data", "mountPath": "/var/lib/etcd"}],
                "resources": pod::requests("50m", "64Mi"),
                "securityContext": main.security_context,
                "terminationMessagePolicy": main.termination_message_policy,
            }],
        })))
    }

    fn flags(&self, volume_size: u64) -> Result<Flags, Problem> {
        let mut flags = Flags::new(&self.etcd.spec.settings.extra_args, &[])?;
        if let Some(start) = RESERVED_FLAGS.iter().find(|start| flags.user_sets_any(|name| name.starts_with(*start))) {
            let cure = format!("flags that start with --{start} keep the cluster together, and are ours; remove it");
            return Err(Problem::invalid("spec.extraArgs", cure));
        }
        flags.set("name", "$(POD_NAME)");
        flags.set("data-dir", "/var/lib/etcd/data");
        // Go listens on both families for this address.
        flags.set("listen-client-urls", format!("https://0.0.0.0:{CLIENT_PORT}"));
        // Only with a port of its own does gRPC finish its requests when the member stops. An API server needs no HTTP.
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
        // A peer is known by its certificate's name. DNS lags behind a pod's new address.
        flags.set("peer-cert-allowed-cn", MEMBER_NAME);
        let stage = if self.version.release >= (3, 6) { "" } else { "experimental-" };
        flags.set(&format!("{stage}peer-skip-client-san-verification"), true);
        flags.set(&format!("{stage}watch-progress-notify-interval"), "5s");
        flags.set("quota-backend-bytes", self.quota(volume_size));
        // Longer than the API server's own five minutes, which it leaves in charge. In a shared one they don't compact,
        // and Kubernetes expects history to end within ten minutes. etcd keeps up to twice the retention.
        flags.set("auto-compaction-mode", "periodic");
        flags.set("auto-compaction-retention", if is_shared { "4m" } else { "30m" });
        flags.set("snapshot-count", 10_000);
        Ok(flags)
    }
}
