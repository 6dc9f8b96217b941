//! Reconciles a NodeDeployment of SSH hosts, which creates one Machine for each SSHHost that it takes.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kube::{
    ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject},
};
use serde_json::json;

use super::Pools;
use crate::{
    api::{
        devops::Machine,
        matryoshka::{HostPool, NodeDeployment, NodeDeploymentState, SSHHost},
        problem::{Problem, Reason},
    },
    controllers::host_caches::MachineSummary,
    hosts::{Address, Settings},
    render::pool::{
        hosts::{
            FAILED_ANNOTATION, FIELD, HOST_KEY_ANNOTATION, Plan, REVISION_ANNOTATION, cooldown_end, machine_name,
            pinned_key,
        },
        kubelet,
        steps::{self, Worker},
    },
    runtime::{Lifetime, ReconcileContext, ReconcileError, ReconcileResult, Report, Summary},
};

/// An SSHHost, or None if it doesn't decode.
pub struct CachedHost(Option<SSHHost>);

impl Summary for CachedHost {
    fn new(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        Self(object.try_parse().ok())
    }
}

/// When each Machine's host started failing, by the Machine's UID. A condition's transition time isn't used, because
/// it would count an outage of the cluster's API against every host.
#[derive(Default)]
pub struct FailureTimers(BTreeMap<String, Instant>);

impl FailureTimers {
    fn update(&mut self, members: &[Arc<MachineSummary>]) -> Vec<Option<Duration>> {
        let failing = members
            .iter()
            .filter(|machine| machine.conditions.outcome("Ready").is_err_and(|problem| problem.reason.blames_host()));
        let since =
            |machine: &Arc<MachineSummary>| self.0.get(&machine.ownership.uid).copied().unwrap_or_else(Instant::now);
        self.0 = failing.map(|machine| (machine.ownership.uid.clone(), since(machine))).collect();
        members.iter().map(|machine| self.0.get(&machine.ownership.uid).map(Instant::elapsed)).collect()
    }
}

/// The SSHHosts that a pool selects.
#[derive(Default)]
struct Inventory<'a> {
    /// The hosts by Node name. If two SSHHosts have the same address, the older one is used.
    hosts: BTreeMap<String, &'a SSHHost>,
    invalid_host: Option<Problem>,
    duplicates: Vec<String>,
}

impl<'a> Inventory<'a> {
    fn new(cached_hosts: &'a [Arc<CachedHost>], plan: &Plan) -> Self {
        let mut inventory = Self::default();
        let mut selected: Vec<_> =
            cached_hosts.iter().filter_map(|host| host.0.as_ref()).filter(|host| plan.selects(host)).collect();
        selected.sort_by_key(|host| host.creation_timestamp());
        for host in selected {
            match Address::node_name_of(&host.spec.ip, &format!("SSHHost {:?}: spec", host.name_any())) {
                Ok(node) => {
                    let [first, name] = [inventory.hosts.entry(node).or_insert(host), host].map(ResourceExt::name_any);
                    inventory.duplicates.extend((first != name).then(|| {
                        format!("SSHHost {name:?} has the same address as {first:?}; delete it or correct its spec.ip")
                    }));
                }
                Err(problem) => drop(inventory.invalid_host.get_or_insert(problem)),
            }
        }
        inventory
    }

    /// Returns the hosts that have no Machine and aren't cooling down, in the order in which the pool takes them.
    fn spares(
        &self,
        machines: &[Arc<MachineSummary>],
        report: &mut Report<NodeDeploymentState>,
    ) -> Vec<(&String, &'a SSHHost)> {
        let is_taken =
            |node: &String| machines.iter().any(|machine| machine.node == *node || machine.name == machine_name(node));
        let mut spares: Vec<_> =
            self.hosts.iter().filter(|(node, _)| !is_taken(node)).map(|(node, host)| (node, *host)).collect();
        spares.sort_by_key(|(_, host)| (cooldown_end(host), host.name_any()));
        let available = spares.partition_point(|(_, host)| cooldown_end(host) <= Some(Timestamp::now()));
        spares.drain(available..).filter_map(|(_, host)| cooldown_end(host)).for_each(|time| report.requeue_at(time));
        spares
    }

    fn shortage(&self, missing: usize, held: usize) -> Problem {
        let failed = self.hosts.values().filter(|host| cooldown_end(host) > Some(Timestamp::now())).count();
        let message = format!(
            "spec.replicas: the pool has {held} host(s) and needs {missing} more. Of the {} SSHHost(s) that it \
             selects, {failed} failed recently (see their annotation {FAILED_ANNOTATION}) and the others have \
             Machines. Add SSHHosts, or lower spec.replicas",
            self.hosts.len()
        );
        Problem::new(Reason::TooFewHosts, message)
    }
}

