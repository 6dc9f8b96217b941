//! Installs CRDs of other projects, whose controllers don't run in the tests.

use std::sync::Once;

use serde_json::json;

use super::{request, shell};

/// Installs a CRD that accepts any fields, because the tests only depend on field names.
pub fn declare_kind(api_version: &str, kind: &str) {
    let ((group, version), plural) = (api_version.split_once('/').unwrap(), format!("{}s", kind.to_lowercase()));
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    let metadata =
        json!({"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}});
    let crd = json!({"metadata": metadata, "spec": spec});
    request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", "application/json", &crd).unwrap();
    shell(&format!("kubectl wait --for condition=Established crd/{plural}.{group}"));
}

/// Installs the real CRDs from the directory in MATRYOSHKA_CLUSTER_API_CRDS if it is set, and otherwise stubs.
pub fn install_cluster_api() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| match std::env::var("MATRYOSHKA_CLUSTER_API_CRDS") {
        Ok(path) => {
            drop(shell(&format!("kubectl create -f '{path}'; kubectl wait --for condition=Established -f '{path}'")))
        }
        Err(_) => ["Cluster", "Machine"].into_iter().for_each(|kind| declare_kind("cluster.x-k8s.io/v1beta2", kind)),
    });
}
