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
    /// Returns the cluster's next step, or a change of leader in place of waiting for an overdue learner. The leader
    /// changes again whenever the learner's whole wait has doubled.
    pub fn next_step(&mut self, cluster: &Cluster, now: Instant) -> Step {
        let step = cluster.next_step();
        let is_waiting = matches!(step, Step::AwaitJoining(_) | Step::AwaitSpace);
        let overdue = self.current_wait(cluster, now).filter(|wait| is_waiting && now >= wait.due);
        let Some((wait, handover)) = overdue.zip(cluster.optional_handover()) else { return step };
        wait.due = now + (now - wait.since);
        handover
    }

    fn current_wait(&mut self, cluster: &Cluster, now: Instant) -> Option<&mut Wait> {
        let learner = cluster.learner().map(|learner| learner.id);
        self.0.take_if(|wait| Some(wait.learner) != learner);
        let transfer = Duration::from_secs(cluster.largest(|health| health.size) / MIN_BYTES_PER_SECOND);
        Some(self.0.get_or_insert(Wait { learner: learner?, since: now, due: now + START_ALLOWANCE + transfer }))
    }
}
