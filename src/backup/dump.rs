//! Dumps a tenant's keys from a shared or an external etcd as a backup's payload, and loads any backup into a shared etcd.
//!
//! The stored format of each entry is three big-endian 32-bit numbers (the key's length, the value's length, and the
//! seconds until it expires, or 0), followed by the key without its prefix and by the value.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
};

use anyhow::{Context, ensure};

use super::{
    JobEnvironment, Load, Mount, Progress,
    job::{Transient, Unfinished},
    scratch::Scratch,
    store::Store,
};
use crate::etcd::{Connection, Entry, Error, KeyCount, Reader, Writer};

/// The key prefix of an API server that has an etcd of its own.
pub const REGISTRY: &str = "/registry/";

/// This key marks a tenant's data as complete. No Kubernetes key can show that, because an API server recreates them.
pub const COMPLETE_MARKER: &str = "matryoshka-whole";

pub async fn mark_complete(etcd: &Connection, prefix: &str) -> Result<(), Error> {
    let mut writer = Writer::new(etcd, prefix);
    writer.put(Entry { key: COMPLETE_MARKER.into(), value: Vec::new(), ttl: 0 }).await?;
    writer.flush().await
}

pub fn write(out: &mut dyn Write, Entry { key, value, ttl }: &Entry) -> anyhow::Result<()> {
    let head = [key.len().try_into()?, value.len().try_into()?, *ttl].map(u32::to_be_bytes);
    Ok([head.as_flattened(), key, value].into_iter().try_for_each(|part| out.write_all(part))?)
}

/// Returns None at the end of the file.
fn read(file: &mut impl BufRead) -> io::Result<Option<Entry>> {
    if file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut head = [[0; 4]; 3];
    file.read_exact(head.as_flattened_mut())?;
    let [key_length, value_length, ttl] = head.map(u32::from_be_bytes);
    let mut read_bytes = |length: u32| {
        let mut bytes = Vec::new();
        let is_complete = file.by_ref().take(length.into()).read_to_end(&mut bytes)? == length as usize;
        is_complete.then_some(bytes).ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))
    };
    Ok(Some(Entry { key: read_bytes(key_length)?, value: read_bytes(value_length)?, ttl }))
}

/// Writes the entries of a dump file to `etcd`, under [`REGISTRY`].
pub async fn fill(etcd: &Connection, dump: &Path) -> anyhow::Result<()> {
    let mut file = BufReader::new(File::open(dump)?);
    let mut writer = Writer::new(etcd, REGISTRY);
    while let Some(entry) = read(&mut file).context("the dump is damaged")? {
        writer.put(entry).await?;
    }
    Ok(writer.flush().await?)
}

/// Restores the backup into a temporary etcd, and then replaces the tenant's keys in the shared etcd with those keys.
/// Returns the shared etcd's revision.
pub async fn load(env: &JobEnvironment, request: &Load, store: &Store) -> anyhow::Result<i64> {
    let file = env.directory(Mount::Scratch).join("payload");
    let index = store.download_verified(&env.keys()?, File::create(&file)?).await?;
    let scratch = Scratch::with_backup(env, &index.payload, &file).await?;
    scratch.check_registry().await?;
    if request.is_clone {
        scratch.delete_uncloned_keys().await?;
    }
    let KeyCount { keys: count, revision } = scratch.etcd.count(REGISTRY).await?;
    // Allow for one extra key, because an API server records its compactions outside its prefix.
    ensure!(
        scratch.etcd.count("").await?.keys <= count + 1,
        "the backup has etcd keys outside /registry, which would be lost in a shared etcd; \
         restore it into a control plane that has its own etcd"
    );
    let target = env.connect(&request.servers).await.map_err(Transient)?;
    let replace = async {
        let mut progress = Progress::begin("loading", 0);
        target.delete(&request.prefix).await?;
        let mut reader = Reader::new(&scratch.etcd, REGISTRY, revision);
        let mut writer = Writer::new(&target, &request.prefix);
        while let page = reader.next_page().await?
            && !page.is_empty()
        {
            // A dump includes the marker, which must not be written until every other key has been.
            for entry in page.into_iter().filter(|entry| entry.key != COMPLETE_MARKER.as_bytes()) {
                progress.advance(entry.value.len());
                writer.put(entry).await?;
            }
        }
        writer.flush().await?;
        mark_complete(&target, &request.prefix).await?;
        anyhow::Ok(target.count(&request.prefix).await?.revision)
    };
    replace.await.context(Unfinished)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn read_all(mut file: &[u8]) -> io::Result<Vec<Entry>> {
        std::iter::from_fn(|| read(&mut file).transpose()).collect()
    }

    #[test]
    fn the_stored_form_is_as_documented() {
        let entry = Entry { key: "ab".into(), value: "c".into(), ttl: 258 };
        assert_eq!(read_all(b"\0\0\0\x02\0\0\0\x01\0\0\x01\x02abc").unwrap(), [entry]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn entries_round_trip_and_a_truncated_one_fails(all in prop::collection::vec(any::<(Vec<u8>, Vec<u8>, u32)>(), 1..9)) {
            let all: Vec<_> = all.into_iter().map(|(key, value, ttl)| Entry { key, value, ttl }).collect();
            let mut file = Vec::new();
            all.iter().for_each(|entry| write(&mut file, entry).unwrap());
            prop_assert_eq!(read_all(&file).unwrap(), all);
            prop_assert!(read_all(&file[..file.len() - 1]).is_err());
        }
    }
}
