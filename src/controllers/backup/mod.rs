//! Reconciles Backups. A job pod does the work, and the controller starts that pod and records its result.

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
    observed::{Caches, backups::read_keys},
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
            BackupInfo, INFO_ANNOTATION, JobRequirements, JobTemplate, check_stored_backup, contents_secret,
            stored_location,
        },
        control_plane::{ChildNames, Pods},
        secret,
    },
    runtime::{Controller, Lifetime, Ownership, ReconcileContext, ReconcileResult, Report, catch_problem},
};

pub struct Backups {
    pub caches: Arc<Caches>,
    pub settings: Settings,
}

/// The state of one reconcile of one Backup.
struct Scope<'a> {
    backup: &'a Backup,
    settings: &'a Settings,
    slot: JobSlot<'a>,
    ctx: &'a mut ReconcileContext,
    report: &'a mut Report<BackupState>,
}

impl Backups {
    fn scope<'a>(
        &'a self,
        backup: &'a Backup,
        ctx: &'a mut ReconcileContext,
        report: &'a mut Report<BackupState>,
    ) -> Scope<'a> {
        let slot = JobSlot { caches: &self.caches, app: names::app_label("Backup", &backup.name_any()) };
        Scope { backup, settings: &self.settings, slot, ctx, report }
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
        let mut scope = self.scope(backup, ctx, report);
        // The annotation has an index once the backup has been saved or fetched, so neither is done twice.
        let info = match (BackupInfo::from_annotations(backup.annotations())?, &backup.spec.existing) {
            (Some(info @ BackupInfo { index: Some(_), .. }), _) => info,
            (_, Some(stored)) => {
                check_stored_backup(stored, "spec.existing")?;
                scope.fetch(stored_location(stored), None).await?
            }
            (earlier, None) => scope.save(earlier).await?,
        };
        scope.check_restorable(info).await
    }

    async fn finalize(
        &self,
        backup: &Backup,
        ctx: &mut ReconcileContext,
        report: &mut Report<BackupState>,
        (): &mut (),
    ) -> ReconcileResult<()> {
        let deletion_timeout = DeletionTimeout::of(&backup.metadata);
        report.requeue_after(Duration::from_secs(5));
        let mut operations = ctx
            .all(&self.caches.config_maps)
            .into_iter()
            .filter_map(|map| Record::read("", &map.contents).ok()?.operation);
        if operations.any(|operation| operation.stage.stops_components() && operation.backup == backup.metadata.name) {
            let message = "waiting until the restore from this Backup has finished";
            deletion_timeout.wait_for(Problem::new(Reason::Deleting, message))?;
        }
        // With `spec.existing`, the Backup only points to files that it didn't write.
        let retains_files =
            backup.spec.existing.is_some() || backup.spec.deletion_policy == Some(DeletionPolicy::Retain);
        if retains_files {
            return Ok(());
        }
        let Ok(Some(BackupInfo { location, index, .. })) = BackupInfo::from_annotations(backup.annotations()) else {
            return Ok(());
        };
        // A bucket holds the copy that must survive the host cluster, including a mistaken deletion of Backups there.
        if location.store.s3.is_some() && index.is_some() && backup.spec.deletion_policy.is_none() {
            let message = format!("{} is kept, because spec.deletionPolicy isn't Delete", location.url());
            ctx.event("Normal", "FilesKept", &message).await;
            return Ok(());
        }
        let mut scope = self.scope(backup, ctx, report);
        let delete_files = async {
            scope.check_volume(&location).await?;
            scope.run_job(JobRequirements::new(Job { task: Task::Delete, location: Some(location.clone()) })?).await
        };
        let Err(problem) = catch_problem(delete_files.await)? else { return Ok(()) };
        // Waiting can't help if the volume or a Secret is gone, or if the namespace is terminating. No pod can start in
        // such a namespace, so deleting a namespace never empties a bucket.
        let is_permanent = matches!(problem.reason, Reason::DataLost | Reason::Deleting | Reason::SecretMissing);
        let problem = if is_permanent { problem } else { deletion_timeout.wait_for(problem)? };
        ctx.event("Warning", "FilesKept", &format!("{} was not deleted: {problem}", location.url())).await;
        Ok(())
    }
}

