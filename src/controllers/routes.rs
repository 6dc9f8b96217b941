//! Finds the tenant's Service for a hostname, on behalf of the gateway, which is the shared entry point to the tenants'
//! API servers. The gateway reads these routes from the host cluster itself, so it works without the operator.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures::future::join_all;
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{ConfigMap, Service},
    },
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams},
};
use serde_json::json;

use crate::{
    net::{
        gateway::{self as net, Holder, Route},
        gateway_mode::GatewayMode,
    },
    render::{
        control_plane::ServiceAddresses,
        gateway::{self, Gateway, HOSTS_ANNOTATION, HostnameOwner, LABEL},
    },
    runtime::{Cache, Runtime, Summary},
    util::errors::describe,
};

struct Backend {
    address: Option<SocketAddr>,
    hosts: String,
    mode: GatewayMode,
}

impl Summary for Backend {
    fn new(object: DynamicObject) -> Self {
        let hosts = object.annotations().get(HOSTS_ANNOTATION).cloned().unwrap_or_default();
        let mode = GatewayMode::of(object.annotations());
        Self { hosts, mode, address: ServiceAddresses::of(&object.try_parse().unwrap_or_default()).address() }
    }
}

impl Summary for Holder {
    fn new(object: DynamicObject) -> Self {
        gateway::holder(&object.try_parse().unwrap_or_default())
    }
}

#[derive(Clone)]
pub struct Routes {
    leases: Api<Lease>,
    gateway: Gateway,
    backends: Vec<Arc<Cache<Backend>>>,
    claims: Arc<Cache<Holder>>,
}

impl Routes {
    /// Returns once all routes are listed. `home` watches the gateway's own namespace.
    pub async fn watch(gateway: Gateway, tenants: &[Arc<Runtime>], home: &Arc<Runtime>, leases: Api<Lease>) -> Self {
        let backends =
            join_all(tenants.iter().map(|runtime| Cache::labelled(runtime, ApiResource::erase::<Service>(&()), LABEL)))
                .await;
        let claims = Cache::labelled(home, ApiResource::erase::<ConfigMap>(&()), LABEL).await;
        Self { leases, gateway, backends, claims }
    }

    fn backend(&self, holder: &Holder) -> Option<Arc<Backend>> {
        self.backends.iter().find_map(|cache| cache.get(holder))
    }

    /// Deletes the activity Leases of tenants that no longer exist. A failed deletion is retried an hour later.
    pub async fn prune_leases(self) {
        loop {
            tokio::time::sleep(Duration::from_hours(1)).await;
            let listed = self.leases.list_metadata(&ListParams::default().labels(LABEL)).await.map(|list| list.items);
            for name in listed.unwrap_or_default().iter().map(ResourceExt::name_any) {
                if gateway::activity_lease_holder(&name).is_some_and(|holder| self.backend(&holder).is_none()) {
                    self.leases.delete(&name, &DeleteParams::default()).await.ok();
                }
            }
        }
    }
}

impl net::Routes for Routes {
    fn mode(&self, holder: &Holder) -> GatewayMode {
        self.backend(holder).map_or(GatewayMode::Refuse, |backend| backend.mode)
    }

    fn report_activity(&self, holder: &Holder) {
        let leases = self.leases.clone();
        let name = gateway::activity_lease_name(holder);
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "labels": {LABEL: "true"}},
            "spec": {"renewTime": MicroTime(Timestamp::now())},
        });
        tokio::spawn(async move {
            let options = PatchParams::apply("matryoshka-gateway").force();
            let lease = Patch::Apply(lease);
            let error = match tokio::time::timeout(Duration::from_secs(10), leases.patch(&name, &options, &lease)).await
            {
                Ok(Ok(_)) => return,
                Ok(Err(error)) => describe(&error),
                Err(elapsed) => elapsed.to_string(),
            };
            tracing::warn!(lease = name, error, "couldn't report a tenant's activity");
        });
    }

    /// A tenant may write anything on its Service, so the annotation can only decline a hostname, and never gain one.
    fn find(&self, host: &str) -> Option<Route> {
        let holder = match gateway::hostname_owner(host, &self.gateway.domain) {
            HostnameOwner::NamedInHostname(holder) => holder,
            HostnameOwner::FirstClaimant => {
                (*self.claims.get(&(self.gateway.namespace.clone(), gateway::claim_name(host)))?).clone()
            }
        };
        let backend = self.backend(&holder).filter(|backend| backend.hosts.split(',').any(|wanted| wanted == host))?;
        Some(Route { holder, address: backend.address?, mode: backend.mode })
    }
}
