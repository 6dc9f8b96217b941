//! Moves etcd's leadership with no failed request.
//!
//! etcd drops the writes that arrive while its leader hands over, and a client can't tell whether to send one again. So
//! the sidecars of the control plane's API servers hold their clients back meanwhile.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Etcds, survey::Survey};
use crate::{
    etcd::{self, Connection},
    net::sidecar,
    pki::ClientIdentity,
    render::{
        control_plane::{ChildNames, Record},
        etcd::Plan,
    },
    runtime::{ReconcileContext, ReconcileError, ReconcileResult},
    util::{errors::describe, files::secret_files},
};

/// Requests that had passed a sidecar count as finished once etcd has had no write for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(250);
/// Well within the time after which a sidecar ends the pause by itself.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);

impl Etcds {
    pub(super) async fn move_leader(
        &self,
        plan: &Plan<'_>,
        leader: &Connection,
        successor: u64,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Result<(), etcd::Error>> {
        let deadline = Instant::now() + LONGEST_WAIT;
        let pauses = self.pause_clients(plan, ctx).await?;
        if !pauses.is_empty() {
            // If etcd doesn't go quiet or can't tell, a handover during the pause still fails the fewest requests.
            timeout_at(deadline, await_quiet(leader)).await.ok();
        }
        Ok(leader.move_leader(successor).await)
    }

    /// An evicted member would hand over by itself as it stops, with no pause. Its pod's preStop hook lets us do it first.
    /// Ends the pass if it has moved the leadership.
    pub(super) async fn relieve_stopping_leader(
        &self,
        plan: &Plan<'_>,
        survey: &Survey,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some((leader, successor)) = survey.stopping_leader().filter(|_| ctx.check_not_suspended("").is_ok()) else {
            return Ok(());
        };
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
        let Some(parts) = plan.control_plane().map(ChildNames::of) else { return Ok(Vec::new()) };
        let record = ctx.cached(&self.caches.config_maps, &parts.record);
        let secret = match record.and_then(|map| Record::read(&parts.record, &map.contents).ok()) {
            Some(record) => ctx.secret(&format!("{}-operator", record.cluster_name)).await?,
            None => None,
        };
        let Some(operator) = secret.map(secret_files).map(ClientIdentity::of_secret) else { return Ok(Vec::new()) };
        // One that is stopping still serves the connections that it has.
        let servers = ctx.group(&self.caches.pods, &parts.components()[0].1);
        let running = servers.iter().filter(|pod| !pod.is_finished);
        let addresses: Vec<_> = running.filter_map(|pod| Some((pod.address?, pod.https_port?).into())).collect();
        let pauses = join_all(addresses.into_iter().map(|address| sidecar::pause(address, &operator))).await;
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
