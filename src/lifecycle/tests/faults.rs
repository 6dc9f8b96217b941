//! Overlaps and failures that once took a tenant down or lost its data, each as one short history.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::world::{Data, World, datastore, version};
use crate::{
    api::{
        matryoshka::{OperationPhase, PlatformUpdateState},
        problem::{Problem, Reason},
    },
    lifecycle::{admit::admit, *},
    testing::observed,
};

const MANAGED: usize = 0;
const SHARED: usize = 1;

fn restore(world: &mut World, token: &str, backup: &str) {
    world.request(token, Source::Annotation, Action::Restore { backup: backup.into(), saves_first: false });
}

fn stage(world: &World) -> Option<Stage> {
    world.record.operation.as_ref().map(|operation| operation.stage)
}

#[track_caller]
fn run_until(world: &mut World, is_reached: impl Fn(&World) -> bool) {
    for _ in 0..30 {
        if is_reached(world) {
            return;
        }
        world.run(1);
    }
    panic!("the state wasn't reached: {:#?}", world.last_step);
}

fn last_result(world: &World) -> (&str, bool, &str) {
    world.record.last_request.as_ref().map(|result| (&*result.token, result.succeeded, &*result.message)).unwrap()
}

/// Returns a shared tenant with a second backup, whose restore of `first` was killed after it had deleted the keys.
fn half_restored() -> World {
    let mut world = World::new(SHARED, true);
    world.write();
    world.start_backup("second");
    restore(&mut world, "1", "first");
    run_until(&mut world, |world| world.stores[SHARED].data == Data::HalfLoaded);
    world.kill_job();
    world
}

#[test]
fn a_restore_that_fails_halfway_keeps_the_api_down_and_keeps_trying() {
    let mut world = half_restored();
    world.backups[0].is_unreadable = true;
    world.run(10);
    assert_eq!((stage(&world), &world.pods.serving), (Some(Stage::Loading), &None));
    world.backups[0].is_unreadable = false;
    world.wait(1);
    world.run(10);
    assert!(last_result(&world).1 && world.pods.serving.is_some());
}

#[test]
fn a_restore_that_fails_before_it_changes_anything_brings_the_old_data_back() {
    for store in [MANAGED, SHARED] {
        let mut world = World::new(store, true);
        world.write();
        restore(&mut world, "1", "first");
        run_until(&mut world, |world| stage(world) == Some(Stage::Stopping));
        world.backups[0].is_unreadable = true;
        world.run(8);
        assert_eq!((last_result(&world).1, world.pods.serving.is_some(), world.expected_write), (false, true, 2));
    }
}

#[test]
fn lost_keys_stop_the_api_servers_even_while_the_shared_etcd_is_down() {
    let mut world = World::new(SHARED, true);
    world.lose_data(false);
    world.run(2);
    world.stores[SHARED].is_down = true;
    world.run(2);
    assert!(!posture(&world.record, &world.observe(&world.record)).runs_api_servers);
}

#[test]
fn a_stuck_restore_is_reported_as_stalled_and_can_be_replaced() {
    let mut world = half_restored();
    world.backups[0].is_deleted = true;
    world.wait(61);
    world.run(3);
    assert_eq!(world.last_step.operations[0].state.phase, OperationPhase::Stalled);
    assert!(world.last_step.data_operation.as_ref().unwrap().reason.stalls());
    restore(&mut world, "2", "second");
    world.run(10);
    assert_eq!((last_result(&world).0, last_result(&world).1, world.expected_write), ("2", true, 2));
}

#[test]
fn a_move_that_waits_for_its_target_holds_up_neither_backups_nor_a_recovery() {
    let mut world = World::new(MANAGED, true);
    world.stores[SHARED].is_down = true;
    world.edit(|spec| (spec.datastore, spec.recovers_automatically) = (datastore(SHARED), true));
    world.run(3);
    assert!(stage(&world) == Some(Stage::Checking) && world.last_step.may_back_up && world.pods.serving.is_some());
    world.lose_data(true);
    run_until(&mut world, |world| {
        world.record.last_request.as_ref().is_some_and(|result| result.token == "recoveryPolicy" && result.succeeded)
    });
}

