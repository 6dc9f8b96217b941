//! The record, which is a control plane's saved state: the settings that its data depends on, and the stage of each
//! operation.
//!
//! The record is stored in a ConfigMap that lives as long as the root keys (the CAs, the service-account key and the
//! encryption keys). So it survives a restore of the host's objects that drops the status, and a deletion that keeps
//! the data. Any change to its JSON needs a new [`SCHEMA`] and a migration.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    Datastore, Operation, encryption::Encryption, migration, request::Finished, rotation::Trust, sleep::Sleep,
};
use crate::{
    api::{
        matryoshka::{RequestResult, Root},
        problem::{Problem, Reason},
        version::Version,
    },
    util::{encoding::without_nulls, files::Files},
};

const KEY: &str = "record.json";
pub(super) const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub cluster: ClusterSettings,
    /// A hash of the first CA's key. It tells this cluster's backups from those of an earlier cluster of the same name.
    pub identity: Option<String>,
    /// The newest API server version that has been ready on this data.
    pub version: Option<String>,
    /// The control plane was created with `spec.restoreFrom`.
    pub is_restored: bool,
    /// The root keys came from `spec.import`.
    pub is_imported: bool,
    pub inherited: Inherited,

    /// Where the data is, whatever the spec says. A move changes this only once the new copy is complete.
    pub datastore: Datastore,
    /// The datastore holds data, so a change of the datastore has to move that data.
    pub has_data: bool,
    pub is_ephemeral: bool,
    /// The shared etcd was last seen without the tenant's complete data, so no API server may run.
    pub is_data_missing: bool,
    /// The datastores that hold a copy which is no longer used, and is to be deleted.
    pub cleanup: Vec<Datastore>,

    pub node_port: Option<i32>,
    /// Every hostname and address that clients were told to use, until the user drops it.
    pub hosts: Vec<String>,
    /// The kind of route that the operator may have created. Routes aren't watched, so pruning needs the kind from
    /// here.
    pub route: Option<RouteKind>,

    pub encryption: Option<Encryption>,
    pub trust: Trust,
    pub sleep: Option<Sleep>,
    /// The running restore, recovery, move or upgrade. A rotation has its own place, in `trust`, as it can last days.
    pub operation: Option<Operation>,
    /// The operations that have ended, until the status of their ControlPlaneOperation says so.
    pub finished: Vec<Finished>,
    /// The requests that have been handled, as `key=value`, so that none runs again when GitOps or a restore of the
    /// host's objects brings it back.
    pub requests: Vec<String>,
    pub last_request: Option<RequestResult>,
    pub last_sleep_request: Option<RequestResult>,
    /// The last move, if it failed or was cancelled. It isn't tried again until the spec changes.
    pub failed_move: Option<RequestResult>,
    /// The Backup that the data was last restored from, and when.
    pub last_restore: Option<(String, Timestamp)>,
    pub last_automatic_recovery: Option<Timestamp>,
}

/// The settings that can't change once there is data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterSettings {
    /// The prefix of the Secrets' names.
    pub name: String,
    #[serde(rename = "serviceCIDRs")]
    pub service_cidrs: Vec<String>,
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub dns_domain: String,
    pub ca_secret: String,
}

/// The defaults and locks that the control plane's class first gave to the fields that can't change later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inherited {
    pub defaults: Map<String, Value>,
    pub locked: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RouteKind {
    Ingress,
    TLSRoute,
}

impl Record {
    /// Reads the record from the ConfigMap `name`.
    pub fn read(name: &str, files: &Files) -> Result<Self, Problem> {
        let stored = serde_json::from_slice(files.get(KEY).map_or(&[], Vec::as_slice)).unwrap_or_default();
        Self::from_json(&format!("ConfigMap {name:?}"), stored)
    }

    /// Reads a record of any released schema. `holder` names the object that it came from.
    pub fn from_json(holder: &str, stored: Value) -> Result<Self, Problem> {
        let current = match &stored["schema"] {
            Value::Null => migration::from_unversioned(stored),
            schema if *schema == SCHEMA => stored,
            schema => {
                let message = format!(
                    "{holder} has a record of schema {schema}, and this operator reads only schema {SCHEMA}. It changes \
                     nothing until you install the later release that wrote the record"
                );
                return Err(Problem::new(Reason::UnsupportedRecord, message));
            }
        };
        serde_path_to_error::deserialize(current).map_err(|error| {
            let message = format!(
                "{holder} records the settings that the control plane's etcd data depends on, and is damaged: \
                 {error}. Restore it"
            );
            Problem::new(Reason::RootLost, message)
        })
    }

    pub fn to_json(&self) -> Value {
        let mut stored = without_nulls(json!(self));
        stored["schema"] = SCHEMA.into();
        stored
    }

    /// Returns the key and the text of the record's file in its ConfigMap.
    pub fn to_file(&self) -> (String, String) {
        (KEY.into(), format!("{:#}\n", self.to_json()))
    }

    /// Returns the part of the record that describes the data, for a backup. The handled requests go with it, so that
    /// the old annotations in Git don't run again on a control plane that is restored from that backup.
    pub fn for_backup(&self) -> Self {
        let Self { cluster, identity, version, is_imported, node_port, hosts, encryption, trust, requests, .. } =
            self.clone();
        Self {
            cluster,
            identity,
            version,
            is_imported,
            node_port,
            hosts,
            encryption,
            trust,
            requests,
            ..Self::default()
        }
    }

    /// Returns the suffix and the Secret's name of each root key.
    pub fn roots(&self) -> Vec<(&'static str, String)> {
        let others = ["proxy", "sa"].into_iter().chain((!self.datastore.is_external()).then_some("etcd"));
        let others = others.chain(self.has_encryption().then_some("encryption"));
        let others = others.map(|suffix| (suffix, format!("{}-{suffix}", self.cluster.name)));
        [("ca", self.cluster.ca_secret.clone())].into_iter().chain(others).collect()
    }

    /// Whether the API servers read the Secret that holds the encryption keys.
    pub fn has_encryption(&self) -> bool {
        self.encryption.is_some() || self.is_rotating(Root::EncryptionKey)
    }

    pub fn is_rotating(&self, root: Root) -> bool {
        self.trust.rotation.as_ref().is_some_and(|rotation| rotation.has(root))
    }

    /// Whether the data is on volumes of the control plane's own Etcd, which a rebuild needs.
    pub fn has_volumes(&self) -> bool {
        self.datastore.is_managed() && !self.is_ephemeral
    }

    /// Returns the datastore that a running move leads to, until it has become the one in use.
    pub fn move_target(&self) -> Option<&Datastore> {
        self.operation.as_ref()?.request.action.move_target().filter(|target| **target != self.datastore)
    }

    /// Whether an operation keeps the API servers and the controllers stopped.
    pub fn is_stopped_by_operation(&self) -> bool {
        self.operation.as_ref().is_some_and(|operation| operation.stage.stops_components())
    }

    pub fn last_version(&self) -> Option<Version> {
        Version::parse(self.version.as_ref()?).ok()
    }
}
