//! Gathers what the state machine in `lifecycle` needs to know, from the caches and from the last status. It writes no
//! Kubernetes object.

use std::{sync::Arc, time::Instant};

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};

use super::{Scope, access::Access, backups};
use crate::{
    api::{
        matryoshka::{PARTS, SLEEP_ANNOTATION, WAKE_ANNOTATION},
        names,
        problem::{Problem, Reason},
    },
    controllers::observed::PodState,
    lifecycle::{self, Components, EtcdFacts, Observed, Request, sleep::SleepFacts, upgrade::PodVersions},
    render::control_plane::{Plan, relocate_problem},
    runtime::Summary,
};

/// The renewal time of the Lease in which the shared gateway reports a tenant's connections. The operator only looks
/// for a change of this text, so its clock and the gateway's need not agree.
pub struct Activity(String);

impl Summary for Activity {
    fn new(object: DynamicObject) -> Self {
        Self(object.data["spec"]["renewTime"].as_str().unwrap_or_default().into())
    }
}

#[derive(Default)]
pub struct Timers {
    /// The gateway's last report and the last request to wake, and since when both have been unchanged while the
    /// control plane was healthy.
    idle: Option<([Option<String>; 2], Instant)>,
    data_lost_since: Option<Instant>,
}

pub fn observe(scope: &mut Scope<'_>, plan: &Plan<'_>, access: &Access) -> Result<Observed, Problem> {
    let operations = scope.ctx.group(&scope.caches.operations, &plan.name);
    let mut user_operations: Vec<_> = operations.iter().filter(|operation| !operation.is_mirror).collect();
    user_operations.sort_by_key(|operation| operation.created);
    let mut requests = Request::from_annotations(plan.resource.annotations());
    requests.extend(
        user_operations.iter().filter_map(|operation| Request::from_resource(&operation.name, &operation.spec)),
    );
    // The record (the lifecycle's ConfigMap) lists a limited number of handled requests. So a ControlPlaneOperation
    // with a final status also counts as handled.
    let reported: Vec<String> =
        operations.iter().filter(|operation| operation.is_final).map(|operation| operation.name.clone()).collect();
    requests.retain(|request| request.source != lifecycle::Source::Resource || !reported.contains(&request.token));

    let pods = plan.children.components().map(|(_, app)| scope.ctx.group(&scope.caches.pods, &app));
    let is_updating = scope.report.details.platform.as_ref().is_some_and(|platform| platform.update.is_some());
    Ok(Observed {
        now: Timestamp::now(),
        name: plan.name.clone(),
        is_suspended: scope.ctx.suspended_by.is_some(),
        desired: plan.desired()?,
        cancelled: operations
            .iter()
            .filter(|operation| operation.spec.cancel)
            .map(|operation| operation.name.clone())
            .collect(),
        reported,
        components: components(scope, plan, &pods, is_updating),
        versions: versions(scope, plan, &pods),
        etcd: etcd(scope, plan),
        marker: access.marker(),
        backups: backups::facts(scope, plan, &requests),
        keys: access.credentials.as_ref().ok().map(|credentials| plan.keys(credentials)),
        sleep: sleep(scope, plan),
        is_updating,
        requests,
    })
}

/// `pods` are those of the API server, the controller manager and the scheduler.
fn components(scope: &mut Scope<'_>, plan: &Plan<'_>, pods: &[Vec<Arc<PodState>>; 3], is_updating: bool) -> Components {
    let children = scope.children.components(&plan.children).map(|(cache, name)| scope.ctx.cached(cache, name));
    let deployments = plan.children.components().map(|(name, _)| scope.ctx.cached(&scope.caches.deployments, name));
    let are_stopped = children.iter().flatten().all(|child| child.contents.is_scaled_to_zero())
        && deployments.iter().flatten().all(|deployment| deployment.judge(0).is_ok())
        && pods.iter().flatten().all(|pod| pod.is_finished);

    let api_server = children[0].as_ref().map(|child| &child.contents);
    let api_problem =
        api_server.and_then(|child| child.ready.clone().err()).map(|problem| relocate_problem(problem, "apiServer"));
    let etcd = scope.children.etcd_in_use(plan, scope.ctx);
    // An etcd member that is down must not hold up a restore, but an Etcd whose spec is invalid must. During an update
    // of the class or the operator, any problem counts, because the update may have caused it.
    let etcd_problem = etcd
        .and_then(|etcd| etcd.contents.ready.clone().err())
        .filter(|problem| is_updating || problem.reason == Reason::InvalidSpec);
    let is_rolling_out = api_server.is_some_and(|child| !child.runs_current_template());
    let api_rollout = if is_rolling_out { api_problem.clone() } else { None };
    Components {
        is_serving: pods[0].iter().any(|pod| pod.is_ready()),
        are_stopped,
        unfinished_rollout: api_rollout.or(etcd_problem.map(|problem| relocate_problem(problem, "etcd.managed"))),
        has_untested_settings: scope.report.details.specs.as_ref().is_some_and(|specs| specs.last_working.is_some()),
        fault: api_problem.filter(|problem| !problem.reason.is_routine()),
    }
}

