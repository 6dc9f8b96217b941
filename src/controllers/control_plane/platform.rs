//! Rolls out changes of the *platform*: the values that a control plane takes from its ControlPlaneClass, together with
//! the operator's release and helper image. Such a change can restart every control plane, so each keeps its old values
//! until it gets one of a few permits from the `RolloutLimiter`. Switching to the new values is an *update*.
//!
//! The values in use are in `status.platform`, which a tenant can't write. One reconcile stores the new values there,
//! and the next one applies them. So a restarted operator neither repeats an update nor loses count of the running
//! ones.
//!
//! A reconcile calls [`resume_update`] first, then [`resolve_class`], and [`advance_update`] last.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::Value;

use super::Scope;
use crate::{
    api::{
        matryoshka::{CLASS_KIND, ControlPlane, PlatformSnapshot, PlatformState, PlatformUpdateState},
        problem::{Problem, Reason},
    },
    lifecycle::{Record, platform_update},
    render::{
        class::HOLD_ANNOTATION,
        control_plane::{Plan, TEMPLATE_HASH_PREFIX},
    },
    util::time::whole_second,
};

const UPDATE: &str = "update of the operator or the ControlPlaneClass";

/// A control plane's spec, with the platform values that it has now and those that it should get.
pub struct ResolvedClass {
    /// The ControlPlane's spec as it is stored, without the class's values.
    pub spec: Value,
    /// The values of the class and the operator that the control plane uses now.
    pub in_use: PlatformSnapshot,
    /// The values that it will use after its next update.
    target: PlatformSnapshot,
    /// Why the class can't be resolved, as when it doesn't exist. `target` then holds a fallback.
    class_problem: Option<Problem>,
}

impl ResolvedClass {
    /// Stores the values in use in the status.
    pub fn store_in_status(&self, scope: &mut Scope<'_>) {
        scope.report.details.platform.get_or_insert_default().in_use = self.in_use.clone();
    }

    /// Adds the class's name to the message, if the invalid field comes from the class.
    pub fn explain(&self, problem: Problem) -> Problem {
        self.in_use.explain(problem, &self.spec)
    }
}

/// Returns the annotation or the field that holds updates back.
fn held_by(resource: &ControlPlane) -> Option<&'static str> {
    let is_held = resource.annotations().get(HOLD_ANNOTATION).is_some_and(|value| value != "false");
    is_held.then_some(HOLD_ANNOTATION).or(resource.spec.suspend.then_some("spec.suspend"))
}

fn full_name(resource: &ControlPlane) -> String {
    format!("{}/{}", resource.namespace().unwrap_or_default(), resource.name_any())
}

/// Reacquires the permit of an update that was running before the operator restarted, or ends the update if the control
/// plane is held. Call this before anything that can fail, so that a hold always releases the permit.
pub fn resume_update(scope: &mut Scope<'_>, resource: &ControlPlane) {
    let (Some(state), permit) = (&mut scope.report.details.platform, &mut scope.memory.rollout_permit) else { return };
    if held_by(resource).is_some() {
        (state.update, *permit) = (None, None);
    } else if let Some(update) = &state.update {
        permit
            .get_or_insert_with(|| scope.controller.rollouts.resume(&full_name(resource)))
            .set_failed(update.has_failed);
    }
}

/// Gives up a running update, for a control plane that can't be reconciled at all and so can't finish it.
pub fn abandon_update(scope: &mut Scope<'_>) {
    scope.report.details.platform.iter_mut().for_each(|state| state.update = None);
    scope.memory.rollout_permit = None;
}

