//! The cached summary of a PersistentVolumeClaim that holds an etcd member's data or backups.

use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimStatus},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
    jiff::Timestamp,
};
use kube::{ResourceExt, api::DynamicObject};

use crate::{api::names::APP_LABEL, render::quantity, runtime::Summary};

pub struct VolumeClaim {
    app: String,
    pub name: String,
    pub uid: String,
    pub created: Timestamp,
    pub is_terminating: bool,
    pub resource_version: Option<String>,
    pub owners: Vec<OwnerReference>,
    /// The claim has or had a volume, or names a snapshot or a volume to get its data from.
    pub may_hold_data: bool,
    pub is_bound: bool,
    /// The claim's volume no longer exists.
    pub is_lost: bool,
    pub class: Option<String>,
    pub requested: u64,
    pub capacity: u64,
}

impl VolumeClaim {
    /// Whether this warning about the claim says that its StorageClass doesn't exist.
    pub fn is_class_missing(&self, warning: &str) -> bool {
        self.class.as_ref().is_some_and(|class| warning.ends_with(&format!("{class:?} not found")))
    }
}

impl Summary for VolumeClaim {
    fn new(object: DynamicObject) -> Self {
        let claim: PersistentVolumeClaim = object.try_parse().unwrap_or_default();
        let spec = claim.spec.clone().unwrap_or_default();
        let status = claim.status.clone().unwrap_or_default();
        let PersistentVolumeClaimStatus { phase, capacity, .. } = status;
        let storage = |amounts: Option<std::collections::BTreeMap<_, _>>| {
            amounts.and_then(|amounts| quantity::bytes(amounts.get("storage")?)).unwrap_or(0)
        };
        Self {
            app: claim.labels().get(APP_LABEL).cloned().unwrap_or_default(),
            name: claim.name_any(),
            uid: claim.uid().unwrap_or_default(),
            created: claim.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            is_terminating: claim.metadata.deletion_timestamp.is_some(),
            resource_version: claim.resource_version(),
            owners: claim.owner_references().to_vec(),
            may_hold_data: spec.volume_name.is_some_and(|name| !name.is_empty())
                || spec.data_source.is_some()
                || spec.data_source_ref.is_some()
                || spec.selector.is_some(),
            is_bound: phase.as_deref() == Some("Bound"),
            is_lost: phase.as_deref() == Some("Lost"),
            class: spec.storage_class_name,
            requested: storage(spec.resources.and_then(|resources| resources.requests)),
            capacity: storage(capacity),
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.app)
    }
}
