//! What the shared gateway does with a tenant's connections, which depends on whether the tenant is awake or asleep.
//! The operator sets the mode in an annotation on the tenant's Service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

const ANNOTATION: &str = "matryoshka.onmetal.de/gateway-mode";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum GatewayMode {
    #[default]
    Forward,
    /// The gateway forwards connections, and reports activity at this interval in seconds.
    ForwardAndReport(u64),
    /// The gateway holds connections, and reports activity at once so that the tenant wakes.
    HoldAndWake,
    /// The gateway holds connections while the tenant starts.
    Hold,
    /// The gateway refuses connections, because the tenant is asleep and must be woken by hand.
    Refuse,
}

impl GatewayMode {
    /// Returns the key and the value of the Service's annotation. Forwarding needs none.
    pub fn annotation(self) -> Option<(String, String)> {
        (self != Self::Forward).then(|| (ANNOTATION.into(), json!(self).to_string()))
    }

    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        annotations.get(ANNOTATION).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}
