//! Runs a controller's reconciles, and writes the status however each one ends.
//!
//! Each resource has a small task of its own, which sleeps until a timer ends or an object that the last reconcile read
//! changes. Reconciles of one resource therefore never overlap, and the resource's backoff is a local variable.

use std::{fmt::Debug, sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::OwnerReference, jiff::Timestamp};
use kube::{
    Resource,
    api::{ApiResource, DynamicObject},
    core::ObjectMeta,
    runtime::watcher,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    sync::{OwnedRwLockReadGuard, RwLock},
    time::{Instant, sleep_until, timeout},
};
use tracing::Instrument;

use super::{
    Backoff, Cache, ReconcileContext, ReconcileError, ReconcileResult, Report, Runtime, Sample, Summary,
    cache::Key,
    metrics::Outcome,
    ownership::Owner,
    pacing::{Permit, Requeue, Trigger, Urgency, set_earliest},
    topics::Subscriptions,
};
use crate::api::{
    names::SHARD_LABEL,
    problem::{Problem, Reason},
    status::Status,
};

const RECONCILE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A resource whose reconciles keep writing, as in a conflict with another controller, is slowed to one reconcile per
/// `WRITING_INTERVAL`. It may first get this far ahead of that rate, so that a normal rollout isn't slowed.
const WRITING_BURST: Duration = Duration::from_secs(30);
const WRITING_INTERVAL: Duration = Duration::from_secs(1);
/// Rollout progress is written at most this often, because status writes are costly for the host cluster.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// These conditions cause a Warning Event even though the resource is ready.
const WARNINGS: [&str; 4] = ["Stalled", "StoreNearlyFull", "MembersShareNode", "AuthorityExpiring"];

pub trait Controller<K>: Send + Sync + 'static {
    type Details: Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync;
    /// A cache that one resource's reconciles share to save work. It is lost when the operator restarts.
    type Memory: Default + Send;

    /// A kind sets this if it has state that garbage collection can't remove.
    const FINALIZER: Option<&'static str> = None;
    /// If false, the controller calls [`ReconcileContext::add_finalizer`] once there is state to clean up.
    const ALWAYS_ADDS_FINALIZER: bool = true;
    /// Whether a parent or a client waits for a new resource's first status. If not, a busy operator may write it later.
    const IS_FIRST_STATUS_AWAITED: bool = true;
    /// The field or annotation that users set to suspend the resource.
    const SUSPENDED_BY: &'static str = "spec.suspend";

    fn is_suspended(resource: &K) -> bool;

    /// Runs on deletion until it succeeds, even if the resource is suspended. It must give up after some deadline.
    fn finalize(
        &self,
        _resource: &K,
        _ctx: &mut ReconcileContext,
        _report: &mut Report<Self::Details>,
        _memory: &mut Self::Memory,
    ) -> impl Future<Output = ReconcileResult<()>> + Send {
        async { Ok(()) }
    }

    /// Copies the outcome of every reconcile into the kind's own status fields.
    fn summarize(_report: &mut Report<Self::Details>, _problem: Option<&Problem>) {}

    /// Returns the metrics of one resource.
    fn samples(_metadata: &ObjectMeta, _status: &Status<Self::Details>) -> Vec<Sample> {
        Vec::new()
    }

    /// Makes the objects match the resource's spec. Returns the message of a true `Ready` condition.
    fn reconcile(
        &self,
        resource: &K,
        ctx: &mut ReconcileContext,
        report: &mut Report<Self::Details>,
        memory: &mut Self::Memory,
    ) -> impl Future<Output = ReconcileResult<String>> + Send;
}

/// A resource as JSON text, which is small. It is decoded in its reconcile, so an invalid one affects no other.
pub(super) struct Stored {
    text: Box<str>,
    /// The spec has changed since the status was written.
    has_new_spec: bool,
}

impl Stored {
    pub(super) fn parse(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_default()
    }
}

/// Each resource's task holds a read lock until its first reconcile has ended.
pub struct FirstReconciles(Arc<RwLock<()>>);

impl FirstReconciles {
    /// Returns once every resource that existed at startup has been reconciled.
    pub async fn finished(self) {
        drop(self.0.write().await);
    }
}

