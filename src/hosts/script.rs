//! A bash script for a host. The script's text is fixed, and values from a spec are passed only as quoted variables.
//!
//! A script defines the function `step`. The runner, `scripts/runner.sh`, calls it once for each hash of the inputs.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::quote;
use crate::util::hash::short_hash;

const RUNNER: &str = include_str!("scripts/runner.sh");

#[derive(Clone)]
pub struct Script {
    body: &'static str,
    pub(super) timeout: Duration,
    /// Variable assignments. The script runs again when they change.
    inputs: String,
    /// Variable assignments whose changes don't make the script run again.
    context: String,
    /// Strings that are redacted from the output in messages.
    pub(super) secrets: Vec<String>,
}

/// The file's path, mode and content.
pub type File = (String, String, Vec<u8>);

/// Assigns an array through `set`, because bash garbles some control characters in an array literal.
fn array<T: AsRef<str>>(name: &str, values: impl IntoIterator<Item = T>) -> String {
    let words: Vec<String> = values.into_iter().map(|value| quote(value.as_ref())).collect();
    format!("set -- {}\n{name}=(\"$@\")\n", words.join(" "))
}

fn file_array(files: impl IntoIterator<Item = File>) -> String {
    array("files", files.into_iter().flat_map(|(path, mode, content)| [path, mode, BASE64_STANDARD.encode(content)]))
}

impl Script {
    /// The exit code with which a script asks to be run again with a bootstrap token.
    pub(super) const NEEDS_TOKEN: u32 = 75;

    pub(super) fn new(body: &'static str, timeout_minutes: u64) -> Self {
        let timeout = Duration::from_mins(timeout_minutes);
        Self { body, timeout, inputs: String::new(), context: String::new(), secrets: Vec::new() }
    }

    pub(super) fn input(mut self, name: &str, value: impl ToString) -> Self {
        self.inputs += &format!("{name}={}\n", quote(&value.to_string()));
        self
    }

    pub(super) fn input_list<T: AsRef<str>>(mut self, name: &str, values: impl IntoIterator<Item = T>) -> Self {
        self.inputs += &array(name, values);
        self
    }

    /// Sets the files that the shell function `put_files` writes.
    pub(super) fn input_files(mut self, files: impl IntoIterator<Item = File>) -> Self {
        self.inputs += &file_array(files);
        self
    }

    pub(super) fn context_files(mut self, files: impl IntoIterator<Item = File>) -> Self {
        self.context += &file_array(files);
        self
    }

    pub(super) fn context(mut self, name: &str, value: impl ToString) -> Self {
        self.context += &format!("{name}={}\n", quote(&value.to_string()));
        self
    }

    pub(super) fn takes_token(&self) -> bool {
        self.body.contains("$token")
    }

    /// Whether the host's spec leaves open if the kubelet may run on cgroup v1. The caller then reads the cluster's
    /// KubeletConfiguration, and passes it to [`Self::with_kubelet_config`].
    pub fn needs_kubelet_config(&self) -> bool {
        self.context.lines().any(|line| line == "allows_cgroup_v1=unknown")
    }

    pub fn with_kubelet_config(self, config: &Value) -> Self {
        self.context("allows_cgroup_v1", config["failCgroupV1"] == false)
    }

    /// A bootstrap token has the form `ID.SECRET`. The ID is public, so only the second part is redacted.
    pub fn with_token(mut self, token: &str) -> Self {
        self.secrets.extend(token.split('.').skip(1).map(String::from));
        self.context("token", token)
    }

    /// Hashes the inputs but not the script's text, so that a new operator version doesn't rerun steps on every host.
    pub fn digest(&self) -> String {
        short_hash(&self.inputs, 16)
    }

    /// Hashes both the inputs and the context.
    pub(super) fn full_digest(&self) -> String {
        short_hash([&*self.inputs, &self.context].concat(), 16)
    }

    /// Returns a script that a person runs on an unmanaged host. Of the runner's functions, only `fail` is available.
    pub fn standalone(&self) -> String {
        let fail = r#"fail() { echo "error: $*" >&2; exit 1; }"#;
        format!("#!/usr/bin/env bash\nset -eo pipefail\n{}{}{fail}\n\n{}\nstep\n", self.inputs, self.context, self.body)
    }

    /// Returns the text to send to the host. Only its last line starts the step, so a truncated transfer runs nothing.
    pub(super) fn text(&self) -> String {
        format!("{}{}digest={}\n{RUNNER}\n{}\nmain\n", self.inputs, self.context, self.digest(), self.body)
    }
}
