//! Applies the child resources of a ControlPlane, and reads their status. The children are an Etcd, Kubeconfigs, and
//! the three *components*: a KubeAPIServer, a KubeControllerManager and a KubeScheduler.

use std::{net::IpAddr, sync::Arc};

use kube::{Resource, ResourceExt, api::DynamicObject};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Outcome, Scope, backups};
use crate::{
    api::{
        matryoshka::{
            ControlPlaneState, Etcd, KubeAPIServer, KubeControllerManager, KubeScheduler, Kubeconfig,
            MEMBERS_SHARE_NODE, Rebuild,
        },
        problem::Problem,
        version::Version,
    },
    controllers::observed::{Conditions, Contents, Managed, watch},
    render::{
        control_plane::{ChildNames, ComponentPods, Endpoint, Plan, relocate, relocate_audit, relocate_problem},
        etcd::{RESET_ANNOTATION, rebuild::Rebuilding},
    },
    runtime::{
        Cache, ConditionStatus, INHERITED_SUSPENSION, Lifetime, ReconcileContext, ReconcileResult, Report, Runtime,
    },
};

/// The conditions of an Etcd that its ControlPlane repeats.
const ETCD_WARNINGS: [&str; 2] = ["StoreNearlyFull", MEMBERS_SHARE_NODE];

/// What the ControlPlane needs to know of an Etcd, a component or a Kubeconfig.
pub struct Child {
    /// The `Ready` condition. If that describes an earlier generation, the child counts as rolling out.
    pub ready: Outcome,
    /// What is left to do, even if the child is ready.
    unfinished: Option<Problem>,
    /// The child has a status, of any generation.
    has_reported: bool,
    /// The status describes the current generation.
    is_observed: bool,
    rendered_by: Option<String>,
    is_suspended: bool,
    inherits_suspension: bool,
    /// The message of the condition `FieldsIgnored`.
    ignored: Option<String>,

    pub version: Option<Version>,
    image: Option<String>,
    wanted_replicas: Option<i64>,
    replicas: i32,
    pub ready_replicas: i32,
    available_replicas: i32,
    updated_replicas: i32,
    /// The component's controller couldn't apply the Deployment, as when a Secret is missing.
    has_failed_to_apply: bool,
    selector: Option<String>,
    /// The `reset_id` of the Etcd that a component's pods were started for.
    etcd_reset: Option<String>,
    /// These two are fields of a KubeAPIServer.
    pub advertise_address: Option<IpAddr>,
    has_webhook: bool,

    /// The rest are fields of an Etcd. This one changes when an ephemeral Etcd restarts empty.
    reset_id: Option<String>,
    running_version: Option<Version>,
    is_asleep: bool,
    rebuild: Option<Rebuild>,
    pub rebuilding: Option<Rebuilding>,
    /// The type and the message of each of the `ETCD_WARNINGS` that is true.
    warnings: Vec<(&'static str, String)>,
}

impl Child {
    pub fn is_scaled_to_zero(&self) -> bool {
        self.wanted_replicas == Some(0) && self.is_observed
    }

    /// Whether a pod of the current template is ready, and no pod of an earlier template is left.
    pub fn runs_current_template(&self) -> bool {
        !self.has_failed_to_apply && self.ready_replicas > 0 && self.updated_replicas == self.replicas
    }

    fn is_rolling_out(&self) -> bool {
        self.ready_replicas > 0 && self.ready.is_err() && !self.runs_current_template()
    }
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
            // A terminating child counts as rolling out whatever its status says, because it has to be recreated.
            ready: match object.metadata.deletion_timestamp {
                None => conditions.outcome("Ready"),
                Some(_) => Conditions(Vec::new()).outcome("Ready"),
            },
            unfinished: conditions.unfinished(),
            version: spec["version"].as_str().and_then(|text| Version::parse(text).ok()),
            running_version: status["version"].as_str().and_then(|text| Version::parse(text).ok()),
            has_reported: status.is_object(),
            is_observed: is_current,
            rendered_by: text(&spec["renderedBy"]),
            wanted_replicas: spec["replicas"].as_i64(),
            has_failed_to_apply: conditions.get("DeploymentFailure").is_some_and(|failure| failure.status != "False"),
            is_asleep: spec["asleep"] == true,
            rebuild: serde_json::from_value(spec["rebuild"].clone()).ok(),
            image: text(&spec["image"]),
            replicas: count("replicas"),
            ready_replicas: count("readyReplicas"),
            available_replicas: count("availableReplicas"),
            updated_replicas: if is_current { count("updatedReplicas") } else { 0 },
            selector: text(&status["selector"]),
            warnings: ETCD_WARNINGS.into_iter().filter_map(|type_| Some((type_, message(type_)?))).collect(),
            advertise_address: spec["advertiseAddress"].as_str().and_then(|text| text.parse().ok()),
            ignored: message("FieldsIgnored"),
            reset_id: object.annotations().get(RESET_ANNOTATION).cloned(),
            etcd_reset: text(&spec["overlay"]["metadata"]["annotations"][RESET_ANNOTATION]),
            rebuilding: Rebuilding::of(object.annotations()),
            has_webhook: spec["audit"]["webhookKubeconfigSecret"].is_object(),
            is_suspended: spec["suspend"] == true,
            inherits_suspension: object.annotations().contains_key(INHERITED_SUSPENSION),
        }
    }
}

