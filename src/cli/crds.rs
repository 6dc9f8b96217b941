//! `matryoshka crds`.

use anyhow::Context;
use serde_json::{Value, json};

use super::Output;
use crate::api::{KINDS, THIRD_PARTY_KINDS};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print only these CRDs, named by kind or plural. Default: all.
    #[arg(value_name = "KIND")]
    kinds: Vec<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let all = || KINDS.iter().chain(&THIRD_PARTY_KINDS);
    let find = |wanted: &String| {
        let found = all()
            .find(|(name, _)| ["", "s", "es"].iter().any(|end| wanted.eq_ignore_ascii_case(&format!("{name}{end}"))));
        let names = || all().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        found.map(|(_, crd)| json!(crd())).with_context(|| format!("unknown kind {wanted:?}; choose from {}", names()))
    };
    let chosen: Vec<Value> = match arguments.kinds.as_slice() {
        [] => all().map(|(_, crd)| json!(crd())).collect(),
        kinds => kinds.iter().map(find).collect::<Result<_, _>>()?,
    };
    arguments.output.print(&chosen)
}
