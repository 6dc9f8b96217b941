//! Summarizes the pods that the operator runs, and why one isn't ready.

use std::net::IpAddr;

use k8s_openapi::{
    api::core::v1::{ContainerStateTerminated, ContainerStatus, PodCondition, PodStatus},
    jiff::Timestamp,
};
use kube::{ResourceExt, api::DynamicObject};

use crate::{
    api::{
        names::{APP_LABEL, VERSION_LABEL},
        problem::{Problem, Reason},
        version::Version,
    },
    render::{CHECKSUM_ANNOTATION, backup::JOB_CONTAINER, etcd::SERVING_LABEL},
    runtime::Summary,
};

/// The main containers of pods that run once. A service mesh may add a proxy beside them, which never exits.
const RUN_ONCE: [&str; 2] = [JOB_CONTAINER, "etcd"];

pub struct PodState {
    app: String,
    pub name: String,
    pub uid: String,
    pub created: Timestamp,
    pub node: Option<String>,
    pub address: Option<IpAddr>,
    /// The number of the port named `https`.
    pub https_port: Option<u16>,
    /// The pod is being deleted, or has finished.
    pub is_gone: bool,
    /// The pod's containers have stopped for good.
    pub is_finished: bool,
    /// When the grace period ends, if the pod is being deleted.
    pub deleted_at: Option<Timestamp>,
    /// How the pod ended, if it has finished.
    pub end: Option<Box<Termination>>,
    /// The Kubernetes version of a ControlPlane's pod.
    pub version: Option<Version>,
    /// The controller revision of a StatefulSet's pod.
    pub revision: Option<String>,
    /// Whether an etcd pod has the label by which the client Service selects it.
    pub is_serving: bool,
    /// Whether the first container has a preStop hook.
    pub delays_stop: bool,
    /// Whether an Etcd owns the pod, beside its StatefulSet.
    pub is_owned_by_etcd: bool,
    /// The UID of the StatefulSet that owns the pod.
    pub stateful_set: Option<String>,
    /// The checksum of the Secrets and ConfigMaps that the pod started with.
    pub checksum: Option<String>,
    /// This is None if the pod is ready or gone.
    pub unready: Option<Box<Unready>>,
}

pub struct Unready {
    pub(super) since: Timestamp,
    pub(super) stage: Stage,
    pub problem: Option<Problem>,
    /// A container has exited so often that the kubelet waits at least 20 s before it starts it again.
    pub is_backing_off: bool,
    /// How a container named `etcd` last ended.
    pub exit: Option<Exit>,
}

/// How far a pod that isn't ready has come.
#[derive(Debug, PartialEq)]
pub(super) enum Stage {
    /// The scheduler has found no node, for this reason.
    Unscheduled(String),
    /// The pod has not been ready since its containers started.
    Starting,
    /// The pod was ready, and now fails its probe.
    Failing,
    /// The kubelet last reported the pod as ready, and the node controller has since marked it unready.
    NodeUnreachable,
}

impl Stage {
    fn of(status: &PodStatus, unready_since: Timestamp) -> Self {
        let condition = |type_| status.conditions.iter().flatten().find(|condition| condition.type_ == type_);
        if let Some(scheduled) = condition("PodScheduled").filter(|condition| condition.status == "False") {
            // Every start waits for a volume. If the wait lasts, the pod's Events explain it.
            let why = scheduled.message.clone().unwrap_or_default();
            let is_usual = why.contains("unbound immediate PersistentVolumeClaims");
            return if is_usual { Self::Starting } else { Self::Unscheduled(why) };
        }
        // The kubelet gives a reason for a pod whose containers are ready, such as a readiness gate.
        let has_no_reason = condition("Ready").is_some_and(|ready| ready.reason.is_none());
        if has_no_reason && condition("ContainersReady").is_some_and(|condition| condition.status == "True") {
            return Self::NodeUnreachable;
        }
        let started =
            |container: &ContainerStatus| Some(container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0);
        // The kubelet may send its first status a moment after the first container has started.
        let was_ready = |time: Timestamp| unready_since.duration_since(time).as_secs() > 2;
        let last_start = status.container_statuses.iter().flatten().filter_map(started).max();
        if last_start.is_some_and(was_ready) { Self::Failing } else { Self::Starting }
    }
}

