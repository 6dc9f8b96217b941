//! Where a control plane that has no record comes from: nothing, a backup, an import, or objects that are still being put back.

use k8s_openapi::{
    api::core::v1::Secret,
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, core::ObjectMeta};

use super::ControlPlanes;
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, Rebuild, RestoreFrom, Root},
        problem::{Problem, Reason},
    },
    backup::Contents,
    render::{
        backup::check_stored,
        control_plane::{
            Plan, Record, SECRET_TYPE,
            encryption::Encryption,
            operation::{Operation, Stage},
            origin_backup,
        },
        credentials::encryption::Providers,
        etcd::BOOTSTRAPPED_ANNOTATION,
        secret,
    },
    runtime::{Lifetime, Ownership, ReconcileContext, ReconcileResult, Report},
    util::files::{Files, secret_files},
};

/// How long after a restored ControlPlane its record and volumes may come.
const RESTORE_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

/// Whether the resource itself says so. The annotation holds its name, so that it doesn't count on a copy.
pub fn has_had_data(own: &ObjectMeta) -> bool {
    own.annotations.as_ref().and_then(|all| all.get(BOOTSTRAPPED_ANNOTATION)) == own.name.as_ref()
}

/// A tool that puts objects back skips those that exist, so a record or an empty claim made now would stay.
pub fn await_the_rest(
    resource: &ControlPlane,
    is_complete: bool,
    report: &mut Report<ControlPlaneState>,
) -> Result<(), Problem> {
    let until = resource.creation_timestamp().map(|time| time.0 + RESTORE_PATIENCE);
    let is_new_object = report.details.initialization.is_none();
    let Some(until) = until
        .filter(|until| has_had_data(&resource.metadata) && is_new_object && !is_complete && Timestamp::now() < *until)
    else {
        return Ok(());
    };
    report.requeue_at(until);
    let message = format!("it has had data, so it waits until {until} for its record and its volumes to be put back");
    Err(Problem::new(Reason::Restoring, message))
}

impl ControlPlanes {
    /// A plan with the backup's record. Unless it is a clone, it gets the roots too.
    pub(super) async fn origin<'a>(
        &'a self,
        resource: &'a ControlPlane,
        from: &RestoreFrom,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Plan<'a>> {
        let store = resource.spec.etcd.clone().unwrap_or_default();
        if store.external.is_some() || store.managed.and_then(|it| it.storage).is_some_and(|it| it.ephemeral) {
            return Err(
                Problem::invalid("spec.restoreFrom", "needs a managed etcd with a volume, or a shared one").into()
            );
        }
        let name = from.backup.clone().unwrap_or(format!("{}-origin", resource.name_any()));
        let backup = self.caches.backup(Some(&name), ctx);
        if let Some(stored) = &from.existing {
            check_stored(stored, "spec.restoreFrom.existing")?;
            ctx.apply(
                &origin_backup(resource, &name, stored),
                backup.as_ref().map(|it| &it.ownership),
                Lifetime::Owned,
            )
            .await?;
        }
        let missing =
            || Problem::new(Reason::NoBackup, format!("spec.restoreFrom: waiting for Backup {name:?} to exist"));
        let contents = backup.ok_or_else(missing)?.contents(ctx).await?;
        let damaged =
            |error| Problem::new(Reason::InvalidSecret, format!("Backup {name:?} has no sound record: {error}"));
        let source: Record = serde_json::from_value(contents.record.clone()).map_err(damaged)?;
        let rebuild = Rebuild { backup: Some(name), clone: from.clone, ..Default::default() };
        let operation = Operation::new("restoreFrom", &resource.uid().unwrap_or_default(), rebuild, Timestamp::now());
        let operation = Operation { stage: Stage::Rebuilding, is_origin: true, ..operation };
        let plan = Plan::new(resource, Some(&source.inherited_by(resource, operation)), &self.settings)?;
        if !from.clone {
            put_back_roots(&plan, &contents, false, ctx).await?;
        }
        Ok(plan)
    }
}

fn root(plan: &Plan<'_>, name: &str, files: Files) -> Secret {
    let mut root = secret(plan.own_metadata(), name, SECRET_TYPE, files);
    root.metadata.labels = Some(plan.secret_labels());
    root
}

/// Writes those that are missing. Those that are there must be the backup's, unless it is known to be of this cluster,
/// which may have rotated them since.
pub async fn put_back_roots(
    plan: &Plan<'_>,
    contents: &Contents,
    is_own: bool,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    // Only the encryption's can be newer than a backup.
    let files = |suffix| contents.root(suffix).unwrap_or_else(|| Providers::plain().files());
    let roots = plan.record.roots().into_iter().map(|(suffix, name)| (name, files(suffix))).collect();
    let cure = "the backup, which is of another cluster. Make a clone of it, or restore it under a new name";
    create_roots(plan, roots, (!is_own).then_some(cure), ctx).await
}

pub async fn import(plan: &mut Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let inputs = ctx.files(plan.import_source()?.into_iter().collect()).await?;
    let roots = plan.import(&inputs, Timestamp::now())?;
    create_roots(plan, roots, Some("spec.import. Choose another name for the control plane"), ctx).await
}

/// With `mismatch`, none is made if one that is there has another key.
async fn create_roots(
    plan: &Plan<'_>,
    roots: Vec<(String, Files)>,
    mismatch: Option<&str>,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    let mut missing = Vec::new();
    for (name, files) in roots {
        match (ctx.secret(&name).await?.map(secret_files), mismatch) {
            (None, _) => missing.push(root(plan, &name, files)),
            (Some(found), Some(rest)) if found.get("tls.key") != files.get("tls.key") => {
                return Err(
                    Problem::new(Reason::NotOwned, format!("Secret {name:?} has another key than {rest}")).into()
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

/// Lets the API servers read the backup's data until it is rewritten. True if its tokens were signed with another key.
pub async fn take_over_keys(
    plan: &mut Plan<'_>,
    contents: &Contents,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<bool> {
    let (name, theirs) = (plan.root_secret(Root::EncryptionKey), contents.root("encryption"));
    if !plan.has_encryption_flag() && (plan.record.encryption.is_some() || theirs.is_some()) {
        plan.record.encryption = Some(Encryption::default());
    }
    if let Some(theirs) = theirs {
        let (claim, ours) = ctx.secret(&name).await?.map(|it| (Ownership::new(&it.metadata), secret_files(it))).unzip();
        match (ours.as_ref().map_or(Ok(Providers::plain()), Providers::parse), Providers::parse(&theirs)) {
            (Ok(mut providers), Ok(theirs))
                if !plan.has_encryption_flag() && claim.as_ref().is_none_or(|claim| ctx.owns(claim)) =>
            {
                providers.add_missing(theirs);
                let lifetime = plan.deletion_policy().into();
                ctx.apply(&root(plan, &name, providers.files()), claim.as_ref(), lifetime).await?;
            }
            _ if ours.as_ref() == Some(&theirs) => {}
            _ => {
                let message = format!(
                    "The backup has other keys than Secret {name:?}, and the encryption is yours. See that it can read the data"
                );
                ctx.event("Warning", "KeysDiffer", &message).await;
            }
        }
    }
    let signing_key = ctx.secret(&plan.root_secret(Root::ServiceAccountKey)).await?.map(secret_files);
    Ok(signing_key.and_then(|mut files| files.remove("tls.key"))
        != contents.root("sa").and_then(|mut files| files.remove("tls.key")))
}
