//! Upgrades Kubernetes: first the API servers, and then the controllers, which must not be newer than any API server.

use super::{Action, Observed, Operation, Outcome, Progress, Record, Request, Source, Stage, Step};
use crate::api::{
    matryoshka::OperationPhase,
    problem::{Problem, Reason},
    version::Version,
};

/// How many minors a kubelet may lag behind its API server.
const KUBELET_SKEW: i64 = 3;

/// The versions that run, as the pods' labels show them.
#[derive(Clone, Debug, Default)]
pub struct PodVersions {
    /// The newest API server that is ready.
    pub newest_ready: Option<Version>,
    /// The version in the KubeAPIServer's spec.
    pub requested: Option<Version>,
    pub oldest_server: Option<Version>,
    /// The oldest pod of any of the three components.
    pub oldest_pod: Option<Version>,
}

#[derive(Debug, PartialEq)]
pub enum VersionCheck {
    Allowed,
    NeedsKubeletCheck,
    Waiting(Problem),
    Refused(Problem),
}

impl PodVersions {
    /// Checks the wanted version against the `last` one that ran on the data.
    pub fn check(&self, last: Option<&Version>, wanted: &Version) -> VersionCheck {
        let Some(last) = last else { return VersionCheck::Allowed };
        let problem = |reason, why: String| Problem::new(reason, format!("spec.version: {wanted} {why}"));
        let refuse = |why: String| VersionCheck::Refused(problem(Reason::VersionRefused, why));
        let (major, minor) = last.release;
        match wanted.minors_after(last) {
            _ if wanted < last => {
                refuse(format!("is a downgrade: the cluster last ran {last}. Set that version or a later one"))
            }
            0 => VersionCheck::Allowed,
            // The KubeAPIServer already has the new minor, so this upgrade has passed its checks.
            1 if self.requested.as_ref().is_some_and(|requested| requested.release == wanted.release) => {
                VersionCheck::Allowed
            }
            // The previous upgrade must finish first, or its last pods would be two minors behind the API server.
            1 => match self.oldest_pod.as_ref().filter(|oldest| oldest.release < last.release) {
                Some(oldest) => VersionCheck::Waiting(problem(
                    Reason::Upgrading,
                    format!("waits for the last pods of {oldest} to stop"),
                )),
                None => VersionCheck::NeedsKubeletCheck,
            },
            _ => refuse(format!(
                "skips a minor version: the cluster last ran {last}. Upgrade to {major}.{} first",
                minor + 1
            )),
        }
    }

    /// Returns the version of the controller manager, the scheduler and kube-proxy. They must not be newer than any API
    /// server, so they get the older of the `last` version that was ready and the oldest API server pod's. A new
    /// control plane has no `last`, and uses the API servers' version.
    pub(super) fn for_controllers(&self, last: Option<&Version>, servers: &Version) -> Version {
        last.map_or(servers, |last| self.oldest_server.iter().fold(last, Ord::min)).clone()
    }
}

fn check(record: &Record, seen: &Observed) -> VersionCheck {
    seen.versions.check(record.last_version().as_ref(), &seen.desired.version)
}

pub(super) fn needs_kubelet_check(record: &Record, seen: &Observed) -> bool {
    check(record, seen) == VersionCheck::NeedsKubeletCheck
}

/// The API servers get the spec's version once an upgrade has passed its checks, and keep it even if a restore then
/// replaces that upgrade. Until then they keep the version that last ran.
pub(super) fn api_server_version(record: &Record, seen: &Observed) -> Version {
    let is_rolling = record.operation.as_ref().is_some_and(|operation| operation.stage >= Stage::RollingAPIServers);
    let has_begun = is_rolling || seen.versions.requested.as_ref() == Some(&seen.desired.version);
    // A control plane that starts from a backup of an earlier patch release goes straight to the spec's version,
    // because no image of the earlier patch may be available.
    let is_allowed = match check(record, seen) {
        VersionCheck::Refused(_) => false,
        check => has_begun || (record.is_starting_from_backup() && check == VersionCheck::Allowed),
    };
    match record.last_version() {
        Some(last) if !is_allowed => last,
        _ => seen.desired.version.clone(),
    }
}

