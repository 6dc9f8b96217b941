//! Writes cluster-scoped objects that depend on many resources, with one write per object for a batch of changes.
//! For example, a Node's labels and taints depend on all NodeUnits, so no single reconcile can write them.

use std::{sync::Arc, time::Duration};

use kube::api::{Patch, PatchParams};
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Backoff, Cache, ReconcileError, ReconcileResult, Runtime, Summary,
    context::requests_in,
    pacing::Urgency,
    topics::{Subscriptions, Topic},
};
use crate::api::problem::{Problem, Reason};

/// Changes this close together, such as those of one `kubectl apply`, form one batch.
const DEBOUNCE: Duration = Duration::from_millis(500);
const MAX_BATCH_DELAY: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct BatchWriter {
    runtime: Arc<Runtime>,
    subscriptions: Subscriptions,
    backoff: Backoff,
}

impl BatchWriter {
    /// Any change to an object of these kinds starts another batch.
    pub fn new(runtime: &Arc<Runtime>, kinds: &[&str]) -> Self {
        let mut subscriptions = Subscriptions::new(runtime.topics.clone(), Arc::default());
        kinds.iter().for_each(|kind| subscriptions.add(Topic::new(kind, "", Topic::ANY)));
        Self { runtime: runtime.clone(), subscriptions, backoff: Backoff::up_to(Duration::from_secs(30)) }
    }

    pub fn all<T: Summary>(&self, cache: &Cache<T>) -> Vec<Arc<T>> {
        cache.all("")
    }

    pub async fn patch<T: Summary>(&self, cache: &Cache<T>, name: &str, fields: Value) -> ReconcileResult<()> {
        let _running = self.runtime.running.read().await;
        let object = format!("{} {name:?}", cache.resource.kind);
        let options = PatchParams { field_manager: Some("matryoshka-sites".into()), ..Default::default() };
        let request = requests_in("", &cache.resource).patch(name, &options, &Patch::Merge(fields));
        self.runtime.metrics.wrote(&cache.resource.kind, "patch");
        let exchange = async { self.runtime.client.request(request.map_err(kube::Error::BuildRequest)?).await };
        let answer = timeout(REQUEST_TIMEOUT, exchange).await;
        let answer = answer.map_err(|_| Problem::new(Reason::RequestFailed, format!("patching {object} timed out")))?;
        cache.written(answer.map_err(|error| ReconcileError::of_request("patch", &object, error))?);
        Ok(())
    }

    /// Triggers a reconcile of the resource.
    pub fn wake(&self, kind: &str, name: &str) {
        self.runtime.topics.changed(&Topic::new(kind, "", name), Urgency::Urgent, None);
    }

    /// Waits for a change, and then for the changes to pause. With `needs_retry`, a backoff also ends the first wait.
    pub async fn next_batch(&mut self, needs_retry: bool) {
        let changed = || self.subscriptions.reader.notified();
        if needs_retry {
            timeout(self.backoff.next_delay(), changed()).await.ok();
        } else {
            self.backoff.reset();
            changed().await;
        }
        let deadline = Instant::now() + MAX_BATCH_DELAY;
        while Instant::now() < deadline && timeout_at(deadline.min(Instant::now() + DEBOUNCE), changed()).await.is_ok()
        {
        }
    }
}
