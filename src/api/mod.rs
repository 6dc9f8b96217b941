//! The kinds and their schemas. No I/O. Field comments here are the users' API reference.

pub mod matryoshka;
pub mod problem;
mod schema;
pub mod status;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, ValidationRule,
};
use kube::CustomResourceExt;

pub const GROUP: &str = "matryoshka.onmetal.de";

type BuildCrd = fn() -> CustomResourceDefinition;

/// Each kind's name and CRD. Building the largest takes a while, so callers build only those that they need.
pub const KINDS: [(&str, BuildCrd); 7] = [
    ("ControlPlane", || with_service_name(matryoshka::ControlPlane::crd(), 47)),
    ("Etcd", || with_service_name(matryoshka::Etcd::crd(), 52)),
    ("KubeAPIServer", || with_optional_spec(matryoshka::KubeAPIServer::crd())),
    ("KubeControllerManager", || with_optional_spec(matryoshka::KubeControllerManager::crd())),
    ("KubeScheduler", || with_optional_spec(matryoshka::KubeScheduler::crd())),
    ("Kubeconfig", || with_optional_spec(matryoshka::Kubeconfig::crd())),
    ("KubeCertificate", matryoshka::KubeCertificate::crd),
];

pub fn kind_names() -> [&'static str; KINDS.len()] {
    KINDS.map(|(name, _)| name)
}

/// onmetal's CRDs admit a resource without a spec, so ours do, and its status says what is missing.
fn with_optional_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    schemas(&mut crd).for_each(|schema| schema.required = None);
    crd
}

fn with_service_name(mut crd: CustomResourceDefinition, longest: usize) -> CustomResourceDefinition {
    let rule = ValidationRule {
        rule: format!("self.metadata.name.matches('^[a-z][-a-z0-9]*$') && size(self.metadata.name) <= {longest}"),
        message: Some(format!("metadata.name: {}", service_name_rule(longest))),
        ..Default::default()
    };
    schemas(&mut crd).for_each(|schema| schema.x_kubernetes_validations = Some(vec![rule.clone()]));
    crd
}

pub fn service_name_rule(longest: usize) -> String {
    format!(
        "it names a Service too, so start with a letter and use at most {longest} lower-case letters, digits and '-'"
    )
}

fn schemas(crd: &mut CustomResourceDefinition) -> impl Iterator<Item = &mut JSONSchemaProps> {
    crd.spec.versions.iter_mut().filter_map(|each| each.schema.as_mut()?.open_api_v3_schema.as_mut())
}
