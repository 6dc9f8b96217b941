//! Leader election on a Lease, by compare-and-swap.
//!
//! A process trusts only its own clock: a Lease has expired when the process has seen it unchanged for its whole
//! duration. A leader that can't renew steps down well before another process can see the Lease as expired. If the
//! holder is a pod that no longer exists, the Lease expires sooner, after [`EXIT_SECONDS`].

use std::time::Duration;

use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::Pod,
    },
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, api::PostParams, core::ObjectMeta};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::util::errors::describe;

/// A standby checks the Lease at least this often, so that a long retry period doesn't slow down a handover.
const STANDBY_PERIOD: Duration = Duration::from_secs(2);
/// This timeout and the wait for running reconciles together fit in a pod's default grace period.
const RESIGN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a successor waits for a leader that exits with requests still under way.
const EXIT_SECONDS: i32 = 15;

#[derive(Clone, Copy)]
pub struct Times {
    pub lease_duration: Duration,
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

impl Times {
    fn lease_seconds(self) -> i32 {
        self.lease_duration.as_secs().try_into().unwrap_or(i32::MAX)
    }

    /// The timeout is long enough for a slow API server, and leaves time to retry a request that hangs.
    fn request_timeout(self) -> Duration {
        self.renew_deadline / 3
    }
}

/// When a successor may start.
#[derive(Clone, Copy, PartialEq)]
pub enum Handover {
    /// All reconciles of this process have ended.
    AtOnce,
    /// A reconcile is still running, so the successor must wait until this process has exited.
    AfterExit,
}

pub struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    times: Times,
    /// The Lease's last observed resource version, and when it was first observed.
    last_change: Option<(Option<String>, Instant)>,
    /// When the last successful write was sent.
    renewed: Instant,
}

impl Election {
    pub fn new(leases: Api<Lease>, name: String, identity: String, times: Times) -> Self {
        Self { leases, name, identity, times, last_change: None, renewed: Instant::now() }
    }

    /// Returns the Lease as `namespace/name`.
    pub fn lease(&self) -> String {
        format!("{}/{}", self.leases.namespace().unwrap_or_default(), self.name)
    }

    /// Returns once this process is the leader. `standing_by` is called whenever another process holds the Lease.
    pub async fn win(&mut self, standing_by: impl Fn()) {
        tracing::info!(lease = self.name, identity = self.identity, "waiting to lead");
        loop {
            match self.attempt().await {
                Some(true) => return tracing::info!("leading"),
                Some(false) => standing_by(),
                None => {}
            }
            sleep(self.times.retry_period.min(STANDBY_PERIOD)).await;
        }
    }

    /// Renews the Lease, and returns once this process must stop leading.
    pub async fn renew_until_lost(&mut self) {
        loop {
            let deadline = self.renewed + self.times.renew_deadline;
            let renewal = async {
                sleep(self.times.retry_period).await;
                self.attempt().await
            };
            if let Ok(Some(false)) | Err(_) = timeout_at(deadline, renewal).await {
                return;
            }
        }
    }

    /// Lets a successor start without waiting for the Lease to expire.
    pub async fn resign(&self, handover: Handover) {
        let release = async {
            loop {
                let Some(mut lease) = self.leases.get_opt(&self.name).await? else { return Ok(()) };
                let spec = lease.spec.get_or_insert_default();
                if spec.holder_identity.as_ref() != Some(&self.identity) {
                    return Ok(());
                }
                if handover == Handover::AtOnce {
                    spec.holder_identity = None;
                }
                spec.lease_duration_seconds = Some(self.times.lease_seconds().min(EXIT_SECONDS));
                match self.leases.replace(&self.name, &PostParams::default(), &lease).await {
                    // This process's last renewal may have arrived after the read, so try again.
                    Err(kube::Error::Api(status)) if status.code == 409 => {}
                    written => return written.map(drop),
                }
            }
        };
        self.send_within(RESIGN_TIMEOUT, release).await;
    }

    /// Acquires or renews the Lease. Returns whether this process leads now, or None if a request failed.
    async fn attempt(&mut self) -> Option<bool> {
        let (started, time_limit) = (Instant::now(), self.times.request_timeout());
        let existing = self.send_within(time_limit, self.leases.get_opt(&self.name)).await?;
        if let Some((holder, since_renewal)) = existing.as_ref().and_then(|lease| self.other_holder(lease)) {
            // The process of a deleted pod runs on until its kubelet has killed it.
            let has_had_time_to_exit = since_renewal.as_secs() >= EXIT_SECONDS.unsigned_abs().into();
            if !has_had_time_to_exit || !timeout(time_limit, self.is_deleted_pod(holder)).await.unwrap_or(false) {
                return Some(false);
            }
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
        self.send_within(time_limit, write).await?;
        self.renewed = started;
        Some(true)
    }

    /// Returns the other holder of the Lease, and the time since its last observed renewal. Returns None after expiry.
    fn other_holder<'a>(&mut self, lease: &'a Lease) -> Option<(&'a str, Duration)> {
        let version = &lease.metadata.resource_version;
        self.last_change.take_if(|(last_version, _)| last_version != version);
        let (_, since) = self.last_change.get_or_insert_with(|| (version.clone(), Instant::now()));
        let spec = lease.spec.as_ref()?;
        let duration = spec.lease_duration_seconds.unwrap_or(self.times.lease_seconds()).unsigned_abs();
        let holder = spec.holder_identity.as_deref().filter(|holder| !holder.is_empty() && *holder != self.identity)?;
        (since.elapsed() < Duration::from_secs(duration.into())).then_some((holder, since.elapsed()))
    }

    /// Returns whether the holder is a pod that no longer exists. A force-deleted pod can't release the Lease, and
    /// neither can a pod whose permissions Helm has removed first.
    async fn is_deleted_pod(&self, holder: &str) -> bool {
        // If this process's pod is missing too, the operators run outside the cluster that holds the Lease.
        self.pod_exists(holder).await == Some(false) && self.pod_exists(&self.identity).await == Some(true)
    }

    /// Returns None if the identity names no pod, or if the request fails.
    async fn pod_exists(&self, identity: &str) -> Option<bool> {
        let ["pod", namespace, name, uid] = identity.split('/').collect::<Vec<_>>()[..] else { return None };
        let pods = Api::<Pod>::namespaced(self.leases.clone().into_client(), namespace);
        Some(pods.get_metadata_opt(name).await.ok()?.is_some_and(|pod| pod.metadata.uid.as_deref() == Some(uid)))
    }

    fn claim(&self, mut lease: Lease) -> Lease {
        let now = Some(MicroTime(Timestamp::now()));
        let spec: &mut LeaseSpec = lease.spec.get_or_insert_default();
        if spec.holder_identity.replace(self.identity.clone()).as_ref() != Some(&self.identity) {
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.times.lease_seconds());
        lease
    }

    /// Returns None if the request fails or times out. Every failure but a conflict is logged.
    async fn send_within<T>(
        &self,
        time_limit: Duration,
        request: impl Future<Output = Result<T, kube::Error>>,
    ) -> Option<T> {
        let error = match timeout(time_limit, request).await {
            Ok(Ok(answer)) => return Some(answer),
            Ok(Err(kube::Error::Api(status))) if status.code == 409 => return None,
            Ok(Err(error)) => describe(&error),
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::warn!(lease = self.name, error, "a request for the Lease failed");
        None
    }
}
