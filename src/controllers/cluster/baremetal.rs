//! A Cluster whose control plane runs on Machines of its own.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject},
};

use super::Findings;
use crate::{
    api::{
        devops::{ClusterState, ComponentState, Replicas},
        matryoshka::Kubeconfig,
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::{
        credentials::{self, Checked},
        host_caches::{self, HostCaches, Member, Stage, is_step, running_version},
    },
    hosts::steps::JOIN_CONTROL_PLANE,
    render::{
        cluster::{EtcdHold, Plan},
        control_plane::upgrade::{self, Position, Verdict},
    },
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileResult, Report, tenant::Tenant},
};

pub async fn keep(
    caches: &HostCaches,
    plan: &Plan<'_>,
    ctx: &mut ReconcileContext,
    report: &mut Report<ClusterState>,
    checked: &mut Checked,
) -> ReconcileResult<Findings> {
    report.details.addresses = Some(plan.addresses());
    let dates = credentials::ensure(ctx, plan.credentials()?, plan.deletion_policy().into(), checked).await?;
    report.requeue_at(dates.next_renewal);
    Stage::Done.report(report, "EnsureCerts");
    let kubeconfig = ctx.read::<DynamicObject>(&ApiResource::erase::<Kubeconfig>(&()), &plan.name).await?;
    ctx.apply(&plan.kubeconfig(), kubeconfig.map(|found| Ownership::new(&found.metadata)).as_ref(), Lifetime::Owned)
        .await?;
    let is_published = ctx.secret(&plan.secret("kubeconfig")).await?.is_some();
    if is_published { Stage::Done } else { Stage::Waiting("") }.report(report, "EnsureExtKubeconfig");

    let mut surplus = caches.masters(ctx, &plan.name);
    let mut wanted = Vec::new();
    for machine in plan.machines() {
        let existing = surplus.extract_if(.., |master| master.name == machine.name_any()).next();
        wanted.push(match existing.filter(|master| master.ownership.is_terminating) {
            Some(leaving) => leaving,
            None => ctx.ensure(&caches.machines, &machine, Lifetime::Owned).await?,
        });
    }
    retire_one(caches, &wanted, &surplus, ctx).await?;
    report_steps(&wanted, report);

    let all: Vec<&Arc<Member>> = wanted.iter().chain(&surplus).collect();
    let identity = host_caches::identity(ctx, &plan.name, "operator").await?;
    ctx.release_permit();
    let api = host_caches::answering(&caches.allowed(all.iter().filter_map(|master| master.api)), &identity).await;
    let versions = || all.iter().filter_map(|master| master.version.clone());
    report.details.version = versions().min().map(|version| version.to_string());
    // Its Node is not ready without a network plugin, which is no fault of the cluster's.
    let troubles = wanted.iter().filter_map(|master| {
        let problem = master.conditions.unfinished().filter(|problem| problem.reason != Reason::NodeNotReady)?;
        Some(Problem::new(problem.reason, format!("Machine {:?}: {problem}", master.name)))
    });
    let trouble =
        troubles.min_by_key(|problem| (problem.reason.is_routine(), problem.reason == Reason::WaitingForTurn));
    // Not once its Node appears: a founding that fails after that is undone.
    let has_joined = |master: &Arc<Member>| master.conditions.outcome(JOIN_CONTROL_PLANE).is_ok();
    let mut version = wanted.iter().any(has_joined).then(|| plan.version.clone());
    report.unfinished.clone_from(&trouble);
    let mut etcd_patch = None;
    if let Some(recorded) = plan.record.as_ref().and_then(|record| running_version(&record.version)) {
        let position = Position {
            last_ran: versions().max(),
            requested: Some(recorded.clone()),
            oldest_server: None,
            oldest_pod: versions().min(),
        };
        let mut refusal = judge(&position, &plan.version, &api).await.err();
        let is_next_minor = plan.version.minors_after(&recorded) == 1 && plan.data_directory().is_some();
        // The API may be down while a member restarts with its patch.
        if is_next_minor
            && (refusal.is_none() || api.is_err())
            && let Err(hold) = check_etcd(plan, &api).await
        {
            // A host that can't take the patch has more to say.
            let fault = trouble.clone().filter(|problem| !problem.reason.is_routine());
            (refusal, etcd_patch) = (fault.or(Some(hold.problem)), hold.patch);
        }
        version = Some(if refusal.is_some() { recorded } else { plan.version.clone() });
        report.unfinished = refusal.or(trouble.clone());
    }
    if let Ok(api) = &api {
        report.details.components = components(api, plan, version.as_ref()).await.or(report.details.components.take());
    }
    // It is ready once all hosts are in, and then for as long as any API server answers.
    let is_starting = report.details.standing.phase.as_deref() != Some("Running");
    let api = match trouble {
        Some(problem) if is_starting || api.is_err() => Err(problem),
        _ => api,
    };
    Ok(Findings { api, version, etcd_patch })
}

