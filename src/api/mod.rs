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
        matryoshka::KubeAPIServer::crd(),
        matryoshka::KubeControllerManager::crd(),
        matryoshka::KubeScheduler::crd(),
        matryoshka::Kubeconfig::crd(),
        matryoshka::KubeCertificate::crd(),
    ]
}