impl Summary for Stored {
    fn new(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        let annotations = object.metadata.annotations.as_mut();
        annotations.map(|annotations| annotations.remove("kubectl.kubernetes.io/last-applied-configuration"));
        let has_new_spec = object.data["status"]["observedGeneration"].as_i64() != object.metadata.generation;
        Self { text: json!(object).to_string().into(), has_new_spec }
    }
}

/// Starts the controller, and returns once its resources have been listed.
pub async fn drive<K, C>(runtime: &Arc<Runtime>, controller: Arc<C>) -> FirstReconciles
where
    K: Resource<DynamicType = ()> + DeserializeOwned + Send + Sync + 'static,
    C: Controller<K>,
{
    let task_runtime = runtime.clone();
    let first_reconciles = FirstReconciles(Arc::default());
    let lock = first_reconciles.0.clone();
    let spawn_task = move |resources: &Arc<Cache<Stored>>, key: Key, uid: String| {
        let (runtime, resources) = (task_runtime.clone(), resources.clone());
        let task =
            Box::new(Task { arrival: resources.arrival(&key), runtime, resources, key, uid, trigger: Arc::default() });
        tokio::spawn(task.run::<K, C>(controller.clone(), lock.clone().try_read_owned().ok()));
    };
    let config = watcher::Config { label_selector: runtime.assignment.shard.clone(), ..Default::default() };
    Cache::start(runtime, ApiResource::erase::<K>(&()), config, spawn_task).await;
    first_reconciles
}

/// The task that reconciles one resource, until the resource leaves the cache.
struct Task {
    runtime: Arc<Runtime>,
    resources: Arc<Cache<Stored>>,
    key: Key,
    uid: String,
    /// The version at which the resource entered the cache. If it leaves and returns, a new task takes over.
    arrival: Option<u64>,
    trigger: Arc<Trigger>,
}

struct Finished {
    outcome: Outcome,
    needs_retry: bool,
    next: Requeue,
    /// None leaves the resource's metrics unchanged.
    samples: Option<Vec<Sample>>,
}

impl Task {
    async fn run<K: DeserializeOwned + Send + Sync, C: Controller<K>>(
        self: Box<Self>,
        controller: Arc<C>,
        mut first_reconciles: Option<OwnedRwLockReadGuard<()>>,
    ) {
        let mut metrics = self.runtime.metrics.resource(&self.resources.resource.kind);
        let mut backoff = None;
        let mut throttle_clock = Instant::now();
        let (mut memory, mut published_at) = (C::Memory::default(), None);
        // This is held between reconciles, because dropping it ends the subscriptions that wake the task.
        let mut _subscriptions = None;
        let has_new_spec = self.resources.get(&self.key).is_some_and(|stored| stored.has_new_spec);
        let mut urgency = if has_new_spec { Urgency::Urgent } else { Urgency::Routine };
        // Subscribe now, so that a change to the resource lets its first reconcile skip the routine queue.
        _subscriptions.replace(self.new_context(Permit::default()).subscriptions);
        let queue = self.runtime.concurrency.queue_of(&self.key.0);
        loop {
            let permit =
                Box::pin(metrics.waiting(self.runtime.concurrency.acquire(&queue, urgency, &self.trigger))).await;
            // The future is boxed, so that an idle or queued task doesn't hold the memory that a reconcile needs.
            let reconciling = Box::pin(async {
                // The operator's shutdown waits for every reconcile that holds this lock.
                let running = self.runtime.running.read().await;
                self.trigger.clear();
                let mut ctx = self.new_context(permit);
                let stored = self.resources.get_instance(&self.key, &self.uid, self.arrival)?;
                let (started, (namespace, resource)) = (Instant::now(), &self.key);
                let span = tracing::info_span!("reconcile", kind = self.resources.resource.kind, namespace, resource);
                let mut finished = reconcile_once(&*controller, stored, &mut ctx, &mut memory, &mut published_at)
                    .instrument(span)
                    .await;
                metrics.finished(finished.outcome, started.elapsed());
                if let Some(samples) = finished.samples.take() {
                    metrics.set_samples([namespace, resource, &self.uid], samples);
                }
                drop((running, first_reconciles.take()));
                let has_written = ctx.has_written;
                _subscriptions = Some(ctx.end());

                if has_written {
                    throttle_clock = throttle_clock.max(Instant::now()) + WRITING_INTERVAL;
                    if throttle_clock > Instant::now() + WRITING_BURST {
                        sleep_until(throttle_clock - WRITING_BURST).await;
                    }
                }
                backoff = finished
                    .needs_retry
                    .then(|| backoff.take().unwrap_or_else(|| Box::new(Backoff::up_to(MAX_BACKOFF))));
                if let Some(backoff) = &mut backoff {
                    set_earliest(&mut finished.next.within, backoff.next_delay());
                }
                Some(self.runtime.assignment.polls.timer(namespace, finished.next))
            });
            let Some(timer) = reconciling.await else { return };
            urgency = tokio::select! {
                biased;
                urgency = self.trigger.notified() => urgency,
                urgency = timer => urgency,
            };
        }
    }