async fn judge(position: &Position, wanted: &Version, api: &Result<Tenant, Problem>) -> Result<(), Problem> {
    match position.judge(wanted) {
        Verdict::Go => Ok(()),
        Verdict::Stay(problem) => Err(problem),
        Verdict::AskKubelets => {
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

/// A dead host goes at once, so that its successor can join. One that serves goes when all that stay do.
async fn retire_one(
    caches: &HostCaches,
    wanted: &[Arc<Member>],
    surplus: &[Arc<Member>],
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    let is_settled = wanted.iter().all(|master| master.is_serving && !master.is_locked);
    let has_server = wanted.iter().chain(surplus).any(|master| master.is_serving);
    let is_due = |master: &&Arc<Member>| is_settled || master.version.is_none() || (!master.is_serving && has_server);
    let next = surplus
        .iter()
        .filter(|master| ctx.owns(&master.ownership))
        .filter(is_due)
        .min_by_key(|master| master.is_serving);
    match next.filter(|_| !wanted.iter().chain(surplus).any(|master| master.ownership.is_terminating)) {
        Some(master) => {
            ctx.delete(
                &caches.machines,
                &master.name,
                &master.ownership.uid,
                DeleteParams::default(),
                "it is not in spec.machines",
            )
            .await
        }
        None => Ok(()),
    }
}

/// A step is done when it is on every host.
fn report_steps(masters: &[Arc<Member>], report: &mut Report<ClusterState>) {
    let fullest = masters.iter().map(|master| &master.conditions.0).max_by_key(|all| all.len());
    for step in fullest.into_iter().flatten().map(|condition| &condition.type_).filter(|type_| is_step(type_)) {
        let all = masters.iter().map(|master| (&master.name, master.conditions.get(step)));
        let rank = |status: Option<&str>| {
            ["False", "Unknown", "", "True"].iter().position(|each| *each == status.unwrap_or_default())
        };
        let Some((name, worst)) = all.min_by_key(|(_, found)| rank(found.map(|found| found.status.as_str()))) else {
            continue;
        };
        let message = format!("Machine {name:?}: {}", worst.map_or("", |found| &found.message));
        let stage = match worst.map(|found| (found.status.as_str(), found.reason.as_str())) {
            Some((_, "SkipProcess")) => Stage::Skipped,
            Some(("True", _)) => Stage::Done,
            Some(("False", _)) => Stage::Failed(&message),
            _ => Stage::Waiting(message.trim_end_matches([':', ' '])),
        };
        stage.report(report, step);
    }
}

async fn components(api: &Tenant, plan: &Plan<'_>, version: Option<&Version>) -> Option<Vec<ComponentState>> {
    let names = plan.data_directory().map(|_| "etcd").into_iter().chain([
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
    ]);
    let replicas = Replicas { desired: plan.masters.len().try_into().ok()?, ..Default::default() };
    let mut all: Vec<_> = names.map(|name| ComponentState { type_: name.into(), replicas }).collect();
    let count = |pod: Pod| {
        let Some(part) = all.iter_mut().find(|part| pod.labels().get("component") == Some(&part.type_)) else { return };
        let image = pod.spec.as_ref().and_then(|spec| spec.containers.first()?.image.clone()).unwrap_or_default();
        part.replicas.current += 1;
        part.replicas.available += i32::from(host_caches::is_ready(&pod));
        part.replicas.updated +=
            i32::from(part.type_ == "etcd" || version.is_none_or(|version| image.ends_with(&version.tag)));
    };
    api.each("/api/v1/namespaces/kube-system/pods?labelSelector=tier=control-plane", count).await.ok()?;
    Some(all)
}
