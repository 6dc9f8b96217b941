//! Records the progress of a rebuild, which starts a new etcd cluster from one member's volume or from a backup, and
//! chooses which of those to use.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::matryoshka::RequestResult;

/// Holds an Etcd's [`Rebuilding`] state.
pub const REBUILD_ANNOTATION: &str = "matryoshka.onmetal.de/rebuild";

/// This is stored in an annotation, so give new fields defaults and never rename a field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rebuilding {
    /// The value of `spec.rebuild.token` that started this rebuild.
    pub token: String,
    pub since: Timestamp,
    /// etcd had no quorum when the rebuild began, so its members' volumes may differ.
    #[serde(default)]
    pub lacked_quorum: bool,
    pub choice: Option<Choice>,
    /// Whether the job that replaces the data may have started. It is set only for a backup on a volume.
    #[serde(default)]
    pub has_begun_seeding: bool,
    /// Whether the chosen volume has the new data. After that, the rebuild can't be cancelled.
    #[serde(default)]
    pub is_seeded: bool,
    /// The message of success or failure. None while the rebuild runs.
    pub outcome: Option<Result<String, String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choice {
    /// The ordinal of the new cluster's first member.
    #[serde(rename = "seat")]
    pub ordinal: usize,
    pub is_from_backup: bool,
}

impl Rebuilding {
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        serde_json::from_str(annotations.get(REBUILD_ANNOTATION)?).ok()
    }

    pub fn answer(self) -> Option<RequestResult> {
        Some(RequestResult::new(&self.token, self.outcome?))
    }
}

/// Returns the ordinal of the member whose volume has the highest revision, or None if the backup is newer.
pub fn newest_member(revisions: &BTreeMap<usize, i64>, backup: Option<i64>) -> Option<usize> {
    let best = revisions.iter().rev().max_by_key(|(_, revision)| **revision);
    best.filter(|(_, revision)| Some(**revision) >= backup).map(|(ordinal, _)| *ordinal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_revision_wins() {
        let revisions = [(0, 5), (1, 9), (2, 9)].into();
        assert_eq!([None, Some(9), Some(10)].map(|backup| newest_member(&revisions, backup)), [Some(1), Some(1), None]);
        assert_eq!(newest_member(&BTreeMap::new(), None), None);
    }
}
