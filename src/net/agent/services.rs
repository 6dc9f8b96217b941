//! Resolves the names of the tenant's Services, for the node agent's connections on behalf of the API server.
//!
//! The agent uses its node's resolver, because the tenant's DNS pods may be unable to start without the agent. That
//! resolver knows no Services, so the agent looks them up in the API.

use std::net::{IpAddr, SocketAddr};

use anyhow::{anyhow, ensure};
use http::{
    Request,
    header::{AUTHORIZATION, HOST},
    uri::Authority,
};
use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use tokio::net::lookup_host;

use super::Agent;
use crate::{
    api::names::is_subdomain,
    net::client::{HTTP, send},
};

const MAX_SERVICE_BYTES: usize = 1 << 20;

/// Only these fields are read, which keeps the agent's memory small.
#[derive(Deserialize)]
struct Service {
    spec: ServiceSpec,
}

#[derive(Deserialize)]
struct ServiceSpec {
    #[serde(default, rename = "clusterIPs")]
    cluster_ips: Vec<String>,
}

impl Agent {
    /// Falls back to the node's resolver if the name only looks like a Service's, or the Service is unreadable.
    pub(super) async fn resolve(&self, target: &Authority) -> anyhow::Result<Vec<SocketAddr>> {
        let ask_node_resolver = async || anyhow::Ok(lookup_host(target.as_str()).await?.collect());
        let Some((path, port)) = service_path(target.host()).zip(target.port_u16()) else {
            return ask_node_resolver().await;
        };
        match Box::pin(self.cluster_ips(&path)).await {
            Ok(addresses) => Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect()),
            Err(error) => ask_node_resolver().await.map_err(|_| error),
        }
    }

    async fn cluster_ips(&self, path: &str) -> anyhow::Result<Vec<IpAddr>> {
        let request =
            Request::get(path).header(HOST, self.options.server.as_str()).header(AUTHORIZATION, self.authorization()?);
        let response = send(self.dial(HTTP).await?, request.body(String::new())?).await?;
        let status = response.status();
        ensure!(status.is_success(), "couldn't read the Service: the API server answered {status}");
        let body =
            Limited::new(response.into_body(), MAX_SERVICE_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        let service: Service = serde_json::from_slice(&body.to_bytes())?;
        let addresses: Vec<IpAddr> = service.spec.cluster_ips.iter().filter_map(|text| text.parse().ok()).collect();
        ensure!(!addresses.is_empty(), "the Service has no cluster IP");
        Ok(addresses)
    }
}

/// Returns the API's path for `<name>.<namespace>.svc`, with or without the cluster's domain.
fn service_path(host: &str) -> Option<String> {
    let host = host.trim_end_matches('.').to_lowercase();
    match host.split('.').collect::<Vec<_>>()[..] {
        [name, namespace, "svc", ..] if is_subdomain(&host) => {
            Some(format!("/api/v1/namespaces/{namespace}/services/{name}"))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::service_path;

    #[test]
    fn only_the_name_of_a_service_is_looked_up_in_the_api() {
        for host in ["dex.auth.svc", "Dex.auth.svc.cluster.local", "dex.auth.svc.tenant.test."] {
            assert_eq!(service_path(host).as_deref(), Some("/api/v1/namespaces/auth/services/dex"), "{host}");
        }
        for host in ["dex.auth", "login.example.com", "a.dex.auth.svc", "192.0.2.1", "a%2fb.auth.svc", ".auth.svc"] {
            assert_eq!(service_path(host), None, "{host}");
        }
    }
}
