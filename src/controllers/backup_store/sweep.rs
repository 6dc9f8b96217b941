//! Compares the platform's store with the Backups, once a minute. It triggers a reconcile of each Backup whose files
//! have gone or come back, and erases the files that no Backup has referred to for `keep_deleted`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{Connection, PlatformStore, TOLERATED_OUTAGE};
use crate::{
    api::problem::{Problem, Reason},
    backup::protocol::Directory,
    controllers::observed::Caches,
    render::control_plane::ChildNames,
    util::time::later,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const EXPIRY_RETRY: SignedDuration = SignedDuration::from_hours(1);
/// Nobody can undelete while the operator or the store is down, so nothing is erased for this long afterwards.
const GRACE_AFTER_OUTAGE: SignedDuration = SignedDuration::from_hours(6);

/// When each unused directory is next looked at, which saves reading its owner's file in every sweep.
type Deadlines = HashMap<String, Timestamp>;

pub async fn sweep_forever(store: Arc<PlatformStore>, caches: Arc<Caches>) {
    let interval = SWEEP_INTERVAL.min(store.settings.keep_deleted.unsigned_abs() / 4);
    let mut deadlines = Deadlines::new();
    loop {
        let delay = match sweep(&store, &caches, &mut deadlines).await {
            Ok(()) => interval,
            Err(error) => record_failure(&store, format!("{error:#}")).max(RETRY_INTERVAL).min(interval),
        };
        tokio::time::sleep(delay).await;
    }
}

/// Returns a delay that grows with the length of the outage.
fn record_failure(store: &PlatformStore, why: String) -> Duration {
    let failure = &mut store.state.lock().failure;
    if failure.as_ref().is_none_or(|(_, earlier)| *earlier != why) {
        tracing::warn!("the backup store is unavailable: {why}");
    }
    let since = failure.take().map_or_else(Instant::now, |(since, _)| since);
    *failure = Some((since, why));
    since.elapsed() / 10
}

async fn sweep(store: &PlatformStore, caches: &Caches, deadlines: &mut Deadlines) -> anyhow::Result<()> {
    // Each sweep connects again, so that it notices new credentials and a new address.
    let connection = Arc::new(Connection::open(&store.runtime, &store.settings).await?);
    let directories = connection.client.list(store.runtime.namespace().unwrap_or_default()).await?;
    let complete = directories.iter().filter(|directory| directory.is_complete);
    let has_new_credentials = {
        let mut state = store.state.lock();
        let was_down = state.failure.take().is_some_and(|(since, _)| since.elapsed() > TOLERATED_OUTAGE);
        state.available_since = state.available_since.filter(|_| !was_down).or(Some(Timestamp::now()));
        state.complete = Some(complete.map(|directory| directory.path.clone()).collect());
        state.connection.replace(connection.clone()).is_none_or(|earlier| earlier.version != connection.version)
    };
    let used = trigger_backups(store, caches, has_new_credentials);
    // Until the CRD has been installed, no Backup is visible, although every backup may still be wanted.
    if !caches.backups.is_installed() {
        return Ok(());
    }
    let mut earlier = std::mem::take(deadlines);
    for Directory { path, .. } in directories.into_iter().filter(|directory| !used.contains(&directory.path)) {
        let deadline = match earlier.remove(&path).filter(|deadline| *deadline > Timestamp::now()) {
            Some(deadline) => deadline,
            // One directory that is damaged or can't be written mustn't keep the others from expiring.
            None => expire(store, &connection, &path).await.unwrap_or_else(|problem| {
                tracing::warn!(path, "couldn't expire a backup: {problem}");
                later(Timestamp::now(), EXPIRY_RETRY)
            }),
        };
        deadlines.insert(path, deadline);
    }
    Ok(())
}

/// Triggers the Backups whose status may be out of date, and returns the paths that Backups refer to.
fn trigger_backups(store: &PlatformStore, caches: &Caches, has_new_credentials: bool) -> HashSet<String> {
    let mut used = HashSet::new();
    for (key, backup) in caches.backups.everything() {
        let Some(location) = backup.platform_location() else { continue };
        let record = (key.0.clone(), ChildNames::of(&backup.control_plane).record);
        let may_be_orphan = backup.cause.is_some() && caches.config_maps.get(&record).is_none();
        let is_status_wrong = backup.is_finished() && backup.good().is_ok() == store.may_have_lost(&location.path);
        if has_new_credentials || may_be_orphan || is_status_wrong {
            caches.backups.trigger(&key);
        }
        // A tenant can name any path, and mustn't be able to keep another's backup from expiring.
        // Access is checked only for a finished backup, and an unfinished one is always in its own namespace.
        let is_denied = backup.good().is_err_and(|problem| problem.reason == Reason::AccessDenied);
        if !is_denied && (backup.is_finished() || location.path.starts_with(&format!("{}/", key.0))) {
            used.insert(location.path.clone());
        }
    }
    used
}

/// Notes that no Backup refers to the directory, and erases it if that has been so for long enough. Returns when to
/// look at it again.
async fn expire(store: &PlatformStore, connection: &Connection, path: &str) -> Result<Timestamp, Problem> {
    let (now, keep) = (Timestamp::now(), store.settings.keep_deleted);
    let owner = connection.owner(path).await?;
    // Another host cluster's backups stay, because they may be all that is left of that cluster.
    let Some(mut owner) = owner.filter(|owner| owner.installation == connection.installation) else {
        return Ok(later(now, keep));
    };
    if owner.unused_since.is_none() {
        owner.unused_since = Some(now);
        connection.write_owner(path, &owner).await?;
    }
    let available_since = store.state.lock().available_since.unwrap_or(now);
    let deadline = expiry(owner.unused_since.unwrap_or(now), available_since, keep);
    if deadline <= now {
        connection.erase(path).await?;
        tracing::info!(path, "Erased a backup that no Backup has referred to for {keep:#}");
    }
    Ok(deadline)
}

fn expiry(unused_since: Timestamp, available_since: Timestamp, keep: SignedDuration) -> Timestamp {
    later(unused_since, keep).max(later(available_since, GRACE_AFTER_OUTAGE.min(keep / 4)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_that_expired_during_an_outage_can_still_be_undeleted_after_it() {
        let hour = |count| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(count);
        let week = SignedDuration::from_hours(168);
        assert_eq!(expiry(hour(0), hour(100), week), hour(168));
        assert_eq!(expiry(hour(0), hour(200), week), hour(206));
    }
}