/// Finds the values that the control plane uses now, and those that its class and the operator want it to use. A
/// control plane that has never run, or whose spec names another class, uses the class's values at once.
pub fn resolve_class(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
    spec: Value,
    record: Option<&Record>,
) -> Result<ResolvedClass, Problem> {
    let settings = &scope.controller.settings;
    let class_in_spec = resource.spec.class_name.as_ref();
    let last_used = scope.report.details.platform.as_ref().map(|state| state.in_use.clone());
    let has_run = record.is_some_and(|record| record.version.is_some());
    let last_class = last_used.as_ref().and_then(|last| last.class.as_ref());
    // Some values, such as the network, are fixed once a control plane has inherited them from its class. The record
    // (the lifecycle's ConfigMap) has a copy. A tenant can edit that copy, so it is used only if the status is missing.
    let inherited =
        record.map(|record| last_used.as_ref().map_or(record.inherited.clone(), PlatformSnapshot::inherited));
    let mut target_for =
        |class| scope.caches.target_platform(resource, class, last_class, inherited.as_ref(), settings, scope.ctx);
    let (target, class_problem) = match (target_for(class_in_spec), &last_used) {
        (Ok(target), _) => (target, None),
        (Err(problem), Some(last)) if has_run => {
            // A tenant must not escape its class by naming one that doesn't exist.
            let helper_image = settings.helper_image.clone();
            let rendered_by = settings.release();
            let fallback = target_for(last_class).or_else(|_| target_for(None));
            (fallback.unwrap_or(PlatformSnapshot { helper_image, rendered_by, ..last.clone() }), Some(problem))
        }
        (Err(problem), _) => return Err(problem),
    };
    let mut in_use = match last_used {
        None => target.clone(),
        Some(_) if !has_run => target.clone(),
        // The spec has switched to another class. That class applies at once, but a new release still needs a permit.
        Some(last) if class_in_spec.is_some() && class_problem.is_none() && last.class != target.class => {
            PlatformSnapshot { helper_image: last.helper_image, rendered_by: last.rendered_by, ..target.clone() }
        }
        Some(last) => last,
    };
    in_use.adopt_retain_policy(&target);
    Ok(ResolvedClass { spec, in_use, target, class_problem })
}

/// Stores `template_hash`, the hash of the pod templates' inputs, and returns whether the templates stay as another
/// release of the operator rendered them. If the inputs have changed, the pods must restart in any case, so this
/// release renders the templates without waiting for a permit.
pub fn keeps_template(scope: &mut Scope<'_>, plan: &Plan<'_>, template_hash: String) -> bool {
    let is_changing_pods = plan.record.operation.as_ref().is_some_and(|operation| !operation.stage.is_preparation());
    let is_idle = scope.report.last_reason("Ready").is_some() && !is_changing_pods;
    let state = scope.report.details.platform.get_or_insert_default();
    let release = scope.controller.settings.release();
    let inputs_have_changed = match state.template_hash.replace(template_hash.clone()) {
        // A hash in an earlier format can't be compared, so the inputs count as changed only if an edit of the spec or
        // an operation is under way.
        Some(earlier) if !earlier.starts_with(TEMPLATE_HASH_PREFIX) => !is_idle,
        earlier => earlier != Some(template_hash),
    };
    if inputs_have_changed {
        state.in_use.rendered_by.clone_from(&release);
    }
    state.in_use.rendered_by != release
}

/// Starts or ends an update, and sets the condition `PlatformCurrent`. `unfinished` is the first problem of any part of
/// the control plane, such as etcd or the API server. It is None if every part is healthy and rolled out.
pub fn advance_update(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
    class: &ResolvedClass,
    record: Option<&Record>,
    unfinished: Option<&Problem>,
) {
    let mut state = scope
        .report
        .details
        .platform
        .take()
        .unwrap_or(PlatformState { in_use: class.in_use.clone(), ..Default::default() });
    let held_by = held_by(resource).or(scope.ctx.suspended_by);
    // None if there is nothing new to roll out. Otherwise Ok if an update starts now, or the reason why it must wait.
    let start_decision = match held_by {
        _ if state.in_use == class.target => None,
        Some(hold) => Some(Err(Problem::new(Reason::Held, format!("{hold} holds it")))),
        None => Some(
            check_valid(scope, resource, class, &state.in_use, record)
                .and_then(|()| acquire_permit(scope, resource, &state, unfinished)),
        ),
    };
    let (generation, now) = (resource.metadata.generation, Timestamp::now());
    state.update = match (&start_decision, state.update.take()) {
        (Some(Ok(())), earlier) => {
            state.in_use = class.target.clone();
            // An update that replaces a running one keeps the health from before both, because the first may have
            // broken the pods.
            let was_healthy = earlier.map_or(unfinished.is_none(), |earlier| earlier.was_healthy);
            Some(PlatformUpdateState { since: Time(whole_second(now)), was_healthy, generation, has_failed: false })
        }
        _ if held_by.is_some() => None,
        (_, update) => update.and_then(|update| platform_update::advance(update, unfinished, generation, now)),
    };
    let permit = &mut scope.memory.rollout_permit;
    match &state.update {
        Some(update) => permit.iter().for_each(|permit| permit.set_failed(update.has_failed)),
        None => *permit = None,
    }

    let outcome = match (&state.update, unfinished, start_decision) {
        (Some(update), Some(problem), _) if update.has_failed => Err(Problem::new(
            Reason::UpdateFailed,
            format!(
                "The {UPDATE} has failed here, so no other control plane starts it. Undo the change, or add the \
                 annotation {HOLD_ANNOTATION} to this ControlPlane. The failure: {problem}"
            ),
        )),
        (Some(_), ..) => Err(Problem::new(Reason::RollingOut, format!("The control plane is rolling out an {UPDATE}"))),
        (None, _, Some(Err(why))) => Err(Problem::new(why.reason, format!("An {UPDATE} waits: {why}"))),
        (None, ..) => class.class_problem.clone().map_or(Ok(()), Err),
    };
    let class_suffix =
        state.in_use.class.as_ref().map(|name| format!(" and with {CLASS_KIND} {name:?}")).unwrap_or_default();
    scope.report.outcome(
        "PlatformCurrent",
        &outcome.map(|()| format!("The control plane is up to date with the operator{class_suffix}")),
    );
    scope.report.details.platform = Some(state);
    // If the spec names a class that can't be used, the spec isn't in effect, so `UpToDate` must say so too.
    let names_other_class =
        resource.spec.class_name.as_ref().is_some_and(|name| Some(name) != class.in_use.class.as_ref());
    if names_other_class && class.class_problem.is_some() {
        scope.report.unfinished.clone_from(&class.class_problem);
    }
}

