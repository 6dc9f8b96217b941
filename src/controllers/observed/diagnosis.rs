//! Explains why pods aren't ready, and distinguishes a cloud's ordinary delays from faults.

use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::pods::{PodState, Stage, Unready};
use crate::{
    api::problem::{Problem, Reason},
    runtime::{ReconcileContext, ReconcileResult, Report},
    util::time::later,
};

/// If a pod shows no fault, the operator waits this long before it looks for the cause in the pod's Events.
const EVENTS_DELAY: SignedDuration = SignedDuration::from_secs(30);
/// Adding a node, attaching a disk and pulling an image can each take minutes.
const START_TIMEOUT: SignedDuration = SignedDuration::from_mins(10);
/// A working kubelet stops a pod within this time after its grace period.
const STOP_TIMEOUT: SignedDuration = SignedDuration::from_mins(1);

/// Returns `PodStarting` until `START_TIMEOUT` has passed after `since`, and `fault` from then on.
pub fn starting_or(fault: Reason, since: Timestamp, now: Timestamp) -> Reason {
    if now < later(since, START_TIMEOUT) { Reason::PodStarting } else { fault }
}

/// Fails if one of these pods is on a node that doesn't answer. Kubernetes never removes such a pod by itself.
pub fn check_nodes<'a, Details: Clone>(
    pods: impl IntoIterator<Item = &'a Arc<PodState>>,
    report: &mut Report<Details>,
) -> Result<(), Problem> {
    let now = Timestamp::now();
    for pod in pods {
        check_node(pod, now)?;
        stop_deadline(pod).into_iter().for_each(|deadline| report.requeue_at(deadline));
    }
    Ok(())
}

fn stop_deadline(pod: &PodState) -> Option<Timestamp> {
    let deleted_at = pod.deleted_at?;
    (!pod.is_finished && pod.node.is_some()).then(|| later(deleted_at, STOP_TIMEOUT))
}

fn check_node(pod: &PodState, now: Timestamp) -> Result<(), Problem> {
    let (name, node) = (&pod.name, pod.node.as_deref().unwrap_or_default());
    let fault = if stop_deadline(pod).is_some_and(|deadline| now >= deadline) {
        format!("pod {name} was deleted, but is stuck terminating on node {node}")
    } else if pod.unready.as_ref().is_some_and(|unready| unready.stage == Stage::NodeUnreachable) {
        format!("pod {name} is on node {node}, which doesn't answer")
    } else {
        return Ok(());
    };
    let hint = format!("Bring the node back or, if it is off for good, run: kubectl delete node {node}");
    Err(Problem::new(Reason::NodeUnreachable, format!("{fault}. {hint}")))
}

/// Fails with the reason why these pods aren't ready, if they show one.
pub async fn diagnose<Details: Clone>(
    pods: &[Arc<PodState>],
    ctx: &mut ReconcileContext,
    report: &mut Report<Details>,
) -> ReconcileResult<()> {
    check_nodes(pods, report)?;
    let mut unready: Vec<_> = pods.iter().filter_map(|pod| Some((pod, pod.unready.as_ref()?))).collect();
    unready.sort_by_key(|(pod, _)| std::cmp::Reverse(pod.created));
    if let Some(problem) = unready.iter().find_map(|(_, state)| state.problem.clone()) {
        return Err(problem.into());
    }
    let Some((pod, state)) = unready.first() else { return Ok(()) };
    let name = &pod.name;
    let now = Timestamp::now();
    let events_due = later(state.since, EVENTS_DELAY);
    let message = match &state.stage {
        Stage::Unscheduled(why) => format!("pod {name} waits for a node: {why}"),
        _ if now < events_due => {
            report.requeue_after(now.duration_until(events_due).unsigned_abs());
            return Ok(());
        }
        _ => {
            let cause = ctx.last_warning(&pod.uid).await?.unwrap_or("its log may say why".into());
            format!("pod {name} is not ready: {cause}")
        }
    };
    report.retry_every(EVENTS_DELAY.unsigned_abs());
    Err(Problem::new(reason(state, now), message).into())
}

fn reason(state: &Unready, now: Timestamp) -> Reason {
    match state.stage {
        Stage::Unscheduled(_) => starting_or(Reason::Unschedulable, state.since, now),
        Stage::Starting => starting_or(Reason::PodNotReady, state.since, now),
        Stage::Failing => Reason::PodNotReady,
        Stage::NodeUnreachable => Reason::NodeUnreachable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{runtime::Summary, testing::yaml};

    /// A pod on node `one` that was created at noon.
    fn pod(metadata: &str, status: &str) -> PodState {
        let metadata = format!("{{name: p, creationTimestamp: '2027-01-01T12:00:00Z', {metadata}}}");
        PodState::new(yaml(&format!("{{metadata: {metadata}, spec: {{nodeName: one}}, status: {{{status}}}}}")))
    }

    fn at(time: &str) -> Timestamp {
        format!("2027-01-01T{time}:00Z").parse().unwrap()
    }

    #[test]
    fn a_slow_start_is_progress_for_ten_minutes_but_a_pod_that_was_ready_is_a_fault() {
        let unready = |since, started| {
            format!(
                "conditions: [{{type: Ready, status: 'False', lastTransitionTime: '{}'}}],
                 containerStatuses: [{{name: c, state: {{running: {{startedAt: '{}'}}}}}}]",
                at(since),
                at(started)
            )
        };
        for (status, early, late) in [
            ("conditions: [{type: PodScheduled, status: 'False'}]".into(), Reason::PodStarting, Reason::Unschedulable),
            (String::new(), Reason::PodStarting, Reason::PodNotReady),
            (unready("12:00", "12:05"), Reason::PodStarting, Reason::PodNotReady),
            (unready("12:05", "12:00"), Reason::PodNotReady, Reason::PodNotReady),
        ] {
            let state = pod("", &status).unready.unwrap();
            assert_eq!(["12:09", "12:11"].map(|now| reason(&state, at(now))), [early, late], "{status}");
        }
        assert!(Reason::PodStarting.is_routine());
    }

    #[test]
    fn a_pod_on_a_dead_node_names_the_node_and_the_fix() {
        let deleted = "deletionTimestamp: '2027-01-01T12:05:00Z'";
        let marked = |reason| {
            format!(
                "conditions: [{{type: ContainersReady, status: 'True'}}, {{type: Ready, status: 'False', {reason}}}]"
            )
        };
        for (pod, now, is_fault) in [
            (pod(deleted, ""), "12:05", false),
            (pod(deleted, ""), "12:07", true),
            (pod(deleted, "phase: Succeeded"), "12:07", false),
            (pod("", &marked("")), "12:00", true),
            (pod("", &marked("reason: ReadinessGatesNotReady")), "12:30", false),
        ] {
            let fault = check_node(&pod, at(now)).err();
            assert_eq!(fault.is_some(), is_fault, "{fault:?} at {now}");
            assert!(fault.is_none_or(|it| it.message.ends_with("kubectl delete node one") && !it.reason.is_routine()));
        }
    }
}