#[test]
fn a_failed_move_is_tried_again_only_when_the_spec_changes() {
    let mut world = World::new(MANAGED, true);
    world.edit(|spec| spec.datastore = datastore(SHARED));
    run_until(&mut world, |world| stage(world) == Some(Stage::Saving));
    world.stores[SHARED].is_down = true;
    run_until(&mut world, |world| stage(world).is_none());
    world.stores[SHARED].is_down = false;
    restore(&mut world, "refused", "absent");
    world.run(10);
    assert_eq!((&world.record.datastore, stage(&world)), (&datastore(MANAGED), None));
    let message = &world.last_step.blocker.as_ref().unwrap().message;
    assert!(message.ends_with("To retry the move, make any change to the spec"));
    world.edit(|_| ());
    run_until(&mut world, |world| world.record.datastore == datastore(SHARED));
}

#[test]
fn keys_do_not_change_until_the_import_is_removed() {
    let mut world = World::new(MANAGED, false);
    world.record.is_imported = true;
    world.edit(|spec| (spec.has_import, spec.encryption) = (true, Some(true)));
    world.request("1", Source::Annotation, Action::Rotate(Vec::new()));
    world.run(3);
    assert!(
        world.record.trust.rotation.is_none()
            && world.last_step.progress.as_ref().unwrap().message.contains("remove spec.import")
    );
    world.edit(|spec| spec.has_import = false);
    run_until(&mut world, |world| encryption::encrypts(&world.providers));
}

#[test]
fn a_restore_is_refused_while_the_data_is_ephemeral_whatever_the_spec_says() {
    let mut world = World::new(MANAGED, true);
    world.given.etcd.has_volumes = false;
    for is_ephemeral in [true, false] {
        world.edit(|spec| spec.is_ephemeral = is_ephemeral);
        world.run(1);
    }
    restore(&mut world, "1", "first");
    world.run(1);
    assert!(last_result(&world).2.contains("ephemeral") && world.pods.serving.is_some());
}

#[test]
fn an_etcd_that_is_left_before_it_has_data_is_cleaned_up() {
    let mut seen = observed();
    seen.desired.datastore = datastore(SHARED);
    seen.components.is_serving = false;
    let record = step(&Record::default(), &seen, &TaskResults::default()).record;
    assert_eq!((&record.datastore, &record.cleanup[..]), (&datastore(SHARED), &[Datastore::Managed][..]));
    assert_eq!(tasks(&record, &seen), [Task::CleanUp]);
}

#[test]
fn a_recovery_uses_the_backup_that_it_names_and_never_undoes_a_restore() {
    let mut world = World::new(MANAGED, true);
    world.write();
    world.start_backup("rejected");
    restore(&mut world, "1", "first");
    world.run(10);
    assert_eq!(recovery_backup(&world.record, &world.observe(&world.record).backups).unwrap(), "first");
    world.lose_data(false);
    world.given.requests =
        Request::from_annotations(&[("matryoshka.onmetal.de/recover".into(), "2@backup=rejected".into())].into());
    world.run(10);
    assert_eq!((last_result(&world).1, world.expected_write), (true, 2));
}

#[test]
fn an_outage_does_not_make_a_recovery_pass_over_a_backup() {
    let world = World::new(MANAGED, true);
    let chosen = |reason| {
        let mut backups = world.observe(&world.record).backups;
        backups.iter_mut().for_each(|backup| backup.problem = Some(Problem::new(reason, "")));
        recovery_backup(&world.record, &backups).cloned()
    };
    assert_eq!(chosen(Reason::BackupStoreUnavailable).as_deref(), Some("first"));
    assert_eq!(chosen(Reason::RequestFailed).as_deref(), Some("first"));
    assert_eq!(chosen(Reason::DataLost), None);
}

#[test]
fn during_a_stalled_rollout_a_move_waits_and_a_restore_starts_the_pods_that_worked() {
    let mut world = World::new(MANAGED, true);
    world.has_broken_settings = true;
    world.edit(|spec| spec.datastore = datastore(SHARED));
    world.run(10);
    assert!(stage(&world).unwrap().is_preparation() && world.pods.serving.is_some());
    restore(&mut world, "1", "first");
    run_until(&mut world, |world| world.record.last_request.as_ref().is_some_and(|result| result.token == "1"));
    world.run(10);
    assert!(world.record.last_restore.is_some() && world.pods.serving.is_some());
}