/// Fails if the spec would be invalid, or would lose its encryption or its data, with the class's new values.
fn check_valid(
    scope: &Scope<'_>,
    resource: &ControlPlane,
    class: &ResolvedClass,
    in_use: &PlatformSnapshot,
    record: Option<&Record>,
) -> Result<(), Problem> {
    let resources = [in_use, &class.target].map(|platform| platform.apply(resource, &class.spec));
    let [before, after] = resources.each_ref().map(|applied| {
        let (resource, _) = applied.as_ref().map_err(Problem::clone)?;
        Plan::new(resource, record, &scope.controller.settings)
    });
    let (reason, why) = match (before, after) {
        (Ok(before), Ok(after)) if let Err(problem) = after.check_same_data(&before.data_location()) => {
            (Reason::InvalidClass, problem.message)
        }
        (Ok(before), Ok(after))
            if let (Ok(()), Err(problem)) = (before.check_source_ranges(), after.check_source_ranges()) =>
        {
            (Reason::InvalidClass, problem.message)
        }
        (Ok(before), Ok(after)) if before.has_encryption_flag() && !after.has_encryption_flag() => {
            let why = "the API server would lose --encryption-provider-config, and couldn't read encrypted data. \
                       Set that flag in the ControlPlaneClass or in spec.apiServer.extraArgs";
            (Reason::InvalidClass, why.into())
        }
        // The class is blamed only if the spec is valid with the values in use.
        (before, Err(problem)) => (before.map_or(problem.reason, |_| Reason::InvalidClass), problem.message),
        _ => return Ok(()),
    };
    let class_prefix =
        class.target.class.as_ref().map(|name| format!("with {CLASS_KIND} {name:?}, ")).unwrap_or_default();
    Err(Problem::new(reason, format!("{class_prefix}{why}")))
}

/// Takes a permit to start an update, or returns why the update must wait. A control plane that is already updating
/// keeps its permit, because the next change may fix a failed update.
fn acquire_permit(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
    state: &PlatformState,
    unfinished: Option<&Problem>,
) -> Result<(), Problem> {
    if scope.report.details.sleep.is_some() {
        return Err(Problem::new(Reason::Asleep, "the control plane is asleep, and is updated only after it wakes"));
    }
    let is_rolling =
        unfinished.is_some_and(|problem| matches!(problem.reason, Reason::RollingOut | Reason::ChangingMembers));
    let until = scope.update_waits_until.or(is_rolling.then_some("the current rollout has ended"));
    if let Some(until) = until
        && state.update.is_none()
    {
        return Err(Problem::new(Reason::WaitingForTurn, format!("it can't start until {until}")));
    }
    if scope.memory.rollout_permit.is_none() {
        scope.memory.rollout_permit =
            Some(scope.controller.rollouts.acquire(&full_name(resource), &scope.ctx.notifier())?);
    }
    Ok(())
}
