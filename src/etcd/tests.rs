use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;
use crate::{etcd::JoinPolicy, testing::seeded};

/// Builds a cluster from one word per ordinal. `V`oter, `L`eader, `l`earner or `i`nvited make it a member. A member is
/// healthy unless `d`own, `e`mpty or removed (`x`), and may be `o`utdated or `f`ragmented. `c` is a volume claim with
/// no pod, and `-` is nothing.
fn cluster(slots: &str, wanted: usize) -> Cluster {
    let slot = |(ordinal, word): (usize, &str)| {
        let has = |letters: &str| word.contains(|letter| letters.contains(letter));
        let member =
            has("VLli").then_some(Member { id: ordinal as u64 + 1, is_learner: has("li"), has_started: !has("i") });
        let is_up = member.is_some() && !has("dex");
        let health =
            Health { is_leader: has("L"), is_healthy: true, size: if has("f") { 600 } else { 100 }, size_in_use: 100 };
        let volume = [("e", Volume::Empty), ("x", Volume::Removed)].into_iter().find(|(letter, _)| has(letter));
        let slot = MemberSlot {
            member,
            health: is_up.then_some(health),
            has_pod: !has("c-"),
            is_pod_ready: is_up,
            is_outdated: has("o"),
            has_claim: !has("-"),
            volume: volume.map(|(_, volume)| volume).unwrap_or_default(),
        };
        (ordinal, slot)
    };
    let slots: std::collections::BTreeMap<_, _> = slots.split(' ').enumerate().map(slot).collect();
    Cluster {
        pods: slots.values().filter(|slot| slot.has_pod).count(),
        slots,
        wanted,
        quota: 1000,
        is_full: false,
        corrupt: Vec::new(),
        is_ephemeral: false,
    }
}

#[test]
fn each_cluster_state_has_a_next_step_and_a_number_of_pods() {
    for (slots, wanted, step, pods) in [
        ("L", 1, Step::Idle, 1),
        ("L", 3, Step::AwaitJoining(1), 2),
        ("L e", 3, Step::AddLearner(1), 2),
        ("L ie", 3, Step::AwaitJoining(1), 2),
        ("L l", 3, Step::Promote(1), 2),
        ("L V d", 3, Step::AwaitJoining(2), 3),
        ("L c", 3, Step::Discard(1), 1),
        ("L x V", 3, Step::Discard(1), 3),
        ("L V Vd e", 5, Step::AwaitMember(2), 4),
        ("Ve L V", 3, Step::Remove(0), 3),
        ("e L V", 3, Step::AddLearner(0), 3),
        ("e L V", 1, Step::AddLearner(0), 3),
        ("Vd L V", 1, Step::AwaitMember(0), 3),
        ("L Vd V", 1, Step::Remove(1), 3),
        ("V V L", 1, Step::MoveLeader { from: 2, to: 0 }, 3),
        ("L V V", 1, Step::Remove(2), 3),
        ("L ie", 1, Step::Remove(1), 2),
        ("Vo Vo Lo", 3, Step::Restart(1), 3),
        ("Vo Vd Lo", 3, Step::AwaitMember(1), 3),
        ("Vo Vdo Lo", 3, Step::Restart(1), 3),
        ("V V Lo", 3, Step::MoveLeader { from: 2, to: 0 }, 3),
        ("Lo", 1, Step::Restart(0), 1),
        ("Vf V Lf", 3, Step::Defragment(0), 3),
        ("Vf Vd Lf", 3, Step::AwaitMember(1), 3),
    ] {
        let cluster = cluster(slots, wanted);
        assert_eq!((cluster.next_step(), cluster.pods_needed()), (step, pods), "{slots} to {wanted}");
    }
}

#[test]
fn only_a_learner_that_has_never_started_may_join_without_data() {
    assert_eq!(cluster("ie L V", 3).join_policy(), JoinPolicy::Invite { learner: 0, members: vec![0, 1, 2] });
    assert_eq!(cluster("le L Ve V V", 5).join_policy(), JoinPolicy::Closed);
}

#[test]
fn the_nospace_alarm_is_cleared_only_once_there_is_free_space() {
    let full = |slots, quota| Cluster { is_full: true, quota, ..cluster(slots, 1) }.next_step();
    assert_eq!(
        [full("L", 100), full("Lf", 600), full("L", 200)],
        [Step::AwaitSpace, Step::Defragment(0), Step::ClearAlarm]
    );
    let with_one_down = |slots| Cluster { is_full: true, ..cluster(slots, 3) }.next_step();
    assert_eq!(
        ["Vd Lf V", "Vd L V", "L V d"].map(with_one_down),
        [Step::MoveLeader { from: 1, to: 2 }, Step::ClearAlarm, Step::ClearAlarm]
    );
}

