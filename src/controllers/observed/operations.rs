//! The cached summary of a ControlPlaneOperation, for the ControlPlane controller.

use k8s_openapi::jiff::Timestamp;
use kube::{ResourceExt, api::DynamicObject, core::ObjectMeta};

use crate::{
    api::{
        matryoshka::{ControlPlaneOperationSpec, OperationPhase},
        names::WRITER_ANNOTATION,
    },
    runtime::{Ownership, Summary},
};

pub struct OperationSummary {
    pub ownership: Ownership,
    pub name: String,
    pub created: Timestamp,
    pub spec: ControlPlaneOperationSpec,
    /// See [`is_mirror`].
    pub is_mirror: bool,
    /// Whether the status already shows how the operation ended.
    pub is_final: bool,
}

/// Whether the operator created the ControlPlaneOperation, only to show work that was requested in another way, such as
/// by a change of the spec. A mirror requests nothing itself.
pub fn is_mirror(metadata: &ObjectMeta) -> bool {
    metadata.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(WRITER_ANNOTATION))
}

impl Summary for OperationSummary {
    fn new(mut object: DynamicObject) -> Self {
        Self {
            ownership: Ownership::new(&object.metadata),
            name: object.name_any(),
            created: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            is_mirror: is_mirror(&object.metadata),
            is_final: serde_json::from_value(object.data["status"]["phase"].clone())
                .is_ok_and(OperationPhase::is_final),
            spec: serde_json::from_value(object.data["spec"].take()).unwrap_or_default(),
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.spec.control_plane)
    }

    fn has_changed_since(&self, earlier: &Self) -> bool {
        (&self.spec, self.is_final) != (&earlier.spec, earlier.is_final)
    }
}
