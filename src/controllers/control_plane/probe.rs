//! Finds out whether a control plane works by using it.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{Memory, Outcome, tunnel};
use crate::{
    api::{
        matryoshka::ControlPlaneState,
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::{observed::PodState, tenant_objects},
    net::gateway,
    pki::ClientIdentity,
    render::control_plane::{Endpoint, Plan, kubernetes_endpoints},
    runtime::{
        ReconcileContext, ReconcileError, ReconcileResult, Report,
        tenant::{Error, Tenant},
    },
    util::files::secret_files,
};

/// On top of a Lease's own duration, for a change of leader and for clocks that differ.
const LEASE_GRACE: SignedDuration = SignedDuration::from_secs(15);
const HEAD_START: Duration = Duration::from_secs(5);
const IMPORT_POLL: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(20);

/// What the tenant's own API showed.
pub struct Findings {
    /// That the published kubeconfig works.
    pub access: Outcome,
    pub addons: Outcome,
    /// Of the controller manager and the scheduler.
    pub leaders: [Result<(), Problem>; 2],
    pub tunnel: Tunnel,
}

pub enum Tunnel {
    NotProbed,
    NoNodes,
    Probed(Outcome),
}

impl Findings {
    pub fn none(why: &Problem) -> Self {
        let leaders = [Err(why.clone()), Err(why.clone())];
        Self { access: Err(why.clone()), addons: Err(why.clone()), leaders, tunnel: Tunnel::NotProbed }
    }
}

fn dial(address: Option<SocketAddr>, name: &str, identity: &ClientIdentity) -> Result<Tenant, Error> {
    Tenant::new(address.ok_or(Error::NoAnswer("its Service has no address".into()))?, name, identity)
}

/// A client with the operator's own credential, and that credential.
pub async fn as_operator(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Result<(Tenant, ClientIdentity), Error>> {
    let secret = ctx.secret(&plan.secret("operator")).await?.ok_or(ReconcileError::Conflict)?;
    let identity = ClientIdentity::of_secret(secret_files(secret));
    ctx.release_permit();
    Ok(dial(endpoint.internal, "kubernetes", &identity).map(|tenant| (tenant, identity)))
}

/// None while no API server is ready.
pub async fn look(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    version: &Version,
    servers: &[Arc<PodState>],
    ctx: &mut ReconcileContext,
    report: &mut Report<ControlPlaneState>,
    memory: &mut Memory,
) -> ReconcileResult<Option<Findings>> {
    let servers: Vec<&PodState> = servers.iter().map(Arc::as_ref).filter(|pod| pod.is_ready()).collect();
    // A restart must not take a fault that has lasted for a start.
    if !std::mem::replace(&mut memory.has_probed, true) {
        let lasted = report.failing_for(&[Reason::Unreachable, Reason::NotWorking]);
        memory.amiss_since =
            lasted.and_then(|lasted| Instant::now().checked_sub(lasted.clamp(PATIENCE, 10 * PATIENCE)));
    }
    if servers.is_empty() {
        memory.amiss_since = None;
        return Ok(None);
    }
    // The first failures are no fault.
    let amiss_for = memory.amiss_since.map(|since| since.elapsed());
    let has_lasted = |duration| amiss_for > Some(duration);
    let patiently = |reason| if has_lasted(PATIENCE) { reason } else { Reason::RollingOut };
    let published = ctx.secret(&plan.secret("kubeconfig")).await?.map(secret_files);
    let published = published.and_then(|files| ClientIdentity::of_kubeconfig(files.get("kubeconfig")?));
    let (way, address) = match plan.gateway() {
        Some(gateway) => ("shared gateway", ctx.gateway_address(gateway).await?),
        None => ("Service", endpoint.internal),
    };

    let (tenant, identity) = match as_operator(plan, endpoint, ctx).await? {
        Ok(operator) => operator,
        Err(error) => return Ok(Some(Findings::none(&Problem::new(Reason::Unreachable, error.to_string())))),
    };
    tenant_objects::bind_admin(&tenant, ctx, &mut memory.inside).await;
    let visit = async {
        let identity = published.ok_or(Error::NoAnswer("the kubeconfig is not written yet".into()))?;
        let (host, mut address) = (endpoint.host.to_string(), address);
        // Any other connection through the gateway would keep it awake.
        if let Some(gateway) = address.filter(|_| plan.gateway().is_some()) {
            let greeted = gateway::probe(gateway, &host, identity.authorities()).await;
            greeted.map_err(|error| Error::NoAnswer(format!("{error:#}")))?;
            address = endpoint.internal;
        }
        leaders(plan, &dial(address, &host, &identity)?, patiently(Reason::NotWorking)).await
    };
    let mut found = Findings::none(&Problem::new(Reason::RollingOut, "waiting for the endpoint"));
    match visit.await {
        Ok(leaders) => (found.access, found.leaders) = (Ok(describe_access(endpoint)), leaders),
        Err(error) => {
            memory.inside.is_admin_bound &= !error.is(403);
            let message = format!("the operator can't use the published kubeconfig through the {way}: {error}");
            found.access = Err(Problem::new(patiently(Reason::Unreachable), message));
        }
    }
    // Nothing acts on the add-ons before the controllers work, and writing them would slow their start.
    let is_time_for_more = found.leaders[0].is_ok() || has_lasted(HEAD_START);
    found.addons = if is_time_for_more {
        let mut objects = plan.tenant_objects(endpoint, version, &identity.authority)?;
        let pull_secret = plan.copied_pull_secret(&ctx.files(plan.pull_secret()?.into_iter().collect()).await?);
        objects.splice(..0, pull_secret.iter().cloned());
        let mut kept = tenant_objects::ensure(&tenant, objects, ctx, &mut memory.inside).await;
        // The other API servers write their own address there, and take it out as they stop.
        if plan.import_source()?.is_some() {
            report.requeue_after(IMPORT_POLL);
            kept = kept.and(
                tenant_objects::ensure(&tenant, kubernetes_endpoints(endpoint), ctx, &mut Default::default()).await,
            );
        }
        let kept = kept.map_err(|error| Problem::new(patiently(Reason::NotWorking), error.to_string()));
        pull_secret.and(kept).map(|()| "The add-ons and the settings for kubeadm are as the spec asks".into())
    } else {
        Err(Problem::new(Reason::RollingOut, "waiting for the controller manager"))
    };
    if plan.has_tunnel() && found.access.is_ok() && is_time_for_more {
        let address = |pod: &&PodState| Some((pod.name.clone(), SocketAddr::new(pod.address?, pod.https_port?)));
        let servers: Vec<_> = servers.iter().filter_map(address).collect();
        found.tunnel = tunnel::probe(&tenant, &servers, &identity, &mut memory.tunnel)
            .await
            .map_or(Tunnel::NoNodes, Tunnel::Probed);
        report.poll_every(tunnel::POLL);
    }

    let is_amiss = found.access.is_err() || found.addons.is_err() || found.leaders.iter().any(Result::is_err);
    memory.amiss_since = is_amiss.then(|| memory.amiss_since.unwrap_or_else(Instant::now));
    if let Some(since) = memory.amiss_since {
        // Quickly at first: the host's proxy takes a moment to lead to a pod that just became ready.
        let shortest = Duration::from_millis(if found.access.is_err() { 50 } else { 250 });
        let pause = (since.elapsed() / 8).max(shortest);
        // By the clock that judged it, or a fault could be called a start until a poll that is far off.
        match amiss_for.unwrap_or_default() {
            lasted if lasted < HEAD_START => report.requeue_after(pause),
            // No longer ahead of other tenants' starts.
            lasted if lasted <= PATIENCE => report.requeue_at(Timestamp::now() + pause),
            _ => report.retry_every(pause),
        }
    }
    Ok(Some(found))
}

async fn leaders(plan: &Plan<'_>, tenant: &Tenant, reason: Reason) -> Result<[Result<(), Problem>; 2], Error> {
    let has_account = tenant.get("/api/v1/namespaces/default/serviceaccounts/default").await?.is_some();
    let mut leaders = [Ok(()), Ok(())];
    for (leader, lease) in leaders.iter_mut().zip(plan.leases()) {
        let Some(lease) = lease else { continue };
        if !is_held(tenant, lease).await? {
            *leader = Err(Problem::new(reason, format!("nobody renews its Lease {lease:?}; its log says why")));
        }
    }
    if !has_account && plan.creates_service_accounts() && leaders[0].is_ok() {
        leaders[0] = Err(Problem::new(reason, "it hasn't made the default ServiceAccount yet"));
    }
    Ok(leaders)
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
