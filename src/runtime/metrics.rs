//! Prometheus metrics. Label values come from a fixed set, except in the per-resource metrics.

use std::{sync::Arc, time::Duration};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

use super::figures::{ResourceSamples, Sample};
use crate::api::problem::Reason;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Ready,
    Waiting,
    Stalled,
    Failed,
    /// The resource is being deleted, or it changed during the reconcile.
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

pub struct Metrics {
    registry: Registry,
    reconciles: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram>,
    queued: Family<Labels<1>, Gauge>,
    resources: Family<Labels<2>, Gauge>,
    writes: Family<Labels<2>, Counter>,
    watch_errors: Family<Labels<1>, Counter>,
    pub leader: Gauge,
    samples: Arc<ResourceSamples>,
}

impl Metrics {
    fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("matryoshka"),
            reconciles: Family::default(),
            durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
            queued: Family::default(),
            resources: Family::default(),
            writes: Family::default(),
            watch_errors: Family::default(),
            leader: Gauge::default(),
            samples: Arc::default(),
        };
        metrics.registry.register("watch_errors", "Lists and watches that failed", metrics.watch_errors.clone());
        metrics
    }

    /// `register` adds the gateway's own metrics.
    pub fn of_gateway(register: impl FnOnce(&mut Registry)) -> Arc<Self> {
        let mut metrics = Self::new();
        register(&mut metrics.registry);
        Arc::new(metrics)
    }

    pub fn of_operator() -> Arc<Self> {
        let mut metrics = Self::new();
        let registry = &mut metrics.registry;
        registry.register("passes", "Finished reconciles", metrics.reconciles.clone());
        registry.register_with_unit("pass_duration", "Reconcile duration", Unit::Seconds, metrics.durations.clone());
        registry.register("queued_passes", "Reconciles that are waiting to start", metrics.queued.clone());
        registry.register("resources", "Resources, by the outcome of their last reconcile", metrics.resources.clone());
        registry.register("writes", "Writes sent to the host cluster, not counting the Lease", metrics.writes.clone());
        registry.register("leader", "1 while this process runs the controllers", metrics.leader.clone());
        registry.register_collector(Box::new(metrics.samples.clone()));
        Arc::new(metrics)
    }

    pub(super) fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a String takes any text");
        text
    }

    pub(super) fn wrote(&self, kind: &str, verb: &'static str) {
        self.writes.get_or_create(&[("kind", kind.into()), ("verb", verb.into())]).inc();
    }

    pub(super) fn watch_failed(&self, kind: &str, error: &str) {
        tracing::warn!(kind, error, "couldn't watch; trying again");
        self.watch_errors.get_or_create(&[("kind", kind.into())]).inc();
    }

    pub(super) fn resource(self: &Arc<Self>, kind: &str) -> ResourceMetrics {
        ResourceMetrics { metrics: self.clone(), kind: kind.into(), outcome_gauge: None, sample_key: None }
    }
}

/// One resource's contribution to the metrics. Dropping this removes the contribution.
pub(super) struct ResourceMetrics {
    metrics: Arc<Metrics>,
    kind: String,
    outcome_gauge: Option<Gauge>,
    sample_key: Option<[String; 3]>,
}

impl ResourceMetrics {
    /// Awaits the permit, and counts the reconcile as queued until then.
    pub async fn waiting<T>(&self, permit: impl Future<Output = T>) -> T {
        let queued = self.metrics.queued.get_or_create_owned(&[("kind", self.kind.clone())]);
        queued.inc();
        let permit = permit.await;
        queued.dec();
        permit
    }

    pub fn set_samples(&mut self, namespace_name_uid: [&str; 3], samples: Vec<Sample>) {
        if !samples.is_empty() || self.sample_key.is_some() {
            let key = self.sample_key.get_or_insert_with(|| namespace_name_uid.map(String::from));
            self.metrics.samples.0.lock().insert(key.clone(), samples.into());
        }
    }

    pub fn finished(&mut self, outcome: Outcome, duration: Duration) {
        let labels = [("kind", self.kind.clone()), ("outcome", format!("{outcome:?}").to_lowercase())];
        self.metrics.reconciles.get_or_create(&labels).inc();
        self.metrics.durations.get_or_create(&[("kind", self.kind.clone())]).observe(duration.as_secs_f64());
        if outcome != Outcome::Skipped {
            let gauge = self.metrics.resources.get_or_create_owned(&labels);
            gauge.inc();
            self.outcome_gauge.replace(gauge).as_ref().map(Gauge::dec);
        }
    }
}

impl Drop for ResourceMetrics {
    fn drop(&mut self) {
        self.outcome_gauge.as_ref().map(Gauge::dec);
        self.sample_key.as_ref().map(|key| self.metrics.samples.0.lock().remove(key));
    }
}
