//! `matryoshka render`: the operator's planning, with files in place of a cluster.

mod documents;
mod schema;
mod world;

use std::path::PathBuf;

use super::{Output, Platform};

#[derive(clap::Args)]
#[command(after_help = "\
Secrets and ConfigMaps are taken from the same input, and other kinds are passed over. The output holds Secrets. \
A KubeCertificate gets a new key on every run, unless the input has the Secret from an earlier one.")]
pub struct Arguments {
    /// A YAML or JSON file, a directory of them, or - for standard input. May be repeated.
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The namespace of objects that name none.
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    platform: Platform,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut documents = Vec::new();
    for path in &arguments.files {
        documents.extend(documents::read(path)?);
    }
    let rendered = world::render(documents, arguments.namespace.as_deref(), &arguments.platform.into())?;
    for warning in &rendered.warnings {
        eprintln!("warning: {warning}");
    }
    arguments.output.print(&rendered.objects)
}
