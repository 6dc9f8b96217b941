//! A cloud pool: a MachineDeployment in the cluster, which machine-controller acts on.

use std::time::Duration;

use kube::ResourceExt;
use serde_json::Value;

use crate::{
    api::{
        matryoshka::{DeletionPolicy, NodeDeployment, NodeDeploymentState},
        problem::{Problem, Reason},
    },
    controllers::{
        fleet::{self, Fleet},
        patience::Patience,
    },
    render::pool::cloud::{CREDENTIALS_FIELD, Plan, secret_name},
    runtime::{
        Claim, Halt, Pass, Report,
        tenant::{Error, Tenant},
    },
};

/// The cluster isn't watched.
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

async fn connect(fleet: &Fleet, cluster: &str, pass: &mut Pass) -> Result<Tenant, Halt> {
    fleet.check_exists(cluster, pass)?;
    let (prefix, servers) = fleet.way_in(cluster, pass).ok_or_else(|| fleet::starting(cluster))?;
    let identity = fleet::identity(pass, &prefix, "operator").await?;
    pass.give_way();
    Ok(fleet::answering(&servers, &identity).await?)
}

pub async fn keep(
    fleet: &Fleet,
    pool: &NodeDeployment,
    pass: &mut Pass,
    report: &mut Report<NodeDeploymentState>,
) -> Result<String, Halt> {
    let result = apply(fleet, pool, pass, report).await;
    report.poll_every(if result.is_ok() && report.unfinished.is_none() { IDLE_POLL } else { BUSY_POLL });
    result
}

async fn apply(
    fleet: &Fleet,
    pool: &NodeDeployment,
    pass: &mut Pass,
    report: &mut Report<NodeDeploymentState>,
) -> Result<String, Halt> {
    let plan = Plan::new(pool)?;
    report.ignored.clone_from(&plan.ignored);
    let inputs = pass.files(plan.credentials.iter().cloned().collect()).await?;
    let (tenant, [path, secret_path]) = (connect(fleet, &pool.spec.cluster_name, pass).await?, paths(pool));
    let existing = tenant.get(&path).await.map_err(Error::problem)?;
    let claim = existing.as_ref().map(Claim::of);
    pass.check_owned("the cluster's MachineDeployment", &pool.name_any(), claim.as_ref())?;
    // What runs is reported also when it can't be changed.
    mirror(existing.as_ref(), &mut report.details);

    let secret =
        plan.credentials.as_ref().map(|source| plan.secret(inputs.all(source, CREDENTIALS_FIELD)?)).transpose()?;
    let replicas = plan.replicas(existing.as_ref().map(|found| count(&found["spec"]["replicas"])));
    if replicas != pool.spec.replicas {
        report
            .ignored
            .push(format!("spec.replicas: between minReplicas and maxReplicas, the autoscaler's {replicas} holds"));
    }
    let facts = fleet.facts(&pool.spec.cluster_name, pass)?;
    let mut wanted = plan.machine_deployment(&facts, secret.as_ref(), replicas)?;
    // Only then, as machine-controller drops a false one each time that it writes.
    if existing.as_ref().is_some_and(|found| found["spec"]["paused"] == true) {
        wanted["spec"]["paused"] = pool.spec.paused.into();
    }
    if existing.is_none() {
        check_installed(&tenant).await?;
    }
    // First, as machine-controller's webhook tries the credentials.
    if let Some(secret) = secret {
        let claim = tenant.get(&secret_path).await.map_err(Error::problem)?.as_ref().map(Claim::of);
        pass.apply_inside(&tenant, &secret_path, secret, claim.as_ref()).await?;
    }
    let written = pass.apply_inside(&tenant, &path, wanted, claim.as_ref()).await?;
    let found = written.or(existing).ok_or(Halt::Outdated)?;
    mirror(Some(&found), &mut report.details);
    let verdict = judge(&found, replicas, report);
    // Until the last old machine has gone, machine-controller needs the old credentials to delete it.
    if plan.credentials.is_none() && report.unfinished.is_none() && verdict.is_ok() {
        let left = tenant.get(&secret_path).await.map_err(Error::problem)?;
        if left.is_some_and(|secret| pass.owns(&Claim::of(&secret))) {
            tenant.delete(&secret_path).await.map_err(Error::problem)?;
        }
    }
    Ok(verdict?)
}

