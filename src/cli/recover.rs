//! `matryoshka recover`: asks the operator to rebuild an etcd that has lost its quorum, and shows the progress.

use anyhow::{Context, ensure};
use k8s_openapi::{
    api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, PersistentVolume, PersistentVolumeClaim, Pod},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};

use super::{
    follow::{Confirmation, FollowOptions, Follower},
    object_name, terminal,
};
use crate::{
    api::{
        matryoshka::{Backup, RECOVER_ANNOTATION, WITH_BACKUP},
        names::{self, APP_LABEL},
    },
    client::{HostCluster, requests},
    render::control_plane::ChildNames,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// First delete the volume claims that no ready node can mount. Without this flag, a recovery waits for those volumes
    /// if no other member has data. You must be allowed to read Nodes and PersistentVolumes.
    #[arg(long)]
    discard_unreachable: bool,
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
    ensure!(
        !arguments.discard_unreachable || control_plane.status.details.recovery_backup.is_some(),
        "--discard-unreachable: {name} has no good backup, so those volumes may hold the only copy of its data"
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
    let claims = if arguments.discard_unreachable { unreachable_claims(&host, name).await? } else { Vec::new() };
    let names = Vec::from_iter(claims.iter().map(ResourceExt::name_any)).join(", ");
    let warning = match claims.is_empty() {
        true => warning,
        false => format!("{warning} These claims are deleted without a check for newer data: {names}."),
    };
    arguments.confirmation.require(name, &warning)?;
    for claim in &claims {
        discard(&host, claim).await?;
    }
    // An earlier recovery may have been waiting for these claims, and now goes on.
    let is_running = |token: &&String| {
        let details = &control_plane.status.details;
        !details.operations.is_empty() && details.last_request.as_ref().is_none_or(|result| result.token != **token)
    };
    let earlier = control_plane.object.annotations().get(RECOVER_ANNOTATION).filter(is_running);
    let mut follower = Follower::new(&host, arguments.options.timeout);
    if !claims.is_empty() && earlier.is_none() {
        // A dead node's pod counts as ready for a while, and the operator refuses to recover an etcd with ready pods.
        let has_noticed = |etcd: &Condition| ["DataLost", "QuorumLost"].contains(&etcd.reason.as_str());
        follower.until(name, |view| Ok(view.condition("EtcdReady").is_some_and(has_noticed).then_some(()))).await?;
    }
    let token = match earlier {
        Some(earlier) if !claims.is_empty() => earlier.clone(),
        _ => requests::send(&host, name, RECOVER_ANNOTATION, &token).await.map(|()| token)?,
    };
    let summary = follower.await_request(name, &token).await?;
    terminal::print(&format!("{summary}\n"))
}

/// Returns the claims of etcd's members whose volumes are tied to nodes that are all gone or not ready.
async fn unreachable_claims(host: &HostCluster, name: &str) -> anyhow::Result<Vec<PersistentVolumeClaim>> {
    let mut nodes = Api::<Node>::all(host.client.clone()).list(&Default::default()).await?.items;
    nodes.retain(|node| {
        let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    });
    let app = names::app_label("Etcd", &ChildNames::of(name).etcd);
    let mut unreachable = Vec::new();
    for claim in host.labelled::<PersistentVolumeClaim>(APP_LABEL, &app).await? {
        let Some(volume) = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()) else { continue };
        let volume = Api::<PersistentVolume>::all(host.client.clone()).get(volume).await?;
        let selector = volume.spec.and_then(|spec| spec.node_affinity?.required);
        if selector.is_some_and(|selector| !nodes.iter().any(|node| may_select(&selector, node))) {
            unreachable.push(claim);
        }
    }
    ensure!(
        !unreachable.is_empty(),
        "--discard-unreachable: a ready node can mount each volume of {name}; drop the flag"
    );
    Ok(unreachable)
}

/// Evaluates only the operator `In`, which is what volumes use. Any other counts as a match, so that the claim is kept.
fn may_select(selector: &NodeSelector, node: &Node) -> bool {
    let may_match = |requirement: &NodeSelectorRequirement| {
        let value = node.labels().get(&requirement.key);
        requirement.operator != "In" || requirement.values.iter().flatten().any(|wanted| Some(wanted) == value)
    };
    selector.node_selector_terms.iter().any(|term| term.match_expressions.iter().flatten().all(may_match))
}

/// Deletes the claim, and force-deletes the pods that hold it, because a dead node never confirms that they have stopped.
async fn discard(host: &HostCluster, claim: &PersistentVolumeClaim) -> kube::Result<()> {
    let name = claim.name_any();
    let if_same = Preconditions { uid: claim.uid(), resource_version: None };
    host.api::<PersistentVolumeClaim>().delete(&name, &DeleteParams::default().preconditions(if_same)).await?;
    let holds_claim = |pod: &&Pod| {
        let mut volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
        volumes.any(|volume| volume.persistent_volume_claim.as_ref().is_some_and(|source| source.claim_name == name))
    };
    for pod in host.api::<Pod>().list(&ListParams::default().labels(APP_LABEL)).await?.iter().filter(holds_claim) {
        host.api::<Pod>().delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await?;
    }
    Ok(())
}
