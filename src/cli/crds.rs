//! `matryoshka crds`.

use serde_json::{Value, json};

use super::Output;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only these, by kind or plural.
    #[arg(value_name = "KIND")]
    kinds: Vec<String>,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let all = crate::api::crds();
    let find = |wanted: &String| {
        let mut names = all.iter().map(|crd| &crd.spec.names);
        let known: Vec<&str> = names.clone().map(|each| each.kind.as_str()).collect();
        let index = names.position(|each| each.kind.eq_ignore_ascii_case(wanted) || each.plural == *wanted);
        index
            .map(|index| json!(all[index]))
            .ok_or_else(|| anyhow::anyhow!("no kind {wanted:?}; choose from {}", known.join(", ")))
    };
    let chosen: Vec<Value> = match arguments.kinds.as_slice() {
        [] => all.iter().map(|crd| json!(crd)).collect(),
        kinds => kinds.iter().map(find).collect::<Result<_, _>>()?,
    };
    arguments.output.print(&chosen)
}
