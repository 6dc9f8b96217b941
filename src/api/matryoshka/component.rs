//! What KubeAPIServer, KubeControllerManager and KubeScheduler have in common.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Provenance, SecretSelector, is_false};
use crate::api::{schema, status::Status};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ComponentSpec {
    /// The Kubernetes version, with or without its `v`. It chooses the image and the flags.
    #[schemars(length(max = 127), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^v?[0-9]+[.][0-9]+[.][0-9]+(-[0-9A-Za-z_.-]+)?$')",
        "message": "must be a full Kubernetes version, such as 1.37.0",
    }]))]
    pub version: String,
    /// How many pods to run, up to 100. 0 stops the component.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub replicas: i32,
    /// Replaces the image that `version` implies. It must hold the binary in `/usr/local/bin`.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    #[serde(flatten)]
    pub provenance: Provenance,
    /// The Deployment's selector, which can't change later. Default: the `matryoshka.onmetal.de/app` label.
    #[schemars(transform = schema::embedded, extend("x-kubernetes-map-type" = "atomic"))]
    pub selector: Option<LabelSelector>,
    /// Feature gates to turn on or off.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub feature_gates: BTreeMap<String, bool>,
    /// Flags as `--name=value` or `--name`. Each replaces the default flag of that name, but lists and maps are merged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), transform = flag_items)]
    pub extra_args: Vec<String>,
    /// Names of default flags to leave out, such as `event-ttl`. A list in `extraArgs` then replaces the default list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 128)))]
    pub remove_args: Vec<String>,
    /// Leaves the pods running and stops all changes and repair. The status stays current.
    #[serde(default, skip_serializing_if = "is_false")]
    pub suspend: bool,
}

/// Requires each item of a list to be one flag. The pattern is short because its length adds to the CEL rule's cost.
pub(super) fn flag_items(list: &mut schemars::Schema) {
    let rule = serde_json::json!({
        "rule": "self.matches('^--[^= ]+(=|$)')",
        "message": "write each flag as one entry, --name=value or --name",
    });
    let item = serde_json::json!({"type": "string", "maxLength": 16384, "x-kubernetes-validations": [rule]});
    list.insert("items".into(), item);
}

pub(super) fn one() -> i32 {
    1
}

pub type ComponentStatus = Status<Replicas>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replicas {
    /// Pods of any revision.
    pub replicas: Option<i32>,
    /// Pods of the current revision.
    pub updated_replicas: Option<i32>,
    /// Pods that pass their readiness probe.
    pub ready_replicas: Option<i32>,
    /// Pods that the Deployment counts as available.
    pub available_replicas: Option<i32>,
    /// Pods that the Deployment still lacks.
    pub unavailable_replicas: Option<i32>,
    /// The pods' selector, for autoscalers.
    pub selector: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DelegatedAuthentication {
    /// A kubeconfig that may create TokenReviews. Default key: `kubeconfig`.
    pub kubeconfig_secret: SecretSelector,
    /// Don't read the client CA from the cluster, so that the component can start before its API server.
    #[serde(default, skip_serializing_if = "is_false")]
    pub skip_lookup: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DelegatedAuthorization {
    /// A kubeconfig that may create SubjectAccessReviews. Default key: `kubeconfig`.
    pub kubeconfig_secret: SecretSelector,
}

/// Declares the spec of a component kind. All three have the same columns and subresources.
macro_rules! component_kind {
    ($kind:literal, $doc:literal, $spec:item) => {
        #[derive(Clone, Debug, kube::CustomResource, Serialize, Deserialize, JsonSchema)]
        #[kube(
            group = "matryoshka.onmetal.de",
            version = "v1alpha1",
            kind = $kind,
            doc = $doc,
            namespaced,
            category = "matryoshka",
            status = "ComponentStatus",
            scale(
                spec_replicas_path = ".spec.replicas",
                status_replicas_path = ".status.replicas",
                label_selector_path = ".status.selector"
            ),
            printcolumn(name = "Ready", type_ = "string", json_path = ".status.readyReplicas"),
            printcolumn(name = "Up-To-Date", type_ = "number", json_path = ".status.updatedReplicas"),
            printcolumn(name = "Available", type_ = "number", json_path = ".status.availableReplicas"),
            printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
            printcolumn(name = "Version", type_ = "string", json_path = ".spec.version"),
            printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
            printcolumn(
                name = "Message",
                type_ = "string",
                priority = 1,
                json_path = ".status.conditions[?(@.type==\"Ready\")].message"
            )
        )]
        #[serde(rename_all = "camelCase")]
        $spec
    };
}
pub(super) use component_kind;
