//! Schedules each resource's next reconcile, and decides which reconciles go first.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep},
};

/// Each running reconcile holds a connection and its desired objects, so these limits set the peak memory use.
const MAX_RECONCILES: usize = 8;
const MAX_ROUTINE_RECONCILES: usize = 3;
/// Timers are recomputed this often, because the wall clock can jump and the number of polling resources changes.
const TIMER_CHECK_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    /// Something that belongs to this resource changed.
    Urgent,
    /// Many resources are due at once: after startup, a lost watch or a change to a shared object, or for a poll.
    Routine,
}

/// Requests one resource's next reconcile.
#[derive(Default)]
pub struct Trigger {
    pub urgent: Arc<Notify>,
    routine: Notify,
}

impl Trigger {
    pub fn notify(&self, urgency: Urgency) {
        match urgency {
            Urgency::Urgent => self.urgent.notify_one(),
            Urgency::Routine => self.routine.notify_one(),
        }
    }

    /// Drops pending requests, because a reconcile that starts now sees their changes. Returns whether there were any.
    pub fn clear(&self) -> bool {
        self.urgent.notified().now_or_never().is_some() | self.routine.notified().now_or_never().is_some()
    }

    pub async fn notified(&self) -> Urgency {
        tokio::select! {
            biased;
            () = self.urgent.notified() => Urgency::Urgent,
            () = self.routine.notified() => Urgency::Routine,
        }
    }
}

/// Limits concurrent reconciles. Routine ones may use only a few permits, so a backlog never delays an urgent one.
///
/// Each namespace has a queue of the same size in front of the shared one. So a namespace alone gets every permit, but
/// however many reconciles it has waiting, another namespace waits behind only a few of them.
#[derive(Default)]
pub struct ConcurrencyLimit {
    shared: Queue,
    namespaces: Mutex<HashMap<String, Weak<Queue>>>,
}

pub struct Queue {
    total: Arc<Semaphore>,
    routine: Arc<Semaphore>,
}

impl Default for Queue {
    fn default() -> Self {
        Self { total: Semaphore::new(MAX_RECONCILES).into(), routine: Semaphore::new(MAX_ROUTINE_RECONCILES).into() }
    }
}

/// The right to run one reconcile, from the namespace's queue and the shared one. The default value holds no permit.
#[derive(Default)]
pub struct Permit {
    routine: Option<[OwnedSemaphorePermit; 2]>,
    _any: Option<[OwnedSemaphorePermit; 2]>,
}

impl Permit {
    pub fn is_routine(&self) -> bool {
        self.routine.is_some()
    }
}

async fn acquire_in_order([first, second]: [&Arc<Semaphore>; 2]) -> Option<[OwnedSemaphorePermit; 2]> {
    Some([first.clone().acquire_owned().await.ok()?, second.clone().acquire_owned().await.ok()?])
}

impl ConcurrencyLimit {
    /// Returns the namespace's queue, which lasts for as long as one of its resources holds it.
    pub fn queue_of(&self, namespace: &str) -> Arc<Queue> {
        let mut queues = self.namespaces.lock();
        queues.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::default();
            queues.retain(|_, queue| queue.strong_count() > 0);
            queues.insert(namespace.into(), Arc::downgrade(&queue));
            queue
        })
    }

    /// Waits for a permit. A routine reconcile leaves the routine queue if `trigger` makes it urgent.
    pub async fn acquire(&self, own: &Queue, urgency: Urgency, trigger: &Trigger) -> Permit {
        let routine = match urgency {
            Urgency::Urgent => None,
            Urgency::Routine => tokio::select! {
                biased;
                () = trigger.urgent.notified() => None,
                permits = acquire_in_order([&own.routine, &self.shared.routine]) => permits,
            },
        };
        Permit { routine, _any: acquire_in_order([&own.total, &self.shared.total]).await }
    }

    pub fn is_full(&self) -> bool {
        self.shared.total.available_permits() == 0
    }
}

/// When to reconcile again even if nothing changes.
#[derive(Clone, Copy, Default)]
pub struct Requeue {
    /// After this delay, as an urgent reconcile. The other three fields start a routine one.
    pub within: Option<Duration>,
    pub at: Option<Timestamp>,
    /// The period of a healthy resource's polls, which [`Polls`] may lengthen.
    pub poll: Option<Duration>,
    /// Like `poll`, for a resource that is unhealthy or waits.
    pub retry: Option<Duration>,
}

