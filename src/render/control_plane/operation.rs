//! A restore, a recovery or a move of a control plane: how it is asked for, and its position.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    rotation::ROTATE_ANNOTATION,
    shared_store::Home,
    sleep::{SLEEP_ANNOTATION, WAKE_ANNOTATION},
};
use crate::{api::matryoshka::Rebuild, util::hash::short_hash};

/// Its value is `BACKUP@TOKEN`, or `BACKUP@TOKEN@no-save` to skip the saving of the present state.
pub const RESTORE_ANNOTATION: &str = "matryoshka.onmetal.de/restore";
/// Its value is a token.
pub const RECOVER_ANNOTATION: &str = "matryoshka.onmetal.de/recover";
pub const NO_SAVE: &str = "@no-save";

/// Stored, in the record: add fields with defaults, and never rename one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    /// As the status echoes it.
    pub token: String,
    pub stage: Stage,
    pub since: Timestamp,
    pub rebuild: Rebuild,
    pub saves_first: bool,
    /// Of a new control plane, which has no old data to go back to.
    pub is_origin: bool,
    /// What etcd's controller said it did.
    #[serde(default)]
    pub done: String,
    /// The data's token Secrets were signed with another key than the cluster's.
    #[serde(default)]
    pub has_foreign_tokens: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moving: Option<Move>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub from: Home,
    pub to: Home,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Stage {
    /// The tenant runs on, and taking the request back cancels it.
    Checking,
    /// Its components stop, so that none acts on what it has cached.
    Stopping,
    /// Of a move: the backup that is restored is taken now.
    Saving,
    Rebuilding,
    Starting,
}

impl Operation {
    /// `salt` tells it from any earlier one with the same token.
    pub fn new(token: &str, salt: &str, mut rebuild: Rebuild, now: Timestamp) -> Self {
        rebuild.token = short_hash(format!("{token} {salt}"), 5);
        Self {
            token: token.into(),
            stage: Stage::Checking,
            since: now,
            rebuild,
            saves_first: false,
            is_origin: false,
            done: String::new(),
            has_foreign_tokens: false,
            moving: None,
        }
    }

    pub fn halts_components(&self) -> bool {
        matches!(self.stage, Stage::Stopping | Stage::Saving | Stage::Rebuilding)
    }
}

pub fn request(annotations: &BTreeMap<String, String>, key: &str) -> Option<String> {
    annotations.get(key).map(|value| format!("{:.400}", value.trim()))
}

/// The annotations that ask for something, as `annotation=value`.
pub(super) fn requests(annotations: &BTreeMap<String, String>) -> Vec<String> {
    let keys =
        [RECOVER_ANNOTATION, RESTORE_ANNOTATION, ROTATE_ANNOTATION, SLEEP_ANNOTATION, WAKE_ANNOTATION].into_iter();
    keys.filter_map(|key| Some(format!("{key}={}", request(annotations, key)?))).collect()
}
