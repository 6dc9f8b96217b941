//! A bash script for a host. Its text is fixed, and all that comes from a spec is a quoted variable.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::quote;
use crate::util::hash::short_hash;

const RUNNER: &str = include_str!("scripts/runner.sh");

#[derive(Clone)]
pub struct Script {
    body: &'static str,
    pub(super) deadline: Duration,
    /// The script runs again when these change.
    inputs: String,
    /// And not when these do.
    context: String,
    /// Kept out of any output that we quote.
    pub(super) secrets: Vec<String>,
}

/// The file's path, mode and content.
pub type File = (String, String, Vec<u8>);

/// By way of `set`, as bash garbles some control characters in an array's literal.
fn array<T: AsRef<str>>(name: &str, values: impl IntoIterator<Item = T>) -> String {
    let words: Vec<String> = values.into_iter().map(|value| quote(value.as_ref())).collect();
    format!("set -- {}\n{name}=(\"$@\")\n", words.join(" "))
}

fn file_array(files: impl IntoIterator<Item = File>) -> String {
    array("files", files.into_iter().flat_map(|(path, mode, content)| [path, mode, BASE64_STANDARD.encode(content)]))
}

impl Script {
    pub(super) const NEEDS_TOKEN: u32 = 75;

    pub(super) fn new(body: &'static str, minutes: u64) -> Self {
        let deadline = Duration::from_mins(minutes);
        Self { body, deadline, inputs: String::new(), context: String::new(), secrets: Vec::new() }
    }

    pub(super) fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.inputs += &format!("{name}={}\n", quote(&value.to_string()));
        self
    }

    pub(super) fn with_list<T: AsRef<str>>(mut self, name: &str, values: impl IntoIterator<Item = T>) -> Self {
        self.inputs += &array(name, values);
        self
    }

    /// For `put_files`.
    pub(super) fn with_files(mut self, files: impl IntoIterator<Item = File>) -> Self {
        self.inputs += &file_array(files);
        self
    }

    pub(super) fn knowing_files(mut self, files: impl IntoIterator<Item = File>) -> Self {
        self.context += &file_array(files);
        self
    }

    pub(super) fn knowing(mut self, name: &str, value: impl ToString) -> Self {
        self.context += &format!("{name}={}\n", quote(&value.to_string()));
        self
    }

    pub(super) fn takes_token(&self) -> bool {
        self.body.contains("$token")
    }

    /// Whether it must be told what the cluster's kubelet configuration says about cgroup v1.
    pub fn needs_kubelet_config(&self) -> bool {
        self.context.lines().any(|line| line == "allows_cgroup_v1=unknown")
    }

    pub fn with_kubelet_config(self, config: &Value) -> Self {
        self.knowing("allows_cgroup_v1", config["failCgroupV1"] == false)
    }

    pub fn with_token(mut self, token: &str) -> Self {
        self.secrets.extend(token.split('.').skip(1).map(String::from));
        self.knowing("token", token)
    }

    /// It leaves out the script's own text, so that a new operator doesn't rerun every step on every host.
    pub fn digest(&self) -> String {
        short_hash(&self.inputs, 16)
    }

    /// Also changes with what the script only knows.
    pub(super) fn full_digest(&self) -> String {
        short_hash([&*self.inputs, &self.context].concat(), 16)
    }

    /// For a person to run, on a host that we don't manage. The body may use only `fail` of the runner.
    pub fn standalone(&self) -> String {
        let fail = r#"fail() { echo "error: $*" >&2; exit 1; }"#;
        format!("#!/usr/bin/env bash\nset -eo pipefail\n{}{}{fail}\n\n{}\nstep\n", self.inputs, self.context, self.body)
    }

    /// The last line starts it, so a script that is cut off on its way does nothing.
    pub(super) fn text(&self) -> String {
        format!("{}{}digest={}\n{RUNNER}\n{}\nmain\n", self.inputs, self.context, self.digest(), self.body)
    }
}
