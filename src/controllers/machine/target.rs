//! Looks up the cluster that a Machine joins: a Cluster of either type, or a ControlPlane.

use std::{net::SocketAddr, sync::Arc};

use kube::ResourceExt;
use serde_json::json;

use crate::{
    api::{
        devops::{Cluster, Host, Machine},
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::{
        host_caches::{self, ControlPlaneSummary, HostCaches, MachineSummary, running_version},
        observed::Managed,
    },
    hosts::{Address, LabelsAndTaints, Settings, steps::NodeConfig},
    lifecycle::Record,
    pki::ClientIdentity,
    render::{
        cluster::{API_PORT, CONTROL_PLANE_HOST_LABEL, ClusterType, Plan, ROOTS},
        control_plane::ChildNames,
        images, token,
    },
    runtime::{ReconcileContext, ReconcileResult},
};

pub struct TargetCluster<'a> {
    /// None if the Machine joins a ControlPlane that has no Cluster.
    pub plan: Option<Plan<'a>>,
    hosted: Option<Arc<Managed<ControlPlaneSummary>>>,
    /// The version that this host should run.
    pub version: Version,
    pub servers: Vec<SocketAddr>,
    /// The operator's client certificate for the cluster.
    pub identity: ClientIdentity,
    /// Whether a new worker can join now, or why it can't.
    pub admits_workers: Result<(), Problem>,
    /// The address of this host's API server. None for a worker.
    pub own_api: Option<SocketAddr>,
    pub is_initialized: bool,
    /// Whether this host is the one that runs `kubeadm init`.
    pub may_init: bool,
    /// The hash of the CA before its first rotation.
    first_authority: Option<String>,
    /// The new CA after a rotation, as PEM.
    pub rotated_ca: Option<String>,
}

fn not_ready(message: impl Into<String>) -> Problem {
    Problem::new(Reason::ClusterNotReady, message)
}

fn invalid_cluster(problem: Problem) -> Problem {
    not_ready(format!("the Machine's Cluster is invalid: {problem}"))
}

pub fn settings(machine: &Machine, cluster: Option<&Cluster>, ignored: &mut Vec<String>) -> Result<Settings, Problem> {
    let inherited = cluster.map(|cluster| Settings::of_cluster(&cluster.spec)).transpose().map_err(invalid_cluster)?;
    let settings = inherited.unwrap_or_default().with_machine(&machine.spec)?;
    let cluster_type = cluster.and_then(|cluster| ClusterType::of(&cluster.spec));
    let machine_type = machine.spec.type_.as_deref();
    let is_other_type =
        machine_type.is_some() && cluster_type.is_some() && ClusterType::parse(machine_type) != cluster_type;
    ignored.extend(settings.ignored.clone());
    ignored.extend(
        is_other_type.then(|| "spec.type: differs from the Cluster's spec.clusterType, which is used instead".into()),
    );
    ignored.extend(machine.spec.finalizers.as_ref().map(|_| "spec.finalizers: use metadata.finalizers".into()));
    Ok(settings)
}

