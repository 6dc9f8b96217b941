//! `matryoshka helper`: the commands that run inside the pods that the operator creates.
//!
//! `probe` checks, from inside its container, a server that the kubelet can't probe. The official images have no shell
//! and no HTTP client, so an init container copies this program in. The probe's token never leaves the pod, and has
//! only the permissions of any authenticated user.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Context;
use http::{Request, header::AUTHORIZATION};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{Client, Config};

use super::daemon::{Logging, process_identity, stop_requested};
use crate::{
    backup::{JobEnvironment, server},
    net::{agent, local_address, sidecar},
    render::quantity,
};

/// Internal commands that run inside the pods that the operator creates.
#[derive(clap::Parser)]
#[command(name = "matryoshka helper")]
pub enum Command {
    /// Copy this program into a directory, and generate a token for its probes.
    Install {
        #[arg(long)]
        directory: PathBuf,
        /// Where to write `token` for the probe, and `token.csv` for the API server.
        #[arg(long)]
        token_directory: Option<PathBuf>,
        /// A file of static tokens to include in `token.csv`.
        #[arg(long)]
        token_auth_file: Option<PathBuf>,
    },
    /// Request a health endpoint, and fail unless it succeeds.
    Probe {
        #[arg(long)]
        address: SocketAddr,
        #[arg(long)]
        path: String,
        #[arg(long)]
        token_directory: Option<PathBuf>,
    },
    /// Proxy an API server's traffic, and accept tunnels from node agents.
    Sidecar {
        #[command(flatten)]
        options: sidecar::Options,
        #[command(flatten)]
        logging: Logging,
    },
    /// Keep a node's tunnels open, and forward its pods' traffic to the API server.
    Agent {
        #[command(flatten)]
        options: agent::Options,
        #[command(flatten)]
        logging: Logging,
    },
    /// Run a job on a backup, or on a stopped etcd member's volume.
    Job {
        /// The job, as JSON.
        job: String,
        #[command(flatten)]
        options: JobEnvironment,
    },
    /// Serve the platform's backup store.
    BackupStore {
        #[command(flatten)]
        options: server::Options,
        /// The most that one namespace may store, such as 20Gi.
        #[arg(long, value_parser = |text: &str| quantity::bytes(&Quantity(text.into())).ok_or("give a size, such as 20Gi"))]
        quota: u64,
        #[command(flatten)]
        logging: Logging,
    },
    /// Add an address to the loopback interface.
    AddAddress { address: IpAddr },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Install { directory, token_directory, token_auth_file } => {
            fs::copy(std::env::current_exe()?, directory.join("matryoshka")).context("couldn't copy the helper")?;
            token_directory.map_or(Ok(()), |directory| write_token(&directory, token_auth_file.as_deref()))
        }
        Command::Probe { address, path, token_directory } => probe(address, &path, token_directory).await,
        Command::Sidecar { options, logging } => {
            logging.start();
            sidecar::run(options, process_identity()?, stop_requested()?).await
        }
        Command::Agent { options, logging } => {
            logging.start();
            agent::run(options, stop_requested()?).await
        }
        Command::Job { job, options } => options.run(serde_json::from_str(&job)?).await,
        Command::BackupStore { options, quota, logging } => {
            logging.start();
            server::run(options, quota, stop_requested()?).await
        }
        Command::AddAddress { address } => {
            local_address::add(address).with_context(|| format!("couldn't add {address}"))
        }
    }
}

fn write_token(directory: &Path, token_auth_file: Option<&Path>) -> anyhow::Result<()> {
    let token = hex::encode(crate::pki::random::<32>()?);
    let read = |path: &Path| fs::read(path).with_context(|| format!("couldn't read {}", path.display()));
    let mut tokens = token_auth_file.map(read).transpose()?.unwrap_or_default();
    tokens.extend(format!("\n{token},matryoshka:probe,matryoshka:probe\n").bytes());
    fs::write(directory.join("token.csv"), tokens)?;
    Ok(fs::write(directory.join("token"), token)?)
}

async fn probe(address: SocketAddr, path: &str, token_directory: Option<PathBuf>) -> anyhow::Result<()> {
    // Like the kubelet, the probe doesn't verify the server's certificate. The server is in the same pod.
    let mut config = Config::new(format!("https://{address}").parse()?);
    config.accept_invalid_certs = true;
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    let mut request = Request::get(path);
    if let Some(directory) = token_directory {
        request = request.header(AUTHORIZATION, format!("Bearer {}", fs::read_to_string(directory.join("token"))?));
    }
    let response = Client::try_from(config)?.send(request.body(Vec::new().into())?).await?;
    let status = response.status();
    let body = response.into_body().collect_bytes().await?;
    let failures: Vec<&str> = str::from_utf8(&body)?.lines().filter(|line| line.starts_with("[-]")).collect();
    anyhow::ensure!(status.is_success(), "{path} answered {status} {}", failures.join(", "));
    Ok(())
}
