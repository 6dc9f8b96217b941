//! Renders the Ingress or TLSRoute that routes a hostname to the tenant's Service.

use kube::api::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};

use super::Plan;
use crate::{
    api::{
        matryoshka::ExposeType,
        problem::{Problem, Reason},
    },
    lifecycle::RouteKind,
    pki::AltName,
    render::gateway::Gateway,
    util::encoding::without_nulls,
};

const GATEWAY_API: &str = "gateway.networking.k8s.io";
/// An Ingress has no field for TLS passthrough, so each controller has its own annotation.
const PASSTHROUGH: [(&str, &str); 5] = [
    ("nginx.ingress.kubernetes.io/ssl-passthrough", "true"),
    ("haproxy.org/ssl-passthrough", "true"),
    ("haproxy-ingress.github.io/ssl-passthrough", "true"),
    ("ingress.cilium.io/tls-passthrough", "enabled"),
    ("route.openshift.io/termination", "passthrough"),
];

impl RouteKind {
    /// Returns the API versions that the operator can write, the preferred one first.
    pub fn resources(self) -> Vec<ApiResource> {
        let (group, versions, plural) = match self {
            Self::Ingress => ("networking.k8s.io", &["v1"][..], "ingresses"),
            Self::TLSRoute => (GATEWAY_API, &["v1", "v1alpha2"][..], "tlsroutes"),
        };
        let kind = |version| GroupVersionKind::gvk(group, version, &format!("{self:?}"));
        versions.iter().map(|version| ApiResource::from_gvk_with_plural(&kind(version), plural)).collect()
    }
}

/// Returns the kind whose presence shows that the host cluster is OpenShift.
pub fn openshift_routes() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("route.openshift.io", "v1", "Route"))
}

impl Plan<'_> {
    /// Returns the shared gateway, if this control plane is behind it.
    pub fn gateway(&self) -> Option<&Gateway> {
        if self.exposure() == ExposeType::SharedGateway { self.settings.gateway.as_ref() } else { None }
    }

    pub fn route_kind(&self) -> Option<RouteKind> {
        match self.exposure() {
            ExposeType::Ingress => Some(RouteKind::Ingress),
            ExposeType::TLSRoute => Some(RouteKind::TLSRoute),
            _ => None,
        }
    }

    /// Returns the hostname, followed by the former hostnames, which workers may still use.
    pub fn routed_hosts(&self) -> Vec<String> {
        let host = self.named_host().ok().flatten();
        let hosts = host.iter().cloned().chain(self.former_hosts(host.as_ref()));
        hosts.filter(|name| matches!(name, AltName::Dns(_))).map(|name| name.to_string()).collect()
    }

    pub fn route(&self, kind: RouteKind, resource: &ApiResource, is_openshift: bool) -> Value {
        let hosts = self.routed_hosts();
        let port = self.service_port();
        let mut metadata = self.exposed_metadata();
        let spec = match kind {
            RouteKind::Ingress => {
                let annotations = metadata.annotations.get_or_insert_default();
                for (key, value) in PASSTHROUGH {
                    annotations.entry(key.into()).or_insert(value.into());
                }
                let backend = json!({"service": {"name": self.name, "port": {"number": port}}});
                // OpenShift copies the path into a Route, which must have none to pass TLS through. Cilium needs `/`.
                let (path, type_) = if is_openshift { (None, "ImplementationSpecific") } else { (Some("/"), "Prefix") };
                let paths = json!([{"path": path, "pathType": type_, "backend": backend}]);
                let rules: Value = hosts.iter().map(|host| json!({"host": host, "http": {"paths": paths}})).collect();
                json!({"ingressClassName": self.expose.ingress_class_name, "rules": rules})
            }
            RouteKind::TLSRoute => {
                let parents = self.expose.parent_refs.iter().map(|parent| {
                    let mut parent = json!(parent);
                    parent["group"] = GATEWAY_API.into();
                    parent["kind"] = "Gateway".into();
                    parent
                });
                let backend = json!({"group": "", "kind": "Service", "name": self.name, "port": port, "weight": 1});
                // A TLSRoute allows at most 16 hostnames.
                let hosts = &hosts[..hosts.len().min(16)];
                json!({"parentRefs": parents.collect::<Value>(), "hostnames": hosts, "rules": [{"backendRefs": [backend]}]})
            }
        };
        without_nulls(
            json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec}),
        )
    }
}

/// Checks the status that the Gateways report on a TLSRoute. It is enough that one Gateway accepts the route.
pub fn check_route_status(status: &Value) -> Result<(), Problem> {
    let check = |parent: &Value| {
        let conditions = || parent["conditions"].as_array().into_iter().flatten();
        match conditions().find(|condition| condition["status"] == "False") {
            Some(failed) => {
                let [reason, message] = ["reason", "message"].map(|field| failed[field].as_str().unwrap_or_default());
                let why = format!("Gateway {} refuses the TLSRoute: {reason} {message}", parent["parentRef"]["name"]);
                Some(Err(Problem::new(Reason::RouteRefused, why.trim_end())))
            }
            None => conditions()
                .any(|condition| condition["type"] == "Accepted" && condition["status"] == "True")
                .then_some(Ok(())),
        }
    };
    let results = status["parents"].as_array().into_iter().flatten().filter_map(check);
    let pending = "no Gateway has accepted the TLSRoute yet; if this persists, check spec.expose.parentRefs";
    results.min_by_key(Result::is_err).unwrap_or(Err(Problem::new(Reason::AddressPending, pending)))
}
