//! The KubeAPIServer kind, which runs kube-apiserver as a Deployment.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceRequirements;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    ComponentSpec, ComponentStatus, ContainerOverlay, Overlay, PodOverlay, SecretReference, SecretSelector,
    component::component_kind, is_false,
};
use crate::api::schema;

component_kind! {
    "KubeAPIServer",
    "Runs kube-apiserver as a Deployment of the same name.",
    /// The API server to run.
    pub struct KubeAPIServerSpec {
        #[serde(flatten)]
        pub component: ComponentSpec,
        /// Where the cluster's data is stored.
        pub etcd: EtcdConnection,
        /// How clients prove who they are.
        pub authentication: Authentication,
        /// How service-account tokens are signed and checked.
        pub service_account: ServiceAccountTokens,
        /// The serving certificate. Without it, each pod generates a self-signed one.
        pub secure_serving: Option<SecureServing>,
        /// The port to listen on, which the container names `https`. Default: 443.
        #[schemars(range(min = 1, max = 65535))]
        pub port: Option<i32>,
        /// The IP address that the `kubernetes` Service points to. Default: the pod's.
        #[schemars(length(max = 45))]
        pub advertise_address: Option<String>,
        /// The ranges for Service IPs, one per family, the primary first. Default: `100.64.0.0/24`.
        #[serde(default, rename = "serviceCIDRs", skip_serializing_if = "Vec::is_empty")]
        #[schemars(length(max = 2), inner(length(max = 49)))]
        pub service_cidrs: Vec<String>,
        /// Admit privileged pods, which most network plugins and kube-proxy need.
        #[serde(default, skip_serializing_if = "is_false")]
        pub allow_privileged: bool,
        /// Admission plugins to enable in addition to the version's defaults.
        #[serde(default = "default_admission_plugins")]
        pub admission_plugins: Vec<String>,
        /// API groups and versions to turn on or off.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub runtime_config: BTreeMap<String, bool>,
        /// How the API server calls kubelets, for logs, exec and port-forward.
        pub kubelet_client: Option<KubeletClient>,
        /// The aggregation layer, for metrics-server and other extension API servers.
        pub aggregation: Option<Aggregation>,
        /// Encryption of stored data.
        pub encryption: Option<Encryption>,
        /// The audit log.
        pub audit: Option<Audit>,
        /// A container that takes over the port named `https`, and serves node agents on it. It needs `secureServing`,
        /// with `ca.crt` and the name `kubernetes`.
        pub sidecar: Option<Sidecar>,
        /// Changes to the Deployment and its pods.
        pub overlay: Option<Overlay<ApiServerPodOverlay>>,
    }
}

fn default_admission_plugins() -> Vec<String> {
    ["NamespaceLifecycle", "NodeRestriction", "LimitRanger", "ServiceAccount", "DefaultStorageClass", "ResourceQuota"]
        .map(String::from)
        .into()
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdConnection {
    /// The members' client URLs.
    #[schemars(length(min = 1))]
    pub servers: Vec<String>,
    /// The CA of etcd's serving certificate. Default key: `ca.crt`.
    pub certificate_authority_secret: Option<SecretSelector>,
    /// The client certificate, always as `tls.crt` and `tls.key`: `key` doesn't apply.
    pub key_secret: Option<SecretSelector>,
    /// The prefix of all keys. Changing it hides the data. Default: `/registry`. In a ControlPlane that is new and has
    /// no `import`, the default is `/control-planes/<namespace>/<name>`.
    #[schemars(length(min = 1, max = 256))]
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Authentication {
    /// Accept requests without credentials. When off, only health checks may be anonymous.
    #[serde(default, skip_serializing_if = "is_false")]
    pub anonymous: bool,
    /// Accept bootstrap tokens, as `kubeadm join` needs.
    #[serde(default, skip_serializing_if = "is_false")]
    pub bootstrap_token: bool,
    /// A file of static tokens. Default key: `token.csv`.
    pub token_secret: Option<SecretSelector>,
    /// The CAs whose client certificates are accepted. Default key: `ca.crt`.
    pub client_certificate_secret: Option<SecretSelector>,
    /// The fields of an AuthenticationConfiguration: `jwt` from 1.30, and `anonymous.conditions` from 1.32. The
    /// operator adds the health paths to the latter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::any_object")]
    pub configuration: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceAccountTokens {
    /// The `iss` claim of the tokens.
    pub issuer: String,
    /// Other issuers whose tokens are accepted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(min = 1, max = 512)))]
    pub accepted_issuers: Vec<String>,
    /// The keys or certificates that verify tokens. Default key: `tls.key`.
    pub key_secret: SecretSelector,
    /// The private key that signs tokens. Default key: `tls.key`.
    pub signing_key_secret: SecretSelector,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecureServing {
    /// The certificate, as `tls.crt` and `tls.key`.
    pub secret: SecretReference,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeletClient {
    /// The client certificate, as `tls.crt` and `tls.key`.
    pub key_secret: SecretReference,
    /// The CA of the kubelets' serving certificates, which are not verified without it. Default key: `ca.crt`.
    pub certificate_authority_secret: Option<SecretSelector>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Aggregation {
    /// The front-proxy CA. Its clients can act as anyone, so use it for nothing else. Default key: `ca.crt`.
    pub certificate_authority_secret: SecretSelector,
    /// The client certificate shown to extension API servers, as `tls.crt` and `tls.key`.
    pub key_secret: SecretReference,
    /// The common names that may act as a front proxy. Default: any that the CA signed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 64)))]
    pub allowed_names: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Encryption {
    /// An EncryptionConfiguration. Default key: `encryption.yaml`.
    pub configuration_secret: SecretSelector,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Audit {
    /// The fields of an audit Policy, such as `rules` and `omitStages`.
    #[schemars(schema_with = "schema::any_object")]
    pub policy: Map<String, Value>,
    /// A kubeconfig for a webhook that receives the events. Without it they go to the pod's log. Default key:
    /// `kubeconfig`.
    pub webhook_kubeconfig_secret: Option<SecretSelector>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sidecar {
    /// Reach nodes, pods and Services through the agents' tunnels.
    #[serde(default, skip_serializing_if = "is_false")]
    pub tunnel: bool,
    /// If this is set, a webhook's URL goes through the tunnel too, unless its host is public or is listed here, as
    /// `name`, `name:port` or a range.
    #[serde(rename = "directHosts")]
    #[schemars(length(max = 128), inner(length(min = 1, max = 260)))]
    pub direct_hosts: Option<Vec<String>>,
    /// Requests and limits. Default: requests of 5m and 16Mi, and limits of 1 and 256Mi if the API server has limits.
    #[schemars(transform = schema::embedded)]
    pub resources: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiServerPodOverlay {
    #[serde(flatten)]
    pub pod: PodOverlay,
    /// Changes to the `kube-apiserver` container.
    pub api_server_container: Option<ContainerOverlay>,
}