/// Returns the upgrade that the spec asks for, unless it is running, or why the spec's version is refused.
pub(super) fn request(record: &Record, seen: &Observed) -> Result<Option<Request>, Problem> {
    if let VersionCheck::Refused(problem) = check(record, seen) {
        return Err(problem);
    }
    let action = Action::Upgrade(seen.desired.version.tag.clone());
    let is_running = record.operation.as_ref().is_some_and(|operation| operation.request.action == action);
    let is_needed = !is_running && record.last_version().is_some_and(|last| last < seen.desired.version);
    Ok(is_needed.then(|| Request::new("spec.version", Source::Spec, action)))
}

pub(super) fn start(record: &Record, request: Request, seen: &Observed) -> Operation {
    let stage = match check(record, seen) {
        // The API servers already have the version, as when a restore replaced an earlier attempt, so it is too late
        // for the checks and the backup.
        _ if api_server_version(record, seen) == seen.desired.version => Stage::RollingAPIServers,
        VersionCheck::Allowed => stage_after_checks(seen),
        _ => Stage::Checking,
    };
    Operation::new(request, stage, seen.now)
}

fn stage_after_checks(seen: &Observed) -> Stage {
    if seen.desired.backs_up_before_upgrade { Stage::BackingUp } else { Stage::RollingAPIServers }
}

/// Describes an upgrade of `field` to `version` whose backup isn't good yet, because of `problem`.
pub fn waiting_for_backup(field: &str, version: &Version, problem: &Problem) -> Problem {
    let (reason, advice) = match problem.reason.is_routine() {
        true => (Reason::Upgrading, ""),
        false => (Reason::UpgradeHeld, ". To upgrade without one, set spec.backup.beforeUpgrade to false"),
    };
    Problem::new(reason, format!("{field}: {version} waits for a backup: {problem}{advice}"))
}

/// Returns what the upgrade waits for, if it stays in its stage.
pub(super) fn advance(
    step: &mut Step,
    mut operation: Operation,
    result: Progress<Outcome>,
    seen: &Observed,
) -> Option<Problem> {
    let (record, wanted) = (&mut step.record, &seen.desired.version);
    if operation.request.action != Action::Upgrade(wanted.tag.clone()) {
        record.end_operation(OperationPhase::Cancelled, format!("spec.version has changed to {wanted}"), seen.now);
        return None;
    }
    let has_reached = |oldest: &Option<Version>| oldest.as_ref().is_some_and(|oldest| oldest >= wanted);
    let next = match (operation.stage, result) {
        (Stage::Checking, result) => match (check(record, seen), result) {
            (VersionCheck::Waiting(problem) | VersionCheck::Refused(problem), _) => return Some(problem),
            (VersionCheck::NeedsKubeletCheck, Progress::Waiting(problem)) => return Some(problem),
            _ => stage_after_checks(seen),
        },
        (Stage::BackingUp, Progress::Waiting(problem)) if seen.desired.backs_up_before_upgrade => {
            return Some(waiting_for_backup("spec.version", wanted, &problem));
        }
        (Stage::BackingUp, _) => Stage::RollingAPIServers,
        (Stage::RollingAPIServers, _)
            if has_reached(&record.last_version()) && has_reached(&seen.versions.oldest_server) =>
        {
            Stage::RollingControllers
        }
        (Stage::RollingControllers, _) if has_reached(&seen.versions.oldest_pod) => {
            record.end_operation(OperationPhase::Succeeded, format!("Upgraded to {wanted}"), seen.now);
            return None;
        }
        _ => return None,
    };
    operation.enter(next, seen.now);
    record.operation = Some(operation);
    None
}

