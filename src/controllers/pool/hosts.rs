//! A hosts pool: a Machine for each of some SSHHosts.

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
    controllers::host_caches::Member,
    hosts::{Address, Settings},
    render::pool::{
        hosts::{FAILED_ANNOTATION, FIELD, Plan, REVISION_ANNOTATION, machine_name, rests_until},
        kubelet,
        steps::{self, Worker},
    },
    runtime::{Lifetime, ReconcileContext, ReconcileError, ReconcileResult, Report, Summary},
};

/// An SSHHost, or None if it doesn't decode.
pub struct Listed(Option<SSHHost>);

impl Summary for Listed {
    fn new(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        Self(object.try_parse().ok())
    }
}

/// Since when each Machine's own host has been at fault. The time of a condition would count
/// an outage of the cluster's API against every host.
#[derive(Default)]
pub struct Faults(BTreeMap<String, Instant>);

impl Faults {
    fn lasting(&mut self, members: &[Arc<Member>]) -> Vec<Option<Duration>> {
        let at_fault =
            members.iter().filter(|each| each.conditions.outcome("Ready").is_err_and(|it| it.reason.blames_host()));
        let since = |each: &Arc<Member>| self.0.get(&each.ownership.uid).copied().unwrap_or_else(Instant::now);
        self.0 = at_fault.map(|each| (each.ownership.uid.clone(), since(each))).collect();
        members.iter().map(|each| self.0.get(&each.ownership.uid).map(Instant::elapsed)).collect()
    }
}

/// The SSHHosts that a pool selects.
#[derive(Default)]
struct Inventory<'a> {
    /// By the name of the Node. Of two entries for one address, the older counts.
    hosts: BTreeMap<String, &'a SSHHost>,
    fault: Option<Problem>,
    twins: Vec<String>,
}

impl<'a> Inventory<'a> {
    fn new(all: &'a [Arc<Listed>], plan: &Plan) -> Self {
        let mut inventory = Self::default();
        let mut selected: Vec<_> =
            all.iter().filter_map(|each| each.0.as_ref()).filter(|host| plan.selects(host)).collect();
        selected.sort_by_key(|host| host.creation_timestamp());
        for host in selected {
            match Address::node_of(&host.spec.ip, &format!("SSHHost {:?}: spec", host.name_any())) {
                Ok(node) => {
                    let [first, name] = [inventory.hosts.entry(node).or_insert(host), host].map(ResourceExt::name_any);
                    inventory
                        .twins
                        .extend((first != name).then(|| format!("SSHHost {name:?}: {first:?} has the same address")));
                }
                Err(problem) => drop(inventory.fault.get_or_insert(problem)),
            }
        }
        inventory
    }

    /// Those that no Machine has, in the order in which they are taken.
    fn spares(
        &self,
        machines: &[Arc<Member>],
        report: &mut Report<NodeDeploymentState>,
    ) -> Vec<(&String, &'a SSHHost)> {
        let is_taken =
            |node: &String| machines.iter().any(|each| each.node == *node || each.name == machine_name(node));
        let mut spares: Vec<_> =
            self.hosts.iter().filter(|(node, _)| !is_taken(node)).map(|(node, host)| (node, *host)).collect();
        spares.sort_by_key(|(_, host)| (rests_until(host), host.name_any()));
        let rested = spares.partition_point(|(_, host)| rests_until(host) <= Some(Timestamp::now()));
        spares.drain(rested..).filter_map(|(_, host)| rests_until(host)).for_each(|time| report.requeue_at(time));
        spares
    }

    fn shortage(&self, missing: usize, own: usize) -> Problem {
        let failed = self.hosts.values().filter(|host| rests_until(host) > Some(Timestamp::now())).count();
        let message = format!(
            "spec.replicas: the pool has {own} host(s) and needs {missing} more. Of the {} SSHHost(s) that it selects, \
             {failed} rest for their annotation {FAILED_ANNOTATION} and the others have Machines. Add SSHHosts, or ask for fewer",
            self.hosts.len()
        );
        Problem::new(Reason::TooFewHosts, message)
    }
}

