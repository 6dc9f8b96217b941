//! Reads what decides where the host cluster can schedule a pod. These reads are rare, so nothing is watched. An operator
//! that serves only some namespaces may lack the rights for them.

use k8s_openapi::api::{core::v1::Node, storage::v1::StorageClass};
use kube::{Api, api::ListParams};

use super::{ReconcileContext, ReconcileError, ReconcileResult};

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

    /// Returns whether this StorageClass is known to give a claim its volume only once the claim's pod has a node.
    pub async fn waits_for_first_consumer(&self, class: &str) -> ReconcileResult<bool> {
        match Api::<StorageClass>::all(self.runtime.client.clone()).get(class).await {
            Ok(class) => Ok(class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer")),
            Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => Ok(false),
            Err(error) => Err(ReconcileError::of_request("read", &format!("StorageClass {class:?}"), error)),
        }
    }
}
