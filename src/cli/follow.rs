//! Shows a backup, a restore or a rotation as it goes: a line for each new message, and on a terminal a bar for the pod at work.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::LogParams};
use tokio::time::sleep;

use super::{
    host::Host,
    hosted::{Hosted, is_routine},
    terminal::{self, Mark, sanitize, tell},
};
use crate::{
    api::{matryoshka::Backup, names},
    backup::Progress,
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
    host: &'a Host,
    started: Instant,
    timeout: Duration,
    shown: String,
}

impl<'a> Follower<'a> {
    pub fn new(host: &'a Host, waiting: &Waiting) -> Self {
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
            match (answer, hosted.condition("UpToDate")) {
                (Some(answer), _) if !answer.succeeded => {
                    self.wipe()?;
                    bail!("{}. The data of {name} is as it was", sanitize(&answer.message));
                }
                (Some(answer), _) if hosted.is("Ready") => return self.wipe().map(|()| sanitize(&answer.message)),
                (_, Some(state))
                    if hosted.is_observed() && ["InvalidSpec", "NotOwned"].contains(&state.reason.as_str()) =>
                {
                    self.wipe()?;
                    bail!(
                        "the request stands, and {name} goes on with it once this is mended: {}",
                        sanitize(&state.message)
                    );
                }
                _ if hosted.is("Suspended") => {
                    self.show("", &format!("{name} is suspended, so the request waits"), &[]).await?
                }
                (_, Some(state)) if state.status != "True" => self.show(&state.reason, &state.message, &apps).await?,
                _ => self.show("Working", "waiting for the operator", &[]).await?,
            }
        }
    }

    pub async fn rotation(&mut self, name: &str, token: &str) -> anyhow::Result<String> {
        let outcome =
            |hosted: &Hosted| match hosted.status.details.last_rotation.as_ref().filter(|it| it.token == token) {
                Some(answer) if !answer.succeeded => bail!("nothing was rotated: {}", sanitize(&answer.message)),
                answer => Ok(answer.map(|answer| sanitize(&answer.message))),
            };
        self.until(name, outcome).await
    }

    /// Shows what the control plane says is left to do, until there is an outcome.
    pub async fn until<T>(
        &mut self,
        name: &str,
        outcome: impl Fn(&Hosted) -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        loop {
            let hosted = self.host.control_plane(name).await?;
            match (outcome(&hosted).transpose(), hosted.condition("UpToDate")) {
                (Some(outcome), _) => return self.wipe().and(outcome),
                _ if hosted.is("Suspended") => {
                    self.show("", &format!("{name} is suspended, so the request waits"), &[]).await?
                }
                (_, Some(state)) if state.status != "True" => self.show(&state.reason, &state.message, &[]).await?,
                _ => self.show("Working", "waiting for the operator", &[]).await?,
            }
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
