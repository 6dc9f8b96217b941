//! Every kind of new work against every stage of every kind of running work.

use std::collections::BTreeMap;

use crate::{
    api::matryoshka::{OperationType, RotationStage, SleepStage},
    lifecycle::{
        Stage,
        admit::{Activity, Overlap, Work, overlap},
    },
};

/// `both` runs side by side, `pause` pauses the rotation, `replace` ends the running operation, and `wait` waits. A cell
/// with a slash gives what happens while the running operation makes progress, and then what happens once it is stuck.
const TABLE: &str = "
    running                      Restore       Recover       Move  Rotate   Upgrade  Sleep  PlatformUpdate  ScheduledBackup
    Restore(Checking)            replace       replace       wait  wait     wait     wait   wait/both       both
    Restore(BackingUp)           replace       replace       wait  wait     wait     wait   wait/both       both
    Restore(Stopping)            replace       replace       wait  wait     wait     wait   wait/both       wait
    Restore(Loading)             wait/replace  wait/replace  wait  wait     wait     wait   wait/both       wait
    Restore(Starting)            replace       replace       wait  wait     wait     wait   wait/both       wait
    InitialRestore(Loading)      wait          wait          wait  wait     wait     wait   wait/both       wait
    InitialRestore(Starting)     wait/replace  wait/replace  wait  wait     wait     wait   wait/both       wait
    Recover(Stopping)            replace       replace       wait  wait     wait     wait   wait/both       wait
    Recover(Loading)             wait/replace  wait/replace  wait  wait     wait     wait   wait/both       wait
    Recover(Starting)            replace       replace       wait  wait     wait     wait   wait/both       wait
    Move(Checking)               replace       replace       wait  replace  replace  wait   both            both
    Move(BackingUp)              replace       replace       wait  replace  replace  wait   both            both
    Move(Stopping)               wait          wait          wait  wait     wait     wait   wait/both       wait
    Move(Saving)                 wait          wait          wait  wait     wait     wait   wait/both       wait
    Move(Loading)                wait          wait          wait  wait     wait     wait   wait/both       wait
    Move(Starting)               replace       replace       wait  wait     wait     wait   wait/both       wait
    Upgrade(Checking)            replace       replace       wait  both     wait     wait   both            both
    Upgrade(BackingUp)           replace       replace       wait  both     wait     wait   both            both
    Upgrade(RollingAPIServers)   replace       replace       wait  both     wait     wait   wait/both       both
    Upgrade(RollingControllers)  replace       replace       wait  both     wait     wait   wait/both       both
    Rotation(Trusting)           pause         pause         wait  wait     both     wait   both            both
    Rotation(Moving)             pause         pause         wait  wait     both     wait   both            both
    Rotation(Waiting)            pause         pause         wait  wait     both     wait   both            both
    Rotation(Dropping)           pause         pause         wait  wait     both     wait   both            both
    Rewrite                      pause         pause         wait  wait     both     wait   both            both
    Import                       both          both          wait  wait     both     both   both            both
    Sleep(Holding)               both          both          both  wait     wait     both   wait            both
    Sleep(Stopping)              both          both          both  wait     wait     both   wait            both
    Sleep(Asleep)                both          both          both  wait     wait     both   wait            both
    Sleep(Starting)              both          both          both  wait     wait     both   wait            both
    Sleep(Resuming)              both          both          both  wait     wait     both   wait            both
    PlatformUpdate               both          both          wait  both     both     wait   both            both
";

/// Lists an enum's variants through a match without a wildcard, so that a new variant doesn't compile until it is listed.
macro_rules! variants {
    ($type:ident: $($variant:ident),+) => {{
        let _ = |value: $type| match value { $($type::$variant)|+ => () };
        [$($type::$variant),+]
    }};
}

fn all_work() -> Vec<Work> {
    let _ = |work: Work| match work {
        Work::Operation(_) | Work::Sleep | Work::PlatformUpdate | Work::ScheduledBackup => (),
    };
    let operations = variants!(OperationType: Restore, Recover, Rotate, Move, Upgrade).map(Work::Operation);
    [&operations[..], &[Work::Sleep, Work::PlatformUpdate, Work::ScheduledBackup]].concat()
}

/// The simulator checks that no operation is ever in a stage that this leaves out.
pub fn all_activities() -> Vec<Activity> {
    use Activity::*;
    let stages = variants!(Stage: Checking, BackingUp, Stopping, Saving, Loading, Starting, RollingAPIServers, RollingControllers);
    let rotation = variants!(RotationStage: Trusting, Moving, Waiting, Dropping).map(Rotation);
    let sleep = variants!(SleepStage: Holding, Stopping, Asleep, Starting, Resuming).map(Sleep);
    let operations =
        [Restore, InitialRestore, Recover, Move, Upgrade].into_iter().flat_map(|operation| stages.map(operation));
    let exists = |activity: &Activity| match *activity {
        Restore(stage) => stage <= Stage::Starting && stage != Stage::Saving,
        InitialRestore(stage) => matches!(stage, Stage::Loading | Stage::Starting),
        Recover(stage) => matches!(stage, Stage::Stopping | Stage::Loading | Stage::Starting),
        Move(stage) => stage <= Stage::Starting,
        Upgrade(stage) => !stage.is_disruptive(),
        Rotation(_) | Rewrite | Import | Sleep(_) | PlatformUpdate => true,
    };
    operations.chain(rotation).chain(sleep).chain([Rewrite, Import, PlatformUpdate]).filter(exists).collect()
}

#[test]
fn every_request_meets_every_stage_as_the_table_says() {
    let mut rows = TABLE.trim().lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let header = rows.next().unwrap();
    let mut cells = BTreeMap::new();
    for row in rows {
        cells.extend(
            header.iter().zip(&row).skip(1).map(|(column, cell)| ((row[0].to_string(), column.to_string()), *cell)),
        );
    }
    for (running, work) in
        all_activities().into_iter().flat_map(|running| all_work().into_iter().map(move |work| (running, work)))
    {
        let column = if let Work::Operation(type_) = work { format!("{type_:?}") } else { format!("{work:?}") };
        let cell = cells
            .remove(&(format!("{running:?}"), column))
            .unwrap_or_else(|| panic!("the table has no cell for {work:?} during {running:?}"));
        let actual = [false, true].map(|is_stuck| match overlap(work, running, is_stuck) {
            Overlap::RunBoth => "both",
            Overlap::Pause => "pause",
            Overlap::Replace => "replace",
            Overlap::Wait => "wait",
        });
        assert_eq!((actual[0], actual[1]), cell.split_once('/').unwrap_or((cell, cell)), "{work:?} during {running:?}");
    }
    assert!(cells.is_empty(), "these cells stand for nothing: {cells:?}");
}
