//! `matryoshka status`: prints a control plane's components, pods and certificates as a tree.

use std::process::ExitCode;

use k8s_openapi::{
    api::core::v1::{Pod, Secret},
    apimachinery::pkg::apis::meta::v1::Condition,
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Format, object_name,
    terminal::{self, Mark, sanitize, short_duration, table},
};
use crate::{
    api::{
        matryoshka::{Etcd, EtcdState, OperationPhase, UnfinishedOperation},
        names::{self, APP_LABEL, CONTROL_PLANE_LABEL, VERSION_LABEL},
    },
    client::{ControlPlaneView, HostCluster, is_ready},
    pki,
    render::{class, control_plane::ChildNames},
    util::files::secret_files,
};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 1 if the control plane has a fault. Starting, updating and sleeping aren't faults."
)]
pub struct Arguments {
    /// The control plane's name.
    #[arg(value_parser = object_name)]
    name: String,
    /// Print the tree, the faults and the conditions as YAML or JSON.
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    state: Mark,
    message: String,
    #[serde(rename = "expiresAt", skip_serializing_if = "Option::is_none")]
    expires_at: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    parts: Vec<Node>,
}

/// What `--output` prints.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    tree: &'a Node,
    namespace: &'a str,
    version: Option<&'a str>,
    endpoint: Option<&'a str>,
    faults: &'a [Fault],
    conditions: &'a [Condition],
}

/// Something that is wrong with a control plane, as opposed to work in progress.
#[derive(Serialize)]
struct Fault {
    /// The type of a condition, `Operation` or `Certificates`.
    #[serde(rename = "type")]
    type_: String,
    reason: String,
    message: String,
}

impl Node {
    fn new(name: impl Into<String>, state: Mark, message: impl Into<String>) -> Self {
        Self { name: name.into(), state, message: message.into(), expires_at: None, parts: Vec::new() }
    }

    /// Adds the children, or the error that hid them, such as a missing permission to list pods.
    fn with(self, parts: kube::Result<Vec<Self>>) -> Self {
        let hidden = |error| vec![Self::new("not shown", Mark::Skipped, super::describe(&anyhow::Error::from(error)))];
        Self { parts: parts.unwrap_or_else(hidden), ..self }
    }

    fn rows(&self, branch: &str, indent: &str, rows: &mut Vec<Vec<String>>) {
        rows.push(vec![format!("{branch}{} {}", self.state, sanitize(&self.name)), sanitize(&self.message)]);
        for (index, part) in self.parts.iter().enumerate() {
            let (fork, line) = if index + 1 == self.parts.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            part.rows(&format!("{indent}{fork}"), &format!("{indent}{line}"), rows);
        }
    }
}

