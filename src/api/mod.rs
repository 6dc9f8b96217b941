//! The kinds and their schemas. No I/O. Field comments here are the users' API reference.

pub mod matryoshka;
pub mod problem;
mod schema;
pub mod status;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub const GROUP: &str = "matryoshka.onmetal.de";

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        with_optional_spec(matryoshka::KubeAPIServer::crd()),
        with_optional_spec(matryoshka::KubeControllerManager::crd()),
        with_optional_spec(matryoshka::KubeScheduler::crd()),
        with_optional_spec(matryoshka::Kubeconfig::crd()),
        matryoshka::KubeCertificate::crd(),
    ]
}

/// onmetal's CRDs admit a resource without a spec, so ours do, and its status says what is missing.
fn with_optional_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let schemas = crd.spec.versions.iter_mut().filter_map(|each| each.schema.as_mut()?.open_api_v3_schema.as_mut());
    schemas.for_each(|schema| schema.required = None);
    crd
}
