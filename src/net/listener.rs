//! Socket setup that the gateway, the API server's sidecar and the node agent share.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

const BACKLOG: i32 = 4096;

/// Accepts connections, and knows how many are still open.
pub struct Listener {
    socket: TcpListener,
    /// Each open connection holds a receiver. Nothing is ever sent.
    open_connections: watch::Sender<()>,
}

impl Listener {
    /// Listens on IPv6 and IPv4, or only on IPv4 if the kernel has no IPv6.
    pub fn on_every_interface(port: u16) -> io::Result<Self> {
        Self::bind((Ipv6Addr::UNSPECIFIED, port).into(), false)
            .or_else(|_| Self::bind((Ipv4Addr::UNSPECIFIED, port).into(), false))
    }

    /// With `is_shared`, a replacement process can listen on the address before this one has exited.
    pub fn bind(address: SocketAddr, is_shared: bool) -> io::Result<Self> {
        // Each connection takes two file descriptors, and some runtimes start a container with a soft limit of 1024.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();

        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(is_shared)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let socket = TcpListener::from_std(socket.into())?;
        tracing::info!(address = %socket.local_addr()?, "listening");
        Ok(Self { socket, open_connections: watch::channel(()).0 })
    }

    /// Handles each connection in a task of its own. `stop` closes the port, but leaves open connections running.
    pub async fn serve<State: Send + Sync + 'static, Work>(
        self,
        state: Arc<State>,
        handle: impl Fn(Arc<State>, TcpStream, SocketAddr) -> Work,
        stop: impl Future<Output = ()>,
    ) -> Draining
    where
        Work: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let accepting = async {
            loop {
                let (client, address) = match self.socket.accept().await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::warn!(%error, "couldn't accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                };
                set_socket_options(&client);
                let address = SocketAddr::new(address.ip().to_canonical(), address.port());
                let work = Box::pin(handle(state.clone(), client, address));
                let open_marker = self.open_connections.subscribe();
                tokio::spawn(async move {
                    if let Err(error) = work.await {
                        tracing::debug!(client = %address, "refused: {error:#}");
                    }
                    drop(open_marker);
                });
            }
        };
        tokio::select! {
            () = accepting => {}
            () = stop => {}
        }
        Draining(self.open_connections)
    }
}

/// The connections that are still open after the port has closed.
pub struct Draining(watch::Sender<()>);

impl Draining {
    pub async fn drain_for(self, longest: Duration) {
        tracing::info!(connections = self.0.receiver_count(), "draining");
        tokio::time::timeout(longest, self.0.closed()).await.ok();
    }
}

/// TCP keep-alives detect peers that vanished, and preserve the NAT entries of idle watches.
pub(super) fn set_socket_options(stream: &TcpStream) {
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
    // These calls fail only on a broken connection, which its first read or write reports too.
    stream.set_nodelay(true).and(SockRef::from(stream).set_tcp_keepalive(&probes.with_retries(3))).ok();
}

pub(super) async fn connect(address: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    TcpStream::connect(address).await.inspect(set_socket_options)
}
