//! TLS and single requests to an API server. The API server's sidecar and the node agent use this instead of kube's
//! client, which would double their memory.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use http::{Request, Response};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore,
    client::WantsClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::pki::ClientIdentity;

pub fn certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let parsed = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    parsed.with_context(|| format!("couldn't read the certificates in {}", file.display()))
}

/// Like [`handshake`], but reads the CAs from their file each time, so that a rotation needs no restart.
pub async fn connect_tls(
    stream: TcpStream,
    authorities: &Path,
    name: &ServerName<'static>,
    protocol: &[u8],
) -> anyhow::Result<TlsStream<TcpStream>> {
    handshake(stream, certificates(authorities)?, name, &[protocol]).await
}

pub async fn handshake(
    stream: TcpStream,
    authorities: Vec<CertificateDer<'static>>,
    name: &ServerName<'static>,
    protocols: &[&[u8]],
) -> anyhow::Result<TlsStream<TcpStream>> {
    let mut config = trusting(authorities)?.with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(TlsConnector::from(Arc::new(config)).connect(name.clone(), stream).await?)
}

/// Like [`handshake`], with a client certificate.
pub async fn handshake_as(
    stream: TcpStream,
    identity: &ClientIdentity,
    name: &ServerName<'static>,
    protocol: &[u8],
) -> anyhow::Result<TlsStream<TcpStream>> {
    let chain = CertificateDer::pem_slice_iter(&identity.certificate).collect::<Result<_, _>>()?;
    let mut config = trusting(identity.authorities().into_iter().map(Into::into).collect())?
        .with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(&identity.key)?)?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(TlsConnector::from(Arc::new(config)).connect(name.clone(), stream).await?)
}

fn trusting(authorities: Vec<CertificateDer<'static>>) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    Ok(ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(root_store(authorities)))
}

pub fn root_store(authorities: Vec<CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    roots
}

/// The ALPN protocol of an ordinary request.
pub const HTTP: &[u8] = b"http/1.1";

pub async fn send(stream: TlsStream<TcpStream>, request: Request<String>) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}
