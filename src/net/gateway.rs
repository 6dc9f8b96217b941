//! The gateway gives all tenants one address. It routes on the TLS server name, and never terminates TLS.
//!
//! It also serves tenants that sleep while idle. It reports each tenant's activity to the operator, and *holds* the
//! connection of a client until the sleeping tenant has woken.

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
    hello::ParsedHello,
    listener::connect,
    pending_handshakes::{HandshakeError, PendingHandshakes, read_hello},
    relay::relay,
    within,
};
use crate::net::gateway_mode::GatewayMode;

/// The ControlPlane that holds a hostname, as its namespace and name. Its Service has the same namespace and name.
pub type Holder = (String, String);

/// The fatal TLS alert `unrecognized_name`, which clients show as a readable error.
const UNKNOWN_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
/// A Service routes to a dead pod until the host cluster notices, so another attempt may reach another pod.
const CONNECT_ATTEMPTS: usize = 4;

/// A connection that offers this ALPN protocol is a probe, and doesn't count as activity of the tenant.
const PROBE: &[u8] = b"matryoshka-probe";
const HOLD_TIMEOUT: Duration = Duration::from_secs(120);
const HOLD_POLL: Duration = Duration::from_millis(50);
/// How often open connections are checked. This is also the shortest interval between a tenant's activity reports.
const ACTIVITY_POLL: Duration = Duration::from_secs(1);

pub struct Route {
    pub holder: Holder,
    /// The address of the tenant's Service.
    pub address: SocketAddr,
    pub mode: GatewayMode,
}

pub trait Routes: Send + Sync {
    fn find(&self, server_name: &str) -> Option<Route>;
    fn mode(&self, holder: &Holder) -> GatewayMode;
    /// Reports the tenant's activity to the operator, in the background.
    fn report_activity(&self, holder: &Holder);
}

#[derive(Default)]
struct Usage {
    /// The number of open connections, including probes. `clients` excludes probes.
    open: usize,
    clients: usize,
    reported_at: Option<Instant>,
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
        // Start these at zero, so that `rate()` sees the first failed connection.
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
            usage.open -= 1;
            usage.clients -= usize::from(self.is_client);
        }
        self.gateway.counts.open.dec();
    }
}

impl Gateway {
    pub fn new(routes: Box<dyn Routes>, connections_per_tenant: usize, counts: Counts) -> Arc<Self> {
        let (handshakes, usage) = Default::default();
        Arc::new(Self { routes, handshakes, connections_per_tenant, usage, counts })
    }

    /// Reports activity for the tenants that have an open connection, even an idle one, so that they stay awake.
    pub async fn report_open_connections(self: Arc<Self>) {
        loop {
            sleep(ACTIVITY_POLL).await;
            let mut usage_by_tenant = self.usage.lock();
            // An entry outlives its connections, so that the time of its last report still limits the rate of reports.
            usage_by_tenant.retain(|_, usage| {
                usage.open > 0 || usage.reported_at.is_some_and(|time| time.elapsed() < Duration::from_hours(1))
            });
            for (tenant, usage) in usage_by_tenant.iter_mut().filter(|(_, usage)| usage.clients > 0) {
                if let mode @ GatewayMode::ForwardAndReport(_) = self.routes.mode(tenant) {
                    self.report_activity(tenant, mode, usage);
                }
            }
        }
    }

    fn report_activity(&self, tenant: &Holder, mode: GatewayMode, usage: &mut Usage) {
        let interval = match mode {
            GatewayMode::ForwardAndReport(seconds) => Duration::from_secs(seconds).max(ACTIVITY_POLL),
            GatewayMode::HoldAndWake => ACTIVITY_POLL,
            GatewayMode::Forward | GatewayMode::Hold | GatewayMode::Refuse => return,
        };
        if usage.reported_at.is_none_or(|time| time.elapsed() >= interval) {
            usage.reported_at = Some(Instant::now());
            self.routes.report_activity(tenant);
        }
    }

    /// Holds the client's connection until the tenant's API server accepts a connection, or the client disconnects.
    async fn hold(&self, route: &Route, client: &TcpStream) -> anyhow::Result<TcpStream> {
        let waking = async {
            loop {
                match self.routes.mode(&route.holder) {
                    GatewayMode::Refuse => bail!("the control plane is asleep; wake it with `matryoshka wake`"),
                    mode @ (GatewayMode::HoldAndWake | GatewayMode::Hold) => {
                        let mut usage = self.usage.lock();
                        self.report_activity(&route.holder, mode, usage.entry(route.holder.clone()).or_default());
                    }
                    // The host cluster's service proxy takes a moment to route to the new pod.
                    _ if let Ok(server) = within(1, "connecting", connect(route.address)).await => return Ok(server),
                    _ => {}
                }
                sleep(HOLD_POLL).await;
            }
        };
        let mut byte = [0];
        self.counts.held.inc();
        let server = tokio::select! {
            server = within(HOLD_TIMEOUT.as_secs(), "waking", waking) => server,
            Ok(0) | Err(_) = client.peek(&mut byte) => Err(anyhow::anyhow!("the client gave up waiting")),
        };
        self.counts.held.dec();
        server
    }

