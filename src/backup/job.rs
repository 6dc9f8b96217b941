//! A job is a pod that does one backup task for the operator. This module defines the tasks, runs them in the pod, and
//! returns the result in the pod's termination message.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use super::{Index, Keys, dump, format::CONTENTS_FILE, save, seed, store::Store};
use crate::{
    api::matryoshka::{BackupStore, SecretSelector},
    etcd::Connection,
    net::listener::Listener,
    pki::ClientIdentity,
    util::errors::describe,
};

pub const FETCH_PORT: u16 = 8443;

/// Where a backup's files are, and which key decrypts them. This is stored in an annotation on each Backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Location {
    pub store: BackupStore,
    pub key_secret: SecretSelector,
    /// The path below the bucket's prefix, or below the volume's root.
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
    Save {
        host: String,
        port: u16,
        /// If set, the job dumps the keys with this prefix instead of taking a snapshot.
        #[serde(default)]
        prefix: Option<String>,
    },
    /// Serves [`Fetched`] on [`FETCH_PORT`] until stopped, because that result is too long for a termination message,
    /// and the pod may not write a Secret.
    Fetch,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Load {
    pub host: String,
    pub port: u16,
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
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Saved {
    pub index: Index,
    /// This excludes the time taken to verify the backup.
    pub seconds_to_save: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Fetched {
    /// The path of the backup that was found, which differs from the request if that asked for the newest.
    pub path: String,
    /// The backup's file with the control plane's spec, record and root keys, still encrypted.
    pub contents: ByteString,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub message: String,
    /// The job was interrupted at an unknown point, so it must run again.
    pub is_unfinished: bool,
}

pub type JobResult = Result<Value, Failure>;

/// The directories that a pod may be given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mount {
    Key,
    Credentials,
    /// The CA certificate of the S3 server.
    Authority,
    Store,
    EtcdClient,
    Contents,
    Member,
    Scratch,
}

impl Mount {
    pub const KEY_FILE: &str = "key";
    pub const AUTHORITY_FILE: &str = "ca.crt";
    pub const CONTENTS_FILE: &str = CONTENTS_FILE;
    pub const CLIENT_FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];
    pub const CREDENTIAL_FILES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(clap::Args)]
pub struct JobEnvironment {
    /// The directory that holds the pod's volumes.
    #[arg(long, default_value = "/srv/kubernetes")]
    mounts: PathBuf,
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

impl JobEnvironment {
    pub(super) fn directory(&self, mount: Mount) -> PathBuf {
        self.mounts.join(mount.name())
    }

    pub(super) fn read(&self, mount: Mount, file: &str) -> anyhow::Result<Vec<u8>> {
        let path = self.directory(mount).join(file);
        fs::read(&path).with_context(|| format!("couldn't read {}", path.display()))
    }

    pub(super) fn keys(&self) -> anyhow::Result<Keys> {
        Keys::parse(&self.read(Mount::Key, Mount::KEY_FILE)?).context("the backup's key file")
    }

    pub(super) async fn connect(&self, host: &str, port: u16) -> anyhow::Result<Connection> {
        let [authority, certificate, key] = Mount::CLIENT_FILES.map(|file| self.read(Mount::EtcdClient, file));
        let identity = ClientIdentity { authority: authority?, certificate: certificate?, key: key? };
        let address = tokio::net::lookup_host((host, port))
            .await?
            .next()
            .with_context(|| format!("etcd's hostname {host} has no address"))?;
        Ok(Connection::open(address, host, &identity).await?)
    }

    pub async fn run(&self, job: Job) -> anyhow::Result<()> {
        let result = self.work(job).await;
        let failure = |error: &anyhow::Error| Failure {
            // The kubelet keeps at most 4 KiB of a termination message.
            message: describe(error.as_ref()).chars().take(500).collect(),
            is_unfinished: error.is::<Unfinished>(),
        };
        fs::write(&self.termination_log, json!(result.as_ref().map_err(failure)).to_string())?;
        result.map(drop)
    }

    async fn work(&self, Job { task, location }: Job) -> anyhow::Result<Value> {
        let store = location.map(|location| Store::open(&location, self)).transpose()?;
        Ok(match (task, store) {
            (Task::Inspect, _) => json!(seed::revision_on_volume(self).await?),
            (Task::Seed(request), store) => json!(seed::seed(self, &request, store.as_ref()).await?),
            (_, None) => anyhow::bail!("the task needs a location"),
            (Task::Save { host, port, prefix }, Some(store)) => {
                json!(save::save(self, &store, (&host, port), prefix).await?)
            }
            (Task::Load(request), Some(store)) => json!(dump::load(self, &request, &store).await?),
            (Task::Check, Some(store)) => json!(store.download_verified(&self.keys()?, std::io::sink()).await?),
            (Task::Delete, Some(store)) => store.clear().await.map(|()| Value::Null)?,
            (Task::Fetch, Some(store)) => serve(store, &self.keys()?).await?,
        })
    }
}

/// Does [`Task::Fetch`]: sends the same answer to every connection.
async fn serve(store: Store, keys: &Keys) -> anyhow::Result<Value> {
    let store = store.newest().await?;
    let (_, contents) = store.contents(keys).await?;
    let answer = json!(Fetched { path: store.path.clone(), contents: ByteString(contents) }).to_string();
    let send = |answer: Arc<String>, mut stream: TcpStream, _| async move {
        Ok(timeout(Duration::from_secs(2), stream.write_all(answer.as_bytes())).await??)
    };
    Listener::on_every_interface(FETCH_PORT)?.serve(Arc::new(answer), send, std::future::pending()).await;
    Ok(Value::Null)
}
