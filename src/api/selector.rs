//! Label selectors that the operator evaluates itself.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LabelSelector {
    match_labels: Option<BTreeMap<String, String>>,
    #[schemars(length(max = 64))]
    match_expressions: Option<Vec<Expression>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "message": "In and NotIn need values, and the others take none",
}]))]
pub struct Expression {
    #[schemars(length(max = 317), pattern("^([-a-z0-9.]+/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$"))]
    pub key: String,
    /// One of `In`, `NotIn`, `Exists` and `DoesNotExist`.
    // This is a string, so that an object that was stored under a looser schema still decodes.
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist"]))]
    pub operator: String,
    pub values: Option<Vec<String>>,
}

impl Expression {
    pub fn equals(key: &str, value: &str) -> Self {
        Self { key: key.into(), operator: "In".into(), values: Some(vec![value.into()]) }
    }

    /// `value` is the object's label with this expression's key, or None if the object has no such label.
    pub fn holds_for(&self, value: Option<&String>) -> bool {
        let is_listed = || value.is_some_and(|value| self.values.iter().flatten().any(|listed| listed == value));
        match self.operator.as_str() {
            "In" => is_listed(),
            "NotIn" => !is_listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            _ => false,
        }
    }
}

impl LabelSelector {
    /// An empty selector matches everything.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().flatten().all(|test| test.holds_for(labels.get(&test.key)))
    }
}
