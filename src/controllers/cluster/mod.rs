//! Reconciles a Cluster. Its control plane is either a ControlPlane (hosted) or a set of Machines (bare metal).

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
    host_caches::{self, HostCaches, StepState, is_step},
    tenant_objects,
};
use crate::{
    api::{
        devops::{Cluster, ClusterState, Machine, RESTORE_ANNOTATION, credential_resource},
        matryoshka::ControlPlane,
        problem::{Problem, Reason},
        version::Version,
    },
    hosts::{self, LabelsAndTaints, Login},
    render::{
        Settings,
        cluster::{CERTIFICATES, ClusterType, Plan, RECORD_ANNOTATION},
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
    tenant_objects: tenant_objects::Applied,
    totals_counted_at: Option<Instant>,
}

/// The result of reconciling the control plane of either type of Cluster.
struct ControlPlaneOutcome {
    /// A client for the cluster's API, or why the cluster isn't ready.
    api: Result<Tenant, Problem>,
    /// The Kubernetes version to save in the Cluster's record annotation. None until the control plane has started.
    version: Option<Version>,
    /// The image tag that a bare-metal Cluster's etcd must run before Kubernetes is upgraded to the next minor version.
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
        StepState::of(&planned).report(report, "EnsureClusterComplete");
        let plan = planned?;
        plan.network.report(&mut report.details);
        report.details.kubeconfig_secret = Some(plan.secret("kubeconfig"));
        let credential_ownership = self.existing_credential(&plan, ctx).await?;
        self.forward_restore_annotation(cluster, ctx).await?;
        let ControlPlaneOutcome { api, version, etcd_patch } = match plan.cluster_type {
            ClusterType::Hosted => hosted::reconcile(&self.caches, &plan, &self.settings, ctx, report).await?,
            ClusterType::Baremetal => {
                baremetal::reconcile(&self.caches, &plan, ctx, report, &mut memory.credentials).await?
            }
        };
        if let Some(record) = version
            .map(|version| plan.record_with(&version).with_etcd_patch(etcd_patch))
            .filter(|record| Some(record) != plan.record.as_ref())
        {
            ctx.annotate(RECORD_ANNOTATION, &json!(record).to_string()).await?;
        }
        let cluster_credential = plan.credential(
            &host_caches::secrets(ctx, &plan.name, &CERTIFICATES).await?,
            self.caches.policy.inlines_credentials,
        );
        ctx.apply_as(&credential_resource(), cluster_credential, credential_ownership.as_ref(), Lifetime::Owned)
            .await?;
        let machines = ctx.group(&self.caches.machines, &plan.name);
        report.details.summary.locked = Some(machines.iter().any(|machine| machine.is_locked));

        let api = api?;
        if plan.has_flannel() {
            let is_hosted = plan.cluster_type == ClusterType::Hosted;
            let plane = if is_hosted { ctx.cached(&self.caches.control_planes, &plan.name) } else { None };
            let flannel = plan.flannel(plane.map(|plane| plane.contents.images.clone()));
            let applied = tenant_objects::ensure(&api, flannel, ctx, &mut memory.tenant_objects).await;
            let applied = applied.map_err(|error| Problem::new(Reason::NotWorking, format!("flannel: {error}")));
            StepState::of(&applied).report(report, if is_hosted { "EnsureCni" } else { "EnsureDeployCni" });
            report.unfinished = report.unfinished.take().or(applied.err());
        }
        if memory.totals_counted_at.is_none_or(|time| time.elapsed() >= TOTALS_PERIOD) {
            memory.totals_counted_at = Some(Instant::now());
            report.details.resource = totals::count(&api).await.or(report.details.resource.take());
        }
        Ok("The API server is ready".into())
    }

    /// Deletes the Machines first, because they read the Cluster's deletion policy while they reset their hosts.
    async fn finalize(
        &self,
        cluster: &Cluster,
        ctx: &mut ReconcileContext,
        _: &mut Report<ClusterState>,
        _: &mut Memory,
    ) -> ReconcileResult<()> {
        let machines = ctx.group(&self.caches.machines, &cluster.name_any());
        if self.must_keep_control_plane(cluster, ctx).await? {
            return Ok(());
        }
        for machine in machines.iter().filter(|machine| !machine.ownership.is_terminating) {
            let (name, uid) = (&machine.name, &machine.ownership.uid);
            ctx.delete(&self.caches.machines, name, uid, DeleteParams::default(), "its Cluster is deleted").await?;
        }
        let Some(first) = machines.first() else { return Ok(()) };
        let message = format!("waiting for Machine {:?} to be deleted ({} left in all)", first.name, machines.len());
        Err(Problem::new(Reason::Deleting, message).into())
    }

    fn summarize(report: &mut Report<ClusterState>, problem: Option<&Problem>) {
        // A reconcile that fails early doesn't reach the later steps, so they keep their last conditions.
        if problem.is_some() {
            report.retain_conditions(is_step);
        }
        report.details.summary.update(problem, report.unfinished.as_ref());
    }
}