#[derive(Clone)]
pub struct Termination {
    pub at: Timestamp,
    /// The main container's termination message.
    pub message: String,
    /// The reason that the kubelet reports.
    pub reason: String,
    pub is_success: bool,
}

impl Termination {
    fn of(status: &PodStatus, created: Timestamp, has_lost_sandbox: bool) -> Self {
        let init_ends = status.init_container_statuses.iter().flatten().filter_map(termination);
        // If the main container never ran, an init container explains the end, and preferably one that failed.
        let end = main_termination(status).or(init_ends.max_by_key(|end| end.exit_code != 0));
        let end = end.cloned().unwrap_or_default();
        if main_termination(status).is_none() && end.exit_code == 0 && has_lost_sandbox {
            let reason = status.message.clone().unwrap_or("its sandbox stopped before its container started".into());
            return Self { at: created, message: String::new(), reason, is_success: false };
        }
        let message = end.message.unwrap_or_default();
        let how = format!("{}, with exit code {}", end.reason.unwrap_or_default(), end.exit_code);
        Self {
            at: end.finished_at.map_or(created, |time| time.0),
            is_success: end.exit_code == 0 && status.phase.as_deref() != Some("Failed"),
            reason: status.message.clone().unwrap_or(how),
            message,
        }
    }
}

/// Whether the pod's sandbox has stopped since a container was created, as in a reboot of its node. The kubelet makes no
/// new sandbox for a pod that never restarts, and leaves it `Pending` if its main container hadn't started.
fn has_lost_sandbox(status: &PodStatus) -> bool {
    let is_stopped = |it: &PodCondition| it.type_ == "PodReadyToStartContainers" && it.status == "False";
    let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    status.conditions.iter().flatten().any(is_stopped)
        && containers().any(|container| container.container_id.is_some())
        && containers().all(|container| container.state.as_ref().is_none_or(|state| state.running.is_none()))
}