#[test]
fn a_corrupt_member_is_removed_only_while_a_majority_has_sound_data() {
    let step = |slots, ids: &[u64]| Cluster { corrupt: ids.into(), ..cluster(slots, 3) }.next_step();
    assert_eq!([step("L V V", &[2]), step("L e V", &[2])], [Step::RemoveCorrupt(1), Step::ClearCorruptAlarm(2)]);
    assert_eq!([step("L V V", &[0]), step("L V V", &[1, 2]), step("L V", &[2])], [Step::AwaitRestore; 3]);
    assert_eq!(step("L V Vd", &[2]), Step::AwaitMember(2));
}

#[test]
fn an_overdue_learner_gets_another_leader_if_all_voters_are_healthy() {
    let step = |slots| {
        let (mut timer, cluster, start) = (LearnerTimer::default(), cluster(slots, 5), Instant::now());
        assert_eq!(timer.next_step(&cluster, start), cluster.next_step());
        timer.next_step(&cluster, start + Duration::from_mins(2))
    };
    assert_eq!([step("id V L"), step("l V L")], [Step::MoveLeader { from: 2, to: 1 }, Step::Promote(0)]);
    assert_eq!([step("id L"), step("id Vd V L")], [Step::AwaitJoining(0); 2]);
}

#[test]
fn a_learner_is_overdue_after_a_minute_and_the_time_for_its_data() {
    let expiries = |size: u64, learner_at: fn(u64) -> &'static str| {
        let (mut timer, start) = (LearnerTimer::default(), Instant::now());
        let has_expired = |seconds: &u64| {
            let mut cluster = cluster(learner_at(*seconds), 3);
            cluster.slots.values_mut().flat_map(|slot| &mut slot.health).for_each(|health| health.size = size);
            matches!(timer.next_step(&cluster, start + Duration::from_secs(*seconds)), Step::MoveLeader { .. })
        };
        (0..300).filter(has_expired).collect::<Vec<_>>()
    };
    assert_eq!(expiries(100, |_| "id V L"), [60, 120, 240]);
    assert_eq!(expiries(1_000_000_000, |_| "id V L"), [260]);
    assert_eq!(expiries(100, |seconds| if seconds < 50 { "id V L" } else { "V id L" }), [110, 170, 290]);
    assert_eq!(expiries(100, |seconds| if seconds < 70 { "id Vd L" } else { "id V L" }), [70, 140, 280]);
    assert!(expiries(100, |_| "V V L").is_empty());
}

#[test]
fn the_only_copy_of_ephemeral_data_is_never_restarted() {
    let step = |slots, wanted| Cluster { is_ephemeral: true, ..cluster(slots, wanted) }.next_step();
    assert_eq!([step("Lo", 1), step("Lo Vo V", 3)], [Step::Idle, Step::Restart(1)]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, ..seeded() })]

    #[test]
    fn no_step_loses_the_quorum_or_a_members_data(
        mut words in prop::collection::vec("(V|V|V|Vd|Ve|l|ie|e|x|d)o?f?", 1..=5),
        leader in any::<prop::sample::Index>(),
        wanted in prop::sample::select(vec![1, 3, 5]),
    ) {
        *leader.get_mut(&mut words) = "Lo".into();
        let cluster = cluster(&words.join(" "), wanted);
        let voters = |matches: &dyn Fn(usize, &MemberSlot) -> bool| {
            cluster.slots.iter().filter(|(ordinal, slot)| slot.is_voter() && matches(**ordinal, slot)).count()
        };
        let all = voters(&|_, _| true);
        if voters(&|_, slot| slot.is_healthy()) * 2 > all {
            let healthy_without = |gone| voters(&|ordinal, slot| ordinal != gone && slot.is_healthy());
            match cluster.next_step() {
                Step::Restart(gone) | Step::Defragment(gone) => prop_assert!(all == 1 || healthy_without(gone) * 2 > all),
                Step::Remove(gone) => prop_assert!(healthy_without(gone) * 2 > voters(&|ordinal, _| ordinal != gone)),
                Step::Discard(gone) => prop_assert!(cluster.slots[&gone].member.is_none()),
                _ => {}
            }
            prop_assert!(cluster.slots.iter().all(|(ordinal, slot)| slot.member.is_none() || *ordinal < cluster.pods_needed()));
        }
    }
}
