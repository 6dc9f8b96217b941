//! ControlPlaneTemplate. Only Cluster API reads this kind, so it has a CRD but no Rust type.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::ControlPlane;
use crate::api::{GROUP, schema};

/// Returns the schema of a ControlPlane's spec, with no field required.
pub(super) fn partial_spec() -> Value {
    let mut spec = json!(ControlPlane::crd().spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"].take();
    spec.as_object_mut().map(|keywords| keywords.remove("required"));
    spec
}

pub fn control_plane_template_crd() -> CustomResourceDefinition {
    let mut spec = partial_spec();
    // These fields differ for each cluster, and Cluster API sets the first two.
    for field in ["version", "replicas", "clusterName", "controlPlaneEndpoint"] {
        spec["properties"].as_object_mut().map(|fields| fields.remove(field));
    }
    spec["description"] =
        "A ControlPlane's spec, without `version`, `replicas`, `clusterName` and `controlPlaneEndpoint`.".into();
    let mut spec = spec.try_into().unwrap_or_default();
    schema::embedded(&mut spec);
    let string_map = json!({"type": "object", "additionalProperties": {"type": "string"}});
    let metadata = json!({"type": "object", "description": "The ControlPlane's `labels` and `annotations`.", "properties": {"labels": string_map, "annotations": string_map}});
    let template = json!({"type": "object", "description": "The metadata and spec of each new ControlPlane.", "required": ["spec"], "properties": {"metadata": metadata, "spec": spec}});
    let schema = json!({
        "type": "object",
        "description": "The template from which a Cluster API ClusterClass creates ControlPlanes.",
        "required": ["spec"],
        "properties": {"spec": {"type": "object", "required": ["template"], "properties": {"template": template}}},
    });
    let crd = json!({
        "metadata": {"name": format!("controlplanetemplates.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": "ControlPlaneTemplate", "plural": "controlplanetemplates", "singular": "controlplanetemplate", "categories": ["matryoshka"]},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    });
    serde_json::from_value(crd).expect("the literal has the shape of its type")
}
