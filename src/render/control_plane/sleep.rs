//! Falling asleep and waking: how it is asked for, its position, and what runs in each stage.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Plan;
use crate::{
    api::{matryoshka::SleepStage, problem::Problem},
    net::gateway_mode::GatewayMode,
    pki,
};

/// Its value is a token, with [`UNTIL_WOKEN`] behind it or not.
pub const SLEEP_ANNOTATION: &str = "matryoshka.onmetal.de/sleep";
/// Its value is a token.
pub const WAKE_ANNOTATION: &str = "matryoshka.onmetal.de/wake";
/// It sleeps although it has nodes, and so no connection may wake it.
pub const UNTIL_WOKEN: &str = "@until-woken";

/// Stored, in the record: add fields with defaults, and never rename one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sleep {
    pub stage: SleepStage,
    pub since: Timestamp,
    /// The gateway's last note of use from before. Any other wakes it.
    pub last_use: Option<String>,
    pub is_until_woken: bool,
    /// The generation of the spec that it last ran with.
    pub generation: Option<i64>,
    /// Something has asked for it, and it waits for its pods to stop or for its place in the queue.
    #[serde(default)]
    pub is_called: bool,
}

impl Plan<'_> {
    pub fn sleep_stage(&self) -> Option<SleepStage> {
        self.record.sleep.as_ref().map(|sleep| sleep.stage)
    }

    /// Whether its API servers are stopped, or stopping.
    pub fn is_down(&self) -> bool {
        self.rests(true)
    }

    /// None if it never sleeps unasked.
    pub fn idle_after(&self) -> Option<Duration> {
        self.given_idle_after().ok().flatten().filter(|_| self.gateway().is_some()).map(|it| it.unsigned_abs())
    }

    fn given_idle_after(&self) -> Result<Option<SignedDuration>, Problem> {
        const FIELD: &str = "spec.sleep.idleAfter";
        match pki::parse_duration(FIELD, &self.spec.sleep.clone().unwrap_or_default().idle_after)? {
            None | Some(SignedDuration::ZERO) => Ok(None),
            Some(idle) if idle.as_secs() >= 10 && idle.as_hours() <= 8760 => Ok(Some(idle)),
            Some(_) => Err(Problem::invalid(FIELD, "must be from 10s to 8760h, or 0s for never")),
        }
    }

    pub(super) fn check_sleep(&mut self) -> Result<(), Problem> {
        if self.given_idle_after()?.is_some() && self.gateway().is_none() {
            self.ignored.push("spec.sleep.idleAfter: only the shared gateway can tell idleness, and wake it".into());
        }
        Ok(())
    }

    /// The controllers start last, so that the client that waits has the processor.
    pub(super) fn rests(&self, is_api_server: bool) -> bool {
        match self.sleep_stage() {
            Some(SleepStage::Stopping | SleepStage::Asleep) => true,
            Some(SleepStage::Starting) => !is_api_server,
            None | Some(SleepStage::Holding | SleepStage::Resuming) => false,
        }
    }

    /// An ephemeral one would lose its data.
    pub(super) fn etcd_rests(&self, is_ephemeral: bool) -> bool {
        self.sleep_stage() == Some(SleepStage::Asleep) && !self.is_being_saved && !is_ephemeral
    }

    pub(super) fn mode(&self) -> GatewayMode {
        match &self.record.sleep {
            Some(sleep) if sleep.stage == SleepStage::Starting || sleep.is_called => GatewayMode::Hold,
            Some(sleep) if sleep.stage != SleepStage::Resuming => {
                if sleep.is_until_woken {
                    GatewayMode::Refuse
                } else {
                    GatewayMode::HoldAndWake
                }
            }
            _ => {
                self.idle_after().map_or(GatewayMode::Forward, |idle| GatewayMode::ForwardAndReport(idle.as_secs() / 4))
            }
        }
    }
}
