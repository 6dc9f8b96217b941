//! Gives a control plane its user and its certificate in a shared etcd, and deletes its etcd keys when it leaves.
//!
//! A shared etcd, or *store*, holds each tenant's data under its own key prefix. The *marker* is a key under that
//! prefix which exists only while the data is complete.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{Outcome, Scope, access::Access, exposure, origin::has_had_data, probe};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, DeletionPolicy, OperationType, SharedKeys},
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    backup::{COMPLETE_MARKER, mark_complete},
    controllers::{credentials, deletion_timeout::DeletionTimeout},
    etcd::{self, Connection},
    lifecycle::{Marker, StoreName},
    render::{
        control_plane::{
            Plan,
            shared_store::{FORCE_MOVE_ANNOTATION, KEYS_KEPT, PURGE_ANNOTATION, STORE_AUTHORITY},
        },
        credentials::ExistingSecret,
        versions,
    },
    runtime::{Lifetime, ReconcileContext, ReconcileResult, Report, SharedStore, catch_problem},
    util::{errors::describe, hash::sha256},
};
use serde_json::json;

pub const FINALIZER: &str = "matryoshka.onmetal.de/shared-keys";
/// A membership is checked again after this long, because the shared Etcd may be in a namespace that isn't watched.
const MAX_AGE: Duration = Duration::from_secs(25);
const RETRY: Duration = Duration::from_secs(2);

/// The last check of each membership, by the name of its Secret.
#[derive(Default)]
pub struct Memberships(BTreeMap<String, Membership>);

#[derive(Clone)]
pub struct Membership {
    pub marker: Marker,
    /// A hash of the certificate's settings, and of its Secret's revision.
    inputs: [u8; 32],
    checked_at: Instant,
    next_renewal: Timestamp,
}

fn unreachable(store: &StoreName, error: &etcd::Error) -> Problem {
    Problem::new(Reason::Unreachable, format!("the shared {store} doesn't answer: {}", describe(error)))
}

async fn connect(access: &SharedStore, store: &StoreName, ctx: &mut ReconcileContext) -> Result<Connection, Problem> {
    ctx.release_concurrency_permit();
    let opened = Connection::open(access.address, &store.name, &access.admin).await;
    opened.map_err(|error| access.unready.map_or_else(|| unreachable(store, &error), |reason| store.unready(reason)))
}

pub async fn ensure_membership(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    store: &StoreName,
) -> ReconcileResult<Membership> {
    let secret = store.object_name(&plan.name);
    let inputs = (scope.ctx.secrets_revision([&secret].into_iter(), &[]), plan.shared_credentials(store)?);
    let inputs = sha256(format!("{inputs:?}").as_bytes());
    // The last check isn't reused during an operation on the data, which needs the marker's current state. Nor is it
    // reused while the status lacks the prefix: `join` adds it there, and the finalizer reads only the status.
    let has_data_operation = plan
        .record
        .operation
        .as_ref()
        .is_some_and(|operation| operation.request.action.type_() != OperationType::Upgrade);
    let may_reuse = !has_data_operation && scope.report.details.shared_keys.contains(&plan.shared_keys(store));
    let is_fresh = |last: &Membership| {
        last.inputs == inputs
            && last.marker != Marker::Missing
            && last.checked_at.elapsed() < MAX_AGE
            && Timestamp::now() < last.next_renewal
    };
    let membership = match scope.memory.stores.0.remove(&secret).filter(|last| may_reuse && is_fresh(last)) {
        Some(last) => last,
        None => {
            let (marker, next_renewal) =
                join(scope, plan, store).await.inspect_err(|_| scope.report.retry_every(RETRY))?;
            Membership { marker, inputs, checked_at: Instant::now(), next_renewal }
        }
    };
    scope.report.requeue_at(membership.next_renewal);
    scope.memory.stores.0.insert(secret, membership.clone());
    Ok(membership)
}

