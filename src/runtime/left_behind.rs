//! Records what a deletion couldn't clean up, such as a host that wasn't reset. An Event expires within the hour, and a
//! terminating namespace refuses it, so the record is a ConfigMap in the operator's namespace. `matryoshka doctor`
//! reports it until an administrator deletes it.

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::{ReconcileContext, report::shorten};
use crate::api::names::{self, LEFT_BEHIND_LABEL, Limit};

impl ReconcileContext {
    /// Each namespace has one ConfigMap, whose size limit caps what a tenant can make the operator store. A failure
    /// doesn't fail the reconcile, because a deletion must not hang.
    pub async fn record_left_behind(&self, reason: &str, message: &str) {
        self.event("Warning", reason, message).await;
        let (namespace, resource) = (&self.owner.namespace, &self.owner.reference);
        let key = format!("{}.{}.{reason}", resource.kind, names::fit(&resource.name, Limit::Label));
        let name = format!("left-behind.{namespace}");
        let config_map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "labels": {LEFT_BEHIND_LABEL: namespace}},
            "data": {&key: format!("{:.0}: {}", Timestamp::now(), shorten(message))},
        });
        // Each entry has a field manager of its own, so that applying it removes no other entry.
        let options = PatchParams::apply(&key).force();
        let config_maps = Api::<ConfigMap>::default_namespaced(self.runtime.client.clone());
        if let Err(error) = config_maps.patch(&name, &options, &Patch::Apply(config_map)).await {
            tracing::warn!(%error, "couldn't record what the deletion has left");
        }
    }
}
