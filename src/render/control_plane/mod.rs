//! Renders a ControlPlane into its child resources in the host cluster, and into the objects that the tenant's cluster
//! needs. The tenant is the cluster that the control plane serves. Each submodule adds methods to [`Plan`].

mod addons;
mod agent;
mod audit;
mod backups;
mod certificates;
mod children;
mod class_check;
mod consumers;
mod datastore;
mod encryption;
mod endpoint;
mod expiry;
pub mod import;
mod joining;
mod kubeconfig_readers;
mod logins;
mod network;
mod pods;
mod record;
pub mod rotation;
#[cfg(test)]
mod rotation_tests;
mod routes;
pub mod shared_store;
mod sites;
mod sleep;
#[cfg(test)]
mod tests;
mod tuning;
#[cfg(test)]
mod tuning_tests;
mod webhooks;

use std::collections::BTreeMap;

pub use addons::TenantObject;
pub(super) use addons::{SYSTEM, account, workload};
pub use audit::relocate_audit;
pub use backups::{origin_backup, own_connection, shared_connection};
pub use certificates::SECRET_TYPE;
pub(super) use children::kubeconfig;
pub use children::{ComponentPods, relocate, relocate_problem};
pub use class_check::check_class;
pub use consumers::Consumer;
pub use endpoint::{Endpoint, ServiceAddresses};
pub(super) use joining::grant;
pub use joining::{BOOTSTRAPPERS, admin_binding, kubernetes_endpoints};
use kube::{ResourceExt, core::ObjectMeta};
use network::Network;
pub use pods::Pods;
pub use record::restored_record;
pub use routes::{check_route_status, openshift_routes};
use serde_json::{Value, json};
pub use sites::SITES_LEASE;

use super::{Settings, flags, pod};
use crate::{
    api::{
        matryoshka::{
            ControlPlane, ControlPlaneSpec, DeletionPolicy, EtcdConnection, EtcdSettings, Expose, PlatformSnapshot,
            RecoveryPolicy,
        },
        names::{self, CONTROL_PLANE_LABEL, Limit},
        problem::Problem,
        version::Version,
    },
    lifecycle::{Desired, Record, Workloads},
    util::{encoding::without_nulls, hash::short_hash},
};

/// The version of [`Plan::template_hash`]. Raise it when the hash's inputs change, because hashes of different versions
/// aren't compared.
pub const TEMPLATE_HASH_PREFIX: &str = "1:";
/// The fields of the spec that reach a child resource. An unset field adds nothing to the hash, so listing a new field
/// changes no existing hash.
const TEMPLATE_FIELDS: &str = "version clusterName replicas imageRegistry images pods resources deletionPolicy network expose \
    tunnel etcd pki serviceAccountIssuers authentication audit apiServer controllerManager scheduler addons";

pub const CLUSTER_NAME_LABEL: &str = "cluster.x-k8s.io/cluster-name";

/// The names of the objects that a ControlPlane owns, apart from its Secrets.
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

    pub fn api_server_app(&self) -> String {
        names::app_label("KubeAPIServer", &self.api_server)
    }

    /// Returns the name and the app label of the API server, the controller manager and the scheduler.
    pub fn components(&self) -> [(&str, String); 3] {
        [
            ("KubeAPIServer", &self.api_server),
            ("KubeControllerManager", &self.controller_manager),
            ("KubeScheduler", &self.scheduler),
        ]
        .map(|(kind, name)| (name.as_str(), names::app_label(kind, name)))
    }
}

/// A spec that has been validated, by itself and against the record, which is the control plane's saved state.
/// Everything is rendered from a plan.
pub struct Plan<'a> {
    pub resource: &'a ControlPlane,
    spec: &'a ControlPlaneSpec,
    settings: &'a Settings,
    pub name: String,
    pub children: ChildNames,
    pub version: Version,
    pub record: Record,
    pub workloads: Workloads,
    /// Fields that were accepted but have no effect, each with the reason.
    pub ignored: Vec<String>,
    /// Whether the pod templates stay as another release of the operator rendered them, because this control plane
    /// hasn't been updated yet.
    pub keeps_template: bool,
    /// The settings of the control plane's own Etcd, while the spec names a shared one and the data hasn't moved yet.
    pub former_etcd: Option<EtcdSettings>,
    /// The external etcd that still holds the data, after the spec has stopped naming it.
    former_external: Option<EtcdConnection>,
    network: Network,
    expose: Expose,
    pods: Pods<'a>,
}

