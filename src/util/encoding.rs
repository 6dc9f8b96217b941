//! JSON and YAML in the form that Kubernetes expects.

/// Removes every field that is null, at any depth.
pub fn without_nulls(value: serde_json::Value) -> serde_json::Value {
    use serde_json::Value::{Array, Object};
    match value {
        Object(fields) => {
            let present = fields.into_iter().filter(|(_, field)| !field.is_null());
            Object(present.map(|(name, field)| (name, without_nulls(field))).collect())
        }
        Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// Returns YAML in the style that kubectl prints.
pub fn to_yaml(value: &impl serde::Serialize) -> String {
    let style = serde_saphyr::ser_options! { compact_list_indent: true, prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, style).expect("every JSON value is a YAML value")
}
