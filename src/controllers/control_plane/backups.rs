//! Takes a control plane's scheduled backups, deletes the old ones, and reports on them all.

use std::sync::Arc;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::json;

use super::Scope;
use crate::{
    api::{
        matryoshka::{BackupPolicy, SleepStage},
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::observed::backups::BackupSummary,
    lifecycle::{BackupFacts, Record, Request},
    render::{
        backup::schedule::{self, RESTORE, SCHEDULE, UPGRADE},
        control_plane::{ChildNames, Plan},
    },
    runtime::ReconcileResult,
    util::time::whole_second,
};

/// Returns the control plane's Backups, the oldest first, without those of an earlier cluster of the same name.
pub fn list(scope: &mut Scope<'_>, control_plane: &str, record: Option<&Record>) -> Vec<Arc<BackupSummary>> {
    let mut backups = scope.ctx.group(&scope.caches.backups, control_plane);
    backups.retain(|backup| {
        !backup.ownership.is_terminating
            && (!backup.is_finished() || record.is_some_and(|record| backup.belongs_to(record)))
    });
    backups.sort_by_key(|backup| backup.taken_at().unwrap_or(backup.created));
    backups
}

/// Returns what the state machine needs to know of the control plane's Backups, and of any that a request names.
pub fn facts(scope: &mut Scope<'_>, plan: &Plan<'_>, requests: &[Request]) -> Vec<BackupFacts> {
    let mut backups = list(scope, &plan.name, Some(&plan.record));
    let requested = requests
        .iter()
        .filter(|request| !plan.record.has_handled(request))
        .filter_map(|request| request.action.backup());
    for name in requested.chain(plan.record.operation.iter().filter_map(|operation| operation.backup.as_ref())) {
        if backups.iter().all(|backup| backup.name != *name) {
            backups.splice(..0, scope.caches.backup(Some(name), scope.ctx));
        }
    }
    let to_facts = |backup: &Arc<BackupSummary>| {
        let index = backup.info.as_ref().and_then(|info| info.index.as_ref());
        BackupFacts {
            name: backup.name.clone(),
            identity: backup.info.as_ref().and_then(|info| info.cluster.clone()),
            contents: index.and_then(|index| Some((index.taken_at, Version::parse(&index.kubernetes_version).ok()?))),
            problem: backup.good().err(),
        }
    };
    backups.iter().map(to_facts).collect()
}

/// Creates the Backup `<name>-<suffix>` if it doesn't exist. The inner error says why it isn't good yet.
pub async fn ensure_backup(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    cause: &str,
    suffix: &str,
) -> ReconcileResult<Result<(), Problem>> {
    let wanted = plan.backup(cause, suffix);
    let name = wanted.name_any();
    let Some(existing) =
        scope.ctx.group(&scope.caches.backups, &plan.name).into_iter().find(|backup| backup.name == name)
    else {
        scope.ctx.create(&wanted).await?;
        return Ok(Err(Problem::new(Reason::Working, format!("Backup {name:?} is starting"))));
    };
    Ok(existing.good().map(drop).map_err(|problem| failure(&existing).unwrap_or(problem)))
}

pub async fn ensure_scheduled(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let Some(schedule_text) = plan.backup_policy().and_then(|policy| policy.schedule.as_deref()) else { return Ok(()) };
    let Some([due, next]) = schedule::parse(schedule_text)?.around(Timestamp::now()) else { return Ok(()) };
    let backups = list(scope, &plan.name, Some(&plan.record));
    let asleep = plan.record.sleep.as_ref().filter(|sleep| sleep.stage == SleepStage::Asleep);
    let mut taken_at = backups.iter().filter_map(|backup| backup.taken_at());
    let has_all_data = asleep.is_some_and(|sleep| taken_at.any(|time| time >= whole_second(sleep.since)));
    // There is nothing to back up before the first start, or if a Backup was taken since the control plane fell asleep.
    if plan.record.version.is_none() || has_all_data {
        return Ok(());
    }
    scope.report.requeue_at(next);
    // The Backup controller retries an unfinished Backup, so no new one is created while such a Backup exists.
    let mut scheduled = backups.iter().filter(|backup| backup.cause.as_deref() == Some(SCHEDULE));
    if scheduled.all(|backup| backup.is_finished() && backup.created < due) {
        ensure_backup(scope, plan, SCHEDULE, &due.strftime("%Y%m%d-%H%M").to_string()).await?.ok();
    }
    Ok(())
}

/// Deletes the Backups that the operator took and that `spec.backup.keep` no longer covers.
pub async fn prune(scope: &mut Scope<'_>, plan: &Plan<'_>, requests: &[Request]) -> ReconcileResult<()> {
    let backups = list(scope, &plan.name, Some(&plan.record));
    let record = &plan.record;
    let keep = plan.backup_policy().and_then(|policy| policy.keep).unwrap_or(7) as usize;
    let requests = requests
        .iter()
        .filter(|request| !record.has_handled(request))
        .chain(record.running().map(|(request, _)| request));
    let in_use: Vec<&String> = requests.filter_map(|request| request.action.backup()).collect();
    let running = record.operation.as_ref();
    for cause in [SCHEDULE, UPGRADE, RESTORE] {
        let of_cause: Vec<_> = backups.iter().filter(|backup| backup.cause.as_deref() == Some(cause)).collect();
        let surplus = schedule::surplus(&Vec::from_iter(of_cause.iter().map(|backup| backup.good().is_ok())), keep);
        for (index, backup) in of_cause.into_iter().enumerate() {
            // A Backup stays if a request reads it or if the running operation took it, even beyond `keep`.
            let why = match index < surplus {
                _ if in_use.contains(&&backup.name)
                    || running.is_some_and(|operation| backup.name.ends_with(&operation.id)) =>
                {
                    continue;
                }
                true => "enough newer Backups have succeeded",
                // This Backup was meant to precede an operation. If it finished now, it would hold the data from
                // afterwards.
                false if cause == RESTORE && !backup.is_finished() => "its operation has ended",
                false => continue,
            };
            // Without this policy, the files would stay in a bucket.
            if !backup.has_deletion_policy {
                let policy = json!({"metadata": {"uid": backup.ownership.uid}, "spec": {"deletionPolicy": "Delete"}});
                scope.ctx.patch(&scope.caches.backups, &backup.name, policy).await?;
            }
            scope
                .ctx
                .delete(&scope.caches.backups, &backup.name, &backup.ownership.uid, DeleteParams::default(), why)
                .await?;
        }
    }
    Ok(())
}

/// Sets the condition `BackedUp`. This runs even if the reconcile has failed, because users then need a backup most.
pub fn report(scope: &mut Scope<'_>, name: &str) {
    let policy = policy_in_effect(scope);
    let has_any = !scope.ctx.group(&scope.caches.backups, name).is_empty();
    let stored = if has_any { scope.ctx.cached(&scope.caches.config_maps, &ChildNames::of(name).record) } else { None };
    let backups = list(scope, name, stored.and_then(|stored| Record::read("", &stored.contents).ok()).as_ref());
    let last = backups.iter().rev().find_map(|backup| Some((&backup.name, backup.taken_at()?)));
    let state = &mut scope.report.details;
    (state.last_backup, state.last_backup_at) = last.map(|(name, time)| (name.clone(), Time(time))).unzip();
    let asleep_since =
        state.sleep.as_ref().filter(|sleep| sleep.stage == SleepStage::Asleep).map(|sleep| sleep.since.0);
    let has_all_data = |taken_at: Timestamp| asleep_since.is_some_and(|since| taken_at >= since);
    let schedule = policy.as_ref().and_then(|policy| schedule::parse(policy.schedule.as_ref()?).ok());
    // A sleeping control plane skips its schedule, so the Backup that it starts on waking gets the full grace period.
    let is_waking = state.sleep.as_ref().is_some_and(|sleep| sleep.stage.is_waking());
    let overdue_at = last.filter(|(_, time)| !has_all_data(*time) && !is_waking).and_then(|(_, time)| {
        let attempt = backups.iter().find(|backup| backup.is_saving() && backup.created > time);
        schedule?.overdue_at(time, attempt.map(|backup| backup.created))
    });
    let is_overdue = overdue_at.is_some_and(|time| time <= Timestamp::now());
    overdue_at.filter(|_| !is_overdue).into_iter().for_each(|time| scope.report.requeue_at(time));
    let last_good_message = last.map(|(name, time)| {
        let coverage = match asleep_since {
            _ if has_all_data(time) => " while the control plane was asleep, so it has all its data",
            Some(_) => ". It lacks what was written from then until the control plane fell asleep",
            None => "",
        };
        format!("The last good backup is {name:?}, taken at {time}{coverage}")
    });
    let later_failure =
        backups.iter().rev().take_while(|backup| backup.good().is_err()).find_map(|backup| failure(backup));
    let outcome = match (later_failure, last_good_message) {
        (Some(failure), good) => Err(Problem::new(
            Reason::BackupFailing,
            format!("{}. {failure}", good.unwrap_or("There is no good backup".into())),
        )),
        (None, Some(good)) if is_overdue => Err(Problem::new(
            Reason::BackupOverdue,
            format!("{good}. spec.backup.schedule called for a later one over an hour ago, and none has finished"),
        )),
        (None, Some(good)) => Ok(good),
        (None, None) if policy.is_some() || !backups.is_empty() => {
            Err(Problem::new(Reason::NoBackup, "There is no good backup yet"))
        }
        (None, None) => return,
    };
    scope.report.outcome("BackedUp", &outcome);
}

/// Returns `spec.backup` of the last valid spec, with the class's values. It needs no plan, which a failed reconcile lacks.
fn policy_in_effect(scope: &Scope<'_>) -> Option<BackupPolicy> {
    let state = &scope.report.details;
    let spec = state.specs.as_ref().map_or_else(|| scope.ctx.stored_spec(), |specs| specs.last_valid.clone());
    let mut spec = match &state.platform {
        Some(platform) => platform.in_use.effective_spec(&spec),
        None => spec,
    };
    let is_external = spec["etcd"]["external"].is_object();
    serde_json::from_value(spec["backup"].take()).ok().filter(|_| !is_external)
}

/// Returns advice to restore the newest good Backup, which puts a missing root key back.
pub fn restore_advice(scope: &mut Scope<'_>, plan: &Plan<'_>) -> Option<String> {
    let backups = list(scope, &plan.name, Some(&plan.record));
    let (name, taken_at) = backups.iter().rev().find_map(|backup| Some((&backup.name, backup.taken_at()?)))?;
    Some(format!(
        "To get it back from Backup {name:?}, together with the data of {taken_at}, run: matryoshka restore {} -n {} \
         --backup {name}",
        plan.name,
        plan.namespace()
    ))
}

/// Returns the Backup's fault. While a new attempt runs, that is the failure of the last one.
fn failure(backup: &BackupSummary) -> Option<Problem> {
    let last_attempt = backup
        .last_failure
        .as_ref()
        .map(|why| Problem::new(Reason::JobFailed, format!("Backup {:?}: {why}", backup.name)));
    backup
        .good()
        .err()
        .filter(|problem| !problem.reason.is_routine() && problem.reason != Reason::JobFailed)
        .or(last_attempt)
}
