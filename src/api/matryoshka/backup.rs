//! The Backup kind, and the backup and restore fields of a ControlPlane and an Etcd.

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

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
    category = "matryoshka",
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
    /// `Delete` erases the files when the Backup is deleted, unless its namespace is being deleted. Otherwise they stay:
    /// for seven days in the platform's store, and for good elsewhere. Default: `Retain`, except when
    /// `spec.backup.keep` prunes the Backup. With `existing`, the files are never erased.
    pub deletion_policy: Option<DeletionPolicy>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.keySecret) != has(self.store.platform)",
    "message": "give keySecret for a volume or a bucket, and none for the platform's store",
}]))]
pub struct StoredBackup {
    /// The backup's store.
    pub store: BackupStore,
    /// The age key that encrypted the backup. Default key: `key`.
    pub key_secret: Option<SecretSelector>,
    /// `NAMESPACE/NAME/ID`, or `NAMESPACE/NAME` for the newest good backup, if only one cluster has had that name.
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
    /// Whether backups are taken automatically. Default: true, unless etcd is ephemeral and there is no `schedule`.
    pub enabled: Option<bool>,
    /// Five cron fields in UTC, or a macro such as `@hourly`. The first backup is taken at once. Default: daily, at a
    /// time that follows from the name, and first after a minute.
    #[schemars(length(min = 1, max = 100))]
    pub schedule: Option<String>,
    /// Good backups to keep for each cause: schedule, upgrade and restore. Manual backups are never pruned. Default: 7.
    #[schemars(with = "Option<i32>", range(min = 1, max = 1000))]
    pub keep: Option<u32>,
    /// Each upgrade waits for a good backup. Default: true.
    pub before_upgrade: Option<bool>,
    /// Default: `platform`, or `volume` if the platform has no store.
    pub store: Option<BackupStore>,
    /// For a volume or a bucket: a file from `age-keygen`. Its first key encrypts, and any decrypts. Default: the generated Secret `<name>-backup-key`. Default key: `key`.
    pub key_secret: Option<SecretSelector>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.platform), has(self.volume), has(self.s3)].filter(given, given).size() <= 1",
    "message": "give one of platform, volume and s3",
}]))]
pub struct BackupStore {
    /// The platform's store, where backups outlive their namespace for seven days.
    pub platform: Option<PlatformStore>,
    /// A volume claim, which outlives the control plane but not its namespace.
    pub volume: Option<BackupVolume>,
    /// A bucket in Amazon S3 or a compatible server.
    pub s3: Option<Bucket>,
}

impl BackupStore {
    pub fn of_platform() -> Self {
        Self { platform: Some(PlatformStore {}), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PlatformStore {}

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
    /// Put the bucket's name in the hostname, and not in the path, as some servers require. Default: false.
    pub virtual_hosted: Option<bool>,
    /// Send a SHA-256 checksum with each upload, as Object Lock requires. Default: true for Amazon, and false elsewhere.
    pub checksums: Option<bool>,
    /// Holds `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and `AWS_SESSION_TOKEN` for a temporary key. No other identity is ever used.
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
    /// The ControlPlane's spec when the backup was taken.
    #[serde(default)]
    #[schemars(schema_with = "schema::any_object")]
    pub control_plane_spec: Option<Value>,
    /// With the reason `AccessDenied`: the ConfigMap, as `NAMESPACE/NAME`, with which an administrator gives access.
    pub required_grant: Option<String>,
    /// With `spec.existing` in the platform's store: what that store knows about the backup.
    pub stored: Option<StoredBackupState>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredBackupState {
    /// `restore` if the backup was taken just before a restore or a move, and `schedule` for any other automatic one.
    /// It is unset if a user asked for the backup.
    pub cause: Option<String>,
    /// The paths of the same cluster's other backups that belong to an earlier namespace of this name. At most 100.
    pub from_earlier_namespace: Vec<String>,
}
