//! For cluster-scoped objects that many resources change together, so that each is written once for all of them.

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

/// Changes this close together, such as those of one `kubectl apply`, make one round.
const QUIET: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const REQUEST_DEADLINE: Duration = Duration::from_secs(30);

pub struct BatchWriter {
    runtime: Arc<Runtime>,
    subscriptions: Subscriptions,
    backoff: Backoff,
}

impl BatchWriter {
    /// Any change to an object of these kinds brings another round.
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
        let answer = timeout(REQUEST_DEADLINE, exchange).await;
        let answer = answer.map_err(|_| Problem::new(Reason::RequestFailed, format!("no answer for {object}")))?;
        cache.written(answer.map_err(|error| ReconcileError::of_request("patch", &object, error))?);
        Ok(())
    }

    /// Brings another pass of the resource.
    pub fn wake(&self, kind: &str, name: &str) {
        self.runtime.topics.changed(&Topic::new(kind, "", name), Urgency::Urgent, None);
    }

    pub async fn next_round(&mut self, needs_retry: bool) {
        let changed = || self.subscriptions.reader.rung();
        if needs_retry {
            timeout(self.backoff.next_delay(), changed()).await.ok();
        } else {
            self.backoff.reset();
            changed().await;
        }
        let latest = Instant::now() + LONGEST_WAIT;
        while Instant::now() < latest && timeout_at(latest.min(Instant::now() + QUIET), changed()).await.is_ok() {}
    }
}
