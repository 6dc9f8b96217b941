//! Cluster to a ControlPlane, or to Machines and kubeadm's settings; and to its ClusterCredential.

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
};

pub const RECORD_ANNOTATION: &str = "matryoshka.onmetal.de/record";
const ADDRESS_ANNOTATION: &str = "k8s.io/apiserver.vip";
const AUDIT_POLICY: &str = "/etc/kubernetes/audit-policy.yaml";
const LOG_DIRECTORY: &str = "/var/log/kubernetes";
/// The steps of a cluster, as opposed to a host, that `skipConditions` may name.
pub const SKIPPABLE: [&str; 4] = ["EnsureAddons", "EnsureKubeadmInitAddonPhase", "EnsureCni", "EnsureDeployCni"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Hosted,
    Baremetal,
}

impl Shape {
    pub fn parse(text: Option<&str>) -> Option<Self> {
        match text?.to_lowercase().as_str() {
            "hosted" | "managed" => Some(Self::Hosted),
            "baremetal" => Some(Self::Baremetal),
            _ => None,
        }
    }
}

/// In an annotation from the moment that the cluster has data, where a restore that drops the status keeps it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// What the control-plane hosts are to run.
    pub version: String,
    /// The image tag that their etcd members are to get, before the hosts get the next minor.
    #[serde(default, rename = "etcdPatch", skip_serializing_if = "Option::is_none")]
    pub etcd_patch: Option<String>,
    /// What can't change, by the fields that it follows from.
    fixed: BTreeMap<String, String>,
}

impl Record {
    pub fn with_etcd_patch(self, etcd_patch: Option<String>) -> Self {
        Self { etcd_patch, ..self }
    }

    pub fn of(cluster: &Cluster) -> Result<Option<Self>, Problem> {
        let damaged =
            |error| Problem::invalid(RECORD_ANNOTATION, format!("the annotation is damaged; put it back: {error}"));
        cluster.annotations().get(RECORD_ANNOTATION).map(|text| serde_json::from_str(text).map_err(damaged)).transpose()
    }
}

/// A spec that has been validated, also against what its data was made with.
pub struct Plan<'a> {
    resource: &'a Cluster,
    spec: &'a ClusterSpec,
    features: Features,
    pub name: String,
    pub shape: Shape,
    pub version: Version,
    pub network: Network,
    /// None until the cluster has data.
    pub record: Option<Record>,
    /// The control-plane hosts.
    pub masters: Vec<IpAddr>,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    public_names: Vec<AltName>,
    /// What stands in front of the API servers, the preferred first.
    fronts: Vec<(AltName, u16)>,
    /// Where the first public name leads.
    annotated_address: Option<IpAddr>,
    /// Of the API server, the controller manager and the scheduler.
    flags: [BTreeMap<String, String>; 3],
}

impl<'a> Plan<'a> {
    pub fn new(resource: &'a Cluster) -> Result<Self, Problem> {
        let (spec, features) = (&resource.spec, resource.spec.features.clone().unwrap_or_default());
        let shape = Shape::parse(spec.cluster_type.as_deref());
        let shape = shape.ok_or(Problem::invalid("spec.clusterType", "must be hosted or baremetal"))?;
        let version = Version::parse(spec.version.as_deref().unwrap_or_default())?;
        let oldest = if shape == Shape::Hosted { 30 } else { 31 };
        if !version.since(oldest) {
            let message = format!("spec.version: {version} is too old; give 1.{oldest} or later");
            return Err(Problem::new(Reason::VersionRefused, message));
        }
        names::check_service_name(&resource.name_any(), names::Limit::ControlPlane)?;
        let public_names = alt_names("spec.publicAlternativeNames", &spec.public_alternative_names)?;
        let availability = features.ha.clone().unwrap_or_default();
        let balancer =
            availability.third_party.map(|front| ("thirdParty", front.vip, front.vport.try_into().unwrap_or_default()));
        let fronts = balancer.into_iter().chain(availability.kube.map(|front| ("kube", front.vip, API_PORT)));
        let front = |(name, host, port): (&str, String, u16)| {
            Ok((AltName::checked(format!("spec.features.ha.{name}.vip"), &host)?, port))
        };
        let annotated = resource.annotations().get(ADDRESS_ANNOTATION).map(|text| text.trim().parse());
        let mut plan = Self {
            resource,
            spec,
            name: resource.name_any(),
            shape,
            version,
            network: Network::new(spec, features.ipv6_dual_stack == Some(true))?,
            record: Record::of(resource)?,
            masters: Vec::new(),
            ignored: Vec::new(),
            public_names,
            fronts: fronts.map(front).collect::<Result<_, Problem>>()?,
            annotated_address: annotated
                .transpose()
                .map_err(|_| Problem::invalid(ADDRESS_ANNOTATION, "must be an IP address"))?,
            flags: [
                flags_of("spec.apiServerExtraArgs", &spec.api_server_extra_args)?,
                flags_of("spec.controllerManagerExtraArgs", &spec.controller_manager_extra_args)?,
                flags_of("spec.schedulerExtraArgs", &spec.scheduler_extra_args)?,
            ],
            features,
        };
        if spec.etcd.as_ref().is_some_and(|etcd| etcd.external.is_some() && plan.has_local_settings()) {
            return Err(Problem::invalid("spec.etcd", "give either local or external"));
        }
        if shape == Shape::Baremetal {
            plan.masters = plan.check_baremetal()?;
        }
        plan.ignored = plan.idle_fields();
        plan.check_unchanged().map(|()| plan)
    }

