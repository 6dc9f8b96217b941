//! `matryoshka rotate`: asks the operator to replace a control plane's root keys, such as its CAs and its
//! service-account key, and shows the progress.

use anyhow::{Context, bail};
use clap::ArgAction;
use kube::ResourceExt;

use super::{
    access::TenantCredential,
    follow::{Confirmation, Follower},
    object_name, terminal,
};
use crate::{
    api::matryoshka::{ROTATE_ANNOTATION, Root, RotationStage},
    client::{ControlPlaneView, HostCluster, requests},
    hosts::steps,
    lifecycle,
    render::token,
};

#[derive(clap::Args)]
#[command(after_help = "\
The API keeps serving. Replacing the service-account key takes as long as spec.rotation.tokenOverlap, by default an hour.")]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// The root keys to replace, separated by commas. Default: all that the operator manages.
    #[arg(long, value_enum, value_delimiter = ',', value_name = "ROOTS")]
    only: Vec<Root>,
    /// Don't start a rotation. Print the script that switches a node without a Machine to the new CA. It holds no
    /// secret.
    #[arg(long, conflicts_with_all = ["only", "wait", "yes"])]
    node_script: bool,
    /// Don't start a rotation. Watch the one that is in progress.
    #[arg(long, conflicts_with_all = ["only", "wait", "yes", "node_script"])]
    follow: bool,
    /// Wait until the rotation finishes. Use --wait=false to return immediately.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(default_value_t = true, default_missing_value = "true")]
    wait: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    /// How long to wait, such as 90s or 2h. The rotation continues after the timeout.
    #[arg(long, default_value = "2h", value_name = "DURATION")]
    timeout: kube::core::Duration,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let name = &arguments.name;
    let control_plane = host.control_plane(&arguments.name).await?;
    let current_rotation = control_plane.status.details.rotation.as_ref();
    if arguments.node_script {
        if current_rotation
            .is_some_and(|rotation| rotation.roots.contains(&Root::Ca) && rotation.stage < RotationStage::Waiting)
        {
            bail!("nodes switch to the new CA in step 3, which the rotation of {name} hasn't reached; try again later");
        }
        let record = host.record(name).await?;
        let hash =
            record.trust.new_node_authority().with_context(|| format!("the CA of {name} has not been rotated"))?;
        let authority =
            token::with_hash(&TenantCredential::read(&host, &control_plane).await?.identity.authority, hash);
        return terminal::print_data(
            &steps::switch_ca(
                &authority
                    .with_context(|| format!("the kubeconfig Secret of {name} lacks the new CA; try again later"))?,
            )
            .standalone(),
        );
    }
    let token = match arguments.follow {
        true => current_rotation.with_context(|| format!("no rotation of {name} is in progress"))?.token.clone(),
        false => request_rotation(&arguments, &control_plane, &host).await?,
    };
    if !arguments.wait {
        return terminal::print(&format!(
            "To follow the rotation, run: matryoshka rotate {name} -n {} --follow\n",
            host.namespace
        ));
    }
    let result_message = Follower::new(&host, arguments.timeout).await_rotation(name, &token).await?;
    terminal::print(&format!("{result_message}.\n"))
}

async fn request_rotation(
    arguments: &Arguments,
    control_plane: &ControlPlaneView,
    host: &HostCluster,
) -> anyhow::Result<String> {
    let (name, only) = (&arguments.name, &arguments.only);
    if control_plane.status.details.rotation.is_some() {
        // The annotation holds one request, so a new one would overwrite a waiting request that may name more roots.
        let record = host.record(name).await?;
        let requested = lifecycle::annotation(control_plane.object.annotations(), ROTATE_ANNOTATION);
        if let Some(pending) = requested.filter(|token| !record.has_handled_value(ROTATE_ANNOTATION, token)) {
            bail!("a rotation of {name} is in progress, and the request {pending:?} waits for it; try again later");
        }
        terminal::tell(format!(
            "A rotation of {name} is in progress, and this one comes after it. To only watch, give --follow."
        ));
    }
    let revoked =
        [(Root::Ca, "kubeconfigs that were handed out"), (Root::ServiceAccountKey, "copies of service-account tokens")];
    // Only these two roots sign credentials that users hold, so rotating the others needs no confirmation.
    let revoked: Vec<_> =
        revoked.into_iter().filter(|(root, _)| only.is_empty() || only.contains(root)).map(|(_, what)| what).collect();
    if !revoked.is_empty() {
        let warning = format!(
            "When the rotation of {name} in namespace {} ends, {} stop working.",
            host.namespace,
            revoked.join(" and ")
        );
        arguments.confirmation.require(name, &warning)?;
    }
    let roots = only.iter().map(Root::to_string).collect::<Vec<_>>().join(",");
    let token = if only.is_empty() { requests::new_token() } else { format!("{roots}@{}", requests::new_token()) };
    requests::send(host, name, ROTATE_ANNOTATION, &token).await.map(|()| token)
}
