//! Keeps the store's files on a volume or in a bucket.
//!
//! An upload goes to a temporary file first. So a slow client holds no memory, and a file appears whole or not at all.

use std::{collections::BTreeMap, fs, io, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use axum::body::Body;
use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use http_body_util::BodyExt;
use object_store::{ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path};
use tempfile::{NamedTempFile, TempPath};
use tokio::{
    fs::File,
    io::{AsyncWriteExt, BufReader},
    sync::Semaphore,
    task::spawn_blocking,
    time::timeout,
};
use tokio_util::io::ReaderStream;

use super::quota::{OpenRequest, Quotas, Totals};
use crate::backup::{
    Mount,
    bucket::{self, found},
    client::ByteStream,
    format::{BACKUP_FILES, SNAPSHOT_FILE},
    http_server::Refusal,
    job::Mounts,
    protocol::{Directory, LARGEST_SMALL_FILE, OWNER_FILE},
};

/// Each file counts this much more than its size, for the block that even an empty one takes.
const FILE_OVERHEAD: u64 = 4 << 10;
/// How many snapshots are sent to the bucket at once. Each holds up to 15 MiB of memory.
const BUCKET_UPLOADS: usize = 3;
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const READ_SIZE: usize = 64 << 10;

pub struct Storage {
    objects: Arc<dyn ObjectStore>,
    /// The directory that `objects` reads, unless the backups are in a bucket.
    volume: Option<PathBuf>,
    uploads: PathBuf,
    bucket_uploads: Semaphore,
    quota: u64,
    pub quotas: Quotas,
}

/// A file that has been received, and is deleted unless it is committed.
pub struct Upload {
    file: TempPath,
    request: OpenRequest,
}

impl Storage {
    pub fn open(mounts: &Mounts, bucket: Option<Arc<dyn ObjectStore>>, quota: u64) -> anyhow::Result<Self> {
        let root = mounts.directory(Mount::Store);
        let [backups, uploads] = ["backups", "uploads"].map(|name| root.join(name));
        let prepare = || {
            // An earlier process may have left unfinished uploads.
            if uploads.try_exists()? {
                fs::remove_dir_all(&uploads)?;
            }
            fs::create_dir_all(&backups).and_then(|()| fs::create_dir(&uploads))
        };
        prepare().with_context(|| format!("couldn't write to {}", root.display()))?;
        let (objects, volume): (Arc<dyn ObjectStore>, _) = match bucket {
            Some(bucket) => (bucket, None),
            None => (Arc::new(LocalFileSystem::new_with_prefix(&backups)?.with_automatic_cleanup(true)), Some(backups)),
        };
        let bucket_uploads = Semaphore::new(BUCKET_UPLOADS);
        Ok(Self { objects, volume, uploads, bucket_uploads, quota, quotas: Quotas::default() })
    }

    pub async fn size(&self, file: &str) -> anyhow::Result<Option<u64>> {
        Ok(found(self.objects.head(&file.into()).await)?.map(|file| file.size))
    }

    pub async fn read(&self, file: &str) -> anyhow::Result<Option<(u64, ByteStream)>> {
        let Some(object) = found(self.objects.get(&file.into()).await)? else { return Ok(None) };
        let size = object.meta.size;
        let stream = match object.payload {
            object_store::GetResultPayload::File(file, _) => {
                ReaderStream::with_capacity(File::from_std(file), READ_SIZE).boxed()
            }
            object_store::GetResultPayload::Stream(stream) => stream.map_err(io::Error::other).boxed(),
        };
        Ok(Some((size, stream)))
    }

    /// Returns only the directories that the operator has created, because a bucket may hold other files too.
    pub async fn list(&self, prefix: &str) -> anyhow::Result<Vec<Directory>> {
        // For each directory: whether it has an owner, and how many of a backup's files it has.
        let mut directories: BTreeMap<String, (bool, usize)> = BTreeMap::new();
        let mut files = self.objects.list(Some(&prefix.into()));
        while let Some(file) = files.try_next().await? {
            if let Some((directory, name)) = file.location.as_ref().rsplit_once('/')
                && directory.split('/').count() == 3
            {
                let (has_owner, count) = directories.entry(directory.into()).or_default();
                *has_owner |= name == OWNER_FILE;
                *count += usize::from(BACKUP_FILES.contains(&name));
            }
        }
        let owned = directories.into_iter().filter(|(_, (has_owner, _))| *has_owner);
        Ok(owned.map(|(path, (_, count))| Directory { path, is_complete: count == BACKUP_FILES.len() }).collect())
    }

    pub async fn delete(&self, request: &OpenRequest, file: &str) -> anyhow::Result<()> {
        if let Some(size) = self.size(file).await? {
            found(self.objects.delete(&file.into()).await)?;
            request.subtract_deleted(size + FILE_OVERHEAD);
        }
        Ok(())
    }

    /// Receives the file `name`. The quota doesn't apply if `is_exempt`.
    pub async fn receive(
        &self,
        mut request: OpenRequest,
        name: &str,
        is_exempt: bool,
        body: &mut Body,
    ) -> Result<Upload, Refusal> {
        if request.needs_listing() {
            let sizes = self.objects.list(Some(&request.namespace.as_str().into())).map_ok(|file| file.size);
            request.set_listed(sizes.try_fold(0, async |total, size| Ok(total + size + FILE_OVERHEAD)).await?);
        }
        let (file, path) = NamedTempFile::new_in(&self.uploads)?.into_parts();
        let (mut file, mut size) = (File::from_std(file), 0);
        let mut count = |bytes: u64| match request.hold(bytes) {
            _ if is_exempt => Ok(()),
            totals => self.check_room(&request.namespace, &totals),
        };
        count(FILE_OVERHEAD)?;
        let stalled = |_| Refusal(StatusCode::REQUEST_TIMEOUT, "the client sent nothing for two minutes".into());
        while let Some(frame) = timeout(IDLE_TIMEOUT, body.frame()).await.map_err(stalled)? {
            let bytes = frame?.into_data().unwrap_or_default();
            size += bytes.len() as u64;
            if name != SNAPSHOT_FILE && size > LARGEST_SMALL_FILE {
                return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("{name} is over the limit of 2 MiB")));
            }
            count(bytes.len() as u64)?;
            file.write_all(&bytes).await?;
        }
        file.flush().await?;
        Ok(Upload { file: path, request })
    }

    /// A namespace may take no more of the disk than stays free. So however many namespaces try to fill the disk, each
    /// leaves room for a smaller one.
    fn check_room(&self, namespace: &str, totals: &Totals) -> Result<(), Refusal> {
        let disk = rustix::fs::statvfs(&self.uploads)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let total = totals.stored + totals.held;
        let on_disk = if self.volume.is_some() { total } else { totals.held };
        let (limit, cure) = match (total > self.quota, on_disk > free) {
            (false, false) => return Ok(()),
            (true, _) => (format!("its quota of {} MiB", self.quota >> 20), "raise the chart's backupStore.quota"),
            (_, true) => (format!("the {} MiB that the store has free", free >> 20), "give the store more disk space"),
        };
        let message = format!(
            "the backups of namespace {namespace:?} would exceed {limit}. Erase some with deletionPolicy: Delete, \
             or ask the platform's administrator to {cure}. The files of deleted Backups count until they expire"
        );
        Err(Refusal(StatusCode::INSUFFICIENT_STORAGE, message))
    }

    pub async fn commit(&self, Upload { file, request }: Upload, name: &str) -> anyhow::Result<()> {
        match self.volume.clone() {
            Some(volume) => {
                let target = volume.join(name);
                spawn_blocking(move || move_durably(file, &target, &volume)).await??;
            }
            None => self.send_to_bucket(&file, name.into()).await?,
        }
        request.mark_stored();
        Ok(())
    }

    async fn send_to_bucket(&self, file: &TempPath, name: Path) -> anyhow::Result<()> {
        let file = File::open(file).await?;
        // Small files don't wait, so that the operator's requests never queue behind a snapshot.
        let is_large = file.metadata().await?.len() > READ_SIZE as u64;
        let _permit = if is_large { Some(self.bucket_uploads.acquire().await?) } else { None };
        let mut writer = bucket::writer(self.objects.clone(), name);
        if let Err(error) = tokio::io::copy_buf(&mut BufReader::with_capacity(READ_SIZE, file), &mut writer).await {
            writer.abort().await.ok();
            return Err(error.into());
        }
        Ok(writer.shutdown().await?)
    }
}

/// Returns once the file, and every directory from it up to `root`, would survive a power failure.
fn move_durably(file: TempPath, target: &std::path::Path, root: &std::path::Path) -> io::Result<()> {
    fs::File::open(&file)?.sync_all()?;
    fs::create_dir_all(target.parent().unwrap_or(root))?;
    file.persist(target)?;
    let mut directories = target.ancestors().skip(1).take_while(|directory| directory.starts_with(root));
    directories.try_for_each(|directory| fs::File::open(directory)?.sync_all())
}
