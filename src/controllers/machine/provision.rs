//! Provisions a Machine's host, once the operator has logged in to the host and the cluster exists.
//!
//! A list of steps runs on the host in a background job. `status.appliedHash` is unset until they have first succeeded,
//! is then their digest, and is empty while a later change is under way. The `Record` is an annotation with what the
//! Machine has to remember about its host.

use std::net::SocketAddr;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    Memory,
    job::{Job, JobSpec, Progress},
    lock::NodeLock,
    node::{self, NodeClient, NodeOperations},
    record::Record,
    target::TargetCluster,
};
use crate::{
    api::{
        devops::{Host, Machine, MachineState, RESTORE_ANNOTATION},
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::host_caches::{self, API_SERVER_READY, HostCaches, StepState},
    hosts::{
        LabelsAndTaints, Login, Settings,
        steps::{self, Step},
    },
    render::cluster::Plan,
    runtime::{ReconcileContext, ReconcileResult, Report, tenant::Tenant},
};

pub struct Provisioner<'a> {
    pub caches: &'a HostCaches,
    pub machine: &'a Machine,
    pub host: &'a Host,
    pub settings: Settings,
    pub target: TargetCluster<'a>,
    pub record: Record,
    pub login: Login,
}

impl Provisioner<'_> {
    pub async fn run(
        mut self,
        ctx: &mut ReconcileContext,
        report: &mut Report<MachineState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        // The requests below go to the tenant and may be slow, so other reconciles needn't wait for this one.
        ctx.release_concurrency_permit();
        let api = host_caches::connect_to_any(&self.target.servers, &self.target.identity).await;
        let node = NodeClient::new(api.clone(), &self.login.address);
        let seen = node.get().await;
        let own_api = self.probe_own_api(report).await;
        match &seen {
            Ok(current_node) => node::report(current_node.as_ref(), &mut report.details),
            // A control-plane host continues, because the API may be down until this host is set up.
            Err(problem) if own_api.is_none() => return Err(problem.clone().into()),
            Err(_) => {}
        }
        let current_node = seen.as_ref().ok().and_then(Option::as_ref);
        let is_absent = matches!(seen, Ok(None));
        if is_absent && own_api.is_none() {
            self.target.admits_workers.clone()?;
        }
        let health =
            own_api.unwrap_or(Ok(())).and(seen.clone()).and_then(|current_node| node::readiness(current_node.as_ref()));
        let master_plan = if self.is_master() { self.target.plan.as_ref() } else { None };
        let desired = LabelsAndTaints::of(self.host, master_plan.map(Plan::allows_workloads_on_masters));
        let mark_step = if self.is_master() { steps::MARK_CONTROL_PLANE } else { steps::MARK_NODE };
        let marked = if self.settings.skipped.contains(mark_step) {
            None
        } else {
            // Until the host has accepted this Machine as its owner, the Node may be another Machine's.
            let accepted_node = if self.record.is_accepted { current_node } else { None };
            Some(node.ensure_labels_and_taints(&desired, accepted_node, ctx).await)
        };

        let lock = NodeLock::of(self.caches, self.machine);
        let (version, waiting) = self.version(current_node, &lock, ctx).await?;
        // The kubelet registers only at startup, so the join step must run again if the Node was deleted.
        let has_lost_node = is_absent && report.details.applied_hash.take().is_some();
        let steps = self.steps(version.clone(), &desired, has_lost_node, ctx).await?;
        let names: Vec<&str> = [steps::CONNECTION].into_iter().chain(steps.iter().map(|step| step.name)).collect();
        let skipped: Vec<&str> = steps.iter().filter(|step| step.is_skipped).map(|step| step.name).collect();
        let digest = steps::digest(&steps);
        let is_applied = report.details.applied_hash.as_ref() == Some(&digest);
        let progress = if is_applied && !current_node.is_some_and(node::is_upgrading) {
            Progress::finished()
        } else if let Err(problem) = self.check_etcd(&api, &version).await {
            Progress::blocked_by(problem)
        } else if let Err(problem) = self.may_start(&lock, ctx).await? {
            Progress::blocked_by(problem)
        } else {
            let operations = NodeOperations::new(&self.target, &self.settings, &self.login.address, version.clone());
            // A running job restarts when this key changes. Unlike `digest`, it covers every value that the steps use.
            let key = format!("{} {} {}", steps::full_digest(&steps), self.target.may_init, operations.restart_key());
            let allowed_ranges = self.caches.policy.allowed_ranges.clone();
            let spec = JobSpec { login: self.login.clone(), allowed_ranges, steps, operations: Some(operations) };
            // Clear the hash, so that reverting to the previous spec also undoes a change that failed halfway.
            report.details.applied_hash.iter_mut().for_each(String::clear);
            Job::ensure(&mut memory.job, &key, ctx, spec)
        };
        self.update_record(&progress, ctx).await?;

        let outcome = progress.report(&names, &skipped, report);
        marked.as_ref().map_or(StepState::Skipped, StepState::of).report(report, mark_step);
        if outcome.is_ok() {
            (report.details.applied_hash, memory.job) = (Some(digest), None);
            lock.release(ctx).await?;
            if let Some((authority, current_node)) = self.target.rotated_ca.as_ref().zip(current_node) {
                node.ensure_labels(steps::ca_label_patch(authority), current_node, ctx).await?;
            }
        }
        // `status.locked` means that a job is changing the host.
        report.details.summary.locked = Some(memory.job.is_some());
        // A working node stays ready while a change to it is pending or failing.
        if report.details.applied_hash.is_none() || health.is_err() {
            outcome.clone()?;
        }
        report.unfinished = outcome.err().or(waiting).or(marked.and_then(Result::err));
        health?;
        let name = self.login.address.node_name();
        Ok(match version < self.target.version && self.settings.is_upgraded_by_label {
            true => format!(
                "Node {name:?} is ready at {version}. To upgrade it to {}, add the label {}",
                self.target.version,
                node::UPGRADE_LABEL
            ),
            false => format!("Node {name:?} is ready"),
        })
    }

    async fn update_record(&mut self, progress: &Progress, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let earlier = self.record.clone();
        if progress.host_key.is_some() {
            self.record.set_host_key(self.host, progress.host_key.clone());
        }
        self.record.is_accepted |= progress.is_accepted;
        if self.record == earlier { Ok(()) } else { self.record.save(ctx).await }
    }

    fn is_master(&self) -> bool {
        self.target.own_api.is_some()
    }

    /// Probes this host's own API server and reports the result. Returns None for a worker.
    async fn probe_own_api(&self, report: &mut Report<MachineState>) -> Option<Result<(), Problem>> {
        let addresses: Vec<SocketAddr> = self.caches.allowed([self.target.own_api?]);
        let answer = host_caches::connect_to_any(&addresses, &self.target.identity).await.map(drop);
        report.outcome(API_SERVER_READY, &answer.clone().map(|()| "The host's API server is ready".into()));
        Some(answer)
    }

    /// Returns the version that the host should run now, and what blocks its upgrade to the cluster's version.
    async fn version(
        &self,
        current_node: Option<&Node>,
        lock: &NodeLock<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<(Version, Option<Problem>)> {
        let wanted = self.target.version.clone();
        let Some((current_node, running)) = current_node.zip(current_node.and_then(node::version)) else {
            return Ok((wanted, None));
        };
        // A kubelet is never downgraded. A control-plane host takes the lock later, in `may_start`.
        if running > wanted {
            return Ok((running, None));
        } else if running == wanted || self.is_master() || lock.is_held(ctx) {
            return Ok((wanted, None));
        }
        let is_requested =
            !self.settings.is_upgraded_by_label || current_node.labels().contains_key(node::UPGRADE_LABEL);
        // A node that is down would hold the lock and block all other nodes.
        if !is_requested || !self.record.is_accepted || node::readiness(Some(current_node)).is_err() {
            return Ok((running, None));
        }
        Ok(lock.acquire(ctx).await?.map_or_else(|problem| (running, Some(problem)), |()| (wanted, None)))
    }

    /// Plans the steps, and saves the record that they depend on before any of them runs.
    async fn steps(
        &mut self,
        version: Version,
        desired: &LabelsAndTaints,
        has_lost_node: bool,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Vec<Step>> {
        let inputs = ctx.files(self.settings.sources()).await?;
        let node_config = self.target.node_config(self.machine, &self.login.address, version, desired, ctx).await?;
        let earlier = self.record.clone();
        self.record.set_cluster(self.machine, &node_config)?;
        let join = if self.is_master() { steps::JOIN_CONTROL_PLANE } else { steps::JOIN_NODE };
        // Despite its name, the annotation asks for one step to run again.
        let requested = self.machine.annotations().get(RESTORE_ANNOTATION).map(|step| step.trim());
        for step in requested.into_iter().chain(has_lost_node.then_some(join)) {
            self.record.repeats.insert(step.into(), Timestamp::now().as_millisecond());
        }
        let steps = steps::plan(&node_config, &self.settings, &inputs, &self.record.repeats)?;
        if let Some(unknown) = requested.filter(|name| !steps.iter().any(|step| step.name == *name)) {
            self.record.repeats.remove(unknown);
            ctx.event("Warning", "NoSuchStep", &format!("{RESTORE_ANNOTATION}: this host has no step {unknown:?}"))
                .await;
        }
        if self.record != earlier || requested.is_some() {
            self.record.save_and_remove_annotation(RESTORE_ANNOTATION, ctx).await?;
        }
        Ok(steps)
    }

    /// Passes if the API is down: the etcd members are then unknown, and the change may be what repairs the API.
    async fn check_etcd(&self, api: &Result<Tenant, Problem>, version: &Version) -> Result<(), Problem> {
        let plan = self.target.plan.as_ref().filter(|plan| self.is_master() && plan.data_directory().is_some());
        let (Some(plan), Ok(api)) = (plan, api) else { return Ok(()) };
        plan.check_etcd_for_host(version, &host_caches::etcd_members(api).await.unwrap_or_default())
    }

    /// Control-plane hosts change one at a time, and only while the other hosts are serving.
    async fn may_start(&self, lock: &NodeLock<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<Result<(), Problem>> {
        let waiting = |message: String| Ok(Err(Problem::new(Reason::WaitingForTurn, message)));
        if let Err(problem) = ctx.check_not_suspended("change the host") {
            return Ok(Err(problem));
        } else if !self.is_master() || lock.is_held(ctx) {
            return Ok(Ok(()));
        } else if !self.target.is_initialized && !self.target.may_init {
            return waiting("waiting for the first host to initialize the cluster".into());
        }
        let mut others = self.caches.masters(ctx, &self.machine.spec.cluster_name);
        // A host has a version once it has joined.
        let is_this_host_down = others
            .iter()
            .any(|master| master.name == self.machine.name_any() && master.version.is_some() && !master.is_serving);
        others.retain(|other| other.name != self.machine.name_any() && other.version.is_some());
        // A host that is itself down needn't wait for the others, because the change may repair it, as when its
        // certificates have expired.
        match others.iter().find(|other| other.ownership.is_terminating || !(other.is_serving || is_this_host_down)) {
            Some(other) => waiting(format!(
                "control-plane hosts change one at a time, and Machine {:?} is being deleted or its API server is not \
                 ready. If that host is gone for good, remove it from the Cluster's spec.machines",
                other.name
            )),
            None => lock.acquire(ctx).await,
        }
    }
}
