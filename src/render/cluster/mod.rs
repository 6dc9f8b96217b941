//! Validates and renders a Cluster. A hosted Cluster becomes a ControlPlane. A bare-metal Cluster becomes Machines and
//! kubeadm's configuration. Both get a ClusterCredential.

mod baremetal;
mod credential;
mod etcd_upgrade;
mod flannel;
mod hosted;
mod kubeadm_flags;
mod network;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

pub use baremetal::{API_PORT, CONTROL_PLANE_HOST_LABEL, ControlPlaneHost, KUBEADM, PATCHES, ROOTS};
pub use credential::CERTIFICATES;
pub use etcd_upgrade::{EtcdHold, EtcdMember};
use kube::{ResourceExt, core::ObjectMeta};
pub use network::Network;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pod;
use crate::{
    api::{
        devops::{Cluster, ClusterAddress, ClusterSpec, Features},
        matryoshka::DeletionPolicy,
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    pki::AltName,
    util::encoding::to_yaml,
};

pub const RECORD_ANNOTATION: &str = "matryoshka.onmetal.de/record";
const ADDRESS_ANNOTATION: &str = "k8s.io/apiserver.vip";
const AUDIT_POLICY: &str = "/etc/kubernetes/audit-policy.yaml";
const LOG_DIRECTORY: &str = "/var/log/kubernetes";
/// The cluster-wide steps that `skipConditions` may name. The steps of a host are in `hosts::steps`.
pub const SKIPPABLE: [&str; 4] = ["EnsureAddons", "EnsureKubeadmInitAddonPhase", "EnsureCni", "EnsureDeployCni"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClusterType {
    Hosted,
    Baremetal,
}

impl ClusterType {
    pub fn of(spec: &ClusterSpec) -> Option<Self> {
        Self::parse(spec.cluster_type.as_deref())
    }

    pub fn parse(text: Option<&str>) -> Option<Self> {
        match text?.to_lowercase().as_str() {
            "hosted" | "managed" => Some(Self::Hosted),
            "baremetal" => Some(Self::Baremetal),
            _ => None,
        }
    }
}

/// What the operator must remember about a Cluster that has data. It is stored in an annotation, so that it survives a
/// restore that drops the status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The version that the control-plane hosts should run.
    pub version: String,
    /// The image tag that the etcd members must get before the hosts are upgraded to the next minor.
    #[serde(default, rename = "etcdPatch", skip_serializing_if = "Option::is_none")]
    pub etcd_patch: Option<String>,
    /// The immutable values, keyed by the spec field that they are derived from.
    fixed: BTreeMap<String, String>,
}

impl Record {
    pub fn with_etcd_patch(self, etcd_patch: Option<String>) -> Self {
        Self { etcd_patch, ..self }
    }

    pub fn of(cluster: &Cluster) -> Result<Option<Self>, Problem> {
        let damaged =
            |error| Problem::invalid(RECORD_ANNOTATION, format!("the annotation is damaged; restore it: {error}"));
        cluster.annotations().get(RECORD_ANNOTATION).map(|text| serde_json::from_str(text).map_err(damaged)).transpose()
    }
}

/// A validated spec, whose immutable fields match the record.
pub struct Plan<'a> {
    resource: &'a Cluster,
    spec: &'a ClusterSpec,
    features: Features,
    pub name: String,
    pub cluster_type: ClusterType,
    pub version: Version,
    pub network: Network,
    /// None until the cluster has data.
    pub record: Option<Record>,
    /// The control-plane hosts.
    pub masters: Vec<IpAddr>,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    public_names: Vec<AltName>,
    /// The load balancer and the virtual IP in front of the API servers, the preferred one first.
    frontends: Vec<(AltName, u16)>,
    /// The address that the first public name resolves to.
    annotated_address: Option<IpAddr>,
    /// The flags of the API server, the controller manager and the scheduler, in that order.
    flags: [BTreeMap<String, String>; 3],
}

