//! The command line, a file per command.

mod crds;
mod helper;
mod operator;
mod render;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use serde_json::Value;

use crate::render::{Settings, to_yaml};

/// Hosts Kubernetes control planes as pods.
#[derive(Parser)]
#[command(name = "matryoshka", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the controllers, in a pod or from a kubeconfig.
    Operator(operator::Arguments),
    /// Print the CustomResourceDefinitions.
    Crds(crds::Arguments),
    /// Print the objects that resources would produce, with no cluster.
    Render(render::Arguments),
    /// Print a completion script for a shell.
    Completions { shell: clap_complete::Shell },
    /// What runs inside the pods that the operator makes.
    #[command(subcommand, hide = true)]
    Helper(helper::Command),
}

/// Runs the `matryoshka` command with the process's arguments.
pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Operator(arguments) => block_on(operator::run(arguments)),
        Command::Crds(arguments) => crds::run(&arguments),
        Command::Render(arguments) => render::run(arguments),
        Command::Completions { shell } => completions(shell),
        Command::Helper(command) => block_on(helper::run(command)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", crate::runtime::describe(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

/// One thread is plenty for work that waits on an API server, and keeps the process small.
fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "matryoshka", &mut script);
    print(&script)
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &[u8]) -> anyhow::Result<()> {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

#[derive(Args)]
struct Output {
    /// YAML documents, or one JSON List.
    #[arg(short, long, value_enum, default_value_t = Format::Yaml, value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Yaml,
    Json,
}

impl Output {
    fn print(&self, objects: &[Value]) -> anyhow::Result<()> {
        let text = match self.output {
            Format::Yaml => objects.iter().map(|object| format!("---\n{}", to_yaml(object))).collect(),
            Format::Json => {
                format!("{:#}\n", serde_json::json!({"apiVersion": "v1", "kind": "List", "items": objects}))
            }
        };
        print(text.as_bytes())
    }
}

/// A release is built with the name of its own image.
const OWN_IMAGE: &str = match option_env!("MATRYOSHKA_IMAGE") {
    Some(image) => image,
    None => concat!("matryoshka:", env!("CARGO_PKG_VERSION")),
};

#[derive(Args)]
struct Platform {
    /// The operator's own image. It probes API servers that allow no anonymous health check.
    #[arg(long, default_value = OWN_IMAGE, value_name = "IMAGE")]
    helper_image: String,
}

impl From<Platform> for Settings {
    fn from(platform: Platform) -> Self {
        Self { helper_image: platform.helper_image }
    }
}
