//! Which version each component is to run now. The position in an upgrade is read from the pods.

use crate::api::{
    problem::{Problem, Reason},
    version::Version,
};

/// How many minors a kubelet may lag behind its API server.
const KUBELET_SKEW: i64 = 3;

pub struct Position {
    /// The newest API server that has been ready on this data.
    pub last_ran: Option<Version>,
    /// What the KubeAPIServer asks for.
    pub requested: Option<Version>,
    /// The oldest API server pod.
    pub oldest_server: Option<Version>,
    /// The oldest pod of any of the three components.
    pub oldest_pod: Option<Version>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Go,
    /// The API servers may move on if the kubelets allow it.
    AskKubelets,
    Stay(Problem),
}

impl Position {
    pub fn judge(&self, wanted: &Version) -> Verdict {
        let Some(ran) = &self.last_ran else { return Verdict::Go };
        let stay = |reason, why: String| Verdict::Stay(Problem::new(reason, format!("spec.version: {why}")));
        let (major, minor) = ran.release;
        match wanted.minors_after(ran) {
            _ if wanted < ran => stay(
                Reason::VersionRefused,
                format!("{wanted} is a downgrade: the data last ran {ran}. Set that or a later one"),
            ),
            0 => Verdict::Go,
            1 if self.requested.as_ref().is_some_and(|requested| requested.release == wanted.release) => Verdict::Go,
            1 => match self.oldest_pod.as_ref().filter(|oldest| oldest.release < ran.release) {
                Some(oldest) => stay(Reason::Upgrading, format!("{wanted} waits for the last pods of {oldest} to go")),
                None => Verdict::AskKubelets,
            },
            _ => stay(
                Reason::VersionRefused,
                format!("{wanted} skips a minor: the data last ran {ran}. Upgrade to {major}.{} first", minor + 1),
            ),
        }
    }

    /// The controller manager, the scheduler and kube-proxy may be no newer than any API server.
    pub fn for_clients(&self, servers: &Version) -> Version {
        match &self.last_ran {
            Some(ran) => self.oldest_server.iter().fold(ran, Ord::min).clone(),
            None => servers.clone(),
        }
    }
}

/// `nodes` has each node's name and the version of its kubelet.
pub fn check_kubelets(wanted: &Version, nodes: &[(String, String)]) -> Result<(), Problem> {
    let lags = |text: &str| {
        let version = Version::parse(text.split(['+', '-']).next().unwrap_or_default());
        version.is_ok_and(|version| wanted.minors_after(&version) > KUBELET_SKEW)
    };
    let old: Vec<_> = nodes.iter().filter(|(_, version)| lags(version)).collect();
    let Some((name, version)) = old.first() else { return Ok(()) };
    let others = if old.len() > 1 { format!(", and {} more", old.len() - 1) } else { String::new() };
    let message = format!(
        "spec.version: {wanted} would be over {KUBELET_SKEW} minors ahead of the kubelet of node {name:?} ({version}){others}. \
         Upgrade or delete those nodes"
    );
    Err(Problem::new(Reason::UpgradeHeld, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        Version::parse(text).unwrap()
    }

    fn position([last_ran, requested, oldest_server, oldest_pod]: [&str; 4]) -> Position {
        let given = |text| Version::parse(text).ok();
        let (last_ran, requested) = (given(last_ran), given(requested));
        Position { last_ran, requested, oldest_server: given(oldest_server), oldest_pod: given(oldest_pod) }
    }

    #[test]
    fn a_version_is_judged_against_what_the_data_last_ran() {
        let settled = ["1.33.4"; 4];
        for (at, wanted, verdict, clients) in [
            (["", "1.99.0", "1.99.0", "1.99.0"], "1.30.3", "Go", "1.30.3"),
            (settled, "1.33.5", "Go", "1.33.4"),
            (settled, "1.34.3", "AskKubelets", "1.33.4"),
            (["1.40.0"; 4], "1.41.0", "AskKubelets", "1.40.0"),
            (settled, "1.35.0", "skips a minor: the data last ran v1.33.4. Upgrade to 1.34 first", "1.33.4"),
            (settled, "2.0.0", "skips a minor", "1.33.4"),
            (settled, "1.33.3", "is a downgrade", "1.33.4"),
            (["1.33.4", "", "", ""], "1.32.3", "is a downgrade", "1.33.4"),
            // New API servers that haven't become ready: going back is allowed.
            (["1.33.4", "1.34.3", "1.33.4", "1.33.4"], "1.33.4", "Go", "1.33.4"),
            (["1.33.4", "1.34.3", "1.34.3", "1.33.4"], "1.34.3", "Go", "1.33.4"),
            // One has.
            (["1.34.3", "1.34.3", "1.33.4", "1.33.4"], "1.33.4", "is a downgrade", "1.33.4"),
            (["1.34.3", "1.34.3", "1.34.3", "1.33.4"], "1.34.3", "Go", "1.34.3"),
            (["1.34.3", "1.34.3", "1.34.3", "1.33.4"], "1.35.0", "waits for the last pods of v1.33.4", "1.34.3"),
        ] {
            let (position, wanted) = (position(at), version(wanted));
            assert!(format!("{:?}", position.judge(&wanted)).contains(verdict), "{at:?} to {wanted}");
            assert_eq!(position.for_clients(&wanted), version(clients), "{at:?} to {wanted}");
        }
    }

    #[test]
    fn a_kubelet_may_lag_by_three_minors() {
        let check = |kubelet: &str| check_kubelets(&version("1.34.3"), &[("a".into(), kubelet.into())]);
        assert!(check("v1.31.0").is_ok() && check("").is_ok());
        assert!(check("v1.30.9+k3s1").unwrap_err().message.contains("node \"a\" (v1.30.9+k3s1)"));
    }
}
