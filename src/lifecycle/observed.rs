//! Everything that the state machine knows of the world, apart from its own saved state, the record. The controller
//! fills it in.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{Datastore, Marker, Request, rotation::CaValidity, sleep::SleepFacts, upgrade::PodVersions};
use crate::api::{matryoshka::Root, problem::Problem, version::Version};

#[derive(Clone, Debug)]
pub struct Observed {
    pub now: Timestamp,
    /// The ControlPlane's name.
    pub name: String,
    pub is_suspended: bool,
    pub desired: Desired,
    /// The requests of the annotations and of users' ControlPlaneOperations, handled or not.
    pub requests: Vec<Request>,
    /// The names of the ControlPlaneOperations that have `spec.cancel` set.
    pub cancelled: Vec<String>,
    /// The names of the ControlPlaneOperations whose status shows how they ended.
    pub reported: Vec<String>,
    pub components: Components,
    pub versions: PodVersions,
    pub etcd: EtcdFacts,
    /// Whether the tenant's data in a shared etcd is complete.
    pub marker: Marker,
    /// The control plane's Backups, the oldest first, and any other that a request names.
    pub backups: Vec<BackupFacts>,
    /// None if the certificates couldn't be issued, as when a root key is lost.
    pub keys: Option<Keys>,
    pub sleep: SleepFacts,
    /// The control plane is rolling out a change of its class or of the operator.
    pub is_updating: bool,
}

/// What the spec asks for. If the current spec is invalid, this comes from the last valid one.
#[derive(Clone, Debug)]
pub struct Desired {
    pub generation: Option<i64>,
    /// The start of the ControlPlane's UID, because a recreated ControlPlane counts its generations from 1 again.
    pub uid: String,
    pub version: Version,
    pub datastore: Datastore,
    pub is_ephemeral: bool,
    pub encryption: Option<bool>,
    /// The user sets `--encryption-provider-config`.
    pub has_encryption_flag: bool,
    pub has_import: bool,
    pub recovers_automatically: bool,
    pub backs_up_before_upgrade: bool,
    pub token_overlap: SignedDuration,
    /// None if the control plane never goes to sleep by itself.
    pub idle_after: Option<Duration>,
}

/// The API server, the controller manager and the scheduler.
#[derive(Clone, Debug, Default)]
pub struct Components {
    /// At least one API server pod is ready.
    pub is_serving: bool,
    /// All are scaled to zero, and their pods are gone.
    pub are_stopped: bool,
    /// Why the pods might not come back if they were stopped, as when only the pods of an earlier template work.
    pub unfinished_rollout: Option<Problem>,
    /// The spec's pod settings have changed, and haven't worked yet.
    pub has_untested_settings: bool,
    /// Why the API server doesn't work, unless it is merely starting.
    pub fault: Option<Problem>,
}

/// The control plane's own Etcd.
#[derive(Clone, Debug, Default)]
pub struct EtcdFacts {
    pub has_quorum: bool,
    pub has_volumes: bool,
    /// A Backup is unfinished, and needs etcd even while the control plane sleeps.
    pub is_being_backed_up: bool,
    /// For how long a majority of the members' volumes have been lost.
    pub lost_for: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct BackupFacts {
    pub name: String,
    /// The identity of the cluster that it was taken from.
    pub identity: Option<String>,
    /// When it was taken, and the Kubernetes version of its data. None until it is complete.
    pub contents: Option<(Timestamp, Version)>,
    /// Why it can't be restored now.
    pub problem: Option<Problem>,
}

impl BackupFacts {
    /// Returns why the backup can't be chosen. An outage doesn't count against a complete backup, because a restore
    /// waits for the store and verifies what it reads.
    pub fn obstacle(&self) -> Option<&Problem> {
        self.problem.as_ref().filter(|problem| !(problem.reason.is_outage() && self.contents.is_some()))
    }
}

/// What the Secrets with the root keys hold. The roots are the CAs, the service-account key and the encryption key.
#[derive(Clone, Debug, Default)]
pub struct Keys {
    /// The names of the encryption providers. The first one writes.
    pub providers: Vec<String>,
    /// The user supplies the encryption configuration, by a flag or in a Secret.
    pub has_own_encryption: bool,
    /// Some Secrets may decrypt only under their current etcd prefix.
    pub binds_values_to_keys: bool,
    /// The roots that the operator can't rotate, each with the reason.
    pub unrotatable_roots: Vec<(Root, String)>,
    pub ca: Option<CaValidity>,
}

impl Desired {
    /// Returns the token of a move that this generation of the spec requests.
    pub(super) fn move_token(&self) -> String {
        format!("spec.etcd@{}{}", self.uid, self.generation.unwrap_or(0))
    }
}

impl Observed {
    pub(super) fn backup(&self, name: &str) -> Option<&BackupFacts> {
        self.backups.iter().find(|backup| backup.name == name)
    }
}
