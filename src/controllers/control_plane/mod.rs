//! Composes a ControlPlane from the inner kinds, and then asks the tenant whether it works.

mod children;
mod cluster_api;
mod exposure;
mod probe;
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
        control_plane::{Parts, Plan, Record},
        names,
    },
    runtime::{Controller, Halt, Pass, Report, Runtime},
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
        let mut plan = Plan::new(resource, earlier.as_ref(), &self.settings)?;
        report.ignored.clone_from(&plan.ignored);
        let endpoint = self.expose(&mut plan, &mut memory.route, pass).await?;

        // The roots come before the record, and the record before any data, so either tells a lost root from a new one.
        let volumes = pass.group(&self.common.claims, &names::app_label("Etcd", &parts.etcd));
        let mut wanted = plan.credentials(&endpoint)?;
        wanted.has_data = (earlier.is_some() || volumes.iter().any(|claim| claim.may_hold_data))
            .then(|| names::purge_advice(&name, &resource.metadata));
        let kept = resource.spec.deletion_policy.unwrap_or_default().into();
        let dates = credentials::keep(pass, wanted, kept, &mut memory.credentials).await?;
        report.look_again_at(dates.next_renewal);
        let position = self.position(&plan, pass, report);
        plan.record.version = position.last_ran.as_ref().map(ToString::to_string);
        pass.ensure(&self.common.config_maps, &plan.record_object(), kept).await?;

        let versions = versions::choose(&plan, &position, &endpoint, pass, report).await?;
        let children = Children::keep(&self.kinds, &plan, &endpoint, &versions, pass).await?;
        for budget in plan.disruption_budgets() {
            self.common.keep_budget(pass, &budget, resource.spec.replicas > 1).await?;
        }
        report.details.endpoint = (!endpoint.is_pending).then(|| endpoint.url());
        report.details.former_hosts.clone_from(&endpoint.former_hosts);
        report.details.kubeconfig_secret = Some(plan.secret("kubeconfig"));
        report.details.certificates_expire_at = Some(Time(dates.first_expiry));
        children.report(report);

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
        report.unfinished = versions.unfinished(&plan, &position, verdict.unfinished);
        Ok(verdict.ready)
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
        let result = verdict.and_then(|ready| Ok(ready?));
        let up_to_date = match (&result, report.unfinished.clone()) {
            (_, Some(refusal)) if refusal.reason == Reason::VersionRefused => Err(refusal),
            (Err(Halt::Problem(problem)), _) => Err(problem.clone()),
            (_, unfinished) => unfinished.map_or(Ok("Every part is as the spec asks".into()), Err),
        };
        report.outcome("UpToDate", &up_to_date);
        result
    }
}
