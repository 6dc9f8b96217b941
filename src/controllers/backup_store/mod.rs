//! The operator's side of the platform's backup store. The store itself is only a file server, so the operator creates
//! its credentials, decides who may read each backup, and removes the backups that nothing uses any more.

mod connection;
mod directories;
mod sweep;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use connection::Connection;
pub use directories::Requester;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
pub use sweep::sweep_forever;

use crate::{
    api::problem::{Problem, Reason},
    backup::Mount,
    render::backup::StoreSettings,
    runtime::Runtime,
    util::files::Files,
};

/// A shorter outage, such as a restart of the store, isn't reported on the control planes.
pub const TOLERATED_OUTAGE: Duration = Duration::from_secs(300);

pub struct PlatformStore {
    runtime: Arc<Runtime>,
    pub settings: StoreSettings,
    state: Mutex<State>,
}

/// What the last sweep has found.
#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    /// The paths of the complete backups. None until the store has been listed.
    complete: Option<HashSet<String>>,
    /// When the operator first reached the store, or the last long outage ended.
    available_since: Option<Timestamp>,
    /// Since when the sweeps have failed, and the last error.
    failure: Option<(Instant, String)>,
}

fn unavailable(error: impl std::fmt::Display) -> Problem {
    Problem::new(Reason::BackupStoreUnavailable, format!("{error:#}"))
}

impl PlatformStore {
    pub fn new(runtime: &Arc<Runtime>, settings: StoreSettings) -> Arc<Self> {
        Arc::new(Self { runtime: runtime.clone(), settings, state: Mutex::default() })
    }

    /// Fails at once during an outage, so that no reconcile waits for a store that doesn't answer.
    fn connection(&self) -> Result<Arc<Connection>, Problem> {
        let state = self.state.lock();
        match (&state.failure, &state.connection) {
            (Some((_, why)), _) => Err(self.describe_outage(why)),
            (None, Some(connection)) => Ok(connection.clone()),
            (None, None) => Err(Problem::new(Reason::Working, "connecting to the platform's backup store")),
        }
    }

    fn describe_outage(&self, why: &str) -> Problem {
        let StoreSettings { namespace, name, .. } = &self.settings;
        unavailable(format!("{why}. The platform's administrator should check Deployment {name:?} in {namespace:?}"))
    }

    pub fn is_reachable(&self) -> bool {
        self.connection().is_ok()
    }

    /// Returns the problem if the store has been unusable for several minutes.
    pub fn outage(&self) -> Option<Problem> {
        let state = self.state.lock();
        let (_, why) = state.failure.as_ref().filter(|(since, _)| since.elapsed() > TOLERATED_OUTAGE)?;
        Some(self.describe_outage(why))
    }

    /// Whether the last sweep didn't find the backup. A backup that was finished since then counts too.
    pub fn may_have_lost(&self, path: &str) -> bool {
        self.state.lock().complete.as_ref().is_some_and(|complete| !complete.contains(path))
    }

    /// Whether a Backup's Secret matches the store's certificate and token, and the platform's key. It
    /// counts as matching until the store has been reached.
    pub fn issued(&self, path: &str, files: &Files) -> bool {
        let key = files.get(Mount::KEY_FILE).cloned().unwrap_or_default();
        let wanted = self.state.lock().connection.as_ref().map(|connection| connection.job_files(path, key));
        wanted.into_iter().flatten().all(|(name, file)| files.get(&name) == Some(&file))
    }

    /// Returns a value that changes with the store's credentials and with the platform's key.
    pub fn credentials_version(&self) -> Option<String> {
        self.state.lock().connection.as_ref().map(|connection| connection.version.clone())
    }
}
