//! Ends the CrashLoopBackOff that an outage leaves behind. The controller manager and the scheduler exit while the API
//! server is down, and an API server can't start while etcd is. Their kubelet would then wait up to five minutes.

use kube::api::DeleteParams;

use super::Scope;
use crate::{render::control_plane::Plan, runtime::ReconcileResult};

/// Call this after the conditions are set. A pod is deleted only when the part that it needs has just come back, so a pod
/// that crashes for a reason of its own keeps its back-off.
pub async fn restart_after_outage(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    if scope.ctx.suspended_by.is_some() {
        return Ok(());
    }
    let [api_server, manager, scheduler] = plan.children.components().map(|(_, app)| app);
    let mut apps = Vec::new();
    if scope.report.has_turned_true("EtcdReady") {
        apps.push(api_server);
    }
    if scope.report.has_turned_true("EndpointReady") {
        apps.extend([manager, scheduler, plan.sites_app()]);
    }
    for app in apps {
        for pod in scope.ctx.group(&scope.caches.pods, &app) {
            if pod.unready.as_ref().is_some_and(|unready| unready.is_backing_off) {
                let why = "an outage has ended, and a new pod skips the CrashLoopBackOff";
                scope.ctx.delete(&scope.caches.pods, &pod.name, &pod.uid, DeleteParams::default(), why).await?;
            }
        }
    }
    Ok(())
}
