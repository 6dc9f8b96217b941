//! An in-memory cache of a watched kind, which stores only the part of each object that its readers need.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject},
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::{Backoff, Runtime, pacing::Urgency, topics::Topic, version};
use crate::util::errors::describe;

/// Pages are small, because each is held as parsed JSON, which takes the most memory.
const PAGE_SIZE: u32 = 8;

/// The part of an object that a cache stores.
pub trait Summary: Send + Sync + 'static {
    /// This can't fail, so that one malformed object never stops a watch.
    fn new(object: DynamicObject) -> Self;

    /// Returns the name of the object's group, if readers look it up together with others and not by its own name.
    fn group(&self) -> Option<&str> {
        None
    }

    /// Returns false for a change that no reader cares about, such as a heartbeat.
    fn has_changed_since(&self, _earlier: &Self) -> bool {
        true
    }
}

struct Entry<T> {
    uid: String,
    version: u64,
    /// The version at which the object entered the cache. An object can leave a selector and return with the same UID.
    arrival: u64,
    /// Whether readers have been told of this version. It is false for a write's response, until the watch delivers it.
    is_announced: bool,
    summary: Arc<T>,
}

impl<T: Summary> Entry<T> {
    fn new(object: DynamicObject) -> Self {
        let version = version(&object).unwrap_or_default();
        Self {
            uid: object.uid().unwrap_or_default(),
            version,
            arrival: version,
            is_announced: false,
            summary: Arc::new(T::new(object)),
        }
    }

    fn is_newer_than(&self, other: &Self) -> bool {
        self.uid == other.uid && self.version > other.version
    }
}

/// An object's namespace and name.
pub type Key = (String, String);

fn key(object: &DynamicObject) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

pub struct Cache<T> {
    pub(super) resource: ApiResource,
    runtime: Arc<Runtime>,
    entries: Mutex<BTreeMap<Key, Entry<T>>>,
    /// An index of namespace, group and name, so that reading a group doesn't scan the whole namespace.
    groups: Mutex<BTreeSet<[Box<str>; 3]>>,
    listed: SetOnce<()>,
    installed: SetOnce<()>,
}

impl<T: Summary> Cache<T> {
    /// Watches the objects that carry `label`, and returns once they are listed.
    pub async fn labelled(runtime: &Arc<Runtime>, resource: ApiResource, label: &str) -> Arc<Self> {
        Self::start(runtime, resource, watcher::Config::default().labels(label), |_, _, _| ()).await
    }

    /// Watches every object of the kind.
    pub async fn whole(runtime: &Arc<Runtime>, resource: ApiResource) -> Arc<Self> {
        Self::start(runtime, resource, watcher::Config::default(), |_, _, _| ()).await
    }

    /// Watches a cluster-scoped kind, even if the operator serves only one namespace.
    pub async fn cluster_scoped(runtime: &Arc<Runtime>, resource: ApiResource) -> Arc<Self> {
        let api = Api::all_with(runtime.client.clone(), &resource);
        Self::empty(runtime, resource).watch_until_listed(api, watcher::Config::default(), |_, _, _| ()).await
    }

    /// Watches the objects that carry `label` in one namespace, which the operator need not serve.
    pub async fn in_namespace(
        runtime: &Arc<Runtime>,
        resource: ApiResource,
        namespace: &str,
        label: &str,
    ) -> Arc<Self> {
        let api = Api::namespaced_with(runtime.client.clone(), namespace, &resource);
        Self::empty(runtime, resource)
            .watch_until_listed(api, watcher::Config::default().labels(label), |_, _, _| ())
            .await
    }

    /// `arrived` is called with the key and UID of each new object. A kind whose CRD isn't installed counts as empty
    /// until the CRD appears.
    pub(super) async fn start(
        runtime: &Arc<Runtime>,
        resource: ApiResource,
        config: watcher::Config,
        arrived: impl Fn(&Arc<Self>, Key, String) + Send + 'static,
    ) -> Arc<Self> {
        let api = runtime.watched(&resource);
        Self::empty(runtime, resource).watch_until_listed(api, config, arrived).await
    }

