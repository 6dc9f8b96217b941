//! Runs the steps of rotating a control plane's CAs and keys, and of rewriting its Secrets with a new encryption key.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::waiting;
use crate::{
    api::{
        matryoshka::{Root, RotationStage},
        names,
        problem::Problem,
    },
    controllers::control_plane::{Scope, access::Access, probe, refresh, shared_store},
    etcd::Connection,
    lifecycle::{
        Progress,
        rotation::{Rotation, RotationTask},
    },
    pki::{self, ClientIdentity},
    render::{
        control_plane::{
            Consumer, Plan,
            rotation::{AUTHORITY_LABEL, node_mark},
        },
        etcd::{CLIENT_PORT, client_secret},
        inputs::Inputs,
    },
    runtime::{
        ReconcileResult,
        tenant::{Error, Tenant},
    },
    util::{
        files::{self, secret_files},
        time::later,
    },
};

const POLL: Duration = Duration::from_secs(5);
const MAX_NODES_LISTED: usize = 100;

enum Workloads {
    ApiServers,
    All,
}

/// Runs one task. It fills `old_nodes` with the tenant's nodes that still have the old CA.
pub async fn run(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    access: &Access,
    task: RotationTask,
    old_nodes: &mut Vec<String>,
) -> ReconcileResult<Progress> {
    scope.report.requeue_after(POLL);
    // The certificate for a shared etcd is current only if that etcd has answered.
    if let Some(Err(problem)) = &access.store {
        return waiting(problem.message.clone());
    }
    let obstacle = match task {
        RotationTask::RewriteSecrets => await_pods(scope, plan, access, Workloads::ApiServers).await?,
        RotationTask::AwaitPods | RotationTask::DropOldTrust => await_pods(scope, plan, access, Workloads::All).await?,
        RotationTask::AwaitTenant => None,
    };
    if let Some(obstacle) = obstacle {
        return waiting(obstacle);
    }
    if task == RotationTask::AwaitPods {
        return Ok(Progress::Done(()));
    }
    let tenant = probe::operator_client(plan, &access.endpoint, scope.ctx).await?.map_err(Error::problem)?;
    match (task, plan.rotation()) {
        (RotationTask::AwaitTenant, Some(rotation)) => await_tenant(scope, plan, &tenant, rotation, old_nodes).await,
        (RotationTask::RewriteSecrets, _) => rewrite_secrets(scope, plan, access, &tenant).await,
        // What remains is `DropOldTrust`.
        _ => {
            shared_store::remove_old_users(scope, plan).await?;
            let trusted_cas = refresh::trusted_cas(plan, scope.ctx).await?;
            Ok(refresh::set_trusted_cas(&tenant, &trusted_cas).await.map_err(Error::problem).into())
        }
    }
}

fn first_few(names: &[String]) -> String {
    match names.split_at_checked(5) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and more", first.join(", ")),
        _ => names.join(", "),
    }
}

/// Returns a "waiting for" message until the pods of these workloads run with the current Secrets. The Secrets are read
/// from the API server and not from the cache, because this reconcile may just have written them.
async fn await_pods(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    access: &Access,
    workloads: Workloads,
) -> ReconcileResult<Option<String>> {
    // Derived Secrets, such as kubeconfigs, are checked first. Otherwise a pod would count as current although a Secret
    // that it mounts is about to change.
    for derived in plan.derived_secrets().iter() {
        let [secret, origin] = [scope.ctx.secret(&derived.name).await?, scope.ctx.secret(&derived.origin).await?];
        if !secret
            .zip(origin)
            .is_some_and(|(secret, origin)| (derived.is_current)(secret_files(secret), secret_files(origin)))
        {
            return Ok(Some(format!(
                "waiting for Secret {:?} to be updated from Secret {:?}",
                derived.name, derived.origin
            )));
        }
    }
    let mut consumers = plan.consumers(&access.endpoint)?;
    if let Workloads::ApiServers = workloads {
        // The API servers are first in the list.
        consumers.truncate(1);
    }
    let mut outdated = Vec::new();
    for consumer in &consumers {
        match outdated_pods(scope, consumer).await? {
            Some(pods) => outdated.extend(pods),
            None => return Ok(Some(format!("waiting for a pod with the label {}={}", names::APP_LABEL, consumer.app))),
        }
    }
    Ok((!outdated.is_empty()).then(|| format!("waiting for the pods {} to be replaced or ready", first_few(&outdated))))
}

/// Returns the workload's pods that aren't ready or that started with old Secrets, or None if it has no pod at all.
async fn outdated_pods(scope: &mut Scope<'_>, consumer: &Consumer) -> ReconcileResult<Option<Vec<String>>> {
    let inputs = scope.ctx.files(consumer.sources()).await?.0;
    let checksum =
        consumer.checksum(&Inputs(inputs.into_iter().map(|(source, data)| (source, files::digests(&data))).collect()));
    let mut pods = scope.ctx.group(&scope.caches.pods, &consumer.app);
    pods.retain(|pod| !pod.is_finished);
    if pods.is_empty() {
        return Ok(None);
    }
    pods.retain(|pod| !pod.is_ready() || pod.checksum.as_ref() != Some(&checksum));
    Ok(Some(pods.iter().map(|pod| pod.name.clone()).collect()))
}

