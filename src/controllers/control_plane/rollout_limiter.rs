//! Limits how many control planes roll out an update of their class or of the operator at once. Each one's status says
//! whether it is updating, so this state is rebuilt after a restart.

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
    /// Each watched namespace has its own controller. This counts those that haven't yet reconciled each of their
    /// control planes once, and `rolling` is incomplete until it is 0.
    starting: usize,
    /// The control planes that are updating, and whether each one's update has failed.
    rolling: BTreeMap<String, bool>,
    waiting: BTreeMap<String, Weak<Notify>>,
}

/// Dropping the permit lets the next control plane start.
pub struct RolloutPermit {
    limiter: Arc<RolloutLimiter>,
    name: String,
}

impl RolloutLimiter {
    pub fn new(limit: usize, controllers: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::new(State { starting: controllers, ..Default::default() }) })
    }

    pub fn mark_controller_started(&self) {
        self.state.lock().starting -= 1;
        self.notify_waiting(self.limit);
    }

    /// Returns a permit whatever the limit, for a control plane that is already updating.
    pub(super) fn resume(self: &Arc<Self>, name: &str) -> RolloutPermit {
        self.state.lock().rolling.insert(name.into(), false);
        RolloutPermit { limiter: self.clone(), name: name.into() }
    }

    /// Returns a permit, or why none is free. The refusal names no other control plane, because a tenant reads it.
    /// After a refusal, `notifier` fires when a permit may have become free.
    pub(super) fn acquire(self: &Arc<Self>, name: &str, notifier: &Arc<Notify>) -> Result<RolloutPermit, Problem> {
        let mut state = self.state.lock();
        let refusal = if state.rolling.values().any(|has_failed| *has_failed) {
            Problem::new(
                Reason::Halted,
                "another control plane has failed its update. Run `matryoshka list -A` to find it",
            )
        } else if state.starting > 0 || state.rolling.len() >= self.limit {
            Problem::new(Reason::WaitingForTurn, format!("at most {} control planes update at once", self.limit))
        } else {
            state.waiting.remove(name);
            drop(state);
            return Ok(self.resume(name));
        };
        state.waiting.insert(name.into(), Arc::downgrade(notifier));
        Err(refusal)
    }

    /// Notifies at most `count` waiting control planes, so that a released permit doesn't reconcile a whole fleet. The
    /// others ask again at their next poll.
    fn notify_waiting(&self, count: usize) {
        let mut state = self.state.lock();
        let notifiers = std::iter::from_fn(|| state.waiting.pop_first()).filter_map(|(_, notifier)| notifier.upgrade());
        notifiers.take(count).for_each(|notifier| notifier.notify_one());
    }
}

impl RolloutPermit {
    /// A failed update halts all others, so a change notifies every waiting control plane to report its new state.
    pub(super) fn set_failed(&self, has_failed: bool) {
        if self.limiter.state.lock().rolling.insert(self.name.clone(), has_failed) != Some(has_failed) {
            self.limiter.notify_waiting(usize::MAX);
        }
    }
}

impl Drop for RolloutPermit {
    fn drop(&mut self) {
        let had_failed = self.limiter.state.lock().rolling.remove(&self.name) == Some(true);
        self.limiter.notify_waiting(if had_failed { usize::MAX } else { self.limiter.limit });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn permits_are_limited_and_none_is_given_before_the_start_or_after_a_failure() {
        let (limiter, notifier) = (RolloutLimiter::new(2, 1), Arc::<Notify>::default());
        let refusal = || limiter.acquire("c", &notifier).err().map(|problem| problem.reason);
        let is_notified = || notifier.notified().now_or_never().is_some();
        assert_eq!(refusal(), Some(Reason::WaitingForTurn));
        let first = limiter.resume("a");
        limiter.mark_controller_started();
        assert!(is_notified());
        let second = limiter.acquire("b", &notifier).unwrap();
        assert_eq!((refusal(), is_notified()), (Some(Reason::WaitingForTurn), false));
        first.set_failed(true);
        drop(second);
        assert_eq!((is_notified(), refusal()), (true, Some(Reason::Halted)));
        drop(first);
        assert_eq!((is_notified(), refusal()), (true, None));
    }
}
