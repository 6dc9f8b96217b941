//! Keeps a control plane's user and certificate for a shared etcd, and takes its keys out when it leaves.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::DeleteParams};

use super::{ControlPlanes, Outcome, origin::has_had_data};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, DeletionPolicy, SharedKeys},
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    backup::{COMPLETE_MARKER, mark_complete},
    controllers::{credentials, deletion_timeout::DeletionTimeout},
    etcd::{self, Connection},
    render::{
        control_plane::{
            Plan,
            shared_store::{Home, KEYS_KEPT, PURGE_ANNOTATION, STORE_AUTHORITY, StoreName},
        },
        credentials::{CredentialSummary, ExistingSecret},
        versions,
    },
    runtime::{Lifetime, ReconcileContext, ReconcileError, ReconcileResult, Report, SharedStore},
    util::{errors::describe, hash::sha256},
};

pub const FINALIZER: &str = "matryoshka.onmetal.de/shared-keys";
/// How long a good answer stands. The store may be in a namespace that isn't watched.
const FRESH: Duration = Duration::from_secs(25);
const RETRY: Duration = Duration::from_secs(2);

/// By the Secret of each store.
#[derive(Default)]
pub struct Admitted(BTreeMap<String, Admission>);

struct Admission {
    /// All that it was checked for.
    state: [u8; 32],
    checked: Instant,
    next_renewal: Timestamp,
}

fn unreachable(store: &StoreName, error: &etcd::Error) -> Problem {
    Problem::new(Reason::Unreachable, format!("{} doesn't answer: {}", Home::Shared(store.clone()), describe(error)))
}

async fn connect(found: &SharedStore, store: &StoreName, ctx: &mut ReconcileContext) -> Result<Connection, Problem> {
    ctx.release_permit();
    let opened = Connection::open(found.address, &store.name, &found.admin).await;
    opened.map_err(|error| found.unready.map_or_else(|| unreachable(store, &error), |reason| store.unready(reason)))
}