impl Pools {
    pub(super) async fn reconcile_hosts(
        &self,
        pool: &NodeDeployment,
        hosts: &HostPool,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeDeploymentState>,
        timers: &mut FailureTimers,
    ) -> ReconcileResult<String> {
        let plan = self.check(pool, hosts, ctx, report)?;
        let caches = &self.caches;
        let cached_hosts = ctx.all(&self.inventory);
        let machines = ctx.all(&caches.machines);
        let inventory = Inventory::new(&cached_hosts, &plan);
        report.ignored.extend(inventory.duplicates.iter().cloned());
        let owned_machines = machines.iter().filter(|machine| ctx.owns(&machine.ownership)).cloned();
        let (leaving, members): (Vec<_>, Vec<_>) = owned_machines.partition(|machine| machine.ownership.is_terminating);
        let wanted_machine =
            |machine: &Arc<MachineSummary>| Some(plan.machine(inventory.hosts.get(&machine.node)?, &machine.node));
        let wanted: Vec<Option<Machine>> = members.iter().map(wanted_machine).collect();
        let failing_for = timers.update(&members);
        let waits = failing_for.iter().flatten().filter_map(|elapsed| plan.replace_after.checked_sub(*elapsed));
        waits.for_each(|wait| report.requeue_after(wait));
        let worker = |index: usize| {
            let (member, wanted) = (&members[index], wanted[index].as_ref());
            Worker {
                is_ready: member.is_ready,
                is_settled: member.conditions.unfinished().is_none(),
                is_current: wanted
                    .is_some_and(|machine| machine.annotations().get(REVISION_ANNOTATION) == member.revision.as_ref()),
                has_failed: failing_for[index] >= Some(plan.replace_after),
                is_unlisted: wanted.is_none(),
                created: member.created,
            }
        };
        let workers: Vec<Worker> = (0..members.len()).map(worker).collect();
        let replicas = pool.spec.replicas.try_into().unwrap_or_default();
        let step = steps::next(&workers, replicas, pool.spec.paused);

        self.pin_host_keys(&members, &inventory, ctx).await?;
        for index in &step.remove {
            self.remove_host(&members[*index], &workers[*index], &inventory, ctx).await?;
        }
        let kept = (0..members.len()).filter(|index| !step.remove.contains(index));
        let applied = kept.filter(|index| workers[*index].is_current || step.update == Some(*index));
        for machine in applied.filter_map(|index| wanted[index].as_ref()) {
            ctx.ensure(&caches.machines, machine, Lifetime::Owned).await?;
        }
        let spares = inventory.spares(&machines, report);
        for (node, host) in spares.iter().take(step.add) {
            match ctx.ensure(&caches.machines, &plan.machine(host, node), Lifetime::Owned).await {
                // Another pool took the host after it was read as a spare.
                Err(ReconcileError::Problem(problem)) if problem.reason == Reason::NotOwned => {
                    return Err(ReconcileError::Conflict);
                }
                other => drop(other?),
            }
        }

        let ready = report_counts(&workers, replicas, &mut report.details);
        // A host whose Machine is being deleted may soon be a spare again, so it doesn't count as missing.
        let shortage = (step.add > spares.len() && (leaving.is_empty() || step.add > spares.len() + leaving.len()))
            .then(|| match members.iter().zip(&workers).find(|(_, worker)| worker.is_unwanted()) {
                Some((member, worker)) if members.len() >= replicas => no_spare(member, worker),
                _ => inventory.shortage(step.add - spares.len(), members.len() + spares.len()),
            });
        let mut problems: Vec<Problem> =
            members.iter().chain(&leaving).filter_map(|machine| machine_problem(machine)).collect();
        problems.sort_by_key(|problem| problem.reason.is_routine());
        let outdated = workers.iter().filter(|worker| !worker.is_current).count();
        let summary = format!("{ready} of {replicas} hosts are ready");
        let progress = match pool.spec.paused && outdated > 0 {
            true => {
                Some(Problem::new(Reason::Paused, format!("spec.paused holds back {outdated} of {replicas} hosts")))
            }
            false => (outdated > 0 || workers.len() != replicas || !leaving.is_empty())
                .then(|| Problem::new(Reason::RollingOut, &summary)),
        };
        report.unfinished = inventory.invalid_host.or(shortage).or(problems.into_iter().next()).or(progress);
        match &report.unfinished {
            Some(problem) if ready < replicas => Err(problem.clone().into()),
            _ => Ok(summary),
        }
    }

