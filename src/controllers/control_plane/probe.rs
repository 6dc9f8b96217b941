//! Finds out whether a control plane works by sending requests to its API, and applies the add-ons in the tenant's
//! cluster.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{Outcome, Scope, refresh, tunnel};
use crate::{
    api::problem::{Problem, Reason},
    controllers::{observed::PodState, tenant_objects},
    net::gateway,
    pki::ClientIdentity,
    render::control_plane::{Endpoint, Plan, kubernetes_endpoints},
    runtime::{
        ReconcileContext, ReconcileResult,
        tenant::{Error, Tenant},
    },
    util::files::secret_files,
};

/// A Lease may be this much older than its duration, which allows for a change of leader and for clock skew.
const LEASE_GRACE: SignedDuration = SignedDuration::from_secs(15);
/// How long the add-ons wait for the controller manager to have a leader before they are applied without one.
const ADDONS_DELAY: Duration = Duration::from_secs(5);
const IMPORT_POLL: Duration = Duration::from_secs(3);
/// How long a failing probe counts as part of starting, before it is reported as a fault.
const GRACE_PERIOD: Duration = Duration::from_secs(20);

/// What requests to the tenant's API have shown.
pub struct Findings {
    /// Whether the published kubeconfig works.
    pub access: Outcome,
    pub addons: Outcome,
    pub leaders: Leaders,
    pub tunnel: Tunnel,
}

/// Whether each part that elects a leader has a working one.
pub struct Leaders {
    pub controller_manager: Result<(), Problem>,
    pub scheduler: Result<(), Problem>,
    pub sites: Result<(), Problem>,
}

impl Leaders {
    fn all_work(&self) -> bool {
        self.controller_manager.is_ok() && self.scheduler.is_ok() && self.sites.is_ok()
    }
}

pub enum Tunnel {
    NotProbed,
    NoNodes,
    Probed(Outcome),
}

impl Findings {
    pub fn unknown(why: &Problem) -> Self {
        let leaders =
            Leaders { controller_manager: Err(why.clone()), scheduler: Err(why.clone()), sites: Err(why.clone()) };
        Self { access: Err(why.clone()), addons: Err(why.clone()), leaders, tunnel: Tunnel::NotProbed }
    }
}

fn dial(address: Option<SocketAddr>, name: &str, identity: &ClientIdentity) -> Result<Tenant, Error> {
    Tenant::new(address.ok_or(Error::NoAnswer("the Service has no address".into()))?, name, identity)
}

