//! Renders the Machines of a hosts pool, which is a NodeDeployment that takes its nodes from SSHHosts. Each Machine is
//! named after its host's address, so the API server itself keeps two pools from taking the same host.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{ResourceExt, core::ObjectMeta};
use serde_json::json;

use super::{check, node_labels, requested_kubelet};
use crate::{
    api::{
        devops::{Host, Machine, MachineSpec},
        matryoshka::{HostPool, NodeDeployment, SSHHost},
        names::{self, Limit},
        problem::Problem,
    },
    util::{encoding::without_nulls, hash::short_hash},
};

/// Holds the pool's name on its Machines and their Nodes.
pub const POOL_LABEL: &str = "matryoshka.onmetal.de/pool";
/// Holds a hash of the spec on a pool's Machine.
pub const REVISION_ANNOTATION: &str = "matryoshka.onmetal.de/revision";
/// Holds the time at which a pool removed a failed SSHHost. No pool takes that host during the cooldown.
pub const FAILED_ANNOTATION: &str = "matryoshka.onmetal.de/failed-at";
/// Holds an SSHHost's address and the key that it first presented, so that the key stays pinned between Machines.
pub const HOST_KEY_ANNOTATION: &str = "matryoshka.onmetal.de/host-key";
const FAILURE_COOLDOWN: SignedDuration = SignedDuration::from_hours(1);
pub const FIELD: &str = "spec.template.cloud.hosts";

pub struct Plan<'a> {
    pool: &'a NodeDeployment,
    hosts: &'a HostPool,
    pub replace_after: Duration,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
}

pub fn machine_name(node: &str) -> String {
    names::fit(&format!("host-{node}"), Limit::Deployment)
}

/// Returns when a failed host may be taken again.
pub fn cooldown_end(host: &SSHHost) -> Option<Timestamp> {
    host.annotations().get(FAILED_ANNOTATION)?.parse::<Timestamp>().ok()?.checked_add(FAILURE_COOLDOWN).ok()
}

/// Returns the host's pinned key, unless that was pinned for another address.
pub fn pinned_key(host: &SSHHost) -> Option<&str> {
    host.annotations().get(HOST_KEY_ANNOTATION)?.strip_prefix(&host.spec.ip)?.strip_prefix(' ')
}

impl<'a> Plan<'a> {
    pub fn new(pool: &'a NodeDeployment, hosts: &'a HostPool) -> Result<Self, Problem> {
        let (spec, mut ignored) = (&pool.spec, check(&pool.spec)?);
        let cloud_fields = [
            ("template.operatingSystem", spec.template.operating_system.is_some()),
            ("datacenter", spec.datacenter.is_some()),
            ("credentialsSecret", spec.credentials_secret.is_some()),
            ("sshPublicKeys", spec.ssh_public_keys.is_some()),
            ("machineAnnotations", spec.machine_annotations.is_some()),
            ("minReplicas", spec.min_replicas.is_some()),
            ("maxReplicas", spec.max_replicas.is_some()),
            ("deletionPolicy", spec.deletion_policy.is_some()),
        ];
        let set_fields = cloud_fields.into_iter().filter(|(_, is_given)| *is_given);
        ignored.extend(set_fields.map(|(field, _)| format!("spec.{field}: applies only to cloud pools")));
        let note = "spec.template.versions.kubelet: is ignored, because SSHHosts run the cluster's Kubernetes version";
        ignored.extend(requested_kubelet(spec)?.map(|_| note.into()));
        let timeout = hosts.replace_after.as_deref().unwrap_or("10m").parse::<kube::core::Duration>();
        let timeout = timeout
            .map_err(|_| Problem::invalid(format!("{FIELD}.replaceAfter"), "must be a duration, such as 90s or 10m"))?;
        Ok(Self { pool, hosts, replace_after: timeout.into(), ignored })
    }

    pub fn selects(&self, host: &SSHHost) -> bool {
        self.hosts.selector.as_ref().is_none_or(|selector| selector.matches(host.labels()))
    }

    /// Returns the part of the spec that all of the pool's Machines share, which is all but the host.
    pub fn common_spec(&self) -> MachineSpec {
        MachineSpec {
            cluster_name: self.pool.spec.cluster_name.clone(),
            feature: self.hosts.feature.clone(),
            settings: self.hosts.settings.clone(),
            ..Default::default()
        }
    }

    /// `node` is the name of the host's Node.
    pub fn machine(&self, host: &SSHHost, node: &str) -> Machine {
        let pool = names::fit(&self.pool.name_any(), Limit::Label);
        let (ssh, pinned) = (host.spec.clone(), pinned_key(host));
        let mut host = Host {
            ip: ssh.ip,
            port: ssh.port,
            username: ssh.username,
            credentials_secret: Some(ssh.credentials_secret),
            host_keys: ssh.host_keys,
            labels: ssh.labels,
            taints: ssh.taints,
            ..Default::default()
        };
        let labels = host.labels.get_or_insert_default();
        labels.extend(node_labels(&self.pool.spec));
        labels.insert(POOL_LABEL.into(), pool.clone());
        let taints: Vec<_> = host.taints.iter().chain(&self.pool.spec.template.taints).flatten().cloned().collect();
        host.taints = (!taints.is_empty()).then_some(taints);
        let mut spec = MachineSpec { machine: Some(host), ..self.common_spec() };
        let revision = short_hash(without_nulls(json!(spec)).to_string(), 8);
        // The pinned key isn't part of the revision, because pinning it changes nothing on the host.
        if let Some(host) = spec.machine.as_mut().filter(|host| host.host_keys.as_ref().is_none_or(Vec::is_empty)) {
            host.host_keys = pinned.map(|key| vec![key.into()]);
        }
        let metadata = ObjectMeta {
            name: Some(machine_name(node)),
            namespace: self.pool.namespace(),
            labels: Some([(POOL_LABEL.into(), pool)].into()),
            annotations: Some([(REVISION_ANNOTATION.into(), revision)].into()),
            ..Default::default()
        };
        Machine { metadata, spec, status: None }
    }
}
