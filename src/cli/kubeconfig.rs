//! `matryoshka kubeconfig`.

use super::{Format, access::Published, host::Host, object_name};

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// Dial this URL, such as that of a tunnel of your own. The certificate is then checked for the name `kubernetes`.
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    #[arg(short, long, value_enum, default_value_t = Format::Yaml, value_name = "FORMAT")]
    output: Format,
}

pub async fn run(arguments: Arguments, host: Host) -> anyhow::Result<()> {
    let published = Published::read(&host, &host.control_plane(&arguments.name).await?).await?;
    arguments.output.print_one(&published.kubeconfig(arguments.server.as_deref()))
}
