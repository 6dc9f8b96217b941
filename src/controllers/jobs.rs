//! Runs work in a pod beside the tenant, and reads its last words. The pod is the only record of it, so a restart resumes.

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::Pod,
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::Value;

use super::observed::{Common, End, PodState, check_nodes, diagnose};
use crate::{
    api::problem::{Problem, Reason},
    backup::{Ending, Failure},
    render::backup::{Needs, Runner},
    runtime::{Halt, Lifetime, Pass, Report},
};

pub enum State {
    /// With what holds it up, if anything does.
    Running(Problem),
    Serving(IpAddr),
    Done(Value),
    Failed(Failure, Arc<PodState>),
}

/// The pods of one piece of work. Only one runs at a time, as two could write to the same place.
pub struct Slot<'a> {
    pub common: &'a Common,
    pub app: String,
}

impl Slot<'_> {
    /// `owner` starts the pod's name.
    pub async fn run<Details: Clone>(
        &self,
        owner: &str,
        runner: &Runner,
        needs: &Needs,
        pass: &mut Pass,
        report: &mut Report<Details>,
    ) -> Result<State, Halt> {
        let wanted: Pod = runner.pod(owner, &self.app, needs, &pass.digests(needs.sources()).await?)?;
        let (pod, end) = match self.await_end(&wanted, pass, report).await? {
            Ok(ended) => ended,
            Err(problem) => {
                let pods = pass.group(&self.common.pods, &self.app);
                let server = pods.iter().find(|pod| needs.serves() && pod.is_ready() && pod.name == wanted.name_any());
                return Ok(server.and_then(|pod| pod.address).map_or(State::Running(problem), State::Serving));
            }
        };
        let cut_off =
            || Failure { message: format!("pod {} was cut off: {}", pod.name, end.reason), is_unfinished: true };
        Ok(match serde_json::from_str::<Ending>(&end.words).unwrap_or_else(|_| Err(cut_off())) {
            Ok(answer) => State::Done(answer),
            Err(failure) => State::Failed(failure, pod),
        })
    }

    /// Makes the pod in place of any other. The inner error says why it hasn't ended.
    pub async fn await_end<Details: Clone>(
        &self,
        wanted: &Pod,
        pass: &mut Pass,
        report: &mut Report<Details>,
    ) -> Result<Result<(Arc<PodState>, End), Problem>, Halt> {
        let (name, pods) = (wanted.name_any(), pass.group(&self.common.pods, &self.app));
        let working = |what: &str| Ok(Err(Problem::new(Reason::Working, format!("pod {name} {what}"))));
        if let Err(problem) = check_nodes(&pods, report) {
            return Ok(Err(problem));
        }
        let Some(pod) = pods.iter().find(|pod| pod.name == name) else {
            if self.clear(pass).await? {
                self.common.fence.limit_egress(pass).await?;
                pass.apply(wanted, None, Lifetime::Owned).await?;
            }
            return working("is starting");
        };
        match &pod.end {
            _ if pod.is_terminating() => working("is stopping"),
            Some(end) => Ok(Ok((pod.clone(), End::clone(end)))),
            None => match diagnose(std::slice::from_ref(pod), pass, report).await {
                Err(Halt::Problem(problem)) if problem.reason != Reason::Crashing => Ok(Err(problem)),
                _ => working(if pod.is_ready() { "is at work" } else { "is starting" }),
            },
        }
    }

    /// Lets a pod that failed run again, after a pause that grows with the time since the work began.
    pub async fn retry<Details: Clone>(
        &self,
        pod: &PodState,
        since: Timestamp,
        pass: &mut Pass,
        report: &mut Report<Details>,
    ) -> Result<(), Halt> {
        let ended = pod.end.as_ref().map_or(since, |end| end.at);
        let pause = (ended.duration_since(since) / 4).clamp(SignedDuration::from_secs(3), SignedDuration::from_mins(5));
        self.clear_at(ended + pause, pass, report).await
    }

    pub async fn clear_at<Details: Clone>(
        &self,
        due: Timestamp,
        pass: &mut Pass,
        report: &mut Report<Details>,
    ) -> Result<(), Halt> {
        match Duration::try_from(Timestamp::now().duration_until(due)) {
            Ok(left) => report.look_again_within(left),
            Err(_) => drop(self.clear(pass).await?),
        }
        Ok(())
    }

    /// True if none was there.
    pub async fn clear(&self, pass: &mut Pass) -> Result<bool, Halt> {
        let pods = pass.group(&self.common.pods, &self.app);
        for pod in pods.iter().filter(|pod| !pod.is_terminating()) {
            pass.delete_quietly(&self.common.pods, &pod.name, &pod.uid, DeleteParams::default()).await?;
        }
        Ok(pods.is_empty())
    }
}
