//! The data path: the gateway, the API server's sidecar and the node agent. docs/networking.md draws it.

pub mod agent;
mod client;
pub mod gateway;
mod hello;
pub mod listener;
mod lobby;
pub mod local_address;
mod relay;
pub mod sidecar;
#[cfg(test)]
mod tests;
mod tunnel;

use std::time::Duration;

/// Ends the work with an error that says what took too long.
async fn within<T, E>(seconds: u64, what: &str, work: impl Future<Output = Result<T, E>>) -> anyhow::Result<T>
where
    anyhow::Error: From<E>,
{
    match tokio::time::timeout(Duration::from_secs(seconds), work).await {
        Ok(result) => Ok(result?),
        Err(_) => anyhow::bail!("{what} took over {seconds} s"),
    }
}
