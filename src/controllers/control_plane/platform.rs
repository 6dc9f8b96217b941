//! Brings a control plane the changes of its class and of the operator, when its turn comes.
//!
//! What it has taken is in its status, which a tenant can't write. A change is noted there at the end of one pass and made
//! by the next, so a restart neither repeats it nor loses count.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::Value;

use super::{ControlPlanes, turns::Place};
use crate::{
    api::{
        matryoshka::{CLASS_KIND, ControlPlane, ControlPlaneState, Platform, PlatformState, RollingTurn},
        problem::{Problem, Reason},
    },
    render::{
        class::HOLD_ANNOTATION,
        control_plane::{Plan, Record},
    },
    runtime::{ReconcileContext, Report},
    util::time::{later, whole_second},
};

/// A control plane that shows no fault has this long to finish its update. It leaves room for a pod that waits for a new node.
const PATIENCE: SignedDuration = SignedDuration::from_mins(20);
/// For one that was at fault before, whose coming back can't be told.
const SHORT_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

pub struct Footing<'a> {
    given: &'a ControlPlane,
    /// As it is stored.
    pub spec: Value,
    pub earlier: Option<Record>,
    pub taken: Platform,
    /// What it would have if it were made now.
    offered: Platform,
    /// Its class is gone, and it keeps what it had from that.
    missing: Option<Problem>,
}

impl Footing<'_> {
    /// The resource with its class's values, and the fields that locks have set aside.
    pub fn resource(&self) -> Result<(ControlPlane, Vec<String>), Problem> {
        self.taken.apply(self.given, &self.spec)
    }
}

/// What keeps the platform's changes from it.
fn holder(resource: &ControlPlane) -> Option<&'static str> {
    let is_held = resource.annotations().get(HOLD_ANNOTATION).is_some_and(|value| value != "false");
    is_held.then_some(HOLD_ANNOTATION).or(resource.spec.suspend.then_some("spec.suspend"))
}

fn name_of(resource: &ControlPlane) -> String {
    format!("{}/{}", resource.namespace().unwrap_or_default(), resource.name_any())
}

impl ControlPlanes {
    /// Call before anything that can fail, so that a hold frees its place whatever is wrong with it.
    pub(super) fn resume_turn(
        &self,
        given: &ControlPlane,
        place: &mut Option<Place>,
        report: &mut Report<ControlPlaneState>,
    ) {
        let Some(state) = &mut report.details.platform else { return };
        if holder(given).is_some() {
            (state.turn, *place) = (None, None);
        } else if state.turn.is_some() {
            place.get_or_insert_with(|| self.turns.resume(&name_of(given)));
        }
    }

