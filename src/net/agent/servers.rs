//! Tracks which API servers exist, and which of them the node agent has a tunnel to.
//!
//! Each API server renews a Lease that is labelled with its hostname, starting before it is ready. An agent therefore
//! finds a new server without the operator. A Lease outlives its server, so only a recent renewal counts.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use http::{
    Request,
    header::{ACCEPT, AUTHORIZATION, HOST},
};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{Agent, jittered};
use crate::net::{
    client::{HTTP, send},
    within,
};

/// An API server counts as gone after this long without a renewal. It renews its Lease every 10 s.
const LEASE_TIMEOUT: Duration = Duration::from_secs(15);
/// The agent dials this often even if no tunnel seems missing, to find servers that have no Lease or share a hostname.
const DISCOVERY_PERIOD: Duration = Duration::from_secs(120);
const MAX_EVENT_BYTES: usize = 1 << 20;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases\
                      ?watch=true&labelSelector=apiserver.kubernetes.io%2Fidentity%3Dkube-apiserver";

#[derive(Default)]
struct Known {
    /// When each API server was last seen alive, by hostname.
    last_seen: HashMap<String, Instant>,
    /// The hostname of each connected sidecar, by the sidecar's ID.
    connected: HashMap<String, String>,
    /// A new API server has appeared or a stable tunnel has closed, so the agent should dial again soon.
    resets_backoff: bool,
}

#[derive(Default)]
pub struct Servers {
    known: Mutex<Known>,
    changed: Notify,
}

impl Servers {
    fn record_renewal(&self, hostname: &str, now: Instant) {
        let mut known = self.known.lock();
        known.last_seen.retain(|_, time| now.duration_since(*time) < LEASE_TIMEOUT);
        known.resets_backoff |= known.last_seen.insert(hostname.into(), now).is_none();
        self.changed.notify_one();
    }

    /// Records a tunnel. Returns false if the agent already has one to this sidecar.
    pub fn add_tunnel(&self, sidecar: &str, hostname: &str) -> bool {
        self.known.lock().connected.insert(sidecar.into(), hostname.into()).is_none()
    }

    /// Losing a stable tunnel resets the backoff. If a refused tunnel did too, the retries would never slow down.
    pub fn remove_tunnel(&self, sidecar: &str, was_stable: bool) {
        let mut known = self.known.lock();
        // The server counts as alive for now, so that the agent redials it even if the watch of Leases has broken too.
        if let Some(hostname) = known.connected.remove(sidecar) {
            known.last_seen.insert(hostname, Instant::now());
        }
        known.resets_backoff |= was_stable;
        self.changed.notify_one();
    }

    /// Returns whether a tunnel is missing: the agent has none, or has none to an API server that is alive.
    pub fn is_incomplete(&self, now: Instant) -> bool {
        let Known { last_seen, connected, .. } = &*self.known.lock();
        let mut alive = last_seen.iter().filter(|(_, time)| now.duration_since(**time) < LEASE_TIMEOUT);
        connected.is_empty() || alive.any(|(hostname, _)| !connected.values().any(|other| other == hostname))
    }

    /// Returns enough dials to make it likely that one reaches the missing API server.
    pub fn dials_per_round(&self) -> usize {
        self.known.lock().connected.len() + 1
    }

    /// Waits until a tunnel is missing, or at most [`DISCOVERY_PERIOD`]. Returns true if the backoff should be reset.
    pub async fn until_incomplete(&self) -> bool {
        let incomplete = async {
            while !self.is_incomplete(Instant::now()) {
                self.changed.notified().await;
            }
        };
        timeout(jittered(DISCOVERY_PERIOD), incomplete).await.ok();
        std::mem::take(&mut self.known.lock().resets_backoff)
    }
}

impl Agent {
    pub(super) async fn follow_leases(self: Arc<Self>) {
        let mut resource_version = String::new();
        loop {
            if let Err(error) = Box::pin(self.watch_leases(&mut resource_version)).await {
                tracing::debug!("couldn't watch the API servers' Leases: {error:#}");
            }
            sleep(jittered(Duration::from_secs(2))).await;
        }
    }

    async fn watch_leases(&self, resource_version: &mut String) -> anyhow::Result<()> {
        let request = Request::get(format!("{LEASES}&resourceVersion={resource_version}"))
            .header(HOST, self.options.server.as_str())
            .header(ACCEPT, "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1")
            .header(AUTHORIZATION, self.authorization()?);
        let response =
            within(10, "the API server's answer", send(self.dial(HTTP).await?, request.body(String::new())?)).await?;
        if !response.status().is_success() {
            resource_version.clear();
            anyhow::bail!("the API server answered {}", response.status());
        }
        let (mut body, mut unread) = (response.into_body(), Vec::new());
        while let Some(frame) = timeout(LEASE_TIMEOUT * 2, body.frame()).await? {
            unread.extend(frame?.into_data().unwrap_or_default());
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(unread.drain(..=end).as_slice())?;
                // An error event has no resource version, so the next watch starts from the current state.
                let metadata = &event["object"]["metadata"];
                *resource_version = metadata["resourceVersion"].as_str().unwrap_or_default().into();
                if let Some(hostname) = metadata["labels"]["kubernetes.io/hostname"].as_str()
                    && event["type"] != "DELETED"
                {
                    self.servers.record_renewal(hostname, Instant::now());
                }
            }
            ensure!(unread.len() < MAX_EVENT_BYTES, "an event is over 1 MiB");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_wanted_while_its_lease_is_renewed() {
        let (servers, now) = (Servers::default(), Instant::now());
        assert!(servers.is_incomplete(now), "with no tunnel at all");
        ["a", "b"].into_iter().for_each(|hostname| servers.record_renewal(hostname, now));
        assert!(servers.add_tunnel("1", "a") && !servers.add_tunnel("1", "a"));
        assert!(servers.is_incomplete(now) && !servers.is_incomplete(now + LEASE_TIMEOUT));
        assert!(servers.add_tunnel("2", "b") && !servers.is_incomplete(now));
        servers.remove_tunnel("1", true);
        assert!(servers.is_incomplete(now));
    }
}
