//! `matryoshka recover`: asks the operator to rebuild an etcd that has lost its quorum, and shows the progress.

use anyhow::{Context, ensure};

use super::{
    follow::{Confirmation, FollowOptions, Follower},
    object_name, terminal,
};
use crate::{
    api::matryoshka::{Backup, RECOVER_ANNOTATION, WITH_BACKUP},
    client::{HostCluster, requests},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    options: FollowOptions,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let name = &arguments.name;
    let control_plane = host.control_plane(&arguments.name).await?;
    ensure!(
        !control_plane.is("EtcdReady"),
        "the etcd of {name} is healthy. To go back to a backup, use `matryoshka restore`"
    );
    // The request names the Backup that the user has agreed to, so that the operator can't choose an older one.
    let (token, fallback) = match &control_plane.status.details.recovery_backup {
        Some(backup) => {
            let taken_at = host.api::<Backup>().get(backup).await?.status.and_then(|status| status.details.taken_at);
            let taken_at = taken_at.with_context(|| format!("Backup {backup} isn't ready; try again"))?.0;
            (
                format!("{}{WITH_BACKUP}{backup}", requests::new_token()),
                format!(", or from Backup {backup} of {taken_at} if that has newer data"),
            )
        }
        None => (requests::new_token(), ". There is no backup to fall back on".into()),
    };
    let warning = format!(
        "This rebuilds the etcd of {name} in namespace {} from the member with the most data{fallback}. \
         The other members' volumes are deleted, with any writes that only they have.",
        host.namespace
    );
    arguments.confirmation.require(name, &warning)?;
    requests::send(&host, name, RECOVER_ANNOTATION, &token).await?;
    let summary = Follower::new(&host, arguments.options.timeout).await_request(name, &token).await?;
    terminal::print(&format!("{summary}\n"))
}
