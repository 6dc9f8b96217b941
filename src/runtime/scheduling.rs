//! Reads what decides where the host cluster can schedule a pod. These reads are rare, so nothing is watched. An operator
//! that serves only some namespaces may lack the rights for them.

use k8s_openapi::api::{core::v1::Node, storage::v1::StorageClass};
use kube::{Api, ResourceExt, api::ListParams};

use super::{ReconcileContext, ReconcileError, ReconcileResult};
use crate::api::storage_class;

impl ReconcileContext {
    /// Returns false if each node is cordoned or is one of these.
    pub async fn may_have_other_node(&self, excluded: &[&str]) -> ReconcileResult<bool> {
        let others: String = excluded.iter().map(|node| format!(",metadata.name!={node}")).collect();
        let selection = ListParams::default().fields(&format!("spec.unschedulable=false{others}")).limit(1);
        match Api::<Node>::all(self.runtime.client.clone()).list_metadata(&selection).await {
            Ok(nodes) => Ok(!nodes.items.is_empty()),
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(true),
            Err(error) => Err(ReconcileError::of_request("list", "nodes", error)),
        }
    }

    /// Returns whether a new claim of this StorageClass, or else of the default one, is known to get its volume only once
    /// its pod has a node.
    pub async fn waits_for_first_consumer(&self, name: Option<&str>) -> ReconcileResult<bool> {
        let classes = match Api::<StorageClass>::all(self.runtime.client.clone()).list(&Default::default()).await {
            Ok(classes) => classes,
            Err(kube::Error::Api(status)) if status.code == 403 => return Ok(false),
            Err(error) => return Err(ReconcileError::of_request("list", "StorageClasses", error)),
        };
        let class = match name {
            Some(name) => classes.iter().find(|class| class.name_any() == name),
            None => storage_class::default_of(&classes.items),
        };
        Ok(class.is_some_and(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer")))
    }
}
