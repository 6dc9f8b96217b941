//! Keeps the way in to a control plane: its Service, and its hostnames at a proxy.

use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use kube::api::{ApiResource, DynamicObject};

use super::ControlPlanes;
use crate::{
    api::{
        matryoshka::ControlPlaneState,
        problem::{Problem, Reason},
    },
    render::control_plane::{Endpoint, Plan, RouteKind, ServiceAddresses, check_route_status, openshift_routes},
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileError, ReconcileResult, Report},
};

const ROUTE_POLL: Duration = Duration::from_secs(3);

/// What the host's discovery said of the route's kind.
#[derive(Default)]
pub struct Served {
    route: Option<(RouteKind, ApiResource)>,
    is_openshift: bool,
}

impl Served {
    async fn of(&mut self, kind: RouteKind, ctx: &ReconcileContext) -> ReconcileResult<Option<ApiResource>> {
        if self.route.as_ref().is_none_or(|(known, _)| *known != kind) {
            self.is_openshift = ctx.first_served(vec![openshift_routes()]).await?.is_some();
            self.route = ctx.first_served(kind.resources()).await?.map(|resource| (kind, resource));
        }
        Ok(self.route.as_ref().map(|(_, resource)| resource.clone()))
    }
}

impl ControlPlanes {
    /// Changes nothing if the new way in can't be had. Also returns the Service to adopt, if that exists.
    pub(super) async fn expose(
        &self,
        plan: &mut Plan<'_>,
        served: &mut Served,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<(Endpoint, Option<Service>)> {
        claim_hosts(plan, ctx).await?;
        if let Some(kind) = plan.route_kind()
            && served.of(kind, ctx).await?.is_none()
        {
            let message = format!("spec.expose.type: the host doesn't know the kind {kind:?}; install the Gateway API");
            return Err(Problem::new(Reason::RouteRefused, message).into());
        }
        let assigned = self.keep_service(plan, ctx).await?;
        let mut endpoint = plan.endpoint(&assigned)?;
        let adopted = match plan.adopted_service() {
            Some(name) => ctx.read(&ApiResource::erase::<Service>(&()), name).await?,
            None => None,
        };
        endpoint.alt_names.extend(adopted.iter().flat_map(|service| plan.names_of(service)));

        if let Some(earlier) = plan.record.route.filter(|earlier| Some(*earlier) != plan.route_kind())
            && let Some(resource) = Served::default().of(earlier, ctx).await?
        {
            ctx.prune_unwatched(&resource, &plan.name).await?;
        }
        if let Some(gateway) = &self.settings.gateway {
            for dropped in plan.record.hosts.iter().filter(|host| !endpoint.hosts_to_record.contains(host)) {
                ctx.release_host(gateway, dropped).await?;
            }
        }
        plan.record.route = plan.route_kind();
        plan.record.hosts.clone_from(&endpoint.hosts_to_record);
        plan.record.node_port = assigned.node_port.or(plan.record.node_port);
        Ok((endpoint, adopted))
    }

    /// Not before the API `is_open`, as clients use that Service meanwhile. Returns why it can't be had.
    pub(super) async fn adopt(
        &self,
        plan: &Plan<'_>,
        service: Option<&Service>,
        is_open: bool,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Option<Problem>> {
        let Some(name) = plan.adopted_service() else { return Ok(None) };
        match plan.adoption(service) {
            Ok(Some(change)) if is_open => ctx.patch(&self.caches.services, name, change).await?,
            other => return Ok(other.err()),
        }
        ctx.event("Normal", "Adopted", &format!("Service {name:?} now leads here")).await;
        Ok(None)
    }

    /// Workers have the node port in their kubeconfigs, so a new Service first asks for the one that it had.
    async fn keep_service(&self, plan: &Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<ServiceAddresses> {
        let services = &self.caches.services;
        if plan.record.node_port.is_some() && ctx.get(services, &plan.name).await?.is_none() {
            match ctx.ensure(services, &plan.service(plan.record.node_port), Lifetime::Owned).await {
                Err(ReconcileError::Problem(problem)) if problem.reason == Reason::Rejected => {}
                other => return Ok(other?.contents.clone()),
            }
        }
        Ok(ctx.ensure(services, &plan.service(None), Lifetime::Owned).await?.contents.clone())
    }
}

/// A former host that is another's by now is merely not routed.
async fn claim_hosts(plan: &Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let Some(gateway) = plan.gateway() else { return Ok(()) };
    for (index, host) in plan.routed_hosts().iter().enumerate() {
        if !ctx.claim_host(gateway, host).await? && index == 0 {
            let message = format!("spec.expose.host: {host} belongs to another control plane; choose another, or none");
            return Err(Problem::new(Reason::HostTaken, message).into());
        }
    }
    Ok(())
}

/// Call once the record names the route. Returns what keeps clients out, as far as the proxy tells.
pub async fn keep_route(
    plan: &Plan<'_>,
    served: &mut Served,
    ctx: &mut ReconcileContext,
    report: &mut Report<ControlPlaneState>,
) -> ReconcileResult<Option<Problem>> {
    let Some((kind, resource)) = served.route.clone().filter(|(kind, _)| Some(*kind) == plan.route_kind()) else {
        return Ok(None);
    };
    let existing = ctx.read::<DynamicObject>(&resource, &plan.name).await?;
    let claim = existing.as_ref().map(|object| Ownership::new(&object.metadata));
    let route = plan.route(kind, &resource, served.is_openshift);
    let problem = match ctx.apply_as(&resource, route, claim.as_ref(), Lifetime::Owned).await {
        Ok(_) if kind == RouteKind::Ingress => None,
        Ok(written) => check_route_status(&written.or(existing).ok_or(ReconcileError::Conflict)?.data["status"]).err(),
        Err(ReconcileError::Problem(problem)) => {
            // The version may have gone.
            *served = Served::default();
            Some(problem)
        }
        Err(outdated) => return Err(outdated),
    };
    if problem.is_some() {
        report.retry_every(ROUTE_POLL);
    }
    Ok(problem)
}
