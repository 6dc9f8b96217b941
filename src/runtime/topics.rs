//! Tracks what each reconcile read, so that a change triggers exactly the resources that depend on it.
//!
//! A *topic* names an object or a group of objects. A reconcile subscribes to the topic before it reads, so it can't
//! miss a change. This replaces kube-rs's mapping functions, which would have to be kept in step with what is read.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

use super::pacing::{Trigger, Urgency};
use crate::util::files::Digests;

/// A change to an object with more readers than this affects many tenants, so it triggers routine reconciles.
const MAX_URGENT_READERS: usize = 32;

/// Names an object, which need not exist, or a group of objects that share a label. It holds `Kind/namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Topic(Arc<str>);

impl Topic {
    /// The name of the topic that changes with any object of the kind in the namespace.
    pub const ANY: &str = "*";

    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        Self(format!("{kind}/{namespace}/{name}").into())
    }
}

struct Entry {
    readers: Vec<Arc<Trigger>>,
    /// Each change assigns a new revision, which is higher than any earlier revision of any entry.
    revision: u64,
    /// The object's resource version after that change, if a watch or the operator's own write reported it.
    version: Option<u64>,
    /// A Secret's or ConfigMap's digests, cached until it changes or has no readers. `Some(None)` means it is absent.
    digests: Option<Option<DigestList>>,
}

/// Each key with the digest of its value. It is a slice, because even the smallest `BTreeMap` has room for eleven.
type DigestList = Box<[(String, [u8; 32])]>;

fn next_revision() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

impl Default for Entry {
    fn default() -> Self {
        Self { readers: Vec::with_capacity(2), revision: next_revision(), version: None, digests: None }
    }
}

impl Entry {
    fn change(&mut self, urgency: Urgency, version: Option<u64>) {
        // The watch also delivers the operator's own write, whose digests `Topics::wrote` has cached already.
        let is_own_write = version.is_some() && version == self.version;
        (self.revision, self.version) = (next_revision(), version);
        if !is_own_write {
            self.digests = None;
        }
        self.readers.iter().for_each(|reader| reader.notify(urgency));
    }
}

#[derive(Default)]
pub struct Topics(Mutex<HashMap<Topic, Entry>>);

impl Topics {
    pub fn changed(&self, topic: &Topic, urgency: Urgency, version: Option<u64>) {
        if let Some(entry) = self.0.lock().get_mut(topic) {
            entry.change(if entry.readers.len() > MAX_URGENT_READERS { Urgency::Routine } else { urgency }, version);
        }
    }

    /// Triggers every reader of the kind, after a watch has missed changes.
    pub fn all_changed(&self, kind: &str) {
        let mut entries = self.0.lock();
        entries
            .iter_mut()
            .filter(|(topic, _)| topic.0.split('/').next() == Some(kind))
            .for_each(|(_, entry)| entry.change(Urgency::Routine, None));
    }

    /// Returns the highest revision of these topics, ignoring those whose object is at one of `own_versions`.
    pub fn revision(&self, topics: &[Topic], own_versions: &[u64]) -> u64 {
        let entries = self.0.lock();
        let revision = |topic| match entries.get(topic) {
            Some(Entry { version: Some(version), .. }) if own_versions.contains(version) => 0,
            entry => entry.map_or_else(next_revision, |entry| entry.revision),
        };
        topics.iter().map(revision).max().unwrap_or(0)
    }

    /// Caches the digests of what the operator wrote, unless the object has changed again since `revision`.
    pub fn wrote(&self, topic: &Topic, revision: u64, version: u64, digests: Digests) {
        let is_latest = |entry: &&mut Entry| entry.revision == revision || entry.version == Some(version);
        if let Some(entry) = self.0.lock().get_mut(topic).filter(is_latest) {
            entry.version = Some(version);
            entry.digests = Some(Some(DigestList::from_iter(digests)));
        }
    }

    /// Returns the cached digests, or else calls `read` and caches its result.
    pub async fn digests<E>(
        &self,
        topic: &Topic,
        read: impl Future<Output = Result<Option<Digests>, E>>,
    ) -> Result<Option<Digests>, E> {
        let revision = match self.0.lock().get(topic) {
            Some(Entry { digests: Some(cached), .. }) => return Ok(cached.clone().map(Digests::from_iter)),
            entry => entry.map(|entry| entry.revision),
        };
        let digests = read.await?;
        // If the object changed during the read, the result may be stale, so it isn't cached.
        if let Some(entry) = self.0.lock().get_mut(topic).filter(|entry| Some(entry.revision) == revision) {
            entry.digests = Some(digests.clone().map(DigestList::from_iter));
        }
        Ok(digests)
    }
}

/// The topics that one reconcile read. Dropping this ends the subscriptions.
pub struct Subscriptions {
    topics: Arc<Topics>,
    pub(super) reader: Arc<Trigger>,
    read: Vec<Topic>,
}

