//! Takes a backup, and verifies it by restoring it into a temporary etcd in the job's pod.

use std::{fs::File, time::Instant};

use anyhow::{Context, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::runtime::Handle;

use super::{
    Index, JobEnvironment, Keys, Mount, Progress, Save, Saved, dump,
    format::{CONTENTS_FILE, ETCD_SNAPSHOT, FORMAT, INDEX_FILE, KEY_DUMP},
    scratch::Scratch,
    store::Store,
};
use crate::etcd::{Connection, KeyCount, Reader};

/// Writes only to the backup's own directory, and keeps a backup that an earlier attempt finished.
pub async fn save(env: &JobEnvironment, store: &Store, request: &Save) -> anyhow::Result<Saved> {
    if store.read(INDEX_FILE).await?.is_some() {
        let (index, _) = store.contents(&env.keys()?).await?;
        return Ok(Saved { index, seconds_to_save: 0.0 });
    }
    store.clear_earlier_attempt().await?;
    let saved = upload_and_verify(env, store, request).await;
    if saved.is_err() {
        store.clear().await.ok();
    }
    saved
}

struct Upload {
    size: u64,
    sha256: String,
    /// The restored copy must have at least this revision and this number of keys.
    source_revision: i64,
    source_count: i64,
}

async fn upload_snapshot(etcd: &Connection, store: &Store, keys: &Keys) -> anyhow::Result<Upload> {
    // A member lists the members only if it has a quorum and every acknowledged write, so the snapshot is current.
    etcd.members().await.context("etcd has no quorum")?;
    let status = etcd.status().await?;
    let mut snapshot = etcd.snapshot().await?;
    let runtime = Handle::current();
    let mut progress = Progress::begin("saving", status.db_size);
    let upload = store.upload(keys, move |out| {
        while let Some(part) = runtime.block_on(snapshot.next()).context("etcd stopped sending")? {
            out.write_all(&part).context("couldn't write to the store")?;
            progress.advance(part.len());
        }
        Ok(())
    });
    let (size, sha256) = upload.await?;
    Ok(Upload { size, sha256, source_revision: status.header.revision, source_count: 0 })
}

async fn upload_dump(
    etcd: &Connection,
    (prefix, is_shared): (&str, bool),
    store: &Store,
    keys: &Keys,
) -> anyhow::Result<Upload> {
    let KeyCount { keys: count, revision } = etcd.count(prefix).await?;
    if is_shared {
        let marker = Reader::new(etcd, &format!("{prefix}{}", dump::COMPLETE_MARKER), revision).next_page().await?;
        ensure!(
            !marker.is_empty(),
            "the control plane's data in the shared etcd is lost or is being restored; \
             restore a backup, or wait for the running restore"
        );
    }
    ensure!(count > 0, "etcd has no keys under {prefix}; check spec.etcd.external");
    let runtime = Handle::current();
    let mut progress = Progress::begin("saving", 0);
    let mut reader = Reader::new(etcd, prefix, revision);
    let upload = store.upload(keys, move |out| {
        while let page = runtime.block_on(reader.next_page()).context("etcd stopped sending")?
            && !page.is_empty()
        {
            page.iter().try_for_each(|entry| dump::write(out, entry)).context("couldn't write to the store")?;
            progress.advance(page.iter().map(|entry| entry.value.len()).sum());
        }
        Ok(())
    });
    let (size, sha256) = upload.await?;
    Ok(Upload { size, sha256, source_revision: revision, source_count: count })
}

async fn upload_and_verify(
    env: &JobEnvironment,
    store: &Store,
    Save { servers, prefix, is_shared }: &Save,
) -> anyhow::Result<Saved> {
    let started = Instant::now();
    let taken_at = Timestamp::from_second(Timestamp::now().as_second())?;
    let keys = env.keys()?;
    let mut contents = keys.open(&env.mounts.read(Mount::Contents, CONTENTS_FILE)?)?;
    let etcd = env.connect(servers).await?;
    let (payload, Upload { size, sha256, source_revision, source_count }) = match prefix {
        Some(prefix) => (KEY_DUMP, upload_dump(&etcd, (prefix, *is_shared), store, &keys).await?),
        None => (ETCD_SNAPSHOT, upload_snapshot(&etcd, store, &keys).await?),
    };
    let seconds_to_save = started.elapsed().as_secs_f64();

    let file = env.directory(Mount::Scratch).join("payload");
    store.download(&keys, size, &sha256, File::create(&file)?).await.context("couldn't read the backup back")?;
    let scratch = Scratch::with_backup(env, payload, &file).await?;
    let KeyCount { keys: count, mut revision } = scratch.etcd.count("").await?;
    match prefix {
        // A dump's keys get new revisions in the copy, so the index records the source's revision.
        Some(_) => revision = source_revision,
        None => ensure!(
            revision >= source_revision,
            "verification failed: a test restore is at revision {revision}, but etcd was at {source_revision}"
        ),
    }
    ensure!(count >= source_count, "verification failed: a test restore has {count} keys, but etcd had {source_count}");

    let kubernetes_version = contents.record["version"].as_str().unwrap_or_default().into();
    let format = FORMAT;
    let payload = payload.into();
    let etcd_version = scratch.etcd.status().await?.version;
    let index =
        Index { format, payload, taken_at, kubernetes_version, etcd_version, revision, keys: count, size, sha256 };
    contents.index = Some(index.clone());
    let sealed = keys.seal(&contents)?;
    store.write(CONTENTS_FILE, sealed.clone()).await?;
    ensure!(store.read(CONTENTS_FILE).await? == Some(sealed), "{CONTENTS_FILE} differs when read back");
    store.write(INDEX_FILE, format!("{:#}\n", json!(index)).into()).await?;
    Ok(Saved { index, seconds_to_save })
}