pub async fn run(arguments: Arguments, host: HostCluster) -> anyhow::Result<ExitCode> {
    let mut control_plane = host.control_plane(&arguments.name).await?;
    host.mark_stale(std::slice::from_mut(&mut control_plane)).await?;
    let children = ChildNames::of(&arguments.name);
    let [api_server, controller_manager, scheduler] = children.components().map(|(_, app)| app);
    let mut tree = root(&control_plane);
    tree.parts.extend(control_plane.status.details.operations.iter().map(|operation| {
        let (label, state, message) = describe_operation(operation);
        Node::new(label, state, message)
    }));
    for (name, condition) in control_plane.parts() {
        let node = Node::new(name, terminal::mark(condition), &condition.message);
        tree.parts.push(match condition.type_.as_str() {
            "EtcdReady" => etcd(&host, &children.etcd, node).await,
            "APIServerReady" => node.with(pods(&host, &api_server).await),
            "ControllerManagerReady" => node.with(pods(&host, &controller_manager).await),
            "SchedulerReady" => node.with(pods(&host, &scheduler).await),
            _ => node,
        });
    }
    tree.parts.extend(
        control_plane.condition("BackedUp").map(|backup| Node::new("backup", terminal::mark(backup), &backup.message)),
    );
    tree.parts.extend(control_plane.condition("Encrypted").map(|encrypted| {
        Node::new(
            "encryption",
            if encrypted.reason == "NotEncrypted" { Mark::Skipped } else { terminal::mark(encrypted) },
            &encrypted.message,
        )
    }));
    let refused = control_plane.status.details.last_rotation.iter().filter(|result| !result.succeeded);
    tree.parts.extend(refused.map(|result| {
        Node::new("rotation", Mark::Warning, format!("{:?} was refused: {}", result.token, result.message))
    }));
    if let Some(earliest) = &control_plane.status.details.certificates_expire_at {
        let (state, when) = expiry(earliest.0);
        let node = Node::new("certificates", state, format!("the earliest {when}"));
        tree.parts.push(node.with(certificates(&host, &arguments.name, &children.etcd).await));
    }
    tree.parts.extend(platform(&control_plane));
    tree.parts.extend(control_plane.notices().map(|notice| Node::new(&notice.type_, Mark::Warning, &notice.message)));

    let faults = faults(&control_plane);
    if let Some(format) = arguments.output {
        let status = &control_plane.status;
        format.print_one(&json!(Document {
            tree: &tree,
            namespace: &host.namespace,
            version: status.details.version.as_deref(),
            endpoint: status.details.endpoint.as_deref(),
            faults: &faults,
            conditions: &status.conditions,
        }))?;
    } else {
        let mut rows = Vec::new();
        tree.rows("", "", &mut rows);
        terminal::print(&table(&rows))?;
    }
    Ok(ExitCode::from(u8::from(!faults.is_empty())))
}

fn faults(control_plane: &ControlPlaneView) -> Vec<Fault> {
    let details = &control_plane.status.details;
    let fault =
        |type_: &str, reason: &str, message: String| Fault { type_: type_.into(), reason: reason.into(), message };
    let conditions = ["Ready", "UpToDate", "BackedUp", "PlatformCurrent"]
        .into_iter()
        .filter_map(|type_| control_plane.condition(type_))
        .chain(control_plane.parts().map(|(_, condition)| condition))
        .filter(|condition| terminal::mark(condition) == Mark::Bad)
        .map(|condition| fault(&condition.type_, &condition.reason, condition.message.clone()));
    let operations = details.operations.iter().map(describe_operation).filter(|(_, mark, _)| *mark == Mark::Bad);
    let operations = operations.map(|(label, _, message)| fault("Operation", "Stalled", format!("{label}: {message}")));
    let expired =
        details.certificates_expire_at.iter().map(|time| expiry(time.0)).filter(|(mark, _)| *mark == Mark::Bad);
    let expired = expired.map(|(_, when)| fault("Certificates", "Expired", format!("the earliest {when}")));
    conditions.chain(operations).chain(expired).collect()
}

fn root(control_plane: &ControlPlaneView) -> Node {
    let name =
        format!("{} {}", control_plane.name(), control_plane.status.details.version.as_deref().unwrap_or_default());
    let (state, message) = match (control_plane.status.ready(), control_plane.condition("UpToDate")) {
        _ if control_plane.object.metadata.deletion_timestamp.is_some() => (Mark::Waiting, "deletion is in progress"),
        (Some(ready), _) if control_plane.is_observed() && !control_plane.is("Ready") => {
            (terminal::mark(ready), ready.message.as_str())
        }
        (_, Some(update)) if control_plane.is_observed() && !control_plane.is("UpToDate") => {
            (terminal::mark(update), update.message.as_str())
        }
        _ if control_plane.is_observed() => (Mark::Good, "ready and up to date"),
        _ => (Mark::Waiting, "no operator has seen the latest spec; if this persists, run: matryoshka doctor"),
    };
    Node::new(name.trim_end(), state, message)
}

/// Returns the label, the mark and the message for an operation that hasn't ended.
pub(super) fn describe_operation(UnfinishedOperation { name, state }: &UnfinishedOperation) -> (String, Mark, String) {
    let stage = state.stage.as_ref().map(|stage| format!(" in the stage {stage}")).unwrap_or_default();
    let mark = if state.phase == OperationPhase::Stalled { Mark::Bad } else { Mark::Waiting };
    (format!("operation {name}"), mark, format!("{:?}{stage}: {}", state.phase, state.message))
}

