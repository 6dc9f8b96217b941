//! `matryoshka undelete`: brings back a control plane whose object or namespace has been deleted.

use anyhow::{anyhow, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
    core::ObjectMeta,
};
use serde_json::{Value, json};

use super::{
    describe,
    follow::{Confirmation, FollowOptions, Follower},
    object_name, restore, stored_backups, terminal,
};
use crate::{
    api::matryoshka::ControlPlane,
    client::{HostCluster, explain_missing_kind},
};

const PRIVILEGED_FIELDS: &str =
    "overlay pods image images imageRegistry extraArgs removeArgs configuration annotations";

#[derive(clap::Args)]
#[command(after_help = "\
The spec comes from the newest backup. If the deletion kept the control plane's data, that data is used. Otherwise that \
backup is restored, and later writes are lost. After its namespace has been deleted, only an administrator of the platform can do this.")]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// The backup in the platform's store: NAMESPACE/NAME/ID, or NAMESPACE/NAME for the newest. Default: this namespace
    /// and name.
    #[arg(long)]
    path: Option<String>,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    options: FollowOptions,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let Arguments { name, path, confirmation, options } = arguments;
    let same_name = ListParams::default().fields(&format!("metadata.name={name}"));
    ensure!(
        host.untyped::<ControlPlane>().list(&same_name).await.map_err(explain_missing_kind)?.items.is_empty(),
        "control plane {name} exists. To go back to one of its backups, use `matryoshka restore`. If it was created in \
         place of the one that you lost, first erase it and all its data with: matryoshka delete {name} -n {} --purge",
        host.namespace
    );
    let mut follower = Follower::new(&host, options.timeout);
    let is_new_namespace = ensure_namespace(&host).await?;
    // Nobody else has access to a namespace that this command has just created.
    let access = Confirmation { yes: is_new_namespace || confirmation.yes };
    let is_data_kept = host.has_record(&name).await;
    let namespace = &host.namespace;
    let find_backup = async {
        if path.is_some() {
            return Ok(stored_backups::open(&host, &name, path.clone(), &access, &mut follower).await??.name_any());
        }
        // `create` gives the control plane a default spec, so it is advised only if no backup holds the real one.
        restore::default_backup(&host, &name, &access, &mut follower).await?.map_err(|missing| match is_data_kept {
            true => anyhow!(
                "{}\nIts deletion has kept all its data and keys, and only its spec is missing. To bring it back, \
                 apply its manifest again, or run: matryoshka create {name} -n {namespace}",
                describe(&missing)
            ),
            false => missing,
        })
    };
    // The namespace isn't deleted again, because somebody else may have started to use it.
    let backup_name = find_backup.await.map_err(|error| match is_new_namespace {
        true => {
            anyhow!("{}\nThe new namespace stays until you run: kubectl delete namespace {namespace}", describe(&error))
        }
        false => error,
    })?;
    let (backup, info) = follower.await_backup_to_restore(&backup_name).await?;
    restore::refuse_running_source(&host, &backup, &info, path.is_some()).await?;
    let mut spec = restore::stored_spec(&backup)?;
    let privileged = privileged_fields(&spec, "spec");
    if !privileged.is_empty() {
        let warning = format!(
            "The backup's spec comes from the tenant, and will be applied with your rights. It sets {}. To read it, \
             run: kubectl get hcpb {backup_name} -n {} -o yaml\n",
            terminal::sanitize(&privileged.join(", ")),
            host.namespace
        );
        confirmation.require(&name, &warning)?;
    }
    stored_backups::open_others(&host, &backup, &access, &mut follower).await;
    let summary = if is_data_kept {
        // The version may have been raised since the backup.
        restore::set_version(&mut spec, host.record(&name).await?.version.as_deref());
        restore::submit(&host, &name, spec).await?;
        follower.until(&name, |control_plane| Ok(control_plane.is_available().then_some(()))).await?;
        format!("{name} is ready, with the data that its deletion had kept and the spec of Backup {backup_name:?}.")
    } else {
        if let Some(index) = info.index {
            terminal::tell(format!(
                "Restoring the backup that was taken at {}. Later writes are lost.",
                index.taken_at
            ));
        }
        spec["restoreFrom"] = json!({"backup": backup_name});
        follower.await_request(&name, &restore::create(&host, &name, spec).await?).await?
    };
    terminal::print(&format!("{summary}\n"))
}

/// Returns the paths of the fields that can affect the host cluster, which the chart's admission policy may reserve.
fn privileged_fields(object: &Value, path: &str) -> Vec<String> {
    let fields = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let paths = fields.flat_map(|(name, value)| match format!("{path}.{name}") {
        path if PRIVILEGED_FIELDS.split(' ').any(|field| field == name) => vec![path],
        path => privileged_fields(value, &path),
    });
    paths.collect()
}

/// Returns whether the namespace had to be created. A user who may not read it can't create it either.
async fn ensure_namespace(host: &HostCluster) -> anyhow::Result<bool> {
    let (namespaces, name) = (Api::<Namespace>::all(host.client.clone()), &host.namespace);
    match namespaces.get_opt(name).await {
        Ok(Some(namespace)) => {
            let is_terminating = namespace.metadata.deletion_timestamp.is_some();
            ensure!(!is_terminating, "namespace {name} is still being deleted; try again when it is gone");
            Ok(false)
        }
        Ok(None) => {
            let metadata = ObjectMeta { name: Some(name.clone()), ..Default::default() };
            namespaces.create(&PostParams::default(), &Namespace { metadata, ..Default::default() }).await?;
            terminal::tell(format!("Created namespace {name}. Add its labels, quotas and role bindings yourself."));
            Ok(true)
        }
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(false),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn fields_that_can_affect_the_host_are_found_at_any_depth() {
        let spec = yaml("{version: v, pods: null, etcd: {managed: {replicas: 3, overlay: {spec: {hostPID: true}}}}}");
        assert_eq!(privileged_fields(&spec, "spec"), ["spec.etcd.managed.overlay"]);
    }
}