impl<'a> TargetCluster<'a> {
    pub async fn find(
        caches: &HostCaches,
        machine: &Machine,
        cluster: Option<&'a Cluster>,
        host: &Host,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Self> {
        let name = &machine.spec.cluster_name;
        let plan = cluster.map(Plan::new).transpose().map_err(invalid_cluster)?;
        let baremetal = plan.as_ref().filter(|plan| plan.cluster_type == ClusterType::Baremetal);
        let hosted = baremetal.is_none().then(|| ctx.cached(&caches.control_planes, name)).flatten();
        if cluster.is_some_and(|cluster| cluster.metadata.deletion_timestamp.is_some()) {
            return Err(not_ready("the Machine's Cluster is being deleted").into());
        }
        let is_master = machine.labels().contains_key(CONTROL_PLANE_HOST_LABEL);
        let master_ip =
            host.ip.parse().ok().filter(|address| baremetal.is_some_and(|plan| plan.masters.contains(address)));
        if is_master && master_ip.is_none() {
            return Err(not_ready("the host is no longer in the Cluster's spec.machines, and awaits removal").into());
        } else if master_ip.is_some() && !is_master {
            let advice = "is one of the Cluster's control-plane hosts; use a host that is not in its spec.machines";
            return Err(Problem::invalid("spec.machine.ip", advice).into());
        }

        let record = plan.as_ref().and_then(|plan| plan.record.as_ref());
        // A control-plane host runs the version in the Cluster's record, or the spec's before the cluster exists. A
        // worker follows the version that the control plane already runs, because a kubelet must not be newer than the
        // API server.
        let version = match (baremetal, &hosted) {
            (Some(plan), _) if is_master => {
                record.map_or(Some(plan.version.clone()), |record| running_version(&record.version))
            }
            (_, Some(plane)) => plane.contents.version.clone(),
            _ => cluster.and_then(|cluster| running_version(cluster.status.as_ref()?.details.version.as_ref()?)),
        };
        let (version, (prefix, servers)) =
            version.zip(caches.api_access(name, ctx)).ok_or_else(|| host_caches::control_plane_not_ready(name))?;
        let is_first = master_ip.is_some() && baremetal.map(|plan| plan.masters[0]) == master_ip;
        let has_joined = |other: &Arc<MachineSummary>| other.name != machine.name_any() && other.version.is_some();
        let may_init = is_first && record.is_none() && !caches.masters(ctx, name).iter().any(has_joined);
        let identity = host_caches::identity(ctx, &prefix, "operator").await?;
        let stored = hosted.as_ref().and_then(|_| ctx.cached(&caches.shared.config_maps, &ChildNames::of(name).record));
        let stored = stored.map(|map| Record::read(&ChildNames::of(name).record, &map.contents)).transpose()?;
        let trust = stored.unwrap_or_default().trust;
        let rotated = |hash| {
            token::with_hash(&identity.authority, hash)
                .ok_or_else(|| not_ready("waiting for the control plane's new CA"))
        };
        Ok(Self {
            rotated_ca: trust.new_node_authority().map(rotated).transpose()?,
            first_authority: trust.first_authority,
            version,
            servers,
            identity,
            admits_workers: hosted.as_ref().map_or(Ok(()), |plane| admits_workers(&plane.contents)),
            own_api: master_ip.map(|address| SocketAddr::new(address, API_PORT)),
            is_initialized: record.is_some(),
            may_init,
            hosted,
            plan,
        })
    }

    pub async fn node_config(
        &self,
        machine: &Machine,
        address: &Address,
        version: Version,
        desired: &LabelsAndTaints,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<NodeConfig> {
        let plan = self.plan.as_ref();
        let hosted = self.hosted.as_ref().map(|plane| &plane.contents);
        let unreadable = "couldn't parse the CA certificate in the cluster's Secret whose name ends in -operator";
        let authority_hash = token::authority_hash(&self.identity.authority).ok_or(not_ready(unreadable))?;
        let mut control_plane = None;
        if let Some(plan) = plan
            && self.own_api.is_some()
        {
            let suffixes: Vec<&str> = ROOTS.iter().map(|(suffix, ..)| *suffix).chain(["admin"]).collect();
            let secrets = host_caches::secrets(ctx, &plan.name, &suffixes).await?;
            control_plane = Some(plan.control_plane_host(&version, &secrets, self.may_init)?);
        }
        let registry = hosted.map_or(plan.and_then(Plan::image_registry), |plane| plane.images.registry.as_deref());
        Ok(NodeConfig {
            owner: format!(
                "Machine {}/{} (CA {})",
                machine.namespace().unwrap_or_default(),
                machine.name_any(),
                // The first CA's hash keeps the owner the same across rotations. The range skips `sha256:`.
                self.first_authority.as_ref().unwrap_or(&authority_hash).get(7..19).unwrap_or_default()
            ),
            address: address.clone(),
            version,
            endpoint: hosted.map_or(plan.map(Plan::hosts_endpoint), |plane| plane.endpoint.clone()).unwrap_or_default(),
            authority: self.rotated_ca.clone().map_or(self.identity.authority.clone(), String::into_bytes),
            rotated_ca: self.rotated_ca.clone(),
            authority_hash,
            image_registry: registry.unwrap_or(images::KUBERNETES_REGISTRY).trim_end_matches('/').into(),
            names: plan.map(|plan| plan.host_names(self.own_api.map(|api| api.ip()))).unwrap_or_default(),
            families: hosted
                .map(|plane| plane.families.clone())
                .or(plan.map(|plan| plan.network.families()))
                .unwrap_or_default(),
            uses_ipvs: hosted.map_or(plan.is_some_and(Plan::uses_ipvs), |plane| plane.uses_ipvs),
            max_pods: plan.map(|plan| plan.network.pods_per_node),
            taints: json!(desired.taints),
            control_plane,
        })
    }
}

fn admits_workers(plane: &ControlPlaneSummary) -> Result<(), Problem> {
    let readiness =
        ["Ready", "AddonsReady"].into_iter().try_for_each(|type_| plane.conditions.outcome(type_).map(drop));
    readiness.map_err(|problem| not_ready(format!("waiting for the control plane: {problem}")))?;
    match plane.endpoint.as_ref().filter(|endpoint| endpoint.contains(".svc:")) {
        Some(endpoint) => Err(not_ready(format!(
            "the API server's address {endpoint} is internal to the host cluster, so Machines can't reach it. Set the \
             Cluster's publicAlternativeNames, or the ControlPlane's spec.expose"
        ))),
        None => Ok(()),
    }
}
