//! Flags and helpers shared by the long-running commands.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::Context;
use clap::ValueEnum;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::runtime::{endpoints, metrics::Metrics};

#[derive(clap::Args)]
pub struct Logging {
    /// The format of the log, which is written to standard error.
    #[arg(long, value_enum, default_value_t = LogFormat::Text, value_name = "FORMAT")]
    log_format: LogFormat,
    /// The log level: error, warn, info or debug.
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Logging {
    /// Logs only this crate's events, because kube's log events can quote a response body, which may be a Secret.
    pub fn start(&self) {
        let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
        };
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("matryoshka", self.log_level))
            .init();
    }
}

#[derive(clap::Args)]
pub struct Endpoints {
    /// The address that serves /metrics, or 0 to disable it.
    #[arg(long, default_value = ":8080", value_name = "ADDRESS")]
    metrics_bind_address: String,
    /// A file with the bearer token that /metrics requires. Default: it requires none.
    #[arg(long, value_name = "FILE")]
    metrics_token_file: Option<PathBuf>,
    /// The address that serves /healthz and /readyz, or 0 to disable them.
    #[arg(long, default_value = ":8081", value_name = "ADDRESS")]
    health_probe_bind_address: String,
}

impl Endpoints {
    /// Starts both servers, and returns the flag that /readyz reports.
    pub async fn serve(&self, metrics: &Arc<Metrics>) -> anyhow::Result<Arc<AtomicBool>> {
        let is_ready = Arc::new(AtomicBool::new(false));
        let metrics = endpoints::metrics(metrics.clone(), self.metrics_token_file.clone());
        for (flag, name, address, routes) in [
            ("--metrics-bind-address", "metrics", &self.metrics_bind_address, metrics),
            (
                "--health-probe-bind-address",
                "health",
                &self.health_probe_bind_address,
                endpoints::health(is_ready.clone()),
            ),
        ] {
            let message = format!("{flag}: couldn't listen on {address:?}; give a free [host]:port, or 0 to disable");
            endpoints::serve(name, address, routes).await.context(message)?;
        }
        Ok(is_ready)
    }
}

/// Returns a future that completes on SIGTERM or SIGINT.
pub fn stop_requested() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[derive(clap::Args)]
pub struct Scope {
    /// Watch only these namespaces, separated by commas. Needs no permissions in other namespaces.
    #[arg(long, value_delimiter = ',', value_parser = super::object_name, value_name = "NAMESPACES")]
    namespaces: Vec<String>,
}

impl Scope {
    /// Returns the namespaces from `--namespaces` and `--namespace`. A single `None` means all namespaces.
    pub fn watched_namespaces(&self, namespace: Option<String>) -> Vec<Option<String>> {
        let namespaces: std::collections::BTreeSet<String> = self.namespaces.iter().cloned().chain(namespace).collect();
        if namespaces.is_empty() { vec![None] } else { namespaces.into_iter().map(Some).collect() }
    }
}

/// Returns the pod's name plus a random suffix, so that a restarted process has a new identity.
pub fn process_identity() -> anyhow::Result<String> {
    let mut random = [0; 4];
    aws_lc_rs::rand::fill(&mut random)?;
    Ok(format!("{}_{}", std::env::var("HOSTNAME").unwrap_or("matryoshka".into()), hex::encode(random)))
}
