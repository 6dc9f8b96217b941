//! The cluster that a Machine joins: a Cluster of either type, or a ControlPlane.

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
        host_caches::{self, HostCaches, Hosted, Member, running_version},
        observed::Managed,
    },
    hosts::{Address, Marks, Settings, steps::Membership},
    pki::ClientIdentity,
    render::{
        cluster::{API_PORT, CONTROL_PLANE_HOST_LABEL, Plan, ROOTS, Shape},
        control_plane::{ChildNames, Record},
        images, token,
    },
    runtime::{ReconcileContext, ReconcileResult},
};

pub struct Target<'a> {
    /// None for a ControlPlane alone.
    pub plan: Option<Plan<'a>>,
    hosted: Option<Arc<Managed<Hosted>>>,
    /// What this host should run.
    pub version: Version,
    pub servers: Vec<SocketAddr>,
    /// The operator's.
    pub identity: ClientIdentity,
    pub admits_workers: Result<(), Problem>,
    /// None unless this is a control-plane host.
    pub own_api: Option<SocketAddr>,
    pub is_founded: bool,
    pub may_found: bool,
    /// The hash of the CA before its first rotation.
    first_authority: Option<String>,
    /// The CA that a rotation has led to, as PEM.
    pub rotated_authority: Option<String>,
}

fn not_ready(message: impl Into<String>) -> Problem {
    Problem::new(Reason::ClusterNotReady, message)
}

fn of_cluster(problem: Problem) -> Problem {
    not_ready(format!("its Cluster is at fault: {problem}"))
}

pub fn settings(machine: &Machine, cluster: Option<&Cluster>, ignored: &mut Vec<String>) -> Result<Settings, Problem> {
    let inherited = cluster.map(|cluster| Settings::of_cluster(&cluster.spec)).transpose().map_err(of_cluster)?;
    let settings = inherited.unwrap_or_default().with_machine(&machine.spec)?;
    let shape = cluster.and_then(|cluster| Shape::parse(cluster.spec.cluster_type.as_deref()));
    let is_other_type =
        machine.spec.type_.is_some() && shape.is_some() && Shape::parse(machine.spec.type_.as_deref()) != shape;
    ignored.extend(settings.ignored.clone());
    ignored.extend(is_other_type.then(|| "spec.type: the Cluster's clusterType decides".into()));
    ignored.extend(machine.spec.finalizers.as_ref().map(|_| "spec.finalizers: finalizers are in metadata".into()));
    Ok(settings)
}

