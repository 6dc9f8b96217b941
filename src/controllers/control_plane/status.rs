//! Writes a ControlPlane's status from its health, and from its record, which holds the state of the lifecycle.

use std::time::Duration;

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;

use super::{Outcome, Scope, backups, cluster_api, health::Health, tasks};
use crate::{
    api::{
        matryoshka::{ControlPlane, DeletionPolicy, Root, RotationState, SleepStage, SleepState},
        names,
        problem::{Problem, Reason},
    },
    controllers::observed::check_nodes,
    lifecycle::{self, Observed, Stage, Step, encryption::encrypts, rotation::is_paused},
    render::{
        control_plane::{ChildNames, Plan},
        credentials::CredentialSummary,
    },
    runtime::{ConditionStatus, jitter},
    util::time::whole_second,
};

const AWAKE_POLL: Duration = Duration::from_secs(30);
const ASLEEP_POLL: Duration = Duration::from_secs(600);
/// However many control planes share the budget of polls, each is probed this often. With up to `PROBE_JITTER` more, and
/// the wait for a permit, that is within five minutes.
const MAX_PROBE_INTERVAL: SignedDuration = SignedDuration::from_mins(4);
const PROBE_JITTER: SignedDuration = SignedDuration::from_secs(45);

fn time(time: Timestamp) -> Time {
    Time(whole_second(time))
}

/// Publishes the step's Events, and copies the saved record into the status.
pub async fn report_lifecycle(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    step: &Step,
    seen: &Observed,
) -> Result<(), Problem> {
    for event in &step.events {
        scope.ctx.event(event.type_, event.reason, &event.message).await;
    }
    step.next_step_at.into_iter().for_each(|time| scope.report.requeue_at(time));
    scope.update_waits_until = step.update_waits_until;
    scope.report.unfinished = step.data_operation.clone().or(step.blocker.clone());

    let (record, state) = (&plan.record, &mut scope.report.details);
    state.operations.clone_from(&step.operations);
    state.root_secrets = record.roots().into_iter().map(|(_, name)| name).collect();
    state.recovery_backup =
        if record.has_volumes() { lifecycle::recovery_backup(record, &seen.backups).cloned() } else { None };
    state.last_request = record.last_request.clone();
    state.last_rotation = record.trust.last_result.clone();
    state.last_sleep_request.clone_from(&record.last_sleep_request);
    state.sleep = record.sleep.as_ref().map(|sleep| SleepState {
        stage: sleep.stage,
        since: time(sleep.since),
        until_woken: sleep.is_until_woken,
    });
    let earlier = state.rotation.take();
    let old_tokens_valid_until = tasks::old_tokens_valid_until(plan)?.map(time);
    state.rotation = plan.rotation().map(|rotation| RotationState {
        token: rotation.request.token.clone(),
        roots: rotation.roots.clone(),
        stage: rotation.stage,
        since: time(rotation.since),
        nodes: earlier
            .filter(|earlier| earlier.stage == rotation.stage)
            .map(|earlier| earlier.nodes)
            .unwrap_or_default(),
        old_tokens_valid_until,
    });
    Ok(())
}

/// Reports the certificates' expiry, and sets the conditions `AuthorityExpiring` and `Encrypted`.
pub fn report_keys(scope: &mut Scope<'_>, plan: &Plan<'_>, credentials: &CredentialSummary) {
    let (report, record) = (&mut *scope.report, &plan.record);
    report.details.certificates_expire_at = Some(Time(credentials.first_expiry));
    if let Some((_, warning)) = plan.expiring_authority(credentials).filter(|(ca, _)| ca.warn_at <= Timestamp::now()) {
        report.condition("AuthorityExpiring", ConditionStatus::True, "AuthorityExpiring", &warning);
    }
    let is_rewritten = record.encryption.as_ref().is_some_and(|encryption| encrypts(&encryption.rewritten));
    let (reason, message) = match (encrypts(&credentials.providers), is_rewritten) {
        _ if plan.has_own_encryption(credentials) => return,
        (true, true) => return report.outcome("Encrypted", &Ok("Secrets are encrypted in etcd".into())),
        (true, false) if is_paused(record) => {
            (Reason::Rotating, "The stored Secrets will be rewritten with the current key after the restore")
        }
        (true, false) => (Reason::Rotating, "New writes are encrypted, and the stored Secrets are being rewritten"),
        (false, _) if record.is_rotating(Root::EncryptionKey) => {
            (Reason::Rotating, "New writes aren't encrypted; the condition UpToDate shows the progress")
        }
        (false, _) => (Reason::NotEncrypted, "To encrypt Secrets in etcd, set spec.encryption.enabled"),
    };
    report.outcome("Encrypted", &Err(Problem::new(reason, message)));
}

/// Reports the deletion policy that the owner references of the root keys and the volumes put into effect. The chart's
/// admission policy refuses a deletion while a change to `Retain` hasn't reached them all.
pub fn report_deletion_policy(scope: &mut Scope<'_>, plan: &Plan<'_>, are_keys_applied: bool) {
    let claims = scope.ctx.group(&scope.caches.claims, &names::app_label("Etcd", &plan.children.etcd));
    let uid = plan.resource.uid();
    let owns_volumes = claims.iter().flat_map(|claim| &claim.owners).any(|owner| Some(&owner.uid) == uid.as_ref());
    let applied = &mut scope.report.details.applied_deletion_policy;
    if plan.deletion_policy() == DeletionPolicy::Delete || owns_volumes {
        *applied = Some(DeletionPolicy::Delete);
    } else if are_keys_applied {
        *applied = Some(DeletionPolicy::Retain);
    }
}

