//! Reconciles a NodeGroup: ensures its automatic NodeUnits, and reports on its workloads.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde_json::json;

use super::Sites;
use crate::{
    api::{
        names::WRITER_ANNOTATION,
        problem::Problem,
        site::{NodeGroup, NodeGroupState, Workload},
    },
    render::sites::{
        Group, describe_missing,
        workload::{self, WorkloadPods},
    },
    runtime::{Controller, Lifetime, ReconcileContext, ReconcileError, ReconcileResult, Report},
};

/// Workloads are polled, because a watch would cost memory for every pod in the cluster.
const WORKLOAD_POLL: Duration = Duration::from_secs(15);

impl Controller<NodeGroup> for Sites {
    type Details = NodeGroupState;
    type Memory = ();

    fn is_suspended(_: &NodeGroup) -> bool {
        false
    }

    async fn reconcile(
        &self,
        resource: &NodeGroup,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeGroupState>,
        (): &mut (),
    ) -> ReconcileResult<String> {
        let (name, layout) = (resource.name_any(), self.layout.lock().clone());
        // The layout may predate this spec. A conflict retries the reconcile without writing a stale status.
        let group =
            layout.groups.get(&name).filter(|group| group.spec == resource.spec).ok_or(ReconcileError::Conflict)?;
        self.ensure_units(&name, group, ctx).await?;
        report.details.unitnumber = group.units.len().try_into().ok();
        report.details.nodeunits = group.units.iter().cloned().collect();

        let (mut states, mut problem) = (Vec::new(), group.problem.clone());
        let mut message = format!("Every Node in this group's NodeUnits has the label {name}");
        message += &describe_missing(&resource.spec.nodeunits, |unit| group.units.contains(unit), "unit");
        for (index, workload) in resource.spec.workload.iter().flatten().enumerate() {
            report.poll_every(WORKLOAD_POLL);
            match tally(workload, &format!("spec.workload[{index}]"), ctx).await? {
                Ok(tally) => {
                    let names = workload.name.clone().map(|name| vec![name]);
                    message += &describe_missing(&names, |_| tally.is_found, "such workload");
                    states.push(tally.state(workload, group, &layout));
                }
                Err(invalid) => drop(problem.get_or_insert(invalid)),
            }
        }
        report.details.workloadstatus = states;
        problem.map_or(Ok(message), |problem| Err(problem.into()))
    }
}

impl Sites {
    async fn ensure_units(&self, name: &str, group: &Group, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        for unit in group.automatic(name) {
            ctx.ensure(&self.units, &unit, Lifetime::Owned).await?;
        }
        for unit in &group.user_edited {
            if ctx.cached(&self.units, unit).is_some_and(|cached| ctx.is_controller_of(&cached.ownership)) {
                let release = json!({"metadata": {"ownerReferences": null, "annotations": {WRITER_ANNOTATION: null}}});
                ctx.patch(&self.units, unit, release).await?;
            }
        }
        for unit in &group.unwanted {
            ctx.prune(&self.units, unit).await?;
        }
        Ok(())
    }
}

async fn tally(
    workload: &Workload,
    field: &str,
    ctx: &ReconcileContext,
) -> ReconcileResult<Result<WorkloadPods, Problem>> {
    let (kind, selection) = match workload::locate(workload, field) {
        Ok(located) => located,
        Err(invalid) => return Ok(Err(invalid)),
    };
    let (mut selections, mut tally) = (Vec::new(), WorkloadPods::default());
    ctx.each(&kind, selection, |object: DynamicObject| selections.push(workload::pods_of(&kind.kind, &object))).await?;
    tally.is_found = !selections.is_empty();
    for selection in selections.into_iter().flatten() {
        ctx.each(&ApiResource::erase::<Pod>(&()), selection, |pod| tally.add(pod)).await?;
    }
    Ok(Ok(tally))
}