    pub fn record_with(&self, version: &Version) -> Record {
        let mut fixed = vec![
            ("spec.clusterType", format!("{:?}", self.shape).to_lowercase()),
            ("spec.clusterCIDR", network::joined(&self.network.pods)),
            ("spec.serviceCIDR", network::joined(&self.network.services)),
            ("spec.dnsDomain", self.network.domain.clone()),
            ("spec.properties.maxNodePodNum", self.network.pods_per_node.to_string()),
        ];
        if self.shape == Shape::Baremetal {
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
        let now = self.record_with(&self.version).fixed;
        let mut recorded = self.record.iter().flat_map(|record| &record.fixed);
        match recorded.find(|(field, value)| now.get(*field).is_some_and(|now| now != *value)) {
            Some((field, value)) => {
                Err(Problem::invalid(field, format!("the cluster was made with {value}, which can't change")))
            }
            None => Ok(()),
        }
    }

    fn has_local_settings(&self) -> bool {
        self.spec.etcd.as_ref().and_then(|etcd| etcd.local.as_ref()).is_some_and(|local| *local != Default::default())
    }

    fn idle_fields(&self) -> Vec<String> {
        let (spec, features, is_hosted) = (self.spec, &self.features, self.shape == Shape::Hosted);
        let is_on = |switch: Option<bool>| switch == Some(true);
        let has_text = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        let external = spec.etcd.as_ref().and_then(|etcd| etcd.external.as_ref());
        let has_paths =
            external.is_some_and(|etcd| [&etcd.ca_file, &etcd.cert_file, &etcd.key_file].into_iter().any(has_text));
        let annotation = |name: &str| self.resource.annotations().get(name);
        let has_no_balancer = !is_hosted || features.ha.as_ref().is_some_and(|ha| ha.third_party.is_some());
        const HOSTED: &str = "applies only to hosted";
        const BAREMETAL: &str = "applies only to baremetal";
        const BALANCER: &str = "applies only to hosted, without ha.thirdParty";
        let idle = [
            (
                "spec.criType",
                spec.cri_type.as_deref().is_some_and(|name| !["containerd", ""].contains(&name)),
                "containerd is used",
            ),
            ("spec.networkType", has_text(&spec.network_type), "see networkDevice and the hook cniInstall"),
            ("spec.finalizers", spec.finalizers.is_some(), "finalizers are in metadata"),
            ("spec.features.gpuType", has_text(&features.gpu_type), "install GPU drivers with a hook"),
            (
                "spec.features.hooks.cniInstall",
                self.plugin().is_some_and(|name| name != "flannel"),
                "only flannel can be installed",
            ),
            ("spec.networkArgs", spec.network_args.is_some() && !self.has_flannel(), "applies only to flannel"),
            (
                "spec.properties.oversoldRatio",
                spec.properties.as_ref().is_some_and(|all| all.oversold_ratio.is_some()),
                "Kubernetes has no such setting",
            ),
            ("spec.features.publicLB", is_on(features.public_lb) && has_no_balancer, BALANCER),
            (
                "spec.features.internalLB",
                is_on(features.internal_lb) && (has_no_balancer || is_on(features.public_lb)),
                "applies only to hosted, without ha.thirdParty or publicLB",
            ),
            ("spec.features.enableMasterSchedule", is_on(features.enable_master_schedule) && is_hosted, BAREMETAL),
            ("spec.machines", spec.machines.as_ref().is_some_and(|hosts| !hosts.is_empty()) && is_hosted, BAREMETAL),
            ("spec.kubeadm", spec.kubeadm.is_some() && is_hosted, BAREMETAL),
            ("spec.etcd.local", self.has_local_settings() && is_hosted, "use controlPlane.etcd.managed"),
            (
                "spec.etcd.external",
                has_paths && is_hosted,
                "a pod has no such files; name Secrets in controlPlane.etcd.external",
            ),
            ("spec.controlPlane", spec.control_plane.is_some() && !is_hosted, HOSTED),
            (hosted::TYPE_ANNOTATION, annotation(hosted::TYPE_ANNOTATION).is_some() && !is_hosted, HOSTED),
            (
                "k8s.io/local.dir",
                annotation("k8s.io/local.dir").is_some(),
                "nothing is read from the operator's disk; see spec.downloads",
            ),
            (
                "k8s.io/apply.step",
                annotation("k8s.io/apply.step").is_some_and(|steps| steps.contains("EnsureMetricsServer")),
                "every step is kept up to date, but metrics-server is yours to install",
            ),
        ];
        idle.into_iter().filter(|(_, is_idle, _)| *is_idle).map(|(field, _, why)| format!("{field}: {why}")).collect()
    }

    fn skips(&self, steps: &[&str]) -> bool {
        self.features.customization.skip_conditions.iter().flatten().any(|each| steps.contains(&each.as_str()))
    }

    pub fn skips_addons(&self) -> bool {
        self.skips(&SKIPPABLE[..2])
    }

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

    pub fn schedules_on_masters(&self) -> bool {
        self.features.enable_master_schedule == Some(true)
    }

    pub fn secret(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.name)
    }

