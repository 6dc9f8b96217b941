//! The gateway's routes. It reads them from the host itself, and so needs no operator.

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
        gateway::{self, Gateway, HOSTS_ANNOTATION, LABEL, Title},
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
    uses: Api<Lease>,
    gateway: Gateway,
    backends: Vec<Arc<Cache<Backend>>>,
    claims: Arc<Cache<Holder>>,
}

impl Routes {
    /// Returns once it has them all. `home` watches the gateway's own namespace.
    pub async fn watch(gateway: Gateway, tenants: &[Arc<Runtime>], home: &Arc<Runtime>, uses: Api<Lease>) -> Self {
        let backends =
            join_all(tenants.iter().map(|each| Cache::labelled(each, ApiResource::erase::<Service>(&()), LABEL))).await;
        Self {
            uses,
            gateway,
            backends,
            claims: Cache::labelled(home, ApiResource::erase::<ConfigMap>(&()), LABEL).await,
        }
    }

    fn backend(&self, holder: &Holder) -> Option<Arc<Backend>> {
        self.backends.iter().find_map(|cache| cache.get(holder))
    }

    /// Removes the notes of tenants that are gone. One that is missed is met the next time.
    pub async fn tidy(self) {
        loop {
            tokio::time::sleep(Duration::from_hours(1)).await;
            let notes = self.uses.list_metadata(&ListParams::default().labels(LABEL)).await.map(|list| list.items);
            for name in notes.unwrap_or_default().iter().map(ResourceExt::name_any) {
                if gateway::user(&name).is_some_and(|holder| self.backend(&holder).is_none()) {
                    self.uses.delete(&name, &DeleteParams::default()).await.ok();
                }
            }
        }
    }
}

impl net::Routes for Routes {
    fn mode(&self, holder: &Holder) -> GatewayMode {
        self.backend(holder).map_or(GatewayMode::Refuse, |backend| backend.mode)
    }

    fn note_use(&self, holder: &Holder) {
        let (uses, name) = (self.uses.clone(), gateway::use_name(holder));
        let note = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "labels": {LABEL: "true"}},
            "spec": {"renewTime": MicroTime(Timestamp::now())},
        });
        tokio::spawn(async move {
            let (options, note) = (PatchParams::apply("matryoshka-gateway").force(), Patch::Apply(note));
            let error = match tokio::time::timeout(Duration::from_secs(10), uses.patch(&name, &options, &note)).await {
                Ok(Ok(_)) => return,
                Ok(Err(error)) => describe(&error),
                Err(elapsed) => elapsed.to_string(),
            };
            tracing::warn!(lease = name, error, "couldn't note a tenant's use");
        });
    }

    /// A tenant may write anything on its Service, so that can only decline a name, and never gain one.
    fn find(&self, host: &str) -> Option<Route> {
        let holder = match gateway::title(host, &self.gateway.domain) {
            Title::ByForm(holder) => holder,
            Title::ByClaim => (*self.claims.get(&(self.gateway.namespace.clone(), gateway::claim_name(host)))?).clone(),
        };
        let backend = self.backend(&holder).filter(|backend| backend.hosts.split(',').any(|wanted| wanted == host))?;
        Some(Route { holder, address: backend.address?, mode: backend.mode })
    }
}
