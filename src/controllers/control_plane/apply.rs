//! Applies a control plane's child resources, and then probes the control plane. This runs only after the record, the
//! ConfigMap with the lifecycle's state, has been saved, because the children are rendered from it.

use super::{
    ControlPlanes, Outcome, Scope,
    access::Access,
    backups,
    children::Children,
    cluster_api, crash_loops, exposure,
    health::{self, Health},
    kubeconfig_readers, operations, origin, platform, probe, shared_store, status,
    validate::ChosenSpec,
};
use crate::{
    api::problem::{Problem, Reason},
    controllers::observed::{diagnose, rollout},
    lifecycle::{Observed, Step},
    render::{control_plane::Plan, etcd::BOOTSTRAPPED_ANNOTATION},
    runtime::{Controller, Lifetime, ReconcileResult, catch_problem},
};

/// Takes and prunes scheduled Backups, lets tenants read the kubeconfig, and creates ControlPlaneOperations. This is
/// separate from `apply`, so that a fault of the certificates or the pods doesn't stop it.
pub async fn maintain(scope: &mut Scope<'_>, plan: &Plan<'_>, step: &Step, seen: &Observed) -> ReconcileResult<()> {
    // Backups and access rights change nothing in the control plane, so `spec.suspend` doesn't stop them. Cluster API's
    // pause does, because `clusterctl move` must find no new objects.
    if scope.ctx.suspended_by.is_some_and(|cause| cause != ControlPlanes::SUSPENDED_BY) {
        return Ok(());
    }
    let suspended_by = scope.ctx.suspended_by.take();
    let readers = kubeconfig_readers::ensure(scope, plan).await;
    let backups = ensure_backups(scope, plan, step, seen).await;
    scope.ctx.suspended_by = suspended_by;
    if !seen.is_suspended {
        // The annotation says that the control plane has had data, so that losing the record isn't taken for a first start.
        if plan.record.version.is_some() && !origin::has_had_data(plan.own_metadata()) {
            scope.ctx.annotate(BOOTSTRAPPED_ANNOTATION, &plan.name).await?;
        }
        operations::ensure(scope, plan).await?;
    }
    backups.and(readers)
}

async fn ensure_backups(scope: &mut Scope<'_>, plan: &Plan<'_>, step: &Step, seen: &Observed) -> ReconcileResult<()> {
    if step.may_back_up {
        backups::ensure_scheduled(scope, plan).await?;
        backups::prune(scope, plan, &seen.requests).await?;
    }
    Ok(())
}

/// Applies the children and returns their health. If the API servers are stopped on purpose, the error says why.
pub async fn apply(
    scope: &mut Scope<'_>,
    plan: &mut Plan<'_>,
    spec: &ChosenSpec,
    access: &mut Access,
    step: &Step,
) -> ReconcileResult<Health> {
    status::report_keys(scope, plan, &access.credentials.clone()?);
    let shared_store = shared_store::check_usable(scope, plan, access).await?;
    let children = ensure_children(scope, plan, spec, access).await?;
    let endpoint = &access.endpoint;
    // A restore, a recovery or a move has stopped the API servers, so its progress is the reason to report.
    if let Some(problem) = step.data_operation.clone()
        && plan.record.is_stopped_by_operation()
    {
        return Err(problem.into());
    }
    if plan.record.is_data_missing {
        return Err(shared_store::data_lost(plan).into());
    }
    cluster_api::ensure_contract(scope, plan, endpoint).await?;
    let route_problem = exposure::ensure_route(scope, plan).await?;
    if let Some(problem) = status::sleep_problem(plan)
        && !plan.workloads.runs_api_servers
    {
        scope.ctx.prune(&scope.caches.deployments, &plan.children.sites).await?;
        return Err(problem.into());
    }

    let findings = probe::probe(scope, plan, endpoint).await?;
    let api_works = findings.as_ref().is_some_and(|findings| findings.access.is_ok());
    let adoption_problem = exposure::adopt_service(scope, plan, access.adopted_service.as_ref(), api_works).await?;
    let sites = ensure_sites(scope, plan, findings.is_some()).await?;
    // The spec's pod settings work, so the earlier ones that a restore would fall back on are dropped. If the spec
    // `is_pinned`, the pods run those earlier settings, which proves nothing about the new ones.
    if children.are_rolled_out() && plan.workloads.runs_controllers && !spec.is_pinned {
        scope.report.details.specs.iter_mut().for_each(|specs| specs.last_working = None);
    }
    let route_problem =
        route_problem.or(adoption_problem).or(cluster_api::check_cluster_endpoint(scope, plan, endpoint).err());
    let health = health::judge(endpoint, &children, shared_store, route_problem, findings, sites, scope.report);
    crash_loops::restart_after_outage(scope, plan).await?;
    Ok(health)
}