impl<'a> Plan<'a> {
    pub fn new(resource: &'a Cluster) -> Result<Self, Problem> {
        let spec = &resource.spec;
        let features = resource.spec.features.clone().unwrap_or_default();
        let cluster_type = ClusterType::of(spec);
        let cluster_type = cluster_type.ok_or(Problem::invalid("spec.clusterType", "must be hosted or baremetal"))?;
        let version = Version::parse(spec.version.as_deref().unwrap_or_default())?;
        let oldest = if cluster_type == ClusterType::Hosted { 30 } else { 31 };
        if !version.since(oldest) {
            let message = format!("spec.version: {version} is too old; use 1.{oldest} or later");
            return Err(Problem::new(Reason::VersionRefused, message));
        }
        names::check_service_name(&resource.name_any(), names::Limit::ControlPlane)?;
        let public_names = alt_names("spec.publicAlternativeNames", &spec.public_alternative_names)?;
        let availability = features.ha.clone().unwrap_or_default();
        let balancer =
            availability.third_party.map(|lb| ("thirdParty", lb.vip, lb.vport.try_into().unwrap_or_default()));
        let frontends = balancer.into_iter().chain(availability.kube.map(|frontend| ("kube", frontend.vip, API_PORT)));
        let frontend = |(name, host, port): (&str, String, u16)| {
            Ok((AltName::checked(format!("spec.features.ha.{name}.vip"), &host)?, port))
        };
        let annotated = resource.annotations().get(ADDRESS_ANNOTATION).map(|text| text.trim().parse());
        let mut plan = Self {
            resource,
            spec,
            name: resource.name_any(),
            cluster_type,
            version,
            network: Network::new(spec, features.ipv6_dual_stack == Some(true))?,
            record: Record::of(resource)?,
            masters: Vec::new(),
            ignored: Vec::new(),
            public_names,
            frontends: frontends.map(frontend).collect::<Result<_, Problem>>()?,
            annotated_address: annotated
                .transpose()
                .map_err(|_| Problem::invalid(ADDRESS_ANNOTATION, "must be an IP address"))?,
            flags: [
                parse_flags("spec.apiServerExtraArgs", &spec.api_server_extra_args)?,
                parse_flags("spec.controllerManagerExtraArgs", &spec.controller_manager_extra_args)?,
                parse_flags("spec.schedulerExtraArgs", &spec.scheduler_extra_args)?,
            ],
            features,
        };
        if spec.etcd.as_ref().is_some_and(|etcd| etcd.external.is_some() && plan.has_local_settings()) {
            return Err(Problem::invalid("spec.etcd", "set either local or external, not both"));
        }
        if cluster_type == ClusterType::Baremetal {
            plan.masters = plan.check_baremetal()?;
        }
        plan.ignored = plan.ignored_fields();
        plan.check_unchanged().map(|()| plan)
    }

    /// Returns the record for the current spec, with `version` as the version that the hosts should run.
    pub fn record_with(&self, version: &Version) -> Record {
        let mut fixed = vec![
            ("spec.clusterType", format!("{:?}", self.cluster_type).to_lowercase()),
            ("spec.clusterCIDR", network::joined(&self.network.pods)),
            ("spec.serviceCIDR", network::joined(&self.network.services)),
            ("spec.dnsDomain", self.network.domain.clone()),
            ("spec.properties.maxNodePodNum", self.network.pods_per_node.to_string()),
        ];
        if self.cluster_type == ClusterType::Baremetal {
            fixed.push(("spec.etcd", self.data_directory().unwrap_or("external".into())));
            fixed.push(("spec.features.ha.thirdParty", self.hosts_endpoint()));
        }
        Record {
            version: version.to_string(),
            etcd_patch: None,
            fixed: fixed.into_iter().map(|(field, value)| (field.into(), value)).collect(),
        }
    }

    fn check_unchanged(&self) -> Result<(), Problem> {
        let current = self.record_with(&self.version).fixed;
        let mut recorded = self.record.iter().flat_map(|record| &record.fixed);
        match recorded.find(|(field, value)| current.get(*field).is_some_and(|current| current != *value)) {
            Some((field, value)) => {
                let advice = format!("the cluster was created with {value}, which can't change; change it back");
                Err(Problem::invalid(field, advice))
            }
            None => Ok(()),
        }
    }

    fn has_local_settings(&self) -> bool {
        self.spec.etcd.as_ref().and_then(|etcd| etcd.local.as_ref()).is_some_and(|local| *local != Default::default())
    }

