//! A control plane's own Backups.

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
    /// None if there is none, or it doesn't apply.
    pub fn backup_policy(&self) -> Option<&BackupPolicy> {
        self.spec.backup.as_ref().filter(|_| self.record.external_prefix.is_none())
    }

    pub fn can_be_rebuilt(&self) -> bool {
        self.etcd().is_some_and(|etcd| etcd.spec.settings.storage.is_none_or(|storage| !storage.ephemeral))
    }

    pub(super) fn check_backups(&mut self) -> Result<(), Problem> {
        self.spec.backup.as_ref().map(check_policy).transpose()?;
        let ignored = [
            (
                self.spec.backup.is_some() && self.backup_policy().is_none(),
                "spec.backup: an external etcd is yours to back up",
            ),
            (
                self.spec.recovery_policy.is_some() && !self.can_be_rebuilt(),
                "spec.recoveryPolicy: needs a managed etcd with volumes",
            ),
        ];
        self.ignored.extend(ignored.into_iter().filter(|(holds, _)| *holds).map(|(_, why)| why.into()));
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

    /// Tells one attempt at an upgrade from an earlier one.
    pub fn upgrade_suffix(&self) -> String {
        let (uid, generation) =
            (self.resource.uid().unwrap_or_default(), self.resource.metadata.generation.unwrap_or(0));
        format!("before-{}-{uid:.4}{generation}", self.version.tag.to_lowercase().replace(['_', '.'], "-"))
    }
}

pub fn origin_backup(resource: &ControlPlane, name: &str, stored: &StoredBackup) -> Backup {
    Backup::new(
        name,
        BackupSpec { control_plane: resource.name_any(), existing: Some(stored.clone()), deletion_policy: None },
    )
}