impl Subscriptions {
    pub fn new(topics: Arc<Topics>, reader: Arc<Trigger>) -> Self {
        Self { topics, reader, read: Vec::new() }
    }

    pub fn add(&mut self, topic: Topic) {
        if !self.read.contains(&topic) {
            self.topics.0.lock().entry(topic.clone()).or_default().readers.push(self.reader.clone());
            self.read.push(topic);
        }
    }

    pub fn shrink(&mut self) {
        self.read.shrink_to_fit();
    }
}

impl Drop for Subscriptions {
    fn drop(&mut self) {
        let mut entries = self.topics.0.lock();
        for topic in &self.read {
            let Some(entry) = entries.get_mut(topic) else { continue };
            if let Some(index) = entry.readers.iter().position(|reader| Arc::ptr_eq(reader, &self.reader)) {
                entry.readers.swap_remove(index);
            }
            if entry.readers.is_empty() {
                entries.remove(topic);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use futures::FutureExt;

    use super::*;

    fn subscribe(topics: &Arc<Topics>, reader: &Arc<Trigger>, name: &str) -> Subscriptions {
        let mut subscriptions = Subscriptions::new(topics.clone(), reader.clone());
        subscriptions.add(Topic::new("Secret", "a", name));
        subscriptions
    }

    #[test]
    fn a_change_triggers_the_resources_whose_last_reconcile_read_it() {
        let (topics, reader) = (Arc::default(), Arc::default());
        let first = [subscribe(&topics, &reader, "old"), subscribe(&topics, &reader, "kept")];
        let second = subscribe(&topics, &reader, "kept");
        drop(first);
        for (namespace, name, wakes) in [("a", "old", false), ("b", "kept", false), ("a", "kept", true)] {
            topics.changed(&Topic::new("Secret", namespace, name), Urgency::Urgent, None);
            assert_eq!(reader.clear(), wakes, "{namespace}/{name}");
        }
        drop(second);
        assert!(topics.0.lock().is_empty());
    }

    #[test]
    fn the_watch_event_of_an_own_write_is_no_change_but_any_other_is() {
        let (topics, topic) = (Arc::<Topics>::default(), Topic::new("Secret", "a", "x"));
        let _subscriptions = subscribe(&topics, &Arc::default(), "x");
        let read_at = topics.revision(from_ref(&topic), &[]);
        let has_changed = || topics.revision(from_ref(&topic), &[7]) > read_at;
        for (version, expected) in [(6, true), (7, false), (8, true), (7, false)] {
            topics.changed(&topic, Urgency::Urgent, Some(version));
            assert_eq!(has_changed(), expected, "{version}");
        }
        topics.all_changed("Secret");
        assert!(has_changed());
    }

    #[test]
    fn the_digests_of_a_write_stay_cached_until_another_change_in_any_order_of_events() {
        let topic = Topic::new("Secret", "a", "x");
        for (before_the_answer, after_it, is_remembered) in [
            (&[][..], &[][..], true),
            (&[], &[Some(7)], true),
            (&[Some(7)], &[], true),
            (&[Some(7), Some(8)], &[], false),
            (&[Some(7)], &[Some(8)], false),
            (&[None], &[], false),
            (&[], &[None], false),
        ] {
            let topics = Arc::<Topics>::default();
            let _subscriptions = subscribe(&topics, &Arc::default(), "x");
            let announce = |versions: &[Option<u64>]| {
                versions.iter().for_each(|version| topics.changed(&topic, Urgency::Urgent, *version))
            };
            let revision = topics.revision(from_ref(&topic), &[]);
            announce(before_the_answer);
            topics.wrote(&topic, revision, 7, Digests::new());
            announce(after_it);
            let cached = topics.digests(&topic, async { Err(()) }).now_or_never().unwrap();
            assert_eq!(cached.is_ok(), is_remembered, "{before_the_answer:?} {after_it:?}");
        }
    }

    #[test]
    fn digests_that_changed_while_being_read_are_not_remembered() {
        let (topics, topic) = (Arc::<Topics>::default(), Topic::new("Secret", "a", "x"));
        let _subscriptions = subscribe(&topics, &Arc::default(), "x");
        let read = |byte, changes| {
            let reading = async {
                if changes {
                    topics.changed(&topic, Urgency::Urgent, None);
                }
                Ok::<_, ()>(Some(Digests::from([("key".into(), [byte; 32])])))
            };
            topics.digests(&topic, reading).now_or_never().unwrap().unwrap().unwrap()["key"][0]
        };
        assert_eq!([read(1, true), read(2, false), read(3, false)], [1, 2, 2]);
        topics.all_changed("Secret");
        assert_eq!(read(4, false), 4);
    }
}
