//! Makes a backup, and proves it.

use std::{fs::File, time::Instant};

use anyhow::{Context, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::runtime::Handle;

use super::{
    Index, Mount, Progress, Saved, Workplace,
    format::{CONTENTS_FILE, ETCD_SNAPSHOT, FORMAT, INDEX_FILE},
    scratch::{self, Scratch},
    store::Store,
};
use crate::{etcd::Connection, pki::ClientIdentity};

/// It touches only its own directory, and leaves one alone that an earlier attempt finished.
pub async fn save(place: &Workplace, store: &Store, host: &str, port: u16) -> anyhow::Result<Saved> {
    if store.read(INDEX_FILE).await?.is_some() {
        return Ok(Saved { index: store.contents(&place.keys()?).await?.0, seconds_to_save: 0.0 });
    }
    store.clear().await?;
    let saved = attempt(place, store, host, port).await;
    if saved.is_err() {
        store.clear().await.ok();
    }
    saved
}

async fn attempt(place: &Workplace, store: &Store, host: &str, port: u16) -> anyhow::Result<Saved> {
    let (started, taken_at, keys) =
        (Instant::now(), Timestamp::from_second(Timestamp::now().as_second())?, place.keys()?);
    let mut contents = keys.open(&place.read(Mount::Contents, CONTENTS_FILE)?)?;
    let [authority, certificate, key] =
        ["ca.crt", "tls.crt", "tls.key"].map(|file| place.read(Mount::EtcdClient, file));
    let identity = ClientIdentity { authority: authority?, certificate: certificate?, key: key? };
    let source = async {
        let address = tokio::net::lookup_host((host, port)).await?.next().context("it has no address")?;
        let etcd = Connection::open(address, host, &identity).await?;
        // Only a member with a quorum answers this, and only once it has every write that was acknowledged.
        etcd.members().await?;
        anyhow::Ok((etcd.status().await?, etcd.snapshot().await?))
    };
    let (status, mut snapshot) = source.await.with_context(|| format!("couldn't get a snapshot from {host}"))?;

    let (runtime, mut progress) = (Handle::current(), Progress::begin("saving", status.db_size));
    let upload = store.upload(&keys, move |out| {
        while let Some(part) = runtime.block_on(snapshot.next()).context("etcd stopped sending")? {
            out.write_all(&part).context("couldn't write to the store")?;
            progress.advance(part.len());
        }
        Ok(())
    });
    let (size, sha256) = upload.await?;
    let seconds_to_save = started.elapsed().as_secs_f64();

    let [file, data] = ["snapshot.db", "data"].map(|name| place.directory(Mount::Scratch).join(name));
    store.download(&keys, size, &sha256, File::create(&file)?).await.context("it didn't read back")?;
    Progress::begin("restoring into a scratch etcd", 0);
    scratch::restore(place, &file, &data, &[]).await?;
    std::fs::remove_file(file)?;
    let scratch = Scratch::start(place, &data).await?;
    let (revision, count) = scratch.etcd.count("").await?;
    let least = status.header.revision;
    ensure!(revision >= least, "the restored copy is at revision {revision}, but etcd was at {least}");

    let kubernetes_version = contents.record["version"].as_str().unwrap_or_default().into();
    let (format, payload, etcd_version) = (FORMAT, ETCD_SNAPSHOT.into(), status.version);
    let index =
        Index { format, payload, taken_at, kubernetes_version, etcd_version, revision, keys: count, size, sha256 };
    contents.index = Some(index.clone());
    let sealed = keys.seal(&contents)?;
    store.write(CONTENTS_FILE, sealed.clone()).await?;
    ensure!(store.read(CONTENTS_FILE).await? == Some(sealed), "{CONTENTS_FILE} didn't read back");
    store.write(INDEX_FILE, format!("{:#}\n", json!(index)).into()).await?;
    Ok(Saved { index, seconds_to_save })
}