/// Returns why the control plane doesn't serve, if the reason is sleep.
pub fn sleep_problem(plan: &Plan<'_>) -> Option<Problem> {
    let sleep = plan.record.sleep.as_ref()?;
    let wake_advice = format!("you run: matryoshka wake {} -n {}", plan.name, plan.namespace());
    let (reason, message) = match sleep.stage {
        SleepStage::Holding | SleepStage::Stopping => (Reason::FallingAsleep, "is going to sleep".into()),
        SleepStage::Asleep if sleep.is_wake_requested => {
            (Reason::Waking, "waits for other control planes to wake first".into())
        }
        SleepStage::Asleep if plan.gateway().is_some() && !sleep.is_until_woken => {
            (Reason::Asleep, format!("sleeps until a client connects, or {wake_advice}"))
        }
        SleepStage::Asleep => (Reason::Asleep, format!("sleeps until {wake_advice}")),
        SleepStage::Starting | SleepStage::Resuming => (Reason::Waking, "is waking".into()),
    };
    Some(Problem::new(reason, format!("The control plane {message}")))
}

/// Chooses the one problem that best explains why the control plane isn't ready, and why it isn't up to date.
pub fn summarize(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    step: &Step,
    mut health: Health,
    exposure: Option<Problem>,
    maintenance: Option<Problem>,
) -> Health {
    let (fault, routine) = match health.unfinished.clone() {
        Some(problem) if problem.reason.is_routine() => (None, Some(problem)),
        fault => (fault, None),
    };
    // etcd's own report of a dead host node comes first, because its advice also covers the member's volume.
    let pods = plan.children.components().map(|(_, app)| scope.ctx.group(&scope.caches.pods, &app));
    let dead_node = fault.clone().filter(|problem| problem.reason == Reason::NodeUnreachable);
    let dead_node = dead_node.or(check_nodes(pods.iter().flatten(), scope.report).err());
    if maintenance.is_some() {
        scope.report.retry_every(Duration::from_secs(5));
    }
    let by_priority = [
        step.data_operation.clone(),
        sleep_problem(plan),
        dead_node,
        step.blocker.clone(),
        fault,
        maintenance,
        plan.check_source_ranges().err(),
        step.progress.clone(),
        routine,
    ];
    scope.report.unfinished = by_priority.into_iter().flatten().next();

    // While the pods start after an operation, or stop and start for sleep, that explains `Ready` better than the
    // rollout does. A real fault is never hidden.
    let is_starting = plan.record.operation.as_ref().is_some_and(|operation| operation.stage == Stage::Starting);
    let operation_problem = if is_starting { step.data_operation.clone() } else { None };
    if let Some(problem) = operation_problem.or(sleep_problem(plan))
        && health.ready.as_ref().err().is_none_or(|problem| problem.reason.is_routine())
    {
        health.ready = Err(problem);
    }
    Health { exposure, ..health }
}

/// Sets what every reconcile reports, however early it has ended, and returns the `Ready` condition.
/// `refusal` says why the current spec isn't in use.
pub fn finish(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
    health: Result<Health, Problem>,
    refusal: Option<Problem>,
) -> Outcome {
    let (name, state) = (resource.name_any(), &mut scope.report.details);
    let is_asleep = state.sleep.as_ref().is_some_and(|sleep| sleep.stage == SleepStage::Asleep);
    if health.as_ref().is_ok_and(|health| health.ready.is_ok()) {
        state.first_ready_at.get_or_insert(time(Timestamp::now()));
    }
    state.operator_lease = scope.ctx.operator_lease();
    scope.report.poll_every(if is_asleep { ASLEEP_POLL } else { AWAKE_POLL });
    if !is_asleep {
        scope.report.requeue_at(Timestamp::now() + MAX_PROBE_INTERVAL + PROBE_JITTER.mul_f64(jitter()));
    }
    if let Err(problem) = &health {
        scope.report.retain_conditions(|type_| ["Encrypted", "AuthorityExpiring"].contains(&type_));
        // A control plane that fails gives up its turn to wake, so that it doesn't hold up the others.
        if problem.reason != Reason::Waking {
            scope.memory.sleep.release_wake_permit();
        }
    }
    let api_servers = scope.ctx.group(&scope.caches.pods, &ChildNames::of(&name).api_server_app());
    cluster_api::report(&api_servers, health.as_ref().ok().map(|health| health.ready.clone()), scope.report);
    backups::report(scope, resource);

    // Lost data, keys or quorum outrank a refused spec, because they are more urgent to fix.
    let is_loss =
        |problem: &Problem| matches!(problem.reason, Reason::RootLost | Reason::DataLost | Reason::QuorumLost);
    let ready = match (health.and_then(|health| health.exposure.map_or(health.ready, Err)), refusal) {
        (Err(problem), _) if is_loss(&problem) => Err(problem),
        (ready, refusal) => refusal.map_or(ready, Err),
    };
    let up_to_date = match (&ready, scope.report.unfinished.clone()) {
        (Err(problem), _) if problem.reason == Reason::InvalidSpec => Err(problem.clone()),
        (_, Some(refusal)) if refusal.reason == Reason::VersionRefused => Err(refusal),
        // The running restore repairs the loss, so users need its progress more than the loss itself.
        (Err(problem), Some(restore)) if is_loss(problem) && restore.reason == Reason::Restoring => Err(restore),
        (Err(problem), _) => Err(problem.clone()),
        (Ok(_), unfinished) => unfinished.map_or(Ok("All components match the spec".into()), Err),
    };
    scope.report.outcome("UpToDate", &up_to_date);
    ready
}
