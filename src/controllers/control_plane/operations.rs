//! Creates a ControlPlaneOperation for each operation that an annotation or the spec has requested, and prunes old
//! ones.

use kube::api::DeleteParams;

use super::Scope;
use crate::{
    api::matryoshka::ControlPlaneOperation,
    lifecycle::Source,
    render::control_plane::Plan,
    runtime::{Lifetime, ReconcileResult},
};

/// How many finished ControlPlaneOperations are kept. Those that users created are never deleted.
const HISTORY_LIMIT: usize = 20;

pub async fn ensure(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let (cache, record) = (&scope.caches.operations, &plan.record);
    // A host whose CRDs are managed by hand may lack the ControlPlaneOperation CRD. Operations must still run there.
    if !cache.is_installed() {
        return Ok(());
    }
    let mut existing = scope.ctx.group(cache, &plan.name);
    let requests = record.running().chain(record.finished.iter().map(|finished| (&finished.request, &finished.id)));
    for (request, id) in requests.filter(|(request, _)| request.source != Source::Resource) {
        let name = request.resource_name(&plan.name, id);
        // The cache may lag behind the last reconcile, so an operation that it lacks is looked up in the API server.
        if existing.iter().all(|operation| operation.name != name) && scope.ctx.get(cache, &name).await?.is_none() {
            let operation = ControlPlaneOperation {
                metadata: plan.metadata(&name),
                spec: request.to_resource(&plan.name),
                status: None,
            };
            scope.ctx.apply(&operation, None, Lifetime::Owned).await?;
        }
    }
    existing.retain(|operation| operation.is_final && scope.ctx.owns(&operation.ownership));
    existing.sort_by_key(|operation| operation.created);
    for old in existing.iter().rev().skip(HISTORY_LIMIT) {
        scope.ctx.delete_quietly(cache, &old.name, &old.ownership.uid, DeleteParams::default()).await?;
    }
    Ok(())
}
