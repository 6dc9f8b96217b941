//! The context through which a controller reads and writes for one resource, inside that resource's namespace.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, Event, Secret};
use kube::{
    Api, Resource,
    api::{ApiResource, DynamicObject, ListParams, ObjectList},
    core::Request,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Notify;

use super::{
    Cache, ReconcileError, ReconcileResult, Runtime, Summary,
    driver::Stored,
    ownership::Owner,
    pacing::Permit,
    sources,
    topics::{Subscriptions, Topic},
};
use crate::{
    render::inputs::{Inputs, Source, SourceKind},
    util::files::{self, Files},
};

pub struct ReconcileContext {
    pub(super) runtime: Arc<Runtime>,
    /// The cache of the resource's own kind.
    pub(super) resources: Arc<Cache<Stored>>,
    pub(super) stored: Option<Arc<Stored>>,
    pub(super) owner: Owner,
    pub(super) resource_version: Option<String>,
    /// The field that suspends the resource, if one does.
    pub suspended_by: Option<&'static str>,
    pub(super) subscriptions: Subscriptions,
    pub(super) has_written: bool,
    /// The permit to run, which limits the number of concurrent reconciles.
    pub(super) permit: Permit,
}

/// A read subscribes to the object, even to a missing one, so that a change triggers another reconcile.
impl ReconcileContext {
    /// Reads from the cache, and then from the API server, because another owner's object may lack the cache's label.
    pub async fn get<T: Summary>(&mut self, cache: &Cache<T>, name: &str) -> ReconcileResult<Option<Arc<T>>> {
        match self.cached(cache, name) {
            None => Ok(self.read(&cache.resource, name).await?.map(|object| Arc::new(T::new(object)))),
            cached => Ok(cached),
        }
    }

    /// Reads only from the cache. Use this for an object that is usually absent, or is only reported on.
    pub fn cached<T: Summary>(&mut self, cache: &Cache<T>, name: &str) -> Option<Arc<T>> {
        self.subscribe(&cache.resource.kind, name);
        cache.get(&(self.owner.namespace.clone(), name.into()))
    }

    /// Returns a number that rises when one of these Secrets changes. A change to a resource version in `written`,
    /// which the caller wrote itself, doesn't count.
    pub fn secrets_revision<'a>(&mut self, names: impl Iterator<Item = &'a String>, written: &[u64]) -> u64 {
        let topics: Vec<Topic> = names.map(|name| self.subscribe("Secret", name)).collect();
        self.runtime.topics.revision(&topics, written)
    }

    /// Returns the Lease that this operator holds, as `namespace/name`.
    pub fn operator_lease(&self) -> Option<String> {
        self.runtime.assignment.lease.clone()
    }

    /// Lets another reconcile start. Call this before contacting a tenant, so that a slow tenant delays no other.
    pub fn release_concurrency_permit(&mut self) {
        self.permit = Permit::default();
    }

    /// Subscribes to an object that is read from the API server, and whose kind some cache watches.
    pub fn watch_object(&mut self, kind: &str, name: &str) {
        self.subscribe(kind, name);
    }

    pub fn watch_kind<T: Summary>(&mut self, cache: &Cache<T>) {
        self.subscribe(&cache.resource.kind, Topic::ANY);
    }

    /// Lets a background task trigger another reconcile.
    pub fn notifier(&self) -> Arc<Notify> {
        self.subscriptions.reader.urgent.clone()
    }

    /// Returns the namespace's objects whose [`Summary::group`] is `group`.
    pub fn group<T: Summary>(&mut self, cache: &Cache<T>, group: &str) -> Vec<Arc<T>> {
        self.subscribe(&cache.resource.kind, group);
        cache.group(&self.owner.namespace, group)
    }

    /// Returns every object of the kind in the namespace, sorted by name.
    pub fn all<T: Summary>(&mut self, cache: &Cache<T>) -> Vec<Arc<T>> {
        self.watch_kind(cache);
        cache.all(&self.owner.namespace)
    }

    /// Returns every object of a cluster-scoped kind.
    pub fn cluster_scoped<T: Summary>(&mut self, cache: &Cache<T>) -> Vec<Arc<T>> {
        self.subscriptions.add(Topic::new(&cache.resource.kind, "", Topic::ANY));
        cache.all("")
    }

    /// Returns the resource's spec as it is stored, where an unset field differs from a false or an empty one.
    pub fn stored_spec(&self) -> Value {
        self.stored.as_ref().map(|stored| stored.parse()["spec"].take()).unwrap_or_default()
    }

    /// Calls `visit` for each matching object. It lists from the API server page by page, and doesn't subscribe.
    pub async fn each<T: DeserializeOwned + Clone>(
        &self,
        resource: &ApiResource,
        mut selection: ListParams,
        mut visit: impl FnMut(T),
    ) -> ReconcileResult<()> {
        selection.limit = Some(100);
        loop {
            let page = self.send::<ObjectList<T>>(self.requests(resource).list(&selection)).await;
            let page = page.map_err(|error| ReconcileError::of_request("list", &resource.plural, error))?;
            page.items.into_iter().for_each(&mut visit);
            selection.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if selection.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Always reads from the API server, so that key material is neither stale nor kept in memory.
    pub async fn secret(&mut self, name: &str) -> ReconcileResult<Option<Secret>> {
        self.subscribe("Secret", name);
        self.read(&sources::resource(SourceKind::Secret), name).await
    }

    pub async fn config_map(&mut self, name: &str) -> ReconcileResult<Option<ConfigMap>> {
        self.subscribe("ConfigMap", name);
        self.read(&sources::resource(SourceKind::ConfigMap), name).await
    }

    /// Returns the contents of these Secrets and ConfigMaps, and leaves out those that don't exist.
    pub async fn files(&mut self, sources: BTreeSet<Source>) -> ReconcileResult<Inputs<Vec<u8>>> {
        let mut inputs = Inputs(Default::default());
        for source in sources {
            self.subscribe(&sources::resource(source.kind).kind, source.name());
            inputs.0.extend(self.read_files(&source).await?.map(|files| (source, files)));
        }
        Ok(inputs)
    }

    /// Like [`Self::files`], but returns a digest of each value. Digests are cached until the object changes.
    pub async fn digests(&mut self, sources: BTreeSet<Source>) -> ReconcileResult<Inputs<[u8; 32]>> {
        let mut inputs = Inputs(Default::default());
        for source in sources {
            let topic = self.subscribe(&sources::resource(source.kind).kind, source.name());
            let read = async { Ok::<_, ReconcileError>(self.read_files(&source).await?.as_ref().map(files::digests)) };
            inputs.0.extend(self.runtime.topics.digests(&topic, read).await?.map(|digests| (source, digests)));
        }
        Ok(inputs)
    }

    /// Returns the newest Warning Event about an object. This doesn't subscribe, because Events aren't watched.
    pub async fn last_warning(&self, uid: &str) -> ReconcileResult<Option<String>> {
        let events = Api::<Event>::namespaced(self.runtime.client.clone(), &self.owner.namespace);
        let selection = ListParams::default().fields(&format!("type=Warning,involvedObject.uid={uid}")).limit(50);
        let warnings =
            events.list(&selection).await.map_err(|error| ReconcileError::of_request("list", "events", error))?;
        Ok(warnings.into_iter().max_by_key(|event| event.last_timestamp.clone()).and_then(|event| event.message))
    }

    pub(super) fn end(mut self) -> Subscriptions {
        self.subscriptions.shrink();
        self.subscriptions
    }

    pub(super) fn subscribe(&mut self, kind: &str, name: &str) -> Topic {
        let topic = Topic::new(kind, &self.owner.namespace, name);
        self.subscriptions.add(topic.clone());
        topic
    }

    async fn read_files(&self, source: &Source) -> ReconcileResult<Option<Files>> {
        let (resource, name) = (sources::resource(source.kind), source.name());
        Ok(match source.kind {
            SourceKind::Secret => self.read::<Secret>(&resource, name).await?.map(files::secret_files),
            SourceKind::ConfigMap => self.read::<ConfigMap>(&resource, name).await?.map(files::config_map_files),
        })
    }

    /// Returns the first of these resources that the host cluster serves.
    pub async fn first_served(&self, resources: Vec<ApiResource>) -> ReconcileResult<Option<ApiResource>> {
        for resource in resources {
            match self.runtime.client.list_api_group_resources(&resource.api_version).await {
                Ok(list) if list.resources.iter().any(|served| served.name == resource.plural) => {
                    return Ok(Some(resource));
                }
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                answer => {
                    drop(answer.map_err(|error| ReconcileError::of_request("discover", &resource.api_version, error))?)
                }
            }
        }
        Ok(None)
    }

    /// Reads from the API server, and doesn't subscribe.
    pub async fn read<T: DeserializeOwned>(&self, resource: &ApiResource, name: &str) -> ReconcileResult<Option<T>> {
        self.read_in(&self.owner.namespace, resource, name).await
    }

    pub(super) async fn read_in<T: DeserializeOwned>(
        &self,
        namespace: &str,
        resource: &ApiResource,
        name: &str,
    ) -> ReconcileResult<Option<T>> {
        let request = requests_in(namespace, resource).get(name, &Default::default());
        match self.send(request).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => answer
                .map_err(|error| ReconcileError::of_request("read", &format!("{} {name:?}", resource.kind), error)),
        }
    }

    pub(super) fn requests(&self, resource: &ApiResource) -> Request {
        requests_in(&self.owner.namespace, resource)
    }

    pub(super) async fn send<T: DeserializeOwned>(&self, request: BuiltRequest) -> Result<T, kube::Error> {
        self.runtime.client.request(request.map_err(kube::Error::BuildRequest)?).await
    }
}

/// An empty namespace addresses the whole cluster, as a cluster-scoped resource needs.
pub(super) fn requests_in(namespace: &str, resource: &ApiResource) -> Request {
    Request::new(DynamicObject::url_path(resource, Some(namespace).filter(|name| !name.is_empty())))
}

pub(super) type BuiltRequest = Result<http::Request<Vec<u8>>, kube::core::request::Error>;
