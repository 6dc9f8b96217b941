//! Decides which Machines a pool of SSHHosts adds, removes or updates next. A spare host is ready before the host that
//! it replaces is removed, and at most one host is replaced or updated at a time.

use std::cmp::Reverse;

/// One of the pool's Machines that isn't being deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Worker {
    pub is_ready: bool,
    /// Whether the Machine is ready and has no change pending.
    pub is_settled: bool,
    /// Whether the Machine's spec matches the pool's template.
    pub is_current: bool,
    /// Whether the host has been failing for longer than `replaceAfter`.
    pub has_failed: bool,
    /// Whether none of the SSHHosts that the pool selects has the Machine's address.
    pub is_unlisted: bool,
    pub created: i64,
}

impl Worker {
    pub fn is_unwanted(&self) -> bool {
        self.has_failed || self.is_unlisted
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Step {
    /// How many spare hosts to take, if that many are available.
    pub add: usize,
    /// `remove` and `update` hold indexes into the workers.
    pub remove: Vec<usize>,
    pub update: Option<usize>,
}

pub fn next(workers: &[Worker], replicas: usize, is_paused: bool) -> Step {
    let mut order: Vec<usize> = (0..workers.len()).collect();
    // Workers are removed from the end of this order. Of two failed workers, the newer is removed first, because the
    // older has pods and data.
    order.sort_by_key(|index| {
        let worker = &workers[*index];
        (worker.has_failed, worker.is_unlisted, !worker.is_ready, !worker.is_current, worker.created)
    });
    let (mut step, mut is_replacing) = (Step::default(), false);
    while order.len() > replicas {
        let mut wanted = order.iter().map(|index| &workers[*index]).filter(|worker| !worker.is_unwanted());
        let has_unwanted = order.last().is_some_and(|index| workers[*index].is_unwanted());
        if order.len() == replicas + 1 && has_unwanted && !wanted.all(|worker| worker.is_ready) {
            // Keep the unwanted worker until its replacement is ready.
            order.pop();
            is_replacing = true;
            break;
        }
        step.remove.extend(order.pop());
    }
    let remaining = || order.iter().map(|index| (*index, &workers[*index]));
    // A failed or unlisted worker is replaced by first taking one host more than `replicas`, one at a time.
    let needs_spare =
        !is_paused && !is_replacing && step.remove.is_empty() && remaining().any(|(_, worker)| worker.is_unwanted());
    step.add = (replicas - order.len()).max(needs_spare.into());
    // Update an unhealthy worker first: the change may fix it, and otherwise no healthy worker is harmed.
    let outdated = remaining().filter(|(_, worker)| !is_paused && !worker.is_current && !worker.is_unlisted);
    // An updated worker that hasn't settled holds back the next update, unless it has failed and the next worker is
    // unsettled too.
    let blocks =
        |other: &Worker, next: &Worker| other.is_current && !other.is_settled && (next.is_settled || !other.has_failed);
    let next = outdated.max_by_key(|(_, worker)| (!worker.is_settled, Reverse(worker.created)));
    step.update = next.filter(|(_, next)| !remaining().any(|(_, other)| blocks(other, next))).map(|(index, _)| index);
    step
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Each letter is a worker: well, outdated, joining, failed, unlisted, or broken by an earlier template.
    fn workers(letters: &str) -> Vec<Worker> {
        let worker = |(created, letter)| Worker {
            is_ready: "wou".contains(letter),
            is_settled: "wou".contains(letter),
            is_current: !"oub".contains(letter),
            has_failed: letter == 'f',
            is_unlisted: letter == 'u',
            created,
        };
        (0..).zip(letters.chars()).map(worker).collect()
    }

    #[test]
    fn the_next_step_adds_removes_or_updates_the_right_workers() {
        for (letters, replicas, is_paused, add, remove, update) in [
            ("", 2, true, 2, vec![], None),
            ("wjw", 1, true, 0, vec![1, 2], None),
            ("uw", 1, false, 0, vec![0], None),
            ("oo", 2, false, 0, vec![], Some(0)),
            ("oo", 2, true, 0, vec![], None),
            ("jo", 2, false, 0, vec![], None),
            ("ob", 2, false, 0, vec![], Some(1)),
            ("fo", 2, false, 1, vec![], None),
            ("fw", 2, true, 0, vec![], None),
            ("fwj", 2, false, 0, vec![], None),
            ("fww", 2, false, 0, vec![0], None),
            ("fwf", 2, false, 0, vec![2], None),
            ("uf", 1, false, 0, vec![1], None),
            ("fff", 3, false, 1, vec![], None),
            ("fj", 0, false, 0, vec![0, 1], None),
        ] {
            assert_eq!(next(&workers(letters), replicas, is_paused), Step { add, remove, update }, "{letters}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_pool_converges_and_never_removes_a_ready_host_that_it_needs(letters in "[wojfub]{0,6}", replicas in 0..6usize) {
            let mut pool = workers(&letters);
            let ready = |pool: &[Worker]| pool.iter().filter(|each| each.is_ready && !each.is_unlisted).count();
            for _ in 0..30 {
                let (step, before) = (next(&pool, replicas, false), ready(&pool));
                let left = pool.iter().enumerate().filter(|(index, _)| !step.remove.contains(index));
                let healed = |(index, each): (usize, &Worker)| match step.update == Some(index) || (each.is_current && !each.has_failed) {
                    true => workers("w")[0],
                    false => *each,
                };
                prop_assert!(ready(&Vec::from_iter(left.clone().map(|(_, each)| *each))) >= before.min(replicas));
                pool = left.map(healed).chain(workers(&"j".repeat(step.add))).collect();
                prop_assert!(pool.len() <= replicas + 1);
            }
            prop_assert!(pool.len() == replicas && pool.iter().all(|each| each.is_settled && each.is_current), "{pool:?}");
        }
    }
}
