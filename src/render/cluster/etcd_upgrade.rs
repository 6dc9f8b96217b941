//! Keeps a bare-metal Cluster's etcd from upgrading to a new minor from a patch version that doesn't support it.
//!
//! kubeadm upgrades etcd along with Kubernetes, but the etcd patch versions that it installs are too old to upgrade
//! from. So the members first get a later patch version, and only then do the hosts get the new Kubernetes version.

use super::Plan;
use crate::{
    api::{
        problem::{Problem, Reason},
        version::Version,
    },
    render::versions,
};

const TAG_FIELD: &str = "spec.kubeadm.ClusterConfiguration.etcd.local.imageTag";

/// An etcd member, as read from its static pod.
pub struct EtcdMember {
    pub version: Version,
    pub is_ready: bool,
}

impl EtcdMember {
    /// Returns None if the image's tag is not a version.
    pub fn new(image: &str, is_ready: bool) -> Option<Self> {
        let (_, tag) = image.split('@').next()?.rsplit_once(':')?;
        Some(Self { version: version_of_tag(tag)?, is_ready })
    }
}

/// The suffix in `3.5.26-0` is the image's build number, and not a pre-release.
fn version_of_tag(tag: &str) -> Option<Version> {
    Version::parse(tag.split(['-', '_']).next()?).ok()
}

/// Why the hosts can't get the spec's version yet.
#[derive(Debug)]
pub struct EtcdHold {
    pub problem: Problem,
    /// The image tag that the etcd members must get first.
    pub patch: Option<String>,
}

impl Plan<'_> {
    fn etcd_tag(&self) -> Option<&str> {
        let tag = self.spec.kubeadm.as_ref()?.pointer("/ClusterConfiguration/etcd/local/imageTag")?;
        tag.as_str().filter(|tag| !tag.is_empty())
    }

    /// Checks the etcd members before the hosts are upgraded to the spec's version, which is a new minor.
    pub fn check_etcd_for_upgrade(&self, members: &[EtcdMember]) -> Result<(), EtcdHold> {
        let default = kubeadms_etcd(&self.version);
        let wait = |what: String, patch| {
            let message = format!("spec.version: {} waits until every etcd member {what}", self.version);
            Err(EtcdHold { problem: Problem::new(Reason::Upgrading, message), patch })
        };
        // While the upgrade waits, the patch that is being rolled out stays in force, so that no host drops that step.
        let earlier_patch = || self.record.as_ref().and_then(|record| record.etcd_patch.clone());
        // A member's pod is absent for a moment while its image changes.
        let is_complete = members.len() >= self.masters.len();
        let oldest = if is_complete { members.iter().map(|member| &member.version).min() } else { None };
        let Some(oldest) = oldest else {
            // Members whose tag isn't a version are never listed, so waiting for them would never end.
            let is_unversioned = self.etcd_tag().is_some_and(|tag| version_of_tag(tag).is_none());
            return if is_unversioned { Ok(()) } else { wait("has a pod".into(), earlier_patch()) };
        };
        if oldest.release >= default.release {
            return Ok(());
        }
        if let Some(tag) = self.etcd_tag() {
            // kubeadm's upgrade reads the tag from the configuration in the cluster. A new tag is stored there only
            // after the hosts have applied it.
            return match version_of_tag(tag).is_none_or(|pinned| members.iter().all(|member| member.version == pinned))
            {
                true => Ok(()),
                false => wait(format!("runs {tag}"), None),
            };
        }
        match versions::check_etcd_upgrade(oldest, &default) {
            Ok(()) if members.iter().all(|member| member.is_ready) => Ok(()),
            // The last member to get the patch may still be starting.
            Ok(()) => wait("is ready".into(), earlier_patch()),
            Err(_) if default.minors_after(oldest) == 1 => {
                let tag = image_tag(&versions::oldest_upgradable_etcd(oldest));
                wait(format!("runs {tag}, which etcd's next minor requires"), Some(tag))
            }
            Err(_) => Err(EtcdHold { problem: refusal(oldest, &default), patch: None }),
        }
    }

    /// Checks the etcd members before any change to a control-plane host that should run `version`.
    pub fn check_etcd_for_host(&self, version: &Version, members: &[EtcdMember]) -> Result<(), Problem> {
        let wanted = self.etcd_tag().map_or(Some(kubeadms_etcd(version)), version_of_tag);
        let Some((oldest, wanted)) = members.iter().map(|member| &member.version).min().zip(wanted) else {
            return Ok(());
        };
        // Once a member has the new minor, the others must follow.
        let has_begun = members.iter().any(|member| member.version.release == wanted.release);
        // A kubeadm that is newer than the version table may have installed a later etcd than the table says.
        let is_unknown = self.etcd_tag().is_none()
            && Version::parse(versions::NEWEST_KUBERNETES.newest_patch)
                .is_ok_and(|known| version.release > known.release)
            && oldest.release > wanted.release;
        if has_begun || is_unknown || versions::check_etcd_upgrade(oldest, &wanted).is_ok() {
            return Ok(());
        }
        Err(refusal(oldest, &wanted))
    }
}

/// Returns the etcd version for a Kubernetes version. Only its minor matches what kubeadm installs.
fn kubeadms_etcd(kubernetes: &Version) -> Version {
    Version::parse(versions::kubernetes(kubernetes).etcd).expect("a test parses every version in the tables")
}

fn image_tag(version: &Version) -> String {
    format!("{}-0", version.tag.trim_start_matches('v'))
}

fn refusal(oldest: &Version, wanted: &Version) -> Problem {
    let (major, minor) = wanted.release;
    let first = image_tag(&versions::oldest_upgradable_etcd(oldest));
    let message = format!(
        "{TAG_FIELD}: etcd can't go from {oldest} to {major}.{minor}. Set the Cluster's tag to {first}, and from \
         there raise it by one minor at a time"
    );
    Problem::new(Reason::UpgradeHeld, message)
}
