//! Finds the control planes that keep their data in an Etcd. Those of a shared Etcd may be in any namespace, and in
//! another shard, so they are read from etcd's roles and from the API server, and not from a cache.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::jiff::Timestamp;

use super::{Etcds, probe::Probe};
use crate::{
    api::{
        matryoshka::{ControlPlaneStatus, EtcdState, SharedKeys},
        problem::{Problem, Reason},
    },
    etcd::{self, Connection},
    lifecycle::TenantName,
    render::etcd::Plan,
    runtime::{ReconcileContext, ReconcileResult, Report, catch_problem},
    util::errors::describe,
};

/// The longest time, from the operator's start, that a shared Etcd waits for its tenants' updates. Without a limit, one
/// tenant could keep the Etcd from being patched.
const MAX_WAIT_FOR_UPDATES: Duration = Duration::from_mins(30);
const UPDATE_POLL: Duration = Duration::from_secs(10);

/// Returns the control plane that owns the Etcd, or else those that share it.
pub async fn list(plan: &Plan<'_>, leader: &Connection) -> ReconcileResult<BTreeSet<TenantName>> {
    if let Some(name) = plan.control_plane() {
        return Ok([TenantName { namespace: plan.namespace(), name: name.into() }].into());
    }
    let unreachable = |error| Problem::new(Reason::Unreachable, describe(&error));
    let mut tenants = BTreeSet::new();
    for role in leader.roles().await.map_err(unreachable)? {
        let prefixes = leader.prefixes(&role).await.map_err(unreachable)?;
        tenants.extend(prefixes.iter().filter_map(|prefix| SharedKeys::tenant_of(prefix)));
    }
    Ok(tenants)
}

/// Each role costs a request, so this stops at the first match.
async fn find_other_namespace(leader: &Connection, own_namespace: &str) -> Result<Option<String>, etcd::Error> {
    for role in leader.roles().await? {
        let prefixes = leader.prefixes(&role).await?;
        let mut tenants = prefixes.iter().filter_map(|prefix| SharedKeys::tenant_of(prefix));
        if let Some(tenant) = tenants.find(|tenant| tenant.namespace != own_namespace) {
            return Ok(Some(tenant.namespace));
        }
    }
    Ok(None)
}

/// Reports whether another namespace has data in a shared etcd. If etcd doesn't answer, the last report stays.
pub async fn report_other_namespace(plan: &Plan<'_>, probe: &Probe, report: &mut Report<EtcdState>) {
    let Some((leader, _)) = probe.leader().filter(|_| report.details.is_shared) else { return };
    // The polls of a large fleet are too rare for this, because the protection from deletion depends on it.
    report.requeue_at(Timestamp::now() + super::IDLE_POLL);
    if let Ok(namespace) = find_other_namespace(leader, &plan.namespace()).await {
        report.details.used_by = namespace;
    }
}

/// Whether the control plane is about to get this release of the operator, or is getting it. One that is held, asleep or
/// can't be reconciled may never get it. A failed update counts, because the release may break etcd too.
fn awaits_update(status: &ControlPlaneStatus, release: &str) -> bool {
    let Some(platform) = &status.details.platform else { return false };
    let reason = |type_: &str| status.conditions.iter().find(|it| it.type_ == type_).map(|it| it.reason.as_str());
    let is_on_its_way = match reason("PlatformCurrent") {
        // The reason `PlatformCurrent` counts, because the previous release may have been the last to write the status.
        Some(reason) => ["PlatformCurrent", "WaitingForTurn", "RollingOut", "UpdateFailed", "Halted"].contains(&reason),
        // A reconcile that ends early doesn't set the condition.
        None => reason("Ready") == Some("RequestFailed"),
    };
    (platform.in_use.rendered_by != release || platform.update.is_some()) && is_on_its_way
}

impl Etcds {
    /// Returns why a shared Etcd doesn't roll out its members yet. As for a control plane's own Etcd, a new release restarts
    /// the API servers first, because their new sidecars hold requests while the leader changes.
    pub(super) async fn wait_for_tenants(
        &self,
        plan: &Plan<'_>,
        probe: &Probe,
        ctx: &ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<Option<Problem>> {
        let may_wait = report.details.is_shared && self.started_at.elapsed() < MAX_WAIT_FOR_UPDATES;
        let Some((leader, _)) = probe.leader().filter(|_| may_wait) else { return Ok(None) };
        let why = match catch_problem(self.find_updating_tenant(plan, leader, ctx).await)? {
            Ok(None) => return Ok(None),
            Ok(Some(tenant)) => format!("it has updated ControlPlane {tenant}"),
            Err(problem) => format!("it has read the status of their tenants: {problem}"),
        };
        report.requeue_after(UPDATE_POLL);
        Ok(Some(Problem::new(Reason::RollingOut, format!("the operator restarts the members once {why}"))))
    }

    async fn find_updating_tenant(
        &self,
        plan: &Plan<'_>,
        leader: &Connection,
        ctx: &ReconcileContext,
    ) -> ReconcileResult<Option<TenantName>> {
        for tenant in list(plan, leader).await? {
            let status = ctx.status_of_tenant(&tenant).await?;
            if status.is_some_and(|status| awaits_update(&status, &self.settings.release())) {
                return Ok(Some(tenant));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_tenant_that_will_get_the_release_soon_is_awaited() {
        let time = "2027-01-01T00:00:00Z";
        let update = json!({"since": time, "wasSound": true});
        for (release, update, type_, reason, expected) in [
            ("old", None, "PlatformCurrent", "PlatformCurrent", true),
            ("old", None, "PlatformCurrent", "WaitingForTurn", true),
            ("old", None, "PlatformCurrent", "Halted", true),
            ("new", Some(&update), "PlatformCurrent", "RollingOut", true),
            ("new", Some(&update), "PlatformCurrent", "UpdateFailed", true),
            ("old", None, "Ready", "RequestFailed", true),
            ("new", None, "PlatformCurrent", "PlatformCurrent", false),
            ("old", None, "PlatformCurrent", "Held", false),
            ("old", None, "PlatformCurrent", "Asleep", false),
            ("old", None, "Ready", "UnsupportedRecord", false),
        ] {
            let status = serde_json::from_value(json!({
                "platform": {"helperImage": "", "renderedBy": release, "turn": update},
                "conditions": [{"type": type_, "reason": reason, "status": "", "message": "", "lastTransitionTime": time}],
            }));
            assert_eq!(awaits_update(&status.unwrap(), "new"), expected, "{release} {reason}");
        }
    }
}
