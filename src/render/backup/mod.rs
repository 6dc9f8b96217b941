//! Decides where a backup is stored, what is recorded about it, and when the next one is due.

mod pod;
pub mod schedule;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{ResourceExt, core::ObjectMeta};
pub use pod::{JOB_CONTAINER, JobRequirements, JobTemplate};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    inputs::{Source, SourceKind},
    quantity,
};
use crate::{
    api::{
        matryoshka::{Backup, BackupPolicy, BackupStore, SecretSelector, StoredBackup},
        names::{self, Limit},
        problem::Problem,
    },
    backup::{Index, Location, Mount},
    util::encoding::without_nulls,
};

/// Holds a Backup's [`BackupInfo`]. It is an annotation because tools that restore objects drop the status.
pub const INFO_ANNOTATION: &str = "matryoshka.onmetal.de/backup";

/// Where a backup is stored and what it holds. This is stored in an annotation, so give new fields defaults and never
/// rename a field.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackupInfo {
    /// The location is recorded before anything is written there.
    pub location: Location,
    /// The fingerprint of the encryption key. None for a backup that was found in a store.
    pub fingerprint: Option<String>,
    /// Identifies the cluster that the backup came from. It is a copy of `lifecycle::Record::identity`.
    pub cluster: Option<String>,
    /// None until the backup has been verified.
    pub index: Option<Index>,
}

impl BackupInfo {
    pub fn from_annotations(annotations: &BTreeMap<String, String>) -> Result<Option<Self>, Problem> {
        let info = annotations.get(INFO_ANNOTATION).map(|text| serde_json::from_str(text)).transpose();
        info.map_err(|error| Problem::invalid(INFO_ANNOTATION, format!("the annotation is damaged: {error}")))
    }

    pub fn text(&self) -> String {
        without_nulls(json!(self)).to_string()
    }
}

/// Returns the name of the Secret that holds a Backup's encrypted keys and spec.
pub fn contents_secret(backup: &str) -> String {
    names::fit(&format!("{backup}-contents"), Limit::Deployment)
}

pub fn default_key_secret(control_plane: &str) -> String {
    format!("{control_plane}-backup-key")
}

pub fn check_policy(policy: &BackupPolicy) -> Result<(), Problem> {
    policy.schedule.as_deref().map(schedule::parse).transpose()?;
    let store = policy.store.clone().unwrap_or_default();
    if store.s3.is_some() && policy.key_secret.is_none() {
        return Err(Problem::invalid("spec.backup.keySecret", "is required with s3"));
    }
    check_store(&store, policy.key_secret.as_ref(), "spec.backup")
}

pub fn check_stored_backup(stored: &StoredBackup, field: &str) -> Result<(), Problem> {
    let parts: Vec<&str> = stored.path.trim_matches('/').split('/').collect();
    if !(2..=3).contains(&parts.len()) || !parts.iter().all(|part| names::is_subdomain(part)) {
        return Err(Problem::invalid(format!("{field}.path"), "must be NAMESPACE/NAME or NAMESPACE/NAME/ID"));
    }
    check_store(&stored.store, Some(&stored.key_secret), field)
}

fn check_store(store: &BackupStore, key: Option<&SecretSelector>, field: &str) -> Result<(), Problem> {
    let check_name = |name: &str, path: &str| names::check_object_name(format!("{field}.{path}"), name);
    key.map_or(Ok(()), |key| check_name(&key.name, "keySecret"))?;
    match (&store.volume, &store.s3) {
        (Some(_), Some(_)) => Err(Problem::invalid(format!("{field}.store"), "give either volume or s3")),
        (Some(volume), _) if volume.size.as_ref().is_some_and(|size| quantity::bytes(size) < Some(1)) => {
            Err(Problem::invalid(format!("{field}.store.volume.size"), "must be a size, such as 8Gi"))
        }
        (Some(volume), _) => {
            volume.claim_name.as_ref().map_or(Ok(()), |name| check_name(name, "store.volume.claimName"))
        }
        (_, Some(bucket)) => {
            check_name(&bucket.credentials_secret.name, "store.s3.credentialsSecret")?;
            bucket.ca_secret.as_ref().map_or(Ok(()), |authority| check_name(&authority.name, "store.s3.caSecret"))
        }
        (None, None) => Ok(()),
    }
}

/// Fills in the volume claim's default name, so that a recorded location stays valid if that default changes.
fn locate(mut store: BackupStore, key_secret: SecretSelector, path: String) -> Location {
    if store.s3.is_none() {
        // The path is NAMESPACE/NAME or NAMESPACE/NAME/ID.
        let control_plane = path.split('/').nth(1).unwrap_or_default();
        store.volume.get_or_insert_default().claim_name.get_or_insert(format!("{control_plane}-backups"));
    }
    Location { store, key_secret, path }
}

pub fn stored_location(stored: &StoredBackup) -> Location {
    locate(stored.store.clone(), stored.key_secret.clone(), stored.path.trim_matches('/').into())
}

/// Returns where to write a new backup. The directory's name starts with the time, so that the newest backup sorts
/// last, and ends with part of the UID, so that the name is unique.
pub fn new_location(backup: &Backup, policy: &BackupPolicy) -> Location {
    let owner = &backup.spec.control_plane;
    let created = backup.creation_timestamp().map(|time| time.0).unwrap_or_default();
    let id = format!("{}-{:.8}", created.strftime("%Y%m%d-%H%M%S"), backup.uid().unwrap_or_default());
    let key =
        policy.key_secret.clone().unwrap_or(SecretSelector { name: default_key_secret(owner), key: String::new() });
    locate(
        policy.store.clone().unwrap_or_default(),
        key,
        format!("{}/{owner}/{id}", backup.namespace().unwrap_or_default()),
    )
}

impl Location {
    pub fn claim_name(&self) -> Option<&String> {
        if self.store.s3.is_some() { None } else { self.store.volume.as_ref()?.claim_name.as_ref() }
    }

    pub fn volume_size(&self) -> u64 {
        self.store
            .volume
            .as_ref()
            .and_then(|volume| quantity::bytes(volume.size.as_ref()?))
            .unwrap_or(8 * quantity::GIB)
    }

    pub fn claim(&self, control_plane: &str) -> PersistentVolumeClaim {
        let class = self.store.volume.as_ref().and_then(|volume| volume.storage_class_name.clone());
        let labels = Some(super::pod::app_labels(&names::app_label("Backups", control_plane)));
        let metadata = ObjectMeta { name: self.claim_name().cloned(), labels, ..Default::default() };
        super::pod::volume_claim(metadata, class, self.volume_size())
    }

    /// Returns the Secret that holds the encryption key, and the entry within that Secret.
    pub fn key(&self) -> Result<(Source, &str), Problem> {
        Ok((
            Source::new(SourceKind::Secret, &self.key_secret.name, "keySecret")?,
            self.key_secret.key_or(Mount::KEY_FILE),
        ))
    }

    /// Returns a URL to show to users.
    pub fn url(&self) -> String {
        let Some(bucket) = &self.store.s3 else {
            return format!("volume://{}/{}", self.claim_name().map_or("", String::as_str), self.path);
        };
        let parts = [&bucket.bucket, bucket.prefix.as_deref().unwrap_or_default().trim_matches('/'), &self.path];
        format!("s3://{}", parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/"))
    }
}
