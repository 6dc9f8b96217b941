//! Starts a control plane from existing data: a backup, an imported cluster, or objects that Velero is restoring.
//!
//! Such a control plane has no *record* yet, which is the ConfigMap with its lifecycle state. Its *roots* are the
//! Secrets with its CAs, its service-account key and its encryption keys.

use k8s_openapi::{
    api::core::v1::Secret,
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, core::ObjectMeta};
use serde_json::json;

use super::Scope;
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, RestoreFrom, Root},
        problem::{Problem, Reason},
    },
    backup::Contents,
    lifecycle::{Datastore, Record},
    render::{
        backup::check_stored_backup,
        control_plane::{Plan, SECRET_TYPE, origin_backup, restored_record},
        credentials::encryption::Providers,
        etcd::BOOTSTRAPPED_ANNOTATION,
        secret,
    },
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileResult, Report},
    util::files::{Files, secret_files},
};

/// How long a restored ControlPlane waits for its record and its volumes to be restored too.
const RESTORE_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);

/// Whether the ControlPlane's annotation says that it has had data. The annotation's value is the ControlPlane's name,
/// so a copy under another name doesn't count.
pub fn has_had_data(metadata: &ObjectMeta) -> bool {
    metadata.annotations.as_ref().and_then(|annotations| annotations.get(BOOTSTRAPPED_ANNOTATION))
        == metadata.name.as_ref()
}

/// Fails for a while if Velero has restored the ControlPlane, but not yet its record and its volumes. Velero skips
/// objects that exist, so a new record or an empty volume claim that was created now would displace the real one.
pub fn await_restored_objects(
    resource: &ControlPlane,
    is_complete: bool,
    report: &mut Report<ControlPlaneState>,
) -> Result<(), Problem> {
    let until = resource.creation_timestamp().map(|time| time.0 + RESTORE_TIMEOUT);
    let is_new_object = report.details.initialization.is_none();
    let Some(until) = until
        .filter(|until| has_had_data(&resource.metadata) && is_new_object && !is_complete && Timestamp::now() < *until)
    else {
        return Ok(());
    };
    report.requeue_at(until);
    let message = format!(
        "this ControlPlane has had data and seems to come from a backup of the host cluster; waiting until {until} \
         for its ConfigMap and PersistentVolumeClaims to be restored too"
    );
    Err(Problem::new(Reason::Restoring, message))
}

/// Returns a plan with the backup's record. Unless the control plane is a clone, this also creates the backup's roots.
pub async fn plan_from_backup<'a, 'scope: 'a>(
    scope: &mut Scope<'scope>,
    resource: &'a ControlPlane,
    from: &RestoreFrom,
) -> ReconcileResult<Plan<'a>> {
    let etcd = resource.spec.etcd.clone().unwrap_or_default();
    if etcd.managed.and_then(|managed| managed.storage).is_some_and(|storage| storage.ephemeral) {
        return Err(Problem::invalid("spec.restoreFrom", "needs a managed etcd with a volume, or a shared one").into());
    }
    let ctx = &mut *scope.ctx;
    let name = from.backup.clone().unwrap_or(format!("{}-origin", resource.name_any()));
    let backup = scope.caches.backup(Some(&name), ctx);
    if let Some(stored) = &from.existing {
        check_stored_backup(stored, "spec.restoreFrom.existing")?;
        let ownership = backup.as_ref().map(|backup| &backup.ownership);
        ctx.apply(&origin_backup(resource, &name, stored), ownership, Lifetime::Owned).await?;
    }
    let missing = || Problem::new(Reason::NoBackup, format!("spec.restoreFrom: waiting for Backup {name:?} to exist"));
    let contents = backup.ok_or_else(missing)?.contents(ctx).await?;
    let source = Record::from_json(&format!("Backup {name:?}"), contents.record.clone())?;
    let record = restored_record(resource, source, name, from.clone, Timestamp::now());
    // Nothing is ever written to an external etcd, so it must be the one that still has this control plane's data.
    if let (Datastore::External { prefix }, Some(external)) = (&record.datastore, &etcd.external) {
        let source = &contents.spec["etcd"]["external"];
        if from.clone || source["prefix"] != **prefix || source["servers"] != json!(external.servers) {
            let advice = "no data is restored into an external etcd, so this works only with the servers and the prefix \
                that the backup was taken from, and without clone. To get the backup's data, remove spec.etcd.external";
            return Err(Problem::invalid("spec.restoreFrom", advice).into());
        }
    }
    let plan = Plan::new(resource, Some(&record), &scope.controller.settings)?;
    if !from.clone {
        restore_roots(&plan, &contents, false, ctx).await?;
    }
    Ok(plan)
}

