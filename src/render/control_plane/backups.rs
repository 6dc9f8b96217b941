//! The Backups that the operator creates for a control plane.

use kube::ResourceExt;

use super::Plan;
use crate::{
    api::{
        matryoshka::{Backup, BackupPolicy, BackupSpec, ControlPlane, StoredBackup},
        names::CONTROL_PLANE_LABEL,
        problem::Problem,
    },
    render::backup::{check_policy, schedule::CAUSE_LABEL},
};

impl Plan<'_> {
    /// Returns None if the spec has no policy, or if etcd is external.
    pub fn backup_policy(&self) -> Option<&BackupPolicy> {
        if self.record.datastore.is_external() { None } else { self.spec.backup.as_ref() }
    }

    pub(super) fn check_backups(&mut self) -> Result<(), Problem> {
        self.spec.backup.as_ref().map(check_policy).transpose()?;
        let ignored = [
            (
                self.spec.backup.is_some() && self.backup_policy().is_none(),
                "spec.backup: the operator doesn't back up an external etcd; back it up yourself",
            ),
            (
                self.spec.recovery_policy.is_some() && !self.record.has_volumes(),
                "spec.recoveryPolicy: needs a managed etcd with volumes",
            ),
        ];
        self.ignored.extend(ignored.into_iter().filter(|(is_ignored, _)| *is_ignored).map(|(_, why)| why.into()));
        Ok(())
    }

    pub fn backup(&self, cause: &str, suffix: &str) -> Backup {
        let spec = BackupSpec { control_plane: self.name.clone(), existing: None, deletion_policy: None };
        let mut backup = Backup::new(&format!("{}-{suffix}", self.name), spec);
        backup
            .labels_mut()
            .extend([(CAUSE_LABEL.into(), cause.into()), (CONTROL_PLANE_LABEL.into(), self.name.clone())]);
        backup
    }
}

/// Returns the Backup that points to the stored backup in `spec.restoreFrom.existing`.
pub fn origin_backup(resource: &ControlPlane, name: &str, stored: &StoredBackup) -> Backup {
    Backup::new(
        name,
        BackupSpec { control_plane: resource.name_any(), existing: Some(stored.clone()), deletion_policy: None },
    )
}
