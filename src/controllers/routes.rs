//! The gateway's routes. It reads them from the host itself, and so needs no operator.

use std::{net::SocketAddr, sync::Arc};

use futures::future::join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};

use crate::{
    render::{
        control_plane::Assigned,
        gateway::{self, Gateway, HOSTS_ANNOTATION, Holder, LABEL, Title},
    },
    runtime::{Cache, Runtime, Summary},
};

struct Backend {
    address: Option<SocketAddr>,
    hosts: String,
}

impl Summary for Backend {
    fn new(object: DynamicObject) -> Self {
        let hosts = object.annotations().get(HOSTS_ANNOTATION).cloned().unwrap_or_default();
        Self { hosts, address: Assigned::of(&object.try_parse().unwrap_or_default()).address() }
    }
}

impl Summary for Holder {
    fn new(object: DynamicObject) -> Self {
        gateway::holder(&object.try_parse().unwrap_or_default())
    }
}

pub struct Routes {
    gateway: Gateway,
    backends: Vec<Arc<Cache<Backend>>>,
    claims: Arc<Cache<Holder>>,
}

impl Routes {
    /// Returns once it has them all. `home` watches the gateway's own namespace.
    pub async fn watch(gateway: Gateway, tenants: &[Arc<Runtime>], home: &Arc<Runtime>) -> Self {
        let backends =
            join_all(tenants.iter().map(|each| Cache::labelled(each, ApiResource::erase::<Service>(&()), LABEL))).await;
        Self { gateway, backends, claims: Cache::labelled(home, ApiResource::erase::<ConfigMap>(&()), LABEL).await }
    }

    /// A tenant may write anything on its Service, so that can only decline a name, and never gain one.
    pub fn find(&self, host: &str) -> Option<SocketAddr> {
        let holder = match gateway::title(host, &self.gateway.domain) {
            Title::ByForm(holder) => holder,
            Title::ByClaim => (*self.claims.get(&(self.gateway.namespace.clone(), gateway::claim_name(host)))?).clone(),
        };
        let backend = self.backends.iter().find_map(|cache| cache.get(&holder))?;
        backend.address.filter(|_| backend.hosts.split(',').any(|wanted| wanted == host))
    }
}
