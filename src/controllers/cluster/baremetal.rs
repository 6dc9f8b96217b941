//! Reconciles a bare-metal Cluster, whose control plane runs on Machines that the Cluster owns.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject},
};

use super::ControlPlaneOutcome;
use crate::{
    api::{
        devops::{ClusterState, ComponentState, Replicas},
        matryoshka::Kubeconfig,
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::{
        credentials::{self, Checked},
        host_caches::{self, HostCaches, MachineSummary, StepState, is_step, running_version},
    },
    hosts::steps::JOIN_CONTROL_PLANE,
    lifecycle::upgrade::{self, PodVersions, VersionCheck},
    render::cluster::{EtcdHold, Plan},
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileResult, Report, tenant::Tenant},
};

pub async fn reconcile(
    caches: &HostCaches,
    plan: &Plan<'_>,
    ctx: &mut ReconcileContext,
    report: &mut Report<ClusterState>,
    checked: &mut Checked,
) -> ReconcileResult<ControlPlaneOutcome> {
    report.details.addresses = Some(plan.addresses());
    let dates = credentials::ensure(ctx, plan.credentials()?, plan.deletion_policy().into(), checked).await?;
    report.requeue_at(dates.next_renewal);
    StepState::Done.report(report, "EnsureCerts");
    let kubeconfig = ctx.read::<DynamicObject>(&ApiResource::erase::<Kubeconfig>(&()), &plan.name).await?;
    ctx.apply(
        &plan.kubeconfig(),
        kubeconfig.map(|existing| Ownership::new(&existing.metadata)).as_ref(),
        Lifetime::Owned,
    )
    .await?;
    let is_published = ctx.secret(&plan.secret("kubeconfig")).await?.is_some();
    if is_published { StepState::Done } else { StepState::Waiting("") }.report(report, "EnsureExtKubeconfig");

    let mut surplus = caches.masters(ctx, &plan.name);
    let mut wanted = Vec::new();
    for machine in plan.machines() {
        let existing = surplus.extract_if(.., |master| master.name == machine.name_any()).next();
        wanted.push(match existing.filter(|master| master.ownership.is_terminating) {
            Some(leaving) => leaving,
            None => ctx.ensure(&caches.machines, &machine, Lifetime::Owned).await?,
        });
    }
    remove_surplus_host(caches, &wanted, &surplus, ctx).await?;
    report_steps(&wanted, report);

    let masters: Vec<&Arc<MachineSummary>> = wanted.iter().chain(&surplus).collect();
    let identity = host_caches::identity(ctx, &plan.name, "operator").await?;
    ctx.release_concurrency_permit();
    let api =
        host_caches::connect_to_any(&caches.allowed(masters.iter().filter_map(|master| master.api)), &identity).await;
    let versions = || masters.iter().filter_map(|master| master.version.clone());
    report.details.version = versions().min().map(|version| version.to_string());
    // Ignore NodeNotReady: a Node isn't ready without a network plugin, and that is not the Cluster's fault.
    let host_problems = wanted.iter().filter_map(|master| {
        let problem = master.conditions.unfinished().filter(|problem| problem.reason != Reason::NodeNotReady)?;
        Some(Problem::new(problem.reason, format!("Machine {:?}: {problem}", master.name)))
    });
    // Report a fault first, then a host that is making progress, and last a host that only waits for its turn.
    let host_problem =
        host_problems.min_by_key(|problem| (problem.reason.is_routine(), problem.reason == Reason::WaitingForTurn));
    // Wait for the join step and not for the Node, because a `kubeadm init` that fails later is undone.
    let has_joined = |master: &Arc<MachineSummary>| master.conditions.outcome(JOIN_CONTROL_PLANE).is_ok();
    let mut version = wanted.iter().any(has_joined).then(|| plan.version.clone());
    report.unfinished.clone_from(&host_problem);
    // The Machines follow the recorded version, which advances to the spec's only once the version skew policy and etcd
    // allow the upgrade.
    let mut etcd_patch = None;
    if let Some(recorded) = plan.record.as_ref().and_then(|record| running_version(&record.version)) {
        let pods =
            PodVersions { requested: Some(recorded.clone()), oldest_pod: versions().min(), ..Default::default() };
        let mut refusal =
            check_upgrade(pods.check(versions().max().as_ref(), &plan.version), &plan.version, &api).await.err();
        let is_next_minor = plan.version.minors_after(&recorded) == 1 && plan.data_directory().is_some();
        // Check etcd even if the API is down, which it may be while an etcd member restarts with its patch version.
        if is_next_minor
            && (refusal.is_none() || api.is_err())
            && let Err(hold) = check_etcd(plan, &api).await
        {
            // A host's error in applying the patch is more useful than the general message.
            let fault = host_problem.clone().filter(|problem| !problem.reason.is_routine());
            (refusal, etcd_patch) = (fault.or(Some(hold.problem)), hold.patch);
        }
        version = Some(if refusal.is_some() { recorded } else { plan.version.clone() });
        report.unfinished = refusal.or(host_problem.clone());
    }
    if let Ok(api) = &api {
        report.details.components = components(api, plan, version.as_ref()).await.or(report.details.components.take());
    }
    // The Cluster becomes ready once all hosts have joined, and stays ready while any API server answers.
    let is_starting = report.details.summary.phase.as_deref() != Some("Running");
    let api = match host_problem {
        Some(problem) if is_starting || api.is_err() => Err(problem),
        _ => api,
    };
    Ok(ControlPlaneOutcome { api, version, etcd_patch })
}

