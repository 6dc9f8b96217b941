//! The sidecar is a proxy in front of one API server. It routes each connection by its ALPN protocol:
//! - `TUNNEL`: the agent on a tenant's node opens the tunnel through which the API server reaches that node.
//! - `PAUSE`: the operator holds all requests while etcd changes its leader.
//! - `WRAPPED`: a pod's TLS connection inside a second TLS layer, which is removed here.
//! - Any other connection is forwarded unchanged.

mod agents;
mod aliases;
mod direct;
mod egress;
mod nodes;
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
use aliases::Aliases;
use anyhow::Context as _;
use egress::Traffic;
use nodes::NodeCache;
use pause::{PAUSE, Pause};
pub use pause::{PAUSE_TIMEOUT, pause};
use rustls::ServerConfig;
use tokio::{
    net::{TcpSocket, TcpStream, UnixListener},
    time::sleep,
};
use tokio_rustls::{StartHandshake, server::TlsStream};

use super::{
    hello::ParsedHello,
    listener::{Listener, connect, set_socket_options},
    pending_handshakes::{PendingHandshakes, read_hello},
    relay::relay_unless,
    serving_certificate::ServingCertificate,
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
    /// Where to serve the API server's connections to webhooks that are given by URL. A public address is dialled
    /// directly, and any other through the tunnel.
    #[arg(long, requires = "egress_socket")]
    url_socket: Option<PathBuf>,
    /// A private host that is dialled directly too: a name or an address, with or without a port, or a range.
    #[arg(long = "direct-host")]
    direct_hosts: Vec<String>,
    /// Dial the API server from a different loopback address for each client, and log whose that address is.
    #[arg(long)]
    alias_clients: bool,
    /// The pod's hostname.
    #[arg(long, env = "HOSTNAME")]
    hostname: String,
}

struct Sidecar {
    options: Options,
    tls: Arc<ServerConfig>,
    handshakes: PendingHandshakes,
    agents: Agents,
    nodes: NodeCache,
    aliases: Aliases,
    pause: Pause,
    /// An ID that changes each time the sidecar starts.
    identity: String,
}

pub async fn run(options: Options, identity: String, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    // This stops glibc from releasing and reallocating the tunnel's buffers.
    raise_heap_trim_threshold();
    let certificate = ServingCertificate::new(options.tls_cert_file.clone(), options.tls_private_key_file.clone());
    // The sidecar exits at once if its files are unusable.
    certificate.read()?;
    let mut tls = certificate.into_config()?;
    tls.alpn_protocols = vec![TUNNEL.into(), WRAPPED.into()];
    tls.send_tls13_tickets = 0;
    let api_server = options.api_server;
    let listener = Listener::on_every_interface(options.port)?;
    let (handshakes, agents, nodes, pause) = Default::default();
    let (tls, aliases) = (tls.into(), Aliases::new());
    let sidecar = Arc::new(Sidecar { options, tls, handshakes, agents, nodes, aliases, pause, identity });
    let Options { egress_socket, url_socket, .. } = &sidecar.options;
    for (path, traffic) in [(egress_socket, Traffic::Cluster), (url_socket, Traffic::Url)] {
        let Some(path) = path else { continue };
        // An earlier run of this container leaves its socket behind.
        std::fs::remove_file(path).ok();
        let socket = UnixListener::bind(path).with_context(|| format!("couldn't listen on {}", path.display()))?;
        tokio::spawn(egress::serve(socket, traffic, sidecar.clone()));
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

    /// Only IPv4 has more than one loopback address to use as an alias.
    async fn connect_to_api_server(&self, client: IpAddr) -> std::io::Result<TcpStream> {
        let server = self.options.api_server;
        if !self.options.alias_clients || server.ip() != Ipv4Addr::LOCALHOST {
            return connect(server).await;
        }
        let socket = TcpSocket::new_v4()?;
        // This may fail, because systems other than Linux have only one loopback address.
        socket.bind((self.aliases.of(client), 0).into()).ok();
        socket.connect(server).await.inspect(set_socket_options)
    }
}

async fn accept(hello: ParsedHello, client: TcpStream, tls: Arc<ServerConfig>) -> anyhow::Result<TlsStream<TcpStream>> {
    let ParsedHello::Hello(hello) = hello else { anyhow::bail!("the client sent no ClientHello") };
    Ok(StartHandshake::from_parts(*hello, client).into_stream(tls).await?)
}
