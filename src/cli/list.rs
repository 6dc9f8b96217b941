//! `matryoshka list`: prints a table of control planes.

use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, ListParams},
};

use super::{
    Format,
    terminal::{self, sanitize, short_duration, table, tell},
};
use crate::{
    api::matryoshka::ControlPlane,
    client::{ControlPlaneView, HostCluster, explain_missing_kind},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// List control planes in all namespaces.
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Filter by label, such as team=a,tier!=test.
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// Print the resources as a YAML or JSON List instead of a table.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<()> {
    let api = match arguments.all_namespaces {
        true => Api::all_with(host.client.clone(), &ApiResource::erase::<ControlPlane>(&())),
        false => host.untyped::<ControlPlane>(),
    };
    let response = api.list(&ListParams { label_selector: arguments.selector, ..Default::default() }).await;
    let mut control_planes: Vec<ControlPlaneView> =
        response.map_err(explain_missing_kind)?.into_iter().map(ControlPlaneView::new).collect();
    if let Some(format) = arguments.output {
        return format
            .print_one(&super::list_of(&control_planes.iter().map(ControlPlaneView::to_value).collect::<Vec<_>>()));
    }
    if control_planes.is_empty() {
        let scope =
            if arguments.all_namespaces { String::new() } else { format!(" in namespace {:?}", host.namespace) };
        tell(format!("No control planes{scope}."));
        return Ok(());
    }
    host.mark_stale(&mut control_planes).await?;
    let header =
        ["NAMESPACE", "NAME", "READY", "STATUS", "VERSION", "CLASS", "PLATFORM", "ENDPOINT", "AGE"].map(String::from);
    let rows = [header].into_iter().chain(control_planes.iter().map(row));
    let first_column = usize::from(!arguments.all_namespaces);
    terminal::print(&table(&rows.map(|row| row[first_column..].to_vec()).collect::<Vec<_>>()))
}

fn row(control_plane: &ControlPlaneView) -> [String; 9] {
    let details = &control_plane.status.details;
    let created = control_plane.object.creation_timestamp();
    [
        control_plane.object.namespace(),
        Some(control_plane.name()),
        control_plane.status.ready().map(|ready| ready.status.clone()),
        Some(control_plane.state().into()),
        details.version.clone(),
        details.platform.as_ref().and_then(|platform| platform.in_use.class.clone()),
        control_plane
            .condition("PlatformCurrent")
            .map(|condition| condition.reason.replace("PlatformCurrent", "Current")),
        details.endpoint.clone(),
        created.map(|time| short_duration(Timestamp::now().duration_since(time.0))),
    ]
    .map(|cell| cell.map_or("<none>".into(), |text| sanitize(&text)))
}
