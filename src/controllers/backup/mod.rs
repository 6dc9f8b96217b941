//! Reconciles Backups. A job pod does the work, and the controller starts that pod and records its result.

mod checking;
mod deleting;
mod in_platform_store;
mod saving;

use std::sync::Arc;

use in_platform_store::LastCheck;
use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::ApiResource};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    jobs::{JobSlot, JobState},
    observed::Caches,
};
use crate::{
    api::{
        matryoshka::{Backup, BackupState, ControlPlane, DeletionPolicy, Etcd},
        names,
        problem::{Problem, Reason},
    },
    lifecycle::Record,
    render::{
        Settings,
        backup::{
            BackupInfo, FINALIZER, INFO_ANNOTATION, JobRequirements, JobTemplate, check_stored_backup, contents_secret,
            stored_location,
        },
        control_plane::{ChildNames, Pods},
        secret,
    },
    runtime::{Controller, Lifetime, Ownership, ReconcileContext, ReconcileResult, Report},
    util::files::{Files, secret_files},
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
    type Memory = Option<LastCheck>;

    const FINALIZER: Option<&'static str> = Some(FINALIZER);
    const ALWAYS_ADDS_FINALIZER: bool = false;

    fn is_suspended(_: &Backup) -> bool {
        false
    }

    async fn reconcile(
        &self,
        backup: &Backup,
        ctx: &mut ReconcileContext,
        report: &mut Report<BackupState>,
        last_check: &mut Self::Memory,
    ) -> ReconcileResult<String> {
        names::check_object_name("spec.controlPlane", &backup.spec.control_plane)?;
        if backup.spec.existing.is_some() && backup.spec.deletion_policy == Some(DeletionPolicy::Delete) {
            let why = "erases nothing, because a Backup with spec.existing only points to files that it didn't write";
            report.ignored.push(format!("spec.deletionPolicy: {why}"));
        }
        let mut scope = self.scope(backup, ctx, report);
        let recorded = BackupInfo::from_annotations(backup.annotations())?;
        scope.delete_if_orphaned(recorded.as_ref()).await?;
        scope.ensure_finalizer(recorded.as_ref()).await?;
        // The annotation has an index once the backup has been saved or fetched, so neither is done twice.
        let info = match (recorded, &backup.spec.existing) {
            (Some(info @ BackupInfo { index: Some(_), .. }), _) => info,
            (_, Some(stored)) => {
                check_stored_backup(stored, "spec.existing")?;
                match stored_location(backup, stored) {
                    location if location.is_in_platform_store() => scope.find_in_platform_store(location).await?,
                    location => scope.fetch(location, None).await?,
                }
            }
            (earlier, None) => scope.save(earlier).await?,
        };
        scope.check_restorable(info, last_check).await
    }

    async fn finalize(
        &self,
        backup: &Backup,
        ctx: &mut ReconcileContext,
        report: &mut Report<BackupState>,
        _: &mut Self::Memory,
    ) -> ReconcileResult<()> {
        self.scope(backup, ctx, report).finalize().await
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

    async fn read_control_plane(&self) -> ReconcileResult<Option<Value>> {
        self.ctx.read(&ApiResource::erase::<ControlPlane>(&()), &self.backup.spec.control_plane).await
    }

    /// Reads the control plane's record without subscribing, because it changes often and a control plane has many Backups.
    fn peek_record(&self) -> Option<Result<Record, Problem>> {
        let name = ChildNames::of(&self.backup.spec.control_plane).record;
        let stored = self.slot.caches.config_maps.get(&(self.backup.namespace().unwrap_or_default(), name.clone()))?;
        Some(Record::read(&name, &stored.contents))
    }

    /// Returns the Etcd whose pod settings the job copies. If the control plane has no Etcd, this builds one from the
    /// ControlPlane's spec and class.
    async fn model_etcd(&mut self) -> ReconcileResult<Etcd> {
        let owner = &self.backup.spec.control_plane;
        if let Some(etcd) = self.ctx.read(&ApiResource::erase::<Etcd>(&()), &ChildNames::of(owner).etcd).await? {
            return Ok(etcd);
        }
        let control_plane = (self.read_control_plane().await?)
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

    /// Returns the files of the Backup's own Secret, or none if that doesn't exist.
    async fn read_secret(&mut self) -> ReconcileResult<Files> {
        Ok(self.ctx.secret(&contents_secret(&self.backup.name_any())).await?.map(secret_files).unwrap_or_default())
    }

    async fn ensure_secret(&mut self, files: Files) -> ReconcileResult<()> {
        let name = contents_secret(&self.backup.name_any());
        let ownership = self.ctx.secret(&name).await?.map(|secret| Ownership::new(&secret.metadata));
        let wanted = secret(&self.backup.metadata, &name, "Opaque", files);
        self.ctx.apply_secret(&wanted, ownership.as_ref(), Lifetime::Owned).await.map(drop)
    }
}