/// Ensures the etcd user, the NetworkPolicy and the certificate. Returns the marker, and when to renew the certificate.
async fn join(scope: &mut Scope<'_>, plan: &Plan<'_>, store: &StoreName) -> ReconcileResult<(Marker, Timestamp)> {
    let ctx = &mut *scope.ctx;
    let known_keys = &mut scope.report.details.shared_keys;
    let keys = plan.shared_keys(store);
    let store_access = ctx.shared_store(store).await?.filter(|access| access.admits_namespace).ok_or_else(|| {
        let advice = format!(
            "there is no {store} whose spec.sharedWith allows namespace {:?}; ask its owner, or name another Etcd",
            plan.namespace()
        );
        Problem::new(Reason::NotShared, format!("spec.etcd.shared: {advice}"))
    })?;
    let etcd = connect(&store_access, store, ctx).await?;
    let failed = |error| unreachable(store, &error);
    // Only a new tenant is refused for etcd's version, so that the existing ones keep running.
    if !known_keys.contains(&keys) && ctx.secret(&store.object_name(&plan.name)).await?.is_none() {
        let version = Version::parse(&etcd.status().await.map_err(failed)?.version)?;
        let refusal =
            |advice| Problem::new(Reason::NotShared, format!("spec.etcd.shared: ask the owner of {store}: {advice}"));
        versions::check_etcd_shareable(&version).map_err(refusal)?;
    }
    // Until authentication is on, any certificate from the etcd's CA can read every tenant's keys.
    if !etcd.is_auth_enabled().await.map_err(failed)? {
        return Err(store.starting().into());
    }
    ctx.add_finalizer(plan.own_metadata(), FINALIZER).await?;
    if let Some(known) = known_keys.iter().find(|known| known.store() == *store && **known != keys) {
        let (prefix, record) = (&known.prefix, &plan.children.record);
        let message = format!(
            "the tenant's data is under the etcd prefix {prefix}, but the cluster identity in ConfigMap {record:?} \
             has changed and gives a different prefix. Restore that ConfigMap"
        );
        return Err(Problem::new(Reason::RootLost, message).into());
    }
    if !known_keys.contains(&keys) {
        ctx.check_not_suspended("join the shared etcd")?;
        known_keys.push(keys.clone());
    }
    etcd.add_tenant(&keys.role(), &keys.user(&plan.record), &keys.prefix).await.map_err(failed)?;
    // A new cluster has no data to load, so it is complete at once. Any other must not get the marker here, because
    // that would hide a loss of its keys.
    let starts_empty = plan.record.version.is_none() && !has_had_data(plan.own_metadata());
    if starts_empty && plan.record.datastore.shared() == Some(store) {
        mark_complete(&etcd, &keys.prefix).await.map_err(failed)?;
    }
    scope.caches.network_policies.allow_egress_to(store, &plan.name, ctx).await?;

    let issuer = [(STORE_AUTHORITY.into(), ExistingSecret { files: store_access.authority, is_ours: false })];
    let issued = credentials::issue(ctx, plan.shared_credentials(store)?, Lifetime::Owned, issuer.into()).await?;
    let revision = etcd.modification_revision(&format!("{}{COMPLETE_MARKER}", keys.prefix)).await.map_err(failed)?;
    Ok((revision.map_or(Marker::Missing, Marker::Present), issued.summary.next_renewal))
}

/// Deletes the users that the tenant had before a rotation, which makes their certificates useless.
pub async fn remove_old_users(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let Some(store) = plan.record.datastore.shared() else { return Ok(()) };
    let (keys, access) =
        (plan.shared_keys(store), scope.ctx.shared_store(store).await?.ok_or_else(|| store.starting())?);
    let etcd = connect(&access, store, scope.ctx).await?;
    let removed = etcd.remove_users(&keys.role(), Some(&keys.user(&plan.record))).await;
    Ok(removed.map_err(|error| unreachable(store, &error))?)
}

/// Refuses a move to a shared etcd while the tenant has nodes. A shared etcd's revision can't be raised for one tenant.
/// If it is lower than the one that a kubelet has seen, that kubelet's watches miss every change until it restarts.
pub async fn check_move(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let wanted = plan.wanted_datastore();
    let is_forced = plan.resource.annotations().get(FORCE_MOVE_ANNOTATION).is_some_and(|value| value == "true");
    // A control plane falls asleep only without ready nodes, unless it is told to sleep until it is woken.
    let has_no_nodes = plan.record.sleep.as_ref().is_some_and(|sleep| !sleep.is_until_woken);
    if is_forced
        || has_no_nodes
        || !plan.record.has_data
        || wanted.shared().is_none()
        || wanted == plan.record.datastore
    {
        return Ok(());
    }
    let endpoint = plan.endpoint(&exposure::existing_addresses(scope, plan))?;
    let tenant = probe::operator_client(plan, &endpoint, scope.ctx).await?;
    let why = match async { tenant?.metadata("/api/v1/nodes?limit=1", "").await }.await {
        Ok((nodes, _)) if nodes.is_empty() => return Ok(()),
        Ok(_) => "the tenant has nodes".into(),
        Err(error) => {
            scope.report.retry_every(RETRY);
            format!("the tenant's nodes can't be listed ({error})")
        }
    };
    let advice = format!(
        "{why}, and a move to a shared etcd may lower the revision, so that kubelets and controllers miss changes. To \
         move anyway, set the annotation {FORCE_MOVE_ANNOTATION}=true, and restart them all after the move"
    );
    Err(Problem::invalid("spec.etcd.shared", advice).into())
}

