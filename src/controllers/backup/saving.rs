//! Saves a new backup. It prepares the backup's key and volume, encrypts the control plane's spec and root keys (its
//! CAs and other keys that can't be issued again), and runs the job pod that takes the snapshot.

use k8s_openapi::ByteString;
use kube::{Resource, ResourceExt, api::DeleteParams};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Scope, in_platform_store::key_in};
use crate::{
    api::{
        matryoshka::{BackupPolicy, ControlPlane, Etcd, FallbackSpecs},
        names,
        problem::{Problem, Reason},
    },
    backup::{CONTENTS_FILE, Contents, Job, Keys, Location, Mount, Save, Saved, Task},
    controllers::{
        backup_store::{PlatformStore, Requester},
        jobs::JobState,
        observed::backups::read_keys,
    },
    lifecycle::{Datastore, Record},
    render::{
        backup::{
            BackupInfo, FileCheck, JobRequirements, check_policy, contents_secret, new_location, schedule::CAUSE_LABEL,
        },
        class,
        control_plane::{ChildNames, Plan, own_connection, shared_connection},
        credentials::encryption::Providers,
        quantity, secret,
    },
    runtime::{ReconcileError, ReconcileResult, Sharers},
    util::files::{Files, secret_files},
};

fn waiting(message: String) -> Problem {
    Problem::new(Reason::ClusterNotReady, message)
}

fn encryption_keys(contents: &Contents) -> Vec<String> {
    contents.root("encryption").and_then(|files| Some(Providers::parse(&files).ok()?.names())).unwrap_or_default()
}