fn termination(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

fn main_termination(status: &PodStatus) -> Option<&ContainerStateTerminated> {
    termination(
        status.container_statuses.iter().flatten().find(|container| RUN_ONCE.contains(&container.name.as_str()))?,
    )
}

pub struct Exit {
    pub code: i32,
    pub log: String,
    pub restarts: i32,
    /// When the container started again, if it is running.
    pub restarted: Option<Timestamp>,
}

impl PodState {
    /// Returns whether etcd last exited because it has no data. Only a member without data reads the ConfigMap that
    /// lists who may join, and it exits if it isn't listed.
    pub fn has_asked_to_join(&self) -> bool {
        // A member without data exits at once, so a member that keeps running has joined since.
        let has_joined =
            |exit: &Exit| exit.restarted.is_some_and(|time| Timestamp::now().duration_since(time).as_secs() > 5);
        self.exit().is_some_and(|exit| exit.log.contains("couldn't find local name") && !has_joined(exit))
    }

    pub fn exit(&self) -> Option<&Exit> {
        self.unready.as_ref()?.exit.as_ref()
    }

    /// Returns the scheduler's reason for finding no node.
    pub fn why_unscheduled(&self) -> Option<&str> {
        let Stage::Unscheduled(why) = &self.unready.as_ref()?.stage else { return None };
        Some(why)
    }

    pub fn is_terminating(&self) -> bool {
        self.deleted_at.is_some()
    }

    pub fn is_ready(&self) -> bool {
        !self.is_gone && self.unready.is_none()
    }
}

impl Summary for PodState {
    fn new(mut object: DynamicObject) -> Self {
        let status: PodStatus = serde_json::from_value(object.data["status"].take()).unwrap_or_default();
        let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        // The phase changes only a second later, once the kubelet has stopped the sandbox.
        let runs_once = object.data["spec"]["restartPolicy"] == "Never";
        let has_run = runs_once && main_termination(&status).is_some();
        let has_lost_sandbox = runs_once && has_lost_sandbox(&status);
        let is_finished =
            has_run || has_lost_sandbox || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
        let name = object.name_any();
        let is_gone = is_finished || object.metadata.deletion_timestamp.is_some();
        let created = object.creation_timestamp().map(|time| time.0).unwrap_or_default();
        let unready = (!is_gone && ready.is_none_or(|ready| ready.status != "True")).then(|| {
            let since = ready.and_then(|ready| ready.last_transition_time.as_ref()).map_or(created, |time| time.0);
            let stage = Stage::of(&status, since);
            let problem = problem(&status, matches!(stage, Stage::Failing));
            Box::new(Unready {
                stage,
                problem: problem.map(|(reason, why)| Problem::new(reason, format!("pod {name}: {why}"))),
                since,
                is_backing_off: status.container_statuses.iter().flatten().any(is_backing_off),
                exit: status
                    .container_statuses
                    .iter()
                    .flatten()
                    .find(|container| container.name == "etcd")
                    .and_then(exit),
            })
        });
        let containers = object.data["spec"]["containers"].as_array().into_iter().flatten();
        let https = containers
            .filter_map(|container| container["ports"].as_array())
            .flatten()
            .find(|port| port["name"] == "https");
        let label = |name| object.labels().get(name).cloned();
        Self {
            app: label(APP_LABEL).unwrap_or_default(),
            uid: object.uid().unwrap_or_default(),
            node: object.data["spec"]["nodeName"].as_str().map(String::from),
            deleted_at: object.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            end: is_finished.then(|| Box::new(Termination::of(&status, created, has_lost_sandbox))),
            address: status.pod_ip.and_then(|text| text.parse().ok()),
            https_port: https.and_then(|port| port["containerPort"].as_u64()?.try_into().ok()),
            version: label(VERSION_LABEL).and_then(|text| Version::parse(&text).ok()),
            revision: label("controller-revision-hash"),
            delays_stop: object.data["spec"]["containers"][0]["lifecycle"]["preStop"].is_object(),
            is_owned_by_etcd: object.owner_references().iter().any(|owner| owner.kind == "Etcd"),
            stateful_set: object
                .owner_references()
                .iter()
                .find(|owner| owner.kind == "StatefulSet")
                .map(|owner| owner.uid.clone()),
            is_serving: label(SERVING_LABEL).is_some_and(|value| value == "true"),
            checksum: object.annotations().get(CHECKSUM_ANNOTATION).cloned(),
            name,
            created,
            is_gone,
            is_finished,
            unready,
        }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.app)
    }
}

fn is_backing_off(container: &ContainerStatus) -> bool {
    container.restart_count >= 2 && container.state.as_ref().is_some_and(|state| state.running.is_none())
}

fn exit(container: &ContainerStatus) -> Option<Exit> {
    let state = container.state.as_ref()?;
    let end = state.terminated.as_ref().or_else(|| container.last_state.as_ref()?.terminated.as_ref())?;
    Some(Exit {
        code: end.exit_code,
        log: end.message.clone().unwrap_or_default(),
        restarts: container.restart_count,
        restarted: state
            .running
            .as_ref()
            .map(|running| running.started_at.as_ref().map_or(Timestamp::now(), |time| time.0)),
    })
}

/// If the pod has been ready since a running container started, that container's last exit isn't the cause.
fn problem(status: &PodStatus, was_ready: bool) -> Option<(Reason, String)> {
    let is_running =
        |container: &ContainerStatus| container.state.as_ref().is_some_and(|state| state.running.is_some());
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    containers.filter(|container| !(container.ready || was_ready && is_running(container))).find_map(container_problem)
}

