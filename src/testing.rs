//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;

use crate::{
    api::version::Version,
    lifecycle::{Components, Datastore, Desired, EtcdFacts, Observed},
};

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn yaml<T: DeserializeOwned>(text: &str) -> T {
    serde_json::from_value(serde_saphyr::from_str(text).unwrap()).unwrap()
}

/// Returns a healthy control plane named `a`, on its own etcd, whose spec asks for nothing new.
pub fn observed() -> Observed {
    Observed {
        now: "2027-01-01T00:00:00Z".parse().unwrap(),
        name: "a".into(),
        is_suspended: false,
        desired: Desired {
            generation: Some(1),
            uid: "uid".into(),
            version: Version::parse("1.34.3").unwrap(),
            datastore: Datastore::Managed,
            is_ephemeral: false,
            encryption: None,
            has_encryption_flag: false,
            has_import: false,
            recovers_automatically: false,
            backs_up_before_upgrade: false,
            token_overlap: Default::default(),
            idle_after: None,
        },
        requests: Vec::new(),
        cancelled: Vec::new(),
        reported: Vec::new(),
        components: Components { is_serving: true, ..Default::default() },
        versions: Default::default(),
        etcd: EtcdFacts { has_quorum: true, has_volumes: true, ..Default::default() },
        marker: Default::default(),
        backups: Vec::new(),
        keys: Some(Default::default()),
        sleep: Default::default(),
        is_updating: false,
    }
}
