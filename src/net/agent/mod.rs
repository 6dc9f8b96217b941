//! The agent runs on each of a tenant's nodes. It keeps a tunnel to each API server, through which that server reaches
//! nodes, pods and Services. It can also forward the pods' connections to the API server. For both, it dials the
//! tenant's endpoint, so the control plane never has to dial a node.

mod servers;
mod services;
mod serving;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use http::{HeaderValue, uri::Authority};
use rustls::pki_types::ServerName;
use servers::Servers;
use tokio::{net::TcpStream, time::sleep};
use tokio_rustls::client::TlsStream;

use super::{
    client::connect_tls,
    listener::{Listener, connect},
    relay::relay,
    tunnel::{WRAPPED, raise_heap_trim_threshold},
    within,
};

const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// The tenant's endpoint, as host:port.
    #[arg(long)]
    server: Authority,
    /// The directory with `token` and `ca.crt`, which are read again for each use.
    #[arg(long, default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    credentials: PathBuf,
    /// Keep a tunnel to every API server.
    #[arg(long)]
    tunnel: bool,
    /// Listen on this address, and forward its connections to the API server.
    #[arg(long)]
    listen: Option<SocketAddr>,
}

struct Agent {
    options: Options,
    server_name: ServerName<'static>,
    servers: Servers,
}

pub async fn run(options: Options, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    raise_heap_trim_threshold();
    let server_name = options
        .server
        .host()
        .trim_matches(['[', ']'])
        .to_string()
        .try_into()
        .context("--server has an invalid host")?;
    let agent = Arc::new(Agent { options, server_name, servers: Servers::default() });
    if agent.options.tunnel {
        tokio::spawn(agent.clone().follow_leases());
        tokio::spawn(agent.clone().ensure_tunnels());
    }
    match agent.options.listen {
        // Watches never end, and their clients reconnect, so the drain only waits for short requests.
        Some(address) => {
            let listener = Listener::bind(address, true).with_context(|| format!("couldn't listen on {address}"))?;
            listener.serve(agent, Agent::wrap, stop).await.drain_for(Duration::from_secs(5)).await;
        }
        None => stop.await,
    }
    Ok(())
}

impl Agent {
    async fn dial(&self, protocol: &[u8]) -> anyhow::Result<TlsStream<TcpStream>> {
        let server = &self.options.server;
        let authorities = self.options.credentials.join("ca.crt");
        let dialling =
            async { connect_tls(connect(server.as_str()).await?, &authorities, &self.server_name, protocol).await };
        within(5, "the handshake", Box::pin(dialling)).await.with_context(|| format!("couldn't reach {server}"))
    }

    fn authorization(&self) -> anyhow::Result<HeaderValue> {
        let file = self.options.credentials.join("token");
        let token =
            std::fs::read_to_string(&file).with_context(|| format!("couldn't read the token in {}", file.display()))?;
        let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))?;
        value.set_sensitive(true);
        Ok(value)
    }

    /// Forwards a pod's connection inside a second TLS connection. A pod dials an IP address, so its own TLS has no
    /// server name. The outer TLS gives the gateway the tenant's name.
    async fn wrap(self: Arc<Self>, pod: TcpStream, _: SocketAddr) -> anyhow::Result<()> {
        relay(pod, Vec::new(), Box::new(self.dial(WRAPPED).await?)).await;
        Ok(())
    }

    /// Keeps a tunnel to every API server. The endpoint routes to any of them, so the agent dials until it has all.
    async fn ensure_tunnels(self: Arc<Self>) {
        let (mut delay, mut last_error) = (MIN_BACKOFF, String::new());
        loop {
            if self.servers.until_incomplete().await {
                delay = MIN_BACKOFF;
            }
            for _ in 0..self.servers.dials_per_round() {
                if let Err(error) = Box::pin(self.open_tunnel()).await {
                    let error = format!("{error:#}");
                    if std::mem::replace(&mut last_error, error) != last_error {
                        tracing::warn!("{last_error}");
                    }
                    break;
                }
                last_error.clear();
                if !self.servers.is_incomplete(Instant::now()) {
                    break;
                }
            }
            sleep(jittered(delay)).await;
            delay = delay.mul_f32(1.25).min(MAX_BACKOFF);
        }
    }
}

/// Returns between half and all of the delay, so that many agents don't dial at the same moment.
fn jittered(delay: Duration) -> Duration {
    let mut random = [0];
    aws_lc_rs::rand::fill(&mut random).ok();
    delay / 2 + delay * random[0].into() / 510
}
