//! How clients and workers reach a ControlPlane, and how it reaches its workers.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.type) || self.type != 'NodePort' || has(self.host)",
    "fieldPath": ".host",
    "message": "is required for NodePort: give the name or address by which clients reach the host cluster's nodes",
}, {
    "rule": "!has(self.type) || !(self.type in ['Ingress', 'TLSRoute']) || has(self.host)",
    "fieldPath": ".host",
    "message": "is required for Ingress and TLSRoute: give the DNS name that leads to the proxy",
}]))]
pub struct Expose {
    /// A Service type, or one of three ways to route by hostname. Default: `ClusterIP`.
    #[serde(rename = "type")]
    pub type_: Option<ExposeType>,
    /// The name or IP address that clients dial. Default: `<name>.<namespace>` under the shared gateway's domain, the
    /// load balancer's, `advertiseAddress`, or else `<name>.<namespace>.svc`.
    #[schemars(length(min = 1, max = 253))]
    pub host: Option<String>,
    /// The port that clients dial. Default: the node port, the shared gateway's, 443 for `Ingress` and `TLSRoute`, or
    /// else 6443.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// The IP address by which the tenant's pods reach the API, unless it is routed by hostname. Default: `host`, the
    /// load balancer's or the Service's.
    #[schemars(length(max = 45))]
    pub advertise_address: Option<String>,
    /// More DNS names and IP addresses for the serving certificate.
    #[serde(default, rename = "extraSANs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200), inner(length(min = 1, max = 253)))]
    pub extra_sans: Vec<String>,
    /// Former hostnames to remove from the serving certificate and the routes. `status.formerHosts` lists them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200), inner(length(min = 1, max = 253)))]
    pub drop_hosts: Vec<String>,
    /// Annotations for the Ingress or the TLSRoute, or else for the Service.
    pub annotations: Option<BTreeMap<String, String>>,
    /// Labels for the Service, and for the Ingress or the TLSRoute.
    pub labels: Option<BTreeMap<String, String>>,
    /// The Service's node port. Default: any. A recreated control plane gets its old port if that is free.
    #[schemars(range(min = 1, max = 65535))]
    pub node_port: Option<i32>,
    /// The address to request for the load balancer, if its provider supports `loadBalancerIP`.
    #[serde(rename = "loadBalancerIP")]
    #[schemars(length(max = 45))]
    pub load_balancer_ip: Option<String>,
    /// The class of the load balancer.
    #[schemars(length(min = 1, max = 317))]
    pub load_balancer_class: Option<String>,
    /// The ranges from which the load balancer admits clients. Any other way to publish the API refuses them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 49)))]
    pub source_ranges: Vec<String>,
    /// The Service's IP families, the primary first, which can't change. Default: all of the host cluster's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2))]
    pub ip_families: Vec<IpFamily>,
    /// Another control plane's Service to take over. Once the API responds, the Service's first port points here and
    /// its owner references are removed. It is never deleted.
    #[schemars(length(min = 1, max = 63))]
    pub adopt_service: Option<String>,
    /// The IngressClass. Its controller must support TLS passthrough. Default: the host cluster's default.
    #[schemars(length(min = 1, max = 253))]
    pub ingress_class_name: Option<String>,
    /// The Gateways of the TLSRoute, at least one. Each needs a listener in `Passthrough` mode.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub parent_refs: Vec<ParentReference>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum ExposeType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
    SharedGateway,
    Ingress,
    TLSRoute,
}

impl ExposeType {
    /// Whether a proxy picks the tenant by the server name in the TLS handshake.
    pub fn is_by_hostname(self) -> bool {
        matches!(self, Self::SharedGateway | Self::Ingress | Self::TLSRoute)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum IpFamily {
    IPv4,
    IPv6,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ParentReference {
    /// The Gateway's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Default: the ControlPlane's namespace.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
    /// The name of one of the Gateway's listeners.
    #[schemars(length(min = 1, max = 253))]
    pub section_name: Option<String>,
    /// The port of the Gateway's listeners.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Tunnel {
    /// When false, the API server connects to nodes, pods and Services directly. Default: true.
    pub enabled: Option<bool>,
    /// The node agent's image, which workers must be able to pull. Default: the operator's own, from `imageRegistry` if
    /// that is set.
    #[serde(rename = "agentImage")]
    #[schemars(length(min = 1, max = 512))]
    pub agent_image: Option<String>,
    /// Private hosts that a webhook's URL may reach from the host cluster, as `name`, `name:port` or a range. The
    /// tenant's nodes dial any other private host.
    #[serde(default, rename = "directHosts", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 260)))]
    pub direct_hosts: Vec<String>,
}
