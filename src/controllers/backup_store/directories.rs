//! Creates, opens and erases the directory of one backup in the platform's store.
//!
//! A tenant can name any path, in a Backup's spec or in its annotation. So every method here first checks that the
//! backup belongs to the tenant's namespace.

use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{Connection, PlatformStore, unavailable};
use crate::{
    api::{
        matryoshka::{Backup, StoredBackupState},
        names,
        problem::{Problem, Reason},
    },
    backup::{
        BACKUP_FILES, CONTENTS_FILE, INDEX_FILE, Index, Keys, Refused, SNAPSHOT_FILE,
        choice::{self, Candidate, MAX_CANDIDATES},
        protocol::{OWNER_FILE, SEALED_KEY_FILE},
    },
    render::backup::{
        grant_name,
        schedule::{RESTORE, SCHEDULE},
    },
    util::{files::Files, hash::short_hash},
};

/// How many namespaces a backup remembers having been given to.
const MAX_NAMESPACES: usize = 16;
/// How many backups one namespace may have, because every sweep lists them all.
const MAX_BACKUPS: usize = 20_000;
/// How many of the newest backups under one name `matryoshka undelete` brings back.
const MAX_RECOVERED: usize = 100;
const PARALLEL_READS: usize = 8;

/// The contents of [`OWNER_FILE`]. This is stored, so give new fields defaults and never rename a field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Owner {
    /// The UIDs of the namespaces that may read the backup, starting with the one that took it.
    namespaces: Vec<String>,
    /// Identifies the cluster that the backup came from.
    cluster: Option<String>,
    /// The backup was taken just before a restore or a move, so it may hold data that the user wanted to replace.
    precedes_restore: bool,
    /// A user asked for the backup.
    #[serde(default)]
    is_manual: bool,
    /// The SHA-256 of the backup's key file.
    key_hash: String,
    /// The fingerprint of the platform's key that encrypted [`SEALED_KEY_FILE`].
    sealed_with: Option<String>,
    /// The installation that last had a Backup for these files. No other installation removes them.
    pub installation: String,
    /// Since when no Backup has referred to these files.
    pub unused_since: Option<Timestamp>,
}

/// The namespace of a Backup that asks for a directory.
pub struct Requester {
    namespace: String,
    uid: String,
    /// The key in the Backup's Secret. Having it proves ownership, as after Velero has restored the namespace.
    key: Option<Vec<u8>>,
    /// The path in the Backup's `spec.existing`, which a grant is given for.
    requested_path: Option<String>,
}

impl Requester {
    /// A grant for `NAMESPACE/NAME` covers each backup there, and no other control plane's.
    fn grant_for(&self, path: &str) -> String {
        let requested = self.requested_path.as_deref().filter(|parent| path.starts_with(&format!("{parent}/")));
        grant_name(&self.uid, requested.unwrap_or(path))
    }
}

impl Owner {
    fn has_key(&self, key: &[u8]) -> bool {
        short_hash(key, 32) == self.key_hash
    }
}

fn namespace_of(path: &str) -> &str {
    path.split('/').next().unwrap_or_default()
}

fn check_directory(path: &str) -> Result<(), Problem> {
    let is_valid = path.split('/').count() == 3 && path.split('/').all(names::is_subdomain);
    is_valid.then_some(()).ok_or(Problem::invalid("the backup's path", "must be NAMESPACE/NAME/ID"))
}

fn files_lost(path: &str) -> Problem {
    Problem::new(Reason::DataLost, format!("the platform's store doesn't have the files of {path}"))
}

/// A full quota is no outage, so nobody should wait for the store to come back.
fn write_failed(error: anyhow::Error) -> Problem {
    match error.downcast_ref() {
        Some(Refused { status: StatusCode::INSUFFICIENT_STORAGE, .. }) => {
            Problem::new(Reason::QuotaExceeded, error.to_string())
        }
        _ => unavailable(error),
    }
}

impl Connection {
    async fn read(&self, path: &str, file: &str) -> Result<Option<Vec<u8>>, Problem> {
        self.client.read(&format!("{path}/{file}")).await.map_err(unavailable)
    }

    pub(super) async fn owner(&self, path: &str) -> Result<Option<Owner>, Problem> {
        check_directory(path)?;
        let damaged = |error| Problem::new(Reason::DataLost, format!("{path}/{OWNER_FILE} is damaged: {error}"));
        self.read(path, OWNER_FILE).await?.map(|file| serde_json::from_slice(&file).map_err(damaged)).transpose()
    }

    pub(super) async fn write_owner(&self, path: &str, owner: &Owner) -> Result<(), Problem> {
        let file = serde_json::to_vec_pretty(owner).map_err(unavailable)?;
        self.client.write(&format!("{path}/{OWNER_FILE}"), file).await.map_err(write_failed)
    }

    async fn seal_key(&self, path: &str, key: &[u8]) -> Result<(), Problem> {
        let sealed = self.keys.encrypt_bytes(key).map_err(unavailable)?;
        self.client.write(&format!("{path}/{SEALED_KEY_FILE}"), sealed).await.map_err(write_failed)
    }

