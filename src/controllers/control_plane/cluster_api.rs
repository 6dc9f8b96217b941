//! Fulfils Cluster API's contract for a control plane that one of its Clusters owns.

use std::{collections::BTreeMap, sync::Arc};

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::json;

use super::{Outcome, Scope};
use crate::{
    api::{
        matryoshka::{ApiEndpoint, ControlPlane, ControlPlaneState, Initialization, VersionCount},
        names,
        problem::{Problem, Reason},
    },
    controllers::observed::PodState,
    render::{
        control_plane::{CLUSTER_NAME_LABEL, Endpoint, Plan, SECRET_TYPE},
        secret,
    },
    runtime::{ConditionStatus, Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult, Report},
    util::files::secret_files,
};

const GROUP: &str = "cluster.x-k8s.io";
const PAUSED_ANNOTATION: &str = "cluster.x-k8s.io/paused";

/// The Cluster that owns the control plane.
struct Owner {
    kind: ApiResource,
    name: String,
}

impl Owner {
    pub fn of(resource: &ControlPlane) -> Option<Self> {
        resource.owner_references().iter().find_map(|owner| {
            let (group, version) = owner.api_version.split_once('/')?;
            let is_cluster = (group, owner.kind.as_str()) == (GROUP, "Cluster");
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, "Cluster"));
            // The version and the name go into a request's path, and a user can write any owner reference.
            (is_cluster && names::is_subdomain(version) && names::is_subdomain(&owner.name))
                .then(|| Self { kind, name: owner.name.clone() })
        })
    }

    /// Cluster API finds Secrets by the Cluster's name. The originals may have other names, so they are copied.
    pub async fn copy_secrets(
        &self,
        plan: &Plan<'_>,
        copied_revision: &mut Option<u64>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let originals = plan
            .record
            .roots()
            .into_iter()
            .filter(|(suffix, _)| *suffix != "encryption")
            .chain([("kubeconfig", plan.secret("kubeconfig"))]);
        let pairs = originals.map(|(suffix, original_name)| [original_name, format!("{}-{suffix}", self.name)]);
        let pairs: Vec<_> = pairs.filter(|[original_name, copy_name]| original_name != copy_name).collect();
        let revision = Some(ctx.secrets_revision(pairs.iter().flatten(), &[]));
        if *copied_revision == revision {
            return Ok(());
        }
        for [original_name, copy_name] in &pairs {
            let Some(original) = ctx.secret(original_name).await? else { continue };
            let mut copy = secret(&original.metadata.clone(), copy_name, SECRET_TYPE, secret_files(original));
            copy.labels_mut().insert(CLUSTER_NAME_LABEL.into(), self.name.clone());
            let ownership = ctx.secret(copy_name).await?.map(|existing| Ownership::new(&existing.metadata));
            ctx.apply(&copy, ownership.as_ref(), Lifetime::Owned).await?;
        }
        *copied_revision = revision;
        Ok(())
    }
}

/// Copies the Secrets and publishes the endpoint, if a Cluster owns the control plane.
pub async fn ensure_contract(scope: &mut Scope<'_>, plan: &Plan<'_>, endpoint: &Endpoint) -> ReconcileResult<()> {
    // `plan` may hold the last valid spec and not the current one, so the published endpoint is read from the stored
    // spec.
    let published: Option<ApiEndpoint> =
        serde_json::from_value(scope.ctx.stored_spec()["controlPlaneEndpoint"].take()).ok();
    let actual = ApiEndpoint { host: Some(endpoint.host.to_string()), port: Some(endpoint.port.into()) };
    let Some(owner) = Owner::of(plan.resource) else {
        let is_ignored = published.is_some_and(|published| published != actual);
        scope
            .report
            .ignored
            .extend(is_ignored.then(|| "spec.controlPlaneEndpoint: is ignored; set spec.expose instead".into()));
        return Ok(());
    };
    owner.copy_secrets(plan, &mut scope.memory.copied_secrets, scope.ctx).await?;
    if endpoint.is_pending || published.as_ref() == Some(&actual) {
        return Ok(());
    }
    // This is the only field of a spec that the operator writes. Cluster API reads the address nowhere else.
    scope.ctx.edit_own(json!({"spec": {"controlPlaneEndpoint": actual}})).await?;
    // The spec that this reconcile has read is now outdated.
    Err(ReconcileError::Conflict)
}

/// Suspends the reconcile if Cluster API has paused the control plane. The Cluster is read from the API server and not
/// from a cache, so that nothing is written after the pause.
pub async fn check_paused(
    resource: &ControlPlane,
    ctx: &mut ReconcileContext,
    report: &mut Report<ControlPlaneState>,
) -> ReconcileResult<()> {
    let owner = Owner::of(resource);
    let mut cause =
        resource.annotations().contains_key(PAUSED_ANNOTATION).then_some("the annotation cluster.x-k8s.io/paused");
    if let Some(Owner { kind, name }) = &owner {
        let cluster = ctx.read::<DynamicObject>(kind, name).await?;
        cause = cause
            .or(cluster.filter(|cluster| cluster.data["spec"]["paused"] == true).map(|_| "the Cluster's spec.paused"));
    }
    match cause {
        Some(cause) => report.condition(
            "Paused",
            ConditionStatus::True,
            "Paused",
            &format!("{cause} stops all changes and repair"),
        ),
        None if owner.is_some() => report.condition("Paused", ConditionStatus::False, "NotPaused", ""),
        None => {}
    }
    // The pause comes first, because it stops more than `spec.suspend` does.
    ctx.suspended_by = cause.or(ctx.suspended_by);
    Ok(())
}

/// Sets the status fields that Cluster API reads. `ready` is None if the reconcile ended before it probed the API.
pub fn report(servers: &[Arc<PodState>], ready: Option<Outcome>, report: &mut Report<ControlPlaneState>) {
    let mut counts = BTreeMap::new();
    let mut is_serving = false;
    for pod in servers.iter().filter(|pod| !pod.is_finished) {
        is_serving |= pod.is_ready();
        pod.version.iter().for_each(|version| *counts.entry(version).or_insert(0) += 1);
    }
    let available = ready.unwrap_or_else(|| match is_serving {
        true => Ok("An API server is ready".into()),
        false => Err(Problem::new(Reason::PodNotReady, "no API server is ready")),
    });
    let state = &mut report.details;
    state.versions =
        counts.into_iter().map(|(version, replicas)| VersionCount { version: version.tag.clone(), replicas }).collect();
    state.external_managed_control_plane = Some(true);
    if available.is_ok() {
        state.initialization = Some(Initialization { control_plane_initialized: true });
    }
    report.outcome("Available", &available);
}