fn versions(scope: &mut Scope<'_>, plan: &Plan<'_>, pods: &[Vec<Arc<PodState>>; 3]) -> PodVersions {
    let ready = || pods[0].iter().filter(|pod| pod.is_ready()).filter_map(|pod| pod.version.clone());
    // A pod that is stopping counts, because it still serves for a while.
    let oldest = |pods: &[Vec<Arc<PodState>>]| {
        pods.iter().flatten().filter(|pod| !pod.is_finished).filter_map(|pod| pod.version.clone()).min()
    };
    let state = &mut scope.report.details;
    state.version = ready().min().map(|version| version.tag).or(state.version.take());
    let api_server = scope.ctx.cached(&scope.children.api_servers, &plan.children.api_server);
    let requested = api_server.and_then(|child| child.contents.version.clone());
    PodVersions { newest_ready: ready().max(), requested, oldest_server: oldest(&pods[..1]), oldest_pod: oldest(pods) }
}

fn etcd(scope: &mut Scope<'_>, plan: &Plan<'_>) -> EtcdFacts {
    let etcd = scope.ctx.cached(&scope.children.etcds, &plan.children.etcd);
    let reason = etcd.as_ref().and_then(|etcd| etcd.contents.ready.as_ref().err()).map(|problem| problem.reason);
    // An etcd that sleeps, or whose ready pods the operator can't reach, hasn't lost its quorum and needs no recovery.
    let has_quorum = etcd.is_some_and(|etcd| etcd.contents.ready_replicas > 0)
        || matches!(reason, Some(Reason::Unreachable | Reason::Asleep));
    // The timer runs until etcd has a quorum again. Members that crash one after another don't report `DataLost` all
    // the time, and must not reset it.
    let is_lost = reason == Some(Reason::DataLost);
    let since = &mut scope.memory.timers.data_lost_since;
    if has_quorum || plan.record.is_stopped_by_operation() {
        *since = None;
    }
    let lost_for = is_lost.then(|| since.get_or_insert_with(Instant::now).elapsed());
    let volumes = scope.ctx.group(&scope.caches.claims, &names::app_label("Etcd", &plan.children.etcd));
    let is_being_backed_up = plan.record.sleep.is_some()
        && backups::list(scope, &plan.name, Some(&plan.record)).iter().any(|backup| backup.is_saving());
    EtcdFacts { has_quorum, has_volumes: volumes.iter().any(|claim| claim.may_hold_data), is_being_backed_up, lost_for }
}

fn sleep(scope: &mut Scope<'_>, plan: &Plan<'_>) -> SleepFacts {
    let gateway = scope.controller.activity.as_ref().zip(plan.gateway());
    let last_use = gateway
        .and_then(|(leases, gateway)| scope.ctx.activity_lease(gateway, leases))
        .map(|activity| activity.0.clone());
    let [sleep_request, wake_request] =
        [SLEEP_ANNOTATION, WAKE_ANNOTATION].map(|key| lifecycle::annotation(plan.resource.annotations(), key));
    // A tunnel that is down is a node's fault, and doesn't prevent sleep. But `UpToDate` shows only one reason, so each
    // part's own condition is then checked too.
    let report = &scope.report;
    let allows_sleep =
        |(part, _): &(&str, &str)| report.last_reason(part).is_none_or(|reason| [part, "TunnelDown"].contains(&reason));
    let is_healthy = match report.last_reason("UpToDate") {
        Some("TunnelDown") => PARTS.iter().all(allows_sleep),
        reason => reason == Some("UpToDate"),
    };
    let activity = [last_use.clone(), wake_request.clone()];
    let idle = &mut scope.memory.timers.idle;
    idle.take_if(|(earlier, _)| *earlier != activity || !is_healthy);
    let (_, idle_since) = idle.get_or_insert_with(|| (activity, Instant::now()));
    let idle_for = idle_since.elapsed();
    SleepFacts {
        sleep_request,
        wake_request,
        last_use,
        idle_for,
        is_healthy,
        is_new: report.details.first_ready_at.is_none(),
    }
}
