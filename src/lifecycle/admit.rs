//! Decides whether a request, such as a restore or an upgrade, may start beside the work that is running. No other code
//! guards one operation against another.

use super::{Action, Observed, Record, Request, Stage, encryption, restore, rotation};
use crate::api::{
    matryoshka::{OperationType, RotationStage, SleepStage},
    problem::Problem,
};

/// Work that may want to start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Work {
    Operation(OperationType),
    Sleep,
    PlatformUpdate,
    ScheduledBackup,
}

/// Work that is running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activity {
    Restore(Stage),
    InitialRestore(Stage),
    Recover(Stage),
    Move(Stage),
    Upgrade(Stage),
    Rotation(RotationStage),
    /// The tenant's Secrets are being rewritten with the current encryption key.
    Rewrite,
    /// Another system's API servers may still use the same etcd and keys.
    Import,
    Sleep(SleepStage),
    PlatformUpdate,
}

/// What happens when new work meets running work, from the most permissive to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Overlap {
    RunBoth,
    /// The running rotation makes no progress until the new work has ended.
    Pause,
    Replace,
    Wait,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Start,
    ReplaceRunning,
    Wait(Problem),
    Refuse(String),
}

/// `is_stuck` says that the running operation shows a fault or has missed its deadline.
pub(super) fn overlap(work: Work, running: Activity, is_stuck: bool) -> Overlap {
    use Activity::*;
    use OperationType as New;
    use Overlap::*;
    let if_stuck = |overlap: Overlap| if is_stuck { overlap } else { Wait };
    let if_preparing = |stage: Stage, overlap: Overlap| if stage.is_preparation() { overlap } else { Wait };
    match work {
        // A restore and a recovery repair a control plane, so they wait only for work that will end by itself.
        Work::Operation(New::Restore | New::Recover) => match running {
            Restore(Stage::Loading) | Recover(Stage::Loading) | InitialRestore(Stage::Starting) => if_stuck(Replace),
            Restore(_) | Recover(_) | Upgrade(_) | Move(Stage::Starting) => Replace,
            Move(stage) => if_preparing(stage, Replace),
            InitialRestore(_) => Wait,
            Rotation(_) | Rewrite => Pause,
            Import | Sleep(_) | PlatformUpdate => RunBoth,
        },
        Work::Operation(New::Move) => match running {
            Restore(_) | InitialRestore(_) | Recover(_) | Move(_) | Upgrade(_) => Wait,
            Rotation(_) | Rewrite | Import | PlatformUpdate => Wait,
            Sleep(_) => RunBoth,
        },
        // A move that is only preparing yields to other work, and the spec requests it again afterwards.
        Work::Operation(New::Rotate) => match running {
            Move(stage) => if_preparing(stage, Replace),
            Restore(_) | InitialRestore(_) | Recover(_) | Rotation(_) | Rewrite | Import | Sleep(_) => Wait,
            Upgrade(_) | PlatformUpdate => RunBoth,
        },
        Work::Operation(New::Upgrade) => match running {
            Move(stage) => if_preparing(stage, Replace),
            Restore(_) | InitialRestore(_) | Recover(_) | Upgrade(_) | Sleep(_) => Wait,
            Rotation(_) | Rewrite | Import | PlatformUpdate => RunBoth,
        },
        Work::Sleep => match running {
            Restore(_) | InitialRestore(_) | Recover(_) | Move(_) | Upgrade(_) => Wait,
            Rotation(_) | Rewrite | PlatformUpdate => Wait,
            Import | Sleep(_) => RunBoth,
        },
        // An update of the class or the operator may fix a stuck operation, as when a class names a wrong registry.
        Work::PlatformUpdate => match running {
            Move(stage) | Upgrade(stage) if stage.is_preparation() => RunBoth,
            Restore(_) | InitialRestore(_) | Recover(_) | Move(_) | Upgrade(_) => if_stuck(RunBoth),
            Sleep(_) => Wait,
            Rotation(_) | Rewrite | Import | PlatformUpdate => RunBoth,
        },
        Work::ScheduledBackup => match running {
            Restore(stage) | InitialRestore(stage) | Recover(stage) | Move(stage) => if_preparing(stage, RunBoth),
            Upgrade(_) | Rotation(_) | Rewrite | Import | Sleep(_) | PlatformUpdate => RunBoth,
        },
    }
}

