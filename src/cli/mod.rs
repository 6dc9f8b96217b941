//! The command line. Each command has its own file.

mod access;
mod backup;
mod backups;
mod clone;
mod connect;
mod connection;
mod convert;
mod crds;
mod create;
mod daemon;
mod delete;
mod doctor;
mod documents;
mod election;
mod etcdctl;
mod follow;
mod gateway;
mod helper;
mod host;
mod images;
mod join_command;
mod kubeconfig;
mod list;
mod login;
mod operator;
mod recover;
mod render;
mod restore;
mod rotate;
mod schema;
mod sleep;
mod status;
mod stored_backups;
mod terminal;
mod undelete;

use std::process::ExitCode;

use clap::{ArgAction, Args, CommandFactory, Parser, Subcommand, ValueEnum};
use k8s_openapi::jiff::SignedDuration;
use serde_json::{Value, json};

use crate::{
    api::{names, problem::Problem},
    render::{Settings, backup::StoreSettings, gateway::Gateway},
    util::encoding::to_yaml,
};

/// Runs Kubernetes control planes as pods in a host cluster.
#[derive(Parser)]
#[command(name = "matryoshka", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    host: host::HostOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Create a control plane, and show each component as it starts.
    Create(create::Arguments),
    /// List the control planes.
    #[command(alias = "ls")]
    List(list::Arguments),
    /// Show a control plane's components and certificates as a tree.
    Status(status::Arguments),
    /// Print a control plane's admin kubeconfig, or a short-lived kubeconfig for a user.
    Kubeconfig(kubeconfig::Arguments),
    /// Run a command or a shell with KUBECONFIG set for a control plane, using a port-forward if needed.
    Connect(connect::Arguments),
    /// Create a bootstrap token, and print the kubeadm command that joins a worker to a control plane.
    #[command(name = "join-command")]
    Join(join_command::Arguments),
    /// Delete a control plane. Its deletion policy decides whether the data is kept.
    Delete(delete::Arguments),
    /// Bring back a deleted control plane, even if its namespace was deleted too.
    Undelete(undelete::Arguments),
    /// Back up a control plane, and verify that the backup can be restored.
    Backup(backup::Arguments),
    /// List the backups.
    Backups(backups::Arguments),
    /// Restore a control plane from a backup, even if the control plane was deleted.
    Restore(restore::Arguments),
    /// Copy a control plane under a new name, with new CAs and keys.
    Clone(clone::Arguments),
    /// Rebuild an etcd cluster that has lost its quorum.
    Recover(recover::Arguments),
    /// Replace the CAs and keys of a control plane, with no downtime.
    Rotate(rotate::Arguments),
    /// Scale a control plane down to zero pods. Its data is kept.
    Sleep(sleep::Arguments),
    /// Start a sleeping control plane.
    Wake(sleep::Target),
    /// Run etcdctl against a control plane's etcd.
    Etcdctl(etcdctl::Arguments),
    /// Check the host cluster or a control plane, and suggest how to fix each problem.
    Doctor(doctor::Arguments),
    /// Print the objects that the operator would create for your manifests. Needs no cluster.
    Render(render::Arguments),
    /// List the images that a Kubernetes version needs, so that you can mirror them. Needs no cluster.
    Images(images::Arguments),
    /// Convert Kamaji control planes and Kubermatic node deployments to matryoshka resources. Needs no cluster.
    Convert(convert::Arguments),
    /// Print the CustomResourceDefinitions.
    Crds(crds::Arguments),
    /// Run the operator, in a pod or with a kubeconfig.
    Operator(Box<operator::Arguments>),
    /// Run the shared gateway, in a pod or with a kubeconfig.
    Gateway(gateway::Arguments),
    /// Print a completion script for a shell.
    Completions { shell: clap_complete::Shell },
}

/// Runs the `matryoshka` command with the process's arguments.
pub fn main() -> ExitCode {
    // `helper` is parsed separately to save memory in every sidecar: building the parsers of all commands would load
    // memory pages from all over the binary.
    let result = match std::env::args_os().nth(1).is_some_and(|word| word == "helper") {
        true => {
            block_on(helper::run(helper::Command::parse_from(std::env::args_os().skip(1)))).map(|()| ExitCode::SUCCESS)
        }
        false => block_on(run(Cli::parse())),
    };
    result.unwrap_or_else(|error| {
        terminal::tell(format!("error: {}", describe(&error)));
        ExitCode::FAILURE
    })
}