#[test]
fn a_backup_of_a_version_that_the_spec_cannot_run_is_refused_before_anything_stops() {
    for (minor, refusal) in
        [(32, Some("can't skip a minor")), (33, None), (34, None), (35, Some("Raise spec.version to v1.35.0"))]
    {
        let mut world = World::new(MANAGED, true);
        world.backups[0].contents.as_mut().unwrap().2 = version(minor);
        let request =
            Request::new("1", Source::Annotation, Action::Restore { backup: "first".into(), saves_first: true });
        let seen = world.observe(&world.record);
        match (admit(&world.record, &request, &seen, false), refusal) {
            (Decision::Refuse(why), Some(words)) => assert!(why.contains(words), "{why}"),
            (decision, refusal) => assert_eq!((decision, refusal), (Decision::Start, None)),
        }
    }
}

#[test]
fn an_operation_is_cancelled_only_while_that_is_safe() {
    for (at, is_cancelled) in [(Stage::Checking, true), (Stage::Stopping, true), (Stage::Loading, false)] {
        let mut world = World::new(SHARED, true);
        world.write();
        world.request("undo", Source::Resource, Action::Restore { backup: "first".into(), saves_first: false });
        run_until(&mut world, |world| stage(world) == Some(at));
        world.given.cancelled.push("undo".into());
        world.run(1);
        assert_eq!(
            world.last_step.operations.first().is_some_and(|it| it.state.message.contains("no effect")),
            !is_cancelled
        );
        world.run(10);
        assert_eq!(
            (world.expected_write, world.pods.serving.is_some()),
            (if is_cancelled { 2 } else { 1 }, true),
            "{at:?}"
        );
    }
}

#[test]
fn an_upgrade_takes_its_backup_first_and_ends_when_all_pods_have_the_version() {
    let mut world = World::new(MANAGED, true);
    world.edit(|spec| (spec.version, spec.backs_up_before_upgrade) = (version(35), true));
    run_until(&mut world, |world| !world.record.finished.is_empty());
    assert_eq!(world.record.finished[0].state.message, "Upgraded to v1.35.0");
    assert_eq!(world.backups[1].contents.as_ref().unwrap().2, version(34));
    assert_eq!(world.pods.serving.unwrap().version, version(35));
}

#[test]
fn only_a_failure_of_the_updated_pods_halts_the_fleet() {
    let now = observed().now;
    for (reason, generation, has_failed) in [
        (Reason::Crashing, 1, Some(true)),
        (Reason::RollingOut, 1, Some(false)),
        (Reason::Crashing, 2, Some(false)),
        (Reason::InvalidSpec, 2, None),
        (Reason::SecretMissing, 1, None),
        (Reason::Asleep, 1, None),
    ] {
        let update =
            PlatformUpdateState { since: Time(now), was_healthy: true, generation: Some(1), has_failed: false };
        let next = platform_update::advance(update, Some(&Problem::new(reason, "")), Some(generation), now);
        assert_eq!(next.map(|update| update.has_failed), has_failed, "{reason:?}");
    }
}

#[test]
fn a_restore_waits_for_its_backup_if_etcd_restarts_meanwhile() {
    let mut world = World::new(MANAGED, true);
    world.request("1", Source::Annotation, Action::Restore { backup: "first".into(), saves_first: true });
    world.run(1);
    world.stores[MANAGED].is_down = true;
    world.run(5);
    assert_eq!(stage(&world), Some(Stage::BackingUp));
}

#[test]
fn a_restore_into_a_new_control_plane_starts_the_specs_patch_and_loads_the_datastore_that_the_spec_ends_with() {
    let mut seen = observed();
    let action = Action::InitialRestore { backup: "first".into(), is_clone: false };
    let operation = Some(Operation::new(Request::new("restoreFrom", Source::Spec, action), Stage::Loading, seen.now));
    let record = Record { version: Some("v1.34.0".into()), operation, ..Record::default() };
    assert_eq!(posture(&record, &seen).api_server_version, seen.desired.version);
    seen.desired.datastore = datastore(SHARED);
    let loaded = TaskResults { operation: Some(Progress::Done(Outcome::default())), ..Default::default() };
    let record = step(&record, &seen, &loaded).record;
    assert_eq!((record.has_data, record.operation.unwrap().stage), (false, Stage::Loading));
}
