//! `matryoshka backup`: creates a Backup, and waits until the operator has saved and verified it.

use anyhow::bail;
use kube::{ResourceExt, api::PostParams};

use super::{
    follow::{FollowOptions, Follower},
    object_name, terminal,
};
use crate::{
    api::matryoshka::{Backup, BackupSpec, StoredBackup},
    client::{HostCluster, is_routine},
    render::{backup::default_key_secret, quantity},
    util::encoding::without_nulls,
};

#[derive(clap::Args)]
#[command(
    after_help = "The backup goes to the store in the control plane's spec.backup, or else to the platform's store."
)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// The Backup's name. Default: the control plane's name with a random suffix.
    #[arg(long = "name", value_parser = object_name, value_name = "NAME")]
    backup: Option<String>,
    #[command(flatten)]
    options: FollowOptions,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let name = &arguments.name;
    let control_plane = host.control_plane(name).await?;
    // The Backup would wait for a first start that can't happen until somebody acts.
    if let Some(fault) =
        control_plane.status.ready().filter(|ready| ready.status != "True" && !is_routine(&ready.reason))
        && !host.record(name).await.is_ok_and(|record| record.version.is_some())
    {
        bail!("{name} has no data to back up, because it hasn't started: {}", terminal::sanitize(&fault.message));
    }
    let backup = create(&host, name, arguments.backup, None).await?;
    let (_, info) = Follower::new(&host, arguments.options.timeout).await_new_backup(&backup).await?;
    let size = quantity::text(info.index.map_or(0, |index| index.size).next_multiple_of(quantity::MIB));
    let url = terminal::sanitize(&info.location.url());
    terminal::print(&format!("Backup {backup} is saved and verified: {size} in {url}\n"))?;
    let key = &info.location.key_secret.name;
    if *key == default_key_secret(name) {
        let command = format!("kubectl get secret {key} -n {} -o jsonpath={{.data.key}} | base64 -d", host.namespace);
        terminal::tell(format!(
            "Deleting this namespace would delete the backup's volume and its key. Keep a copy of the key:\n  {command}"
        ));
    } else if info.location.claim_name().is_some() {
        terminal::tell("Deleting this namespace would delete the backup's volume.");
    }
    Ok(())
}

/// Creates a Backup and returns its name. With `existing`, the Backup refers to data that is already in a store.
pub async fn create(
    host: &HostCluster,
    control_plane: &str,
    name: Option<String>,
    existing: Option<StoredBackup>,
) -> anyhow::Result<String> {
    let mut backup =
        Backup::new("", BackupSpec { control_plane: control_plane.into(), existing, deletion_policy: None });
    backup.metadata.generate_name = name.is_none().then(|| format!("{control_plane}-"));
    backup.metadata.name = name;
    let backup = serde_json::from_value(without_nulls(serde_json::json!(backup)))?;
    Ok(host.untyped::<Backup>().create(&PostParams::default(), &backup).await?.name_any())
}
