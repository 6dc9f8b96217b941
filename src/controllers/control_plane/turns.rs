//! Which control planes are rolling for a change of the platform's. Each one's status says so too, and fills this in again
//! after a restart.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::api::problem::{Problem, Reason};

pub struct RolloutLimiter {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many controllers have yet to look at all their control planes.
    starting: usize,
    /// Whether each has failed to come back.
    rolling: BTreeMap<String, bool>,
    waiting: BTreeMap<String, Weak<Notify>>,
}

/// Dropping it gives it to the next.
pub struct Place {
    turns: Arc<RolloutLimiter>,
    name: String,
}

impl RolloutLimiter {
    pub fn new(limit: usize, controllers: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::new(State { starting: controllers, ..Default::default() }) })
    }

    pub fn count_as_started(&self) {
        self.state.lock().starting -= 1;
        self.wake(self.limit);
    }

    /// For one that is rolling already, whatever the limit.
    pub(super) fn resume(self: &Arc<Self>, name: &str) -> Place {
        self.state.lock().rolling.insert(name.into(), false);
        Place { turns: self.clone(), name: name.into() }
    }

    /// A refusal names no other control plane, as the tenant reads it. `notifier` rings when it is worth asking again.
    pub(super) fn take(self: &Arc<Self>, name: &str, notifier: &Arc<Notify>) -> Result<Place, Problem> {
        let mut state = self.state.lock();
        let refusal = if state.rolling.values().any(|has_failed| *has_failed) {
            Problem::new(
                Reason::Halted,
                "another control plane is NotBack, so all wait. `matryoshka list -A` shows which",
            )
        } else if state.starting > 0 || state.rolling.len() >= self.limit {
            Problem::new(Reason::WaitingForTurn, format!("at most {} control planes roll at once", self.limit))
        } else {
            state.waiting.remove(name);
            drop(state);
            return Ok(self.resume(name));
        };
        state.waiting.insert(name.into(), Arc::downgrade(notifier));
        Err(refusal)
    }

    /// So few that a large fleet isn't woken for each place. One that is passed over asks again at its next poll.
    fn wake(&self, count: usize) {
        let mut state = self.state.lock();
        let alarms = std::iter::from_fn(|| state.waiting.pop_first()).filter_map(|(_, notifier)| notifier.upgrade());
        alarms.take(count).for_each(|notifier| notifier.notify_one());
    }
}

impl Place {
    pub(super) fn set_failed(&self, has_failed: bool) {
        if self.turns.state.lock().rolling.insert(self.name.clone(), has_failed) != Some(has_failed) {
            self.turns.wake(usize::MAX);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let had_failed = self.turns.state.lock().rolling.remove(&self.name) == Some(true);
        self.turns.wake(if had_failed { usize::MAX } else { self.turns.limit });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn places_are_limited_and_none_is_given_before_the_start_or_after_a_failure() {
        let (turns, notifier) = (RolloutLimiter::new(2, 1), Arc::<Notify>::default());
        let refusal = || turns.take("c", &notifier).err().map(|problem| problem.reason);
        let has_rung = || notifier.notified().now_or_never().is_some();
        assert_eq!(refusal(), Some(Reason::WaitingForTurn));
        let first = turns.resume("a");
        turns.count_as_started();
        assert!(has_rung());
        let second = turns.take("b", &notifier).unwrap();
        assert_eq!((refusal(), has_rung()), (Some(Reason::WaitingForTurn), false));
        first.set_failed(true);
        drop(second);
        assert_eq!((has_rung(), refusal()), (true, Some(Reason::Halted)));
        drop(first);
        assert_eq!((has_rung(), refusal()), (true, None));
    }
}
