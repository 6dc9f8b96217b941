//! Renders the API server's Service, and computes the addresses at which the API is reachable.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use k8s_openapi::{
    api::core::v1::{Service, ServicePort, ServiceSpec},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::core::ObjectMeta;

use super::Plan;
use crate::{
    api::{matryoshka::ExposeType, names, problem::Problem},
    lifecycle::sleep::gateway_mode,
    net::is_routable,
    pki::AltName,
    render::{gateway, pod},
};

pub const DEFAULT_PORT: i32 = 6443;
const MAX_FORMER_HOSTS: usize = 100;

/// The addresses that the host cluster assigned to the Service. The default describes a Service that doesn't exist yet.
#[derive(Clone, Debug, Default)]
pub struct ServiceAddresses {
    pub cluster_ips: Vec<IpAddr>,
    pub port: Option<i32>,
    pub node_port: Option<i32>,
    pub load_balancer: Vec<AltName>,
}

impl ServiceAddresses {
    pub fn of(service: &Service) -> Self {
        let spec = service.spec.clone().unwrap_or_default();
        let balancer = service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref());
        let addresses = balancer.flatten().flat_map(|ingress| ingress.hostname.iter().chain(&ingress.ip));
        Self {
            cluster_ips: spec.cluster_ips.iter().flatten().filter_map(|text| text.parse().ok()).collect(),
            port: spec.ports.iter().flatten().next().map(|port| port.port),
            node_port: spec.ports.iter().flatten().find_map(|port| port.node_port),
            load_balancer: addresses.filter_map(|text| AltName::parse(text)).collect(),
        }
    }

    /// Returns the Service's address inside the host cluster.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(*self.cluster_ips.first()?, port_number(self.port?)))
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// The name or address that clients connect to. It is the Service's name while `is_pending`.
    pub host: AltName,
    pub port: u16,
    /// Whether the load balancer has no address yet.
    pub is_pending: bool,
    /// The endpoint of the tenant's `kubernetes` Service.
    pub advertised: Option<SocketAddr>,
    /// The address that `spec.expose` alone implies. If pods go through the node agent, this is the Service's cluster
    /// IP.
    pub(super) exposed: Option<SocketAddr>,
    /// The address at which the operator reaches the API.
    pub internal: Option<SocketAddr>,
    /// Earlier values of `host`, which stay in the serving certificate.
    pub former_hosts: Vec<String>,
    /// The former hosts, and `host` unless it is just the Service's name.
    pub hosts_to_record: Vec<String>,
    pub alt_names: Vec<AltName>,
}

impl Endpoint {
    pub fn authority(&self) -> String {
        self.host.with_port(self.port)
    }

    /// Keeps advertising the address that the API servers run with while the control plane's update is pending. The
    /// new address may be the node agent's, and no agent may be listening there yet.
    pub fn retain_advertised(&mut self, running: Option<IpAddr>) {
        self.advertised = self.exposed.filter(|address| Some(address.ip()) == running).or(self.advertised);
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.authority())
    }
}

fn port_number(port: i32) -> u16 {
    port.try_into().unwrap_or_default()
}

