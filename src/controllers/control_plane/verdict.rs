//! Turns what the children say and what the probe found into a condition for each part, and into `Ready`.

use super::{
    Outcome,
    children::{Children, as_part},
    probe::{Findings, Tunnel},
};
use crate::{
    api::{
        matryoshka::{ControlPlaneState, PARTS},
        problem::{Problem, Reason},
    },
    render::control_plane::Endpoint,
    runtime::{ConditionStatus, Report},
};

pub struct Verdict {
    pub ready: Outcome,
    pub unfinished: Option<Problem>,
}

/// `found` is None while no API server is ready.
pub fn judge(
    endpoint: &Endpoint,
    children: &Children,
    route_problem: Option<Problem>,
    found: Option<Findings>,
    sites: Option<Outcome>,
    report: &mut Report<ControlPlaneState>,
) -> Verdict {
    let (etcd, is_serving) = (children.etcd(), found.is_some());
    let server = match &children.api_server {
        _ if let Some(problem) = children.audit_problem().filter(|problem| !problem.reason.is_routine()) => {
            Err(problem)
        }
        // Without its store it can only wait or crash.
        Some(server) if is_serving || !matches!(etcd, Some(Err(_))) => as_part(&server.contents.ready, "apiServer"),
        _ => Err(Problem::new(Reason::RollingOut, "waiting for etcd")),
    };
    let waiting = Problem::new(Reason::RollingOut, "waiting for the API server");
    let found = found.unwrap_or(Findings::none(&waiting));
    let access = match route_problem.or(children.kubeconfig_problem().filter(|problem| !problem.reason.is_routine())) {
        _ if endpoint.is_pending => Err(Problem::new(
            Reason::AddressPending,
            "the load balancer has no address; if none comes, set spec.expose.host",
        )),
        Some(problem) => Err(problem),
        None => found.access,
    };
    // A component may work while it has a rollout to finish, and the other way round.
    let [manager, scheduler] = [(0, "controllerManager"), (1, "scheduler")].map(|(index, field)| {
        let Some(child) = &children.clients[index] else { return (Some(Err(waiting.clone())), false) };
        let (child, leader) = (&child.contents, found.leaders[index].clone());
        let works = child.ready_replicas > 0 && leader.is_ok();
        (Some(as_part(&child.ready, field).and_then(|message| leader.map(|()| message))), works)
    });
    let is_full = matches!(&etcd, Some(Err(problem)) if problem.reason == Reason::StoreFull);
    let tunnel = if let Tunnel::Probed(outcome) = &found.tunnel { Some(outcome.clone()) } else { None };

    // Each part's outcome, and whether the control plane is of use in spite of it.
    let outcomes: [_; PARTS.len()] = [
        (etcd, is_serving && !is_full),
        (Some(server), is_serving),
        (Some(access), false),
        manager,
        scheduler,
        (Some(found.addons), true),
        (tunnel, true),
        (sites, true),
    ];
    let named = |part: &str, problem: Problem| Problem::new(problem.reason, format!("{part}: {problem}"));
    let mut problems = Vec::new();
    for ((type_, part), (outcome, is_harmless)) in PARTS.into_iter().zip(outcomes) {
        let Some(outcome) = outcome else { continue };
        report.outcome(type_, &outcome);
        problems.extend(outcome.err().map(|problem| (named(part, problem), is_harmless)));
    }
    if matches!(found.tunnel, Tunnel::NoNodes) {
        report.condition(
            "TunnelReady",
            ConditionStatus::Unknown,
            "NoNodes",
            "No node is ready, so there is nothing to reach",
        );
    }
    problems.extend(children.etcd_unfinished().map(|problem| (named("etcd", problem), true)));
    // A fault says more than the waiting that it causes.
    problems.sort_by_key(|(problem, _)| problem.reason.is_routine());
    let fatal = problems.iter().find(|(_, is_harmless)| !is_harmless).map(|(problem, _)| problem.clone());
    Verdict {
        ready: fatal.map_or(Ok("The API answers, and the controller manager and the scheduler work".into()), Err),
        unfinished: problems.into_iter().next().map(|(problem, _)| problem),
    }
}
