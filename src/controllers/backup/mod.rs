//! Makes a Backup good, and keeps it honest. The work is a pod's; a pass only starts it and notes its result.

mod saving;

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{ResourceExt, api::ApiResource};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{
    deletion_timeout::DeletionTimeout,
    jobs::{JobSlot, JobState},
    observed::{Caches, backups::keys},
};
use crate::{
    api::{
        matryoshka::{Backup, BackupState, ControlPlane, DeletionPolicy, Etcd},
        names,
        problem::{Problem, Reason},
    },
    backup::{FETCH_PORT, Fetched, Job, Location, Mount, Task},
    lifecycle::Record,
    render::{
        Settings,
        backup::{
            BackupInfo, INFO_ANNOTATION, JobRequirements, JobTemplate, check_stored, contents_secret, stored_location,
        },
        control_plane::{ChildNames, Pods},
        secret,
    },
    runtime::{Controller, Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult, Report},
};

pub struct Backups {
    pub caches: Arc<Caches>,
    pub settings: Settings,
}

/// One pass over one Backup.
struct Work<'a> {
    backup: &'a Backup,
    settings: &'a Settings,
    slot: JobSlot<'a>,
    ctx: &'a mut ReconcileContext,
    report: &'a mut Report<BackupState>,
}

impl Backups {
    fn work<'a>(
        &'a self,
        backup: &'a Backup,
        ctx: &'a mut ReconcileContext,
        report: &'a mut Report<BackupState>,
    ) -> Work<'a> {
        let slot = JobSlot { caches: &self.caches, app: names::app_label("Backup", &backup.name_any()) };
        Work { backup, settings: &self.settings, slot, ctx, report }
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
        ctx: &mut ReconcileContext,
        report: &mut Report<BackupState>,
        (): &mut (),
    ) -> ReconcileResult<String> {
        names::check_object_name("spec.controlPlane", &backup.spec.control_plane)?;
        let mut work = self.work(backup, ctx, report);
        let note = match (BackupInfo::of(backup.annotations())?, &backup.spec.existing) {
            (Some(note @ BackupInfo { index: Some(_), .. }), _) => note,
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
        ctx: &mut ReconcileContext,
        report: &mut Report<BackupState>,
        (): &mut (),
    ) -> ReconcileResult<()> {
        let patience = DeletionTimeout::of(&backup.metadata);
        report.requeue_after(Duration::from_secs(5));
        let operations = ctx
            .all(&self.caches.config_maps)
            .into_iter()
            .filter_map(|map| Record::read("", &map.contents).ok()?.operation);
        let mut readers = operations.filter(|it| it.stage.stops_components() && it.backup == backup.metadata.name);
        if readers.next().is_some() {
            patience.wait_for(Problem::new(Reason::Deleting, "a restore is reading it"))?;
        }
        let is_kept = backup.spec.existing.is_some() || backup.spec.deletion_policy == Some(DeletionPolicy::Retain);
        let Some(BackupInfo { location, .. }) =
            BackupInfo::of(backup.annotations()).ok().flatten().filter(|_| !is_kept)
        else {
            return Ok(());
        };
        let mut work = self.work(backup, ctx, report);
        let forget = async {
            work.check_volume(&location).await?;
            work.run(JobRequirements::new(Job { task: Task::Forget, location: Some(location.clone()) })?).await
        };
        let problem = match forget.await {
            Err(ReconcileError::Problem(problem)) => problem,
            other => return other.map(drop),
        };
        // No pod starts in a namespace that is being deleted, which is what keeps that from emptying a bucket.
        let is_hopeless = matches!(problem.reason, Reason::DataLost | Reason::Deleting | Reason::SecretMissing);
        let problem = if is_hopeless { problem } else { patience.wait_for(problem)? };
        ctx.event("Warning", "FilesKept", &format!("{} is left as it is: {problem}", location.url())).await;
        Ok(())
    }
}

