//! The sidecar's end of the tunnels. It authenticates the agent on each of the tenant's nodes, keeps the list of
//! connected agents, and chooses which of them carries a connection of the API server.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use http::{HeaderValue, Request, header::AUTHORIZATION};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::Sidecar;
use crate::net::{hello::ParsedHello, relay::relay, tunnel::*, within};

/// How often an agent's token is reviewed again, and so how long a tunnel may outlive the token.
const REVIEW_PERIOD: Duration = Duration::from_secs(300);
/// Agents can find an API server only once it is ready, so its first connections wait this long for an agent.
const AGENT_TIMEOUT: Duration = Duration::from_secs(4);
/// How many agents are tried for one connection.
const CANDIDATES: usize = 3;

pub struct Agent {
    /// The node that the agent's token is bound to.
    pub node: String,
    /// The token that the agent sent last.
    pub authorization: Mutex<HeaderValue>,
    pub requests: SendRequest<String>,
}

#[derive(Default)]
pub struct Agents {
    /// The connected agents, with the newest last.
    connected: watch::Sender<Vec<Arc<Agent>>>,
    round_robin: AtomicUsize,
}

impl Agents {
    /// Waits for an agent, and returns the agents to try. With `node`, these are the ones on that node, newest first.
    /// Otherwise all agents take turns.
    pub async fn candidates(&self, node: Option<&str>) -> anyhow::Result<Vec<Arc<Agent>>> {
        let is_eligible = |agent: &Arc<Agent>| node.is_none_or(|node| agent.node == node);
        let mut changes = self.connected.subscribe();
        let arrival = timeout(AGENT_TIMEOUT, changes.wait_for(|connected| connected.iter().any(is_eligible)));
        let Ok(Ok(connected)) = arrival.await else {
            let place = node.map(|node| format!(" from node {node}")).unwrap_or_default();
            bail!("no node agent is connected{place}; see the pods of kube-system/matryoshka-agent");
        };
        let turn = if node.is_some() { 0 } else { self.round_robin.fetch_add(1, Ordering::Relaxed) % connected.len() };
        let in_order = connected.iter().rev().cycle().skip(turn).take(connected.len());
        Ok(in_order.filter(|agent| is_eligible(agent)).take(CANDIDATES).cloned().collect())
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
        let authorization = self.send_greeting(requests.clone()).await?;
        let Some(node) = self.review(&authorization).await? else {
            tracing::warn!(client = %address, "refused an agent: its token is not that of this tenant's agent");
            bail!("the agent's token is not accepted");
        };
        Ok((Agent { node, authorization: authorization.into(), requests }, connection))
    }

    /// Returns the agent's token.
    async fn send_greeting(&self, mut requests: SendRequest<String>) -> anyhow::Result<HeaderValue> {
        let request = Request::get(format!("https://agent{GREETING_PATH}"))
            .header(SIDECAR_HEADER, &self.identity)
            .header(HOSTNAME_HEADER, &self.options.hostname);
        let (mut answer, _) = requests.send_request(request.body(String::new())?).await?.into_parts();
        ensure!(answer.status.is_success(), "the agent answered {}", answer.status);
        answer.headers.remove(AUTHORIZATION).context("the agent sent no token")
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
            let Ok(authorization) = within(10, "the greeting", self.send_greeting(agent.requests.clone())).await else {
                return;
            };
            match within(10, "the review", Box::pin(self.review(&authorization))).await {
                Ok(node) if node.as_ref() != Some(&agent.node) => return,
                Ok(_) => *agent.authorization.lock() = authorization,
                Err(_) => {}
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
