//! What the controllers of Cluster, Machine and NodeDeployment all watch, and how they reach a cluster's API.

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
    hosts::{Address, Reach},
    pki::ClientIdentity,
    render::{
        class,
        cluster::{API_PORT, CONTROL_PLANE_HOST_LABEL, EtcdMember, Plan, Shape},
        images, network_policies,
        pool::{Facts, hosts::REVISION_ANNOTATION},
    },
    runtime::{
        Cache, ConditionStatus, Ownership, ReconcileContext, ReconcileResult, Report, Runtime, Summary, tenant::Tenant,
    },
    util::files::{Files, secret_files},
};

/// On a Machine that is a control-plane host.
pub const SERVING: &str = "APIServerReady";
pub const LIVE_PODS: &str = "/api/v1/pods?fieldSelector=status.phase!=Succeeded,status.phase!=Failed";

/// What the platform allows.
#[derive(Clone, Default)]
pub struct Policy {
    pub reach: Reach,
    pub inlines_credentials: bool,
    pub network: Option<network_policies::Rules>,
}

pub struct HostCaches {
    pub caches: Arc<Caches>,
    pub clusters: Arc<Cache<Decoded>>,
    pub control_planes: Arc<Cache<Managed<Hosted>>>,
    /// Grouped by their cluster's name.
    pub machines: Arc<Cache<Member>>,
    pub policy: Policy,
}

/// None if it doesn't decode.
pub struct Decoded(pub Option<Cluster>);

impl Summary for Decoded {
    fn new(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        let status = serde_json::from_value(object.data["status"].take()).ok();
        Self(object.try_parse().ok().map(|cluster| Cluster { status, ..cluster }))
    }
}

/// Without the suffix that distributions give a kubelet's version.
pub fn running_version(text: &str) -> Option<Version> {
    Version::parse(text.split('+').next()?).ok()
}

/// A ControlPlane.
pub struct Hosted {
    pub conditions: Conditions,
    pub version: Option<Version>,
    /// Its host and port.
    pub endpoint: Option<String>,
    /// What the names of its Secrets start with.
    pub prefix: Option<String>,
    pub images: images::Sources,
    pub families: Vec<u8>,
    pub uses_ipvs: bool,
}

impl Contents for Hosted {
    fn of(object: DynamicObject) -> Self {
        let (spec, status) = (&class::effective_spec(&object.data), &object.data["status"]);
        let ranges = ["podCIDRs", "serviceCIDRs"]
            .iter()
            .filter_map(|field| spec["network"][field].as_array())
            .max_by_key(|all| all.len());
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
            families: ranges.filter(|all| !all.is_empty()).map_or(vec![4], |all| all.iter().map(family).collect()),
            uses_ipvs: spec["addons"]["kubeProxy"]["mode"] == "ipvs",
        }
    }
}

/// A Machine.
pub struct Member {
    pub ownership: Ownership,
    pub name: String,
    cluster: String,
    /// None unless it is a control-plane host.
    pub api: Option<SocketAddr>,
    /// None until it has joined.
    pub version: Option<Version>,
    /// Whether its API server answered when it last looked.
    pub is_serving: bool,
    /// Whether its host is being changed.
    pub is_locked: bool,
    /// The name that its Node has or would have.
    pub node: String,
    /// When it last looked, whatever its spec was then.
    pub is_ready: bool,
    /// In seconds.
    pub created: i64,
    /// Of a pool's Machine.
    pub revision: Option<String>,
    /// Without those of the steps, for a worker.
    pub conditions: Conditions,
}

impl Summary for Member {
    fn new(object: DynamicObject) -> Self {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let address = spec["machine"]["ip"].as_str().and_then(|text| text.parse().ok());
        let api = address.filter(|_| object.labels().contains_key(CONTROL_PLANE_HOST_LABEL));
        let mut conditions = Conditions::of(&object);
        conditions.0.retain(|each| api.is_some() || !is_step(&each.type_));
        let all = || status["conditions"].as_array().into_iter().flatten();
        let holds = |type_: &str| all().any(|each| each["type"] == type_ && each["status"] == "True");
        Self {
            ownership: Ownership::new(&object.metadata),
            name: object.name_any(),
            cluster: spec["clusterName"].as_str().unwrap_or_default().into(),
            api: api.map(|address| SocketAddr::new(address, API_PORT)),
            version: status["machineInfo"]["kubeletVersion"].as_str().and_then(running_version),
            is_serving: holds(SERVING),
            is_locked: status["locked"] == true,
            node: Address::node_of(spec["machine"]["ip"].as_str().unwrap_or_default(), "").unwrap_or_default(),
            is_ready: holds("Ready"),
            created: object.creation_timestamp().map_or(0, |time| time.0.as_second()),
            revision: object.annotations().get(REVISION_ANNOTATION).cloned(),
            conditions,
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.cluster)
    }
}

impl AsRef<Ownership> for Member {
    fn as_ref(&self) -> &Ownership {
        &self.ownership
    }
}

impl HostCaches {
    /// Without `has_hosts`, Clusters and Machines may be another operator's, and are not watched.
    pub async fn start(runtime: &Arc<Runtime>, caches: Arc<Caches>, policy: Policy, has_hosts: bool) -> Arc<Self> {
        let (clusters, machines) = (ApiResource::erase::<Cluster>(&()), ApiResource::erase::<Machine>(&()));
        let (clusters, machines) = match has_hosts {
            true => (Cache::whole(runtime, clusters).await, Cache::whole(runtime, machines).await),
            false => (Cache::empty(runtime, clusters), Cache::empty(runtime, machines)),
        };
        let control_planes = Cache::whole(runtime, ApiResource::erase::<ControlPlane>(&())).await;
        Arc::new(Self { caches, clusters, control_planes, machines, policy })
    }

