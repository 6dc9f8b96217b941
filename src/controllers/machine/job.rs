//! A Machine's job: a background task that runs the host's steps over SSH, with retries. The host records the finished
//! steps, so a restarted job resumes.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::AbortHandle,
    time::{Instant, sleep},
};
use tracing::Instrument;

use super::node::NodeOperations;
use crate::{
    api::problem::{Problem, Reason},
    controllers::host_caches::StepState,
    hosts::{
        AllowedRanges, Login, Script, ScriptOutcome, Session,
        steps::{Action, Step},
    },
    runtime::{HostAddresses, ReconcileContext, Report},
    util::hash::sha256,
};

const FIRST_RETRY: Duration = Duration::from_secs(5);
/// Hosts may ban an address after repeated failed logins. Changed credentials are still tried immediately.
const LOGIN_RETRY: Duration = Duration::from_secs(120);
const MAX_RETRY: Duration = Duration::from_secs(300);
/// How long a step waits for the cluster before it fails and is retried.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

pub struct JobSpec {
    pub login: Login,
    pub allowed_ranges: AllowedRanges,
    pub steps: Vec<Step>,
    pub operations: Option<NodeOperations>,
}

/// A background task, which is aborted on drop.
pub struct Job {
    key: [u8; 32],
    login: [u8; 32],
    progress: Arc<Mutex<Progress>>,
    task: AbortHandle,
}

#[derive(Clone, Default)]
pub struct Progress {
    /// How many steps are done. Logging in is the first.
    done: usize,
    /// Why the next step isn't done. A failure stays here during the retry.
    problem: Option<Problem>,
    has_started: bool,
    pub host_key: Option<String>,
    /// Whether a script has succeeded, which proves that no other Machine owns the host.
    pub is_accepted: bool,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Job {
    /// Starts a job, unless the job in `slot` has the same key and login. Returns the job's progress.
    pub fn ensure(slot: &mut Option<Self>, key: &str, ctx: &ReconcileContext, spec: JobSpec) -> Progress {
        let (key, login) = (sha256(key.as_bytes()), spec.login.digest());
        slot.take_if(|job| (job.key, job.login) != (key, login));
        let start = || {
            let progress = Arc::new(Mutex::new(Progress { has_started: true, ..Default::default() }));
            let runner = Runner {
                spec,
                progress: progress.clone(),
                notifier: ctx.notifier(),
                host_addresses: ctx.host_addresses(),
            };
            Self { key, login, progress, task: tokio::spawn(runner.run().in_current_span()).abort_handle() }
        };
        slot.get_or_insert_with(start).progress.lock().clone()
    }

    pub fn progress_of(&self, key: &str) -> Option<Progress> {
        (self.key == sha256(key.as_bytes())).then(|| self.progress.lock().clone())
    }
}

impl Progress {
    pub fn finished() -> Self {
        Self { done: usize::MAX, has_started: true, is_accepted: true, ..Default::default() }
    }

    pub fn blocked_by(problem: Problem) -> Self {
        Self { problem: Some(problem), ..Default::default() }
    }

    /// `names` lists the steps in order, starting with the login.
    pub fn outcome(&self, names: &[&str]) -> Result<(), Problem> {
        match (names.get(self.done), self.problem.clone()) {
            (None, _) => Ok(()),
            (_, Some(problem)) if !self.has_started => Err(problem),
            (Some(step), Some(problem)) => Err(Problem::new(problem.reason, format!("{step}: {problem}"))),
            (Some(step), None) => Err(Problem::new(Reason::Provisioning, format!("{step}: running"))),
        }
    }

