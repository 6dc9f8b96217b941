//! Finds and checks the Backups that are in the platform's store. The operator talks to that store itself, so none of
//! this needs a job. The Backup's Secret gets the backup's own key, and a token for its directory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{Scope, checking::CHECK_INTERVAL};
use crate::{
    api::problem::{Problem, Reason},
    backup::{CONTENTS_FILE, Contents, Keys, Location, Mount},
    controllers::backup_store::{PlatformStore, Requester, TOLERATED_OUTAGE},
    render::backup::BackupInfo,
    runtime::{ReconcileResult, catch_problem},
    util::{files::Files, time::later},
};

const RETRY_PERIOD: Duration = Duration::from_secs(5);

/// Avoids a request to the store in most reconciles. After a restart, the sweep still shows any missing files.
pub struct LastCheck {
    next_at: Timestamp,
    /// The version of the store's credentials that the Backup's Secret is known to match.
    credentials: Option<String>,
    /// The last check has found a fault, so the Backup isn't ready until a check passes.
    has_failed: bool,
    /// Since when the files can't be read, although the store answers.
    unreadable_since: Option<Instant>,
}

pub fn key_in(files: &Files) -> Result<Keys, Problem> {
    let keys = Keys::parse(files.get(Mount::KEY_FILE).map_or(&[], Vec::as_slice));
    keys.map_err(|error| Problem::new(Reason::InvalidSecret, format!("the backup's own key is damaged: {error}")))
}

impl Scope<'_> {
    fn platform_store(&self) -> Result<Arc<PlatformStore>, Problem> {
        let message = "this platform has no backup store; use a volume or a bucket, or enable the chart's backupStore";
        self.slot.caches.backup_store.clone().ok_or(Problem::invalid("store.platform", message))
    }

    /// Runs `request` on behalf of this Backup's namespace, and arranges a retry if it fails.
    pub(super) async fn ask_store<T>(
        &mut self,
        path: &str,
        request: impl AsyncFnOnce(&PlatformStore, &Requester) -> Result<T, Problem>,
    ) -> ReconcileResult<T> {
        let store = self.platform_store()?;
        let key = self.read_secret().await?.remove(Mount::KEY_FILE);
        let requester = store.requester(self.backup, key).await?;
        let result = request(&store, &requester).await;
        let reason = result.as_ref().err().map(|problem| problem.reason);
        let is_denied = reason == Some(Reason::AccessDenied);
        self.report.details.required_grant = is_denied.then(|| store.required_grant(path, &requester));
        if reason.is_some_and(|reason| !reason.stalls()) {
            self.report.retry_every(RETRY_PERIOD);
        }
        Ok(result?)
    }

    /// Resolves `spec.existing`.
    pub(super) async fn find_in_platform_store(&mut self, location: Location) -> ReconcileResult<BackupInfo> {
        // A control plane that exists can be restored only from its own backups, and not from a namesake's.
        let own_path = format!("{}/{}", self.backup.namespace().unwrap_or_default(), self.backup.spec.control_plane);
        let record = self.peek_record().and_then(Result::ok).filter(|_| location.path == own_path);
        let cluster = record.and_then(|record| record.identity);
        let wanted = location.path.clone();
        let find = async move |store: &PlatformStore, requester: &Requester| {
            store.find(&wanted, requester, cluster.as_ref()).await
        };
        let path = self.ask_store(&location.path, find).await?;
        let contents = self.refresh_secret(&path).await?;
        let location = Location { path, ..location };
        let info =
            BackupInfo { location, fingerprint: None, cluster: contents.cluster(), index: contents.index, check: None };
        self.record_info(&info).await.map(|()| info)
    }

    /// Sets `status.stored`, once.
    pub(super) async fn report_stored(&mut self, path: &str) -> ReconcileResult<()> {
        if self.backup.spec.existing.is_some() && self.report.details.stored.is_none() {
            let directory = path.to_string();
            let describe =
                async move |store: &PlatformStore, requester: &Requester| store.describe(&directory, requester).await;
            self.report.details.stored = Some(self.ask_store(path, describe).await?);
        }
        Ok(())
    }

    /// Checks the files, and writes the Backup's Secret from them.
    async fn refresh_secret(&mut self, path: &str) -> ReconcileResult<Contents> {
        let directory = path.to_string();
        let read = async move |store: &PlatformStore, requester: &Requester| {
            Ok((store.open(&directory, requester).await?, store.read_contents(&directory).await?))
        };
        let (mut files, encrypted) = self.ask_store(path, read).await?;
        let contents = key_in(&files)?.open(&encrypted);
        let contents = contents.map_err(|error| Problem::new(Reason::DataLost, format!("{error:#}")))?;
        files.insert(CONTENTS_FILE.into(), encrypted);
        self.ensure_secret(files).await.map(|()| contents)
    }

    pub(super) async fn check_in_platform_store(
        &mut self,
        path: &str,
        last_check: &mut Option<LastCheck>,
    ) -> ReconcileResult<()> {
        let (store, now) = (self.platform_store()?, Timestamp::now());
        let files = self.read_secret().await?;
        let has_secret = files.contains_key(Mount::KEY_FILE) && files.contains_key(CONTENTS_FILE);
        let last_reason = self.report.last_reason("Ready");
        let last = last_check.get_or_insert(LastCheck {
            // A Backup that is new, or that Velero has restored without its status, is checked at once.
            next_at: if last_reason == Some("Ready") { later(now, self.check_offset()) } else { now },
            credentials: None,
            unreadable_since: None,
            has_failed: last_reason.is_some_and(|reason| !["Ready", "Working"].contains(&reason)),
        });
        let credentials = store.credentials_version();
        let has_new_credentials = match &last.credentials {
            Some(_) => last.credentials != credentials,
            None => !store.issued(path, &files),
        };
        if !has_secret || last.has_failed || has_new_credentials || last.next_at <= now || store.may_have_lost(path) {
            let refreshed = catch_problem(self.refresh_secret(path).await)?;
            let is_unreadable = refreshed.is_err() && store.is_reachable();
            last.unreadable_since = is_unreadable.then(|| last.unreadable_since.unwrap_or_else(Instant::now));
            let may_be_outage = last.unreadable_since.is_none_or(|since| since.elapsed() < TOLERATED_OUTAGE);
            match refreshed {
                Ok(_) => (last.next_at, last.has_failed) = (later(now, CHECK_INTERVAL), false),
                // An outage says nothing about the files. The ControlPlane reports it if it lasts.
                Err(Problem { reason, .. })
                    if (reason.is_outage() || reason == Reason::Working)
                        && has_secret
                        && !last.has_failed
                        && may_be_outage =>
                {
                    return Ok(());
                }
                Err(problem) => {
                    last.has_failed = true;
                    // If only this backup stays unreadable, that is no outage, and a recovery must choose another.
                    let reason =
                        if problem.reason.is_outage() && !may_be_outage { Reason::NotWorking } else { problem.reason };
                    return Err(Problem { reason, ..problem }.into());
                }
            }
        }
        last.credentials = credentials;
        self.report.requeue_at(last.next_at);
        Ok(())
    }
}