pub(super) fn describe(stage: Stage, version: &str) -> String {
    let doing = match stage {
        Stage::Checking => "checking the kubelets' versions",
        Stage::BackingUp => "backing up the current data",
        Stage::RollingControllers => "step 2 of 2, the controller manager, the scheduler and kube-proxy",
        _ => "step 1 of 2, the API servers",
    };
    format!("upgrading to {version}: {doing}")
}

/// `nodes` has each node's name and the version of its kubelet.
pub fn check_kubelets(wanted: &Version, nodes: &[(String, String)]) -> Result<(), Problem> {
    let lags = |text: &str| {
        let version = Version::parse(text.split(['+', '-']).next().unwrap_or_default());
        version.is_ok_and(|version| wanted.minors_after(&version) > KUBELET_SKEW)
    };
    let lagging: Vec<_> = nodes.iter().filter(|(_, version)| lags(version)).collect();
    let Some((name, version)) = lagging.first() else { return Ok(()) };
    let others = if lagging.len() > 1 { format!(", and {} more", lagging.len() - 1) } else { String::new() };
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

    fn position(texts: [&str; 4]) -> (Option<Version>, PodVersions) {
        let [last, requested, oldest_server, oldest_pod] = texts.map(|text| Version::parse(text).ok());
        (last, PodVersions { newest_ready: None, requested, oldest_server, oldest_pod })
    }

    #[test]
    fn a_version_is_judged_against_what_the_data_last_ran() {
        let settled = ["1.33.4"; 4];
        for (at, wanted, verdict, clients) in [
            (["", "1.99.0", "1.99.0", "1.99.0"], "1.30.3", "Allowed", "1.30.3"),
            (settled, "1.33.5", "Allowed", "1.33.4"),
            (settled, "1.34.3", "NeedsKubeletCheck", "1.33.4"),
            (["1.40.0"; 4], "1.41.0", "NeedsKubeletCheck", "1.40.0"),
            (settled, "1.35.0", "skips a minor version: the cluster last ran v1.33.4. Upgrade to 1.34 first", "1.33.4"),
            (settled, "2.0.0", "skips a minor", "1.33.4"),
            (settled, "1.33.3", "is a downgrade", "1.33.4"),
            (["1.33.4", "", "", ""], "1.32.3", "is a downgrade", "1.33.4"),
            // New API servers that haven't become ready: going back is allowed.
            (["1.33.4", "1.34.3", "1.33.4", "1.33.4"], "1.33.4", "Allowed", "1.33.4"),
            (["1.33.4", "1.34.3", "1.34.3", "1.33.4"], "1.34.3", "Allowed", "1.33.4"),
            // A new API server has been ready.
            (["1.34.3", "1.34.3", "1.33.4", "1.33.4"], "1.33.4", "is a downgrade", "1.33.4"),
            (["1.34.3", "1.34.3", "1.34.3", "1.33.4"], "1.34.3", "Allowed", "1.34.3"),
            (["1.34.3", "1.34.3", "1.34.3", "1.33.4"], "1.35.0", "waits for the last pods of v1.33.4", "1.34.3"),
        ] {
            let ((last, pods), wanted) = (position(at), version(wanted));
            assert!(format!("{:?}", pods.check(last.as_ref(), &wanted)).contains(verdict), "{at:?} to {wanted}");
            assert_eq!(pods.for_controllers(last.as_ref(), &wanted), version(clients), "{at:?} to {wanted}");
        }
    }

    #[test]
    fn a_kubelet_may_lag_by_three_minors() {
        let check = |kubelet: &str| check_kubelets(&version("1.34.3"), &[("a".into(), kubelet.into())]);
        assert!(check("v1.31.0").is_ok() && check("").is_ok());
        assert!(check("v1.30.9+k3s1").unwrap_err().message.contains("node \"a\" (v1.30.9+k3s1)"));
    }
}
