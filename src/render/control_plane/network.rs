//! Validates the tenant's Service ranges, pod ranges and DNS domain.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    api::{matryoshka, names, problem::Problem},
    lifecycle::Record,
};

const SERVICES: &str = "spec.network.serviceCIDRs";
const PODS: &str = "spec.network.podCIDRs";

pub struct Network {
    /// One or two ranges, the primary first.
    pub services: Vec<IpNet>,
    pub pods: Vec<IpNet>,
    pub domain: String,
}

impl Network {
    /// A field that the spec leaves out takes its value from the record (the saved state), or else the default.
    pub fn new(spec: &matryoshka::Network, stored_record: Option<&Record>) -> Result<Self, Problem> {
        let recorded = |field: fn(&Record) -> &Vec<String>| stored_record.map_or(&[][..], |record| field(record));
        let services = ranges(SERVICES, &spec.service_cidrs, recorded(|record| &record.cluster.service_cidrs))?;
        let pods = ranges(PODS, &spec.pod_cidrs, recorded(|record| &record.cluster.pod_cidrs))?;
        // Services and pods need the same IP families, so the longer list decides them. The default is IPv4 only.
        let longer = if pods.len() > services.len() { &pods } else { &services };
        let families = if longer.is_empty() { vec![true] } else { longer.iter().map(is_ipv4).collect() };
        let network = Self {
            services: fill(SERVICES, services, &families, [("10.112.0.0/16", 12..=28), ("fd00:112::/108", 108..=124)])?,
            // Each node gets a /24 or a /64, and the controller manager can split a range into at most 65536 parts.
            pods: fill(PODS, pods, &families, [("10.245.0.0/16", 8..=24), ("fd00:245::/56", 48..=64)])?,
            domain: (spec.dns_domain.as_deref().or(stored_record.map(|record| record.cluster.dns_domain.as_str())))
                .unwrap_or("cluster.local")
                .into(),
        };
        names::check_object_name("spec.network.dnsDomain", &network.domain)?;
        // A Service range inside the pod range works, because the controller manager doesn't allocate it to nodes.
        match network.services.iter().zip(&network.pods).find(|(services, pods)| services.contains(*pods)) {
            Some((services, pods)) => Err(Problem::invalid(
                PODS,
                format!("{pods} is within the Service range {services}; choose separate ranges"),
            )),
            None => Ok(network),
        }
    }

    /// Returns the address at this offset in each Service range.
    pub fn service_addresses(&self, offset: u32) -> impl Iterator<Item = IpAddr> {
        self.services.iter().map(move |range| match range.network() {
            IpAddr::V4(start) => IpAddr::V4((start.to_bits() + offset).into()),
            IpAddr::V6(start) => IpAddr::V6((start.to_bits() + u128::from(offset)).into()),
        })
    }

    pub fn is_primary_family(&self, address: &IpAddr) -> bool {
        is_ipv4(&self.services[0]) == address.is_ipv4()
    }
}

pub fn texts(ranges: &[IpNet]) -> Vec<String> {
    ranges.iter().map(IpNet::to_string).collect()
}

fn is_ipv4(range: &IpNet) -> bool {
    range.addr().is_ipv4()
}

/// Returns the spec's ranges, or the recorded ones if the spec omits some. The spec may only add a second IP family.
fn ranges(field: &str, spec_ranges: &[String], recorded: &[String]) -> Result<Vec<IpNet>, Problem> {
    let parse = |texts: &[String]| -> Result<Vec<IpNet>, Problem> {
        let range = |(index, text): (usize, &String)| {
            let advice = || format!("{text:?} must be a range such as 10.112.0.0/16 or fd00:112::/108");
            text.parse()
                .map(|range: IpNet| range.trunc())
                .map_err(|_| Problem::invalid(format!("{field}[{index}]"), advice()))
        };
        texts.iter().enumerate().map(range).collect()
    };
    let (spec_ranges, recorded_ranges) = (parse(spec_ranges)?, parse(recorded)?);
    match spec_ranges[..] {
        _ if recorded_ranges.starts_with(&spec_ranges) => Ok(recorded_ranges),
        [first, second] if is_ipv4(&first) == is_ipv4(&second) => {
            Err(Problem::invalid(field, "give at most one IPv4 and one IPv6 range"))
        }
        _ if spec_ranges.starts_with(&recorded_ranges) => Ok(spec_ranges),
        _ => Err(Problem::invalid(
            field,
            format!("the cluster already uses {recorded:?}; you can only append a range of the other IP family"),
        )),
    }
}

/// Returns one range for each entry of `families`, where true means IPv4. `rules` has the default range and the allowed
/// prefix lengths, for IPv4 and for IPv6.
fn fill(
    field: &str,
    spec_ranges: Vec<IpNet>,
    families: &[bool],
    rules: [(&str, std::ops::RangeInclusive<u8>); 2],
) -> Result<Vec<IpNet>, Problem> {
    let range = |(index, wants_ipv4): (usize, &bool)| {
        let (default, lengths) = &rules[usize::from(!wants_ipv4)];
        let range = spec_ranges.get(index).copied().or(default.parse().ok()).unwrap_or_default();
        if is_ipv4(&range) != *wants_ipv4 {
            return Err(Problem::invalid(
                field,
                "serviceCIDRs and podCIDRs must list their families in the same order",
            ));
        }
        if !lengths.contains(&range.prefix_len()) {
            let advice = format!("{range} must be from /{} to /{}", lengths.start(), lengths.end());
            return Err(Problem::invalid(format!("{field}[{index}]"), advice));
        }
        Ok(range)
    };
    families.iter().enumerate().map(range).collect()
}
