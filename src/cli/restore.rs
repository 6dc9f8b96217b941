//! `matryoshka restore`: restores a Backup into an existing control plane, or creates the control plane from it.

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::{
    backup, backups,
    follow::{Confirmation, FollowOptions, Follower},
    object_name, stored_backups, terminal,
};
use crate::{
    api::{
        GROUP,
        matryoshka::{Backup, ControlPlane, NO_SAVE, RESTORE_ANNOTATION, StoredBackup},
    },
    client::{HostCluster, requests},
    render::backup::{
        BackupInfo, check_stored_backup,
        schedule::{CAUSE_LABEL, RESTORE},
    },
    util::encoding::without_nulls,
};

#[derive(clap::Args)]
#[command(after_help = "\
An existing control plane is restored in place. Otherwise the control plane is created from the backup's spec, keys \
and data, so that its old kubeconfigs and tokens work.")]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// The Backup to restore. Default: the newest good one, except those that were taken before a restore.
    #[arg(long, value_parser = object_name, value_name = "NAME", conflicts_with = "bucket")]
    backup: Option<String>,
    /// Don't back up the current data first.
    #[arg(long)]
    no_save: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    options: FollowOptions,
    #[command(flatten)]
    bucket: BucketOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Restore directly from a bucket")]
struct BucketOptions {
    /// The bucket's name.
    #[arg(long, requires_all = ["credentials_secret", "key_secret"], value_name = "NAME")]
    bucket: Option<String>,
    /// The S3 server's URL. Default: Amazon S3.
    #[arg(long, requires = "bucket", value_name = "URL")]
    endpoint: Option<String>,
    /// The bucket's region. Default: us-east-1.
    #[arg(long, requires = "bucket")]
    region: Option<String>,
    /// Put the bucket's name in the hostname, and not in the path.
    #[arg(long, requires = "bucket")]
    virtual_hosted: bool,
    /// The value that spec.backup.store.s3.prefix had when the backup was taken.
    #[arg(long, requires = "bucket")]
    prefix: Option<String>,
    /// The backup's path: NAMESPACE/NAME/ID, or NAMESPACE/NAME for the newest. Default: this namespace and name.
    #[arg(long, requires = "bucket")]
    path: Option<String>,
    /// The Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    #[arg(long, requires = "bucket", value_name = "NAME")]
    credentials_secret: Option<String>,
    /// The Secret with the age key, under `key`.
    #[arg(long, requires = "bucket", value_name = "NAME")]
    key_secret: Option<String>,
    /// The Secret with the S3 server's CA, under `ca.crt`.
    #[arg(long, requires = "bucket", value_name = "NAME")]
    ca_secret: Option<String>,
}

impl BucketOptions {
    fn stored_backup(&self, default_path: String) -> anyhow::Result<Option<StoredBackup>> {
        let Self { bucket: Some(bucket), endpoint, region, prefix, .. } = self else { return Ok(None) };
        let secret = |name: &Option<String>| name.as_ref().map(|name| json!({"name": name}));
        let s3 = json!({
            "bucket": bucket, "endpoint": endpoint, "region": region, "prefix": prefix,
            "virtualHosted": self.virtual_hosted.then_some(true),
            "credentialsSecret": secret(&self.credentials_secret), "caSecret": secret(&self.ca_secret),
        });
        let path = self.path.clone().unwrap_or(default_path);
        let stored =
            serde_json::from_value(json!({"store": {"s3": s3}, "keySecret": secret(&self.key_secret), "path": path}))?;
        Ok(check_stored_backup(&stored, "the bucket").map(|()| Some(stored))?)
    }
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let name = &arguments.name;
    let mut follower = Follower::new(&host, arguments.options.timeout);
    let namespace = Api::<Namespace>::all(host.client.clone()).get_metadata_opt(&host.namespace).await;
    ensure!(
        !matches!(namespace, Ok(None)),
        "namespace {0} doesn't exist. If it has been deleted, run: matryoshka undelete {name} -n {0}",
        host.namespace
    );
    let backup_name = match (arguments.bucket.stored_backup(format!("{}/{name}", host.namespace))?, arguments.backup) {
        (Some(stored), _) => {
            let created = backup::create(&host, name, None, Some(stored)).await?;
            // A Backup that fails is deleted, so that the operator stops retrying with the wrong flags. The Backup only
            // points to the bucket, so no data is lost.
            if let Err(error) = follower.await_backup(&created, "Nothing was changed").await {
                host.api::<Backup>().delete(&created, &Default::default()).await?;
                return Err(error);
            }
            created
        }
        (None, Some(backup)) => backup,
        (None, None) => default_backup(&host, name, &arguments.confirmation, &mut follower).await??,
    };
    let (backup, info) = follower.await_backup_to_restore(&backup_name).await?;
    let token = if host.untyped::<ControlPlane>().get_opt(name).await?.is_some() {
        let taken_at =
            info.index.with_context(|| format!("Backup {backup_name} lacks its metadata; choose another"))?.taken_at;
        let current_data = if arguments.no_save { "lost" } else { "backed up first, if etcd is reachable" };
        let warning = format!(
            "This will stop {name} in namespace {}, and restore Backup {backup_name}, taken at {taken_at}. The current data will be {current_data}.",
            host.namespace
        );
        arguments.confirmation.require(name, &warning)?;
        let token = format!("{backup_name}@{}{}", requests::new_token(), if arguments.no_save { NO_SAVE } else { "" });
        requests::send(&host, name, RESTORE_ANNOTATION, &token).await.map(|()| token)?
    } else {
        refuse_running_source(&host, &backup, &info, arguments.bucket.bucket.is_some()).await?;
        let mut spec = stored_spec(&backup)?;
        spec["restoreFrom"] = json!({"backup": backup_name});
        create(&host, name, spec).await?
    };
    let summary = follower.await_request(name, &token).await?;
    if let Some(ignored) = host.control_plane(name).await?.condition("FieldsIgnored") {
        terminal::tell(format!("warning: {}", terminal::sanitize(&ignored.message)));
    }
    terminal::print(&format!("{summary}\n"))
}

