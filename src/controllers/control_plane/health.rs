//! Sets a condition for each part of a control plane, such as etcd or the scheduler, and derives `Ready` from them. The
//! inputs are the child resources' conditions, and what the probe has found by using the tenant's API.

use std::sync::Arc;

use super::{
    Outcome,
    children::Child,
    children::{Children, relocated},
    probe::{Findings, Tunnel},
};
use crate::{
    api::{
        matryoshka::{ControlPlaneState, PARTS},
        problem::{Problem, Reason},
    },
    controllers::observed::Managed,
    render::control_plane::Endpoint,
    runtime::{ConditionStatus, Report},
};

pub struct Health {
    pub ready: Outcome,
    /// The first problem of any part, even one that doesn't keep the control plane from being ready.
    pub unfinished: Option<Problem>,
    /// Why the Service or the hostnames can't be as the spec asks.
    pub exposure: Option<Problem>,
}

/// `findings` is None while no API server is ready. `sites` is the state of the add-on that groups the tenant's nodes
/// by location, if it is on.
pub fn judge(
    endpoint: &Endpoint,
    children: &Children,
    shared_store: Option<Outcome>,
    route_problem: Option<Problem>,
    findings: Option<Findings>,
    sites: Option<Outcome>,
    report: &mut Report<ControlPlaneState>,
) -> Health {
    let etcd = children.etcd().or(shared_store);
    let is_serving = findings.is_some();
    let api_server = match &children.api_server {
        _ if let Some(problem) = children.audit_problem().filter(|problem| !problem.reason.is_routine()) => {
            Err(problem)
        }
        // Without etcd, an API server can only wait or crash, so its own condition would mislead.
        Some(child) if is_serving || !matches!(etcd, Some(Err(_))) => relocated(&child.contents.ready, "apiServer"),
        _ => Err(Problem::new(Reason::RollingOut, "waiting for etcd")),
    };
    let waiting = Problem::new(Reason::RollingOut, "waiting for the API server");
    let findings = findings.unwrap_or(Findings::unknown(&waiting));
    let access = match route_problem.or(children.kubeconfig_problem().filter(|problem| !problem.reason.is_routine())) {
        _ if endpoint.is_pending => Err(Problem::new(
            Reason::AddressPending,
            "the load balancer has no address; if none comes, set spec.expose.host",
        )),
        Some(problem) => Err(problem),
        None => findings.access,
    };
    // A component can work while it has a rollout to finish, and can be rolled out without working.
    let judge_controller = |child: &Option<Arc<Managed<Child>>>, leader: Result<(), Problem>, field| {
        let Some(child) = child.as_ref().map(|child| &child.contents) else {
            return (Some(Err(waiting.clone())), false);
        };
        let works = child.ready_replicas > 0 && leader.is_ok();
        (Some(relocated(&child.ready, field).and_then(|message| leader.map(|()| message))), works)
    };
    let [manager, scheduler] = &children.controllers;
    let manager = judge_controller(manager, findings.leaders.controller_manager, "controllerManager");
    let scheduler = judge_controller(scheduler, findings.leaders.scheduler, "scheduler");
    let sites = sites.map(|rollout| rollout.and_then(|message| findings.leaders.sites.map(|()| message)));
    let etcd_is_full = matches!(&etcd, Some(Err(problem)) if problem.reason == Reason::StoreFull);
    let tunnel = if let Tunnel::Probed(outcome) = &findings.tunnel { Some(outcome.clone()) } else { None };

    // Each entry has the part's outcome, and whether the control plane is usable even if that part has a problem.
    let outcomes: [_; PARTS.len()] = [
        (etcd, is_serving && !etcd_is_full),
        (Some(api_server), is_serving),
        (Some(access), false),
        manager,
        scheduler,
        (Some(findings.addons), true),
        (tunnel, true),
        (sites, true),
    ];
    let with_part_name = |part: &str, problem: Problem| Problem::new(problem.reason, format!("{part}: {problem}"));
    let mut problems = Vec::new();
    for ((type_, part), (outcome, is_usable)) in PARTS.into_iter().zip(outcomes) {
        let Some(outcome) = outcome else { continue };
        report.outcome(type_, &outcome);
        problems.extend(outcome.err().map(|problem| (with_part_name(part, problem), is_usable)));
    }
    if matches!(findings.tunnel, Tunnel::NoNodes) {
        report.condition(
            "TunnelReady",
            ConditionStatus::Unknown,
            "NoNodes",
            "No node is ready, so the tunnel to the kubelets can't be checked",
        );
    }
    problems.extend(children.etcd_unfinished().map(|problem| (with_part_name("etcd", problem), true)));
    // A fault explains more than the waiting that it causes, so faults come first.
    problems.sort_by_key(|(problem, _)| problem.reason.is_routine());
    let fatal = problems.iter().find(|(_, is_usable)| !is_usable).map(|(problem, _)| problem.clone());
    Health {
        ready: fatal.map_or(Ok("The API answers, and the controller manager and the scheduler work".into()), Err),
        unfinished: problems.into_iter().next().map(|(problem, _)| problem),
        exposure: None,
    }
}