async fn check_upgrade(check: VersionCheck, wanted: &Version, api: &Result<Tenant, Problem>) -> Result<(), Problem> {
    match check {
        VersionCheck::Allowed => Ok(()),
        VersionCheck::Waiting(problem) | VersionCheck::Refused(problem) => Err(problem),
        VersionCheck::NeedsKubeletCheck => {
            let nodes = api.as_ref().map_err(Clone::clone)?.nodes("Version").await;
            let held =
                |error| Problem::new(Reason::UpgradeHeld, format!("spec.version: couldn't list the nodes: {error}"));
            upgrade::check_kubelets(wanted, &nodes.map_err(held)?)
        }
    }
}

async fn check_etcd(plan: &Plan<'_>, api: &Result<Tenant, Problem>) -> Result<(), EtcdHold> {
    let unknown = |problem: Problem| EtcdHold {
        problem: Problem::new(Reason::Upgrading, format!("spec.version: couldn't list etcd's members: {problem}")),
        patch: plan.record.as_ref().and_then(|record| record.etcd_patch.clone()),
    };
    let api = api.as_ref().map_err(|problem| unknown(problem.clone()))?;
    plan.check_etcd_for_upgrade(&host_caches::etcd_members(api).await.map_err(unknown)?)
}

/// Deletes one Machine that is no longer in `spec.machines`, unless another is still terminating. A Machine that never
/// joined is deleted without waiting, to make room, and so is one whose API server is down while another serves. Any
/// other is deleted only once all wanted hosts serve and none is being changed.
async fn remove_surplus_host(
    caches: &HostCaches,
    wanted: &[Arc<MachineSummary>],
    surplus: &[Arc<MachineSummary>],
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    let is_settled = wanted.iter().all(|master| master.is_serving && !master.is_locked);
    let has_server = wanted.iter().chain(surplus).any(|master| master.is_serving);
    let is_due =
        |master: &&Arc<MachineSummary>| is_settled || master.version.is_none() || (!master.is_serving && has_server);
    let owned = surplus.iter().filter(|master| ctx.owns(&master.ownership));
    let next = owned.filter(is_due).min_by_key(|master| master.is_serving);
    let is_removing = wanted.iter().chain(surplus).any(|master| master.ownership.is_terminating);
    match next {
        Some(master) if !is_removing => {
            let why = "it is not in spec.machines";
            ctx.delete(&caches.machines, &master.name, &master.ownership.uid, DeleteParams::default(), why).await
        }
        _ => Ok(()),
    }
}

/// Reports each step with its worst state among the hosts.
fn report_steps(masters: &[Arc<MachineSummary>], report: &mut Report<ClusterState>) {
    let longest = masters.iter().map(|master| &master.conditions.0).max_by_key(|conditions| conditions.len());
    for step in longest.into_iter().flatten().map(|condition| &condition.type_).filter(|type_| is_step(type_)) {
        let by_host = masters.iter().map(|master| (&master.name, master.conditions.get(step)));
        let rank = |status: Option<&str>| {
            ["False", "Unknown", "", "True"].iter().position(|ranked| *ranked == status.unwrap_or_default())
        };
        let Some((name, worst)) =
            by_host.min_by_key(|(_, condition)| rank(condition.map(|condition| condition.status.as_str())))
        else {
            continue;
        };
        let message = format!("Machine {name:?}: {}", worst.map_or("", |condition| &condition.message));
        let state = match worst.map(|condition| (condition.status.as_str(), condition.reason.as_str())) {
            Some((_, "SkipProcess")) => StepState::Skipped,
            Some(("True", _)) => StepState::Done,
            Some(("False", _)) => StepState::Failed(&message),
            _ => StepState::Waiting(message.trim_end_matches([':', ' '])),
        };
        state.report(report, step);
    }
}

async fn components(api: &Tenant, plan: &Plan<'_>, version: Option<&Version>) -> Option<Vec<ComponentState>> {
    let etcd = plan.data_directory().map(|_| "etcd");
    let names = etcd.into_iter().chain(["kube-apiserver", "kube-controller-manager", "kube-scheduler"]);
    let replicas = Replicas { desired: plan.masters.len().try_into().ok()?, ..Default::default() };
    let mut components: Vec<_> = names.map(|name| ComponentState { type_: name.into(), replicas }).collect();
    let count = |pod: Pod| {
        let Some(component) =
            components.iter_mut().find(|component| pod.labels().get("component") == Some(&component.type_))
        else {
            return;
        };
        let image = pod.spec.as_ref().and_then(|spec| spec.containers.first()?.image.clone()).unwrap_or_default();
        component.replicas.current += 1;
        component.replicas.available += i32::from(host_caches::is_ready(&pod));
        // etcd's image tag isn't a Kubernetes version, so its pods always count as updated.
        component.replicas.updated +=
            i32::from(component.type_ == "etcd" || version.is_none_or(|version| image.ends_with(&version.tag)));
    };
    api.each("/api/v1/namespaces/kube-system/pods?labelSelector=tier=control-plane", count).await.ok()?;
    Some(components)
}
