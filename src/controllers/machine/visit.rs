//! One pass over a Machine whose host has let us in, and whose cluster exists.

use std::net::SocketAddr;

use k8s_openapi::{api::core::v1::Node as NodeObject, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    Memory,
    job::{Job, Progress, Work},
    node::{self, Duties, Node},
    record::Record,
    target::Target,
    turn::NodeLock,
};
use crate::{
    api::{
        devops::{Host, Machine, MachineState, RESTORE_ANNOTATION},
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::host_caches::{self, HostCaches, SERVING, Stage},
    hosts::{
        Login, Marks, Settings,
        steps::{self, Step},
    },
    render::cluster::Plan,
    runtime::{ReconcileContext, ReconcileResult, Report, tenant::Tenant},
};

pub struct Visit<'a> {
    pub caches: &'a HostCaches,
    pub machine: &'a Machine,
    pub host: &'a Host,
    pub settings: Settings,
    pub target: Target<'a>,
    pub record: Record,
    pub login: Login,
}

impl Visit<'_> {
    pub async fn run(
        mut self,
        ctx: &mut ReconcileContext,
        report: &mut Report<MachineState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        ctx.release_permit();
        let api = host_caches::answering(&self.target.servers, &self.target.identity).await;
        let node = Node::new(api.clone(), &self.login.address);
        let seen = node.look().await;
        let own_api = self.own_api(report).await;
        match &seen {
            Ok(found) => node::report(found.as_ref(), &mut report.details),
            // A control-plane host may be what the API is waiting for.
            Err(problem) if own_api.is_none() => return Err(problem.clone().into()),
            Err(_) => {}
        }
        let (found, is_absent) = (seen.as_ref().ok().and_then(Option::as_ref), matches!(seen, Ok(None)));
        if is_absent && own_api.is_none() {
            self.target.admits_workers.clone()?;
        }
        let health = own_api.unwrap_or(Ok(())).and(seen.clone()).and_then(|found| node::readiness(found.as_ref()));
        let marks = Marks::of(
            self.host,
            self.target.plan.as_ref().filter(|_| self.is_master()).map(Plan::schedules_on_masters),
        );
        let mark_step = if self.is_master() { steps::MARK_CONTROL_PLANE } else { steps::MARK_NODE };
        let marked = match self.settings.skipped.contains(mark_step) {
            true => None,
            false => Some(node.mark(&marks, found.filter(|_| self.record.is_accepted), ctx).await),
        };

        let turn = NodeLock::of(self.caches, self.machine);
        let (version, waiting) = self.version(found, &turn, ctx).await?;
        // The kubelet registers only as it starts, so a Node that somebody deleted needs its join again.
        let has_lost_node = is_absent && report.details.applied_hash.take().is_some();
        let steps = self.steps(version.clone(), &marks, has_lost_node, ctx).await?;
        let names: Vec<&str> = [steps::CONNECTION].into_iter().chain(steps.iter().map(|step| step.name)).collect();
        let skipped: Vec<&str> = steps.iter().filter(|step| step.is_skipped).map(|step| step.name).collect();
        let digest = steps::digest(&steps);
        let progress =
            if report.details.applied_hash.as_ref() == Some(&digest) && !found.is_some_and(node::is_upgrading) {
                Progress::finished()
            } else if let Err(problem) = self.check_etcd(&api, &version).await {
                Progress::held_by(problem)
            } else if let Err(problem) = self.may_start(&turn, ctx).await? {
                Progress::held_by(problem)
            } else {
                let duties = Duties::new(&self.target, &self.settings, &self.login.address, version.clone());
                let key = format!("{} {} {}", steps::full_digest(&steps), self.target.may_found, duties.terms());
                let work = Work {
                    login: self.login.clone(),
                    reach: self.caches.policy.reach.clone(),
                    steps,
                    duties: Some(duties),
                };
                // So that going back to the last spec also undoes a change that failed halfway.
                report.details.applied_hash.iter_mut().for_each(String::clear);
                Job::keep(&mut memory.job, &key, ctx, work)
            };
        self.remember(&progress, ctx).await?;

        let outcome = progress.report(&names, &skipped, report);
        marked.as_ref().map_or(Stage::Skipped, Stage::of).report(report, mark_step);
        if outcome.is_ok() {
            (report.details.applied_hash, memory.job) = (Some(digest), None);
            turn.end(ctx).await?;
            if let Some((authority, found)) = self.target.rotated_authority.as_ref().zip(found) {
                node.keep_labels(steps::moved_mark(authority), found, ctx).await?;
            }
        }
        report.details.standing.locked = Some(memory.job.is_some());
        // A node that works stays ready while a change to it waits or fails.
        if report.details.applied_hash.is_none() || health.is_err() {
            outcome.clone()?;
        }
        report.unfinished = outcome.err().or(waiting).or(marked.and_then(Result::err));
        health?;
        let name = self.login.address.node_name();
        Ok(match version < self.target.version && self.settings.is_upgraded_by_label {
            true => format!(
                "Node {name:?} is ready at {version}. For {}, give it the label {}",
                self.target.version,
                node::UPGRADE_LABEL
            ),
            false => format!("Node {name:?} is ready"),
        })
    }

    async fn remember(&mut self, progress: &Progress, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let earlier = self.record.clone();
        if progress.host_key.is_some() {
            self.record.pin(self.host, progress.host_key.clone());
        }
        self.record.is_accepted |= progress.is_accepted;
        if self.record == earlier { Ok(()) } else { self.record.save(ctx).await }
    }

    fn is_master(&self) -> bool {
        self.target.own_api.is_some()
    }

    /// None for a worker.
    async fn own_api(&self, report: &mut Report<MachineState>) -> Option<Result<(), Problem>> {
        let own: Vec<SocketAddr> = self.caches.allowed([self.target.own_api?]);
        let answer = host_caches::answering(&own, &self.target.identity).await.map(drop);
        report.outcome(SERVING, &answer.clone().map(|()| "Its own API server answers".into()));
        Some(answer)
    }

    /// What the host is to run now, and why that isn't the cluster's yet.
    async fn version(
        &self,
        found: Option<&NodeObject>,
        turn: &NodeLock<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<(Version, Option<Problem>)> {
        let wanted = self.target.version.clone();
        let Some((found, running)) = found.zip(found.and_then(node::version)) else { return Ok((wanted, None)) };
        if running > wanted {
            return Ok((running, None));
        } else if running == wanted || self.is_master() || turn.is_held(ctx) {
            return Ok((wanted, None));
        }
        let is_asked = !self.settings.is_upgraded_by_label || found.labels().contains_key(node::UPGRADE_LABEL);
        // A node that is down would keep the turn from all others.
        if !is_asked || !self.record.is_accepted || node::readiness(Some(found)).is_err() {
            return Ok((running, None));
        }
        Ok(turn.take(ctx).await?.map_or_else(|problem| (running, Some(problem)), |()| (wanted, None)))
    }

    /// All that they depend on is recorded before any of them runs.
    async fn steps(
        &mut self,
        version: Version,
        marks: &Marks,
        has_lost_node: bool,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Vec<Step>> {
        let inputs = ctx.files(self.settings.sources()).await?;
        let membership = self.target.membership(self.machine, &self.login.address, version, marks, ctx).await?;
        let earlier = self.record.clone();
        self.record.claim(self.machine, &membership)?;
        let join = if self.is_master() { steps::JOIN_CONTROL_PLANE } else { steps::JOIN_NODE };
        let asked = self.machine.annotations().get(RESTORE_ANNOTATION).map(|step| step.trim());
        for step in asked.into_iter().chain(has_lost_node.then_some(join)) {
            self.record.repeats.insert(step.into(), Timestamp::now().as_millisecond());
        }
        let steps = steps::plan(&membership, &self.settings, &inputs, &self.record.repeats)?;
        if let Some(unknown) = asked.filter(|name| !steps.iter().any(|step| step.name == *name)) {
            self.record.repeats.remove(unknown);
            ctx.event("Warning", "NoSuchStep", &format!("{RESTORE_ANNOTATION}: this host has no step {unknown:?}"))
                .await;
        }
        if self.record != earlier || asked.is_some() {
            self.record.save_with(RESTORE_ANNOTATION, ctx).await?;
        }
        Ok(steps)
    }

    /// With no API we can't know the members, and the change may be what mends it.
    async fn check_etcd(&self, api: &Result<Tenant, Problem>, version: &Version) -> Result<(), Problem> {
        let plan = self.target.plan.as_ref().filter(|plan| self.is_master() && plan.data_directory().is_some());
        let (Some(plan), Ok(api)) = (plan, api) else { return Ok(()) };
        plan.check_etcd_for_host(version, &host_caches::etcd_members(api).await.unwrap_or_default())
    }

    /// Control-plane hosts change one at a time, and only while the others hold the cluster up.
    async fn may_start(&self, turn: &NodeLock<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<Result<(), Problem>> {
        let waiting = |message: String| Ok(Err(Problem::new(Reason::WaitingForTurn, message)));
        if let Err(problem) = ctx.check_not_suspended("change the host") {
            return Ok(Err(problem));
        } else if !self.is_master() || turn.is_held(ctx) {
            return Ok(Ok(()));
        } else if !self.target.is_founded && !self.target.may_found {
            return waiting("waiting for the first host to found the cluster".into());
        }
        let mut others = self.caches.masters(ctx, &self.machine.spec.cluster_name);
        let is_down =
            others.iter().any(|own| own.name == self.machine.name_any() && own.version.is_some() && !own.is_serving);
        others.retain(|other| other.name != self.machine.name_any() && other.version.is_some());
        // One that is down itself has nothing to lose, and new certificates may be its cure.
        match others.iter().find(|other| other.ownership.is_terminating || !(other.is_serving || is_down)) {
            Some(other) => {
                waiting(format!("waiting for Machine {:?} to serve again, or to leave spec.machines", other.name))
            }
            None => turn.take(ctx).await,
        }
    }
}