/// Returns the name of the control plane's newest good Backup. The platform's store is asked too if there is none, or if
/// the control plane has lost its data, because its automatic Backups are then deleted and only their files stay. The
/// inner error means that there is no backup, and the outer one that the search failed.
pub async fn default_backup(
    host: &HostCluster,
    name: &str,
    confirmation: &Confirmation,
    follower: &mut Follower<'_>,
) -> anyhow::Result<anyhow::Result<String>> {
    let cluster = host.record(name).await.ok().and_then(|record| record.identity);
    let is_candidate = |backup: &Backup| {
        let Ok(Some(info)) = BackupInfo::from_annotations(backup.annotations()) else { return false };
        let cause = backup.labels().get(CAUSE_LABEL);
        // The operator may delete such a Backup at any moment.
        let is_orphan = cluster.is_none() && cause.is_some() && info.location.is_in_platform_store();
        // A Backup that was taken just before a restore holds the data that the user wanted to replace.
        let is_wanted = cause.is_none_or(|cause| cause != RESTORE) && (cluster.is_none() || cluster == info.cluster);
        backups::is_restorable(backup) && is_wanted && !is_orphan
    };
    let listed = backups::list(host, Some(name)).await?.into_iter().rfind(is_candidate);
    if let Some(backup) = listed.as_ref().filter(|_| cluster.is_some()) {
        return Ok(Ok(backup.name_any()));
    }
    let taken_at = |backup: &Backup| backup.status.as_ref().and_then(|status| status.details.taken_at.clone());
    Ok(match (listed, stored_backups::open(host, name, None, confirmation, follower).await?) {
        (Some(listed), Ok(stored)) if taken_at(&listed) >= taken_at(&stored) => {
            host.api::<Backup>().delete(&stored.name_any(), &Default::default()).await?;
            Ok(listed.name_any())
        }
        (_, Ok(backup)) | (Some(backup), Err(_)) => Ok(backup.name_any()),
        (None, Err(why)) => Err(why.context(format!("{name} has no good Backup in namespace {}", host.namespace))),
    })
}

/// Two control planes with the same root keys would accept each other's clients, and their controllers would act on the
/// same disks and machines. With `is_temporary`, the command has just created the Backup, so a refusal deletes it.
pub async fn refuse_running_source(
    host: &HostCluster,
    backup: &Backup,
    info: &BackupInfo,
    is_temporary: bool,
) -> anyhow::Result<()> {
    let [namespace, name, ..] = Vec::from_iter(info.location.path.split('/'))[..] else { return Ok(()) };
    let source = HostCluster { namespace: object_name(namespace)?, ..host.clone() };
    let name = &object_name(name)?;
    let exists = match source.untyped::<ControlPlane>().get_opt(name).await {
        // A user who may not read the source's namespace has been given the backup by someone who may.
        Err(kube::Error::Api(status)) if status.code == 403 => false,
        found => found.with_context(|| format!("couldn't check whether {name} in {namespace} still exists"))?.is_some(),
    };
    // A new control plane of that name may not have its record yet.
    let is_running = exists
        && source.has_record(name).await
        && source.record(name).await?.identity.is_some_and(|identity| Some(identity) == info.cluster);
    if !is_running {
        return Ok(());
    }
    if is_temporary {
        host.api::<Backup>().delete(&backup.name_any(), &Default::default()).await?;
    }
    bail!(
        "this backup is of control plane {name} in namespace {namespace}, which still exists, and a second one would share \
         its root keys. For a copy with keys of its own, use `matryoshka clone`. To move it, delete {name} first"
    )
}

/// Returns the backup's spec, with the version that last ran on the data, and without `suspend` and the old endpoint.
pub fn stored_spec(backup: &Backup) -> anyhow::Result<Value> {
    let details = backup.status.clone().unwrap_or_default().details;
    let mut spec = details.control_plane_spec.filter(Value::is_object).with_context(|| {
        format!("the status of Backup {} has no spec; upgrade the operator, or choose another", backup.name_any())
    })?;
    for field in ["suspend", "controlPlaneEndpoint", "restoreFrom"] {
        spec[field] = Value::Null;
    }
    set_version(&mut spec, details.kubernetes_version.as_deref());
    Ok(spec)
}

/// Keeps the user's spelling of an unchanged version, because a GitOps tool would see `v1.37.3` as drift from `1.37.3`.
pub fn set_version(spec: &mut Value, version: Option<&str>) {
    let [old, new] = [spec["version"].as_str(), version].map(|text| text.map(|text| text.trim_start_matches('v')));
    if old != new {
        spec["version"] = json!(version);
    }
}

/// Creates the ControlPlane, and returns the token under which `status.lastRequest` will report the restore.
pub async fn create(host: &HostCluster, name: &str, spec: Value) -> anyhow::Result<String> {
    ensure!(
        !host.has_record(name).await,
        "the data of a deleted control plane {name} still exists. Adopt it with `matryoshka undelete` or `create`, or \
         remove it with `delete --purge`"
    );
    submit(host, name, spec).await.map(|()| "restoreFrom".into())
}

pub async fn submit(host: &HostCluster, name: &str, spec: Value) -> anyhow::Result<()> {
    let object = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "ControlPlane", "metadata": {"name": name}, "spec": spec});
    let object = serde_json::from_value(without_nulls(object))?;
    Ok(host.untyped::<ControlPlane>().create(&PostParams::default(), &object).await.map(drop)?)
}
