//! One address for all tenants. It routes on the server name, and never ends TLS.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{
    hello::Verdict,
    listener::connect,
    lobby::{Dismissal, Lobby, read_hello},
    relay::relay,
    within,
};

/// A fatal TLS alert, `unrecognized_name`, which clients show in words.
const UNKNOWN_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
/// A Service leads to a pod that has just died until the host notices, so another try may meet another pod.
const TRIES: usize = 4;

/// From a server name to the tenant's Service.
type Routes = Box<dyn Fn(&str) -> Option<SocketAddr> + Send + Sync>;

pub struct Gateway {
    routes: Routes,
    lobby: Lobby,
    connections_per_tenant: usize,
    open_by_tenant: Mutex<HashMap<SocketAddr, usize>>,
    counts: Counts,
}

#[derive(Clone, Default)]
pub struct Counts {
    open: Gauge,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Counts {
    pub fn register(&self, registry: &mut Registry) {
        registry.register("gateway_open_connections", "Connections that are being relayed", self.open.clone());
        registry.register("gateway_connections", "Connections, by how their handshake ended", self.outcomes.clone());
    }
}

/// One of a tenant's connections, counted until it is dropped.
struct Slot<'a> {
    gateway: &'a Gateway,
    tenant: SocketAddr,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut open = self.gateway.open_by_tenant.lock();
        if let Some(count @ 2..) = open.remove(&self.tenant) {
            open.insert(self.tenant, count - 1);
        }
        self.gateway.counts.open.dec();
    }
}

impl Gateway {
    pub fn new(routes: Routes, connections_per_tenant: usize, counts: Counts) -> Arc<Self> {
        let (lobby, open_by_tenant) = Default::default();
        Arc::new(Self { routes, lobby, connections_per_tenant, open_by_tenant, counts })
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
        let greeting = self.lobby.wait(read_hello(client)).await;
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
        let Some(tenant) = (self.routes)(&name) else {
            client.write_all(&UNKNOWN_NAME).await?;
            bail!("no tenant has the name {name:?}");
        };

        *outcome = "over_limit";
        let slot = self.slot(tenant).with_context(|| format!("{name} has all the connections that it may"))?;
        *outcome = "unreachable";
        let mut server = within(2, "connecting", connect(tenant)).await;
        for _ in 1..TRIES {
            if server.is_err() {
                server = within(2, "connecting", connect(tenant)).await;
            }
        }
        let server = server.with_context(|| format!("{name} has no API server that answers"))?;
        *outcome = "routed";
        tracing::debug!(client = %address, name, source = %server.local_addr()?, "routed");
        Ok((slot, hello, server))
    }

    fn slot(&self, tenant: SocketAddr) -> Option<Slot<'_>> {
        let mut open = self.open_by_tenant.lock();
        let count = open.entry(tenant).or_default();
        (*count < self.connections_per_tenant).then(|| {
            *count += 1;
            self.counts.open.inc();
            Slot { gateway: self, tenant }
        })
    }
}