type ChildCache = Arc<Cache<Managed<Child>>>;

pub struct ChildCaches {
    pub etcds: ChildCache,
    pub api_servers: ChildCache,
    controller_managers: ChildCache,
    schedulers: ChildCache,
    pub kubeconfigs: ChildCache,
}

impl ChildCaches {
    pub async fn start(runtime: &Arc<Runtime>) -> Self {
        Self {
            etcds: watch::<Etcd, _>(runtime).await,
            api_servers: watch::<KubeAPIServer, _>(runtime).await,
            controller_managers: watch::<KubeControllerManager, _>(runtime).await,
            schedulers: watch::<KubeScheduler, _>(runtime).await,
            kubeconfigs: watch::<Kubeconfig, _>(runtime).await,
        }
    }

    /// Returns the cache and the name of the API server, the controller manager and the scheduler.
    pub fn components<'a>(&'a self, names: &'a ChildNames) -> [(&'a ChildCache, &'a String); 3] {
        [
            (&self.api_servers, &names.api_server),
            (&self.controller_managers, &names.controller_manager),
            (&self.schedulers, &names.scheduler),
        ]
    }

    /// Returns a value that changes whenever the control plane's ephemeral etcd restarts empty.
    pub fn etcd_reset(&self, plan: &Plan<'_>, ctx: &mut ReconcileContext) -> Option<String> {
        self.etcd_in_use(plan, ctx)?.contents.reset_id.clone()
    }

    /// Returns the control plane's own Etcd if the data is there. During a move it can exist and not be in use.
    pub fn etcd_in_use(&self, plan: &Plan<'_>, ctx: &mut ReconcileContext) -> Option<Arc<Managed<Child>>> {
        if plan.record.datastore.is_managed() { ctx.cached(&self.etcds, &plan.children.etcd) } else { None }
    }

    /// Suspends or resumes the children with their ControlPlane. A child that a user has suspended isn't resumed.
    pub async fn propagate_suspension(&self, names: &ChildNames, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let components = self.components(names);
        let kubeconfigs = components
            .map(|(_, name)| name)
            .into_iter()
            .chain([&names.sites, &names.audit])
            .map(|name| (&self.kubeconfigs, name));
        for (cache, name) in components.into_iter().chain(kubeconfigs).chain([(&self.etcds, &names.etcd)]) {
            let Some(child) = ctx.cached(cache, name).filter(|child| ctx.owns(&child.ownership)) else { continue };
            let needs_change = if ctx.suspended_by.is_some() {
                !child.contents.is_suspended
            } else {
                child.contents.inherits_suspension
            };
            if needs_change {
                ctx.propagate_suspension(cache, name).await?;
            }
        }
        Ok(())
    }
}

pub struct Children {
    /// The Etcd that holds the data. None for a shared or an external one.
    etcd: Option<Arc<Managed<Child>>>,
    /// Why that Etcd hasn't been given the spec's version yet.
    held_etcd_upgrade: Option<Problem>,
    /// A component is None until the ones that it depends on have started.
    pub api_server: Option<Arc<Managed<Child>>>,
    /// The controller manager and the scheduler.
    pub controllers: [Option<Arc<Managed<Child>>>; 2],
    kubeconfigs: Vec<Arc<Managed<Child>>>,
    audit: Option<Arc<Managed<Child>>>,
}

