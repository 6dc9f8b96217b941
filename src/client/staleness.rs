//! Finds out whether an operator still keeps a control plane's status current. The status is written only when it
//! changes, so its age says nothing. The operator's Lease does.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp},
};
use kube::Api;

use super::{ControlPlaneView, HostCluster};

/// The reason of the conditions that no operator has kept current.
pub const NO_OPERATOR: &str = "NoOperator";
/// Allows for a change of leader, and for the clock of this machine.
const GRACE: SignedDuration = SignedDuration::from_secs(15);

impl HostCluster {
    /// Sets the conditions to `Unknown` in each control plane whose operator no longer holds its Lease.
    pub async fn mark_stale(&self, control_planes: &mut [ControlPlaneView]) -> kube::Result<()> {
        let mut verdicts = BTreeMap::new();
        for status in control_planes.iter_mut().map(|control_plane| &mut control_plane.status) {
            let Some(lease) = status.details.operator_lease.clone() else { continue };
            if !verdicts.contains_key(&lease) {
                verdicts.insert(lease.clone(), self.is_held(&lease).await?);
            }
            for condition in status.conditions.iter_mut().filter(|_| !verdicts[&lease]) {
                let (status, reason) = (&condition.status, &condition.reason);
                condition.message =
                    format!("no operator holds the Lease {lease}; the last status was {status} ({reason})");
                (condition.status, condition.reason) = ("Unknown".into(), NO_OPERATOR.into());
            }
        }
        Ok(())
    }

    async fn is_held(&self, lease: &str) -> kube::Result<bool> {
        let (namespace, name) = lease.split_once('/').unwrap_or_default();
        let spec = match Api::<Lease>::namespaced(self.client.clone(), namespace).get(name).await {
            // The chart lets every user read the Lease, so a refusal means that it has been uninstalled.
            Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => return Ok(false),
            found => found?.spec.unwrap_or_default(),
        };
        let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or_default().into());
        Ok(spec.renew_time.is_some_and(|renewed| Timestamp::now().duration_since(renewed.0) < duration + GRACE))
    }
}
