//! Keeps a tenant from making the operator log in to the host cluster's own nodes, or to other tenants' pods.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, ListParams},
};

use super::ReconcileContext;
use crate::api::problem::{Problem, Reason};

const PAGE_SIZE: u32 = 50;

/// Looks up the host cluster's addresses for each login. Logins are rare, so nothing is watched.
pub struct HostAddresses {
    client: Client,
    /// The resource's own pods and Services are allowed, because its machines may be virtual ones in that namespace.
    namespace: String,
}

impl ReconcileContext {
    pub fn host_addresses(&self) -> HostAddresses {
        HostAddresses { client: self.runtime.client.clone(), namespace: self.owner.namespace.clone() }
    }
}

impl HostAddresses {
    pub async fn check(&self, address: IpAddr) -> Result<(), Problem> {
        let address = address.to_canonical();
        let elsewhere = |field| format!("{field}={address},metadata.namespace!={}", self.namespace);
        let is_on_node = |node: &DynamicObject| {
            let mut entries = node.data["status"]["addresses"].as_array().into_iter().flatten();
            entries.any(|entry| entry["address"].as_str().and_then(|text| text.parse().ok()) == Some(address))
        };
        let is_taken = self.any::<Node>(String::new(), is_on_node).await?
            || self.any::<Pod>(elsewhere("status.podIP"), |_| true).await?
            || self.any::<Service>(elsewhere("spec.clusterIP"), |_| true).await?;
        let message = format!("{address} belongs to the host cluster; use the address of a machine of your own");
        if is_taken { Err(Problem::new(Reason::AddressRefused, message)) } else { Ok(()) }
    }

    async fn any<K: Resource<DynamicType = ()>>(
        &self,
        fields: String,
        matches: impl Fn(&DynamicObject) -> bool,
    ) -> Result<bool, Problem> {
        let api = Api::<DynamicObject>::all_with(self.client.clone(), &ApiResource::erase::<K>(&()));
        let mut selection = ListParams::default().fields(&fields).limit(PAGE_SIZE);
        loop {
            let page = match api.list(&selection).await {
                Ok(page) => page,
                // An operator that serves only some namespaces may not list all, and Kubernetes 1.30 can't select
                // Services by their address.
                Err(kube::Error::Api(status)) if [400, 403].contains(&status.code) => return Ok(false),
                Err(error) => {
                    let message = format!("couldn't list the host cluster's {}: {error}", K::plural(&()));
                    return Err(Problem::new(Reason::RequestFailed, message));
                }
            };
            if page.items.iter().any(&matches) {
                return Ok(true);
            }
            selection.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if selection.continue_token.is_none() {
                return Ok(false);
            }
        }
    }
}
