//! Runs random histories of requests, edits, faults, stale reads and crashes against the model in `world`.
//!
//! `make simulate` runs many more of them than `make test` does.

use proptest::prelude::*;

use super::world::{Data, Interruption, World, datastore, version};
use crate::{
    api::{matryoshka::Root, problem::Reason},
    lifecycle::{Action, Source},
    testing::seeded,
};

#[derive(Clone, Debug)]
enum Event {
    Run(usize),
    Reconcile(Interruption),
    RefreshCaches,
    ObserveDeployment,
    MovePods,
    AdvanceJob,
    Wait(i64),
    Write,
    BackUp,
    /// There are few tokens, so an old request is often applied again, as Git does.
    Request {
        token: u8,
        is_resource: bool,
        kind: u8,
        backup: usize,
    },
    Withdraw,
    Cancel,
    Sleep(bool),
    Suspend(bool),
    SetStore(usize),
    SetMinor(u32),
    SetEncryption(bool),
    SetPolicies(bool),
    BreakSettings(bool),
    KillJob,
    StoreGoesDown(usize, bool),
    DamageBackup(usize),
    DeleteBackup(usize),
    LoseData(bool),
}

fn event() -> impl Strategy<Value = Event> {
    use Event::*;
    let (flag, backup) = (any::<bool>, || 0..4usize);
    let interruption = prop_oneof![2 => Just(Interruption::None), 3 => (0..6u8).prop_map(Interruption::Crash), 1 => Just(Interruption::LostResponse)];
    let request = (0..4u8, flag(), 0..5u8, backup()).prop_map(|(token, is_resource, kind, backup)| Request {
        token,
        is_resource,
        kind,
        backup,
    });
    let progress = prop::sample::select(vec![RefreshCaches, ObserveDeployment, MovePods, AdvanceJob, Write]);
    let edit = prop_oneof![
        3 => (0..3usize).prop_map(SetStore),
        1 => (33..37u32).prop_map(SetMinor),
        1 => flag().prop_map(SetEncryption),
        1 => flag().prop_map(SetPolicies),
        1 => prop::bool::weighted(0.3).prop_map(BreakSettings),
        1 => prop::bool::weighted(0.2).prop_map(Suspend),
        2 => flag().prop_map(Sleep),
        3 => prop::sample::select(vec![Withdraw, Cancel, BackUp]),
    ];
    let fault = prop_oneof![
        4 => Just(KillJob),
        3 => (0..3usize, flag()).prop_map(|(store, is_down)| StoreGoesDown(store, is_down)),
        2 => backup().prop_map(DamageBackup),
        1 => backup().prop_map(DeleteBackup),
        1 => flag().prop_map(LoseData),
        3 => prop::sample::select(vec![1, 15, 200]).prop_map(Wait),
    ];
    prop_oneof![5 => (1..4usize).prop_map(Run), 6 => interruption.prop_map(Reconcile), 6 => progress, 2 => request, 2 => edit, 2 => fault]
}