async fn ensure_children(
    scope: &mut Scope<'_>,
    plan: &mut Plan<'_>,
    spec: &ChosenSpec,
    access: &mut Access,
) -> ReconcileResult<Children> {
    let endpoint = &mut access.endpoint;
    let etcd_reset = scope.children.etcd_reset(plan, scope.ctx);
    // After an operator upgrade, the pods keep the earlier release's templates until this control plane's turn to be
    // updated. Until then they also keep their advertised address, because nothing may listen on the new one yet.
    plan.keeps_template =
        platform::keeps_template(scope, plan, plan.template_hash(&spec.json, endpoint, etcd_reset.as_ref()));
    if let Some(api_server) = scope.ctx.cached(&scope.children.api_servers, &plan.children.api_server)
        && plan.keeps_template
    {
        endpoint.retain_advertised(api_server.contents.advertise_address);
    }
    let children = Children::ensure(scope, plan, endpoint).await?;
    for budget in plan.disruption_budgets() {
        scope.caches.ensure_budget(scope.ctx, &budget, plan.resource.spec.replicas > 1).await?;
    }
    let state = &mut scope.report.details;
    state.endpoint = (!endpoint.is_pending).then(|| endpoint.url());
    state.former_hosts = endpoint.former_hosts.clone();
    state.kubeconfig_secret = Some(plan.secret("kubeconfig"));
    children.report(scope.report);
    Ok(children)
}

/// Runs the controller of the tenant's sites (its NodeUnits and NodeGroups) beside the API server. Returns None if that
/// add-on is off.
async fn ensure_sites(scope: &mut Scope<'_>, plan: &Plan<'_>, is_serving: bool) -> ReconcileResult<Option<Outcome>> {
    let ctx = &mut *scope.ctx;
    let name = &plan.children.sites;
    let kubeconfigs = &scope.children.kubeconfigs;
    if !plan.has_sites() {
        if ctx.cached(kubeconfigs, name).is_some_and(|child| ctx.owns(&child.ownership)) {
            ctx.prune(&scope.caches.deployments, name).await?;
            ctx.prune_secret(&plan.secret("sites")).await?;
            ctx.prune(kubeconfigs, name).await?;
        }
        return Ok(None);
    }
    let outcome = async {
        ctx.ensure(kubeconfigs, &plan.sites_kubeconfig(), Lifetime::Owned).await?;
        let digests = ctx.digests([plan.sites_source()?].into()).await?;
        if digests.0.is_empty() || !is_serving {
            return Err(Problem::new(Reason::RollingOut, "waiting for the API server").into());
        }
        let rollout =
            rollout::ensure(&scope.caches.deployments, &plan.sites_deployment(&digests)?, plan.keeps_template, ctx)
                .await?;
        rollout::delete_stale_replica_sets(name, &rollout, &plan.sites_app(), &scope.caches.pods, ctx).await?;
        diagnose(&ctx.group(&scope.caches.pods, &plan.sites_app()), ctx, scope.report).await?;
        Ok(rollout.judge(1)?)
    };
    catch_problem(outcome.await).map(Some)
}