fn root(plan: &Plan<'_>, name: &str, files: Files) -> Secret {
    let mut root = secret(plan.own_metadata(), name, SECRET_TYPE, files);
    root.metadata.labels = Some(plan.secret_labels());
    root
}

/// Creates the root Secrets that are missing. The existing ones must have the backup's keys. With `is_own_backup` they
/// may differ, because the control plane may have rotated its keys since it took the backup.
pub async fn restore_roots(
    plan: &Plan<'_>,
    contents: &Contents,
    is_own_backup: bool,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    // A backup may be from before encryption was turned on. One of an external etcd has no etcd CA, so that is generated.
    let files = |suffix| contents.root(suffix).or_else(|| (suffix == "encryption").then(|| Providers::plain().files()));
    let roots = plan.record.roots().into_iter().filter_map(|(suffix, name)| Some((name, files(suffix)?))).collect();
    let mismatch_text = "the backup, which is of another cluster. Make a clone of it, or restore it under a new name";
    create_roots(plan, roots, (!is_own_backup).then_some(mismatch_text), ctx).await
}

pub async fn import(plan: &mut Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let inputs = ctx.files(plan.import_source()?.into_iter().collect()).await?;
    let roots = plan.import(&inputs, Timestamp::now())?;
    create_roots(plan, roots, Some("spec.import. Choose another name for the control plane"), ctx).await
}

/// Creates the missing Secrets. If `mismatch_text` is given, an existing Secret with another key is an error, and the
/// text completes the sentence "the key in Secret ... doesn't match ...".
async fn create_roots(
    plan: &Plan<'_>,
    roots: Vec<(String, Files)>,
    mismatch_text: Option<&str>,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    let mut missing = Vec::new();
    for (name, files) in roots {
        match (ctx.secret(&name).await?.map(secret_files), mismatch_text) {
            (None, _) => missing.push(root(plan, &name, files)),
            (Some(existing), Some(text)) if existing.get("tls.key") != files.get("tls.key") => {
                return Err(
                    Problem::new(Reason::NotOwned, format!("the key in Secret {name:?} doesn't match {text}")).into()
                );
            }
            _ => {}
        }
    }
    for root in missing {
        ctx.create(&root).await?;
    }
    Ok(())
}

/// Adds the backup's encryption keys to the control plane's, so that the API servers can read the restored data until
/// it is rewritten. Returns whether the backup's service-account tokens were signed with another key.
pub async fn merge_keys(plan: &Plan<'_>, contents: &Contents, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
    let name = plan.root_secret(Root::EncryptionKey);
    let backed_up = contents.root("encryption");
    if let Some(backed_up) = backed_up {
        let (ownership, current) =
            ctx.secret(&name).await?.map(|secret| (Ownership::new(&secret.metadata), secret_files(secret))).unzip();
        // The Secret is changed only if the operator manages the encryption. A user who supplies the Secret or the flag
        // `--encryption-provider-config` only gets a warning, unless the keys already match.
        match (current.as_ref().map_or(Ok(Providers::plain()), Providers::parse), Providers::parse(&backed_up)) {
            (Ok(mut providers), Ok(backed_up))
                if !plan.has_encryption_flag() && ownership.as_ref().is_none_or(|ownership| ctx.owns(ownership)) =>
            {
                providers.add_missing(backed_up);
                let lifetime = plan.deletion_policy().into();
                ctx.apply(&root(plan, &name, providers.files()), ownership.as_ref(), lifetime).await?;
            }
            _ if current.as_ref() == Some(&backed_up) => {}
            _ => {
                let message = format!(
                    "The backup has other encryption keys than Secret {name:?}, which you manage. Add the backup's keys to it"
                );
                ctx.event("Warning", "KeysDiffer", &message).await;
            }
        }
    }
    let signing_key = ctx.secret(&plan.root_secret(Root::ServiceAccountKey)).await?.map(secret_files);
    Ok(signing_key.and_then(|mut files| files.remove("tls.key"))
        != contents.root("sa").and_then(|mut files| files.remove("tls.key")))
}