/// Returns the `platform` node, which lists the effective value of each field that the class sets.
fn platform(control_plane: &ControlPlaneView) -> Option<Node> {
    fn values(path: &str, supplied: &Value, effective: &Value, locked: &[String]) -> Vec<Node> {
        if let Some(fields) = supplied.as_object().filter(|fields| !fields.is_empty()) {
            let inner = |(name, field): (&String, _)| {
                values(format!("{path}.{name}").trim_start_matches('.'), field, &effective[name], locked)
            };
            return fields.iter().flat_map(inner).collect();
        }
        let note = match effective {
            Value::Null => return Vec::new(),
            _ if effective != supplied => " (overrides the class)",
            _ if class::covers(locked, path) => " (locked)",
            _ => "",
        };
        vec![Node::new(
            path,
            Mark::Good,
            format!("{}{note}", effective.as_str().map_or(effective.to_string(), String::from)),
        )]
    }
    let condition = control_plane.condition("PlatformCurrent")?;
    let in_use = &control_plane.status.details.platform.as_ref()?.in_use;
    let supplied =
        in_use.class.as_ref().map(|_| values("", &json!(in_use.defaults), &control_plane.spec(), &in_use.locked));
    Some(Node::new("platform", terminal::mark(condition), &condition.message).with(Ok(supplied.unwrap_or_default())))
}

async fn pods(host: &HostCluster, app: &str) -> kube::Result<Vec<Node>> {
    let describe = |pod: &Pod| {
        let containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
        let restarts: i32 = containers.map(|container| container.restart_count).sum();
        let facts = [
            pod.labels().get(VERSION_LABEL).cloned(),
            pod.spec.as_ref().and_then(|spec| Some(format!("on {}", spec.node_name.as_ref()?))),
            (restarts > 0).then(|| format!("restarts: {restarts}")),
        ];
        let state = if is_ready(pod) { Mark::Good } else { Mark::Waiting };
        Node::new(pod.name_any(), state, facts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    };
    Ok(host.pods(app).await?.iter().map(describe).collect())
}

async fn etcd(host: &HostCluster, name: &str, mut node: Node) -> Node {
    let state: EtcdState = match host.untyped::<Etcd>().get_opt(name).await {
        Ok(Some(mut etcd)) => serde_json::from_value(etcd.data["status"].take()).unwrap_or_default(),
        Ok(None) => return node,
        Err(error) => return node.with(Err(error)),
    };
    // Without a leader, the size is from before the fault, and the members have no roles.
    if let (Some(size), Some(quota), Some(_)) = (&state.database_size, &state.quota, &state.leader) {
        node.message += &format!("; {size} of {quota} in use");
    }
    let members = state.members.iter().map(|member| {
        let role = match &state.leader {
            _ if member.learner => "learner",
            Some(leader) if *leader == member.name => "leader",
            Some(_) => "follower",
            None => "no leader",
        };
        Node::new(&member.name, if member.healthy { Mark::Good } else { Mark::Bad }, role)
    });
    node.with(Ok(members.collect()))
}

async fn certificates(host: &HostCluster, name: &str, etcd: &str) -> kube::Result<Vec<Node>> {
    let mut secrets: Vec<Secret> = host.labelled(CONTROL_PLANE_LABEL, name).await?;
    secrets.extend(host.labelled(APP_LABEL, &names::app_label("Etcd", etcd)).await?);
    let describe = |secret: Secret| {
        let name = secret.name_any();
        let time = pki::expiry(secret_files(secret).get("tls.crt")?)?;
        let (state, when) = expiry(time);
        Some(Node { expires_at: Some(time.to_string()), ..Node::new(name, state, when) })
    };
    Ok(secrets.into_iter().filter_map(describe).collect())
}

pub fn expiry(time: Timestamp) -> (Mark, String) {
    match Timestamp::now().duration_until(time) {
        left if left.is_negative() => (Mark::Bad, format!("expired at {time}")),
        left => (Mark::Good, format!("expires in {}, at {time}", short_duration(left))),
    }
}
