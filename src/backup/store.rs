//! Reads and writes the files of one backup's directory: in the platform's store, in an S3 bucket, or on a volume.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, anyhow, ensure};
use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use object_store::{Error, GetResult, ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path};
use reqwest::Body;
use tokio::{io::AsyncWriteExt, task::spawn_blocking};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::{
    Client, Index, JobEnvironment, Keys, Location, Mount, Progress, Refused, archive,
    bucket::{self, found},
    choice::{self, Candidate, MAX_CANDIDATES},
    client::ByteStream,
    format::{BACKUP_FILES, CONTENTS_FILE, INDEX_FILE, SNAPSHOT_FILE},
    job::Transient,
    protocol::{LARGEST_SMALL_FILE, TOKEN_FILE, URL_FILE},
};

/// The size of the buffer between the thread that encrypts a snapshot and the connection that sends it.
const PIPE_SIZE: usize = 256 << 10;

#[derive(Clone)]
enum Backend {
    Bucket(Arc<dyn ObjectStore>),
    Volume(Arc<dyn ObjectStore>, PathBuf),
    Server(Client),
}

#[derive(Clone)]
pub struct Store {
    backend: Backend,
    pub path: String,
}

impl Store {
    /// `server` is the address of a job that serves the backup, which is then used in place of the location's volume.
    pub fn open(location: &Location, server: Option<SocketAddr>, env: &JobEnvironment) -> anyhow::Result<Self> {
        let path = location.path.trim_matches('/').to_string();
        ensure!(path.contains('/') && Path::parse(&path).is_ok(), "{path:?} is not the path of a backup");
        let mounts = &env.mounts;
        let backend = match (server, &location.store.s3) {
            (Some(address), _) => Backend::Server(Client::of_job(address, env.keys()?.job_token())?),
            (None, Some(bucket)) => Backend::Bucket(bucket::connect(bucket, &Default::default(), mounts)?),
            (None, None) if location.store.platform.is_some() => {
                let [url, token] = [URL_FILE, TOKEN_FILE].map(|file| mounts.text(Mount::Credentials, file));
                let authority = mounts.read(Mount::Credentials, Mount::AUTHORITY_FILE)?;
                Backend::Server(Client::new(&url?, &authority, token?, None)?)
            }
            (None, None) => {
                let volume = mounts.directory(Mount::Store);
                Backend::Volume(Arc::new(LocalFileSystem::new_with_prefix(&volume)?.with_fsync(true)), volume)
            }
        };
        Ok(Self { backend, path })
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    /// Returns the file's size and its contents.
    pub(super) async fn stream(&self, name: &str) -> anyhow::Result<Option<(u64, ByteStream)>> {
        let opened = match &self.backend {
            Backend::Server(client) => client.stream(&self.file(name)).await,
            Backend::Bucket(objects) | Backend::Volume(objects, _) => {
                let file = found(objects.get(&self.file(name).into()).await).context("couldn't read the store");
                let open = |file: GetResult| (file.meta.size, file.into_stream().map_err(io::Error::other).boxed());
                file.map(|file| file.map(open))
            }
        };
        opened.map_err(|error| self.mark_transient(error))
    }

    /// Marks the error of a failed read as [`Transient`], unless the store is a volume or has refused the request.
    fn mark_transient(&self, error: anyhow::Error) -> anyhow::Error {
        let is_final = |status: StatusCode| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS;
        let is_refused = error.downcast_ref::<Refused>().is_some_and(|refused| is_final(refused.status))
            || matches!(error.downcast_ref(), Some(Error::PermissionDenied { .. } | Error::Unauthenticated { .. }));
        if is_refused || matches!(self.backend, Backend::Volume(..)) { error } else { Transient(error).into() }
    }

    pub async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let Some((size, stream)) = self.stream(name).await? else { return Ok(None) };
        ensure!(size <= LARGEST_SMALL_FILE, "{name} is over the limit of 2 MiB");
        let bytes = stream.map_ok(Vec::from).try_concat().await.context("couldn't read the store");
        bytes.map(Some).map_err(|error| self.mark_transient(error))
    }

