//! A ControlPlane as a client reads it. Fields that a newer release has added are kept, and don't fail the read.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};

use crate::{
    api::{
        matryoshka::{ControlPlaneStatus, PARTS},
        problem::Reason,
    },
    render::class,
};

pub struct ControlPlaneView {
    pub object: DynamicObject,
    pub status: ControlPlaneStatus,
}

impl ControlPlaneView {
    pub fn new(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        Self { status: serde_json::from_value(object.data["status"].clone()).unwrap_or_default(), object }
    }

    pub fn name(&self) -> String {
        self.object.name_any()
    }

    /// Returns the spec with the class's defaults and locks applied.
    pub fn spec(&self) -> Value {
        class::effective_spec_of(&self.object.data)
    }

    pub fn to_value(&self) -> Value {
        json!(self.object)
    }

    /// Whether the status describes the current generation of the spec.
    pub fn is_observed(&self) -> bool {
        self.status.observed_generation == self.object.metadata.generation
    }

    /// Returns why the spec is refused, if there is no earlier valid spec that an operation could run with.
    pub fn blocking_spec_error(&self) -> Option<&str> {
        let is_refusal = |ready: &&Condition| ["InvalidSpec", "NotOwned"].contains(&ready.reason.as_str());
        if !self.is_observed() || self.status.details.specs.is_some() {
            return None;
        }
        self.status.ready().filter(is_refusal).map(|ready| ready.message.as_str())
    }

    /// Whether the control plane is ready, or would be if its current spec were valid.
    pub fn is_available(&self) -> bool {
        self.is("Ready")
            || (self.is("Available") && self.status.ready().is_some_and(|ready| ready.reason == "InvalidSpec"))
    }

    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// Whether the condition of this type is `True`.
    pub fn is(&self, type_: &str) -> bool {
        self.condition(type_).is_some_and(|condition| condition.status == "True")
    }

    /// Returns the display name and the condition of each part that the status reports, such as etcd or the scheduler.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &Condition)> {
        PARTS.into_iter().filter_map(|(type_, name)| Some((name, self.condition(type_)?)))
    }

    /// Returns the warning conditions that the control plane has.
    pub fn notices(&self) -> impl Iterator<Item = &Condition> {
        ["StoreNearlyFull", "MembersShareNode", "AuthorityExpiring", "Suspended", "FieldsIgnored"]
            .into_iter()
            .filter_map(|type_| self.condition(type_))
    }

    /// Returns the state as one word, for tables.
    pub fn state(&self) -> &str {
        match self.condition("UpToDate") {
            _ if self.object.metadata.deletion_timestamp.is_some() => "Deleting",
            _ if self.is("Suspended") => "Suspended",
            Some(condition) if self.is_observed() => &condition.reason,
            _ => "Pending",
        }
    }
}

/// Whether a condition's reason describes normal progress or waiting, and not a fault.
pub fn is_routine(reason: &str) -> bool {
    serde_json::from_value(reason.into()).is_ok_and(Reason::is_routine)
}

/// Whether a condition's reason says only that a server or a node didn't answer.
pub fn is_outage(reason: &str) -> bool {
    serde_json::from_value(reason.into()).is_ok_and(Reason::is_outage)
}
