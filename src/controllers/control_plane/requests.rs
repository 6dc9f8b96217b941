//! Turns a request for a restore or a recovery, or a loss of data, into an operation.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::ControlPlanes;
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, Rebuild, RecoveryPolicy, RequestResult},
        problem::Reason,
    },
    render::control_plane::{
        Plan,
        operation::{NO_SAVE, Operation, RECOVER_ANNOTATION, RESTORE_ANNOTATION, Stage, request},
    },
    runtime::{ReconcileContext, Report},
};

/// How long data must be lost before it is recovered unasked, and how long after a failure that is tried again.
const AUTOMATIC_DELAY: Duration = Duration::from_secs(15);
const AUTOMATIC_PAUSE: Duration = Duration::from_secs(600);

/// When an automatic recovery is due.
#[derive(Default)]
pub struct Vigil(Option<Instant>);

impl Vigil {
    /// Once it has begun, only a quorum ends it: members that crash in turn don't always show as lost.
    fn keep(&mut self, is_lost: bool, has_quorum: bool, report: &mut Report<ControlPlaneState>) {
        let goes_on = is_lost || (self.0.is_some() && !has_quorum);
        self.0 = goes_on.then(|| self.0.unwrap_or(Instant::now() + AUTOMATIC_DELAY));
        if let Some(due) = self.0 {
            report.requeue_after(due.saturating_duration_since(Instant::now()).max(Duration::from_secs(1)));
        }
    }

    fn take_if_due(&mut self) -> bool {
        self.0
            .as_mut()
            .filter(|due| **due <= Instant::now())
            .map(|due| *due = Instant::now() + AUTOMATIC_PAUSE)
            .is_some()
    }
}

impl ControlPlanes {
    /// A new request replaces one that hasn't stopped the tenant yet, or whose data is in place.
    pub(super) fn accept(
        &self,
        resource: &ControlPlane,
        plan: &mut Plan<'_>,
        vigil: &mut Vigil,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) {
        let (annotations, salt) = (resource.annotations(), resource.resource_version().unwrap_or_default());
        self.accept_move(resource, plan);
        match &plan.record.operation {
            Some(it) if it.moving.is_some() && it.stage != Stage::Starting => return,
            Some(it)
                if it.stage == Stage::Checking
                    && request(annotations, RESTORE_ANNOTATION).as_ref() != Some(&it.token) =>
            {
                plan.record.finish(Err("the request was taken back".into()));
            }
            Some(it) if it.halts_components() || (it.stage == Stage::Starting && it.rebuild.clone) => return,
            _ => {}
        }
        let etcd = ctx.cached(&self.kinds.etcds, &plan.children.etcd);
        let fault = etcd.as_ref().and_then(|etcd| etcd.contents.ready.as_ref().err()).map(|problem| problem.reason);
        let is_lost = fault == Some(Reason::DataLost);
        let has_quorum = etcd.is_some_and(|etcd| etcd.contents.ready_replicas > 0)
            || matches!(fault, Some(Reason::Unreachable | Reason::Asleep));
        match resource.spec.recovery_policy {
            Some(RecoveryPolicy::Automatic) if plan.can_be_rebuilt() && plan.record.operation.is_none() => {
                vigil.keep(is_lost, has_quorum, report);
            }
            _ => vigil.0 = None,
        }

        let (token, wish) = if let Some(token) = plan.record.take_up(annotations, RECOVER_ANNOTATION) {
            (token, self.recovery(plan, has_quorum, ctx))
        } else if let Some(token) = plan.record.take_up(annotations, RESTORE_ANNOTATION) {
            (token.clone(), restore(&token))
        } else if is_lost && vigil.take_if_due() {
            ("recoveryPolicy".into(), self.recovery(plan, has_quorum, ctx))
        } else {
            return;
        };
        let is_shared_restore = !plan.record.home.is_own() && wish.as_ref().is_ok_and(|it| !it.from_survivor);
        let is_possible = plan.can_be_rebuilt() || is_shared_restore;
        match if is_possible { wish } else { Err("only a managed etcd with volumes can be rebuilt") } {
            Ok(rebuild) => {
                let stage = if rebuild.from_survivor { Stage::Stopping } else { Stage::Checking };
                let saves_first = !rebuild.from_survivor && !token.ends_with(NO_SAVE);
                plan.record.operation =
                    Some(Operation { stage, saves_first, ..Operation::new(&token, &salt, rebuild, Timestamp::now()) });
            }
            Err(why) => plan.record.answer = Some(RequestResult::new(&token, Err(why.into()))),
        }
    }

    fn recovery(&self, plan: &Plan<'_>, has_quorum: bool, ctx: &mut ReconcileContext) -> Result<Rebuild, &'static str> {
        if has_quorum {
            return Err("etcd has a quorum, and mends itself. To go back to a backup, restore it");
        }
        let all = self.backups_of(&plan.name, ctx);
        let latest = all
            .iter()
            .rfind(|each| each.good().is_ok_and(|(_, index)| plan.record.stands_by(&each.name, index.taken_at)));
        Ok(Rebuild { backup: latest.map(|it| it.name.clone()), from_survivor: true, ..Default::default() })
    }
}

fn restore(token: &str) -> Result<Rebuild, &'static str> {
    let (backup, _) =
        token.split_once('@').ok_or("write the annotation as BACKUP@TOKEN, with any new word as the token")?;
    Ok(Rebuild { backup: Some(backup.into()), ..Default::default() })
}