    pub fn check_exists(&self, name: &str, ctx: &mut ReconcileContext) -> Result<(), Problem> {
        if ctx.cached(&self.clusters, name).is_some() || ctx.cached(&self.control_planes, name).is_some() {
            return Ok(());
        }
        let message = format!("spec.clusterName: there is no Cluster or ControlPlane {name:?} in this namespace");
        Err(Problem::new(Reason::ClusterNotReady, message))
    }

    /// The Cluster of this name, if its control plane is on hosts.
    fn baremetal(&self, name: &str, ctx: &mut ReconcileContext) -> Option<Cluster> {
        let cluster = ctx.cached(&self.clusters, name)?;
        cluster.0.as_ref().filter(|it| Shape::parse(it.spec.cluster_type.as_deref()) == Some(Shape::Baremetal)).cloned()
    }

    /// The prefix of the cluster's Secrets, and where its API is. It needs no valid spec, so that deletion doesn't.
    pub fn way_in(&self, name: &str, ctx: &mut ReconcileContext) -> Option<(String, Vec<SocketAddr>)> {
        if self.baremetal(name, ctx).is_some() {
            return Some((name.into(), self.allowed(self.masters(ctx, name).iter().filter_map(|master| master.api))));
        }
        let plane = ctx.cached(&self.control_planes, name).filter(|plane| !plane.ownership.is_terminating)?;
        Some((plane.contents.prefix.clone()?, self.service_address(ctx, name).into_iter().collect()))
    }

    pub fn facts(&self, name: &str, ctx: &mut ReconcileContext) -> Result<Facts, Problem> {
        let of_hosts = |cluster: Cluster| {
            let version = running_version(cluster.status.as_ref()?.details.version.as_ref()?)?;
            Some(Facts { version, families: Plan::new(&cluster).ok()?.network.families() })
        };
        let of_pods =
            |plane: &Hosted| Some(Facts { version: plane.version.clone()?, families: plane.families.clone() });
        let facts = match self.baremetal(name, ctx) {
            Some(cluster) => of_hosts(cluster),
            None => ctx.cached(&self.control_planes, name).and_then(|plane| of_pods(&plane.contents)),
        };
        facts.ok_or_else(|| starting(name))
    }

    pub fn masters(&self, ctx: &mut ReconcileContext, cluster: &str) -> Vec<Arc<Member>> {
        ctx.group(&self.machines, cluster).into_iter().filter(|member| member.api.is_some()).collect()
    }

    pub fn service_address(&self, ctx: &mut ReconcileContext, control_plane: &str) -> Option<SocketAddr> {
        ctx.cached(&self.caches.services, control_plane)?.contents.address()
    }

    /// Those that a spec may make us dial.
    pub fn allowed(&self, servers: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
        servers.into_iter().filter(|server| self.policy.reach.check(server.ip()).is_ok()).collect()
    }
}

pub fn starting(cluster: &str) -> Problem {
    Problem::new(Reason::ClusterNotReady, format!("waiting for the control plane of {cluster:?}"))
}

/// A client for the first of the API servers that is ready.
pub async fn answering(servers: &[SocketAddr], identity: &ClientIdentity) -> Result<Tenant, Problem> {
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
    conditions.any(|each| each.type_ == "Ready" && each.status == "True")
}

/// The Secrets with these suffixes that exist.
pub async fn secrets<'a>(
    ctx: &mut ReconcileContext,
    prefix: &str,
    suffixes: &[&'a str],
) -> ReconcileResult<BTreeMap<&'a str, Files>> {
    let mut found = BTreeMap::new();
    for suffix in suffixes {
        let name = format!("{prefix}-{suffix}");
        names::check_object_name("spec.clusterName", &name)?;
        found.extend(ctx.secret(&name).await?.map(|secret| (*suffix, secret_files(secret))));
    }
    Ok(found)
}

pub async fn identity(ctx: &mut ReconcileContext, prefix: &str, suffix: &str) -> ReconcileResult<ClientIdentity> {
    let missing = || Problem::new(Reason::ClusterNotReady, format!("waiting for Secret \"{prefix}-{suffix}\""));
    Ok(ClientIdentity::of_secret(secrets(ctx, prefix, &[suffix]).await?.remove(suffix).ok_or_else(missing)?))
}

/// How far one step is. Each is a condition, with the reasons that scripts know.
#[derive(Clone, Copy)]
pub enum Stage<'a> {
    Done,
    Skipped,
    Waiting(&'a str),
    Failed(&'a str),
}

impl<'a> Stage<'a> {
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
    let note = |pod: Pod| {
        let image = pod.spec.as_ref().and_then(|spec| spec.containers.first()?.image.as_deref());
        members.extend(image.and_then(|image| EtcdMember::new(image, is_ready(&pod))));
    };
    let path = "/api/v1/namespaces/kube-system/pods?labelSelector=tier=control-plane,component=etcd";
    api.each(path, note).await.map_err(|error| error.problem())?;
    Ok(members)
}

pub fn is_step(condition: &str) -> bool {
    condition.starts_with("Ensure")
}