fn container_problem(container: &ContainerStatus) -> Option<(Reason, String)> {
    let (name, state) = (&container.name, container.state.as_ref()?);
    if let Some(waiting) = &state.waiting {
        let reason = waiting.reason.as_deref().unwrap_or_default();
        let why = waiting.message.as_deref().unwrap_or_default();
        if reason.contains("Image") || reason == "RegistryUnavailable" {
            return Some((Reason::ImagePullFailed, format!("can't pull {}: {why}", container.image)));
        }
        if reason.starts_with("CreateContainer") {
            return Some((Reason::ContainerCannotStart, format!("{name} can't start: {why}")));
        }
    }
    // The last exit is also reported while the container runs again, so that the condition doesn't flap.
    let exit = state.terminated.as_ref().or_else(|| container.last_state.as_ref()?.terminated.as_ref())?;
    let error = last_error(exit.message.as_deref().unwrap_or_default());
    Some(match exit.reason.as_deref() {
        Some("OOMKilled") => (Reason::Crashing, format!("{name} ran out of memory; raise its limit in the overlay")),
        Some("StartError" | "ContainerCannotRun") => {
            (Reason::ContainerCannotStart, format!("{name} can't start: {error}"))
        }
        _ if error.is_empty() => (Reason::Crashing, format!("{name} exited with code {}", exit.exit_code)),
        _ => (Reason::Crashing, format!("{name} exited with code {}: {error}", exit.exit_code)),
    })
}

