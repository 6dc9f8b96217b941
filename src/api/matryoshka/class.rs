//! ControlPlaneClass, which holds shared defaults and locks, and the status fields in which a ControlPlane keeps
//! a copy of its class's values. A class holds a partial spec, so its CRD is derived from the ControlPlane's schema.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Backup, control_plane_template::partial_spec};
use crate::api::{GROUP, schema};

pub const CLASS_KIND: &str = "ControlPlaneClass";
const CLASS_PLURAL: &str = "controlplaneclasses";

/// The fields that a class can't set, because they differ for each control plane.
const NOT_SHARED: [&str; 9] = [
    "version",
    "replicas",
    "className",
    "clusterName",
    "controlPlaneEndpoint",
    "restoreFrom",
    "import",
    "serviceAccountIssuers",
    "suspend",
];
/// The fields that a class can't set but can lock. Locking one keeps tenants from using it.
const ONLY_LOCKED: [&str; 6] = [
    "pki.caSecret",
    "etcd.external",
    "expose.adoptService",
    "expose.nodePort",
    "expose.loadBalancerIP",
    "expose.dropHosts",
];

/// The fields that are inherited and locked as a whole, because a mix of a class's and a tenant's values would be
/// invalid.
pub const REPLACED_WHOLE: [&str; 8] = [
    "addons.imagePullSecret",
    "audit.webhook",
    "authentication.oidc",
    "backup.keySecret",
    "backup.store",
    "etcd.external",
    "etcd.shared",
    "pods.nodeAffinity",
];

/// A class's spec. [`control_plane_class_crd`] describes the fields.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "ControlPlaneClass",
    plural = "controlplaneclasses",
    schema = "disabled"
)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassSpec {
    pub default: bool,
    pub namespaces: Vec<String>,
    pub defaults: Map<String, Value>,
    pub locked: Vec<String>,
    pub gateway_domains: Vec<String>,
}

