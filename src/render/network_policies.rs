//! Renders the NetworkPolicies for the pods that the operator creates.

use k8s_openapi::{
    api::networking::v1::{
        NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort,
        NetworkPolicySpec,
    },
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
        util::intstr::IntOrString,
    },
};
use kube::{ResourceExt, core::ObjectMeta};
use serde::Deserialize;

use super::{
    control_plane::ChildNames,
    etcd::{CLIENT_PORT, METRICS_PORT, PEER_PORT},
    pod,
};
use crate::{
    api::{
        matryoshka::Etcd,
        names::{self, APP_LABEL, CONTROL_PLANE_LABEL},
    },
    lifecycle::StoreName,
};

/// Marks the pod that takes a backup, and holds the name of the Etcd.
pub const SAVES_LABEL: &str = "matryoshka.onmetal.de/saves";

/// Marks an Etcd whose API servers run on the host's network, where no selector of pods matches them.
pub const HOST_NETWORK_ANNOTATION: &str = "matryoshka.onmetal.de/host-network-clients";

const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

/// The rules that the platform administrator configures.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    /// Selects the operator's own pods, which may reach every Etcd.
    operator: NetworkPolicyPeer,
    /// The destinations that pods may reach in addition to the pods of their own namespace. Without it, there is only
    /// the policy of each control plane's own Etcd, whose clients are all known.
    egress: Option<Vec<NetworkPolicyEgressRule>>,
}

fn metadata(name: &str, app: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), labels: Some(pod::app_labels(app)), ..Default::default() }
}

fn label_equals(key: &str, value: &str) -> LabelSelector {
    LabelSelector { match_labels: Some([(key.into(), value.into())].into()), match_expressions: None }
}

fn label_expression(key: &str, operator: &str, values: Option<Vec<String>>) -> LabelSelector {
    let requirement = LabelSelectorRequirement { key: key.into(), operator: operator.into(), values };
    LabelSelector { match_labels: None, match_expressions: Some(vec![requirement]) }
}

fn managed_pods() -> LabelSelector {
    label_expression(APP_LABEL, "Exists", None)
}

/// Without `namespaces`, the peer is in the policy's own namespace.
fn peer(namespaces: Option<LabelSelector>, pods: LabelSelector) -> NetworkPolicyPeer {
    NetworkPolicyPeer { namespace_selector: namespaces, pod_selector: Some(pods), ip_block: None }
}

fn tcp(port: u16) -> Vec<NetworkPolicyPort> {
    vec![NetworkPolicyPort { port: Some(IntOrString::Int(port.into())), protocol: Some("TCP".into()), end_port: None }]
}

fn egress_policy(metadata: ObjectMeta, rules: Vec<NetworkPolicyEgressRule>) -> NetworkPolicy {
    let pod_selector = Some(managed_pods());
    let policy_types = Some(vec!["Egress".into()]);
    let spec = NetworkPolicySpec { pod_selector, policy_types, egress: Some(rules), ingress: None };
    NetworkPolicy { metadata, spec: Some(spec) }
}

/// Lets a control plane's API servers and jobs reach the shared etcd that holds its data.
pub fn egress_to(store: &StoreName, control_plane: &str) -> NetworkPolicy {
    let members = pod::app_selector(&names::app_label("Etcd", &store.name));
    let members = peer(Some(label_equals(NAMESPACE_LABEL, &store.namespace)), members);
    let metadata = metadata(&store.object_name(control_plane), &names::app_label("ControlPlane", control_plane));
    egress_policy(metadata, vec![NetworkPolicyEgressRule { to: Some(vec![members]), ports: Some(tcp(CLIENT_PORT)) }])
}

impl Rules {
    /// One policy covers all of the operator's pods in a namespace, so that no kind of resource can bypass it.
    pub fn egress(&self) -> Option<NetworkPolicy> {
        let local = NetworkPolicyEgressRule { to: Some(vec![peer(None, LabelSelector::default())]), ports: None };
        let rules = [local].into_iter().chain(self.egress.clone()?).collect();
        Some(egress_policy(metadata("matryoshka-egress", "egress"), rules))
    }

    pub fn limits_egress(&self) -> bool {
        self.egress.is_some()
    }

    /// Limits who may connect to an Etcd. The clients of a standalone Etcd are unknown, so its policy admits the whole
    /// namespace.
    pub fn etcd(&self, etcd: &Etcd) -> Option<NetworkPolicy> {
        let (name, shared_with) = (etcd.name_any(), &etcd.spec.shared_with);
        let app = names::app_label("Etcd", &name);
        let of_app = |app: &str| peer(None, pod::app_selector(app));
        let mut clients = match etcd.labels().get(CONTROL_PLANE_LABEL) {
            Some(owner) => {
                vec![of_app(&ChildNames::of(owner).api_server_app()), peer(None, label_equals(SAVES_LABEL, &name))]
            }
            None if !self.limits_egress() => return None,
            None => vec![peer(None, LabelSelector::default())],
        };
        clients.push(self.operator.clone());
        if !shared_with.is_empty() {
            // A selector can't express a wildcard, so a wildcard admits every namespace.
            let is_exact = !shared_with.iter().any(|pattern| pattern.ends_with('*'));
            let listed = is_exact.then(|| label_expression(NAMESPACE_LABEL, "In", Some(shared_with.clone())));
            clients.push(peer(Some(listed.unwrap_or_default()), managed_pods()));
        }
        let rule = |from, port| NetworkPolicyIngressRule { from, ports: Some(tcp(port)) };
        let clients = Some(clients).filter(|_| !etcd.annotations().contains_key(HOST_NETWORK_ANNOTATION));
        let mut ingress = vec![rule(clients, CLIENT_PORT), rule(Some(vec![of_app(&app)]), PEER_PORT)];
        ingress.extend((!self.limits_egress()).then(|| rule(None, METRICS_PORT)));
        let pod_selector = Some(pod::app_selector(&app));
        let policy_types = Some(vec!["Ingress".into()]);
        let spec = NetworkPolicySpec { pod_selector, policy_types, ingress: Some(ingress), egress: None };
        Some(NetworkPolicy { metadata: metadata(&name, &app), spec: Some(spec) })
    }
}