pub fn set_earliest<T: Ord>(earliest: &mut Option<T>, candidate: T) {
    *earliest = earliest.take().into_iter().chain([candidate]).min();
}

/// Limits the rate of polls, so that their cost doesn't grow with the number of tenants. Retries have a budget of their
/// own, so that unhealthy tenants don't slow the probes of healthy ones.
pub struct Polls {
    probes: Budget,
    retries: Budget,
    created: Instant,
}

/// Lengthens the poll periods once the polls would exceed the limit. A namespace gets an equal share of the limit, or
/// its share of the demand if that is more. So the polls stay below twice the limit, and a namespace with many
/// resources doesn't slow the others.
struct Budget {
    per_second: f64,
    demand: Mutex<Rates>,
}

/// How many polls per second the idle resources request.
#[derive(Default)]
struct Rates {
    total: f64,
    /// The number of resources, and their rate.
    by_namespace: HashMap<String, (usize, f64)>,
}

/// One resource's share of a budget's demand, which is taken back on drop.
struct Demand<'a> {
    budget: &'a Budget,
    namespace: &'a str,
    rate: f64,
}

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        let mut rates = self.budget.demand.lock();
        rates.total -= self.rate;
        match rates.by_namespace.get_mut(self.namespace) {
            Some((count @ 2.., rate)) => (*count, *rate) = (*count - 1, *rate - self.rate),
            _ => drop(rates.by_namespace.remove(self.namespace)),
        }
    }
}

impl Budget {
    fn register<'a>(&'a self, namespace: &'a str, period: Duration) -> Demand<'a> {
        let (rate, mut rates) = (1.0 / period.as_secs_f64().max(1.0), self.demand.lock());
        rates.total += rate;
        let own = rates.by_namespace.entry(namespace.into()).or_default();
        *own = (own.0 + 1, own.1 + rate);
        Demand { budget: self, namespace, rate }
    }

    /// `jitter`, from 0 to 1, spreads out the resources that became idle together.
    fn stretch(&self, namespace: &str, period: Duration, jitter: f64) -> Duration {
        let rates = self.demand.lock();
        let own_rate = rates.by_namespace.get(namespace).map_or(0.0, |(_, rate)| *rate);
        let demand_if_all_were_alike = own_rate * rates.by_namespace.len() as f64;
        match rates.total.min(demand_if_all_were_alike) / self.per_second {
            ..=1.0 => period,
            excess => period.mul_f64(excess.min(1e6) * (0.5 + jitter)),
        }
    }
}

/// Returns a random number from 0 to 1, which spreads out timers that would otherwise fire together.
pub fn jitter() -> f64 {
    crate::pki::random().map_or(0.5, |[byte]| f64::from(byte) / 255.0)
}

impl Polls {
    pub fn new(per_second: f64) -> Arc<Self> {
        let budget = || Budget { per_second, demand: Mutex::default() };
        Arc::new(Self { probes: budget(), retries: budget(), created: Instant::now() })
    }

    /// Waits until the next reconcile is due. Most resources need no timer, and their future then allocates no memory.
    pub fn timer<'a>(&'a self, namespace: &'a str, next: Requeue) -> BoxFuture<'a, Urgency> {
        match next {
            Requeue { within: None, at: None, poll: None, retry: None } => std::future::pending().boxed(),
            _ => self.await_next(namespace, next).boxed(),
        }
    }

    async fn await_next(&self, namespace: &str, next: Requeue) -> Urgency {
        let started = Instant::now();
        let polls = [(&self.probes, next.poll), (&self.retries, next.retry)];
        let _demands = polls.map(|(budget, period)| period.map(|period| budget.register(namespace, period)));
        let jitter = jitter();
        loop {
            let left = |delay: Duration| delay.saturating_sub(started.elapsed());
            let until = |time| Duration::try_from(Timestamp::now().duration_until(time)).unwrap_or_default();
            let poll =
                polls.iter().filter_map(|(budget, period)| Some(budget.stretch(namespace, (*period)?, jitter))).min();
            let timers = [
                (next.within.map(left), Urgency::Urgent),
                (next.at.map(until), Urgency::Routine),
                (poll.map(left), Urgency::Routine),
            ];
            let active_timers = timers.into_iter().filter_map(|(left, urgency)| Some((left?, urgency)));
            match active_timers.min_by_key(|(left, _)| *left) {
                None => std::future::pending().await,
                Some((Duration::ZERO, urgency)) => return urgency,
                Some((left, _)) => sleep(left.min(self.until_next_check())).await,
            }
        }
    }