    /// One that has never run, or that names another class, takes that at once.
    pub(super) fn footing<'a>(
        &self,
        given: &'a ControlPlane,
        earlier: Option<Record>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> Result<Footing<'a>, Problem> {
        let last = report.details.platform.as_ref().map(|state| state.taken.clone());
        let has_run = earlier.as_ref().is_some_and(|record| record.version.is_some());
        let class = last.as_ref().and_then(|last| last.class.as_ref());
        // The record can be edited by the tenant, so it counts only once the status is lost.
        let first = earlier.as_ref().map(|record| last.as_ref().map_or(record.inherited.clone(), Platform::inherited));
        let mut offer = |named| self.caches.offer(given, named, class, first.as_ref(), &self.settings, ctx);
        let (offered, missing) = match (offer(given.spec.class_name.as_ref()), &last) {
            (Ok(offered), _) => (offered, None),
            (Err(problem), Some(last)) if has_run => {
                // Naming a class that doesn't exist is no way out of the one that it has.
                let (helper_image, rendered_by) = (self.settings.helper_image.clone(), self.settings.release());
                let kept = offer(class).or_else(|_| offer(None));
                (kept.unwrap_or(Platform { helper_image, rendered_by, ..last.clone() }), Some(problem))
            }
            (Err(problem), _) => return Err(problem),
        };
        let mut taken = match last.filter(|_| has_run) {
            None => offered.clone(),
            Some(last) if given.spec.class_name.is_some() && missing.is_none() && last.class != offered.class => {
                Platform { helper_image: last.helper_image, rendered_by: last.rendered_by, ..offered.clone() }
            }
            Some(last) => last,
        };
        taken.stop_deleting_as(&offered);
        report.details.platform.get_or_insert_default().taken = taken.clone();
        Ok(Footing { given, spec: ctx.stored_spec(), earlier, taken, offered, missing })
    }

    /// Whether its workloads stay as another release wrote them. If they have to change anyway, this release writes them.
    pub(super) fn is_frozen(&self, basis: String, report: &mut Report<ControlPlaneState>) -> bool {
        let state = report.details.platform.get_or_insert_default();
        if state.basis.replace(basis) != state.basis {
            state.taken.rendered_by = self.settings.release();
        }
        state.taken.rendered_by != self.settings.release()
    }

    /// `amiss` is what this pass found wrong with the parts, or left to do.
    pub(super) fn take_turn(
        &self,
        footing: &Footing<'_>,
        amiss: Option<&Problem>,
        place: &mut Option<Place>,
        ctx: &ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) {
        let mut state = report.details.platform.take().unwrap_or_default();
        let outcome = self.advance(footing, &mut state, amiss, place, ctx);
        place.take_if(|_| state.turn.is_none());
        let class = state.taken.class.as_ref().map(|name| format!("{CLASS_KIND} {name:?} as it now is, and "));
        let current = format!("It has {}the operator's present release", class.unwrap_or_default());
        report.outcome("PlatformCurrent", &outcome.and(footing.missing.clone().map_or(Ok(current), Err)));
        report.details.platform = Some(state);
        let is_asked =
            footing.given.spec.class_name.as_ref().is_some_and(|name| Some(name) != footing.taken.class.as_ref());
        report.unfinished = footing.missing.clone().filter(|_| is_asked).or(report.unfinished.take());
    }

    fn advance(
        &self,
        footing: &Footing<'_>,
        state: &mut PlatformState,
        amiss: Option<&Problem>,
        place: &mut Option<Place>,
        ctx: &ReconcileContext,
    ) -> Result<(), Problem> {
        let hold = holder(footing.given).or(ctx.suspended_by);
        state.turn.take_if(|_| hold.is_some());
        let mut waiting = Ok(());
        if state.taken != footing.offered {
            let free = hold.map_or(Ok(()), |by| Err(Problem::new(Reason::Held, format!("{by} holds it"))));
            waiting = free.and_then(|()| self.begin(footing, state, amiss, place, ctx));
            if waiting.is_ok() {
                return Err(Problem::new(Reason::RollingOut, "It is rolling for a change of the platform's"));
            }
        }
        let waiting =
            waiting.map_err(|why| Problem::new(why.reason, format!("A change of the platform's waits: {why}")));
        let (Some(turn), Some(problem)) = (state.turn.take(), amiss) else { return waiting };
        let is_late = Timestamp::now() > later(turn.since.0, if turn.was_sound { PATIENCE } else { SHORT_PATIENCE });
        if is_late && !turn.was_sound {
            return waiting;
        }
        let has_failed = turn.was_sound && (is_late || !problem.reason.is_routine());
        place.iter().for_each(|place| place.set_failed(has_failed));
        state.turn = Some(turn);
        Err(match has_failed {
            true => Problem::new(
                Reason::NotBack,
                format!(
                    "It has not come back from a change of the platform's, so the others wait. Undo that, or annotate this with {HOLD_ANNOTATION}: {problem}"
                ),
            ),
            false => Problem::new(Reason::RollingOut, "It is rolling for a change of the platform's"),
        })
    }

    /// One that is rolling already keeps its place, as the next change may be the cure.
    fn begin(
        &self,
        footing: &Footing<'_>,
        state: &mut PlatformState,
        amiss: Option<&Problem>,
        place: &mut Option<Place>,
        ctx: &ReconcileContext,
    ) -> Result<(), Problem> {
        let own_encryption = |platform: &Platform| {
            let (resource, _) = platform.apply(footing.given, &footing.spec)?;
            Plan::new(&resource, footing.earlier.as_ref(), &self.settings).map(|plan| plan.has_encryption_flag())
        };
        let refusal = match (own_encryption(&state.taken), own_encryption(&footing.offered)) {
            (Ok(true), Ok(false)) => {
                Some((Reason::InvalidClass, "it would lose the flag that lets it read its Secrets".into()))
            }
            (before, Err(problem)) => Some((before.map_or(problem.reason, |_| Reason::InvalidClass), problem.message)),
            _ => None,
        };
        if let Some((reason, why)) = refusal {
            let class = footing.offered.class.as_ref().map(|name| format!("with {CLASS_KIND} {name:?}, "));
            return Err(Problem::new(reason, format!("{}{why}", class.unwrap_or_default())));
        }
        let is_busy = |problem: &Problem| {
            matches!(problem.reason, Reason::RollingOut | Reason::ChangingMembers | Reason::Restoring | Reason::Moving)
        };
        if amiss.is_some_and(|it| matches!(it.reason, Reason::Asleep | Reason::FallingAsleep | Reason::Waking)) {
            return Err(Problem::new(Reason::Asleep, "only one that is awake can show that the change works"));
        }
        if state.turn.is_none() && amiss.is_some_and(is_busy) {
            return Err(Problem::new(Reason::WaitingForTurn, "its own work comes first"));
        }
        if place.is_none() {
            *place = Some(self.turns.take(&name_of(footing.given), &ctx.notifier())?);
        }
        let was_sound = state.turn.as_ref().map_or(amiss.is_none(), |turn| turn.was_sound);
        (state.taken, state.turn) =
            (footing.offered.clone(), Some(RollingTurn { since: Time(whole_second(Timestamp::now())), was_sound }));
        Ok(())
    }
}
