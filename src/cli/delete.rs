//! `matryoshka delete`: deletes a ControlPlane, and lists or purges the data and keys that outlive it.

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

use super::{WaitOptions, backups, follow::Confirmation, object_name, terminal};
use crate::{
    api::{
        matryoshka::{Backup, ControlPlane, Etcd},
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
    /// Also delete the data and the root keys permanently. This also removes what an earlier deletion has kept.
    #[arg(long)]
    purge: bool,
    /// Don't ask before deleting data. Without a terminal, --purge requires this flag.
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    options: WaitOptions,
}

/// An object that outlives its control plane.
struct Retained {
    api: Api<DynamicObject>,
    kind: String,
    object: DynamicObject,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let (name, api) = (&arguments.name, host.untyped::<ControlPlane>());
    ensure!(arguments.options.wait || !arguments.purge, "--purge must wait for the pods to stop; drop --wait=false");
    if arguments.purge
        && let Some(resource) = missing_purge_right(&host).await?
    {
        // A purge that couldn't finish must not begin, because it would leave the data without its ControlPlane.
        bail!(
            "--purge needs the right to list and delete {resource}. Have the operator delete the data instead:\n  \
             kubectl -n {0} patch hcp {name} --type merge -p '{{\"spec\":{{\"deletionPolicy\":\"Delete\"}}}}'\n  \
             kubectl -n {0} wait hcp {name} --for 'jsonpath={{.status.appliedDeletionPolicy}}=Delete'\n  \
             matryoshka delete {name} -n {0}",
            host.namespace
        );
    }
    let may_list_secrets = arguments.purge || host.is_allowed("list", "", "secrets").await?;
    let control_plane = api.get_opt(name).await?;
    if control_plane.is_none() && (!arguments.purge || list_retained(&host, name).await?.is_empty()) {
        return Err(host.not_found_error(name).await);
    }
    // The record is the ConfigMap with the control plane's state, and outlives the ControlPlane. Its datastore matters
    // only if data has been written there, or an operation may be writing some.
    let record = host.record(name).await.ok().filter(|record| record.has_data || record.operation.is_some());
    let datastore = record.map(|record| record.datastore).unwrap_or_default();
    ensure!(
        control_plane.is_some() || datastore.shared().is_none(),
        "the data of {name} is in {datastore}, where only the operator can delete it. Recreate {name} with the same \
         spec.etcd.shared, and then run this command again"
    );
    if let Some(owner) = control_plane
        .iter()
        .flat_map(|control_plane| control_plane.owner_references())
        .find(|owner| owner.controller == Some(true))
    {
        let (group, _) = owner.api_version.split_once('/').unwrap_or_default();
        bail!(
            "{name} belongs to {} {:?}, which would recreate it. Delete the owner instead:\n  kubectl delete {}.{group} {} -n {}",
            owner.kind,
            owner.name,
            owner.kind.to_lowercase(),
            owner.name,
            host.namespace
        );
    }
    let spec = control_plane.as_ref().map(|control_plane| class::effective_spec_of(&control_plane.data));
    let deletes_data = |spec: serde_json::Value| {
        spec["deletionPolicy"] == "Delete" || spec["etcd"]["managed"]["storage"]["ephemeral"] == true
    };
    // A spec that deletes its data has asked for that in advance, so a script needn't confirm it again.
    if arguments.purge || (spec.is_some_and(deletes_data) && io::stdin().is_terminal()) {
        let warning = format!("This permanently deletes the data of {name} in namespace {}.", host.namespace);
        Confirmation { yes: arguments.yes }.require(name, &warning)?;
    }

    let work = async {
        if let Some(control_plane) = &control_plane {
            // `status.sharedKeys` lists the control plane's keys in a shared etcd, which only the operator can delete.
            // The chart's admission policy protects data while a change to `Retain` is pending, unless it is purged.
            let status = &control_plane.data["status"];
            if arguments.purge && (status["sharedKeys"].is_array() || status["appliedDeletionPolicy"] == "Delete") {
                request_purge(&api, control_plane).await?;
            }
            tokio::select! {
                removed = remove(&api, control_plane, arguments.options.wait) => removed?,
                () = force_delete_api_servers(&host, name) => {}
            }
        }
        if !arguments.options.wait {
            return Ok(format!("{name} is being deleted.\n"));
        }
        let retained = list_retained(&host, name).await?;
        let mut list: String =
            retained.iter().map(|item| format!("  {}/{}\n", item.kind, item.object.name_any())).collect();
        if !may_list_secrets {
            list += "  the Secrets with its root keys, which you may not list\n";
        }
        if arguments.purge {
            for item in &retained {
                remove(&item.api, &item.object, true).await?;
            }
            if let Some(control_plane) = control_plane.as_ref()
                && datastore.shared().is_some()
            {
                ensure!(
                    !has_remaining_keys(&host, control_plane).await?,
                    "{name} is deleted, but its data couldn't be removed from {datastore}. That etcd's owner can \
                     delete the keys under /tenants/{}/{name}/",
                    host.namespace
                );
            }
        }
        let summary = match arguments.purge {
            _ if retained.is_empty() => format!("{name} is deleted.\n"),
            true => format!("{name} is deleted, and so are:\n{list}"),
            false if datastore.shared().is_some() => format!(
                "{name} is deleted. Its data in {datastore} is kept. A new control plane of the same name adopts that \
                 data and these objects:\n{list}"
            ),
            false => format!(
                "{name} is deleted. These are kept, and a control plane of the same name adopts them:\n{list}\
                 To delete them too{}:\n  matryoshka delete {name} -n {} --purge\n",
                if may_list_secrets { "" } else { ", ask an administrator of this namespace to run" },
                host.namespace
            ),
        };
        let external_data = datastore.is_external().then(|| format!("Its data is kept in {datastore}.\n"));
        anyhow::Ok(summary + &external_data.unwrap_or_default() + &describe_kept_backups(&host, name).await)
    };
    let timed_out = |_| anyhow!("the deletion of {name} is still in progress; run the command again to finish it");
    terminal::print(&timeout(arguments.options.timeout.into(), work).await.map_err(timed_out)??)
}

/// Returns a resource that a purge deletes, and that the user may not list or delete.
async fn missing_purge_right(host: &HostCluster) -> anyhow::Result<Option<&'static str>> {
    for resource in ["persistentvolumeclaims", "configmaps", "secrets"] {
        if !host.is_allowed("list", "", resource).await? || !host.is_allowed("delete", "", resource).await? {
            return Ok(Some(resource));
        }
    }
    Ok(None)
}

