//! `matryoshka clone`.

use anyhow::ensure;
use json_patch::merge;
use serde_json::json;

use super::{
    backup,
    follow::{Follower, Waiting},
    object_name, restore, terminal,
};
use crate::{
    api::{
        matryoshka::ControlPlane,
        names::{self, Limit},
    },
    client::HostCluster,
};

#[derive(clap::Args)]
#[command(after_help = "\
The clone has the source's spec and data, but keys of its own, and none of its Nodes and tokens. It is exposed \
and backed up only as its class says.")]
pub struct Arguments {
    /// The control plane to copy.
    #[arg(value_parser = object_name)]
    source: String,
    /// The clone's name.
    name: String,
    /// One of the source's Backups. Default: a new one.
    #[arg(long, value_parser = object_name, value_name = "NAME")]
    backup: Option<String>,
    #[command(flatten)]
    waiting: Waiting,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let (source, name, mut follower) = (&arguments.source, &arguments.name, Follower::new(&host, &arguments.waiting));
    names::check_service_name(name, Limit::ControlPlane)?;
    ensure!(host.untyped::<ControlPlane>().get_opt(name).await?.is_none(), "there is a control plane {name} already");
    let chosen = match arguments.backup {
        Some(backup) => backup,
        None => host.control_plane(source).await.map(|_| backup::create(&host, source, None, None))?.await?,
    };
    let (backup, note) = follower.backup(&chosen).await?;
    ensure!(backup.spec.control_plane == *source, "--backup: {chosen} is of {}", backup.spec.control_plane);
    let mut spec = restore::stored_spec(&host, &chosen, &note).await?;
    merge(&mut spec, &json!({"expose": null, "clusterName": null, "backup": null, "pki": {"caSecret": null}}));
    spec["restoreFrom"] = json!({"backup": chosen, "clone": true});
    follower.request(name, &restore::create(&host, name, spec).await?).await?;
    terminal::print(&format!("{name} is ready, as a clone of Backup {chosen}.\n"))
}
