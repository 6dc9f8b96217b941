//! Moves etcd's leadership without failing a request.
//!
//! etcd drops the writes that arrive during a leadership transfer, and a client can't tell whether to retry them. The
//! sidecars of the API servers that use this etcd therefore pause their clients during the transfer.

use std::{net::SocketAddr, time::Duration};

use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{probe::Probe, tenants};
use crate::{
    controllers::observed::PodState,
    etcd::{self, Connection},
    lifecycle::TenantName,
    net::sidecar,
    pki::ClientIdentity,
    render::etcd::Plan,
    runtime::{ReconcileContext, ReconcileError, ReconcileResult, Summary},
    util::errors::describe,
};

/// Requests that passed a sidecar before the pause count as finished once etcd has had no write for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(250);
/// This is well below the time after which a sidecar ends the pause by itself.
const QUIET_TIMEOUT: Duration = Duration::from_millis(1500);
const STOP_POLL: Duration = Duration::from_millis(50);
const PARALLEL_READS: usize = 16;

/// The sidecars of one tenant, and the certificate that lets the operator pause them.
struct Sidecars {
    addresses: Vec<SocketAddr>,
    operator: ClientIdentity,
}

/// The inner error is etcd's refusal of the transfer.
pub async fn move_leader(
    plan: &Plan<'_>,
    leader: &Connection,
    successor: u64,
    ctx: &ReconcileContext,
) -> ReconcileResult<Result<(), etcd::Error>> {
    let _pauses = pause_clients(plan, leader, ctx).await?;
    Ok(leader.move_leader(successor).await)
}

/// The pause lasts until the result is dropped. An API server that has no sidecar, or whose sidecar doesn't answer, isn't
/// paused.
pub async fn pause_clients(
    plan: &Plan<'_>,
    leader: &Connection,
    ctx: &ReconcileContext,
) -> ReconcileResult<impl Send + use<>> {
    let reads = stream::iter(tenants::list(plan, leader).await?).map(|tenant| async move {
        match find_sidecars(&tenant, ctx).await {
            // One tenant of a shared etcd, as in a namespace that this operator doesn't serve, must not stop the transfer.
            Err(error) if plan.control_plane().is_none() => {
                tracing::warn!(%tenant, ?error, "couldn't find the API servers to pause");
                Ok(None)
            }
            found => found,
        }
    });
    let tenants: Vec<Option<Sidecars>> = reads.buffer_unordered(PARALLEL_READS).try_collect().await?;

    let deadline = Instant::now() + QUIET_TIMEOUT;
    let mut requests = Vec::new();
    for Sidecars { addresses, operator } in tenants.iter().flatten() {
        requests.extend(addresses.iter().map(|address| sidecar::pause(*address, operator)));
    }
    let pauses = join_all(requests).await;
    if pauses.iter().any(Result::is_ok) {
        // Even if etcd doesn't become idle, a transfer during the pause still fails the fewest requests.
        timeout_at(deadline, await_quiet(leader)).await.ok();
    }
    Ok(pauses)
}

/// Waits until a member whose pod has been deleted no longer answers, for as long as a pause can last.
pub async fn await_stop(member: &Connection) {
    let stopped = async {
        while member.status().await.is_ok() {
            sleep(STOP_POLL).await;
        }
    };
    timeout(sidecar::PAUSE_TIMEOUT, stopped).await.ok();
}

/// An evicted leader would transfer its leadership as it stops, without pausing the clients. Its preStop hook gives the
/// operator time to make the transfer first. After a transfer the probe is stale, so this returns a conflict.
pub async fn move_stopping_leader(plan: &Plan<'_>, probe: &Probe, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    if ctx.suspended_by.is_some() {
        return Ok(());
    }
    let Some((leader, successor)) = probe.stopping_leader() else { return Ok(()) };
    match move_leader(plan, leader, successor, ctx).await? {
        Ok(()) => {
            ctx.event("Normal", "RollingOut", "Moved the leadership away from a member that is stopping").await;
            return Err(ReconcileError::Conflict);
        }
        Err(error) => tracing::warn!(error = describe(&error), "couldn't move the leadership"),
    }
    Ok(())
}

async fn find_sidecars(tenant: &TenantName, ctx: &ReconcileContext) -> ReconcileResult<Option<Sidecars>> {
    // An API server that is terminating still serves its open connections, so it is paused too.
    let running = ctx.api_servers_of(tenant).await?.into_iter().map(PodState::new).filter(|pod| !pod.is_finished);
    let addresses: Vec<SocketAddr> = running.filter_map(|pod| Some((pod.address?, pod.https_port?).into())).collect();
    if addresses.is_empty() {
        return Ok(None);
    }
    Ok(ctx.operator_identity_in(tenant).await?.map(|operator| Sidecars { addresses, operator }))
}

async fn await_quiet(leader: &Connection) -> Result<(), etcd::Error> {
    let mut last = leader.status().await?.header.revision;
    loop {
        sleep(QUIET_PERIOD).await;
        if std::mem::replace(&mut last, leader.status().await?.header.revision) == last {
            return Ok(());
        }
    }
}
