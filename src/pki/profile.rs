//! A profile says what a certificate must contain and how long it lasts. It is a validated and normalised spec.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use k8s_openapi::jiff::SignedDuration;
use rustls::pki_types::DnsName;

use crate::api::{
    matryoshka::{KeyAlgorithm, KubeCertificateSpec, Usage},
    problem::Problem,
};

const YEAR: SignedDuration = SignedDuration::from_hours(8760);
const MIN_DURATION: SignedDuration = SignedDuration::from_secs(10);
/// The shortest time between renewals, each of which may restart pods.
const MIN_RENEWAL_INTERVAL: SignedDuration = SignedDuration::from_secs(5);

/// A subject alternative name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AltName {
    Dns(String),
    Ip(IpAddr),
}

impl AltName {
    pub fn checked(field: impl std::fmt::Display, text: &str) -> Result<Self, Problem> {
        let hint = || format!("{text:?} must be a DNS name or an IP address, without scheme, brackets or port");
        Self::parse(text).ok_or_else(|| Problem::invalid(field, hint()))
    }

    pub fn address(&self) -> Option<IpAddr> {
        if let Self::Ip(address) = self { Some(*address) } else { None }
    }

    /// Formats `host:port`, with brackets around an IPv6 address.
    pub fn with_port(&self, port: u16) -> String {
        self.address().map_or_else(|| format!("{self}:{port}"), |address| SocketAddr::new(address, port).to_string())
    }

    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(address) = text.parse() {
            return Some(Self::Ip(address));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let host = name.strip_prefix("*.").unwrap_or(&name);
        (DnsName::try_from(host).is_ok() && !host.ends_with('.')).then(|| Self::Dns(name.clone()))
    }
}

impl std::fmt::Display for AltName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(out),
            Self::Ip(address) => address.fmt(out),
        }
    }
}

/// The spec's lists become sets, so that reordering them doesn't reissue the certificate.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub is_ca: bool,
    pub common_name: String,
    pub groups: BTreeSet<String>,
    pub alt_names: BTreeSet<AltName>,
    pub usages: BTreeSet<Usage>,
    pub algorithm: KeyAlgorithm,
    pub duration: SignedDuration,
    pub renew_before: SignedDuration,
}

impl Profile {
    /// Returns a profile with this duration, and without names or usages. `field` is the duration's path, for errors.
    pub fn lasting(
        is_ca: bool,
        algorithm: KeyAlgorithm,
        field: &str,
        duration: &Option<String>,
        shortest: SignedDuration,
    ) -> Result<Self, Problem> {
        let duration = parse_duration(field, duration)?.unwrap_or(if is_ca { YEAR * 10 } else { YEAR });
        if duration < shortest || duration > YEAR * 100 {
            return Err(Problem::invalid(field, format!("must be from {shortest:#} to 876000h")));
        }
        Ok(Self {
            is_ca,
            common_name: String::new(),
            groups: BTreeSet::new(),
            alt_names: BTreeSet::new(),
            usages: BTreeSet::new(),
            algorithm,
            duration,
            renew_before: SignedDuration::from_secs(duration.as_secs() / 3),
        })
    }

    pub fn new(spec: &KubeCertificateSpec, default_common_name: String) -> Result<Self, Problem> {
        let algorithm = spec.key_algorithm.unwrap_or_default();
        let base = Self::lasting(spec.is_ca, algorithm, "spec.duration", &spec.duration, MIN_DURATION)?;
        let duration = base.duration;
        let renew_before = parse_duration("spec.renewBefore", &spec.renew_before)?;
        let renew_before = renew_before.unwrap_or(base.renew_before);
        if renew_before.is_zero() || renew_before > duration - MIN_RENEWAL_INTERVAL {
            let hint = format!("must be at least 1s, and at least 5s shorter than spec.duration ({duration:#})");
            return Err(Problem::invalid("spec.renewBefore", hint));
        }
        let alt_names =
            spec.sans.iter().enumerate().map(|(index, text)| AltName::checked(format!("spec.sans[{index}]"), text));
        Ok(Self {
            common_name: spec.common_name.clone().unwrap_or(default_common_name),
            groups: spec.groups.iter().cloned().collect(),
            alt_names: alt_names.collect::<Result<_, _>>()?,
            usages: match spec.usages.as_slice() {
                _ if spec.is_ca => BTreeSet::new(),
                [] => [Usage::Server, Usage::Client].into(),
                usages => usages.iter().copied().collect(),
            },
            renew_before,
            ..base
        })
    }
}

/// Rounds down to whole seconds, which is the precision of a certificate's dates.
pub fn parse_duration(field: &str, text: &Option<String>) -> Result<Option<SignedDuration>, Problem> {
    let Some(text) = text else { return Ok(None) };
    let parsed = text.parse::<kube::core::Duration>().ok().filter(|duration| !duration.is_negative());
    let seconds = parsed.and_then(|duration| i64::try_from(Duration::from(duration).as_secs()).ok());
    let hint = || format!("{text:?} must be a duration in hours, minutes or seconds, such as 8760h or 1h30m");
    seconds.map(|seconds| Some(SignedDuration::from_secs(seconds))).ok_or_else(|| Problem::invalid(field, hint()))
}
