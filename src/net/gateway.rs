//! One address for all tenants. It routes on the server name, and never ends TLS.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, sleep},
};

use super::{
    client::{HTTP, handshake},
    hello::Verdict,
    listener::connect,
    pending_handshakes::{Dismissal, PendingHandshakes, read_hello},
    relay::relay,
    within,
};
use crate::net::gateway_mode::GatewayMode;

/// The namespace and the name of a ControlPlane, which are also those of its Service.
pub type Holder = (String, String);

/// A fatal TLS alert, `unrecognized_name`, which clients show in words.
const UNKNOWN_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
/// A Service leads to a pod that has just died until the host notices, so another try may meet another pod.
const TRIES: usize = 4;

/// A client that offers this protocol beside its own is no use of the tenant.
const PROBE: &[u8] = b"matryoshka-probe";
const LONGEST_HOLD: Duration = Duration::from_secs(120);
const HOLD_POLL: Duration = Duration::from_millis(50);
/// Also the most often that a tenant's use is noted.
const USE_POLL: Duration = Duration::from_secs(1);

pub struct Route {
    pub holder: Holder,
    /// Of the tenant's Service.
    pub address: SocketAddr,
    pub mode: GatewayMode,
}

pub trait Routes: Send + Sync {
    fn find(&self, server_name: &str) -> Option<Route>;
    fn mode(&self, holder: &Holder) -> GatewayMode;
    /// Tells the operator, in the background.
    fn note_use(&self, holder: &Holder);
}

#[derive(Default)]
struct Usage {
    /// With probes.
    open: usize,
    clients: usize,
    noted: Option<Instant>,
}

pub struct Gateway {
    routes: Box<dyn Routes>,
    handshakes: PendingHandshakes,
    connections_per_tenant: usize,
    usage: Mutex<HashMap<Holder, Usage>>,
    counts: Counts,
}

#[derive(Clone, Default)]
pub struct Counts {
    open: Gauge,
    held: Gauge,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Counts {
    pub fn register(&self, registry: &mut Registry) {
        // So that a rate sees the first failure of a tenant's client.
        for outcome in ["routed", "unreachable", "over_limit", "wake_timed_out"] {
            self.outcomes.get_or_create(&[("outcome", outcome)]).inc_by(0);
        }
        registry.register("gateway_open_connections", "Connections that are being relayed", self.open.clone());
        registry.register("gateway_held_connections", "Connections that wait for a tenant to wake", self.held.clone());
        registry.register("gateway_connections", "Connections, by how their handshake ended", self.outcomes.clone());
    }
}

/// One of a tenant's connections, counted until it is dropped.
struct Slot<'a> {
    gateway: &'a Gateway,
    tenant: Holder,
    is_client: bool,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(usage) = self.gateway.usage.lock().get_mut(&self.tenant) {
            (usage.open, usage.clients) = (usage.open - 1, usage.clients - usize::from(self.is_client));
        }
        self.gateway.counts.open.dec();
    }
}

impl Gateway {
    pub fn new(routes: Box<dyn Routes>, connections_per_tenant: usize, counts: Counts) -> Arc<Self> {
        let (handshakes, usage) = Default::default();
        Arc::new(Self { routes, handshakes, connections_per_tenant, usage, counts })
    }

    /// Keeps awake the tenants that have a connection, however quiet.
    pub async fn note_lasting_use(self: Arc<Self>) {
        loop {
            sleep(USE_POLL).await;
            let mut all = self.usage.lock();
            all.retain(|_, usage| {
                usage.open > 0 || usage.noted.is_some_and(|time| time.elapsed() < Duration::from_hours(1))
            });
            for (tenant, usage) in all.iter_mut().filter(|(_, usage)| usage.clients > 0) {
                if let mode @ GatewayMode::ForwardAndReport(_) = self.routes.mode(tenant) {
                    self.note_use(tenant, mode, usage);
                }
            }
        }
    }

    fn note_use(&self, tenant: &Holder, mode: GatewayMode, usage: &mut Usage) {
        let interval = match mode {
            GatewayMode::ForwardAndReport(seconds) => Duration::from_secs(seconds).max(USE_POLL),
            GatewayMode::HoldAndWake => USE_POLL,
            GatewayMode::Forward | GatewayMode::Hold | GatewayMode::Refuse => return,
        };
        if usage.noted.is_none_or(|time| time.elapsed() >= interval) {
            usage.noted = Some(Instant::now());
            self.routes.note_use(tenant);
        }
    }

