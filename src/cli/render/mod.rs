//! `matryoshka render`: runs the operator's planning code on files instead of a cluster.

mod cluster;
mod objects;

use std::path::PathBuf;

use super::{Output, PlatformFlags, documents, schema};

#[derive(clap::Args)]
#[command(after_help = "\
Secrets, ConfigMaps and ControlPlaneClasses are read from the same input. Kinds of other projects are ignored. \
The output contains Secrets. Keys are generated on every run, unless the input includes the Secrets of an earlier run. \
--namespace applies to objects that have no namespace.")]
pub struct Arguments {
    /// A YAML or JSON file, a directory of them, or - for standard input. May be repeated.
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    platform: PlatformFlags,
}

pub fn run(arguments: Arguments, namespace: Option<&str>) -> anyhow::Result<()> {
    let mut documents = Vec::new();
    for path in &arguments.files {
        documents.extend(documents::read(path)?);
    }
    let rendered = cluster::render(documents, namespace, &arguments.platform.into())?;
    for warning in &rendered.warnings {
        eprintln!("warning: {warning}");
    }
    arguments.output.print(&rendered.objects)
}
