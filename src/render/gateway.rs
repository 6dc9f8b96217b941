//! Whose a hostname on the shared gateway is. The operator and the gateway both decide by this.
//!
//! `<name>.<namespace>.<domain>` belongs to that ControlPlane by its very form. Any other belongs to the first who asks,
//! as noted in a ConfigMap in the gateway's namespace, where no tenant can write.

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::typed;
use crate::{
    api::names::{self, Limit},
    net::gateway::Holder,
};

/// On the Services and the claims that the gateway watches, and on the Leases in which it notes their use.
pub const LABEL: &str = "matryoshka.onmetal.de/gateway";
/// On a Service: the hostnames that it wants, separated by commas.
pub const HOSTS_ANNOTATION: &str = "matryoshka.onmetal.de/hosts";

/// Of the Lease in the gateway's namespace. Neither part has a dot, or over 63 characters.
pub fn use_name((namespace, name): &Holder) -> String {
    format!("use.{namespace}.{name}")
}

pub fn user(lease: &str) -> Option<Holder> {
    lease.strip_prefix("use.")?.split_once('.').map(|(namespace, name)| (namespace.into(), name.into()))
}

#[derive(Clone, Debug, Default)]
pub struct Gateway {
    pub domain: String,
    /// The one that clients dial.
    pub port: u16,
    pub namespace: String,
    pub service: String,
}

#[derive(Debug, PartialEq)]
pub enum Title {
    ByForm(Holder),
    ByClaim,
}

pub fn title(host: &str, domain: &str) -> Title {
    let labels = host.strip_suffix(domain).and_then(|start| start.strip_suffix('.'));
    match labels.and_then(|labels| labels.rsplit_once('.')) {
        Some((name, namespace)) => Title::ByForm((namespace.into(), name.into())),
        None => Title::ByClaim,
    }
}

pub fn claim_name(host: &str) -> String {
    names::fit(&format!("host.{host}"), Limit::Deployment)
}

/// Stored: never rename a key.
pub fn claim(host: &str, (namespace, name): &Holder) -> ConfigMap {
    typed(json!({
        "metadata": {"name": claim_name(host), "labels": {LABEL: "true"}},
        "data": {"host": host, "namespace": namespace, "name": name},
    }))
}

pub fn holder(claim: &ConfigMap) -> Holder {
    let value = |key| claim.data.as_ref().and_then(|data| data.get(key)).cloned().unwrap_or_default();
    (value("namespace"), value("name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_labels_under_the_domain_name_a_holder() {
        assert_eq!(title("a.team.gw.test", "gw.test"), Title::ByForm(("team".into(), "a".into())));
        // No ControlPlane has a dot in its name, so this one is nobody's.
        assert_eq!(title("b.a.team.gw.test", "gw.test"), Title::ByForm(("team".into(), "b.a".into())));
        for host in ["a.gw.test", "gw.test", "a.team.xgw.test", "a.team.other.test", ""] {
            assert_eq!(title(host, "gw.test"), Title::ByClaim, "{host}");
        }
    }
}
