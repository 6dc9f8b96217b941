//! Specs to Kubernetes objects. No I/O: the operator and `matryoshka render` share this code.

pub mod certificate;
pub mod component;
mod flags;
pub mod inputs;
pub mod kubeconfig;
pub mod names;
mod overlay;
mod references;

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::core::ObjectMeta;

/// What the platform decides, as opposed to the tenant.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Our own image, for the helpers that run in tenants' pods.
    pub helper_image: String,
}

fn secret(owner: &ObjectMeta, name: &str, type_: &str, files: BTreeMap<String, Vec<u8>>) -> Secret {
    Secret {
        metadata: ObjectMeta { name: Some(name.into()), namespace: owner.namespace.clone(), ..Default::default() },
        type_: Some(type_.into()),
        data: Some(files.into_iter().map(|(key, file)| (key, ByteString(file))).collect()),
        ..Default::default()
    }
}

/// YAML in the style that kubectl prints.
pub fn to_yaml(value: &serde_json::Value) -> String {
    let style = serde_saphyr::ser_options! { compact_list_indent: true, prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, style).expect("every JSON value is a YAML value")
}