    async fn watch_until_listed(
        self: Arc<Self>,
        api: Api<DynamicObject>,
        config: watcher::Config,
        arrived: impl Fn(&Arc<Self>, Key, String) + Send + 'static,
    ) -> Arc<Self> {
        tokio::spawn(self.clone().follow(api, config.page_size(PAGE_SIZE), arrived));
        self.listed.wait().await;
        self
    }

    /// Returns a cache that watches nothing, for a kind that is disabled.
    pub fn empty(runtime: &Arc<Runtime>, resource: ApiResource) -> Arc<Self> {
        let (entries, groups, listed, installed) = Default::default();
        Arc::new(Self { resource, runtime: runtime.clone(), entries, groups, listed, installed })
    }

    /// Returns once the kind's CRD is installed.
    pub async fn installed(&self) {
        self.installed.wait().await;
    }

    pub fn is_installed(&self) -> bool {
        self.installed.initialized()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.entries.lock().get(key).map(|entry| entry.summary.clone())
    }

    /// Returns the objects of all namespaces, for a background task.
    pub fn everything(&self) -> Vec<(Key, Arc<T>)> {
        self.entries.lock().iter().map(|(key, entry)| (key.clone(), entry.summary.clone())).collect()
    }

    /// Starts a routine reconcile of the resource, for a cause that no watch can show.
    pub fn trigger(&self, (namespace, name): &Key) {
        self.runtime.topics.changed(&Topic::new(&self.resource.kind, namespace, name), Urgency::Routine, None);
    }

    pub(super) fn arrival(&self, key: &Key) -> Option<u64> {
        self.entries.lock().get(key).map(|entry| entry.arrival)
    }

    /// Returns the object, unless it has since been recreated, or has left the cache and returned.
    pub(super) fn get_instance(&self, key: &Key, uid: &str, arrival: Option<u64>) -> Option<Arc<T>> {
        let is_same = |entry: &&Entry<T>| entry.uid == uid && Some(entry.arrival) == arrival;
        self.entries.lock().get(key).filter(is_same).map(|entry| entry.summary.clone())
    }

    /// Returns the namespace's objects, sorted by name. The namespace of a cluster-scoped kind is empty.
    pub(super) fn all(&self, namespace: &str) -> Vec<Arc<T>> {
        let entries = self.entries.lock();
        let in_namespace = entries.range((namespace.into(), String::new())..).take_while(|(key, _)| key.0 == namespace);
        in_namespace.map(|(_, entry)| entry.summary.clone()).collect()
    }

    pub(super) fn group(&self, namespace: &str, group: &str) -> Vec<Arc<T>> {
        let entries = self.entries.lock();
        let groups = self.groups.lock();
        let first = [namespace, group, ""].map(Box::from);
        let members = groups.range(first.clone()..).take_while(|entry| entry[..2] == first[..2]);
        members
            .filter_map(|[_, _, name]| Some(entries.get(&(namespace.into(), name.to_string()))?.summary.clone()))
            .collect()
    }

    /// Stores the response to a write, so that the next reconcile doesn't act on an older copy. This never adds an
    /// entry, because the watch may have seen the object's deletion since.
    pub fn written(&self, object: DynamicObject) -> Arc<T> {
        let (key, new) = (key(&object), Entry::<T>::new(object));
        let summary = new.summary.clone();
        if let Some(old) = self.entries.lock().get_mut(&key).filter(|old| new.is_newer_than(old)) {
            self.update_group_index(&key, Some(old), Some(&new));
            *old = Entry { arrival: old.arrival, ..new };
        }
        summary
    }

