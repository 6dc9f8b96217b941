//! ClusterCredential, whose fields stand beside its metadata.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};

use super::GROUP;

pub fn credential_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", "ClusterCredential"))
}

pub fn credential_crd() -> CustomResourceDefinition {
    const INLINED: &str = "Only with the chart's `hosts.inlineCredentials`.";
    const NEVER: &str = "Never set: we make no credential of this kind that lasts.";
    let (text, bytes) = (json!({"type": "string"}), json!({"type": "string", "format": "byte"}));
    let map_of = |value: &Value| json!({"type": "object", "additionalProperties": value});
    let fields = [
        ("tenantID", &text, "The Cluster's.", ""),
        ("clusterName", &text, "The Cluster's name.", ""),
        ("kubeconfigSecret", &text, "The Secret with the admin's kubeconfig.", ""),
        ("caCert", &bytes, "The cluster's CA.", ""),
        ("caKey", &bytes, "Its key.", INLINED),
        ("etcdCACert", &bytes, "etcd's CA, unless etcd is external.", ""),
        ("etcdCAKey", &bytes, "Its key.", INLINED),
        ("etcdAPIClientCert", &bytes, "A client certificate for etcd.", ""),
        ("etcdAPIClientKey", &bytes, "Its key.", INLINED),
        ("clientCert", &bytes, "The admin's certificate.", ""),
        ("clientKey", &bytes, "Its key.", INLINED),
        ("certsBinaryData", &map_of(&bytes), "The certificates by kubeadm's paths, and their keys if inlined.", ""),
        ("extData", &map_of(&text), "The admin's kubeconfig, as `external-admin.conf`.", INLINED),
        ("kubeData", &map_of(&text), "The same, as `/etc/kubernetes/admin.conf`.", INLINED),
        ("manifestsData", &map_of(&text), "Always empty.", ""),
        ("token", &text, "A static admin token.", NEVER),
        ("bootstrapToken", &text, "A token for joining.", NEVER),
        ("certificateKey", &text, "The key for `kubeadm upload-certs`.", NEVER),
    ];
    let field = |(name, shape, meaning, when): (&str, &Value, &str, &str)| {
        let mut field = shape.clone();
        field["description"] = format!("{meaning} {when}").trim_end().into();
        (name.to_string(), field)
    };
    let ApiResource { kind, plural, version, .. } = credential_resource();
    let schema = json!({
        "description": "A view of a Cluster's certificates, which the operator writes. The Secrets are the truth.",
        "type": "object",
        "required": ["clusterName"],
        "properties": fields.into_iter().map(field).collect::<Value>(),
    });
    let crd = json!({
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"singular": kind.to_lowercase(), "kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    });
    serde_json::from_value(crd).expect("the literal is a CRD")
}
