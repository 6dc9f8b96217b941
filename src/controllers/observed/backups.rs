//! Backups, as the controllers that schedule them and restore from them see them.

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject};

use super::Conditions;
use crate::{
    api::problem::{Problem, Reason},
    backup::{Contents, Index, Keys, Location, Mount},
    render::{
        backup::{Note, contents_secret, schedule::CAUSE_LABEL},
        control_plane::Record,
        inputs::secret_files,
    },
    runtime::{Claim, Halt, Pass, Summary},
};

pub struct Kept {
    pub claim: Claim,
    pub name: String,
    control_plane: String,
    /// None if a person made it.
    pub cause: Option<String>,
    pub created: Timestamp,
    is_existing: bool,
    pub note: Option<Note>,
    ready: Result<String, Problem>,
    pub last_failure: Option<String>,
}

impl Summary for Kept {
    fn new(object: DynamicObject) -> Self {
        Self {
            claim: Claim::new(&object.metadata),
            name: object.name_any(),
            control_plane: object.data["spec"]["controlPlane"].as_str().unwrap_or_default().into(),
            cause: object.labels().get(CAUSE_LABEL).cloned(),
            created: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            is_existing: object.data["spec"]["existing"].is_object(),
            note: Note::of(object.annotations()).ok().flatten(),
            ready: Conditions::of(&object).outcome("Ready"),
            last_failure: object.data["status"]["lastFailure"].as_str().map(String::from),
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.control_plane)
    }
}

impl Kept {
    /// A name isn't enough, as a new cluster may have that of one that was purged.
    pub fn is_of(&self, record: &Record) -> bool {
        self.note.as_ref().is_some_and(|note| note.cluster.is_some() && note.cluster == record.identity)
    }

    /// Whether it ever was good.
    pub fn is_finished(&self) -> bool {
        self.note.as_ref().is_some_and(|note| note.index.is_some())
    }

    pub fn is_saving(&self) -> bool {
        !self.is_finished() && !self.is_existing
    }

    pub fn good(&self) -> Result<(&Location, &Index), Problem> {
        let named = |problem: &Problem| Problem::new(problem.reason, format!("Backup {:?}: {problem}", self.name));
        self.ready.as_ref().map_err(named)?;
        let note = self.note.as_ref().filter(|_| !self.claim.is_terminating);
        let good = note.and_then(|note| Some((&note.location, note.index.as_ref()?)));
        good.ok_or_else(|| named(&Problem::new(Reason::Deleting, "it is being deleted")))
    }

    /// Its keys and its spec.
    pub async fn contents(&self, pass: &mut Pass) -> Result<Contents, Halt> {
        self.good()?;
        self.sealed_contents(pass).await
    }

    /// Also of one that is being deleted, which waits for the restore that reads it.
    pub async fn sealed_contents(&self, pass: &mut Pass) -> Result<Contents, Halt> {
        let keys = keys(&self.note.as_ref().ok_or(Halt::Outdated)?.location, pass).await?;
        let mut files = pass.secret(&contents_secret(&self.name)).await?.map(secret_files).ok_or(Halt::Outdated)?;
        let opened = keys.open(&files.remove(Mount::CONTENTS_FILE).unwrap_or_default());
        Ok(opened.map_err(|error| Problem::new(Reason::InvalidSecret, format!("Backup {:?}: {error:#}", self.name)))?)
    }
}

pub async fn keys(location: &Location, pass: &mut Pass) -> Result<Keys, Halt> {
    let (source, key) = location.key()?;
    let inputs = pass.files([source.clone()].into()).await?;
    let keys = Keys::parse(inputs.file(&source, key, "keySecret")?);
    Ok(keys.map_err(|error| Problem::new(Reason::InvalidSecret, format!("keySecret: {source}: {error}")))?)
}
