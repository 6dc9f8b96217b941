//! Reports the state of a ControlPlaneOperation. The ControlPlane controller does the work, and this one only copies
//! the progress and the result.

use std::sync::Arc;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{ResourceExt, api::ApiResource};
use serde_json::Value;

use super::observed::{Caches, operations::is_mirror};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneOperation, OperationPhase, OperationState, UnfinishedOperation},
        names,
        problem::{Problem, Reason},
    },
    lifecycle::{CANCELLED_BEFORE_START, Record, Request},
    render::control_plane::ChildNames,
    runtime::{Controller, ReconcileContext, ReconcileResult, Report},
    util::time::whole_second,
};

pub struct Operations(pub Arc<Caches>);

impl Operations {
    /// Returns the operation's current state, or None if nothing newer than its status is known.
    async fn state(
        &self,
        operation: &ControlPlaneOperation,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Option<OperationState>> {
        let name = operation.name_any();
        let control_plane_name = &operation.spec.control_plane;
        let state = |phase: OperationPhase, message: String| {
            let finished_at = phase.is_final().then(|| Time(whole_second(Timestamp::now())));
            Ok(Some(OperationState { phase, message, finished_at, ..Default::default() }))
        };
        names::check_object_name("spec.controlPlane", control_plane_name)?;
        let record_name = ChildNames::of(control_plane_name).record;
        let stored = ctx.cached(&self.0.config_maps, &record_name);
        let record = stored.map(|stored| Record::read(&record_name, &stored.contents)).transpose()?.unwrap_or_default();
        if let Some(finished) =
            record.finished.iter().rfind(|ended| ended.request.resource_name(control_plane_name, &ended.id) == name)
        {
            return Ok(Some(finished.state.clone()));
        }
        let is_running = record.running().any(|(request, id)| request.resource_name(control_plane_name, id) == name);
        match Request::from_resource(&name, &operation.spec).map(|request| record.has_handled(&request)) {
            _ if is_running => {}
            _ if is_mirror(&operation.metadata) => {
                return state(
                    OperationPhase::Skipped,
                    "This is a copy of an earlier operation, whose result is no longer known".into(),
                );
            }
            Some(true) => {
                let message = "This name has been used before, or the object is older than the control plane, so \
                               nothing was done. Use a new name to run the operation";
                return state(OperationPhase::Skipped, message.into());
            }
            Some(false) => {}
            None => {
                return state(
                    OperationPhase::Failed,
                    "spec.type: to move or to upgrade, change the ControlPlane's spec".into(),
                );
            }
        }
        ctx.watch_object("ControlPlane", control_plane_name);
        let Some(mut control_plane) =
            ctx.read::<Value>(&ApiResource::erase::<ControlPlane>(&()), control_plane_name).await?
        else {
            // The ControlPlane controller cancels operations, but it has nothing to reconcile here.
            if operation.spec.cancel && !is_running {
                return state(OperationPhase::Cancelled, CANCELLED_BEFORE_START.into());
            }
            return state(
                OperationPhase::Pending,
                format!("spec.controlPlane: there is no ControlPlane {control_plane_name:?} in this namespace"),
            );
        };
        let listed: Vec<UnfinishedOperation> =
            serde_json::from_value(control_plane["status"]["operations"].take()).unwrap_or_default();
        match listed.into_iter().find(|listed| listed.name == name) {
            Some(listed) => Ok(Some(listed.state)),
            // The record (the ConfigMap with the control plane's lifecycle state) can list a running operation
            // both before and after the ControlPlane's status does.
            None if is_running && operation.status.is_some() => Ok(None),
            None if is_running => state(OperationPhase::Pending, "the operation is starting".into()),
            None => state(
                OperationPhase::Pending,
                format!(
                    "waiting for ControlPlane {control_plane_name:?}, whose conditions say if it is suspended or invalid"
                ),
            ),
        }
    }
}

impl Controller<ControlPlaneOperation> for Operations {
    type Details = OperationState;
    type Memory = ();

    fn is_suspended(_: &ControlPlaneOperation) -> bool {
        false
    }

    async fn reconcile(
        &self,
        operation: &ControlPlaneOperation,
        ctx: &mut ReconcileContext,
        report: &mut Report<OperationState>,
        (): &mut (),
    ) -> ReconcileResult<String> {
        if !report.details.phase.is_final()
            && let Some(state) = self.state(operation, ctx).await?
        {
            report.details = state;
        }
        let reason = match report.details.phase {
            OperationPhase::Succeeded => return Ok(report.details.message.clone()),
            OperationPhase::Pending | OperationPhase::Running => Reason::Working,
            OperationPhase::Stalled => Reason::DeadlineExceeded,
            OperationPhase::Failed => Reason::OperationFailed,
            OperationPhase::Cancelled | OperationPhase::Skipped => Reason::Cancelled,
        };
        Err(Problem::new(reason, &report.details.message).into())
    }
}