    pub async fn handle(self: Arc<Self>, mut client: TcpStream, address: SocketAddr) -> anyhow::Result<()> {
        let mut outcome = "routed";
        let opened = Box::pin(self.open_route(&mut client, address, &mut outcome)).await;
        self.counts.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        let (_slot, read_ahead, server) = opened?;
        relay(client, read_ahead, server).await;
        Ok(())
    }

    /// Sets `outcome` before each step, so that after an error it names the step that failed. Returns the connection's
    /// slot in the tenant's limit, the bytes that were read from the client, and the connection to the tenant.
    async fn open_route(
        &self,
        client: &mut TcpStream,
        address: SocketAddr,
        outcome: &mut &'static str,
    ) -> anyhow::Result<(Slot<'_>, Vec<u8>, TcpStream)> {
        let hello_result = self.handshakes.wait(read_hello(client)).await;
        *outcome = match &hello_result {
            Err(HandshakeError::TimedOut) => "timed_out",
            Err(HandshakeError::TooMany) => "crowded_out",
            Ok(Err(_)) => "hung_up",
            Ok(Ok((ParsedHello::NotTls, _))) => "not_tls",
            Ok(Ok((ParsedHello::TooLong, _))) => "too_long",
            Ok(Ok((ParsedHello::Hello(_), _))) => "unknown_name",
        };
        let (parsed @ ParsedHello::Hello(_), read_ahead) = hello_result?? else {
            bail!("the client sent no ClientHello of up to 16 KiB")
        };
        let name = parsed.server_name().unwrap_or_default();
        let Some(route) = self.routes.find(&name) else {
            client.write_all(&UNKNOWN_NAME).await?;
            bail!("no tenant has the name {name:?}");
        };

        let is_client = !parsed.offers(PROBE);
        *outcome = "over_limit";
        let slot =
            self.take_slot(&route, is_client).with_context(|| format!("{name} has reached its connection limit"))?;
        let server;
        (*outcome, server) = match route.mode {
            GatewayMode::Forward | GatewayMode::ForwardAndReport(_) => {
                ("unreachable", connect_with_retries(route.address).await)
            }
            GatewayMode::HoldAndWake | GatewayMode::Hold if is_client => {
                ("wake_timed_out", self.hold(&route, client).await)
            }
            // Either only a user may wake the tenant, or this is a probe, which must not wake it.
            _ => ("asleep", Err(anyhow::anyhow!("the control plane is asleep"))),
        };
        let server = server.with_context(|| format!("{name} has no API server that answers"))?;
        *outcome = "routed";
        tracing::debug!(client = %address, name, source = %server.local_addr()?, "routed");
        Ok((slot, read_ahead, server))
    }

    /// Counts a new connection. Returns None if the tenant has reached its limit.
    fn take_slot(&self, route: &Route, is_client: bool) -> Option<Slot<'_>> {
        let mut usage_by_tenant = self.usage.lock();
        let usage = Some(usage_by_tenant.entry(route.holder.clone()).or_default())
            .filter(|usage| usage.open < self.connections_per_tenant)?;
        usage.open += 1;
        usage.clients += usize::from(is_client);
        if is_client {
            self.report_activity(&route.holder, route.mode, usage);
        }
        self.counts.open.inc();
        Some(Slot { gateway: self, tenant: route.holder.clone(), is_client })
    }
}

async fn connect_with_retries(service: SocketAddr) -> anyhow::Result<TcpStream> {
    let mut server = within(2, "connecting", connect(service)).await;
    for _ in 1..CONNECT_ATTEMPTS {
        if server.is_err() {
            server = within(2, "connecting", connect(service)).await;
        }
    }
    server
}

/// Checks that the gateway routes the name to a server with a certificate from these CAs. This counts as no activity.
pub async fn probe(gateway: SocketAddr, name: &str, authorities: Vec<Vec<u8>>) -> anyhow::Result<()> {
    let name = name.to_string().try_into()?;
    let authorities = authorities.into_iter().map(Into::into).collect();
    let handshaking = async { handshake(connect(gateway).await?, authorities, &name, &[HTTP, PROBE]).await };
    Ok(within(5, "the handshake", handshaking).await?.shutdown().await?)
}
