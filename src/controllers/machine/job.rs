//! Runs a host's steps in the background, and again after a failure. The host knows which are done, so any restart resumes.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::AbortHandle,
    time::{Instant, sleep},
};
use tracing::Instrument;

use super::node::Duties;
use crate::{
    api::problem::{Problem, Reason},
    controllers::host_caches::Stage,
    hosts::{
        Ending, Login, Reach, Script, Session,
        steps::{Action, Step},
    },
    runtime::{ReconcileContext, Report},
    util::hash::sha256,
};

const FIRST_RETRY: Duration = Duration::from_secs(5);
/// Hosts ban an address whose logins keep failing. New credentials are tried at once.
const LOGIN_RETRY: Duration = Duration::from_secs(120);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// How long a step waits for the cluster before it counts as failed. It is then tried again.
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Work {
    pub login: Login,
    pub reach: Reach,
    pub steps: Vec<Step>,
    pub duties: Option<Duties>,
}

/// Dropping it ends the work.
pub struct Job {
    purpose: [u8; 32],
    login: [u8; 32],
    progress: Arc<Mutex<Progress>>,
    task: AbortHandle,
}

#[derive(Clone, Default)]
pub struct Progress {
    /// How many steps are done. Logging in is the first.
    done: usize,
    /// Why the next isn't. A failure stays while we try again.
    obstacle: Option<Problem>,
    has_started: bool,
    pub host_key: Option<String>,
    /// Whether any script has run, as none does on another Machine's host.
    pub is_accepted: bool,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Job {
    /// Starts the work, unless the job in the slot has the same purpose and login.
    pub fn keep(slot: &mut Option<Self>, purpose: &str, ctx: &ReconcileContext, work: Work) -> Progress {
        let (purpose, login) = (sha256(purpose.as_bytes()), work.login.digest());
        slot.take_if(|job| (job.purpose, job.login) != (purpose, login));
        let start = || {
            let progress = Arc::new(Mutex::new(Progress { has_started: true, ..Default::default() }));
            let runner = Runner { work, progress: progress.clone(), notifier: ctx.notifier() };
            Self { purpose, login, progress, task: tokio::spawn(runner.run().in_current_span()).abort_handle() }
        };
        slot.get_or_insert_with(start).progress.lock().clone()
    }

    pub fn progress_at(&self, purpose: &str) -> Option<Progress> {
        (self.purpose == sha256(purpose.as_bytes())).then(|| self.progress.lock().clone())
    }
}

impl Progress {
    pub fn finished() -> Self {
        Self { done: usize::MAX, has_started: true, is_accepted: true, ..Default::default() }
    }

    pub fn held_by(problem: Problem) -> Self {
        Self { obstacle: Some(problem), ..Default::default() }
    }

    /// `names` starts with the step of logging in.
    pub fn outcome(&self, names: &[&str]) -> Result<(), Problem> {
        match (names.get(self.done), self.obstacle.clone()) {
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
        let current = self.obstacle.clone().map_or(Err(Problem::new(Reason::Provisioning, "running")), Err::<(), _>);
        for (index, name) in names.iter().enumerate().filter(|_| self.has_started) {
            let stage = match index.cmp(&self.done) {
                _ if skipped.contains(name) && index != self.done => Stage::Skipped,
                std::cmp::Ordering::Less => Stage::Done,
                std::cmp::Ordering::Equal => Stage::of(&current),
                std::cmp::Ordering::Greater => Stage::Waiting(""),
            };
            stage.report(report, name);
        }
        self.outcome(names)
    }
}

struct Runner {
    work: Work,
    progress: Arc<Mutex<Progress>>,
    notifier: Arc<Notify>,
}

impl Runner {
    async fn run(self) {
        let (mut delay, mut furthest) = (FIRST_RETRY, 0);
        while let Err((index, problem)) = self.attempt().await {
            if index > furthest {
                (delay, furthest) = (FIRST_RETRY, index);
            }
            let pause = if problem.reason == Reason::LoginRefused { delay.max(LOGIN_RETRY) } else { delay };
            self.update(|progress| (progress.done, progress.obstacle) = (index, Some(problem)));
            sleep(pause).await;
            delay = (delay * 2).min(LONGEST_RETRY);
        }
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
        self.notifier.notify_one();
    }

    fn reached(&self, done: usize) {
        if self.progress.lock().done < done {
            self.update(|progress| (progress.done, progress.obstacle) = (done, None));
        }
    }

    async fn attempt(&self) -> Result<(), (usize, Problem)> {
        let session = Session::open(&self.work.login, &self.work.reach).await.map_err(|problem| (0, problem))?;
        self.progress.lock().host_key = Some(session.host_key.clone());
        self.reached(1);
        for (index, step) in (1..).zip(&self.work.steps) {
            for action in &step.actions {
                self.act(action, index, &session).await.map_err(|problem| (index, problem))?;
            }
            self.reached(index + 1);
        }
        Ok(())
    }

    async fn act(&self, action: &Action, index: usize, session: &Session) -> Result<(), Problem> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let wait = match (action, &self.work.duties) {
                (Action::Run(script), _) => return self.run_script(script, session).await,
                (Action::Drain { is_master }, Some(duties)) => duties.drain_for_upgrade(*is_master).await,
                (Action::AwaitNode { must_be_ready }, Some(duties)) => duties.check_node(*must_be_ready).await,
                (Action::Resume, Some(duties)) => duties.resume().await,
                (_, None) => Ok(()),
            };
            let Err(problem) = wait else { return Ok(()) };
            if Instant::now() > deadline {
                return Err(Problem::new(Reason::StepFailed, problem.message));
            }
            let (note, shown) = (Problem::new(Reason::Provisioning, problem.message), self.progress.lock().clone());
            if shown.done == index && shown.obstacle.is_none_or(|shown| shown.reason == note.reason && shown != note) {
                self.update(|progress| progress.obstacle = Some(note));
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    /// A token exists only while a host that asked for one is joining.
    async fn run_script(&self, script: &Script, session: &Session) -> Result<(), Problem> {
        let mut script = script.clone();
        if let Some(duties) = self.work.duties.as_ref().filter(|_| script.needs_kubelet_config()) {
            script = script.with_kubelet_config(&duties.kubelet_config().await);
        }
        let ending = session.run(&script).await?;
        self.progress.lock().is_accepted = true;
        let (Ending::NeedsToken, Some(duties)) = (ending, &self.work.duties) else { return Ok(()) };
        let token = duties.mint_token().await?;
        let ending = session.run(&script.with_token(&token)).await;
        duties.revoke(&token).await;
        ending.map(drop)
    }
}
