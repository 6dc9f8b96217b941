//! Why a pod isn't ready, as far as its status tells.

use k8s_openapi::{
    api::core::v1::{ContainerStatus, PodStatus},
    jiff::Timestamp,
};
use kube::{ResourceExt, api::DynamicObject};

use crate::{
    api::problem::{Problem, Reason},
    render::names::APP_LABEL,
    runtime::Summary,
};

pub struct PodState {
    app: String,
    /// None for a pod that is ready, on its way out, or already replaced.
    pub unready: Option<Box<Unready>>,
}

pub struct Unready {
    pub name: String,
    pub uid: String,
    pub created: Timestamp,
    pub since: Timestamp,
    pub problem: Option<Problem>,
}

impl Summary for PodState {
    fn new(mut object: DynamicObject) -> Self {
        let status: PodStatus = serde_json::from_value(object.data["status"].take()).unwrap_or_default();
        let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let is_gone = object.metadata.deletion_timestamp.is_some()
            || matches!(status.phase.as_deref(), Some("Failed" | "Succeeded"));
        let unready = (!is_gone && ready.is_none_or(|ready| ready.status != "True")).then(|| {
            let created = object.creation_timestamp().map(|time| time.0).unwrap_or_default();
            let name = object.name_any();
            Box::new(Unready {
                problem: problem(&status).map(|(reason, why)| Problem::new(reason, format!("pod {name}: {why}"))),
                since: ready.and_then(|ready| ready.last_transition_time.as_ref()).map_or(created, |time| time.0),
                uid: object.uid().unwrap_or_default(),
                name,
                created,
            })
        });
        Self { app: object.labels().get(APP_LABEL).cloned().unwrap_or_default(), unready }
    }

    fn group(&self) -> Option<&str> {
        Some(&self.app)
    }
}

fn problem(status: &PodStatus) -> Option<(Reason, String)> {
    let mut conditions = status.conditions.iter().flatten();
    if let Some(unplaced) = conditions.find(|each| each.type_ == "PodScheduled" && each.status == "False") {
        return Some((Reason::Unschedulable, unplaced.message.clone().unwrap_or_default()));
    }
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    containers.filter(|container| !container.ready).find_map(container_problem)
}

fn container_problem(container: &ContainerStatus) -> Option<(Reason, String)> {
    let (name, state) = (&container.name, container.state.as_ref()?);
    if let Some(waiting) = &state.waiting {
        let (reason, why) =
            (waiting.reason.as_deref().unwrap_or_default(), waiting.message.as_deref().unwrap_or_default());
        if reason.contains("Image") || reason == "RegistryUnavailable" {
            return Some((Reason::ImagePullFailed, format!("can't pull {}: {why}", container.image)));
        }
        if reason.starts_with("CreateContainer") {
            return Some((Reason::ContainerCannotStart, format!("{name} can't start: {why}")));
        }
    }
    // The last exit also stands while the container tries again, so that the condition doesn't flap.
    let exit = state.terminated.as_ref().or_else(|| container.last_state.as_ref()?.terminated.as_ref())?;
    let words = last_words(exit.message.as_deref().unwrap_or_default());
    Some(match exit.reason.as_deref() {
        Some("OOMKilled") => (Reason::Crashing, format!("{name} ran out of memory; raise its limit in the overlay")),
        Some("StartError" | "ContainerCannotRun") => {
            (Reason::ContainerCannotStart, format!("{name} can't start: {words}"))
        }
        _ if words.is_empty() => (Reason::Crashing, format!("{name} exited with code {}", exit.exit_code)),
        _ => (Reason::Crashing, format!("{name} exited with code {}: {words}", exit.exit_code)),
    })
}

/// The last error in the tail of a log, or else its last line, without the parts that differ on every run.
fn last_words(log: &str) -> &str {
    let is_logged = |line: &str, levels: &[char]| {
        line.strip_prefix(levels).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
    };
    let is_error = |line: &&str| {
        is_logged(line, &['E', 'F']) || ["Error: ", "error: ", "panic: "].iter().any(|start| line.starts_with(start))
    };
    let mut lines = log.lines().map(str::trim).filter(|line| !line.is_empty());
    let line = lines.clone().rfind(is_error).or(lines.next_back()).unwrap_or_default();
    match line.split_once("] ") {
        Some((_, text)) if is_logged(line, &['I', 'W', 'E', 'F']) => text,
        _ => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn last_words_are_the_last_error() {
        for (log, words) in [
            ("Usage:\n  --v int\n\nError: unknown flag: --x\n\n", "Error: unknown flag: --x"),
            (
                "E1225 10:00:00.1  1 run.go:72] \"failed\" err=\"[a] b\"\nI1225 10:00:00.2  1 a.go:1] bye",
                "\"failed\" err=\"[a] b\"",
            ),
            ("one\ntwo [x] three\r\n", "two [x] three"),
            ("", ""),
        ] {
            assert_eq!(last_words(log), words);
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
