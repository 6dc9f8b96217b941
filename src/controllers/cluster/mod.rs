//! Composes a Cluster from a ControlPlane or from Machines, and reports on the whole.

mod baremetal;
mod hosted;
mod totals;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject},
};
use serde_json::{Value, json};

use super::{
    credentials::Checked,
    host_caches::{self, HostCaches, Stage, is_step},
    tenant_objects,
};
use crate::{
    api::{
        devops::{Cluster, ClusterState, Machine, RESTORE_ANNOTATION, credential_resource},
        matryoshka::ControlPlane,
        problem::{Problem, Reason},
        version::Version,
    },
    hosts::{self, Login, Marks},
    render::{
        Settings,
        cluster::{CERTIFICATES, Plan, RECORD_ANNOTATION, Shape},
    },
    runtime::{Controller, Lifetime, Ownership, ReconcileContext, ReconcileResult, Report, tenant::Tenant},
};

const POLL: Duration = Duration::from_secs(30);
const TOTALS_PERIOD: Duration = Duration::from_secs(30);

pub struct Clusters {
    pub caches: Arc<HostCaches>,
    pub settings: Settings,
}

#[derive(Default)]
pub struct Memory {
    credentials: Checked,
    inside: tenant_objects::Applied,
    totalled: Option<Instant>,
}

/// What either type of cluster found.
struct Findings {
    /// Its API, if the cluster is ready.
    api: Result<Tenant, Problem>,
    /// What to record, once the cluster has data.
    version: Option<Version>,
    /// The image tag that a bare-metal etcd needs before the next version.
    etcd_patch: Option<String>,
}

impl Controller<Cluster> for Clusters {
    type Details = ClusterState;
    type Memory = Memory;

    const FINALIZER: Option<&'static str> = Some("finalizers.k8s.io/cluster");
    const SUSPENDED_BY: &'static str = "spec.pause";

    fn is_suspended(cluster: &Cluster) -> bool {
        cluster.spec.pause
    }

    async fn reconcile(
        &self,
        cluster: &Cluster,
        ctx: &mut ReconcileContext,
        report: &mut Report<ClusterState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        report.poll_every(POLL);
        let planned = self.plan(cluster, report);
        Stage::of(&planned).report(report, "EnsureClusterComplete");
        let plan = planned?;
        plan.network.report(&mut report.details);
        report.details.kubeconfig_secret = Some(plan.secret("kubeconfig"));
        let credential = self.earlier_credential(&plan, ctx).await?;
        self.hand_down_restore(cluster, ctx).await?;
        let Findings { api, version, etcd_patch } = match plan.shape {
            Shape::Hosted => hosted::keep(&self.caches, &plan, &self.settings, ctx, report).await?,
            Shape::Baremetal => baremetal::keep(&self.caches, &plan, ctx, report, &mut memory.credentials).await?,
        };
        if let Some(record) = version
            .map(|version| plan.record_with(&version).with_etcd_patch(etcd_patch))
            .filter(|record| Some(record) != plan.record.as_ref())
        {
            ctx.annotate(RECORD_ANNOTATION, &json!(record).to_string()).await?;
        }
        let view = plan.credential(
            &host_caches::secrets(ctx, &plan.name, &CERTIFICATES).await?,
            self.caches.policy.inlines_credentials,
        );
        ctx.apply_as(&credential_resource(), view, credential.as_ref(), Lifetime::Owned).await?;
        let machines = ctx.group(&self.caches.machines, &plan.name);
        report.details.standing.locked = Some(machines.iter().any(|machine| machine.is_locked));

        let api = api?;
        if plan.has_flannel() {
            let plane = ctx.cached(&self.caches.control_planes, &plan.name).filter(|_| plan.shape == Shape::Hosted);
            let flannel = plan.flannel(plane.map(|plane| plane.contents.images.clone()));
            let kept = tenant_objects::ensure(&api, flannel, ctx, &mut memory.inside).await;
            let kept = kept.map_err(|error| Problem::new(Reason::NotWorking, format!("flannel: {error}")));
            Stage::of(&kept).report(report, if plan.shape == Shape::Hosted { "EnsureCni" } else { "EnsureDeployCni" });
            report.unfinished = report.unfinished.take().or(kept.err());
        }
        if memory.totalled.is_none_or(|time| time.elapsed() >= TOTALS_PERIOD) {
            memory.totalled = Some(Instant::now());
            report.details.resource = totals::count(&api).await.or(report.details.resource.take());
        }
        Ok("The API answers".into())
    }

