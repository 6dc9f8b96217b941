//! Makes a host a node. A pass only decides and reports: all that logs in to a host runs as a job in the background.

mod job;
mod node;
mod record;
mod removal;
mod target;
mod turn;
mod visit;

use std::{sync::Arc, time::Duration};

use job::{Job, Work};
use record::Record;
use target::Target;
use visit::Visit;

use super::host_caches::{HostCaches, SERVING, is_step};
use crate::{
    api::{
        devops::{Host, Machine, MachineState},
        problem::{Problem, Reason},
    },
    hosts::{Login, Marks, steps},
    runtime::{Controller, ReconcileContext, ReconcileResult, Report},
};

const POLL: Duration = Duration::from_secs(30);
const FIELD: &str = "spec.machine";

pub struct Machines(pub Arc<HostCaches>);

#[derive(Default)]
pub struct Memory {
    job: Option<Job>,
    /// Of a Machine that is being deleted: its pods and its etcd member are gone.
    has_left: bool,
}

impl Controller<Machine> for Machines {
    type Details = MachineState;
    type Memory = Memory;

    const FINALIZER: Option<&'static str> = Some("finalizers.k8s.io/machine");
    const SUSPENDED_BY: &'static str = "spec.pause";

    fn is_suspended(machine: &Machine) -> bool {
        machine.spec.pause
    }

    async fn reconcile(
        &self,
        machine: &Machine,
        ctx: &mut ReconcileContext,
        report: &mut Report<MachineState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        let caches = &*self.0;
        report.poll_every(POLL);
        let cluster = ctx.cached(&caches.clusters, &machine.spec.cluster_name);
        let cluster = cluster.as_ref().and_then(|decoded| decoded.0.as_ref());
        if cluster.is_some_and(|cluster| cluster.spec.pause) {
            ctx.suspended_by.get_or_insert("the Cluster's spec.pause");
        }
        memory.job.take_if(|_| ctx.suspended_by.is_some());

        let host = machine
            .spec
            .machine
            .as_ref()
            .ok_or(Problem::invalid(FIELD, "is required: give the host's ip and credentials"))?;
        let mut record = Record::of(machine)?;
        let settings = target::settings(machine, cluster, &mut report.ignored)?;
        Marks::check(host, FIELD)?;
        record.check_unchanged(machine, host)?;
        let login = login(host, &record, ctx).await?;
        caches.check_exists(&machine.spec.cluster_name, ctx)?;
        if record.key_for(host).is_none() {
            ctx.check_not_suspended("log in to the host")?;
            let work = Work { login, reach: caches.policy.reach.clone(), steps: Vec::new(), duties: None };
            let progress = Job::keep(&mut memory.job, "first login", ctx, work);
            progress.report(&[steps::CONNECTION], &[], report)?;
            record.pin(host, progress.host_key);
            record.save(ctx).await?;
            return Err(Problem::new(Reason::Provisioning, "logged in, and pinned the host's key").into());
        }
        let target = Target::find(caches, machine, cluster, host, ctx).await?;
        Visit { caches, machine, host, settings, target, record, login }.run(ctx, report, memory).await
    }

    async fn finalize(
        &self,
        machine: &Machine,
        ctx: &mut ReconcileContext,
        report: &mut Report<MachineState>,
        memory: &mut Memory,
    ) -> ReconcileResult<()> {
        removal::remove(&self.0, machine, ctx, report, memory).await
    }

    fn summarize(report: &mut Report<MachineState>, problem: Option<&Problem>) {
        report.retain_conditions(|type_| is_step(type_) || type_ == SERVING);
        report.details.standing.update(problem, report.unfinished.as_ref());
    }
}

async fn login(host: &Host, record: &Record, ctx: &mut ReconcileContext) -> ReconcileResult<Login> {
    let source = Login::source(host, FIELD)?;
    let inputs = ctx.files(source.iter().cloned().collect()).await?;
    let secret = source.map(|source| inputs.all(&source, "spec.machine.credentialsSecret")).transpose()?;
    Ok(Login::new(host, FIELD, secret, record.key_for(host))?)
}