    fn new_context(&self, permit: Permit) -> ReconcileContext {
        let resource = &self.resources.resource;
        let (namespace, name) = &self.key;
        let reference = OwnerReference {
            api_version: resource.api_version.clone(),
            kind: resource.kind.clone(),
            name: name.clone(),
            uid: self.uid.clone(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        };
        let mut ctx = ReconcileContext {
            runtime: self.runtime.clone(),
            resources: self.resources.clone(),
            stored: None,
            owner: Owner { reference, namespace: namespace.clone(), shard: None, shared_by: None },
            resource_version: None,
            suspended_by: None,
            subscriptions: Subscriptions::new(self.runtime.topics.clone(), self.trigger.clone()),
            has_written: false,
            permit,
        };
        ctx.subscribe(&resource.kind, name);
        ctx
    }
}

async fn reconcile_once<K: DeserializeOwned + Sync, C: Controller<K>>(
    controller: &C,
    stored: Arc<Stored>,
    ctx: &mut ReconcileContext,
    memory: &mut C::Memory,
    published_at: &mut Option<Instant>,
) -> Finished {
    let (mut object, is_routine_reconcile) = (stored.parse(), ctx.permit.is_routine());
    ctx.stored = Some(stored);
    let previous = serde_path_to_error::deserialize::<_, Option<Status<C::Details>>>(object["status"].take());
    let metadata: ObjectMeta = serde_json::from_value(object["metadata"].clone()).unwrap_or_default();
    let is_deleted = metadata.deletion_timestamp.is_some();
    let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
    let has_finalizer = finalizers.iter().any(|name| Some(name.as_str()) == C::FINALIZER);
    let skipped =
        |needs_retry| Finished { outcome: Outcome::Skipped, needs_retry, next: Requeue::default(), samples: None };
    if is_deleted && !has_finalizer {
        // Garbage collection does the rest, and the operator must not recreate what it removes.
        *memory = Default::default();
        return skipped(false);
    }
    if !is_deleted && let Err(error) = &previous {
        // A status holds decisions, such as which release a tenant runs, so an unreadable one must not count as empty.
        let message = format!(
            "The operator changes nothing, because it can't read the status: {error}. Install the operator \
             version that wrote the status"
        );
        ctx.event("Warning", "UnreadableStatus", &message).await;
        return Finished { outcome: Outcome::Failed, ..skipped(false) };
    }
    let previous = previous.ok().flatten().unwrap_or_default();
    ctx.resource_version.clone_from(&metadata.resource_version);
    ctx.owner.shard = metadata.labels.as_ref().and_then(|labels| labels.get(SHARD_LABEL)).cloned();
    let mut report = Report::new(&previous, metadata.generation, Timestamp::now());
    let resource = serde_path_to_error::deserialize::<_, K>(object);
    let work = async {
        if is_deleted {
            match &resource {
                Ok(resource) => controller.finalize(resource, ctx, &mut report, memory).await?,
                // Its spec can't be read, and a deletion must not hang.
                Err(error) => {
                    let message = format!(
                        "nothing was cleaned up, because the resource is invalid: {error}. Check for anything that \
                         it left behind, and remove that yourself"
                    );
                    ctx.record_left_behind("CleanupSkipped", &message).await;
                }
            }
            finalizers.retain(|name| Some(name.as_str()) != C::FINALIZER);
            return ctx.edit_own_metadata(json!({"finalizers": finalizers})).await.map(|()| None);
        }
        let resource = resource.map_err(|error| Problem::invalid(error.path(), error.inner()))?;
        if let Some(finalizer) = C::FINALIZER
            && C::ALWAYS_ADDS_FINALIZER
        {
            ctx.add_finalizer(&metadata, finalizer).await?;
        }
        ctx.suspended_by = C::is_suspended(&resource).then_some(C::SUSPENDED_BY);
        controller.reconcile(&resource, ctx, &mut report, memory).await.map(Some)
    };
    let result = match timeout(RECONCILE_TIMEOUT, work).await {
        Ok(Ok(Some(message))) => Ok(message),
        Ok(Ok(None)) => return skipped(false),
        Ok(Err(ReconcileError::Problem(problem))) => Err(problem),
        Ok(Err(ReconcileError::Conflict)) => return skipped(true),
        Err(_) => Err(Problem::new(Reason::RequestFailed, "the reconcile took over 30 s; trying again")),
    };
    C::summarize(&mut report, result.as_ref().err());

    let reason = result.as_ref().err().map(|problem| problem.reason);
    let mut finished = Finished {
        outcome: Outcome::of(reason),
        needs_retry: reason.is_some_and(Reason::needs_retry),
        next: report.next,
        samples: None,
    };
    let status = report.finish(&result, ctx.suspended_by);
    finished.samples = Some(C::samples(&metadata, &status));
    if status == previous {
        return finished;
    }
    // A status that only reports progress may be written later. Clients wait for a new generation or a new reason, so
    // those are written at once. So is a resource's first status, unless its kind opts out.
    let is_progress = reason.is_some_and(Reason::is_progress_report)
        && previous.ready().map_or(!C::IS_FIRST_STATUS_AWAITED, |previous_ready| {
            status.observed_generation == previous.observed_generation
                && status.ready().is_some_and(|ready| ready.reason == previous_ready.reason)
        });
    let pause = published_at.and_then(|time| PROGRESS_INTERVAL.checked_sub(time.elapsed()));
    if is_progress && let Some(pause) = pause {
        set_earliest(&mut finished.next.within, pause);
    } else if is_progress && !is_routine_reconcile && ctx.runtime.concurrency.is_full() {
        // `next.at` queues a routine reconcile, which waits behind urgent work. So fewer steps of progress are written.
        set_earliest(&mut finished.next.at, Timestamp::now());
    } else {
        let is_child = metadata.owner_references.iter().flatten().any(|owner| owner.kind == "ControlPlane");
        *published_at = Some(Instant::now());
        match timeout(RECONCILE_TIMEOUT, publish(ctx, [&previous, &status], reason, is_child)).await {
            Ok(Ok(())) => {}
            Ok(Err(ReconcileError::Problem(problem))) => {
                tracing::warn!("{problem}");
                (finished.outcome, finished.needs_retry) = (Outcome::Failed, true);
            }
            Ok(Err(ReconcileError::Conflict)) | Err(_) => finished.needs_retry = true,
        }
    }
    finished
}

/// Writes the status, and records an Event if the reason of `Ready` has changed. There is no Event when a new resource
/// starts to roll out, or when a child of a ControlPlane finishes rolling out.
async fn publish<Details: Serialize>(
    ctx: &mut ReconcileContext,
    [previous, status]: [&Status<Details>; 2],
    reason: Option<Reason>,
    is_child: bool,
) -> ReconcileResult<()> {
    ctx.write_status(&[], json!(status)).await?;
    let previous_reason = previous.ready().map_or("RollingOut", |ready| &ready.reason);
    let is_expected = is_child && previous_reason == "RollingOut" && reason.is_none();
    if let Some(ready) = status.ready().filter(|ready| ready.reason != previous_reason && !is_expected) {
        let is_routine = reason.is_none_or(Reason::is_routine);
        ctx.event(if is_routine { "Normal" } else { "Warning" }, &ready.reason, &ready.message).await;
    }
    let warnings = status
        .conditions
        .iter()
        .filter(|condition| condition.status == "True" && WARNINGS.contains(&condition.type_.as_str()));
    for warning in warnings {
        let was_reported =
            previous.conditions.iter().any(|old| old.type_ == warning.type_ && old.reason == warning.reason);
        // A resource that isn't ready has an Event for that already, so warnings are recorded only while it is ready.
        if reason.is_none() && !was_reported {
            ctx.event("Warning", &warning.reason, &warning.message).await;
        }
    }
    Ok(())
}