impl Clusters {
    /// Also validates the fields that only the Machines use, so that an error is reported on the Cluster.
    fn plan<'a>(&self, cluster: &'a Cluster, report: &mut Report<ClusterState>) -> Result<Plan<'a>, Problem> {
        let plan = Plan::new(cluster)?;
        let host_settings = hosts::Settings::of_cluster(&cluster.spec)?;
        report.ignored = plan.ignored.iter().chain(&host_settings.ignored).cloned().collect();
        report.details.registry_ips = Some(host_settings.mirror_addresses()).filter(|addresses| !addresses.is_empty());
        for (index, (address, host)) in plan.masters.iter().zip(cluster.spec.machines.iter().flatten()).enumerate() {
            let field = format!("spec.machines[{index}]");
            let with_field = |problem: Problem| Problem::new(problem.reason, format!("{field}.ip: {problem}"));
            self.caches.policy.allowed_ranges.check(*address).map_err(with_field)?;
            LabelsAndTaints::check(host, &field)?;
            // Only inline SSH credentials are checked here. Those in a Secret are checked when the Machine reads them.
            if Login::source(host, &field)?.is_none() {
                Login::new(host, &field, None, None)?;
            }
        }
        Ok(plan)
    }

    /// Whether the control plane must survive the Cluster's deletion, because it is orphaned or was never this
    /// Cluster's. This reads from the API server, because a stale cache could cause the hosts to be reset.
    async fn must_keep_control_plane(&self, cluster: &Cluster, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
        let name = cluster.name_any();
        let masters = self.caches.masters(ctx, &name);
        let masters = masters.iter().map(|master| (ApiResource::erase::<Machine>(&()), &master.name));
        for (kind, name) in masters.chain([(ApiResource::erase::<ControlPlane>(&()), &name)]) {
            let object = ctx.read::<DynamicObject>(&kind, name).await?;
            if object.is_some_and(|object| !ctx.is_controller_of(&Ownership::new(&object.metadata))) {
                return Ok(true);
            }
        }
        Ok(cluster.finalizers().iter().any(|finalizer| finalizer == "orphan"))
    }

    /// Refuses to overwrite a ClusterCredential from another operator that may hold the only copy of a CA.
    async fn existing_credential(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Option<Ownership>> {
        let Some(credential) = ctx.read::<DynamicObject>(&credential_resource(), &plan.name).await? else {
            return Ok(None);
        };
        if credential.data["caKey"].is_string() && ctx.secret(&plan.secret("ca")).await?.is_none() {
            let message = format!(
                "ClusterCredential {:?} holds a CA that no Secret has. Put the CA in Secret {:?} as tls.crt and tls.key, or delete the ClusterCredential to start over",
                plan.name,
                plan.secret("ca")
            );
            return Err(Problem::new(Reason::RootLost, message).into());
        }
        Ok(Some(Ownership::new(&credential.metadata)))
    }

    /// Moves the annotation that asks to repeat a step from the Cluster to its control-plane Machines. The Cluster
    /// itself doesn't need it, because the Cluster's own steps run on every reconcile.
    async fn forward_restore_annotation(&self, cluster: &Cluster, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let Some(step) = cluster.annotations().get(RESTORE_ANNOTATION) else { return Ok(()) };
        let patch = json!({"metadata": {"annotations": {RESTORE_ANNOTATION: step}}});
        for master in self.caches.masters(ctx, &cluster.name_any()) {
            ctx.patch(&self.caches.machines, &master.name, patch.clone()).await?;
        }
        ctx.edit_own_metadata(json!({"annotations": {RESTORE_ANNOTATION: null}})).await
    }
}

/// Reads an object live, for a kind that has no cache here. Returns null if the object doesn't exist.
async fn read<K: Resource<DynamicType = ()>>(ctx: &ReconcileContext, name: &str) -> ReconcileResult<Value> {
    Ok(ctx.read(&ApiResource::erase::<K>(&()), name).await?.unwrap_or_default())
}
