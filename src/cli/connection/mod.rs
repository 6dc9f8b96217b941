//! A client for an API server that reads a kubeconfig and the environment as kubectl does.
//!
//! kube's own client differs from kubectl in too many ways: it fails on a missing file in `KUBECONFIG`, has other rules
//! for `NO_PROXY`, can't log in to a SOCKS proxy, runs an exec plugin three times, and never saves a renewed OIDC
//! token. So this module builds a client from kube's layers and hyper's connectors. The operator's clients for tenants
//! are built elsewhere, and never use a proxy.

mod credential;
mod exec;
mod files;
mod oidc;
mod proxy;
mod transport;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use http::{Request, Response, StatusCode, header::AUTHORIZATION};
use hyper::body::Incoming;
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder, retry::RetryLayer};

use self::{
    credential::{Credential, Source},
    files::{Selection, text},
    proxy::Proxy,
    transport::{Endpoint, Transport},
};

pub struct Connection {
    endpoint: Endpoint,
    /// All of this connection's clients share one credential.
    session: Arc<Mutex<Session>>,
}

impl Connection {
    /// Uses the pod's service account if no kubeconfig names a context.
    pub async fn find(file: Option<&Path>, context: Option<&str>) -> anyhow::Result<Self> {
        if let Some(selection) = Selection::of(&files::load(file)?, context)? {
            return Self::from_selection(selection).await;
        }
        let mut config = Config::incluster()
            .context("no kubeconfig has a current context; pass --kubeconfig or --context, or set KUBECONFIG")?;
        config.default_namespace = variable("POD_NAMESPACE").unwrap_or(config.default_namespace);
        let user = json!(std::mem::take(&mut config.auth_info));
        // Proxy variables are ignored. When they are injected into every pod, they rarely exempt the `kubernetes`
        // Service, which the proxy can't reach.
        Self::open(Endpoint { config, proxy: None }, Source::Fields(user)).await
    }

    pub async fn from_kubeconfig(kubeconfig: &Value) -> anyhow::Result<Self> {
        let selection = Selection::of(&[(PathBuf::new(), kubeconfig.clone())], None)?;
        Self::from_selection(selection.context("the kubeconfig has no current context")?).await
    }

    async fn from_selection(selection: Selection) -> anyhow::Result<Self> {
        let name = selection.context.clone();
        let open = async {
            let endpoint = endpoint(&selection)?;
            // Like kubectl, we send no credential over plain HTTP.
            let source = if endpoint.has_tls() { Source::new(selection)? } else { Source::Fields(Value::Null) };
            Self::open(endpoint, source).await
        };
        open.await.with_context(|| format!("the kubeconfig's context {name:?}"))
    }

    async fn open(endpoint: Endpoint, mut source: Source) -> anyhow::Result<Self> {
        let credential = source.fetch().await?;
        let transport = endpoint.transport(credential.identity.as_ref())?;
        let session = Session { endpoint: endpoint.clone(), source, credential, transport };
        Ok(Self { endpoint, session: Arc::new(Mutex::new(session)) })
    }

    pub fn url(&self) -> String {
        self.endpoint.config.cluster_url.to_string()
    }

    pub fn namespace(&self) -> String {
        self.endpoint.config.default_namespace.clone()
    }

    /// Returns a client that retries requests while the server reports that it is overloaded.
    pub fn client(&self) -> anyhow::Result<Client> {
        self.client_with(Some(RetryLayer::new(RetryPolicy::server_retry())))
    }

    pub fn client_without_retries(&self) -> anyhow::Result<Client> {
        self.client_with(None)
    }

    fn client_with(&self, retries: Option<RetryLayer<RetryPolicy>>) -> anyhow::Result<Client> {
        let (config, session) = (&self.endpoint.config, self.session.clone());
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(retries)
            .layer(config.extra_headers_layer()?)
            .service_fn(move |request| send(session.clone(), request));
        Ok(Client::new(service, self.namespace()))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn endpoint(selection: &Selection) -> anyhow::Result<Endpoint> {
    let Selection { cluster, user, namespace, .. } = selection;
    let server = text(cluster, "server").context("server: is required; set it to the API server's URL")?;
    let server = if server.contains("://") { server.into() } else { format!("http://{server}") };
    let mut endpoint = Endpoint::new(&server, files::data_or_file(cluster, "certificate-authority")?)?;
    if let Some(url) = text(cluster, "proxy-url") {
        endpoint.proxy = Some(Proxy::parse(url).context("proxy-url")?);
    } else {
        endpoint.proxy = Proxy::from_environment(&endpoint.config.cluster_url)?;
    }
    let config = &mut endpoint.config;
    config.default_namespace = namespace.clone().unwrap_or("default".into());
    config.accept_invalid_certs = cluster["insecure-skip-tls-verify"] == true;
    config.tls_server_name = text(cluster, "tls-server-name").map(String::from);
    let impersonation = ["as", "as-uid", "as-groups", "as-user-extra"].into_iter();
    let impersonation = impersonation.filter(|field| user[field] != "").map(|field| (field, user[field].clone()));
    config.auth_info = serde_path_to_error::deserialize(Value::from_iter(impersonation))?;
    Ok(endpoint)
}

/// The current credential, and the connections that were opened with it.
struct Session {
    endpoint: Endpoint,
    source: Source,
    credential: Credential,
    transport: Transport,
}

impl Session {
    async fn renew(&mut self) -> anyhow::Result<()> {
        let credential = match self.source.fetch().await {
            // A file may be absent for a moment while it is replaced.
            Err(_) if matches!(self.source, Source::Fields(_)) => return Ok(()),
            fetched => fetched?,
        };
        if credential.identity != self.credential.identity {
            self.transport = self.endpoint.transport(credential.identity.as_ref())?;
        }
        self.credential = credential;
        Ok(())
    }
}

async fn send(shared: Arc<Mutex<Session>>, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
    let mut session = shared.clone().lock_owned().await;
    if session.credential.needs_renewal() {
        // Renewal must finish even if the request is cancelled, because a refresh token may be valid only once.
        session = tokio::spawn(async move { session.renew().await.map(|()| session) }).await??;
    }
    let transport = session.transport.clone();
    let authorization = session.credential.authorization.clone();
    drop(session);
    request.headers_mut().extend(authorization.clone().map(|value| (AUTHORIZATION, value)));
    let response = transport.request(request).await.map_err(|error| kube::Error::Service(error.into()))?;
    if response.status() == StatusCode::UNAUTHORIZED {
        let credential = &mut shared.lock().await.credential;
        // Another request may already have replaced the rejected credential.
        if credential.authorization == authorization {
            credential.expire();
        }
    }
    Ok(response)
}
