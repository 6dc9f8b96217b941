//! Hands what a ControlPlane says of all its pods down to each part.

use k8s_openapi::api::core::v1::{PodSecurityContext, ResourceRequirements};
use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::{ControlPlaneSpec, Etcd, EtcdSpec, PodOverlay, Provenance, Resources},
        version::Version,
    },
    backup::Index,
    render::{Settings, images, pod, typed, versions},
    util::encoding::without_nulls,
};

/// A control plane's spec, with the operator that it has taken.
pub struct Pods<'a> {
    spec: &'a ControlPlaneSpec,
    pub images: images::Sources,
    pub resources: Resources,
    pub provenance: Provenance,
    pub helper_image: String,
}

impl<'a> Pods<'a> {
    /// `helper_image` is None for the operator's own.
    pub fn new(spec: &'a ControlPlaneSpec, settings: &Settings, helper_image: Option<&str>) -> Self {
        let images = images::Sources { registry: spec.image_registry.clone(), overrides: spec.images.clone() };
        let helper_image = images.image(helper_image.unwrap_or(&settings.helper_image));
        let provenance = Provenance { helper_image: Some(helper_image.clone()), rendered_by: Some(settings.release()) };
        Self { spec, images, resources: spec.resources.clone().unwrap_or_default(), provenance, helper_image }
    }

    pub fn overlay(&self) -> PodOverlay {
        let given = self.spec.pods.clone().unwrap_or_default();
        let without_ids = || PodSecurityContext {
            run_as_user: None,
            run_as_group: None,
            fs_group: None,
            ..pod::restricted_context()
        };
        PodOverlay {
            additional_image_pull_secrets: given.image_pull_secrets,
            node_selector: given.node_selector,
            affinity: given.node_affinity.map(|nodes| typed(json!({"nodeAffinity": nodes}))),
            tolerations: given.tolerations,
            priority_class_name: given.priority_class_name,
            runtime_class_name: given.runtime_class_name,
            security_context: (given.host_assigns_ids == Some(true)).then(without_ids),
            ..Default::default()
        }
    }

    /// Fills in what a part's own overlay leaves out. `container` is the name of its container there.
    pub fn place(&self, overlay: &mut Value, container: &str, resources: Option<&ResourceRequirements>) {
        let own = &mut overlay["spec"];
        let shared = without_nulls(json!(self.overlay()));
        for (name, value) in shared.as_object().into_iter().flatten() {
            match (&mut own[name], value) {
                (Value::Array(secrets), Value::Array(more)) if name.starts_with("additional") => {
                    secrets.extend(more.iter().filter(|each| !secrets.contains(each)).cloned().collect::<Vec<_>>())
                }
                (field, _) if name == "affinity" => or_default(&mut field["nodeAffinity"], &value["nodeAffinity"]),
                (field, _) => or_default(field, value),
            }
        }
        if let Some(resources) = resources {
            or_default(&mut own[format!("{container}Container")]["resources"], &json!(resources));
        }
    }

    /// All that decides how its members and its jobs run.
    pub fn etcd(&self) -> EtcdSpec {
        let mut settings = self.spec.etcd.as_ref().and_then(|store| store.managed.clone()).unwrap_or_default();
        let version = settings
            .version
            .get_or_insert_with(|| versions::default_etcd(&self.spec.version, settings.image.as_deref()));
        settings.image.get_or_insert(self.images.image(&images::etcd(version)));
        let mut overlay = json!(settings.overlay);
        self.place(&mut overlay, "etcd", self.resources.etcd.as_ref());
        settings.overlay = typed(overlay);
        let (provenance, job_resources) = (self.provenance.clone(), self.resources.jobs.clone());
        EtcdSpec { settings, provenance, job_resources, ..Default::default() }
    }
}

impl Plan<'_> {
    /// Returns the Etcd that a job is modelled on if it opens this backup in a scratch etcd, which may need a later minor.
    pub fn job_model_for(&self, index: &Index) -> Etcd {
        let mut model = self.job_model();
        let settings = &mut model.spec.settings;
        let usual = settings.version.as_deref().and_then(|text| Version::parse(text).ok());
        let is_later = |made_by: &Version| usual.as_ref().is_some_and(|usual| made_by.release > usual.release);
        if let Some(made_by) = index.snapshot_version().filter(is_later) {
            let version = versions::patched_etcd(&made_by).tag;
            settings.image = Some(self.pods.images.image(&images::etcd(&version)));
            settings.version = Some(version);
        }
        model
    }
}

pub fn or_default(given: &mut Value, default: &Value) {
    if given.is_null() {
        given.clone_from(default);
    }
}