impl Children {
    pub async fn ensure(scope: &mut Scope<'_>, plan: &Plan<'_>, endpoint: &Endpoint) -> ReconcileResult<Self> {
        let desired_etcd = plan.etcd();
        let held_etcd_upgrade = hold_etcd_upgrade(scope, plan, desired_etcd.as_ref()).await?;
        let ctx = &mut *scope.ctx;
        let caches = scope.children;
        let names = &plan.children;
        let keeps_template = plan.keeps_template;
        let earlier_api_server = ctx.cached(&caches.api_servers, &names.api_server);
        let earlier_api_server = earlier_api_server.as_ref().map(|child| &child.contents);
        let etcd =
            ensure_etcd(ctx, caches, plan, desired_etcd, earlier_api_server, held_etcd_upgrade.is_some()).await?;
        let etcd = if plan.record.datastore.is_managed() { etcd } else { None };

        // After etcd has restarted empty, the controllers restart only once the API server has. An old API server would
        // fill a new controller's cache with the old data, and nothing would ever correct that cache.
        let etcd_reset = etcd.as_ref().and_then(|etcd| etcd.contents.reset_id.clone());
        let api_has_restarted =
            earlier_api_server.is_some_and(|child| child.etcd_reset == etcd_reset && child.ready.is_ok());
        let [api_pods, manager_pods, scheduler_pods] = caches.components(names).map(|(cache, name)| {
            let child = ctx.cached(cache, name);
            let is_api_server = *name == names.api_server;
            let version =
                if is_api_server { &plan.workloads.api_server_version } else { &plan.workloads.controller_version };
            let etcd_reset = match &child {
                Some(child) if !api_has_restarted && !is_api_server => child.contents.etcd_reset.clone(),
                _ => etcd_reset.clone(),
            };
            // In an upgrade, a component whose turn hasn't come keeps its image: the spec's is for the new version.
            let same_version = child.filter(|child| child.contents.version.as_ref() == Some(version));
            ComponentPods {
                version: version.clone(),
                earlier_image: same_version.and_then(|child| child.contents.image.clone()),
                etcd_reset,
            }
        });
        let server = plan.api_server(endpoint, &api_pods)?;
        let manager = plan.controller_manager(&manager_pods)?;
        let scheduler = plan.scheduler(&scheduler_pods)?;
        let replicas = plan.replicas();

        let (mut kubeconfigs, mut audit) = (Vec::new(), None);
        for kubeconfig in plan.kubeconfigs(endpoint) {
            kubeconfigs.push(ensure_child(ctx, &caches.kubeconfigs, &kubeconfig, keeps_template).await?);
        }
        if let Some(kubeconfig) = plan.audit_kubeconfig() {
            audit = Some(ensure_child(ctx, &caches.kubeconfigs, &kubeconfig, keeps_template).await?);
        } else if earlier_api_server.is_some_and(|child| child.ready.is_ok() && !child.has_webhook) {
            // Deleting the Kubeconfig deletes its Secret, so this waits until no API server reads that Secret.
            ctx.prune(&caches.kubeconfigs, &names.audit).await?;
        }
        // The API server starts as soon as its Secrets exist, and waits for etcd by itself.
        let has_secrets = etcd.iter().chain(&kubeconfigs).chain(&audit).all(|child| child.contents.has_reported);
        let api_server =
            ensure_component(ctx, &caches.api_servers, (&server, replicas[0]), has_secrets, keeps_template).await?;
        // The controller manager is slow to start, so it starts once etcd is up. The scheduler is quick, and would only
        // back off from an API server that isn't there yet.
        let is_serving = api_server.as_ref().is_some_and(|child| child.contents.ready_replicas > 0);
        let etcd_is_up = is_serving || (has_secrets && etcd.iter().all(|etcd| etcd.contents.ready.is_ok()));
        let controllers = [
            ensure_component(ctx, &caches.controller_managers, (&manager, replicas[1]), etcd_is_up, keeps_template)
                .await?,
            ensure_component(ctx, &caches.schedulers, (&scheduler, replicas[2]), is_serving, keeps_template).await?,
        ];
        Ok(Self { etcd, held_etcd_upgrade, api_server, controllers, kubeconfigs, audit })
    }

    /// Whether etcd and all three components run their current templates, and are ready.
    pub fn are_rolled_out(&self) -> bool {
        let is_ready = |child: &Arc<Managed<Child>>| child.contents.ready.is_ok();
        self.etcd.iter().all(is_ready)
            && self.held_etcd_upgrade.is_none()
            && self.controllers.iter().chain([&self.api_server]).all(|child| child.as_ref().is_some_and(is_ready))
    }

    pub fn etcd(&self) -> Option<Outcome> {
        self.etcd.as_ref().map(|etcd| relocated(&etcd.contents.ready, "etcd.managed"))
    }

    pub fn etcd_unfinished(&self) -> Option<Problem> {
        let unfinished = self.etcd.as_ref()?.contents.unfinished.clone();
        self.held_etcd_upgrade.clone().or(unfinished.map(|problem| relocate_problem(problem, "etcd.managed")))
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
        // The Etcd finds some ignored fields only by looking at its volumes and pods.
        let ignored_by_etcd =
            self.etcd.iter().flat_map(|etcd| &etcd.contents.ignored).flat_map(|text| text.split("; "));
        for ignored in ignored_by_etcd.map(|text| relocate(text, "etcd.managed")) {
            if !report.ignored.contains(&ignored) {
                report.ignored.push(ignored);
            }
        }
        for (type_, message) in self.etcd.iter().flat_map(|etcd| &etcd.contents.warnings) {
            report.condition(type_, ConditionStatus::True, type_, message);
        }
    }
}

