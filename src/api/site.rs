//! NodeUnit and NodeGroup, which divide a cluster's Nodes into sites, such as edge locations. The group
//! `site.superedge.io/v1alpha1` and its field names come from the SuperEdge project.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{is_false, schema, selector::Expression, status::Status};

pub const GROUP: &str = "site.superedge.io";

/// The unit's member Nodes, and what is set on them.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "site.superedge.io",
    version = "v1alpha1",
    kind = "NodeUnit",
    doc = "Cluster-scoped. A set of Nodes, such as a site. Each gets the label `<name>=nodeunits.superedge.io`.",
    shortname = "nu",
    status = "NodeUnitStatus",
    printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.readyrate"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    )
)]
pub struct NodeUnitSpec {
    /// `edge`, `cloud`, `master` or `other`. This is only informational.
    #[serde(rename = "type")]
    #[schemars(extend("default" = "edge"))]
    pub type_: Option<String>,
    /// Cordons the members. Only Nodes that the unit cordoned are uncordoned again.
    #[serde(default, skip_serializing_if = "is_false")]
    pub unschedulable: bool,
    /// Members by name. A Node that doesn't exist is skipped.
    #[schemars(length(max = 10000))]
    pub nodes: Option<Vec<String>>,
    /// More members, by their labels and annotations. An empty selector matches nothing.
    pub selector: Option<Selector>,
    /// What to set on each member. A Node that leaves the unit gets its original values back.
    pub setnode: Option<SetNode>,
    /// These taints aren't set on the Nodes. A group's `workloadstatus` omits the unit for a workload that doesn't
    /// tolerate them.
    #[schemars(length(max = 64), transform = schema::taints)]
    pub taints: Option<Vec<Taint>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SetNode {
    /// Labels.
    #[schemars(transform = schema::label_values, extend("maxProperties" = 256))]
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations.
    #[schemars(extend("maxProperties" = 256))]
    pub annotations: Option<BTreeMap<String, String>>,
    /// Taints, identified by key and effect.
    #[schemars(length(max = 64), transform = schema::taints)]
    pub taints: Option<Vec<Taint>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    /// Labels that must all be there.
    pub match_labels: Option<BTreeMap<String, String>>,
    /// Tests of labels that must all hold.
    #[schemars(length(max = 64), transform = schema::embedded)]
    pub match_expressions: Option<Vec<Expression>>,
    /// Annotations that must all be there.
    pub annotations: Option<BTreeMap<String, String>>,
}

pub type NodeUnitStatus = Status<NodeUnitState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeUnitState {
    /// Ready members and all members, as in `2/3`.
    pub readyrate: Option<String>,
    /// The members that are ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readynodes: Vec<String>,
    /// The members that aren't ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notreadynodes: Vec<String>,
}

/// The units, and the workloads to report on.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "site.superedge.io",
    version = "v1alpha1",
    kind = "NodeGroup",
    doc = "Cluster-scoped. A set of NodeUnits. Each of their Nodes gets the label `<group's name>=<unit's name>`.",
    shortname = "ng",
    category = "all",
    status = "NodeGroupStatus",
    printcolumn(name = "Units", type_ = "integer", json_path = ".status.unitnumber"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(
        name = "Message",
        type_ = "string",
        priority = 1,
        json_path = ".status.conditions[?(@.type==\"Ready\")].message"
    )
)]
pub struct NodeGroupSpec {
    /// Units by name. A unit that doesn't exist is skipped.
    #[schemars(length(max = 10000))]
    pub nodeunits: Option<Vec<String>>,
    /// More units, by their own labels and annotations. An empty selector matches nothing.
    pub selector: Option<Selector>,
    /// Keys of Node labels. A unit is made for each combination of their values, and removed when no Node has it.
    #[schemars(length(max = 16))]
    pub autofindnodekeys: Option<Vec<String>>,
    /// Workloads to report on in `workloadstatus`.
    #[schemars(length(max = 64))]
    pub workload: Option<Vec<Workload>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    /// `NAMESPACE/NAME`, or `NAME` for all of that name in any namespace.
    pub name: Option<String>,
    /// `Pod`, `Job`, `CronJob`, `Deployment`, `ReplicaSet`, `StatefulSet`, `DaemonSet` or `Service`, in any case. Also
    /// `StatuefulSet`, `deploy`, `ds` and `st`.
    #[serde(rename = "type")]
    pub type_: Option<String>,
    /// The units in which the workload should run, by their own labels and annotations. Default: all of the group's.
    pub selector: Option<Selector>,
}

pub type NodeGroupStatus = Status<NodeGroupState>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeGroupState {
    /// How many units the group has.
    pub unitnumber: Option<i32>,
    /// The group's named, selected and automatic units.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodeunits: Vec<String>,
    /// An entry for each of `spec.workload`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloadstatus: Vec<WorkloadState>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkloadState {
    /// The name from `spec.workload`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub workloadname: String,
    /// Units that have pods of the workload, all of them ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub readyunit: Vec<String>,
    /// The other units in which the workload should run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notreadyunit: Vec<String>,
}
