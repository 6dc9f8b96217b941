//! Saves a new backup. It prepares the backup's key and volume, encrypts the control plane's spec and root keys (its
//! CAs and other keys that can't be issued again), and runs the job pod that takes the snapshot.

use k8s_openapi::ByteString;
use kube::{Resource, ResourceExt, api::ApiResource};
use serde::Serialize;
use serde_json::{Value, json};

use super::Scope;
use crate::{
    api::{
        matryoshka::{BackupPolicy, ControlPlane, Etcd},
        names,
        problem::{Problem, Reason},
    },
    backup::{Contents, Job, Keys, Location, Mount, Saved, Task},
    controllers::{jobs::JobState, observed::backups::read_keys},
    lifecycle::Record,
    render::{
        backup::{BackupInfo, JobRequirements, check_policy, contents_secret, new_location},
        class,
        control_plane::ChildNames,
        credentials::encryption::Providers,
        etcd, quantity, secret,
    },
    runtime::{ReconcileError, ReconcileResult, Sharers},
    util::files::secret_files,
};

fn encryption_keys(contents: &Contents) -> Vec<String> {
    contents.root("encryption").and_then(|files| Some(Providers::parse(&files).ok()?.names())).unwrap_or_default()
}

impl Scope<'_> {
    /// Each attempt reads the ControlPlane's current settings, so correcting them is enough to fix a failing Backup.
    pub(super) async fn save(&mut self, earlier: Option<BackupInfo>) -> ReconcileResult<BackupInfo> {
        let name = &self.backup.spec.control_plane;
        let children = ChildNames::of(&self.backup.spec.control_plane);
        self.ctx.watch_object("ControlPlane", name);
        let control_plane = self.ctx.read::<Value>(&ApiResource::erase::<ControlPlane>(&()), name).await?;
        let waiting = |message: String| Problem::new(Reason::ClusterNotReady, message);
        let control_plane = control_plane
            .ok_or(waiting(format!("spec.controlPlane: there is no ControlPlane {name:?} in this namespace")))?;
        let policy: BackupPolicy =
            serde_json::from_value(class::effective_spec_of(&control_plane)["backup"].take()).unwrap_or_default();
        let spec = class::portable_spec(&control_plane);
        check_policy(&policy)
            .map_err(|problem| Problem::new(problem.reason, format!("ControlPlane {name:?}: {problem}")))?;
        let record = self.ctx.cached(&self.slot.caches.config_maps, &children.record);
        let record = record.map(|map| Record::read(&children.record, &map.contents)).transpose()?;
        let started = record.filter(|record| record.version.is_some());
        let record = started.ok_or(waiting(format!("waiting for ControlPlane {name:?} to start")))?;
        if record.datastore.is_external() {
            let message = "the operator doesn't back up an external etcd; use `etcdctl snapshot save`";
            return Err(Problem::invalid("spec.controlPlane", message).into());
        }

        if record.sleep.is_some() {
            self.ctx.watch_object("Etcd", &children.etcd);
            let is_up = |etcd: Etcd| {
                !etcd.spec.asleep && etcd.status.is_none_or(|status| status.details.ready_replicas > Some(0))
            };
            if !is_up(self.model_etcd().await?) {
                return Err(waiting(format!("ControlPlane {name:?} is asleep; waiting for its etcd to start")).into());
            }
        }

        let location = new_location(self.backup, &policy);
        self.report.details.location = Some(location.url());
        if policy.key_secret.is_none() {
            self.ensure_key(&location).await?;
        }
        let keys = read_keys(&location, self.ctx).await?;
        self.ensure_volume(&location).await?;
        let mut info = BackupInfo {
            cluster: record.identity.clone(),
            location: location.clone(),
            fingerprint: keys.fingerprints().next(),
            index: None,
        };
        // An earlier attempt's Secret is reused only if the location, the backup's key and the cluster are unchanged.
        let is_same_info = earlier.is_some_and(|earlier| earlier.text() == info.text());
        let encrypted = self.ctx.secret(&contents_secret(&self.backup.name_any())).await?.map(secret_files);
        let stored = if is_same_info {
            encrypted.and_then(|files| keys.open(files.get(Mount::CONTENTS_FILE)?).ok())
        } else {
            None
        };
        let has_no_pod = self.ctx.group(&self.slot.caches.pods, &self.slot.app).is_empty();
        let contents = self.collect_contents(spec, &record).await?;
        // While a pod exists, its Secret is rewritten only if it is unusable or lacks one of the API server's
        // encryption keys, which the snapshot may need. The names of those keys go into the pod's name, so a new key
        // replaces the pod.
        let mut key_names = stored.as_ref().map(encryption_keys).unwrap_or_default();
        let lacks_key = encryption_keys(&contents).iter().any(|name| !key_names.contains(name));
        if (stored.is_none() || has_no_pod || lacks_key) && json!(stored) != json!(contents) {
            key_names = encryption_keys(&contents);
            let sealed = keys.seal(&contents).map_err(|error| Problem::new(Reason::InvalidSecret, error.to_string()));
            self.ensure_contents_secret(sealed?).await?;
        }
        self.record_info(&info).await?;

        let (host, client, prefix) = match record.datastore.shared() {
            Some(store) => {
                let keys = store.keys_of(&self.backup.namespace().unwrap_or_default(), name, record.identity.as_ref());
                (store.host(), store.object_name(name), Some(keys.prefix))
            }
            None => (children.etcd.clone(), etcd::client_secret(&children.etcd), None),
        };
        let task = Task::Save { host, port: etcd::CLIENT_PORT, prefix };
        let requirements = JobRequirements::new(Job { task, location: Some(location) })?
            .for_request(&key_names.join(" "))
            .secret(Mount::Contents, &contents_secret(&self.backup.name_any()), &[Mount::CONTENTS_FILE])?
            .secret(Mount::EtcdClient, &client, &Mount::CLIENT_FILES)?;
        let JobState::Done(result) = self.run_job(requirements).await? else {
            return Err(Problem::new(Reason::RequestFailed, "the job's pod reported no result").into());
        };
        let saved: Saved =
            serde_json::from_value(result).map_err(|error| Problem::new(Reason::JobFailed, error.to_string()))?;
        let size = quantity::text(saved.index.size.next_multiple_of(quantity::MIB));
        info.index = Some(saved.index);
        self.record_info(&info).await?;
        let message = format!("Saved {size} in {:.2} s, and verified the backup", saved.seconds_to_save);
        self.ctx.event("Normal", "Saved", &message).await;
        Ok(info)
    }

    async fn collect_contents(&mut self, spec: Value, record: &Record) -> ReconcileResult<Contents> {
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
