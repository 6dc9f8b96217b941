//! Limits how often the operator tries to move a replica to another node.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const MIN_TRIAL_INTERVAL: Duration = Duration::from_secs(10);
const MAX_TRIAL_INTERVAL: Duration = Duration::from_mins(10);
/// Five replicas on one node need four moves.
const MAX_MOVES: u32 = 5;
/// A trial ends within this time, and so does the scheduling of a replica that moves.
const LEASE_DURATION: Duration = Duration::from_secs(30);

/// The attempts to separate one workload's replicas since they began to share a node.
pub struct Attempts {
    since: Instant,
    /// This is None once the operator has given up.
    pub next_trial: Option<Instant>,
    moves: u32,
    /// Why no replica moves, as a clause of a message.
    pub obstacle: Option<String>,
}

impl Attempts {
    pub fn new(now: Instant) -> Self {
        Self { since: now, next_trial: Some(now), moves: 0, obstacle: None }
    }

    /// A node that was briefly away is used soon, and a host that never has room sees few trial pods.
    pub fn record_refusal(&mut self, obstacle: String, now: Instant) {
        self.next_trial = Some(now + ((now - self.since) / 4).clamp(MIN_TRIAL_INTERVAL, MAX_TRIAL_INTERVAL));
        self.obstacle = Some(obstacle);
    }

    /// The scheduler may choose a shared node again, as when the other has a `PreferNoSchedule` taint. So each move
    /// waits four times as long as the one before, and their number is limited.
    pub fn record_move(&mut self, now: Instant) {
        let interval = Duration::from_mins(4u64.pow(self.moves));
        self.moves += 1;
        self.next_trial = (self.moves < MAX_MOVES).then_some(now + interval);
        self.obstacle = self.next_trial.is_none().then(|| format!("it has given up after {MAX_MOVES} moves"));
    }
}

/// Lets one workload at a time try a move. A trial reserves nothing, so two Etcds could otherwise each delete a volume
/// for the same free one.
#[derive(Default)]
pub struct MoveLease(Mutex<Option<Holder>>);

struct Holder {
    workload: String,
    until: Instant,
}

impl MoveLease {
    /// Takes or renews the lease. The error says how long another workload holds it.
    pub fn acquire(&self, workload: &str, now: Instant) -> Result<(), Duration> {
        let mut holder = self.0.lock();
        if let Some(other) = holder.as_ref().filter(|holder| holder.workload != workload && now < holder.until) {
            return Err(other.until - now);
        }
        *holder = Some(Holder { workload: workload.into(), until: now + LEASE_DURATION });
        Ok(())
    }

    pub fn release(&self, workload: &str) {
        self.0.lock().take_if(|holder| holder.workload == workload);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_that_do_not_help_slow_down_and_then_end() {
        let now = Instant::now();
        let mut attempts = Attempts::new(now);
        let minutes = [(); 5].map(|()| {
            attempts.record_move(now);
            attempts.next_trial.map(|time| (time - now).as_secs() / 60)
        });
        assert_eq!(minutes, [Some(1), Some(4), Some(16), Some(64), None]);
        assert_eq!(attempts.obstacle.as_deref(), Some("it has given up after 5 moves"));
    }

    #[test]
    fn trials_that_are_refused_slow_down_to_one_in_ten_minutes() {
        let start = Instant::now();
        let wait_after = |seconds| {
            let (mut attempts, now) = (Attempts::new(start), start + Duration::from_secs(seconds));
            attempts.record_refusal(String::new(), now);
            (attempts.next_trial.unwrap() - now).as_secs()
        };
        assert_eq!([0, 120, 86_400].map(wait_after), [10, 30, 600]);
    }

    #[test]
    fn one_workload_holds_the_lease_until_it_releases_it_or_it_expires() {
        let (lease, start) = (MoveLease::default(), Instant::now());
        let acquire = |workload, seconds| lease.acquire(workload, start + Duration::from_secs(seconds)).is_ok();
        assert_eq!([acquire("a", 0), acquire("b", 1), acquire("a", 10), acquire("b", 39)], [true, false, true, false]);
        assert!(acquire("b", 40));
        lease.release("a");
        assert!(!acquire("a", 41));
        lease.release("b");
        assert!(acquire("a", 41));
    }
}
