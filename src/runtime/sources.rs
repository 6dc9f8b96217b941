//! Notices changes to Secrets and ConfigMaps without holding, or even listing, them.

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

/// The server ends a watch before this. One that lasts longer is a dead connection.
const LONGEST_WATCH: Duration = Duration::from_secs(310);

pub(super) fn resource(kind: SourceKind) -> ApiResource {
    match kind {
        SourceKind::Secret => ApiResource::erase::<Secret>(&()),
        SourceKind::ConfigMap => ApiResource::erase::<ConfigMap>(&()),
    }
}

/// Returns once every later change is sure to be seen.
pub async fn watch_sources(runtime: &Arc<Runtime>, kind: SourceKind) {
    let resource = resource(kind);
    let started = Arc::new(SetOnce::new());
    let watch = Watch {
        api: runtime.watched(&resource),
        kind: resource.kind,
        runtime: runtime.clone(),
        position: None,
        started: started.clone(),
    };
    tokio::spawn(watch.run());
    started.wait().await;
}

struct Watch {
    runtime: Arc<Runtime>,
    api: Api<DynamicObject>,
    kind: String,
    position: Option<String>,
    started: Arc<SetOnce<()>>,
}

impl Watch {
    async fn run(mut self) {
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        loop {
            match timeout(LONGEST_WATCH, self.follow()).await.unwrap_or(Ok(())) {
                Ok(()) => backoff.reset(),
                // Our position has been compacted away, or lies in the future of a restored host.
                Err(kube::Error::Api(status)) if [410, 504].contains(&status.code) => self.position = None,
                Err(error) => self.runtime.metrics.watch_failed(&self.kind, &describe(&error)),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    async fn follow(&mut self) -> Result<(), kube::Error> {
        if self.position.is_none() {
            self.position = self.api.list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version;
            self.runtime.topics.all_changed(&self.kind);
        }
        let position = self.position.clone().unwrap_or_default();
        let mut events = pin!(self.api.watch_metadata(&WatchParams::default(), &position).await?);
        self.started.set(()).ok();
        while let Some(event) = events.try_next().await? {
            self.position = match event {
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
