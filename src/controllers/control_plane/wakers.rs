//! The sleepers that want to start, in the order in which they asked. A crowd that started at once would all start slowly.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub struct WakeLimiter {
    limit: usize,
    queue: Mutex<Vec<Arc<Notify>>>,
}

/// Dropping it lets the next one in.
pub struct Ticket {
    wakers: Arc<WakeLimiter>,
    notifier: Arc<Notify>,
}

impl WakeLimiter {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, queue: Mutex::default() })
    }

    /// `notifier` rings when it is admitted.
    pub(super) fn join(self: &Arc<Self>, notifier: Arc<Notify>) -> Ticket {
        self.queue.lock().push(notifier.clone());
        Ticket { wakers: self.clone(), notifier }
    }
}

impl Ticket {
    pub(super) fn is_admitted(&self) -> bool {
        self.wakers.queue.lock().iter().take(self.wakers.limit).any(|each| Arc::ptr_eq(each, &self.notifier))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut queue = self.wakers.queue.lock();
        queue.retain(|each| !Arc::ptr_eq(each, &self.notifier));
        queue.get(self.wakers.limit - 1).inspect(|next| next.notify_one());
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_crowd_starts_a_few_at_a_time_in_its_order() {
        let wakers = WakeLimiter::new(2);
        let mut tickets: Vec<_> = (0..5).map(|_| wakers.join(Arc::default())).collect();
        let admitted = |tickets: &[Ticket]| tickets.iter().map(Ticket::is_admitted).collect::<Vec<_>>();
        assert_eq!(admitted(&tickets), [true, true, false, false, false]);
        tickets.remove(1);
        assert_eq!(admitted(&tickets), [true, true, false, false]);
        let rung: Vec<_> = tickets.iter().map(|each| each.notifier.notified().now_or_never().is_some()).collect();
        assert_eq!(rung, [false, true, false, false]);
    }
}
