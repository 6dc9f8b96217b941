//! Serves the API server's egress selector, in HTTPConnect mode. The API server sends a `CONNECT` for each connection
//! into the tenant's cluster, and the sidecar passes it through a tunnel to the agent on one of the tenant's nodes.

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
use tokio::{io::AsyncReadExt, net::UnixListener, time::timeout};

use super::{Sidecar, agents::Agent};
use crate::net::{relay::relay, tunnel::ERROR_HEADER, within};

/// Agents can find an API server only once it is ready, so its first connections wait this long for an agent.
const AGENT_TIMEOUT: Duration = Duration::from_secs(4);

pub async fn serve(listener: UnixListener, sidecar: Arc<Sidecar>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let sidecar = sidecar.clone();
        let service = service_fn(move |request| answer(sidecar.clone(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades());
    }
}

async fn answer(sidecar: Arc<Sidecar>, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let mut response = Response::default();
    match connect_through_any_agent(&sidecar, &request).await {
        Ok(server_side) => drop(tokio::spawn(forward(request, server_side))),
        // The API server shows its user only the status line, so the error goes there.
        Err(error) => {
            *response.status_mut() = StatusCode::BAD_GATEWAY;
            if let Ok(reason) = ReasonPhrase::try_from(format!("{error:#}")) {
                response.extensions_mut().insert(reason);
            }
        }
    }
    Ok(response)
}

async fn connect_through_any_agent(sidecar: &Sidecar, request: &Request<Incoming>) -> anyhow::Result<Upgraded> {
    anyhow::ensure!(request.method() == Method::CONNECT, "only CONNECT is served");
    let target = request.uri().authority().context("the CONNECT request names no host")?;
    let address = target.host().trim_matches(['[', ']']).parse().ok();
    let mut first_error = None;
    for agent in timeout(AGENT_TIMEOUT, sidecar.agents.candidates_for(address)).await.unwrap_or_default() {
        match within(5, "the connection", connect_through(&agent, target)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => first_error.get_or_insert(error.context(format!("the agent on node {}", agent.node))),
        };
    }
    Err(first_error.unwrap_or(anyhow!("no node agent is connected; see the pods of kube-system/matryoshka-agent")))
}

async fn connect_through(agent: &Agent, target: &Authority) -> anyhow::Result<Upgraded> {
    let response = agent.requests.clone().send_request(Request::connect(target.as_str()).body(String::new())?).await?;
    let error = response.headers().get(ERROR_HEADER).and_then(|text| text.to_str().ok());
    ensure!(response.status().is_success(), "{}", error.unwrap_or("the connection was refused"));
    Ok(upgrade::on(response).await?)
}

/// Relays only once the API server has sent data, because its dial fails if bytes follow the CONNECT response at once.
async fn forward(request: Request<Incoming>, server_side: Upgraded) -> anyhow::Result<()> {
    let mut client_side = TokioIo::new(upgrade::on(request).await?);
    let mut first_bytes = Vec::with_capacity(4096);
    client_side.read_buf(&mut first_bytes).await?;
    relay(client_side, first_bytes, TokioIo::new(server_side)).await;
    Ok(())
}
