//! Renders the ClusterCredential, which is a view of the cluster's Secrets.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Plan, ROOTS};
use crate::{
    api::devops::credential_resource,
    util::{encoding::without_nulls, files::Files},
};

/// The suffixes of the Secrets that a ClusterCredential shows.
pub const CERTIFICATES: [&str; 7] = ["ca", "proxy", "sa", "etcd", "etcd-client", "admin", "kubeconfig"];

impl Plan<'_> {
    /// `secrets` is keyed by the suffix of the Secret's name. Private keys and the kubeconfig are included only with
    /// `has_private_parts`.
    pub fn credential(&self, secrets: &BTreeMap<&str, Files>, has_private_parts: bool) -> Value {
        let public =
            |suffix: &str| secrets.get(suffix)?.get("tls.crt").cloned().map(|bytes| BASE64_STANDARD.encode(bytes));
        let private = |suffix: &str, key: &str| if has_private_parts { secrets.get(suffix)?.get(key) } else { None };
        let key = |suffix: &str| private(suffix, "tls.key").cloned().map(|bytes| BASE64_STANDARD.encode(bytes));
        let kubeconfig = private("kubeconfig", "value").map(|file| String::from_utf8_lossy(file));
        let files = ROOTS
            .into_iter()
            .flat_map(|(suffix, certificate, secret)| [(certificate, public(suffix)), (secret, key(suffix))]);
        let resource = credential_resource();
        without_nulls(json!({
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": self.metadata(&self.name),
            "tenantID": self.spec.tenant_id,
            "clusterName": self.name,
            "kubeconfigSecret": self.secret("kubeconfig"),
            "caCert": public("ca"),
            "caKey": key("ca"),
            "etcdCACert": public("etcd"),
            "etcdCAKey": key("etcd"),
            "etcdAPIClientCert": public("etcd-client"),
            "etcdAPIClientKey": key("etcd-client"),
            "clientCert": public("admin"),
            "clientKey": key("admin"),
            "certsBinaryData": files.map(|(path, file)| (format!("/etc/kubernetes/pki/{path}"), file)).collect::<Value>(),
            "extData": kubeconfig.as_ref().map(|file| json!({"external-admin.conf": file})),
            "kubeData": kubeconfig.as_ref().map(|file| json!({"/etc/kubernetes/admin.conf": file})),
        }))
    }
}