    fn ignored_fields(&self) -> Vec<String> {
        let spec = self.spec;
        let features = &self.features;
        let is_hosted = self.cluster_type == ClusterType::Hosted;
        let is_on = |switch: Option<bool>| switch == Some(true);
        let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        let external = spec.etcd.as_ref().and_then(|etcd| etcd.external.as_ref());
        let has_paths =
            external.is_some_and(|etcd| [&etcd.ca_file, &etcd.cert_file, &etcd.key_file].into_iter().any(has_text));
        let annotation = |name: &str| self.resource.annotations().get(name);
        let has_no_balancer = !is_hosted || features.ha.as_ref().is_some_and(|ha| ha.third_party.is_some());
        const HOSTED: &str = "applies only to hosted clusters";
        const BAREMETAL: &str = "applies only to baremetal clusters";
        const BALANCER: &str = "applies only to hosted clusters without ha.thirdParty";
        let ignored = [
            (
                "spec.criType",
                spec.cri_type.as_deref().is_some_and(|name| !["containerd", ""].contains(&name)),
                "only containerd is supported",
            ),
            ("spec.networkType", has_text(&spec.network_type), "see networkDevice and the hook cniInstall"),
            ("spec.finalizers", spec.finalizers.is_some(), "use metadata.finalizers"),
            ("spec.features.gpuType", has_text(&features.gpu_type), "install GPU drivers with a hook"),
            (
                "spec.features.hooks.cniInstall",
                self.plugin().is_some_and(|name| name != "flannel"),
                "only flannel can be installed",
            ),
            ("spec.networkArgs", spec.network_args.is_some() && !self.has_flannel(), "applies only to flannel"),
            (
                "spec.properties.oversoldRatio",
                spec.properties.as_ref().is_some_and(|properties| properties.oversold_ratio.is_some()),
                "Kubernetes has no such setting",
            ),
            ("spec.features.publicLB", is_on(features.public_lb) && has_no_balancer, BALANCER),
            (
                "spec.features.internalLB",
                is_on(features.internal_lb) && (has_no_balancer || is_on(features.public_lb)),
                "applies only to hosted clusters without ha.thirdParty or publicLB",
            ),
            ("spec.features.enableMasterSchedule", is_on(features.enable_master_schedule) && is_hosted, BAREMETAL),
            ("spec.machines", spec.machines.as_ref().is_some_and(|hosts| !hosts.is_empty()) && is_hosted, BAREMETAL),
            ("spec.kubeadm", spec.kubeadm.is_some() && is_hosted, BAREMETAL),
            ("spec.etcd.local", self.has_local_settings() && is_hosted, "use controlPlane.etcd.managed"),
            (
                "spec.etcd.external",
                has_paths && is_hosted,
                "a hosted control plane can't read files on hosts; name Secrets in controlPlane.etcd.external",
            ),
            ("spec.controlPlane", spec.control_plane.is_some() && !is_hosted, HOSTED),
            (hosted::TYPE_ANNOTATION, annotation(hosted::TYPE_ANNOTATION).is_some() && !is_hosted, HOSTED),
            (
                "k8s.io/local.dir",
                annotation("k8s.io/local.dir").is_some(),
                "the operator reads no local files; see spec.downloads",
            ),
            (
                "k8s.io/apply.step",
                annotation("k8s.io/apply.step").is_some_and(|steps| steps.contains("EnsureMetricsServer")),
                "the operator doesn't install metrics-server (EnsureMetricsServer); install it yourself",
            ),
        ];
        ignored
            .into_iter()
            .filter(|(_, is_ignored, _)| *is_ignored)
            .map(|(field, _, why)| format!("{field}: {why}"))
            .collect()
    }

    fn skips(&self, steps: &[&str]) -> bool {
        self.features.customization.skip_conditions.iter().flatten().any(|step| steps.contains(&step.as_str()))
    }

    pub fn skips_addons(&self) -> bool {
        self.skips(&SKIPPABLE[..2])
    }

    /// Returns the network plugin that the hook `cniInstall` names.
    fn plugin(&self) -> Option<&str> {
        self.features.customization.hooks.as_ref()?.get("cniInstall").map(|name| name.trim())
    }

    pub fn has_flannel(&self) -> bool {
        self.plugin() == Some("flannel") && !self.skips(&SKIPPABLE[2..])
    }

    pub fn deletion_policy(&self) -> DeletionPolicy {
        self.spec.deletion_policy.unwrap_or_default()
    }