/// Applies the child. With `keeps_template`, an existing child stays as another release of the operator rendered it.
async fn ensure_child<K: Resource<DynamicType = ()> + Serialize>(
    ctx: &mut ReconcileContext,
    cache: &ChildCache,
    desired: &K,
    keeps_template: bool,
) -> ReconcileResult<Arc<Managed<Child>>> {
    match ctx
        .cached(cache, &desired.name_any())
        .filter(|child| keeps_template && ctx.is_controller_of(&child.ownership))
    {
        Some(child) => Ok(child),
        None => ctx.ensure(cache, desired, Lifetime::Owned).await,
    }
}

/// Creates the component only once it `may_start`. A component that keeps its template is still scaled, because sleep
/// and operations have to stop its pods.
async fn ensure_component<K: Resource<DynamicType = ()> + Serialize>(
    ctx: &mut ReconcileContext,
    cache: &ChildCache,
    (desired, replicas): (&K, i32),
    may_start: bool,
    keeps_template: bool,
) -> ReconcileResult<Option<Arc<Managed<Child>>>> {
    let name = desired.name_any();
    if !may_start && ctx.cached(cache, &name).is_none() {
        return Ok(None);
    }
    let child = ensure_child(ctx, cache, desired, keeps_template).await?;
    if child.contents.wanted_replicas == Some(replicas.into()) {
        return Ok(Some(child));
    }
    ctx.patch(cache, &name, json!({"spec": {"replicas": replicas}})).await?;
    Ok(ctx.cached(cache, &name))
}

/// Returns why the Etcd doesn't get the next minor version yet. etcd can't be downgraded, so a backup comes first.
async fn hold_etcd_upgrade(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    desired: Option<&Etcd>,
) -> ReconcileResult<Option<Problem>> {
    let Some(etcd) = scope.children.etcd_in_use(plan, scope.ctx) else { return Ok(None) };
    let Child { version: requested, running_version, .. } = &etcd.contents;
    let wanted = desired.and_then(|etcd| Version::parse(etcd.spec.settings.version.as_ref()?).ok());
    let (Some(wanted), Some(running)) = (wanted, running_version.as_ref().or(requested.as_ref())) else {
        return Ok(None);
    };
    let has_begun = requested.as_ref().is_some_and(|requested| requested.release == wanted.release);
    // The Etcd refuses every other change of the minor by itself.
    match wanted.minors_after(running) == 1 && !has_begun {
        true => backups::before_etcd_upgrade(scope, plan, &wanted).await,
        false => Ok(None),
    }
}

async fn ensure_etcd(
    ctx: &mut ReconcileContext,
    caches: &ChildCaches,
    plan: &Plan<'_>,
    desired: Option<Etcd>,
    api_server: Option<&Child>,
    is_upgrade_held: bool,
) -> ReconcileResult<Option<Arc<Managed<Child>>>> {
    let Some(desired) = desired else { return Ok(None) };
    // A new release restarts etcd only after the API servers, whose new sidecars hold requests while the leader
    // changes.
    let name = &plan.children.etcd;
    let release = &desired.spec.provenance.rendered_by;
    let is_outdated = ctx.cached(&caches.etcds, name).is_some_and(|etcd| etcd.contents.rendered_by != *release);
    let api_comes_first = api_server.is_some_and(|child| child.rendered_by != *release || child.is_rolling_out());
    let keeps_template =
        plan.keeps_template || is_upgrade_held || (is_outdated && api_comes_first && plan.workloads.runs_api_servers);
    let etcd = ensure_child(ctx, &caches.etcds, &desired, keeps_template).await?;
    let (asleep, rebuild) = (desired.spec.asleep, &desired.spec.rebuild);
    if (etcd.contents.is_asleep, &etcd.contents.rebuild) == (asleep, rebuild) {
        return Ok(Some(etcd));
    }
    // An Etcd that keeps its template must still sleep and load data, so these two fields are patched. The patch names
    // every field of `rebuild`, because a merge patch would keep the earlier value of a field that it leaves out.
    let rebuild = rebuild.as_ref().map(|Rebuild { token, from_survivor, backup, clone }| {
        json!({"token": token, "fromSurvivor": from_survivor, "backup": backup, "clone": clone})
    });
    ctx.patch(&caches.etcds, name, json!({"spec": {"asleep": asleep.then_some(true), "rebuild": rebuild}})).await?;
    Ok(ctx.cached(&caches.etcds, name))
}

/// Rewrites the field paths in a child's message to their place in the ControlPlane, under `spec.<field>`.
pub fn relocated(outcome: &Outcome, field: &str) -> Outcome {
    outcome.clone().map_err(|problem| relocate_problem(problem, field))
}
