//! `matryoshka kubeconfig`: prints a tenant's admin kubeconfig, or a short-lived one for a user.

use super::{Format, login::Login, object_name};
use crate::client::HostCluster;

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// Use this server URL, such as your own tunnel's. The certificate is then verified against the name `kubernetes`.
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// The output format.
    #[arg(short, long, value_enum, default_value_t = Format::Yaml, value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    login: Login,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let credential = arguments.login.credential(&host, &arguments.name).await?;
    arguments.output.print_one(&credential.kubeconfig(arguments.server.as_deref()))
}
