//! `matryoshka operator`: runs the controllers, after it has won the leader election if that is enabled.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::atomic::Ordering};

use futures::future::join_all;

use super::{
    PlatformFlags,
    daemon::{Endpoints, Logging, Scope, process_identity, stop_requested},
    election,
    host::HostOptions,
    object_name,
};
use crate::{
    api::names::SHARD_LABEL,
    controllers::{self, Policy, RolloutLimiter, WakeLimiter},
    hosts::AllowedRanges,
    render::{Settings, network_policies},
    runtime::{
        Assignment, Polls, Runtime,
        lease::{Election, Handover},
        metrics::Metrics,
    },
};

#[derive(clap::Args)]
#[command(after_help = "The operator watches all namespaces, unless you set --namespace or --namespaces.")]
pub struct Arguments {
    /// The controllers to run, separated by commas: `*` for all, `-name` to exclude one. Each is named after its kind
    /// in lower case, except `sites`, which handles NodeUnit and NodeGroup and doesn't run with --namespace.
    #[arg(long, default_value = "*", value_delimiter = ',', allow_hyphen_values = true, value_name = "NAMES")]
    controllers: Vec<String>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    endpoints: Endpoints,
    #[command(flatten)]
    election: election::Arguments,
    /// The IP ranges that the SSH hosts of a Machine or a Cluster must be in, separated by commas. Default: any address
    /// except loopback, link-local and cloud metadata addresses. To allow one of those, list it exactly. The addresses
    /// of the host cluster's nodes, and of other namespaces' pods and Services, are refused if the operator may list them.
    #[arg(long, value_delimiter = ',', value_name = "CIDRS")]
    allowed_host_ranges: Vec<ipnet::IpNet>,
    /// How many control planes may be updated at once after an operator upgrade or a class change. 0 pauses updates.
    #[arg(long, default_value_t = 2, value_name = "COUNT")]
    max_rolling: usize,
    /// How many sleeping control planes may wake at once. The others wait in a queue.
    #[arg(long, default_value = "4", value_name = "COUNT")]
    max_waking: NonZeroUsize,
    /// The maximum rate of periodic health checks. In a large fleet, each resource is checked less often.
    #[arg(long, default_value_t = 1.5, value_parser = rate, value_name = "RATE")]
    polls_per_second: f64,
    /// Reconcile only resources whose shard label matches this selector, such as `matryoshka.onmetal.de/shard=a`. Each
    /// selector needs its own --leader-election-id.
    #[arg(long, value_parser = shard_selector, value_name = "SELECTOR")]
    shard_selector: Option<String>,
    /// Put private keys and the admin kubeconfig in each ClusterCredential, visible to anyone who can read that kind.
    #[arg(long)]
    inline_credentials: bool,
    /// Create NetworkPolicies for the control plane pods. In the JSON, `operator` is the NetworkPolicy peer that
    /// selects the operator's pods, and `egress` lists the rules for traffic that leaves a tenant's namespace. Without
    /// `egress`, only the ports of each control plane's own etcd are protected.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<network_policies::Rules>(text), value_name = "JSON")]
    network_policy: Option<network_policies::Rules>,
    /// The ClusterRole for tenants. The subjects of its RoleBindings get to read the kubeconfigs of that namespace.
    #[arg(long, value_name = "NAME")]
    tenant_role: Option<String>,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    platform: PlatformFlags,
}

