//! What a new backup needs: a key, a volume, and the control plane's roots and spec.

use k8s_openapi::ByteString;
use kube::{Resource, ResourceExt, api::ApiResource};
use serde::Serialize;
use serde_json::{Value, json};

use super::Work;
use crate::{
    api::{
        matryoshka::{BackupPolicy, ControlPlane, Etcd},
        names,
        problem::{Problem, Reason},
    },
    backup::{Contents, Job, Keys, Location, Mount, Saved, Task},
    controllers::{jobs::JobState, observed::backups::keys},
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
    contents.root("encryption").and_then(|files| Providers::parse(&files).ok()).map(|it| it.names()).unwrap_or_default()
}

impl Work<'_> {
    /// Each attempt takes the settings as they then are, so that mending them is enough.
    pub(super) async fn save(&mut self, earlier: Option<BackupInfo>) -> ReconcileResult<BackupInfo> {
        let (name, parts) = (&self.backup.spec.control_plane, ChildNames::of(&self.backup.spec.control_plane));
        self.ctx.watch_object("ControlPlane", name);
        let plane = self.ctx.read::<Value>(&ApiResource::erase::<ControlPlane>(&()), name).await?;
        let waiting = |message: String| Problem::new(Reason::ClusterNotReady, message);
        let plane = plane.ok_or(waiting(format!("spec.controlPlane: there is no {name:?} in this namespace")))?;
        let policy: BackupPolicy =
            serde_json::from_value(class::effective_spec(&plane)["backup"].take()).unwrap_or_default();
        let spec = class::portable_spec(&plane);
        check_policy(&policy)
            .map_err(|problem| Problem::new(problem.reason, format!("ControlPlane {name:?}: {problem}")))?;
        let record = self.ctx.cached(&self.slot.caches.config_maps, &parts.record);
        let record = record.map(|map| Record::read(&parts.record, &map.contents)).transpose()?;
        let record =
            record.filter(|it| it.version.is_some()).ok_or(waiting(format!("waiting for {name:?} to start")))?;
        if record.datastore.is_external() {
            return Err(
                Problem::invalid("spec.controlPlane", "its etcd is external, and so is yours to back up").into()
            );
        }

        if record.sleep.is_some() {
            self.ctx.watch_object("Etcd", &parts.etcd);
            let is_up =
                |etcd: Etcd| !etcd.spec.asleep && etcd.status.is_none_or(|it| it.details.ready_replicas > Some(0));
            if !is_up(self.etcd().await?) {
                return Err(waiting(format!("waiting for the etcd of {name:?}, which sleeps, to start")).into());
            }
        }

        let location = new_location(self.backup, &policy);
        self.report.details.location = Some(location.url());
        if policy.key_secret.is_none() {
            self.make_key(&location).await?;
        }
        let keys = keys(&location, self.ctx).await?;
        self.make_volume(&location).await?;
        let mut note = BackupInfo {
            cluster: record.identity.clone(),
            location: location.clone(),
            fingerprint: keys.fingerprints().next(),
            index: None,
        };
        let is_same = earlier.is_some_and(|earlier| earlier.text() == note.text());
        let sealed = self.ctx.secret(&contents_secret(&self.backup.name_any())).await?.map(secret_files);
        let opened = sealed.and_then(|files| keys.open(files.get(Mount::CONTENTS_FILE)?).ok()).filter(|_| is_same);
        let is_idle = self.ctx.group(&self.slot.caches.pods, &self.slot.app).is_empty();
        let contents = self.gather(spec, &record).await?;
        // The snapshot may hold data under any key that has come since its pod was made, so that is made anew.
        let mut providers = opened.as_ref().map(encryption_keys).unwrap_or_default();
        let lacks_key = encryption_keys(&contents).iter().any(|name| !providers.contains(name));
        if (opened.is_none() || is_idle || lacks_key) && json!(opened) != json!(contents) {
            providers = encryption_keys(&contents);
            self.keep_contents(keys.seal(&contents).map_err(|it| Problem::new(Reason::InvalidSecret, it.to_string()))?)
                .await?;
        }
        self.note(&note).await?;

        let (host, client, prefix) = match record.datastore.shared() {
            Some(store) => {
                let keys = store.keys_of(&self.backup.namespace().unwrap_or_default(), name, record.identity.as_ref());
                (store.host(), store.object_name(name), Some(keys.prefix))
            }
            None => (parts.etcd.clone(), etcd::client_secret(&parts.etcd), None),
        };
        let task = Task::Save { host, port: etcd::CLIENT_PORT, prefix };
        let needs = JobRequirements::new(Job { task, location: Some(location) })?
            .for_request(&providers.join(" "))
            .secret(Mount::Contents, &contents_secret(&self.backup.name_any()), &[Mount::CONTENTS_FILE])?
            .secret(Mount::EtcdClient, &client, &Mount::CLIENT_FILES)?;
        let JobState::Done(answer) = self.run(needs).await? else { return Err(ReconcileError::Conflict) };
        let saved: Saved =
            serde_json::from_value(answer).map_err(|error| Problem::new(Reason::JobFailed, error.to_string()))?;
        let size = quantity::text(saved.index.size.next_multiple_of(quantity::MIB));
        note.index = Some(saved.index);
        self.note(&note).await?;
        self.ctx
            .event("Normal", "Saved", &format!("Saved {size} in {:.2} s, and then proved it", saved.seconds_to_save))
            .await;
        Ok(note)
    }

    async fn gather(&mut self, spec: Value, record: &Record) -> ReconcileResult<Contents> {
        let name = self.backup.spec.control_plane.clone();
        let mut contents =
            Contents { index: None, name, spec, record: record.for_backup().to_json(), roots: Default::default() };
        for (suffix, name) in record.roots() {
            names::check_object_name("the record's root", &name)?;
            let lost = || Problem::new(Reason::RootLost, format!("Secret {name:?} held a root key, and is gone"));
            let files = secret_files(self.ctx.secret(&name).await?.ok_or_else(lost)?);
            contents
                .roots
                .insert(suffix.into(), files.into_iter().map(|(key, file)| (key, ByteString(file))).collect());
        }
        Ok(contents)
    }

    /// Once, and never again while a backup depends on it.
    async fn make_key(&mut self, location: &Location) -> ReconcileResult<()> {
        let (name, owner) = (&location.key_secret.name, &self.backup.spec.control_plane);
        if self.ctx.secret(name).await?.is_some() {
            return Ok(());
        }
        let others = self.ctx.group(&self.slot.caches.backups, owner);
        let mut users = others.iter().filter(|it| {
            it.is_finished() && it.info.as_ref().is_some_and(|note| note.location.key_secret.name == *name)
        });
        if let Some(user) = users.next() {
            let message = format!(
                "Secret {name:?} held the key of Backup {:?}, and is gone. Restore it, or delete those Backups",
                user.name
            );
            return Err(Problem::new(Reason::RootLost, message).into());
        }
        let key = secret(
            &self.backup.metadata,
            name,
            "Opaque",
            [(Mount::KEY_FILE.into(), Keys::generate_file().into())].into(),
        );
        self.create_for_all(&key).await
    }

    /// What the backups of one control plane share.
    async fn create_for_all<K: Resource<DynamicType = ()> + Serialize>(&mut self, object: &K) -> ReconcileResult<()> {
        self.ctx.share_with(Some(Sharers::Set(self.backup.spec.control_plane.clone())));
        let made = self.ctx.create(object).await;
        self.ctx.share_with(None);
        made
    }

    async fn make_volume(&mut self, location: &Location) -> ReconcileResult<()> {
        let (claims, owner) = (&self.slot.caches.claims, &self.backup.spec.control_plane);
        let Some(name) = location.claim_name() else { return Ok(()) };
        let Some(claim) = self.ctx.get(claims, name).await? else {
            return self.create_for_all(&location.claim(owner)).await;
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
