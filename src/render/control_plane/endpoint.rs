//! The Service, and the addresses that follow from it.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use serde_json::json;

use super::Plan;
use crate::{
    api::{matryoshka::ExposeType, problem::Problem},
    pki::AltName,
    render::{names, pod, typed},
};

pub const DEFAULT_PORT: i32 = 6443;

/// What the host gave the Service. The default is a Service that doesn't exist yet.
#[derive(Clone, Debug, Default)]
pub struct Assigned {
    pub cluster_ips: Vec<IpAddr>,
    pub node_port: Option<i32>,
    pub load_balancer: Vec<AltName>,
}

impl Assigned {
    pub fn of(service: &Service) -> Self {
        let spec = service.spec.clone().unwrap_or_default();
        let balancer = service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref());
        let addresses = balancer.flatten().flat_map(|ingress| ingress.hostname.iter().chain(&ingress.ip));
        Self {
            cluster_ips: spec.cluster_ips.iter().flatten().filter_map(|text| text.parse().ok()).collect(),
            node_port: spec.ports.iter().flatten().find_map(|port| port.node_port),
            load_balancer: addresses.filter_map(|text| AltName::parse(text)).collect(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// What clients dial. It is the Service's name while `is_pending`.
    pub host: AltName,
    pub port: u16,
    /// The load balancer has no address yet.
    pub is_pending: bool,
    /// Where the tenant's `kubernetes` Service leads.
    pub advertised: Option<SocketAddr>,
    /// Where the operator reaches the API.
    pub internal: Option<SocketAddr>,
    pub(super) alt_names: Vec<AltName>,
}

impl Endpoint {
    /// The one place where a host and a port become text.
    pub fn authority(&self) -> String {
        match &self.host {
            AltName::Dns(name) => format!("{name}:{}", self.port),
            AltName::Ip(address) => SocketAddr::new(*address, self.port).to_string(),
        }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.authority())
    }
}

fn port_number(port: i32) -> u16 {
    port.try_into().unwrap_or_default()
}

impl Plan<'_> {
    fn exposure(&self) -> ExposeType {
        self.expose.type_.unwrap_or_default()
    }

    /// With a NodePort, `port` is that of whatever stands in front of the nodes.
    pub(super) fn service_port(&self) -> i32 {
        self.expose.port.filter(|_| self.exposure() != ExposeType::NodePort).unwrap_or(DEFAULT_PORT)
    }

    pub(super) fn check_exposure(&self) -> Result<(), Problem> {
        if self.exposure() == ExposeType::NodePort && self.expose.host.is_none() {
            let cure = "is required for NodePort: give the name or address by which clients reach the host's nodes";
            return Err(Problem::invalid("spec.expose.host", cure));
        }
        if let Some(index) = self.expose.source_ranges.iter().position(|text| text.parse::<IpNet>().is_err()) {
            return Err(Problem::invalid(
                format!("spec.expose.sourceRanges[{index}]"),
                "must be a range such as 192.0.2.0/24",
            ));
        }
        names::check_labels("spec.expose.labels", self.expose.labels.iter().flatten())?;
        self.endpoint(&Assigned::default()).map(drop)
    }

    pub(super) fn ignored_exposure(&self) -> impl Iterator<Item = String> {
        let (expose, type_) = (&self.expose, self.exposure());
        let idle = [
            ("nodePort", expose.node_port.is_some() && type_ == ExposeType::ClusterIP),
            ("loadBalancerClass", expose.load_balancer_class.is_some() && type_ != ExposeType::LoadBalancer),
            ("sourceRanges", !expose.source_ranges.is_empty() && type_ != ExposeType::LoadBalancer),
        ];
        let idle = idle.into_iter().filter(|(_, is_idle)| *is_idle);
        idle.map(move |(field, _)| format!("spec.expose.{field}: doesn't apply to {type_:?}"))
    }

