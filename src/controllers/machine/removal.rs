//! Deletes a Machine: drains its Node, removes its etcd member, resets the host and deletes the Node, with timeouts.

use std::{net::SocketAddr, time::Duration};

use kube::ResourceExt;
use serde_json::json;

use super::{
    FIELD, Memory,
    job::{Job, JobSpec},
    login,
    node::{self, NodeClient},
    record::Record,
};
use crate::{
    api::{
        devops::{Cluster, Machine, MachineState},
        matryoshka::DeletionPolicy,
        problem::{Problem, Reason},
    },
    controllers::{
        deletion_timeout::{DeletionTimeout, waiting},
        host_caches::{self, HostCaches},
    },
    etcd::Connection,
    hosts::{Address, steps},
    pki::ClientIdentity,
    render::{cluster::ClusterType, etcd::CLIENT_PORT},
    runtime::{ReconcileContext, ReconcileResult, Report, catch_problem},
    util::errors::describe,
};

pub async fn remove(
    caches: &HostCaches,
    machine: &Machine,
    ctx: &mut ReconcileContext,
    report: &mut Report<MachineState>,
    memory: &mut Memory,
) -> ReconcileResult<()> {
    let Ok(record) = Record::of(machine) else {
        let message =
            "the host was not reset, because the Machine's record annotation is damaged. Run kubeadm reset on it";
        ctx.record_left_behind("ResetSkipped", message).await;
        return Ok(());
    };
    // The owner and the cluster are recorded before the host is first changed. Without them, there is nothing to undo.
    let (Some(owner), Some(cluster_name)) = (&record.owner, &record.cluster) else { return Ok(()) };
    let host = record.claimed_host(machine);
    let Ok(address) = Address::new(&host, FIELD) else { return Ok(()) };
    // The drain gets half of the timeout.
    let DeletionTimeout { waited, limit: timeout } = DeletionTimeout::of(&machine.metadata);
    report.requeue_after(Duration::from_secs(2));

    let cluster = ctx.cached(&caches.clusters, cluster_name);
    let cluster = cluster.as_ref().and_then(|decoded| decoded.0.as_ref());
    let is_cluster_deleting = cluster.is_some_and(|cluster| cluster.metadata.deletion_timestamp.is_some());
    // A bare-metal cluster's data is on its hosts, so `Retain` leaves them running.
    let retains_hosts = |cluster: &Cluster| {
        ClusterType::of(&cluster.spec) == Some(ClusterType::Baremetal)
            && cluster.spec.deletion_policy != Some(DeletionPolicy::Delete)
    };
    if is_cluster_deleting && cluster.is_some_and(retains_hosts) {
        let message = format!(
            "the host {} keeps running, because the Cluster's deletionPolicy is Retain. Create the Cluster again to take \
             it back, or run kubeadm reset on it",
            host.ip
        );
        ctx.record_left_behind("HostKept", &message).await;
        return Ok(());
    }
    // The name prefix of the cluster's Secrets, and the addresses of its API servers.
    let access = if is_cluster_deleting { None } else { caches.api_access(cluster_name, ctx) };
    let identity = match &access {
        Some((prefix, _)) => {
            host_caches::secrets(ctx, prefix, &["operator"]).await?.remove("operator").map(ClientIdentity::of_secret)
        }
        None => None,
    };
    let mut others = caches.masters(ctx, cluster_name);
    let is_master = others.iter().any(|master| master.name == machine.name_any());
    others.retain(|other| other.name != machine.name_any() && other.is_serving && !other.ownership.is_terminating);
    let has_joined = report.details.machine_info.is_some();
    if is_master && access.is_some() && others.is_empty() && has_joined {
        let message = format!("the host {} was not reset, because it runs the last working API server", host.ip);
        ctx.record_left_behind("HostKept", &format!("{message}. To remove the host, delete the Cluster")).await;
        return Ok(());
    }
    ctx.release_concurrency_permit();
    // None if the cluster is being deleted too, or if the host never belonged to this Machine.
    let node = match access.as_ref().zip(identity.as_ref()) {
        Some(((_, servers), identity)) if record.is_accepted && (!is_master || !others.is_empty()) => {
            let mut servers = servers.clone();
            // The host's own API server is about to be reset, so only the others are used.
            servers.retain(|server| !is_master || Some(server.ip()) != address.host.address());
            Some(NodeClient::new(host_caches::connect_to_any(&servers, identity).await, &address))
        }
        _ => None,
    };

    if let Some(node) = node.as_ref()
        && !memory.has_left_cluster
    {
        memory.job = None;
        match drain(node).await {
            Err(problem) if waited < timeout / 2 => return Err(waiting(problem, timeout / 2)),
            Err(problem) => ctx.event("Warning", "DrainSkipped", &problem.message).await,
            Ok(()) => {}
        }
        // Only a host that runs an etcd member has a data directory.
        if record.data_directory.is_some() {
            let members = caches.allowed(others.iter().filter_map(|other| other.api));
            let removed = match catch_problem(host_caches::identity(ctx, cluster_name, "etcd-client").await)? {
                Ok(identity) => remove_etcd_member(&address, &members, &identity).await,
                Err(problem) => Err(problem),
            };
            match removed {
                Err(problem) if waited < timeout => return Err(waiting(problem, timeout)),
                // Resetting a host that is still an etcd member could cost the cluster its quorum.
                Err(problem) => {
                    let message = format!(
                        "the host {} was not reset: {problem}. Remove its etcd member, then run kubeadm reset on the host",
                        host.ip
                    );
                    ctx.record_left_behind("HostKept", &message).await;
                    return Ok(());
                }
                Ok(()) => {}
            }
        }
        memory.has_left_cluster = true;
    }

    // Whether the host keeps an archive of etcd's data and the keys, which may be the cluster's last copy.
    let keeps_archive =
        node.is_none() && cluster.is_none_or(|cluster| cluster.spec.deletion_policy != Some(DeletionPolicy::Delete));
    let progress = match catch_problem(login(&host, &record, ctx).await)? {
        Ok(login) => {
            let steps = vec![steps::reset(owner, record.data_directory.as_deref(), keeps_archive)];
            let spec = JobSpec { login, allowed_ranges: caches.policy.allowed_ranges.clone(), steps, operations: None };
            Ok(Job::ensure(&mut memory.job, steps::RESET, ctx, spec))
        }
        Err(problem) if problem.reason == Reason::RequestFailed => return Err(problem.into()),
        // The Secret may be gone, as when the namespace is deleted. A running job still has the credentials.
        Err(problem) => memory.job.as_ref().and_then(|job| job.progress_of(steps::RESET)).ok_or(problem),
    };
    let reset = match progress.map(|progress| progress.outcome(&[steps::CONNECTION, steps::RESET])) {
        // An address outside the operator's allowed ranges stays refused, so waiting wouldn't help.
        Ok(Err(problem)) if waited < timeout && problem.reason != Reason::AddressRefused => {
            return Err(waiting(problem, timeout));
        }
        outcome => outcome.flatten(),
    };
    // Delete the Node only after the reset, because a running kubelet could register it again.
    let removed = match &node {
        Some(node) => node.delete().await,
        None => Ok(()),
    };
    if let Err(problem) = &removed
        && waited < timeout
    {
        return Err(waiting(problem.clone(), timeout));
    }
    for (reason, skipped, outcome) in
        [("ResetSkipped", "the host was not reset", reset), ("NodeKept", "the Node was not removed", removed)]
    {
        if let Err(problem) = outcome {
            ctx.record_left_behind(reason, &format!("{}: {skipped}: {problem}", host.ip)).await;
        }
    }
    Ok(())
}

