//! Decides whether a webhook's URL is dialled from the host cluster. A tenant's admin chooses these URLs, and must not
//! reach the host cluster's network through them.

use std::net::{IpAddr, SocketAddr};

use http::uri::Authority;
use ipnet::IpNet;
use tokio::net::lookup_host;

use crate::net::within;

/// The ranges that aren't reachable on the internet, and Azure's platform address.
const PRIVATE_IPV4: [&str; 11] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
];
const GLOBAL_IPV6: &str = "2000::/3";

fn is_in(range: &str, address: IpAddr) -> bool {
    range.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(_) => !PRIVATE_IPV4.iter().any(|range| is_in(range, address)),
        IpAddr::V6(_) => is_in(GLOBAL_IPV6, address),
    }
}

/// Each of `direct_hosts` is a hostname or an address, with or without a port, or else a range.
fn is_direct(direct_hosts: &[String], target: &Authority, address: IpAddr) -> bool {
    let (address, host) = (address.to_canonical(), target.host());
    let names = [target.as_str(), host, host.trim_matches(['[', ']'])];
    let allows = |entry: &String| names.iter().any(|name| name.eq_ignore_ascii_case(entry)) || is_in(entry, address);
    is_public(address) || direct_hosts.iter().any(allows)
}

/// Returns the target's addresses that may be dialled from here. The caller must dial these and not the name, because
/// a second answer from DNS may differ. A name that doesn't resolve here may still resolve on the tenant's nodes.
pub async fn addresses(direct_hosts: &[String], target: &Authority) -> Vec<SocketAddr> {
    let resolved = within(5, "resolving the name", lookup_host(target.as_str())).await;
    resolved.into_iter().flatten().filter(|address| is_direct(direct_hosts, target, address.ip())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(entry: &str, target: &str, address: &str) -> bool {
        is_direct(&[entry.into()], &target.parse().unwrap(), address.parse().unwrap())
    }

    #[test]
    fn only_public_addresses_are_direct_by_default() {
        let private = "10.96.0.1 100.100.100.200 127.0.0.1 0.0.0.0 169.254.0.1 172.31.0.1 192.168.1.1 240.0.0.1 ::1 :: \
                       fd00::1 fe80::1 ::ffff:10.0.0.1 64:ff9b::a00:1";
        private.split_whitespace().for_each(|address| assert!(!allows("", "a.test:443", address), "{address}"));
        assert!(["203.0.113.1", "2001:db8::1", "::ffff:203.0.113.1"].iter().all(|address| allows("", "a:1", address)));
    }

    #[test]
    fn an_entry_allows_its_own_host_port_or_range() {
        assert!(["a.test", "A.test:443", "10.0.0.0/24"].iter().all(|entry| allows(entry, "a.test:443", "10.0.0.1")));
        assert!(!["b.test", "a.test:80", "10.0.1.0/24"].iter().any(|entry| allows(entry, "a.test:443", "10.0.0.1")));
        assert!(["fd00::1", "[fd00::1]:443"].iter().all(|entry| allows(entry, "[fd00::1]:443", "fd00::1")));
    }
}
