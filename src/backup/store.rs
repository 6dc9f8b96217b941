//! Reads and writes the files of one backup's directory, in an S3 bucket or on a volume.

use std::{collections::BTreeSet, io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use futures::TryStreamExt;
use object_store::{
    Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder, buffered::BufWriter,
    local::LocalFileSystem, path::Path,
};
use tokio::{io::AsyncWriteExt, task::spawn_blocking};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{
    Index, JobEnvironment, Keys, Location, Mount, Progress, archive,
    format::{CONTENTS_FILE, INDEX_FILE, SNAPSHOT_FILE},
};
use crate::api::matryoshka::Bucket;

/// This is S3's minimum part size, which is enough for 50 GiB. Three parts are in memory at once.
const PART_SIZE: usize = 5 << 20;
/// The limit for the index and the contents file, which are read into memory whole.
const LARGEST_SMALL_FILE: u64 = 2 << 20;

pub struct Store {
    objects: Arc<dyn ObjectStore>,
    prefix: String,
    volume: Option<PathBuf>,
    pub path: String,
}

impl Store {
    pub fn open(location: &Location, env: &JobEnvironment) -> anyhow::Result<Self> {
        let path = location.path.trim_matches('/').to_string();
        ensure!(path.contains('/') && Path::parse(&path).is_ok(), "{path:?} is not the path of a backup");
        Ok(match &location.store.s3 {
            Some(bucket) => {
                let prefix = bucket.prefix.clone().unwrap_or_default();
                Self { objects: Arc::new(connect(bucket, env)?), prefix, volume: None, path }
            }
            None => {
                let volume = env.directory(Mount::Store);
                let objects = Arc::new(LocalFileSystem::new_with_prefix(&volume)?.with_fsync(true));
                Self { objects, prefix: String::new(), volume: Some(volume), path }
            }
        })
    }

    fn file(&self, name: &str) -> Path {
        format!("{}/{}/{name}", self.prefix, self.path).into()
    }

    pub async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        match self.objects.get(&self.file(name)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            result => {
                let file = result.context("couldn't read the store")?;
                ensure!(file.meta.size <= LARGEST_SMALL_FILE, "{name} is over the limit of 2 MiB");
                Ok(Some(file.bytes().await.context("couldn't read the store")?.into()))
            }
        }
    }

    pub async fn write(&self, name: &str, bytes: Vec<u8>) -> anyhow::Result<()> {
        self.objects.put(&self.file(name), bytes.into()).await.map(drop).context("couldn't write to the store")
    }

    /// Deletes the backup's files. The index goes first, so that a half-deleted backup doesn't look complete.
    pub async fn clear(&self) -> anyhow::Result<()> {
        for name in [INDEX_FILE, CONTENTS_FILE, SNAPSHOT_FILE] {
            match self.objects.delete(&self.file(name)).await {
                Err(object_store::Error::NotFound { .. }) => {}
                deleted => deleted.context("couldn't delete from the store")?,
            }
        }
        // An interrupted upload leaves a temporary file, so remove the whole directory. Only NAMESPACE/NAME/ID is one
        // backup's directory: a shorter path holds all backups of a control plane.
        let directory = self.volume.as_ref().map(|volume| volume.join(&self.path));
        let directory = directory.filter(|path| self.path.split('/').count() == 3 && path.exists());
        Ok(directory.map_or(Ok(()), std::fs::remove_dir_all)?)
    }

    /// Returns this directory if it is a complete backup, or else the newest complete backup inside it.
    pub async fn newest(self) -> anyhow::Result<Self> {
        if self.read(INDEX_FILE).await?.is_some() {
            return Ok(self);
        }
        let (directory, mut ids) = (self.file(""), BTreeSet::new());
        let mut files = self.objects.list(Some(&directory));
        while let Some(file) = files.try_next().await.context("couldn't list the store")? {
            let parts: Vec<_> = file.location.prefix_match(&directory).into_iter().flatten().collect();
            if let [id, name] = &parts[..] {
                ids.extend((name.as_ref() == INDEX_FILE).then(|| id.as_ref().to_string()));
            }
        }
        // IDs sort by the time of the request, but retries can delay a backup, so compare the times in the indexes.
        let mut newest = None;
        for id in ids.iter().rev().take(20) {
            let index = Index::parse(&self.read(&format!("{id}/{INDEX_FILE}")).await?.unwrap_or_default());
            newest = newest.max(Some((index.with_context(|| format!("backup {id}"))?.taken_at, id)));
        }
        let hint = || format!("the store has no good backup at {directory}; check the prefix and the path");
        let (_, id) = newest.with_context(hint)?;
        Ok(Self { path: format!("{}/{id}", self.path), ..self })
    }

    /// Returns the index and the still encrypted contents file, after checking the index against the copy in that file.
    pub async fn contents(&self, keys: &Keys) -> anyhow::Result<(Index, Vec<u8>)> {
        let read = async |name| self.read(name).await?.with_context(|| format!("the store has no {}", self.file(name)));
        let index = Index::parse(&read(INDEX_FILE).await?)?;
        let file = read(CONTENTS_FILE).await?;
        ensure!(keys.open(&file)?.index.as_ref() == Some(&index), "{INDEX_FILE} is altered, or is another backup's");
        Ok((index, file))
    }

    /// Stores what `fill` writes as the snapshot, and returns the stored size and checksum. `fill` gets its own thread.
    pub async fn upload(
        &self,
        keys: &Keys,
        fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<(u64, String)> {
        let writer = BufWriter::with_capacity(self.objects.clone(), self.file(SNAPSHOT_FILE), PART_SIZE);
        let mut writer = SyncIoBridge::new(writer.with_max_concurrency(2));
        let keys = keys.clone();
        let (packed, mut writer) =
            spawn_blocking(move || (archive::pack(&keys, &mut writer, fill), writer.into_inner())).await?;
        match packed {
            Ok(_) => writer.shutdown().await.context("couldn't write to the store")?,
            Err(_) => drop(writer.abort().await),
        }
        packed.context("couldn't save the snapshot")
    }

    pub async fn download(
        &self,
        keys: &Keys,
        size: u64,
        checksum: &str,
        plain: impl Write + Send + 'static,
    ) -> anyhow::Result<()> {
        let file = self.objects.get(&self.file(SNAPSHOT_FILE)).await.context("couldn't read the store")?;
        let stored_size = file.meta.size;
        ensure!(
            stored_size == size,
            "{SNAPSHOT_FILE} is cut short or altered: it has {stored_size} bytes, but had {size} when it was saved"
        );
        let mut progress = Progress::begin("reading", size);
        let stream = file.into_stream().inspect_ok(move |bytes| progress.advance(bytes.len()));
        let stored = SyncIoBridge::new(StreamReader::new(stream));
        let keys = keys.clone();
        let checksum = checksum.to_string();
        spawn_blocking(move || archive::unpack(&keys, stored, (size, &checksum), plain)).await?.context(SNAPSHOT_FILE)
    }

    pub async fn download_verified(&self, keys: &Keys, plain: impl Write + Send + 'static) -> anyhow::Result<Index> {
        let (index, _) = self.contents(keys).await?;
        self.download(keys, index.size, &index.sha256, plain).await.map(|()| index)
    }
}

/// Builds the S3 client. Both credentials are always set, so that it never looks for those of a machine or a pod.
fn connect(bucket: &Bucket, env: &JobEnvironment) -> anyhow::Result<impl ObjectStore + use<>> {
    let [id, secret] = Mount::CREDENTIAL_FILES.map(|name| {
        let text = String::from_utf8_lossy(&env.read(Mount::Credentials, name)?).trim().to_string();
        let is_valid = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
        is_valid.then_some(text).ok_or(anyhow!("{name} in the bucket's Secret must be one word of ASCII"))
    });
    let is_plain_http = bucket.endpoint.as_ref().is_some_and(|url| url.starts_with("http://"));
    let mut options = ClientOptions::new()
        .with_allow_http(is_plain_http)
        .with_no_system_certificates(is_plain_http || bucket.ca_secret.is_some())
        .with_timeout_disabled()
        .with_read_timeout(Duration::from_secs(60));
    if bucket.ca_secret.is_some() {
        let authorities = Certificate::from_pem_bundle(&env.read(Mount::Authority, Mount::AUTHORITY_FILE)?)?;
        options = authorities.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    options = bucket.proxy.iter().fold(options, ClientOptions::with_proxy_url);
    let builder = AmazonS3Builder::new()
        .with_bucket_name(&bucket.bucket)
        .with_region(bucket.region.as_deref().unwrap_or("us-east-1"))
        .with_access_key_id(id?)
        .with_secret_access_key(secret?)
        .with_client_options(options)
        // Retries are few, because the operator retries too, and reports the error in the meantime.
        .with_retry(RetryConfig { max_retries: 4, retry_timeout: Duration::from_secs(30), ..Default::default() });
    Ok(bucket.endpoint.iter().fold(builder, |builder, url| builder.with_endpoint(url.trim_end_matches('/'))).build()?)
}
