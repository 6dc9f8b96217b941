//! The resources that a ControlPlane owns, and what they say of themselves.

use std::{net::IpAddr, sync::Arc};

use kube::{Resource, ResourceExt, api::DynamicObject};
use serde::Serialize;
use serde_json::Value;

use super::{Outcome, versions::Versions};
use crate::{
    api::{
        matryoshka::{
            ControlPlaneState, Etcd, KubeAPIServer, KubeControllerManager, KubeScheduler, Kubeconfig,
            MEMBERS_SHARE_NODE,
        },
        problem::Problem,
        version::Version,
    },
    controllers::observed::{Conditions, Contents, Managed, watch},
    render::{
        control_plane::{ChildNames, Endpoint, Plan, Release, relocate, relocate_audit, relocate_problem},
        etcd::{RESET_ANNOTATION, rebuild::Rebuilding},
    },
    runtime::{
        Cache, ConditionStatus, INHERITED_SUSPENSION, Lifetime, ReconcileContext, ReconcileResult, Report, Runtime,
    },
};

/// The conditions of an Etcd that its ControlPlane repeats.
const ETCD_WARNINGS: [&str; 2] = ["StoreNearlyFull", MEMBERS_SHARE_NODE];

pub struct Child {
    /// Its `Ready` condition, as far as that speaks of its current spec.
    pub ready: Outcome,
    /// What it says is left to do although it is ready.
    pub unfinished: Option<Problem>,
    pub version: Option<Version>,
    has_reported: bool,
    image: Option<String>,
    replicas: i32,
    pub ready_replicas: i32,
    available_replicas: i32,
    updated_replicas: i32,
    selector: Option<String>,
    /// The types and messages of those `ETCD_WARNINGS` that it has.
    warnings: Vec<(&'static str, String)>,
    ignored: Option<String>,
    /// Of a KubeAPIServer.
    pub advertise_address: Option<IpAddr>,
    /// Of an Etcd, and as a component has been told it.
    started_over: Option<String>,
    store_mark: Option<String>,
    pub rebuilding: Option<Rebuilding>,
    has_webhook: bool,
    is_suspended: bool,
    inherits_suspension: bool,
}

impl Contents for Child {
    fn of(object: DynamicObject) -> Self {
        let (spec, status) = (&object.data["spec"], &object.data["status"]);
        let text = |value: &Value| value.as_str().map(String::from);
        let count = |field| status[field].as_i64().and_then(|count| count.try_into().ok()).unwrap_or(0);
        let is_current = status["observedGeneration"].as_i64() == object.metadata.generation;
        let conditions = Conditions::of(&object);
        let message = |type_: &str| conditions.get(type_).map(|condition| condition.message.clone());
        Self {
            ready: match object.metadata.deletion_timestamp {
                None => conditions.outcome("Ready"),
                Some(_) => Conditions(Vec::new()).outcome("Ready"),
            },
            unfinished: conditions.unfinished(),
            version: spec["version"].as_str().and_then(|text| Version::parse(text).ok()),
            has_reported: status.is_object(),
            image: text(&spec["image"]),
            replicas: count("replicas"),
            ready_replicas: count("readyReplicas"),
            available_replicas: count("availableReplicas"),
            updated_replicas: if is_current { count("updatedReplicas") } else { 0 },
            selector: text(&status["selector"]),
            warnings: ETCD_WARNINGS.into_iter().filter_map(|type_| Some((type_, message(type_)?))).collect(),
            advertise_address: spec["advertiseAddress"].as_str().and_then(|text| text.parse().ok()),
            ignored: message("FieldsIgnored"),
            started_over: object.annotations().get(RESET_ANNOTATION).cloned(),
            store_mark: text(&spec["overlay"]["metadata"]["annotations"][RESET_ANNOTATION]),
            rebuilding: Rebuilding::of(object.annotations()),
            has_webhook: spec["audit"]["webhookKubeconfigSecret"].is_object(),
            is_suspended: spec["suspend"] == true,
            inherits_suspension: object.annotations().contains_key(INHERITED_SUSPENSION),
        }
    }
}

type Kind = Arc<Cache<Managed<Child>>>;

pub struct Kinds {
    pub etcds: Kind,
    pub api_servers: Kind,
    controller_managers: Kind,
    schedulers: Kind,
    pub kubeconfigs: Kind,
}

impl Kinds {
    pub async fn start(runtime: &Arc<Runtime>) -> Self {
        Self {
            etcds: watch::<Etcd, _>(runtime).await,
            api_servers: watch::<KubeAPIServer, _>(runtime).await,
            controller_managers: watch::<KubeControllerManager, _>(runtime).await,
            schedulers: watch::<KubeScheduler, _>(runtime).await,
            kubeconfigs: watch::<Kubeconfig, _>(runtime).await,
        }
    }

