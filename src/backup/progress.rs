//! Reports a job's progress as lines in its log, which the CLI displays. This needs no writes to the host cluster.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub step: String,
    /// `done` and `total` are in bytes. Both are 0 for a step that can't measure its progress.
    pub done: u64,
    pub total: u64,
    #[serde(skip)]
    last_printed: Option<Instant>,
}

impl Progress {
    pub(super) fn begin(step: &str, total: u64) -> Self {
        let mut progress = Self { step: step.into(), done: 0, total, last_printed: None };
        progress.advance(0);
        progress
    }

    pub(super) fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        if self.last_printed.is_none_or(|time| time.elapsed() > Duration::from_millis(250)) {
            self.last_printed = Some(Instant::now());
            writeln!(std::io::stdout(), "{}", serde_json::json!(self)).ok();
        }
    }
}
