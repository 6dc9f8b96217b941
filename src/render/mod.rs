//! Specs to Kubernetes objects. No I/O: the operator and `matryoshka render` share this code.

pub mod certificate;
pub mod component;
pub mod control_plane;
pub mod credentials;
pub mod etcd;
mod flags;
pub mod gateway;
pub mod inputs;
pub mod kubeconfig;
pub mod names;
mod overlay;
mod pod;
pub mod quantity;
mod references;
pub mod version;

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::core::ObjectMeta;

/// What the platform decides, as opposed to the tenant.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Our own image, for the helpers that run in tenants' pods.
    pub helper_image: String,
    pub gateway: Option<gateway::Gateway>,
}

fn secret(owner: &ObjectMeta, name: &str, type_: &str, files: BTreeMap<String, Vec<u8>>) -> Secret {
    Secret {
        metadata: ObjectMeta { name: Some(name.into()), namespace: owner.namespace.clone(), ..Default::default() },
        type_: Some(type_.into()),
        data: Some(files.into_iter().map(|(key, file)| (key, ByteString(file))).collect()),
        ..Default::default()
    }
}

/// For objects that read better as a literal. A null is an absent field.
fn typed<T: serde::de::DeserializeOwned>(literal: serde_json::Value) -> T {
    serde_json::from_value(without_nulls(literal)).expect("the literal has the shape of its type")
}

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

/// YAML in the style that kubectl prints.
pub fn to_yaml(value: &serde_json::Value) -> String {
    let style = serde_saphyr::ser_options! { compact_list_indent: true, prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, style).expect("every JSON value is a YAML value")
}
