//! Runs the gateway, the sidecar and the agent as processes, and a test server for them to forward to.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::{ANY_PORTS, Process, TIMEOUT, Team, host_file, shell};

/// The first byte that a client sends to [`serve`]. It asks the server to echo, or to send data endlessly.
pub const ECHO: u8 = b'e';
pub const FLOOD: u8 = b'f';

/// The number of writes that all connections of [`serve`] have completed.
pub static WRITES: AtomicU64 = AtomicU64::new(0);

/// Adds the address to the loopback interface and listens on it. If a connection starts with a TLS record, the server
/// skips the record and replies with its port as two bytes.
pub fn serve(address: SocketAddr) {
    shell(&format!("ip address replace {} dev lo", address.ip()));
    // Binding fails while the kernel still marks a new IPv6 address as tentative.
    let listener = super::eventually(|| TcpListener::bind(address));
    let answer = move |mut stream: TcpStream| -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut mode = [0];
        stream.read_exact(&mut mode)?;
        if mode == [22] {
            let mut header = [0; 4];
            stream.read_exact(&mut header)?;
            stream.read_exact(&mut vec![0; u16::from_be_bytes([header[2], header[3]]).into()])?;
            stream.write_all(&address.port().to_be_bytes())?;
            stream.read_exact(&mut mode)?;
        }
        let mut buffer = vec![0; 64 << 10];
        loop {
            match if mode == [FLOOD] { buffer.len() } else { stream.read(&mut buffer)? } {
                0 => return Ok(()),
                length => stream.write_all(&buffer[..length])?,
            }
            WRITES.fetch_add(1, Ordering::Relaxed);
        }
    };
    thread::spawn(move || {
        for stream in listener.incoming().map(Result::unwrap) {
            thread::Builder::new().stack_size(64 << 10).spawn(move || answer(stream)).unwrap();
        }
    });
}

pub fn client_hello(name: &str) -> Vec<u8> {
    let config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let (mut client, mut bytes) =
        (ClientConnection::new(Arc::new(config), name.to_string().try_into().unwrap()).unwrap(), Vec::new());
    client.write_tls(&mut bytes).unwrap();
    bytes
}

/// Sends a ClientHello. Returns the connection and the port of the server that answered, or `None` if refused.
pub fn greet(address: SocketAddr, hello: &[u8]) -> Option<(TcpStream, u16)> {
    let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, [0; 2]);
    stream.set_nodelay(true).and(stream.set_read_timeout(Some(TIMEOUT))).unwrap();
    stream.write_all(hello).and_then(|()| stream.read_exact(&mut answer)).ok()?;
    // A TLS alert starts with these bytes.
    (answer != [21, 3]).then(|| (stream, u16::from_be_bytes(answer)))
}

#[track_caller]
pub fn assert_echoes(stream: &mut (impl Read + Write)) {
    let mut answer = [0];
    stream.write_all(&[ECHO, 7]).and_then(|()| stream.read_exact(&mut answer)).unwrap();
    assert_eq!(answer, [7]);
}

/// Starts a gateway for the domain gw.test, with the chart's RBAC, which [`super::Operator::install`] creates.
pub fn gateway(home: &Team, arguments: &[&str]) -> (Process, SocketAddr) {
    let kubeconfig = home.kubeconfig_flag("matryoshka-gateway");
    let gateway =
        Process::spawn([&["gateway", "--domain=gw.test", "--port=0", &kubeconfig], &ANY_PORTS[..], arguments].concat());
    let address = ([127, 0, 0, 1], gateway.port()).into();
    (gateway, address)
}

/// A sidecar in front of the host cluster's own API server.
pub struct Sidecar {
    pub process: Process,
    socket: String,
}

impl Sidecar {
    pub fn start(port: u16) -> Self {
        Self::with_arguments(port, &[])
    }

    pub fn with_arguments(port: u16, more: &[&str]) -> Self {
        static ACCOUNT: Once = Once::new();
        ACCOUNT.call_once(|| {
            shell(
                "kubectl -n kube-system create serviceaccount matryoshka-agent
                 kubectl -n kube-system create role agent --verb watch --resource leases
                 kubectl create clusterrole agent --verb list --resource nodes
                 kubectl create clusterrolebinding agent --clusterrole agent --serviceaccount kube-system:matryoshka-agent
                 kubectl -n kube-system create rolebinding agent --role agent --serviceaccount kube-system:matryoshka-agent",
            );
        });
        let socket = host_file(&format!("egress-{port}"));
        let [authority, certificate, key] = ["ca.crt", "apiserver.crt", "apiserver.key"].map(host_file);
        let arguments = format!(
            "helper sidecar --port={port} --api-server=127.0.0.1:6443 --egress-socket={socket} --ca-file={authority} \
             --tls-cert-file={certificate} --tls-private-key-file={key} --hostname={}",
            shell("uname -n").trim()
        );
        let process = Process::spawn(arguments.split(' ').chain(more.iter().copied()));
        process.port();
        Self { process, socket }
    }

    /// Starts an agent with the token of a service account in kube-system. `account` may end in more of kubectl's flags.
    /// The token file ends in a line break.
    pub fn agent(&self, account: &str, arguments: &[&str]) -> Process {
        let directory = shell(&format!(
            "cd $(mktemp -d -p $HOST_DIRECTORY) && cp ../ca.crt . && echo $(kubectl -n kube-system create token {account}) >token && pwd"
        ));
        let (server, credentials) = (format!("--server=127.0.0.1:{}", self.process.port()), directory.trim());
        Process::spawn([&["helper", "agent", "--tunnel", &server, "--credentials", credentials], arguments].concat())
    }

    /// Opens a tunnel with HTTP CONNECT, as the API server does. The error is the status line.
    pub fn connect(&self, target: impl std::fmt::Display) -> Result<UnixStream, String> {
        Self::connect_at(&self.socket, target)
    }

    pub fn connect_at(socket: &str, target: impl std::fmt::Display) -> Result<UnixStream, String> {
        let (mut stream, mut head) = (UnixStream::connect(socket).map_err(|error| error.to_string())?, Vec::new());
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").unwrap();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(0);
            stream.read_exact(std::slice::from_mut(head.last_mut().unwrap())).unwrap();
        }
        let status = str::from_utf8(&head).unwrap().lines().next().unwrap();
        if status.contains(" 200 ") { Ok(stream) } else { Err(status.into()) }
    }

    /// Opens a stream on which the server sends endlessly and nobody reads.
    pub fn stall(&self, target: SocketAddr) -> UnixStream {
        let mut stream = self.connect(target).unwrap();
        stream.write_all(&[FLOOD]).and_then(|()| stream.read_exact(&mut [0])).unwrap();
        stream
    }
}

/// Returns the source addresses of this user agent's requests in the audit log.
pub fn audited_sources(user_agent: &str) -> Vec<String> {
    let log = fs::read_to_string(host_file("audit.log")).unwrap();
    let entries = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    entries.filter(|entry| entry["userAgent"] == user_agent).map(|entry| entry["sourceIPs"].to_string()).collect()
}
