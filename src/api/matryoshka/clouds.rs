//! The table of cloud providers in `clouds.yaml`, and the parts of NodeDeployment's schema that are derived from it.

use std::{collections::BTreeMap, sync::LazyLock};

use schemars::Schema;
use serde::Deserialize;
use serde_json::{Value, json};

pub static CLOUDS: LazyLock<BTreeMap<String, Cloud>> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("clouds.yaml")).expect("the table has the shape of its type"));

#[derive(Deserialize)]
pub struct Cloud {
    /// machine-controller's name for the cloud.
    pub provider: String,
    /// The credentials' paths in `spec`. The last part of each path is its key in the Secret.
    credentials: Vec<String>,
    /// The fields of a NodeDeployment's `spec.template.cloud.<cloud>`.
    pub node: Fields,
    /// The fields of a NodeDeployment's `spec.datacenter.<cloud>`.
    pub datacenter: Fields,
    /// The template of machine-controller's `cloudProviderSpec`.
    pub spec: Value,
}

impl Cloud {
    /// Returns each credential's key in the Secret, and its path in `spec`.
    pub fn credentials(&self) -> impl Iterator<Item = (&str, &str)> {
        self.credentials.iter().map(|path| (path.rsplit('.').next().unwrap_or(path), path.as_str()))
    }
}

#[derive(Deserialize)]
pub struct Fields(BTreeMap<String, Field>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Field {
    Plain(String),
    List { list: String, fields: Fields },
    Object { object: String, fields: Fields },
}

impl Fields {
    pub fn required(&self) -> impl Iterator<Item = &str> {
        let is_required = |field: &Field| matches!(field, Field::Plain(text) if split_type(text).0.ends_with('!'));
        self.0.iter().filter(move |(_, field)| is_required(field)).map(|(name, _)| name.as_str())
    }

    fn schema(&self) -> Value {
        let properties: Value = self.0.iter().map(|(name, field)| (name, field.schema())).collect();
        json!({"type": "object", "properties": properties, "required": Vec::from_iter(self.required())})
    }

    fn described(&self, description: &str) -> Value {
        let mut schema = self.schema();
        schema["description"] = description.into();
        schema
    }
}

/// Splits a field's line in `clouds.yaml` into its type and its description. A type that ends in `!` is required.
fn split_type(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or_default()
}

impl Field {
    fn schema(&self) -> Value {
        let text = || json!({"type": "string"});
        let (mut schema, description) = match self {
            Self::Object { object, fields } => return fields.described(object),
            Self::List { list, fields } => (json!({"type": "array", "items": fields.schema()}), list.as_str()),
            Self::Plain(field) => match split_type(field) {
                ("map", description) => (json!({"type": "object", "additionalProperties": text()}), description),
                ("list", description) => (json!({"type": "array", "items": text()}), description),
                ("any", description) => {
                    (json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}), description)
                }
                ("string!", description) => (json!({"type": "string", "minLength": 1}), description),
                ("integer!", description) => (json!({"type": "integer", "minimum": 1}), description),
                ("integer", description) => (json!({"type": "integer", "minimum": 0}), description),
                (type_, description) => (json!({"type": type_}), description),
            },
        };
        schema["description"] = description.into();
        schema
    }
}

/// Gives `spec.template.cloud` a field for each cloud, and requires exactly one.
pub(super) fn add_nodes(schema: &mut Schema) {
    add_field_per_cloud(schema, |cloud| {
        let keys: Vec<_> = cloud.credentials().map(|(key, _)| format!("`{key}`")).collect();
        cloud.node.described(&format!("Keys in `credentialsSecret`: {}.", keys.join(", ")))
    });
    exactly_one(schema);
}

/// Gives `spec.datacenter` a field for each cloud.
pub(super) fn add_datacenters(schema: &mut Schema) {
    add_field_per_cloud(schema, |cloud| cloud.datacenter.described("For a pool in this cloud."));
}

fn add_field_per_cloud(schema: &mut Schema, field: impl Fn(&Cloud) -> Value) {
    schema.remove("additionalProperties");
    if let Some(fields) = schema.get_mut("properties") {
        CLOUDS.iter().for_each(|(name, cloud)| fields[name] = field(cloud));
    }
}

pub(super) fn exactly_one(schema: &mut Schema) {
    let fields = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let names: Vec<&str> = fields.map(|(name, _)| name.as_str()).collect();
    let tests: Vec<String> = names.iter().map(|name| format!("has(self.{name})")).collect();
    let rule = format!("[{}].exists_one(given, given)", tests.join(", "));
    let rules = json!([{"rule": rule, "message": format!("give exactly one of {}", names.join(", "))}]);
    schema.insert("x-kubernetes-validations".into(), rules);
}