    pub async fn write(&self, name: &str, bytes: Vec<u8>) -> anyhow::Result<()> {
        match &self.backend {
            Backend::Server(client) => client.write(&self.file(name), bytes).await,
            Backend::Bucket(objects) | Backend::Volume(objects, _) => objects
                .put(&self.file(name).into(), bytes.into())
                .await
                .map(drop)
                .context("couldn't write to the store"),
        }
    }

    /// Frees the space that an interrupted attempt has taken. In a bucket the new files simply replace the old, so that
    /// a key that may not delete can still back up.
    pub async fn clear_earlier_attempt(&self) -> anyhow::Result<()> {
        if matches!(self.backend, Backend::Bucket(_)) { Ok(()) } else { self.clear().await }
    }

    /// Deletes the backup's files.
    pub async fn clear(&self) -> anyhow::Result<()> {
        for file in BACKUP_FILES.map(|name| self.file(name)) {
            match &self.backend {
                Backend::Server(client) => client.delete(&file).await?,
                Backend::Bucket(objects) | Backend::Volume(objects, _) => {
                    found(objects.delete(&file.into()).await).context("couldn't delete from the store")?;
                }
            }
        }
        // An interrupted upload leaves a temporary file, so remove the whole directory. Only NAMESPACE/NAME/ID is one
        // backup's directory: a shorter path holds all backups of a control plane.
        if let Backend::Volume(_, volume) = &self.backend
            && self.path.split('/').count() == 3
            && volume.join(&self.path).exists()
        {
            std::fs::remove_dir_all(volume.join(&self.path))?;
        }
        Ok(())
    }

    /// Returns this directory if it is a complete backup, or else the newest complete backup inside it.
    pub async fn newest(self, keys: &Keys) -> anyhow::Result<Self> {
        // The operator chooses a backup in the platform's store itself.
        let (Backend::Bucket(objects) | Backend::Volume(objects, _)) = &self.backend else { return Ok(self) };
        if self.read(INDEX_FILE).await?.is_some() {
            return Ok(self);
        }
        let (directory, mut ids) = (Path::from(self.path.as_str()), BTreeSet::new());
        let mut files = objects.list(Some(&directory));
        while let Some(file) = files.try_next().await.context("couldn't list the store")? {
            let parts: Vec<_> = file.location.prefix_match(&directory).into_iter().flatten().collect();
            if let [id, name] = &parts[..] {
                ids.extend((name.as_ref() == INDEX_FILE).then(|| id.as_ref().to_string()));
            }
        }
        let mut candidates = Vec::new();
        // An ID starts with the time of the request.
        for id in ids.iter().rev().take(MAX_CANDIDATES) {
            let backup = Self { path: self.file(id), ..self.clone() };
            let file = backup.read(CONTENTS_FILE).await?.unwrap_or_default();
            match keys.open(&file) {
                Ok(contents) => {
                    let cluster = contents.cluster();
                    candidates.extend(contents.index.map(|index| Candidate { path: backup.path, cluster, index }));
                }
                // An earlier key may have been dropped. But if the newest can't be read, an older one mustn't pass for it.
                Err(error) if candidates.is_empty() => return Err(error.context(format!("backup {id}"))),
                Err(_) => {}
            }
        }
        let hint = || format!("the store has no good backup at {directory}; check the prefix and the path");
        let path = choice::newest(candidates).map_err(|choices| anyhow!(choices))?.with_context(hint)?;
        Ok(Self { path, ..self.clone() })
    }

