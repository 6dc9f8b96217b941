//! The node agent's end of one tunnel to an API server's sidecar. The agent answers the sidecar's greeting with its
//! token, and opens the connections that the API server asks for. `net/tunnel.rs` describes the protocol.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use http::{Method, Request, Response, StatusCode, header::AUTHORIZATION};
use hyper::{body::Incoming, server::conn::http2::Builder, service::service_fn, upgrade};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::SetOnce;

use super::Agent;
use crate::net::{listener::connect, relay::relay, tunnel::*, within};

/// A tunnel that closes sooner than this was probably refused by the sidecar.
const STABLE_AFTER: Duration = Duration::from_secs(10);

struct Tunnel {
    agent: Arc<Agent>,
    /// The ID of the sidecar at the other end, or None if the agent already has another tunnel to that sidecar.
    sidecar: SetOnce<Option<String>>,
}

impl Agent {
    /// Returns once the sidecar has identified itself. The sidecar closes a tunnel that the agent declines.
    pub(super) async fn open_tunnel(self: &Arc<Self>) -> anyhow::Result<()> {
        let stream = self.dial(TUNNEL).await?;
        let tunnel = Arc::new(Tunnel { agent: self.clone(), sidecar: SetOnce::new() });
        let service = service_fn({
            let tunnel = tunnel.clone();
            move |request| tunnel.clone().answer(request)
        });
        let connection = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_SIZE)
            .max_concurrent_streams(STREAMS)
            .keep_alive_interval(PING_PERIOD)
            .keep_alive_timeout(PING_PERIOD)
            .serve_connection(TokioIo::new(stream), service);
        let mut running = tokio::spawn(tunnel.clone().run(connection));
        let greeted = async {
            tokio::select! {
                biased;
                _ = tunnel.sidecar.wait() => Ok(()),
                _ = &mut running => {
                    Err(anyhow::anyhow!("the API server's sidecar closed the connection; check spec.tunnel.enabled"))
                }
            }
        };
        within(10, "waiting for the sidecar's greeting", greeted).await
    }
}

impl Tunnel {
    async fn run(self: Arc<Self>, connection: impl Future<Output = hyper::Result<()>>) {
        let (opened, ending) = (Instant::now(), connection.await);
        let Some(Some(sidecar)) = self.sidecar.get() else { return };
        let was_stable = opened.elapsed() > STABLE_AFTER;
        self.agent.servers.remove_tunnel(sidecar, was_stable);
        let hint = if was_stable { "" } else { "; the sidecar's log says whether it refused this agent's token" };
        tracing::info!(sidecar, error = ending.err().map(|error| error.to_string()), "a tunnel closed{hint}");
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let answer = if request.method() == Method::CONNECT {
            connect_to_target(&self.agent, request).await
        } else {
            self.answer_greeting(&request)
        };
        Ok(answer.unwrap_or_else(|error| {
            let mut response = Response::default();
            *response.status_mut() = StatusCode::BAD_GATEWAY;
            response.headers_mut().extend(format!("{error:#}").try_into().map(|text| (error_header(), text)));
            response
        }))
    }

    fn answer_greeting(&self, request: &Request<Incoming>) -> anyhow::Result<Response<String>> {
        ensure!(request.uri().path() == GREETING_PATH, "this agent doesn't know {}", request.uri().path());
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let sidecar = header(SIDECAR_HEADER);
        let authorization = self.agent.authorization()?;
        // The sidecar repeats its greeting to review the token again, so only the first greeting registers the tunnel.
        if !self.sidecar.initialized() {
            let is_new = self.agent.servers.add_tunnel(sidecar, header(HOSTNAME_HEADER));
            self.sidecar.set(is_new.then(|| sidecar.into())).ok();
            if !is_new {
                return Ok(Response::builder().status(StatusCode::CONFLICT).body(String::new())?);
            }
            tracing::info!(sidecar, "a tunnel opened");
        }
        Ok(Response::builder().header(AUTHORIZATION, authorization).body(String::new())?)
    }
}

fn error_header() -> http::HeaderName {
    http::HeaderName::from_static(ERROR_HEADER)
}

async fn connect_to_target(agent: &Agent, request: Request<Incoming>) -> anyhow::Result<Response<String>> {
    let target = request.uri().authority().context("CONNECT needs a host and a port")?.clone();
    let connecting = async {
        let mut addresses = agent.resolve(&target).await?;
        addresses.retain(|address| is_allowed(address.ip()));
        ensure!(!addresses.is_empty(), "loopback and link-local addresses are refused");
        Ok(connect(&addresses[..]).await?)
    };
    let stream = within(4, "connecting", connecting).await.with_context(|| format!("couldn't reach {target}"))?;
    tokio::spawn(async move {
        if let Ok(client_side) = upgrade::on(request).await {
            relay(TokioIo::new(client_side), Vec::new(), stream).await;
        }
    });
    Ok(Response::default())
}

/// Permission to edit a Node's addresses must not give access to node-local ports or to a cloud's metadata service.
fn is_allowed(address: IpAddr) -> bool {
    crate::net::is_routable(&address.to_canonical())
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_and_link_local_addresses_are_refused() {
        let allows = |text: &str| super::is_allowed(text.parse().unwrap());
        assert!(["10.0.0.1", "fd00::1"].into_iter().all(allows));
        assert!(!["127.0.0.2", "::1", "::ffff:127.0.0.1", "169.254.0.1", "fe80::1", "0.0.0.0"].into_iter().any(allows));
    }
}