/// Lists the saved Backups, which outlive even a purge. The deletion has succeeded by now, so an error is only reported.
async fn describe_kept_backups(host: &HostCluster, name: &str) -> String {
    let mut kept = match backups::list(host, Some(name)).await {
        Ok(backups) => backups,
        Err(error) => return format!("No Backup was deleted. They couldn't be listed: {}\n", super::describe(&error)),
    };
    let is_saved = |backup: &Backup| backup.status.as_ref().is_some_and(|status| status.details.taken_at.is_some());
    kept.retain(|backup| {
        is_saved(backup) && backup.metadata.deletion_timestamp.is_none() && backup.owner_references().is_empty()
    });
    let way_back = match kept.iter().any(backups::is_restorable) {
        true => format!("To bring it back:\n  matryoshka undelete {name} -n {}\n", host.namespace),
        false => "It has no good Backup in this namespace.\n".into(),
    };
    let names: Vec<String> = kept.iter().map(ResourceExt::name_any).collect();
    if names.is_empty() {
        return way_back;
    }
    let pointers = match kept.iter().any(|backup| backup.spec.existing.is_some()) {
        true => {
            " A Backup that undelete or restore has created can't erase its files. The platform's store removes them some days after that Backup is deleted."
        }
        false => "",
    };
    format!(
        "Its Backups are kept, and hold its data and root keys: {}\n{way_back}\
         Automatic backups in the platform's store expire by themselves once the data is deleted. To erase a backup \
         now, set its deletionPolicy to Delete, and delete it.{pointers}\n",
        names.join(" "),
    )
}

