//! Decides whether a feature gate is on, from a binary's version and its final flags.

use super::{Flags, is_true, rules};
use crate::api::version::Version;

/// A feature gate, with the Kubernetes minor version in which it reached each stage. It is on by default from beta.
pub struct Gate {
    pub name: &'static str,
    pub alpha: u32,
    pub beta: u32,
    pub stable: Option<u32>,
}

impl Flags {
    /// Returns whether the gate is on. A stable gate is locked on, a gate's own setting overrides `AllAlpha` and
    /// `AllBeta`, and with `--emulated-version` the stages are those of the emulated version.
    pub fn has_feature(&self, gate: &Gate, version: &Version) -> bool {
        let gates = self.items("feature-gates");
        let setting = |name: &str| {
            let item = gates.iter().rfind(|item| rules::key("feature-gates", item) == name)?;
            Some(is_true(item.split_once('=')?.1.trim()))
        };
        let emulated = self.items("emulated-version").into_iter().find_map(|item| {
            item.trim_start_matches("kube=").trim_start_matches('v').strip_prefix("1.")?.parse::<u32>().ok()
        });
        let since = |minor: u32| emulated.map_or(version.since(minor), |emulated| emulated >= minor);
        if gate.stable.is_some_and(since) {
            true
        } else if since(gate.beta) {
            setting(gate.name).or(setting("AllBeta")).unwrap_or(true)
        } else {
            since(gate.alpha) && setting(gate.name).or(setting("AllAlpha")).unwrap_or(false)
        }
    }
}
