//! The metrics of single resources. They follow from the status, so a restart or another shard gives the same.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figure {
    Ready,
    Asleep,
    Info,
    CertificateExpiry,
    TimeToReady,
    BackedUp,
    /// Given as the time of the backup.
    BackupAge,
    EtcdSize,
    EtcdQuota,
}

const SERIES: [(Figure, &str, &str); 9] = [
    (Figure::Ready, "control_plane_ready", "1 while its condition Ready is true"),
    (Figure::Asleep, "control_plane_asleep", "1 from falling asleep until it starts to wake"),
    (Figure::Info, "control_plane_info", "1, with the version of its API servers"),
    (
        Figure::CertificateExpiry,
        "control_plane_certificate_expiry_timestamp_seconds",
        "When the first of its certificates would expire",
    ),
    (Figure::TimeToReady, "control_plane_time_to_ready_seconds", "From its creation until it first was ready"),
    (Figure::BackedUp, "control_plane_backed_up", "1 while its condition BackedUp is true"),
    (Figure::BackupAge, "backup_age_seconds", "Since the snapshot of a control plane's last good backup began"),
    (Figure::EtcdSize, "etcd_size_bytes", "The largest member's database, rounded up to 8 MiB"),
    (Figure::EtcdQuota, "etcd_quota_bytes", "The size at which etcd refuses writes"),
];

#[derive(Debug)]
pub struct Sample {
    pub figure: Figure,
    pub value: i64,
    /// Beside the namespace and the name.
    pub label: Option<(&'static str, Box<str>)>,
}

/// By namespace, name and UID.
#[derive(Debug, Default)]
pub(super) struct Figures(pub Mutex<BTreeMap<[String; 3], Box<[Sample]>>>);

impl Collector for Figures {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (resources, now) = (self.0.lock(), Timestamp::now().as_second());
        for (figure, name, help) in SERIES {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for ([namespace, name, _], samples) in resources.iter() {
                let Some(sample) = samples.iter().find(|sample| sample.figure == figure) else { continue };
                let mut labels = vec![("namespace", namespace.as_str()), ("name", name)];
                labels.extend(sample.label.as_ref().map(|(key, value)| (*key, &**value)));
                let value = if figure == Figure::BackupAge { now - sample.value } else { sample.value };
                ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