    pub fn store_mark(&self, parts: &ChildNames, ctx: &mut ReconcileContext) -> Option<String> {
        ctx.cached(&self.etcds, &parts.etcd)?.contents.started_over.clone()
    }

    /// A child that a person suspended is theirs to resume.
    pub async fn propagate_suspension(
        &self,
        parts: &ChildNames,
        is_suspended: bool,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let components = [&self.api_servers, &self.controller_managers, &self.schedulers];
        let names = [&parts.api_server, &parts.controller_manager, &parts.scheduler];
        let kubeconfigs = names.into_iter().chain([&parts.sites, &parts.audit]).map(|name| (&self.kubeconfigs, name));
        for (kind, name) in components.into_iter().zip(names).chain(kubeconfigs).chain([(&self.etcds, &parts.etcd)]) {
            let Some(child) = ctx.cached(kind, name).filter(|child| ctx.owns(&child.ownership)) else { continue };
            if if is_suspended { !child.contents.is_suspended } else { child.contents.inherits_suspension } {
                ctx.propagate_suspension(kind, name).await?;
            }
        }
        Ok(())
    }
}

pub struct Children {
    etcd: Option<Arc<Managed<Child>>>,
    /// How it is with the shared etcd, in place of that.
    pub shared_store: Option<Outcome>,
    /// A component is None until it is due.
    pub api_server: Option<Arc<Managed<Child>>>,
    /// The controller manager and the scheduler.
    pub clients: [Option<Arc<Managed<Child>>>; 2],
    kubeconfigs: Vec<Arc<Managed<Child>>>,
    audit: Option<Arc<Managed<Child>>>,
}

impl Children {
    pub async fn keep(
        kinds: &Kinds,
        plan: &Plan<'_>,
        endpoint: &Endpoint,
        versions: &Versions,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Self> {
        let etcd = match plan.etcd() {
            Some(etcd) => Some(ensure(plan, &kinds.etcds, &etcd, ctx).await?),
            None => None,
        };
        let store_mark = etcd.as_ref().and_then(|etcd| etcd.contents.started_over.clone());
        // An API server from before an empty start would fill its clients' caches with the old data, for good.
        let servers = ctx.cached(&kinds.api_servers, &plan.children.api_server);
        let have_restarted =
            servers.is_some_and(|it| it.contents.store_mark == store_mark && it.contents.ready.is_ok());
        let mut release = |kind: &Kind, name: &str, version: &Version| {
            let child = ctx.cached(kind, name);
            let waiting = child.as_ref().filter(|_| !have_restarted && name != plan.children.api_server);
            let store_mark = waiting.map_or(&store_mark, |child| &child.contents.store_mark).clone();
            let same = child.filter(|child| child.contents.version.as_ref() == Some(version));
            Release {
                version: version.clone(),
                earlier_image: same.and_then(|child| child.contents.image.clone()),
                store_mark,
            }
        };
        let parts = &plan.children;
        let server = plan.api_server(endpoint, &release(&kinds.api_servers, &parts.api_server, &versions.servers))?;
        let manager = plan.controller_manager(&release(
            &kinds.controller_managers,
            &parts.controller_manager,
            &versions.clients,
        ))?;
        let scheduler = plan.scheduler(&release(&kinds.schedulers, &parts.scheduler, &versions.clients))?;

        let mut kubeconfigs = Vec::new();
        for kubeconfig in plan.kubeconfigs(endpoint) {
            kubeconfigs.push(ensure(plan, &kinds.kubeconfigs, &kubeconfig, ctx).await?);
        }
        let mut audit = None;
        let servers = ctx.cached(&kinds.api_servers, &parts.api_server);
        if let Some(kubeconfig) = plan.audit_kubeconfig() {
            audit = Some(ensure(plan, &kinds.kubeconfigs, &kubeconfig, ctx).await?);
        } else if servers.is_some_and(|it| it.contents.ready.is_ok() && !it.contents.has_webhook) {
            // Its Secret goes with it, so it stays for as long as an API server may read that.
            ctx.prune(&kinds.kubeconfigs, &parts.audit).await?;
        }
        // The API server starts as soon as its Secrets are there, and waits for etcd.
        let is_due = etcd.iter().chain(&kubeconfigs).chain(&audit).all(|child| child.contents.has_reported);
        let api_server = ensure_once(is_due, plan, &kinds.api_servers, &server, ctx).await?;
        // The controller manager has a long start, but until etcd is up it would only take processor time from that. The
        // scheduler's is short, and it backs off from an API server that isn't there.
        let is_serving = api_server.as_ref().is_some_and(|server| server.contents.ready_replicas > 0);
        let is_due = is_serving || (is_due && etcd.iter().all(|etcd| etcd.contents.ready.is_ok()));
        let clients = [
            ensure_once(is_due, plan, &kinds.controller_managers, &manager, ctx).await?,
            ensure_once(is_serving, plan, &kinds.schedulers, &scheduler, ctx).await?,
        ];
        Ok(Self { etcd, shared_store: None, api_server, clients, kubeconfigs, audit })
    }

    /// None for an external one, which only the API server's readiness speaks of.
    pub fn etcd(&self) -> Option<Outcome> {
        self.etcd.as_ref().map(|etcd| as_part(&etcd.contents.ready, "etcd.managed")).or(self.shared_store.clone())
    }

    pub fn etcd_unfinished(&self) -> Option<Problem> {
        Some(relocate_problem(self.etcd.as_ref()?.contents.unfinished.clone()?, "etcd.managed"))
    }

    pub fn kubeconfig_problem(&self) -> Option<Problem> {
        self.kubeconfigs.iter().find_map(|child| child.contents.ready.clone().err())
    }

    pub fn audit_problem(&self) -> Option<Problem> {
        self.audit.as_ref()?.contents.ready.clone().err().map(relocate_audit)
    }

    pub fn report(&self, report: &mut Report<ControlPlaneState>) {
        let servers = self.api_server.as_ref().map(|servers| &servers.contents);
        report.details.replicas = Some(servers.map_or(0, |servers| servers.replicas));
        report.details.ready_replicas = Some(servers.map_or(0, |servers| servers.ready_replicas));
        report.details.available_replicas = Some(servers.map_or(0, |servers| servers.available_replicas));
        report.details.up_to_date_replicas = Some(servers.map_or(0, |servers| servers.updated_replicas));
        report.details.selector = servers.and_then(|servers| servers.selector.clone());
        // What only its volumes and pods could tell.
        let of_etcd = self.etcd.iter().flat_map(|etcd| &etcd.contents.ignored).flat_map(|text| text.split("; "));
        for ignored in of_etcd.map(|text| relocate(text, "etcd.managed")) {
            if !report.ignored.contains(&ignored) {
                report.ignored.push(ignored);
            }
        }
        for (type_, message) in self.etcd.iter().flat_map(|etcd| &etcd.contents.warnings) {
            report.condition(type_, ConditionStatus::True, type_, message);
        }
    }
}

async fn ensure<K: Resource<DynamicType = ()> + Serialize>(
    plan: &Plan<'_>,
    kind: &Kind,
    desired: &K,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Arc<Managed<Child>>> {
    match ctx.cached(kind, &desired.name_any()).filter(|child| plan.is_frozen && ctx.is_controller_of(&child.ownership))
    {
        Some(child) => Ok(child),
        None => ctx.ensure(kind, desired, Lifetime::Owned).await,
    }
}

/// A child that exists is kept whether or not it is due.
async fn ensure_once<K: Resource<DynamicType = ()> + Serialize>(
    is_due: bool,
    plan: &Plan<'_>,
    kind: &Kind,
    desired: &K,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Option<Arc<Managed<Child>>>> {
    match is_due || ctx.cached(kind, &desired.name_any()).is_some() {
        true => ensure(plan, kind, desired, ctx).await.map(Some),
        false => Ok(None),
    }
}

/// With the child's fields named as the ControlPlane has them.
pub fn as_part(outcome: &Outcome, field: &str) -> Outcome {
    outcome.clone().map_err(|problem| relocate_problem(problem, field))
}
