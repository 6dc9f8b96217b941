//! Decides where a backup is stored, what is recorded about it, and when the next one is due.

mod pod;
pub mod schedule;

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim,
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, core::ObjectMeta};
pub use pod::{JOB_CONTAINER, JobRequirements, JobTemplate};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Settings,
    inputs::{Source, SourceKind},
    quantity,
};
use crate::{
    api::{
        matryoshka::{Backup, BackupPolicy, BackupStore, SecretSelector, StoredBackup},
        names::{self, Limit},
        problem::Problem,
    },
    backup::{Index, Location, Mount, protocol::STORE_PORT},
    util::{encoding::without_nulls, hash::short_hash},
};

/// The finalizer of a Backup whose files are to be erased, or that a restore reads.
pub const FINALIZER: &str = "matryoshka.onmetal.de/backup-files";

/// Where the platform's backup store runs.
#[derive(Clone, Debug)]
pub struct StoreSettings {
    pub namespace: String,
    /// The name of its Service, which is also the prefix of its Secrets' names.
    pub name: String,
    /// How long the files of a backup stay after its Backup is gone.
    pub keep_deleted: SignedDuration,
}

impl StoreSettings {
    pub fn hostname(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    pub fn url(&self) -> String {
        format!("https://{}:{STORE_PORT}", self.hostname())
    }

    /// Returns the name of the Secret with the platform's age key.
    pub fn key_secret(&self) -> String {
        format!("{}-key", self.name)
    }

    /// Returns the name of the Secret with the store's certificate and the operator's token.
    pub fn serving_secret(&self) -> String {
        format!("{}-tls", self.name)
    }
}

/// Returns the name of the ConfigMap that lets the namespace with this UID read the backups at `path`.
pub fn grant_name(namespace_uid: &str, path: &str) -> String {
    format!("backup-access-{namespace_uid}-{}", grant_suffix(path))
}

pub fn grant_suffix(path: &str) -> String {
    short_hash(path, 12)
}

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
    /// The last check of the files on a volume or in a bucket.
    #[serde(default)]
    pub check: Option<FileCheck>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileCheck {
    pub at: Timestamp,
    /// The UID of the volume claim that was checked. A new claim of the same name may be empty.
    pub claim: Option<String>,
    pub is_missing: bool,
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

/// Returns the name of the Secret that holds a Backup's encrypted keys and spec. For the platform's store, it also
/// holds the backup's own key and the token of its directory.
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
    if stored.key_secret.is_none() && stored.store.platform.is_none() {
        return Err(Problem::invalid(format!("{field}.keySecret"), "is required for a volume or a bucket"));
    }
    check_store(&stored.store, stored.key_secret.as_ref(), field)
}

fn check_store(store: &BackupStore, key: Option<&SecretSelector>, field: &str) -> Result<(), Problem> {
    let check_name = |name: &str, path: &str| names::check_object_name(format!("{field}.{path}"), name);
    key.map_or(Ok(()), |key| check_name(&key.name, "keySecret"))?;
    let given = [store.platform.is_some(), store.volume.is_some(), store.s3.is_some()];
    if given.into_iter().filter(|is_given| *is_given).count() > 1 {
        return Err(Problem::invalid(format!("{field}.store"), "give one of platform, volume and s3"));
    }
    match (&store.volume, &store.s3) {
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

/// Returns the store that a policy asks for, or the default one.
pub fn chosen_store(policy: &BackupPolicy, settings: &Settings) -> BackupStore {
    let store = policy.store.clone().unwrap_or_default();
    let is_default = store.volume.is_none() && store.s3.is_none();
    if is_default && settings.backup_store.is_some() { BackupStore::of_platform() } else { store }
}

/// Fills in the defaults, so that a recorded location stays valid if one of them changes.
fn locate(backup: &Backup, mut store: BackupStore, key_secret: Option<&SecretSelector>, path: String) -> Location {
    let named = |name| SecretSelector { name, key: String::new() };
    if store.platform.is_some() {
        return Location { store, key_secret: named(contents_secret(&backup.name_any())), path };
    }
    if store.s3.is_none() {
        // The path is NAMESPACE/NAME or NAMESPACE/NAME/ID.
        let control_plane = path.split('/').nth(1).unwrap_or_default();
        store.volume.get_or_insert_default().claim_name.get_or_insert(format!("{control_plane}-backups"));
    }
    let key_secret = key_secret.cloned().unwrap_or(named(default_key_secret(&backup.spec.control_plane)));
    Location { store, key_secret, path }
}

pub fn stored_location(backup: &Backup, stored: &StoredBackup) -> Location {
    locate(backup, stored.store.clone(), stored.key_secret.as_ref(), stored.path.trim_matches('/').into())
}

/// Returns where to write a new backup. The directory's name starts with the time, so that the newest backup sorts
/// last, and ends with part of the UID, so that the name is unique.
pub fn new_location(backup: &Backup, policy: &BackupPolicy, settings: &Settings) -> Location {
    let owner = &backup.spec.control_plane;
    let created = backup.creation_timestamp().map(|time| time.0).unwrap_or_default();
    let id = format!("{}-{:.8}", created.strftime("%Y%m%d-%H%M%S"), backup.uid().unwrap_or_default());
    let path = format!("{}/{owner}/{id}", backup.namespace().unwrap_or_default());
    locate(backup, chosen_store(policy, settings), policy.key_secret.as_ref(), path)
}

impl Location {
    pub fn is_in_platform_store(&self) -> bool {
        self.store.platform.is_some() && self.store.s3.is_none()
    }

    pub fn claim_name(&self) -> Option<&String> {
        let is_elsewhere = self.store.s3.is_some() || self.store.platform.is_some();
        if is_elsewhere { None } else { self.store.volume.as_ref()?.claim_name.as_ref() }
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
        if self.is_in_platform_store() {
            return format!("platform://{}", self.path);
        }
        let Some(bucket) = &self.store.s3 else {
            return format!("volume://{}/{}", self.claim_name().map_or("", String::as_str), self.path);
        };
        let parts = [&bucket.bucket, bucket.prefix.as_deref().unwrap_or_default().trim_matches('/'), &self.path];
        format!("s3://{}", parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/"))
    }
}
