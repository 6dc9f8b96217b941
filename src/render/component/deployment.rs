//! Builds the Deployment of every component kind.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment},
        core::v1::{Container, PodSpec, PodTemplateSpec, Volume},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::{ObjectMeta, Selector, SelectorExt};

use super::{Component, Overlays, Process, authentication, mounted, probes, sidecar};
use crate::{
    api::{
        matryoshka::{ContainerOverlay, OverlayMetadata},
        names,
        problem::Problem,
    },
    render::{
        Settings, flags, images,
        inputs::{Inputs, Source},
        overlay,
        pod::{app_labels, app_selector, restricted_container, restricted_context},
        references::{self, Reference},
    },
};

/// A Deployment that lacks only the checksum of the Secrets and ConfigMaps that its pods read.
pub struct Plan {
    deployment: Deployment,
    /// The Secret keys that the operator's flags need, each with the spec field that names it.
    required: Vec<Reference>,
    /// Every Secret and ConfigMap that the pods read.
    pub(in crate::render) read: Vec<Reference>,
    pub selector: String,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    /// The subset of `ignored` that a user's flag overrides. A ControlPlane sets those fields itself, so it reports the
    /// corresponding fields of its own spec instead.
    pub(in crate::render) overridden: Vec<String>,
}

impl Plan {
    /// Plans without reading the configuration files that the user mounts.
    pub fn new<C: Component>(component: &C, settings: &Settings) -> Result<Self, Problem> {
        Self::with_files(component, settings, &Inputs(BTreeMap::new()))
    }

    /// `files` has the contents of [`super::configuration_sources`].
    pub fn with_files<C: Component>(
        component: &C,
        settings: &Settings,
        files: &Inputs<Vec<u8>>,
    ) -> Result<Self, Problem> {
        // The schema has no maximum, because it must accept everything that onmetal's does.
        if component.common().replicas > 100 {
            return Err(Problem::invalid("spec.replicas", "must be at most 100"));
        }
        let Overlays { metadata, pod: pod_overlay, container: container_overlay } = component.overlays();
        let mut process = Process::new(component.common(), mounted::read(component, files))?;
        let health = component.configure(&mut process)?;
        let mut ignored = ignored_fields(&process, &metadata);
        let mut pod = pod(component, &mut process, &health, container_overlay, settings)?;
        overlay::merge_pod(&mut pod, pod_overlay)?;
        let overridden = std::mem::take(&mut process.flags.overridden);
        ignored.extend(process.ignored.iter().chain(&overridden).cloned());

        let (labels, selector) = labels_and_selector(component, &metadata)?;
        let selector_text = check_selector(&selector, &labels)?;
        let mut pod_annotations = metadata.annotations.clone().unwrap_or_default();
        pod_annotations.append(&mut process.annotations);
        allow_scale_down(&mut pod_annotations, &pod, &process.volumes);
        let read = references::of(&pod)?;
        let pod_metadata = ObjectMeta {
            labels: Some(labels.clone()),
            annotations: Some(pod_annotations),
            finalizers: metadata.finalizers,
            ..Default::default()
        };
        let deployment = Deployment {
            metadata: ObjectMeta {
                name: Some(component.deployment_name()),
                namespace: component.meta().namespace.clone(),
                labels: Some(labels),
                annotations: metadata.annotations,
                ..Default::default()
            },
            spec: Some(DeploymentSpec {
                replicas: Some(component.common().replicas),
                selector,
                strategy: Some(surge_first()),
                template: PodTemplateSpec { metadata: Some(pod_metadata), spec: Some(pod) },
                ..Default::default()
            }),
            status: None,
        };
        Ok(Self { deployment, required: process.required, read, selector: selector_text, ignored, overridden })
    }

    #[cfg(test)]
    pub fn pod(&self) -> Option<&PodSpec> {
        self.deployment.spec.as_ref()?.template.spec.as_ref()
    }

    pub fn sources(&self) -> BTreeSet<Source> {
        self.read.iter().map(|reference| reference.source.clone()).collect()
    }

    pub fn render(mut self, digests: &Inputs<[u8; 32]>) -> Result<Deployment, Problem> {
        // The spec's own fields are checked first, so that a missing Secret is reported under the field that names it.
        references::check(&self.required, digests)?;
        references::add_checksum(&mut self.deployment.spec.get_or_insert_default().template, &self.read, digests)?;
        Ok(self.deployment)
    }
}

fn ignored_fields(process: &Process, metadata: &OverlayMetadata) -> Vec<String> {
    let has_own_file = process.flags.user_sets(authentication::FILE_FLAG);
    // The operator omits these two flags where they would conflict, so listing them in removeArgs is not a mistake.
    let also_known =
        Vec::from_iter([authentication::FILE_FLAG].into_iter().chain(has_own_file.then_some("anonymous-auth")));
    let removals = process.flags.unmatched_removals(&also_known);
    let removals = removals.map(|name| flags::unmatched_removal(name));
    removals.chain(overlay::ignored_metadata(metadata)).collect()
}

