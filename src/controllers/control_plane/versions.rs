//! Reads the position in an upgrade from the pods, and asks the kubelets before the next step.

use std::{sync::Arc, time::Duration};

use super::{ControlPlanes, probe};
use crate::{
    api::{
        matryoshka::ControlPlaneState,
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::observed::{PodState, check_nodes},
    render::{
        backup::schedule::UPGRADE,
        control_plane::{
            Endpoint, Plan,
            upgrade::{Position, Verdict, check_kubelets},
        },
    },
    runtime::{ReconcileContext, ReconcileResult, Report},
};

const HELD_POLL: Duration = Duration::from_secs(5);

pub struct Versions {
    pub servers: Version,
    pub clients: Version,
    /// Why the API servers don't get the spec's.
    held: Option<Problem>,
}

impl ControlPlanes {
    pub(super) fn position(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> Position {
        let pods = plan.children.components().map(|(_, app)| ctx.group(&self.caches.pods, &app));
        let ready = || pods[0].iter().filter(|pod| pod.is_ready()).filter_map(|pod| pod.version.clone());
        // A pod that is stopping still serves for a while.
        let oldest = |kinds: &[Vec<Arc<PodState>>]| {
            let running = kinds.iter().flatten().filter(|pod| !pod.is_finished);
            running.filter_map(|pod| pod.version.clone()).min()
        };
        report.details.version = ready().min().map(|version| version.tag).or(report.details.version.take());
        Position {
            last_ran: ready().max().max(plan.record.last_ran()),
            requested: ctx
                .cached(&self.kinds.api_servers, &plan.children.api_server)
                .and_then(|child| child.contents.version.clone()),
            oldest_server: oldest(&pods[..1]),
            oldest_pod: oldest(&pods),
        }
    }

    /// Fails if a component's pod is on a node that doesn't answer, as an upgrade or a restore would wait for it for ever.
    pub(super) fn check_nodes(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> Result<(), Problem> {
        let pods = plan.children.components().map(|(_, app)| ctx.group(&self.caches.pods, &app));
        check_nodes(pods.iter().flatten(), report)
    }

    /// Holds the API servers back until what they would change is in a good backup.
    async fn save_first(
        &self,
        plan: &Plan<'_>,
        position: &Position,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Option<Problem>> {
        let is_due = position.last_ran.as_ref().is_some_and(|ran| *ran < plan.version)
            && position.requested.as_ref() != Some(&plan.version);
        if !is_due || plan.backup_policy().is_none_or(|policy| policy.before_upgrade == Some(false)) {
            return Ok(None);
        }
        let saved = match plan.record.operation {
            Some(_) => Err(Problem::new(Reason::Restoring, "a restore comes first")),
            None => self.back_up(plan, UPGRADE, &plan.upgrade_suffix(), ctx).await?,
        };
        Ok(saved.err().map(|problem| {
            let (reason, cure) = match problem.reason.is_routine() {
                true => (Reason::Upgrading, ""),
                false => (Reason::UpgradeHeld, ". To go on without, set spec.backup.beforeUpgrade to false"),
            };
            Problem::new(reason, format!("spec.version: {} waits for a backup: {problem}{cure}", plan.version))
        }))
    }

    pub(super) async fn choose_versions(
        &self,
        plan: &Plan<'_>,
        position: &Position,
        endpoint: &Endpoint,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Versions> {
        let held = match position.judge(&plan.version) {
            _ if let Some(ran) = position.last_ran.as_ref().filter(|ran| plan.is_down() && **ran != plan.version) => {
                Some(Problem::new(Reason::UpgradeHeld, format!("spec.version: it sleeps, and stays at {ran}")))
            }
            Verdict::Go => None,
            Verdict::Stay(problem) => Some(problem),
            Verdict::AskKubelets => {
                report.retry_every(HELD_POLL);
                let nodes = match probe::as_operator(plan, endpoint, ctx).await? {
                    Ok((tenant, _)) => tenant.nodes("Version").await,
                    Err(error) => Err(error),
                };
                let unknown = |error| {
                    let message = format!(
                        "spec.version: {} waits until the kubelets' versions can be read: {error}",
                        plan.version
                    );
                    Problem::new(Reason::UpgradeHeld, message)
                };
                nodes.map_err(unknown).and_then(|nodes| check_kubelets(&plan.version, &nodes)).err()
            }
        };
        let held = if held.is_some() { held } else { self.save_first(plan, position, ctx).await? };
        let servers = position.last_ran.as_ref().filter(|_| held.is_some()).unwrap_or(&plan.version).clone();
        Ok(Versions { clients: position.for_clients(&servers), servers, held })
    }
}

impl Versions {
    /// What is left to do, given what the parts say. An upgrade's progress goes before their routine.
    pub fn unfinished(self, plan: &Plan<'_>, position: &Position, parts: Option<Problem>) -> Option<Problem> {
        let wanted = &plan.version;
        let stage = match (&position.last_ran, &position.oldest_pod) {
            (Some(ran), _) if ran < wanted || self.clients != *wanted => "1 of 2, the API servers",
            (_, Some(oldest)) if oldest < wanted => "2 of 2, the controller manager, the scheduler and kube-proxy",
            _ => return self.held.or(parts),
        };
        let fault = parts.filter(|problem| !problem.reason.is_routine());
        self.held.or(fault).or(Some(Problem::new(Reason::Upgrading, format!("upgrading to {wanted}: step {stage}"))))
    }
}
