//! A job is a pod that does one backup task for the operator. This module defines the tasks, runs them in the pod, and
//! returns the result in the pod's termination message.

use std::{fs, net::SocketAddr, path::PathBuf};

use anyhow::{Context, anyhow};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::{Host, Url};

use super::{Index, Keys, dump, fetch, format::CONTENTS_FILE, save, seed, store::Store};
use crate::{
    api::matryoshka::{BackupStore, SecretSelector},
    etcd::Connection,
    pki::ClientIdentity,
    util::errors::describe,
};

/// This is enough for a node's restart, or for the store's move to another node.
const TRANSIENT_RETRY_PERIOD: SignedDuration = SignedDuration::from_mins(10);

/// Where a backup's files are, and which key decrypts them. This is stored in an annotation on each Backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Location {
    pub store: BackupStore,
    pub key_secret: SecretSelector,
    /// The path below the store's root.
    pub path: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub task: Task,
    pub location: Option<Location>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    /// Takes a backup, and returns [`Saved`].
    Save(Save),
    /// Serves the backup until stopped. Its keys and spec are too long for a termination message, and the pod may not
    /// write a Secret.
    Fetch,
    /// Returns whether the backup's files still exist, and the snapshot still has this size.
    Find(u64),
    /// Reads a whole backup to verify it, and keeps nothing.
    Check,
    /// Deletes a backup's files.
    #[serde(rename = "forget")]
    Delete,
    /// Returns the revision on a stopped member's volume, or null.
    Inspect,
    /// Rebuilds a member's volume from the backup, or from the volume's own data if there is no location.
    Seed(Seed),
    /// Loads a backup into a shared etcd, and returns that etcd's revision.
    Load(Load),
}

