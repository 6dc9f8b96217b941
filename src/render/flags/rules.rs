//! Describes how Kubernetes binaries read a repeated flag, and which flags they reject in combination.

/// The format of a flag whose values can be merged. Any other flag has a single value, or is a list that only makes
/// sense as a whole, such as `--authorization-mode`, `--etcd-servers` and `--tls-cipher-suites`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Names, separated by commas.
    Set,
    /// Keys with values, separated by commas.
    Map,
    /// Controller names. A leading `-` turns a controller off, and `*` stands for the default controllers.
    Controllers,
    /// One value for each time that the flag is given. A comma is part of the value.
    Repeated,
}

pub fn shape(flag: &str) -> Option<Shape> {
    match flag {
        "api-audiences"
        | "authorization-always-allow-paths"
        | "cors-allowed-origins"
        | "disable-admission-plugins"
        | "disabled-metrics"
        | "enable-admission-plugins"
        | "ipvs-exclude-cidrs"
        | "requestheader-allowed-names"
        | "requestheader-extra-headers-prefix"
        | "requestheader-group-headers"
        | "requestheader-uid-headers"
        | "requestheader-username-headers" => Some(Shape::Set),
        "etcd-servers-overrides" | "feature-gates" | "runtime-config" | "vmodule" | "watch-cache-sizes" => {
            Some(Shape::Map)
        }
        // These belong to the kubelet.
        "eviction-hard"
        | "eviction-minimum-reclaim"
        | "eviction-soft"
        | "eviction-soft-grace-period"
        | "kube-reserved"
        | "node-labels"
        | "system-reserved" => Some(Shape::Map),
        "controllers" => Some(Shape::Controllers),
        "oidc-required-claim" | "service-account-issuer" | "service-account-key-file" | "tls-sni-cert-key" => {
            Some(Shape::Repeated)
        }
        _ => None,
    }
}

/// The optional prefix of Kubernetes' own feature gates. A binary rejects a mix of gates with and without it.
pub const GATE_PREFIX: &str = "kube:";

/// Returns an item's key. Two items of a flag configure the same thing if their keys are equal.
pub fn key(flag: &str, item: &str) -> String {
    let name = item.split(['=', '<', '#']).next().unwrap_or_default().trim();
    match (flag, shape(flag)) {
        ("feature-gates", _) => name.trim_start_matches(GATE_PREFIX).into(),
        ("runtime-config", _) if ["v1", "/v1"].contains(&name) => "api/v1".into(),
        ("oidc-required-claim", _) | (_, Some(Shape::Map)) => name.into(),
        // A controller has a short name too: `tokencleaner` is `token-cleaner-controller`.
        (_, Some(Shape::Controllers)) => name.trim_end_matches("-controller").replace('-', ""),
        _ => item.into(),
    }
}

/// Returns the flag that must not list the same item as this flag.
pub fn opposite(flag: &str) -> Option<&'static str> {
    match flag {
        "enable-admission-plugins" => Some("disable-admission-plugins"),
        "disable-admission-plugins" => Some("enable-admission-plugins"),
        _ => None,
    }
}

/// A binary rejects a flag from the left list together with one from the right. A trailing `*` is a wildcard.
const EXCLUSIVE: [(&[&str], &[&str]); 6] = [
    (&["admission-control"], &["enable-admission-plugins", "disable-admission-plugins"]),
    (&["authentication-config"], &["oidc-*"]),
    (&["authorization-config"], &["authorization-mode", "authorization-webhook-*"]),
    (
        &["cluster-signing-cert-file", "cluster-signing-key-file"],
        &["cluster-signing-kube*", "cluster-signing-legacy-unknown-*"],
    ),
    (&["node-cidr-mask-size"], &["node-cidr-mask-size-ipv4", "node-cidr-mask-size-ipv6"]),
    (&["service-account-signing-endpoint"], &["service-account-key-file", "service-account-signing-key-file"]),
];

pub fn are_exclusive(one: &str, other: &str) -> bool {
    let has = |side: &[&str], flag: &str| {
        side.iter().any(|name| name.strip_suffix('*').map_or(*name == flag, |start| flag.starts_with(start)))
    };
    EXCLUSIVE.iter().any(|(left, right)| has(left, one) && has(right, other) || has(left, other) && has(right, one))
}

/// Returns whether only the listed controllers run. That is the case if the list turns a controller on and has no `*`.
pub fn names_all_controllers(items: &[&str]) -> bool {
    !items.contains(&"*") && items.iter().any(|item| !item.starts_with('-'))
}

/// Returns whether a controller that is on by default runs. The first item that names the controller decides.
pub fn runs_controller(items: &[&str], controller: &str) -> bool {
    let first_mention = items.iter().find(|item| key("controllers", item) == key("controllers", controller));
    first_mention.map_or(items.contains(&"*"), |item| !item.starts_with('-'))
}
