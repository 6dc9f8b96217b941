//! `matryoshka backups`: lists a namespace's Backups.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Condition, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::{
    Format, object_name,
    terminal::{self, sanitize, short_duration, table, tell},
};
use crate::{
    api::matryoshka::Backup,
    client::{HostCluster, is_outage},
    render::{
        backup::{BackupInfo, schedule::CAUSE_LABEL},
        quantity,
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// List only the backups of this control plane, which may have been deleted.
    #[arg(value_parser = object_name)]
    name: Option<String>,
    /// Print the resources as a YAML or JSON List instead of a table.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

/// Returns the backups, oldest first.
pub async fn list(host: &HostCluster, control_plane: Option<&str>) -> anyhow::Result<Vec<Backup>> {
    let mut backups = host.api::<Backup>().list(&Default::default()).await?.items;
    backups.retain(|backup| control_plane.is_none_or(|name| backup.spec.control_plane == name));
    backups.iter_mut().for_each(|backup| backup.metadata.managed_fields = None);
    backups.sort_by_key(|backup| {
        backup.status.as_ref().and_then(|status| status.details.taken_at.clone()).or(backup.creation_timestamp())
    });
    Ok(backups)
}

/// Returns the Backup's Ready condition, unless the Backup is being deleted.
fn readiness(backup: &Backup) -> Option<&Condition> {
    backup.status.as_ref().filter(|_| backup.metadata.deletion_timestamp.is_none())?.ready()
}

/// Whether the Backup is ready and isn't being deleted.
pub fn is_good(backup: &Backup) -> bool {
    readiness(backup).is_some_and(|ready| ready.status == "True")
}

/// Whether the Backup is good, or is complete and can't be read only because of an outage. Passing over such a Backup
/// would restore older data than there is.
pub fn is_restorable(backup: &Backup) -> bool {
    let is_complete =
        matches!(BackupInfo::from_annotations(backup.annotations()), Ok(Some(info)) if info.index.is_some());
    is_good(backup) || (is_complete && readiness(backup).is_some_and(|ready| is_outage(&ready.reason)))
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let backups = list(&host, arguments.name.as_deref()).await?;
    if let Some(format) = arguments.output {
        return format.print_one(&super::list_of(&backups.iter().map(|backup| json!(backup)).collect::<Vec<_>>()));
    }
    if backups.is_empty() {
        let (namespace, name) = (&host.namespace, arguments.name.as_deref());
        let of_name = name.map(|name| format!(" of {name}")).unwrap_or_default();
        let name = name.unwrap_or("NAME");
        tell(format!(
            "Namespace {namespace:?} has no Backups{of_name}. The platform's store may still have those of a deleted \
             control plane or namespace.\n  To bring that back: matryoshka undelete {name} -n {namespace}\n  \
             To back up one that exists: matryoshka backup {name} -n {namespace}"
        ));
        return Ok(());
    }
    let header =
        ["NAME", "CONTROL PLANE", "STATUS", "CAUSE", "AGE", "VERSION", "SIZE", "LOCATION"].map(String::from).to_vec();
    terminal::print(&table(&[header].into_iter().chain(backups.iter().map(row)).collect::<Vec<_>>()))
}

fn row(backup: &Backup) -> Vec<String> {
    let status = backup.status.clone().unwrap_or_default();
    let state = status.ready().map(|ready| ready.reason.clone());
    let details = status.details;
    let cells = [
        Some(backup.name_any()),
        Some(backup.spec.control_plane.clone()),
        if is_good(backup) { Some("Good".into()) } else { state },
        backup.labels().get(CAUSE_LABEL).cloned().or(Some("by hand".into())),
        details
            .taken_at
            .or(backup.creation_timestamp())
            .map(|time| short_duration(Timestamp::now().duration_since(time.0))),
        details.kubernetes_version,
        details.size.map(|size| match size.unsigned_abs() {
            small @ ..quantity::MIB => format!("{}Ki", small.div_ceil(1024)),
            large => quantity::text(large.next_multiple_of(quantity::MIB)),
        }),
        details.location,
    ];
    cells.map(|cell| cell.map_or("<none>".into(), |text| sanitize(&text))).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{render::backup::INFO_ANNOTATION, testing::yaml};

    const INDEX: &str = "{format: 1, payload: p, takenAt: '2026-01-01T00:00:00Z', kubernetesVersion: 1.34.3, \
                         etcdVersion: 3.5.16, revision: 1, keys: 1, size: 1, sha256: s}";

    fn backup(reason: &str, index: &str) -> Backup {
        let status = if reason == "Ready" { "True" } else { "False" };
        let mut backup: Backup = yaml(&format!(
            "{{metadata: {{name: b}}, spec: {{controlPlane: a}}, status: {{conditions: [{{type: Ready, status: '{status}', \
             reason: {reason}, message: m, lastTransitionTime: '2026-01-01T00:00:00Z'}}]}}}}"
        ));
        let info: BackupInfo = yaml(&format!(
            "{{location: {{store: {{platform: {{}}}}, keySecret: {{name: k}}, path: p}}, index: {index}}}"
        ));
        backup.annotations_mut().insert(INFO_ANNOTATION.into(), info.text());
        backup
    }

    #[test]
    fn an_outage_does_not_count_against_a_complete_backup() {
        assert!(is_restorable(&backup("Ready", INDEX)));
        for outage in ["BackupStoreUnavailable", "RequestFailed", "NodeUnreachable"] {
            assert!(is_restorable(&backup(outage, INDEX)) && !is_good(&backup(outage, INDEX)), "{outage}");
            assert!(!is_restorable(&backup(outage, "null")), "{outage}");
        }
        for fault in ["DataLost", "NotWorking", "AccessDenied"] {
            assert!(!is_restorable(&backup(fault, INDEX)), "{fault}");
        }
    }
}