impl Task {
    /// Returns the address of another job to read the backup from, in place of its volume.
    pub fn server(&self) -> Option<SocketAddr> {
        if let Self::Seed(seed) = self { seed.server } else { None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Save {
    /// etcd's client URLs. The first that answers is used.
    pub servers: Vec<String>,
    /// If set, the job dumps the keys with this prefix instead of taking a snapshot.
    pub prefix: Option<String>,
    /// The keys are in a shared etcd, where a marker key shows that they are complete.
    pub is_shared: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Load {
    pub servers: Vec<String>,
    pub prefix: String,
    /// The data is for a copy of the control plane, so what ties it to the source's nodes and addresses is removed.
    pub is_clone: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Seed {
    /// Identifies the request, so that a repeated job doesn't rebuild the volume twice.
    pub token: String,
    pub member: String,
    pub peer_url: String,
    /// As in [`Load`].
    pub is_clone: bool,
    /// The address of the [`Task::Fetch`] job that serves the backup, if the backup is on a volume.
    pub server: Option<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    pub index: Index,
    /// This excludes the time taken to verify the backup.
    pub seconds_to_save: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub message: String,
    /// The job was interrupted at an unknown point, so it must run again.
    pub is_unfinished: bool,
    /// The error may pass by itself, as when the store doesn't answer, and the job has changed nothing.
    #[serde(default)]
    pub is_transient: bool,
}

impl Failure {
    /// Returns whether work that began at `since` should run the job again. A transient error is waited out only for
    /// a while, because the control plane may be stopped meanwhile, and its old data is intact.
    pub fn needs_retry(&self, since: Timestamp) -> bool {
        self.is_unfinished || (self.is_transient && Timestamp::now().duration_since(since) < TRANSIENT_RETRY_PERIOD)
    }
}

pub type JobResult = Result<Value, Failure>;

/// The directories that a pod may be given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mount {
    Key,
    /// What a job needs to use a bucket or the platform's store.
    Credentials,
    /// The CA certificate of the S3 server.
    Authority,
    Store,
    /// The certificate and the token of the platform's store.
    Serving,
    EtcdAuthority,
    EtcdClient,
    Contents,
    Member,
    Scratch,
}

impl Mount {
    pub const KEY_FILE: &str = "key";
    pub const AUTHORITY_FILE: &str = "ca.crt";
    pub const CONTENTS_FILE: &str = CONTENTS_FILE;
    pub const CLIENT_FILES: [&str; 2] = ["tls.crt", "tls.key"];
    pub const CREDENTIAL_FILES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
    pub const SESSION_TOKEN_FILE: &str = "AWS_SESSION_TOKEN";

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Mounts {
    /// The directory that holds the pod's volumes.
    #[arg(long = "mounts", default_value = "/srv/kubernetes")]
    pub(super) root: PathBuf,
}

impl Mounts {
    pub(super) fn directory(&self, mount: Mount) -> PathBuf {
        self.root.join(mount.name())
    }

    pub(super) fn read(&self, mount: Mount, file: &str) -> anyhow::Result<Vec<u8>> {
        let path = self.directory(mount).join(file);
        fs::read(&path).with_context(|| format!("couldn't read {}", path.display()))
    }

    /// Reads a file that holds one word, without the whitespace around it.
    pub(super) fn text(&self, mount: Mount, file: &str) -> anyhow::Result<String> {
        Ok(String::from_utf8_lossy(&self.read(mount, file)?).trim().into())
    }
}

#[derive(clap::Args)]
pub struct JobEnvironment {
    #[command(flatten)]
    pub(super) mounts: Mounts,
    /// The directory that holds etcd and etcdutl.
    #[arg(long, default_value = "/usr/local/bin")]
    pub(super) programs: PathBuf,
    /// The file to which the result is written.
    #[arg(long = "last-words", default_value = "/dev/termination-log")]
    termination_log: PathBuf,
}

/// Marks an error after which the job must be retried, and never abandoned.
#[derive(Debug, thiserror::Error)]
#[error("couldn't finish replacing the data in etcd")]
pub(super) struct Unfinished;

/// Marks an error that says nothing about the backup, because a server didn't answer or a process was killed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) struct Transient(pub anyhow::Error);

impl JobEnvironment {
    pub(super) fn directory(&self, mount: Mount) -> PathBuf {
        self.mounts.directory(mount)
    }

    pub(super) fn keys(&self) -> anyhow::Result<Keys> {
        Keys::parse(&self.mounts.read(Mount::Key, Mount::KEY_FILE)?).context("the backup's key file")
    }

    /// Connects to the first of etcd's members that answers.
    pub(super) async fn connect(&self, servers: &[String]) -> anyhow::Result<Connection> {
        let mut outcome = Err(anyhow!("etcd has no client URL"));
        for server in servers {
            outcome = self.connect_to(server).await.with_context(|| format!("couldn't reach etcd at {server}"));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn connect_to(&self, server: &str) -> anyhow::Result<Connection> {
        let url = Url::parse(server)?;
        let host = match url.host().context("the URL has no hostname")? {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        let port = url.port_or_known_default().context("the URL has no port")?;
        let mut addresses = tokio::net::lookup_host((host.as_str(), port)).await?;
        let address = addresses.next().context("its hostname has no address")?;
        if url.scheme() == "http" {
            return Ok(Connection::open_plain(address).await?);
        }
        let authority = self.mounts.read(Mount::EtcdAuthority, Mount::AUTHORITY_FILE)?;
        // An external etcd may need no client certificate.
        let [certificate, key] =
            Mount::CLIENT_FILES.map(|file| self.mounts.read(Mount::EtcdClient, file).unwrap_or_default());
        Ok(Connection::open(address, &host, &ClientIdentity { authority, certificate, key }).await?)
    }

    pub async fn run(&self, job: Job) -> anyhow::Result<()> {
        let result = self.work(job).await;
        let failure = |error: &anyhow::Error| Failure {
            // The kubelet keeps at most 4 KiB of a termination message.
            message: describe(error.as_ref()).chars().take(500).collect(),
            is_unfinished: error.is::<Unfinished>(),
            is_transient: error.is::<Transient>(),
        };
        fs::write(&self.termination_log, json!(result.as_ref().map_err(failure)).to_string())?;
        result.map(drop)
    }

    async fn work(&self, Job { task, location }: Job) -> anyhow::Result<Value> {
        let store = location.map(|location| Store::open(&location, task.server(), self)).transpose()?;
        Ok(match (task, store) {
            (Task::Inspect, _) => json!(seed::revision_on_volume(self).await?),
            (Task::Seed(request), store) => json!(seed::seed(self, &request, store.as_ref()).await?),
            (_, None) => anyhow::bail!("the task needs a location"),
            (Task::Save(request), Some(store)) => json!(save::save(self, &store, &request).await?),
            (Task::Find(size), Some(store)) => json!(store.has_all_files(size).await?),
            (Task::Load(request), Some(store)) => json!(dump::load(self, &request, &store).await?),
            (Task::Check, Some(store)) => json!(store.download_verified(&self.keys()?, std::io::sink()).await?),
            (Task::Delete, Some(store)) => store.clear().await.map(|()| Value::Null)?,
            (Task::Fetch, Some(store)) => fetch::serve(store, &self.keys()?).await.map(|()| Value::Null)?,
        })
    }
}