/// Returns the last error in the tail of a log, or else its last line, without the parts that differ on every run.
pub fn last_error(log: &str) -> String {
    let is_logged = |line: &str, levels: &[char]| {
        line.strip_prefix(levels).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    // etcd reports a bad flag with one of the last two prefixes, and then prints its usage.
    let error_prefixes = ["Error: ", "error: ", "panic: ", "flag provided but not defined: ", "invalid value "];
    let is_error =
        |line: &&str| is_logged(line, &['E', 'F']) || error_prefixes.iter().any(|start| line.starts_with(start));
    let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let line = lines.clone().rfind(is_error).or(lines.next_back()).unwrap_or_default();
    if let Ok(entry) = serde_json::from_str::<serde_json::Value>(line) {
        return ["msg", "error"].iter().filter_map(|field| entry[field].as_str()).collect::<Vec<_>>().join(": ");
    }
    match line.split_once("] ") {
        // A multi-line value follows, whose first line is the most useful.
        Some((_, text)) if text.ends_with("=<") => {
            log.rsplit_once(line).and_then(|(_, rest)| rest.lines().nth(1)).unwrap_or(text).trim().into()
        }
        Some((_, text)) if is_logged(line, &['I', 'W', 'E', 'F']) => text.into(),
        _ => line.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn the_last_error_is_extracted_from_a_log() {
        for (log, expected) in [
            ("Usage:\n  --v int\n\nError: unknown flag: --x\n\n", "Error: unknown flag: --x"),
            (
                "E1225 10:00:00.1  1 run.go:72] \"failed\" err=\"[a] b\"\nI1225 10:00:00.2  1 a.go:1] bye",
                "\"failed\" err=\"[a] b\"",
            ),
            ("flag provided but not defined: -x\nUsage:\n\n  etcd [flags]\n", "flag provided but not defined: -x"),
            ("one\ntwo [x] three\r\n", "two [x] three"),
            (r#"{"ts": "now", "msg": "failed", "error": "no space"}"#, "failed: no space"),
            ("E1225 10:00:00.1  1 run.go:72] \"failed\" err=<\n\tinvalid: a\n\t | b\n >\n", "invalid: a"),
            ("", ""),
        ] {
            assert_eq!(last_error(log), expected);
        }
    }

    #[test]
    fn a_job_whose_node_rebooted_before_its_container_started_has_failed() {
        let end = |policy: &str, is_sandbox_ready: &str, init: &str| {
            let status = format!(
                "{{phase: Pending, conditions: [{{type: PodReadyToStartContainers, status: '{is_sandbox_ready}'}}],
                  initContainerStatuses: [{{name: install, {init}}}], containerStatuses: [{{name: work, state: {{waiting: {{}}}}}}]}}"
            );
            let pod = PodState::new(yaml(&format!(
                "{{metadata: {{name: p}}, spec: {{restartPolicy: {policy}}}, status: {status}}}"
            )));
            pod.end.map(|end| end.is_success)
        };
        let installed = "containerID: a, state: {terminated: {exitCode: 0}}";
        assert_eq!(end("Never", "False", installed), Some(false));
        assert_eq!(end("Never", "False", "containerID: a, state: {waiting: {}}"), Some(false));
        assert_eq!(end("Never", "False", "state: {waiting: {reason: PodInitializing}}"), None);
        assert_eq!(end("Never", "True", installed), None);
        assert_eq!(end("Always", "False", installed), None);
    }

    #[test]
    fn a_job_ends_with_its_own_container_whatever_a_mesh_adds() {
        let end = |proxy: &str, work: &str| {
            let containers = format!("[{{name: a-proxy, state: {proxy}}}, {{name: work, state: {work}}}]");
            let pod = "metadata: {}, spec: {restartPolicy: Never}";
            PodState::new(yaml(&format!("{{{pod}, status: {{phase: Running, containerStatuses: {containers}}}}}"))).end
        };
        let (running, done) = ("{running: {}}", "{terminated: {exitCode: 0, message: ours}}");
        let killed = "{terminated: {exitCode: 137, message: theirs}}";
        assert!(end(killed, running).is_none());
        for proxy in [running, killed] {
            let end = end(proxy, done).unwrap();
            assert_eq!((end.message.as_str(), end.is_success), ("ours", true));
        }
    }

    #[test]
    fn an_exit_is_not_blamed_once_the_pod_has_been_ready_again() {
        let container =
            "{name: c, state: {running: {startedAt: '2027-01-01T00:00:00Z'}}, lastState: {terminated: {exitCode: 1}}}";
        for (unready_since, expected) in [("00:00:01", Some(Reason::Crashing)), ("00:02:00", None)] {
            let ready = format!("{{type: Ready, status: 'False', lastTransitionTime: '2027-01-01T{unready_since}Z'}}");
            let status = format!("{{conditions: [{ready}], containerStatuses: [{container}]}}");
            let pod = PodState::new(yaml(&format!("{{metadata: {{}}, status: {status}}}")));
            assert_eq!(pod.unready.unwrap().problem.map(|problem| problem.reason), expected);
        }
    }

    #[test]
    fn each_state_of_a_container_has_its_reason() {
        for (state, expected) in [
            ("state: {waiting: {reason: ContainerCreating}}, lastState: {}", None),
            ("state: {running: {}}, lastState: {}", None),
            ("state: {waiting: {reason: ImagePullBackOff}}", Some(Reason::ImagePullFailed)),
            ("state: {waiting: {reason: CreateContainerConfigError}}", Some(Reason::ContainerCannotStart)),
            ("state: {terminated: {exitCode: 128, reason: StartError}}", Some(Reason::ContainerCannotStart)),
            ("state: {terminated: {exitCode: 1}}", Some(Reason::Crashing)),
            (
                "state: {running: {}}, lastState: {terminated: {exitCode: 137, reason: OOMKilled}}",
                Some(Reason::Crashing),
            ),
        ] {
            let pod = PodState::new(yaml(&format!(
                "{{metadata: {{}}, status: {{containerStatuses: [{{name: c, {state}}}]}}}}"
            )));
            assert_eq!(pod.unready.unwrap().problem.map(|problem| problem.reason), expected, "{state}");
        }
    }
}
