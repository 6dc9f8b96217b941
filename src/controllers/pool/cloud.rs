//! Reconciles a NodeDeployment of cloud machines. It applies a MachineDeployment in the tenant cluster, from which
//! Kubermatic's machine-controller creates the machines.

use std::time::Duration;

use kube::ResourceExt;
use serde_json::Value;

use crate::{
    api::{
        matryoshka::{DeletionPolicy, NodeDeployment, NodeDeploymentState},
        problem::{Problem, Reason},
    },
    controllers::{
        deletion_timeout::DeletionTimeout,
        host_caches::{self, HostCaches},
    },
    render::pool::cloud::{CREDENTIALS_FIELD, Plan, secret_name},
    runtime::{
        Ownership, ReconcileContext, ReconcileResult, Report, catch_problem,
        tenant::{Error, Tenant},
    },
};

/// The pool is polled, because the operator doesn't watch the tenant cluster.
const IDLE_POLL: Duration = Duration::from_secs(30);
const BUSY_POLL: Duration = Duration::from_secs(5);
const GROUP: &str = "/apis/cluster.k8s.io/v1alpha1";

fn paths(pool: &NodeDeployment) -> [String; 2] {
    [
        format!("{GROUP}/namespaces/kube-system/machinedeployments/{}", pool.name_any()),
        format!("/api/v1/namespaces/kube-system/secrets/{}", secret_name(pool)),
    ]
}

fn count(value: &Value) -> i32 {
    value.as_i64().and_then(|count| count.try_into().ok()).unwrap_or(0)
}

async fn connect(caches: &HostCaches, cluster: &str, ctx: &mut ReconcileContext) -> ReconcileResult<Tenant> {
    caches.check_exists(cluster, ctx)?;
    let (prefix, servers) =
        caches.api_access(cluster, ctx).ok_or_else(|| host_caches::control_plane_not_ready(cluster))?;
    let identity = host_caches::identity(ctx, &prefix, "operator").await?;
    ctx.release_concurrency_permit();
    Ok(host_caches::connect_to_any(&servers, &identity).await?)
}

pub async fn reconcile(
    caches: &HostCaches,
    pool: &NodeDeployment,
    ctx: &mut ReconcileContext,
    report: &mut Report<NodeDeploymentState>,
) -> ReconcileResult<String> {
    let result = apply(caches, pool, ctx, report).await;
    match result.is_ok() && report.unfinished.is_none() {
        true => report.poll_every(IDLE_POLL),
        false => report.retry_every(BUSY_POLL),
    }
    result
}

async fn apply(
    caches: &HostCaches,
    pool: &NodeDeployment,
    ctx: &mut ReconcileContext,
    report: &mut Report<NodeDeploymentState>,
) -> ReconcileResult<String> {
    let mut plan = Plan::new(pool)?;
    let inputs = ctx.files(plan.credentials.iter().cloned().collect()).await?;
    plan.add_rhel_password(inputs.0.values().next());
    report.ignored.clone_from(&plan.ignored);
    let tenant = connect(caches, &pool.spec.cluster_name, ctx).await?;
    let [path, secret_path] = paths(pool);
    let existing = tenant.get(&path).await.map_err(Error::problem)?;
    let ownership = existing.as_ref().map(Ownership::of);
    ctx.check_owned("the cluster's MachineDeployment", &pool.name_any(), ownership.as_ref())?;
    // Report the current replicas even if the rest of the reconcile fails.
    copy_replica_counts(existing.as_ref(), &mut report.details);

    let secret =
        plan.credentials.as_ref().map(|source| plan.secret(inputs.all(source, CREDENTIALS_FIELD)?)).transpose()?;
    let replicas = plan.replicas(existing.as_ref().map(|deployment| count(&deployment["spec"]["replicas"])));
    if replicas != pool.spec.replicas {
        report.ignored.push(format!(
            "spec.replicas: is ignored, because minReplicas and maxReplicas are set. The autoscaler has chosen {replicas}"
        ));
    }
    let cluster_info = caches.cluster_info(&pool.spec.cluster_name, ctx)?;
    let mut wanted = plan.machine_deployment(&cluster_info, secret.as_ref(), replicas)?;
    // Write `paused: false` only to unpause, because machine-controller drops a false value whenever it writes.
    if existing.as_ref().is_some_and(|deployment| deployment["spec"]["paused"] == true) {
        wanted["spec"]["paused"] = pool.spec.paused.into();
    }
    if existing.is_none() {
        check_installed(&tenant).await?;
    }
    // Write the Secret first, because machine-controller's webhook tests the credentials.
    if let Some(secret) = secret {
        let ownership = tenant.get(&secret_path).await.map_err(Error::problem)?.as_ref().map(Ownership::of);
        ctx.apply_inside(&tenant, &secret_path, secret, ownership.as_ref()).await?;
    }
    let written = ctx.apply_inside(&tenant, &path, wanted, ownership.as_ref()).await?;
    let missing = || Problem::new(Reason::RequestFailed, "the MachineDeployment was not created");
    let deployment = written.or(existing).ok_or_else(missing)?;
    copy_replica_counts(Some(&deployment), &mut report.details);
    let outcome = check_rollout(&deployment, replicas, report);
    // Until the last old machine has gone, machine-controller needs the old credentials to delete it.
    if plan.credentials.is_none() && report.unfinished.is_none() && outcome.is_ok() {
        let old_secret = tenant.get(&secret_path).await.map_err(Error::problem)?;
        if old_secret.is_some_and(|secret| ctx.owns(&Ownership::of(&secret))) {
            tenant.delete(&secret_path).await.map_err(Error::problem)?;
        }
    }
    Ok(outcome?)
}

