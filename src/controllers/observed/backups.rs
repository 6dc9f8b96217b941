//! The cached summary of a Backup, for the controllers that schedule backups and restore from them.

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};

use super::Conditions;
use crate::{
    api::problem::{Problem, Reason},
    backup::{Contents, Index, Keys, Location, Mount},
    lifecycle::Record,
    render::backup::{BackupInfo, contents_secret, schedule::CAUSE_LABEL},
    runtime::{Ownership, ReconcileContext, ReconcileResult, Summary},
    util::files::secret_files,
};

pub struct BackupSummary {
    pub ownership: Ownership,
    pub name: String,
    pub control_plane: String,
    /// Why the operator created the Backup. None if a user created it.
    pub cause: Option<String>,
    pub created: Timestamp,
    pub is_existing: bool,
    pub is_retained: bool,
    pub finalizers: Box<[String]>,
    pub resource_version: Option<String>,
    pub info: Option<BackupInfo>,
    ready: Result<String, Problem>,
    pub last_failure: Option<String>,
}

impl Summary for BackupSummary {
    fn new(object: DynamicObject) -> Self {
        Self {
            ownership: Ownership::new(&object.metadata),
            name: object.name_any(),
            control_plane: object.data["spec"]["controlPlane"].as_str().unwrap_or_default().into(),
            cause: object.labels().get(CAUSE_LABEL).cloned(),
            created: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            is_existing: object.data["spec"]["existing"].is_object(),
            is_retained: object.data["spec"]["deletionPolicy"] == "Retain",
            finalizers: object.finalizers().into(),
            resource_version: object.resource_version(),
            info: BackupInfo::from_annotations(object.annotations()).ok().flatten(),
            ready: Conditions::of(&object).outcome("Ready"),
            last_failure: object.data["status"]["lastFailure"].as_str().map(String::from),
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.control_plane)
    }
}

impl BackupSummary {
    /// Compares cluster identities, because a new control plane may have the name of one that was purged.
    pub fn belongs_to(&self, record: &Record) -> bool {
        self.info.as_ref().is_some_and(|info| info.cluster.is_some() && info.cluster == record.identity)
    }

    /// Whether the backup has been saved and verified, even if its key or its volume has been lost since.
    pub fn is_finished(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.index.is_some())
    }

    pub fn has_lost_files(&self) -> bool {
        self.ready.as_ref().is_err_and(|problem| problem.reason == Reason::DataLost)
    }

    pub fn platform_location(&self) -> Option<&Location> {
        self.info.as_ref().map(|info| &info.location).filter(|location| location.is_in_platform_store())
    }

    pub fn is_saving(&self) -> bool {
        !self.is_finished() && !self.is_existing
    }

    /// Returns when the Backup was taken, if it can be restored now.
    pub fn taken_at(&self) -> Option<Timestamp> {
        self.good().ok().map(|(_, index)| index.taken_at)
    }

    /// Returns the location and the index if the Backup can be restored now, and otherwise why it can't.
    pub fn good(&self) -> Result<(&Location, &Index), Problem> {
        let with_name = |problem: &Problem| Problem::new(problem.reason, format!("Backup {:?}: {problem}", self.name));
        self.ready.as_ref().map_err(with_name)?;
        let info = if self.ownership.is_terminating { None } else { self.info.as_ref() };
        let good = info.and_then(|info| Some((&info.location, info.index.as_ref()?)));
        good.ok_or_else(|| with_name(&Problem::new(Reason::Deleting, "deletion is in progress")))
    }

    /// Returns the root keys and the spec that a ready Backup holds.
    pub async fn contents(&self, ctx: &mut ReconcileContext) -> ReconcileResult<Contents> {
        self.good()?;
        self.read_contents(ctx).await
    }

    /// Also reads a Backup that is being deleted, because its finalizer waits for the restore that uses it.
    pub async fn read_contents(&self, ctx: &mut ReconcileContext) -> ReconcileResult<Contents> {
        let waiting = |kind, name| Problem::new(Reason::RollingOut, format!("waiting for {kind} {name:?}"));
        let info = self.info.as_ref().ok_or_else(|| waiting("Backup", &self.name))?;
        let keys = read_keys(&info.location, ctx).await?;
        let secret = contents_secret(&self.name);
        let mut files = ctx.secret(&secret).await?.map(secret_files).ok_or_else(|| waiting("Secret", &secret))?;
        let decrypted = keys.open(&files.remove(Mount::CONTENTS_FILE).unwrap_or_default());
        Ok(decrypted
            .map_err(|error| Problem::new(Reason::InvalidSecret, format!("Backup {:?}: {error:#}", self.name)))?)
    }
}

pub async fn read_keys(location: &Location, ctx: &mut ReconcileContext) -> ReconcileResult<Keys> {
    let (source, key) = location.key()?;
    let inputs = ctx.files([source.clone()].into()).await?;
    let keys = Keys::parse(inputs.file(&source, key, "keySecret")?);
    Ok(keys.map_err(|error| Problem::new(Reason::InvalidSecret, format!("keySecret: {source}: {error}")))?)
}
