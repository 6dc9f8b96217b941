//! `matryoshka sleep` and `matryoshka wake`.

use std::time::Duration;

use anyhow::{bail, ensure};

use super::{
    WaitOptions,
    follow::{Follower, Waiting},
    object_name, terminal,
};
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
    patience: WaitOptions,
}

#[derive(clap::Args)]
#[command(after_help = "Behind the shared gateway, the next connection wakes it.")]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Sleep although it has ready nodes, and let no connection wake it.
    #[arg(long)]
    until_woken: bool,
}

pub async fn sleep(Arguments { target, until_woken }: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let token = requests::new_token() + if until_woken { UNTIL_WOKEN } else { "" };
    let is_asleep = |hosted: &ControlPlaneView| match hosted.status.details.sleep.as_ref().map(|sleep| sleep.stage) {
        Some(SleepStage::Holding | SleepStage::Stopping) => Ok(false),
        Some(SleepStage::Asleep) => Ok(true),
        _ => bail!("it was woken at once. To keep its clients from doing that, give --until-woken"),
    };
    ask(&target, &host, (SLEEP_ANNOTATION, &token), is_asleep).await?;
    target.conclude(&host, "asleep")
}

pub async fn wake(target: Target, host: HostCluster) -> anyhow::Result<()> {
    ask(&target, &host, (WAKE_ANNOTATION, &requests::new_token()), |hosted| Ok(hosted.is_available())).await?;
    target.conclude(&host, "ready")
}

/// For a command that needs the API, and may have no gateway to wait in.
pub async fn rouse(host: &HostCluster, name: &str) -> anyhow::Result<()> {
    let Some(sleep) = host.control_plane(name).await?.status.details.sleep else { return Ok(()) };
    ensure!(!sleep.until_woken, "{name} sleeps until you run: matryoshka wake {name} -n {}", host.namespace);
    let target =
        Target { name: name.into(), patience: WaitOptions { wait: true, timeout: Duration::from_mins(5).into() } };
    ask(&target, host, (WAKE_ANNOTATION, &requests::new_token()), |hosted| Ok(hosted.status.details.sleep.is_none()))
        .await
}

impl Target {
    fn conclude(&self, host: &HostCluster, state: &str) -> anyhow::Result<()> {
        terminal::print(&match self.patience.wait {
            true => format!("{} is {state}.\n", self.name),
            false => format!("To follow it, run: matryoshka status {} -n {}\n", self.name, host.namespace),
        })
    }
}

async fn ask(
    Target { name, patience }: &Target,
    host: &HostCluster,
    (annotation, token): (&str, &str),
    is_done: impl Fn(&ControlPlaneView) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    requests::send(host, name, annotation, token).await?;
    if !patience.wait {
        return Ok(());
    }
    let outcome = |hosted: &ControlPlaneView| match hosted.status.details.last_sleep_request.as_ref() {
        Some(answer) if answer.token == token && !answer.succeeded => bail!("{}", terminal::sanitize(&answer.message)),
        Some(answer) if answer.token == token => Ok(is_done(hosted)?.then_some(())),
        _ => Ok(None),
    };
    Follower::new(host, &Waiting { timeout: patience.timeout }).until(name, outcome).await
}
