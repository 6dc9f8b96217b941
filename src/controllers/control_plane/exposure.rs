//! Exposes a control plane's API: through its Service, and by hostname at a proxy or at the shared gateway.

use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use kube::api::{ApiResource, DynamicObject};

use super::Scope;
use crate::{
    api::problem::{Problem, Reason},
    lifecycle::RouteKind,
    render::control_plane::{Endpoint, Plan, ServiceAddresses, check_route_status, openshift_routes},
    runtime::{Claim, Lifetime, Ownership, ReconcileContext, ReconcileResult, catch_problem},
};

const ROUTE_RETRY: Duration = Duration::from_secs(3);

/// Remembers which API version of the route's kind, Ingress or TLSRoute, the host serves.
#[derive(Default)]
pub struct RouteApi {
    served: Option<(RouteKind, ApiResource)>,
    is_openshift: bool,
}

impl RouteApi {
    async fn discover(&mut self, kind: RouteKind, ctx: &ReconcileContext) -> ReconcileResult<Option<ApiResource>> {
        if self.served.as_ref().is_none_or(|(known, _)| *known != kind) {
            self.is_openshift = ctx.first_served(vec![openshift_routes()]).await?.is_some();
            self.served = ctx.first_served(kind.resources()).await?.map(|resource| (kind, resource));
        }
        Ok(self.served.as_ref().map(|(_, resource)| resource.clone()))
    }
}

/// Claims the hostnames, applies the Service, and returns its addresses. It fails and leaves the Service unchanged if
/// the hostname is taken, or if the host doesn't serve the route's kind.
pub async fn ensure_service(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<ServiceAddresses> {
    claim_hostnames(scope, plan).await?;
    let (ctx, services) = (&mut *scope.ctx, &scope.caches.services);
    if let Some(kind) = plan.route_kind()
        && scope.memory.route.discover(kind, ctx).await?.is_none()
    {
        let message = format!("spec.expose.type: the host cluster has no {kind:?} CRD; install the Gateway API");
        return Err(Problem::new(Reason::RouteRefused, message).into());
    }
    // Workers have the node port in their kubeconfigs, so the Service always asks for the one that it had. Velero also
    // keeps only a node port that was asked for.
    let recorded = plan.record.node_port;
    match catch_problem(ctx.ensure(services, &plan.service(recorded), Lifetime::Owned).await)? {
        // A suspended control plane can't change a Service that doesn't ask for its port yet.
        Err(problem) if matches!(problem.reason, Reason::Rejected | Reason::Suspended) && recorded.is_some() => {}
        applied => return Ok(applied?.contents.clone()),
    }
    // Another Service may have taken the port, so the host cluster gets to choose a new one.
    let addresses = ctx.ensure(services, &plan.service(None), Lifetime::Owned).await?.contents.clone();
    if let Some((old, new)) = recorded.zip(addresses.node_port).filter(|(old, new)| old != new) {
        let message = format!(
            "Node port {old} is taken, so the Service has {new}. If workers or kubeconfigs use the old port, free it and \
             set spec.expose.nodePort to {old}"
        );
        ctx.event("Warning", "NodePortChanged", &message).await;
    }
    Ok(addresses)
}

pub fn existing_addresses(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ServiceAddresses {
    let service =
        scope.ctx.cached(&scope.caches.services, &plan.name).filter(|service| scope.ctx.owns(&service.ownership));
    service.map_or(ServiceAddresses { node_port: plan.record.node_port, ..Default::default() }, |service| {
        service.contents.clone()
    })
}

/// Claims the hostnames at the shared gateway. Only the current hostname, which is the first, has to be free. A former
/// hostname that can't be claimed is skipped.
async fn claim_hostnames(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<()> {
    let Some(gateway) = plan.gateway() else { return Ok(()) };
    let last_class = scope.report.details.platform.as_ref().and_then(|platform| platform.in_use.class.as_ref());
    let domains = scope.caches.gateway_domains(plan.resource, last_class, scope.ctx);
    for (index, host) in plan.routed_hosts().iter().enumerate() {
        match scope.ctx.claim_hostname(gateway, host, &domains).await? {
            Claim::Taken if index == 0 => {
                let message = format!("spec.expose.host: {host} is used by another control plane; change or unset it");
                return Err(Problem::new(Reason::HostTaken, message).into());
            }
            Claim::NotAllowed if index == 0 => {
                let advice = format!(
                    "{host} is in no domain that this control plane may use on the shared gateway. Unset the field, or ask \
                     the platform team to add the domain to gatewayDomains in your ControlPlaneClass"
                );
                return Err(Problem::invalid("spec.expose.host", advice).into());
            }
            _ => {}
        }
    }
    Ok(())
}

/// Removes the route and the hostnames that the spec no longer asks for. The record, which is the control plane's state
/// ConfigMap, lists those that were in use.
pub async fn release_unused(scope: &mut Scope<'_>, plan: &Plan<'_>, endpoint: &Endpoint) -> ReconcileResult<()> {
    if let Some(earlier) = plan.record.route.filter(|earlier| Some(*earlier) != plan.route_kind())
        && let Some(resource) = RouteApi::default().discover(earlier, scope.ctx).await?
    {
        scope.ctx.prune_unwatched(&resource, &plan.name).await?;
    }
    if let Some(gateway) = &scope.controller.settings.gateway {
        for dropped in plan.record.hosts.iter().filter(|host| !endpoint.hosts_to_record.contains(host)) {
            scope.ctx.release_hostname(gateway, dropped).await?;
        }
    }
    Ok(())
}

/// Points the Service of `spec.expose.adoptService` at the API servers. Clients are already using that Service, so this
/// waits until the API servers work. Returns why the Service can't be adopted, if it can't.
pub async fn adopt_service(
    scope: &mut Scope<'_>,
    plan: &Plan<'_>,
    service: Option<&Service>,
    api_works: bool,
) -> ReconcileResult<Option<Problem>> {
    let Some(name) = plan.adopted_service() else { return Ok(None) };
    match plan.adoption_patch(service) {
        Ok(Some(change)) if api_works => scope.ctx.patch(&scope.caches.services, name, change).await?,
        other => return Ok(other.err()),
    }
    scope.ctx.event("Normal", "Adopted", &format!("Service {name:?} now points at this control plane")).await;
    Ok(None)
}

/// Applies the Ingress or the TLSRoute, which the saved record must already name. Returns why the proxy refuses it.
pub async fn ensure_route(scope: &mut Scope<'_>, plan: &Plan<'_>) -> ReconcileResult<Option<Problem>> {
    let api = &mut scope.memory.route;
    let Some((kind, resource)) = api.served.clone().filter(|(kind, _)| Some(*kind) == plan.record.route) else {
        return Ok(None);
    };
    let existing = scope.ctx.read::<DynamicObject>(&resource, &plan.name).await?;
    let ownership = existing.as_ref().map(|object| Ownership::new(&object.metadata));
    let route = plan.route(kind, &resource, api.is_openshift);
    let problem = match catch_problem(scope.ctx.apply_as(&resource, route, ownership.as_ref(), Lifetime::Owned).await)?
    {
        // Unlike a TLSRoute, an Ingress has no condition that says whether the proxy has accepted it.
        Ok(_) if kind == RouteKind::Ingress => None,
        Ok(written) => written.or(existing).and_then(|route| check_route_status(&route.data["status"]).err()),
        Err(problem) => {
            // The host may have stopped serving this version.
            *api = RouteApi::default();
            Some(problem)
        }
    };
    if problem.is_some() {
        scope.report.retry_every(ROUTE_RETRY);
    }
    Ok(problem)
}