    /// `earlier_node_port` stands in if the spec names none.
    pub fn service(&self, earlier_node_port: Option<i32>) -> Service {
        let (expose, type_) = (&self.expose, self.exposure());
        let mut metadata = self.metadata(&self.name);
        metadata.labels = Some(expose.labels.clone().into_iter().chain(metadata.labels).flatten().collect());
        metadata.annotations.clone_from(&expose.annotations);
        let is_balanced = type_ == ExposeType::LoadBalancer;
        typed(json!({
            "metadata": metadata,
            "spec": {
                "type": type_,
                "selector": pod::app_labels(&self.parts.components()[0].1),
                "ipFamilyPolicy": (["PreferDualStack", "SingleStack", "RequireDualStack"][expose.ip_families.len().min(2)]),
                "ipFamilies": Some(&expose.ip_families).filter(|families| !families.is_empty()),
                "loadBalancerClass": expose.load_balancer_class.as_ref().filter(|_| is_balanced),
                "loadBalancerSourceRanges": Some(&expose.source_ranges).filter(|ranges| is_balanced && !ranges.is_empty()),
                "ports": [{
                    "name": "https",
                    "port": self.service_port(),
                    "targetPort": "https",
                    "nodePort": expose.node_port.or(earlier_node_port).filter(|_| type_ != ExposeType::ClusterIP),
                }],
            },
        }))
    }

    pub fn endpoint(&self, assigned: &Assigned) -> Result<Endpoint, Problem> {
        let (expose, service_port) = (&self.expose, port_number(self.service_port()));
        let given = expose.host.as_ref().map(|text| match AltName::checked("spec.expose.host", text)? {
            AltName::Dns(name) if name.starts_with('*') => {
                Err(Problem::invalid("spec.expose.host", "can't be a wildcard"))
            }
            host => Ok(host),
        });
        let explicit = expose.advertise_address.as_ref().map(|text| self.advertise_address(text)).transpose()?;
        let public = given.transpose()?.or(assigned.load_balancer.first().cloned()).or(explicit.map(AltName::Ip));
        let port = match self.exposure() {
            ExposeType::NodePort => {
                port_number(expose.port.or(expose.node_port).or(assigned.node_port).unwrap_or(DEFAULT_PORT))
            }
            _ => service_port,
        };
        let own_names = names::of_service(&self.name, &self.resource.metadata).map(AltName::Dns);

        let outer = public.iter().chain(&assigned.load_balancer).filter_map(AltName::address);
        let outer = explicit.into_iter().chain(outer.filter(is_routable)).map(|address| SocketAddr::new(address, port));
        let inner = || assigned.cluster_ips.iter().map(|address| SocketAddr::new(*address, service_port));
        let advertised = outer.chain(inner()).find(|address| self.network.is_primary_family(&address.ip()));

        let mut alt_names = Vec::from(own_names.clone());
        alt_names.extend(public.iter().chain(&assigned.load_balancer).cloned());
        alt_names.extend(explicit.iter().chain(&assigned.cluster_ips).copied().map(AltName::Ip));
        for (index, text) in expose.extra_sans.iter().enumerate() {
            alt_names.push(AltName::checked(format!("spec.expose.extraSANs[{index}]"), text)?);
        }
        let [.., service_name] = own_names;
        Ok(Endpoint {
            is_pending: public.is_none() && self.exposure() == ExposeType::LoadBalancer,
            host: public.unwrap_or(service_name),
            port,
            advertised,
            internal: inner().next(),
            alt_names,
        })
    }

    fn advertise_address(&self, text: &str) -> Result<IpAddr, Problem> {
        let address =
            text.parse().ok().filter(|address| is_routable(address) && self.network.is_primary_family(address));
        let cure = "must be an IP address of the family of the first serviceCIDR, and not loopback or link-local";
        address.ok_or(Problem::invalid("spec.expose.advertiseAddress", cure))
    }
}

/// Kubernetes refuses any other as a Service's endpoint.
fn is_routable(address: &IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(is_link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}
