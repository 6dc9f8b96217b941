//! Measures a release build against a real API server. Run with `make bench`.

#[path = "../harness/mod.rs"]
mod harness;
mod hosts;
mod network;
mod operator;
mod scale;
mod sites;

use std::{process::ExitCode, time::Duration};

/// How long to wait for work whose end can't be observed, such as the first events of a watch.
const SETTLE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Results {
    has_missed: bool,
}

impl Results {
    fn report(&mut self, what: &str, value: f64, unit: &str, limit: Option<f64>) {
        self.print(what, value, unit, limit.map(|limit| (format!("at most {limit}"), value <= limit)));
    }

    fn report_at_least(&mut self, what: &str, value: f64, limit: f64) {
        self.print(what, value, "times", Some((format!("at least {limit}"), value >= limit)));
    }

    fn print(&mut self, what: &str, value: f64, unit: &str, target: Option<(String, bool)>) {
        self.has_missed |= matches!(target, Some((_, false)));
        let verdict = target.map(|(target, is_met)| format!("{target}: {}", if is_met { "met" } else { "MISSED" }));
        println!("{what:<60} {value:>8.2} {unit:<6} {}", verdict.unwrap_or_default());
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> ExitCode {
    let mut results = Results::default();
    let word = |index| std::env::args().nth(index).unwrap_or_default();
    match std::env::args().nth(1).as_deref() {
        Some("operator") => operator::measure(&mut results),
        Some("network") => network::measure(&mut results),
        Some("hosts") => hosts::measure(&mut results),
        Some("sites") => sites::measure(&mut results),
        Some("fleet") => scale::measure_operator(&mut results, word(2).parse().unwrap(), word(3).as_ref()),
        Some("plain-fleet") => scale::measure_baseline(&mut results, word(2).parse().unwrap(), word(3).as_ref()),
        _ => panic!("give operator, network, hosts or sites, or fleet or plain-fleet with a count and a directory"),
    }
    if results.has_missed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