impl Scope<'_> {
    /// Returns a problem until the job's pod has finished or is serving. A failed pod is retried without limit.
    async fn run_job(&mut self, requirements: JobRequirements) -> ReconcileResult<JobState> {
        let template = JobTemplate::new(&self.model_etcd().await?, self.settings)?;
        match self.slot.run(&self.backup.name_any(), &template, &requirements, self.ctx, self.report).await? {
            JobState::Running(problem) => Err(problem.into()),
            JobState::Failed(failure, pod) => {
                let metadata = &self.backup.metadata;
                let since = metadata.deletion_timestamp.as_ref().or(metadata.creation_timestamp.as_ref());
                self.slot.retry(&pod, since.map_or(Timestamp::now(), |time| time.0), self.ctx, self.report).await?;
                self.report.details.last_failure = Some(failure.message.clone());
                Err(Problem::new(Reason::JobFailed, format!("{}. The job will be retried", failure.message)).into())
            }
            state => Ok(state),
        }
    }

    /// Returns the Etcd whose pod settings the job copies. If the control plane has no Etcd, this builds one from the
    /// ControlPlane's spec and class.
    async fn model_etcd(&mut self) -> ReconcileResult<Etcd> {
        let owner = &self.backup.spec.control_plane;
        if let Some(etcd) = self.ctx.read(&ApiResource::erase::<Etcd>(&()), &ChildNames::of(owner).etcd).await? {
            return Ok(etcd);
        }
        let control_plane: Option<Value> = self.ctx.read(&ApiResource::erase::<ControlPlane>(&()), owner).await?;
        let control_plane = control_plane
            .unwrap_or(json!({"metadata": {"namespace": self.backup.namespace()}, "spec": {"version": ""}}));
        let resource =
            ControlPlane::deserialize(&control_plane).map_err(|error| Problem::invalid("spec.controlPlane", error))?;
        let platform = self.slot.caches.target_platform(
            &resource,
            resource.spec.class_name.as_ref(),
            None,
            None,
            self.settings,
            self.ctx,
        )?;
        let (effective, _) = platform.apply(&resource, &control_plane["spec"])?;
        Ok(Etcd::new("usual", Pods::new(&effective.spec, self.settings, None).etcd()))
    }

    async fn record_info(&mut self, info: &BackupInfo) -> ReconcileResult<()> {
        match self.backup.annotations().get(INFO_ANNOTATION) == Some(&info.text()) {
            true => Ok(()),
            false => self.ctx.annotate(INFO_ANNOTATION, &info.text()).await,
        }
    }

    async fn ensure_contents_secret(&mut self, encrypted: Vec<u8>) -> ReconcileResult<()> {
        let name = contents_secret(&self.backup.name_any());
        let ownership = self.ctx.secret(&name).await?.map(|secret| Ownership::new(&secret.metadata));
        let wanted = secret(&self.backup.metadata, &name, "Opaque", [(Mount::CONTENTS_FILE.into(), encrypted)].into());
        self.ctx.apply(&wanted, ownership.as_ref(), Lifetime::Owned).await.map(drop)
    }

    async fn check_volume(&mut self, location: &Location) -> ReconcileResult<()> {
        let Some(name) = location.claim_name() else { return Ok(()) };
        names::check_object_name("store.volume.claimName", name)?;
        // The result is unused: the call makes a change to one of these claims trigger a reconcile.
        self.ctx.group(&self.slot.caches.claims, &names::app_label("Backups", &self.backup.spec.control_plane));
        match self.ctx.get(&self.slot.caches.claims, name).await? {
            Some(claim) if !claim.is_lost && !claim.is_terminating => Ok(()),
            _ => Err(Problem::new(Reason::DataLost, format!("the backup's volume claim {name:?} is gone")).into()),
        }
    }

    /// Reads a backup's index and encrypted contents from its store, through a job pod.
    async fn fetch(&mut self, location: Location, fingerprint: Option<String>) -> ReconcileResult<BackupInfo> {
        let keys = read_keys(&location, self.ctx).await?;
        self.check_volume(&location).await?;
        let JobState::Serving(address) =
            self.run_job(JobRequirements::new(Job { task: Task::Fetch, location: Some(location.clone()) })?).await?
        else {
            return Err(Problem::new(Reason::RequestFailed, "the job's pod exited before the backup was read").into());
        };
        self.ctx.release_concurrency_permit();
        let failed = |why: String| {
            Problem::new(Reason::RequestFailed, format!("couldn't read from the job's pod on port {FETCH_PORT}: {why}"))
        };
        let fetched = receive(address).await.map_err(|error| failed(format!("{error:#}")))?;
        let contents = keys.open(&fetched.contents.0).map_err(|error| failed(format!("{error:#}")))?;
        let cluster = contents.record["identity"].as_str().map(String::from);
        let index = contents.index;
        self.ensure_contents_secret(fetched.contents.0).await?;
        let info = BackupInfo { location: Location { path: fetched.path, ..location }, fingerprint, cluster, index };
        self.record_info(&info).await.map(|()| info)
    }

    /// Fills in the status, and checks that the key, the volume and the Secret that a restore needs still exist.
    async fn check_restorable(&mut self, info: BackupInfo) -> ReconcileResult<String> {
        let no_index = || Problem::new(Reason::RequestFailed, "the stored backup lacks its metadata; choose another");
        let location = &info.location;
        let index = info.index.as_ref().ok_or_else(no_index)?;
        self.report.details = BackupState {
            location: Some(location.url()),
            taken_at: Some(Time(index.taken_at)),
            kubernetes_version: Some(index.kubernetes_version.clone()),
            revision: Some(index.revision),
            size: index.size.try_into().ok(),
            last_failure: None,
        };
        let keys = read_keys(location, self.ctx).await?;
        if info
            .fingerprint
            .as_ref()
            .is_some_and(|wanted| !keys.fingerprints().any(|fingerprint| fingerprint == **wanted))
        {
            let message = format!(
                "keySecret: Secret {:?} no longer has the key that encrypted this backup; add that key again",
                location.key_secret.name
            );
            return Err(Problem::new(Reason::KeyMissing, message).into());
        }
        self.check_volume(location).await?;
        // This Secret is only a copy of a file in the store, so it can be fetched again.
        if self.ctx.secret(&contents_secret(&self.backup.name_any())).await?.is_none() {
            self.fetch(location.clone(), info.fingerprint.clone()).await?;
        }
        self.slot.clear(self.ctx).await?;
        Ok(format!("The backup was verified by restoring its {} keys into a temporary etcd", index.keys))
    }
}

async fn receive(address: IpAddr) -> anyhow::Result<Fetched> {
    let mut bytes = Vec::new();
    let read = async { TcpStream::connect((address, FETCH_PORT)).await?.take(4 << 20).read_to_end(&mut bytes).await };
    timeout(Duration::from_secs(5), read).await??;
    Ok(serde_json::from_slice(&bytes)?)
}