    /// Its Machines go first, while it can still tell them what to keep.
    async fn finalize(
        &self,
        cluster: &Cluster,
        ctx: &mut ReconcileContext,
        _: &mut Report<ClusterState>,
        _: &mut Memory,
    ) -> ReconcileResult<()> {
        let machines = ctx.group(&self.caches.machines, &cluster.name_any());
        if self.is_outlived(cluster, ctx).await? {
            return Ok(());
        }
        for machine in machines.iter().filter(|machine| !machine.ownership.is_terminating) {
            ctx.delete(
                &self.caches.machines,
                &machine.name,
                &machine.ownership.uid,
                DeleteParams::default(),
                "its Cluster is deleted",
            )
            .await?;
        }
        match machines.first() {
            Some(first) => Err(Problem::new(
                Reason::Deleting,
                format!("waiting for {} Machines, such as {:?}", machines.len(), first.name),
            )
            .into()),
            None => Ok(()),
        }
    }

    fn summarize(report: &mut Report<ClusterState>, problem: Option<&Problem>) {
        if problem.is_some() {
            report.retain_conditions(is_step);
        }
        report.details.standing.update(problem, report.unfinished.as_ref());
    }
}

impl Clusters {
    /// Also checks what only its Machines use, so that a mistake is named where it was made.
    fn plan<'a>(&self, cluster: &'a Cluster, report: &mut Report<ClusterState>) -> Result<Plan<'a>, Problem> {
        let (plan, hosts) = (Plan::new(cluster)?, hosts::Settings::of_cluster(&cluster.spec)?);
        report.ignored = plan.ignored.iter().chain(&hosts.ignored).cloned().collect();
        report.details.registry_ips = Some(hosts.mirror_addresses()).filter(|addresses| !addresses.is_empty());
        for (index, (address, host)) in plan.masters.iter().zip(cluster.spec.machines.iter().flatten()).enumerate() {
            let field = format!("spec.machines[{index}]");
            let named = |problem: Problem| Problem::new(problem.reason, format!("{field}.ip: {problem}"));
            self.caches.policy.reach.check(*address).map_err(named)?;
            Marks::check(host, &field)?;
            if Login::source(host, &field)?.is_none() {
                Login::new(host, &field, None, None)?;
            }
        }
        Ok(plan)
    }

    /// Whether its control plane stays, as it is orphaned or never was its own. Read live, as hosts are reset if not.
    async fn is_outlived(&self, cluster: &Cluster, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
        let name = cluster.name_any();
        let masters = self.caches.masters(ctx, &name);
        let masters = masters.iter().map(|master| (ApiResource::erase::<Machine>(&()), &master.name));
        for (kind, name) in masters.chain([(ApiResource::erase::<ControlPlane>(&()), &name)]) {
            let found = ctx.read::<DynamicObject>(&kind, name).await?;
            if found.is_some_and(|found| !ctx.is_controller_of(&Ownership::new(&found.metadata))) {
                return Ok(true);
            }
        }
        Ok(cluster.finalizers().iter().any(|each| each == "orphan"))
    }

    /// One that another operator wrote may hold the only copy of a CA.
    async fn earlier_credential(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Option<Ownership>> {
        let Some(found) = ctx.read::<DynamicObject>(&credential_resource(), &plan.name).await? else {
            return Ok(None);
        };
        if found.data["caKey"].is_string() && ctx.secret(&plan.secret("ca")).await?.is_none() {
            let message = format!(
                "ClusterCredential {:?} holds a CA that no Secret has. Put it in Secret {:?} as tls.crt and tls.key, or delete the ClusterCredential to start over",
                plan.name,
                plan.secret("ca")
            );
            return Err(Problem::new(Reason::RootLost, message).into());
        }
        Ok(Some(Ownership::new(&found.metadata)))
    }

    /// The cluster's own steps are repeated on every pass, so only its control-plane hosts need telling.
    async fn hand_down_restore(&self, cluster: &Cluster, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let Some(step) = cluster.annotations().get(RESTORE_ANNOTATION) else { return Ok(()) };
        for master in self.caches.masters(ctx, &cluster.name_any()) {
            ctx.patch(
                &self.caches.machines,
                &master.name,
                json!({"metadata": {"annotations": {RESTORE_ANNOTATION: step}}}),
            )
            .await?;
        }
        ctx.edit_own_metadata(json!({"annotations": {RESTORE_ANNOTATION: null}})).await
    }
}

/// Live, for a kind that only the driver watches. Null if it doesn't exist.
async fn read<K: Resource<DynamicType = ()>>(ctx: &ReconcileContext, name: &str) -> ReconcileResult<Value> {
    Ok(ctx.read(&ApiResource::erase::<K>(&()), name).await?.unwrap_or_default())
}
