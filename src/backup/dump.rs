//! A tenant's keys in a shared store, as a backup's payload, and any backup's way into such a store.
//!
//! Stored: each key is three big-endian 32-bit numbers (the lengths of the key and of the value, and the seconds that it
//! has left, or 0), and then the key without its prefix and the value.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
};

use anyhow::{Context, ensure};

use super::{Load, Mount, Progress, Workplace, job::Unfinished, scratch::Scratch, store::Store};
use crate::etcd::{Connection, Entry, Error, Reader, Writer};

/// Where an API server with an etcd of its own keeps its data.
pub const REGISTRY: &str = "/registry/";

/// A key beside a tenant's own, which says that they are whole. An API server would make all others anew in an empty store.
pub const WHOLE_MARK: &str = "matryoshka-whole";

pub async fn mark_as_whole(etcd: &Connection, prefix: &str) -> Result<(), Error> {
    let mut writer = Writer::new(etcd, prefix);
    writer.put(Entry { key: WHOLE_MARK.into(), value: Vec::new(), lifetime: 0 }).await?;
    writer.flush().await
}

pub fn write(out: &mut dyn Write, Entry { key, value, lifetime }: &Entry) -> anyhow::Result<()> {
    let head = [key.len().try_into()?, value.len().try_into()?, *lifetime].map(u32::to_be_bytes);
    Ok([head.as_flattened(), key, value].into_iter().try_for_each(|part| out.write_all(part))?)
}

/// None at the end.
fn read(file: &mut impl BufRead) -> io::Result<Option<Entry>> {
    if file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut head = [[0; 4]; 3];
    file.read_exact(head.as_flattened_mut())?;
    let [key, value, lifetime] = head.map(u32::from_be_bytes);
    let mut take = |length: u32| {
        let mut bytes = Vec::new();
        let is_whole = file.by_ref().take(length.into()).read_to_end(&mut bytes)? == length as usize;
        is_whole.then_some(bytes).ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))
    };
    Ok(Some(Entry { key: take(key)?, value: take(value)?, lifetime }))
}

pub async fn fill(etcd: &Connection, dump: &Path) -> anyhow::Result<()> {
    let (mut file, mut writer) = (BufReader::new(File::open(dump)?), Writer::new(etcd, REGISTRY));
    while let Some(entry) = read(&mut file).context("the dump is damaged")? {
        writer.put(entry).await?;
    }
    Ok(writer.flush().await?)
}

/// Replaces the tenant's keys, once the backup has restored into a scratch etcd. Returns the store's revision.
pub async fn load(place: &Workplace, wish: &Load, store: &Store) -> anyhow::Result<i64> {
    let file = place.directory(Mount::Scratch).join("payload");
    let index = store.download_proven(&place.keys()?, File::create(&file)?).await?;
    let scratch = Scratch::holding(place, &index.payload, &file).await?;
    scratch.check_registry().await?;
    if wish.is_clone {
        scratch.leave_out_nodes().await?;
    }
    let (revision, count) = scratch.etcd.count(REGISTRY).await?;
    // An API server notes its compactions outside its prefix.
    ensure!(scratch.etcd.count("").await?.1 <= count + 1, "it has data outside /registry, which would be left behind");
    let target = place.connect(&wish.host, wish.port).await?;
    let replace = async {
        let mut progress = Progress::begin("loading", 0);
        target.delete(&wish.prefix).await?;
        let (mut reader, mut writer) =
            (Reader::new(&scratch.etcd, REGISTRY, revision), Writer::new(&target, &wish.prefix));
        while let page = reader.next_page().await?
            && !page.is_empty()
        {
            for entry in page.into_iter().filter(|entry| entry.key != WHOLE_MARK.as_bytes()) {
                progress.advance(entry.value.len());
                writer.put(entry).await?;
            }
        }
        writer.flush().await?;
        mark_as_whole(&target, &wish.prefix).await?;
        anyhow::Ok(target.count(&wish.prefix).await?.0)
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
        let entry = Entry { key: "ab".into(), value: "c".into(), lifetime: 258 };
        assert_eq!(read_all(b"\0\0\0\x02\0\0\0\x01\0\0\x01\x02abc").unwrap(), [entry]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn entries_come_back_and_a_cut_one_is_an_error(all in prop::collection::vec(any::<(Vec<u8>, Vec<u8>, u32)>(), 1..9)) {
            let all: Vec<_> = all.into_iter().map(|(key, value, lifetime)| Entry { key, value, lifetime }).collect();
            let mut file = Vec::new();
            all.iter().for_each(|entry| write(&mut file, entry).unwrap());
            prop_assert_eq!(read_all(&file).unwrap(), all);
            prop_assert!(read_all(&file[..file.len() - 1]).is_err());
        }
    }
}