async fn check_installed(tenant: &Tenant) -> Result<(), Problem> {
    let served = tenant.get(GROUP).await.map_err(Error::problem)?.unwrap_or_default();
    if served["resources"].as_array().into_iter().flatten().any(|each| each["name"] == "machinedeployments") {
        return Ok(());
    }
    let message = "the cluster has no CRD machinedeployments.cluster.k8s.io. Install Kubermatic's machine-controller \
                   for it, with its CRDs and operating-system-manager, or use the provider hosts";
    Err(Problem::new(Reason::ControllerMissing, message))
}

fn mirror(found: Option<&Value>, state: &mut NodeDeploymentState) {
    let field = |name| Some(found.map_or(0, |found| count(&found["status"][name])));
    (state.replicas, state.updated_replicas) = (field("replicas"), field("updatedReplicas"));
    (state.ready_replicas, state.available_replicas) = (field("readyReplicas"), field("availableReplicas"));
    state.unavailable_replicas = field("unavailableReplicas");
}

fn judge(found: &Value, wanted: i32, report: &mut Report<NodeDeploymentState>) -> Result<String, Problem> {
    let status = &found["status"];
    let [all, updated, available] =
        ["replicas", "updatedReplicas", "availableReplicas"].map(|name| count(&status[name]));
    let summary = format!("{available} of {wanted} machines are available");
    let left = if found["metadata"]["deletionTimestamp"].is_string() {
        return Err(Problem::new(
            Reason::Deleting,
            "somebody deleted the MachineDeployment; it is made anew once it has gone",
        ));
    } else if status["observedGeneration"] != found["metadata"]["generation"] {
        Some(Problem::new(Reason::RollingOut, "waiting for machine-controller, which must run for this cluster"))
    } else if found["spec"]["paused"] == true && updated < all {
        Some(Problem::new(Reason::Paused, format!("spec.paused holds back {} of {all} machines", all - updated)))
    } else {
        let progress = format!("{summary}, and {updated} of {all} are up to date");
        ([all, updated, available] != [wanted; 3]).then(|| Problem::new(Reason::RollingOut, progress))
    };
    report.unfinished.clone_from(&left);
    left.filter(|_| available < wanted).map_or(Ok(summary), Err)
}

/// Machines that are left behind cost money, so giving up is never silent.
pub async fn remove(
    fleet: &Fleet,
    pool: &NodeDeployment,
    pass: &mut Pass,
    report: &mut Report<NodeDeploymentState>,
) -> Result<(), Halt> {
    if pool.spec.deletion_policy == Some(DeletionPolicy::Retain) {
        return Ok(());
    }
    report.look_again_within(Duration::from_secs(2));
    let (patience, cluster) = (Patience::of(&pool.metadata), &pool.spec.cluster_name);
    let problem = match delete(fleet, pool, pass).await {
        Err(Halt::Problem(problem)) => problem,
        other => return other,
    };
    let problem = if fleet.way_in(cluster, pass).is_some() { patience.wait_for(problem)? } else { problem };
    if report.details.updated_replicas.is_none() {
        return Ok(());
    }
    let message = format!("any machines of this pool may still run in the cloud: {problem}");
    pass.event("Warning", "MachinesKept", &message).await;
    Ok(())
}

/// The credentials go last, as machine-controller needs them to delete the machines.
async fn delete(fleet: &Fleet, pool: &NodeDeployment, pass: &mut Pass) -> Result<(), Halt> {
    let tenant = connect(fleet, &pool.spec.cluster_name, pass).await?;
    for path in paths(pool) {
        let claim = tenant.get(&path).await.map_err(Error::problem)?.as_ref().map(Claim::of);
        let Some(claim) = claim.filter(|claim| pass.owns(claim)) else { continue };
        if !claim.is_terminating {
            tenant.delete(&format!("{path}?propagationPolicy=Foreground")).await.map_err(Error::problem)?;
        }
        if path.starts_with(GROUP) {
            return Err(Problem::new(Reason::Deleting, "machine-controller is deleting the machines").into());
        }
    }
    Ok(())
}
