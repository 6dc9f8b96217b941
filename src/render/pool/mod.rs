//! Renders a NodeDeployment, which is a pool of worker nodes. A cloud pool becomes a MachineDeployment in the tenant
//! cluster. A hosts pool takes SSHHosts, and becomes Machines in the NodeDeployment's namespace.

pub mod cloud;
pub mod hosts;
pub mod steps;
mod template;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::api::{
    matryoshka::{NodeDeployment, NodeDeploymentSpec},
    names::{self, Limit},
    problem::{Problem, Reason},
    version::Version,
};

const PROJECT: &str = "system/project";
const KUBELET_FIELD: &str = "spec.template.versions.kubelet";
/// The limit from Kubernetes' version skew policy.
const MAX_MINORS_BEHIND: i64 = 3;

/// What a pool needs to know about its cluster.
pub struct ClusterInfo {
    /// The lowest version among the cluster's API servers.
    pub version: Version,
    /// The IP families, 4 or 6, with the primary first.
    pub families: Vec<u8>,
}

/// Validates a pool as far as possible without its cluster. Returns the fields that have no effect.
pub fn validate(pool: &NodeDeployment) -> Result<Vec<String>, Problem> {
    match &pool.spec.template.cloud.hosts {
        Some(hosts) => hosts::Plan::new(pool, hosts).map(|plan| plan.ignored),
        None => cloud::Plan::new(pool).map(|plan| plan.ignored),
    }
}

/// Validates the fields that all providers share, and returns those that have no effect.
fn check(spec: &NodeDeploymentSpec) -> Result<Vec<String>, Problem> {
    let template = &spec.template;
    names::check_object_name("spec.clusterName", &spec.cluster_name)?;
    if template.cloud.clouds.len() + usize::from(template.cloud.hosts.is_some()) != 1 {
        return Err(Problem::invalid("spec.template.cloud", "set exactly one provider"));
    }
    if spec.dynamic_config {
        let message = "Kubernetes removed this feature in 1.24; remove the field";
        return Err(Problem::invalid("spec.dynamicConfig", message));
    }
    names::check_labels("spec.template.labels", template.labels.iter().flatten())?;
    names::check_labels("spec.projectID", [(&PROJECT.into(), &spec.project_id.clone().unwrap_or_default())])?;
    for (index, taint) in template.taints.iter().flatten().enumerate() {
        names::check_taint(&format!("spec.template.taints[{index}]"), taint)?;
    }
    requested_kubelet(spec)?;
    let user = template.ssh_user_name.iter().filter(|name| !name.is_empty());
    let message = "spec.template.sshUserName: is ignored, because the OS image or the SSHHost sets the user name";
    Ok(user.map(|_| message.into()).collect())
}

fn requested_kubelet(spec: &NodeDeploymentSpec) -> Result<Option<Version>, Problem> {
    let text = spec.template.versions.as_ref().and_then(|versions| versions.kubelet.as_ref());
    let invalid = |text| Problem::invalid(KUBELET_FIELD, format!("{text:?} must be a full version, such as 1.37.0"));
    text.filter(|text| !text.is_empty()).map(|text| Version::parse(text).map_err(|_| invalid(text))).transpose()
}

/// Returns the kubelet version, which defaults to the API server's and must be within the allowed skew.
pub fn kubelet(spec: &NodeDeploymentSpec, server: &Version) -> Result<Version, Problem> {
    let version = requested_kubelet(spec)?.unwrap_or(server.clone());
    if (0..=MAX_MINORS_BEHIND).contains(&server.minors_after(&version)) {
        return Ok(version);
    }
    let (major, minor) = server.release;
    let oldest = i64::from(minor) - MAX_MINORS_BEHIND;
    let message = format!(
        "{KUBELET_FIELD}: {version} doesn't fit the control plane's {server}; choose from {major}.{oldest} to {major}.{minor}, or leave it out"
    );
    Err(Problem::new(Reason::VersionRefused, message))
}

fn node_labels(spec: &NodeDeploymentSpec) -> BTreeMap<String, String> {
    let mut labels = spec.template.labels.clone().unwrap_or_default();
    labels.insert("system/cluster".into(), names::fit(&spec.cluster_name, Limit::Label));
    labels.extend(spec.project_id.clone().filter(|id| !id.is_empty()).map(|id| (PROJECT.into(), id)));
    labels
}
