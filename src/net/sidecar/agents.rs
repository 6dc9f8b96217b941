//! The sidecar's end of the tunnels. It authenticates the agent on each of the tenant's nodes, keeps the list of
//! connected agents, and chooses which of them carries a connection of the API server.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use http::{HeaderMap, Request, header::AUTHORIZATION};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::watch,
    task::JoinSet,
    time::sleep,
};

use super::Sidecar;
use crate::net::{hello::ParsedHello, relay::relay, tunnel::*, within};

/// How often an agent's token is reviewed again, and so how long a tunnel may outlive the token.
const REVIEW_PERIOD: Duration = Duration::from_secs(300);
/// How many agents are tried for one connection.
const CANDIDATES: usize = 3;

pub struct Agent {
    pub node: String,
    addresses: Vec<IpAddr>,
    pub requests: SendRequest<String>,
}

#[derive(Default)]
pub struct Agents {
    /// The connected agents, with the newest last.
    connected: watch::Sender<Vec<Arc<Agent>>>,
    round_robin: AtomicUsize,
}

impl Agents {
    /// Waits for an agent, and returns the agents to try: those on the target node, then the rest round-robin.
    pub async fn candidates_for(&self, target: Option<IpAddr>) -> Vec<Arc<Agent>> {
        let mut changes = self.connected.subscribe();
        let Ok(connected) = changes.wait_for(|connected| !connected.is_empty()).await else { return Vec::new() };
        let is_on_target = |agent: &&Arc<Agent>| target.is_some_and(|target| agent.addresses.contains(&target));
        let others = connected
            .iter()
            .cycle()
            .skip(self.round_robin.fetch_add(1, Ordering::Relaxed) % connected.len())
            .take(connected.len());
        let on_target = connected.iter().rev().filter(is_on_target);
        on_target.chain(others.filter(|agent| !is_on_target(agent))).take(CANDIDATES).cloned().collect()
    }
}

impl Sidecar {
    /// Authenticates an agent. The returned set holds the connection's tasks, so dropping it closes the connection.
    pub(super) async fn authenticate_agent(
        &self,
        parsed: ParsedHello,
        client: TcpStream,
        address: SocketAddr,
    ) -> anyhow::Result<(Agent, JoinSet<()>)> {
        ensure!(
            self.options.egress_socket.is_some(),
            "the tunnel is switched off, because the sidecar has no --egress-socket"
        );
        let (requests, connection) = start_http2(self.accept_tls(parsed, client).await?).await?;
        let answer = self.send_greeting(requests.clone()).await?;
        let node = self.review(answer.get(AUTHORIZATION).context("the agent sent no token")?).await?;
        let addresses = answer.get(ADDRESSES_HEADER).and_then(|list| list.to_str().ok()).unwrap_or_default();
        let addresses = addresses.split(',').filter_map(|text| text.parse().ok()).take(2).collect();
        let Some(node) = node else {
            tracing::warn!(client = %address, "refused an agent: its token is not that of this tenant's agent");
            bail!("the agent's token is not accepted");
        };
        Ok((Agent { node, addresses, requests }, connection))
    }

    async fn send_greeting(&self, mut requests: SendRequest<String>) -> anyhow::Result<HeaderMap> {
        let request = Request::get(format!("https://agent{GREETING_PATH}"))
            .header(SIDECAR_HEADER, &self.identity)
            .header(HOSTNAME_HEADER, &self.options.hostname);
        let (answer, _) = requests.send_request(request.body(String::new())?).await?.into_parts();
        ensure!(answer.status.is_success(), "the agent answered {}", answer.status);
        Ok(answer.headers)
    }

    pub(super) async fn serve_agent(&self, agent: Agent, mut connection: JoinSet<()>, address: SocketAddr) {
        let agent = Arc::new(agent);
        self.agents.connected.send_modify(|connected| connected.push(agent.clone()));
        tracing::info!(node = agent.node, client = %address, "an agent connected");
        let why = tokio::select! {
            _ = connection.join_next() => "the connection ended",
            () = self.until_refused(&agent) => "it stopped answering, or its token is no longer accepted",
        };
        self.agents.connected.send_modify(|connected| connected.retain(|other| !Arc::ptr_eq(other, &agent)));
        tracing::info!(node = agent.node, "an agent is gone: {why}");
    }

    /// Returns once the agent's token is refused, or the agent doesn't answer the greeting with a token. A review that
    /// fails, for example because etcd is down, doesn't close the tunnel.
    async fn until_refused(&self, agent: &Agent) {
        loop {
            sleep(REVIEW_PERIOD).await;
            let Ok(answer) = within(10, "the greeting", self.send_greeting(agent.requests.clone())).await else {
                return;
            };
            let Some(authorization) = answer.get(AUTHORIZATION) else { return };
            if let Ok(None) = within(10, "the review", Box::pin(self.review(authorization))).await {
                return;
            }
        }
    }
}

/// hyper keeps a connection open in its own task for as long as any stream uses it. hyper therefore gets one end of a
/// pipe, so that the sidecar can still close the connection.
async fn start_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<(SendRequest<String>, JoinSet<()>)> {
    let (own_end, hyper_end) = tokio::io::duplex(FRAME_SIZE as usize);
    let mut connection = JoinSet::new();
    connection.spawn(relay(stream, Vec::new(), own_end));
    let (requests, dispatcher) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_SIZE)
        .keep_alive_interval(PING_PERIOD)
        .keep_alive_timeout(PING_PERIOD)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(hyper_end))
        .await?;
    connection.spawn(async { dispatcher.await.unwrap_or_default() });
    Ok((requests, connection))
}