    pub fn report<Details: Clone>(
        &self,
        names: &[&str],
        skipped: &[&str],
        report: &mut Report<Details>,
    ) -> Result<(), Problem> {
        let current = self.problem.clone().map_or(Err(Problem::new(Reason::Provisioning, "running")), Err::<(), _>);
        let started = if self.has_started { names } else { &[] };
        for (index, name) in started.iter().enumerate() {
            let state = match index.cmp(&self.done) {
                _ if skipped.contains(name) && index != self.done => StepState::Skipped,
                std::cmp::Ordering::Less => StepState::Done,
                std::cmp::Ordering::Equal => StepState::of(&current),
                std::cmp::Ordering::Greater => StepState::Waiting(""),
            };
            state.report(report, name);
        }
        self.outcome(names)
    }
}

struct Runner {
    spec: JobSpec,
    progress: Arc<Mutex<Progress>>,
    notifier: Arc<Notify>,
    host_addresses: HostAddresses,
}

impl Runner {
    async fn log_in(&self) -> Result<Session, Problem> {
        let addresses = Session::resolve(&self.spec.login).await?;
        for address in &addresses {
            self.spec.allowed_ranges.check(address.ip())?;
            self.host_addresses.check(address.ip()).await?;
        }
        Session::open(&self.spec.login, &addresses).await
    }

    async fn run(self) {
        let (mut delay, mut furthest) = (FIRST_RETRY, 0);
        while let Err((index, problem)) = self.attempt().await {
            if index > furthest {
                (delay, furthest) = (FIRST_RETRY, index);
            }
            let pause = if problem.reason == Reason::LoginRefused { delay.max(LOGIN_RETRY) } else { delay };
            self.update(|progress| (progress.done, progress.problem) = (index, Some(problem)));
            sleep(pause).await;
            delay = (delay * 2).min(MAX_RETRY);
        }
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
        self.notifier.notify_one();
    }

    fn reached(&self, done: usize) {
        if self.progress.lock().done < done {
            self.update(|progress| (progress.done, progress.problem) = (done, None));
        }
    }

    /// An error comes with the index of the step that failed. The login is step 0.
    async fn attempt(&self) -> Result<(), (usize, Problem)> {
        let session = self.log_in().await.map_err(|problem| (0, problem))?;
        self.progress.lock().host_key = Some(session.host_key.clone());
        self.reached(1);
        for (index, step) in (1..).zip(&self.spec.steps) {
            for action in &step.actions {
                self.run_action(action, index, &session).await.map_err(|problem| (index, problem))?;
            }
            self.reached(index + 1);
        }
        Ok(())
    }

    async fn run_action(&self, action: &Action, index: usize, session: &Session) -> Result<(), Problem> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let readiness = match (action, &self.spec.operations) {
                (Action::Run(script), _) => return self.run_script(script, session).await,
                (Action::Drain { is_master }, Some(operations)) => operations.drain_for_upgrade(*is_master).await,
                (Action::AwaitNode { must_be_ready }, Some(operations)) => operations.check_node(*must_be_ready).await,
                (Action::Resume, Some(operations)) => operations.resume().await,
                (_, None) => Ok(()),
            };
            let Err(problem) = readiness else { return Ok(()) };
            if Instant::now() > deadline {
                return Err(Problem::new(Reason::StepFailed, problem.message));
            }
            let waiting = Problem::new(Reason::Provisioning, problem.message);
            // Each update triggers a reconcile, so only a new message is published. An earlier failure stays visible.
            let shown = self.progress.lock().clone();
            if shown.done == index
                && shown.problem.is_none_or(|shown| shown.reason == waiting.reason && shown != waiting)
            {
                self.update(|progress| progress.problem = Some(waiting));
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    /// Creates a bootstrap token only if the script asks for one, and revokes it afterwards.
    async fn run_script(&self, script: &Script, session: &Session) -> Result<(), Problem> {
        let mut script = script.clone();
        if let Some(operations) = self.spec.operations.as_ref()
            && script.needs_kubelet_config()
        {
            script = script.with_kubelet_config(&operations.kubelet_config().await);
        }
        let outcome = session.run(&script).await?;
        self.progress.lock().is_accepted = true;
        let (ScriptOutcome::NeedsToken, Some(operations)) = (outcome, &self.spec.operations) else { return Ok(()) };
        let token = operations.create_token().await?;
        let outcome = session.run(&script.with_token(&token)).await;
        operations.revoke(&token).await;
        outcome.map(drop)
    }
}
