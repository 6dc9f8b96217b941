//! The operator's flags for leader election.

use std::time::Duration;

use anyhow::ensure;
use clap::{ArgAction, builder::NonEmptyStringValueParser};
use kube::Api;

use super::{connection::Connection, object_name};
use crate::{
    render::control_plane::SITES_LEASE,
    runtime::lease::{Election, Times},
};

#[derive(clap::Args)]
#[group(id = "election")]
pub struct Arguments {
    /// Reconcile only while holding a Lease, so that several replicas can run.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(default_value_t = false, default_missing_value = "true")]
    leader_elect: bool,
    /// The Lease's name. The default matches onmetal's original operator, so that the two are never active together.
    #[arg(long, default_value = "ac80ddf4.onmetal.de", value_parser = object_name, value_name = "NAME")]
    leader_election_id: String,
    /// The Lease's namespace. Default: the pod's or the context's namespace.
    #[arg(long, value_parser = object_name, value_name = "NAMESPACE")]
    leader_election_namespace: Option<String>,
    /// The Lease holder's identity, which must be unique among running operators. With the form pod/NAMESPACE/NAME/UID,
    /// the leader resumes immediately after a crash, and a standby takes over soon after the pod is deleted. Default: a
    /// new identity at each start.
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), value_name = "NAME")]
    leader_election_identity: Option<String>,
    /// How long a standby waits before it takes over from a leader that has stopped renewing the Lease.
    #[arg(long, default_value = "120s", value_parser = seconds, value_name = "DURATION")]
    // A tenant's sites controller gets the times of Kubernetes' own controllers, because it waits this long after each
    // restore. Its pod can't pass them as flags, as it may still run the image of a release that lacks those.
    #[arg(default_value_if("leader_election_id", SITES_LEASE, "15s"))]
    leader_elect_lease_duration: Duration,
    /// How long the leader keeps working while it can't renew the Lease. After that it exits.
    #[arg(long, default_value = "90s", value_parser = seconds, value_name = "DURATION")]
    #[arg(default_value_if("leader_election_id", SITES_LEASE, "10s"))]
    leader_elect_renew_deadline: Duration,
    /// How long the leader waits between renewals.
    #[arg(long, default_value = "2s", value_parser = seconds, value_name = "DURATION")]
    leader_elect_retry_period: Duration,
}

/// Accepts only whole seconds, because a Lease stores its duration in seconds.
fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse::<kube::core::Duration>().ok().filter(|time| !time.is_negative()).map(Duration::from);
    time.filter(|time| time.subsec_nanos() == 0 && (1..=3600).contains(&time.as_secs()))
        .ok_or("give whole seconds from 1s to 1h, such as 90s or 2m")
}

impl Arguments {
    pub fn times(&self) -> anyhow::Result<Times> {
        let lease_duration = self.leader_elect_lease_duration;
        let renew_deadline = self.leader_elect_renew_deadline;
        let retry_period = self.leader_elect_retry_period;
        ensure!(
            renew_deadline < lease_duration,
            "--leader-elect-renew-deadline: {renew_deadline:?} must be shorter than --leader-elect-lease-duration, which \
             is {lease_duration:?}, so that a leader stops before another starts"
        );
        ensure!(
            retry_period * 3 <= renew_deadline,
            "--leader-elect-retry-period: {retry_period:?} must be at most a third of --leader-elect-renew-deadline, \
             which is {renew_deadline:?}, so that a failed renewal can be tried again"
        );
        Ok(Times { lease_duration, renew_deadline, retry_period })
    }

    /// The election's client doesn't retry, because a late renewal must count as a failed one.
    pub fn election(&self, connection: &Connection, default_identity: &str) -> anyhow::Result<Option<Election>> {
        if !self.leader_elect {
            return Ok(None);
        }
        let namespace = self.leader_election_namespace.clone().unwrap_or(connection.namespace());
        let leases = Api::namespaced(connection.client_without_retries()?, &namespace);
        let identity = self.leader_election_identity.as_deref().unwrap_or(default_identity);
        Ok(Some(Election::new(leases, self.leader_election_id.clone(), identity.into(), self.times()?)))
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn a_tenants_sites_controller_has_a_short_lease() {
        for (id, expected) in [("other", [120, 90]), (SITES_LEASE, [15, 10])] {
            let command = Arguments::augment_args(Command::new("operator"));
            let matches = command.get_matches_from(["operator", "--leader-election-id", id]);
            let times = Arguments::from_arg_matches(&matches).unwrap().times().unwrap();
            assert_eq!([times.lease_duration, times.renew_deadline].map(|time| time.as_secs()), expected);
        }
    }
}
