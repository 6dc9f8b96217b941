//! Shows a backup, a restore or a rotation as it goes: a line for each new message, and on a terminal a bar for the pod at work.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::LogParams};
use tokio::time::sleep;

use super::terminal::{self, Mark, sanitize, tell};
use crate::{
    api::{matryoshka::Backup, names},
    backup::Progress,
    client::{ControlPlaneView, HostCluster, is_routine},
    render::{backup::BackupInfo, control_plane::ChildNames},
};

#[derive(clap::Args)]
pub struct Waiting {
    /// How long to wait, as in 90s or 2h. The work goes on after that.
    #[arg(long, default_value = "1h", value_name = "DURATION")]
    pub timeout: kube::core::Duration,
}

#[derive(clap::Args)]
pub struct Consent {
    /// Don't ask. Without a terminal it is required.
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    pub fn get(&self, name: &str, warning: &str) -> anyhow::Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(io::stdin().is_terminal(), "{warning} Give --yes to go on");
        terminal::confirm(name, warning)
    }
}

pub struct Follower<'a> {
    host: &'a HostCluster,
    started: Instant,
    timeout: Duration,
    shown: String,
}

impl<'a> Follower<'a> {
    pub fn new(host: &'a HostCluster, waiting: &Waiting) -> Self {
        Self { host, started: Instant::now(), timeout: waiting.timeout.into(), shown: String::new() }
    }

    /// Fails on the first fault, although the operator goes on trying.
    pub async fn backup(&mut self, name: &str) -> anyhow::Result<(Backup, BackupInfo)> {
        let advice =
            format!("The operator keeps at it until you run: kubectl delete hcpb {name} -n {}", self.host.namespace);
        self.backup_with(name, &advice).await
    }

    /// `advice` follows a fault.
    pub async fn backup_with(&mut self, name: &str, advice: &str) -> anyhow::Result<(Backup, BackupInfo)> {
        loop {
            let backup = self.host.api::<Backup>().get(name).await?;
            let ready = backup.status.as_ref().and_then(|status| status.ready());
            let (reason, message) =
                ready.map_or(("Working", "waiting for the operator"), |it| (&it.reason, &it.message));
            match BackupInfo::of(backup.annotations())? {
                Some(note) if reason == "Ready" => return self.wipe().map(|()| (backup, note)),
                _ if is_routine(reason) => self.show(reason, message, &[names::app_label("Backup", name)]).await?,
                _ => {
                    self.wipe()?;
                    bail!("{}\n{advice}", sanitize(message));
                }
            }
        }
    }

    /// Until the request is answered, and the control plane is ready.
    pub async fn request(&mut self, name: &str, token: &str) -> anyhow::Result<String> {
        let members =
            (0..5).map(|ordinal| names::app_label("Rebuild", &format!("{}-{ordinal}", ChildNames::of(name).etcd)));
        let apps: Vec<String> = members.chain([names::app_label("Restore", name)]).collect();
        loop {
            let hosted = self.host.control_plane(name).await?;
            let answer = hosted.status.details.last_request.as_ref().filter(|answer| answer.token == token);
            match answer {
                Some(answer) if !answer.succeeded => {
                    self.wipe()?;
                    // An operation that has replaced this one may be changing the data.
                    let is_idle = hosted.status.details.operations.is_empty();
                    let unchanged = if is_idle { format!(". The data of {name} is as it was") } else { String::new() };
                    bail!("{}{unchanged}", sanitize(&answer.message));
                }
                Some(answer) if hosted.is_available() => return self.wipe().map(|()| sanitize(&answer.message)),
                _ if let Some(error) = hosted.blocking_spec_error() => {
                    self.wipe()?;
                    bail!("the request waits until you correct the spec of {name}: {}", sanitize(error));
                }
                _ => self.show_state(&hosted, &apps).await?,
            }
        }
    }