    /// Until the tenant's API server answers, or the client leaves.
    async fn hold(&self, route: &Route, client: &TcpStream) -> anyhow::Result<TcpStream> {
        let waking = async {
            loop {
                match self.routes.mode(&route.holder) {
                    GatewayMode::Refuse => bail!("it sleeps until it is woken by hand"),
                    mode @ (GatewayMode::HoldAndWake | GatewayMode::Hold) => {
                        self.note_use(&route.holder, mode, self.usage.lock().entry(route.holder.clone()).or_default());
                    }
                    // The host's proxy takes a moment to lead to the new pod.
                    _ if let Ok(server) = within(1, "connecting", connect(route.address)).await => return Ok(server),
                    _ => {}
                }
                sleep(HOLD_POLL).await;
            }
        };
        let mut byte = [0];
        self.counts.held.inc();
        let server = tokio::select! {
            server = within(LONGEST_HOLD.as_secs(), "waking", waking) => server,
            Ok(0) | Err(_) = client.peek(&mut byte) => Err(anyhow::anyhow!("the client gave up waiting")),
        };
        self.counts.held.dec();
        server
    }

    pub async fn handle(self: Arc<Self>, mut client: TcpStream, address: SocketAddr) -> anyhow::Result<()> {
        let mut outcome = "routed";
        let opened = Box::pin(self.open_route(&mut client, address, &mut outcome)).await;
        self.counts.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        let (_slot, hello, server) = opened?;
        relay(client, hello, server).await;
        Ok(())
    }

    /// Leaves `outcome` at the step that it reached.
    async fn open_route(
        &self,
        client: &mut TcpStream,
        address: SocketAddr,
        outcome: &mut &'static str,
    ) -> anyhow::Result<(Slot<'_>, Vec<u8>, TcpStream)> {
        let greeting = self.handshakes.wait(read_hello(client)).await;
        *outcome = match &greeting {
            Err(Dismissal::TimedOut) => "timed_out",
            Err(Dismissal::Crowded) => "crowded_out",
            Ok(Err(_)) => "hung_up",
            Ok(Ok((Verdict::NotTls, _))) => "not_tls",
            Ok(Ok((Verdict::TooLong, _))) => "too_long",
            Ok(Ok((Verdict::Hello(_), _))) => "unknown_name",
        };
        let (verdict @ Verdict::Hello(_), hello) = greeting?? else { bail!("it sent no ClientHello of up to 16 KiB") };
        let name = verdict.server_name().unwrap_or_default();
        let Some(route) = self.routes.find(&name) else {
            client.write_all(&UNKNOWN_NAME).await?;
            bail!("no tenant has the name {name:?}");
        };

        let is_client = !verdict.offers(PROBE);
        *outcome = "over_limit";
        let slot =
            self.slot(&route, is_client).with_context(|| format!("{name} has all the connections that it may"))?;
        let server;
        (*outcome, server) = match route.mode {
            GatewayMode::Forward | GatewayMode::ForwardAndReport(_) => ("unreachable", reach(route.address).await),
            GatewayMode::HoldAndWake | GatewayMode::Hold if is_client => {
                ("wake_timed_out", self.hold(&route, client).await)
            }
            _ => ("asleep", Err(anyhow::anyhow!("it sleeps"))),
        };
        let server = server.with_context(|| format!("{name} has no API server that answers"))?;
        *outcome = "routed";
        tracing::debug!(client = %address, name, source = %server.local_addr()?, "routed");
        Ok((slot, hello, server))
    }

    fn slot(&self, route: &Route, is_client: bool) -> Option<Slot<'_>> {
        let mut all = self.usage.lock();
        let usage =
            Some(all.entry(route.holder.clone()).or_default()).filter(|it| it.open < self.connections_per_tenant)?;
        (usage.open, usage.clients) = (usage.open + 1, usage.clients + usize::from(is_client));
        if is_client {
            self.note_use(&route.holder, route.mode, usage);
        }
        self.counts.open.inc();
        Some(Slot { gateway: self, tenant: route.holder.clone(), is_client })
    }
}

async fn reach(service: SocketAddr) -> anyhow::Result<TcpStream> {
    let mut server = within(2, "connecting", connect(service)).await;
    for _ in 1..TRIES {
        if server.is_err() {
            server = within(2, "connecting", connect(service)).await;
        }
    }
    server
}

/// Whether the gateway leads the name to a server of these CAs. It neither wakes a tenant nor keeps it awake.
pub async fn probe(gateway: SocketAddr, name: &str, authorities: Vec<Vec<u8>>) -> anyhow::Result<()> {
    let (name, authorities) = (name.to_string().try_into()?, authorities.into_iter().map(Into::into).collect());
    let greeting = async { handshake(connect(gateway).await?, authorities, &name, &[HTTP, PROBE]).await };
    Ok(within(5, "the handshake", greeting).await?.shutdown().await?)
}
