//! `matryoshka restore`.

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::{
    backup, backups,
    follow::{Consent, Follower, Waiting},
    object_name, terminal,
};
use crate::{
    api::{
        GROUP,
        matryoshka::{Backup, ControlPlane, NO_SAVE, RESTORE_ANNOTATION, StoredBackup},
    },
    backup::{Keys, Mount},
    client::{HostCluster, requests},
    render::backup::{
        BackupInfo, check_stored, contents_secret,
        schedule::{CAUSE_LABEL, RESTORE},
    },
    util::{encoding::without_nulls, files::secret_files},
};

#[derive(clap::Args)]
#[command(after_help = "\
A control plane that exists is restored in place. One that doesn't is made with the backup's spec, keys and data, so \
that its old kubeconfigs and tokens work.")]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// The Backup. Default: its newest good one, but for those that a restore made.
    #[arg(long, value_parser = object_name, value_name = "NAME", conflicts_with = "bucket")]
    backup: Option<String>,
    /// Don't back up the present state first.
    #[arg(long)]
    no_save: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
    #[command(flatten)]
    bucket: InBucket,
}

#[derive(clap::Args)]
#[command(next_help_heading = "From a bucket alone")]
struct InBucket {
    /// The bucket's name.
    #[arg(long, requires_all = ["credentials_secret", "key_secret"], value_name = "NAME")]
    bucket: Option<String>,
    /// The server's URL. Default: Amazon's.
    #[arg(long, requires = "bucket", value_name = "URL")]
    endpoint: Option<String>,
    /// Default: us-east-1.
    #[arg(long, requires = "bucket")]
    region: Option<String>,
    /// As it was in the spec.
    #[arg(long, requires = "bucket")]
    prefix: Option<String>,
    /// NAMESPACE/NAME/ID, or NAMESPACE/NAME for the newest. Default: this namespace and name.
    #[arg(long, requires = "bucket")]
    path: Option<String>,
    /// Has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    #[arg(long, requires = "bucket", value_name = "NAME")]
    credentials_secret: Option<String>,
    /// Has the age key as `key`.
    #[arg(long, requires = "bucket", value_name = "NAME")]
    key_secret: Option<String>,
    /// Has the server's CA as `ca.crt`.
    #[arg(long, requires = "bucket", value_name = "NAME")]
    ca_secret: Option<String>,
}

impl InBucket {
    fn stored(&self, usual_path: String) -> anyhow::Result<Option<StoredBackup>> {
        let Self { bucket: Some(bucket), endpoint, region, prefix, .. } = self else { return Ok(None) };
        let secret = |name: &Option<String>| name.as_ref().map(|name| json!({"name": name}));
        let s3 = json!({
            "bucket": bucket, "endpoint": endpoint, "region": region, "prefix": prefix,
            "credentialsSecret": secret(&self.credentials_secret), "caSecret": secret(&self.ca_secret),
        });
        let path = self.path.clone().unwrap_or(usual_path);
        let stored =
            serde_json::from_value(json!({"store": {"s3": s3}, "keySecret": secret(&self.key_secret), "path": path}))?;
        Ok(check_stored(&stored, "the bucket").map(|()| Some(stored))?)
    }
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let (name, mut follower) = (&arguments.name, Follower::new(&host, &arguments.waiting));
    let chosen = match (arguments.bucket.stored(format!("{}/{name}", host.namespace))?, arguments.backup) {
        (Some(stored), _) => {
            let made = backup::create(&host, name, None, Some(stored)).await?;
            // It only points to the bucket, and would go on trying with the flags that were wrong.
            if let Err(error) = follower.backup_with(&made, "Nothing was changed").await {
                host.api::<Backup>().delete(&made, &Default::default()).await?;
                return Err(error);
            }
            made
        }
        (None, Some(backup)) => backup,
        (None, None) => {
            let mut all = backups::list(&host, Some(name)).await?;
            all.retain(|each| {
                backups::is_good(each) && each.labels().get(CAUSE_LABEL).is_none_or(|cause| cause != RESTORE)
            });
            all.pop().with_context(|| format!("{name} has no good Backup here; give --backup, or --bucket"))?.name_any()
        }
    };
    let (_, note) = follower.backup(&chosen).await?;
    let token = if host.untyped::<ControlPlane>().get_opt(name).await?.is_some() {
        let (taken, saved) = (
            note.index.context("the Backup has no index")?.taken_at,
            if arguments.no_save { "lost" } else { "backed up first, if etcd answers" },
        );
        let warning = format!(
            "This stops {name} in namespace {}, and takes it back to Backup {chosen} of {taken}. What it has now is {saved}.",
            host.namespace
        );
        arguments.consent.get(name, &warning)?;
        let token = format!("{chosen}@{}{}", requests::new_token(), if arguments.no_save { NO_SAVE } else { "" });
        requests::send(&host, name, RESTORE_ANNOTATION, &token).await.map(|()| token)?
    } else {
        let mut spec = stored_spec(&host, &chosen, &note).await?;
        spec["restoreFrom"] = json!({"backup": chosen});
        create(&host, name, spec).await?
    };
    let done = follower.request(name, &token).await?;
    if let Some(ignored) = host.control_plane(name).await?.condition("FieldsIgnored") {
        terminal::tell(format!("warning: {}", terminal::sanitize(&ignored.message)));
    }
    terminal::print(&format!("{done}. {name} is ready.\n"))
}

/// With the version that its data last ran, and without what held it back.
pub async fn stored_spec(host: &HostCluster, backup: &str, note: &BackupInfo) -> anyhow::Result<Value> {
    let file = async |name: &str, key: &str| {
        secret_files(host.api::<Secret>().get(name).await?)
            .remove(key)
            .with_context(|| format!("Secret {name:?} has no key {key:?}"))
    };
    let (source, key) = note.location.key()?;
    let keys = Keys::parse(&file(source.name(), key).await?)?;
    let mut spec = keys.open(&file(&contents_secret(backup), Mount::CONTENTS_FILE).await?)?.spec;
    ensure!(spec.is_object(), "the backup has no spec");
    (spec["suspend"], spec["controlPlaneEndpoint"]) = (Value::Null, Value::Null);
    spec["version"] = json!(note.index.as_ref().map(|index| &index.kubernetes_version));
    Ok(spec)
}

/// Returns the token that its status will echo.
pub async fn create(host: &HostCluster, name: &str, spec: Value) -> anyhow::Result<String> {
    ensure!(
        !host.has_record(name).await,
        "an earlier {name} has left its data. Adopt that with `matryoshka create` and restore in place, or remove it with `delete --purge`"
    );
    let object = json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": "ControlPlane", "metadata": {"name": name}, "spec": spec});
    host.untyped::<ControlPlane>()
        .create(&PostParams::default(), &serde_json::from_value(without_nulls(object))?)
        .await?;
    Ok("restoreFrom".into())
}
