//! `matryoshka render`: the operator's planning, with files in place of a cluster.

mod products;
mod world;

use std::path::PathBuf;

use super::{Output, Platform, documents, schema};

#[derive(clap::Args)]
#[command(after_help = "\
Secrets, ConfigMaps and ControlPlaneClasses are taken from the same input, and other kinds are passed over. The output holds Secrets. \
Keys are new on every run, unless the input has the Secrets of an earlier one. \
--namespace is given to objects that name none.")]
pub struct Arguments {
    /// A YAML or JSON file, a directory of them, or - for standard input. May be repeated.
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    platform: Platform,
}

pub fn run(arguments: Arguments, namespace: Option<&str>) -> anyhow::Result<()> {
    let mut documents = Vec::new();
    for path in &arguments.files {
        documents.extend(documents::read(path)?);
    }
    let rendered = world::render(documents, namespace, &arguments.platform.into())?;
    for warning in &rendered.warnings {
        eprintln!("warning: {warning}");
    }
    arguments.output.print(&rendered.objects)
}
