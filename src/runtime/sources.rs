//! Watches the *sources*, which are Secrets and ConfigMaps, and triggers the reconciles that read a changed one.
//! Only metadata is watched, and nothing is cached. The only list is of one item, to get a resource version.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, WatchEvent, WatchParams},
};
use tokio::{sync::SetOnce, time::timeout};

use super::{Backoff, Runtime, pacing::Urgency, topics::Topic, version};
use crate::{render::inputs::SourceKind, util::errors::describe};

/// The API server ends every watch sooner than this, so a longer watch means that the connection is dead.
const WATCH_TIMEOUT: Duration = Duration::from_secs(310);

pub(super) fn resource(kind: SourceKind) -> ApiResource {
    match kind {
        SourceKind::Secret => ApiResource::erase::<Secret>(&()),
        SourceKind::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
    }
}

/// Returns once the watch has started, so that no later change is missed.
pub async fn watch_sources(runtime: &Arc<Runtime>, kind: SourceKind) {
    let resource = resource(kind);
    let started = Arc::new(SetOnce::new());
    let watch = Watch {
        api: runtime.watched(&resource),
        kind: resource.kind,
        runtime: runtime.clone(),
        resource_version: None,
        started: started.clone(),
    };
    tokio::spawn(watch.run());
    started.wait().await;
}

struct Watch {
    runtime: Arc<Runtime>,
    api: Api<DynamicObject>,
    kind: String,
    resource_version: Option<String>,
    started: Arc<SetOnce<()>>,
}

impl Watch {
    async fn run(mut self) {
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        loop {
            match timeout(WATCH_TIMEOUT, self.follow()).await.unwrap_or(Ok(())) {
                Ok(()) => backoff.reset(),
                // The resource version was compacted, or is in the future because the host cluster was restored.
                Err(kube::Error::Api(status)) if [410, 504].contains(&status.code) => self.resource_version = None,
                Err(error) => self.runtime.metrics.watch_failed(&self.kind, &describe(&error)),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    async fn follow(&mut self) -> Result<(), kube::Error> {
        if self.resource_version.is_none() {
            self.resource_version =
                self.api.list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version;
            self.runtime.topics.all_changed(&self.kind);
        }
        let resource_version = self.resource_version.clone().unwrap_or_default();
        let mut events = pin!(self.api.watch_metadata(&WatchParams::default(), &resource_version).await?);
        self.started.set(()).ok();
        while let Some(event) = events.try_next().await? {
            self.resource_version = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) | WatchEvent::Deleted(object) => {
                    let topic = Topic::new(&self.kind, &object.namespace().unwrap_or_default(), &object.name_any());
                    self.runtime.topics.changed(&topic, Urgency::Urgent, version(&object));
                    object.resource_version()
                }
                WatchEvent::Bookmark(bookmark) => Some(bookmark.metadata.resource_version),
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            };
        }
        Ok(())
    }
}
