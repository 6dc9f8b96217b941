//! Makes a Backup good, and keeps it honest. The work is a pod's; a pass only starts it and notes its result.

mod saving;

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{ResourceExt, api::ApiResource};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{
    jobs::{Slot, State},
    observed::{Common, backups::keys},
    patience::Patience,
};
use crate::{
    api::{
        matryoshka::{Backup, BackupState, ControlPlane, DeletionPolicy, Etcd},
        problem::{Problem, Reason},
    },
    backup::{FETCH_PORT, Fetched, Job, Location, Mount, Task},
    render::{
        Settings,
        backup::{NOTE_ANNOTATION, Needs, Note, Runner, check_stored, contents_secret, stored_location},
        control_plane::{Parts, Pods, Record},
        names, secret,
    },
    runtime::{Claim, Controller, Halt, Lifetime, Pass, Report},
};

pub struct Backups {
    pub common: Arc<Common>,
    pub settings: Settings,
}

/// One pass over one Backup.
struct Work<'a> {
    backup: &'a Backup,
    settings: &'a Settings,
    slot: Slot<'a>,
    pass: &'a mut Pass,
    report: &'a mut Report<BackupState>,
}

impl Backups {
    fn work<'a>(&'a self, backup: &'a Backup, pass: &'a mut Pass, report: &'a mut Report<BackupState>) -> Work<'a> {
        let slot = Slot { common: &self.common, app: names::app_label("Backup", &backup.name_any()) };
        Work { backup, settings: &self.settings, slot, pass, report }
    }
}

impl Controller<Backup> for Backups {
    type Details = BackupState;
    type Memory = ();

    const FINALIZER: Option<&'static str> = Some("matryoshka.onmetal.de/backup-files");

    fn is_suspended(_: &Backup) -> bool {
        false
    }

    async fn reconcile(
        &self,
        backup: &Backup,
        pass: &mut Pass,
        report: &mut Report<BackupState>,
        (): &mut (),
    ) -> Result<String, Halt> {
        names::check_object_name("spec.controlPlane", &backup.spec.control_plane)?;
        let mut work = self.work(backup, pass, report);
        let note = match (Note::of(backup.annotations())?, &backup.spec.existing) {
            (Some(note @ Note { index: Some(_), .. }), _) => note,
            (_, Some(stored)) => {
                check_stored(stored, "spec.existing")?;
                work.fetch(stored_location(stored), None).await?
            }
            (earlier, None) => work.save(earlier).await?,
        };
        work.vouch(note).await
    }

    async fn finalize(
        &self,
        backup: &Backup,
        pass: &mut Pass,
        report: &mut Report<BackupState>,
        (): &mut (),
    ) -> Result<(), Halt> {
        let patience = Patience::of(&backup.metadata);
        report.look_again_within(Duration::from_secs(5));
        let operations = pass
            .all(&self.common.config_maps)
            .into_iter()
            .filter_map(|map| Record::read("", &map.contents).ok()?.operation);
        let mut readers = operations.filter(|it| it.halts_components() && it.rebuild.backup == backup.metadata.name);
        if readers.next().is_some() {
            patience.wait_for(Problem::new(Reason::Deleting, "a restore is reading it"))?;
        }
        let is_kept = backup.spec.existing.is_some() || backup.spec.deletion_policy == Some(DeletionPolicy::Retain);
        let Some(Note { location, .. }) = Note::of(backup.annotations()).ok().flatten().filter(|_| !is_kept) else {
            return Ok(());
        };
        let mut work = self.work(backup, pass, report);
        let forget = async {
            work.check_volume(&location).await?;
            work.run(Needs::new(Job { task: Task::Forget, location: Some(location.clone()) })?).await
        };
        let problem = match forget.await {
            Err(Halt::Problem(problem)) => problem,
            other => return other.map(drop),
        };
        // No pod starts in a namespace that is being deleted, which is what keeps that from emptying a bucket.
        let is_hopeless = matches!(problem.reason, Reason::DataLost | Reason::Deleting | Reason::SecretMissing);
        let problem = if is_hopeless { problem } else { patience.wait_for(problem)? };
        pass.event("Warning", "FilesKept", &format!("{} is left as it is: {problem}", location.url())).await;
        Ok(())
    }
}

