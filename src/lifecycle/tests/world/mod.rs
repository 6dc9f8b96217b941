//! A model of the host and of etcd, for the real state machine to run in. It panics as soon as a safety rule is broken.

mod controller;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::{
    api::{
        matryoshka::Rebuild,
        problem::{Problem, Reason},
        version::Version,
    },
    lifecycle::{
        encryption::{Encryption, PLAIN},
        *,
    },
    testing::observed,
};

/// The managed etcd is store 0, and two shared ones follow.
pub fn datastore(index: usize) -> Datastore {
    if index == 0 {
        Datastore::Managed
    } else {
        Datastore::Shared(StoreName { namespace: "n".into(), name: index.to_string() })
    }
}

fn index(store: &Datastore) -> usize {
    store.shared().map_or(0, |store| store.name.parse().unwrap())
}

pub fn version(minor: u32) -> Version {
    Version::parse(&format!("1.{minor}.0")).unwrap()
}

/// A complete copy of a tenant's data.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    /// The number of the last write in it.
    pub write: u32,
    /// The encryption keys that are needed to read it.
    keys: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Data {
    #[default]
    Empty,
    Complete(Snapshot),
    /// A job has begun to replace it.
    HalfLoaded,
    /// A disaster has struck, and one member may still have the data.
    Lost(Option<Snapshot>),
}

#[derive(Clone, Debug, Default)]
pub struct Store {
    pub data: Data,
    pub is_down: bool,
    marker_revision: i64,
}

#[derive(Clone, Debug)]
pub struct Backup {
    pub name: String,
    /// The data, the keys and the version. None until the backup is complete.
    pub contents: Option<(Snapshot, Vec<String>, Version)>,
    taken_at: Timestamp,
    has_failed: bool,
    pub is_unreadable: bool,
    pub is_deleted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    store: usize,
    pub version: Version,
    is_broken: bool,
}

/// The API server's Deployment and pod. The controllers follow it, and aren't modelled.
#[derive(Clone, Debug, Default)]
pub struct Pods {
    /// The template that the Deployment's controller last saw. None stands for zero replicas.
    observed: Option<Template>,
    observed_generation: u32,
    pub serving: Option<Template>,
}

/// The job that loads data: a pod for a shared etcd, and the Etcd's controller for a managed one.
#[derive(Clone, Debug)]
pub struct Job {
    rebuild: Rebuild,
    store: usize,
    is_move: bool,
    pub has_begun: bool,
    is_terminating: bool,
    result: Option<Progress<Outcome>>,
}

/// Where a reconcile ends early.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    None,
    /// The operator crashes after this many writes.
    Crash(u8),
    /// The record is saved, but the response is lost, so the cache stays behind.
    LostResponse,
}

pub struct World {
    /// The spec, the annotations and the clock.
    pub given: Observed,
    pub has_broken_settings: bool,
    pub record: Record,
    cached_record: Record,
    pub stores: [Store; 3],
    pub backups: Vec<Backup>,
    pub providers: Vec<String>,
    pub job: Option<Job>,
    rebuild: Option<Rebuild>,
    wanted: (u32, Option<Template>),
    pub pods: Pods,
    cached_pods: Pods,
    /// The data that the tenant has a right to: what it last wrote, or what it last asked to restore.
    pub expected_write: u32,
    writes: u32,
    started: BTreeMap<String, String>,
    /// The generation of the spec at which a move last failed.
    move_failed_at: Option<i64>,
    pub last_step: Step,
}

fn waiting<T>(reason: Reason) -> Progress<T> {
    Progress::Waiting(Problem::new(reason, "waiting"))
}

impl World {
    /// Returns a control plane that serves, and that has one good backup, `first`.
    pub fn new(store: usize, is_encrypted: bool) -> Self {
        let mut given = observed();
        given.desired.datastore = datastore(store);
        given.desired.version = version(34);
        let providers: Vec<String> =
            is_encrypted.then_some("key").into_iter().chain([PLAIN]).map(String::from).collect();
        let encryption = is_encrypted.then(|| Encryption { rewritten: providers.clone() });
        let record =
            Record { identity: Some("id".into()), datastore: datastore(store), encryption, ..Record::default() };
        let mut stores: [Store; 3] = Default::default();
        stores[store].data = Data::Complete(Snapshot { write: 0, keys: BTreeSet::new() });
        let mut world = Self {
            given,
            has_broken_settings: false,
            cached_record: record.clone(),
            record,
            stores,
            backups: Vec::new(),
            providers,
            job: None,
            rebuild: None,
            wanted: (0, None),
            pods: Pods::default(),
            cached_pods: Pods::default(),
            expected_write: 0,
            writes: 0,
            started: BTreeMap::new(),
            move_failed_at: None,
            last_step: Step::default(),
        };
        world.run(3);
        world.write();
        world.start_backup("first");
        world.finish_backups();
        world
    }

    /// Lets everything make progress, with no fault, for some rounds.
    pub fn run(&mut self, rounds: usize) {
        for _ in 0..rounds {
            self.refresh_caches();
            self.reconcile(Interruption::None);
            self.observe_deployment();
            self.move_pods();
            self.advance_job();
            self.finish_backups();
        }
    }

    pub fn wait(&mut self, minutes: i64) {
        self.given.now += SignedDuration::from_mins(minutes);
    }

    pub fn edit(&mut self, change: impl FnOnce(&mut Desired)) {
        change(&mut self.given.desired);
        self.given.desired.generation = self.given.desired.generation.map(|generation| generation + 1);
    }

