//! `matryoshka clone`: creates a control plane from another one's Backup, with new keys.

use anyhow::ensure;
use json_patch::merge;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    backup,
    follow::{FollowOptions, Follower},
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
The clone has the source's spec and data, but new keys, and none of the source's Nodes, tokens, volumes and \
machines. The source's expose and backup settings aren't copied, so the class's defaults apply.")]
pub struct Arguments {
    /// The control plane to copy.
    #[arg(value_parser = object_name)]
    source: String,
    /// The clone's name.
    name: String,
    /// The source's Backup to clone from. Default: a new one.
    #[arg(long, value_parser = object_name, value_name = "NAME")]
    backup: Option<String>,
    #[command(flatten)]
    options: FollowOptions,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let source = &arguments.source;
    let name = &arguments.name;
    let mut follower = Follower::new(&host, arguments.options.timeout);
    names::check_service_name(name, Limit::ControlPlane)?;
    ensure!(
        host.untyped::<ControlPlane>().get_opt(name).await?.is_none(),
        "control plane {name} already exists; choose another name for the clone"
    );
    let (backup, _) = match arguments.backup {
        Some(backup) => follower.await_backup_to_restore(&backup).await?,
        None => {
            host.control_plane(source).await?;
            follower.await_new_backup(&backup::create(&host, source, None, None).await?).await?
        }
    };
    let backup_name = backup.name_any();
    ensure!(
        backup.spec.control_plane == *source,
        "--backup: {backup_name} is a backup of {}, not of {source}",
        backup.spec.control_plane
    );
    let mut spec = restore::stored_spec(&backup)?;
    // The clone must not share the source's address, cluster name, backup settings or CA.
    merge(&mut spec, &json!({"expose": null, "clusterName": null, "backup": null, "pki": {"caSecret": null}}));
    // Nor may it share the source's keys in an external etcd, so it gets an etcd of its own.
    if spec["etcd"]["external"].is_object() {
        spec["etcd"] = Value::Null;
    }
    spec["restoreFrom"] = json!({"backup": backup_name, "clone": true});
    follower.await_request(name, &restore::create(&host, name, spec).await?).await?;
    terminal::print(&format!("{name} is ready, as a clone of Backup {backup_name}.\n"))
}
