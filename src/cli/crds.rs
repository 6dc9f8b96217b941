//! `matryoshka crds`: prints the CustomResourceDefinitions.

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
    let known_kinds = || KINDS.iter().chain(&THIRD_PARTY_KINDS);
    let find = |wanted: &String| {
        let kind = known_kinds().find(|(name, _)| {
            ["", "s", "es"].iter().any(|plural| wanted.eq_ignore_ascii_case(&format!("{name}{plural}")))
        });
        let names = || known_kinds().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        kind.map(|(_, crd)| json!(crd())).with_context(|| format!("unknown kind {wanted:?}; choose from {}", names()))
    };
    let crds: Vec<Value> = match arguments.kinds.as_slice() {
        [] => known_kinds().map(|(_, crd)| json!(crd())).collect(),
        kinds => kinds.iter().map(find).collect::<Result<_, _>>()?,
    };
    arguments.output.print(&crds)
}
