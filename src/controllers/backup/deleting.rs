//! Decides what happens to a Backup's files when it is deleted, and deletes the Backups of control planes that are gone.
//!
//! A Backup has a finalizer only while there is work for it, so that a namespace can be deleted without the operator.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::json;

use super::Scope;
use crate::{
    api::{
        matryoshka::DeletionPolicy,
        problem::{Problem, Reason},
    },
    backup::{Job, Location, Task},
    controllers::{
        backup_store::{PlatformStore, Requester},
        deletion_timeout::DeletionTimeout,
    },
    lifecycle::{Operation, Record},
    render::backup::{BackupInfo, FINALIZER, JobRequirements, schedule::CAUSE_LABEL},
    runtime::{ReconcileError, ReconcileResult, catch_problem},
    util::time::later,
};

/// A new Backup isn't taken for an orphan, because `matryoshka undelete` and Velero create it before its ControlPlane.
const ORPHAN_GRACE: SignedDuration = SignedDuration::from_hours(1);

impl Scope<'_> {
    /// Returns where the files are, if they are to be erased along with the Backup.
    fn files_to_erase<'i>(&self, info: Option<&'i BackupInfo>) -> Option<&'i Location> {
        // With `spec.existing`, the Backup only points to files that it didn't write.
        let info = info.filter(|_| self.backup.spec.existing.is_none())?;
        // Unfinished files are of no use, and only the platform's store removes them by itself.
        let is_litter = info.index.is_none() && !info.location.is_in_platform_store();
        let is_erased = self.backup.spec.deletion_policy.map_or(is_litter, |policy| policy == DeletionPolicy::Delete);
        is_erased.then_some(&info.location)
    }

    /// Returns the operations in the namespace that read this Backup.
    fn readers(&mut self) -> impl Iterator<Item = Operation> + use<> {
        let name = self.backup.metadata.name.clone();
        let records = self.ctx.all(&self.slot.caches.config_maps).into_iter();
        let operations = records.filter_map(|map| Record::read("", &map.contents).ok()?.operation);
        operations.filter(move |operation| operation.backup == name)
    }

    /// The ControlPlane controller adds the finalizer to a Backup that it restores, and this removes it afterwards.
    pub(super) async fn ensure_finalizer(&mut self, info: Option<&BackupInfo>) -> ReconcileResult<()> {
        if self.files_to_erase(info).is_some() {
            return self.ctx.add_finalizer(&self.backup.metadata, FINALIZER).await;
        }
        let others: Vec<&String> = self.backup.finalizers().iter().filter(|name| *name != FINALIZER).collect();
        if others.len() < self.backup.finalizers().len() && self.readers().next().is_none() {
            self.ctx.edit_own_metadata(json!({"finalizers": others})).await?;
        }
        Ok(())
    }

    /// Deletes a Backup that the operator took, once its cluster has been deleted with its data. Otherwise short-lived
    /// control planes would fill the platform's store. Its files then expire, as after any deletion.
    pub(super) async fn delete_if_orphaned(&mut self, info: Option<&BackupInfo>) -> ReconcileResult<()> {
        let finished = info.filter(|info| info.index.is_some());
        let created = self.backup.creation_timestamp().map(|time| time.0).unwrap_or_default();
        let grace = self.settings.backup_store.iter().map(|store| store.keep_deleted).fold(ORPHAN_GRACE, Ord::min);
        let is_saving = finished.is_none() && self.backup.spec.existing.is_none();
        let is_kept = !self.backup.labels().contains_key(CAUSE_LABEL)
            || finished.is_some_and(|info| !info.location.is_in_platform_store())
            || (!is_saving && Timestamp::now() < later(created, grace));
        let is_orphan = match (info.filter(|info| info.index.is_some() || info.cluster.is_some()), self.peek_record()) {
            _ if is_kept => false,
            (Some(info), Some(Ok(record))) if record.identity.is_some() && record.identity != info.cluster => true,
            // The data of a deleted control plane is kept, and so are its finished backups.
            (_, Some(_)) if finished.is_some() => false,
            _ => self.read_control_plane().await?.is_none(),
        };
        if !is_orphan || self.readers().next().is_some() {
            return Ok(());
        }
        let (name, uid) = (self.backup.name_any(), self.backup.uid().unwrap_or_default());
        let why = "its control plane has been deleted";
        self.ctx.delete(&self.slot.caches.backups, &name, &uid, DeleteParams::default(), why).await?;
        Err(ReconcileError::Conflict)
    }

    pub(super) async fn finalize(&mut self) -> ReconcileResult<()> {
        let deletion_timeout = DeletionTimeout::of(&self.backup.metadata);
        self.report.requeue_after(Duration::from_secs(5));
        if self.readers().any(|operation| operation.stage.stops_components()) {
            let message = "waiting until the restore from this Backup has finished";
            deletion_timeout.wait_for(Problem::new(Reason::Deleting, message))?;
        }
        let info = BackupInfo::from_annotations(self.backup.annotations()).ok().flatten();
        let Some(location) = self.files_to_erase(info.as_ref()) else { return Ok(()) };
        let Err(problem) = catch_problem(self.erase(location).await)? else { return Ok(()) };
        // Waiting can't help if the volume or a Secret is gone, or if the namespace is terminating. The platform's store
        // removes the files later by itself.
        let is_final = matches!(problem.reason, Reason::DataLost | Reason::Deleting | Reason::SecretMissing)
            || location.is_in_platform_store();
        let problem = if is_final { problem } else { deletion_timeout.wait_for(problem)? };
        let message = format!("{} was not deleted: {problem}", location.url());
        // Files in a bucket stay until somebody removes them, so only those need a record that outlives the namespace.
        match location.is_in_platform_store() || location.claim_name().is_some() {
            true => self.ctx.event("Warning", "FilesKept", &message).await,
            false => self.ctx.record_left_behind("FilesKept", &message).await,
        }
        Ok(())
    }

    /// Deleting a namespace must never erase a backup. No job can start in a terminating namespace, but the platform's
    /// store needs no job, so for that store this checks the namespace.
    async fn erase(&mut self, location: &Location) -> ReconcileResult<()> {
        if !location.is_in_platform_store() {
            self.check_volume(location).await?;
            let job = Job { task: Task::Delete, location: Some(location.clone()) };
            return self.run_job(JobRequirements::new(job)?).await.map(drop);
        }
        if self.ctx.is_namespace_deleted().await? {
            return Ok(());
        }
        let path = location.path.clone();
        let erase = async move |store: &PlatformStore, requester: &Requester| store.erase(&path, requester).await;
        self.ask_store(&location.path, erase).await
    }
}
