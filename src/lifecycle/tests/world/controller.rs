//! A model of the ControlPlane controller: what it observes, the tasks that it runs, and the order of its writes.

use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;

use super::{Backup, Data, Interruption, Job, Store, Template, World, index, waiting};
use crate::{
    api::{
        matryoshka::{OperationPhase, Root, RotationStage},
        problem::{Problem, Reason},
        version::Version,
    },
    lifecycle::{
        admit::Activity,
        encryption::{PLAIN, encrypts, is_rewritten},
        rotation::{RotationTask, is_paused},
        sleep::SleepTask,
        tests::admission::all_activities,
        upgrade::PodVersions,
        *,
    },
};

impl World {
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
        let mut seen = self.given.clone();
        let pods = &self.cached_pods;
        let store = &self.stores[index(&record.datastore)];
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
        let unrotatable_roots =
            Vec::from_iter((!encrypts(&providers)).then(|| (Root::EncryptionKey, "it is off".into())));
        seen.keys = Some(Keys { providers, unrotatable_roots, ..Keys::default() });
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
        let record = self.cached_record.clone();
        let mut results = TaskResults::default();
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
                let unused = index(&record.cleanup[0]);
                let in_use = index(&self.record.datastore);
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