    /// Waits for the Machines, so that the hosts' credentials aren't deleted too early. Each Machine has a timeout.
    pub(super) async fn remove_hosts(&self, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let mut owned_machines = ctx.all(&self.caches.machines);
        owned_machines.retain(|machine| ctx.is_controller_of(&machine.ownership));
        for member in owned_machines.iter().filter(|machine| !machine.ownership.is_terminating) {
            // The precondition protects a Machine that was orphaned since it was cached.
            ctx.delete_unchanged(&ApiResource::erase::<Machine>(&()), &member.name, &member.ownership).await?;
        }
        let waiting = |first: &Arc<MachineSummary>| {
            Problem::new(
                Reason::Deleting,
                format!("waiting for the hosts to be reset, such as Machine {:?}", first.name),
            )
        };
        owned_machines.first().map_or(Ok(()), |first| Err(waiting(first).into()))
    }

    /// Validates the template before any Machine is changed, so that a mistake in it reaches no host.
    fn check<'a>(
        &self,
        pool: &'a NodeDeployment,
        hosts: &'a HostPool,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeDeploymentState>,
    ) -> Result<Plan<'a>, Problem> {
        let plan = Plan::new(pool, hosts)?;
        let fix_field_path = |message: &String| message.replacen("spec", FIELD, 1);
        let settings = Settings::default().with_machine(&plan.common_spec());
        let settings = settings.map_err(|problem| Problem::new(problem.reason, fix_field_path(&problem.message)))?;
        report.ignored = plan.ignored.iter().cloned().chain(settings.ignored.iter().map(fix_field_path)).collect();
        if !self.caches.machines.is_installed() {
            report.requeue_after(Duration::from_secs(30));
            let message = format!("{FIELD}: needs the kind Machine, which the chart's apis.devops turns on");
            return Err(Problem::new(Reason::ControllerMissing, message));
        }
        // A pool can still scale to zero after its cluster is gone.
        if pool.spec.replicas > 0 {
            self.caches.check_exists(&pool.spec.cluster_name, ctx)?;
        }
        if let Ok(cluster_info) = self.caches.cluster_info(&pool.spec.cluster_name, ctx) {
            kubelet(&pool.spec, &cluster_info.version)?;
        }
        Ok(plan)
    }

    /// Copies each Machine's pinned key to its SSHHost. The next Machine of that host then doesn't trust whoever answers.
    async fn pin_host_keys(
        &self,
        members: &[Arc<MachineSummary>],
        inventory: &Inventory<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        for member in members {
            if let Some((host, key)) = inventory.hosts.get(&member.node).zip(member.host_key.as_ref())
                && pinned_key(host).is_none()
            {
                let patch =
                    json!({"metadata": {"annotations": {HOST_KEY_ANNOTATION: format!("{} {key}", host.spec.ip)}}});
                ctx.patch(&self.inventory, &host.name_any(), patch).await?;
            }
        }
        Ok(())
    }

    async fn remove_host(
        &self,
        member: &MachineSummary,
        worker: &Worker,
        inventory: &Inventory<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        // The annotation starts a cooldown, so that no pool takes the failed host again at once.
        if let Some(host) = inventory.hosts.get(&member.node)
            && worker.has_failed
        {
            let patch = json!({"metadata": {"annotations": {FAILED_ANNOTATION: format!("{:.0}", Timestamp::now())}}});
            ctx.patch(&self.inventory, &host.name_any(), patch).await?;
        }
        let why = if worker.is_unwanted() { why_unwanted(worker) } else { "the pool has more hosts than it needs" };
        ctx.delete(&self.caches.machines, &member.name, &member.ownership.uid, DeleteParams::default(), why).await
    }
}

fn why_unwanted(worker: &Worker) -> &'static str {
    if worker.has_failed { "its host has failed" } else { "the pool selects no SSHHost with this Machine's IP" }
}

fn machine_problem(member: &MachineSummary) -> Option<Problem> {
    let problem = member.conditions.unfinished()?;
    Some(Problem::new(problem.reason, format!("Machine {:?}: {problem}", member.name)))
}

fn no_spare(member: &MachineSummary, worker: &Worker) -> Problem {
    let cause = member.conditions.unfinished().map(|problem| format!(" ({problem})")).unwrap_or_default();
    let message = format!(
        "no spare SSHHost can replace Machine {:?}, which needs replacing because {}{cause}",
        member.name,
        why_unwanted(worker)
    );
    Problem::new(Reason::TooFewHosts, message)
}

/// Writes the replica counts to the status, and returns the number of ready workers.
fn report_counts(workers: &[Worker], replicas: usize, state: &mut NodeDeploymentState) -> usize {
    let number = |count: usize| count.try_into().ok();
    let ready = workers.iter().filter(|worker| worker.is_ready).count();
    state.replicas = number(workers.len());
    state.updated_replicas = number(workers.iter().filter(|worker| worker.is_current).count());
    state.ready_replicas = number(ready);
    state.available_replicas = number(ready);
    state.unavailable_replicas = number(replicas.saturating_sub(ready));
    ready
}
