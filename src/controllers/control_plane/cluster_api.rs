//! Fulfils Cluster API's contract for a control plane that one of its Clusters owns.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::{Value, json};

use super::{Outcome, Scope, origin};
use crate::{
    api::{
        matryoshka::{ApiEndpoint, ControlPlane, ControlPlaneState, Initialization, Network, VersionCount},
        names,
        problem::{Problem, Reason},
    },
    controllers::observed::PodState,
    lifecycle::Record,
    pki::AltName,
    render::{
        control_plane::{CLUSTER_NAME_LABEL, Endpoint, Plan, SECRET_TYPE},
        secret,
    },
    runtime::{ConditionStatus, Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult, Report},
    util::files::secret_files,
};

const GROUP: &str = "cluster.x-k8s.io";
const PAUSED_ANNOTATION: &str = "cluster.x-k8s.io/paused";
/// `clusterctl move` would delete the ControlPlane and its Secrets, and leave etcd's data and the encryption key behind.
const BLOCK_MOVE_ANNOTATION: &str = "clusterctl.cluster.x-k8s.io/block-move";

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
    scope.report.ignored.extend(scope.cluster_spec.iter().flat_map(|spec| network_differences(spec, &plan.record)));
    owner.copy_secrets(plan, &mut scope.memory.copied_secrets, scope.ctx).await?;
    if endpoint.is_pending || published.as_ref() == Some(&actual) {
        return Ok(());
    }
    // This is the only field of a spec that the operator writes. Cluster API reads the address nowhere else.
    scope.ctx.edit_own(json!({"spec": {"controlPlaneEndpoint": actual}})).await?;
    // The spec that this reconcile has read is now outdated.
    Err(ReconcileError::Conflict)
}