    /// All timers are checked at the same moment, so that thousands of long ones wake the process only once.
    fn until_next_check(&self) -> Duration {
        let age = self.created.elapsed();
        TIMER_CHECK_PERIOD * (age.div_duration_f64(TIMER_CHECK_PERIOD) as u32 + 1) - age
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_keep_their_period_up_to_the_limit_and_their_proportions_past_it() {
        let (polls, [short, long]) = (&Polls::new(2.0).probes, [4, 32].map(Duration::from_secs));
        let mut demands: Vec<_> = (0..64).map(|_| polls.register("a", long)).collect();
        assert_eq!([0.0, 1.0].map(|jitter| polls.stretch("a", long, jitter)), [long; 2]);
        demands.extend((0..24).map(|_| polls.register("a", short)));
        assert_eq!([short, long].map(|period| polls.stretch("a", period, 0.5)), [short * 4, long * 4]);
        drop(demands);
        assert_eq!(polls.stretch("a", long, 0.0), long);
    }

    #[tokio::test]
    async fn the_retries_of_broken_tenants_do_not_slow_the_probes_of_healthy_ones() {
        let (polls, [retry, probe]) = (Polls::new(1.5), [2, 30].map(Duration::from_secs));
        let mut broken: Vec<_> =
            (0..30).map(|_| polls.timer("a", Requeue { retry: Some(retry), ..Requeue::default() })).collect();
        assert!(broken.iter_mut().all(|timer| timer.now_or_never().is_none()));
        assert_eq!(polls.probes.stretch("a", probe, 0.5), probe);
        assert_eq!(polls.retries.stretch("a", retry, 0.5), retry * 10);
    }

    #[tokio::test]
    async fn an_urgent_reconcile_overtakes_the_backlog_even_if_it_was_already_queued() {
        let (concurrency, trigger, other_trigger) =
            (ConcurrencyLimit::default(), Trigger::default(), Trigger::default());
        let queue = concurrency.queue_of("a");
        let mut backlog: Vec<_> =
            (0..100).map(|_| Box::pin(concurrency.acquire(&queue, Urgency::Routine, &trigger))).collect();
        let running: Vec<Permit> = backlog.iter_mut().filter_map(|queued| queued.now_or_never()).collect();
        assert_eq!(running.len(), MAX_ROUTINE_RECONCILES);
        assert!(concurrency.acquire(&queue, Urgency::Urgent, &other_trigger).now_or_never().is_some());
        let mut last = Box::pin(concurrency.acquire(&queue, Urgency::Routine, &other_trigger));
        assert!(last.as_mut().now_or_never().is_none());
        other_trigger.notify(Urgency::Urgent);
        assert!(last.now_or_never().is_some());
    }

    #[test]
    fn a_namespace_with_many_resources_does_not_slow_the_polls_of_another() {
        let (polls, period) = (&Polls::new(2.0).probes, Duration::from_secs(32));
        let _demands: Vec<_> =
            (0..640).map(|index| polls.register(if index < 8 { "small" } else { "big" }, period)).collect();
        assert_eq!(["small", "big"].map(|namespace| polls.stretch(namespace, period, 0.5)), [period, period * 10]);
    }

    #[tokio::test]
    async fn a_namespace_overtakes_the_backlog_of_another() {
        let (concurrency, trigger) = (ConcurrencyLimit::default(), Trigger::default());
        let [big, small] = ["big", "small"].map(|namespace| concurrency.queue_of(namespace));
        for urgency in [Urgency::Urgent, Urgency::Routine] {
            let mut backlog: Vec<_> =
                (0..100).map(|_| Box::pin(concurrency.acquire(&big, urgency, &trigger))).collect();
            let mut running: Vec<Permit> = backlog.iter_mut().filter_map(|queued| queued.now_or_never()).collect();
            let mut other = Box::pin(concurrency.acquire(&small, urgency, &trigger));
            assert!(other.as_mut().now_or_never().is_none());
            running.pop();
            assert!(other.now_or_never().is_some());
        }
    }
}