async fn run(Cli { command, host: host_options }: Cli) -> anyhow::Result<ExitCode> {
    match command {
        Command::Create(arguments) => create::run(arguments, &host_options).await?,
        Command::List(arguments) => list::run(arguments, host_options.host().await?).await?,
        Command::Status(arguments) => return status::run(arguments, host_options.host().await?).await,
        Command::Kubeconfig(arguments) => kubeconfig::run(arguments, host_options.host().await?).await?,
        Command::Connect(arguments) => return connect::run(arguments, host_options.host().await?).await,
        Command::Join(arguments) => join_command::run(arguments, host_options.host().await?).await?,
        Command::Delete(arguments) => delete::run(arguments, host_options.host().await?).await?,
        Command::Undelete(arguments) => undelete::run(arguments, host_options.host().await?).await?,
        Command::Backup(arguments) => backup::run(arguments, host_options.host().await?).await?,
        Command::Backups(arguments) => backups::run(arguments, host_options.host().await?).await?,
        Command::Restore(arguments) => restore::run(arguments, host_options.host().await?).await?,
        Command::Clone(arguments) => clone::run(arguments, host_options.host().await?).await?,
        Command::Recover(arguments) => recover::run(arguments, host_options.host().await?).await?,
        Command::Rotate(arguments) => rotate::run(arguments, host_options.host().await?).await?,
        Command::Sleep(arguments) => sleep::sleep(arguments, host_options.host().await?).await?,
        Command::Wake(arguments) => sleep::wake(arguments, host_options.host().await?).await?,
        Command::Etcdctl(arguments) => return etcdctl::run(arguments, host_options.host().await?).await,
        Command::Doctor(arguments) => return doctor::run(arguments, host_options.host().await?).await,
        Command::Render(arguments) => render::run(arguments, host_options.namespace.as_deref())?,
        Command::Images(arguments) => images::run(&arguments)?,
        Command::Convert(arguments) => convert::run(&arguments, host_options.namespace.as_deref())?,
        Command::Crds(arguments) => crds::run(&arguments)?,
        Command::Operator(arguments) => operator::run(*arguments, host_options).await?,
        Command::Gateway(arguments) => gateway::run(arguments, host_options).await?,
        Command::Completions { shell } => completions(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Uses one thread, which is enough for work that mostly waits for an API server, and keeps the process small.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(Box::pin(work));
    runtime.shutdown_background();
    result
}

/// Formats an error for the user. An API error is reduced to the server's own message.
fn describe(error: &anyhow::Error) -> String {
    let mut messages = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            messages.push(status.message.clone());
            return messages.join(": ");
        }
        messages.push(cause.to_string());
    }
    crate::util::errors::describe(error.as_ref())
}

/// Passes on the exit code of another program.
fn exit_code(code: Option<i32>) -> ExitCode {
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

fn object_name(text: &str) -> Result<String, Problem> {
    names::check_object_name("the value", text).map(|()| text.into())
}

fn parse_timeout(text: &str) -> Result<kube::core::Duration, &'static str> {
    let duration = text.parse::<kube::core::Duration>().ok().filter(|duration| !duration.is_negative());
    duration.ok_or("give a duration such as 90s, 10m or 2h")
}

fn parse_ttl(text: &str, min_minutes: i64, max_hours: i64) -> Result<SignedDuration, String> {
    let allowed = SignedDuration::from_mins(min_minutes)..=SignedDuration::from_hours(max_hours);
    let duration = parse_timeout(text).ok().and_then(|ttl| std::time::Duration::from(ttl).try_into().ok());
    let duration = duration.filter(|ttl| allowed.contains(ttl));
    duration.ok_or(format!("give a duration from {min_minutes}m to {max_hours}h, such as 30m"))
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "matryoshka", &mut script);
    terminal::print_data(str::from_utf8(&script)?)
}

#[derive(Args)]
struct WaitOptions {
    /// Wait until the operation finishes. Use --wait=false to return immediately.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(default_value_t = true, default_missing_value = "true")]
    wait: bool,
    /// How long to wait, such as 90s or 10m.
    #[arg(long, value_parser = parse_timeout, default_value = "5m", value_name = "DURATION")]
    timeout: kube::core::Duration,
}

