//! Stands in front of one API server. It takes agents' connections off the tenant's port, and passes the rest through.

mod agents;
mod egress;
mod pause;
mod review;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    task::Context,
    time::Duration,
};

use agents::Agents;
use anyhow::Context as _;
pub use pause::pause;
use pause::{PAUSE, Pause};
use rustls::{
    ServerConfig,
    pki_types::{PrivateKeyDer, pem::PemObject},
};
use tokio::{
    net::{TcpSocket, TcpStream, UnixListener},
    time::sleep,
};
use tokio_rustls::{StartHandshake, server::TlsStream};

use super::{
    client::certificates,
    hello::Verdict,
    listener::{Listener, connect, tune},
    pending_handshakes::{PendingHandshakes, read_hello},
    relay::relay_unless,
    tunnel::{TUNNEL, WRAPPED, steady_the_heap},
};

/// Every API server's certificate has this name.
const SERVER_NAME: &str = "kubernetes";

#[derive(clap::Args)]
pub struct Options {
    /// The port that the tenant's Service leads to.
    #[arg(long)]
    port: u16,
    /// The API server in this pod.
    #[arg(long)]
    api_server: SocketAddr,
    /// The CA of the API server's certificate, which must name `kubernetes`.
    #[arg(long)]
    ca_file: PathBuf,
    /// The API server's own certificate.
    #[arg(long)]
    tls_cert_file: PathBuf,
    #[arg(long)]
    tls_private_key_file: PathBuf,
    /// Where to serve the API server's egress selector. Without it there is no tunnel.
    #[arg(long)]
    egress_socket: Option<PathBuf>,
    /// The pod's hostname.
    #[arg(long, env = "HOSTNAME")]
    hostname: String,
}

struct Sidecar {
    options: Options,
    tls: Arc<ServerConfig>,
    handshakes: PendingHandshakes,
    agents: Agents,
    pause: Pause,
    /// Tells this run from any other.
    identity: String,
}

pub async fn run(options: Options, identity: String, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    steady_the_heap();
    let chain = certificates(&options.tls_cert_file)?;
    let key = PrivateKeyDer::from_pem_file(&options.tls_private_key_file).context("couldn't read the private key")?;
    let mut tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    (tls.alpn_protocols, tls.send_tls13_tickets) = (vec![TUNNEL.into(), WRAPPED.into()], 0);
    let (api_server, listener) = (options.api_server, Listener::on_every_interface(options.port)?);
    let (handshakes, agents, pause) = Default::default();
    let sidecar = Arc::new(Sidecar { options, tls: tls.into(), handshakes, agents, pause, identity });
    if let Some(path) = &sidecar.options.egress_socket {
        // An earlier run of this container leaves its socket behind.
        std::fs::remove_file(path).ok();
        tokio::spawn(egress::serve(UnixListener::bind(path).context("--egress-socket")?, sidecar.clone()));
    }

    // Both containers are told to stop at once, and the API server then serves on for a while.
    let api_server_gone = async {
        stop.await;
        while TcpStream::connect(api_server).await.is_ok() {
            sleep(Duration::from_millis(250)).await;
        }
    };
    // The requests that it is finishing may still need the tunnel.
    listener.serve(sidecar, Sidecar::handle, api_server_gone).await.for_at_most(Duration::MAX).await;
    Ok(())
}

impl Sidecar {
    async fn handle(self: Arc<Self>, client: TcpStream, address: SocketAddr) -> anyhow::Result<()> {
        let (verdict, hello) = self.handshakes.wait(read_hello(&client)).await??;
        let is_paused = |context: &Context| self.pause.is_on(context);
        if verdict.offers(TUNNEL) {
            let (agent, connection) = self.handshakes.wait(self.greet(verdict, client, address)).await??;
            // On its own, as a tunnel never ends by itself, and so mustn't hold up the draining.
            tokio::spawn(async move { self.keep(agent, connection, address).await });
        } else if verdict.offers(PAUSE) {
            Box::pin(self.serve_pause(verdict, client)).await?;
        } else if verdict.offers(WRAPPED) {
            let client = Box::new(self.handshakes.wait(self.secure(verdict, client)).await??);
            relay_unless(is_paused, client, Vec::new(), self.api_server_for(address.ip()).await?).await;
        } else {
            drop(verdict);
            relay_unless(is_paused, client, hello, self.api_server_for(address.ip()).await?).await;
        }
        Ok(())
    }

    async fn secure(&self, verdict: Verdict, client: TcpStream) -> anyhow::Result<TlsStream<TcpStream>> {
        accept(verdict, client, self.tls.clone()).await
    }

    async fn api_server_for(&self, client: IpAddr) -> std::io::Result<TcpStream> {
        let server = self.options.api_server;
        if server.ip() != Ipv4Addr::LOCALHOST {
            return connect(server).await;
        }
        let socket = TcpSocket::new_v4()?;
        // Other systems than Linux have one loopback address alone.
        socket.bind((stand_in(client), 0).into()).ok();
        socket.connect(server).await.inspect(tune)
    }
}

async fn accept(verdict: Verdict, client: TcpStream, tls: Arc<ServerConfig>) -> anyhow::Result<TlsStream<TcpStream>> {
    let Verdict::Hello(hello) = verdict else { anyhow::bail!("it sent no ClientHello") };
    Ok(StartHandshake::from_parts(*hello, client).into_stream(tls).await?)
}

/// The loopback address that the audit log shows for a client: 127 and the last three bytes of its own.
/// Keeping the whole address would take `CAP_NET_ADMIN`.
fn stand_in(client: IpAddr) -> Ipv4Addr {
    let [.., b, c, d] = match client {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    Ipv4Addr::new(127, b, c, d)
}
