//! Composes a ControlPlane from the inner kinds, and then asks the tenant whether it works.

mod backups;
mod children;
mod cluster_api;
mod exposure;
mod moving;
mod origin;
mod platform;
mod probe;
mod refresh;
mod requests;
mod restore;
mod rotation;
mod samples;
mod shared_store;
mod sites;
mod sleep;
mod tunnel;
mod turns;
mod verdict;
mod versions;
mod wakers;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use children::{Children, Kinds};
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{ResourceExt, api::ApiResource, core::ObjectMeta};
use platform::Footing;
use rotation::Turn;
use sleep::Night;
pub use turns::RolloutLimiter;
use verdict::Verdict;
pub use wakers::WakeLimiter;

use super::{
    credentials::{self, Checked},
    observed::Caches,
    tenant_objects,
};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, ControlPlaneStatus, SleepStage},
        names,
        problem::{Problem, Reason},
    },
    render::{
        Settings,
        control_plane::{ChildNames, Endpoint, Plan, Record, operation::Stage},
        credentials::CredentialSummary,
        etcd::BOOTSTRAPPED_ANNOTATION,
        gateway,
    },
    runtime::{Cache, Controller, ReconcileContext, ReconcileError, ReconcileResult, Report, Runtime, Sample},
    util::{files::secret_files, hash::short_hash, time::whole_second},
};

const IDLE_POLL: Duration = Duration::from_secs(30);
const SLEEPING_POLL: Duration = Duration::from_secs(600);

pub struct ControlPlanes {
    caches: Arc<Caches>,
    kinds: Kinds,
    settings: Settings,
    turns: Arc<RolloutLimiter>,
    wakers: Arc<WakeLimiter>,
    /// None without a shared gateway.
    uses: Option<Arc<Cache<sleep::Use>>>,
}

#[derive(Default)]
pub struct Memory {
    credentials: Checked,
    inside: tenant_objects::Applied,
    route: exposure::Served,
    tunnel: tunnel::Turn,
    /// The revision of the Secrets that were last copied for Cluster API.
    copied: Option<u64>,
    bedside: sleep::Bedside,
    admitted: shared_store::Admitted,
    vigil: requests::Vigil,
    sweep: refresh::Sweep,
    place: Option<turns::Place>,
    /// Since when every probe has found something amiss.
    amiss_since: Option<Instant>,
    has_probed: bool,
}

type Outcome = Result<String, Problem>;

impl ControlPlanes {
    pub async fn start(
        runtime: &Arc<Runtime>,
        caches: Arc<Caches>,
        settings: Settings,
        turns: Arc<RolloutLimiter>,
        wakers: Arc<WakeLimiter>,
    ) -> Arc<Self> {
        let leases = ApiResource::erase::<Lease>(&());
        let uses = match &settings.gateway {
            Some(home) => Some(Cache::in_namespace(runtime, leases, &home.namespace, gateway::LABEL).await),
            None => None,
        };
        Arc::new(Self { caches, kinds: Kinds::start(runtime).await, settings, turns, wakers, uses })
    }

    async fn record(&self, name: &str, ctx: &mut ReconcileContext) -> ReconcileResult<Option<Record>> {
        let Some(map) = ctx.get(&self.caches.config_maps, name).await? else { return Ok(None) };
        ctx.check_owned("ConfigMap", name, Some(&map.ownership))?;
        Ok(Some(Record::read(name, &map.contents)?))
    }