/// Returns a client for the tenant with the operator's own credential.
pub async fn operator_client(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Result<Tenant, Error>> {
    Ok(operator_client_and_identity(plan, endpoint, ctx).await?.map(|(tenant, _)| tenant))
}

async fn operator_client_and_identity(
    plan: &Plan<'_>,
    endpoint: &Endpoint,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Result<(Tenant, ClientIdentity), Error>> {
    let identity = ClientIdentity::of_secret(refresh::issued_secret(&plan.secret("operator"), ctx).await?);
    ctx.release_concurrency_permit();
    Ok(dial(endpoint.internal, "kubernetes", &identity).map(|tenant| (tenant, identity)))
}

#[derive(Default)]
pub struct ProbeMemory {
    objects: tenant_objects::Applied,
    tunnel: tunnel::ProbeCursor,
    /// Since when every probe has found a problem.
    failing_since: Option<Instant>,
    has_probed: bool,
}

impl ProbeMemory {
    /// A restore replaces the tenant's objects, so they have to be applied again.
    pub fn forget_applied_objects(&mut self) {
        self.objects = Default::default();
    }
}

/// Returns None while no API server is ready.
pub async fn probe(scope: &mut Scope<'_>, plan: &Plan<'_>, endpoint: &Endpoint) -> ReconcileResult<Option<Findings>> {
    let ctx = &mut *scope.ctx;
    let report = &mut *scope.report;
    let memory = &mut scope.memory.probe;
    // The pods show sooner than the KubeAPIServer's status that an API server is ready.
    let servers = ctx.group(&scope.caches.pods, &plan.children.api_server_app());
    let servers: Vec<&PodState> = servers.iter().map(Arc::as_ref).filter(|pod| pod.is_ready()).collect();
    // After a restart of the operator, a fault that has already lasted must not get a new grace period.
    if !std::mem::replace(&mut memory.has_probed, true) {
        let lasted = report.failing_for(&[Reason::Unreachable, Reason::NotWorking]);
        memory.failing_since =
            lasted.and_then(|lasted| Instant::now().checked_sub(lasted.clamp(GRACE_PERIOD, 10 * GRACE_PERIOD)));
    }
    if servers.is_empty() {
        memory.failing_since = None;
        return Ok(None);
    }
    let failing_for = memory.failing_since.map(|since| since.elapsed());
    let has_lasted = |duration| failing_for > Some(duration);
    let after_grace = |reason| if has_lasted(GRACE_PERIOD) { reason } else { Reason::RollingOut };
    let published = ctx.secret(&plan.secret("kubeconfig")).await?.map(secret_files);
    let published = published.and_then(|files| ClientIdentity::of_kubeconfig(files.get("kubeconfig")?));
    let (via, address) = match plan.gateway() {
        Some(gateway) => ("shared gateway", ctx.gateway_address(gateway).await?),
        None => ("Service", endpoint.internal),
    };

    let (tenant, identity) = match operator_client_and_identity(plan, endpoint, ctx).await? {
        Ok(operator) => operator,
        Err(error) => return Ok(Some(Findings::unknown(&Problem::new(Reason::Unreachable, error.to_string())))),
    };
    tenant_objects::bind_admin(&tenant, ctx, &mut memory.objects).await;
    let use_kubeconfig = async {
        let identity = published.ok_or(Error::NoAnswer("the kubeconfig is not written yet".into()))?;
        let (host, mut address) = (endpoint.host.to_string(), address);
        // The gateway is tested only with the probe's own TLS handshake, because it would count any other connection as
        // use, and keep the tenant awake. The requests then go straight to the Service.
        if let Some(gateway) = address
            && plan.gateway().is_some()
        {
            let handshake = gateway::probe(gateway, &host, identity.authorities()).await;
            handshake.map_err(|error| Error::NoAnswer(format!("{error:#}")))?;
            address = endpoint.internal;
        }
        leaders(plan, &dial(address, &host, &identity)?, after_grace(Reason::NotWorking)).await
    };
    let mut findings = Findings::unknown(&Problem::new(Reason::RollingOut, "waiting for the endpoint"));
    match use_kubeconfig.await {
        Ok(leaders) => (findings.access, findings.leaders) = (Ok(describe_access(endpoint)), leaders),
        Err(error) => {
            // A 403 suggests that the admin's binding was deleted, so the next probe applies it again.
            memory.objects.is_admin_bound &= !error.is(403);
            let message = format!(
                "the operator can't reach the API through the {via} with the kubeconfig in Secret {:?}: {error}",
                plan.secret("kubeconfig")
            );
            findings.access = Err(Problem::new(after_grace(Reason::Unreachable), message));
        }
    }
    // The add-ons can't run before the controllers work, and writing them earlier would slow the controllers' start.
    // The tunnel's agent is one of them, so the tunnel isn't probed before that either.
    let may_write_addons = findings.leaders.controller_manager.is_ok() || has_lasted(ADDONS_DELAY);
    findings.addons = if may_write_addons {
        let mut objects = plan.tenant_objects(endpoint, &plan.workloads.controller_version, &identity.authority)?;
        let pull_secret = plan.copied_pull_secret(&ctx.files(plan.pull_secret()?.into_iter().collect()).await?);
        objects.splice(..0, pull_secret.iter().cloned());
        let mut applied = tenant_objects::ensure(&tenant, objects, ctx, &mut memory.objects).await;
        // During an import, the imported cluster's own API servers write their address to the `kubernetes` Service, and
        // remove it when they stop. So the operator keeps writing this control plane's address there.
        if plan.import_source()?.is_some() {
            report.requeue_after(IMPORT_POLL);
            applied = applied.and(
                tenant_objects::ensure(&tenant, kubernetes_endpoints(endpoint), ctx, &mut Default::default()).await,
            );
        }
        let applied = applied.map_err(|error| Problem::new(after_grace(Reason::NotWorking), error.to_string()));
        pull_secret.and(applied).map(|()| "The add-ons and the kubeadm configuration match the spec".into())
    } else {
        Err(Problem::new(Reason::RollingOut, "waiting for the controller manager"))
    };
    if plan.has_tunnel() && findings.access.is_ok() && may_write_addons {
        let address = |pod: &&PodState| Some((pod.name.clone(), SocketAddr::new(pod.address?, pod.https_port?)));
        let servers: Vec<_> = servers.iter().filter_map(address).collect();
        findings.tunnel = tunnel::probe(&tenant, &servers, &identity, &mut memory.tunnel)
            .await
            .map_or(Tunnel::NoNodes, Tunnel::Probed);
        report.poll_every(tunnel::POLL);
    }

    let is_failing = findings.access.is_err() || findings.addons.is_err() || !findings.leaders.all_work();
    memory.failing_since = is_failing.then(|| memory.failing_since.unwrap_or_else(Instant::now));
    if let Some(since) = memory.failing_since {
        // The first retries come quickly, because the host's proxy takes a moment to find a pod that just became ready.
        let shortest = Duration::from_millis(if findings.access.is_err() { 50 } else { 250 });
        let pause = (since.elapsed() / 8).max(shortest);
        // The reasons above were chosen by `failing_for`. The retry uses the same value, so that the end of the grace
        // period isn't missed.
        match failing_for.unwrap_or_default() {
            lasted if lasted < ADDONS_DELAY => report.requeue_after(pause),
            // Unlike `requeue_after`, this retry doesn't go ahead of other tenants' work.
            lasted if lasted <= GRACE_PERIOD => report.requeue_at(Timestamp::now() + pause),
            _ => report.retry_every(pause),
        }
    }
    Ok(Some(findings))
}

/// Checks that the controller manager, the scheduler and any sites controller renew their Leases, and reports a failure
/// with `reason`. The default ServiceAccount shows that the controller manager's controllers have started too.
async fn leaders(plan: &Plan<'_>, tenant: &Tenant, reason: Reason) -> Result<Leaders, Error> {
    let has_account = tenant.get("/api/v1/namespaces/default/serviceaccounts/default").await?.is_some();
    let [manager_lease, scheduler_lease] = plan.leases();
    let mut controller_manager = check_lease(tenant, manager_lease, reason).await?;
    if !has_account && plan.creates_service_accounts() && controller_manager.is_ok() {
        let advice = if reason.is_routine() { "" } else { "; see its pods' logs" };
        let message = format!("the controller manager hasn't created the tenant's default ServiceAccount yet{advice}");
        controller_manager = Err(Problem::new(reason, message));
    }
    let scheduler = check_lease(tenant, scheduler_lease, reason).await?;
    Ok(Leaders { controller_manager, scheduler, sites: check_lease(tenant, plan.sites_lease(), reason).await? })
}

/// `lease` is None if the part is off, or if the user's settings change its leader election.
async fn check_lease(tenant: &Tenant, lease: Option<&str>, reason: Reason) -> Result<Result<(), Problem>, Error> {
    let Some(lease) = lease else { return Ok(Ok(())) };
    let message = match has_leader(tenant, lease).await? {
        true => return Ok(Ok(())),
        false if reason.is_routine() => format!("waiting for a pod to acquire the Lease {lease:?}"),
        false => format!("no pod renews the Lease {lease:?}; see the pods' logs"),
    };
    Ok(Err(Problem::new(reason, message)))
}

fn describe_access(endpoint: &Endpoint) -> String {
    match endpoint.advertised {
        Some(address) => format!("{} for clients, and {address} for the tenant's pods", endpoint.url()),
        None => format!(
            "{}, but the tenant's pods can't reach it in their IP family: set spec.expose.advertiseAddress",
            endpoint.url()
        ),
    }
}

async fn has_leader(tenant: &Tenant, name: &str) -> Result<bool, Error> {
    let lease = tenant.get(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{name}")).await?;
    let spec = &lease.unwrap_or_default()["spec"];
    let renewed = spec["renewTime"].as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let duration = SignedDuration::from_secs(spec["leaseDurationSeconds"].as_i64().unwrap_or(0));
    Ok(renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed) - LEASE_GRACE < duration))
}
