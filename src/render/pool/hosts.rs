//! A hosts pool's Machines. Each is named after its host's address, so the API server itself
//! keeps two pools from taking one host.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::{asked_kubelet, check, node_labels};
use crate::{
    api::{
        devops::{Host, Machine, MachineSpec},
        matryoshka::{HostPool, NodeDeployment, SSHHost},
        names::{self, Limit},
        problem::Problem,
    },
    render::typed,
    util::{encoding::without_nulls, hash::short_hash},
};

/// On a pool's Machines and their Nodes. It holds the pool's name.
pub const POOL_LABEL: &str = "matryoshka.onmetal.de/pool";
/// On a pool's Machine: a hash of its spec.
pub const REVISION_ANNOTATION: &str = "matryoshka.onmetal.de/revision";
/// On an SSHHost that a pool gave up: when. No pool takes it for a while.
pub const FAILED_ANNOTATION: &str = "matryoshka.onmetal.de/failed-at";
const REST_AFTER_FAILURE: SignedDuration = SignedDuration::from_hours(1);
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

/// When a host that failed may be taken again.
pub fn rests_until(host: &SSHHost) -> Option<Timestamp> {
    host.annotations().get(FAILED_ANNOTATION)?.parse::<Timestamp>().ok()?.checked_add(REST_AFTER_FAILURE).ok()
}

impl<'a> Plan<'a> {
    pub fn new(pool: &'a NodeDeployment, hosts: &'a HostPool) -> Result<Self, Problem> {
        let (spec, mut ignored) = (&pool.spec, check(&pool.spec)?);
        let of_clouds = [
            ("template.operatingSystem", spec.template.operating_system.is_some()),
            ("datacenter", spec.datacenter.is_some()),
            ("credentialsSecret", spec.credentials_secret.is_some()),
            ("sshPublicKeys", spec.ssh_public_keys.is_some()),
            ("machineAnnotations", spec.machine_annotations.is_some()),
            ("minReplicas", spec.min_replicas.is_some()),
            ("maxReplicas", spec.max_replicas.is_some()),
            ("deletionPolicy", spec.deletion_policy.is_some()),
        ];
        let given = of_clouds.into_iter().filter(|(_, is_given)| *is_given);
        ignored.extend(given.map(|(field, _)| format!("spec.{field}: is for pools in a cloud")));
        ignored
            .extend(asked_kubelet(spec)?.map(|_| "spec.template.versions.kubelet: hosts follow their cluster".into()));
        let patience = hosts.replace_after.as_deref().unwrap_or("10m").parse::<kube::core::Duration>();
        let patience =
            patience.map_err(|_| Problem::invalid(format!("{FIELD}.replaceAfter"), "write it as in 90s or 10m"))?;
        Ok(Self { pool, hosts, replace_after: patience.into(), ignored })
    }

    pub fn selects(&self, host: &SSHHost) -> bool {
        self.hosts.selector.as_ref().is_none_or(|selector| selector.matches(host.labels()))
    }

    /// With no host, for checking what all have in common.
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
        let (pool, mut host): (_, Host) = (names::fit(&self.pool.name_any(), Limit::Label), typed(json!(host.spec)));
        let labels = host.labels.get_or_insert_default();
        labels.extend(node_labels(&self.pool.spec));
        labels.insert(POOL_LABEL.into(), pool.clone());
        let taints: Vec<_> = host.taints.iter().chain(&self.pool.spec.template.taints).flatten().cloned().collect();
        host.taints = (!taints.is_empty()).then_some(taints);
        let spec = MachineSpec { machine: Some(host), ..self.common_spec() };
        let revision = short_hash(without_nulls(json!(spec)).to_string(), 8);
        let metadata = json!({
            "name": machine_name(node),
            "namespace": self.pool.namespace(),
            "labels": {POOL_LABEL: pool},
            "annotations": {REVISION_ANNOTATION: revision},
        });
        Machine { metadata: typed(metadata), spec, status: None }
    }
}
