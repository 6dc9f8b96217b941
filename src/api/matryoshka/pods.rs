//! The settings that all pods of a ControlPlane share, each container's resources, and the operator release that
//! rendered a child resource.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{LocalObjectReference, NodeAffinity, ResourceRequirements, Toleration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::schema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::embedded_fields)]
pub struct PodSettings {
    /// Secrets of the same namespace to pull the images with.
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    /// Labels that the node must have.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// Which nodes to run on.
    pub node_affinity: Option<NodeAffinity>,
    /// Node taints to tolerate.
    pub tolerations: Option<Vec<Toleration>>,
    /// The pods' PriorityClass.
    pub priority_class_name: Option<String>,
    /// The pods' RuntimeClass.
    pub runtime_class_name: Option<String>,
    /// Sets no user, group or `fsGroup`, for host clusters that assign them, such as OpenShift. Default: false.
    #[serde(rename = "hostAssignsIDs")]
    pub host_assigns_ids: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::embedded_fields)]
pub struct Resources {
    /// Default: requests of 100m and 320Mi.
    pub api_server: Option<ResourceRequirements>,
    /// The API server's sidecar. Default: requests of 5m and 16Mi, and limits of 1 and 256Mi if the API server has
    /// limits.
    pub sidecar: Option<ResourceRequirements>,
    /// Default: requests of 25m and 128Mi.
    pub controller_manager: Option<ResourceRequirements>,
    /// Default: requests of 10m and 64Mi.
    pub scheduler: Option<ResourceRequirements>,
    /// Each member. Default: requests of 50m and 64Mi.
    pub etcd: Option<ResourceRequirements>,
    /// The pods that back up and restore, which run an etcd. Default: as `etcd`.
    pub jobs: Option<ResourceRequirements>,
    /// The controller of `addons.sites`. Default: requests of 10m and 32Mi.
    pub sites: Option<ResourceRequirements>,
    /// On each of the tenant's nodes. Default: requests of 5m and 16Mi.
    pub agent: Option<ResourceRequirements>,
    /// In the tenant. Default: requests of 100m and 70Mi.
    #[serde(rename = "coreDNS")]
    pub core_dns: Option<ResourceRequirements>,
    /// On each of the tenant's nodes. Default: requests of 10m and 32Mi.
    pub kube_proxy: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Provenance {
    /// The image of the operator's helper containers and jobs. Default: the operator's own.
    #[schemars(length(min = 1, max = 512))]
    pub helper_image: Option<String>,
    /// The operator release that rendered this resource, set by a ControlPlane. Any other release renews certificates
    /// but doesn't change the pod template.
    #[schemars(length(max = 1024))]
    pub rendered_by: Option<String>,
}