    pub async fn rotation(&mut self, name: &str, token: &str) -> anyhow::Result<String> {
        let outcome = |hosted: &ControlPlaneView| match hosted
            .status
            .details
            .last_rotation
            .as_ref()
            .filter(|it| it.token == token)
        {
            Some(answer) if !answer.succeeded => bail!("nothing was rotated: {}", sanitize(&answer.message)),
            answer => Ok(answer.map(|answer| sanitize(&answer.message))),
        };
        self.until(name, outcome).await
    }

    /// Shows what the control plane says is left to do, until there is an outcome.
    pub async fn until<T>(
        &mut self,
        name: &str,
        outcome: impl Fn(&ControlPlaneView) -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        loop {
            let hosted = self.host.control_plane(name).await?;
            match outcome(&hosted).transpose() {
                Some(outcome) => return self.wipe().and(outcome),
                None => self.show_state(&hosted, &[]).await?,
            }
        }
    }

    async fn show_state(&mut self, hosted: &ControlPlaneView, apps: &[String]) -> anyhow::Result<()> {
        let operation = hosted.status.details.operations.iter().find(|operation| operation.state.started_at.is_some());
        match (hosted.condition("UpToDate"), operation) {
            _ if hosted.is("Suspended") => {
                self.show("", &format!("{} is suspended, so the request waits", hosted.name()), &[]).await
            }
            // The condition is about the current spec, and the operation runs with the last valid one.
            (Some(state), Some(operation)) if state.reason == "InvalidSpec" => {
                self.show("Working", &operation.state.message, apps).await
            }
            (Some(state), _) if state.status != "True" => self.show(&state.reason, &state.message, apps).await,
            _ => self.show("Working", "waiting for the operator", &[]).await,
        }
    }

    async fn show(&mut self, reason: &str, message: &str, apps: &[String]) -> anyhow::Result<()> {
        if self.started.elapsed() > self.timeout {
            self.wipe()?;
            return Err(anyhow!("it isn't done yet, and the operator goes on: {}", sanitize(message)));
        }
        if self.shown != message {
            self.wipe()?;
            let mark = if is_routine(reason) { Mark::Waiting } else { Mark::Bad };
            tell(format!("{:>6.1}s  {mark} {}", self.started.elapsed().as_secs_f64(), sanitize(message)));
            self.shown = message.into();
        }
        if io::stderr().is_terminal() && !apps.is_empty() {
            let line = self.progress(apps).await.map(|progress| bar(&progress)).unwrap_or_default();
            write!(io::stderr(), "\r\x1b[K{line}")?;
        }
        sleep(Duration::from_millis(250)).await;
        Ok(())
    }

    /// None also for somebody who may not read logs.
    async fn progress(&self, apps: &[String]) -> Option<Progress> {
        let pods = self.host.api::<Pod>();
        let running = kube::api::ListParams::default().fields("status.phase=Running");
        let pod = pods
            .list(&running.labels(&format!("{} in ({})", names::APP_LABEL, apps.join(","))))
            .await
            .ok()?
            .items
            .pop()?;
        let last = LogParams { tail_lines: Some(1), container: Some("work".into()), ..Default::default() };
        serde_json::from_str(&pods.logs(&pod.name_any(), &last).await.ok()?).ok()
    }

    fn wipe(&self) -> anyhow::Result<()> {
        Ok(write!(io::stderr(), "{}", if io::stderr().is_terminal() { "\r\x1b[K" } else { "" })?)
    }
}

fn bar(Progress { step, done, total, .. }: &Progress) -> String {
    const WIDTH: u64 = 30;
    let Some(filled) = (done.min(total).saturating_mul(WIDTH)).checked_div(*total) else {
        return format!("         {}", sanitize(step));
    };
    let (full, empty) = ("█".repeat(filled as usize), "░".repeat((WIDTH - filled) as usize));
    format!("         {full}{empty} {} of {} MiB, {}", done.min(total) >> 20, total >> 20, sanitize(step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn a_bar_never_overflows() {
        let drawn = |done: u64, total: u64| bar(&yaml(&format!("{{step: s, done: {done}, total: {total}}}")));
        assert_eq!([1 << 20, 9 << 20].map(|done| drawn(done, 3 << 20).matches('█').count()), [10, 30]);
        assert_eq!(drawn(0, 0).trim(), "s");
    }
}
