//! Where a control plane that has no record comes from: nothing, a backup, or objects that are still being put back.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::ControlPlanes;
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, Rebuild, RestoreFrom},
        problem::{Problem, Reason},
    },
    backup::Contents,
    render::{
        backup::check_stored,
        control_plane::{
            Plan, Record, SECRET_TYPE,
            operation::{Operation, Stage},
            origin_backup,
        },
        etcd::FOUNDED_ANNOTATION,
        inputs::secret_files,
        secret,
    },
    runtime::{Halt, Lifetime, Pass, Report},
};

/// How long after a restored ControlPlane its record and volumes may come.
const RESTORE_PATIENCE: SignedDuration = SignedDuration::from_mins(2);

/// Whether the resource itself says so. The annotation holds its name, so that it doesn't count on a copy.
pub fn has_had_data(resource: &ControlPlane) -> bool {
    resource.annotations().get(FOUNDED_ANNOTATION) == resource.metadata.name.as_ref()
}

/// A tool that puts objects back skips those that exist, so a record or an empty claim made now would stay.
pub fn await_the_rest(
    resource: &ControlPlane,
    is_complete: bool,
    report: &mut Report<ControlPlaneState>,
) -> Result<(), Problem> {
    let until = resource.creation_timestamp().map(|time| time.0 + RESTORE_PATIENCE);
    let is_new_object = report.details.initialization.is_none();
    let Some(until) =
        until.filter(|until| has_had_data(resource) && is_new_object && !is_complete && Timestamp::now() < *until)
    else {
        return Ok(());
    };
    report.look_again_at(until);
    let message = format!("it has had data, so it waits until {until} for its record and its volumes to be put back");
    Err(Problem::new(Reason::Restoring, message))
}

impl ControlPlanes {
    /// A plan with the backup's record. Unless it is a clone, it gets the roots too.
    pub(super) async fn origin<'a>(
        &'a self,
        resource: &'a ControlPlane,
        from: &RestoreFrom,
        pass: &mut Pass,
    ) -> Result<Plan<'a>, Halt> {
        let store = resource.spec.etcd.clone().unwrap_or_default();
        if store.external.is_some() || store.managed.and_then(|it| it.storage).is_some_and(|it| it.ephemeral) {
            return Err(Problem::invalid("spec.restoreFrom", "needs a managed etcd with a volume").into());
        }
        let name = from.backup.clone().unwrap_or(format!("{}-origin", resource.name_any()));
        let backup = self.common.backup(Some(&name), pass);
        if let Some(stored) = &from.existing {
            check_stored(stored, "spec.restoreFrom.existing")?;
            pass.apply(&origin_backup(resource, &name, stored), backup.as_ref().map(|it| &it.claim), Lifetime::Owned)
                .await?;
        }
        let missing =
            || Problem::new(Reason::NoBackup, format!("spec.restoreFrom: waiting for Backup {name:?} to exist"));
        let contents = backup.ok_or_else(missing)?.contents(pass).await?;
        let damaged =
            |error| Problem::new(Reason::InvalidSecret, format!("Backup {name:?} has no sound record: {error}"));
        let source: Record = serde_json::from_value(contents.record.clone()).map_err(damaged)?;
        let rebuild = Rebuild { backup: Some(name), clone: from.clone, ..Default::default() };
        let operation = Operation::new("restoreFrom", &resource.uid().unwrap_or_default(), rebuild, Timestamp::now());
        let operation = Operation { stage: Stage::Rebuilding, is_origin: true, ..operation };
        let plan = Plan::new(resource, Some(&source.inherited_by(resource, operation)), &self.settings)?;
        if !from.clone {
            put_back_roots(&plan, contents, pass).await??;
        }
        Ok(plan)
    }
}

/// Writes those that are missing, and only if all that are there are the backup's.
pub async fn put_back_roots(
    plan: &Plan<'_>,
    mut contents: Contents,
    pass: &mut Pass,
) -> Result<Result<(), Problem>, Halt> {
    let mut missing = Vec::new();
    for (suffix, name) in plan.record.roots() {
        let files =
            contents.roots.remove(suffix).unwrap_or_default().into_iter().map(|(key, file)| (key, file.0)).collect();
        let mut root = secret(plan.own_metadata(), &name, SECRET_TYPE, files);
        root.metadata.labels = Some(plan.secret_labels());
        match pass.secret(&name).await?.map(secret_files) {
            None => missing.push(root),
            Some(found) if found.get("tls.key") == secret_files(root).get("tls.key") => {}
            Some(_) => {
                let message = format!(
                    "Secret {name:?} has another key than the backup, which is of another cluster. Make a clone of it, or restore it under a new name"
                );
                return Ok(Err(Problem::new(Reason::NotOwned, message)));
            }
        }
    }
    for root in missing {
        pass.create(&root).await?;
    }
    Ok(Ok(()))
}
