//! Backups, as the controllers that schedule them and restore from them see them.

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};

use super::Conditions;
use crate::{
    api::problem::{Problem, Reason},
    backup::{Contents, Index, Keys, Location, Mount},
    lifecycle::Record,
    render::backup::{BackupInfo, contents_secret, schedule::CAUSE_LABEL},
    runtime::{Ownership, ReconcileContext, ReconcileError, ReconcileResult, Summary},
    util::files::secret_files,
};

pub struct BackupSummary {
    pub ownership: Ownership,
    pub name: String,
    control_plane: String,
    /// None if a person made it.
    pub cause: Option<String>,
    pub created: Timestamp,
    is_existing: bool,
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
            info: BackupInfo::of(object.annotations()).ok().flatten(),
            ready: Conditions::of(&object).outcome("Ready"),
            last_failure: object.data["status"]["lastFailure"].as_str().map(String::from),
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.control_plane)
    }
}

impl BackupSummary {
    /// A name isn't enough, as a new cluster may have that of one that was purged.
    pub fn is_of(&self, record: &Record) -> bool {
        self.info.as_ref().is_some_and(|note| note.cluster.is_some() && note.cluster == record.identity)
    }

    /// Whether it ever was good.
    pub fn is_finished(&self) -> bool {
        self.info.as_ref().is_some_and(|note| note.index.is_some())
    }

    pub fn is_saving(&self) -> bool {
        !self.is_finished() && !self.is_existing
    }

    pub fn good(&self) -> Result<(&Location, &Index), Problem> {
        let named = |problem: &Problem| Problem::new(problem.reason, format!("Backup {:?}: {problem}", self.name));
        self.ready.as_ref().map_err(named)?;
        let note = self.info.as_ref().filter(|_| !self.ownership.is_terminating);
        let good = note.and_then(|note| Some((&note.location, note.index.as_ref()?)));
        good.ok_or_else(|| named(&Problem::new(Reason::Deleting, "it is being deleted")))
    }

    /// Its keys and its spec.
    pub async fn contents(&self, ctx: &mut ReconcileContext) -> ReconcileResult<Contents> {
        self.good()?;
        self.read_contents(ctx).await
    }

    /// Also of one that is being deleted, which waits for the restore that reads it.
    pub async fn read_contents(&self, ctx: &mut ReconcileContext) -> ReconcileResult<Contents> {
        let keys = keys(&self.info.as_ref().ok_or(ReconcileError::Conflict)?.location, ctx).await?;
        let mut files =
            ctx.secret(&contents_secret(&self.name)).await?.map(secret_files).ok_or(ReconcileError::Conflict)?;
        let opened = keys.open(&files.remove(Mount::CONTENTS_FILE).unwrap_or_default());
        Ok(opened.map_err(|error| Problem::new(Reason::InvalidSecret, format!("Backup {:?}: {error:#}", self.name)))?)
    }
}

pub async fn keys(location: &Location, ctx: &mut ReconcileContext) -> ReconcileResult<Keys> {
    let (source, key) = location.key()?;
    let inputs = ctx.files([source.clone()].into()).await?;
    let keys = Keys::parse(inputs.file(&source, key, "keySecret")?);
    Ok(keys.map_err(|error| Problem::new(Reason::InvalidSecret, format!("keySecret: {source}: {error}")))?)
}
