//! `matryoshka sleep` and `matryoshka wake`: ask the operator to scale a control plane to zero pods, or to start it.

use std::time::Duration;

use anyhow::{bail, ensure};

use super::{WaitOptions, follow::Follower, object_name, terminal};
use crate::{
    api::matryoshka::{SLEEP_ANNOTATION, SleepStage, UNTIL_WOKEN, WAKE_ANNOTATION},
    client::{ControlPlaneView, HostCluster, requests},
};

#[derive(clap::Args)]
pub struct Target {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    #[command(flatten)]
    options: WaitOptions,
}

#[derive(clap::Args)]
#[command(after_help = "Behind the shared gateway, the next connection wakes the control plane.")]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Sleep even if there are ready nodes, and ignore connections until `matryoshka wake` is run.
    #[arg(long)]
    until_woken: bool,
}

pub async fn sleep(Arguments { target, until_woken }: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let token = requests::new_token() + if until_woken { UNTIL_WOKEN } else { "" };
    let is_asleep =
        |control_plane: &ControlPlaneView| match control_plane.status.details.sleep.as_ref().map(|sleep| sleep.stage) {
            Some(SleepStage::Holding | SleepStage::Stopping) => Ok(false),
            Some(SleepStage::Asleep) => Ok(true),
            _ => bail!("the control plane was woken again at once. To keep clients from waking it, give --until-woken"),
        };
    send_and_wait(&target, &host, (SLEEP_ANNOTATION, &token), is_asleep).await?;
    target.print_result(&host, "asleep")
}

pub async fn wake(target: Target, host: HostCluster) -> anyhow::Result<()> {
    send_and_wait(&target, &host, (WAKE_ANNOTATION, &requests::new_token()), |control_plane| {
        Ok(control_plane.is_available())
    })
    .await?;
    target.print_result(&host, "ready")
}

/// Wakes the control plane for a command that needs its API, because only a connection through the shared gateway
/// would wake it otherwise.
pub async fn ensure_awake(host: &HostCluster, name: &str) -> anyhow::Result<()> {
    let Some(sleep) = host.control_plane(name).await?.status.details.sleep else { return Ok(()) };
    ensure!(!sleep.until_woken, "{name} sleeps until you run: matryoshka wake {name} -n {}", host.namespace);
    let target =
        Target { name: name.into(), options: WaitOptions { wait: true, timeout: Duration::from_mins(5).into() } };
    send_and_wait(&target, host, (WAKE_ANNOTATION, &requests::new_token()), |control_plane| {
        Ok(control_plane.status.details.sleep.is_none())
    })
    .await
}

impl Target {
    fn print_result(&self, host: &HostCluster, state: &str) -> anyhow::Result<()> {
        terminal::print(&match self.options.wait {
            true => format!("{} is {state}.\n", self.name),
            false => format!("To follow the progress, run: matryoshka status {} -n {}\n", self.name, host.namespace),
        })
    }
}

async fn send_and_wait(
    Target { name, options }: &Target,
    host: &HostCluster,
    (annotation, token): (&str, &str),
    is_done: impl Fn(&ControlPlaneView) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    requests::send(host, name, annotation, token).await?;
    if !options.wait {
        return Ok(());
    }
    let outcome = |control_plane: &ControlPlaneView| match control_plane.status.details.last_sleep_request.as_ref() {
        Some(result) if result.token == token && !result.succeeded => bail!("{}", terminal::sanitize(&result.message)),
        Some(result) if result.token == token => Ok(is_done(control_plane)?.then_some(())),
        _ => Ok(None),
    };
    Follower::new(host, options.timeout).until(name, outcome).await
}
