//! The KubeScheduler kind, which runs kube-scheduler as a Deployment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    ComponentSpec, ComponentStatus, ContainerOverlay, DelegatedAuthentication, DelegatedAuthorization, Overlay,
    PodOverlay, SecretSelector, SecureServing, component::component_kind,
};
use crate::api::schema;

component_kind! {
    "KubeScheduler",
    "Runs kube-scheduler as a Deployment of the same name.",
    /// The scheduler to run.
    pub struct KubeSchedulerSpec {
        #[serde(flatten)]
        pub component: ComponentSpec,
        /// Which cluster to schedule for.
        pub component_config: SchedulerConfig,
        /// The fields of a KubeSchedulerConfiguration, such as `profiles`, from 1.25. The operator adds
        /// `clientConnection.kubeconfig`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[schemars(schema_with = "schema::any_object")]
        pub configuration: Option<Map<String, Value>>,
        /// The certificate of the metrics endpoint. Without it, each pod generates a self-signed one.
        pub secure_serving: Option<SecureServing>,
        /// How callers of the metrics endpoint are authenticated.
        pub authentication: Option<DelegatedAuthentication>,
        /// How callers of the metrics endpoint are authorised.
        pub authorization: Option<DelegatedAuthorization>,
        /// Changes to the Deployment and its pods.
        pub overlay: Option<Overlay<SchedulerPodOverlay>>,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SchedulerConfig {
    /// The kubeconfig for the cluster. Default key: `kubeconfig`.
    pub kubeconfig_secret: SecretSelector,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SchedulerPodOverlay {
    #[serde(flatten)]
    pub pod: PodOverlay,
    /// Changes to the `kube-scheduler` container.
    pub scheduler_container: Option<ContainerOverlay>,
}
