//! Passes the contents of Secrets and ConfigMaps to the rendering code, which does no I/O. A plan (a validated spec)
//! lists the [`Source`]s that it needs, and the caller reads them into [`Inputs`].

use std::{collections::BTreeMap, fmt};

use crate::api::{
    names,
    problem::{Problem, Reason},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SourceKind {
    Secret,
    ConfigMap,
}

/// An object in the resource's own namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub kind: SourceKind,
    name: String,
}

impl Source {
    pub fn new(kind: SourceKind, name: &str, field: &str) -> Result<Self, Problem> {
        names::check_object_name(field, name)?;
        Ok(Self { kind, name: name.into() })
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?} {:?}", self.kind, self.name)
    }
}

/// The contents of the sources that a plan asked for. A source that doesn't exist is absent. `File` is the value of one
/// key: its bytes, or only their digest.
pub struct Inputs<File>(pub BTreeMap<Source, BTreeMap<String, File>>);

impl<File> Inputs<File> {
    pub fn all(&self, source: &Source, field: &str) -> Result<&BTreeMap<String, File>, Problem> {
        let reason = match source.kind {
            SourceKind::Secret => Reason::SecretMissing,
            SourceKind::ConfigMap => Reason::ConfigMapMissing,
        };
        let missing = || Problem::new(reason, format!("{field}: {source} doesn't exist; create it or name another"));
        self.0.get(source).ok_or_else(missing)
    }

    pub fn file(&self, source: &Source, key: &str, field: &str) -> Result<&File, Problem> {
        let files = self.all(source, field)?;
        files.get(key).ok_or_else(|| {
            let present: Vec<&String> = files.keys().take(10).collect();
            Problem::new(Reason::KeyMissing, format!("{field}: {source} has no key {key:?}; it has {present:?}"))
        })
    }
}
