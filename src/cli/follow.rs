//! Shows the progress of a backup, a restore or a rotation: a line for each new message, and on a terminal a progress
//! bar for the job, which is the pod that saves or loads the data.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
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

/// The backup store has one pod, so it doesn't answer during an upgrade of the chart. A command waits this long for it.
const STORE_RESTART_TIME: Duration = Duration::from_mins(1);

#[derive(clap::Args)]
pub struct FollowOptions {
    /// How long to wait, such as 90s or 2h. The operation continues after the timeout.
    #[arg(long, value_parser = super::parse_timeout, default_value = "1h", value_name = "DURATION")]
    pub timeout: kube::core::Duration,
}

#[derive(clap::Args)]
pub struct Confirmation {
    /// Don't ask for confirmation. Without a terminal, a command that would ask fails unless it has this flag.
    #[arg(short, long)]
    pub yes: bool,
}

impl Confirmation {
    pub fn require(&self, name: &str, warning: &str) -> anyhow::Result<()> {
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
    last_message: String,
}

impl<'a> Follower<'a> {
    pub fn new(host: &'a HostCluster, timeout: kube::core::Duration) -> Self {
        Self { host, started: Instant::now(), timeout: timeout.into(), last_message: String::new() }
    }

    /// Waits until a Backup that the command has just requested is ready. Returns the first failure, although the
    /// operator keeps retrying.
    pub async fn await_new_backup(&mut self, name: &str) -> anyhow::Result<(Backup, BackupInfo)> {
        let advice =
            format!("The operator keeps retrying until you run: kubectl delete hcpb {name} -n {}", self.host.namespace);
        self.await_backup(name, &advice).await
    }

    /// A failure doesn't advise deleting the Backup, because its data may be intact.
    pub async fn await_backup_to_restore(&mut self, name: &str) -> anyhow::Result<(Backup, BackupInfo)> {
        self.await_backup(name, "Nothing was restored").await
    }

    /// Waits until the Backup is ready, and appends `advice` to the message of a failure.
    pub async fn await_backup(&mut self, name: &str, advice: &str) -> anyhow::Result<(Backup, BackupInfo)> {
        let mut outage_began = None;
        loop {
            let backup = self.host.api::<Backup>().get_opt(name).await?.with_context(|| {
                let namespace = &self.host.namespace;
                format!("there is no Backup {name:?}; to list them, run: matryoshka backups -n {namespace}")
            })?;
            let ready = backup.status.as_ref().and_then(|status| status.ready());
            let (reason, message) =
                ready.map_or(("Working", "waiting for the operator"), |ready| (&ready.reason, &ready.message));
            let may_be_restart = reason == "BackupStoreUnavailable"
                && outage_began.get_or_insert_with(Instant::now).elapsed() < STORE_RESTART_TIME;
            match BackupInfo::from_annotations(backup.annotations())? {
                Some(info) if reason == "Ready" => return self.clear_line().map(|()| (backup, info)),
                _ if is_routine(reason) || may_be_restart => {
                    self.show(reason, message, &[names::app_label("Backup", name)]).await?
                }
                _ => {
                    self.clear_line()?;
                    bail!("{}\n{advice}", sanitize(message));
                }
            }
        }
    }

    /// Waits until the restore or recovery that `token` identifies has succeeded, and the control plane is ready.
    /// Returns a summary for the user: the result's message, followed by the control plane's state.
    pub async fn await_request(&mut self, name: &str, token: &str) -> anyhow::Result<String> {
        let rebuild_apps =
            (0..5).map(|ordinal| names::app_label("Rebuild", &format!("{}-{ordinal}", ChildNames::of(name).etcd)));
        let job_apps: Vec<String> = rebuild_apps.chain([names::app_label("Restore", name)]).collect();
        loop {
            let control_plane = self.host.control_plane(name).await?;
            let result = control_plane.status.details.last_request.as_ref().filter(|result| result.token == token);
            match result {
                Some(result) if !result.succeeded => {
                    self.clear_line()?;
                    // An operation that has replaced this one may be changing the data.
                    let is_idle = control_plane.status.details.operations.is_empty();
                    let unchanged = if is_idle { format!(". The data of {name} is as it was") } else { String::new() };
                    bail!("{}{unchanged}", sanitize(&result.message));
                }
                Some(result) if control_plane.is_available() => {
                    self.clear_line()?;
                    let state = match control_plane.status.ready().filter(|_| !control_plane.is("Ready")) {
                        Some(refusal) => format!("serves with its last valid spec. Correct this: {}", refusal.message),
                        None => "is ready.".into(),
                    };
                    return Ok(sanitize(&format!("{}. {name} {state}", result.message)));
                }
                _ if let Some(error) = control_plane.blocking_spec_error() => {
                    self.clear_line()?;
                    bail!("the request waits until you correct the spec of {name}: {}", sanitize(error));
                }
                _ => self.show_state(&control_plane, &job_apps).await?,
            }
        }
    }

