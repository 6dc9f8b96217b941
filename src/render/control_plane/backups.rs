//! The Backups that the operator creates for a control plane, and how their jobs reach its etcd.

use kube::ResourceExt;

use super::{Plan, record::wants_ephemeral};
use crate::{
    api::{
        matryoshka::{Backup, BackupSpec, ControlPlane, EtcdConnection, SecretSelector, StoredBackup},
        names::CONTROL_PLANE_LABEL,
        problem::Problem,
    },
    lifecycle::{Record, StoreName},
    render::{
        backup::{
            check_policy, chosen_store,
            schedule::{CAUSE_LABEL, Policy},
        },
        etcd,
    },
};

/// Returns how a job reaches the etcd at `host`, with the certificates in one Secret.
fn connection(host: &str, secret: String, prefix: Option<String>) -> EtcdConnection {
    let secret = Some(SecretSelector { name: secret, key: String::new() });
    let servers = vec![etcd::client_url(host)];
    EtcdConnection { servers, certificate_authority_secret: secret.clone(), key_secret: secret, prefix }
}

/// Returns how a job reaches a control plane's own etcd.
pub fn own_connection(etcd: &str) -> EtcdConnection {
    connection(etcd, etcd::client_secret(etcd), None)
}

/// Returns how a job reaches a control plane's keys in a shared etcd.
pub fn shared_connection(store: &StoreName, namespace: &str, control_plane: &str, record: &Record) -> EtcdConnection {
    let keys = store.keys_of(namespace, control_plane, record.identity.as_ref());
    connection(&store.host(), store.object_name(control_plane), Some(keys.prefix))
}

impl Plan<'_> {
    pub fn backup_policy(&self) -> Result<Policy, Problem> {
        Policy::new(self.spec.backup.as_ref(), wants_ephemeral(self.resource), self.settings, self.own_metadata())
    }

    /// Fails if a backup of the control plane's own etcd would hold none of its data.
    pub fn check_uses_own_etcd(&self) -> Result<(), Problem> {
        let advice = "--etcd-servers leads to an etcd that can't be backed up; set spec.backup.enabled to false";
        if self.data_location().bypasses_own_etcd {
            Err(Problem::invalid("spec.apiServer.extraArgs", advice))
        } else {
            Ok(())
        }
    }

    /// Returns how a job reaches the control plane's keys in an external etcd.
    pub fn external_job_connection(&self) -> Result<EtcdConnection, Problem> {
        let missing = || Problem::invalid("spec.etcd.external", "is missing, but the data is in an external etcd");
        let external = self.external_connection().ok_or_else(missing)?;
        let has_authority = external.certificate_authority_secret.is_some();
        // Like the API server, this accepts a server without a scheme.
        let scheme = if has_authority { "https" } else { "http" };
        let with_scheme = |url: &String| if url.contains("://") { url.clone() } else { format!("{scheme}://{url}") };
        let servers: Vec<String> = external.servers.iter().map(with_scheme).collect();
        if !has_authority && servers.iter().any(|url| !url.starts_with("http://")) {
            let advice = "is needed to back up this etcd. Set it, or set spec.backup.enabled to false";
            return Err(Problem::invalid("spec.etcd.external.certificateAuthoritySecret", advice));
        }
        let prefix = format!("{}/", self.data_location().prefix.trim_end_matches('/'));
        Ok(EtcdConnection { servers, prefix: Some(prefix), ..external })
    }

    pub(super) fn check_backups(&mut self) -> Result<(), Problem> {
        self.spec.backup.as_ref().map(check_policy).transpose()?;
        let has_unused_key = self.spec.backup.as_ref().is_some_and(|policy| {
            policy.key_secret.is_some() && chosen_store(policy, self.settings).platform.is_some()
        });
        let ignored = [
            (
                has_unused_key,
                "spec.backup.keySecret: in the platform's store, each backup has a key of its own; to use yours, set \
                 spec.backup.store",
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
