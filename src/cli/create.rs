//! `matryoshka create`.

use std::{
    collections::BTreeMap,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::{
    api::{DynamicObject, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Format, Patience,
    host::{Choice, Host, explain_missing_kind},
    hosted::{self, Hosted},
    terminal::{self, Mark, plain, tell},
};
use crate::{
    api::matryoshka::{ControlPlane, DeletionPolicy, ExposeType},
    render::{
        Settings,
        control_plane::Plan,
        gateway::Gateway,
        versions::{self, NEWEST_KUBERNETES},
    },
    util::encoding::without_nulls,
};

const OPERATOR_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "For the other fields, start a manifest with --dry-run.")]
pub struct Arguments {
    /// The control plane's name.
    name: String,
    /// The Kubernetes version.
    #[arg(long, default_value = NEWEST_KUBERNETES.newest_patch)]
    version: String,
    /// The ControlPlaneClass. Default: the platform's default.
    #[arg(long, value_parser = super::object_name, value_name = "NAME")]
    class: Option<String>,
    /// How many API servers. Default: 1.
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i32).range(1..))]
    replicas: Option<i32>,
    /// How clients and workers reach it. Default: ClusterIP.
    #[arg(long, value_enum, ignore_case = true, value_name = "TYPE")]
    expose: Option<ExposeType>,
    /// The name or IP address that clients dial. NodePort, Ingress and TLSRoute need it.
    #[arg(long, value_name = "HOST")]
    host: Option<String>,
    /// The Gateway of a TLSRoute.
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    parent: Option<String>,
    /// How many etcd members: 1, 3 or 5. Default: 1.
    #[arg(long, value_name = "COUNT")]
    etcd_replicas: Option<i32>,
    /// The class of etcd's volumes. Default: the host's default.
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// Give etcd no volume: the data goes with its pod.
    #[arg(long, conflicts_with = "storage_class")]
    ephemeral: bool,
    /// What deleting it does to the data and the root keys. Default: Retain.
    #[arg(long, value_enum, ignore_case = true, value_name = "POLICY")]
    deletion_policy: Option<DeletionPolicy>,
    /// Print the manifest, and contact no cluster.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    patience: Patience,
    /// Print the resource in this format.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Arguments {
    fn manifest(&self, namespace: Option<&str>) -> Value {
        let given = |fields: Value| Some(without_nulls(fields)).filter(|fields| *fields != json!({}));
        let storage =
            given(json!({"storageClassName": self.storage_class, "ephemeral": self.ephemeral.then_some(true)}));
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
                "expose": given(json!({"type": self.expose, "host": self.host, "parentRefs": parents})),
                "etcd": given(json!({"managed": given(json!({"replicas": self.etcd_replicas, "storage": storage}))})),
            },
        }))
    }
}

pub async fn run(arguments: Arguments, choice: &Choice) -> anyhow::Result<()> {
    let (name, manifest) = (&arguments.name, arguments.manifest(choice.namespace.as_deref()));
    // Only the operator knows whether there is a gateway.
    let gateway = Some(Gateway { domain: "example".into(), ..Default::default() });
    let (resource, settings) = (serde_json::from_value(manifest.clone())?, Settings { gateway, ..Default::default() });
    let version = Plan::new(&resource, None, &settings)?.version;
    versions::end_of_life_warning(&version, Timestamp::now()).into_iter().for_each(tell);
    if arguments.dry_run {
        return arguments.output.unwrap_or(Format::Yaml).print_one(&manifest);
    }
    let host = choice.host().await?;
    let adopts = host.has_record(name).await;
    let options = PostParams { field_manager: Some("matryoshka-create".into()), dry_run: false };
    let object: DynamicObject = serde_json::from_value(manifest)?;
    let mut hosted =
        Hosted::new(host.untyped::<ControlPlane>().create(&options, &object).await.map_err(explain_missing_kind)?);
    let place = format!("{name} -n {}", host.namespace);
    if adopts {
        tell(format!(
            "It adopts the data and the keys that an earlier {name} left. Its settings, such as --expose, must be given again."
        ));
    }
    if arguments.patience.wait {
        let late =
            || anyhow!("{name} isn't ready yet, and the operator goes on trying. See: matryoshka doctor {place}");
        hosted = timeout(arguments.patience.timeout.into(), follow(&host, name)).await.map_err(|_| late())??;
    }
    if let Some(format) = arguments.output {
        return format.print_one(&hosted.to_value());
    }
    terminal::print(&match hosted.status.details.endpoint {
        Some(endpoint) => {
            format!("{name} is ready at {}. To use it:\n  matryoshka connect {place}\n", plain(&endpoint))
        }
        None => format!("{name} is created. To see how it fares:\n  matryoshka status {place}\n"),
    })
}

/// Prints a line whenever a part's state changes, until it is ready or only a person can help.
async fn follow(host: &Host, name: &str) -> anyhow::Result<Hosted> {
    let mut changes = pin!(watcher::watch_object(host.untyped::<ControlPlane>(), name).default_backoff());
    let (started, mut shown) = (Instant::now(), BTreeMap::new());
    let mut show = |part: &'static str, mark: Mark, message: &str| {
        // All waiting looks alike, so that routine takes a line.
        let state = (mark, (mark == Mark::Bad).then(|| message.to_string()));
        if shown.insert(part, state.clone()) != Some(state) {
            tell(format!("{:>6.1}s  {mark} {part:<18}  {}", started.elapsed().as_secs_f64(), plain(message)));
        }
    };
    let mut is_observed = false;
    loop {
        let hosted = match timeout(OPERATOR_PATIENCE, changes.next()).await {
            Ok(Some(Ok(object))) => Hosted::new(object.with_context(|| format!("{name} was deleted"))?),
            Ok(Some(Err(error))) => {
                show("host", Mark::Bad, &error.to_string());
                continue;
            }
            _ if is_observed => continue,
            _ => {
                show("operator", Mark::Bad, "none has looked at it; `matryoshka doctor` says why");
                continue;
            }
        };
        is_observed = hosted.is_observed();
        hosted.parts().for_each(|(part, condition)| show(part, hosted::mark(condition), &condition.message));
        let Some(ready) = hosted.status.ready().filter(|_| is_observed) else { continue };
        if hosted.is("Stalled") && !hosted.is("Ready") {
            bail!("{name} is created, but can't start: {}", plain(&ready.message));
        } else if hosted.is("Ready") {
            return Ok(hosted);
        } else if hosted.parts().next().is_none() {
            show("control plane", hosted::mark(ready), &ready.message);
        }
    }
}
