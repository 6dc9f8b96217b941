//! Finds out whether a control plane works by using it, and reports on each part.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    Memory, Outcome,
    children::{Children, as_part},
    inside,
    versions::Versions,
};
use crate::{
    api::{
        matryoshka::ControlPlaneState,
        problem::{Problem, Reason},
    },
    pki::ClientIdentity,
    render::{
        control_plane::{Endpoint, Plan},
        inputs::secret_files,
        version::Version,
    },
    runtime::{
        Halt, Pass, Report,
        tenant::{Error, Tenant},
    },
};

/// On top of a Lease's own duration, for a change of leader and for clocks that differ.
const LEASE_GRACE: SignedDuration = SignedDuration::from_secs(15);
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Verdict {
    pub ready: Outcome,
    pub unfinished: Option<Problem>,
}

/// What the tenant's own API showed.
struct Findings {
    /// That the published kubeconfig works.
    access: Outcome,
    addons: Outcome,
    /// Of the controller manager and the scheduler.
    leaders: [Result<(), Problem>; 2],
}

impl Findings {
    fn none(why: &Problem) -> Self {
        Self { access: Err(why.clone()), addons: Err(why.clone()), leaders: [Err(why.clone()), Err(why.clone())] }
    }
}

fn dial(endpoint: &Endpoint, name: &str, identity: &ClientIdentity) -> Result<Tenant, Error> {
    Tenant::new(endpoint.internal.ok_or(Error::NoAnswer("the Service has no address".into()))?, name, identity)
}

/// A client with the operator's own credential, and the CA's certificate.
pub async fn as_operator(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    pass: &mut Pass,
) -> Result<Result<(Tenant, Vec<u8>), Error>, Halt> {
    let secret = pass.secret(&plan.secret("operator")).await?.ok_or(Halt::Outdated)?;
    let identity = ClientIdentity::of_secret(secret_files(secret));
    pass.give_way();
    Ok(dial(endpoint, "kubernetes", &identity).map(|tenant| (tenant, identity.authority)))
}

pub async fn judge(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    versions: &Versions,
    children: &Children,
    pass: &mut Pass,
    report: &mut Report<ControlPlaneState>,
    memory: &mut Memory,
) -> Result<Verdict, Halt> {
    let (etcd, is_serving) = (children.etcd(), versions.is_serving);
    let server = match &children.api_server {
        // Without its store it can only wait or crash.
        Some(server) if is_serving || !matches!(etcd, Some(Err(_))) => as_part(&server.contents.ready, "apiServer"),
        _ => Err(Problem::new(Reason::RollingOut, "waiting for etcd")),
    };
    let waiting = Problem::new(Reason::RollingOut, "waiting for the API server");
    let found = match is_serving {
        true => look(plan, endpoint, &versions.clients, pass, memory).await?,
        false => Findings::none(&waiting),
    };
    let is_amiss = found.access.is_err() || found.addons.is_err() || found.leaders.iter().any(Result::is_err);
    memory.amiss_since = (is_serving && is_amiss).then(|| memory.amiss_since.unwrap_or_else(Instant::now));
    if let Some(since) = memory.amiss_since {
        // Quickly at first: the host's proxy takes a moment to lead to a pod that just became ready.
        let shortest = Duration::from_millis(if found.access.is_err() { 50 } else { 250 });
        report.look_again_within((since.elapsed() / 8).max(shortest));
    }

    let access = match children.kubeconfig_problem() {
        _ if endpoint.is_pending => Err(Problem::new(
            Reason::AddressPending,
            "the load balancer has no address; if none comes, set spec.expose.host",
        )),
        Some(problem) if !problem.reason.is_routine() => Err(problem),
        _ => found.access,
    };
    // A component may work while it has a rollout to finish, and the other way round.
    let [(manager, manager_works), (scheduler, scheduler_works)] =
        [(0, "controllerManager"), (1, "scheduler")].map(|(index, field)| {
            let Some(child) = &children.clients[index] else { return (Err(waiting.clone()), false) };
            let (child, leader) = (&child.contents, found.leaders[index].clone());
            let works = child.ready_replicas > 0 && leader.is_ok();
            (as_part(&child.ready, field).and_then(|message| leader.map(|()| message)), works)
        });
    let is_full = matches!(&etcd, Some(Err(problem)) if problem.reason == Reason::StoreFull);
    let parts = [
        ("EtcdReady", "etcd", etcd, is_serving && !is_full),
        ("APIServerReady", "API server", Some(server), is_serving),
        ("EndpointReady", "endpoint", Some(access), false),
        ("ControllerManagerReady", "controller manager", Some(manager), manager_works),
        ("SchedulerReady", "scheduler", Some(scheduler), scheduler_works),
        ("AddonsReady", "add-ons", Some(found.addons), true),
        ("", "etcd", children.etcd_unfinished(), true),
    ];
    let mut problems = Vec::new();
    for (type_, part, outcome, is_harmless) in parts {
        let Some(outcome) = outcome else { continue };
        if !type_.is_empty() {
            report.outcome(type_, &outcome);
        }
        problems.extend(
            outcome.err().map(|problem| (Problem::new(problem.reason, format!("{part}: {problem}")), is_harmless)),
        );
    }
    // A fault says more than the waiting that it causes.
    problems.sort_by_key(|(problem, _)| problem.reason.is_routine());
    let fatal = problems.iter().find(|(_, is_harmless)| !is_harmless).map(|(problem, _)| problem.clone());
    Ok(Verdict {
        ready: fatal.map_or(Ok("The API answers, and the controller manager and the scheduler work".into()), Err),
        unfinished: problems.into_iter().next().map(|(problem, _)| problem),
    })
}

