//! Decides who owns a hostname on the shared gateway. The operator and the gateway both use these rules.
//!
//! `<name>.<namespace>.<domain>` always belongs to the ControlPlane that it names. Any other hostname belongs to the
//! first ControlPlane to claim it, if its class lists the domain. The claim is a ConfigMap in the gateway's namespace, where no tenant can write.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ObjectMeta;

use crate::{
    api::names::{self, Limit},
    net::gateway::Holder,
};

/// Marks the Services and claims that the gateway watches, and the Leases in which it records their activity.
pub const LABEL: &str = "matryoshka.onmetal.de/gateway";
/// Lists the hostnames that a Service asks for, separated by commas.
pub const HOSTS_ANNOTATION: &str = "matryoshka.onmetal.de/hosts";

/// Returns the name of the Lease that the gateway renews while a control plane is in use. The result is valid and
/// unambiguous, because neither the namespace nor the name has a dot or more than 63 characters.
pub fn activity_lease_name((namespace, name): &Holder) -> String {
    format!("use.{namespace}.{name}")
}

pub fn activity_lease_holder(lease: &str) -> Option<Holder> {
    lease.strip_prefix("use.")?.split_once('.').map(|(namespace, name)| (namespace.into(), name.into()))
}

#[derive(Clone, Debug, Default)]
pub struct Gateway {
    pub domain: String,
    /// The port that clients connect to.
    pub port: u16,
    pub namespace: String,
    pub service: String,
}

#[derive(Debug, PartialEq)]
pub enum HostnameOwner {
    NamedInHostname(Holder),
    FirstClaimant,
}

pub fn hostname_owner(host: &str, domain: &str) -> HostnameOwner {
    let labels = host.strip_suffix(domain).and_then(|start| start.strip_suffix('.'));
    match labels.and_then(|labels| labels.rsplit_once('.')) {
        Some((name, namespace)) => HostnameOwner::NamedInHostname((namespace.into(), name.into())),
        None => HostnameOwner::FirstClaimant,
    }
}

pub fn is_in_any_domain(host: &str, domains: &[String]) -> bool {
    domains.iter().filter_map(|domain| host.strip_suffix(domain)).any(|start| start.is_empty() || start.ends_with('.'))
}

pub fn claim_name(host: &str) -> String {
    names::fit(&format!("host.{host}"), Limit::Deployment)
}

/// Renders the claim on a hostname. Later releases read it from the cluster, so never rename one of its keys.
pub fn claim(host: &str, (namespace, name): &Holder) -> ConfigMap {
    let labels = Some([(LABEL.into(), "true".into())].into());
    let data = [("host", host), ("namespace", namespace), ("name", name)];
    ConfigMap {
        metadata: ObjectMeta { name: Some(claim_name(host)), labels, ..Default::default() },
        data: Some(data.map(|(key, value)| (key.into(), value.into())).into()),
        ..Default::default()
    }
}

pub fn holder(claim: &ConfigMap) -> Holder {
    let value = |key| claim.data.as_ref().and_then(|data| data.get(key)).cloned().unwrap_or_default();
    (value("namespace"), value("name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_covers_itself_and_its_subdomains() {
        let hosts = ["a.test", "api.a.test", "b.c.a.test", "ba.test", "a.test.b", "test"];
        assert_eq!(
            hosts.map(|host| is_in_any_domain(host, &["a.test".into()])),
            [true, true, true, false, false, false]
        );
    }

    #[test]
    fn only_two_labels_under_the_domain_name_a_holder() {
        assert_eq!(
            hostname_owner("a.team.gw.test", "gw.test"),
            HostnameOwner::NamedInHostname(("team".into(), "a".into()))
        );
        // No ControlPlane has a dot in its name, so nobody owns this hostname.
        assert_eq!(
            hostname_owner("b.a.team.gw.test", "gw.test"),
            HostnameOwner::NamedInHostname(("team".into(), "b.a".into()))
        );
        for host in ["a.gw.test", "gw.test", "a.team.xgw.test", "a.team.other.test", ""] {
            assert_eq!(hostname_owner(host, "gw.test"), HostnameOwner::FirstClaimant, "{host}");
        }
    }
}
