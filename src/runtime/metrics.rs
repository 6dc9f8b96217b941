//! Prometheus metrics. Every label comes from a fixed set, but for a control plane's name.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

use crate::api::problem::Reason;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Ready,
    Waiting,
    Stalled,
    Failed,
    /// The resource is being deleted, or changed under the pass.
    Skipped,
}

impl Outcome {
    pub fn of(reason: Option<Reason>) -> Self {
        match reason {
            None => Self::Ready,
            Some(Reason::RequestFailed) => Self::Failed,
            Some(reason) if reason.stalls() => Self::Stalled,
            Some(_) => Self::Waiting,
        }
    }
}

type Labels<const N: usize> = [(&'static str, String); N];

/// When a backup was taken.
pub type BackupAge = Arc<Mutex<Timestamp>>;

pub struct Metrics {
    registry: Registry,
    passes: Family<Labels<2>, Counter>,
    pass_duration: Family<Labels<1>, Histogram>,
    queued: Family<Labels<1>, Gauge>,
    resources: Family<Labels<2>, Gauge>,
    writes: Family<Labels<2>, Counter>,
    watch_errors: Family<Labels<1>, Counter>,
    pub leader: Gauge,
    backup_ages: Family<Labels<2>, Gauge>,
    backups: Mutex<Vec<(Labels<2>, Weak<Mutex<Timestamp>>)>>,
}

impl Metrics {
    fn new() -> Self {
        let mut all = Self {
            registry: Registry::with_prefix("matryoshka"),
            passes: Family::default(),
            pass_duration: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
            queued: Family::default(),
            resources: Family::default(),
            writes: Family::default(),
            watch_errors: Family::default(),
            leader: Gauge::default(),
            backup_ages: Family::default(),
            backups: Mutex::default(),
        };
        all.registry.register("watch_errors", "Lists and watches that failed", all.watch_errors.clone());
        all
    }

    /// `register` adds the gateway's own.
    pub fn of_gateway(register: impl FnOnce(&mut Registry)) -> Arc<Self> {
        let mut all = Self::new();
        register(&mut all.registry);
        Arc::new(all)
    }

    pub fn of_operator() -> Arc<Self> {
        let mut all = Self::new();
        let registry = &mut all.registry;
        registry.register("passes", "Finished passes", all.passes.clone());
        registry.register_with_unit("pass_duration", "How long passes took", Unit::Seconds, all.pass_duration.clone());
        registry.register("queued_passes", "Passes that wait for their turn", all.queued.clone());
        registry.register("resources", "Resources, by the outcome of their last pass", all.resources.clone());
        registry.register("writes", "Writes sent to the host, not counting the Lease", all.writes.clone());
        registry.register("leader", "1 while this process runs the controllers", all.leader.clone());
        let help = "Since the snapshot of a control plane's last good backup began";
        registry.register_with_unit("backup_age", help, Unit::Seconds, all.backup_ages.clone());
        Arc::new(all)
    }

    pub(super) fn text(&self) -> String {
        self.backup_ages.clear();
        for (labels, taken) in self.backups.lock().iter().filter_map(|(labels, taken)| Some((labels, taken.upgrade()?)))
        {
            self.backup_ages.get_or_create(labels).set(Timestamp::now().duration_since(*taken.lock()).as_secs());
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a String takes any text");
        text
    }

    pub(super) fn backup_age(&self, namespace: &str, name: &str) -> BackupAge {
        let (age, mut all) = (BackupAge::default(), self.backups.lock());
        all.retain(|(_, taken)| taken.strong_count() > 0);
        all.push(([("namespace", namespace.into()), ("name", name.into())], Arc::downgrade(&age)));
        age
    }

    pub(super) fn wrote(&self, kind: &str, verb: &'static str) {
        self.writes.get_or_create(&[("kind", kind.into()), ("verb", verb.into())]).inc();
    }

    pub(super) fn watch_failed(&self, kind: &str, error: &str) {
        tracing::warn!(kind, error, "couldn't watch; trying again");
        self.watch_errors.get_or_create(&[("kind", kind.into())]).inc();
    }

    pub(super) fn resource(self: &Arc<Self>, kind: &str) -> Tally {
        Tally { metrics: self.clone(), kind: kind.into(), counted_in: None }
    }
}

/// One resource's share of the metrics, withdrawn when it is dropped.
pub(super) struct Tally {
    metrics: Arc<Metrics>,
    kind: String,
    counted_in: Option<Gauge>,
}

impl Tally {
    pub async fn waiting<T>(&self, turn: impl Future<Output = T>) -> T {
        let queued = self.metrics.queued.get_or_create_owned(&[("kind", self.kind.clone())]);
        queued.inc();
        let turn = turn.await;
        queued.dec();
        turn
    }

    pub fn finished(&mut self, outcome: Outcome, duration: Duration) {
        let labels = [("kind", self.kind.clone()), ("outcome", format!("{outcome:?}").to_lowercase())];
        self.metrics.passes.get_or_create(&labels).inc();
        self.metrics.pass_duration.get_or_create(&[("kind", self.kind.clone())]).observe(duration.as_secs_f64());
        if outcome != Outcome::Skipped {
            let gauge = self.metrics.resources.get_or_create_owned(&labels);
            gauge.inc();
            self.counted_in.replace(gauge).as_ref().map(Gauge::dec);
        }
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.counted_in.as_ref().map(Gauge::dec);
    }
}
