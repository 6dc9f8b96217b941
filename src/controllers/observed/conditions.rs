//! Reads the conditions of another of the operator's resources.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::DynamicObject;

use crate::api::problem::{Problem, Reason};

/// The conditions that were set for the object's current generation.
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn of(object: &DynamicObject) -> Self {
        let mut all: Vec<Condition> =
            serde_json::from_value(object.data["status"]["conditions"].clone()).unwrap_or_default();
        all.retain(|each| each.observed_generation == object.metadata.generation);
        Self(all)
    }

    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|each| each.type_ == type_)
    }

    pub fn outcome(&self, type_: &str) -> Result<String, Problem> {
        match self.get(type_) {
            Some(found) if found.status == "True" => Ok(found.message.clone()),
            Some(found) => Err(problem(found)),
            None => Err(Problem::new(Reason::RollingOut, "waiting for its controller")),
        }
    }

    /// Returns what remains to be done, even if the object is ready.
    pub fn unfinished(&self) -> Option<Problem> {
        self.get("Stalled").or(self.get("Reconciling")).map(problem).or(self.outcome("Ready").err())
    }
}

fn problem(condition: &Condition) -> Problem {
    let reason = serde_json::from_value(condition.reason.as_str().into()).unwrap_or(Reason::RollingOut);
    Problem::new(reason, &condition.message)
}
