//! `matryoshka connect`: runs a command or a shell with a temporary kubeconfig for a tenant.

use std::{
    ffi::OsString,
    io::Write,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode},
};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::{access::Access, login::Login, object_name, terminal::tell};
use crate::{client::HostCluster, util::encoding::to_yaml};

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// Always use a port-forward through the host cluster, without trying the endpoint first.
    #[arg(long)]
    port_forward: bool,
    /// The command to run with KUBECONFIG set. Its exit status is passed on. Default: $SHELL.
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    login: Login,
}

pub async fn run(
    Arguments { name, port_forward, mut command, login }: Arguments,
    host: HostCluster,
) -> anyhow::Result<ExitCode> {
    let credential = login.credential(&host, &name).await?;
    let access = Access::open(&host, &credential, !port_forward).await?;
    let mut file = tempfile::Builder::new().prefix("matryoshka-").suffix(".kubeconfig").tempfile()?;
    file.write_all(to_yaml(&access.kubeconfig).as_bytes())?;
    if command.is_empty() {
        let suffix = if access.is_forwarded { ", through a port-forward" } else { "" };
        tell(format!("In this shell, kubectl talks to {name}{suffix}. Type exit to leave."));
        command.push(std::env::var_os("SHELL").unwrap_or("sh".into()));
    }

    // The child handles Ctrl-C. On SIGTERM and SIGHUP we return normally, so that the kubeconfig file is deleted.
    let _interrupts = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut child = Command::new(&command[0]);
    child.args(&command[1..]).env("KUBECONFIG", file.path());
    let child = tokio::process::Command::from(child).kill_on_drop(true).spawn();
    let mut child = child.with_context(|| format!("couldn't run {:?}", command[0]))?;
    let code = tokio::select! {
        status = child.wait() => status.map(|status| status.code().or(status.signal().map(|number| 128 + number)))?,
        _ = terminate.recv() => Some(143),
        _ = hang_up.recv() => Some(129),
    };
    Ok(super::exit_code(code))
}
