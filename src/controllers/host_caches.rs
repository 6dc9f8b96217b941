//! The caches that the Cluster, Machine and NodeDeployment controllers share, and their access to a cluster's API.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use futures::future::select_ok;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde::Deserialize;
use serde_json::Value;

use super::observed::{Caches, Conditions, Contents, Managed};
use crate::{
    api::{
        devops::{Cluster, Machine},
        matryoshka::ControlPlane,
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    hosts::{Address, AllowedRanges},
    pki::ClientIdentity,
    render::{
        class,
        cluster::{API_PORT, CONTROL_PLANE_HOST_LABEL, ClusterType, EtcdMember, Plan, RECORD_ANNOTATION},
        images, network_policies,
        pool::{ClusterInfo, hosts::REVISION_ANNOTATION},
    },
    runtime::{
        Cache, ConditionStatus, Ownership, ReconcileContext, ReconcileResult, Report, Runtime, Summary, tenant::Tenant,
    },
    util::files::{Files, secret_files},
};

/// The condition of a control-plane Machine that says whether its API server is ready.
pub const API_SERVER_READY: &str = "APIServerReady";
pub const LIVE_PODS: &str = "/api/v1/pods?fieldSelector=status.phase!=Succeeded,status.phase!=Failed";

/// The operator's settings that restrict what a spec may do.
#[derive(Clone, Default)]
pub struct Policy {
    pub allowed_ranges: AllowedRanges,
    pub inlines_credentials: bool,
    pub network: Option<network_policies::Rules>,
    pub tenant_role: Option<String>,
}

pub struct HostCaches {
    pub shared: Arc<Caches>,
    pub clusters: Arc<Cache<CachedCluster>>,
    pub control_planes: Arc<Cache<Managed<ControlPlaneSummary>>>,
    /// Grouped by their cluster's name.
    pub machines: Arc<Cache<MachineSummary>>,
    pub policy: Policy,
}

/// A Cluster, or None if it doesn't decode.
pub struct CachedCluster(pub Option<Cluster>);

impl Summary for CachedCluster {
    fn new(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        let status = serde_json::from_value(object.data["status"].take()).ok();
        Self(object.try_parse().ok().map(|cluster| Cluster { status, ..cluster }))
    }
}

/// Parses a version without the `+` suffix that distributions add to a kubelet's version.
pub fn running_version(text: &str) -> Option<Version> {
    Version::parse(text.split('+').next()?).ok()
}

/// The fields of a ControlPlane that these controllers need.
pub struct ControlPlaneSummary {
    pub conditions: Conditions,
    pub version: Option<Version>,
    /// The API server's host and port.
    pub endpoint: Option<String>,
    /// The prefix of the control plane's Secret names.
    pub prefix: Option<String>,
    pub images: images::Sources,
    pub families: Vec<u8>,
    pub uses_ipvs: bool,
}

impl Contents for ControlPlaneSummary {
    fn of(object: DynamicObject) -> Self {
        let spec = &class::effective_spec_of(&object.data);
        let status = &object.data["status"];
        let ranges = ["podCIDRs", "serviceCIDRs"]
            .iter()
            .filter_map(|field| spec["network"][field].as_array())
            .max_by_key(|ranges| ranges.len());
        let family = |range: &Value| if range.as_str().is_some_and(|text| text.contains(':')) { 6 } else { 4 };
        Self {
            conditions: Conditions::of(&object),
            version: status["version"].as_str().and_then(running_version),
            endpoint: status["endpoint"].as_str().map(|url| url.trim_start_matches("https://").into()),
            prefix: status["kubeconfigSecret"]
                .as_str()
                .and_then(|name| name.strip_suffix("-kubeconfig"))
                .map(String::from),
            images: Deserialize::deserialize(spec).unwrap_or_default(),
            families: ranges
                .filter(|ranges| !ranges.is_empty())
                .map_or(vec![4], |ranges| ranges.iter().map(family).collect()),
            uses_ipvs: spec["addons"]["kubeProxy"]["mode"] == "ipvs",
        }
    }
}

/// The fields of a Machine that these controllers need.
pub struct MachineSummary {
    pub ownership: Ownership,
    pub name: String,
    cluster: String,
    /// The address of the host's API server. None for a worker.
    pub api: Option<SocketAddr>,
    /// The kubelet's version. None until the host has joined.
    pub version: Option<Version>,
    /// Whether the host's API server answered the last probe.
    pub is_serving: bool,
    /// Whether the host is being changed.
    pub is_locked: bool,
    /// The name that the Machine's Node has or will have.
    pub node: String,
    /// The last Ready condition, even if it is for an older generation.
    pub is_ready: bool,
    /// The creation time in Unix seconds.
    pub created: i64,
    /// The hash of the spec, if a pool created the Machine.
    pub revision: Option<String>,
    /// The SSH host key that the Machine has pinned, if a pool created it.
    pub host_key: Option<String>,
    /// For a worker, the steps' conditions are left out.
    pub conditions: Conditions,
}

fn pinned_key(machine: &DynamicObject) -> Option<String> {
    let record: Value = serde_json::from_str(machine.annotations().get(RECORD_ANNOTATION)?).ok()?;
    record["hostKey"].as_str().map(String::from)
}

impl Summary for MachineSummary {
    fn new(object: DynamicObject) -> Self {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let address = spec["machine"]["ip"].as_str().and_then(|text| text.parse().ok());
        let api = if object.labels().contains_key(CONTROL_PLANE_HOST_LABEL) { address } else { None };
        let mut conditions = Conditions::of(&object);
        conditions.0.retain(|condition| api.is_some() || !is_step(&condition.type_));
        let raw_conditions = || status["conditions"].as_array().into_iter().flatten();
        let is_true =
            |type_: &str| raw_conditions().any(|condition| condition["type"] == type_ && condition["status"] == "True");
        Self {
            ownership: Ownership::new(&object.metadata),
            name: object.name_any(),
            cluster: spec["clusterName"].as_str().unwrap_or_default().into(),
            api: api.map(|address| SocketAddr::new(address, API_PORT)),
            version: status["machineInfo"]["kubeletVersion"].as_str().and_then(running_version),
            is_serving: is_true(API_SERVER_READY),
            is_locked: status["locked"] == true,
            node: Address::node_name_of(spec["machine"]["ip"].as_str().unwrap_or_default(), "").unwrap_or_default(),
            is_ready: is_true("Ready"),
            created: object.creation_timestamp().map_or(0, |time| time.0.as_second()),
            revision: object.annotations().get(REVISION_ANNOTATION).cloned(),
            host_key: pinned_key(&object).filter(|_| object.annotations().contains_key(REVISION_ANNOTATION)),
            conditions,
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.cluster)
    }
}

impl AsRef<Ownership> for MachineSummary {
    fn as_ref(&self) -> &Ownership {
        &self.ownership
    }
}

impl HostCaches {
    /// Without `has_hosts`, Clusters and Machines aren't watched, because another operator may manage them.
    pub async fn start(runtime: &Arc<Runtime>, shared: Arc<Caches>, policy: Policy, has_hosts: bool) -> Arc<Self> {
        let clusters = ApiResource::erase::<Cluster>(&());
        let machines = ApiResource::erase::<Machine>(&());
        let (clusters, machines) = match has_hosts {
            true => (Cache::whole(runtime, clusters).await, Cache::whole(runtime, machines).await),
            false => (Cache::empty(runtime, clusters), Cache::empty(runtime, machines)),
        };
        let control_planes = Cache::whole(runtime, ApiResource::erase::<ControlPlane>(&())).await;
        Arc::new(Self { shared, clusters, control_planes, machines, policy })
    }

    pub fn check_exists(&self, name: &str, ctx: &mut ReconcileContext) -> Result<(), Problem> {
        if ctx.cached(&self.clusters, name).is_some() || ctx.cached(&self.control_planes, name).is_some() {
            return Ok(());
        }
        let message = format!("spec.clusterName: there is no Cluster or ControlPlane {name:?} in this namespace");
        Err(Problem::new(Reason::ClusterNotReady, message))
    }

    /// Returns the Cluster with this name, if it is a bare-metal one.
    fn baremetal(&self, name: &str, ctx: &mut ReconcileContext) -> Option<Cluster> {
        let cluster = ctx.cached(&self.clusters, name)?;
        cluster.0.as_ref().filter(|cluster| ClusterType::of(&cluster.spec) == Some(ClusterType::Baremetal)).cloned()
    }

    /// Returns the prefix of the cluster's Secrets and its API addresses. This works even if the cluster's spec is
    /// invalid, because deletion depends on it.
    pub fn api_access(&self, name: &str, ctx: &mut ReconcileContext) -> Option<(String, Vec<SocketAddr>)> {
        if self.baremetal(name, ctx).is_some() {
            return Some((name.into(), self.allowed(self.masters(ctx, name).iter().filter_map(|master| master.api))));
        }
        let plane = ctx.cached(&self.control_planes, name).filter(|plane| !plane.ownership.is_terminating)?;
        Some((plane.contents.prefix.clone()?, self.service_address(ctx, name).into_iter().collect()))
    }

    pub fn cluster_info(&self, name: &str, ctx: &mut ReconcileContext) -> Result<ClusterInfo, Problem> {
        let of_baremetal = |cluster: Cluster| {
            let version = running_version(cluster.status.as_ref()?.details.version.as_ref()?)?;
            Some(ClusterInfo { version, families: Plan::new(&cluster).ok()?.network.families() })
        };
        let of_hosted = |plane: &ControlPlaneSummary| {
            Some(ClusterInfo { version: plane.version.clone()?, families: plane.families.clone() })
        };
        let cluster_info = match self.baremetal(name, ctx) {
            Some(cluster) => of_baremetal(cluster),
            None => ctx.cached(&self.control_planes, name).and_then(|plane| of_hosted(&plane.contents)),
        };
        cluster_info.ok_or_else(|| control_plane_not_ready(name))
    }

    pub fn masters(&self, ctx: &mut ReconcileContext, cluster: &str) -> Vec<Arc<MachineSummary>> {
        ctx.group(&self.machines, cluster).into_iter().filter(|member| member.api.is_some()).collect()
    }

    pub fn service_address(&self, ctx: &mut ReconcileContext, control_plane: &str) -> Option<SocketAddr> {
        ctx.cached(&self.shared.services, control_plane)?.contents.address()
    }

    /// Returns the addresses that the operator is allowed to connect to.
    pub fn allowed(&self, servers: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
        servers.into_iter().filter(|server| self.policy.allowed_ranges.check(server.ip()).is_ok()).collect()
    }
}

pub fn control_plane_not_ready(cluster: &str) -> Problem {
    Problem::new(Reason::ClusterNotReady, format!("waiting for the control plane of {cluster:?}"))
}

/// Returns a client for whichever API server first reports that it is ready.
pub async fn connect_to_any(servers: &[SocketAddr], identity: &ClientIdentity) -> Result<Tenant, Problem> {
    let attempt = |address: &SocketAddr| {
        let (address, tenant) = (*address, Tenant::new(*address, "kubernetes", identity));
        Box::pin(async move {
            let unreachable =
                |error| Problem::new(Reason::Unreachable, format!("the API at {address} doesn't answer: {error}"));
            let tenant = tenant.map_err(unreachable)?;
            tenant.check("/readyz").await.map(|()| tenant).map_err(unreachable)
        })
    };
    if servers.is_empty() {
        return Err(Problem::new(Reason::ClusterNotReady, "the cluster has no API server yet"));
    }
    select_ok(servers.iter().map(attempt).collect::<Vec<_>>()).await.map(|(tenant, _)| tenant)
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// Reads the Secrets with these suffixes, and leaves out those that don't exist.
pub async fn secrets<'a>(
    ctx: &mut ReconcileContext,
    prefix: &str,
    suffixes: &[&'a str],
) -> ReconcileResult<BTreeMap<&'a str, Files>> {
    let mut by_suffix = BTreeMap::new();
    for suffix in suffixes {
        let name = format!("{prefix}-{suffix}");
        names::check_object_name("spec.clusterName", &name)?;
        by_suffix.extend(ctx.secret(&name).await?.map(|secret| (*suffix, secret_files(secret))));
    }
    Ok(by_suffix)
}

pub async fn identity(ctx: &mut ReconcileContext, prefix: &str, suffix: &str) -> ReconcileResult<ClientIdentity> {
    let missing = || Problem::new(Reason::ClusterNotReady, format!("waiting for Secret \"{prefix}-{suffix}\""));
    Ok(ClientIdentity::of_secret(secrets(ctx, prefix, &[suffix]).await?.remove(suffix).ok_or_else(missing)?))
}

/// The state of one step in setting up a Cluster or a Machine. It is reported as a condition, with reasons that users'
/// scripts rely on.
#[derive(Clone, Copy)]
pub enum StepState<'a> {
    Done,
    Skipped,
    Waiting(&'a str),
    Failed(&'a str),
}

impl<'a> StepState<'a> {
    pub fn of<T>(outcome: &'a Result<T, Problem>) -> Self {
        match outcome {
            Ok(_) => Self::Done,
            Err(problem) if problem.reason.is_routine() => Self::Waiting(&problem.message),
            Err(problem) => Self::Failed(&problem.message),
        }
    }

    pub fn report<Details: Clone>(self, report: &mut Report<Details>, step: &str) {
        match self {
            Self::Done => report.condition(step, ConditionStatus::True, "SuccessfulProcess", ""),
            Self::Skipped => report.condition(step, ConditionStatus::True, "SkipProcess", ""),
            Self::Waiting(message) => report.condition(step, ConditionStatus::Unknown, "WaitingProcess", message),
            Self::Failed(message) => report.condition(step, ConditionStatus::False, "FailedProcess", message),
        }
    }
}

/// Lists the members of a bare-metal Cluster's own etcd.
pub async fn etcd_members(api: &Tenant) -> Result<Vec<EtcdMember>, Problem> {
    let mut members = Vec::new();
    let collect = |pod: Pod| {
        let image = pod.spec.as_ref().and_then(|spec| spec.containers.first()?.image.as_deref());
        members.extend(image.and_then(|image| EtcdMember::new(image, is_ready(&pod))));
    };
    let path = "/api/v1/namespaces/kube-system/pods?labelSelector=tier=control-plane,component=etcd";
    api.each(path, collect).await.map_err(|error| error.problem())?;
    Ok(members)
}

pub fn is_step(condition: &str) -> bool {
    condition.starts_with("Ensure")
}
