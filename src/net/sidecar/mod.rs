//! The sidecar is a proxy in front of one API server. It routes each connection by its ALPN protocol:
//! - `TUNNEL`: the agent on a tenant's node opens the tunnel through which the API server reaches that node.
//! - `PAUSE`: the operator holds all requests while etcd changes its leader.
//! - `WRAPPED`: a pod's TLS connection inside a second TLS layer, which is removed here.
//! - Any other connection is forwarded unchanged.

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
    hello::ParsedHello,
    listener::{Listener, connect, set_socket_options},
    pending_handshakes::{PendingHandshakes, read_hello},
    relay::relay_unless,
    tunnel::{TUNNEL, WRAPPED, raise_heap_trim_threshold},
};

/// Every API server's certificate has this name.
const SERVER_NAME: &str = "kubernetes";

#[derive(clap::Args)]
pub struct Options {
    /// The port that the tenant's Service targets.
    #[arg(long)]
    port: u16,
    /// The address of the API server in this pod.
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
    /// An ID that changes each time the sidecar starts.
    identity: String,
}

pub async fn run(options: Options, identity: String, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    // This stops glibc from releasing and reallocating the tunnel's buffers.
    raise_heap_trim_threshold();
    let chain = certificates(&options.tls_cert_file)?;
    let key = PrivateKeyDer::from_pem_file(&options.tls_private_key_file)
        .with_context(|| format!("couldn't read the private key in {}", options.tls_private_key_file.display()))?;
    let mut tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    tls.alpn_protocols = vec![TUNNEL.into(), WRAPPED.into()];
    tls.send_tls13_tickets = 0;
    let api_server = options.api_server;
    let listener = Listener::on_every_interface(options.port)?;
    let (handshakes, agents, pause) = Default::default();
    let sidecar = Arc::new(Sidecar { options, tls: tls.into(), handshakes, agents, pause, identity });
    if let Some(path) = &sidecar.options.egress_socket {
        // An earlier run of this container leaves its socket behind.
        std::fs::remove_file(path).ok();
        tokio::spawn(egress::serve(
            UnixListener::bind(path).context("couldn't listen on --egress-socket")?,
            sidecar.clone(),
        ));
    }

    // Both containers get SIGTERM together, and the API server then keeps serving for a while.
    let api_server_gone = async {
        stop.await;
        while TcpStream::connect(api_server).await.is_ok() {
            sleep(Duration::from_millis(250)).await;
        }
    };
    // The requests that the API server is finishing may still need the tunnel.
    let connections = listener.serve(sidecar, Sidecar::handle, api_server_gone).await;
    connections.drain_for(Duration::MAX).await;
    Ok(())
}

impl Sidecar {
    async fn handle(self: Arc<Self>, client: TcpStream, address: SocketAddr) -> anyhow::Result<()> {
        let (parsed, read_ahead) = self.handshakes.wait(read_hello(&client)).await??;
        let is_paused = |context: &Context| self.pause.is_on(context);
        if parsed.offers(TUNNEL) {
            let (agent, connection) = self.handshakes.wait(self.authenticate_agent(parsed, client, address)).await??;
            // The tunnel gets its own task, because it never ends by itself and must not delay the drain.
            tokio::spawn(async move { self.serve_agent(agent, connection, address).await });
        } else if parsed.offers(PAUSE) {
            Box::pin(self.serve_pause(parsed, client)).await?;
        } else if parsed.offers(WRAPPED) {
            let client = Box::new(self.handshakes.wait(self.accept_tls(parsed, client)).await??);
            relay_unless(is_paused, client, Vec::new(), self.connect_to_api_server(address.ip()).await?).await;
        } else {
            drop(parsed);
            relay_unless(is_paused, client, read_ahead, self.connect_to_api_server(address.ip()).await?).await;
        }
        Ok(())
    }

    async fn accept_tls(&self, parsed: ParsedHello, client: TcpStream) -> anyhow::Result<TlsStream<TcpStream>> {
        accept(parsed, client, self.tls.clone()).await
    }

    /// Over IPv4 loopback, the source address is derived from the client's, so that the audit log tells clients apart.
    async fn connect_to_api_server(&self, client: IpAddr) -> std::io::Result<TcpStream> {
        let server = self.options.api_server;
        if server.ip() != Ipv4Addr::LOCALHOST {
            return connect(server).await;
        }
        let socket = TcpSocket::new_v4()?;
        // This may fail, because systems other than Linux have only one loopback address.
        socket.bind((loopback_alias(client), 0).into()).ok();
        socket.connect(server).await.inspect(set_socket_options)
    }
}

async fn accept(hello: ParsedHello, client: TcpStream, tls: Arc<ServerConfig>) -> anyhow::Result<TlsStream<TcpStream>> {
    let ParsedHello::Hello(hello) = hello else { anyhow::bail!("the client sent no ClientHello") };
    Ok(StartHandshake::from_parts(*hello, client).into_stream(tls).await?)
}

/// Returns the loopback address that the audit log shows for a client: 127 and the last three bytes of the client's
/// address. Preserving the whole address would need `CAP_NET_ADMIN`.
fn loopback_alias(client: IpAddr) -> Ipv4Addr {
    let [.., b, c, d] = match client {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    Ipv4Addr::new(127, b, c, d)
}
