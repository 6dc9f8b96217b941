//! Reconciles a hosted Cluster: applies a ControlPlane of the same name, and copies its status to the Cluster.

use kube::{ResourceExt, api::ApiResource};
use serde_json::Value;

use super::{ControlPlaneOutcome, read};
use crate::{
    api::{
        devops::{ClusterAddress, ClusterState, ComponentState, Replicas},
        matryoshka::{ControlPlane, Etcd, KubeAPIServer, KubeControllerManager, KubeScheduler},
        problem::{Problem, Reason},
    },
    controllers::host_caches::{self, HostCaches, StepState},
    render::{Settings, cluster::Plan, control_plane::ChildNames},
    runtime::{Lifetime, ReconcileContext, ReconcileResult, Report},
};

/// Each step that a Cluster reports as a condition, and the ControlPlane condition that it mirrors.
const STEPS: [(&str, &str); 5] = [
    ("EnsureEtcd", "EtcdReady"),
    ("EnsureKubeMaster", "APIServerReady"),
    ("EnsureKubeMisc", "ControllerManagerReady"),
    ("EnsureExtKubeconfig", "EndpointReady"),
    ("EnsureAddons", "AddonsReady"),
];

pub async fn reconcile(
    caches: &HostCaches,
    plan: &Plan<'_>,
    settings: &Settings,
    ctx: &mut ReconcileContext,
    report: &mut Report<ClusterState>,
) -> ReconcileResult<ControlPlaneOutcome> {
    let (wanted, ignored) = plan.control_plane(settings)?;
    let has_own_etcd = wanted.pointer("/spec/etcd/external").is_none();
    report.ignored.extend(ignored);
    let policy = plan.audit_policy();
    if plan.uses_audit_policy() {
        ctx.ensure(&caches.shared.config_maps, &policy, Lifetime::Owned).await?;
    }
    let existing = ctx.get(&caches.control_planes, &plan.name).await?;
    let ownership = existing.as_ref().map(|plane| &plane.ownership);
    let written = ctx.apply_as(&ApiResource::erase::<ControlPlane>(&()), wanted, ownership, Lifetime::Owned).await?;
    let missing = || Problem::new(Reason::RequestFailed, format!("ControlPlane {:?} was not created", plan.name));
    let plane = written.map(|object| caches.control_planes.written(object)).or(existing).ok_or_else(missing)?;
    let (plane, name) = (&plane.contents, &plan.name);

    for (step, condition) in STEPS.into_iter().filter(|(step, _)| has_own_etcd || *step != "EnsureEtcd") {
        let outcome = plane.conditions.outcome(condition);
        let is_skipped = step == "EnsureAddons" && plan.skips_addons();
        if is_skipped { StepState::Skipped } else { StepState::of(&outcome) }.report(report, step);
    }
    // `prefix` comes from `status.kubeconfigSecret`, which is set only once the certificates exist.
    plane.prefix.as_ref().map_or(StepState::Waiting(""), |_| StepState::Done).report(report, "EnsureCerts");
    let with_name = |problem: Problem| Problem::new(problem.reason, format!("ControlPlane {name:?}: {problem}"));
    report.unfinished = plane.conditions.unfinished().map(with_name);
    // The old API server pods mount the audit policy, so it is deleted only after the rollout.
    if report.unfinished.is_none() && !plan.uses_audit_policy() {
        ctx.prune(&caches.shared.config_maps, &policy.name_any()).await?;
    }
    report.details.version = plane.version.as_ref().map(ToString::to_string);
    report.details.components = Some(components(&ChildNames::of(name), has_own_etcd, ctx).await?);
    let internal = caches.service_address(ctx, name);
    let public = plane.endpoint.as_ref().and_then(|endpoint| endpoint.rsplit_once(':'));
    let public =
        public.and_then(|(host, port)| Some(("Public", host.trim_matches(['[', ']']).to_string(), port.parse().ok()?)));
    let endpoints = public.filter(|(_, host, _)| !host.ends_with(".svc")).into_iter();
    let endpoints =
        endpoints.chain(internal.map(|address| ("Internal", address.ip().to_string(), address.port().into())));
    let endpoints = endpoints.map(|(type_, host, port)| ClusterAddress { type_: type_.into(), host, port });
    report.details.addresses = Some(plan.addresses().into_iter().chain(endpoints).collect());

    let api = match plane.conditions.outcome("Ready") {
        Ok(_) => {
            let identity = host_caches::identity(ctx, name, "operator").await?;
            ctx.release_concurrency_permit();
            host_caches::connect_to_any(internal.as_slice(), &identity).await
        }
        Err(problem) => Err(with_name(problem)),
    };
    Ok(ControlPlaneOutcome { api, version: plane.version.clone(), etcd_patch: None })
}

async fn components(
    children: &ChildNames,
    has_own_etcd: bool,
    ctx: &ReconcileContext,
) -> ReconcileResult<Vec<ComponentState>> {
    let count = |value: &Value| value.as_i64().and_then(|count| count.try_into().ok()).unwrap_or(0);
    let mut components = Vec::new();
    if has_own_etcd {
        let etcd = read::<Etcd>(ctx, &children.etcd).await?;
        let current = etcd["status"]["members"].as_array().map_or(0, |members| members.len().try_into().unwrap_or(0));
        let desired = count(&etcd["spec"]["replicas"]).max(1);
        let available = count(&etcd["status"]["readyReplicas"]);
        let stateful_set = read::<k8s_openapi::api::apps::v1::StatefulSet>(ctx, &children.etcd).await?;
        let updated = count(&stateful_set["status"]["updatedReplicas"]);
        components.push(("etcd", Replicas { desired, current, available, updated }));
    }
    for (type_, object) in [
        ("kube-apiserver", read::<KubeAPIServer>(ctx, &children.api_server).await?),
        ("kube-controller-manager", read::<KubeControllerManager>(ctx, &children.controller_manager).await?),
        ("kube-scheduler", read::<KubeScheduler>(ctx, &children.scheduler).await?),
    ] {
        let [current, available, updated] =
            ["replicas", "availableReplicas", "updatedReplicas"].map(|field| count(&object["status"][field]));
        components.push((type_, Replicas { desired: count(&object["spec"]["replicas"]), current, available, updated }));
    }
    Ok(components.into_iter().map(|(type_, replicas)| ComponentState { type_: type_.into(), replicas }).collect())
}