/// A class's status has only the conditions that every kind has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClassState {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlatformSnapshot {
    /// The ControlPlaneClass.
    pub class: Option<String>,
    /// The defaults for fields that the spec leaves out.
    #[serde(default)]
    #[schemars(schema_with = "schema::any_object")]
    pub defaults: Map<String, Value>,
    /// The fields that the spec can't change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub locked: Vec<String>,
    /// Locked fields that keep the spec's value, because the existing data depends on that value.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exempt: Vec<String>,
    /// True if the spec's flags merge with the class's. In earlier releases, they replaced the class's.
    #[serde(default, skip_serializing_if = "super::is_false")]
    pub merges_flags: bool,
    /// The image of the sidecar, the node agent and the jobs, before any registry is applied.
    pub helper_image: String,
    /// The operator release that last wrote the workloads.
    pub rendered_by: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlatformState {
    #[serde(flatten)]
    pub in_use: PlatformSnapshot,
    /// A hash of the workloads' other inputs. A change lets a new release update them at once.
    #[serde(rename = "basis")]
    pub template_hash: Option<String>,
    /// Present while a class or operator update rolls out.
    #[serde(rename = "turn")]
    pub update: Option<PlatformUpdateState>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlatformUpdateState {
    /// When the update began.
    pub since: Time,
    /// The control plane was healthy before, so other updates wait for it.
    #[serde(rename = "wasSound")]
    pub was_healthy: bool,
    /// The spec's generation when the update began.
    pub generation: Option<i64>,
    /// The updated pods don't work, so no other control plane starts its update.
    #[serde(default, skip_serializing_if = "super::is_false")]
    pub has_failed: bool,
}

/// Removes the field at a dotted path from a schema.
fn remove_field(schema: &mut Value, path: &str) {
    let (parents, name) = path.rsplit_once('.').unwrap_or(("", path));
    let pointer: String = parents.split_terminator('.').map(|parent| format!("/properties/{parent}")).collect();
    schema.pointer_mut(&format!("{pointer}/properties")).and_then(Value::as_object_mut).map(|map| map.remove(name));
}

/// Removes the CEL rules that relate several fields. They hold only for a complete spec, which the operator validates.
fn drop_rules(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut().filter(|schema| schema.contains_key("properties")) else { return };
    schema.remove("x-kubernetes-validations");
    schema["properties"].as_object_mut().into_iter().flat_map(Map::values_mut).for_each(drop_rules);
}

/// Returns the paths that a class can lock. No path leads into Kubernetes' own types, which are recognised by their
/// fields having no description.
fn lockable(schema: &Value, prefix: &str) -> Vec<String> {
    let fields = schema["properties"].as_object().into_iter().flatten();
    let paths = fields.filter(|(_, field)| field["description"].is_string()).flat_map(|(name, field)| {
        let path = format!("{prefix}{name}");
        let is_whole = REPLACED_WHOLE.contains(&path.as_str()) || name == "overlay" || name.ends_with("Secret");
        let inner = if is_whole { Vec::new() } else { lockable(field, &format!("{path}.")) };
        [path].into_iter().chain(inner)
    });
    paths.collect()
}

pub fn control_plane_class_crd() -> CustomResourceDefinition {
    let mut defaults = partial_spec();
    NOT_SHARED.iter().for_each(|path| remove_field(&mut defaults, path));
    let mut paths = lockable(&defaults, "");
    paths.retain(|path| path != "etcd.managed.version");
    ONLY_LOCKED.iter().for_each(|path| remove_field(&mut defaults, path));
    drop_rules(&mut defaults);
    defaults["properties"]["etcd"]["properties"]["managed"]["x-kubernetes-validations"] = json!([{
        "rule": "has(self.version) || !has(self.image)",
        "message": "give version with image, so that a running etcd doesn't change its minor version",
    }]);
    defaults["description"] = format!(
        "A ControlPlane's spec, without `{}`. Maps and flags merge with the tenant's, whose other values win.",
        [&NOT_SHARED[..], &ONLY_LOCKED].concat().join("`, `")
    )
    .into();
    let mut defaults = defaults.try_into().unwrap_or_default();
    schema::embedded(&mut defaults);
    let spec = json!({"type": "object", "default": {}, "properties": {
        "default": {
            "type": "boolean",
            "description": "Applies the class to ControlPlanes with no `className`. Among several defaults, one that lists `namespaces` wins, and then the first by name.",
        },
        "namespaces": {
            "type": "array",
            "description": "The namespaces that may use the class. A trailing `*` is a wildcard. Default: all.",
            "minItems": 1,
            "maxItems": 1000,
            "items": {"type": "string", "maxLength": 63, "pattern": "^[-a-z0-9]*[a-z0-9*]$"},
        },
        "gatewayDomains": {
            "type": "array",
            "description": "The domains in which the class's control planes may claim an `expose.host` on the shared gateway. Default: none.",
            "maxItems": 100,
            "items": {"type": "string", "maxLength": 253, "pattern": "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"},
        },
        "defaults": defaults,
        "locked": {
            "type": "array",
            "description": "Fields such as `pods.tolerations` or `backup`, for which a tenant's value has no effect.",
            "x-kubernetes-list-type": "set",
            "items": {"type": "string", "enum": paths},
        },
    }});
    // The status has the two fields that all kinds share, so their schema is taken from another kind.
    let mut status = json!(Backup::crd().spec.versions[0].schema)["openAPIV3Schema"]["properties"]["status"].take();
    status["properties"]
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|name, _| ["observedGeneration", "conditions"].contains(&name.as_str())));
    let description = "The platform's settings for many ControlPlanes. A change rolls out to a few of them at a time.";
    let column = |name: &str, type_: &str, path: &str| json!({"name": name, "type": type_, "jsonPath": path});
    let crd = json!({
        "metadata": {"name": format!("{CLASS_PLURAL}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": CLASS_KIND, "plural": CLASS_PLURAL, "singular": "controlplaneclass", "shortNames": ["hcpc"]},
            "versions": [{
                "name": "v1alpha1",
                "served": true,
                "storage": true,
                "schema": {"openAPIV3Schema": {"type": "object", "description": description, "properties": {"spec": spec, "status": status}}},
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    column("Ready", "string", ".status.conditions[?(@.type==\"Ready\")].status"),
                    column("Default", "boolean", ".spec.default"),
                    column("Age", "date", ".metadata.creationTimestamp"),
                ],
            }],
        },
    });
    serde_json::from_value(crd).expect("the literal has the shape of its type")
}