/// Skips a Node that isn't ready, because its pods would never finish terminating.
async fn drain(node: &NodeClient) -> Result<(), Problem> {
    let current_node = node.get().await?;
    if node::readiness(current_node.as_ref()).is_err() {
        return Ok(());
    }
    if current_node.and_then(|current_node| current_node.spec?.unschedulable) != Some(true) {
        node.patch(json!({"spec": {"unschedulable": true}})).await?;
    }
    node.evict().await
}

/// Removes the host's etcd member by asking the other members, so that a dead host can be removed too. etcd itself
/// refuses a removal that would cost it its quorum.
async fn remove_etcd_member(
    leaving: &Address,
    others: &[SocketAddr],
    identity: &ClientIdentity,
) -> Result<(), Problem> {
    let peer_url =
        leaving.host.address().map(|address| format!("https://{}", SocketAddr::new(address, 2380))).unwrap_or_default();
    let mut outcome = Err("no other etcd member can be reached".to_string());
    for other in others {
        let removal = async {
            let etcd =
                Connection::open(SocketAddr::new(other.ip(), CLIENT_PORT), &other.ip().to_string(), identity).await?;
            match etcd.members().await?.iter().find(|member| member.peer_urls.contains(&peer_url)) {
                Some(member) => etcd.remove(member.id).await,
                None => Ok(()),
            }
        };
        outcome = removal.await.map_err(|error| describe(&error));
        if outcome.is_ok() {
            break;
        }
    }
    outcome.map_err(|why| Problem::new(Reason::Unreachable, format!("couldn't remove the host's etcd member: {why}")))
}
