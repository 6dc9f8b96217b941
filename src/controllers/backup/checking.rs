//! Checks that a finished backup can still be restored, and reads backups from a tenant's volume or bucket.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;

use super::{LastCheck, Scope};
use crate::{
    api::{
        matryoshka::BackupState,
        names,
        problem::{Problem, Reason},
    },
    backup::{CONTENTS_FILE, FETCH_PORT, Fetched, Job, Location, Task},
    controllers::{jobs::JobState, observed::backups::read_keys},
    render::backup::{BackupInfo, FileCheck, JobRequirements},
    runtime::{ReconcileResult, catch_problem},
    util::{
        hash::sha256,
        time::{later, whole_second},
    },
};

pub(super) const CHECK_INTERVAL: SignedDuration = SignedDuration::from_hours(24);
/// How long a daily check may wait for its pod before it is put off until the next day.
const CHECK_TIMEOUT: SignedDuration = SignedDuration::from_mins(15);

impl FileCheck {
    pub(super) fn passed_now(claim: Option<String>) -> Self {
        Self { at: whole_second(Timestamp::now()), claim, is_missing: false }
    }
}

impl Scope<'_> {
    /// Fills in the status, and checks that the files, the key and the Secret that a restore needs still exist.
    pub(super) async fn check_restorable(
        &mut self,
        info: BackupInfo,
        last_check: &mut Option<LastCheck>,
    ) -> ReconcileResult<String> {
        let no_index = || Problem::new(Reason::RequestFailed, "the stored backup lacks its metadata; choose another");
        let index = info.index.clone().ok_or_else(no_index)?;
        self.report.details = BackupState {
            location: Some(info.location.url()),
            taken_at: Some(Time(index.taken_at)),
            kubernetes_version: Some(index.kubernetes_version.clone()),
            revision: Some(index.revision),
            size: index.size.try_into().ok(),
            control_plane_spec: self.report.details.control_plane_spec.take(),
            stored: self.report.details.stored.take(),
            ..Default::default()
        };
        if info.location.is_in_platform_store() {
            self.check_in_platform_store(&info.location.path, last_check).await?;
            self.report_stored(&info.location.path).await?;
            self.slot.clear(self.ctx).await?;
        } else {
            self.check_key(&info).await?;
            self.check_files(info.clone(), index.size).await?;
        }
        if self.report.details.control_plane_spec.is_none() {
            let keys = read_keys(&info.location, self.ctx).await?;
            let contents = keys.open(&self.read_secret().await?.remove(CONTENTS_FILE).unwrap_or_default());
            self.report.details.control_plane_spec = contents.ok().map(|contents| contents.spec);
        }
        Ok(format!("The backup was verified by restoring its {} keys into a temporary etcd", index.keys))
    }

    async fn check_key(&mut self, info: &BackupInfo) -> ReconcileResult<()> {
        let keys = read_keys(&info.location, self.ctx).await?;
        if info.fingerprint.as_ref().is_none_or(|wanted| keys.fingerprints().any(|found| found == *wanted)) {
            return Ok(());
        }
        let message = format!(
            "keySecret: Secret {:?} no longer has the key that encrypted this backup; add that key again",
            info.location.key_secret.name
        );
        Err(Problem::new(Reason::KeyMissing, message).into())
    }

    /// Returns a part of [`CHECK_INTERVAL`] that differs between Backups, so that their checks don't all start at once.
    pub(super) fn check_offset(&self) -> SignedDuration {
        let [first, second, ..] = sha256(self.backup.uid().unwrap_or_default().as_bytes());
        CHECK_INTERVAL / i32::from(u16::MAX) * i32::from(u16::from_be_bytes([first, second]))
    }

    /// Runs a job that looks for the files, once a day and whenever the volume claim has been replaced.
    async fn check_files(&mut self, mut info: BackupInfo, size: u64) -> ReconcileResult<()> {
        let (location, now) = (info.location.clone(), Timestamp::now());
        let claim = self.check_volume(&location).await?;
        // An earlier release recorded no check.
        let first = FileCheck { at: whole_second(now - self.check_offset()), ..FileCheck::passed_now(claim.clone()) };
        let mut check = info.check.clone().unwrap_or(first);
        let is_new_claim = check.claim != claim;
        // A check that has missed its time is left out, so that the checks stay spread over the day after an outage.
        let missed_days = (now.duration_since(check.at) - CHECK_TIMEOUT).as_secs() / CHECK_INTERVAL.as_secs();
        check.at = later(check.at, SignedDuration::from_secs(missed_days * CHECK_INTERVAL.as_secs()));
        let due = later(check.at, CHECK_INTERVAL);
        let has_secret = self.read_secret().await?.contains_key(CONTENTS_FILE);
        let mut is_checking = false;
        if has_secret && (is_new_claim || due <= now) {
            let job = JobRequirements::new(Job { task: Task::Find(size), location: Some(location.clone()) })?;
            let job = job.for_request(&format!("{} {claim:?}", check.at));
            match catch_problem(self.run_job(job).await)? {
                Ok(JobState::Done(found)) => {
                    check = FileCheck { is_missing: found != true, ..FileCheck::passed_now(claim) }
                }
                // A new claim may be empty, so the backup doesn't count until it has been found there.
                Err(problem) if is_new_claim => return Err(problem.into()),
                // A check that can't run says nothing about the files. The next backup will report the same fault.
                Err(problem) if problem.reason == Reason::JobFailed => check.at = due,
                _ => is_checking = true,
            }
        }
        self.report.requeue_at(if is_checking { later(due, CHECK_TIMEOUT) } else { later(check.at, CHECK_INTERVAL) });
        let is_missing = check.is_missing;
        info.check = Some(check);
        self.record_info(&info).await?;
        // This Secret is only a copy of a file in the store, so it can be fetched again.
        if !has_secret {
            self.fetch(location.clone(), info.fingerprint).await?;
        }
        if !is_checking {
            self.slot.clear(self.ctx).await?;
        }
        let message = format!("the files of {} are gone; delete this Backup", location.url());
        if is_missing && has_secret { Err(Problem::new(Reason::DataLost, message).into()) } else { Ok(()) }
    }

    /// Returns the UID of the backup's volume claim, if the backup is on a volume.
    pub(super) async fn check_volume(&mut self, location: &Location) -> ReconcileResult<Option<String>> {
        let Some(name) = location.claim_name() else { return Ok(None) };
        names::check_object_name("store.volume.claimName", name)?;
        // The result is unused: the call makes a change to one of these claims trigger a reconcile.
        self.ctx.group(&self.slot.caches.claims, &names::app_label("Backups", &self.backup.spec.control_plane));
        match self.ctx.get(&self.slot.caches.claims, name).await? {
            Some(claim) if !claim.is_lost && !claim.is_terminating => Ok(Some(claim.uid.clone())),
            _ => Err(Problem::new(Reason::DataLost, format!("the backup's volume claim {name:?} is gone")).into()),
        }
    }

    /// Reads a backup's index and encrypted contents from a volume or a bucket, through a job pod.
    pub(super) async fn fetch(
        &mut self,
        location: Location,
        fingerprint: Option<String>,
    ) -> ReconcileResult<BackupInfo> {
        let keys = read_keys(&location, self.ctx).await?;
        let claim = self.check_volume(&location).await?;
        let JobState::Serving(address) =
            self.run_job(JobRequirements::new(Job { task: Task::Fetch, location: Some(location.clone()) })?).await?
        else {
            return Err(Problem::new(Reason::RequestFailed, "the job's pod exited before the backup was read").into());
        };
        self.ctx.release_concurrency_permit();
        let failed = |error: anyhow::Error| {
            let message = format!("couldn't read from the job's pod on port {FETCH_PORT}: {error:#}");
            Problem::new(Reason::RequestFailed, message)
        };
        let fetched = Fetched::from_job(address, &keys).await.map_err(failed)?;
        let contents = keys.open(&fetched.contents.0).map_err(failed)?;
        self.ensure_secret([(CONTENTS_FILE.into(), fetched.contents.0)].into()).await?;
        let info = BackupInfo {
            location: Location { path: fetched.path, ..location },
            fingerprint,
            cluster: contents.cluster(),
            index: contents.index,
            check: Some(FileCheck::passed_now(claim)),
        };
        self.record_info(&info).await.map(|()| info)
    }
}
