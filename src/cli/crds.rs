//! `matryoshka crds`.

use anyhow::Context;
use serde_json::{Value, json};

use super::Output;
use crate::api::{KINDS, kind_names};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only these, by kind or plural.
    #[arg(value_name = "KIND")]
    kinds: Vec<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let find = |wanted: &String| {
        let singular = wanted.strip_suffix('s').unwrap_or(wanted);
        let found = KINDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(singular));
        found
            .map(|(_, crd)| json!(crd()))
            .with_context(|| format!("no kind {wanted:?}; choose from {}", kind_names().join(", ")))
    };
    let chosen: Vec<Value> = match arguments.kinds.as_slice() {
        [] => KINDS.iter().map(|(_, crd)| json!(crd())).collect(),
        kinds => kinds.iter().map(find).collect::<Result<_, _>>()?,
    };
    arguments.output.print(&chosen)
}
