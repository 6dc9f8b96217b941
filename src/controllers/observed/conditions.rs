//! Reads the conditions of another of the operator's resources.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::DynamicObject;

use crate::api::problem::{Problem, Reason};

/// The conditions that were set for the object's current generation.
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn of(object: &DynamicObject) -> Self {
        let mut conditions: Vec<Condition> =
            serde_json::from_value(object.data["status"]["conditions"].clone()).unwrap_or_default();
        conditions.retain(|condition| condition.observed_generation == object.metadata.generation);
        Self(conditions)
    }

    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    pub fn outcome(&self, type_: &str) -> Result<String, Problem> {
        match self.get(type_) {
            Some(condition) if condition.status == "True" => Ok(condition.message.clone()),
            Some(condition) => Err(problem(condition)),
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
