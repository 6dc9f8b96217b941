//! The NodeDeployment kind: a pool of identical workers. Its template has the field names of Kubermatic's API.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DeletionPolicy, SecretReference, clouds, is_false};
use crate::api::{
    devops::{Customization, NodeSettings},
    schema,
    selector::LabelSelector,
    status::Status,
};

/// The workers, and the cluster that they join.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "matryoshka.onmetal.de",
    version = "v1alpha1",
    kind = "NodeDeployment",
    doc = "A pool of identical workers: cloud machines through machine-controller, or hosts from an inventory.",
    namespaced,
    shortname = "nd",
    category = "matryoshka",
    status = "NodeDeploymentStatus",
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"),
    printcolumn(name = "Provider", type_ = "string", json_path = ".status.provider"),
    printcolumn(name = "Desired", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Updated", type_ = "integer", json_path = ".status.updatedReplicas"),
    printcolumn(name = "Available", type_ = "integer", json_path = ".status.availableReplicas"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"UpToDate\")].reason"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"UpToDate\")].message"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct NodeDeploymentSpec {
    /// A Cluster in the same namespace, or else a ControlPlane. Immutable.
    #[schemars(length(min = 1, max = 253), extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "can't change; create another pool",
    }]))]
    pub cluster_name: String,
    /// The number of workers.
    #[serde(default)]
    #[schemars(range(min = 0, max = 5000))]
    pub replicas: i32,
    /// The cluster autoscaler's lower bound, for a cloud pool. With both bounds, `replicas` is only the initial size.
    #[schemars(range(min = 0))]
    pub min_replicas: Option<i32>,
    /// The cluster autoscaler's upper bound.
    #[schemars(range(min = 1))]
    pub max_replicas: Option<i32>,
    /// Stops rollouts and replacements, but not scaling.
    #[serde(default, skip_serializing_if = "is_false")]
    pub paused: bool,
    /// Must be false: kubelets dropped dynamic configuration in 1.24.
    #[serde(default, skip_serializing_if = "is_false")]
    pub dynamic_config: bool,
    /// The workers' template. In a cloud, a change to it or to the fields below replaces the machines.
    pub template: NodeTemplate,
    /// Where in the cloud the machines run. Kubermatic takes these settings from its Datacenter and its Cluster.
    pub datacenter: Option<Datacenter>,
    /// The cloud's credentials, which are copied into the cluster. Default: those in machine-controller's environment.
    pub credentials_secret: Option<SecretReference>,
    /// Keys that may log in to the machines, each as in a `.pub` file.
    #[schemars(length(max = 64), inner(length(max = 4096)))]
    pub ssh_public_keys: Option<Vec<String>>,
    /// Annotations for machine-controller's Machines, such as `forceRestart`.
    pub machine_annotations: Option<BTreeMap<String, String>>,
    /// Goes in the Nodes' label `system/project`, and in the cloud's tags.
    #[serde(rename = "projectID")]
    pub project_id: Option<String>,
    /// `Retain` leaves cloud machines running when the pool is deleted. A new pool of the same name adopts them. Default: `Delete`.
    pub deletion_policy: Option<DeletionPolicy>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.cloud.hosts) || has(self.operatingSystem)",
    "message": "is required in a cloud",
    "fieldPath": ".operatingSystem",
}, {
    "rule": "has(self.cloud.hosts) == has(oldSelf.cloud.hosts)",
    "message": "can't change between hosts and a cloud; create another pool",
    "fieldPath": ".cloud",
}]))]
pub struct NodeTemplate {
    /// Exactly one provider.
    pub cloud: Provider,
    /// Exactly one operating system. Required for a cloud pool.
    pub operating_system: Option<OperatingSystem>,
    /// The versions that the workers run.
    pub versions: Option<Versions>,
    /// Ignored. The image sets the user name.
    pub ssh_user_name: Option<String>,
    /// Labels for the Nodes.
    #[schemars(transform = schema::label_values)]
    pub labels: Option<BTreeMap<String, String>>,
    /// Taints for the Nodes.
    #[schemars(length(max = 32), transform = schema::taints)]
    pub taints: Option<Vec<Taint>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = clouds::add_nodes)]
pub struct Provider {
    /// Use SSHHosts from the same namespace instead of a cloud. Each host that the pool takes gets a Machine.
    pub hosts: Option<HostPool>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub clouds: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostPool {
    /// Selects the SSHHosts that the pool may take. Default: all.
    #[schemars(transform = schema::embedded)]
    pub selector: Option<LabelSelector>,
    /// How long a host may be failing before a spare replaces it, such as `90s` or `1h`. Default: `10m`.
    #[schemars(pattern(r"^([0-9]{1,6}[hms]){1,3}$"))]
    pub replace_after: Option<String>,
    /// Files, hooks and steps to skip, as in a Machine.
    pub feature: Option<Customization>,
    #[serde(flatten)]
    pub settings: NodeSettings,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = clouds::add_datacenters)]
pub struct Datacenter {
    /// The profile for the machines, keyed by operating system.
    pub operating_system_profiles: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub clouds: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(transform = clouds::exactly_one)]
pub struct OperatingSystem {
    /// Amazon Linux 2.
    amzn2: Option<Distribution>,
    /// Refused, because operating-system-manager has dropped CentOS.
    centos: Option<Distribution>,
    /// Flatcar Container Linux.
    flatcar: Option<Flatcar>,
    /// Red Hat Enterprise Linux.
    rhel: Option<Rhel>,
    /// Rocky Linux.
    rockylinux: Option<Distribution>,
    /// Refused, because operating-system-manager can't set up SUSE.
    sles: Option<Distribution>,
    /// Ubuntu.
    ubuntu: Option<Distribution>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Distribution {
    /// Upgrades all packages at the first boot, and reboots if need be.
    dist_upgrade_on_boot: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Rhel {
    #[serde(flatten)]
    distribution: Distribution,
    /// The subscription's user. Its password is the key `rhelSubscriptionManagerPassword` of `credentialsSecret`.
    rhel_subscription_manager_user: Option<String>,
    /// Ignored. Put the password in `credentialsSecret`.
    rhel_subscription_manager_password: Option<String>,
    /// Ignored.
    rhsm_offline_token: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Flatcar {
    /// Stops Flatcar from updating itself.
    disable_auto_update: Option<bool>,
    /// `ignition` or `cloud-init`. Default: `ignition`, but `cloud-init` on Anexia.
    #[schemars(pattern("^(ignition|cloud-init)?$"))]
    provisioning_utility: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Versions {
    /// No newer than the control plane, and at most 3 minors older. Default: the control plane's, upgrades included.
    #[schemars(length(max = 63))]
    pub kubelet: Option<String>,
}

pub type NodeDeploymentStatus = Status<NodeDeploymentState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeDeploymentState {
    /// The key in `spec.template.cloud`.
    pub provider: Option<String>,
    /// Workers of any revision.
    pub replicas: Option<i32>,
    /// Workers that match the current template.
    pub updated_replicas: Option<i32>,
    /// Workers whose Node is ready.
    pub ready_replicas: Option<i32>,
    /// Workers that have been ready for long enough.
    pub available_replicas: Option<i32>,
    /// How many more workers should be available.
    pub unavailable_replicas: Option<i32>,
}
