//! `matryoshka recover`.

use anyhow::ensure;

use super::{
    follow::{Consent, Follower, Waiting},
    host::Host,
    object_name, restore, terminal,
};
use crate::render::control_plane::operation::RECOVER_ANNOTATION;

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

pub async fn run(arguments: Arguments, host: Host) -> anyhow::Result<()> {
    let (name, token) = (&arguments.name, restore::new_token());
    let hosted = host.control_plane(name).await?;
    ensure!(!hosted.is("EtcdReady"), "the etcd of {name} is healthy. To go back to a backup, use `matryoshka restore`");
    let fallback = hosted
        .status
        .details
        .last_backup_at
        .map_or("there is no backup".into(), |time| format!("else from the backup of {}", time.0));
    let warning = format!(
        "This rebuilds the etcd of {name} in namespace {} from the member with the most data; {fallback}. \
         The other members' volumes are deleted, with any writes that only they have.",
        host.namespace
    );
    arguments.consent.get(name, &warning)?;
    restore::ask(&host, name, RECOVER_ANNOTATION, &token).await?;
    let done = Follower::new(&host, &arguments.waiting).request(name, &token).await?;
    terminal::print(&format!("{done}. {name} is ready.\n"))
}
