//! Ensures what the operator needs to reach a control plane and its data: the Service, the certificates, and the
//! membership of a shared etcd. A failure here doesn't stop the state machine, because a restore may fix that failure.

use k8s_openapi::api::core::v1::Service;
use kube::api::ApiResource;

use super::{
    Scope, backups, exposure,
    shared_store::{self, Membership},
};
use crate::{
    api::{matryoshka::FallbackSpecs, names, problem::Problem},
    controllers::credentials,
    lifecycle::{Datastore, Marker},
    render::{
        control_plane::{Endpoint, Plan},
        credentials::CredentialSummary,
    },
    runtime::{ReconcileResult, catch_problem},
    util::{encoding::without_nulls, files::secret_files, hash::short_hash},
};

pub struct Access {
    pub endpoint: Endpoint,
    /// Why the Service or the hostnames aren't as the spec asks. The endpoint then follows from the existing Service.
    pub exposure_problem: Option<Problem>,
    /// The Service of `spec.expose.adoptService`, if it exists.
    pub adopted_service: Option<Service>,
    pub credentials: Result<CredentialSummary, Problem>,
    /// The membership of the shared etcd that holds the data, and of the one that a move leads to.
    pub store: Option<Result<Membership, Problem>>,
    pub target_store: Option<Result<Membership, Problem>>,
}

impl Access {
    pub fn marker(&self) -> Marker {
        self.store.as_ref().and_then(|store| store.as_ref().ok()).map_or(Marker::Unknown, |store| store.marker)
    }
}

/// Ensures access, and notes the addresses and the cluster's identity in `plan.record`, the lifecycle state that the
/// caller saves. Without `has_record`, that state has never been saved, and any problem is an error: the root keys,
/// such as the CAs, must exist before the record, and the record before any data.
pub async fn ensure(scope: &mut Scope<'_>, plan: &mut Plan<'_>, has_record: bool) -> ReconcileResult<Access> {
    let (addresses, exposure_problem) = match catch_problem(exposure::ensure_service(scope, plan).await)? {
        Ok(addresses) => (addresses, None),
        Err(problem) if has_record => (exposure::existing_addresses(scope, plan), Some(problem)),
        Err(problem) => return Err(problem.into()),
    };
    let mut endpoint = plan.endpoint(&addresses)?;
    let adopted_service: Option<Service> = match plan.adopted_service() {
        Some(name) => scope.ctx.read(&ApiResource::erase::<Service>(&()), name).await?,
        None => None,
    };
    endpoint.alt_names.extend(adopted_service.iter().flat_map(|service| plan.alt_names_of(service)));
    if exposure_problem.is_none() {
        exposure::release_unused(scope, plan, &endpoint).await?;
        plan.record.route = plan.route_kind();
        plan.record.hosts = endpoint.hosts_to_record.clone();
        plan.record.node_port = addresses.node_port.or(plan.record.node_port);
    }

    let credentials = catch_problem(ensure_certificates(scope, plan, &endpoint, has_record).await)?;
    if !has_record && let Err(problem) = &credentials {
        return Err(problem.clone().into());
    }
    // The spec has now proved usable, so it becomes the first fallback for when a later spec is invalid.
    if exposure_problem.is_none() && scope.report.details.specs.is_none() {
        scope.report.details.specs =
            Some(FallbackSpecs { last_valid: without_nulls(scope.ctx.stored_spec()), ..Default::default() });
    }
    let mut join = async |datastore: Option<&Datastore>| match datastore.and_then(Datastore::shared) {
        Some(store) if has_record => catch_problem(shared_store::ensure_membership(scope, plan, store).await).map(Some),
        _ => Ok(None),
    };
    let store = join(Some(&plan.record.datastore)).await?;
    let target_store = join(plan.record.move_target()).await?;
    Ok(Access { endpoint, exposure_problem, adopted_service, credentials, store, target_store })
}

async fn ensure_certificates(
    scope: &mut Scope<'_>,
    plan: &mut Plan<'_>,
    endpoint: &Endpoint,
    has_record: bool,
) -> ReconcileResult<CredentialSummary> {
    // Once there is a record or data, a missing root key is lost, and must not be replaced by a new one.
    let needs_roots = has_record || plan.record.has_data;
    let mut wanted = plan.credentials(endpoint)?;
    wanted.missing_root_advice = needs_roots.then(|| {
        let purge = names::purge_advice(&plan.name, plan.own_metadata());
        match backups::restore_advice(scope, plan) {
            Some(restore) => format!("{restore}. {purge}"),
            None => purge,
        }
    });
    let summary =
        credentials::ensure(scope.ctx, wanted, plan.deletion_policy().into(), &mut scope.memory.credentials).await?;
    scope.report.requeue_at(summary.next_renewal);

    let record = &mut plan.record;
    if record.identity.is_none() {
        let ca = scope.ctx.secret(&record.cluster.ca_secret).await?.map(secret_files);
        record.identity = ca.and_then(|files| Some(short_hash(files.get("tls.key")?, 8)));
    }
    if record.trust.node_authority.is_none() {
        record.trust.node_authority = summary.authorities.get(&record.cluster.ca_secret).cloned();
    }
    // In a new, empty etcd, every Secret is written with the current encryption keys, so none needs a rewrite.
    let starts_empty = !needs_roots && record.operation.is_none() && !record.datastore.is_external();
    if let Some(encryption) = record.encryption.as_mut()
        && starts_empty
    {
        encryption.rewritten.clone_from(&summary.providers);
    }
    Ok(summary)
}