impl Pools {
    pub(super) async fn keep_hosts(
        &self,
        pool: &NodeDeployment,
        hosts: &HostPool,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeDeploymentState>,
        faults: &mut Faults,
    ) -> ReconcileResult<String> {
        let (plan, caches) = (self.check(pool, hosts, ctx, report)?, &self.caches);
        let (listed, machines) = (ctx.all(&self.inventory), ctx.all(&caches.machines));
        let inventory = Inventory::new(&listed, &plan);
        report.ignored.extend(inventory.twins.iter().cloned());
        let own = machines.iter().filter(|each| ctx.owns(&each.ownership)).cloned();
        let (leaving, members): (Vec<_>, Vec<_>) = own.partition(|each| each.ownership.is_terminating);
        let wanted = |each: &Arc<Member>| Some(plan.machine(inventory.hosts.get(&each.node)?, &each.node));
        let wanted: Vec<Option<Machine>> = members.iter().map(wanted).collect();
        let lasting = faults.lasting(&members);
        let waits = lasting.iter().flatten().filter_map(|lasted| plan.replace_after.checked_sub(*lasted));
        waits.for_each(|wait| report.requeue_after(wait));
        let worker = |index: usize| {
            let (member, wanted) = (&members[index], wanted[index].as_ref());
            Worker {
                is_ready: member.is_ready,
                is_settled: member.conditions.unfinished().is_none(),
                is_current: wanted
                    .is_some_and(|it| it.annotations().get(REVISION_ANNOTATION) == member.revision.as_ref()),
                has_failed: lasting[index] >= Some(plan.replace_after),
                is_unlisted: wanted.is_none(),
                created: member.created,
            }
        };
        let workers: Vec<Worker> = (0..members.len()).map(worker).collect();
        let replicas = pool.spec.replicas.try_into().unwrap_or_default();
        let step = steps::next(&workers, replicas, pool.spec.paused);

        for index in &step.remove {
            self.give_up(&members[*index], &workers[*index], &inventory, ctx).await?;
        }
        let kept = (0..members.len()).filter(|index| !step.remove.contains(index));
        for index in kept.filter(|index| workers[*index].is_current || step.update == Some(*index)) {
            ctx.ensure(&caches.machines, wanted[index].as_ref().ok_or(ReconcileError::Conflict)?, Lifetime::Owned)
                .await?;
        }
        let spares = inventory.spares(&machines, report);
        for (node, host) in spares.iter().take(step.add) {
            match ctx.ensure(&caches.machines, &plan.machine(host, node), Lifetime::Owned).await {
                // Another pool was quicker.
                Err(ReconcileError::Problem(problem)) if problem.reason == Reason::NotOwned => {
                    return Err(ReconcileError::Conflict);
                }
                other => drop(other?),
            }
        }

        let ready = count(&workers, replicas, &mut report.details);
        let shortage = (step.add > spares.len() && (leaving.is_empty() || step.add > spares.len() + leaving.len()))
            .then(|| match members.iter().zip(&workers).find(|(_, it)| it.is_unwanted()) {
                Some((member, worker)) if members.len() >= replicas => no_spare(member, worker),
                _ => inventory.shortage(step.add - spares.len(), members.len() + spares.len()),
            });
        let mut amiss: Vec<Problem> = members.iter().chain(&leaving).filter_map(|each| trouble(each)).collect();
        amiss.sort_by_key(|problem| problem.reason.is_routine());
        let outdated = workers.iter().filter(|each| !each.is_current).count();
        let summary = format!("{ready} of {replicas} hosts are ready");
        let progress = match pool.spec.paused && outdated > 0 {
            true => {
                Some(Problem::new(Reason::Paused, format!("spec.paused holds back {outdated} of {replicas} hosts")))
            }
            false => (outdated > 0 || workers.len() != replicas || !leaving.is_empty())
                .then(|| Problem::new(Reason::RollingOut, &summary)),
        };
        report.unfinished = inventory.fault.or(shortage).or(amiss.into_iter().next()).or(progress);
        Ok(report.unfinished.clone().filter(|_| ready < replicas).map_or(Ok(summary), Err)?)
    }