async fn rewrite_secrets(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    access: &Access,
    tenant: &Tenant,
) -> ReconcileResult<Progress> {
    // A member that misses the rewrite would keep data whose key is then dropped, and a recovery might use that member.
    let etcd = scope.children.etcd_in_use(plan, scope.ctx);
    if etcd.is_some_and(|etcd| etcd.contents.ready.is_err()) {
        return waiting(format!("waiting for every member of Etcd {:?} to be healthy", plan.children.etcd));
    }
    // The rewrite restarts from the first Secret when this changes: after a key change, a restore, a recovery or a
    // move.
    let restart_key = format!("{:?} {:?}", access.credentials.clone()?.providers, plan.record.last_request);
    match scope.memory.secret_rewrite.rewrite(tenant, &restart_key).await {
        Ok(true) => Ok(Progress::Done(())),
        Ok(false) => {
            scope.report.requeue_after(Duration::ZERO);
            waiting(format!("rewriting the Secrets; {} are done", scope.memory.secret_rewrite.count))
        }
        Err(error) => waiting(format!("rewriting the Secrets: {error}")),
    }
}

async fn await_tenant(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    tenant: &Tenant,
    rotation: &Rotation,
    old_nodes: &mut Vec<String>,
) -> ReconcileResult<Progress> {
    let mut obstacles = Vec::new();
    if let Some(hash) = plan.record.trust.new_node_authority()
        && rotation.has(Root::Ca)
    {
        *old_nodes = nodes_with_old_ca(tenant, hash, rotation).await.map_err(Error::problem)?;
        scope.report.details.rotation.iter_mut().for_each(|state| state.nodes.clone_from(old_nodes));
    }
    if !old_nodes.is_empty() {
        obstacles.push(format!(
            "the nodes {} have the old CA. The operator updates Machines. Replace any other node, or run the output of \
             this command on it as root: {} --node-script",
            first_few(old_nodes),
            plan.rotate_command()
        ));
    }
    if plan.rotates_etcd() {
        obstacles.extend(await_etcd_members(scope, plan).await?);
    }
    if let Some(until) = old_tokens_valid_until(plan)?.filter(|until| Timestamp::now() < *until) {
        obstacles.push(format!("old service-account tokens stay valid until {until:.0}, so pods can renew them"));
    }
    // Tokens are reissued last, because the API server rejects an old token as soon as its Secret holds a new one.
    if obstacles.is_empty() && rotation.has(Root::ServiceAccountKey) {
        let is_done = scope.memory.secret_rewrite.reissue_tokens(tenant, &rotation.id).await.map_err(Error::problem)?;
        obstacles.extend((!is_done).then(|| "reissuing the service-account token Secrets".into()));
    }
    if obstacles.is_empty() { Ok(Progress::Done(())) } else { waiting(obstacles.join("; ")) }
}

/// Returns a "waiting for" message until every etcd member serves a certificate from the new CA. A member loads that
/// certificate without a restart, once its kubelet has refreshed the file.
async fn await_etcd_members(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<Option<String>> {
    let name = &plan.children.etcd;
    let mut identity = ClientIdentity::of_secret(refresh::issued_secret(&client_secret(name), scope.ctx).await?);
    // The bundle's first CA is the new one. The client trusts only that CA, so a member with an old certificate fails.
    identity.authority = pki::certificates(&identity.authority).next().map(|ca| ca.to_pem().into()).unwrap_or_default();
    let mut outdated = Vec::new();
    for pod in scope.ctx.group(&scope.caches.pods, &names::app_label("Etcd", name)) {
        if let Some(address) = pod.address
            && !pod.is_gone
            && Connection::open((address, CLIENT_PORT).into(), name, &identity).await.is_err()
        {
            outdated.push(pod.name.clone());
        }
    }
    Ok((!outdated.is_empty())
        .then(|| format!("waiting for the etcd pods {} to answer with a new certificate", first_few(&outdated))))
}

pub fn old_tokens_valid_until(plan: &Plan<'_>) -> Result<Option<Timestamp>, Problem> {
    let rotation = plan
        .rotation()
        .filter(|rotation| rotation.has(Root::ServiceAccountKey) && rotation.stage == RotationStage::Waiting);
    rotation.map(|rotation| Ok(later(rotation.since, plan.token_overlap()?))).transpose()
}

/// Returns the nodes that lack the new CA's label, and either are older than this stage or were listed before it. Any
/// other node joined after the API servers had switched to the new CA, and so has it.
async fn nodes_with_old_ca(tenant: &Tenant, new_ca: &str, rotation: &Rotation) -> Result<Vec<String>, Error> {
    let query = format!("/api/v1/nodes?limit=100&labelSelector={AUTHORITY_LABEL}!={}", node_mark(new_ca));
    let (mut old_nodes, mut next_page) = (Vec::new(), Some(String::new()));
    while let Some(position) = next_page
        && old_nodes.len() < MAX_NODES_LISTED
    {
        let page;
        (page, next_page) = tenant.metadata(&query, &position).await?;
        for node in page {
            let is_older = node.creation_timestamp.is_none_or(|time| time.0 <= rotation.since);
            old_nodes.extend(
                node.name.filter(|name| names::is_subdomain(name) && (is_older || rotation.old_nodes.contains(name))),
            );
        }
    }
    old_nodes.truncate(MAX_NODES_LISTED);
    Ok(old_nodes)
}
