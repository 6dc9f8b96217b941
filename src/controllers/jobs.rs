//! Runs one-off work, such as saving or restoring a backup. Such a job is a bare pod in the tenant's namespace, and not
//! a Kubernetes Job. Its result is the pod's termination message. The pod is the job's only state, so a restarted
//! operator resumes the job.

use std::{net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::Pod,
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::Value;

use super::observed::{Caches, PodState, Termination, check_nodes, delete_pods, diagnose};
use crate::{
    api::problem::{Problem, Reason},
    backup::{Failure, JobResult},
    render::backup::{JobRequirements, JobTemplate},
    runtime::{Lifetime, ReconcileContext, ReconcileError, ReconcileResult, Report},
};

pub enum JobState {
    /// The problem says what the pod is doing, or why it can't start.
    Running(Problem),
    Serving(IpAddr),
    Done(Value),
    Failed(Failure, Arc<PodState>),
}

/// The pods of one job, found by their app label. Only one runs at a time, because two could write to the same files.
pub struct JobSlot<'a> {
    pub caches: &'a Caches,
    pub app: String,
}

impl JobSlot<'_> {
    /// Ensures the job's pod, whose name starts with `owner`, and returns its state.
    pub async fn run<Details: Clone>(
        &self,
        owner: &str,
        template: &JobTemplate,
        requirements: &JobRequirements,
        ctx: &mut ReconcileContext,
        report: &mut Report<Details>,
    ) -> ReconcileResult<JobState> {
        let wanted: Pod = template.pod(owner, &self.app, requirements, &ctx.digests(requirements.sources()).await?)?;
        let (pod, end) = match self.await_termination(&wanted, ctx, report).await? {
            Ok(ended) => ended,
            Err(problem) => {
                let pods = ctx.group(&self.caches.pods, &self.app);
                let server =
                    pods.iter().find(|pod| requirements.serves() && pod.is_ready() && pod.name == wanted.name_any());
                return Ok(server.and_then(|pod| pod.address).map_or(JobState::Running(problem), JobState::Serving));
            }
        };
        let interrupted = || Failure {
            message: format!("pod {} ended without a result: {}", pod.name, end.reason),
            is_unfinished: true,
            is_transient: false,
        };
        Ok(match serde_json::from_str::<JobResult>(&end.message).unwrap_or_else(|_| Err(interrupted())) {
            Ok(result) => JobState::Done(result),
            Err(failure) => JobState::Failed(failure, pod),
        })
    }

    /// Creates the pod once all others of the slot are gone. The inner error says why the pod hasn't terminated yet.
    pub async fn await_termination<Details: Clone>(
        &self,
        wanted: &Pod,
        ctx: &mut ReconcileContext,
        report: &mut Report<Details>,
    ) -> ReconcileResult<Result<(Arc<PodState>, Termination), Problem>> {
        let name = wanted.name_any();
        let pods = ctx.group(&self.caches.pods, &self.app);
        let working = |what: &str| Ok(Err(Problem::new(Reason::Working, format!("pod {name} {what}"))));
        if let Err(problem) = check_nodes(&pods, report) {
            return Ok(Err(problem));
        }
        let Some(pod) = pods.iter().find(|pod| pod.name == name) else {
            if self.clear(ctx).await? {
                self.caches.network_policies.limit_egress(ctx).await?;
                ctx.apply(wanted, None, Lifetime::Owned).await?;
            }
            return working("is starting");
        };
        match &pod.end {
            _ if pod.is_terminating() => working("is stopping"),
            Some(end) => Ok(Ok((pod.clone(), Termination::clone(end)))),
            // A job's container is meant to exit, so an exit is no crash. Its result is read once the pod has ended.
            None => match diagnose(std::slice::from_ref(pod), ctx, report).await {
                Err(ReconcileError::Problem(problem)) if problem.reason != Reason::Crashing => Ok(Err(problem)),
                _ => working(if pod.is_ready() { "is running" } else { "is starting" }),
            },
        }
    }

    /// Deletes a failed pod so that the job runs again, after a backoff that grows with the time since the job began.
    pub async fn retry<Details: Clone>(
        &self,
        pod: &PodState,
        since: Timestamp,
        ctx: &mut ReconcileContext,
        report: &mut Report<Details>,
    ) -> ReconcileResult<()> {
        let ended = pod.end.as_ref().map_or(since, |end| end.at);
        let backoff =
            (ended.duration_since(since) / 4).clamp(SignedDuration::from_secs(3), SignedDuration::from_mins(5));
        self.clear_at(ended + backoff, ctx, report).await
    }

    pub async fn clear_at<Details: Clone>(
        &self,
        due: Timestamp,
        ctx: &mut ReconcileContext,
        report: &mut Report<Details>,
    ) -> ReconcileResult<()> {
        match Duration::try_from(Timestamp::now().duration_until(due)) {
            Ok(left) => report.requeue_after(left),
            Err(_) => drop(self.clear(ctx).await?),
        }
        Ok(())
    }

    /// Deletes the slot's pods. Returns true if there were none.
    pub async fn clear(&self, ctx: &mut ReconcileContext) -> ReconcileResult<bool> {
        delete_pods(&self.caches.pods, &self.app, ctx).await
    }
}
