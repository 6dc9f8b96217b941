//! Finds a backup in the platform's store, for `matryoshka restore` and `matryoshka undelete`.

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PostParams},
    core::ObjectMeta,
};
use serde_json::json;

use super::{
    backup, backups, describe,
    follow::{Confirmation, Follower},
    object_name, terminal,
};
use crate::{
    api::matryoshka::{Backup, BackupStore, StoredBackup, StoredBackupState},
    client::HostCluster,
    render::backup::{check_stored_backup, grant_suffix, schedule::CAUSE_LABEL},
};

/// Why a backup couldn't be opened.
struct Refusal {
    error: anyhow::Error,
    reason: String,
    /// The ConfigMap that would give access, as `NAMESPACE/NAME`.
    required_grant: Option<String>,
}

/// Creates a Backup that points to a backup in the platform's store, and returns it once it is ready. The inner error
/// means that there is no such backup, or no such store.
pub async fn open(
    host: &HostCluster,
    name: &str,
    path: Option<String>,
    confirmation: &Confirmation,
    follower: &mut Follower<'_>,
) -> anyhow::Result<anyhow::Result<Backup>> {
    let path = path.map_or(format!("{}/{name}", host.namespace), |path| path.trim_matches('/').into());
    let stored = StoredBackup { store: BackupStore::of_platform(), key_secret: None, path };
    check_stored_backup(&stored, "").ok().context("--path: must be NAMESPACE/NAME or NAMESPACE/NAME/ID")?;
    let (error, grant) = match try_to_open(host, name, &stored, follower).await? {
        Ok(backup) => return Ok(Ok(backup)),
        Err(Refusal { error, required_grant: Some(grant), .. }) => (error, grant),
        Err(Refusal { error, reason, .. }) if ["NoBackup", "InvalidSpec"].contains(&&*reason) => return Ok(Err(error)),
        Err(Refusal { error, .. }) => return Err(error),
    };
    // A tenant could have changed the Backup's path meanwhile, to be granted another tenant's backup.
    let grant = grant.split_once('/').filter(|(_, grant)| grant.ends_with(&grant_suffix(&stored.path)));
    let (namespace, grant) = grant.context("the Backup was changed while it was being opened; try again")?;
    let grants = Api::<ConfigMap>::namespaced(host.client.clone(), &object_name(namespace)?);
    let metadata = ObjectMeta { name: Some(object_name(grant)?), ..Default::default() };
    let object = ConfigMap { metadata, ..Default::default() };
    if grants.create(&PostParams { dry_run: true, field_manager: None }, &object).await.is_err() {
        return Err(error);
    }
    let warning = format!(
        "The backup at {} was taken in another namespace, or in an earlier one of this name. This gives its data and \
         its root keys to everyone who has access to namespace {}.",
        stored.path, host.namespace
    );
    confirmation.require(name, &warning)?;
    grants.create(&PostParams::default(), &object).await?;
    let opened = try_to_open(host, name, &stored, follower).await;
    // The store remembers that this namespace may read the backup, so the grant is no longer needed.
    grants.delete(&object.name_any(), &Default::default()).await?;
    opened?.map(Ok).map_err(|refusal| refusal.error)
}

/// Creates a Backup for each other backup of the same cluster that lost its own with the namespace, so that it doesn't
/// expire. A failure is only reported, because the control plane can come back without them.
pub async fn open_others(
    host: &HostCluster,
    opened: &Backup,
    confirmation: &Confirmation,
    follower: &mut Follower<'_>,
) {
    let (name, mut paths) = (&opened.spec.control_plane, stored_state(opened).from_earlier_namespace);
    // An earlier undelete may have brought them back.
    let present = backups::list(host, Some(name)).await.unwrap_or_default();
    paths.retain(|path| !present.iter().flat_map(|backup| &backup.spec.existing).any(|stored| stored.path == *path));
    // `opened` may have needed no grant, so the user may not have been asked yet.
    let warning = format!(
        "An earlier namespace of this name took {} more backups of {name}. This gives their data and their root keys to \
         everyone who has access to namespace {}.",
        paths.len(),
        host.namespace
    );
    let confirmed = Confirmation { yes: !paths.is_empty() && confirmation.require(name, &warning).is_ok() };
    for path in paths {
        let result = match confirmed.yes {
            true => open(host, name, Some(path.clone()), &confirmed, follower).await.flatten().map(drop),
            false => Err(anyhow!("you didn't confirm access to it")),
        };
        if let Err(error) = result {
            let warning =
                format!("warning: the backup at {path} will expire, because it has no Backup: {}", describe(&error));
            terminal::tell(terminal::sanitize(&warning));
        }
    }
}

fn stored_state(backup: &Backup) -> StoredBackupState {
    backup.status.as_ref().and_then(|status| status.details.stored.clone()).unwrap_or_default()
}

/// A Backup that fails is deleted, so that the operator stops retrying. It only points to the store, so no data is lost.
async fn try_to_open(
    host: &HostCluster,
    name: &str,
    stored: &StoredBackup,
    follower: &mut Follower<'_>,
) -> anyhow::Result<Result<Backup, Refusal>> {
    let created = backup::create(host, name, None, Some(stored.clone())).await?;
    let error = match follower.await_backup_to_restore(&created).await {
        Ok((backup, _)) => {
            // Without the label, an automatic backup would never be pruned.
            if let Some(cause) = stored_state(&backup).cause {
                let patch = Patch::Merge(json!({"metadata": {"labels": {CAUSE_LABEL: cause}}}));
                host.api::<Backup>().patch(&created, &Default::default(), &patch).await?;
            }
            return Ok(Ok(backup));
        }
        Err(error) => error,
    };
    let backups = host.api::<Backup>();
    let status = backups.get(&created).await?.status.unwrap_or_default();
    backups.delete(&created, &Default::default()).await?;
    let reason = status.ready().map(|ready| ready.reason.clone()).unwrap_or_default();
    Ok(Err(Refusal { error, reason, required_grant: status.details.required_grant }))
}
