//! Serves the API server's egress selector, in HTTPConnect mode. The API server sends a `CONNECT` for each connection
//! into the tenant's cluster or to a webhook's URL. The sidecar passes it through a tunnel to the agent on one of the
//! tenant's nodes, unless the URL may be dialled directly.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use http::{Method, Request, Response, StatusCode, uri::Authority};
use hyper::{
    body::Incoming,
    ext::ReasonPhrase,
    server::conn::http1,
    service::service_fn,
    upgrade::{self, Upgraded},
};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncReadExt, net::UnixListener};

use super::{Sidecar, agents::Agent, direct};
use crate::net::{
    listener::connect,
    relay::{Stream, relay},
    tunnel::ERROR_HEADER,
    within,
};

/// What the API server uses a socket for.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    /// Nodes, pods and Services.
    Cluster,
    /// Webhooks that are given by URL.
    Url,
}

pub async fn serve(listener: UnixListener, traffic: Traffic, sidecar: Arc<Sidecar>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let sidecar = sidecar.clone();
        let service = service_fn(move |request| answer(sidecar.clone(), traffic, request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades());
    }
}

async fn answer(
    sidecar: Arc<Sidecar>,
    traffic: Traffic,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let mut response = Response::default();
    // The API server shows its user only the status line, so the error goes there.
    if let Err(error) = start_forwarding(&sidecar, traffic, request).await {
        *response.status_mut() = StatusCode::BAD_GATEWAY;
        if let Ok(reason) = ReasonPhrase::try_from(format!("{error:#}")) {
            response.extensions_mut().insert(reason);
        }
    }
    Ok(response)
}

async fn start_forwarding(sidecar: &Sidecar, traffic: Traffic, request: Request<Incoming>) -> anyhow::Result<()> {
    ensure!(request.method() == Method::CONNECT, "only CONNECT is served");
    let target = request.uri().authority().context("the CONNECT request names no host")?.clone();
    if traffic == Traffic::Url {
        let addresses = direct::addresses(&sidecar.options.direct_hosts, &target).await;
        if !addresses.is_empty() {
            tokio::spawn(forward(request, within(10, "the connection", connect(&addresses[..])).await?));
            return Ok(());
        }
    }
    let mut stream = connect_through_any_agent(sidecar, &target).await;
    if traffic == Traffic::Url {
        stream = stream.context("the host isn't public or in spec.tunnel.directHosts, so a node has to reach it");
    }
    tokio::spawn(forward(request, TokioIo::new(stream?)));
    Ok(())
}

async fn connect_through_any_agent(sidecar: &Sidecar, target: &Authority) -> anyhow::Result<Upgraded> {
    let mut agents = sidecar.agents.candidates(None).await?;
    if let Some(node) = sidecar.node_of(target, &agents).await? {
        agents = sidecar.agents.candidates(Some(&node)).await?;
    }
    let mut first_error = None;
    for agent in agents {
        match within(5, "the connection", connect_through(&agent, target)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => first_error.get_or_insert(error.context(format!("the agent on node {}", agent.node))),
        };
    }
    Err(first_error.unwrap_or(anyhow!("no agent was tried")))
}

async fn connect_through(agent: &Agent, target: &Authority) -> anyhow::Result<Upgraded> {
    let response = agent.requests.clone().send_request(Request::connect(target.as_str()).body(String::new())?).await?;
    let error = response.headers().get(ERROR_HEADER).and_then(|text| text.to_str().ok());
    ensure!(response.status().is_success(), "{}", error.unwrap_or("the connection was refused"));
    Ok(upgrade::on(response).await?)
}

/// Relays only once the API server has sent data, because its dial fails if bytes follow the CONNECT response at once.
async fn forward(request: Request<Incoming>, server_side: impl Stream) -> anyhow::Result<()> {
    let mut client_side = TokioIo::new(upgrade::on(request).await?);
    let mut first_bytes = Vec::with_capacity(4096);
    client_side.read_buf(&mut first_bytes).await?;
    relay(client_side, first_bytes, server_side).await;
    Ok(())
}
