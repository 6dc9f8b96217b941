//! The KubeCertificate kind, which keeps one certificate and its key issued and renewed in a Secret.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{SecretReference, is_false};
use crate::api::status::Status;

/// The certificate to keep issued.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "KubeCertificate",
    doc = "Keeps one key pair issued and renewed, in a `kubernetes.io/tls` Secret with `tls.crt`, `tls.key` and `ca.crt`.",
    namespaced,
    category = "matryoshka",
    status = "KubeCertificateStatus",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Secret", type_ = "string", json_path = ".spec.secretName"),
    printcolumn(name = "Expires", type_ = "string", json_path = ".status.notAfter"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.issuerSecret) || !has(self.issuerSecret.name) || self.issuerSecret.name != self.secretName",
    "fieldPath": ".issuerSecret",
    "message": "must differ from secretName; leave it out for a self-signed certificate",
}]))]
pub struct KubeCertificateSpec {
    /// The Secret to write. An existing Secret that something else created is never changed.
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: String,
    /// Any Secret with a CA's `tls.crt` and `tls.key`. Without it the certificate is self-signed.
    pub issuer_secret: Option<SecretReference>,
    /// Create a CA. A CA or a self-signed certificate never changes its key, and its Secret outlives this resource.
    #[serde(default, rename = "isCA", skip_serializing_if = "is_false")]
    pub is_ca: bool,
    /// The subject's CN, which Kubernetes takes as the user's name. Default: the resource's name.
    #[schemars(length(min = 1, max = 64))]
    pub common_name: Option<String>,
    /// The subject's O values, which Kubernetes takes as the user's groups.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 64)))]
    pub groups: Vec<String>,
    /// DNS names, which may start with `*.`, and IP addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(min = 1, max = 253)))]
    pub sans: Vec<String>,
    /// Whether servers, clients or both may use the certificate. Default: both. Doesn't apply to a CA.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2))]
    pub usages: Vec<Usage>,
    /// The type of key. Default: `ECDSA-P256`.
    pub key_algorithm: Option<KeyAlgorithm>,
    /// The lifetime, from `10s` to `876000h`, capped at the issuer's expiry. Default: `8760h`, or `87600h` for a CA.
    #[schemars(transform = go_duration)]
    pub duration: Option<String>,
    /// How long before expiry the certificate is renewed. Default: a third of `duration`.
    #[schemars(transform = go_duration)]
    pub renew_before: Option<String>,
    /// Leaves the Secret as it is and stops all changes, renewal included.
    #[serde(default, skip_serializing_if = "is_false")]
    pub suspend: bool,
}

pub(super) fn go_duration(schema: &mut schemars::Schema) {
    schema.insert("maxLength".into(), 32.into());
    schema.insert(
        "x-kubernetes-validations".into(),
        serde_json::json!([{
            "rule": "self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')",
            "message": "must be a duration in hours, minutes or seconds, such as 8760h or 1h30m",
        }]),
    );
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Usage {
    Server,
    Client,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KeyAlgorithm {
    #[default]
    #[serde(rename = "ECDSA-P256")]
    EcdsaP256,
    #[serde(rename = "ECDSA-P384")]
    EcdsaP384,
    #[serde(rename = "RSA-2048")]
    Rsa2048,
    #[serde(rename = "RSA-3072")]
    Rsa3072,
    #[serde(rename = "RSA-4096")]
    Rsa4096,
}

pub type KubeCertificateStatus = Status<IssuedCertificate>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IssuedCertificate {
    /// The Secret that was last written.
    pub secret_name: Option<String>,
    /// When the certificate expires.
    pub not_after: Option<Time>,
    /// When the certificate will be renewed. Absent if it expires with its issuer, because renewing would gain nothing.
    pub renew_at: Option<Time>,
}