    /// An annotation replaces the earlier value of its own kind.
    pub fn request(&mut self, token: &str, source: Source, action: Action) {
        let is_overwritten = |other: &Request| {
            (other.source, other.action.type_()) == (Source::Annotation, action.type_()) && source == Source::Annotation
        };
        self.given.requests.retain(|other| !is_overwritten(other) && other.token != token);
        self.given.requests.push(Request::new(token, source, action));
    }

    pub fn refresh_caches(&mut self) {
        self.cached_record = self.record.clone();
        self.cached_pods = self.pods.clone();
    }

    pub fn write(&mut self) {
        let Some(Data::Complete(data)) = self.pods.serving.as_ref().map(|pod| &mut self.stores[pod.store].data) else {
            return;
        };
        self.writes += 1;
        (data.write, self.expected_write) = (self.writes, self.writes);
        data.keys.insert(self.providers[0].clone());
    }

    pub fn lose_data(&mut self, has_survivor: bool) {
        let is_managed = self.record.datastore.is_managed();
        let store = &mut self.stores[index(&self.record.datastore)];
        if let Data::Complete(data) = &store.data {
            store.data = Data::Lost(Some(data.clone()).filter(|_| has_survivor && is_managed));
            self.pods.serving.take_if(|_| is_managed);
        }
    }

    pub fn observe_deployment(&mut self) {
        (self.pods.observed_generation, self.pods.observed) = self.wanted.clone();
    }

    pub fn move_pods(&mut self) {
        let Some(template) = self.pods.observed.clone() else { return self.pods.serving = None };
        let store = &self.stores[template.store];
        // A managed etcd refuses to start empty. A shared one answers, whatever it holds.
        let is_unavailable = template.store == 0 && (matches!(store.data, Data::Lost(_)) || self.rebuild.is_some());
        if !template.is_broken && !store.is_down && !is_unavailable {
            self.pods.serving = Some(template);
        }
        self.check_serving();
    }

    fn check_serving(&self) {
        match self.pods.serving.as_ref().map(|pod| &self.stores[pod.store].data) {
            Some(Data::Complete(data)) => {
                assert_eq!(data.write, self.expected_write, "an API server runs on outdated data");
                assert!(
                    data.keys.iter().all(|key| self.providers.contains(key)),
                    "{data:?} needs a key that {:?} lacks",
                    self.providers
                );
            }
            Some(data @ (Data::Empty | Data::HalfLoaded)) => panic!("an API server runs on incomplete data: {data:?}"),
            Some(Data::Lost(_)) | None => {}
        }
    }

    pub fn start_backup(&mut self, name: &str) {
        if self.backups.iter().all(|backup| backup.name != name) {
            let (name, taken_at) = (name.into(), self.given.now);
            self.backups.push(Backup {
                name,
                contents: None,
                taken_at,
                has_failed: false,
                is_unreadable: false,
                is_deleted: false,
            });
        }
    }

    pub fn finish_backups(&mut self) {
        let store = &self.stores[index(&self.record.datastore)];
        for backup in self.backups.iter_mut().filter(|backup| backup.contents.is_none()) {
            match (&store.data, self.record.last_version()) {
                (Data::Complete(data), Some(version)) if !store.is_down => {
                    backup.contents = Some((data.clone(), self.providers.clone(), version));
                    backup.taken_at = self.given.now;
                }
                _ => backup.has_failed = true,
            }
        }
    }

    fn backup(&self, name: Option<&String>) -> Option<&Backup> {
        self.backups.iter().find(|backup| Some(&backup.name) == name && !backup.is_deleted)
    }

    pub fn kill_job(&mut self) {
        if let Some(job) = self.job.as_mut().filter(|job| job.result.is_none() && job.store != 0) {
            job.result = Some(waiting(Reason::JobFailed));
        }
    }

    /// A job first reads the backup and deletes the old data, and at its next step writes the new data.
    pub fn advance_job(&mut self) {
        if let Some(rebuild) =
            self.rebuild.clone().filter(|rebuild| self.job.as_ref().is_none_or(|job| job.rebuild != *rebuild))
        {
            let is_move = self.record.move_target().is_some();
            self.job = Some(Job { rebuild, store: 0, is_move, has_begun: false, is_terminating: false, result: None });
        }
        let Some(mut job) = self.job.take().filter(|job| job.store != 0 || self.rebuild.is_some()) else { return };
        let backup = self.backup(job.rebuild.backup.as_ref()).filter(|backup| !backup.is_unreadable);
        let from_backup = backup.and_then(|backup| backup.contents.clone()).map(|(data, ..)| data);
        let store = &mut self.stores[job.store];
        let survivor = match &store.data {
            Data::Lost(Some(data)) | Data::Complete(data) if job.rebuild.from_survivor => Some(data.clone()),
            _ => None,
        };
        let is_from_backup = survivor.is_none();
        match survivor.or(from_backup) {
            _ if job.result.is_some() => {}
            None if job.has_begun => job.result = (job.store != 0).then(|| waiting(Reason::JobFailed)),
            _ if store.is_down && job.store != 0 => {
                job.result = Some(if job.has_begun {
                    waiting(Reason::JobFailed)
                } else {
                    Progress::Failed("no connection".into())
                });
            }
            None => job.result = Some(Progress::Failed("the backup is unreadable".into())),
            Some(_) if !job.has_begun && is_from_backup => (store.data, job.has_begun) = (Data::HalfLoaded, true),
            Some(data) => {
                self.expected_write = if job.is_move { self.expected_write } else { data.write };
                store.data = Data::Complete(data);
                store.marker_revision += 1;
                job.result = Some(Progress::Done(Outcome { is_from_backup, ..Outcome::default() }));
            }
        }
        self.job = Some(job).filter(|job| !job.is_terminating);
        self.check_serving();
    }
}