impl Work<'_> {
    /// Fails until the pod is done or serves, and tries again for as long as it takes.
    async fn run(&mut self, needs: JobRequirements) -> ReconcileResult<JobState> {
        let runner = JobTemplate::new(&self.etcd().await?, self.settings)?;
        match self.slot.run(&self.backup.name_any(), &runner, &needs, self.ctx, self.report).await? {
            JobState::Running(problem) => Err(problem.into()),
            JobState::Failed(failure, pod) => {
                let metadata = &self.backup.metadata;
                let since = metadata.deletion_timestamp.as_ref().or(metadata.creation_timestamp.as_ref());
                self.slot.retry(&pod, since.map_or(Timestamp::now(), |time| time.0), self.ctx, self.report).await?;
                self.report.details.last_failure = Some(failure.message.clone());
                Err(Problem::new(Reason::JobFailed, format!("{}. It is tried again", failure.message)).into())
            }
            state => Ok(state),
        }
    }

    /// The one whose pods ours are like. Before there is one, and after, that is what the platform would make.
    async fn etcd(&mut self) -> ReconcileResult<Etcd> {
        let owner = &self.backup.spec.control_plane;
        if let Some(etcd) = self.ctx.read(&ApiResource::erase::<Etcd>(&()), &ChildNames::of(owner).etcd).await? {
            return Ok(etcd);
        }
        let plane: Option<Value> = self.ctx.read(&ApiResource::erase::<ControlPlane>(&()), owner).await?;
        let plane =
            plane.unwrap_or(json!({"metadata": {"namespace": self.backup.namespace()}, "spec": {"version": ""}}));
        let given = ControlPlane::deserialize(&plane).map_err(|error| Problem::invalid("spec.controlPlane", error))?;
        let platform =
            self.slot.caches.offer(&given, given.spec.class_name.as_ref(), None, None, self.settings, self.ctx)?;
        let (whole, _) = platform.apply(&given, &plane["spec"])?;
        Ok(Etcd::new("usual", Pods::new(&whole.spec, self.settings, None).etcd()))
    }

    async fn note(&mut self, note: &BackupInfo) -> ReconcileResult<()> {
        match self.backup.annotations().get(INFO_ANNOTATION) == Some(&note.text()) {
            true => Ok(()),
            false => self.ctx.annotate(INFO_ANNOTATION, &note.text()).await,
        }
    }

    async fn keep_contents(&mut self, sealed: Vec<u8>) -> ReconcileResult<()> {
        let name = contents_secret(&self.backup.name_any());
        let claim = self.ctx.secret(&name).await?.map(|found| Ownership::new(&found.metadata));
        let wanted = secret(&self.backup.metadata, &name, "Opaque", [(Mount::CONTENTS_FILE.into(), sealed)].into());
        self.ctx.apply(&wanted, claim.as_ref(), Lifetime::Owned).await.map(drop)
    }

    async fn check_volume(&mut self, location: &Location) -> ReconcileResult<()> {
        let Some(name) = location.claim_name() else { return Ok(()) };
        names::check_object_name("store.volume.claimName", name)?;
        self.ctx.group(&self.slot.caches.claims, &names::app_label("Backups", &self.backup.spec.control_plane));
        match self.ctx.get(&self.slot.caches.claims, name).await? {
            Some(claim) if !claim.is_lost && !claim.is_terminating => Ok(()),
            _ => Err(Problem::new(Reason::DataLost, format!("its volume, the claim {name:?}, is gone")).into()),
        }
    }

    /// Reads what a backup says of itself from its store.
    async fn fetch(&mut self, location: Location, fingerprint: Option<String>) -> ReconcileResult<BackupInfo> {
        let keys = keys(&location, self.ctx).await?;
        self.check_volume(&location).await?;
        let JobState::Serving(address) =
            self.run(JobRequirements::new(Job { task: Task::Fetch, location: Some(location.clone()) })?).await?
        else {
            return Err(ReconcileError::Conflict);
        };
        self.ctx.release_permit();
        let failed = |why: String| {
            Problem::new(Reason::RequestFailed, format!("couldn't read from its pod on port {FETCH_PORT}: {why}"))
        };
        let fetched = receive(address).await.map_err(|error| failed(format!("{error:#}")))?;
        let contents = keys.open(&fetched.contents.0).map_err(|error| failed(format!("{error:#}")))?;
        let (cluster, index) = (contents.record["identity"].as_str().map(String::from), contents.index);
        self.keep_contents(fetched.contents.0).await?;
        let note = BackupInfo { location: Location { path: fetched.path, ..location }, fingerprint, cluster, index };
        self.note(&note).await.map(|()| note)
    }

    /// It is ready only while it could be restored, as far as the host can tell.
    async fn vouch(&mut self, note: BackupInfo) -> ReconcileResult<String> {
        let (location, index) = (&note.location, note.index.as_ref().ok_or(ReconcileError::Conflict)?);
        self.report.details = BackupState {
            location: Some(location.url()),
            taken_at: Some(Time(index.taken_at)),
            kubernetes_version: Some(index.kubernetes_version.clone()),
            revision: Some(index.revision),
            size: index.size.try_into().ok(),
            last_failure: None,
        };
        let keys = keys(location, self.ctx).await?;
        if note.fingerprint.as_ref().is_some_and(|wanted| !keys.fingerprints().any(|each| each == **wanted)) {
            let message = format!(
                "keySecret: Secret {:?} no longer has the key that it was made with; add it again",
                location.key_secret.name
            );
            return Err(Problem::new(Reason::KeyMissing, message).into());
        }
        self.check_volume(location).await?;
        if self.ctx.secret(&contents_secret(&self.backup.name_any())).await?.is_none() {
            self.fetch(location.clone(), note.fingerprint.clone()).await?;
        }
        self.slot.clear(self.ctx).await?;
        Ok(format!("Its {} keys were read back and restored into a scratch etcd", index.keys))
    }
}

async fn receive(address: IpAddr) -> anyhow::Result<Fetched> {
    let mut bytes = Vec::new();
    let read = async { TcpStream::connect((address, FETCH_PORT)).await?.take(4 << 20).read_to_end(&mut bytes).await };
    timeout(Duration::from_secs(5), read).await??;
    Ok(serde_json::from_slice(&bytes)?)
}
