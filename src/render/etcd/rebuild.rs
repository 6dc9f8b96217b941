//! The position in a rebuild, and the choice of its source.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::matryoshka::RequestResult;

/// On an Etcd: its [`Rebuilding`].
pub const REBUILD_ANNOTATION: &str = "matryoshka.onmetal.de/rebuild";

/// Stored: add fields with defaults, and never rename one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rebuilding {
    pub token: String,
    pub since: Timestamp,
    pub choice: Option<Choice>,
    /// The chosen volume has the new data. From here there is no way back.
    #[serde(default)]
    pub is_seeded: bool,
    pub outcome: Option<Result<String, String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choice {
    /// The ordinal of the new cluster's first member.
    pub seat: usize,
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

/// Of the revisions on the members' volumes, the seat with the highest, unless the backup is newer still.
pub fn best_survivor(revisions: &BTreeMap<usize, i64>, backup: Option<i64>) -> Option<usize> {
    let best = revisions.iter().rev().max_by_key(|(_, revision)| **revision);
    best.filter(|(_, revision)| Some(**revision) >= backup).map(|(seat, _)| *seat)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_data_wins() {
        let revisions = [(0, 5), (1, 9), (2, 9)].into();
        assert_eq!([None, Some(9), Some(10)].map(|backup| best_survivor(&revisions, backup)), [Some(1), Some(1), None]);
        assert_eq!(best_survivor(&BTreeMap::new(), None), None);
    }
}
