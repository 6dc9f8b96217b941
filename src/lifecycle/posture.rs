//! Decides which of a control plane's workloads run, and at which versions. No other code makes that decision.

use super::{Observed, Record, Stage, upgrade};
use crate::api::{
    matryoshka::{Rebuild, SleepStage},
    version::Version,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Workloads {
    pub runs_api_servers: bool,
    /// The controller manager and the scheduler.
    pub runs_controllers: bool,
    /// Whether the members of the control plane's own Etcd run, if it has one.
    pub runs_etcd: bool,
    /// The data that the control plane's own Etcd has to load.
    pub rebuild: Option<Rebuild>,
    pub api_server_version: Version,
    pub controller_version: Version,
}

impl Workloads {
    /// Returns the workloads of a control plane that is awake and up to date.
    pub fn running(version: &Version) -> Self {
        let api_server_version = version.clone();
        let controller_version = version.clone();
        Self {
            runs_api_servers: true,
            runs_controllers: true,
            runs_etcd: true,
            rebuild: None,
            api_server_version,
            controller_version,
        }
    }
}

pub fn posture(record: &Record, seen: &Observed) -> Workloads {
    let sleep = record.sleep.as_ref().map(|sleep| sleep.stage);
    let is_asleep = matches!(sleep, Some(SleepStage::Stopping | SleepStage::Asleep));
    let runs_api_servers = !is_asleep && !record.is_stopped_by_operation() && !record.is_data_missing;
    let loading = record.operation.as_ref().filter(|operation| operation.stage == Stage::Loading);
    let loads_into_own_etcd = record.move_target().unwrap_or(&record.datastore).is_managed();
    let api_server_version = upgrade::api_server_version(record, seen);
    Workloads {
        runs_api_servers,
        // On a wake the controllers start last, so that the API server has the CPU to answer the waiting client.
        runs_controllers: runs_api_servers && sleep != Some(SleepStage::Starting),
        // An ephemeral etcd would lose its data if it stopped.
        runs_etcd: sleep != Some(SleepStage::Asleep) || !record.has_volumes() || seen.etcd.is_being_backed_up,
        rebuild: if loads_into_own_etcd { loading.map(|operation| operation.rebuild()) } else { None },
        controller_version: seen.versions.for_controllers(record.last_version().as_ref(), &api_server_version),
        api_server_version,
    }
}
