//! Composes a ControlPlane from the inner kinds, and then asks the tenant whether it works.

mod backups;
mod children;
mod cluster_api;
mod exposure;
mod origin;
mod probe;
mod requests;
mod restore;
mod sites;
mod tunnel;
mod verdict;
mod versions;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use children::{Children, Kinds};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::{
    credentials::{self, Checked},
    inside,
    observed::Common,
};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState},
        problem::{Problem, Reason},
    },
    render::{
        Settings,
        control_plane::{Parts, Plan, Record, operation::Stage},
        etcd::FOUNDED_ANNOTATION,
        inputs::{hex, secret_files, sha256},
        names,
    },
    runtime::{Controller, Halt, Pass, Report, Runtime, metrics::BackupAge},
};

const IDLE_POLL: Duration = Duration::from_secs(30);

pub struct ControlPlanes {
    common: Arc<Common>,
    kinds: Kinds,
    settings: Settings,
}

#[derive(Default)]
pub struct Memory {
    credentials: Checked,
    inside: inside::Applied,
    route: exposure::Served,
    tunnel: tunnel::Turn,
    /// The revision of the Secrets that were last copied for Cluster API.
    copied: Option<u64>,
    backup_age: Option<BackupAge>,
    vigil: requests::Vigil,
    /// Since when every probe has found something amiss.
    amiss_since: Option<Instant>,
}

type Outcome = Result<String, Problem>;

impl ControlPlanes {
    pub async fn start(runtime: &Arc<Runtime>, common: Arc<Common>, settings: Settings) -> Arc<Self> {
        Arc::new(Self { common, kinds: Kinds::start(runtime).await, settings })
    }

    async fn record(&self, name: &str, pass: &mut Pass) -> Result<Option<Record>, Halt> {
        let Some(map) = pass.get(&self.common.config_maps, name).await? else { return Ok(None) };
        pass.check_owned("ConfigMap", name, Some(&map.claim))?;
        Ok(Some(Record::read(name, &map.contents)?))
    }

    async fn run(
        &self,
        resource: &ControlPlane,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<Outcome, Halt> {
        let (name, parts) = (resource.name_any(), Parts::of(&resource.name_any()));
        report.look_again_within(IDLE_POLL);
        cluster_api::heed_pause(resource, pass, report).await?;
        self.kinds.hand_down_suspension(&parts, pass.suspended_by.is_some(), pass).await?;
        let earlier = self.record(&parts.record, pass).await?;
        let volumes = pass.group(&self.common.claims, &names::app_label("Etcd", &parts.etcd));
        let has_data =
            earlier.is_some() || volumes.iter().any(|claim| claim.may_hold_data) || origin::has_had_data(resource);
        let mut plan = match resource.spec.restore_from.as_ref().filter(|_| !has_data) {
            Some(from) => self.origin(resource, from, pass).await?,
            None => Plan::new(resource, earlier.as_ref(), &self.settings)?,
        };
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
        let kept = resource.spec.deletion_policy.unwrap_or_default().into();
        let operating = self.operate(resource, &mut plan, &mut memory.vigil, pass, report).await?;
        // At once, as a restore may be the cure for whatever ends this pass early.
        if earlier.is_some_and(|earlier| {
            (earlier.requests, earlier.operation) != (plan.record.requests.clone(), plan.record.operation.clone())
        }) {
            pass.ensure(&self.common.config_maps, &plan.record_object(), kept).await?;
        }
        report.details.last_request.clone_from(&plan.record.answer);
        let endpoint = self.expose(&mut plan, &mut memory.route, pass).await?;

        // The roots come before the record, and the record before any data, so either tells a lost root from a new one.
        let mut wanted = plan.credentials(&endpoint)?;
        wanted.has_data = has_data.then(|| names::purge_advice(&name, &resource.metadata));
        let dates = credentials::keep(pass, wanted, kept, &mut memory.credentials).await?;
        report.look_again_at(dates.next_renewal);
        if plan.record.identity.is_none() {
            let authority = pass.secret(&plan.record.ca_secret).await?.map(secret_files);
            plan.record.identity = authority.and_then(|files| Some(hex(&sha256(files.get("tls.key")?)[..8])));
        }
        let position = self.position(&plan, pass, report);
        plan.record.version = position.last_ran.as_ref().map(ToString::to_string);
        if self.conclude(&mut plan, &endpoint, pass, report).await? {
            memory.inside = Default::default();
        }
        pass.ensure(&self.common.config_maps, &plan.record_object(), kept).await?;
        report.details.last_request.clone_from(&plan.record.answer);
        if plan.record.version.is_some() && !origin::has_had_data(resource) && pass.check_active("").is_ok() {
            pass.annotate(FOUNDED_ANNOTATION, &name).await?;
        }

        let versions = self.choose_versions(&plan, &position, &endpoint, pass, report).await?;
        let children = Children::keep(&self.kinds, &plan, &endpoint, &versions, pass).await?;
        for budget in plan.disruption_budgets() {
            self.common.keep_budget(pass, &budget, resource.spec.replicas > 1).await?;
        }
        report.details.endpoint = (!endpoint.is_pending).then(|| endpoint.url());
        report.details.former_hosts.clone_from(&endpoint.former_hosts);
        report.details.kubeconfig_secret = Some(plan.secret("kubeconfig"));
        report.details.certificates_expire_at = Some(Time(dates.first_expiry));
        children.report(report);
        self.keep_backups(&plan, pass, report).await?;
        let stage = plan.record.operation.as_ref().map(|operation| operation.stage);
        let operating = operating.err().filter(|_| stage.is_some());
        if let Some(problem) = operating.clone().filter(|_| matches!(stage, Some(Stage::Stopping | Stage::Rebuilding)))
        {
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
        // Its pods tell sooner than its resource that an API server is ready.
        let servers = pass.group(&self.common.pods, &parts.components()[0].1);
        let found = probe::look(&plan, &endpoint, &versions.clients, &servers, pass, report, memory).await?;
        let sites = self.keep_sites(&plan, found.is_some(), pass, report).await?;
        let verdict = verdict::judge(&endpoint, &children, route_problem, found, sites, report);
        report.unfinished = operating.clone().or(versions.unfinished(&plan, &position, verdict.unfinished));
        let is_faulty = verdict.ready.as_ref().is_err_and(|problem| !problem.reason.is_routine());
        Ok(operating.filter(|_| stage == Some(Stage::Starting) && !is_faulty).map_or(verdict.ready, Err))
    }
}

impl Controller<ControlPlane> for ControlPlanes {
    type Details = ControlPlaneState;
    type Memory = Memory;

    fn is_suspended(resource: &ControlPlane) -> bool {
        resource.spec.suspend
    }

    async fn reconcile(
        &self,
        resource: &ControlPlane,
        pass: &mut Pass,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> Result<String, Halt> {
        let verdict = self.run(resource, pass, report, memory).await;
        let servers = pass.group(&self.common.pods, &Parts::of(&resource.name_any()).components()[0].1);
        cluster_api::report(servers.iter().map(Arc::as_ref), verdict.as_ref().ok().cloned(), report);
        self.report_backups(&resource.name_any(), resource.spec.backup.is_some(), &mut memory.backup_age, pass, report);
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
