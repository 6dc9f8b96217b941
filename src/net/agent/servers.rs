//! Which API servers there are, and to which of them we have a tunnel.
//!
//! Each API server keeps a Lease that bears its hostname, from before it is ready. So an agent learns of a new one with
//! no help from the operator. A Lease outlives its server, so only a recent renewal counts.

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

/// A Lease is renewed every 10 s.
const SILENCE: Duration = Duration::from_secs(15);
/// For servers that keep no Lease, or share a hostname.
const EXPLORING: Duration = Duration::from_secs(120);
const LONGEST_EVENT: usize = 1 << 20;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases\
                      ?watch=true&labelSelector=apiserver.kubernetes.io%2Fidentity%3Dkube-apiserver";

#[derive(Default)]
struct Known {
    /// By hostname.
    last_seen: HashMap<String, Instant>,
    /// The hostname of each sidecar that we hold.
    held: HashMap<String, String>,
    has_news: bool,
}

#[derive(Default)]
pub struct Servers {
    known: Mutex<Known>,
    changed: Notify,
}

impl Servers {
    fn saw(&self, hostname: &str, now: Instant) {
        let mut known = self.known.lock();
        known.last_seen.retain(|_, time| now.duration_since(*time) < SILENCE);
        known.has_news |= known.last_seen.insert(hostname.into(), now).is_none();
        self.changed.notify_one();
    }

    /// False if we already do.
    pub fn hold(&self, sidecar: &str, hostname: &str) -> bool {
        self.known.lock().held.insert(sidecar.into(), hostname.into()).is_none()
    }

    /// A tunnel that had lasted is news. One that was refused at once is not, or we would never slow down.
    pub fn release(&self, sidecar: &str, had_lasted: bool) {
        let mut known = self.known.lock();
        if let Some(hostname) = known.held.remove(sidecar) {
            known.last_seen.insert(hostname, Instant::now());
        }
        known.has_news |= had_lasted;
        self.changed.notify_one();
    }

    pub fn is_incomplete(&self, now: Instant) -> bool {
        let Known { last_seen, held, .. } = &*self.known.lock();
        let mut alive = last_seen.iter().filter(|(_, time)| now.duration_since(**time) < SILENCE);
        held.is_empty() || alive.any(|(hostname, _)| !held.values().any(|other| other == hostname))
    }

    /// Enough to make meeting the one that we lack likely.
    pub fn dials_per_round(&self) -> usize {
        self.known.lock().held.len() + 1
    }

    /// True if something has happened since the last call.
    pub async fn until_incomplete(&self) -> bool {
        let incomplete = async {
            while !self.is_incomplete(Instant::now()) {
                self.changed.notified().await;
            }
        };
        timeout(jittered(EXPLORING), incomplete).await.ok();
        std::mem::take(&mut self.known.lock().has_news)
    }
}

impl Agent {
    pub(super) async fn follow_leases(self: Arc<Self>) {
        let mut position = String::new();
        loop {
            if let Err(error) = Box::pin(self.watch_leases(&mut position)).await {
                tracing::debug!("couldn't watch the API servers' Leases: {error:#}");
            }
            sleep(jittered(Duration::from_secs(2))).await;
        }
    }

    async fn watch_leases(&self, position: &mut String) -> anyhow::Result<()> {
        let request = Request::get(format!("{LEASES}&resourceVersion={position}"))
            .header(HOST, self.options.server.as_str())
            .header(ACCEPT, "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1")
            .header(AUTHORIZATION, self.authorization()?);
        let response = within(10, "the answer", send(self.dial(HTTP).await?, request.body(String::new())?)).await?;
        if !response.status().is_success() {
            position.clear();
            anyhow::bail!("the API server answered {}", response.status());
        }
        let (mut body, mut unread) = (response.into_body(), Vec::new());
        while let Some(frame) = timeout(SILENCE * 2, body.frame()).await? {
            unread.extend(frame?.into_data().unwrap_or_default());
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(unread.drain(..=end).as_slice())?;
                // An error has no version, and so makes the next watch start afresh.
                let metadata = &event["object"]["metadata"];
                *position = metadata["resourceVersion"].as_str().unwrap_or_default().into();
                if let Some(hostname) = metadata["labels"]["kubernetes.io/hostname"].as_str()
                    && event["type"] != "DELETED"
                {
                    self.servers.saw(hostname, Instant::now());
                }
            }
            ensure!(unread.len() < LONGEST_EVENT, "an event is over 1 MiB");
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
        ["a", "b"].into_iter().for_each(|hostname| servers.saw(hostname, now));
        assert!(servers.hold("1", "a") && !servers.hold("1", "a"));
        assert!(servers.is_incomplete(now) && !servers.is_incomplete(now + SILENCE));
        assert!(servers.hold("2", "b") && !servers.is_incomplete(now));
        servers.release("1", true);
        assert!(servers.is_incomplete(now));
    }
}