/// Deletes the ControlPlane with the annotation that makes its finalizer delete its keys in a shared etcd. If the host
/// refuses the deletion, the annotation is removed, because it would make a later plain deletion destroy the data.
async fn request_purge(api: &Api<DynamicObject>, object: &DynamicObject) -> anyhow::Result<()> {
    let (name, options) = (object.name_any(), PatchParams::default());
    let annotation =
        |value: Option<String>| Patch::Merge(json!({"metadata": {"annotations": {PURGE_ANNOTATION: value}}}));
    // A dry run finds most refusals before the annotation is set. It is skipped if the data would go in any case, because
    // while a change to `Retain` is pending, the chart's policy refuses every deletion that lacks the annotation.
    if object.data["status"]["appliedDeletionPolicy"] != "Delete" {
        api.delete(&name, &DeleteParams::default().dry_run()).await?;
    }
    api.patch(&name, &options, &annotation(object.uid())).await?;
    let deleted = remove(api, object, false).await;
    if deleted.is_err() {
        api.patch(&name, &options, &annotation(None)).await?;
    }
    deleted
}

/// Whether keys remain in the shared etcd. The finalizer deletes only the prefixes in `status.sharedKeys`, and
/// reports a failure only in an Event.
async fn has_remaining_keys(host: &HostCluster, deleted: &DynamicObject) -> kube::Result<bool> {
    let selector = format!("reason={KEYS_KEPT},involvedObject.uid={}", deleted.uid().unwrap_or_default());
    let warnings = host.api::<Event>().list(&ListParams::default().fields(&selector)).await?;
    Ok(!deleted.data["status"]["sharedKeys"].is_array() || !warnings.items.is_empty())
}

/// Deletes in the foreground, so that the object disappears only after its children.
async fn remove(api: &Api<DynamicObject>, object: &DynamicObject, wait: bool) -> anyhow::Result<()> {
    let (name, uid) = (object.name_any(), object.uid().unwrap_or_default());
    let options = DeleteParams::foreground().preconditions(Preconditions { uid: object.uid(), resource_version: None });
    match api.delete(&name, &options).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(()),
        result => drop(result?),
    }
    if wait {
        await_condition(api.clone(), &name, is_deleted(&uid)).await?;
    }
    Ok(())
}

/// Skips the grace period of the API server pods, which hold no data and can't drain once their etcd is gone.
/// This function never returns.
async fn force_delete_api_servers(host: &HostCluster, name: &str) {
    let app = ChildNames::of(name).api_server_app();
    loop {
        let pods = host.labelled::<Pod>(APP_LABEL, &app).await.unwrap_or_default();
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_some()) {
            host.api::<Pod>().delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await.ok();
        }
        sleep(Duration::from_millis(500)).await;
    }
}

/// Lists the objects that outlive the control plane, except for root keys that the user supplied. The volumes come
/// first, so that an interrupted purge never leaves data without its keys.
async fn list_retained(host: &HostCluster, name: &str) -> anyhow::Result<Vec<Retained>> {
    let etcd = ChildNames::of(name).etcd;
    let writer = format!("ControlPlane/{name}");
    let is_managed = |object: &DynamicObject| object.annotations().get(WRITER_ANNOTATION) == Some(&writer);
    let selector = format!("{CONTROL_PLANE_LABEL}={name}");
    let mut retained = Vec::new();
    // A standalone Etcd with the same name has volumes with the same names, which must not be deleted.
    if host.untyped::<Etcd>().get_opt(&etcd).await?.is_none_or(|etcd| is_managed(&etcd)) {
        retained =
            list_labelled::<PersistentVolumeClaim>(host, &format!("{APP_LABEL}={}", names::app_label("Etcd", &etcd)))
                .await?;
    }
    let written = list_labelled::<ConfigMap>(host, &selector)
        .await?
        .into_iter()
        .chain(list_labelled::<Secret>(host, &selector).await?);
    retained.extend(written.filter(|item| is_managed(&item.object)));
    // An object that has an owner is left to the garbage collector.
    retained.retain(|item| item.object.owner_references().is_empty());
    Ok(retained)
}

async fn list_labelled<K: Resource<DynamicType = ()> + Debug>(
    host: &HostCluster,
    selector: &str,
) -> kube::Result<Vec<Retained>> {
    let api = host.untyped::<K>();
    let objects = match api.list(&ListParams::default().labels(selector)).await {
        // The tenant role can't list Secrets. A purge has checked its rights before it gets here.
        Err(kube::Error::Api(status)) if status.code == 403 => return Ok(Vec::new()),
        listed => listed?,
    };
    Ok(objects
        .into_iter()
        .map(|object| Retained { api: api.clone(), kind: K::kind(&()).to_lowercase(), object })
        .collect())
}
