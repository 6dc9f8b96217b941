//! The custom resource kinds and their CRDs. This module does no I/O. Its field comments are the users' API reference.

pub mod devops;
pub mod etcdadm;
pub mod matryoshka;
pub mod names;
pub mod problem;
mod schema;
pub mod selector;
pub mod site;
pub mod status;
pub mod storage_class;
pub mod version;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, ValidationRule,
};
use kube::CustomResourceExt;

pub const GROUP: &str = "matryoshka.onmetal.de";

pub const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

type BuildCrd = fn() -> CustomResourceDefinition;

/// The maximum length of a ControlPlane's name. With the suffix `-etcd`, it must fit a StatefulSet's name.
pub const LONGEST_CONTROL_PLANE: usize = 47;
/// The maximum length of a StatefulSet's name, which leaves room for a revision's hash in a label.
pub const LONGEST_STATEFUL_SET: usize = 52;

/// The name and the CRD builder of each kind in the operator's own group. Building the largest CRD is slow, so callers
/// build only those that they need.
pub const KINDS: [(&str, BuildCrd); 13] = [
    ("ControlPlane", || {
        as_control_plane_provider(with_service_name(matryoshka::ControlPlane::crd(), LONGEST_CONTROL_PLANE))
    }),
    (matryoshka::CLASS_KIND, matryoshka::control_plane_class_crd),
    ("ControlPlaneTemplate", || as_control_plane_provider(matryoshka::control_plane_template_crd())),
    ("ControlPlaneOperation", matryoshka::ControlPlaneOperation::crd),
    ("Etcd", || with_service_name(matryoshka::Etcd::crd(), LONGEST_STATEFUL_SET)),
    ("KubeAPIServer", || with_optional_spec(matryoshka::KubeAPIServer::crd())),
    ("KubeControllerManager", || with_optional_spec(matryoshka::KubeControllerManager::crd())),
    ("KubeScheduler", || with_optional_spec(matryoshka::KubeScheduler::crd())),
    ("Kubeconfig", || with_optional_spec(matryoshka::Kubeconfig::crd())),
    ("KubeCertificate", matryoshka::KubeCertificate::crd),
    ("Backup", matryoshka::Backup::crd),
    ("NodeDeployment", matryoshka::NodeDeployment::crd),
    ("SSHHost", matryoshka::SSHHost::crd),
];

/// The kinds in other projects' API groups. The chart can switch off each group.
pub const THIRD_PARTY_KINDS: [(&str, BuildCrd); 6] = [
    ("Cluster", || with_unapproved_annotation(with_optional_spec(devops::Cluster::crd()))),
    ("ClusterCredential", || with_unapproved_annotation(devops::credential_crd())),
    ("Machine", || with_unapproved_annotation(with_optional_spec(devops::Machine::crd()))),
    ("EtcdadmConfig", || as_bootstrap_provider(with_empty_spec(etcdadm::EtcdadmConfig::crd()))),
    ("NodeUnit", || with_label_name(with_empty_spec(site::NodeUnit::crd()))),
    ("NodeGroup", || with_label_name(with_empty_spec(site::NodeGroup::crd()))),
];

/// Whether the operator serves the kind that an owner reference names.
pub fn is_served(api_version: &str, kind: &str) -> bool {
    kind == "EtcdadmConfig" || matches!(api_version.split('/').next(), Some(GROUP | devops::GROUP | site::GROUP))
}

/// Keeps `default: false` out of the schema, so that the server stores only what users wrote.
fn is_false(value: &bool) -> bool {
    !value
}

/// Adds the annotation without which an API server refuses a CRD in a group under k8s.io.
fn with_unapproved_annotation(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let annotation = ("api-approved.kubernetes.io".into(), "unapproved, the group of kok-operator's manifests".into());
    crd.metadata.annotations = Some([annotation].into());
    crd
}

/// Adds the version v1alpha3, and the labels that tell Cluster API which versions to use. Both versions have the same
/// schema, so no conversion is needed.
fn as_bootstrap_provider(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let contracts = [("cluster.x-k8s.io/v1beta1", "v1alpha3_v1beta1"), ("cluster.x-k8s.io/v1beta2", "v1beta1")];
    crd.metadata.labels = Some(contracts.map(|(contract, versions)| (contract.into(), versions.into())).into());
    let mut older = crd.spec.versions[0].clone();
    (older.name, older.storage) = ("v1alpha3".into(), false);
    crd.spec.versions.push(older);
    crd
}

/// Adds the label that tells Cluster API which version of the kind implements its contract. Without the second label,
/// `clusterctl move` wouldn't see that a ControlPlane blocks the move, unless clusterctl had installed the CRD.
fn as_control_plane_provider(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let labels = [("cluster.x-k8s.io/v1beta2", "v1alpha1"), ("clusterctl.cluster.x-k8s.io", "")];
    crd.metadata.labels = Some(labels.map(|(key, value)| (key.into(), value.into())).into());
    crd
}

pub fn kind_names() -> [&'static str; KINDS.len()] {
    KINDS.map(|(name, _)| name)
}

/// Accepts a resource without a spec, as the project that first defined the kind does. The resource's status then says
/// what is missing.
fn with_optional_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    schemas(&mut crd).for_each(|schema| schema.required = None);
    crd
}

/// Defaults the spec to an empty object, for a kind that has no required field.
fn with_empty_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    let specs = schemas(&mut crd).filter_map(|schema| schema.properties.as_mut()?.get_mut("spec"));
    specs.for_each(|spec| spec.default = Some(JSON(serde_json::json!({}))));
    with_optional_spec(crd)
}

/// Requires a name that is also valid for a Service.
fn with_service_name(crd: CustomResourceDefinition, longest: usize) -> CustomResourceDefinition {
    let rule = format!("self.metadata.name.matches('^[a-z][-a-z0-9]*$') && size(self.metadata.name) <= {longest}");
    with_name_rule(crd, rule, &service_name_rule(longest))
}

fn with_label_name(crd: CustomResourceDefinition) -> CustomResourceDefinition {
    with_name_rule(crd, "size(self.metadata.name) <= 63".into(), "it becomes a label, so use at most 63 characters")
}

fn with_name_rule(mut crd: CustomResourceDefinition, rule: String, message: &str) -> CustomResourceDefinition {
    let rule = ValidationRule { rule, message: Some(format!("metadata.name: {message}")), ..Default::default() };
    schemas(&mut crd).for_each(|schema| schema.x_kubernetes_validations = Some(vec![rule.clone()]));
    crd
}

pub fn service_name_rule(longest: usize) -> String {
    format!(
        "it names a Service too, so start with a letter and use at most {longest} lower-case letters, digits and '-'"
    )
}

fn schemas(crd: &mut CustomResourceDefinition) -> impl Iterator<Item = &mut JSONSchemaProps> {
    crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Client-side `kubectl apply` copies an object into an annotation, and all of them may hold 256 KiB together.
    #[test]
    fn every_crd_fits_a_client_side_apply_with_room_to_spare() {
        const LIMIT: usize = 256 * 1024;
        const MARGIN: usize = 16 * 1024;
        for (kind, crd) in KINDS.iter().chain(&THIRD_PARTY_KINDS) {
            let text = serde_json::to_string(&crd()).unwrap();
            // Go's JSON encoder writes each of these characters as a six-byte escape.
            let size = text.len() + 5 * text.matches(['<', '>', '&']).count();
            assert!(size + MARGIN <= LIMIT, "{kind} has {size} bytes; shorten its descriptions, or drop a field");
        }
    }
}