impl<'a> Plan<'a> {
    pub fn new(
        resource: &'a ControlPlane,
        stored_record: Option<&Record>,
        settings: &'a Settings,
    ) -> Result<Self, Problem> {
        let (name, spec) = (resource.name_any(), &resource.spec);
        names::check_service_name(&name, Limit::ControlPlane)?;
        let version = Version::parse(&spec.version)?;
        if !version.since(30) {
            return Err(Problem::invalid(
                "spec.version",
                "must be 1.30 or later, so raise it. Only the kind KubeAPIServer runs older versions",
            ));
        }
        let network = Network::new(&spec.network.clone().unwrap_or_default(), stored_record)?;
        let record = record::record_for(resource, &network, stored_record)?;
        let expose = spec.expose.clone().unwrap_or_default();
        let mut plan = Self {
            resource,
            spec,
            settings,
            children: ChildNames::of(&name),
            name,
            workloads: Workloads::running(&version),
            version,
            record,
            ignored: Vec::new(),
            keeps_template: false,
            former_etcd: None,
            former_external: None,
            network,
            expose,
            pods: Pods::new(spec, settings, None),
        };
        plan.check_exposure()?;
        plan.check_keys()?;
        plan.check_shared_store()?;
        plan.check_leaving_external()?;
        plan.ignored = plan.check_children()?;
        plan.ignored.extend(plan.pods.images.check(&plan.version, &settings.helper_image)?);
        plan.check_import()?;
        plan.ignored.extend(plan.check_addons()?);
        plan.check_backups()?;
        plan.check_sleep()?;
        Ok(plan)
    }

    /// Adds what comes from the class and the operator. `overruled` lists the fields that the class's locks have replaced.
    pub fn use_platform(&mut self, platform: &PlatformSnapshot, overruled: Vec<String>) {
        self.pods = Pods::new(self.spec, self.settings, Some(&platform.helper_image));
        self.record.inherited = platform.inherited();
        // A removeArgs entry that removed one of the class's flags has had an effect, so its note is dropped.
        let class_notes =
            platform.removable_flags().map(|(part, name)| relocate(&flags::unmatched_removal(&name), part));
        let class_notes: Vec<String> = class_notes.collect();
        self.ignored.retain(|note| !class_notes.contains(note));
        self.ignored.splice(..0, overruled);
    }

    /// Returns a hash of all that the pod templates depend on, apart from the operator's release. `spec` is the stored JSON
    /// with the class's values, so that a field which a later release adds to the Rust type can't change the hash.
    pub fn template_hash(&self, spec: &Value, endpoint: &Endpoint, etcd_reset: Option<&String>) -> String {
        let (record, workloads) = (&self.record, &self.workloads);
        let fields: BTreeMap<&str, &Value> = TEMPLATE_FIELDS.split(' ').map(|field| (field, &spec[field])).collect();
        let datastores = [&record.datastore].into_iter().chain(record.move_target());
        let inputs = json!([
            fields,
            Vec::from_iter(datastores),
            [endpoint.url(), endpoint.exposed.map(|address| address.to_string()).unwrap_or_default()],
            [&workloads.api_server_version.tag, &workloads.controller_version.tag],
            etcd_reset,
            // The file's name stands in for the boolean only during a rotation, so that stored hashes stay valid.
            self.encryption_file().map_or(json!(record.has_encryption()), Value::from),
            record.trust.addons_mark,
        ]);
        format!("{TEMPLATE_HASH_PREFIX}{}", short_hash(without_nulls(inputs).to_string(), 8))
    }

    /// Returns what the state machine needs to know of the spec.
    pub fn desired(&self) -> Result<Desired, Problem> {
        Ok(Desired {
            generation: self.resource.metadata.generation,
            uid: format!("{:.4}", self.resource.uid().unwrap_or_default()),
            version: self.version.clone(),
            datastore: self.wanted_datastore(),
            is_ephemeral: record::wants_ephemeral(self.resource),
            encryption: encryption::wanted_encryption(self.resource),
            has_encryption_flag: self.has_encryption_flag(),
            has_import: self.spec.import.is_some(),
            recovers_automatically: self.spec.recovery_policy == Some(RecoveryPolicy::Automatic),
            backs_up_before_upgrade: self.backup_policy()?.before_upgrade,
            token_overlap: self.token_overlap()?,
            idle_after: self.idle_after(),
        })
    }

    /// Returns the name of one of the control plane's Secrets.
    pub fn secret(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.record.cluster.name)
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

    /// Returns the metadata of a child. The ControlPlane's own labels aren't copied, because they may tell a GitOps
    /// tool that it owns the child.
    pub fn metadata(&self, name: &str) -> ObjectMeta {
        let mut labels = pod::app_labels(&names::app_label("ControlPlane", &self.name));
        labels.insert(CONTROL_PLANE_LABEL.into(), self.name.clone());
        let namespace = self.resource.namespace();
        ObjectMeta { name: Some(name.into()), namespace, labels: Some(labels), ..Default::default() }
    }
}
