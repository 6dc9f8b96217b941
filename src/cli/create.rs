//! `matryoshka create`: builds a ControlPlane from flags, creates it, and shows its components as they start.

use std::{
    collections::BTreeMap,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::{
    api::{DynamicObject, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Format, WaitOptions,
    host::HostOptions,
    terminal::{self, Mark, sanitize, tell},
};
use crate::{
    api::matryoshka::{ControlPlane, DeletionPolicy, ExposeType},
    client::{ControlPlaneView, HostCluster, explain_missing_kind},
    render::{
        Settings,
        control_plane::Plan,
        gateway::Gateway,
        versions::{self, NEWEST_KUBERNETES},
    },
    util::encoding::without_nulls,
};

const OPERATOR_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "To set other fields, print a manifest with --dry-run, edit it and apply it.")]
pub struct Arguments {
    /// The control plane's name.
    name: String,
    /// The Kubernetes version.
    #[arg(long, default_value = NEWEST_KUBERNETES.newest_patch)]
    version: String,
    /// The ControlPlaneClass. Default: the class that is marked as the default.
    #[arg(long, value_parser = super::object_name, value_name = "NAME")]
    class: Option<String>,
    /// The number of API servers. Default: 1.
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..))]
    replicas: Option<i32>,
    /// How clients and workers reach the API server. Default: ClusterIP.
    #[arg(long, value_enum, ignore_case = true, value_name = "TYPE")]
    expose: Option<ExposeType>,
    /// The hostname or IP address that clients connect to. Required for NodePort, Ingress and TLSRoute.
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
    /// The Gateway that the TLSRoute attaches to.
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    parent: Option<String>,
    /// The number of etcd members: 1, 3 or 5. Default: 1.
    #[arg(long, value_name = "COUNT")]
    etcd_replicas: Option<i32>,
    /// The StorageClass of etcd's volumes. Default: the host cluster's default.
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// Run etcd without a persistent volume. The data is lost with its pods.
    #[arg(long, conflicts_with = "storage_class")]
    ephemeral: bool,
    /// Whether deleting the control plane keeps its data and root keys. Default: Retain.
    #[arg(long, value_enum, ignore_case = true, value_name = "POLICY")]
    deletion_policy: Option<DeletionPolicy>,
    /// Only print the manifest, without contacting a cluster.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    wait_options: WaitOptions,
    /// Print the resource in this format.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Arguments {
    fn manifest(&self, namespace: Option<&str>) -> Value {
        let non_empty = |fields: Value| Some(without_nulls(fields)).filter(|fields| *fields != json!({}));
        let storage =
            non_empty(json!({"storageClassName": self.storage_class, "ephemeral": self.ephemeral.then_some(true)}));
        let managed = non_empty(json!({"replicas": self.etcd_replicas, "storage": storage}));
        let parents = self.parent.as_ref().map(|parent| match parent.split_once('/') {
            Some((namespace, name)) => json!([{"namespace": namespace, "name": name}]),
            None => json!([{"name": parent}]),
        });
        without_nulls(json!({
            "apiVersion": format!("{}/v1alpha1", crate::api::GROUP),
            "kind": "ControlPlane",
            "metadata": {"name": self.name, "namespace": namespace},
            "spec": {
                "version": self.version,
                "className": self.class,
                "replicas": self.replicas,
                "deletionPolicy": self.deletion_policy,
                "expose": non_empty(json!({"type": self.expose, "host": self.host, "parentRefs": parents})),
                "etcd": non_empty(json!({"managed": managed})),
            },
        }))
    }
}

pub async fn run(arguments: Arguments, host_options: &HostOptions) -> anyhow::Result<()> {
    let name = &arguments.name;
    let manifest = arguments.manifest(host_options.namespace.as_deref());
    // Validation assumes that there is a shared gateway, because only the operator knows whether there is.
    let gateway = Some(Gateway { domain: "example".into(), ..Default::default() });
    let resource = serde_json::from_value(manifest.clone())?;
    let settings = Settings { gateway, ..Default::default() };
    let version = Plan::new(&resource, None, &settings)?.version;
    versions::end_of_life_warning(&version, Timestamp::now()).into_iter().for_each(tell);
    if arguments.dry_run {
        return arguments.output.unwrap_or(Format::Yaml).print_one(&manifest);
    }
    let host = host_options.host().await?;
    let has_retained_data = host.has_record(name).await;
    let options = PostParams { field_manager: Some("matryoshka-create".into()), dry_run: false };
    let object: DynamicObject = serde_json::from_value(manifest)?;
    let mut control_plane = ControlPlaneView::new(
        host.untyped::<ControlPlane>().create(&options, &object).await.map_err(explain_missing_kind)?,
    );
    let target = format!("{name} -n {}", host.namespace);
    if has_retained_data {
        tell(format!(
            "Reusing the data and keys of the deleted {name}. Its old settings, such as --expose, are not restored."
        ));
    }
    if arguments.wait_options.wait {
        let waited = timeout(arguments.wait_options.timeout.into(), follow(&host, name)).await;
        let message = format!("{name} isn't ready yet. The operator keeps trying. See: matryoshka doctor {target}");
        control_plane = waited.ok().context(message)??;
    }
    if let Some(format) = arguments.output {
        return format.print_one(&control_plane.to_value());
    }
    terminal::print(&match control_plane.status.details.endpoint {
        Some(endpoint) => {
            format!("{name} is ready at {}. To use it:\n  matryoshka connect {target}\n", sanitize(&endpoint))
        }
        None => format!("{name} was created. To see its progress:\n  matryoshka status {target}\n"),
    })
}

/// Prints a line whenever a component's state changes, until the control plane is ready or stalled.
async fn follow(host: &HostCluster, name: &str) -> anyhow::Result<ControlPlaneView> {
    let mut changes = pin!(watcher::watch_object(host.untyped::<ControlPlane>(), name).default_backoff());
    let (started, mut shown) = (Instant::now(), BTreeMap::new());
    let mut show = |part: &'static str, mark: Mark, message: &str| {
        // A changed message is printed only for a failure, so that a component's normal progress takes one line.
        let state = (mark, (mark == Mark::Bad).then(|| message.to_string()));
        if shown.insert(part, state.clone()) != Some(state) {
            tell(format!("{:>6.1}s  {mark} {part:<18}  {}", started.elapsed().as_secs_f64(), sanitize(message)));
        }
    };
    let mut is_observed = false;
    loop {
        let control_plane = match timeout(OPERATOR_TIMEOUT, changes.next()).await {
            Ok(Some(Ok(object))) => ControlPlaneView::new(object.with_context(|| format!("{name} was deleted"))?),
            Ok(Some(Err(error))) => {
                show("host", Mark::Bad, &error.to_string());
                continue;
            }
            // Once the operator has written a status for this spec, a time without changes is normal.
            _ if is_observed => continue,
            _ => {
                show("operator", Mark::Bad, "no operator has seen this control plane; run: matryoshka doctor");
                continue;
            }
        };
        is_observed = control_plane.is_observed();
        control_plane.parts().for_each(|(part, condition)| show(part, terminal::mark(condition), &condition.message));
        if !is_observed {
            continue;
        }
        let Some(ready) = control_plane.status.ready() else { continue };
        if control_plane.is("Stalled") && !control_plane.is("Ready") {
            bail!("{name} was created, but can't start: {}", sanitize(&ready.message));
        } else if control_plane.is("Ready") {
            return Ok(control_plane);
        } else if control_plane.parts().next().is_none() {
            show("control plane", terminal::mark(ready), &ready.message);
        }
    }
}
