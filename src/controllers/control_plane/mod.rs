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
pub use turns::Turns;
use verdict::Verdict;
pub use wakers::Wakers;

use super::{
    credentials::{self, Checked},
    inside,
    observed::Common,
};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, ControlPlaneStatus, SleepStage},
        problem::{Problem, Reason},
    },
    render::{
        Settings,
        control_plane::{Endpoint, Parts, Plan, Record, operation::Stage},
        credentials::Standing,
        etcd::FOUNDED_ANNOTATION,
        gateway,
        inputs::{hex, secret_files, sha256},
        names, whole_second,
    },
    runtime::{Cache, Controller, Halt, Pass, Report, Runtime, Sample},
};

const IDLE_POLL: Duration = Duration::from_secs(30);
const SLEEPING_POLL: Duration = Duration::from_secs(600);

pub struct ControlPlanes {
    common: Arc<Common>,
    kinds: Kinds,
    settings: Settings,
    turns: Arc<Turns>,
    wakers: Arc<Wakers>,
    /// None without a shared gateway.
    uses: Option<Arc<Cache<sleep::Use>>>,
}

#[derive(Default)]
pub struct Memory {
    credentials: Checked,
    inside: inside::Applied,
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
        common: Arc<Common>,
        settings: Settings,
        turns: Arc<Turns>,
        wakers: Arc<Wakers>,
    ) -> Arc<Self> {
        let leases = ApiResource::erase::<Lease>(&());
        let uses = match &settings.gateway {
            Some(home) => Some(Cache::in_namespace(runtime, leases, &home.namespace, gateway::LABEL).await),
            None => None,
        };
        Arc::new(Self { common, kinds: Kinds::start(runtime).await, settings, turns, wakers, uses })
    }

    async fn record(&self, name: &str, pass: &mut Pass) -> Result<Option<Record>, Halt> {
        let Some(map) = pass.get(&self.common.config_maps, name).await? else { return Ok(None) };
        pass.check_owned("ConfigMap", name, Some(&map.claim))?;
        Ok(Some(Record::read(name, &map.contents)?))
    }

    /// Also whether there is data. A restore's position is recorded at once, as it may be the cure for whatever ends the
    /// pass early.
    async fn plan<'a>(
        &'a self,
        (resource, overruled): (&'a ControlPlane, Vec<String>),
        footing: &Footing<'_>,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<(Plan<'a>, bool, Result<(), Problem>), Halt> {
        let (parts, earlier) = (Parts::of(&resource.name_any()), footing.earlier.as_ref());
        let volumes = pass.group(&self.common.claims, &names::app_label("Etcd", &parts.etcd));
        let has_data = earlier.is_some()
            || volumes.iter().any(|claim| claim.may_hold_data)
            || origin::has_had_data(&resource.metadata);
        let mut plan = match resource.spec.restore_from.as_ref().filter(|_| !has_data) {
            Some(from) => self.origin(resource, from, pass).await?,
            None => Plan::new(resource, earlier, &self.settings)?,
        };
        plan.stand_on(&footing.taken, overruled);
        if !has_data {
            origin::import(&mut plan, pass).await?;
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
        let operating = self.operate(resource, &mut plan, &mut memory.vigil, pass, report).await?;
        self.keep_former_etcd(&mut plan, pass).await?;
        let is_moving = plan.record.operation.as_ref().is_some_and(|operation| operation.moving.is_some());
        let operating = operating.map_err(|problem| match problem.reason {
            Reason::Restoring if is_moving => Problem::new(Reason::Moving, problem.message),
            _ => problem,
        });
        if earlier.is_some_and(|earlier| {
            earlier.requests != plan.record.requests || earlier.operation != plan.record.operation
        }) {
            self.save(&plan, pass, report).await?;
        }
        Ok((plan, has_data, operating))
    }

    async fn save(&self, plan: &Plan<'_>, pass: &mut Pass, report: &mut Report<ControlPlaneState>) -> Result<(), Halt> {
        pass.ensure(&self.common.config_maps, &plan.record_object(), plan.deletion_policy().into()).await?;
        report.details.last_request.clone_from(&plan.record.answer);
        Ok(())
    }

    /// The roots come before the record, and the record before any data, so either tells a lost root from a new one.
    async fn issue(
        plan: &mut Plan<'_>,
        endpoint: &Endpoint,
        has_data: bool,
        pass: &mut Pass,
        checked: &mut Checked,
    ) -> Result<Standing, Halt> {
        let mut wanted = plan.credentials(endpoint)?;
        wanted.has_data = has_data.then(|| names::purge_advice(&plan.name, plan.own_metadata()));
        let standing = credentials::keep(pass, wanted, plan.deletion_policy().into(), checked).await?;
        let record = &mut plan.record;
        if record.identity.is_none() {
            let authority = pass.secret(&record.ca_secret).await?.map(secret_files);
            record.identity = authority.and_then(|files| Some(hex(&sha256(files.get("tls.key")?)[..8])));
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
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<Verdict, Halt> {
        let (ref resource, overruled) = footing.resource()?;
        let (mut plan, has_data, mut operating) =
            self.plan((resource, overruled), footing, pass, report, memory).await?;
        let (mut endpoint, adopted) = self.expose(&mut plan, &mut memory.route, pass).await?;
        let standing = Self::issue(&mut plan, &endpoint, has_data, pass, &mut memory.credentials).await?;
        report.look_again_at(standing.next_renewal);
        let position = self.position(&plan, pass, report);
        plan.record.version = position.last_ran.as_ref().map(ToString::to_string);
        if let Some(operation) = plan.record.operation.clone().filter(|it| it.stage == Stage::Starting) {
            operating = self.conclude(&mut plan, operation, &endpoint, &mut memory.sweep, pass, report).await?;
            memory.inside = Default::default();
        }
        let (earlier, bedside) = (plan.record.sleep.clone(), &mut memory.bedside);
        Night { planes: self, resource, plan: &mut plan, endpoint: &endpoint, bedside, pass, report }.step().await?;
        self.save(&plan, pass, report).await?;
        if plan.record.sleep != earlier {
            // The gateway must hear of it first.
            return Err(Halt::Outdated);
        }
        let sleeping = sleep::report(&plan, report);
        plan.is_being_saved =
            sleeping.is_some() && self.backups_of(&plan.name, pass).iter().any(|backup| backup.is_saving());
        if plan.record.version.is_some() && !origin::has_had_data(&resource.metadata) && pass.check_active("").is_ok() {
            pass.annotate(FOUNDED_ANNOTATION, &plan.name).await?;
        }

        let shared_store = self.keep_stores(&plan, &mut operating, &mut memory.admitted, pass, report).await?;
        let versions = self.choose_versions(&plan, &position, &endpoint, pass, report).await?;
        let store_mark = self.kinds.store_mark(&plan.parts, pass);
        plan.is_frozen =
            self.is_frozen(plan.basis(&endpoint, [&versions.servers, &versions.clients], store_mark.as_ref()), report);
        if let Some(servers) = pass.cached(&self.kinds.api_servers, &plan.parts.api_server).filter(|_| plan.is_frozen) {
            endpoint.retain_advertised(servers.contents.advertise_address);
        }
        let mut children = Children::keep(&self.kinds, &plan, &endpoint, &versions, pass).await?;
        children.shared_store = shared_store;
        for budget in plan.disruption_budgets() {
            self.common.keep_budget(pass, &budget, resource.spec.replicas > 1).await?;
        }
        report.details.endpoint = (!endpoint.is_pending).then(|| endpoint.url());
        report.details.former_hosts.clone_from(&endpoint.former_hosts);
        report.details.kubeconfig_secret = Some(plan.secret("kubeconfig"));
        report.details.certificates_expire_at = Some(Time(standing.first_expiry));
        children.report(report);
        self.keep_backups(&plan, pass, report).await?;
        let stage = plan.record.operation.as_ref().map(|operation| operation.stage);
        let operating = operating.err().filter(|_| stage.is_some());
        if let Some(problem) = operating.clone().filter(|_| plan.record.is_halted()) {
            return Err(problem.into());
        }

        match cluster_api::Owner::of(resource) {
            Some(owner) => {
                owner.copy_secrets(&plan, &mut memory.copied, pass).await?;
                owner.publish(resource, &endpoint, pass).await?;
            }
            None => report.ignored.extend(cluster_api::ignored_endpoint(resource, &endpoint)),
        }

        let route_problem = exposure::keep_route(&plan, &mut memory.route, pass, report).await?;
        if let Some(problem) = sleeping.clone().filter(|_| plan.is_down()) {
            pass.prune(&self.common.deployments, &plan.parts.sites).await?;
            rotation::report(&plan, &standing, report)?;
            return Err(problem.into());
        }
        // Its pods tell sooner than its resource that an API server is ready.
        let servers = pass.group(&self.common.pods, &plan.parts.components()[0].1);
        let found = probe::look(&plan, &endpoint, &versions.clients, &servers, pass, report, memory).await?;
        let is_serving = found.is_some();
        let is_open = found.as_ref().is_some_and(|found| found.access.is_ok());
        let route_problem = route_problem.or(self.adopt(&plan, adopted.as_ref(), is_open, pass).await?);
        let sites = self.keep_sites(&plan, is_serving, pass, report).await?;
        let verdict = verdict::judge(&endpoint, &children, route_problem, found, sites, report);

        let (earlier, sweep) = (plan.record.clone(), &mut memory.sweep);
        let turn =
            Turn { planes: self, plan: &mut plan, endpoint: &endpoint, standing: &standing, sweep, pass, report };
        let rotating = turn.take(resource, is_serving).await?;
        let leaving = self.leave_former_store(&mut plan, verdict.ready.is_ok(), pass, report).await?;
        if plan.record != earlier {
            self.save(&plan, pass, report).await?;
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
        let lost_node = lost_node.or(self.check_nodes(&plan, pass, report).err());
        report.unfinished = operating.clone().or(lost_node).or(versions.unfinished(&plan, &position, parts));
        let is_faulty = verdict.ready.as_ref().is_err_and(|problem| !problem.reason.is_routine());
        let is_starting = stage == Some(Stage::Starting) || sleeping.is_some();
        let ready = operating.clone().filter(|_| is_starting && !is_faulty).map_or(verdict.ready, Err);
        Ok(Verdict { ready, unfinished: verdict.unfinished.or(operating) })
    }

    async fn run_in_turn(
        &self,
        given: &ControlPlane,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<Outcome, Halt> {
        self.resume_turn(given, &mut memory.place, report);
        cluster_api::heed_pause(given, pass, report).await?;
        let parts = Parts::of(&given.name_any());
        self.kinds.hand_down_suspension(&parts, pass.suspended_by.is_some(), pass).await?;
        let earlier = self.record(&parts.record, pass).await?;
        let footing = self.footing(given, earlier, pass, report)?;
        let verdict = match self.run(&footing, pass, report, memory).await {
            Err(Halt::Problem(problem)) => Err(footing.taken.explain(problem, &footing.spec).into()),
            other => other,
        };
        let amiss = match &verdict {
            Ok(verdict) => verdict.unfinished.as_ref(),
            Err(Halt::Problem(problem)) => Some(problem),
            Err(Halt::Outdated) => return Err(Halt::Outdated),
        };
        self.take_turn(&footing, amiss, &mut memory.place, pass, report);
        verdict.map(|verdict| verdict.ready)
    }
}

impl Controller<ControlPlane> for ControlPlanes {
    type Details = ControlPlaneState;
    type Memory = Memory;

    const FINALIZER: Option<&'static str> = Some(shared_store::FINALIZER);
    const IS_ALWAYS_HELD: bool = false;

    fn is_suspended(resource: &ControlPlane) -> bool {
        resource.spec.suspend
    }

    async fn finalize(
        &self,
        resource: &ControlPlane,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<(), Halt> {
        *memory = Memory::default();
        shared_store::finalize(resource, pass, report).await
    }

    fn samples(metadata: &ObjectMeta, status: &ControlPlaneStatus) -> Vec<Sample> {
        samples::of(metadata, status)
    }

    async fn reconcile(
        &self,
        resource: &ControlPlane,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<String, Halt> {
        let verdict = self.run_in_turn(resource, pass, report, memory).await;
        let is_asleep = report.details.sleep.as_ref().is_some_and(|sleep| sleep.stage == SleepStage::Asleep);
        report.poll_every(if is_asleep { SLEEPING_POLL } else { IDLE_POLL });
        if matches!(&verdict, Err(Halt::Problem(problem)) if problem.reason != Reason::Waking) {
            memory.bedside.leave_queue();
        }
        if matches!(verdict, Ok(Ok(_))) {
            report.details.first_ready_at.get_or_insert(Time(whole_second(Timestamp::now())));
        }
        let servers = pass.group(&self.common.pods, &Parts::of(&resource.name_any()).components()[0].1);
        cluster_api::report(servers.iter().map(Arc::as_ref), verdict.as_ref().ok().cloned(), report);
        let inherits_backups =
            report.details.platform.as_ref().is_some_and(|it| it.taken.defaults.contains_key("backup"));
        self.report_backups(&resource.name_any(), resource.spec.backup.is_some() || inherits_backups, pass, report);
        if verdict.is_err() {
            report.keep_conditions(|type_| ["Encrypted", "AuthorityExpiring"].contains(&type_));
        }
        let result = verdict.and_then(|ready| Ok(ready?));
        let up_to_date = match (&result, report.unfinished.clone()) {
            (_, Some(refusal)) if refusal.reason == Reason::VersionRefused => Err(refusal),
            (_, Some(restoring))
                if restoring.reason == Reason::Restoring
                    && matches!(
                        result,
                        Err(Halt::Problem(Problem { reason: Reason::DataLost | Reason::QuorumLost, .. }))
                    ) =>
            {
                Err(restoring)
            }
            (Err(Halt::Problem(problem)), _) => Err(problem.clone()),
            (_, unfinished) => unfinished.map_or(Ok("Every part is as the spec asks".into()), Err),
        };
        report.outcome("UpToDate", &up_to_date);
        result
    }
}