    /// Those that follow from the spec.
    pub fn addresses(&self) -> Vec<ClusterAddress> {
        let real = self.masters.iter().map(|address| ("Real", address.to_string(), API_PORT));
        let fronts = self.fronts.iter().map(|(host, port)| ("Advertise", host.to_string(), *port));
        real.chain(fronts)
            .map(|(type_, host, port)| ClusterAddress { type_: type_.into(), host, port: port.into() })
            .collect()
    }

    /// Lines for `/etc/hosts`, by which a host finds the API with no DNS. `own` is its address, if it is a master.
    pub fn host_names(&self, own: Option<IpAddr>) -> Vec<String> {
        let front = self.annotated_address.or(self.fronts.first().and_then(|(host, _)| host.address()));
        let public =
            self.public_names.first().filter(|name| matches!(name, AltName::Dns(name) if !name.starts_with('*')));
        let mut lines: Vec<String> =
            public.zip(front).map(|(name, address)| format!("{address} {name}")).into_iter().collect();
        if self.shape == Shape::Baremetal && self.balancer().is_none() {
            let others = self.masters.iter().copied().filter(|address| Some(*address) != own);
            // A client tries each in turn, so any one may be down.
            lines.extend(
                own.or(front).into_iter().chain(others).map(|address| format!("{address} {}", baremetal::API_NAME)),
            );
        }
        lines
    }

    fn balancer(&self) -> Option<&(AltName, u16)> {
        self.fronts.first().filter(|_| self.features.ha.as_ref().is_some_and(|ha| ha.third_party.is_some()))
    }

    fn certificate_names(&self) -> Vec<String> {
        let fronts = self.fronts.iter().map(|(host, _)| host);
        let addresses = self.annotated_address.iter().chain(&self.masters).map(ToString::to_string);
        self.public_names.iter().chain(fronts).map(ToString::to_string).chain(addresses).collect()
    }

    /// Flags that name the audit policy or the log directory get them.
    fn uses_path(&self, path: &str) -> bool {
        self.flags[0].values().any(|value| value.starts_with(path))
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        let labels = Some(pod::app_labels(&names::app_label("Cluster", &self.name)));
        ObjectMeta { name: Some(name.into()), namespace: self.resource.namespace(), labels, ..Default::default() }
    }
}

fn audit_policy() -> String {
    crate::util::encoding::to_yaml(
        &serde_json::json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata"}]}),
    )
}

/// Appends to a list the items of `ours` whose `key` none of its items has.
fn add_missing(list: Option<&mut serde_json::Value>, ours: Option<&serde_json::Value>, key: &str) {
    let Some(list) = list.and_then(|list| list.as_array_mut()) else { return };
    for item in ours.and_then(|ours| ours.as_array()).into_iter().flatten() {
        if list.iter().all(|each| each[key] != item[key]) {
            list.push(item.clone());
        }
    }
}

fn alt_names(field: &str, texts: &Option<Vec<String>>) -> Result<Vec<AltName>, Problem> {
    texts
        .iter()
        .flatten()
        .enumerate()
        .map(|(index, text)| AltName::checked(format!("{field}[{index}]"), text))
        .collect()
}

/// Leading dashes are forgiven.
pub fn flags_of(field: &str, flags: &Option<BTreeMap<String, String>>) -> Result<BTreeMap<String, String>, Problem> {
    let flag = |(name, value): (&String, &String)| match name.trim_start_matches('-') {
        bare if super::flags::is_flag_name(bare) => Ok((bare.into(), value.clone())),
        _ => Err(Problem::invalid(field, format!("{name:?} must be a flag's name alone, such as v"))),
    };
    flags.iter().flatten().map(flag).collect()
}