impl Work<'_> {
    /// Fails until the pod is done or serves, and tries again for as long as it takes.
    async fn run(&mut self, needs: Needs) -> Result<State, Halt> {
        let runner = Runner::new(&self.etcd().await?, self.settings)?;
        match self.slot.run(&self.backup.name_any(), &runner, &needs, self.pass, self.report).await? {
            State::Running(problem) => Err(problem.into()),
            State::Failed(failure, pod) => {
                let metadata = &self.backup.metadata;
                let since = metadata.deletion_timestamp.as_ref().or(metadata.creation_timestamp.as_ref());
                self.slot.retry(&pod, since.map_or(Timestamp::now(), |time| time.0), self.pass, self.report).await?;
                self.report.details.last_failure = Some(failure.message.clone());
                Err(Problem::new(Reason::JobFailed, format!("{}. It is tried again", failure.message)).into())
            }
            state => Ok(state),
        }
    }

    /// The one whose pods ours are like. Before there is one, and after, that is what the platform would make.
    async fn etcd(&mut self) -> Result<Etcd, Halt> {
        let owner = &self.backup.spec.control_plane;
        if let Some(etcd) = self.pass.read(&ApiResource::erase::<Etcd>(&()), &Parts::of(owner).etcd).await? {
            return Ok(etcd);
        }
        let plane: Option<Value> = self.pass.read(&ApiResource::erase::<ControlPlane>(&()), owner).await?;
        let plane =
            plane.unwrap_or(json!({"metadata": {"namespace": self.backup.namespace()}, "spec": {"version": ""}}));
        let given = ControlPlane::deserialize(&plane).map_err(|error| Problem::invalid("spec.controlPlane", error))?;
        let platform =
            self.slot.common.offer(&given, given.spec.class_name.as_ref(), None, None, self.settings, self.pass)?;
        let (whole, _) = platform.apply(&given, &plane["spec"])?;
        Ok(Etcd::new("usual", Pods::new(&whole.spec, self.settings, None).etcd()))
    }

    async fn note(&mut self, note: &Note) -> Result<(), Halt> {
        match self.backup.annotations().get(NOTE_ANNOTATION) == Some(&note.text()) {
            true => Ok(()),
            false => self.pass.annotate(NOTE_ANNOTATION, &note.text()).await,
        }
    }

    async fn keep_contents(&mut self, sealed: Vec<u8>) -> Result<(), Halt> {
        let name = contents_secret(&self.backup.name_any());
        let claim = self.pass.secret(&name).await?.map(|found| Claim::new(&found.metadata));
        let wanted = secret(&self.backup.metadata, &name, "Opaque", [(Mount::CONTENTS_FILE.into(), sealed)].into());
        self.pass.apply(&wanted, claim.as_ref(), Lifetime::Owned).await.map(drop)
    }

    async fn check_volume(&mut self, location: &Location) -> Result<(), Halt> {
        let Some(name) = location.claim_name() else { return Ok(()) };
        names::check_object_name("store.volume.claimName", name)?;
        self.pass.group(&self.slot.common.claims, &names::app_label("Backups", &self.backup.spec.control_plane));
        match self.pass.get(&self.slot.common.claims, name).await? {
            Some(claim) if !claim.is_lost && !claim.is_terminating => Ok(()),
            _ => Err(Problem::new(Reason::DataLost, format!("its volume, the claim {name:?}, is gone")).into()),
        }
    }

    /// Reads what a backup says of itself from its store.
    async fn fetch(&mut self, location: Location, fingerprint: Option<String>) -> Result<Note, Halt> {
        let keys = keys(&location, self.pass).await?;
        self.check_volume(&location).await?;
        let State::Serving(address) =
            self.run(Needs::new(Job { task: Task::Fetch, location: Some(location.clone()) })?).await?
        else {
            return Err(Halt::Outdated);
        };
        self.pass.give_way();
        let failed = |why: String| {
            Problem::new(Reason::RequestFailed, format!("couldn't read from its pod on port {FETCH_PORT}: {why}"))
        };
        let fetched = receive(address).await.map_err(|error| failed(format!("{error:#}")))?;
        let contents = keys.open(&fetched.contents.0).map_err(|error| failed(format!("{error:#}")))?;
        let (cluster, index) = (contents.record["identity"].as_str().map(String::from), contents.index);
        self.keep_contents(fetched.contents.0).await?;
        let note = Note { location: Location { path: fetched.path, ..location }, fingerprint, cluster, index };
        self.note(&note).await.map(|()| note)
    }

    /// It is ready only while it could be restored, as far as the host can tell.
    async fn vouch(&mut self, note: Note) -> Result<String, Halt> {
        let (location, index) = (&note.location, note.index.as_ref().ok_or(Halt::Outdated)?);
        self.report.details = BackupState {
            location: Some(location.url()),
            taken_at: Some(Time(index.taken_at)),
            kubernetes_version: Some(index.kubernetes_version.clone()),
            revision: Some(index.revision),
            size: index.size.try_into().ok(),
            last_failure: None,
        };
        let keys = keys(location, self.pass).await?;
        if note.fingerprint.as_ref().is_some_and(|wanted| !keys.fingerprints().any(|each| each == **wanted)) {
            let message = format!(
                "keySecret: Secret {:?} no longer has the key that it was made with; add it again",
                location.key_secret.name
            );
            return Err(Problem::new(Reason::KeyMissing, message).into());
        }
        self.check_volume(location).await?;
        if self.pass.secret(&contents_secret(&self.backup.name_any())).await?.is_none() {
            self.fetch(location.clone(), note.fingerprint.clone()).await?;
        }
        self.slot.clear(self.pass).await?;
        Ok(format!("Its {} keys were read back and restored into a scratch etcd", index.keys))
    }
}

async fn receive(address: IpAddr) -> anyhow::Result<Fetched> {
    let mut bytes = Vec::new();
    let read = async { TcpStream::connect((address, FETCH_PORT)).await?.take(4 << 20).read_to_end(&mut bytes).await };
    timeout(Duration::from_secs(5), read).await??;
    Ok(serde_json::from_slice(&bytes)?)
}
