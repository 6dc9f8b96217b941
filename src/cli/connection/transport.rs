//! Opens connections to one server: TCP, an optional proxy, and TLS.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{
            HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{
    credential::{Identity, basic},
    proxy::Proxy,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Dialer = BoxCloneSyncService<Uri, Stream, BoxError>;
pub type Transport = Client<TimeoutConnector<HttpsConnector<Dialer>>, Body>;

#[derive(Clone)]
pub struct Endpoint {
    /// Must not hold a credential, because kube would send it in addition to the one that the connection manages.
    pub config: Config,
    pub proxy: Option<Proxy>,
}

impl Endpoint {
    /// `authorities` holds CA certificates in PEM. Without it, the system's CAs are trusted.
    pub fn new(url: &str, authorities: Option<Vec<u8>>) -> anyhow::Result<Self> {
        let mut config = Config::new(url.parse().context("server: must be a URL such as https://api.example:6443")?);
        if let Some(pem) = authorities {
            let certificates: Vec<Vec<u8>> =
                CertificateDer::pem_slice_iter(&pem).flatten().map(|der| der.to_vec()).collect();
            ensure!(!certificates.is_empty(), "certificate-authority: must hold a certificate as PEM");
            config.root_cert = Some(certificates);
        }
        Ok(Self { config, proxy: None })
    }

    pub fn has_tls(&self) -> bool {
        self.config.cluster_url.scheme_str() == Some("https")
    }

    pub fn transport(&self, identity: Option<&Identity>) -> anyhow::Result<Transport> {
        let tls = self.tls(identity)?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let dialer = match self.proxy.clone() {
            None => Dialer::new(tcp.map_response(Stream::Http).map_err(BoxError::from)),
            Some(proxy) => {
                // Like kubectl, we verify an HTTPS proxy with the cluster's settings.
                let connector = self.with_tls(tls.clone(), tcp)?;
                Dialer::new(service_fn(move |server| dial_through(proxy.clone(), connector.clone(), server)))
            }
        };
        let mut connector = TimeoutConnector::new(self.with_tls(tls, dialer)?);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_write_timeout(self.config.write_timeout);
        Ok(Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector))
    }

    fn tls(&self, identity: Option<&Identity>) -> anyhow::Result<ClientConfig> {
        let mut config = self.config.clone();
        let has_tls_proxy = self.proxy.as_ref().is_some_and(|proxy| proxy.address.scheme_str() == Some("https"));
        // A system may have no CAs at all, which must not be an error when no certificate is verified.
        if config.accept_invalid_certs || !(self.has_tls() || has_tls_proxy) {
            config.root_cert = Some(Vec::new());
        }
        let mut tls = config.rustls_client_config()?;
        if let Some(Identity { certificate, key }) = identity {
            let chain: Vec<_> = CertificateDer::pem_slice_iter(certificate).flatten().collect();
            ensure!(!chain.is_empty(), "client-certificate: must hold a certificate as PEM");
            let key = PrivateKeyDer::from_pem_slice(key).ok().context("client-key: must hold a private key as PEM")?;
            let key = tls.crypto_provider().key_provider.load_private_key(key).context("client-key")?;
            // rustls would refuse the version 1 certificates that `openssl x509 -req` makes, which API servers accept.
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
        }
        Ok(tls)
    }

    fn with_tls<C>(&self, tls: ClientConfig, connector: C) -> anyhow::Result<HttpsConnector<C>> {
        let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = self.config.tls_server_name.clone() {
            let name = ServerName::try_from(name).context("tls-server-name: must be a DNS name or an IP address")?;
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        Ok(builder.enable_http1().wrap_connector(connector))
    }
}

async fn dial_through(proxy: Proxy, connector: HttpsConnector<HttpConnector>, server: Uri) -> Result<Stream, BoxError> {
    let Proxy { address, is_socks, login } = proxy;
    let proxy_name = format!("the proxy at {}", address.authority().map_or("", |authority| authority.as_str()));
    let stream = if is_socks {
        let mut socks = SocksV5::new(address, connector);
        if let Some((user, password)) = login {
            socks = socks.with_auth(user, password);
        }
        socks.oneshot(server).await.map_err(|error| anyhow::anyhow!("{error}"))
    } else {
        let mut tunnel = Tunnel::new(address, connector);
        if let Some((user, password)) = login {
            tunnel = tunnel.with_auth(basic(&user, &password)?);
        }
        tunnel.oneshot(server).await.map_err(anyhow::Error::from)
    };
    Ok(stream.context(proxy_name)?)
}