    pub fn image_registry(&self) -> Option<&str> {
        self.spec.image_registry.as_deref().map(|registry| registry.trim_end_matches('/'))
    }

    pub fn uses_ipvs(&self) -> bool {
        self.features.ipvs == Some(true)
    }

    pub fn allows_workloads_on_masters(&self) -> bool {
        self.features.enable_master_schedule == Some(true)
    }

    /// Returns the name of one of the cluster's Secrets.
    pub fn secret(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.name)
    }

    /// Returns the API addresses that are derived from the spec.
    pub fn addresses(&self) -> Vec<ClusterAddress> {
        let real = self.masters.iter().map(|address| ("Real", address.to_string(), API_PORT));
        let frontends = self.frontends.iter().map(|(host, port)| ("Advertise", host.to_string(), *port));
        real.chain(frontends)
            .map(|(type_, host, port)| ClusterAddress { type_: type_.into(), host, port: port.into() })
            .collect()
    }

    /// Returns `/etc/hosts` lines that let a host find the API without DNS. If that host is a control-plane host,
    /// `host_address` is its address.
    pub fn host_names(&self, host_address: Option<IpAddr>) -> Vec<String> {
        let frontend = self.annotated_address.or(self.frontends.first().and_then(|(host, _)| host.address()));
        let public =
            self.public_names.first().filter(|name| matches!(name, AltName::Dns(name) if !name.starts_with('*')));
        let mut lines: Vec<String> =
            public.zip(frontend).map(|(name, address)| format!("{address} {name}")).into_iter().collect();
        if self.cluster_type == ClusterType::Baremetal && self.balancer().is_none() {
            let others = self.masters.iter().copied().filter(|address| Some(*address) != host_address);
            // A client tries the addresses in order, so any one of them may be down.
            lines.extend(
                host_address
                    .or(frontend)
                    .into_iter()
                    .chain(others)
                    .map(|address| format!("{address} {}", baremetal::API_NAME)),
            );
        }
        lines
    }

    fn balancer(&self) -> Option<&(AltName, u16)> {
        let has_balancer = self.features.ha.as_ref().is_some_and(|ha| ha.third_party.is_some());
        if has_balancer { self.frontends.first() } else { None }
    }

    fn certificate_names(&self) -> Vec<String> {
        let frontends = self.frontends.iter().map(|(host, _)| host);
        let addresses = self.annotated_address.iter().chain(&self.masters).map(ToString::to_string);
        self.public_names.iter().chain(frontends).map(ToString::to_string).chain(addresses).collect()
    }

    /// Whether an API server flag refers to this path, which must then be mounted.
    fn uses_path(&self, path: &str) -> bool {
        self.flags[0].values().any(|value| value.starts_with(path))
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        let labels = Some(pod::app_labels(&names::app_label("Cluster", &self.name)));
        ObjectMeta { name: Some(name.into()), namespace: self.resource.namespace(), labels, ..Default::default() }
    }
}

fn audit_policy() -> String {
    to_yaml(&json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]}))
}

/// Appends the items of `generated` to `list`, unless `list` has an item with the same `key`.
fn add_missing(list: Option<&mut Value>, generated: Option<&Value>, key: &str) {
    let Some(list) = list.and_then(|list| list.as_array_mut()) else { return };
    for item in generated.and_then(|generated| generated.as_array()).into_iter().flatten() {
        if list.iter().all(|existing| existing[key] != item[key]) {
            list.push(item.clone());
        }
    }
}

fn alt_names(field: &str, texts: &Option<Vec<String>>) -> Result<Vec<AltName>, Problem> {
    let texts = texts.iter().flatten().enumerate();
    texts.map(|(index, text)| AltName::checked(format!("{field}[{index}]"), text)).collect()
}

/// Validates flag names, and strips leading dashes.
pub fn parse_flags(field: &str, flags: &Option<BTreeMap<String, String>>) -> Result<BTreeMap<String, String>, Problem> {
    let flag = |(name, value): (&String, &String)| match name.trim_start_matches('-') {
        bare if super::flags::is_flag_name(bare) => Ok((bare.into(), value.clone())),
        _ => Err(Problem::invalid(field, format!("{name:?} must be a flag's name without a value, such as v"))),
    };
    flags.iter().flatten().map(flag).collect()
}
