//! `matryoshka doctor`: checks the host cluster and optionally one control plane, and suggests a fix for each problem.

mod host;
mod tenant;

use std::{process::ExitCode, time::Duration};

use serde::Serialize;
use serde_json::json;

use super::{
    Format, object_name,
    terminal::{self, Mark, sanitize, table},
};
use crate::client::HostCluster;

const CHECK_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if a check fails. Checks that you lack permission for are skipped.")]
pub struct Arguments {
    /// Also check this control plane.
    #[arg(value_parser = object_name)]
    name: Option<String>,
    /// Print the results as YAML or JSON.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
struct Finding {
    state: Mark,
    message: String,
    /// The reason of the condition that this finding comes from, for scripts to match on.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(rename = "cure", skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

impl Finding {
    fn new(state: Mark, message: impl Into<String>) -> Self {
        Self { state, message: message.into(), reason: None, fix: None }
    }

    fn good(message: impl Into<String>) -> Self {
        Self::new(Mark::Good, message)
    }

    fn warning(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..Self::new(Mark::Warning, message) }
    }

    fn bad(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { state: Mark::Bad, ..Self::warning(message, fix) }
    }
}

#[derive(Default, Serialize)]
struct Findings(Vec<CheckResult>);

#[derive(Serialize)]
struct CheckResult {
    check: String,
    #[serde(flatten)]
    finding: Finding,
}

impl Findings {
    fn add(&mut self, check: &str, finding: Finding) {
        self.0.push(CheckResult { check: check.into(), finding });
    }

    /// Runs a check and records its result. Returns false if the check failed.
    async fn check(&mut self, check: &str, work: impl Future<Output = anyhow::Result<Finding>>) -> bool {
        let timed_out = |_| Err(anyhow::anyhow!("timed out after {} s", CHECK_TIMEOUT.as_secs()));
        let result = tokio::time::timeout(CHECK_TIMEOUT, work).await.unwrap_or_else(timed_out);
        let finding = result.unwrap_or_else(|error| match error.downcast_ref() {
            Some(kube::Error::Api(status)) if status.code == 403 => {
                Finding::new(Mark::Skipped, "you lack permission to check this")
            }
            _ => Finding::new(Mark::Bad, super::describe(&error)),
        });
        let has_passed = finding.state != Mark::Bad;
        self.add(check, finding);
        has_passed
    }

    fn text(&self) -> String {
        let rows = self.0.iter().flat_map(|CheckResult { check, finding }| {
            let fix = finding.fix.as_ref().map(|fix| vec![String::new(), format!("→ {}", sanitize(fix))]);
            [vec![format!("{} {check}", finding.state), sanitize(&finding.message)]].into_iter().chain(fix)
        });
        table(&rows.collect::<Vec<_>>())
    }
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    let is_usable = host::check(&host, arguments.name.is_none(), &mut findings).await;
    if let Some(name) = arguments.name
        && is_usable
    {
        let mut control_plane = host.control_plane(&name).await?;
        host.mark_stale(std::slice::from_mut(&mut control_plane)).await?;
        tenant::check(&host, &control_plane, &mut findings).await;
    }
    match arguments.output {
        Some(format) => format.print_one(&json!({"checks": findings}))?,
        None => terminal::print(&findings.text())?,
    }
    Ok(ExitCode::from(u8::from(findings.0.iter().any(|result| result.finding.state == Mark::Bad))))
}
