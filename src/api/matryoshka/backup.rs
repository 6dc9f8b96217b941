//! Backup, and the fields with which a ControlPlane and an Etcd use one.

use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DeletionPolicy, SecretReference, SecretSelector, is_false};
use crate::api::{schema, status::Status};

/// What to save.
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
    "message": "controlPlane, and whether there is existing, can't change; make another Backup",
}]))]
pub struct BackupSpec {
    /// A ControlPlane in the same namespace. Its `backup` gives the store and the key.
    #[schemars(length(min = 1, max = 47))]
    pub control_plane: String,
    /// Saves nothing, and stands for a backup that is in a store already. Its files are never deleted.
    pub existing: Option<StoredBackup>,
    /// What deleting this resource does to its files. Deleting the namespace never removes any from S3. Default: `Delete`.
    pub deletion_policy: Option<DeletionPolicy>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredBackup {
    /// Where it is.
    pub store: BackupStore,
    /// The age key that it was encrypted with. Default key: `key`.
    pub key_secret: SecretSelector,
    /// `NAMESPACE/NAME/ID`, or `NAMESPACE/NAME` of its control plane for the newest that is good.
    #[schemars(length(min = 1, max = 512))]
    pub path: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.keySecret) || !has(self.store) || !has(self.store.s3)",
    "message": "is required with s3, as a key that only this cluster has would be lost with it",
    "fieldPath": ".keySecret",
}]))]
pub struct BackupPolicy {
    /// When to make one: five fields of cron in UTC, or `@hourly` and its like. The first is made at once. Default: never.
    #[schemars(length(min = 1, max = 100))]
    pub schedule: Option<String>,
    /// How many good ones to keep of each cause: the schedule, upgrades and restores. Those made by hand stay. Default: 7.
    #[schemars(with = "Option<i32>", range(min = 1, max = 1000))]
    pub keep: Option<u32>,
    /// Holds each upgrade until a backup is good. Default: true.
    pub before_upgrade: Option<bool>,
    /// Default: `volume`.
    pub store: Option<BackupStore>,
    /// A file from `age-keygen`. Its first key encrypts, and any decrypts. Default: one that is made, in the Secret `<name>-backup-key`. Default key: `key`.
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
    /// A bucket of Amazon S3, or of anything that speaks its protocol.
    pub s3: Option<Bucket>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupVolume {
    /// It is made if it isn't there. Default: `<name>-backups`.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: Option<String>,
    /// Raising it grows the volume at the next backup. Default: `8Gi`.
    #[schemars(transform = schema::embedded)]
    pub size: Option<Quantity>,
    /// Default: the host's default.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bucket {
    /// Its name. It must exist.
    #[schemars(pattern("^[A-Za-z0-9][-A-Za-z0-9_.]{1,254}$"))]
    pub bucket: String,
    /// Goes before each backup's path.
    #[schemars(length(max = 256))]
    pub prefix: Option<String>,
    /// The server's URL. Default: Amazon's for the region.
    #[schemars(length(max = 256), pattern("^https?://[^ ]+$"))]
    pub endpoint: Option<String>,
    /// Default: `us-east-1`.
    #[schemars(pattern("^[-A-Za-z0-9_]{1,64}$"))]
    pub region: Option<String>,
    /// Has the keys `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. No other identity is ever used.
    pub credentials_secret: SecretReference,
    /// The server's CA, in place of the usual ones. Default key: `ca.crt`.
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
    /// A backup in a store, for which a Backup `<name>-origin` is made.
    pub existing: Option<StoredBackup>,
    /// Takes the data alone: it gets new root keys, and none of the Nodes and tokens.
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
    /// It is done once for each value.
    #[schemars(length(min = 1, max = 63))]
    pub token: String,
    /// Takes the data of the member that has the most, unless `backup` has more.
    #[serde(default, skip_serializing_if = "is_false")]
    pub from_survivor: bool,
    /// A Backup in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub backup: Option<String>,
    /// Leaves out Kubernetes' Nodes and bootstrap tokens, and its trust in the earlier CA.
    #[serde(default, skip_serializing_if = "is_false")]
    pub clone: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RequestResult {
    /// The request's own. For a ControlPlane, that is the annotation's value, or the field that asked.
    pub token: String,
    /// If not, the data is as it was.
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
    /// The directory that holds its files.
    pub location: Option<String>,
    /// When its snapshot began.
    pub taken_at: Option<Time>,
    /// The newest API server that had run on the data.
    pub kubernetes_version: Option<String>,
    /// etcd's revision in it.
    pub revision: Option<i64>,
    /// The snapshot's bytes in the store.
    pub size: Option<i64>,
    /// Why the last attempt failed, until one succeeds.
    pub last_failure: Option<String>,
}
