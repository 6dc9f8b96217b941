//! The machinery that all controllers share: watches, the reconcile loop, writes, status and leader election.
//!
//! Here a *resource* is what a controller reconciles, and an *object* is anything that the reconcile reads or writes.

mod backup_store;
mod batch_writer;
mod cache;
mod context;
mod driver;
pub mod endpoints;
mod error;
mod figures;
mod gateway;
mod host_addresses;
pub mod lease;
mod left_behind;
pub mod metrics;
mod ownership;
mod pacing;
mod report;
mod scheduling;
mod shared_store;
mod sources;
pub mod tenant;
mod topics;
mod writing;

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
pub use batch_writer::BatchWriter;
pub use cache::{Cache, Summary};
pub use context::ReconcileContext;
pub use driver::{Controller, drive};
pub use error::{ReconcileError, ReconcileResult, catch_problem};
pub use figures::{Figure, Sample};
pub use gateway::Claim;
pub use host_addresses::HostAddresses;
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject},
};
use metrics::Metrics;
pub use ownership::{HASH_ANNOTATION, Lifetime, Ownership, Sharers, applied_hash};
pub use pacing::{Polls, jitter};
pub use report::{ConditionStatus, Report};
pub use shared_store::SharedStore;
pub use sources::watch_sources;
use tokio::sync::RwLock;
use topics::Topics;
pub use writing::INHERITED_SUSPENSION;

pub struct Runtime {
    client: Client,
    /// The only namespace to serve. None serves all namespaces.
    namespace: Option<String>,
    topics: Arc<Topics>,
    metrics: Arc<Metrics>,
    /// Each reconcile holds a read lock, so that shutdown can wait for them and prevent new ones.
    running: RwLock<()>,
    /// The name of this process in Events.
    identity: String,
    assignment: Assignment,
    concurrency: pacing::ConcurrencyLimit,
}

/// Which resources a process reconciles, and how often it may poll.
#[derive(Clone)]
pub struct Assignment {
    /// The label selector of this process's shard, which is its part of the resources. None selects all of them.
    pub shard: Option<String>,
    pub polls: Arc<Polls>,
    /// The Lease that the process holds while it works, as `namespace/name`.
    pub lease: Option<String>,
}

impl Default for Assignment {
    fn default() -> Self {
        Self { shard: None, polls: Polls::new(f64::INFINITY), lease: None }
    }
}

impl Runtime {
    pub fn new(
        client: Client,
        namespace: Option<String>,
        metrics: Arc<Metrics>,
        identity: String,
        assignment: Assignment,
    ) -> Arc<Self> {
        Arc::new(Self {
            client,
            namespace,
            topics: Arc::default(),
            metrics,
            running: RwLock::default(),
            identity,
            assignment,
            concurrency: pacing::ConcurrencyLimit::default(),
        })
    }

    /// Waits for running reconciles, and starts no more, because the write lock is never released. Returns false if one
    /// is still running after 5 s.
    pub async fn stop(&self) -> bool {
        tokio::time::timeout(Duration::from_secs(5), self.running.write()).await.map(std::mem::forget).is_ok()
    }

    pub fn serves_all_namespaces(&self) -> bool {
        self.namespace.is_none()
    }

    fn watched(&self, resource: &ApiResource) -> Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        }
    }
}

/// Growing, jittered delays between attempts that keep failing.
struct Backoff {
    longest: Duration,
    delays: ExponentialBackoff,
}

impl Backoff {
    fn up_to(longest: Duration) -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(200))
            .with_max_delay(longest)
            .with_jitter()
            .without_max_times();
        Self { longest, delays: delays.build() }
    }

    fn next_delay(&mut self) -> Duration {
        self.delays.next().unwrap_or(self.longest)
    }

    fn reset(&mut self) {
        *self = Self::up_to(self.longest);
    }
}

/// Returns the object's `resourceVersion` as a number, which every API server increments.
fn version(object: &impl Resource) -> Option<u64> {
    object.meta().resource_version.as_ref()?.parse().ok()
}