/// The cluster autoscaler won't evict a pod that has an `emptyDir` on disk, unless an annotation lists the volume.
/// Every rollout empties these volumes, so an eviction does no more harm, and all are listed. If the user sets the
/// annotation, only the operator's volumes are added to it.
fn allow_scale_down(annotations: &mut BTreeMap<String, String>, pod: &PodSpec, built_in: &[Volume]) {
    const ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    let user_list = annotations.get(ANNOTATION);
    let volumes = if user_list.is_some() { built_in } else { pod.volumes.as_deref().unwrap_or_default() };
    let is_on_disk =
        |volume: &&Volume| volume.empty_dir.as_ref().is_some_and(|dir| dir.medium.as_deref() != Some("Memory"));
    let listed = user_list.into_iter().flat_map(|list| list.split(',')).filter(|name| !name.is_empty());
    let names: BTreeSet<&str> =
        volumes.iter().filter(is_on_disk).map(|volume| volume.name.as_str()).chain(listed).collect();
    if !names.is_empty() {
        let list = Vec::from_iter(names).join(",");
        annotations.insert(ANNOTATION.into(), list);
    }
}

/// An old pod stops only once its replacement is ready.
fn surge_first() -> DeploymentStrategy {
    DeploymentStrategy {
        type_: Some("RollingUpdate".into()),
        rolling_update: Some(RollingUpdateDeployment {
            max_surge: Some(IntOrString::Int(1)),
            max_unavailable: Some(IntOrString::Int(0)),
        }),
    }
}

fn pod<C: Component>(
    component: &C,
    process: &mut Process,
    health: &probes::Health,
    container_overlay: ContainerOverlay,
    settings: &Settings,
) -> Result<PodSpec, Problem> {
    let probes = probes::plan(process, health)?;
    let variables: Vec<&str> =
        container_overlay.additional_env.iter().flatten().map(|variable| variable.name.as_str()).collect();
    let arguments = process.flags.arguments().map(|argument| flags::escape(&argument, &variables));
    let official_image = || settings.image(&images::kubernetes(C::BINARY, &process.version));
    let helper_image = settings.helper_image_for(&component.common().provenance);
    let mut main = Container {
        image: Some(component.common().image.clone().unwrap_or_else(official_image)),
        command: Some([format!("/usr/local/bin/{}", C::BINARY)].into_iter().chain(arguments).collect()),
        ports: probes.port.map(|port| vec![port]),
        startup_probe: probes.startup,
        readiness_probe: probes.readiness,
        liveness_probe: probes.liveness,
        volume_mounts: Some(process.mounts.clone()),
        ..restricted_container(C::BINARY, &process.capabilities)
    };
    overlay::merge_container(&mut main, container_overlay);
    let sidecar = sidecar::container(process, &mut main, &helper_image)?;

    // The init container shares the main container's mounts, to read the token file. It copies the resources too, which
    // satisfies a ResourceQuota and reserves nothing extra.
    let helper = probes.helper_arguments.map(|arguments| Container {
        image: Some(helper_image),
        args: Some(arguments.iter().map(|argument| flags::escape(argument, &[])).collect()),
        volume_mounts: main.volume_mounts.clone(),
        resources: main.resources.clone(),
        ..restricted_container("matryoshka-helper", &[])
    });
    let delay =
        process.flags.value("shutdown-delay-duration").and_then(|text| text.parse::<kube::core::Duration>().ok());
    let delay = delay.map_or(0, |delay| Duration::from(delay).as_secs().min(3600).cast_signed());
    Ok(PodSpec {
        containers: [main].into_iter().chain(sidecar).collect(),
        init_containers: helper.map(|helper| vec![helper]),
        volumes: Some(process.volumes.clone()),
        automount_service_account_token: Some(false),
        // The API server keeps serving for --shutdown-delay-duration, and still needs the usual 30 s to drain.
        termination_grace_period_seconds: Some(delay + 30),
        security_context: Some(restricted_context()),
        ..Default::default()
    })
}

type Labels = BTreeMap<String, String>;

fn labels_and_selector(
    component: &impl Component,
    metadata: &OverlayMetadata,
) -> Result<(Labels, LabelSelector), Problem> {
    let app = component.app_label();
    let required = app_labels(&app);
    let selector = component.common().selector.clone().unwrap_or_else(|| app_selector(&app));
    names::check_labels("spec.selector.matchLabels", selector.match_labels.iter().flatten())?;
    names::check_labels("spec.overlay.metadata.labels", metadata.labels.iter().flatten())?;
    let labels =
        selector.match_labels.iter().chain(&metadata.labels).chain([&required]).flat_map(Labels::clone).collect();
    Ok((labels, selector))
}

/// Checks that the selector matches the pods' labels, and returns it as text.
fn check_selector(selector: &LabelSelector, labels: &Labels) -> Result<String, Problem> {
    let selector = Selector::try_from(selector.clone()).map_err(|error| Problem::invalid("spec.selector", error))?;
    if selector.selects_all() || !selector.matches(labels) {
        return Err(Problem::invalid(
            "spec.selector",
            format!("must select by the pods' labels, which are {labels:?}"),
        ));
    }
    Ok(selector.to_string())
}
