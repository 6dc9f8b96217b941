//! Limits the addresses that a spec can make the operator connect to. No I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::{
    api::problem::{Problem, Reason},
    net::is_routable,
};

/// The metadata services of Alibaba Cloud, AWS and Google Cloud that aren't link-local.
const METADATA: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

/// The ranges that the platform's administrator allows. If there are none, every ordinary address is allowed: one
/// that isn't loopback, link-local, multicast, unspecified or a metadata service. All others are "special".
#[derive(Clone, Debug, Default)]
pub struct AllowedRanges(pub Vec<IpNet>);

impl AllowedRanges {
    pub fn check(&self, address: IpAddr) -> Result<(), Problem> {
        let address = address.to_canonical();
        let is_ordinary = |address: &IpAddr| is_routable(address) && !METADATA.contains(address);
        // A special address is allowed only by a range that is special at both ends, such as 127.0.0.0/8. The limit on
        // the prefix excludes wide ranges such as 0.0.0.0/1 and ::/0, which have ordinary addresses in between.
        let range_allows = |range: &IpNet| {
            let is_special = !is_ordinary(&range.network()) && !is_ordinary(&range.broadcast());
            range.contains(&address) && (is_ordinary(&address) || (is_special && range.prefix_len() > 3))
        };
        let why = match is_ordinary(&address) {
            _ if self.0.iter().any(range_allows) => return Ok(()),
            true if self.0.is_empty() => return Ok(()),
            true => "is outside the ranges that the platform allows",
            false => "is a loopback, link-local, multicast or metadata address",
        };
        let advice = "Use the host's own address, or ask an administrator to change the chart's hosts.allowedRanges";
        Err(Problem::new(Reason::AddressRefused, format!("{address} {why}. {advice}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(ranges: &[&str], address: &str) -> bool {
        let ranges = AllowedRanges(ranges.iter().map(|range| range.parse().unwrap()).collect());
        ranges.check(address.parse().unwrap()).is_ok()
    }

    #[test]
    fn special_addresses_are_refused_unless_a_narrow_range_allows_them() {
        let special = "127.0.0.1 127.9.9.9 ::1 0.0.0.0 :: 169.254.169.254 fe80::1 ::ffff:127.0.0.1 ::ffff:169.254.0.1 \
                       224.0.0.1 fd00:ec2::254 100.100.100.200";
        for address in special.split_whitespace() {
            for ranges in [&[][..], &["0.0.0.0/0", "::/0"], &["0.0.0.0/1", "128.0.0.0/1", "fc00::/7", "100.64.0.0/10"]]
            {
                assert!(!allows(ranges, address), "{address} {ranges:?}");
            }
        }
        assert!(allows(&["127.0.0.0/8"], "127.0.0.1"));
    }

    #[test]
    fn addresses_outside_the_ranges_are_refused() {
        assert!(allows(&[], "10.1.2.3") && allows(&[], "fd00::1") && allows(&["0.0.0.0/0"], "10.1.2.3"));
        assert!(allows(&["10.1.0.0/16"], "10.1.2.3") && allows(&["10.1.0.0/16"], "::ffff:10.1.2.3"));
        assert!(!allows(&["10.1.0.0/16"], "10.2.0.1") && !allows(&["10.1.0.0/16"], "fd00::1"));
    }
}
