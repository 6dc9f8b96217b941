//! Takes a control plane's scheduled backups, deletes the old ones, and reports on them all.

use std::sync::Arc;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::{Value, json};

use super::Scope;
use crate::{
    api::{
        matryoshka::{BackupPolicy, ControlPlane, SleepStage},
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::observed::backups::BackupSummary,
    lifecycle::{BackupFacts, Record, Request, Stage, upgrade},
    render::{
        backup::{
            FINALIZER,
            schedule::{self, Policy, RESTORE, SCHEDULE, UPGRADE},
        },
        control_plane::{ChildNames, Plan},
    },
    runtime::ReconcileResult,
    util::{
        hash::short_hash,
        time::{later, whole_second},
    },
};

/// The first backup of the default schedule waits this long after the control plane is first ready, so that it slows
/// neither that start nor those of others that were created with it.
const FIRST_BACKUP_DELAY: SignedDuration = SignedDuration::from_secs(60);
/// A control plane that has data but never becomes ready is backed up this long after its creation.
const FIRST_BACKUP_DEADLINE: SignedDuration = SignedDuration::from_mins(10);
/// The time between two backups of the default schedule, in all control planes together.
const DEFAULT_BACKUP_SPACING: SignedDuration = SignedDuration::from_secs(5);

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

/// Takes the Backup that precedes etcd's upgrade to `version`, and returns why the upgrade must still wait.
pub async fn before_etcd_upgrade(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    version: &Version,
) -> ReconcileResult<Option<Problem>> {
    let record = &plan.record;
    // A restore may need the new version in order to finish, and until then there is nothing to back up.
    let is_loading = record.operation.as_ref().is_some_and(|operation| operation.stage == Stage::Loading);
    let has_data = record.version.is_some() && !is_loading && !record.is_starting_from_backup();
    if !has_data || !plan.backup_policy()?.before_upgrade {
        return Ok(None);
    }
    // The generation gives a later attempt at the same upgrade a fresh backup.
    let attempt = short_hash(json!([plan.resource.uid(), plan.resource.metadata.generation]).to_string(), 3);
    let backup = ensure_backup(scope, plan, UPGRADE, &format!("before-etcd-upgrade-{attempt}")).await?;
    Ok(backup.err().map(|problem| upgrade::waiting_for_backup("spec.etcd.managed.version", version, &problem)))
}

/// Returns the name of the newest good Backup, and when it was taken.
fn newest_good(backups: &[Arc<BackupSummary>]) -> Option<(&String, Timestamp)> {
    backups.iter().rev().find_map(|backup| Some((&backup.name, backup.taken_at()?)))
}

/// Whether a backup was taken after the control plane fell asleep, so that nothing can have been written since.
fn has_all_data(asleep_since: Option<Timestamp>, taken_at: Timestamp) -> bool {
    asleep_since.is_some_and(|since| taken_at >= whole_second(since))
}

pub async fn ensure_scheduled(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let policy = plan.backup_policy()?;
    let Some([due, next]) = policy.schedule.and_then(|schedule| schedule.around(Timestamp::now())) else {
        return Ok(());
    };
    // A backup is due after a rotation too, because undeleting from an earlier one would bring the old keys back.
    let rotated_at = plan.record.trust.rotated_at.filter(|rotated_at| *rotated_at > due);
    let due = rotated_at.unwrap_or(due);
    let backups = list(scope, &plan.name, Some(&plan.record));
    let asleep = plan.record.sleep.as_ref().filter(|sleep| sleep.stage == SleepStage::Asleep);
    let is_covered = |(_, taken_at)| has_all_data(asleep.map(|sleep| sleep.since), taken_at);
    // There is nothing to back up before the first start, or if a Backup was taken since the control plane fell asleep.
    if plan.record.version.is_none() || newest_good(&backups).is_some_and(is_covered) {
        return Ok(());
    }
    scope.report.requeue_at(next);
    // A Backup that only points to stored files, as after `undelete`, has this cause so that it is pruned.
    let scheduled = || backups.iter().filter(|backup| backup.cause.as_deref() == Some(SCHEDULE) && !backup.is_existing);
    // The Backup controller retries an unfinished Backup, so no new one is created while such a Backup exists.
    if !scheduled().all(|backup| backup.is_finished() && (backup.created < due || backup.has_lost_files())) {
        scope.memory.backup_starts_at = None;
        return Ok(());
    }
    if policy.is_default_schedule && !is_time_to_start(scope, plan) {
        return Ok(());
    }
    // The name is the same in a repeated reconcile. It differs for a namesake, after a rotation, and after a backup has
    // lost its files.
    let lost = Vec::from_iter(scheduled().filter(|backup| backup.created >= due).map(|backup| &backup.name));
    // A new control plane's first backup was due before the control plane existed, which would be a misleading name.
    let named_time = plan.resource.creation_timestamp().map_or(due, |created| created.0.max(due));
    let suffix = format!(
        "{}-{}",
        named_time.strftime("%Y%m%d-%H%M"),
        short_hash(json!([plan.record.identity, rotated_at, lost]).to_string(), 2)
    );
    ensure_backup(scope, plan, SCHEDULE, &suffix).await.map(drop)
}

/// Spaces out the backups that nobody has scheduled, because a whole fleet is due at once after an upgrade of the
/// operator or an outage. This limits the rate and not the number, so a backup that is stuck holds up no other.
fn is_time_to_start(scope: &mut Scope<'_>, plan: &Plan<'_>) -> bool {
    let now = Timestamp::now();
    let created = plan.resource.creation_timestamp().map(|time| time.0).unwrap_or_default();
    let after_start = scope.report.details.first_ready_at.as_ref().map(|time| later(time.0, FIRST_BACKUP_DELAY));
    let starts_at = match after_start.unwrap_or(Timestamp::MAX).min(later(created, FIRST_BACKUP_DEADLINE)) {
        earliest if earliest > now => earliest,
        _ => *scope.memory.backup_starts_at.get_or_insert_with(|| {
            let mut next_free = scope.controller.next_backup_at.lock();
            let reserved = now.max(*next_free);
            *next_free = later(reserved, DEFAULT_BACKUP_SPACING);
            reserved
        }),
    };
    if starts_at > now {
        scope.report.requeue_at(starts_at);
    }
    starts_at <= now
}

/// Adds the Backup controller's finalizer, and makes the changes in `spec`.
async fn add_finalizer(scope: &mut Scope<'_>, backup: &BackupSummary, spec: Value) -> ReconcileResult<()> {
    let others = backup.finalizers.iter().map(String::as_str).filter(|name| *name != FINALIZER);
    let finalizers = Vec::from_iter(others.chain([FINALIZER]));
    let patch =
        json!({"metadata": {"resourceVersion": backup.resource_version, "finalizers": finalizers}, "spec": spec});
    scope.ctx.patch(&scope.caches.backups, &backup.name, patch).await
}

/// Makes the deletion of a Backup wait until the operation that reads it has ended.
pub async fn protect(scope: &mut Scope<'_>, name: Option<&String>) -> ReconcileResult<()> {
    let is_unprotected = |backup: &Arc<BackupSummary>| {
        !backup.ownership.is_terminating && backup.finalizers.iter().all(|name| name != FINALIZER)
    };
    match scope.caches.backup(name, scope.ctx).filter(is_unprotected) {
        Some(backup) => add_finalizer(scope, &backup, json!({})).await,
        None => Ok(()),
    }
}

/// Deletes the Backups that the operator took and that `spec.backup.keep` no longer covers.
pub async fn prune(scope: &mut Scope<'_>, plan: &Plan<'_>, requests: &[Request]) -> ReconcileResult<()> {
    let backups = list(scope, &plan.name, Some(&plan.record));
    let record = &plan.record;
    let keep = plan.backup_policy()?.keep;
    let requests = requests
        .iter()
        .filter(|request| !record.has_handled(request))
        .chain(record.running().map(|(request, _)| request));
    let in_use: Vec<&String> = requests.filter_map(|request| request.action.backup()).collect();
    let running = record.operation.as_ref();
    for cause in [SCHEDULE, UPGRADE, RESTORE] {
        let of_cause: Vec<_> = backups.iter().filter(|backup| backup.cause.as_deref() == Some(cause)).collect();
        // A Backup with `spec.existing` may point to another Backup's files, which must not count twice.
        let counts = of_cause.iter().map(|backup| backup.good().is_ok() && !backup.is_existing);
        let surplus = schedule::surplus(&Vec::from_iter(counts), keep);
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
            if !backup.is_retained && !backup.is_existing {
                add_finalizer(scope, backup, json!({"deletionPolicy": "Delete"})).await?;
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
pub fn report(scope: &mut Scope<'_>, resource: &ControlPlane) {
    let name = &resource.name_any();
    let schedule = policy_in_effect(scope, resource).map(|policy| policy.schedule);
    let is_disabled = matches!(schedule, Some(None));
    let has_any = !scope.ctx.group(&scope.caches.backups, name).is_empty();
    let stored = if has_any { scope.ctx.cached(&scope.caches.config_maps, &ChildNames::of(name).record) } else { None };
    let backups = list(scope, name, stored.and_then(|stored| Record::read("", &stored.contents).ok()).as_ref());
    let last = newest_good(&backups);
    let state = &mut scope.report.details;
    (state.last_backup, state.last_backup_at) = last.map(|(name, time)| (name.clone(), Time(time))).unzip();
    let asleep_since =
        state.sleep.as_ref().filter(|sleep| sleep.stage == SleepStage::Asleep).map(|sleep| sleep.since.0);
    // A sleeping control plane skips its schedule, so the Backup that it starts on waking gets the full grace period.
    let is_waking = state.sleep.as_ref().is_some_and(|sleep| sleep.stage.is_waking());
    let overdue_at = last.filter(|(_, time)| !has_all_data(asleep_since, *time) && !is_waking).and_then(|(_, time)| {
        let attempt = backups.iter().find(|backup| backup.is_saving() && backup.created > time);
        schedule??.overdue_at(time, attempt.map(|backup| backup.created))
    });
    let is_overdue = overdue_at.is_some_and(|time| time <= Timestamp::now());
    overdue_at.filter(|_| !is_overdue).into_iter().for_each(|time| scope.report.requeue_at(time));
    let last_good_message = last.map(|(name, time)| {
        let coverage = match asleep_since {
            _ if has_all_data(asleep_since, time) => " while the control plane was asleep, so it has all its data",
            Some(_) => ". It lacks what was written from then until the control plane fell asleep",
            None => "",
        };
        format!("The last good backup is {name:?}, taken at {time}{coverage}")
    });
    let later_failure =
        backups.iter().rev().take_while(|backup| backup.good().is_err()).find_map(|backup| failure(backup));
    let is_in_platform_store = backups.last().is_some_and(|backup| backup.platform_location().is_some());
    let outage = scope.caches.backup_store.as_ref().filter(|_| is_in_platform_store).and_then(|store| store.outage());
    let outcome = match (later_failure, last_good_message) {
        _ if let Some(outage) = outage => Err(outage),
        (Some(failure), good) => Err(Problem::new(
            Reason::BackupFailing,
            format!("{}. {failure}", good.unwrap_or("There is no good backup".into())),
        )),
        (None, Some(good)) if is_overdue => Err(Problem::new(
            Reason::BackupOverdue,
            format!("{good}. spec.backup.schedule called for a later one over an hour ago, and none has finished"),
        )),
        (None, Some(good)) => Ok(good),
        (None, None) if is_disabled && backups.is_empty() => Err(Problem::new(
            Reason::BackupsDisabled,
            "No backups are taken automatically. To have them, set spec.backup.enabled to true",
        )),
        (None, None) => Err(Problem::new(Reason::NoBackup, "There is no good backup yet")),
    };
    scope.report.outcome("BackedUp", &outcome);
}

/// Returns the policy of the last valid spec, with the class's values. It needs no plan, which a failed reconcile lacks.
fn policy_in_effect(scope: &Scope<'_>, resource: &ControlPlane) -> Option<Policy> {
    let state = &scope.report.details;
    let spec = state.specs.as_ref().map_or_else(|| scope.ctx.stored_spec(), |specs| specs.last_valid.clone());
    let mut spec = match &state.platform {
        Some(platform) => platform.in_use.effective_spec(&spec),
        None => spec,
    };
    let is_ephemeral = spec["etcd"]["managed"]["storage"]["ephemeral"] == true;
    let policy: Option<BackupPolicy> = serde_json::from_value(spec["backup"].take()).ok()?;
    Policy::new(policy.as_ref(), is_ephemeral, &scope.controller.settings, &resource.metadata).ok()
}

/// Returns advice to restore the newest good Backup, which puts a missing root key back.
pub fn restore_advice(scope: &mut Scope<'_>, plan: &Plan<'_>) -> Option<String> {
    let backups = list(scope, &plan.name, Some(&plan.record));
    // A restore can't replace the data in an external or an ephemeral etcd.
    let is_restorable = plan.record.has_volumes() || plan.record.datastore.shared().is_some();
    let (name, taken_at) = newest_good(&backups).filter(|_| is_restorable)?;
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
