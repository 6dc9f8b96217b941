//! ControlPlane to the resources that it is made of, and to what the tenant needs inside.

mod addons;
mod agent;
mod audit;
mod backups;
mod certificates;
mod children;
mod consumers;
pub mod encryption;
mod endpoint;
mod expiry;
pub mod import;
mod joining;
mod logins;
mod network;
pub mod operation;
mod pods;
mod record;
pub mod rotation;
#[cfg(test)]
mod rotation_tests;
mod routes;
pub mod shared_store;
mod sites;
pub mod sleep;
#[cfg(test)]
mod tests;
mod tuning;
#[cfg(test)]
mod tuning_tests;
pub mod upgrade;

pub use addons::TenantObject;
pub(super) use addons::{SYSTEM, account, workload};
pub use audit::relocate_audit;
pub use backups::origin_backup;
pub use certificates::SECRET_TYPE;
pub(super) use children::kubeconfig;
pub use children::{Release, relocate, relocate_problem};
pub use consumers::Consumer;
pub use endpoint::{Endpoint, ServiceAddresses};
pub(super) use joining::grant;
pub use joining::{BOOTSTRAPPERS, admin_binding, kubernetes_endpoints};
use kube::{ResourceExt, core::ObjectMeta};
use network::Network;
pub use pods::Pods;
pub use record::Record;
pub use routes::{RouteKind, check_route_status, openshift_routes};
use serde_json::json;

use super::{Settings, flags, pod};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneSpec, DeletionPolicy, EtcdSettings, Expose, Platform},
        names::{self, CONTROL_PLANE_LABEL, Limit},
        problem::Problem,
        version::Version,
    },
    util::{encoding::without_nulls, hash::short_hash},
};

pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";

/// The names of what a ControlPlane owns, but for its Secrets.
pub struct ChildNames {
    pub etcd: String,
    pub api_server: String,
    pub controller_manager: String,
    pub scheduler: String,
    pub sites: String,
    pub audit: String,
    pub record: String,
}

impl ChildNames {
    pub fn of(name: &str) -> Self {
        Self {
            etcd: format!("{name}-etcd"),
            api_server: name.into(),
            controller_manager: format!("{name}-controller-manager"),
            scheduler: format!("{name}-scheduler"),
            sites: format!("{name}-sites"),
            audit: format!("{name}-audit"),
            record: format!("{name}-record"),
        }
    }

    /// The name and the app label of the API server, the controller manager and the scheduler.
    pub fn components(&self) -> [(&str, String); 3] {
        [
            ("KubeAPIServer", &self.api_server),
            ("KubeControllerManager", &self.controller_manager),
            ("KubeScheduler", &self.scheduler),
        ]
        .map(|(kind, name)| (name.as_str(), names::app_label(kind, name)))
    }
}

/// A spec that has been validated, also against what its data was made with.
pub struct Plan<'a> {
    resource: &'a ControlPlane,
    spec: &'a ControlPlaneSpec,
    settings: &'a Settings,
    pub name: String,
    pub children: ChildNames,
    pub version: Version,
    /// What to record: the earlier record, with what the spec may add.
    pub record: Record,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    /// Another release wrote its workloads, and they stay as they are until its turn.
    pub is_frozen: bool,
    /// A Backup is unfinished, and so needs etcd also in its sleep.
    pub is_being_saved: bool,
    /// Of its own Etcd, while the spec names a shared one.
    pub former_etcd: Option<EtcdSettings>,
    network: Network,
    expose: Expose,
    pods: Pods<'a>,
}

impl<'a> Plan<'a> {
    pub fn new(resource: &'a ControlPlane, earlier: Option<&Record>, settings: &'a Settings) -> Result<Self, Problem> {
        let (name, spec) = (resource.name_any(), &resource.spec);
        names::check_service_name(&name, Limit::ControlPlane)?;
        let version = Version::parse(&spec.version)?;
        if !version.since(30) {
            return Err(Problem::invalid("spec.version", "must be 1.30 or later; the component kinds run older ones"));
        }
        let network = Network::new(&spec.network.clone().unwrap_or_default(), earlier)?;
        let record = Record::new(resource, &network, earlier)?;
        let expose = spec.expose.clone().unwrap_or_default();
        let mut plan = Self {
            resource,
            spec,
            settings,
            children: ChildNames::of(&name),
            name,
            version,
            record,
            ignored: Vec::new(),
            is_frozen: false,
            is_being_saved: false,
            former_etcd: None,
            network,
            expose,
            pods: Pods::new(spec, settings, None),
        };
        plan.check_exposure()?;
        plan.check_keys()?;
        plan.check_shared_store()?;
        plan.ignored = plan.check_children()?;
        plan.ignored.extend(plan.pods.images.check(&plan.version, &settings.helper_image)?);
        plan.check_import()?;
        plan.ignored.extend(plan.check_addons()?);
        plan.check_backups()?;
        plan.check_sleep()?;
        Ok(plan)
    }

    /// `overruled` is what [`Platform::apply`] gave with the resource.
    pub fn stand_on(&mut self, platform: &Platform, overruled: Vec<String>) {
        self.pods = Pods::new(self.spec, self.settings, Some(&platform.helper_image));
        self.record.inherited = platform.inherited();
        let of_class = platform.removable_flags().map(|(part, name)| relocate(&flags::unmatched_removal(&name), part));
        let of_class: Vec<String> = of_class.collect();
        self.ignored.retain(|note| !of_class.contains(note));
        self.ignored.splice(..0, overruled);
    }

    /// Changes with all that its workloads follow from, but for the operator's release.
    pub fn basis(&self, endpoint: &Endpoint, versions: [&Version; 2], store_mark: Option<&String>) -> String {
        let record = &self.record;
        let sleep = self.sleep_stage().map(|stage| json!([stage, self.is_being_saved]));
        let stage = record.operation.as_ref().map(|operation| json!(operation.stage)).or(sleep);
        let keys = (record.has_encryption(), &record.trust.addons_mark);
        let mut spec = json!(self.spec);
        spec["home"] = json!(record.home.shared());
        for field in
            ["backup", "className", "controlPlaneEndpoint", "import", "recoveryPolicy", "rotation", "sleep", "suspend"]
        {
            spec[field].take();
        }
        let all = json!([spec, endpoint.url(), endpoint.exposed, versions.map(|it| &it.tag), store_mark, stage, keys]);
        short_hash(without_nulls(all).to_string(), 8)
    }

    /// The name of one of its Secrets.
    pub fn secret(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.record.cluster_name)
    }

    pub fn deletion_policy(&self) -> DeletionPolicy {
        self.spec.deletion_policy.unwrap_or_default()
    }

    pub fn namespace(&self) -> String {
        self.resource.namespace().unwrap_or("default".into())
    }

    pub fn own_metadata(&self) -> &ObjectMeta {
        &self.resource.metadata
    }

    /// None of the resource's own labels, which may tell a GitOps tool that it owns the object.
    fn metadata(&self, name: &str) -> ObjectMeta {
        let mut labels = pod::app_labels(&names::app_label("ControlPlane", &self.name));
        labels.insert(CONTROL_PLANE_LABEL.into(), self.name.clone());
        let namespace = self.resource.namespace();
        ObjectMeta { name: Some(name.into()), namespace, labels: Some(labels), ..Default::default() }
    }
}
