//! Renders specs into Kubernetes objects. This code does no I/O, so the operator and `matryoshka render` share it.

pub mod backup;
pub mod certificate;
pub mod class;
pub mod cluster;
pub mod component;
pub mod control_plane;
pub mod credentials;
pub mod etcd;
pub mod flags;
pub mod gateway;
pub mod images;
pub mod inputs;
pub mod kubeconfig;
pub mod network_policies;
mod overlay;
pub mod placement;
pub mod pod;
pub mod pool;
pub mod quantity;
mod references;
pub mod sites;
pub mod token;
pub mod versions;

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::core::ObjectMeta;
pub use pod::CHECKSUM_ANNOTATION;

use crate::api::matryoshka::Provenance;

/// The operator-wide settings, which tenants can't choose.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The operator's image, for the helpers that run in tenants' pods.
    pub helper_image: String,
    /// The default registry, for resources that don't name one.
    pub image_registry: Option<String>,
    pub gateway: Option<gateway::Gateway>,
    /// The platform's backup store, if there is one.
    pub backup_store: Option<backup::StoreSettings>,
}

impl Settings {
    /// Identifies this build of the operator, because another build may render the same spec differently.
    pub fn release(&self) -> String {
        format!("{} {}", env!("CARGO_PKG_VERSION"), self.helper_image)
    }

    /// Whether another release of the operator rendered the resource. If so, the resource keeps its pod template until
    /// its ControlPlane is updated.
    pub fn keeps_template(&self, provenance: &Provenance) -> bool {
        provenance.rendered_by.as_ref().is_some_and(|release| *release != self.release())
    }

    fn image(&self, official: &str) -> String {
        images::mirrored(official, self.image_registry.as_deref())
    }

    fn helper_image_for(&self, provenance: &Provenance) -> String {
        provenance.helper_image.clone().unwrap_or_else(|| self.image(&self.helper_image))
    }

    /// A job always runs this release's image, because an earlier one may not understand the task. The image is pulled
    /// from the same repository as the helper of a resource that an earlier release has rendered.
    fn job_image_for(&self, provenance: &Provenance) -> String {
        let helper = self.helper_image_for(provenance);
        match self.keeps_template(provenance) {
            true => images::in_repository_of(&self.image(&self.helper_image), &helper),
            false => helper,
        }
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
