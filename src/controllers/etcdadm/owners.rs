//! Finds the cluster and the member that an EtcdadmConfig belongs to, with or without Cluster API.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use super::waiting;
use crate::{
    api::{
        etcdadm::EtcdadmConfig,
        names::{self, Limit},
        problem::Reason,
    },
    render::control_plane::CLUSTER_NAME_LABEL,
    runtime::{ReconcileContext, ReconcileResult},
};

const GROUP: &str = "cluster.x-k8s.io";

pub struct Owners {
    pub cluster: String,
    /// An owner reference to Cluster API's Cluster.
    pub reference: Option<OwnerReference>,
    /// The etcd member's name: that of the owning Machine, or else that of the EtcdadmConfig.
    pub member: String,
    pub is_paused: bool,
    /// Whether the Cluster reports that etcd has been initialized.
    pub is_initialized: bool,
    /// The owning Machine's address, if it has one yet.
    pub address: Option<String>,
    pub has_machine: bool,
    /// Cluster API's Machine kind, if the host cluster serves it.
    pub machines: Option<ApiResource>,
}

fn resource(version: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, version, kind))
}

impl Owners {
    pub async fn find(config: &EtcdadmConfig, ctx: &ReconcileContext) -> ReconcileResult<Self> {
        let machines =
            ctx.first_served(["v1beta2", "v1beta1"].map(|version| resource(version, "Machine")).into()).await?;
        let is_machine = |version: &str, kind: &str| kind == "Machine" && version.split('/').next() == Some(GROUP);
        let owner = config.owner_references().iter().find(|owner| is_machine(&owner.api_version, &owner.kind));
        let read = async |kind: &str, name: Option<&String>| {
            let Some((machines, name)) = machines.as_ref().zip(name) else { return Ok(None) };
            names::check_object_name(format!("the name of the owning {kind}"), name)?;
            ctx.read::<DynamicObject>(&resource(&machines.version, kind), name).await
        };
        let machine = read("Machine", owner.map(|owner| &owner.name)).await?;
        let machine_cluster_name =
            machine.as_ref().and_then(|machine| machine.data["spec"]["clusterName"].as_str().map(String::from));
        let name = machine_cluster_name.or(config.labels().get(CLUSTER_NAME_LABEL).cloned());
        let cluster = read("Cluster", name.as_ref()).await?;
        // The data is rendered only once, so wait until the owning Machine provides the names. No Machine is expected
        // if the EtcdadmConfig has none as its owner, and its label names a Cluster that doesn't exist.
        if machines.is_some() && machine.is_none() && (name.is_none() || cluster.is_some() || owner.is_some()) {
            let advice = format!(
                "To use it without Cluster API, set the label {CLUSTER_NAME_LABEL} to a name that no Cluster has"
            );
            let message = format!("waiting for a Machine to own this EtcdadmConfig. {advice}");
            return Err(waiting(Reason::WaitingForOwner, message));
        }
        let name = name.unwrap_or(names::fit(&config.name_any(), Limit::Label));
        names::check_object_name(format!("metadata.labels.{CLUSTER_NAME_LABEL}"), &name)?;

        let reference = cluster
            .as_ref()
            .zip(machines.as_ref())
            .and_then(|(cluster, machines)| cluster.owner_ref(&resource(&machines.version, "Cluster")));
        let cluster = cluster.map(|cluster| cluster.data).unwrap_or_default();
        let status = machine.as_ref().map(|machine| &machine.data["status"]);
        let mut conditions = cluster["status"]["conditions"].as_array().into_iter().flatten();
        let address = |type_| {
            status?["addresses"].as_array()?.iter().find(|entry| entry["type"] == type_)?["address"]
                .as_str()
                .map(String::from)
        };
        Ok(Self {
            cluster: name,
            reference,
            member: machine.as_ref().map_or(config.name_any(), ResourceExt::name_any),
            is_paused: cluster["spec"]["paused"] == true,
            is_initialized: conditions
                .any(|condition| condition["type"] == "ManagedEtcdInitialized" && condition["status"] == "True"),
            address: address("InternalIP").or(address("ExternalIP")),
            has_machine: machine.is_some(),
            machines,
        })
    }
}