fn apply(world: &mut World, event: Event, count: usize) {
    let newest = |world: &World, back: usize| world.backups.len().saturating_sub(back + 1);
    match event {
        Event::Run(rounds) => world.run(rounds),
        Event::Reconcile(interruption) => world.reconcile(interruption),
        Event::RefreshCaches => world.refresh_caches(),
        Event::ObserveDeployment => world.observe_deployment(),
        Event::MovePods => world.move_pods(),
        Event::AdvanceJob => world.advance_job(),
        Event::Wait(minutes) => world.wait(minutes),
        Event::Write => world.write(),
        Event::BackUp => world.start_backup(&format!("backup-{count}")),
        Event::Request { token, is_resource, kind, backup } => {
            let action = match kind {
                0..=2 => Action::Restore {
                    backup: world.backups[newest(world, backup)].name.clone(),
                    saves_first: kind == 0,
                },
                3 => Action::Recover { backup: None },
                _ => Action::Rotate(if backup == 0 { vec![Root::Ca] } else { Vec::new() }),
            };
            let source = if is_resource { Source::Resource } else { Source::Annotation };
            world.request(&format!("{:?}-{source:?}-{token}", action.type_()), source, action);
        }
        Event::Withdraw => drop(world.given.requests.pop()),
        Event::Cancel => {
            world.given.cancelled.extend(world.record.running().map(|(request, id)| request.resource_name("a", id)))
        }
        Event::Sleep(true) => world.given.sleep.sleep_request = Some(count.to_string()),
        Event::Sleep(false) => world.given.sleep.wake_request = Some(count.to_string()),
        Event::Suspend(is_suspended) => world.given.is_suspended = is_suspended,
        Event::SetStore(store) => world.edit(|spec| spec.datastore = datastore(store)),
        Event::SetMinor(minor) => world.edit(|spec| spec.version = version(minor)),
        Event::SetEncryption(is_on) => world.edit(|spec| spec.encryption = Some(is_on)),
        Event::SetPolicies(is_on) => {
            world.edit(|spec| (spec.recovers_automatically, spec.backs_up_before_upgrade) = (is_on, is_on))
        }
        Event::BreakSettings(is_broken) => {
            world.has_broken_settings = is_broken;
            world.edit(|_| ());
        }
        Event::KillJob => world.kill_job(),
        Event::StoreGoesDown(store, is_down) => world.stores[store].is_down = is_down,
        Event::DamageBackup(back) => {
            let index = newest(world, back);
            world.backups[index].is_unreadable = true;
        }
        Event::DeleteBackup(back) => {
            let index = newest(world, back);
            world.backups[index].is_deleted = true;
        }
        Event::LoseData(has_survivor) => world.lose_data(has_survivor),
    }
}

/// Ends every fault, and does what only a person can: restore the first backup if the data is lost or can't be loaded.
/// Other backups that were damaged or deleted stay so.
fn end_faults(world: &mut World) {
    (world.given.is_suspended, world.has_broken_settings) = (false, false);
    world.stores.iter_mut().for_each(|store| store.is_down = false);
    world.backups[0].is_unreadable = false;
    world.backups[0].is_deleted = false;
    world.edit(|_| ());
    for round in 0..40 {
        world.run(6);
        world.wait(6);
        let is_lost =
            world.stores.iter().enumerate().any(|(index, store)| {
                world.record.datastore == datastore(index) && matches!(store.data, Data::Lost(_))
            });
        let is_stalled =
            world.last_step.data_operation.as_ref().is_some_and(|state| state.reason == Reason::DeadlineExceeded);
        if (is_lost || is_stalled)
            && world
                .given
                .requests
                .iter()
                .all(|request| !request.token.starts_with("rescue") || world.record.has_handled(request))
        {
            world.edit(|spec| spec.version = version(34));
            world.request(
                &format!("rescue-{round}"),
                Source::Resource,
                Action::Restore { backup: "first".into(), saves_first: false },
            );
        }
        if world.record.sleep.is_some() {
            world.given.sleep.wake_request = Some(format!("wake-{round}"));
        }
        if is_settled(world) {
            return;
        }
    }
}

fn is_settled(world: &World) -> bool {
    let (record, step) = (&world.record, &world.last_step);
    let is_idle = record.running().next().is_none()
        && record.cleanup.is_empty()
        && record.sleep.is_none()
        && step.progress.is_none();
    is_idle
        && step.may_back_up
        && world.pods.serving.is_some()
        && !record.is_data_missing
        && world.given.requests.iter().all(|request| record.has_handled(request))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: std::env::var("HISTORIES").map_or(1000, |count| count.parse().unwrap()), ..seeded() })]

    #[test]
    fn no_history_loses_data_and_every_operation_ends(store in 0..2usize, is_encrypted: bool, events in prop::collection::vec(event(), 1..120)) {
        let mut world = World::new(store, is_encrypted);
        events.into_iter().enumerate().for_each(|(count, event)| apply(&mut world, event, count));
        end_faults(&mut world);
        prop_assert!(is_settled(&world), "it doesn't settle: {:#?} {:?}", world.last_step, world.stores);
        let copies = world.stores.iter().filter(|store| matches!(store.data, Data::Complete(_))).count();
        prop_assert_eq!(copies, 1, "a copy of the data has leaked: {:?}", world.stores);
    }
}
