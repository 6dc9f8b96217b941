//! etcd's own programs, run inside the pod.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Write,
    net::TcpListener,
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::process::{Child, Command};

use super::{
    Mount, Progress, Workplace,
    dump::{self, REGISTRY},
    format::KEY_DUMP,
};
use crate::etcd::Connection;

/// What would let the source's nodes and credentials into a clone.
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
    // API servers add their CAs to this, and remove none.
    "configmaps/kube-system/extension-apiserver-authentication",
];

fn last_line(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(log);
    let telling = text.lines().rfind(|line| ["Error", "panic", "fatal"].iter().any(|word| line.contains(word)));
    telling.or(text.lines().last()).unwrap_or("it said nothing").into()
}

/// The outer error is that it couldn't run or was killed, and the inner that it refused.
pub async fn etcdutl(place: &Workplace, arguments: &[&OsStr]) -> anyhow::Result<Result<Vec<u8>, String>> {
    let output = Command::new(place.programs.join("etcdutl")).args(arguments).kill_on_drop(true).output().await;
    let output = output.context("couldn't run etcdutl, which etcd's image must have")?;
    ensure!(output.status.code().is_some(), "etcdutl was killed; it may need more memory");
    Ok(if output.status.success() { Ok(output.stdout) } else { Err(last_line(&output.stderr)) })
}

pub async fn restore(place: &Workplace, snapshot: &Path, data: &Path, flags: &[String]) -> anyhow::Result<()> {
    let mut arguments =
        vec!["snapshot".as_ref(), "restore".as_ref(), snapshot.as_os_str(), "--data-dir".as_ref(), data.as_os_str()];
    arguments.extend(flags.iter().map(OsStr::new));
    etcdutl(place, &arguments).await?.map(drop).or_else(|why| bail!("etcdutl couldn't restore the snapshot: {why}"))
}

/// A single member that only this pod can reach. Dropping it kills it.
pub struct Scratch {
    pub etcd: Connection,
    process: Child,
}

impl Scratch {
    pub async fn start(place: &Workplace, data: &Path) -> anyhow::Result<Self> {
        let free = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
        let (clients, peers) = (free.0.local_addr()?, free.1.local_addr()?);
        drop(free);
        let log = place.directory(Mount::Scratch).join("etcd.log");
        let mut process = Command::new(place.programs.join("etcd"))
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
                last_line(&fs::read(&log)?)
            );
            if let Ok(etcd) = Connection::open_plain(clients).await
                && etcd.members().await.is_ok()
            {
                return Ok(Self { etcd, process });
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// With a backup's data, whose file is then removed.
    pub async fn holding(place: &Workplace, payload: &str, file: &Path) -> anyhow::Result<Self> {
        Progress::begin("restoring into a scratch etcd", 0);
        let data = place.directory(Mount::Scratch).join("data");
        if payload != KEY_DUMP {
            restore(place, file, &data, &[]).await?;
            fs::remove_file(file)?;
            return Self::start(place, &data).await;
        }
        let scratch = Self::start(place, &data).await?;
        dump::fill(&scratch.etcd, file).await?;
        Ok(fs::remove_file(file).map(|()| scratch)?)
    }

    pub async fn save_to(self, file: &Path) -> anyhow::Result<()> {
        let (mut snapshot, mut file) = (self.etcd.snapshot().await?, File::create(file)?);
        while let Some(part) = snapshot.next().await? {
            file.write_all(&part)?;
        }
        self.stop().await
    }

    pub async fn check_registry(&self) -> anyhow::Result<()> {
        let (_, found) = self.etcd.count(&format!("{REGISTRY}namespaces/kube-system")).await?;
        ensure!(found > 0, "the data isn't under /registry, so it can be neither cloned nor shared");
        Ok(())
    }

    pub async fn leave_out_nodes(&self) -> anyhow::Result<()> {
        for prefix in NOT_CLONED {
            self.etcd.delete(&format!("{REGISTRY}{prefix}")).await?;
        }
        Ok(())
    }

    /// What it has acknowledged is in its log.
    pub async fn stop(mut self) -> anyhow::Result<()> {
        Ok(self.process.kill().await?)
    }
}
