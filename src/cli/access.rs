//! Connects from this machine to a tenant's API server, directly or by a port-forward through the host cluster.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Context;
use k8s_openapi::{
    ByteString,
    api::core::v1::{Pod, Secret},
};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{connection::Connection, terminal::tell};
use crate::{
    client::{ControlPlaneView, HostCluster, is_ready},
    pki::ClientIdentity,
    render::control_plane::ChildNames,
    util::{encoding::without_nulls, files::secret_files},
};

const DIRECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A client certificate for a tenant. A new kubeconfig is built from the certificate, because someone could have
/// edited the Secret's kubeconfig to run a command.
pub struct TenantCredential {
    name: String,
    user: String,
    pub identity: ClientIdentity,
    pub endpoint: String,
}

impl TenantCredential {
    /// Reads the admin's credential from the control plane's kubeconfig Secret.
    pub async fn read(host: &HostCluster, control_plane: &ControlPlaneView) -> anyhow::Result<Self> {
        let (name, details) = (control_plane.name(), &control_plane.status.details);
        let no_kubeconfig =
            || format!("{name} has no kubeconfig yet. See: matryoshka status {name} -n {}", host.namespace);
        let secret =
            host.api::<Secret>().get_opt(details.kubeconfig_secret.as_ref().with_context(no_kubeconfig)?).await?;
        let files = secret_files(secret.with_context(no_kubeconfig)?);
        let identity =
            files.get("kubeconfig").and_then(|file| ClientIdentity::of_kubeconfig(file)).with_context(no_kubeconfig)?;
        Ok(Self::new(host, control_plane, "admin".into(), identity))
    }

    pub fn new(host: &HostCluster, control_plane: &ControlPlaneView, user: String, identity: ClientIdentity) -> Self {
        let name = control_plane.name();
        let endpoint = control_plane.status.details.endpoint.clone();
        let endpoint = endpoint.unwrap_or(format!("https://{name}.{}.svc", host.namespace));
        Self { name, user, identity, endpoint }
    }

    /// Builds a kubeconfig. `server`, if given, replaces the endpoint.
    pub fn kubeconfig(&self, server: Option<&str>) -> Value {
        let data = |file: &[u8]| ByteString(file.into());
        let name = &self.name;
        let identity = &self.identity;
        let user = format!("{}-{}", self.name, self.user);
        let context = format!("{user}@{name}");
        without_nulls(json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": context,
            "contexts": [{"name": context, "context": {"cluster": name, "user": user}}],
            "clusters": [{"name": name, "cluster": {
                "server": server.unwrap_or(&self.endpoint),
                "tls-server-name": server.map(|_| "kubernetes"),
                "certificate-authority-data": data(&identity.authority),
            }}],
            "users": [{"name": user, "user": {
                "client-certificate-data": data(&identity.certificate),
                "client-key-data": data(&identity.key),
            }}],
        }))
    }
}

/// A kubeconfig that reaches the tenant from this machine.
pub struct Access {
    pub kubeconfig: Value,
    pub is_forwarded: bool,
}

impl Access {
    /// Tries the endpoint if `try_direct` is set, and falls back to a port-forward that lasts until the process exits.
    pub async fn open(host: &HostCluster, credential: &TenantCredential, try_direct: bool) -> anyhow::Result<Self> {
        super::sleep::ensure_awake(host, &credential.name).await?;
        let direct = Self { kubeconfig: credential.kubeconfig(None), is_forwarded: false };
        let probe = async { anyhow::Ok(direct.client().await?.apiserver_version().await?) };
        if try_direct && matches!(timeout(DIRECT_TIMEOUT, probe).await, Ok(Ok(_))) {
            return Ok(direct);
        }
        let host = host.clone();
        let name = credential.name.clone();
        ready_server(&host, &name).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let kubeconfig = credential.kubeconfig(Some(&format!("https://{}", listener.local_addr()?)));
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                tokio::spawn(forward(host.clone(), name.clone(), connection));
            }
        });
        Ok(Self { kubeconfig, is_forwarded: true })
    }

    pub async fn client(&self) -> anyhow::Result<Client> {
        Connection::from_kubeconfig(&self.kubeconfig).await?.client_without_retries()
    }
}

/// Returns the name and port of a ready API server pod.
async fn ready_server(host: &HostCluster, control_plane: &str) -> anyhow::Result<(String, u16)> {
    let pod = host.pods(&ChildNames::of(control_plane).api_server_app()).await?.into_iter().next().filter(is_ready);
    let pod = pod.with_context(|| {
        format!("no API server is ready; for the reason, run: matryoshka status {control_plane} -n {}", host.namespace)
    })?;
    let mut ports = pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|container| &container.ports).flatten();
    let port =
        ports.find(|port| port.name.as_deref() == Some("https")).context("the API server has no port named https")?;
    Ok((pod.name_any(), port.container_port.try_into()?))
}

/// Each connection picks its own pod, so that the port-forward survives a rollout.
async fn forward(host: HostCluster, control_plane: String, mut connection: TcpStream) {
    let relay = async {
        let (pod, port) = ready_server(&host, &control_plane).await?;
        let mut forwarder = host.api::<Pod>().portforward(&pod, &[port]).await?;
        let mut stream = forwarder.take_stream(port).context("the host cluster opened no port-forward stream")?;
        connection.set_nodelay(true)?;
        // Errors are ignored, because either side may close the connection at any time.
        tokio::io::copy_bidirectional(&mut connection, &mut stream).await.ok();
        forwarder.abort();
        anyhow::Ok(())
    };
    if let Err(error) = relay.await {
        tell(format!("couldn't forward a connection: {}", super::describe(&error)));
    }
}
