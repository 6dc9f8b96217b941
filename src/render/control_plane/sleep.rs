//! Validates `spec.sleep`, which stops a control plane's pods while no client uses it.

use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;

use super::Plan;
use crate::{api::problem::Problem, pki};

impl Plan<'_> {
    /// Returns None if the control plane never goes to sleep by itself.
    pub fn idle_after(&self) -> Option<Duration> {
        match self.parse_idle_after() {
            Ok(Some(idle)) if self.gateway().is_some() => Some(idle.unsigned_abs()),
            _ => None,
        }
    }

    fn parse_idle_after(&self) -> Result<Option<SignedDuration>, Problem> {
        const FIELD: &str = "spec.sleep.idleAfter";
        match pki::parse_duration(FIELD, &self.spec.sleep.clone().unwrap_or_default().idle_after)? {
            None | Some(SignedDuration::ZERO) => Ok(None),
            Some(idle) if idle.as_secs() >= 10 && idle.as_hours() <= 8760 => Ok(Some(idle)),
            Some(_) => Err(Problem::invalid(FIELD, "must be from 10s to 8760h, or 0s for never")),
        }
    }

    pub(super) fn check_sleep(&mut self) -> Result<(), Problem> {
        if self.parse_idle_after()?.is_some() && self.gateway().is_none() {
            self.ignored
                .push("spec.sleep.idleAfter: needs spec.expose.type SharedGateway, which detects idleness".into());
        }
        Ok(())
    }
}