    /// Returns the index and the still encrypted contents file, after checking the index against the copy in that file.
    pub async fn contents(&self, keys: &Keys) -> anyhow::Result<(Index, Vec<u8>)> {
        let read = async |name| self.read(name).await?.with_context(|| format!("the store has no {}", self.file(name)));
        let index = Index::parse(&read(INDEX_FILE).await?)?;
        let file = read(CONTENTS_FILE).await?;
        ensure!(keys.open(&file)?.index.as_ref() == Some(&index), "{INDEX_FILE} is altered, or is another backup's");
        Ok((index, file))
    }

    /// Returns whether all of the backup's files exist, and the snapshot has the size that it was saved with.
    pub async fn has_all_files(&self, snapshot_size: u64) -> anyhow::Result<bool> {
        let size = async |name| anyhow::Ok(self.stream(name).await?.map(|(size, _)| size));
        Ok(size(INDEX_FILE).await?.is_some()
            && size(CONTENTS_FILE).await?.is_some()
            && size(SNAPSHOT_FILE).await? == Some(snapshot_size))
    }

    /// Stores what `fill` writes as the snapshot, and returns the stored size and checksum. `fill` gets its own thread.
    pub async fn upload(
        &self,
        keys: &Keys,
        fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<(u64, String)> {
        let (keys, file) = (keys.clone(), self.file(SNAPSHOT_FILE));
        let packed = match &self.backend {
            Backend::Server(client) => {
                let (writer, reader) = tokio::io::duplex(PIPE_SIZE);
                let writer = SyncIoBridge::new(writer);
                let packing = spawn_blocking(move || archive::pack(&keys, writer, fill));
                // If packing fails, the server keeps a short file. That is harmless, because no index will describe it.
                client.write(&file, Body::wrap_stream(ReaderStream::with_capacity(reader, PIPE_SIZE))).await?;
                packing.await?
            }
            Backend::Bucket(objects) | Backend::Volume(objects, _) => {
                let mut writer = SyncIoBridge::new(bucket::writer(objects.clone(), file.into()));
                let (packed, mut writer) =
                    spawn_blocking(move || (archive::pack(&keys, &mut writer, fill), writer.into_inner())).await?;
                match packed {
                    Ok(_) => writer.shutdown().await.context("couldn't write to the store")?,
                    Err(_) => drop(writer.abort().await),
                }
                packed
            }
        };
        packed.context("couldn't save the snapshot")
    }

    pub async fn download(
        &self,
        keys: &Keys,
        size: u64,
        checksum: &str,
        plain: impl Write + Send + 'static,
    ) -> anyhow::Result<()> {
        let missing = || format!("the store has no {}", self.file(SNAPSHOT_FILE));
        let (stored_size, stream) = self.stream(SNAPSHOT_FILE).await?.with_context(missing)?;
        ensure!(
            stored_size == size,
            "{SNAPSHOT_FILE} is cut short or altered: it has {stored_size} bytes, but had {size} when it was saved"
        );
        let mut progress = Progress::begin("reading", size);
        let stream = stream.inspect_ok(move |bytes| progress.advance(bytes.len()));
        // The decoders wrap a read's error in their own, which would look like damage to the backup.
        let has_broken_off = Arc::new(AtomicBool::new(false));
        let flag = has_broken_off.clone();
        let stream = stream.inspect_err(move |_| flag.store(true, Ordering::Relaxed));
        let stored = SyncIoBridge::new(StreamReader::new(stream));
        let keys = keys.clone();
        let checksum = checksum.to_string();
        let unpacked = spawn_blocking(move || archive::unpack(&keys, stored, (size, &checksum), plain)).await?;
        match unpacked.context(SNAPSHOT_FILE) {
            Err(error) if has_broken_off.load(Ordering::Relaxed) => Err(self.mark_transient(error)),
            result => result,
        }
    }

    pub async fn download_verified(&self, keys: &Keys, plain: impl Write + Send + 'static) -> anyhow::Result<Index> {
        let (index, _) = self.contents(keys).await?;
        self.download(keys, index.size, &index.sha256, plain).await.map(|()| index)
    }
}
