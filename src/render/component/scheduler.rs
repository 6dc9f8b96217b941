//! The flags of kube-scheduler.

use super::{Component, Overlays, Process, probes::Health};
use crate::api::{
    matryoshka::{ComponentSpec, KubeScheduler},
    problem::Problem,
};

impl Component for KubeScheduler {
    const BINARY: &str = "kube-scheduler";

    fn common(&self) -> &ComponentSpec {
        &self.spec.component
    }

    fn overlays(&self) -> Overlays {
        Overlays::new(&self.spec.overlay, |spec| (spec.pod, spec.scheduler_container))
    }

    fn configure(&self, process: &mut Process) -> Result<Health, Problem> {
        let spec = &self.spec;
        let kubeconfig = ("spec.componentConfig.kubeconfigSecret", &spec.component_config.kubeconfig_secret);
        process.elected_client(kubeconfig, &spec.authentication, &spec.authorization)?;
        process.serving_certificate(&spec.secure_serving)?;
        let (ready, live) = if process.version.since(31) { ("/readyz", "/livez") } else { ("/healthz", "/healthz") };
        Ok(Health::of_client(&process.flags, 10259, ready, live))
    }
}
