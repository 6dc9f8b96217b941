//! Turns a stopped etcd member's volume into a new single-member cluster, from a backup or from the volume's own data.
//!
//! The new data is built beside the old and marked with the request's token, and two renames then swap them. A failure
//! therefore leaves the old data intact, and a pod that is interrupted at any point can run again.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;

use super::{
    JobEnvironment, Mount, Progress, Seed,
    format::KEY_DUMP,
    job::Unfinished,
    scratch::{self, Scratch},
    store::Store,
};

/// The file in a data directory that holds the token of the request for which the directory was built.
const MARK_FILE: &str = "rebuilt-for";

/// Returns how much to add to `revision`, so that the result exceeds every revision that a client may have seen.
///
/// Clients may have seen revisions from after the backup, even from an earlier restore of the same backup. The new
/// revision therefore follows the clock, at 100,000 per second, which is faster than any etcd can write.
fn revision_bump(revision: i64, now: Timestamp) -> i64 {
    const START_OF_2025: i64 = 1_735_689_600;
    ((now.as_second() - START_OF_2025) * 100_000 - revision).max(1_000_000_000)
}

fn database(env: &JobEnvironment) -> PathBuf {
    env.directory(Mount::Member).join("data/member/snap/db")
}

/// Returns None only if the volume has no data. Unreadable data is an error, because it may be the best copy left.
pub async fn revision_on_volume(env: &JobEnvironment) -> anyhow::Result<Option<i64>> {
    let file = database(env);
    if !file.try_exists()? {
        return Ok(None);
    }
    let status =
        scratch::etcdutl(env, &["snapshot".as_ref(), "status".as_ref(), "--write-out=json".as_ref(), file.as_os_str()])
            .await?;
    let status = match status {
        // A member that is waiting to join has created the database file, but no write-ahead log.
        Err(_) if !env.directory(Mount::Member).join("data/member/wal").try_exists()? => return Ok(None),
        status => status.map_err(|why| anyhow::anyhow!("etcdutl can't read the member's data: {why}"))?,
    };
    // A new etcd starts at revision 1, so that revision means that no key was ever written.
    Ok(serde_json::from_slice::<serde_json::Value>(&status)?["revision"].as_i64().filter(|revision| *revision > 1))
}

/// Restores the backup in `store`, or the member's own data if `store` is None. The old data moves to `previous`.
pub async fn seed(env: &JobEnvironment, request: &Seed, store: Option<&Store>) -> anyhow::Result<()> {
    let volume = env.directory(Mount::Member);
    let [data, staged, previous] = ["data", "staged", "previous"].map(|name| volume.join(name));
    let is_marked =
        |directory: &Path| fs::read(directory.join(MARK_FILE)).is_ok_and(|mark| mark == request.token.as_bytes());
    if is_marked(&data) {
        return Ok(());
    }
    if !is_marked(&staged) {
        remove(&staged)?;
        stage(env, request, store, &staged).await.inspect_err(|_| drop(remove(&staged)))?;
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

/// Builds the new data directory in `staged`, and writes the request's token into it as the last step.
async fn stage(env: &JobEnvironment, request: &Seed, store: Option<&Store>, staged: &Path) -> anyhow::Result<()> {
    // The two revisions differ only for a dump, which holds one control plane's keys from a shared etcd.
    let (file, (file_revision, source_revision)) = match store {
        Some(store) => {
            let file = env.directory(Mount::Scratch).join("snapshot.db");
            let index = store.download_verified(&env.keys()?, File::create(&file)?).await?;
            if index.payload == KEY_DUMP {
                Scratch::with_backup(env, KEY_DUMP, &file).await?.save_to(&file).await?;
            }
            // A dump's keys get new revisions that start at 1, but clients have seen the shared etcd's revisions.
            (file, if index.payload == KEY_DUMP { (0, index.revision) } else { (index.revision, index.revision) })
        }
        None => {
            let revision = revision_on_volume(env).await?.context("the volume has no usable data")?;
            (database(env), (revision, revision))
        }
    };
    Progress::begin("restoring", 0);
    let Seed { token, member, peer_url, is_clone, .. } = request;
    let flags = [
        format!("--name={member}"),
        format!("--initial-cluster={member}={peer_url}"),
        format!("--initial-advertise-peer-urls={peer_url}"),
        // The token gives the cluster a new ID, which keeps out any old member that is still running.
        format!("--initial-cluster-token={token}"),
        format!(
            "--bump-revision={}",
            revision_bump(source_revision, Timestamp::now()) + source_revision - file_revision
        ),
        "--mark-compacted".into(),
        // A member's own file has no hash, and a download has already been verified against its checksum.
        "--skip-hash-check".into(),
    ];
    scratch::restore(env, &file, staged, &flags).await?;
    if *is_clone {
        let scratch = Scratch::start(env, staged).await?;
        scratch.check_registry().await?;
        scratch.delete_uncloned_keys().await?;
        // Until a compaction, a client could still read the deleted keys at an earlier revision.
        let current_revision = scratch.etcd.count("").await?.revision;
        scratch.etcd.compact(current_revision).await?;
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
    fn a_second_restore_of_one_backup_exceeds_every_revision_written_after_the_first() {
        let at = |text: &str| text.parse().unwrap();
        let [first, second] =
            ["2027-01-01T00:00:00Z", "2027-01-01T00:01:00Z"].map(|time| 500 + revision_bump(500, at(time)));
        assert!(second > first + 60 * 50_000 && second < 1 << 53);
        assert_eq!(revision_bump(first * 2, at("2027-01-01T00:00:00Z")), 1_000_000_000);
    }
}