    async fn follow(
        self: Arc<Self>,
        api: Api<DynamicObject>,
        config: watcher::Config,
        arrived: impl Fn(&Arc<Self>, Key, String),
    ) {
        let mut events = pin!(watcher::watcher(api, config));
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        // The cached objects that the current list hasn't returned yet. Those left at its end have been deleted.
        let mut unconfirmed = HashSet::new();
        let mut is_installed = true;
        while let Some(event) = events.next().await {
            let (object, is_listed) = match event {
                Ok(Event::Init) => {
                    unconfirmed = self.entries.lock().keys().cloned().collect();
                    continue;
                }
                Ok(Event::InitApply(object)) => (object, true),
                Ok(Event::Apply(object)) => (object, false),
                Ok(Event::Delete(object)) => {
                    self.remove(&key(&object));
                    continue;
                }
                Ok(Event::InitDone) => {
                    std::mem::take(&mut unconfirmed).iter().for_each(|key| self.remove(key));
                    tracing::info!(kind = self.resource.kind, "watching");
                    is_installed = true;
                    self.installed.set(()).ok();
                    self.listed.set(()).ok();
                    backoff.reset();
                    continue;
                }
                Err(error) => {
                    self.report_watch_error(&error, &mut is_installed);
                    tokio::time::sleep(backoff.next_delay()).await;
                    continue;
                }
            };
            let key = key(&object);
            let uid = object.uid().unwrap_or_default();
            let entry = Entry::new(object);
            unconfirmed.remove(&key);
            if self.store(&key, entry, is_listed) {
                arrived(&self, key, uid);
            }
        }
    }

    fn report_watch_error(&self, error: &watcher::Error, is_installed: &mut bool) {
        use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
        let kind = &self.resource.kind;
        match error {
            InitialListFailed(kube::Error::Api(status)) | WatchStartFailed(kube::Error::Api(status))
                if status.code == 404 =>
            {
                if std::mem::take(is_installed) {
                    tracing::info!(kind, "not installed; its controller starts when its CRD appears");
                }
                self.listed.set(()).ok();
            }
            WatchError(status) if status.code == 410 => tracing::debug!(kind, "the watch expired"),
            _ => self.runtime.metrics.watch_failed(kind, &describe(error)),
        }
    }

    /// Returns true for a new object. An object from a list replaces even a higher cached version, because versions
    /// fall when the host cluster is restored.
    fn store(&self, key: &Key, entry: Entry<T>, is_listed: bool) -> bool {
        let mut entries = self.entries.lock();
        let old = entries.get(key);
        let is_new = old.is_none_or(|old| old.uid != entry.uid);
        // A relist returns unchanged objects too, and those must wake no reader that already knows their version.
        let has_changed = |old: &Entry<T>| {
            !(is_listed && old.version == entry.version && old.is_announced)
                && entry.summary.has_changed_since(&old.summary)
        };
        // Woken readers wait for the lock, so they see the new entry. A cache has no readers before its first list.
        if (is_new || old.is_some_and(has_changed)) && self.listed.initialized() {
            let urgency = if is_listed { Urgency::Routine } else { Urgency::Urgent };
            old.into_iter().chain([&entry]).for_each(|entry| self.announce(key, entry, urgency));
        }
        if is_listed || !old.is_some_and(|old| old.is_newer_than(&entry)) {
            self.update_group_index(key, old, Some(&entry));
            let arrival = match old {
                Some(old) if !is_new => old.arrival,
                _ => entry.arrival,
            };
            entries.insert(key.clone(), Entry { is_announced: true, arrival, ..entry });
        }
        is_new
    }

    fn remove(&self, key: &Key) {
        if let Some(entry) = self.entries.lock().remove(key) {
            self.update_group_index(key, Some(&entry), None);
            self.announce(key, &entry, Urgency::Urgent);
        }
    }

    fn update_group_index(&self, (namespace, name): &Key, old: Option<&Entry<T>>, new: Option<&Entry<T>>) {
        let index_key = |entry: Option<&Entry<T>>| Some([namespace, entry?.summary.group()?, name].map(Box::from));
        let mut groups = self.groups.lock();
        index_key(old).map(|key| groups.remove(&key));
        groups.extend(index_key(new));
    }

    fn announce(&self, (namespace, name): &Key, entry: &Entry<T>, urgency: Urgency) {
        for name in [entry.summary.group().unwrap_or(name), Topic::ANY] {
            self.runtime.topics.changed(&Topic::new(&self.resource.kind, namespace, name), urgency, None);
        }
    }
}
