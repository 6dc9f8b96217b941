//! The Backup kind, and the backup and restore fields of a ControlPlane and an Etcd.

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DeletionPolicy, SecretReference, SecretSelector, is_false};
use crate::api::{schema, status::Status};

/// What to back up.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "Backup",
    doc = "A control plane's data, root keys and spec, encrypted. It is ready once it has been read back and restored.",
    namespaced,
    shortname = "hcpb",
    status = "BackupStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Control plane", type_ = "string", json_path = ".spec.controlPlane"),
    printcolumn(name = "Taken", type_ = "date", json_path = ".status.takenAt"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.kubernetesVersion"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Location", type_ = "string", priority = 1, json_path = ".status.location")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.controlPlane == oldSelf.controlPlane && has(self.existing) == has(oldSelf.existing)",
    "message": "controlPlane can't change, and existing can't be added or removed; create another Backup",
}]))]
pub struct BackupSpec {
    /// A ControlPlane in the same namespace. Its `spec.backup` sets the store and the key.
    #[schemars(length(min = 1, max = 47))]
    pub control_plane: String,
    /// Points to a backup that is already in a store, instead of taking one. Its files are never deleted.
    pub existing: Option<StoredBackup>,
    /// Whether the files go with the Backup. Deleting the namespace never removes files from S3. Default: `Retain` in
    /// S3, except when `spec.backup.keep` prunes the Backup, and `Delete` on a volume.
    pub deletion_policy: Option<DeletionPolicy>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredBackup {
    /// The backup's store.
    pub store: BackupStore,
    /// The age key that encrypted the backup. Default key: `key`.
    pub key_secret: SecretSelector,
    /// `NAMESPACE/NAME/ID`, or `NAMESPACE/NAME` for that control plane's newest good backup.
    #[schemars(length(min = 1, max = 512))]
    pub path: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.keySecret) || !has(self.store) || !has(self.store.s3)",
    "message": "is required with s3, because a generated key would be lost with the host cluster",
    "fieldPath": ".keySecret",
}]))]
pub struct BackupPolicy {
    /// Five cron fields in UTC, or a macro such as `@hourly`. The first backup is taken at once. Default: never.
    #[schemars(length(min = 1, max = 100))]
    pub schedule: Option<String>,
    /// Good backups to keep for each cause: schedule, upgrade and restore. Manual backups are never pruned. Default: 7.
    #[schemars(with = "Option<i32>", range(min = 1, max = 1000))]
    pub keep: Option<u32>,
    /// Each upgrade waits for a good backup. Default: true.
    pub before_upgrade: Option<bool>,
    /// Default: `volume`.
    pub store: Option<BackupStore>,
    /// A file from `age-keygen`. Its first key encrypts, and any decrypts. Default: the generated Secret `<name>-backup-key`. Default key: `key`.
    pub key_secret: Option<SecretSelector>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.volume) && has(self.s3))",
    "message": "give either volume or s3",
}]))]
pub struct BackupStore {
    /// A volume claim, which outlives the control plane.
    pub volume: Option<BackupVolume>,
    /// A bucket in Amazon S3 or a compatible server.
    pub s3: Option<Bucket>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupVolume {
    /// The claim is created if missing. Default: `<name>-backups`.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: Option<String>,
    /// Raising it grows the volume at the next backup. Default: `8Gi`.
    #[schemars(transform = schema::embedded)]
    pub size: Option<Quantity>,
    /// Default: the default StorageClass.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bucket {
    /// An existing bucket.
    #[schemars(pattern("^[A-Za-z0-9][-A-Za-z0-9_.]{1,254}$"))]
    pub bucket: String,
    /// The prefix of each backup's path.
    #[schemars(length(max = 256))]
    pub prefix: Option<String>,
    /// The server's URL. Default: Amazon's for the region.
    #[schemars(length(max = 256), pattern("^https?://[^ ]+$"))]
    pub endpoint: Option<String>,
    /// Default: `us-east-1`.
    #[schemars(pattern("^[-A-Za-z0-9_]{1,64}$"))]
    pub region: Option<String>,
    /// Holds `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. No other identity is ever used.
    pub credentials_secret: SecretReference,
    /// The server's CA, instead of the public CAs. Default key: `ca.crt`.
    pub ca_secret: Option<SecretSelector>,
    /// The URL of an HTTP proxy, with no login. Default: none.
    #[schemars(length(max = 256), pattern("^https?://[^ @]+$"))]
    pub proxy: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.backup) != has(self.existing)",
    "message": "give either backup or existing",
}]))]
pub struct RestoreFrom {
    /// A Backup in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub backup: Option<String>,
    /// A backup in a store. It gets a Backup named `<name>-origin`.
    pub existing: Option<StoredBackup>,
    /// Restores only the data, with new root keys and without Nodes, tokens, volumes and machines.
    #[serde(default, skip_serializing_if = "is_false")]
    pub clone: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum RecoveryPolicy {
    #[default]
    Manual,
    Automatic,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rebuild {
    /// Each new value starts one rebuild.
    #[schemars(length(min = 1, max = 63))]
    pub token: String,
    /// Rebuilds from the member with the newest data, unless `backup` is newer.
    #[serde(default, skip_serializing_if = "is_false")]
    pub from_survivor: bool,
    /// A Backup in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub backup: Option<String>,
    /// Leaves out the Nodes, volumes, machines and bootstrap tokens, and the trust in the earlier CA.
    #[serde(default, skip_serializing_if = "is_false")]
    pub clone: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RequestResult {
    /// Identifies the request. For a ControlPlane, it is the annotation's value or a field's name.
    pub token: String,
    /// If false, the data is unchanged.
    pub succeeded: bool,
    /// What was done, or why not.
    pub message: String,
}

impl RequestResult {
    pub fn new(token: &str, outcome: Result<String, String>) -> Self {
        Self { token: token.into(), succeeded: outcome.is_ok(), message: outcome.unwrap_or_else(|why| why) }
    }
}

pub type BackupStatus = Status<BackupState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupState {
    /// The directory that holds the backup's files.
    pub location: Option<String>,
    /// When the snapshot began.
    pub taken_at: Option<Time>,
    /// The newest API server version that had run on the data.
    pub kubernetes_version: Option<String>,
    /// The snapshot's etcd revision.
    pub revision: Option<i64>,
    /// The snapshot's size in the store, in bytes.
    pub size: Option<i64>,
    /// Why the last attempt failed. It is cleared when an attempt succeeds.
    pub last_failure: Option<String>,
}