/// Returns the state of the shared etcd that holds the data, if one does. Fails if no API server may be rendered for
/// it.
pub async fn check_usable(scope: &mut Scope<'_>, plan: &Plan<'_>, access: &Access) -> ReconcileResult<Option<Outcome>> {
    let (Some(store), Some(membership)) = (plan.record.datastore.shared(), &access.store) else { return Ok(None) };
    if access.marker() == Marker::Missing {
        scope.report.retry_every(RETRY);
    }
    match membership {
        // The marker was found missing only after this reconcile's lifecycle step, so the plan still runs API servers.
        Ok(_) if access.marker() == Marker::Missing && plan.workloads.runs_api_servers => Err(data_lost(plan).into()),
        Ok(_) => Ok(Some(Ok(format!(
            "The tenant's keys are under {} in the shared {store}",
            plan.shared_keys(store).prefix
        )))),
        // The API servers can't run with a changed prefix, or without their certificate. Any other problem is only
        // reported, because they may still reach etcd.
        Err(problem)
            if problem.reason == Reason::RootLost
                || scope.ctx.secret(&store.object_name(&plan.name)).await?.is_none() =>
        {
            Err(problem.clone().into())
        }
        Err(problem) => Ok(Some(Err(problem.clone()))),
    }
}

pub fn data_lost(plan: &Plan<'_>) -> Problem {
    let name = &plan.name;
    let namespace = plan.namespace();
    let purge = names::purge_advice(&plan.name, plan.own_metadata());
    let message = format!(
        "the tenant's keys are gone from {}, so the API servers are stopped. To bring the keys back, run: matryoshka \
         restore {name} -n {namespace}. {purge}",
        plan.record.datastore
    );
    Problem::new(Reason::DataLost, message)
}

/// Deletes the control plane's keys, its user and its credentials for a shared etcd that it no longer uses.
pub async fn leave(scope: &mut Scope<'_>, plan: &Plan<'_>, store: &StoreName) -> ReconcileResult<()> {
    let keys = plan.shared_keys(store);
    let secret = store.object_name(&plan.name);
    // A store that the control plane never joined isn't contacted, because it may not exist or not be reachable.
    if scope.report.details.shared_keys.contains(&keys) || scope.ctx.secret(&secret).await?.is_some() {
        delete_keys(&keys, scope.ctx).await?;
    }
    let known_keys = &mut scope.report.details.shared_keys;
    if known_keys.contains(&keys) {
        known_keys.retain(|known| *known != keys);
        // The status write at the end of a reconcile may be skipped, and this cleanup won't run again.
        scope.ctx.write_status(&["sharedKeys"], json!(known_keys)).await?;
    }
    scope.ctx.prune_secret(&secret).await?;
    scope.caches.network_policies.revoke_egress_to(store, &plan.name, scope.ctx).await
}

async fn delete_keys(keys: &SharedKeys, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let (store, prefix) = (keys.store(), &keys.prefix);
    // A deleted Etcd may never come back, so the deletion is reported and skipped.
    let Some(store_access) = ctx.shared_store(&store).await? else {
        let message = format!(
            "The keys under {prefix} weren't deleted, because {store} is gone. Its volumes may still have them"
        );
        ctx.record_left_behind(KEYS_KEPT, &message).await;
        return Ok(());
    };
    ctx.check_not_suspended("delete the tenant's keys from the shared etcd")?;
    let deleted = connect(&store_access, &store, ctx).await?.remove_tenant(&keys.role(), prefix).await;
    deleted.map_err(|error| unreachable(&store, &error))?;
    ctx.event("Normal", "Deleted", &format!("Deleted the keys under {prefix} in the shared {store}")).await;
    Ok(())
}

/// Deletes the tenant's etcd keys when its ControlPlane is deleted. As with volumes, `deletionPolicy: Retain` keeps
/// them, unless a purge was requested or the namespace is deleted too. The prefixes come from the status, because the
/// record's ConfigMap may already be gone.
pub async fn finalize(
    resource: &ControlPlane,
    ctx: &mut ReconcileContext,
    report: &mut Report<ControlPlaneState>,
) -> ReconcileResult<()> {
    let spec = report.details.platform.clone().unwrap_or_default().in_use.effective_spec(&ctx.stored_spec());
    let deletion_is_requested = spec["deletionPolicy"] == serde_json::json!(DeletionPolicy::Delete)
        || resource.annotations().get(PURGE_ANNOTATION) == resource.metadata.uid.as_ref();
    let all_keys = report.details.shared_keys.clone();
    let deletion = async {
        if deletion_is_requested || ctx.is_namespace_deleted().await? {
            for keys in &all_keys {
                delete_keys(keys, ctx).await?;
            }
        }
        Ok(())
    };
    let Err(problem) = catch_problem(deletion.await)? else { return Ok(()) };
    report.requeue_after(Duration::from_secs(5));
    let problem = DeletionTimeout::of(&resource.metadata).wait_for(problem)?;
    let prefixes: Vec<&str> = all_keys.iter().map(|keys| keys.prefix.as_str()).collect();
    ctx.record_left_behind(KEYS_KEPT, &format!("The keys under {} weren't deleted: {problem}", prefixes.join(" and ")))
        .await;
    Ok(())
}
