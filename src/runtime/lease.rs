//! Leader election on a Lease, by compare-and-swap.
//!
//! Only this process's own clock is trusted: a Lease has lapsed when we have seen it unchanged
//! for its whole duration. The leader gives up well before anyone can conclude that.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, api::PostParams, core::ObjectMeta};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::errors::describe;

const DURATION_SECONDS: i32 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);
const REQUEST_DEADLINE: Duration = Duration::from_secs(4);

pub struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    /// The version that we last saw, and since when.
    seen: Option<(Option<String>, Instant)>,
    /// When the last write that succeeded was sent.
    renewed: Instant,
}

impl Election {
    pub fn new(leases: Api<Lease>, name: String, identity: String) -> Self {
        Self { leases, name, identity, seen: None, renewed: Instant::now() }
    }

    /// Returns once we lead. `standing_by` is called whenever another is found to.
    pub async fn win(&mut self, standing_by: impl Fn()) {
        tracing::info!(lease = self.name, identity = self.identity, "waiting to lead");
        loop {
            match self.attempt().await {
                Some(true) => return tracing::info!("leading"),
                Some(false) => standing_by(),
                None => {}
            }
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Returns once we may no longer lead.
    pub async fn keep(&mut self) {
        loop {
            let deadline = self.renewed + RENEW_DEADLINE;
            let renewal = async {
                sleep(RETRY_PERIOD).await;
                self.attempt().await
            };
            if let Ok(Some(false)) | Err(_) = timeout_at(deadline, renewal).await {
                return;
            }
        }
    }

    /// Lets a successor start at once, in place of waiting for the Lease to lapse.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(&self.name).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            Ok(())
        };
        self.within_deadline(release).await;
    }

    /// Whether we lead now, or None if we couldn't find out.
    async fn attempt(&mut self) -> Option<bool> {
        let started = Instant::now();
        let existing = self.within_deadline(self.leases.get_opt(&self.name)).await?;
        if existing.as_ref().is_some_and(|lease| self.is_held_by_another(lease)) {
            return Some(false);
        }
        let write = async {
            match existing {
                Some(lease) => self.leases.replace(&self.name, &PostParams::default(), &self.claim(lease)).await,
                None => {
                    let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
                    self.leases.create(&PostParams::default(), &self.claim(Lease { metadata, spec: None })).await
                }
            }
        };
        self.within_deadline(write).await?;
        self.renewed = started;
        Some(true)
    }

    fn is_held_by_another(&mut self, lease: &Lease) -> bool {
        let version = &lease.metadata.resource_version;
        self.seen.take_if(|(seen, _)| seen != version);
        let (_, since) = self.seen.get_or_insert_with(|| (version.clone(), Instant::now()));
        let Some(spec) = &lease.spec else { return false };
        let duration = spec.lease_duration_seconds.unwrap_or(DURATION_SECONDS).unsigned_abs();
        spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty() && *holder != self.identity)
            && since.elapsed() < Duration::from_secs(duration.into())
    }

    fn claim(&self, mut lease: Lease) -> Lease {
        let now = Some(MicroTime(Timestamp::now()));
        let spec: &mut LeaseSpec = lease.spec.get_or_insert_default();
        if spec.holder_identity.replace(self.identity.clone()).as_ref() != Some(&self.identity) {
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(DURATION_SECONDS);
        lease
    }

    async fn within_deadline<T>(&self, request: impl Future<Output = Result<T, kube::Error>>) -> Option<T> {
        let error = match timeout(REQUEST_DEADLINE, request).await {
            Ok(Ok(answer)) => return Some(answer),
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => return None,
            Ok(Err(error)) => describe(&error),
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::warn!(lease = self.name, error, "a request for the Lease failed");
        None
    }
}