    /// The owner's file goes last, so that a later sweep finds and finishes an erasure that was interrupted.
    pub(super) async fn erase(&self, path: &str) -> Result<(), Problem> {
        for file in BACKUP_FILES.into_iter().chain([SEALED_KEY_FILE, OWNER_FILE]) {
            self.client.delete(&format!("{path}/{file}")).await.map_err(unavailable)?;
        }
        Ok(())
    }

    async fn candidate(&self, path: String) -> Result<Option<Candidate>, Problem> {
        let index = self.read(&path, INDEX_FILE).await?.and_then(|file| Index::parse(&file).ok());
        let owner = self.owner(&path).await?.filter(|owner| !owner.precedes_restore);
        Ok(owner.zip(index).map(|(owner, index)| Candidate { path, cluster: owner.cluster, index }))
    }
}

impl PlatformStore {
    pub async fn requester(&self, backup: &Backup, key: Option<Vec<u8>>) -> Result<Requester, Problem> {
        let namespace = backup.namespace().unwrap_or_default();
        let requested_path = backup.spec.existing.as_ref().map(|stored| stored.path.trim_matches('/').into());
        let failed = |error| Problem::new(Reason::RequestFailed, format!("couldn't read the namespace: {error}"));
        Ok(Requester {
            uid: self.runtime.namespace_uid(&namespace).await.map_err(failed)?,
            namespace,
            key,
            requested_path,
        })
    }

    /// Returns the ConfigMap, as `NAMESPACE/NAME`, that lets the requester read the backups at `path`.
    pub fn required_grant(&self, path: &str, requester: &Requester) -> String {
        format!("{}/{}", self.settings.namespace, requester.grant_for(path))
    }

    /// Only someone who may write to the store's own namespace can create a grant.
    async fn check_grant(&self, path: &str, requester: &Requester) -> Result<(), Problem> {
        let (name, store) = (requester.grant_for(path), &self.settings);
        let grant = self.runtime.beside_store::<ConfigMap>(store).get_metadata_opt(&name).await;
        let failed = |error| Problem::new(Reason::RequestFailed, format!("couldn't read ConfigMap {name:?}: {error}"));
        let holder = if namespace_of(path) == requester.namespace {
            "an earlier namespace of this name"
        } else {
            "another namespace"
        };
        let message = format!(
            "{path} belongs to {holder}. The platform's administrator can give access with `matryoshka undelete`, or \
             with: kubectl create configmap {name} -n {}",
            store.namespace
        );
        grant.map_err(failed)?.map(drop).ok_or(Problem::new(Reason::AccessDenied, message))
    }

    /// Creates the directory and the key of a new backup, unless they exist. Returns the files that its job needs.
    /// `cause` is why the operator takes the backup, and None if a user asked for it.
    pub async fn create(
        &self,
        path: &str,
        requester: &Requester,
        cluster: Option<String>,
        cause: Option<String>,
    ) -> Result<Files, Problem> {
        let connection = self.connection()?;
        if connection.owner(path).await?.is_some() {
            return self.open(path, requester).await;
        }
        if connection.client.list(&requester.namespace).await.map_err(unavailable)?.len() >= MAX_BACKUPS {
            let message =
                format!("this namespace has {MAX_BACKUPS} backups in the platform's store, which is the limit");
            return Err(Problem::new(Reason::QuotaExceeded, message));
        }
        let key = Keys::generate_file().into_bytes();
        connection.seal_key(path, &key).await?;
        let owner = Owner {
            namespaces: vec![requester.uid.clone()],
            cluster,
            precedes_restore: cause.as_deref() == Some(RESTORE),
            is_manual: cause.is_none(),
            key_hash: short_hash(&key, 32),
            sealed_with: connection.keys.fingerprints().next(),
            installation: connection.installation.clone(),
            unused_since: None,
        };
        connection.write_owner(path, &owner).await.map(|()| connection.job_files(path, key))
    }

    /// Marks the backup as in use, and returns the files that a job needs to read it.
    pub async fn open(&self, path: &str, requester: &Requester) -> Result<Files, Problem> {
        let connection = self.connection()?;
        let stored = connection.owner(path).await?.ok_or_else(|| files_lost(path))?;
        let held_key = requester.key.clone().filter(|key| stored.has_key(key));
        let mut owner = Owner { installation: connection.installation.clone(), unused_since: None, ..stored.clone() };
        if !owner.namespaces.contains(&requester.uid) {
            if held_key.is_none() {
                self.check_grant(path, requester).await?;
            }
            owner.namespaces.truncate(MAX_NAMESPACES - 1);
            owner.namespaces.push(requester.uid.clone());
        }
        let key = match held_key {
            Some(key) => key,
            None => self.unseal_key(&connection, path).await?,
        };
        // So the platform's key can be replaced, and a lost one costs no backup whose Backup still exists.
        owner.sealed_with = connection.keys.fingerprints().next();
        if owner.sealed_with != stored.sealed_with {
            connection.seal_key(path, &key).await?;
        }
        if owner != stored {
            connection.write_owner(path, &owner).await?;
        }
        Ok(connection.job_files(path, key))
    }

