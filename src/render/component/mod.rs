//! Renders the Deployments of KubeAPIServer, KubeControllerManager and KubeScheduler.

mod api_server;
mod authentication;
mod authorization;
mod controller_manager;
mod deployment;
mod egress;
mod mounted;
mod probes;
mod process;
mod scheduler;
mod sidecar;
#[cfg(test)]
mod tests;

pub(super) use authentication::can_limit_anonymous_paths;
pub(super) use authorization::allows_everyone;
pub use deployment::Plan;
pub use egress::check_direct_hosts;
pub(super) use egress::check_issuer_support;
use k8s_openapi::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
pub use mounted::configuration_sources;
use process::Process;

use crate::api::{
    matryoshka::{ComponentSpec, ContainerOverlay, Overlay, OverlayMetadata, PodOverlay},
    names::{self, Limit},
    problem::Problem,
};

/// The parts that differ between component kinds. [`Plan`] has everything that they share.
pub trait Component: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Sized {
    /// The name of the image, the command and the container.
    const BINARY: &str;
    /// The flags that name a configuration file which can override one of the operator's flags.
    const FILE_FLAGS: &[&str] = &[];
    /// Whether every replica serves clients, and none is a standby.
    const ALL_REPLICAS_SERVE: bool = false;

    fn common(&self) -> &ComponentSpec;

    fn overlays(&self) -> Overlays;

    /// Adds the kind's flags and files, and returns how to probe the process.
    fn configure(&self, process: &mut Process) -> Result<probes::Health, Problem>;

    fn deployment_name(&self) -> String {
        names::fit(&self.name_any(), Limit::Deployment)
    }

    fn app_label(&self) -> String {
        names::app_label(&Self::kind(&()), &self.name_any())
    }
}

pub struct Overlays {
    metadata: OverlayMetadata,
    pod: PodOverlay,
    container: ContainerOverlay,
}

impl Overlays {
    fn new<Spec: Clone + Default>(
        overlay: &Option<Overlay<Spec>>,
        split: impl FnOnce(Spec) -> (PodOverlay, Option<ContainerOverlay>),
    ) -> Self {
        let overlay = overlay.clone().unwrap_or_default();
        let (pod, container) = split(overlay.spec.unwrap_or_default());
        Self { metadata: overlay.metadata.unwrap_or_default(), pod, container: container.unwrap_or_default() }
    }
}
