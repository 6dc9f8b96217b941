//! What Cluster API's contract asks of a control plane that one of its Clusters owns.

use std::collections::BTreeMap;

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::json;

use super::Outcome;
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

/// The Cluster that owns it.
pub struct Owner {
    kind: ApiResource,
    name: String,
}

impl Owner {
    pub fn of(resource: &ControlPlane) -> Option<Self> {
        resource.owner_references().iter().find_map(|owner| {
            let (group, version) = owner.api_version.split_once('/')?;
            let is_cluster = (group, owner.kind.as_str()) == (GROUP, "Cluster");
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, "Cluster"));
            (is_cluster && names::is_subdomain(version) && names::is_subdomain(&owner.name))
                .then(|| Self { kind, name: owner.name.clone() })
        })
    }

    /// The one field of a spec that we write, as Cluster API reads the address nowhere else.
    pub async fn publish(
        &self,
        resource: &ControlPlane,
        endpoint: &Endpoint,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let actual = api_endpoint(endpoint);
        if endpoint.is_pending || resource.spec.control_plane_endpoint.as_ref() == Some(&actual) {
            return Ok(());
        }
        ctx.edit_own(json!({"spec": {"controlPlaneEndpoint": actual}})).await?;
        // The status must speak of the new generation.
        Err(ReconcileError::Conflict)
    }

    /// Cluster API finds Secrets by the Cluster's name. Ours may have been named before it took us, or be the user's own CA.
    pub async fn copy_secrets(
        &self,
        plan: &Plan<'_>,
        seen: &mut Option<u64>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let all = plan
            .record
            .roots()
            .into_iter()
            .filter(|(suffix, _)| *suffix != "encryption")
            .chain([("kubeconfig", plan.secret("kubeconfig"))]);
        let pairs = all.map(|(suffix, own)| [own, format!("{}-{suffix}", self.name)]);
        let pairs: Vec<_> = pairs.filter(|[own, copy]| own != copy).collect();
        let revision = Some(ctx.secrets_revision(pairs.iter().flatten(), &[]));
        for [own, name] in pairs.iter().filter(|_| *seen != revision) {
            let Some(original) = ctx.secret(own).await? else { continue };
            let mut copy = secret(&original.metadata.clone(), name, SECRET_TYPE, secret_files(original));
            copy.labels_mut().insert(CLUSTER_NAME_LABEL.into(), self.name.clone());
            let claim = ctx.secret(name).await?.map(|found| Ownership::new(&found.metadata));
            ctx.apply(&copy, claim.as_ref(), Lifetime::Owned).await?;
        }
        *seen = revision;
        Ok(())
    }
}

fn api_endpoint(endpoint: &Endpoint) -> ApiEndpoint {
    ApiEndpoint { host: Some(endpoint.host.to_string()), port: Some(endpoint.port.into()) }
}

pub fn ignored_endpoint(resource: &ControlPlane, endpoint: &Endpoint) -> Option<String> {
    let given = resource.spec.control_plane_endpoint.as_ref().filter(|given| **given != api_endpoint(endpoint));
    given.map(|_| "spec.controlPlaneEndpoint: it follows from spec.expose".into())
}

/// Suspends the pass if Cluster API asks for that. The Cluster is read live, so nothing is written after it is paused.
pub async fn heed_pause(
    resource: &ControlPlane,
    ctx: &mut ReconcileContext,
    report: &mut Report<ControlPlaneState>,
) -> ReconcileResult<()> {
    let owner = Owner::of(resource);
    let mut cause =
        resource.annotations().contains_key(PAUSED_ANNOTATION).then_some("the annotation cluster.x-k8s.io/paused");
    if let Some(Owner { kind, name }) = &owner {
        let cluster = ctx.read::<DynamicObject>(kind, name).await?;
        cause = cause.or(cluster.filter(|it| it.data["spec"]["paused"] == true).map(|_| "the Cluster's spec.paused"));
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
    ctx.suspended_by = ctx.suspended_by.or(cause);
    Ok(())
}

/// `verdict` is None if the pass ended before it could use the API. A change that is refused or held back takes nothing down.
pub fn report<'a>(
    servers: impl Iterator<Item = &'a PodState>,
    verdict: Option<Outcome>,
    report: &mut Report<ControlPlaneState>,
) {
    let mut counts = BTreeMap::new();
    let mut is_serving = false;
    for pod in servers.filter(|pod| !pod.is_finished) {
        is_serving |= pod.is_ready();
        pod.version.iter().for_each(|version| *counts.entry(version).or_insert(0) += 1);
    }
    let available = verdict.unwrap_or_else(|| match is_serving {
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
