//! Rotates a control plane's *roots*: its CAs, its service-account key and its encryption key. The Secrets are rendered
//! from the rotation's stage:
//!
//! - `Trusting`: both the old and the new key become trusted.
//! - `Moving`: the new key takes over.
//! - `Waiting`: the tenant's nodes and tokens move to the new key.
//! - `Dropping`: the old key is removed.

use std::collections::BTreeSet;

use clap::ValueEnum;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Action, Keys, Observed, Progress, Record, Request, Source, Step, TaskResults,
    admit::{Activity, Obstacle, Overlap, Work, overlap},
    encryption::{Encryption, encrypts, needs_rewrite},
};
use crate::{
    api::matryoshka::{OperationPhase, OperationState, OperationType, RequestResult, Root, RotationStage},
    util::time::{later, whole_second},
};

/// The token of a rotation that turns encryption on or off.
pub(super) const ENCRYPTION_TOKEN: &str = "spec.encryption";
const MAX_OLD_NODES: usize = 500;
const ROLLOUT_LIMIT: SignedDuration = SignedDuration::from_hours(1);
/// The time that users have to move their nodes to a new CA, on top of the tokens' overlap.
const NODES_LIMIT: SignedDuration = SignedDuration::from_hours(24);

/// The history of the root keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    pub rotation: Option<Rotation>,
    pub last_result: Option<RequestResult>,
    /// The hash of the CA before its first rotation. Machines identify their cluster by it.
    pub first_authority: Option<String>,
    /// The CA certificate that the nodes were given. Renewing the CA doesn't update the nodes' copies.
    pub node_authority: Option<CaValidity>,
    /// The add-ons' pods restart when this changes.
    pub addons_mark: Option<String>,
    /// The ID of the last rotation of etcd's CA. The name of the tenant's user in a shared etcd depends on it.
    pub etcd_rotation: Option<String>,
    /// When the last rotation ended. A backup from before then holds the old keys.
    pub rotated_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CaValidity {
    /// The hash of the CA's public key, in the form that `kubeadm join` takes.
    pub hash: String,
    pub warn_at: Timestamp,
    pub ends_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    pub request: Request,
    /// Identifies the rotation, and is also the name of the new encryption key.
    pub id: String,
    pub roots: Vec<Root>,
    pub stage: RotationStage,
    pub started_at: Timestamp,
    /// When the stage began.
    pub since: Timestamp,
    /// The nodes that have been seen with the old CA.
    pub old_nodes: BTreeSet<String>,
    /// The message for when the rotation has succeeded.
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RotationTask {
    /// Writes each of the tenant's Secrets again, so that it is stored with the current encryption key.
    RewriteSecrets,
    /// Waits until every pod has started with the current Secrets.
    AwaitPods,
    /// Waits until the nodes, etcd's members and the service-account tokens use the new keys.
    AwaitTenant,
    /// Waits for the pods, and then removes the old CAs from the tenant's own objects, and its old user from a shared etcd.
    DropOldTrust,
}

impl Trust {
    /// Returns the hash of the CA that nodes have to move to, once a rotation has got that far.
    pub fn new_node_authority(&self) -> Option<&str> {
        let hash = &self.node_authority.as_ref()?.hash;
        self.first_authority.as_ref().filter(|first| *first != hash).map(|_| hash.as_str())
    }
}

impl Rotation {
    pub fn has(&self, root: Root) -> bool {
        self.roots.contains(&root)
    }

    pub(super) fn deadline(&self, seen: &Observed) -> Timestamp {
        match self.stage {
            RotationStage::Waiting => later(self.since, seen.desired.token_overlap + NODES_LIMIT),
            _ => later(self.since, ROLLOUT_LIMIT),
        }
    }

    pub(super) fn describe(&self) -> String {
        let doing = match self.request.action {
            Action::SetEncryption(true) => "turning encryption on",
            Action::SetEncryption(false) => "turning encryption off",
            _ => "rotating",
        };
        format!("{doing}, step {} of 4, {:?}", self.stage as u8 + 1, self.stage)
    }

    pub(super) fn state(&self, phase: OperationPhase, message: String, seen: &Observed) -> OperationState {
        OperationState { phase, message, ..OperationState::in_stage(self.stage, self.started_at, self.deadline(seen)) }
    }
}

/// Whether a restore, a recovery or a move pauses the work on the keys. These are the operations that a new rotation
/// would wait for. No key is dropped during the pause, because the restored data may need any of the keys.
pub fn is_paused(record: &Record) -> bool {
    let must_wait = |running| overlap(Work::Operation(OperationType::Rotate), running, false) == Overlap::Wait;
    Activity::of_operation(record).is_some_and(must_wait)
}

pub(super) fn task(record: &Record, seen: &Observed) -> Option<RotationTask> {
    if is_paused(record) || !seen.components.is_serving || seen.keys.is_none() {
        return None;
    }
    if needs_rewrite(record, seen) {
        return Some(RotationTask::RewriteSecrets);
    }
    Some(match record.trust.rotation.as_ref()?.stage {
        RotationStage::Trusting | RotationStage::Moving => RotationTask::AwaitPods,
        RotationStage::Waiting => RotationTask::AwaitTenant,
        RotationStage::Dropping => RotationTask::DropOldTrust,
    })
}

/// Returns the request to turn encryption on or off, if the spec differs from the keys and no such change is running.
pub(super) fn encryption_request(record: &Record, seen: &Observed) -> Option<Request> {
    let keys = seen.keys.as_ref().filter(|keys| !keys.has_own_encryption)?;
    let wanted = seen.desired.encryption.filter(|wanted| *wanted != encrypts(&keys.providers))?;
    let request = Request::new(ENCRYPTION_TOKEN, Source::Spec, Action::SetEncryption(wanted));
    record.running().all(|(running, _)| *running != request).then_some(request)
}

/// Returns the roots that the request rotates, and the message for when it has succeeded.
pub(super) fn check(action: &Action, seen: &Observed) -> Result<(Vec<Root>, String), Obstacle> {
    let keys = match &seen.keys {
        Some(keys) if seen.components.is_serving => keys,
        _ => return Err(Obstacle::WaitUntil("an API server is ready".into())),
    };
    let requested_roots = match action {
        Action::Rotate(roots) => roots,
        _ => {
            let state = if *action == Action::SetEncryption(true) { "on" } else { "off" };
            return Ok((vec![Root::EncryptionKey], format!("Turned encryption {state}")));
        }
    };
    let (mut roots, mut notes) = (Vec::new(), Vec::new());
    for root in
        Root::value_variants().iter().filter(|root| requested_roots.is_empty() || requested_roots.contains(root))
    {
        match keys.unrotatable_roots.iter().find(|(unrotatable, _)| unrotatable == root) {
            None => roots.push(*root),
            Some((_, why)) => notes.push(format!("{root} can't be rotated, because {why}")),
        }
    }
    // A request for all roots skips those that can't be rotated. A request that names such a root is refused.
    if roots.is_empty() || (!requested_roots.is_empty() && !notes.is_empty()) {
        return Err(Obstacle::Refuse(notes.join("; ")));
    }
    notes.insert(0, format!("Rotated {}", Root::list(&roots)));
    Ok((roots, notes.join("; ")))
}

pub(super) fn start(record: &mut Record, request: Request, seen: &Observed) {
    let Ok((roots, summary)) = check(&request.action, seen) else { return };
    if roots.contains(&Root::Ca) && record.trust.first_authority.is_none() {
        record.trust.first_authority = seen.keys.as_ref().and_then(|keys| keys.ca.clone()).map(|ca| ca.hash);
    }
    let id = request.new_id(seen.now);
    let stage = RotationStage::Trusting;
    let now = seen.now;
    record.trust.rotation =
        Some(Rotation { request, id, roots, stage, started_at: now, since: now, old_nodes: BTreeSet::new(), summary });
}

/// Returns what the rotation or the rewrite waits for, if it stays in its stage.
pub(super) fn advance(step: &mut Step, results: &TaskResults, seen: &Observed) -> Option<String> {
    let record = &mut step.record;
    if let Some(rotation) = &mut record.trust.rotation {
        let room = MAX_OLD_NODES.saturating_sub(rotation.old_nodes.len());
        rotation.old_nodes.extend(results.old_nodes.iter().take(room).cloned());
    }
    match (results.rotation.clone(), &seen.keys) {
        (Some(Progress::Done(())), Some(keys)) if needs_rewrite(record, seen) => {
            record.encryption = Some(Encryption { rewritten: keys.providers.clone() });
            None
        }
        (Some(Progress::Done(())), Some(keys)) => {
            complete_stage(record, keys, seen);
            None
        }
        (Some(Progress::Waiting(problem)), _) => Some(problem.message),
        (Some(Progress::Failed(why)), _) => Some(why),
        _ if is_paused(record) => Some("paused until the restore, recovery or move has ended".into()),
        _ => Some("waiting for the API server".into()),
    }
}

fn complete_stage(record: &mut Record, keys: &Keys, seen: &Observed) {
    let Some(mut rotation) = record.trust.rotation.take() else { return };
    // The add-ons restart twice: for new tokens once the new key signs them, and at the end to forget the old CA.
    let restarts_addons = match rotation.stage {
        RotationStage::Moving => rotation.has(Root::ServiceAccountKey),
        RotationStage::Dropping => rotation.has(Root::Ca),
        _ => false,
    };
    if restarts_addons {
        record.trust.addons_mark = Some(format!("{}-{:?}", rotation.id, rotation.stage));
    }
    rotation.stage = match rotation.stage {
        RotationStage::Trusting => {
            // The new key encrypts from the next stage on, so the record must say that stored data may depend on it.
            if rotation.has(Root::EncryptionKey) {
                record.encryption.get_or_insert_default();
            }
            if rotation.has(Root::EtcdCa) {
                record.trust.etcd_rotation = Some(rotation.id.clone());
            }
            RotationStage::Moving
        }
        RotationStage::Moving => {
            if rotation.has(Root::Ca) {
                record.trust.node_authority.clone_from(&keys.ca);
            }
            RotationStage::Waiting
        }
        RotationStage::Waiting => RotationStage::Dropping,
        RotationStage::Dropping => {
            record.trust.rotated_at = Some(whole_second(seen.now));
            let state = rotation.state(OperationPhase::Succeeded, rotation.summary.clone(), seen);
            return record.finish(rotation.request, rotation.id, state, seen.now);
        }
    };
    record.trust.rotation = Some(Rotation { since: seen.now, ..rotation });
}
