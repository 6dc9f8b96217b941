//! Runs etcdutl, and a temporary "scratch" etcd in which a backup is verified or edited, inside a backup job's pod.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    net::TcpListener,
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use tokio::process::{Child, Command};

use super::{
    JobEnvironment, Mount, Progress,
    dump::{self, REGISTRY},
    format::KEY_DUMP,
    job::Transient,
};
use crate::etcd::Connection;

/// A clone omits these keys, because they would let the source's nodes and credentials into it.
const NOT_CLONED: [&str; 10] = [
    "minions/",
    "csinodes/",
    "volumeattachments/",
    "leases/kube-node-lease/",
    "leases/kube-system/",
    "masterleases/",
    "certificatesigningrequests/",
    "secrets/kube-system/bootstrap-token-",
    "configmaps/kube-public/cluster-info",
    // API servers add their CAs to this ConfigMap, and never remove one.
    "configmaps/kube-system/extension-apiserver-authentication",
];

/// A clone also omits the objects that stand for disks and machines. Its controllers would otherwise use, and could
/// delete, those of the source. A custom resource's key starts with its API group.
const SOURCE_INFRASTRUCTURE: [&str; 13] = [
    "persistentvolumes/",
    "persistentvolumeclaims/",
    "snapshot.storage.k8s.io/volumesnapshots/",
    "snapshot.storage.k8s.io/volumesnapshotcontents/",
    "cluster.k8s.io/",
    "cluster.x-k8s.io/",
    "bootstrap.cluster.x-k8s.io/",
    "controlplane.cluster.x-k8s.io/",
    "infrastructure.cluster.x-k8s.io/",
    "karpenter.sh/nodeclaims/",
    "devops.k8s.io/",
    "matryoshka.onmetal.de/nodedeployments/",
    "matryoshka.onmetal.de/sshhosts/",
];

/// Returns the last line of the log that looks like an error, or else its last line.
fn error_line(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(log);
    let error = text.lines().rfind(|line| ["Error", "panic", "fatal"].iter().any(|word| line.contains(word)));
    error.or(text.lines().last()).unwrap_or("its log is empty").into()
}

/// The outer error means that etcdutl couldn't run or was killed. The inner error is etcdutl's own message.
pub async fn etcdutl(env: &JobEnvironment, arguments: &[&OsStr]) -> anyhow::Result<Result<Vec<u8>, String>> {
    let output = Command::new(env.programs.join("etcdutl")).args(arguments).kill_on_drop(true).output().await;
    let output = output.context("couldn't run etcdutl, which etcd's image must have")?;
    ensure!(output.status.code().is_some(), Transient(anyhow!("etcdutl was killed; it may need more memory")));
    Ok(if output.status.success() { Ok(output.stdout) } else { Err(error_line(&output.stderr)) })
}

pub async fn restore(env: &JobEnvironment, snapshot: &Path, data: &Path, flags: &[String]) -> anyhow::Result<()> {
    let mut arguments =
        vec!["snapshot".as_ref(), "restore".as_ref(), snapshot.as_os_str(), "--data-dir".as_ref(), data.as_os_str()];
    arguments.extend(flags.iter().map(OsStr::new));
    etcdutl(env, &arguments).await?.map(drop).or_else(|why| bail!("etcdutl couldn't restore the snapshot: {why}"))
}

/// A single-member etcd that only this pod and a port-forward to it can reach. Dropping this kills the process.
pub struct Scratch {
    pub etcd: Connection,
    process: Child,
}

impl Scratch {
    pub async fn start(env: &JobEnvironment, data: &Path) -> anyhow::Result<Self> {
        // The kernel chooses two free ports, which are released for etcd to bind.
        let listeners = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let [clients, peers] = [listeners[0].local_addr()?, listeners[1].local_addr()?];
        drop(listeners);
        let log = env.directory(Mount::Scratch).join("etcd.log");
        let mut process = Command::new(env.programs.join("etcd"))
            .arg("--data-dir")
            .arg(data)
            .args(["listen-client-urls", "advertise-client-urls"].map(|flag| format!("--{flag}=http://{clients}")))
            .arg(format!("--listen-peer-urls=http://{peers}"))
            .args(["--quota-backend-bytes=-1", "--heartbeat-interval=10", "--election-timeout=100"])
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .kill_on_drop(true)
            .spawn()
            .context("couldn't run etcd")?;
        loop {
            ensure!(
                process.try_wait()?.is_none(),
                "etcd doesn't start on the restored data: {}",
                error_line(&fs::read(&log)?)
            );
            if let Ok(etcd) = Connection::open_plain(clients).await
                && etcd.members().await.is_ok()
            {
                return Ok(Self { etcd, process });
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Starts an etcd with a backup's data, and removes the payload file.
    pub async fn with_backup(env: &JobEnvironment, payload: &str, file: &Path) -> anyhow::Result<Self> {
        Progress::begin("restoring into a scratch etcd", 0);
        let data = env.directory(Mount::Scratch).join("data");
        if payload != KEY_DUMP {
            restore(env, file, &data, &[]).await?;
            fs::remove_file(file)?;
            return Self::start(env, &data).await;
        }
        let scratch = Self::start(env, &data).await?;
        dump::fill(&scratch.etcd, file).await?;
        Ok(fs::remove_file(file).map(|()| scratch)?)
    }

    pub async fn save_to(self, file: &Path) -> anyhow::Result<()> {
        let mut snapshot = self.etcd.snapshot().await?;
        let mut file = File::create(file)?;
        while let Some(part) = snapshot.next().await? {
            file.write_all(&part)?;
        }
        self.stop().await
    }

    /// Fails unless the Kubernetes objects are under the default key prefix, [`REGISTRY`].
    pub async fn check_registry(&self) -> anyhow::Result<()> {
        let kube_system = self.etcd.count(&format!("{REGISTRY}namespaces/kube-system")).await?;
        ensure!(
            kube_system.keys > 0,
            "the backup's Kubernetes objects aren't under the etcd prefix /registry, so it can't be cloned or loaded \
             into a shared etcd"
        );
        Ok(())
    }

    pub async fn delete_uncloned_keys(&self) -> anyhow::Result<()> {
        for prefix in NOT_CLONED.iter().chain(&SOURCE_INFRASTRUCTURE) {
            self.etcd.delete(&format!("{REGISTRY}{prefix}")).await?;
        }
        Ok(())
    }

    /// Killing etcd is safe, because every acknowledged write is in its write-ahead log.
    pub async fn stop(mut self) -> anyhow::Result<()> {
        Ok(self.process.kill().await?)
    }
}