    async fn unseal_key(&self, connection: &Connection, path: &str) -> Result<Vec<u8>, Problem> {
        let sealed = connection.read(path, SEALED_KEY_FILE).await?.ok_or_else(|| files_lost(path))?;
        connection.keys.decrypt_bytes(&sealed).map_err(|_| {
            let message = format!(
                "{path} needs another key than the platform has now. The platform's administrator can add the earlier \
                 key to Secret {:?} in {:?}",
                self.settings.key_secret(),
                self.settings.namespace
            );
            Problem::new(Reason::KeyMissing, message)
        })
    }

    /// Returns the encrypted contents file of a backup that [`Self::open`] has opened, if all its files are there.
    pub async fn read_contents(&self, path: &str) -> Result<Vec<u8>, Problem> {
        let connection = self.connection()?;
        let index = connection.read(path, INDEX_FILE).await?.ok_or_else(|| files_lost(path))?;
        let index = Index::parse(&index).map_err(|error| Problem::new(Reason::DataLost, format!("{error:#}")))?;
        let size = connection.client.size(&format!("{path}/{SNAPSHOT_FILE}")).await.map_err(unavailable)?;
        let contents = connection.read(path, CONTENTS_FILE).await?;
        contents.filter(|_| size == Some(index.size)).ok_or_else(|| files_lost(path))
    }

    /// Resolves `NAMESPACE/NAME` to the newest backup there. If `cluster` is given, only that cluster's backups count.
    /// Those that were taken just before a restore never do.
    pub async fn find(&self, path: &str, requester: &Requester, cluster: Option<&String>) -> Result<String, Problem> {
        // A tenant mustn't even learn which control planes another namespace has had.
        if namespace_of(path) != requester.namespace {
            self.check_grant(path, requester).await?;
        }
        if check_directory(path).is_ok() {
            return Ok(path.into());
        }
        let connection = self.connection()?;
        let directories = connection.client.list(path).await.map_err(unavailable)?;
        let newest_first = directories.into_iter().rev().filter(|directory| directory.is_complete);
        let paths: Vec<String> = newest_first.take(MAX_CANDIDATES).map(|directory| directory.path).collect();
        let reads = stream::iter(paths).map(|path| connection.candidate(path));
        let candidates: Vec<Option<Candidate>> = reads.buffer_unordered(PARALLEL_READS).try_collect().await?;
        let is_wanted = |backup: &Candidate| cluster.is_none() || backup.cluster.as_ref() == cluster;
        let newest = choice::newest(candidates.into_iter().flatten().filter(is_wanted));
        let none = format!(
            "the platform's store has no good backup at {path}. Either none was taken, or its Backup was deleted over {:#} ago",
            self.settings.keep_deleted
        );
        newest.map_err(|choices| Problem::new(Reason::Conflict, choices))?.ok_or(Problem::new(Reason::NoBackup, none))
    }

    /// Describes a backup that [`Self::open`] has opened.
    pub async fn describe(&self, path: &str, requester: &Requester) -> Result<StoredBackupState, Problem> {
        let connection = self.connection()?;
        let own = connection.owner(path).await?.ok_or_else(|| files_lost(path))?;
        let cause = (!own.is_manual).then(|| if own.precedes_restore { RESTORE } else { SCHEDULE }.into());
        let mut state = StoredBackupState { cause, from_earlier_namespace: Vec::new() };
        // Access to one backup of another namespace mustn't reveal the rest.
        let parent = path.rsplit_once('/').filter(|_| namespace_of(path) == requester.namespace);
        let Some((parent, _)) = parent else { return Ok(state) };
        let newest_first = connection.client.list(parent).await.map_err(unavailable)?.into_iter().rev();
        let complete = newest_first.filter(|directory| directory.is_complete).take(MAX_RECOVERED);
        let paths: Vec<String> = complete.map(|directory| directory.path).collect();
        let connection = &connection;
        // Damage to another backup mustn't keep this one from being restored.
        let read_owner = |path: String| async move { Some((connection.owner(&path).await.ok()??, path)) };
        let owners: Vec<_> = stream::iter(paths).map(read_owner).buffered(PARALLEL_READS).collect().await;
        for (owner, path) in owners.into_iter().flatten() {
            let is_of_earlier_namespace = !owner.namespaces.contains(&requester.uid);
            if is_of_earlier_namespace && owner.cluster == own.cluster {
                state.from_earlier_namespace.push(path);
            }
        }
        Ok(state)
    }

    /// Erases a backup, if it is one of the requester's own.
    pub async fn erase(&self, path: &str, requester: &Requester) -> Result<(), Problem> {
        let connection = self.connection()?;
        let is_own =
            |owner: Owner| namespace_of(path) == requester.namespace && owner.namespaces.contains(&requester.uid);
        if connection.owner(path).await?.is_some_and(is_own) { connection.erase(path).await } else { Ok(()) }
    }
}
