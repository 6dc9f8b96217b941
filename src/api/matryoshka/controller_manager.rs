//! The KubeControllerManager kind, which runs kube-controller-manager as a Deployment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ComponentSpec, ComponentStatus, ContainerOverlay, DelegatedAuthentication, DelegatedAuthorization, Overlay,
    PodOverlay, SecretSelector, SecureServing, component::component_kind,
};

component_kind! {
    "KubeControllerManager",
    "Runs kube-controller-manager as a Deployment of the same name.",
    /// The controller manager to run.
    pub struct KubeControllerManagerSpec {
        #[serde(flatten)]
        pub component: ComponentSpec,
        /// Which cluster to manage, and with which controllers.
        pub generic: GenericSettings,
        /// Settings of all controllers.
        pub shared: SharedSettings,
        /// Settings of the controllers that serve service accounts.
        pub service_account_controller: Option<ServiceAccountController>,
        /// Settings of the controller that signs CertificateSigningRequests.
        pub csr_signing_controller: Option<CsrSigningController>,
        /// The certificate of the metrics endpoint. Without it, each pod generates a self-signed one.
        pub secure_serving: Option<SecureServing>,
        /// How callers of the metrics endpoint are authenticated.
        pub authentication: Option<DelegatedAuthentication>,
        /// How callers of the metrics endpoint are authorised.
        pub authorization: Option<DelegatedAuthorization>,
        /// Changes to the Deployment and its pods.
        pub overlay: Option<Overlay<ControllerManagerPodOverlay>>,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GenericSettings {
    /// The kubeconfig for the cluster to manage. Default key: `kubeconfig`.
    pub kubeconfig_secret: SecretSelector,
    /// `*` runs the default controllers, `name` adds one and `-name` drops one.
    #[serde(default = "default_controllers")]
    pub controllers: Vec<String>,
}

fn default_controllers() -> Vec<String> {
    vec!["*".into()]
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharedSettings {
    /// The name that controllers give the cluster.
    #[serde(default = "default_cluster_name")]
    pub cluster_name: String,
    /// Whether all controllers use the kubeconfig's identity, or each its own service account.
    #[serde(default)]
    pub controller_credentials: ControllerCredentials,
}

fn default_cluster_name() -> String {
    "kubernetes".into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ControllerCredentials {
    Global,
    #[default]
    ServiceAccount,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceAccountController {
    /// The private key that signs tokens kept in Secrets. Default key: `tls.key`.
    pub private_key_secret: Option<SecretSelector>,
    /// The CAs by which pods verify the API server. Default key: `tls.crt`.
    pub root_certificate_secret: Option<SecretSelector>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CsrSigningController {
    /// The CA that signs, with its private key in `tls.key`.
    pub cluster_signing_secret: Option<SigningSecret>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct SigningSecret {
    /// A Secret in the same namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The key that holds only the CA's certificate. Default: `ca.crt`.
    #[schemars(length(min = 1, max = 253))]
    pub certificate_key: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControllerManagerPodOverlay {
    #[serde(flatten)]
    pub pod: PodOverlay,
    /// Changes to the `kube-controller-manager` container.
    pub controller_manager_container: Option<ContainerOverlay>,
}