    /// Also whether there is data. A restore's position is recorded at once, as it may be the cure for whatever ends the
    /// pass early.
    async fn plan<'a>(
        &'a self,
        (resource, overruled): (&'a ControlPlane, Vec<String>),
        footing: &Footing<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<(Plan<'a>, bool, Result<(), Problem>)> {
        let (parts, earlier) = (ChildNames::of(&resource.name_any()), footing.earlier.as_ref());
        let volumes = ctx.group(&self.caches.claims, &names::app_label("Etcd", &parts.etcd));
        let has_data = earlier.is_some()
            || volumes.iter().any(|claim| claim.may_hold_data)
            || origin::has_had_data(&resource.metadata);
        let mut plan = match resource.spec.restore_from.as_ref().filter(|_| !has_data) {
            Some(from) => self.origin(resource, from, ctx).await?,
            None => Plan::new(resource, earlier, &self.settings)?,
        };
        plan.stand_on(&footing.taken, overruled);
        if !has_data {
            origin::import(&mut plan, ctx).await?;
        }
        let has_its_volumes = !volumes.is_empty() || !plan.can_be_rebuilt();
        origin::await_the_rest(
            resource,
            plan.record.operation.is_some() || (earlier.is_some() && has_its_volumes),
            report,
        )?;
        report.ignored.clone_from(&plan.ignored);
        if resource.spec.restore_from.is_some() && !plan.record.is_restored {
            report.ignored.push("spec.restoreFrom: there was data already; use `matryoshka restore`".into());
        }
        if resource.spec.import.is_some() && !plan.record.is_imported {
            report.ignored.push("spec.import: it had keys of its own already".into());
        }
        let operating = self.operate(resource, &mut plan, &mut memory.vigil, ctx, report).await?;
        self.keep_former_etcd(&mut plan, ctx).await?;
        let is_moving = plan.record.operation.as_ref().is_some_and(|operation| operation.moving.is_some());
        let operating = operating.map_err(|problem| match problem.reason {
            Reason::Restoring if is_moving => Problem::new(Reason::Moving, problem.message),
            _ => problem,
        });
        if earlier.is_some_and(|earlier| {
            earlier.requests != plan.record.requests || earlier.operation != plan.record.operation
        }) {
            self.save(&plan, ctx, report).await?;
        }
        Ok((plan, has_data, operating))
    }

    async fn save(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<()> {
        ctx.ensure(&self.caches.config_maps, &plan.record_object(), plan.deletion_policy().into()).await?;
        report.details.last_request.clone_from(&plan.record.answer);
        Ok(())
    }

    /// The roots come before the record, and the record before any data, so either tells a lost root from a new one.
    async fn issue(
        plan: &mut Plan<'_>,
        endpoint: &Endpoint,
        has_data: bool,
        ctx: &mut ReconcileContext,
        checked: &mut Checked,
    ) -> ReconcileResult<CredentialSummary> {
        let mut wanted = plan.credentials(endpoint)?;
        wanted.has_data = has_data.then(|| names::purge_advice(&plan.name, plan.own_metadata()));
        let standing = credentials::ensure(ctx, wanted, plan.deletion_policy().into(), checked).await?;
        let record = &mut plan.record;
        if record.identity.is_none() {
            let authority = ctx.secret(&record.ca_secret).await?.map(secret_files);
            record.identity = authority.and_then(|files| Some(short_hash(files.get("tls.key")?, 8)));
        }
        if record.trust.node_authority.is_none() {
            record.trust.node_authority = standing.authorities.get(&record.ca_secret).cloned();
        }
        let starts_empty = !has_data && record.operation.is_none() && record.external_prefix.is_none();
        if let Some(encryption) = record.encryption.as_mut().filter(|_| starts_empty) {
            encryption.rewritten.clone_from(&standing.providers);
        }
        Ok(standing)
    }

    /// Its `unfinished` is of the parts alone.
    async fn run(
        &self,
        footing: &Footing<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<Verdict> {
        let (ref resource, overruled) = footing.resource()?;
        let (mut plan, has_data, mut operating) =
            self.plan((resource, overruled), footing, ctx, report, memory).await?;
        let (mut endpoint, adopted) = self.expose(&mut plan, &mut memory.route, ctx).await?;
        let standing = Self::issue(&mut plan, &endpoint, has_data, ctx, &mut memory.credentials).await?;
        report.requeue_at(standing.next_renewal);
        let position = self.position(&plan, ctx, report);
        plan.record.version = position.last_ran.as_ref().map(ToString::to_string);
        if let Some(operation) = plan.record.operation.clone().filter(|it| it.stage == Stage::Starting) {
            operating = self.conclude(&mut plan, operation, &endpoint, &mut memory.sweep, ctx, report).await?;
            memory.inside = Default::default();
        }
        let (earlier, bedside) = (plan.record.sleep.clone(), &mut memory.bedside);
        Night { planes: self, resource, plan: &mut plan, endpoint: &endpoint, bedside, ctx, report }.step().await?;
        self.save(&plan, ctx, report).await?;
        if plan.record.sleep != earlier {
            // The gateway must hear of it first.
            return Err(ReconcileError::Conflict);
        }
        let sleeping = sleep::report(&plan, report);
        plan.is_being_saved =
            sleeping.is_some() && self.backups_of(&plan.name, ctx).iter().any(|backup| backup.is_saving());
        if plan.record.version.is_some()
            && !origin::has_had_data(&resource.metadata)
            && ctx.check_not_suspended("").is_ok()
        {
            ctx.annotate(BOOTSTRAPPED_ANNOTATION, &plan.name).await?;
        }

        let shared_store = self.keep_stores(&plan, &mut operating, &mut memory.admitted, ctx, report).await?;
        let versions = self.choose_versions(&plan, &position, &endpoint, ctx, report).await?;
        let store_mark = self.kinds.store_mark(&plan.children, ctx);
        plan.is_frozen =
            self.is_frozen(plan.basis(&endpoint, [&versions.servers, &versions.clients], store_mark.as_ref()), report);
        if let Some(servers) = ctx.cached(&self.kinds.api_servers, &plan.children.api_server).filter(|_| plan.is_frozen)
        {
            endpoint.retain_advertised(servers.contents.advertise_address);
        }
        let mut children = Children::keep(&self.kinds, &plan, &endpoint, &versions, ctx).await?;
        children.shared_store = shared_store;
        for budget in plan.disruption_budgets() {
            self.caches.ensure_budget(ctx, &budget, resource.spec.replicas > 1).await?;
        }
        report.details.endpoint = (!endpoint.is_pending).then(|| endpoint.url());
        report.details.former_hosts.clone_from(&endpoint.former_hosts);
        report.details.kubeconfig_secret = Some(plan.secret("kubeconfig"));
        report.details.certificates_expire_at = Some(Time(standing.first_expiry));
        children.report(report);
        self.keep_backups(&plan, ctx, report).await?;
        let stage = plan.record.operation.as_ref().map(|operation| operation.stage);
        let operating = operating.err().filter(|_| stage.is_some());
        if let Some(problem) = operating.clone().filter(|_| plan.record.is_halted()) {
            return Err(problem.into());
        }

        match cluster_api::Owner::of(resource) {
            Some(owner) => {
                owner.copy_secrets(&plan, &mut memory.copied, ctx).await?;
                owner.publish(resource, &endpoint, ctx).await?;
            }
            None => report.ignored.extend(cluster_api::ignored_endpoint(resource, &endpoint)),
        }

        let route_problem = exposure::keep_route(&plan, &mut memory.route, ctx, report).await?;
        if let Some(problem) = sleeping.clone().filter(|_| plan.is_down()) {
            ctx.prune(&self.caches.deployments, &plan.children.sites).await?;
            rotation::report(&plan, &standing, report)?;
            return Err(problem.into());
        }
        // Its pods tell sooner than its resource that an API server is ready.
        let servers = ctx.group(&self.caches.pods, &plan.children.components()[0].1);
        let found = probe::look(&plan, &endpoint, &versions.clients, &servers, ctx, report, memory).await?;
        let is_serving = found.is_some();
        let is_open = found.as_ref().is_some_and(|found| found.access.is_ok());
        let route_problem = route_problem.or(self.adopt(&plan, adopted.as_ref(), is_open, ctx).await?);
        let sites = self.keep_sites(&plan, is_serving, ctx, report).await?;
        let verdict = verdict::judge(&endpoint, &children, route_problem, found, sites, report);

        let (earlier, sweep) = (plan.record.clone(), &mut memory.sweep);
        let turn = Turn { planes: self, plan: &mut plan, endpoint: &endpoint, standing: &standing, sweep, ctx, report };
        let rotating = turn.take(resource, is_serving).await?;
        let leaving = self.leave_former_store(&mut plan, verdict.ready.is_ok(), ctx, report).await?;
        if plan.record != earlier {
            self.save(&plan, ctx, report).await?;
        }
        rotation::report(&plan, &standing, report)?;

        // A rotation's progress goes before the routine of the parts.
        let parts = verdict
            .unfinished
            .clone()
            .filter(|problem| !problem.reason.is_routine())
            .or(rotating)
            .or(verdict.unfinished.clone());
        let operating = operating.or(sleeping.clone()).or(leaving).or(moving::obstacle(resource, &plan));
        // etcd's own account of a lost node comes first, as its cure includes the member's volume.
        let lost_node = parts.clone().filter(|problem| problem.reason == Reason::NodeUnreachable);
        let lost_node = lost_node.or(self.check_nodes(&plan, ctx, report).err());
        report.unfinished = operating.clone().or(lost_node).or(versions.unfinished(&plan, &position, parts));
        let is_faulty = verdict.ready.as_ref().is_err_and(|problem| !problem.reason.is_routine());
        let is_starting = stage == Some(Stage::Starting) || sleeping.is_some();
        let ready = operating.clone().filter(|_| is_starting && !is_faulty).map_or(verdict.ready, Err);
        Ok(Verdict { ready, unfinished: verdict.unfinished.or(operating) })
    }

    async fn run_in_turn(
        &self,
        given: &ControlPlane,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<Outcome> {
        self.resume_turn(given, &mut memory.place, report);
        cluster_api::heed_pause(given, ctx, report).await?;
        let parts = ChildNames::of(&given.name_any());
        self.kinds.propagate_suspension(&parts, ctx.suspended_by.is_some(), ctx).await?;
        let earlier = self.record(&parts.record, ctx).await?;
        let footing = self.footing(given, earlier, ctx, report)?;
        let verdict = match self.run(&footing, ctx, report, memory).await {
            Err(ReconcileError::Problem(problem)) => Err(footing.taken.explain(problem, &footing.spec).into()),
            other => other,
        };
        let amiss = match &verdict {
            Ok(verdict) => verdict.unfinished.as_ref(),
            Err(ReconcileError::Problem(problem)) => Some(problem),
            Err(ReconcileError::Conflict) => return Err(ReconcileError::Conflict),
        };
        self.take_turn(&footing, amiss, &mut memory.place, ctx, report);
        verdict.map(|verdict| verdict.ready)
    }
}

impl Controller<ControlPlane> for ControlPlanes {
    type Details = ControlPlaneState;
    type Memory = Memory;

    const FINALIZER: Option<&'static str> = Some(shared_store::FINALIZER);
    const ALWAYS_ADDS_FINALIZER: bool = false;

    fn is_suspended(resource: &ControlPlane) -> bool {
        resource.spec.suspend
    }

    async fn finalize(
        &self,
        resource: &ControlPlane,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<()> {
        *memory = Memory::default();
        shared_store::finalize(resource, ctx, report).await
    }

    fn samples(metadata: &ObjectMeta, status: &ControlPlaneStatus) -> Vec<Sample> {
        samples::of(metadata, status)
    }

    async fn reconcile(
        &self,
        resource: &ControlPlane,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        let verdict = self.run_in_turn(resource, ctx, report, memory).await;
        let is_asleep = report.details.sleep.as_ref().is_some_and(|sleep| sleep.stage == SleepStage::Asleep);
        report.poll_every(if is_asleep { SLEEPING_POLL } else { IDLE_POLL });
        if matches!(&verdict, Err(ReconcileError::Problem(problem)) if problem.reason != Reason::Waking) {
            memory.bedside.leave_queue();
        }
        if matches!(verdict, Ok(Ok(_))) {
            report.details.first_ready_at.get_or_insert(Time(whole_second(Timestamp::now())));
        }
        let servers = ctx.group(&self.caches.pods, &ChildNames::of(&resource.name_any()).components()[0].1);
        cluster_api::report(servers.iter().map(Arc::as_ref), verdict.as_ref().ok().cloned(), report);
        let inherits_backups =
            report.details.platform.as_ref().is_some_and(|it| it.taken.defaults.contains_key("backup"));
        self.report_backups(&resource.name_any(), resource.spec.backup.is_some() || inherits_backups, ctx, report);
        if verdict.is_err() {
            report.retain_conditions(|type_| ["Encrypted", "AuthorityExpiring"].contains(&type_));
        }
        let result = verdict.and_then(|ready| Ok(ready?));
        let up_to_date = match (&result, report.unfinished.clone()) {
            (_, Some(refusal)) if refusal.reason == Reason::VersionRefused => Err(refusal),
            (_, Some(restoring))
                if restoring.reason == Reason::Restoring
                    && matches!(
                        result,
                        Err(ReconcileError::Problem(Problem { reason: Reason::DataLost | Reason::QuorumLost, .. }))
                    ) =>
            {
                Err(restoring)
            }
            (Err(ReconcileError::Problem(problem)), _) => Err(problem.clone()),
            (_, unfinished) => unfinished.map_or(Ok("Every part is as the spec asks".into()), Err),
        };
        report.outcome("UpToDate", &up_to_date);
        result
    }
}
