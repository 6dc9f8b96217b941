//! `matryoshka rotate`.

use anyhow::{Context, bail};
use clap::ArgAction;

use super::{
    access::Published,
    follow::{Consent, Follower, Waiting},
    host::Host,
    object_name, restore, terminal,
};
use crate::{
    api::matryoshka::{Root, RotationStage, RotationState},
    hosts::steps,
    render::{control_plane::rotation::ROTATE_ANNOTATION, token},
};

#[derive(clap::Args)]
#[command(after_help = "\
The API keeps serving. A new service-account key takes an hour, unless spec.rotation.tokenOverlap says otherwise. If a \
rotation is under way, this follows it, and asks for no other.")]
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

pub async fn run(arguments: Arguments, host: Host) -> anyhow::Result<()> {
    let (name, hosted) = (&arguments.name, host.control_plane(&arguments.name).await?);
    let under_way = hosted.status.details.rotation.as_ref();
    if arguments.node_script {
        if under_way.is_some_and(|it| it.roots.contains(&Root::Ca) && it.stage < RotationStage::Waiting) {
            bail!("the nodes move in step 3, and the API servers of {name} aren't that far yet");
        }
        let record = host.record(name).await?;
        let hash = record.trust.moved_to().with_context(|| format!("the CA of {name} has not been rotated"))?;
        let authority = token::with_hash(&Published::read(&host, &hosted).await?.identity.authority, hash);
        return terminal::print_data(
            &steps::move_to(&authority.context("the published kubeconfig lacks the new CA")?).standalone(),
        );
    }
    let token = match under_way {
        Some(rotation) if covers(rotation, &arguments.only) => {
            terminal::tell(format!("A rotation of {name} is under way, and no other is asked for."));
            rotation.token.clone()
        }
        Some(_) => bail!(
            "{name} is rotating other keys; ask again when `matryoshka status {name} -n {}` shows that it is done",
            host.namespace
        ),
        None => ask(&arguments, &host).await?,
    };
    if !arguments.wait {
        return terminal::print(&format!("To follow it, run: matryoshka status {name} -n {}\n", host.namespace));
    }
    let done = Follower::new(&host, &Waiting { timeout: arguments.timeout }).rotation(name, &token).await?;
    terminal::print(&format!("{done}.\n"))
}

/// No roots stand for all.
fn covers(rotation: &RotationState, roots: &[Root]) -> bool {
    let is_of_all = !rotation.token.contains('@');
    rotation.token != "spec.encryption"
        && (is_of_all || !roots.is_empty())
        && roots.iter().all(|root| rotation.roots.contains(root))
}

async fn ask(arguments: &Arguments, host: &Host) -> anyhow::Result<String> {
    let (name, only) = (&arguments.name, &arguments.only);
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
    let token = if only.is_empty() { restore::new_token() } else { format!("{roots}@{}", restore::new_token()) };
    restore::ask(host, name, ROTATE_ANNOTATION, &token).await.map(|()| token)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn a_rotation_of_less_does_not_stand_in_for_the_one_that_is_asked_for() {
        let of = |token: &str| {
            yaml(&format!(
                "{{token: '{token}', roots: [encryption-key], stage: Moving, since: '2030-01-01T00:00:00Z'}}"
            ))
        };
        let asked: [&[Root]; 3] = [&[], &[Root::EncryptionKey], &[Root::Ca]];
        assert_eq!(asked.map(|roots| covers(&of("encryption-key@1"), roots)), [false, true, false]);
        assert_eq!(asked.map(|roots| covers(&of("1"), roots)), [true, true, false]);
        assert_eq!(asked.map(|roots| covers(&of("spec.encryption"), roots)), [false; 3]);
    }
}
