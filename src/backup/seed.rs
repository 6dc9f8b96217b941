//! Turns a stopped member's volume into a new cluster of one.
//!
//! The new data is built beside the old and marked with the request's token, and two renames put it in place.
//! So a failure leaves the old data as it was, and a pod that is cut off anywhere can run again.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;

use super::{
    Mount, Progress, Seed, Workplace,
    format::KEY_DUMP,
    job::Unfinished,
    scratch::{self, Scratch},
    store::Store,
};

const MARK_FILE: &str = "rebuilt-for";

/// Clients may have seen any revision up to the moment of the loss, also in an earlier restore of the same backup.
/// So the new one comes from the clock, which runs faster than any etcd can write.
fn bump(revision: i64, now: Timestamp) -> i64 {
    const START_OF_2025: i64 = 1_735_689_600;
    ((now.as_second() - START_OF_2025) * 100_000 - revision).max(1_000_000_000)
}

fn database(place: &Workplace) -> PathBuf {
    place.directory(Mount::Member).join("data/member/snap/db")
}

/// None only if it has no data. What can't be read may be the best there is, so that is an error.
pub async fn revision_on_volume(place: &Workplace) -> anyhow::Result<Option<i64>> {
    let file = database(place);
    if !file.try_exists()? {
        return Ok(None);
    }
    let status = scratch::etcdutl(
        place,
        &["snapshot".as_ref(), "status".as_ref(), "--write-out=json".as_ref(), file.as_os_str()],
    )
    .await?;
    let status = match status {
        // A member that waits to join has made the file, but no log.
        Err(_) if !place.directory(Mount::Member).join("data/member/wal").try_exists()? => return Ok(None),
        status => status.map_err(|why| anyhow::anyhow!("etcdutl can't read its data: {why}"))?,
    };
    Ok(serde_json::from_slice::<serde_json::Value>(&status)?["revision"].as_i64().filter(|revision| *revision > 1))
}

pub async fn seed(place: &Workplace, wish: &Seed, store: Option<&Store>) -> anyhow::Result<()> {
    let volume = place.directory(Mount::Member);
    let [data, staged, previous] = ["data", "staged", "previous"].map(|name| volume.join(name));
    let is_marked =
        |directory: &Path| fs::read(directory.join(MARK_FILE)).is_ok_and(|mark| mark == wish.token.as_bytes());
    if is_marked(&data) {
        return Ok(());
    }
    if !is_marked(&staged) {
        remove(&staged)?;
        stage(place, wish, store, &staged).await.inspect_err(|_| drop(remove(&staged)))?;
    }
    let swap = || {
        if data.try_exists()? {
            remove(&previous)?;
            fs::rename(&data, &previous)?;
        }
        fs::rename(&staged, &data)?;
        File::open(&volume)?.sync_all()
    };
    swap().context(Unfinished)
}

fn remove(directory: &Path) -> std::io::Result<()> {
    if directory.try_exists()? { fs::remove_dir_all(directory) } else { Ok(()) }
}

async fn stage(place: &Workplace, wish: &Seed, store: Option<&Store>, staged: &Path) -> anyhow::Result<()> {
    let (file, (revision, seen)) = match store {
        Some(store) => {
            let file = place.directory(Mount::Scratch).join("snapshot.db");
            let index = store.download_proven(&place.keys()?, File::create(&file)?).await?;
            if index.payload == KEY_DUMP {
                Scratch::holding(place, KEY_DUMP, &file).await?.save_to(&file).await?;
            }
            // A dump's keys get revisions from 1, and the bump must pass the store's too.
            (file, if index.payload == KEY_DUMP { (0, index.revision) } else { (index.revision, index.revision) })
        }
        None => {
            let revision = revision_on_volume(place).await?.context("the volume has no sound data")?;
            (database(place), (revision, revision))
        }
    };
    Progress::begin("restoring", 0);
    let Seed { token, member, peer_url, is_clone } = wish;
    let flags = [
        format!("--name={member}"),
        format!("--initial-cluster={member}={peer_url}"),
        format!("--initial-advertise-peer-urls={peer_url}"),
        // It gives the cluster a new ID, which keeps out any old member that still runs.
        format!("--initial-cluster-token={token}"),
        format!("--bump-revision={}", bump(seen, Timestamp::now()) + seen - revision),
        "--mark-compacted".into(),
        // A member's own file has no hash, and a download's checksum shows that it is the snapshot that was proved.
        "--skip-hash-check".into(),
    ];
    scratch::restore(place, &file, staged, &flags).await?;
    if *is_clone {
        let scratch = Scratch::start(place, staged).await?;
        scratch.check_registry().await?;
        scratch.leave_out_nodes().await?;
        scratch.etcd.compact(scratch.etcd.count("").await?.0).await?;
        scratch.stop().await?;
    }
    let mut mark = File::create(staged.join(MARK_FILE))?;
    mark.write_all(token.as_bytes())?;
    Ok(mark.sync_all().and_then(|()| File::open(staged)?.sync_all())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_restore_of_one_backup_passes_all_that_followed_the_first() {
        let at = |text: &str| text.parse().unwrap();
        let [first, second] = ["2027-01-01T00:00:00Z", "2027-01-01T00:01:00Z"].map(|time| 500 + bump(500, at(time)));
        assert!(second > first + 60 * 50_000 && second < 1 << 53);
        assert_eq!(bump(first * 2, at("2027-01-01T00:00:00Z")), 1_000_000_000);
    }
}
