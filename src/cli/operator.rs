//! `matryoshka operator`.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Context;
use clap::{ArgAction, ValueEnum};
use kube::{Api, Client, Config};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::{Platform, host::Choice, object_name};
use crate::{
    controllers,
    render::inputs::hex,
    runtime::{Runtime, endpoints, lease::Election, metrics::Metrics},
};

#[derive(clap::Args)]
#[command(after_help = "It serves all namespaces, unless --namespace names one.")]
pub struct Arguments {
    /// The controllers to run, separated by commas: `*` for all, `-name` to leave one out. Each is named after its
    /// kind, in lower case.
    #[arg(long, default_value = "*", value_delimiter = ',', allow_hyphen_values = true, value_name = "NAMES")]
    controllers: Vec<String>,
    /// Where to serve /metrics; 0 for nowhere.
    #[arg(long, default_value = ":8080", value_name = "ADDRESS")]
    metrics_bind_address: String,
    /// Where to serve /healthz and /readyz; 0 for nowhere.
    #[arg(long, default_value = ":8081", value_name = "ADDRESS")]
    health_probe_bind_address: String,
    /// Work only while holding a Lease, so that several replicas can run.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(default_value_t = false, default_missing_value = "true")]
    leader_elect: bool,
    /// The Lease's name. The default is that of onmetal's operator, so that the two never work at once.
    #[arg(long, default_value = "ac80ddf4.onmetal.de", value_parser = object_name, value_name = "NAME")]
    leader_election_id: String,
    /// The Lease's namespace. Default: the pod's, or the context's.
    #[arg(long, value_parser = object_name, value_name = "NAMESPACE")]
    leader_election_namespace: Option<String>,
    /// How to write the log, which goes to standard error.
    #[arg(long, value_enum, default_value_t = LogFormat::Text, value_name = "FORMAT")]
    log_format: LogFormat,
    /// error, warn, info or debug.
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
    #[command(flatten)]
    platform: Platform,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub async fn run(arguments: Arguments, host: Choice) -> anyhow::Result<()> {
    let enabled = choose_controllers(&arguments.controllers)?;
    start_logging(arguments.log_format, arguments.log_level);
    let stop_requested = stop_requested()?;
    let config = host.config().await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), host = %config.cluster_url, "starting");

    let (metrics, is_ready) = (Metrics::new(), Arc::new(AtomicBool::new(false)));
    for (flag, name, address, routes) in [
        ("--metrics-bind-address", "metrics", &arguments.metrics_bind_address, endpoints::metrics(metrics.clone())),
        (
            "--health-probe-bind-address",
            "health",
            &arguments.health_probe_bind_address,
            endpoints::health(is_ready.clone()),
        ),
    ] {
        let cure = || format!("{flag}: couldn't listen on {address:?}; give a free host:port or :port, or 0 for none");
        endpoints::serve(name, address, routes).await.with_context(cure)?;
    }

    let identity = identity()?;
    let mut election = arguments.leader_elect.then(|| election(&arguments, &config, &identity)).transpose()?;
    let runtime = Runtime::new(Client::try_from(config)?, host.namespace, metrics.clone(), identity);
    let lead = async {
        if let Some(election) = &mut election {
            // A standby is ready, or a rolling update would wait for it for ever.
            election.win(|| is_ready.store(true, Ordering::Relaxed)).await;
        }
        metrics.leader.set(1);
        is_ready.store(false, Ordering::Relaxed);
        let (runtime, is_ready) = (runtime.clone(), is_ready.clone());
        tokio::spawn(async move {
            controllers::start(&runtime, &enabled, arguments.platform.into()).await;
            is_ready.store(true, Ordering::Relaxed);
            tracing::info!("ready");
        });
        match &mut election {
            Some(election) => election.keep().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        () = lead => anyhow::bail!("lost the Lease; exiting, so that two replicas never work at once"),
        () = stop_requested => tracing::info!("stopping"),
    }
    if let (true, Some(election)) = (runtime.stop().await, election) {
        election.resign().await;
    }
    Ok(())
}

fn choose_controllers(choices: &[String]) -> anyhow::Result<BTreeSet<&'static str>> {
    let choices: Vec<String> = choices.iter().map(|choice| choice.trim().to_lowercase()).collect();
    let known: Vec<&str> = controllers::names().collect();
    if let Some(unknown) = choices.iter().find(|each| *each != "*" && !known.contains(&each.trim_start_matches('-'))) {
        anyhow::bail!("--controllers: there is no {unknown:?}; choose from {}", known.join(", "));
    }
    let has = |choice: &str| choices.iter().any(|each| each == choice);
    let by_default = has("*") || choices.iter().all(|each| each.starts_with('-'));
    let chosen: BTreeSet<_> =
        known.into_iter().filter(|name| (by_default || has(name)) && !has(&format!("-{name}"))).collect();
    anyhow::ensure!(!chosen.is_empty(), "--controllers: that leaves none to run");
    Ok(chosen)
}

/// Only our own lines: the client library's can quote the body of a response, which may be a Secret.
fn start_logging(format: LogFormat, level: LevelFilter) {
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("matryoshka", level)).init();
}

fn stop_requested() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The pod's name, and a suffix that tells this run from its last.
fn identity() -> anyhow::Result<String> {
    let mut random = [0; 4];
    aws_lc_rs::rand::fill(&mut random)?;
    Ok(format!("{}_{}", std::env::var("HOSTNAME").unwrap_or("matryoshka".into()), hex(&random)))
}

/// It has a client of its own, which doesn't retry: a late renewal must count as a failed one.
fn election(arguments: &Arguments, config: &Config, identity: &str) -> anyhow::Result<Election> {
    let mut config = config.clone();
    config.default_retry = false;
    let namespace = arguments.leader_election_namespace.clone().unwrap_or(config.default_namespace.clone());
    let leases = Api::namespaced(Client::try_from(config)?, &namespace);
    Ok(Election::new(leases, arguments.leader_election_id.clone(), identity.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(list: &str) -> Result<String, String> {
        let chosen = choose_controllers(&list.split(',').map(String::from).collect::<Vec<_>>());
        chosen.map(|names| Vec::from_iter(names).join(",")).map_err(|error| error.to_string())
    }

    #[test]
    fn controllers_are_chosen_by_name_star_and_minus() {
        assert_eq!(choose("Kubeconfig, kubescheduler").unwrap(), "kubeconfig,kubescheduler");
        assert_eq!(choose("*").unwrap().split(',').count(), controllers::names().count());
        assert_eq!(choose("*,-kubeconfig"), choose("-kubeconfig"));
        assert!(!choose("-kubeconfig").unwrap().contains("kubeconfig"));
        assert!(choose("*,-etc").unwrap_err().contains("there is no \"-etc\""));
        assert!(choose("kubeconfig,-kubeconfig").unwrap_err().contains("none to run"));
    }
}