pub async fn run(arguments: Arguments, host: HostOptions) -> anyhow::Result<()> {
    let enabled = choose_controllers(&arguments.controllers)?;
    let is_sites_requested = arguments.controllers.iter().any(|entry| entry.trim().eq_ignore_ascii_case("sites"));
    let namespaces = arguments.scope.watched_namespaces(host.namespace.clone());
    let watches_all_namespaces = namespaces == [None];
    anyhow::ensure!(
        !is_sites_requested || watches_all_namespaces,
        "--controllers: the sites controller must watch all namespaces; remove --namespace and --namespaces"
    );
    // Refuse invalid leader election durations before anything starts.
    arguments.election.times()?;
    arguments.logging.start();
    let stop_requested = stop_requested()?;
    let connection = host.connection().await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), host = connection.url(), "starting");

    let metrics = Metrics::of_operator();
    let is_ready = arguments.endpoints.serve(&metrics).await?;

    let identity = process_identity()?;
    let mut election = arguments.election.election(&connection, &identity)?;
    let client = connection.client()?;
    let assignment = Assignment {
        shard: arguments.shard_selector.clone(),
        polls: Polls::new(arguments.polls_per_second),
        lease: election.as_ref().map(Election::lease),
    };
    let new_runtime =
        |namespace| Runtime::new(client.clone(), namespace, metrics.clone(), identity.clone(), assignment.clone());
    let runtimes: Vec<_> = namespaces.into_iter().map(new_runtime).collect();
    let lead = async {
        if let Some(election) = &mut election {
            // A standby reports ready, because otherwise a rolling update would wait for it forever.
            election.win(|| is_ready.store(true, Ordering::Relaxed)).await;
        }
        metrics.leader.set(1);
        // The leader is not ready until its controllers have started.
        is_ready.store(false, Ordering::Relaxed);
        let (runtimes, is_ready) = (runtimes.clone(), is_ready.clone());
        tokio::spawn(async move {
            let policy = Policy {
                allowed_ranges: AllowedRanges(arguments.allowed_host_ranges),
                inlines_credentials: arguments.inline_credentials,
                network: arguments.network_policy,
                tenant_role: arguments.tenant_role,
            };
            let settings = Settings::from(arguments.platform);
            let limiters = (
                RolloutLimiter::new(arguments.max_rolling, runtimes.len()),
                WakeLimiter::new(arguments.max_waking.get()),
            );
            let start =
                |runtime| controllers::start(runtime, &enabled, settings.clone(), policy.clone(), limiters.clone());
            join_all(runtimes.iter().map(start)).await;
            is_ready.store(true, Ordering::Relaxed);
            tracing::info!("ready");
        });
        match &mut election {
            Some(election) => election.renew_until_lost().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        () = lead => anyhow::bail!("lost the Lease; exiting, so that two replicas never work at once"),
        () = stop_requested => tracing::info!("stopping"),
    }
    let has_stopped = join_all(runtimes.iter().map(|runtime| runtime.stop())).await.into_iter().all(|stopped| stopped);
    if let Some(election) = election {
        // If a reconcile is still running, a standby must not take over until this process has exited.
        election.resign(if has_stopped { Handover::AtOnce } else { Handover::AfterExit }).await;
    }
    Ok(())
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| *rate > 0.0).ok_or("give a number above 0")
}

/// Accepts only the shard label, because a control plane's child resources inherit no other label.
fn shard_selector(text: &str) -> Result<String, String> {
    let rest = text.trim().trim_start_matches('!').strip_prefix(SHARD_LABEL).map(str::trim);
    let is_name = |name: &str| object_name(name.trim()).is_ok();
    let is_list = |list: &str| list.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').all(is_name).then_some(());
    let is_valid = match rest {
        Some("") => true,
        Some(rest) if !text.contains(&format!("!{SHARD_LABEL}")) => {
            ["=", "==", "!="].iter().any(|sign| rest.strip_prefix(sign).is_some_and(is_name))
                || ["in", "notin"].iter().any(|word| rest.strip_prefix(word).and_then(is_list).is_some())
        }
        _ => false,
    };
    let hint = format!("give a label selector with one requirement on {SHARD_LABEL}, such as {SHARD_LABEL}=a");
    is_valid.then(|| text.into()).ok_or(hint)
}

fn choose_controllers(choices: &[String]) -> anyhow::Result<BTreeSet<&'static str>> {
    let choices: Vec<String> = choices.iter().map(|choice| choice.trim().to_lowercase()).collect();
    let known: Vec<&str> = controllers::names().collect();
    if let Some(unknown) = choices.iter().find(|entry| *entry != "*" && !known.contains(&entry.trim_start_matches('-')))
    {
        anyhow::bail!("--controllers: unknown controller {unknown:?}; choose from {}", known.join(", "));
    }
    let has = |choice: &str| choices.iter().any(|entry| entry == choice);
    let by_default = has("*") || choices.iter().all(|entry| entry.starts_with('-'));
    let enabled: BTreeSet<_> =
        known.into_iter().filter(|name| (by_default || has(name)) && !has(&format!("-{name}"))).collect();
    anyhow::ensure!(!enabled.is_empty(), "--controllers: this list excludes every controller");
    Ok(enabled)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(list: &str) -> Result<String, String> {
        let enabled = choose_controllers(&list.split(',').map(String::from).collect::<Vec<_>>());
        enabled.map(|names| Vec::from_iter(names).join(",")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_shard_selector_may_use_only_the_shard_label() {
        let is_valid = |text: &str| shard_selector(&text.replace('L', SHARD_LABEL)).is_ok();
        assert_eq!(["L=a", "L != a", "!L", "L", "L notin (a, b)"].map(is_valid), [true; 5]);
        assert_eq!(["team=a", "L=a,team=b", "!L=a", "L in (a", "Lx=a", ""].map(is_valid), [false; 6]);
    }

    #[test]
    fn controllers_are_chosen_by_name_star_and_minus() {
        assert_eq!(choose("Kubeconfig, kubescheduler").unwrap(), "kubeconfig,kubescheduler");
        assert_eq!(choose("*").unwrap().split(',').count(), controllers::names().count());
        assert_eq!(choose("*,-kubeconfig"), choose("-kubeconfig"));
        assert!(!choose("-kubeconfig").unwrap().contains("kubeconfig"));
        assert!(choose("*,-etc").unwrap_err().contains("unknown controller \"-etc\""));
        assert!(choose("kubeconfig,-kubeconfig").unwrap_err().contains("excludes every controller"));
    }
}