impl Plan<'_> {
    pub(super) fn exposure(&self) -> ExposeType {
        self.expose.type_.unwrap_or_default()
    }

    /// Returns the Service's port. It is `spec.expose.port` only for ClusterIP and LoadBalancer, because for the other
    /// types that field is the port of a proxy in front of the Service.
    pub(super) fn service_port(&self) -> i32 {
        let is_dialled_directly = matches!(self.exposure(), ExposeType::ClusterIP | ExposeType::LoadBalancer);
        match self.expose.port {
            Some(port) if is_dialled_directly => port,
            _ => DEFAULT_PORT,
        }
    }

    pub(super) fn check_exposure(&self) -> Result<(), Problem> {
        if self.exposure() == ExposeType::NodePort && self.expose.host.is_none() {
            let advice =
                "is required for NodePort: give the name or address by which clients reach the host cluster's nodes";
            return Err(Problem::invalid("spec.expose.host", advice));
        }
        if self.exposure() == ExposeType::TLSRoute && self.expose.parent_refs.is_empty() {
            return Err(Problem::invalid("spec.expose.parentRefs", "is required for TLSRoute: name a Gateway"));
        }
        if self.exposure() == ExposeType::SharedGateway && self.gateway().is_none() {
            let advice = "the platform has no shared gateway. Choose another type, or set gateway.enabled in the operator's chart";
            return Err(Problem::invalid("spec.expose.type", advice));
        }
        for (index, text) in self.expose.drop_hosts.iter().enumerate() {
            AltName::checked(format!("spec.expose.dropHosts[{index}]"), text)?;
        }
        if let Some(index) = self.expose.source_ranges.iter().position(|text| text.parse::<IpNet>().is_err()) {
            return Err(Problem::invalid(
                format!("spec.expose.sourceRanges[{index}]"),
                "must be a range such as 192.0.2.0/24",
            ));
        }
        names::check_labels("spec.expose.labels", self.expose.labels.iter().flatten())?;
        self.endpoint(&ServiceAddresses::default()).map(drop)
    }

    /// Refuses `sourceRanges` if the API is published in a way that can't enforce them. This isn't part of [`Plan::new`],
    /// so that a control plane which already has such a spec is still maintained, and only reports the problem.
    pub fn check_source_ranges(&self) -> Result<(), Problem> {
        let type_ = self.exposure();
        if self.expose.source_ranges.is_empty() || type_ == ExposeType::LoadBalancer || self.is_internal() {
            return Ok(());
        }
        let advice = format!(
            "only a LoadBalancer enforces these ranges, so {type_:?} would admit every client. Set spec.expose.type to \
             LoadBalancer, or restrict the clients in your proxy or firewall and remove this field"
        );
        Err(Problem::invalid("spec.expose.sourceRanges", advice))
    }

    /// Whether the spec gives clients outside the host cluster no way to the API.
    fn is_internal(&self) -> bool {
        self.exposure() == ExposeType::ClusterIP
            && self.expose.host.is_none()
            && self.expose.advertise_address.is_none()
    }

    pub(super) fn ignored_exposure(&self) -> impl Iterator<Item = String> {
        let (expose, type_) = (&self.expose, self.exposure());
        let ignored = [
            ("nodePort", expose.node_port.is_some() && !self.has_node_port()),
            ("advertiseAddress", expose.advertise_address.is_some() && type_.is_by_hostname()),
            ("ingressClassName", expose.ingress_class_name.is_some() && type_ != ExposeType::Ingress),
            ("parentRefs", !expose.parent_refs.is_empty() && type_ != ExposeType::TLSRoute),
            ("loadBalancerClass", expose.load_balancer_class.is_some() && type_ != ExposeType::LoadBalancer),
            ("loadBalancerIP", expose.load_balancer_ip.is_some() && type_ != ExposeType::LoadBalancer),
            ("sourceRanges", !expose.source_ranges.is_empty() && self.is_internal()),
        ];
        let ignored = ignored.into_iter().filter(|(_, is_ignored)| *is_ignored);
        ignored.map(move |(field, _)| format!("spec.expose.{field}: doesn't apply to {type_:?}"))
    }

    fn has_node_port(&self) -> bool {
        matches!(self.exposure(), ExposeType::NodePort | ExposeType::LoadBalancer)
    }

    pub(super) fn exposed_metadata(&self) -> ObjectMeta {
        let mut metadata = self.metadata(&self.name);
        metadata.labels = Some(self.expose.labels.clone().into_iter().chain(metadata.labels).flatten().collect());
        metadata.annotations.clone_from(&self.expose.annotations);
        metadata
    }

    /// `earlier_node_port` is reused if the spec names no node port.
    pub fn service(&self, earlier_node_port: Option<i32>) -> Service {
        let (expose, mut metadata) = (&self.expose, self.exposed_metadata());
        let type_ = if self.exposure().is_by_hostname() { ExposeType::ClusterIP } else { self.exposure() };
        // With an Ingress or a TLSRoute, the user's annotations go on that object instead.
        if self.route_kind().is_some() {
            metadata.annotations = None;
        }
        // The shared gateway learns from the Service which hostnames to route, and whether the control plane sleeps.
        if self.gateway().is_some() {
            metadata.labels.get_or_insert_default().insert(gateway::LABEL.into(), "true".into());
            let hosts = self.routed_hosts().join(",");
            metadata.annotations.get_or_insert_default().insert(gateway::HOSTS_ANNOTATION.into(), hosts);
            metadata
                .annotations
                .get_or_insert_default()
                .extend(gateway_mode(&self.record, self.idle_after()).annotation());
        }
        let is_balanced = type_ == ExposeType::LoadBalancer;
        let port = ServicePort {
            name: Some("https".into()),
            port: self.service_port(),
            target_port: Some(IntOrString::String("https".into())),
            node_port: if self.has_node_port() { expose.node_port.or(earlier_node_port) } else { None },
            ..Default::default()
        };
        let families: Vec<_> = expose.ip_families.iter().map(|family| format!("{family:?}")).collect();
        let spec = ServiceSpec {
            type_: Some(format!("{type_:?}")),
            selector: Some(pod::app_labels(&self.children.api_server_app())),
            ip_family_policy: Some(
                ["PreferDualStack", "SingleStack", "RequireDualStack"][families.len().min(2)].into(),
            ),
            ip_families: Some(families).filter(|families| !families.is_empty()),
            load_balancer_class: if is_balanced { expose.load_balancer_class.clone() } else { None },
            load_balancer_ip: if is_balanced { expose.load_balancer_ip.clone() } else { None },
            load_balancer_source_ranges: Some(expose.source_ranges.clone())
                .filter(|ranges| is_balanced && !ranges.is_empty()),
            ports: Some(vec![port]),
            ..Default::default()
        };
        Service { metadata, spec: Some(spec), status: None }
    }

    /// Returns the hostname or address that the spec sets or implies, without looking at the Service.
    pub(super) fn named_host(&self) -> Result<Option<AltName>, Problem> {
        const FIELD: &str = "spec.expose.host";
        let namespace = self.namespace();
        let default = self.gateway().map(|gateway| format!("{}.{namespace}.{}", self.name, gateway.domain));
        match self.expose.host.clone().or(default).map(|text| AltName::checked(FIELD, &text)).transpose()? {
            Some(AltName::Dns(name)) if name.starts_with('*') => Err(Problem::invalid(FIELD, "can't be a wildcard")),
            None | Some(AltName::Ip(_)) if self.exposure().is_by_hostname() => Err(Problem::invalid(
                FIELD,
                format!("must be a DNS name, because {:?} routes by hostname", self.exposure()),
            )),
            host => Ok(host),
        }
    }

    pub(super) fn former_hosts(&self, host: Option<&AltName>) -> Vec<AltName> {
        let parse = |texts: &[String]| texts.iter().filter_map(|text| AltName::parse(text)).collect::<Vec<_>>();
        let dropped = parse(&self.expose.drop_hosts);
        let mut hosts = parse(&self.record.hosts);
        hosts.retain(|former| Some(former) != host && !dropped.contains(former));
        hosts
    }

    /// Computes the API's addresses. The `kubernetes` Service needs an IP address of the tenant's primary family, and
    /// its clients send no hostname to route by. So it points to the node agent if a proxy routes by hostname, or if
    /// the public host has no such address.
    pub fn endpoint(&self, assigned: &ServiceAddresses) -> Result<Endpoint, Problem> {
        let expose = &self.expose;
        let service_port = port_number(self.service_port());
        let explicit_address = if self.exposure().is_by_hostname() { None } else { expose.advertise_address.as_ref() };
        let explicit_address = explicit_address.map(|text| self.advertise_address(text)).transpose()?;
        // A Service keeps its load balancer's address for a moment after its type has changed.
        let balancer = if self.exposure() == ExposeType::LoadBalancer { &assigned.load_balancer[..] } else { &[] };
        let public = self.named_host()?.or(balancer.first().cloned()).or(explicit_address.map(AltName::Ip));
        let port = expose.port.map(port_number).unwrap_or(match self.exposure() {
            ExposeType::NodePort => port_number(expose.node_port.or(assigned.node_port).unwrap_or(DEFAULT_PORT)),
            ExposeType::SharedGateway => self.gateway().map_or(443, |gateway| gateway.port),
            ExposeType::Ingress | ExposeType::TLSRoute => 443,
            ExposeType::ClusterIP | ExposeType::LoadBalancer => service_port,
        });
        let former = self.former_hosts(public.as_ref());
        if former.len() > MAX_FORMER_HOSTS {
            let advice = format!(
                "the serving certificate keeps at most {MAX_FORMER_HOSTS} former hostnames; add those in \
                 status.formerHosts that clients no longer use to this field"
            );
            return Err(Problem::invalid("spec.expose.dropHosts", advice));
        }
        let service_names = names::of_service(&self.name, &self.resource.metadata).map(AltName::Dns);

        let external = public.iter().chain(balancer).filter_map(AltName::address);
        let mut external = explicit_address
            .into_iter()
            .chain(external.filter(is_routable))
            .map(|address| SocketAddr::new(address, port));
        let is_usable = |address: &SocketAddr| self.network.is_primary_family(&address.ip());
        let external =
            if self.exposure().is_by_hostname() { self.node_local_address() } else { external.find(is_usable) };
        let cluster_ip =
            assigned.cluster_ips.iter().map(|address| SocketAddr::new(*address, service_port)).find(is_usable);
        // A worker may have no route to the host cluster's Services, but its agent can reach the public hostname.
        let advertised = external.or(if public.is_some() { self.node_local_address() } else { cluster_ip });

        let mut alt_names = Vec::from(service_names.clone());
        alt_names.extend(public.iter().chain(balancer).chain(&former).cloned());
        alt_names.extend(explicit_address.iter().chain(&assigned.cluster_ips).copied().map(AltName::Ip));
        for (index, text) in expose.extra_sans.iter().enumerate() {
            alt_names.push(AltName::checked(format!("spec.expose.extraSANs[{index}]"), text)?);
        }
        let [.., service_name] = service_names;
        Ok(Endpoint {
            is_pending: public.is_none() && self.exposure() == ExposeType::LoadBalancer,
            former_hosts: former.iter().map(ToString::to_string).collect(),
            hosts_to_record: public.iter().chain(&former).map(ToString::to_string).collect(),
            host: public.unwrap_or(service_name),
            port,
            advertised,
            exposed: external.or(cluster_ip),
            internal: assigned.address(),
            alt_names,
        })
    }

    fn advertise_address(&self, text: &str) -> Result<IpAddr, Problem> {
        let address =
            text.parse().ok().filter(|address| is_routable(address) && self.network.is_primary_family(address));
        let advice = "must be an IP address of the family of the first serviceCIDR, and not loopback or link-local";
        address.ok_or(Problem::invalid("spec.expose.advertiseAddress", advice))
    }
}
