//! `matryoshka operator`.

use std::{collections::BTreeSet, sync::atomic::Ordering};

use clap::ArgAction;
use futures::future::join_all;
use kube::{Api, Client, Config};

use super::{
    Platform,
    daemon::{Endpoints, Logging, Scope, identity, stop_requested},
    host::Choice,
    object_name,
};
use crate::{
    controllers::{self, Policy, Turns},
    hosts::Reach,
    render::{Settings, fence},
    runtime::{Runtime, lease::Election, metrics::Metrics},
};

#[derive(clap::Args)]
#[command(after_help = "It serves all namespaces, unless --namespace or --namespaces names some.")]
pub struct Arguments {
    /// The controllers to run, separated by commas: `*` for all, `-name` to leave one out. Each is named after its
    /// kind, in lower case, but for `sites`, which is NodeUnit and NodeGroup, and doesn't run with --namespace.
    #[arg(long, default_value = "*", value_delimiter = ',', allow_hyphen_values = true, value_name = "NAMES")]
    controllers: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    endpoints: Endpoints,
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
    /// The only ranges in which a Machine or a Cluster may name a host, separated by commas. Default: all but loopback,
    /// link-local and metadata addresses, which a range must name exactly.
    #[arg(long, value_delimiter = ',', value_name = "CIDRS")]
    allowed_host_ranges: Vec<ipnet::IpNet>,
    /// How many control planes may roll at once for a new release or a change of their class. With 0, none does.
    #[arg(long, default_value_t = 2, value_name = "COUNT")]
    max_rolling: usize,
    /// Put private keys and the admin's kubeconfig in each ClusterCredential, for all who can read that kind to see.
    #[arg(long)]
    inline_credentials: bool,
    /// Keep NetworkPolicies around the tenants' pods. `operator` is the peer that selects our own pods, and `egress` has the
    /// rules for what theirs may dial outside their namespace.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<fence::Rules>(text), value_name = "JSON")]
    network_policy: Option<fence::Rules>,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    platform: Platform,
}

pub async fn run(arguments: Arguments, host: Choice) -> anyhow::Result<()> {
    let enabled = choose_controllers(&arguments.controllers)?;
    let names_sites = arguments.controllers.iter().any(|each| each.trim().eq_ignore_ascii_case("sites"));
    let namespaces = arguments.scope.with(host.namespace.clone());
    anyhow::ensure!(!names_sites || namespaces == [None], "--controllers: sites is cluster-wide; drop --namespace");
    arguments.logging.start();
    let stop_requested = stop_requested()?;
    let config = host.config().await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), host = %config.cluster_url, "starting");

    let metrics = Metrics::of_operator();
    let is_ready = arguments.endpoints.serve(&metrics).await?;

    let identity = identity()?;
    let mut election = arguments.leader_elect.then(|| election(&arguments, &config, &identity)).transpose()?;
    let client = Client::try_from(config)?;
    let runtime = |namespace| Runtime::new(client.clone(), namespace, metrics.clone(), identity.clone());
    let runtimes: Vec<_> = namespaces.into_iter().map(runtime).collect();
    let lead = async {
        if let Some(election) = &mut election {
            // A standby is ready, or a rolling update would wait for it for ever.
            election.win(|| is_ready.store(true, Ordering::Relaxed)).await;
        }
        metrics.leader.set(1);
        is_ready.store(false, Ordering::Relaxed);
        let (runtimes, is_ready) = (runtimes.clone(), is_ready.clone());
        tokio::spawn(async move {
            let policy = Policy {
                reach: Reach(arguments.allowed_host_ranges),
                inlines_credentials: arguments.inline_credentials,
                network: arguments.network_policy,
            };
            let settings = Settings::from(arguments.platform);
            let turns = Turns::new(arguments.max_rolling, runtimes.len());
            let start = |each| controllers::start(each, &enabled, settings.clone(), policy.clone(), turns.clone());
            join_all(runtimes.iter().map(start)).await;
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
    let has_stopped = join_all(runtimes.iter().map(|each| each.stop())).await.into_iter().all(|stopped| stopped);
    if let Some(election) = election.filter(|_| has_stopped) {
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