    pub async fn await_rotation(&mut self, name: &str, token: &str) -> anyhow::Result<String> {
        let outcome = |control_plane: &ControlPlaneView| match &control_plane.status.details.last_rotation {
            Some(result) if result.token == token && result.succeeded => Ok(Some(sanitize(&result.message))),
            Some(result) if result.token == token => bail!("nothing was rotated: {}", sanitize(&result.message)),
            _ => Ok(None),
        };
        self.until(name, outcome).await
    }

    /// Shows the control plane's progress until `outcome` returns a value or an error.
    pub async fn until<T>(
        &mut self,
        name: &str,
        outcome: impl Fn(&ControlPlaneView) -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        loop {
            let control_plane = self.host.control_plane(name).await?;
            match outcome(&control_plane).transpose() {
                Some(outcome) => return self.clear_line().and(outcome),
                None => self.show_state(&control_plane, &[]).await?,
            }
        }
    }

    async fn show_state(&mut self, control_plane: &ControlPlaneView, job_apps: &[String]) -> anyhow::Result<()> {
        let operation =
            control_plane.status.details.operations.iter().find(|operation| operation.state.started_at.is_some());
        match (control_plane.condition("UpToDate"), operation) {
            _ if control_plane.is("Suspended") => {
                let message = format!(
                    "{} is suspended, so the request waits; its Suspended condition names the setting to remove",
                    control_plane.name()
                );
                self.show("", &message, &[]).await
            }
            // The operation continues with the last valid spec, so its message says more than the condition's.
            (Some(state), Some(operation)) if state.reason == "InvalidSpec" => {
                self.show("Working", &operation.state.message, job_apps).await
            }
            (Some(state), _) if state.status != "True" => self.show(&state.reason, &state.message, job_apps).await,
            _ => self.show("Working", "waiting for the operator", &[]).await,
        }
    }

    /// Prints the message if it is new, draws the progress bar, and waits until the next poll. Fails after the timeout.
    async fn show(&mut self, reason: &str, message: &str, job_apps: &[String]) -> anyhow::Result<()> {
        if self.started.elapsed() > self.timeout {
            self.clear_line()?;
            bail!("timed out, but the operator continues in the background: {}", sanitize(message));
        }
        if self.last_message != message {
            self.clear_line()?;
            let mark = if is_routine(reason) { Mark::Waiting } else { Mark::Bad };
            tell(format!("{:>6.1}s  {mark} {}", self.started.elapsed().as_secs_f64(), sanitize(message)));
            self.last_message = message.into();
        }
        if io::stderr().is_terminal() && !job_apps.is_empty() {
            let line = self.progress(job_apps).await.map(|progress| progress_bar(&progress)).unwrap_or_default();
            write!(io::stderr(), "\r\x1b[K{line}")?;
        }
        sleep(Duration::from_millis(250)).await;
        Ok(())
    }

    /// Reads the last log line of the job's pod. Returns None if no pod is running, or the user may not read logs.
    async fn progress(&self, job_apps: &[String]) -> Option<Progress> {
        let pods = self.host.api::<Pod>();
        let running = kube::api::ListParams::default().fields("status.phase=Running");
        let pod = pods
            .list(&running.labels(&format!("{} in ({})", names::APP_LABEL, job_apps.join(","))))
            .await
            .ok()?
            .items
            .pop()?;
        let last_line = LogParams { tail_lines: Some(1), container: Some("work".into()), ..Default::default() };
        serde_json::from_str(&pods.logs(&pod.name_any(), &last_line).await.ok()?).ok()
    }

    fn clear_line(&self) -> anyhow::Result<()> {
        Ok(write!(io::stderr(), "{}", if io::stderr().is_terminal() { "\r\x1b[K" } else { "" })?)
    }
}

fn progress_bar(Progress { step, done, total, .. }: &Progress) -> String {
    const WIDTH: u64 = 30;
    let Some(filled) = (done.min(total).saturating_mul(WIDTH)).checked_div(*total) else {
        return format!("         {}", sanitize(step));
    };
    let full = "█".repeat(filled as usize);
    let empty = "░".repeat((WIDTH - filled) as usize);
    format!("         {full}{empty} {} of {} MiB, {}", done.min(total) >> 20, total >> 20, sanitize(step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn the_progress_bar_never_overflows() {
        let drawn = |done: u64, total: u64| progress_bar(&yaml(&format!("{{step: s, done: {done}, total: {total}}}")));
        assert_eq!([1 << 20, 9 << 20].map(|done| drawn(done, 3 << 20).matches('█').count()), [10, 30]);
        assert_eq!(drawn(0, 0).trim(), "s");
    }
}
