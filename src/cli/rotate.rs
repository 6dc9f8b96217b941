//! `matryoshka rotate`.

use anyhow::{Context, bail};
use clap::ArgAction;
use kube::ResourceExt;

use super::{
    access::TenantCredential,
    follow::{Consent, Follower, Waiting},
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
The API keeps serving. A new service-account key takes an hour, unless spec.rotation.tokenOverlap says otherwise.")]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// The roots to replace, separated by commas. Default: all that are ours.
    #[arg(long, value_enum, value_delimiter = ',', value_name = "ROOTS")]
    only: Vec<Root>,
    /// Print the script that moves a node which isn't a Machine to the new CA, and ask for nothing. It holds no secret.
    #[arg(long, conflicts_with_all = ["only", "wait", "yes"])]
    node_script: bool,
    /// Watch the rotation that is under way, and ask for none.
    #[arg(long, conflicts_with_all = ["only", "wait", "yes", "node_script"])]
    follow: bool,
    /// Whether to wait until it is done.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(default_value_t = true, default_missing_value = "true")]
    wait: bool,
    #[command(flatten)]
    consent: Consent,
    /// How long to wait, as in 90s or 2h. The work goes on after that.
    #[arg(long, default_value = "2h", value_name = "DURATION")]
    timeout: kube::core::Duration,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let (name, hosted) = (&arguments.name, host.control_plane(&arguments.name).await?);
    let under_way = hosted.status.details.rotation.as_ref();
    if arguments.node_script {
        if under_way.is_some_and(|it| it.roots.contains(&Root::Ca) && it.stage < RotationStage::Waiting) {
            bail!("the nodes move in step 3, and the API servers of {name} aren't that far yet");
        }
        let record = host.record(name).await?;
        let hash =
            record.trust.new_node_authority().with_context(|| format!("the CA of {name} has not been rotated"))?;
        let authority = token::with_hash(&TenantCredential::read(&host, &hosted).await?.identity.authority, hash);
        return terminal::print_data(
            &steps::switch_ca(&authority.context("the published kubeconfig lacks the new CA")?).standalone(),
        );
    }
    let token = match arguments.follow {
        true => under_way.with_context(|| format!("no rotation of {name} is under way"))?.token.clone(),
        false => ask(&arguments, &hosted, &host).await?,
    };
    if !arguments.wait {
        return terminal::print(&format!(
            "To follow it, run: matryoshka rotate {name} -n {} --follow\n",
            host.namespace
        ));
    }
    let done = Follower::new(&host, &Waiting { timeout: arguments.timeout }).rotation(name, &token).await?;
    terminal::print(&format!("{done}.\n"))
}

async fn ask(arguments: &Arguments, hosted: &ControlPlaneView, host: &HostCluster) -> anyhow::Result<String> {
    let (name, only) = (&arguments.name, &arguments.only);
    if hosted.status.details.rotation.is_some() {
        // The annotation holds one request, and the one that waits may ask for more than this.
        let (record, requested) =
            (host.record(name).await?, lifecycle::annotation(hosted.object.annotations(), ROTATE_ANNOTATION));
        if let Some(waiting) = requested.filter(|token| !record.has_handled_value(ROTATE_ANNOTATION, token)) {
            bail!("a rotation of {name} is under way, and the request {waiting:?} waits for it; ask again later");
        }
        terminal::tell(format!(
            "A rotation of {name} is under way, and this one comes after it. To only watch, give --follow."
        ));
    }
    let losses =
        [(Root::Ca, "kubeconfigs that were handed out"), (Root::ServiceAccountKey, "copies of service-account tokens")];
    let losses: Vec<_> =
        losses.into_iter().filter(|(root, _)| only.is_empty() || only.contains(root)).map(|(_, what)| what).collect();
    if !losses.is_empty() {
        let warning = format!(
            "When the rotation of {name} in namespace {} ends, {} stop working.",
            host.namespace,
            losses.join(" and ")
        );
        arguments.consent.get(name, &warning)?;
    }
    let roots = only.iter().map(Root::to_string).collect::<Vec<_>>().join(",");
    let token = if only.is_empty() { requests::new_token() } else { format!("{roots}@{}", requests::new_token()) };
    requests::send(host, name, ROTATE_ANNOTATION, &token).await.map(|()| token)
}