impl Activity {
    pub(super) fn of_operation(record: &Record) -> Option<Self> {
        let operation = record.operation.as_ref()?;
        let activity = match operation.request.action {
            Action::Restore { .. } => Self::Restore,
            Action::InitialRestore { .. } => Self::InitialRestore,
            Action::Recover { .. } => Self::Recover,
            Action::Move(_) => Self::Move,
            // A rotation is never stored in `record.operation`, so only an upgrade reaches this arm.
            Action::Upgrade(_) | Action::Rotate(_) | Action::SetEncryption(_) => Self::Upgrade,
        };
        Some(activity(operation.stage))
    }

    fn running(record: &Record, seen: &Observed) -> impl Iterator<Item = Self> {
        let activities = [
            Self::of_operation(record),
            record.trust.rotation.as_ref().map(|rotation| Self::Rotation(rotation.stage)),
            encryption::needs_rewrite(record, seen).then_some(Self::Rewrite),
            (record.is_imported && seen.desired.has_import).then_some(Self::Import),
            record.sleep.as_ref().map(|sleep| Self::Sleep(sleep.stage)),
            seen.is_updating.then_some(Self::PlatformUpdate),
        ];
        activities.into_iter().flatten()
    }

    /// Completes the sentence "The restore waits until ...".
    fn wait_condition(self) -> &'static str {
        match self {
            Self::Restore(_) | Self::InitialRestore(_) => "the running restore has ended",
            Self::Recover(_) => "the running recovery has ended",
            Self::Move(_) => "the running move has ended",
            Self::Upgrade(_) => "the running upgrade has ended",
            Self::Rotation(_) => "the running rotation has ended",
            Self::Rewrite => "every Secret has been rewritten with the current encryption key",
            Self::Import => "you remove spec.import, because the imported cluster's own API servers don't get new keys",
            Self::Sleep(_) => "the control plane is awake",
            Self::PlatformUpdate => {
                "the pods have finished updating to a new operator version or a changed ControlPlaneClass"
            }
        }
    }
}

/// Returns the strictest overlap with anything that runs. The error completes the sentence "... waits until ...".
pub(super) fn check_overlaps(
    work: Work,
    record: &Record,
    seen: &Observed,
    is_stuck: bool,
) -> Result<Overlap, &'static str> {
    Activity::running(record, seen).try_fold(Overlap::RunBoth, |strictest, running| {
        match overlap(work, running, is_stuck) {
            Overlap::Wait => Err(running.wait_condition()),
            overlap => Ok(strictest.max(overlap)),
        }
    })
}

/// Why a request can't start, whatever else is running.
pub(super) enum Obstacle {
    /// The text completes the sentence "... waits until ...".
    WaitUntil(String),
    Refuse(String),
}

pub fn admit(record: &Record, request: &Request, seen: &Observed, is_stuck: bool) -> Decision {
    let action = &request.action;
    let preconditions = match action {
        _ if let Some(error) = &request.error => Err(Obstacle::Refuse(error.clone())),
        Action::Restore { backup, .. } | Action::InitialRestore { backup, .. } => {
            restore::check_restore(record, backup, seen)
        }
        Action::Recover { backup } => restore::check_recovery(record, backup.as_ref(), seen),
        Action::Move(target) => restore::check_move(record, target, seen),
        Action::Rotate(_) | Action::SetEncryption(_) => rotation::check(action, seen).map(drop),
        Action::Upgrade(_) => Ok(()),
    };
    let (noun, reason) = (action.noun(), action.reason());
    let wait = |until: &str| Decision::Wait(Problem::new(reason, format!("the {noun} waits until {until}")));
    match (preconditions, check_overlaps(Work::Operation(action.type_()), record, seen, is_stuck)) {
        // A rotation waits first and is validated later, because the rotation before it may change which root keys
        // exist.
        (_, Err(until)) if action.type_() == OperationType::Rotate && request.error.is_none() => wait(until),
        (Err(Obstacle::Refuse(why)), _) => Decision::Refuse(why),
        (_, Err(until)) => wait(until),
        (Err(Obstacle::WaitUntil(until)), _) => wait(&until),
        (Ok(()), Ok(Overlap::Replace)) => Decision::ReplaceRunning,
        (Ok(()), Ok(_)) => Decision::Start,
    }
}