impl Scope<'_> {
    /// Each attempt reads the ControlPlane's current settings, so correcting them is enough to fix a failing Backup.
    pub(super) async fn save(&mut self, earlier: Option<BackupInfo>) -> ReconcileResult<BackupInfo> {
        let name = &self.backup.spec.control_plane;
        self.ctx.watch_object("ControlPlane", name);
        let control_plane = (self.read_control_plane().await?)
            .ok_or(waiting(format!("spec.controlPlane: there is no ControlPlane {name:?} in this namespace")))?;
        let policy: BackupPolicy =
            serde_json::from_value(class::effective_spec_of(&control_plane)["backup"].take()).unwrap_or_default();
        let of_control_plane =
            |problem: Problem| Problem::new(problem.reason, format!("ControlPlane {name:?}: {problem}"));
        check_policy(&policy).map_err(of_control_plane)?;
        let record = self.await_data().await?;
        // The store has filed this backup under the earlier cluster, whose undeletion would then restore the wrong data.
        if earlier.as_ref().is_some_and(|earlier| earlier.cluster.is_some() && earlier.cluster != record.identity) {
            let message =
                format!("this Backup was begun for an earlier ControlPlane {name:?}; delete it, and take another");
            return Err(Problem::new(Reason::Conflict, message).into());
        }

        let location = new_location(self.backup, &policy, self.settings);
        self.report.details.location = Some(location.url());
        let job = self.job(&control_plane, &record, &location).map_err(of_control_plane)?;
        let (keys, access) = self.prepare_store(&location, &policy, &record).await?;
        let mut info = BackupInfo {
            cluster: record.identity.clone(),
            location: location.clone(),
            fingerprint: keys.fingerprints().next(),
            index: None,
            check: None,
        };
        let is_same_info = earlier.is_some_and(|earlier| earlier.text() == info.text());
        let contents = self.collect_contents(class::portable_spec(&control_plane), &record).await?;
        let key_names = self.ensure_contents(&contents, &keys, access, is_same_info).await?;
        self.record_info(&info).await?;

        let JobState::Done(result) = self.run_job(job.for_request(&key_names.join(" "))).await? else {
            return Err(Problem::new(Reason::RequestFailed, "the job's pod reported no result").into());
        };
        let saved: Saved =
            serde_json::from_value(result).map_err(|error| Problem::new(Reason::JobFailed, error.to_string()))?;
        let size = quantity::text(saved.index.size.next_multiple_of(quantity::MIB));
        info.index = Some(saved.index);
        if !location.is_in_platform_store() {
            info.check = Some(FileCheck::passed_now(self.check_volume(&location).await?));
        }
        self.record_info(&info).await?;
        let message = format!("Saved {size} in {:.2} s, and verified the backup", saved.seconds_to_save);
        self.ctx.event("Normal", "Saved", &message).await;
        Ok(info)
    }

    /// Returns the control plane's record, once it has data and its etcd runs.
    async fn await_data(&mut self) -> ReconcileResult<Record> {
        let name = &self.backup.spec.control_plane;
        let children = ChildNames::of(name);
        let record = self.ctx.cached(&self.slot.caches.config_maps, &children.record);
        let record = record.map(|map| Record::read(&children.record, &map.contents)).transpose()?;
        let started = record.filter(|record| record.version.is_some());
        let record = started.ok_or(waiting(format!("waiting for ControlPlane {name:?} to start")))?;
        if record.sleep.is_some() {
            self.ctx.watch_object("Etcd", &children.etcd);
            let is_up = |etcd: Etcd| {
                !etcd.spec.asleep && etcd.status.is_none_or(|status| status.details.ready_replicas > Some(0))
            };
            if !is_up(self.model_etcd().await?) {
                return Err(waiting(format!("ControlPlane {name:?} is asleep; waiting for its etcd to start")).into());
            }
        }
        Ok(record)
    }

    fn job(&self, control_plane: &Value, record: &Record, location: &Location) -> Result<JobRequirements, Problem> {
        let name = &self.backup.spec.control_plane;
        let own_etcd = ChildNames::of(name).etcd;
        let object = json!({"metadata": control_plane["metadata"], "spec": class::effective_spec_of(control_plane)});
        let resource = ControlPlane::deserialize(&object).map_err(|error| Problem::invalid("spec", error));
        let plan = resource.as_ref().map_err(Problem::clone).and_then(|it| Plan::new(it, Some(record), self.settings));
        let connection = match &record.datastore {
            // Only an external etcd needs the plan, so a spec that has become invalid stops no other backup.
            Datastore::Managed => {
                plan.map_or(Ok(()), |plan| plan.check_uses_own_etcd()).map(|()| own_connection(&own_etcd))?
            }
            Datastore::Shared(store) => {
                shared_connection(store, &self.backup.namespace().unwrap_or_default(), name, record)
            }
            Datastore::External { .. } => {
                let mut plan = plan?;
                plan.use_former_external(FallbackSpecs::deserialize(&control_plane["status"]["specs"]).ok().as_ref())?;
                plan.external_job_connection()?
            }
        };
        let is_shared = record.datastore.shared().is_some();
        let task =
            Task::Save(Save { servers: connection.servers.clone(), prefix: connection.prefix.clone(), is_shared });
        JobRequirements::new(Job { task, location: Some(location.clone()) })?
            .with_own_etcd(record.datastore.is_managed().then_some(own_etcd))
            .secret(Mount::Contents, &contents_secret(&self.backup.name_any()), &[CONTENTS_FILE])?
            .etcd(&connection)
    }

    /// Creates what the store needs before a job can write there. Returns the backup's key, and for the platform's store
    /// the files that give the job access.
    async fn prepare_store(
        &mut self,
        location: &Location,
        policy: &BackupPolicy,
        record: &Record,
    ) -> ReconcileResult<(Keys, Files)> {
        if location.is_in_platform_store() {
            let (path, cluster) = (location.path.clone(), record.identity.clone());
            let cause = self.backup.labels().get(CAUSE_LABEL).cloned();
            let create = async move |store: &PlatformStore, requester: &Requester| {
                store.create(&path, requester, cluster, cause).await
            };
            let access = self.ask_store(&location.path, create).await?;
            return Ok((key_in(&access)?, access));
        }
        if policy.key_secret.is_none() {
            self.ensure_key(location).await?;
        }
        let keys = read_keys(location, self.ctx).await?;
        self.ensure_volume(location).await.map(|()| (keys, Files::new()))
    }

    /// Writes the Backup's Secret, and returns the names of the API server's encryption keys in it. Those names go into
    /// the pod's name, so a new key replaces the pod.
    ///
    /// While a pod exists, the contents are rewritten only if they are unusable or lack an encryption key, which the
    /// snapshot may need. They count as unusable unless `is_same_info`: the location, key and cluster are unchanged.
    async fn ensure_contents(
        &mut self,
        contents: &Contents,
        keys: &Keys,
        mut files: Files,
        is_same_info: bool,
    ) -> ReconcileResult<Vec<String>> {
        let existing = self.read_secret().await?;
        let has_pod = !self.ctx.group(&self.slot.caches.pods, &self.slot.app).is_empty();
        let is_usable = |stored: &Contents| match has_pod {
            true => encryption_keys(contents).iter().all(|name| encryption_keys(stored).contains(name)),
            false => json!(stored) == json!(contents),
        };
        let file = existing.get(CONTENTS_FILE).filter(|_| is_same_info);
        let kept = file.and_then(|file| Some((file.clone(), keys.open(file).ok().filter(is_usable)?)));
        let (file, key_names) = match kept {
            Some((file, stored)) => (file, encryption_keys(&stored)),
            None => {
                let sealed =
                    keys.seal(contents).map_err(|error| Problem::new(Reason::InvalidSecret, error.to_string()));
                (sealed?, encryption_keys(contents))
            }
        };
        files.insert(CONTENTS_FILE.into(), file);
        if files != existing {
            self.ensure_secret(files).await?;
        }
        Ok(key_names)
    }

    async fn collect_contents(&mut self, mut spec: Value, record: &Record) -> ReconcileResult<Contents> {
        // A control plane that is created from this spec might otherwise get another default prefix.
        if let Datastore::External { prefix } = &record.datastore
            && spec["etcd"]["external"].is_object()
        {
            spec["etcd"]["external"]["prefix"] = prefix.as_str().into();
        }
        let name = self.backup.spec.control_plane.clone();
        let mut contents =
            Contents { index: None, name, spec, record: record.for_backup().to_json(), roots: Default::default() };
        for (suffix, name) in record.roots() {
            names::check_object_name("the record's root", &name)?;
            let lost =
                || Problem::new(Reason::RootLost, format!("Secret {name:?} held a root key, and is gone. Restore it"));
            let files = secret_files(self.ctx.secret(&name).await?.ok_or_else(lost)?);
            contents
                .roots
                .insert(suffix.into(), files.into_iter().map(|(key, file)| (key, ByteString(file))).collect());
        }
        Ok(contents)
    }

    /// Generates the default key, unless a finished Backup was encrypted with an earlier one that is now missing.
    async fn ensure_key(&mut self, location: &Location) -> ReconcileResult<()> {
        let name = &location.key_secret.name;
        let owner = &self.backup.spec.control_plane;
        if self.ctx.secret(name).await?.is_some() {
            return Ok(());
        }
        let backups = self.ctx.group(&self.slot.caches.backups, owner);
        let dependent = backups.iter().find(|other| {
            other.is_finished() && other.info.as_ref().is_some_and(|info| info.location.key_secret.name == *name)
        });
        if let Some(dependent) = dependent {
            let message = format!(
                "Secret {name:?} is gone, but held the key of Backup {:?}. Recreate the Secret with the same key, or \
                 delete the Backups that need it",
                dependent.name
            );
            return Err(Problem::new(Reason::RootLost, message).into());
        }
        let key = secret(
            &self.backup.metadata,
            name,
            "Opaque",
            [(Mount::KEY_FILE.into(), Keys::generate_file().into())].into(),
        );
        self.create_shared(&key).await
    }

    /// Creates an object that all Backups of the control plane share.
    async fn create_shared<K: Resource<DynamicType = ()> + Serialize>(&mut self, object: &K) -> ReconcileResult<()> {
        self.ctx.share_with(Some(Sharers::Set(self.backup.spec.control_plane.clone())));
        let created = self.ctx.create(object).await;
        self.ctx.share_with(None);
        created
    }

    async fn ensure_volume(&mut self, location: &Location) -> ReconcileResult<()> {
        let claims = &self.slot.caches.claims;
        let owner = &self.backup.spec.control_plane;
        let Some(name) = location.claim_name() else { return Ok(()) };
        let Some(claim) = self.ctx.get(claims, name).await? else {
            return self.create_shared(&location.claim(owner)).await;
        };
        // A claim's StorageClass can't change, so one that never got a volume is replaced when the class is corrected.
        let class = location.store.volume.as_ref().and_then(|volume| volume.storage_class_name.as_ref());
        let is_ours =
            self.ctx.group(claims, &names::app_label("Backups", owner)).iter().any(|own| own.uid == claim.uid);
        let is_class_corrected = match (class, &claim.class) {
            _ if !is_ours || claim.may_hold_data || claim.is_terminating => false,
            // A claim that names no class is given the default one, so only its Events show that the class is wrong.
            (None, Some(_)) => {
                self.ctx.last_warning(&claim.uid).await?.is_some_and(|warning| claim.is_class_missing(&warning))
            }
            (wanted, actual) => wanted != actual.as_ref(),
        };
        if is_class_corrected {
            let why = "it has no volume, and spec.backup no longer names its StorageClass";
            self.slot.clear(self.ctx).await?;
            self.ctx.delete(claims, name, &claim.uid, DeleteParams::default(), why).await?;
            return Err(Problem::new(Reason::Working, format!("replacing volume claim {name:?}")).into());
        }
        let has_size = location.store.volume.as_ref().is_some_and(|volume| volume.size.is_some());
        if has_size && claim.is_bound && claim.requested < location.volume_size() {
            let larger =
                json!({"spec": {"resources": {"requests": {"storage": quantity::text(location.volume_size())}}}});
            // A volume that can't grow may still have room.
            if let Err(ReconcileError::Problem(problem)) = self.ctx.patch(claims, name, larger).await {
                self.report.ignored.push(format!("the ControlPlane's spec.backup.store.volume.size: {problem}"));
            }
        }
        Ok(())
    }
}
