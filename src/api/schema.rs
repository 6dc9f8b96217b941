//! Adjusts the schemas of the core types that the CRDs embed.

use schemars::Schema;
use serde_json::{Map, Value, json};

/// Keeps the description of a field that has a core type, and drops the descriptions beneath it, which would make a CRD
/// too large for `kubectl apply`.
pub fn embedded(schema: &mut Schema) {
    if let Some(field) = schema.as_object_mut() {
        trim(field);
    }
}

/// Applies [`embedded`] to every field of a struct.
pub fn embedded_fields(schema: &mut Schema) {
    let fields = schema.get_mut("properties").and_then(Value::as_object_mut);
    fields.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut).for_each(trim);
}

/// Returns the schema of an object whose fields another program validates.
pub fn any_object(_: &mut schemars::SchemaGenerator) -> Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// Validates the values of a label map. The operator checks the keys itself, because a CEL rule for them would exceed
/// the API server's cost limit.
pub fn label_values(schema: &mut Schema) {
    let value = json!({"type": "string", "maxLength": 63, "pattern": "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$"});
    schema.insert("additionalProperties".into(), value);
}

/// Applies [`embedded`] to a list of taints, and restricts their effects.
pub fn taints(schema: &mut Schema) {
    embedded(schema);
    if let Some(fields) = schema.pointer_mut("/items/properties") {
        fields["effect"]["enum"] = json!(super::TAINT_EFFECTS);
    }
}

/// Removes the descriptions of all nested fields, and aligns each nested type with Kubernetes.
fn trim(schema: &mut Map<String, Value>) {
    align_with_kubernetes(schema);
    for (keyword, value) in schema {
        let children: Vec<&mut Value> = match (keyword.as_str(), value) {
            ("properties", Value::Object(fields)) => fields.values_mut().collect(),
            ("items" | "additionalProperties", child) => vec![child],
            _ => continue,
        };
        for child in children.into_iter().filter_map(Value::as_object_mut) {
            child.remove("description");
            trim(child);
        }
    }
}

/// Corrects a schema where the Rust type lacks a default that Kubernetes has, or is stricter than some version of
/// Kubernetes. Each type is recognised by the names of its fields.
fn align_with_kubernetes(schema: &mut Map<String, Value>) {
    let Some(fields) = schema.get_mut("properties").and_then(Value::as_object_mut) else { return };
    if fields.contains_key("containerPort") {
        fields["protocol"]["default"] = json!("TCP");
    }
    if fields.contains_key("accessModes") {
        // Kubernetes 1.26 to 1.28 accepted `resources.claims` in a volume claim, and never read it.
        let claim = json!({"type": "object", "properties": {"name": {"type": "string"}}});
        fields["resources"]["properties"]["claims"] = json!({"type": "array", "items": claim});
    }
    let is_reference =
        fields.keys().all(|key| ["name", "key", "items", "optional", "defaultMode"].contains(&key.as_str()));
    let is_host_alias = fields.contains_key("hostnames");
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|field| !(is_reference && field == "name" || is_host_alias));
        if required.is_empty() {
            schema.remove("required");
        }
    }
}
