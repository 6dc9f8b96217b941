//! The backups that a ControlPlane makes by itself, and what it says of them all.

use std::sync::Arc;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::DeleteParams;

use super::ControlPlanes;
use crate::{
    api::{
        matryoshka::{ControlPlaneState, SleepStage},
        problem::{Problem, Reason},
    },
    controllers::observed::backups::BackupSummary,
    render::{
        backup::schedule::{self, RESTORE, SCHEDULE, UPGRADE},
        control_plane::{ChildNames, Plan, Record},
    },
    runtime::{ReconcileContext, ReconcileResult, Report},
    util::time::whole_second,
};

impl ControlPlanes {
    /// The oldest first, and without those of an earlier cluster of its name.
    pub(super) fn backups_of(&self, control_plane: &str, ctx: &mut ReconcileContext) -> Vec<Arc<BackupSummary>> {
        let mut all = ctx.group(&self.caches.backups, control_plane);
        if all.is_empty() {
            return all;
        }
        let map = ctx.cached(&self.caches.config_maps, &ChildNames::of(control_plane).record);
        let record = map.and_then(|map| Record::read("", &map.contents).ok());
        all.retain(|each| {
            !each.ownership.is_terminating && (!each.is_finished() || record.as_ref().is_some_and(|it| each.is_of(it)))
        });
        all.sort_by_key(|each| each.good().map_or(each.created, |(_, index)| index.taken_at));
        all
    }

    /// Makes the Backup `<name>-<suffix>` if it isn't there. The inner error says why it isn't good yet.
    pub(super) async fn back_up(
        &self,
        plan: &Plan<'_>,
        cause: &str,
        suffix: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Result<(), Problem>> {
        let wanted = plan.backup(cause, suffix);
        let name = wanted.metadata.name.clone().unwrap_or_default();
        let Some(found) = ctx.group(&self.caches.backups, &plan.name).into_iter().find(|each| each.name == name) else {
            if ctx.check_not_suspended("").is_ok() {
                ctx.create(&wanted).await?;
            }
            return Ok(Err(Problem::new(Reason::Working, format!("Backup {name:?} is starting"))));
        };
        Ok(found.good().map(drop).map_err(|problem| failure(&found).unwrap_or(problem)))
    }

    pub(super) async fn keep_backups(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<()> {
        let (all, policy) = (self.backups_of(&plan.name, ctx), plan.backup_policy().cloned().unwrap_or_default());
        let of = |cause: &'static str| all.iter().filter(move |each| each.cause.as_deref() == Some(cause));
        let schedule = policy.schedule.as_deref().map(schedule::parse).transpose()?;
        let slept =
            plan.record.sleep.as_ref().filter(|it| it.stage == SleepStage::Asleep).map(|it| whole_second(it.since));
        let has_all = |each: &Arc<BackupSummary>| {
            each.good().is_ok_and(|(_, index)| slept.is_some_and(|since| index.taken_at >= since))
        };
        let may_start = plan.record.version.is_some() && plan.record.operation.is_none() && !all.iter().any(has_all);
        if let Some([due, next]) = schedule.and_then(|it| it.around(Timestamp::now())).filter(|_| may_start) {
            report.requeue_at(next);
            // One that keeps failing is tried again by its own controller, and is as good as a new one.
            if of(SCHEDULE).all(|each| each.is_finished() && each.created < due) {
                self.back_up(plan, SCHEDULE, &due.strftime("%Y%m%d-%H%M").to_string(), ctx).await?.ok();
            }
        }
        if plan.record.operation.is_some() || ctx.check_not_suspended("").is_err() {
            return Ok(());
        }
        for cause in [SCHEDULE, UPGRADE, RESTORE] {
            let are_good: Vec<bool> = of(cause).map(|each| each.good().is_ok()).collect();
            for old in of(cause).take(schedule::surplus(&are_good, policy.keep.unwrap_or(7) as usize)) {
                ctx.delete(
                    &self.caches.backups,
                    &old.name,
                    &old.ownership.uid,
                    DeleteParams::default(),
                    "newer ones are good",
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Also when the pass has failed, which is when it matters most.
    pub(super) fn report_backups(
        &self,
        name: &str,
        is_asked: bool,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) {
        let all = self.backups_of(name, ctx);
        let last = all.iter().rev().find_map(|each| Some((&each.name, each.good().ok()?.1.taken_at)));
        (report.details.last_backup, report.details.last_backup_at) =
            last.map(|(name, time)| (name.clone(), Time(time))).unzip();
        let asleep = report.details.sleep.as_ref().filter(|sleep| sleep.stage == SleepStage::Asleep);
        let good = last.map(|(name, time)| {
            let scope = match asleep {
                Some(sleep) if time >= sleep.since.0 => ", in its sleep, and so has all its data",
                Some(_) => ", and lacks what was written from then until it fell asleep",
                None => "",
            };
            format!("The last good backup is {name:?}, taken at {time}{scope}")
        });
        let outcome =
            match (all.iter().rev().take_while(|each| each.good().is_err()).find_map(|each| failure(each)), good) {
                (Some(failure), good) => Err(Problem::new(
                    Reason::BackupFailing,
                    format!("{}. {failure}", good.unwrap_or("There is no good backup".into())),
                )),
                (None, Some(good)) => Ok(good),
                (None, None) if is_asked || !all.is_empty() => {
                    Err(Problem::new(Reason::NoBackup, "There is no good backup yet"))
                }
                (None, None) => return,
            };
        report.outcome("BackedUp", &outcome);
    }
}

/// It stands while the backup is tried again.
fn failure(backup: &BackupSummary) -> Option<Problem> {
    let earlier = backup
        .last_failure
        .as_ref()
        .map(|why| Problem::new(Reason::JobFailed, format!("Backup {:?}: {why}", backup.name)));
    backup
        .good()
        .err()
        .filter(|problem| !problem.reason.is_routine() && problem.reason != Reason::JobFailed)
        .or(earlier)
}