async fn look(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    version: &Version,
    pass: &mut Pass,
    memory: &mut Memory,
) -> Result<Findings, Halt> {
    let published = pass.secret(&plan.secret("kubeconfig")).await?.map(secret_files);
    let published = published.and_then(|files| ClientIdentity::of_kubeconfig(files.get("kubeconfig")?));
    // The first failures are no fault.
    let is_lasting = memory.amiss_since.is_some_and(|since| since.elapsed() > PATIENCE);
    let patiently = |reason| if is_lasting { reason } else { Reason::RollingOut };
    let (unreachable, not_working) = (patiently(Reason::Unreachable), patiently(Reason::NotWorking));

    let addons = match as_operator(plan, endpoint, pass).await? {
        Ok((tenant, authority)) => {
            inside::keep(&tenant, plan.tenant_objects(endpoint, version, &authority)?, pass, &mut memory.inside).await
        }
        Err(error) => Err(error),
    };
    let visit = async {
        let identity = published.ok_or(Error::NoAnswer("the kubeconfig is not written yet".into()))?;
        let tenant = dial(endpoint, &endpoint.host.to_string(), &identity)?;
        let has_account = tenant.get("/api/v1/namespaces/default/serviceaccounts/default").await?.is_some();
        let mut leaders = [Ok(()), Ok(())];
        for (leader, lease) in leaders.iter_mut().zip(plan.leases()) {
            let Some(lease) = lease else { continue };
            if !is_held(&tenant, lease).await? {
                *leader =
                    Err(Problem::new(not_working, format!("nobody renews its Lease {lease:?}; its log says why")));
            }
        }
        if !has_account && plan.makes_accounts() && leaders[0].is_ok() {
            leaders[0] = Err(Problem::new(not_working, "it hasn't made the default ServiceAccount yet"));
        }
        Ok::<_, Error>(leaders)
    };
    let addons = addons.map(|()| "CoreDNS, kube-proxy and the settings for kubeadm are as the spec asks".into());
    let addons = addons.map_err(|error| Problem::new(not_working, error.to_string()));
    Ok(match visit.await {
        Ok(leaders) => Findings { access: Ok(describe_access(endpoint)), addons, leaders },
        Err(error) => {
            // Somebody may have deleted the admin's binding.
            memory.inside = inside::Applied::default();
            let message = format!("the operator can't use the published kubeconfig through the Service: {error}");
            let unknown = Findings::none(&Problem::new(Reason::RollingOut, "waiting for the endpoint"));
            Findings { access: Err(Problem::new(unreachable, message)), addons, ..unknown }
        }
    })
}

fn describe_access(endpoint: &Endpoint) -> String {
    match endpoint.advertised {
        Some(address) => format!("{} for clients, and {address} for the tenant's pods", endpoint.url()),
        None => format!(
            "{}, but the tenant's pods have no address of their family: set spec.expose.advertiseAddress",
            endpoint.url()
        ),
    }
}

async fn is_held(tenant: &Tenant, name: &str) -> Result<bool, Error> {
    let lease = tenant.get(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{name}")).await?;
    let spec = &lease.unwrap_or_default()["spec"];
    let renewed = spec["renewTime"].as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let duration = SignedDuration::from_secs(spec["leaseDurationSeconds"].as_i64().unwrap_or(0));
    Ok(renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed) - LEASE_GRACE < duration))
}
