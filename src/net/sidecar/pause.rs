//! Pauses the clients' requests for a moment, while etcd changes its leader and would drop their writes.
//!
//! The operator connects with the protocol [`PAUSE`] and its own client certificate. The sidecar sends one byte once it
//! has paused all requests, and resumes them when that connection closes.

use std::{
    net::SocketAddr,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use anyhow::{Context as _, ensure};
use parking_lot::Mutex;
use rustls::{ServerConfig, server::WebPkiClientVerifier};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::client::TlsStream;

use super::{SERVER_NAME, Sidecar, accept};
use crate::{
    api::names::OPERATOR,
    net::{
        client::{certificates, handshake_as, root_store},
        hello::ParsedHello,
        listener::connect,
        within,
    },
    pki::{Certificate, ClientIdentity},
};

/// The ALPN protocol of the operator's request to pause.
pub const PAUSE: &[u8] = b"matryoshka-pause/1";
/// A pause ends after this long, even if the operator hangs or dies.
pub const PAUSE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Pause(Mutex<State>);

#[derive(Default)]
struct State {
    /// A count and not a flag, because a pause may start before the sidecar has seen the previous one end.
    active_pauses: usize,
    waiting_relays: Vec<Waker>,
}

impl Pause {
    /// Returns whether there is a pause. If so, the calling task is woken when the pause ends.
    pub fn is_on(&self, context: &Context) -> bool {
        let mut state = self.0.lock();
        if state.active_pauses > 0 {
            state.waiting_relays.push(context.waker().clone());
        }
        state.active_pauses > 0
    }

    /// Pauses until the work ends, or for [`PAUSE_TIMEOUT`].
    async fn during(&self, work: impl Future) {
        self.0.lock().active_pauses += 1;
        timeout(PAUSE_TIMEOUT, work).await.ok();
        let mut state = self.0.lock();
        state.active_pauses -= 1;
        state.waiting_relays.drain(..).for_each(Waker::wake);
    }
}

impl Sidecar {
    pub(super) async fn serve_pause(&self, parsed: ParsedHello, client: TcpStream) -> anyhow::Result<()> {
        let mut operator = self.handshakes.wait(accept(parsed, client, self.tls_for_operator()?)).await??;
        let chain = operator.get_ref().1.peer_certificates();
        let leaf = chain.and_then(<[_]>::first).context("the client sent no certificate")?;
        let name = Certificate::from_der(leaf.to_vec())?.common_name();
        ensure!(name.as_deref() == Some(OPERATOR), "only the operator may pause the API, and not {name:?}");
        let until_closed = async {
            operator.write_u8(0).await?;
            operator.flush().await?;
            operator.read_u8().await
        };
        self.pause.during(until_closed).await;
        Ok(())
    }

    /// Requires a client certificate. The CAs are read each time, so that a rotation needs no restart.
    fn tls_for_operator(&self) -> anyhow::Result<Arc<ServerConfig>> {
        let roots = root_store(certificates(&self.options.ca_file)?);
        let provider = self.tls.crypto_provider().clone();
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let mut tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(self.tls.cert_resolver.clone());
        tls.alpn_protocols = vec![PAUSE.into()];
        Ok(tls.into())
    }
}

/// Pauses the clients of one API server until the returned connection is dropped. It fails if there is no sidecar.
pub async fn pause(sidecar: SocketAddr, operator: &ClientIdentity) -> anyhow::Result<TlsStream<TcpStream>> {
    let request = async {
        let mut stream = handshake_as(connect(sidecar).await?, operator, &SERVER_NAME.try_into()?, PAUSE).await?;
        stream.read_u8().await?;
        anyhow::Ok(stream)
    };
    within(1, "asking the sidecar to pause", request).await
}
