//! Per-resource metrics. They are derived from the status, so they are the same after a restart or on another shard.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};

/// One of the gauges that a resource can have. `SERIES` gives each its name and its help text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figure {
    Ready,
    Available,
    UpToDate,
    Asleep,
    Info,
    CertificateExpiry,
    TimeToReady,
    BackedUp,
    /// The sample holds the time of the backup, and the age is computed at each scrape.
    BackupAge,
    EtcdSize,
    EtcdQuota,
}

const SERIES: [(Figure, &str, &str); 11] = [
    (Figure::Ready, "control_plane_ready", "1 while the control plane's Ready condition is true"),
    (Figure::Available, "control_plane_available", "1 while the control plane serves, even if its spec is refused"),
    (Figure::UpToDate, "control_plane_up_to_date", "1 while the UpToDate condition is true, labelled with its reason"),
    (Figure::Asleep, "control_plane_asleep", "1 while the control plane is asleep or falling asleep"),
    (Figure::Info, "control_plane_info", "Always 1, labelled with the API servers' version"),
    (
        Figure::CertificateExpiry,
        "control_plane_certificate_expiry_timestamp_seconds",
        "The earliest expiry time of the control plane's certificates",
    ),
    (Figure::TimeToReady, "control_plane_time_to_ready_seconds", "Time from creation until first ready"),
    (Figure::BackedUp, "control_plane_backed_up", "1 while the BackedUp condition is true, labelled with its reason"),
    (Figure::BackupAge, "backup_age_seconds", "Time since the control plane's last good backup started"),
    (Figure::EtcdSize, "etcd_size_bytes", "The largest member's database size, rounded up to 8 MiB"),
    (Figure::EtcdQuota, "etcd_quota_bytes", "The size at which etcd refuses writes"),
];

#[derive(Debug)]
pub struct Sample {
    pub figure: Figure,
    pub value: i64,
    /// An extra label, in addition to the namespace and the name.
    pub label: Option<(&'static str, Box<str>)>,
}

/// The samples of each resource, keyed by its namespace, name and UID.
#[derive(Debug, Default)]
pub(super) struct ResourceSamples(pub Mutex<BTreeMap<[String; 3], Box<[Sample]>>>);

impl Collector for ResourceSamples {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (resources, now) = (self.0.lock(), Timestamp::now().as_second());
        for (figure, metric_name, help) in SERIES {
            let mut family = encoder.encode_descriptor(metric_name, help, None, MetricType::Gauge)?;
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
