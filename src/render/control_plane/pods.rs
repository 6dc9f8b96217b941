//! Applies a ControlPlane's shared pod settings to each of its components.

use k8s_openapi::api::core::v1::{PodSecurityContext, ResourceRequirements};
use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::{ControlPlaneSpec, Etcd, EtcdSpec, PodOverlay, Provenance, Resources},
        version::Version,
    },
    backup::Index,
    render::{Settings, images, pod, versions},
    util::encoding::without_nulls,
};

/// The pod settings of a control plane, resolved for the operator release that renders it.
pub struct Pods<'a> {
    spec: &'a ControlPlaneSpec,
    pub images: images::Sources,
    pub resources: Resources,
    pub provenance: Provenance,
    pub helper_image: String,
}

impl<'a> Pods<'a> {
    /// `helper_image` is None to use the operator's own image.
    pub fn new(spec: &'a ControlPlaneSpec, settings: &Settings, helper_image: Option<&str>) -> Self {
        let images = images::Sources { registry: spec.image_registry.clone(), overrides: spec.images.clone() };
        let helper_image = images.image(helper_image.unwrap_or(&settings.helper_image));
        let provenance = Provenance { helper_image: Some(helper_image.clone()), rendered_by: Some(settings.release()) };
        Self { spec, images, resources: spec.resources.clone().unwrap_or_default(), provenance, helper_image }
    }

    pub fn overlay(&self) -> PodOverlay {
        self.with_defaults(PodOverlay::default())
    }

    /// Fills the fields that a component's overlay leaves out from `spec.pods`. Image pull secrets are appended.
    fn with_defaults(&self, mut overlay: PodOverlay) -> PodOverlay {
        let shared = self.spec.pods.clone().unwrap_or_default();
        if let Some(mut shared_secrets) = shared.image_pull_secrets {
            let secrets = overlay.additional_image_pull_secrets.get_or_insert_default();
            shared_secrets.retain(|secret| !secrets.contains(secret));
            secrets.extend(shared_secrets);
        }
        if let Some(nodes) = shared.node_affinity {
            overlay.affinity.get_or_insert_default().node_affinity.get_or_insert(nodes);
        }
        // A host cluster such as OpenShift assigns each namespace its user and group IDs, and rejects other IDs.
        let without_ids =
            PodSecurityContext { run_as_user: None, run_as_group: None, fs_group: None, ..pod::restricted_context() };
        PodOverlay {
            node_selector: overlay.node_selector.or(shared.node_selector),
            tolerations: overlay.tolerations.or(shared.tolerations),
            priority_class_name: overlay.priority_class_name.or(shared.priority_class_name),
            runtime_class_name: overlay.runtime_class_name.or(shared.runtime_class_name),
            security_context: overlay
                .security_context
                .or((shared.host_assigns_ids == Some(true)).then_some(without_ids)),
            ..overlay
        }
    }

    /// Like [`Self::with_defaults`], for an overlay as JSON. Also sets the resources of `<container>Container`.
    pub fn fill_overlay(&self, overlay: &mut Value, container: &str, resources: Option<&ResourceRequirements>) {
        let pod_spec = &mut overlay["spec"];
        let shared = without_nulls(json!(self.overlay()));
        for (name, value) in shared.as_object().into_iter().flatten() {
            match (&mut pod_spec[name], value) {
                (Value::Array(secrets), Value::Array(shared_secrets)) if name.starts_with("additional") => secrets
                    .extend(
                        shared_secrets.iter().filter(|secret| !secrets.contains(secret)).cloned().collect::<Vec<_>>(),
                    ),
                (field, _) if name == "affinity" => or_default(&mut field["nodeAffinity"], &value["nodeAffinity"]),
                (field, _) => or_default(field, value),
            }
        }
        if let Some(resources) = resources {
            or_default(&mut pod_spec[format!("{container}Container")]["resources"], &json!(resources));
        }
    }

    /// Returns the settings that decide how etcd's members and jobs run.
    pub fn etcd(&self) -> EtcdSpec {
        let mut settings = self.spec.etcd.as_ref().and_then(|store| store.managed.clone()).unwrap_or_default();
        let version = settings
            .version
            .get_or_insert_with(|| versions::default_etcd(&self.spec.version, settings.image.as_deref()));
        settings.image.get_or_insert(self.images.image(&images::etcd(version)));
        let overlay = settings.overlay.get_or_insert_default();
        if self.overlay() != PodOverlay::default() {
            let spec = overlay.spec.get_or_insert_default();
            spec.pod = self.with_defaults(spec.pod.clone());
        }
        if let Some(resources) = self.resources.etcd.clone() {
            let container = overlay.spec.get_or_insert_default().etcd_container.get_or_insert_default();
            container.resources.get_or_insert(resources);
        }
        let provenance = self.provenance.clone();
        let job_resources = self.resources.jobs.clone();
        EtcdSpec { settings, provenance, job_resources, ..Default::default() }
    }
}

impl Plan<'_> {
    /// Returns the Etcd to model a job's pod on, for a job that opens this backup in a temporary etcd. The backup may
    /// need a later minor version of etcd than the control plane runs.
    pub fn job_model_for(&self, index: &Index) -> Etcd {
        let mut model = self.job_model();
        let settings = &mut model.spec.settings;
        let running = settings.version.as_deref().and_then(|text| Version::parse(text).ok());
        let is_later = |made_by: &Version| running.as_ref().is_some_and(|running| made_by.release > running.release);
        if let Some(made_by) = index.snapshot_version().filter(is_later) {
            let version = versions::patched_etcd(&made_by).tag;
            settings.image = Some(self.pods.images.image(&images::etcd(&version)));
            settings.version = Some(version);
        }
        model
    }
}

pub fn or_default(value: &mut Value, default: &Value) {
    if value.is_null() {
        value.clone_from(default);
    }
}
