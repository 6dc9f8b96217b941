//! Moves etcd's leadership without failing a request.
//!
//! etcd drops the writes that arrive during a leadership transfer, and a client can't tell whether to retry them. The
//! sidecars of the control plane's API servers therefore pause their clients during the transfer.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Etcds, probe::Probe};
use crate::{
    etcd::{self, Connection},
    lifecycle::Record,
    net::sidecar,
    pki::ClientIdentity,
    render::{control_plane::ChildNames, etcd::Plan},
    runtime::{ReconcileContext, ReconcileError, ReconcileResult},
    util::{errors::describe, files::secret_files},
};

/// Requests that passed a sidecar before the pause count as finished once etcd has had no write for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(250);
/// This is well below the time after which a sidecar ends the pause by itself.
const QUIET_TIMEOUT: Duration = Duration::from_millis(1500);

impl Etcds {
    pub(super) async fn move_leader(
        &self,
        plan: &Plan<'_>,
        leader: &Connection,
        successor: u64,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Result<(), etcd::Error>> {
        let deadline = Instant::now() + QUIET_TIMEOUT;
        let pauses = self.pause_clients(plan, ctx).await?;
        if !pauses.is_empty() {
            // Even if etcd doesn't become idle, a transfer during the pause still fails the fewest requests.
            timeout_at(deadline, await_quiet(leader)).await.ok();
        }
        Ok(leader.move_leader(successor).await)
    }

    /// An evicted leader would transfer its leadership as it stops, without pausing the clients. Its preStop hook gives
    /// the operator time to make the transfer first. After a transfer the probe is stale, so this returns a conflict.
    pub(super) async fn move_stopping_leader(
        &self,
        plan: &Plan<'_>,
        probe: &Probe,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        if ctx.suspended_by.is_some() {
            return Ok(());
        }
        let Some((leader, successor)) = probe.stopping_leader() else { return Ok(()) };
        match self.move_leader(plan, leader, successor, ctx).await? {
            Ok(()) => {
                ctx.event("Normal", "RollingOut", "Moved the leadership away from a member that is stopping").await;
                return Err(ReconcileError::Conflict);
            }
            Err(error) => tracing::warn!(error = describe(&error), "couldn't move the leadership"),
        }
        Ok(())
    }

    /// The pause lasts until the result is dropped. An API server that has no sidecar, or doesn't answer, isn't paused.
    async fn pause_clients(
        &self,
        plan: &Plan<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Vec<impl Send + use<>>> {
        let Some(children) = plan.control_plane().map(ChildNames::of) else { return Ok(Vec::new()) };
        let record = ctx.cached(&self.caches.config_maps, &children.record);
        let secret = match record.and_then(|map| Record::read(&children.record, &map.contents).ok()) {
            Some(record) => ctx.secret(&format!("{}-operator", record.cluster.name)).await?,
            None => None,
        };
        let Some(identity) = secret.map(secret_files).map(ClientIdentity::of_secret) else { return Ok(Vec::new()) };
        // An API server that is terminating still serves its open connections, so it is paused too.
        let servers = ctx.group(&self.caches.pods, &children.api_server_app());
        let running = servers.iter().filter(|pod| !pod.is_finished);
        let addresses: Vec<_> = running.filter_map(|pod| Some((pod.address?, pod.https_port?).into())).collect();
        let pauses = join_all(addresses.into_iter().map(|address| sidecar::pause(address, &identity))).await;
        Ok(pauses.into_iter().flatten().collect())
    }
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
