//! Specs to Kubernetes objects. No I/O: the operator and `matryoshka render` share this code.

pub mod backup;
pub mod certificate;
pub mod class;
pub mod cluster;
pub mod component;
pub mod control_plane;
pub mod credentials;
pub mod etcd;
pub mod fence;
pub mod flags;
pub mod gateway;
pub mod images;
pub mod inputs;
pub mod kubeconfig;
pub mod names;
mod overlay;
pub mod pod;
pub mod pool;
pub mod quantity;
mod references;
pub mod sites;
pub mod token;
pub mod version;
pub mod versions;

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::Secret,
    jiff::{SignedDuration, Timestamp},
};
use kube::core::ObjectMeta;
pub use pod::CHECKSUM_ANNOTATION;

use crate::api::matryoshka::Provenance;

/// What the platform decides, as opposed to the tenant.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Our own image, for the helpers that run in tenants' pods.
    pub helper_image: String,
    /// For all that names none of its own.
    pub image_registry: Option<String>,
    pub gateway: Option<gateway::Gateway>,
}

impl Settings {
    /// Tells this build of the operator from others, which may render the same spec differently.
    pub fn release(&self) -> String {
        format!("{} {}", env!("CARGO_PKG_VERSION"), self.helper_image)
    }

    /// Whether the resource waits for its ControlPlane's turn to be rendered by this release.
    pub fn must_leave(&self, provenance: &Provenance) -> bool {
        provenance.rendered_by.as_ref().is_some_and(|release| *release != self.release())
    }

    fn image(&self, official: &str) -> String {
        images::mirrored(official, self.image_registry.as_deref())
    }

    fn helper_for(&self, provenance: &Provenance) -> String {
        provenance.helper_image.clone().unwrap_or_else(|| self.image(&self.helper_image))
    }
}

pub fn secret(owner: &ObjectMeta, name: &str, type_: &str, files: BTreeMap<String, Vec<u8>>) -> Secret {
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

/// As a JSON merge patch does: objects merge, a null removes, and anything else replaces.
pub fn merge(base: &mut serde_json::Value, changes: &serde_json::Value) {
    match (base.as_object_mut(), changes.as_object()) {
        (Some(fields), Some(changes)) => {
            changes.iter().for_each(|(name, change)| merge(fields.entry(name).or_insert(().into()), change));
            fields.retain(|_, field| !field.is_null());
        }
        _ => *base = changes.clone(),
    }
}

/// For a time that was stored where a tenant can write. Plain addition would panic at the end of the range.
pub fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

/// As a status holds it, so that what is read back is equal.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

pub fn base64(bytes: impl Into<Vec<u8>>) -> String {
    serde_json::json!(ByteString(bytes.into())).as_str().unwrap_or_default().into()
}

/// YAML in the style that kubectl prints.
pub fn to_yaml(value: &impl serde::Serialize) -> String {
    let style = serde_saphyr::ser_options! { compact_list_indent: true, prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, style).expect("every JSON value is a YAML value")
}
