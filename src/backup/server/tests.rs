//! Runs the store on a loopback port, with a temporary directory as its volume.

use std::fs;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tempfile::TempDir;
use tokio::net::TcpListener;

use super::{quota::MAX_REQUESTS, *};
use crate::{
    api::matryoshka::{KeyAlgorithm, Usage},
    backup::{CONTENTS_FILE, Client, SNAPSHOT_FILE, protocol::Directory},
    pki::{self, AltName, Profile},
};

const TOKEN: &str = "operator";
const MIB: usize = 1 << 20;

struct Fixture {
    root: TempDir,
    server: Arc<Server>,
    address: SocketAddr,
}

impl Fixture {
    async fn start(quota: usize) -> Self {
        let root = TempDir::new().unwrap();
        let profile = Profile {
            common_name: "store".into(),
            alt_names: [AltName::Dns("store.test".into())].into(),
            usages: [Usage::Server].into(),
            ..Profile::lasting(false, KeyAlgorithm::EcdsaP256, "", &None, SignedDuration::ZERO).unwrap()
        };
        let mut files = pki::ensure(&profile, None, None, Timestamp::now()).unwrap().files;
        files.insert(TOKEN_FILE.into(), TOKEN.into());
        fs::create_dir(root.path().join("serving")).unwrap();
        files.iter().for_each(|(name, file)| fs::write(root.path().join("serving").join(name), file).unwrap());
        let mounts = Mounts { root: root.path().into() };
        let server = Arc::new(Server::new(mounts, None, quota as u64).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, accepting) = (listener.local_addr().unwrap(), server.clone());
        tokio::spawn(async move {
            while let Ok((stream, client)) = listener.accept().await {
                tokio::spawn(accepting.clone().handle(stream, client));
            }
        });
        Self { root, server, address }
    }

    fn client(&self, token: &str) -> Client {
        let authority = fs::read(self.root.path().join("serving/ca.crt")).unwrap();
        let url = format!("https://store.test:{}", self.address.port());
        Client::new(&url, &authority, token.into(), Some(self.address)).unwrap()
    }

    /// Creates the directory as the operator does, and returns a job's client for it.
    async fn job(&self, directory: &str) -> Client {
        self.client(TOKEN).write(&format!("{directory}/{OWNER_FILE}"), "{}").await.unwrap();
        self.client(&directory_token(TOKEN, directory))
    }
}

#[track_caller]
fn assert_refused<T>(result: anyhow::Result<T>, words: &str) {
    let error = format!("{:#}", result.map(drop).expect_err(words));
    assert!(error.contains(words), "{error}");
}

#[tokio::test]
async fn a_job_reaches_only_the_backup_files_of_its_own_directory() {
    let store = Fixture::start(MIB).await;
    let (own, neighbour) = (store.job("a/demo/1").await, store.job("b/demo/1").await);
    let theirs = format!("b/demo/1/{CONTENTS_FILE}");
    neighbour.write(&theirs, "theirs").await.unwrap();
    for client in [&own, &store.client(""), &store.client("guess")] {
        assert_refused(client.read(&theirs).await, "403");
        assert_refused(client.write(&theirs, "mine").await, "403");
        assert_refused(client.delete(&theirs).await, "403");
        assert_refused(client.list("a").await, "403");
    }
    for file in [OWNER_FILE, SEALED_KEY_FILE, "other"] {
        assert_refused(own.read(&format!("a/demo/1/{file}")).await, "403");
        assert_refused(own.write(&format!("a/demo/1/{file}"), "mine").await, "403");
    }
    let escape = format!("a/demo/1/..%2f..%2f..%2fb%2fdemo%2f1%2f{CONTENTS_FILE}");
    assert_eq!(store.client(TOKEN).read(&escape).await.unwrap(), None);
    assert_eq!(neighbour.read(&theirs).await.unwrap().unwrap(), b"theirs");
}

#[tokio::test]
async fn a_job_can_change_neither_a_complete_backup_nor_an_erased_one() {
    let store = Fixture::start(MIB).await;
    let (job, operator) = (store.job("a/demo/1").await, store.client(TOKEN));
    let file = |name| format!("a/demo/1/{name}");
    let listed = |is_complete| [Directory { path: "a/demo/1".into(), is_complete }];
    for name in [SNAPSHOT_FILE, CONTENTS_FILE, INDEX_FILE] {
        assert_eq!(operator.list("").await.unwrap(), listed(false));
        job.write(&file(name), "saved").await.unwrap();
    }
    assert_eq!(operator.list("a/demo").await.unwrap(), listed(true));
    assert_eq!(operator.list("a/dem").await.unwrap(), []);
    for name in BACKUP_FILES {
        assert_refused(job.write(&file(name), "forged").await, "is complete");
        assert_refused(job.delete(&file(name)).await, "is complete");
        assert_eq!(job.read(&file(name)).await.unwrap().unwrap(), b"saved");
        assert_eq!(job.size(&file(name)).await.unwrap(), Some(5));
    }
    for name in BACKUP_FILES.into_iter().chain([OWNER_FILE]) {
        operator.delete(&file(name)).await.unwrap();
    }
    assert_refused(job.write(&file(SNAPSHOT_FILE), "litter").await, "doesn't exist");
    assert_eq!(fs::read_dir(store.root.path().join("store/backups")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_namespace_at_its_limits_is_refused_and_stops_no_other() {
    let store = Fixture::start(8 * MIB).await;
    let [first, second, other] = ["a/demo/1", "a/demo/2", "b/demo/1"].map(|path| format!("{path}/{SNAPSHOT_FILE}"));
    let (one, two, neighbour) = (store.job("a/demo/1").await, store.job("a/demo/2").await, store.job("b/demo/1").await);
    assert_refused(one.write(&format!("a/demo/1/{INDEX_FILE}"), vec![0; 3 * MIB]).await, "limit of 2 MiB");
    // An open request keeps the namespace's count in memory, so this also checks how it is kept up to date.
    let open = store.server.storage.quotas.admit("a", false).unwrap();
    one.write(&first, vec![0; 5 * MIB]).await.unwrap();
    assert_refused(two.write(&second, vec![0; 5 * MIB]).await, "would exceed its quota of 8 MiB");
    neighbour.write(&other, vec![0; 5 * MIB]).await.unwrap();
    one.delete(&first).await.unwrap();
    two.write(&second, vec![0; 5 * MIB]).await.unwrap();
    drop(open);
    assert_refused(one.write(&first, vec![0; 5 * MIB]).await, "would exceed its quota");
    assert_eq!(fs::read_dir(store.root.path().join("store/uploads")).unwrap().count(), 0);

    let _open = Vec::from_iter((0..MAX_REQUESTS).map(|_| store.server.storage.quotas.admit("a", true).unwrap()));
    assert_refused(two.size(&second).await, "429");
    assert_eq!(neighbour.size(&other).await.unwrap(), Some(5 << 20));
    assert_eq!(store.client(TOKEN).size(&second).await.unwrap(), Some(5 << 20));
}
