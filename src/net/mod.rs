//! The three proxies that carry a tenant's traffic. docs/networking.md has a diagram.
//! - The *gateway* runs in the host cluster, and gives all tenants one address.
//! - The *sidecar* runs in each API server's pod, in front of the API server.
//! - The *agent* runs on each of a tenant's nodes, and opens the tunnels through which API servers reach the nodes.

pub mod agent;
mod client;
pub mod gateway;
pub mod gateway_mode;
mod hello;
pub mod listener;
pub mod local_address;
pub mod pending_handshakes;
mod relay;
pub mod serving_certificate;
pub mod sidecar;
#[cfg(test)]
mod tests;
mod tunnel;

use std::{net::IpAddr, time::Duration};

/// Runs the work with a timeout, whose error says what took too long.
async fn within<T, E>(seconds: u64, what: &str, work: impl Future<Output = Result<T, E>>) -> anyhow::Result<T>
where
    anyhow::Error: From<E>,
{
    match tokio::time::timeout(Duration::from_secs(seconds), work).await {
        Ok(result) => Ok(result?),
        Err(_) => anyhow::bail!("{what} took over {seconds} s"),
    }
}

/// Returns whether Kubernetes accepts the address as an endpoint of a Service.
pub fn is_routable(address: &IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(is_link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}
