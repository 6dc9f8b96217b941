//! Derives a control plane's Prometheus samples from its status.

use kube::core::ObjectMeta;

use crate::{
    api::matryoshka::ControlPlaneStatus,
    runtime::{Figure, Sample},
};

pub fn samples(metadata: &ObjectMeta, status: &ControlPlaneStatus) -> Vec<Sample> {
    let state = &status.details;
    let condition = |type_| status.conditions.iter().find(|condition| condition.type_ == type_);
    let is_true = |type_| condition(type_).map(|condition| (condition.status == "True").into());
    let [created, first_ready, expiry, backup] =
        [&metadata.creation_timestamp, &state.first_ready_at, &state.certificates_expire_at, &state.last_backup_at]
            .map(|time| time.as_ref().map(|time| time.0.as_second()));
    let values = [
        (Figure::Ready, is_true("Ready")),
        (Figure::Available, is_true("Available")),
        (Figure::Asleep, Some(state.sleep.as_ref().is_some_and(|sleep| !sleep.stage.is_waking()).into())),
        (Figure::CertificateExpiry, expiry),
        (Figure::TimeToReady, first_ready.zip(created).map(|(ready, created)| ready - created)),
        (Figure::BackupAge, backup),
    ];
    let info = |version: &str| Sample { figure: Figure::Info, value: 1, label: Some(("version", version.into())) };
    let with_reason = [(Figure::UpToDate, "UpToDate"), (Figure::BackedUp, "BackedUp")].map(|(figure, type_)| {
        let label = Some(("reason", condition(type_)?.reason.as_str().into()));
        Some(Sample { figure, value: is_true(type_)?, label })
    });
    let unlabelled =
        values.into_iter().filter_map(|(figure, value)| Some(Sample { figure, value: value?, label: None }));
    unlabelled.chain(with_reason.into_iter().flatten()).chain(state.version.as_deref().map(info)).collect()
}
