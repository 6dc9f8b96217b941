//! A model of the host, of etcd and of the ControlPlane controller, around the real state machine. It panics as soon as a
//! safety rule is broken.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::admission::all_activities;
use crate::{
    api::{
        matryoshka::{OperationPhase, Rebuild, Root, RotationStage},
        problem::{Problem, Reason},
        version::Version,
    },
    lifecycle::{
        admit::Activity,
        encryption::{Encryption, PLAIN, encrypts, is_rewritten},
        rotation::{RotationTask, is_paused},
        sleep::SleepTask,
        upgrade::PodVersions,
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
        (given.desired.datastore, given.desired.version) = (datastore(store), version(34));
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
        (self.cached_record, self.cached_pods) = (self.record.clone(), self.pods.clone());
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
        let (is_managed, store) = (self.record.datastore.is_managed(), &mut self.stores[index(&self.record.datastore)]);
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
                    (backup.contents, backup.taken_at) =
                        (Some((data.clone(), self.providers.clone(), version)), self.given.now);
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
                (store.data, store.marker_revision) = (Data::Complete(data), store.marker_revision + 1);
                job.result = Some(Progress::Done(Outcome { is_from_backup, ..Outcome::default() }));
            }
        }
        self.job = Some(job).filter(|job| !job.is_terminating);
        self.check_serving();
    }

    /// Changes the encryption keys as the renderer does for a record.
    fn ensure_keys(&mut self, record: &Record) {
        let rotation = record.trust.rotation.as_ref().filter(|rotation| rotation.has(Root::EncryptionKey));
        let next = rotation
            .map(|rotation| if rotation.request.action == Action::SetEncryption(false) { PLAIN } else { &rotation.id });
        let rewritten = record.encryption.as_ref().filter(|_| !is_paused(record));
        match rotation.map(|rotation| rotation.stage).zip(next) {
            Some((RotationStage::Trusting, next)) => self.add_keys(&[next.into()]),
            Some((RotationStage::Moving | RotationStage::Waiting, next)) => {
                self.providers.sort_by_key(|name| name != next)
            }
            _ if rewritten.is_some_and(|encryption| is_rewritten(&self.providers, &encryption.rewritten)) => {
                self.providers.truncate(1);
                self.add_keys(&[PLAIN.into()]);
            }
            _ => {}
        }
        self.check_serving();
    }

    fn add_keys(&mut self, names: &[String]) {
        let missing: Vec<String> = names.iter().filter(|name| !self.providers.contains(name)).cloned().collect();
        self.providers.extend(missing);
    }

    pub fn observe(&self, record: &Record) -> Observed {
        let (mut seen, pods, store) = (self.given.clone(), &self.cached_pods, &self.stores[index(&record.datastore)]);
        let is_rolling = self.wanted.1.is_some() && pods.serving != self.wanted.1;
        let is_broken = self.wanted.1.as_ref().is_some_and(|template| template.is_broken);
        let rollout =
            is_rolling.then(|| Problem::new(if is_broken { Reason::Crashing } else { Reason::RollingOut }, "rolling"));
        seen.components = Components {
            is_serving: pods.serving.is_some(),
            are_stopped: self.wanted == (pods.observed_generation, None) && pods.serving.is_none(),
            fault: rollout.clone().filter(|_| is_broken),
            unfinished_rollout: rollout,
            has_untested_settings: self.has_broken_settings,
        };
        let running = pods.serving.as_ref().map(|pod| pod.version.clone());
        let requested = self.last_template_version();
        seen.versions = PodVersions {
            newest_ready: running.clone(),
            requested,
            oldest_server: running.clone(),
            oldest_pod: running,
        };
        let is_lost = record.datastore.is_managed() && matches!(store.data, Data::Lost(_));
        seen.etcd.has_quorum = record.datastore.is_managed() && !is_lost && self.rebuild.is_none() && !store.is_down;
        seen.etcd.lost_for = is_lost.then_some(Duration::from_secs(60));
        seen.marker = match store.data {
            _ if store.is_down || record.datastore.is_managed() => Marker::Unknown,
            Data::Complete(_) => Marker::Present(store.marker_revision),
            _ => Marker::Missing,
        };
        let facts = |backup: &Backup| BackupFacts {
            name: backup.name.clone(),
            identity: record.identity.clone(),
            contents: backup.contents.as_ref().map(|(_, _, version)| (backup.taken_at, version.clone())),
            problem: backup.contents.is_none().then(|| {
                Problem::new(if backup.has_failed { Reason::JobFailed } else { Reason::Working }, "unfinished")
            }),
        };
        seen.backups = self.backups.iter().filter(|backup| !backup.is_deleted).map(facts).collect();
        let providers = if record.has_encryption() { self.providers.clone() } else { Vec::new() };
        let fixed_roots = Vec::from_iter((!encrypts(&providers)).then(|| (Root::EncryptionKey, "it is off".into())));
        seen.keys = Some(Keys { providers, fixed_roots, ..Keys::default() });
        seen.sleep.is_healthy = seen.components.is_serving && !is_rolling && record.cleanup.is_empty();
        seen
    }

    fn last_template_version(&self) -> Option<Version> {
        self.wanted.1.as_ref().or(self.pods.serving.as_ref()).map(|template| template.version.clone())
    }

    /// Follows the order of the real controller: Secrets, tasks, step, save, Secrets again, and then the workloads.
    pub fn reconcile(&mut self, interruption: Interruption) {
        self.given.now += SignedDuration::from_secs(1);
        let mut writes_left = if let Interruption::Crash(writes) = interruption { writes } else { u8::MAX };
        let mut crashes = |world: &mut Self| {
            // A new operator starts with fresh caches.
            let has_crashed = writes_left == 0;
            writes_left = writes_left.saturating_sub(1);
            has_crashed.then(|| world.refresh_caches()).is_some()
        };
        let (record, mut results) = (self.cached_record.clone(), TaskResults::default());
        if self.given.is_suspended {
            return assert_eq!(
                step(&record, &self.observe(&record), &results).record,
                record,
                "a suspended record has changed"
            );
        }
        self.ensure_keys(&record);
        let seen = self.observe(&record);
        let tasks = tasks(&record, &seen);
        if !tasks.contains(&Task::Operation(OperationTask::LoadData)) {
            self.job.iter_mut().filter(|job| job.store != 0).for_each(|job| job.is_terminating = true);
        }
        for task in tasks {
            if crashes(self) {
                return;
            }
            self.run_task(task, &record, &seen, &mut results);
        }
        let next = step(&record, &seen, &results);
        if crashes(self) || (next.record != record && self.record != record) {
            return;
        }
        if next.record != record {
            self.check_transition(&next.record);
            self.record = next.record.clone();
            if interruption == Interruption::LostResponse {
                return;
            }
            self.cached_record = next.record.clone();
        }
        if crashes(self) {
            return;
        }
        self.ensure_keys(&next.record);
        let workloads = posture(&next.record, &seen);
        if crashes(self) {
            return;
        }
        self.rebuild = workloads.rebuild;
        if crashes(self) {
            return;
        }
        let is_pinned = record.operation.as_ref().is_some_and(|operation| operation.pinned_at_generation.is_some());
        let is_broken = self.has_broken_settings && !is_pinned;
        let template =
            Template { store: index(&next.record.datastore), version: workloads.api_server_version, is_broken };
        let template = workloads.runs_api_servers.then_some(template);
        if self.wanted.1 != template {
            self.wanted = (self.wanted.0 + 1, template);
        }
        self.given.reported =
            next.record.finished.iter().map(|ended| ended.request.resource_name("a", &ended.id)).collect();
        self.last_step = next;
    }

    fn check_transition(&mut self, next: &Record) {
        for (request, id) in next.running().filter(|(request, _)| request.source != Source::Spec) {
            assert_eq!(self.started.entry(request.token.clone()).or_insert(id.clone()), id, "{request:?} runs twice");
        }
        let generation = self.given.desired.generation;
        let is_failed_move = |ended: &request::Finished| {
            ended.state.phase == OperationPhase::Failed && ended.request.action.move_target().is_some()
        };
        if next.finished.iter().any(|ended| is_failed_move(ended) && !self.record.finished.contains(ended)) {
            self.move_failed_at = generation;
        }
        assert!(next.move_target().is_none() || self.move_failed_at != generation, "a failed move has restarted");
        if let Some(activity) = Activity::of_operation(next) {
            assert!(all_activities().contains(&activity), "the table of overlaps lacks {activity:?}");
        }
        let has_failed = |ended: &&request::Finished| {
            ended.state.phase != OperationPhase::Succeeded && !self.record.finished.contains(ended)
        };
        if next.operation.is_none() && next.finished.iter().any(|ended| has_failed(&ended)) {
            assert_ne!(self.stores[index(&next.datastore)].data, Data::HalfLoaded, "an operation has given up halfway");
        }
    }

    fn run_task(&mut self, task: Task, record: &Record, seen: &Observed, results: &mut TaskResults) {
        let done_if = |is_done: bool| Some(if is_done { Progress::Done(()) } else { waiting(Reason::Working) });
        match task {
            Task::Operation(task) => results.operation = Some(self.run_operation_task(task, record, seen)),
            Task::Rotation(task) => {
                let data = self.pods.serving.as_ref().map(|pod| &mut self.stores[pod.store].data);
                let Some(Data::Complete(data)) = data else { return results.rotation = done_if(false) };
                if task == RotationTask::RewriteSecrets {
                    data.keys = [self.providers[0].clone()].into();
                }
                results.rotation = done_if(true);
            }
            Task::Sleep(task) => {
                results.sleep = done_if(task != SleepTask::StopComponents || seen.components.are_stopped)
            }
            Task::CleanUp => {
                let (unused, in_use) = (index(&record.cleanup[0]), index(&self.record.datastore));
                assert_ne!(unused, in_use, "the datastore in use is deleted");
                let has_last_copy =
                    |store: &Store| matches!(&store.data, Data::Complete(data) if data.write == self.expected_write);
                let is_lost = matches!(self.stores[in_use].data, Data::Lost(_));
                assert!(
                    has_last_copy(&self.stores[in_use]) || is_lost || !has_last_copy(&self.stores[unused]),
                    "the last copy is deleted"
                );
                if !self.stores[unused].is_down {
                    // The tenant's etcd user is deleted before its keys, so a job that still runs can't write.
                    self.job.take_if(|job| job.store == unused);
                    self.stores[unused].data = Data::Empty;
                }
                results.cleanup = done_if(!self.stores[unused].is_down);
                self.check_serving();
            }
        }
    }

    fn run_operation_task(&mut self, task: OperationTask, record: &Record, seen: &Observed) -> Progress<Outcome> {
        let operation = record.operation.as_ref().unwrap();
        let store = index(record.move_target().unwrap_or(&record.datastore));
        let backup = self.backup(operation.backup.as_ref()).cloned();
        let done_if =
            |is_done: bool, reason| if is_done { Progress::Done(Outcome::default()) } else { waiting(reason) };
        let merge_keys = |world: &mut Self, outcome: Outcome| {
            let keys = backup.as_ref().and_then(|backup| backup.contents.as_ref()).map(|(_, keys, _)| keys);
            keys.inspect(|keys| world.add_keys(keys));
            Progress::Done(Outcome { is_encrypted: keys.map(|keys| keys.len() > 1), ..outcome })
        };
        match task {
            OperationTask::VerifyBackup if backup.as_ref().is_none_or(|backup| backup.is_unreadable) => {
                Progress::Failed("unreadable".into())
            }
            OperationTask::VerifyBackup | OperationTask::CheckKubelets => Progress::Done(Outcome::default()),
            OperationTask::CheckTarget => done_if(!self.stores[store].is_down, Reason::NotShared),
            OperationTask::BackUp => {
                let name = format!("a-{}", operation.backup_suffix());
                self.start_backup(&name);
                let backup = self.backups.iter().find(|backup| backup.name == name).unwrap();
                done_if(backup.contents.is_some(), if backup.has_failed { Reason::JobFailed } else { Reason::Working })
            }
            OperationTask::StopComponents if seen.components.are_stopped => merge_keys(self, Outcome::default()),
            OperationTask::StopComponents => waiting(Reason::Working),
            OperationTask::RefreshTenant => {
                done_if(seen.components.is_serving && self.pods.serving.is_some(), Reason::Working)
            }
            OperationTask::LoadData => match &mut self.job {
                Some(job) if job.rebuild == operation.rebuild() && !job.is_terminating => match job.result.clone() {
                    Some(Progress::Done(outcome)) if outcome.is_from_backup && !job.is_move => {
                        merge_keys(self, outcome)
                    }
                    Some(Progress::Waiting(problem)) => {
                        self.job = None;
                        Progress::Waiting(problem)
                    }
                    None if backup.is_none() && job.has_begun => waiting(Reason::NoBackup),
                    result => result.unwrap_or(waiting(Reason::Working)),
                },
                _ if store == 0 => waiting(Reason::Working),
                _ if backup.is_none() => waiting(Reason::NoBackup),
                Some(job) => {
                    job.is_terminating = true;
                    waiting(Reason::Working)
                }
                None => {
                    let is_move = record.move_target().is_some();
                    self.job = Some(Job {
                        rebuild: operation.rebuild(),
                        store,
                        is_move,
                        has_begun: false,
                        is_terminating: false,
                        result: None,
                    });
                    waiting(Reason::Working)
                }
            },
        }
    }
}