impl ControlPlanes {
    /// Joins the store that has its data, and the one that a move leads to. Fails if its API servers must not start.
    pub(super) async fn keep_stores(
        &self,
        plan: &Plan<'_>,
        operating: &mut Result<(), Problem>,
        admitted: &mut Admitted,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Option<Outcome>> {
        let (operation, home) = (plan.record.operation.as_ref(), &plan.record.home);
        let destination = operation.and_then(|it| it.moving.as_ref()).map(|it| &it.to).filter(|to| *to != home);
        if let Some(store) = destination.and_then(Home::shared) {
            *operating = self.join_store(plan, store, admitted, ctx, report).await?.and(operating.clone());
        }
        let Some(store) = home.shared() else { return Ok(None) };
        match self.join_store(plan, store, admitted, ctx, report).await? {
            Err(problem)
                if matches!(problem.reason, Reason::DataLost | Reason::RootLost)
                    || ctx.secret(&store.object_name(&plan.name)).await?.is_none() =>
            {
                Err(problem.into())
            }
            outcome => Ok(Some(outcome)),
        }
    }

    /// Removes the copy that a move has left behind, once the cluster `works` without it. Returns what is left to do.
    pub(super) async fn leave_former_store(
        &self,
        plan: &mut Plan<'_>,
        works: bool,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Option<Problem>> {
        plan.record.vacated.take_if(|former| *former == plan.record.home);
        let Some(former) = plan.record.vacated.clone().filter(|_| works && plan.record.operation.is_none()) else {
            return Ok(None);
        };
        let doing = format!("removing the copy in {former}");
        Ok(match self.vacate(plan, &former, ctx, report).await {
            Ok(true) => plan.record.vacated.take().and(None),
            Ok(false) => Some(Problem::new(Reason::Moving, doing)),
            Err(ReconcileError::Problem(problem)) => Some(Problem::new(problem.reason, format!("{doing}: {problem}"))),
            Err(ReconcileError::Conflict) => return Err(ReconcileError::Conflict),
        })
    }

    async fn join_store(
        &self,
        plan: &Plan<'_>,
        store: &StoreName,
        admitted: &mut Admitted,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<Outcome> {
        let (secret, keys) = (store.object_name(&plan.name), plan.shared_keys(store));
        let stage = plan.record.operation.as_ref().map(|operation| operation.stage);
        let state = (ctx.secrets_revision([&secret].into_iter(), &[]), plan.shared_credentials(store)?, stage);
        let state = sha256(format!("{state:?}").as_bytes());
        // The status must name the keys, as the finalizer has nothing else to go by.
        let stands = |it: &Admission| {
            let is_fresh = it.checked.elapsed() < FRESH && Timestamp::now() < it.next_renewal;
            is_fresh && it.state == state && report.details.shared_keys.contains(&keys)
        };
        let admission = match admitted.0.remove(&secret).filter(stands) {
            Some(admission) => admission,
            None => match self.admit(plan, store, ctx, report).await {
                Ok(CredentialSummary { next_renewal, .. }) => {
                    Admission { state, checked: Instant::now(), next_renewal }
                }
                Err(ReconcileError::Problem(problem)) => {
                    report.retry_every(RETRY);
                    return Ok(Err(problem));
                }
                Err(ReconcileError::Conflict) => return Err(ReconcileError::Conflict),
            },
        };
        report.requeue_at(admission.next_renewal);
        admitted.0.insert(secret, admission);
        Ok(Ok(format!("Its keys are under {} in {}", keys.prefix, Home::Shared(store.clone()))))
    }

    /// Its user, its way there and its certificate.
    async fn admit(
        &self,
        plan: &Plan<'_>,
        store: &StoreName,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<CredentialSummary> {
        let (keys, StoreName { namespace, name }) = (plan.shared_keys(store), store);
        let found = ctx.shared_store(store).await?.filter(|found| found.admits_namespace).ok_or_else(|| {
            let cure = format!("there is no Etcd {namespace}/{name} whose sharedWith has {:?}", plan.namespace());
            Problem::new(Reason::NotShared, format!("spec.etcd.shared: {cure}; ask its owner, or name another"))
        })?;
        let (etcd, failed) = (connect(&found, store, ctx).await?, |error| unreachable(store, &error));
        if !report.details.shared_keys.contains(&keys) && ctx.secret(&store.object_name(&plan.name)).await?.is_none() {
            let version = Version::parse(&etcd.status().await.map_err(failed)?.version)?;
            versions::check_etcd_shareable(&version).map_err(|cure| {
                let message = format!("spec.etcd.shared: ask the owner of Etcd {namespace}/{name}: {cure}");
                Problem::new(Reason::NotShared, message)
            })?;
        }
        // Until then, any certificate of its CA opens everything.
        if !etcd.is_auth_enabled().await.map_err(failed)? {
            return Err(store.starting().into());
        }
        ctx.add_finalizer(plan.own_metadata(), FINALIZER).await?;
        if let Some(known) = report.details.shared_keys.iter().find(|it| it.store() == *store && **it != keys) {
            let message = format!(
                "its keys are under {}, but ConfigMap {:?} has lost its identity. Restore that",
                known.prefix, plan.children.record
            );
            return Err(Problem::new(Reason::RootLost, message).into());
        }
        if !report.details.shared_keys.contains(&keys) {
            ctx.check_not_suspended("join the shared etcd")?;
            report.details.shared_keys.push(keys.clone());
        }
        etcd.add_tenant(&keys.user(), &keys.prefix).await.map_err(failed)?;
        let is_home = plan.record.home.shared() == Some(store);
        if is_home && plan.record.version.is_none() && !has_had_data(plan.own_metadata()) {
            mark_complete(&etcd, &keys.prefix).await.map_err(failed)?;
        }
        self.caches.network_policies.allow_egress_to(store, &plan.name, ctx).await?;

        let issuer = [(STORE_AUTHORITY.into(), ExistingSecret { files: found.authority, is_ours: false })];
        let issued = credentials::issue(ctx, plan.shared_credentials(store)?, Lifetime::Owned, issuer.into()).await?;

        let mark = format!("{}{COMPLETE_MARKER}", keys.prefix);
        if is_home && !plan.record.is_halted() && etcd.count(&mark).await.map_err(failed)?.1 == 0 {
            let restore = format!("matryoshka restore {} -n {} --no-save", plan.name, plan.namespace());
            let cure =
                format!("To bring them back, run: {restore}. {}", names::purge_advice(&plan.name, plan.own_metadata()));
            return Err(Problem::new(
                Reason::DataLost,
                format!("its keys are gone from Etcd {namespace}/{name}. {cure}"),
            )
            .into());
        }
        Ok(issued.summary)
    }

    /// True once the copy is gone.
    async fn vacate(
        &self,
        plan: &Plan<'_>,
        home: &Home,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
    ) -> ReconcileResult<bool> {
        let Some(store) = home.shared() else {
            if ctx.cached(&self.kinds.etcds, &plan.children.etcd).is_some_and(|etcd| ctx.owns(&etcd.ownership)) {
                return ctx.prune(&self.kinds.etcds, &plan.children.etcd).await.map(|()| false);
            }
            let is_anothers = ctx.cached(&self.kinds.etcds, &plan.children.etcd).is_some();
            let claims = ctx.group(&self.caches.claims, &names::app_label("Etcd", &plan.children.etcd));
            for claim in claims.iter().filter(|claim| !claim.is_terminating && !is_anothers) {
                ctx.delete(&self.caches.claims, &claim.name, &claim.uid, DeleteParams::default(), "the data has moved")
                    .await?;
            }
            return Ok(claims.is_empty() || is_anothers);
        };
        let keys = plan.shared_keys(store);
        // Otherwise it never got in, and the store may be none that we can reach.
        if report.details.shared_keys.contains(&keys) || ctx.secret(&store.object_name(&plan.name)).await?.is_some() {
            remove_tenant(&keys, ctx).await?;
        }
        report.details.shared_keys.retain(|each| *each != keys);
        ctx.prune_secret(&store.object_name(&plan.name)).await?;
        self.caches.network_policies.revoke_egress_to(store, &plan.name, ctx).await.map(|()| true)
    }
}

async fn remove_tenant(keys: &SharedKeys, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let store = keys.store();
    // It may be gone for good, so nothing waits for it.
    let Some(found) = ctx.shared_store(&store).await? else {
        let why = format!("{} is gone, and its volumes may still have them", Home::Shared(store));
        ctx.event("Warning", KEYS_KEPT, &format!("The keys under {} stay: {why}", keys.prefix)).await;
        return Ok(());
    };
    ctx.check_not_suspended("remove its keys from the shared etcd")?;
    let expelled = connect(&found, &store, ctx).await?.remove_tenant(&keys.user(), &keys.prefix).await;
    expelled.map_err(|error| unreachable(&store, &error))?;
    ctx.event("Normal", "Deleted", &format!("Deleted the keys under {} in {}", keys.prefix, Home::Shared(store))).await;
    Ok(())
}

/// Keys are kept where volumes would be: under `Retain`, unless the namespace goes too. It reads only the status, as the
/// record may be gone.
pub async fn finalize(
    resource: &ControlPlane,
    ctx: &mut ReconcileContext,
    report: &mut Report<ControlPlaneState>,
) -> ReconcileResult<()> {
    let whole = report.details.platform.clone().unwrap_or_default().taken.complete(&ctx.stored_spec()).0;
    let is_asked = whole["deletionPolicy"] == serde_json::json!(DeletionPolicy::Delete)
        || resource.annotations().get(PURGE_ANNOTATION) == resource.metadata.uid.as_ref();
    let all = report.details.shared_keys.clone();
    let removal = async {
        if is_asked || ctx.is_namespace_deleted().await? {
            for keys in &all {
                remove_tenant(keys, ctx).await?;
            }
        }
        Ok(())
    };
    let problem = match removal.await {
        Err(ReconcileError::Problem(problem)) => problem,
        other => return other,
    };
    report.requeue_after(Duration::from_secs(5));
    let problem = DeletionTimeout::of(&resource.metadata).wait_for(problem)?;
    let prefixes: Vec<&str> = all.iter().map(|keys| keys.prefix.as_str()).collect();
    ctx.event("Warning", KEYS_KEPT, &format!("The keys under {} stay: {problem}", prefixes.join(" and "))).await;
    Ok(())
}