#[derive(Args)]
struct Output {
    /// Print YAML documents, or a single JSON List.
    #[arg(short, long, value_enum, default_value_t = Format::Yaml, value_name = "FORMAT")]
    output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Yaml,
    Json,
}

impl Format {
    fn print_one(self, object: &Value) -> anyhow::Result<()> {
        terminal::print_data(&match self {
            Self::Yaml => to_yaml(object),
            Self::Json => format!("{object:#}\n"),
        })
    }
}

fn list_of(objects: &[Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": objects})
}

impl Output {
    fn print(&self, objects: &[Value]) -> anyhow::Result<()> {
        match self.output {
            Format::Yaml => terminal::print_data(
                &objects.iter().map(|object| format!("---\n{}", to_yaml(object))).collect::<String>(),
            ),
            Format::Json => self.output.print_one(&list_of(objects)),
        }
    }
}

/// Release builds set `MATRYOSHKA_IMAGE` to the name of the published image.
const OPERATOR_IMAGE: &str = match option_env!("MATRYOSHKA_IMAGE") {
    Some(image) => image,
    None => concat!("matryoshka:", env!("CARGO_PKG_VERSION")),
};

#[derive(Args)]
struct ImageSources {
    /// The operator's image, which also runs the API server's sidecar and probes, and the node agent.
    #[arg(long, default_value = OPERATOR_IMAGE, value_name = "IMAGE")]
    helper_image: String,
    /// Pull all default images from this registry, unless a class or a spec sets another. Image paths stay the same.
    #[arg(long, value_parser = registry, value_name = "REGISTRY")]
    image_registry: Option<String>,
}

fn registry(text: &str) -> Result<String, Problem> {
    crate::render::images::check_registry("the value", text).map(|()| text.into())
}

#[derive(Args)]
struct PlatformFlags {
    #[command(flatten)]
    images: ImageSources,
    /// The shared gateway's domain. Required for control planes that are exposed through the shared gateway.
    #[arg(long, value_parser = object_name, value_name = "DOMAIN")]
    gateway_domain: Option<String>,
    /// The port that clients use to connect to the shared gateway.
    #[arg(long, default_value_t = 443, value_parser = clap::value_parser!(u16).range(1..), value_name = "PORT")]
    gateway_port: u16,
    /// The shared gateway's namespace, where the operator records which tenant owns each hostname.
    #[arg(long, default_value = "matryoshka-system", value_parser = object_name, value_name = "NAMESPACE")]
    gateway_namespace: String,
    /// The shared gateway's Service, through which the operator probes tenants.
    #[arg(long, default_value = "matryoshka-gateway", value_parser = object_name, value_name = "NAME")]
    gateway_service: String,
    /// The Service of the platform's backup store. Without one, only control planes with spec.backup are backed up.
    #[arg(long, value_parser = namespaced_name, value_name = "NAMESPACE/NAME")]
    backup_store: Option<(String, String)>,
    /// How long the backup store keeps a backup after its Backup or its namespace has been deleted.
    #[arg(long, default_value = "168h", value_parser = retention, value_name = "DURATION")]
    keep_deleted_backups: SignedDuration,
}

fn namespaced_name(text: &str) -> Result<(String, String), Problem> {
    let (namespace, name) = text.split_once('/').ok_or(Problem::invalid("the value", "must be NAMESPACE/NAME"))?;
    Ok((object_name(namespace)?, object_name(name)?))
}

fn retention(text: &str) -> Result<SignedDuration, &'static str> {
    let duration = crate::pki::parse_duration("", &Some(text.into())).ok().flatten();
    duration.filter(|duration| duration.as_secs() >= 4).ok_or("give a duration of at least 4s, such as 168h")
}

impl From<PlatformFlags> for Settings {
    fn from(platform: PlatformFlags) -> Self {
        let PlatformFlags { gateway_port: port, gateway_namespace: namespace, gateway_service: service, .. } = platform;
        let gateway = platform.gateway_domain.map(|domain| Gateway { domain, port, namespace, service });
        let keep_deleted = platform.keep_deleted_backups;
        let backup_store =
            platform.backup_store.map(|(namespace, name)| StoreSettings { namespace, name, keep_deleted });
        let ImageSources { helper_image, image_registry } = platform.images;
        Self { helper_image, image_registry, gateway, backup_store }
    }
}
