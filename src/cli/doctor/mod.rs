//! `matryoshka doctor`.

mod host;
mod tenant;

use std::{process::ExitCode, time::Duration};

use serde::Serialize;
use serde_json::json;

use super::{
    Format,
    host::Host,
    object_name,
    terminal::{self, Mark, plain, table},
};

const PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if a check fails. One that you lack the rights for is skipped.")]
pub struct Arguments {
    /// A control plane to check, after the host.
    #[arg(value_parser = object_name)]
    name: Option<String>,
    /// Print the findings as data.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
struct Finding {
    state: Mark,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cure: Option<String>,
}

impl Finding {
    fn good(message: impl Into<String>) -> Self {
        Self { state: Mark::Good, message: message.into(), cure: None }
    }

    fn warning(message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { state: Mark::Warning, message: message.into(), cure: Some(cure.into()) }
    }

    fn bad(message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { state: Mark::Bad, ..Self::warning(message, cure) }
    }
}

#[derive(Default, Serialize)]
struct Findings(Vec<Checked>);

#[derive(Serialize)]
struct Checked {
    check: String,
    #[serde(flatten)]
    finding: Finding,
}

impl Findings {
    fn add(&mut self, check: &str, finding: Finding) {
        self.0.push(Checked { check: check.into(), finding });
    }

    /// False if it failed.
    async fn check(&mut self, check: &str, work: impl Future<Output = anyhow::Result<Finding>>) -> bool {
        let late = |_| Err(anyhow::anyhow!("no answer in {} s", PATIENCE.as_secs()));
        let finding = tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(late).unwrap_or_else(|error| {
            let is_forbidden = matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 403);
            match is_forbidden {
                true => {
                    Finding { state: Mark::Skipped, message: "you lack the rights to check this".into(), cure: None }
                }
                false => Finding { state: Mark::Bad, message: super::describe(&error), cure: None },
            }
        });
        let has_passed = finding.state != Mark::Bad;
        self.add(check, finding);
        has_passed
    }

    fn text(&self) -> String {
        let rows = self.0.iter().flat_map(|Checked { check, finding }| {
            let cure = finding.cure.as_ref().map(|cure| vec![String::new(), format!("→ {}", plain(cure))]);
            [vec![format!("{} {check}", finding.state), plain(&finding.message)]].into_iter().chain(cure)
        });
        table(&rows.collect::<Vec<_>>())
    }
}

pub async fn run(arguments: Arguments, host: Host) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    let is_usable = host::examine(&host, arguments.name.is_none(), &mut findings).await;
    if let Some(name) = arguments.name.filter(|_| is_usable) {
        tenant::examine(&host, &host.control_plane(&name).await?, &mut findings).await;
    }
    match arguments.output {
        Some(format) => format.print_one(&json!({"checks": findings}))?,
        None => terminal::print(&findings.text())?,
    }
    Ok(ExitCode::from(u8::from(findings.0.iter().any(|each| each.finding.state == Mark::Bad))))
}
