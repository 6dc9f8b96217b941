//! A Cluster's pod and Service ranges, and the values derived from them.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::{
    devops::{ClusterSpec, ClusterState},
    names,
    problem::Problem,
};

const PODS: &str = "spec.clusterCIDR";
const SERVICES: &str = "spec.serviceCIDR";
const SERVICE_COUNT: &str = "spec.properties.maxClusterServiceNum";

#[derive(Debug)]
pub struct Network {
    /// One range per IP family, with the primary first.
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
    pub domain: String,
    pub pods_per_node: i32,
}

impl Network {
    pub fn new(spec: &ClusterSpec, is_dual_stack: bool) -> Result<Self, Problem> {
        let sizes = spec.properties.clone().unwrap_or_default();
        let pods_per_node = sizes.max_node_pod_num.unwrap_or(256);
        if ![16, 32, 64, 128, 256].contains(&pods_per_node) {
            return Err(Problem::invalid("spec.properties.maxNodePodNum", "must be 16, 32, 64, 128 or 256"));
        }
        let service_count = sizes.max_cluster_service_num.unwrap_or(256);
        if !(32..=32768).contains(&service_count) || service_count.count_ones() != 1 {
            return Err(Problem::invalid(SERVICE_COUNT, "must be a power of two from 32 to 32768"));
        }
        let mut pods = ranges(PODS, &spec.cluster_cidr)?;
        let mut services = ranges(SERVICES, &spec.service_cidr)?;
        if !services.is_empty() && sizes.max_cluster_service_num.is_some() {
            return Err(Problem::invalid(SERVICE_COUNT, "set either this field or serviceCIDR, not both"));
        }
        if pods.is_empty() || (pods.len() == 1 && is_dual_stack) {
            let has = |ipv4: bool| pods.iter().any(|range| is_ipv4(range) == ipv4);
            let default = [("10.244.0.0/16", !has(true)), ("fd00:245::/56", !has(false) && is_dual_stack)];
            pods.extend(
                default.iter().filter(|(_, is_missing)| *is_missing).filter_map(|(text, _)| text.parse::<IpNet>().ok()),
            );
        }
        let domain = spec.dns_domain.clone().filter(|domain| !domain.is_empty()).unwrap_or("cluster.local".into());
        names::check_object_name("spec.dnsDomain", &domain)?;
        if services.len() > pods.len() || services.iter().zip(&pods).any(|(one, other)| is_ipv4(one) != is_ipv4(other))
        {
            let advice = "each range must have the IP family of the range at the same position in spec.clusterCIDR";
            return Err(Problem::invalid(SERVICES, advice));
        }
        for (service_range, range) in services.iter().zip(&pods) {
            let lengths = if is_ipv4(service_range) { 12..=28 } else { 108..=124 };
            if service_range.contains(range) || range.contains(service_range) {
                return Err(Problem::invalid(SERVICES, format!("{service_range} overlaps clusterCIDR {range}")));
            } else if !lengths.contains(&service_range.prefix_len()) {
                let message = format!("{service_range} must be from /{} to /{}", lengths.start(), lengths.end());
                return Err(Problem::invalid(SERVICES, message));
            }
        }
        let mut network = Self { pods, services: Vec::new(), domain, pods_per_node };
        for (index, range) in network.pods.iter().enumerate() {
            let mask = network.node_mask(range);
            // The controller manager can allocate at most 65536 node ranges.
            let widest = mask - 16;
            let narrowest = if is_ipv4(range) { 24 } else { mask };
            if !(widest..=narrowest).contains(&range.prefix_len()) {
                let message = format!("{range} must be from /{widest} to /{narrowest} when each node gets a /{mask}");
                return Err(Problem::invalid(PODS, message));
            }
            if index >= services.len() {
                // Without a Service range for this family, the Services take the end of the pod range.
                let length = range.max_prefix_len() - service_count.trailing_zeros() as u8;
                let last = IpNet::new_assert(range.broadcast(), length).trunc();
                if length.min(mask) <= range.prefix_len() {
                    return Err(Problem::invalid(
                        PODS,
                        format!(
                            "{range} has no room for a node beside the Services; widen the range, or set serviceCIDR"
                        ),
                    ));
                }
                services.push(last);
            }
        }
        network.services = services;
        Ok(network)
    }

    pub fn node_mask(&self, range: &IpNet) -> u8 {
        if is_ipv4(range) { 32 - self.pods_per_node.trailing_zeros() as u8 } else { 64 }
    }

    /// Returns the IP families, 4 or 6, with the primary first.
    pub fn families(&self) -> Vec<u8> {
        self.pods.iter().map(|range| if is_ipv4(range) { 4 } else { 6 }).collect()
    }

    /// Returns the controller manager's flags for the size of a node's range.
    pub(super) fn mask_flags(&self) -> impl Iterator<Item = (String, String)> {
        let flag = |(family, range)| (format!("node-cidr-mask-size-ipv{family}"), self.node_mask(range).to_string());
        self.families().into_iter().zip(&self.pods).map(flag)
    }

    pub fn report(&self, state: &mut ClusterState) {
        let text = |ranges: &[IpNet], index: usize| ranges.get(index).map(ToString::to_string);
        let mask = |ipv4: bool| {
            self.pods.iter().find(|range| is_ipv4(range) == ipv4).map(|range| self.node_mask(range).into())
        };
        state.cluster_cidr = text(&self.pods, 0);
        state.secondary_cluster_cidr = text(&self.pods, 1);
        state.service_cidr = text(&self.services, 0);
        state.secondary_service_cidr = text(&self.services, 1);
        state.node_cidr_mask_size_ipv4 = mask(true);
        state.node_cidr_mask_size_ipv6 = mask(false);
        state.node_cidr_mask_size = mask(is_ipv4(&self.pods[0]));
        let dns = match self.services[0].network() {
            IpAddr::V4(start) => IpAddr::V4((start.to_bits() + 10).into()),
            IpAddr::V6(start) => IpAddr::V6((start.to_bits() + 10).into()),
        };
        state.dns_ip = Some(dns.to_string());
    }
}

pub(super) fn is_ipv4(range: &IpNet) -> bool {
    range.addr().is_ipv4()
}

pub(super) fn joined(ranges: &[IpNet]) -> String {
    ranges.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

fn ranges(field: &str, text: &Option<String>) -> Result<Vec<IpNet>, Problem> {
    let parts = text.iter().filter(|text| !text.is_empty()).flat_map(|text| text.split(','));
    match parts.map(|part| part.trim().parse().map(|range: IpNet| range.trunc())).collect::<Result<Vec<_>, _>>() {
        Ok(ranges) if ranges.len() < 2 || (ranges.len() == 2 && is_ipv4(&ranges[0]) != is_ipv4(&ranges[1])) => {
            Ok(ranges)
        }
        _ => Err(Problem::invalid(
            field,
            "must be a range such as 10.244.0.0/16, or one range per IP family separated by a comma",
        )),
    }
}
