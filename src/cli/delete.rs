//! `matryoshka delete`.

use std::{
    fmt::Debug,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Event, PersistentVolumeClaim, Pod, Secret};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, Preconditions},
    runtime::wait::{await_condition, conditions::is_deleted},
};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{WaitOptions, object_name, terminal};
use crate::{
    api::{
        matryoshka::{ControlPlane, Etcd},
        names::{self, APP_LABEL, CONTROL_PLANE_LABEL, WRITER_ANNOTATION},
    },
    client::HostCluster,
    render::{
        class,
        control_plane::{
            ChildNames,
            shared_store::{KEYS_KEPT, PURGE_ANNOTATION},
        },
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// Also delete its data and root keys, for good. This works on what an earlier deletion kept, too.
    #[arg(long)]
    purge: bool,
    /// Don't ask before losing data. Only a terminal is asked.
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    patience: WaitOptions,
}

/// An object that outlives its control plane.
struct Kept {
    api: Api<DynamicObject>,
    kind: String,
    object: DynamicObject,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let (name, api) = (&arguments.name, host.untyped::<ControlPlane>());
    ensure!(arguments.patience.wait || !arguments.purge, "--purge must wait for the pods to stop; drop --wait=false");
    let found = api.get_opt(name).await?;
    if found.is_none() && (!arguments.purge || kept(&host, name).await?.is_empty()) {
        return Err(host.no_such(name).await);
    }
    let with_data = host.record(name).await.ok().filter(|record| record.has_data || record.operation.is_some());
    let datastore = with_data.map(|record| record.datastore).unwrap_or_default();
    ensure!(
        found.is_some() || datastore.shared().is_none(),
        "the keys of {name} are in {datastore}, where only the operator can delete them. Create it again with that store, and purge that"
    );
    if let Some(owner) =
        found.iter().flat_map(|found| found.owner_references()).find(|owner| owner.controller == Some(true))
    {
        let (group, _) = owner.api_version.split_once('/').unwrap_or_default();
        bail!(
            "{name} belongs to {} {:?}, which would make it again. Delete that:\n  kubectl delete {}.{group} {} -n {}",
            owner.kind,
            owner.name,
            owner.kind.to_lowercase(),
            owner.name,
            host.namespace
        );
    }
    let spec = found.as_ref().map(|found| class::effective_spec(&found.data));
    let is_final = |spec: serde_json::Value| {
        spec["deletionPolicy"] == "Delete" || spec["etcd"]["managed"]["storage"]["ephemeral"] == true
    };
    if (arguments.purge || spec.is_some_and(is_final)) && !arguments.yes && io::stdin().is_terminal() {
        terminal::confirm(
            name,
            &format!("This deletes the data of {name} in namespace {}, for good.", host.namespace),
        )?;
    }

    let work = async {
        if let Some(found) = &found {
            if arguments.purge && found.data["status"]["sharedKeys"].is_array() {
                request_purge(&api, found).await?;
            }
            tokio::select! {
                removed = remove(&api, found, arguments.patience.wait) => removed?,
                () = cut_draining_short(&host, name) => {}
            }
        }
        if !arguments.patience.wait {
            return Ok(format!("{name} is being deleted.\n"));
        }
        let kept = kept(&host, name).await?;
        let list: String = kept.iter().map(|each| format!("  {}/{}\n", each.kind, each.object.name_any())).collect();
        if arguments.purge {
            for each in &kept {
                remove(&each.api, &each.object, true).await?;
            }
            if let Some(found) = found.as_ref().filter(|_| datastore.shared().is_some()) {
                ensure!(
                    !has_left_keys(&host, found).await?,
                    "{name} is deleted, but its keys couldn't be taken out of {datastore}. Its owner can delete those under /tenants/{}/{name}/",
                    host.namespace
                );
            }
        }
        anyhow::Ok(match arguments.purge {
            _ if kept.is_empty() => format!("{name} is deleted.\n"),
            true => format!("{name} is deleted, and so are:\n{list}"),
            false if datastore.shared().is_some() => format!(
                "{name} is deleted. Its keys in {datastore} are kept, and a control plane of the same name adopts them, with:\n{list}"
            ),
            false => format!(
                "{name} is deleted. These are kept, and a control plane of the same name adopts them:\n{list}\
                 To delete them too:\n  matryoshka delete {name} -n {} --purge\n",
                host.namespace
            ),
        })
    };
    let late = |_| anyhow!("the deletion of {name} is still under way; run the command again to finish it");
    terminal::print(&timeout(arguments.patience.timeout.into(), work).await.map_err(late)??)
}

/// Deletes the ControlPlane with the annotation that makes its finalizer delete its keys in a shared etcd. If the host
/// refuses the deletion, no annotation may stay, or a later plain deletion would destroy the data.
async fn request_purge(api: &Api<DynamicObject>, object: &DynamicObject) -> anyhow::Result<()> {
    let (name, options) = (object.name_any(), PatchParams::default());
    let annotation =
        |value: Option<String>| Patch::Merge(json!({"metadata": {"annotations": {PURGE_ANNOTATION: value}}}));
    api.delete(&name, &DeleteParams::default().dry_run()).await?;
    api.patch(&name, &options, &annotation(object.uid())).await?;
    let deleted = remove(api, object, false).await;
    if deleted.is_err() {
        api.patch(&name, &options, &annotation(None)).await?;
    }
    deleted
}

/// Its finalizer goes by the status, and tells of a failure only in an Event.
async fn has_left_keys(host: &HostCluster, deleted: &DynamicObject) -> kube::Result<bool> {
    let selector = format!("reason={KEYS_KEPT},involvedObject.uid={}", deleted.uid().unwrap_or_default());
    let warnings = host.api::<Event>().list(&ListParams::default().fields(&selector)).await?;
    Ok(!deleted.data["status"]["sharedKeys"].is_array() || !warnings.items.is_empty())
}

/// In the foreground, so that it is gone only when its parts are.
async fn remove(api: &Api<DynamicObject>, object: &DynamicObject, wait: bool) -> anyhow::Result<()> {
    let (name, uid) = (object.name_any(), object.uid().unwrap_or_default());
    let options = DeleteParams::foreground().preconditions(Preconditions { uid: object.uid(), resource_version: None });
    match api.delete(&name, &options).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(()),
        answer => drop(answer?),
    }
    if wait {
        await_condition(api.clone(), &name, is_deleted(&uid)).await?;
    }
    Ok(())
}

