//! Notices a learner that takes too long to catch up.
//!
//! The leader may send the snapshot over a connection to the member's previous pod. If that pod's node has died, the
//! transfer hangs until TCP gives up, after about 15 minutes. Another leader starts a new transfer.

use std::time::{Duration, Instant};

use super::{Cluster, Step};

const START_ALLOWANCE: Duration = Duration::from_mins(1);
/// This is far below a real network's speed, so that a transfer that is only slow isn't repeated.
const MIN_BYTES_PER_SECOND: u64 = 5_000_000;

#[derive(Default)]
pub struct LearnerTimer(Option<Wait>);

struct Wait {
    learner: u64,
    since: Instant,
    due: Instant,
}

impl LearnerTimer {
    /// Returns the cluster's next step, or a change of leader in place of waiting for an overdue learner.
    pub fn next_step(&mut self, cluster: &Cluster, now: Instant) -> Step {
        let is_overdue = self.has_expired(cluster, now);
        match cluster.next_step() {
            step @ Step::AwaitJoining(_) if is_overdue => cluster.optional_handover().unwrap_or(step),
            step => step,
        }
    }

    /// Returns true once when the learner's time is up, and again whenever its whole wait has doubled.
    fn has_expired(&mut self, cluster: &Cluster, now: Instant) -> bool {
        let learner = cluster.slots.values().find_map(|slot| slot.member.filter(|member| member.is_learner));
        self.0.take_if(|wait| learner.is_none_or(|learner| learner.id != wait.learner));
        let Some(learner) = learner else { return false };
        let transfer = Duration::from_secs(cluster.largest(|health| health.size) / MIN_BYTES_PER_SECOND);
        let wait =
            self.0.get_or_insert(Wait { learner: learner.id, since: now, due: now + START_ALLOWANCE + transfer });
        let has_expired = now >= wait.due;
        if has_expired {
            wait.due = now + (now - wait.since);
        }
        has_expired
    }
}
