//! Records as each release stored them. These fixtures never change.

use serde_json::{Value, json};

use super::world::datastore;
use crate::{
    api::{
        matryoshka::{Root, RotationStage, SleepStage},
        problem::Reason,
    },
    lifecycle::*,
    testing::yaml,
};

const UNVERSIONED: &str = "{clusterName: a, serviceCIDRs: [10.112.0.0/16], podCIDRs: [10.245.0.0/16], dnsDomain: cluster.local, caSecret: a-ca,
    externalPrefix: null, version: v1.34.3, nodePort: 30443, hosts: [a.test], route: Ingress, identity: 0123abcd}";
const SHARED: &str = "{shared: {namespace: 'n', name: '1'}}";
const SINCE: &str = "since: '2027-01-01T00:00:00Z'";

fn unversioned(fields: &str) -> Record {
    let mut stored: Value = yaml(UNVERSIONED);
    json_patch::merge(&mut stored, &yaml(&format!("{{{fields}}}")));
    let record = Record::from_json("it", stored).unwrap();
    assert_eq!(Record::from_json("it", record.to_json()).unwrap(), record);
    record
}

fn operation(stage: &str, rebuild: &str, more: &str) -> String {
    format!(
        "operation: {{token: t, stage: {stage}, {SINCE}, rebuild: {{token: abc, {rebuild}}}, savesFirst: true, isOrigin: false, {more}}}"
    )
}

#[test]
fn a_full_unversioned_record_keeps_every_value() {
    let answer = |token: &str| format!("{{token: {token}, succeeded: false, message: m}}");
    let authority = "{hash: h, warnAt: '2030-01-01T00:00:00Z', endsAt: '2031-01-01T00:00:00Z'}";
    let rotation = format!(
        "{{token: ca@1, id: def, roots: [ca], stage: Waiting, {SINCE}, decrypts: false, oldNodes: [w], outcome: Rotated ca}}"
    );
    let record = unversioned(&format!(
        "requests: [matryoshka.onmetal.de/restore=b@1], lastRestore: [b, '2026-01-01T00:00:00Z'], answer: {}, sleepAnswer: {},
        isRestored: true, isImported: true, encryption: {{rewritten: [k, identity]}}, inherited: {{defaults: {{a: b}}, locked: [c]}},
        trust: {{rotation: {rotation}, answer: {}, firstAuthority: f, nodeAuthority: {authority}, addonsMark: x}}, home: {SHARED}, vacated: own,
        sleep: {{stage: Asleep, {SINCE}, lastUse: u, isUntilWoken: true, generation: 3, isCalled: true}}",
        answer("b@1"),
        answer("s"),
        answer("old"),
    ));
    let schema_1: Value = serde_json::from_str(include_str!("record-1.json")).unwrap();
    assert_eq!(record.to_json(), schema_1);
    let rotation = record.trust.rotation.unwrap();
    assert_eq!((rotation.request.action, rotation.stage), (Action::Rotate(vec![Root::Ca]), RotationStage::Waiting));
    assert_eq!(record.sleep.map(|sleep| (sleep.stage, sleep.is_wake_requested)), Some((SleepStage::Asleep, true)));
}

#[test]
fn an_unversioned_record_keeps_its_datastore() {
    assert_eq!(unversioned("").datastore, Datastore::Managed);
    assert_eq!(unversioned("externalPrefix: /a").datastore, Datastore::External { prefix: "/a".into() });
    assert_eq!([unversioned("").has_data, unversioned("version: null").has_data], [true, false]);
}

#[test]
fn an_operation_of_an_unversioned_record_goes_on_in_its_stage() {
    let position = |fields: String| {
        let Record { operation, datastore, has_data, .. } = unversioned(&fields);
        let operation = operation.unwrap();
        assert_eq!(operation.attempt_token(), "abc");
        (operation.request.action, operation.stage, datastore, has_data)
    };
    let restore = Action::Restore { backup: "b".into(), saves_first: true };
    assert_eq!(position(operation("Rebuilding", "backup: b", "")), (restore, Stage::Loading, Datastore::Managed, true));
    assert_eq!(position(operation("Stopping", "fromSurvivor: true", "")).0, Action::Recover { backup: None });
    let clone =
        position(operation("Rebuilding", "backup: b, clone: true", "").replace("isOrigin: false", "isOrigin: true"));
    assert_eq!((clone.0, clone.3), (Action::InitialRestore { backup: "b".into(), is_clone: true }, false));
    for (stage, home, expected) in [("Saving", "own", 0), ("Rebuilding", SHARED, 0), ("Starting", SHARED, 1)] {
        let moving = operation(stage, "", &format!("moving: {{from: own, to: {SHARED}}}"));
        let (action, _, in_use, _) = position(format!("home: {home}, {moving}"));
        assert_eq!((action, in_use), (Action::Move(datastore(1)), datastore(expected)), "{stage}");
    }
}

#[test]
fn a_later_schema_and_a_damaged_record_are_refused() {
    let reason = |stored: Value| Record::from_json("it", stored).unwrap_err().reason;
    let mut later = unversioned("").to_json();
    later["schema"] = 2.into();
    assert_eq!(reason(later), Reason::UnsupportedRecord);
    for damaged in [
        Value::Null,
        json!([]),
        json!("text"),
        json!({}),
        json!({"schema": 1}),
        json!({"trust": 1, "sleep": [], "operation": {}}),
    ] {
        assert_eq!(reason(damaged), Reason::RootLost);
    }
}

/// The release before schema 1 ignores unknown fields, and would take every tenant for one on its own etcd.
#[test]
fn the_release_before_schemas_cannot_read_a_record_and_so_cannot_damage_it() {
    assert!(unversioned("").to_json()["clusterName"].is_null());
}
