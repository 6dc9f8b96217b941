//! Chooses among the backups that a store has under one control plane's name.

use std::collections::BTreeMap;

use super::Index;

/// How many of the newest backups under one name are considered.
pub const MAX_CANDIDATES: usize = 1000;

pub struct Candidate {
    /// `NAMESPACE/NAME/ID`.
    pub path: String,
    /// Identifies the cluster that the backup came from.
    pub cluster: Option<String>,
    pub index: Index,
}

/// Returns the path of the newest backup, or None if there are none. If the backups are of several clusters, the
/// error lists them: the newest may be of an empty cluster that a GitOps tool has created in place of a lost one.
pub fn newest(candidates: impl IntoIterator<Item = Candidate>) -> Result<Option<String>, String> {
    let mut candidates = Vec::from_iter(candidates);
    candidates.sort_by(|a, b| (a.index.taken_at, &a.path).cmp(&(b.index.taken_at, &b.path)));
    let newest_of_each: BTreeMap<_, _> = candidates.iter().map(|backup| (&backup.cluster, backup)).collect();
    if newest_of_each.len() <= 1 {
        return Ok(candidates.pop().map(|backup| backup.path));
    }
    let mut choices = Vec::from_iter(newest_of_each.into_values());
    choices.sort_by_key(|backup| std::cmp::Reverse(backup.index.taken_at));
    let describe = |newest: &&Candidate| {
        let first = candidates.iter().find(|backup| backup.cluster == newest.cluster).unwrap_or(newest);
        format!(
            "{} ({} keys; that cluster's backups begin at {})",
            newest.path, newest.index.keys, first.index.taken_at
        )
    };
    Err(format!(
        "the store has backups of {} clusters with this name, so give the full path of one, with --path or in \
         spec.existing. The newest of each: {}",
        choices.len(),
        Vec::from_iter(choices.iter().take(4).map(describe)).join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    fn candidate(id: &str, cluster: &str, day: u8) -> Candidate {
        let index = format!(
            "{{format: 1, payload: key-dump, takenAt: '2027-01-0{day}T00:00:00Z', kubernetesVersion: v, etcdVersion: v,
               revision: 1, keys: {day}, size: 1, sha256: a}}"
        );
        Candidate { path: format!("n/c/{id}"), cluster: Some(cluster.into()), index: yaml(&index) }
    }

    #[test]
    fn the_newest_is_chosen_only_among_the_backups_of_one_cluster() {
        assert_eq!(newest([]), Ok(None));
        assert_eq!(newest([candidate("a", "x", 3), candidate("b", "x", 2)]), Ok(Some("n/c/a".into())));
        let error = newest([candidate("a", "x", 1), candidate("b", "x", 2), candidate("c", "y", 3)]).unwrap_err();
        let choices = "n/c/c (3 keys; that cluster's backups begin at 2027-01-03T00:00:00Z), \
                       n/c/b (2 keys; that cluster's backups begin at 2027-01-01T00:00:00Z)";
        assert!(error.contains("2 clusters") && error.ends_with(choices), "{error}");
    }
}