impl<'a> Target<'a> {
    pub async fn find(
        caches: &HostCaches,
        machine: &Machine,
        cluster: Option<&'a Cluster>,
        host: &Host,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Self> {
        let name = &machine.spec.cluster_name;
        let plan = cluster.map(Plan::new).transpose().map_err(of_cluster)?;
        let baremetal = plan.as_ref().filter(|plan| plan.shape == Shape::Baremetal);
        let hosted = baremetal.is_none().then(|| ctx.cached(&caches.control_planes, name)).flatten();
        if cluster.is_some_and(|cluster| cluster.metadata.deletion_timestamp.is_some()) {
            return Err(not_ready("its Cluster is being deleted").into());
        }
        let is_master = machine.labels().contains_key(CONTROL_PLANE_HOST_LABEL);
        let own = host.ip.parse().ok().filter(|address| baremetal.is_some_and(|plan| plan.masters.contains(address)));
        if is_master && own.is_none() {
            return Err(not_ready(
                "the host is not in its Cluster's spec.machines, and so is left as it is until its turn to go",
            )
            .into());
        } else if own.is_some() && !is_master {
            return Err(Problem::invalid("spec.machine.ip", "is one of the Cluster's control-plane hosts").into());
        }

        let record = plan.as_ref().and_then(|plan| plan.record.as_ref());
        let version = match (baremetal, &hosted) {
            (Some(plan), _) if is_master => {
                record.map_or(Some(plan.version.clone()), |record| running_version(&record.version))
            }
            (_, Some(plane)) => plane.contents.version.clone(),
            _ => cluster.and_then(|cluster| running_version(cluster.status.as_ref()?.details.version.as_ref()?)),
        };
        let (version, (prefix, servers)) =
            version.zip(caches.way_in(name, ctx)).ok_or_else(|| host_caches::starting(name))?;
        let is_first = own.is_some() && baremetal.map(|plan| plan.masters[0]) == own;
        let is_rival = |other: &Arc<Member>| other.name != machine.name_any() && other.version.is_some();
        let may_found = is_first && record.is_none() && !caches.masters(ctx, name).iter().any(is_rival);
        let identity = host_caches::identity(ctx, &prefix, "operator").await?;
        let stored = hosted.as_ref().and_then(|_| ctx.cached(&caches.caches.config_maps, &ChildNames::of(name).record));
        let trust = stored
            .map(|map| Record::read(&ChildNames::of(name).record, &map.contents))
            .transpose()?
            .unwrap_or_default()
            .trust;
        let rotated = |hash| {
            token::with_hash(&identity.authority, hash)
                .ok_or_else(|| not_ready("waiting for the control plane's new CA"))
        };
        Ok(Self {
            rotated_authority: trust.moved_to().map(rotated).transpose()?,
            first_authority: trust.first_authority,
            version,
            servers,
            identity,
            admits_workers: hosted.as_ref().map_or(Ok(()), |plane| admits_workers(&plane.contents)),
            own_api: own.map(|address| SocketAddr::new(address, API_PORT)),
            is_founded: record.is_some(),
            may_found,
            hosted,
            plan,
        })
    }

    pub async fn membership(
        &self,
        machine: &Machine,
        address: &Address,
        version: Version,
        marks: &Marks,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Membership> {
        let (plan, hosted) = (self.plan.as_ref(), self.hosted.as_ref().map(|plane| &plane.contents));
        let authority_hash =
            token::authority_hash(&self.identity.authority).ok_or(not_ready("the cluster's CA can't be read"))?;
        let mut control_plane = None;
        if let Some(plan) = plan.filter(|_| self.own_api.is_some()) {
            let suffixes: Vec<&str> = ROOTS.iter().map(|root| root.0).chain(["admin"]).collect();
            control_plane = Some(plan.control_plane_host(
                &version,
                &host_caches::secrets(ctx, &plan.name, &suffixes).await?,
                self.may_found,
            )?);
        }
        let registry = hosted.map_or(plan.and_then(Plan::image_registry), |plane| plane.images.registry.as_deref());
        Ok(Membership {
            owner: format!(
                "Machine {}/{} (CA {})",
                machine.namespace().unwrap_or_default(),
                machine.name_any(),
                self.first_authority.as_ref().unwrap_or(&authority_hash).get(7..19).unwrap_or_default()
            ),
            address: address.clone(),
            version,
            endpoint: hosted.map_or(plan.map(Plan::hosts_endpoint), |plane| plane.endpoint.clone()).unwrap_or_default(),
            authority: self.rotated_authority.clone().map_or(self.identity.authority.clone(), String::into_bytes),
            rotated_authority: self.rotated_authority.clone(),
            authority_hash,
            image_registry: registry.unwrap_or(images::KUBERNETES_REGISTRY).trim_end_matches('/').into(),
            names: plan.map(|plan| plan.host_names(self.own_api.map(|own| own.ip()))).unwrap_or_default(),
            families: hosted
                .map(|plane| plane.families.clone())
                .or(plan.map(|plan| plan.network.families()))
                .unwrap_or_default(),
            uses_ipvs: hosted.map_or(plan.is_some_and(Plan::uses_ipvs), |plane| plane.uses_ipvs),
            max_pods: plan.map(|plan| plan.network.pods_per_node),
            taints: json!(marks.taints),
            control_plane,
        })
    }
}

fn admits_workers(plane: &Hosted) -> Result<(), Problem> {
    let parts = ["Ready", "AddonsReady"].into_iter().try_for_each(|type_| plane.conditions.outcome(type_).map(drop));
    parts.map_err(|problem| not_ready(format!("waiting for the control plane: {problem}")))?;
    match plane.endpoint.as_ref().filter(|endpoint| endpoint.contains(".svc:")) {
        Some(endpoint) => Err(not_ready(format!(
            "no host can reach {endpoint}. Set the Cluster's publicAlternativeNames, or the ControlPlane's spec.expose"
        ))),
        None => Ok(()),
    }
}