/// Reads the owning Cluster, and suspends the reconcile if Cluster API has paused the control plane. The Cluster comes
/// from the API server and not from a cache, so that nothing is written after the pause.
pub async fn observe_owner(scope: &mut Scope<'_>, resource: &ControlPlane) -> ReconcileResult<()> {
    let (ctx, report, owner) = (&mut *scope.ctx, &mut *scope.report, Owner::of(resource));
    if let Some(Owner { kind, name }) = &owner {
        scope.cluster_spec =
            ctx.read::<DynamicObject>(kind, name).await?.map(|mut cluster| cluster.data["spec"].take());
        // A move pauses the Cluster first, so neither a pause nor `spec.suspend` may keep this annotation away.
        if !resource.annotations().contains_key(BLOCK_MOVE_ANNOTATION) {
            let suspended_by = ctx.suspended_by.take();
            let annotated = ctx.annotate(BLOCK_MOVE_ANNOTATION, "true").await;
            ctx.suspended_by = suspended_by;
            annotated?;
        }
    }
    let cause = match &scope.cluster_spec {
        _ if resource.annotations().contains_key(PAUSED_ANNOTATION) => Some("the annotation cluster.x-k8s.io/paused"),
        Some(spec) if spec["paused"] == true => Some("the Cluster's spec.paused"),
        _ => None,
    };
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

/// Returns the ranges and the domain in a Cluster's spec.
fn network_of(cluster_spec: &Value) -> Network {
    let network = &cluster_spec["clusterNetwork"];
    let ranges = |field: &str| serde_json::from_value(network[field]["cidrBlocks"].clone()).unwrap_or_default();
    let dns_domain = network["serviceDomain"].as_str().map(String::from);
    Network { service_cidrs: ranges("services"), pod_cidrs: ranges("pods"), dns_domain }
}

/// Gives a new control plane its Cluster's network, for each field that its own spec leaves out. Network plugins are
/// configured from the Cluster, and the ranges can't change later.
pub async fn default_network(scope: &mut Scope<'_>, resource: &mut ControlPlane) -> ReconcileResult<()> {
    let spec = &resource.spec;
    if spec.restore_from.is_some() || spec.import.is_some() || origin::has_had_data(&resource.metadata) {
        return Ok(());
    }
    let cluster_spec = match scope.cluster_spec.clone() {
        None => future_owner_spec(resource, scope.ctx).await?,
        known => known,
    };
    let Some(cluster) = cluster_spec.as_ref().map(network_of) else { return Ok(()) };
    let own = resource.spec.network.get_or_insert_default();
    for (own, cluster) in [(&mut own.service_cidrs, cluster.service_cidrs), (&mut own.pod_cidrs, cluster.pod_cidrs)] {
        if own.is_empty() {
            *own = cluster;
        }
    }
    own.dns_domain = own.dns_domain.take().or(cluster.dns_domain);
    Ok(())
}

/// Cluster API sets the owner reference only after the first reconcile. Until then, a ControlPlane from a ClusterClass
/// has the Cluster's name in a label, and any other usually has that name itself.
async fn future_owner_spec(resource: &ControlPlane, ctx: &ReconcileContext) -> ReconcileResult<Option<Value>> {
    let (own_name, label) = (resource.name_any(), resource.labels().get(CLUSTER_NAME_LABEL));
    let name = label.filter(|name| names::is_subdomain(name)).unwrap_or(&own_name);
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1beta2", "Cluster"));
    let spec = ctx.read::<DynamicObject>(&kind, name).await?.map(|mut cluster| cluster.data["spec"].take());
    let refers_to_it =
        |spec: &Value| spec["controlPlaneRef"]["kind"] == "ControlPlane" && spec["controlPlaneRef"]["name"] == own_name;
    Ok(spec.filter(|spec| label.is_some() || refers_to_it(spec)))
}

/// Returns a note for each part of the Cluster's network that the control plane doesn't have.
fn network_differences(cluster_spec: &Value, record: &Record) -> Vec<String> {
    let (cluster, own) = (network_of(cluster_spec), &record.cluster);
    let normalize = |range: &String| range.parse::<IpNet>().map_or(range.clone(), |range| range.trunc().to_string());
    let fields = [
        ("services", Vec::from_iter(cluster.service_cidrs.iter().map(normalize)), own.service_cidrs.clone()),
        ("pods", Vec::from_iter(cluster.pod_cidrs.iter().map(normalize)), own.pod_cidrs.clone()),
        ("serviceDomain", Vec::from_iter(cluster.dns_domain), vec![own.dns_domain.clone()]),
    ];
    let note = |(field, wanted, actual): (&str, Vec<String>, Vec<String>)| {
        (!actual.starts_with(&wanted)).then(|| {
            format!(
                "the Cluster's spec.clusterNetwork.{field}: is ignored, because the control plane uses {}. Give your \
                 network plugin that value",
                actual.join(", ")
            )
        })
    };
    fields.into_iter().filter_map(note).collect()
}

/// A Cluster keeps the first endpoint that it sees, and asks its infrastructure provider first. Workers dial that one,
/// so it must be the control plane's, or a name that the user has added to its certificate for a proxy in front of it.
pub fn check_cluster_endpoint(scope: &Scope<'_>, plan: &Plan<'_>, endpoint: &Endpoint) -> Result<(), Problem> {
    let Some(published) = scope.cluster_spec.as_ref().map(|spec| &spec["controlPlaneEndpoint"]) else { return Ok(()) };
    let Some((host, port)) = published["host"].as_str().and_then(AltName::parse).zip(published["port"].as_u64()) else {
        return Ok(());
    };
    let is_ours =
        if host == endpoint.host { port == u64::from(endpoint.port) } else { endpoint.alt_names.contains(&host) };
    let wildcard = host.to_string().split_once('.').and_then(|(_, domain)| AltName::parse(&format!("*.{domain}")));
    let mut extra_names = plan.resource.spec.expose.iter().flat_map(|expose| &expose.extra_sans);
    let is_proxy =
        extra_names.any(|name| AltName::parse(name).is_some_and(|name| name == host || Some(name) == wildcard));
    if is_ours || is_proxy || endpoint.is_pending {
        return Ok(());
    }
    let message = format!(
        "the Cluster's spec.controlPlaneEndpoint is {host} with port {port}, but this control plane serves at {}. Turn \
         off the infrastructure provider's load balancer and correct that field. If the address leads here, add it to \
         spec.expose.extraSANs",
        endpoint.authority()
    );
    Err(Problem::new(Reason::Conflict, message))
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