    /// Waits, so that nobody deletes the hosts' credentials too soon. Each Machine gives up in time.
    pub(super) async fn remove_hosts(&self, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let mut own = ctx.all(&self.caches.machines);
        own.retain(|each| ctx.is_controller_of(&each.ownership));
        for member in own.iter().filter(|each| !each.ownership.is_terminating) {
            // Not one that has been orphaned since.
            ctx.delete_unchanged(&ApiResource::erase::<Machine>(&()), &member.name, &member.ownership).await?;
        }
        let waiting = |first: &Arc<Member>| {
            Problem::new(Reason::Deleting, format!("cleaning the hosts, such as that of Machine {:?}", first.name))
        };
        own.first().map_or(Ok(()), |first| Err(waiting(first).into()))
    }

    /// Before any Machine is touched, so that a mistake in the template reaches none.
    fn check<'a>(
        &self,
        pool: &'a NodeDeployment,
        hosts: &'a HostPool,
        ctx: &mut ReconcileContext,
        report: &mut Report<NodeDeploymentState>,
    ) -> Result<Plan<'a>, Problem> {
        let plan = Plan::new(pool, hosts)?;
        let relocate = |message: &String| message.replacen("spec", FIELD, 1);
        let settings = Settings::default().with_machine(&plan.common_spec());
        let settings = settings.map_err(|problem| Problem::new(problem.reason, relocate(&problem.message)))?;
        report.ignored = plan.ignored.iter().cloned().chain(settings.ignored.iter().map(relocate)).collect();
        if !self.caches.machines.is_installed() {
            report.requeue_after(Duration::from_secs(30));
            let message = format!("{FIELD}: needs the kind Machine, which the chart's apis.devops turns on");
            return Err(Problem::new(Reason::ControllerMissing, message));
        }
        // Without its cluster it can still shrink.
        if pool.spec.replicas > 0 {
            self.caches.check_exists(&pool.spec.cluster_name, ctx)?;
        }
        if let Ok(facts) = self.caches.facts(&pool.spec.cluster_name, ctx) {
            kubelet(&pool.spec, &facts.version)?;
        }
        Ok(plan)
    }

    async fn give_up(
        &self,
        member: &Member,
        worker: &Worker,
        inventory: &Inventory<'_>,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        if let Some(host) = inventory.hosts.get(&member.node).filter(|_| worker.has_failed) {
            let note = json!({"metadata": {"annotations": {FAILED_ANNOTATION: format!("{:.0}", Timestamp::now())}}});
            ctx.patch(&self.inventory, &host.name_any(), note).await?;
        }
        let why = if worker.is_unwanted() { why_unwanted(worker) } else { "the pool has enough without it" };
        ctx.delete(&self.caches.machines, &member.name, &member.ownership.uid, DeleteParams::default(), why).await
    }
}

fn why_unwanted(worker: &Worker) -> &'static str {
    if worker.has_failed { "its host has failed" } else { "the pool selects no SSHHost with its address" }
}

fn trouble(member: &Member) -> Option<Problem> {
    member.conditions.unfinished().map(|it| Problem::new(it.reason, format!("Machine {:?}: {it}", member.name)))
}

fn no_spare(member: &Member, worker: &Worker) -> Problem {
    let cause = member.conditions.unfinished().map(|problem| format!(" ({problem})")).unwrap_or_default();
    let message = format!(
        "no spare SSHHost can replace Machine {:?}, so it stays although {}{cause}",
        member.name,
        why_unwanted(worker)
    );
    Problem::new(Reason::TooFewHosts, message)
}

/// Returns how many are ready.
fn count(workers: &[Worker], replicas: usize, state: &mut NodeDeploymentState) -> usize {
    let number = |count: usize| count.try_into().ok();
    let ready = workers.iter().filter(|each| each.is_ready).count();
    state.replicas = number(workers.len());
    state.updated_replicas = number(workers.iter().filter(|each| each.is_current).count());
    (state.ready_replicas, state.available_replicas) = (number(ready), number(ready));
    state.unavailable_replicas = number(replicas.saturating_sub(ready));
    ready
}