/// An API server whose etcd has gone can't drain, and holds no data, so we needn't sit out its grace period.
/// This never returns.
async fn cut_draining_short(host: &HostCluster, name: &str) {
    let [(_, app), ..] = ChildNames::of(name).components();
    loop {
        let pods = host.labelled::<Pod>(APP_LABEL, &app).await.unwrap_or_default();
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_some()) {
            host.api::<Pod>().delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await.ok();
        }
        sleep(Duration::from_millis(500)).await;
    }
}

/// The data comes first, so that an interrupted purge leaves none without its keys. A root that the user gave isn't ours.
async fn kept(host: &HostCluster, name: &str) -> anyhow::Result<Vec<Kept>> {
    let (etcd, writer) = (ChildNames::of(name).etcd, format!("ControlPlane/{name}"));
    let is_ours = |object: &DynamicObject| object.annotations().get(WRITER_ANNOTATION) == Some(&writer);
    let (own, mut kept) = (format!("{CONTROL_PLANE_LABEL}={name}"), Vec::new());
    // An Etcd of that name that stands alone has volumes of the same name.
    if host.untyped::<Etcd>().get_opt(&etcd).await?.is_none_or(|etcd| is_ours(&etcd)) {
        kept = find::<PersistentVolumeClaim>(host, &format!("{APP_LABEL}={}", names::app_label("Etcd", &etcd))).await?;
    }
    let written = find::<ConfigMap>(host, &own).await?.into_iter().chain(find::<Secret>(host, &own).await?);
    kept.extend(written.filter(|each| is_ours(&each.object)));
    kept.retain(|each| each.object.owner_references().is_empty());
    Ok(kept)
}

async fn find<K: Resource<DynamicType = ()> + Debug>(host: &HostCluster, selector: &str) -> kube::Result<Vec<Kept>> {
    let api = host.untyped::<K>();
    let found = api.list(&ListParams::default().labels(selector)).await?;
    Ok(found.into_iter().map(|object| Kept { api: api.clone(), kind: K::kind(&()).to_lowercase(), object }).collect())
}
