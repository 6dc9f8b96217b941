//! Gives access to the objects of the platform's backup store, which are outside the tenants' namespaces.

use k8s_openapi::{NamespaceResourceScope, api::core::v1::Namespace};
use kube::{Api, Resource, ResourceExt};

use super::Runtime;
use crate::render::backup::StoreSettings;

impl Runtime {
    /// Returns the API for a kind in the store's namespace.
    pub fn beside_store<K>(&self, store: &StoreSettings) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &store.namespace)
    }

    /// A namespace's UID tells it from an earlier namespace of the same name, which may have had another owner.
    pub async fn namespace_uid(&self, name: &str) -> kube::Result<String> {
        Ok(Api::<Namespace>::all(self.client.clone()).get_metadata(name).await?.uid().unwrap_or_default())
    }

    /// Returns the only namespace that is served, or None if all are.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }
}