async fn check_installed(tenant: &Tenant) -> Result<(), Problem> {
    let served = tenant.get(GROUP).await.map_err(Error::problem)?.unwrap_or_default();
    if served["resources"].as_array().into_iter().flatten().any(|resource| resource["name"] == "machinedeployments") {
        return Ok(());
    }
    let message = "the cluster has no CRD machinedeployments.cluster.k8s.io. Install Kubermatic's machine-controller \
                   for the cluster, with its CRDs and operating-system-manager, or use the provider hosts";
    Err(Problem::new(Reason::ControllerMissing, message))
}

fn copy_replica_counts(deployment: Option<&Value>, state: &mut NodeDeploymentState) {
    let field = |name| Some(deployment.map_or(0, |deployment| count(&deployment["status"][name])));
    state.replicas = field("replicas");
    state.updated_replicas = field("updatedReplicas");
    state.ready_replicas = field("readyReplicas");
    state.available_replicas = field("availableReplicas");
    state.unavailable_replicas = field("unavailableReplicas");
}

fn check_rollout(deployment: &Value, wanted: i32, report: &mut Report<NodeDeploymentState>) -> Result<String, Problem> {
    let status = &deployment["status"];
    let [total, updated, available] =
        ["replicas", "updatedReplicas", "availableReplicas"].map(|name| count(&status[name]));
    let summary = format!("{available} of {wanted} machines are available");
    let unfinished = if deployment["metadata"]["deletionTimestamp"].is_string() {
        return Err(Problem::new(Reason::Deleting, "the MachineDeployment is being deleted, and will be recreated"));
    } else if status["observedGeneration"] != deployment["metadata"]["generation"] {
        let message =
            "waiting for machine-controller to process the MachineDeployment; check that it runs for this cluster";
        Some(Problem::new(Reason::RollingOut, message))
    } else if deployment["spec"]["paused"] == true && updated < total {
        Some(Problem::new(Reason::Paused, format!("spec.paused holds back {} of {total} machines", total - updated)))
    } else {
        let progress = format!("{summary}, and {updated} of {total} are up to date");
        ([total, updated, available] != [wanted; 3]).then(|| Problem::new(Reason::RollingOut, progress))
    };
    report.unfinished.clone_from(&unfinished);
    match unfinished {
        Some(problem) if available < wanted => Err(problem),
        _ => Ok(summary),
    }
}

/// Machines that are left behind cost money, so giving up on deleting them raises a warning Event.
pub async fn remove(
    caches: &HostCaches,
    pool: &NodeDeployment,
    ctx: &mut ReconcileContext,
    report: &mut Report<NodeDeploymentState>,
) -> ReconcileResult<()> {
    if pool.spec.deletion_policy == Some(DeletionPolicy::Retain) {
        return Ok(());
    }
    report.requeue_after(Duration::from_secs(2));
    let timeout = DeletionTimeout::of(&pool.metadata);
    let cluster = &pool.spec.cluster_name;
    let Err(problem) = catch_problem(delete(caches, pool, ctx).await)? else { return Ok(()) };
    // If the cluster is gone, nothing can delete the machines any more, so the finalizer doesn't wait.
    let problem = if caches.api_access(cluster, ctx).is_some() { timeout.wait_for(problem)? } else { problem };
    // The counts are first set when the cluster is reached. Without them, this pool has created no machine.
    if report.details.updated_replicas.is_none() {
        return Ok(());
    }
    let message =
        format!("this pool's machines may still be running in the cloud: {problem}. Delete any that remain by hand");
    ctx.record_left_behind("MachinesKept", &message).await;
    Ok(())
}

/// Deletes the credentials last, because machine-controller needs them to delete the machines.
async fn delete(caches: &HostCaches, pool: &NodeDeployment, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let tenant = connect(caches, &pool.spec.cluster_name, ctx).await?;
    for path in paths(pool) {
        let ownership = tenant.get(&path).await.map_err(Error::problem)?.as_ref().map(Ownership::of);
        let Some(ownership) = ownership.filter(|ownership| ctx.owns(ownership)) else { continue };
        if !ownership.is_terminating {
            tenant.delete(&format!("{path}?propagationPolicy=Foreground")).await.map_err(Error::problem)?;
        }
        if path.starts_with(GROUP) {
            return Err(Problem::new(Reason::Deleting, "machine-controller is deleting the machines").into());
        }
    }
    Ok(())
}
