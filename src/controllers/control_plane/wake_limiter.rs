//! Lets sleeping control planes start a few at a time, in the order in which they asked. If all started at once, all
//! would start slowly.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub struct WakeLimiter {
    limit: usize,
    queue: Mutex<Vec<Arc<Notify>>>,
}

/// A place in the queue. Dropping it lets the next control plane start.
pub struct WakePermit {
    limiter: Arc<WakeLimiter>,
    notifier: Arc<Notify>,
}

impl WakeLimiter {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, queue: Mutex::default() })
    }

    /// `notifier` fires when the permit is granted.
    pub(super) fn enqueue(self: &Arc<Self>, notifier: Arc<Notify>) -> WakePermit {
        self.queue.lock().push(notifier.clone());
        WakePermit { limiter: self.clone(), notifier }
    }
}

impl WakePermit {
    pub(super) fn is_granted(&self) -> bool {
        self.limiter.queue.lock().iter().take(self.limiter.limit).any(|queued| Arc::ptr_eq(queued, &self.notifier))
    }
}

impl Drop for WakePermit {
    fn drop(&mut self) {
        let mut queue = self.limiter.queue.lock();
        queue.retain(|queued| !Arc::ptr_eq(queued, &self.notifier));
        queue.get(self.limiter.limit - 1).inspect(|next| next.notify_one());
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn permits_are_granted_a_few_at_a_time_in_order() {
        let limiter = WakeLimiter::new(2);
        let mut permits: Vec<_> = (0..5).map(|_| limiter.enqueue(Arc::default())).collect();
        let granted = |permits: &[WakePermit]| permits.iter().map(WakePermit::is_granted).collect::<Vec<_>>();
        assert_eq!(granted(&permits), [true, true, false, false, false]);
        permits.remove(1);
        assert_eq!(granted(&permits), [true, true, false, false]);
        let notified: Vec<_> =
            permits.iter().map(|permit| permit.notifier.notified().now_or_never().is_some()).collect();
        assert_eq!(notified, [false, true, false, false]);
    }
}
