//! The NetworkPolicies around the pods that we make.

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyPeer};
use kube::{ResourceExt, core::ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    control_plane::{ChildNames, shared_store::StoreName},
    etcd::{CLIENT_PORT, PEER_PORT},
    pod, typed,
};
use crate::api::{
    matryoshka::Etcd,
    names::{self, APP_LABEL, CONTROL_PLANE_LABEL},
};

/// On the pod that takes a backup. It holds the name of the Etcd.
pub const SAVES_LABEL: &str = "matryoshka.onmetal.de/saves";

const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

/// What the platform decides.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    operator: NetworkPolicyPeer,
    /// Beside the pods of their own namespace.
    egress: Vec<NetworkPolicyEgressRule>,
}

fn metadata(name: &str, app: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), labels: Some(pod::app_labels(app)), ..Default::default() }
}

fn our_pods() -> Value {
    json!({"matchExpressions": [{"key": APP_LABEL, "operator": "Exists"}]})
}

/// For the API servers and the jobs of a control plane whose data is there.
pub fn egress_to(store: &StoreName, control_plane: &str) -> NetworkPolicy {
    let members = json!({
        "namespaceSelector": {"matchLabels": {NAMESPACE_LABEL: store.namespace}},
        "podSelector": pod::app_selector(&names::app_label("Etcd", &store.name)),
    });
    let rule = json!({"to": [members], "ports": [{"port": CLIENT_PORT, "protocol": "TCP"}]});
    let metadata = metadata(&store.object_name(control_plane), &names::app_label("ControlPlane", control_plane));
    typed(
        json!({"metadata": metadata, "spec": {"podSelector": our_pods(), "policyTypes": ["Egress"], "egress": [rule]}}),
    )
}

impl Rules {
    /// One for all our pods in a namespace, so that no kind, composed by hand or not, is a way around it.
    pub fn egress(&self) -> NetworkPolicy {
        let rules =
            [json!({"to": [{"podSelector": {}}]})].into_iter().chain(self.egress.iter().map(|rule| json!(rule)));
        let spec = json!({
            "podSelector": our_pods(),
            "policyTypes": ["Egress"],
            "egress": rules.collect::<Value>(),
        });
        typed(json!({"metadata": metadata("matryoshka-egress", "egress"), "spec": spec}))
    }

    /// The clients of an Etcd that stands alone are unknown, so it admits its whole namespace.
    pub fn etcd(&self, etcd: &Etcd) -> NetworkPolicy {
        let name = etcd.name_any();
        let app = names::app_label("Etcd", &name);
        let of_app = |app: &str| json!({"podSelector": pod::app_selector(app)});
        let mut clients = match etcd.labels().get(CONTROL_PLANE_LABEL) {
            Some(owner) => vec![
                of_app(&ChildNames::of(owner).components()[0].1),
                json!({"podSelector": {"matchLabels": {SAVES_LABEL: name}}}),
            ],
            None => vec![json!({"podSelector": {}})],
        };
        clients.push(json!(self.operator));
        if !etcd.spec.shared_with.is_empty() {
            // No selector takes a pattern.
            let is_exact = !etcd.spec.shared_with.iter().any(|pattern| pattern.ends_with('*'));
            let named = json!([{"key": NAMESPACE_LABEL, "operator": "In", "values": etcd.spec.shared_with}]);
            clients.push(json!({"namespaceSelector": {"matchExpressions": is_exact.then_some(named)}, "podSelector": our_pods()}));
        }
        let port = |port: u16| json!([{"port": port, "protocol": "TCP"}]);
        let ingress =
            json!([{"from": clients, "ports": port(CLIENT_PORT)}, {"from": [of_app(&app)], "ports": port(PEER_PORT)}]);
        let spec = json!({"podSelector": pod::app_selector(&app), "policyTypes": ["Ingress"], "ingress": ingress});
        typed(json!({"metadata": metadata(&name, &app), "spec": spec}))
    }
}
