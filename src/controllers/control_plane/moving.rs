//! Moves the data to another store, as a restore of a backup that is taken once the API servers have stopped. The old copy
//! stays until they answer on the new one.

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::ApiResource};

use super::{
    ControlPlanes,
    restore::{Arrival, Step, progress},
};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, Etcd, Rebuild},
        problem::{Problem, Reason},
    },
    backup::{Job, Load, Mount, Task},
    controllers::jobs::{JobSlot, JobState},
    render::{
        backup::{JobRequirements, JobTemplate},
        control_plane::{
            Plan,
            operation::{Move, Operation, Stage},
            shared_store::{Home, StoreName},
        },
        etcd::CLIENT_PORT,
    },
    runtime::{ReconcileContext, ReconcileResult, Report},
};

pub const REVISION_FELL: &str = "The revision fell";

/// Each generation of the spec is tried once.
fn token(resource: &ControlPlane) -> String {
    format!("spec.etcd@{:.4}{}", resource.uid().unwrap_or_default(), resource.metadata.generation.unwrap_or(0))
}

/// Why the data isn't where the spec wants it, and isn't moving.
pub fn obstacle(resource: &ControlPlane, plan: &Plan<'_>) -> Option<Problem> {
    let (record, _) = (&plan.record, plan.destination()?);
    let said =
        |reason, why: &str| Some(Problem::new(reason, format!("spec.etcd: the data stays in {}: {why}", record.home)));
    let failure = record.answer.as_ref().filter(|answer| answer.token == token(resource));
    match failure {
        _ if record.operation.is_some() => None,
        Some(answer) => said(Reason::JobFailed, &format!("{}. Any change of the spec tries again", answer.message)),
        _ if plan.has_encryption_flag() => {
            said(Reason::InvalidSpec, "your own encryption may depend on the keys' prefix")
        }
        _ if record.trust.rotation.is_some()
            || record.encryption.as_ref().is_some_and(|it| it.rewritten.is_empty()) =>
        {
            said(Reason::Moving, "it moves once the keys are ours, and no rotation or rewrite is under way")
        }
        _ if record.vacated.is_some() => said(Reason::Moving, "the copy that the last move left goes first"),
        _ => None,
    }
}

/// Takes the data back to where it was.
pub fn abandon(plan: &mut Plan<'_>, why: String) {
    if let Some(Move { from, to }) = plan.record.operation.as_ref().and_then(|it| it.moving.clone()) {
        (plan.record.home, plan.record.vacated) = (from, Some(to));
    }
    plan.record.finish(Err(why));
}

impl ControlPlanes {
    /// Begins a move that the spec asks for, or ends one that it no longer does.
    pub(super) fn accept_move(&self, resource: &ControlPlane, plan: &mut Plan<'_>) {
        match (&plan.record.operation, plan.destination()) {
            (Some(Operation { moving: Some(Move { to, .. }), stage, .. }), _)
                if *to != Home::wanted_by(resource) && *stage != Stage::Starting =>
            {
                abandon(plan, "spec.etcd has changed again".into());
            }
            (None, Some(to)) if obstacle(resource, plan).is_none() => {
                let salt = resource.resource_version().unwrap_or_default();
                let operation = Operation::new(&token(resource), &salt, Rebuild::default(), Timestamp::now());
                let moving = Some(Move { from: plan.record.home.clone(), to });
                plan.record.operation = Some(Operation { moving, ..operation });
            }
            _ => {}
        }
    }

    /// The spec no longer describes the Etcd that the data is leaving, which must stay as it is.
    pub(super) async fn keep_former_etcd(
        &self,
        plan: &mut Plan<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        if plan.record.home.is_own() && plan.destination().is_some() {
            let found = ctx.read::<Etcd>(&ApiResource::erase::<Etcd>(&()), &plan.children.etcd).await?;
            plan.former_etcd = found.map(|etcd| etcd.spec.settings);
        }
        Ok(())
    }

    /// While the tenant still runs: that the new store takes it, and that backups work.
    pub(super) async fn check_move(
        &self,
        plan: &Plan<'_>,
        operation: &Operation,
        to: &Home,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Step> {
        if let Some(store) = to.shared()
            && ctx.secret(&store.object_name(&plan.name)).await?.is_none()
        {
            return Ok(progress(format!("waiting for {to}")));
        }
        let suffix = format!("before-move-{}", operation.rebuild.token);
        self.await_backup(plan, &suffix, "To give up the move, change spec.etcd back", ctx).await
    }

    /// Replaces its keys in a shared store with a backup's.
    pub(super) async fn load(
        &self,
        plan: &Plan<'_>,
        (operation, store): (&Operation, &StoreName),
        slot: &JobSlot<'_>,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Arrival> {
        let (name, secret) = (operation.rebuild.backup.clone().unwrap_or_default(), store.object_name(&plan.name));
        let waiting = |reason, why: String| Ok(Arrival::Pending(Problem::new(reason, why)));
        let backup = self.caches.backup(Some(&name), ctx);
        // It may have got halfway, so it can't give up.
        let Some((location, index)) =
            backup.and_then(|it| it.info.clone()).and_then(|it| Some((it.location, it.index?)))
        else {
            return waiting(
                Reason::NoBackup,
                format!("Backup {name:?} is gone; make one of that name with spec.existing"),
            );
        };
        if plan.record.identity.is_none() || ctx.secret(&secret).await?.is_none() {
            return waiting(Reason::Restoring, format!("waiting for {}", plan.record.home));
        }
        let (prefix, is_clone) = (plan.shared_keys(store).prefix, operation.rebuild.clone);
        let task = Task::Load(Load { host: store.host(), port: CLIENT_PORT, prefix, is_clone });
        let needs = JobRequirements::new(Job { task, location: Some(location) })?
            .for_request(&operation.rebuild.token)
            .secret(Mount::EtcdClient, &secret, &Mount::CLIENT_FILES)?;
        let runner = JobTemplate::new(&plan.job_model_for(&index), &self.settings)?;
        let failure = match slot.run(&plan.name, &runner, &needs, ctx, report).await? {
            JobState::Done(revision) => {
                let (before, now) = (index.revision, revision.as_i64().unwrap_or_default());
                let has_clients = operation.moving.is_some() || (operation.is_origin && !is_clone);
                let warning = (has_clients && now < before).then(|| {
                    format!(
                        ". {REVISION_FELL} from {before} to {now}, so restart the kubelets and all else that watches"
                    )
                });
                let said = format!("Restored Backup {name:?}{}", warning.unwrap_or_default());
                return Ok(Arrival::Done { said, is_from_backup: true });
            }
            JobState::Running(problem) if !problem.reason.is_routine() => return Ok(Arrival::Pending(problem)),
            JobState::Running(_) | JobState::Serving(_) => {
                return waiting(Reason::Restoring, format!("putting the data into {}", plan.record.home));
            }
            // If an earlier attempt got halfway, the keys lack their mark, and no API server starts on them.
            JobState::Failed(failure, _) if !failure.is_unfinished || operation.moving.is_some() => {
                return Ok(Arrival::Failed(failure.message));
            }
            JobState::Failed(failure, pod) => slot.retry(&pod, operation.since, ctx, report).await.map(|()| failure)?,
        };
        waiting(Reason::JobFailed, format!("{}. It is tried again", failure.message))
    }
}
