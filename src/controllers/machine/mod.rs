//! The Machine controller, which turns a host into a node. A reconcile only decides and reports. All SSH work runs in a
//! background task, which is called the Machine's job.

mod job;
mod lock;
mod node;
mod provision;
mod record;
mod removal;
mod target;

use std::{sync::Arc, time::Duration};

use job::{Job, JobSpec};
use provision::Provisioner;
use record::Record;
use target::TargetCluster;

use super::host_caches::{API_SERVER_READY, HostCaches, is_step};
use crate::{
    api::{
        devops::{Host, Machine, MachineState},
        problem::{Problem, Reason},
    },
    hosts::{LabelsAndTaints, Login, steps},
    runtime::{Controller, ReconcileContext, ReconcileResult, Report},
};

const POLL: Duration = Duration::from_secs(30);
const FIELD: &str = "spec.machine";

pub struct Machines(pub Arc<HostCaches>);

#[derive(Default)]
pub struct Memory {
    job: Option<Job>,
    /// During deletion: whether the Node has been drained and the etcd member removed.
    has_left_cluster: bool,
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
        if ctx.suspended_by.is_some() {
            memory.job = None;
        }

        let host = machine.spec.machine.as_ref();
        let host = host.ok_or(Problem::invalid(FIELD, "is required: set the host's ip and credentials"))?;
        let mut record = Record::of(machine)?;
        let settings = target::settings(machine, cluster, &mut report.ignored)?;
        LabelsAndTaints::check(host, FIELD)?;
        record.check_unchanged(machine, host)?;
        let login = login(host, &record, ctx).await?;
        caches.check_exists(&machine.spec.cluster_name, ctx)?;
        // The first login runs no step. It only saves the host's SSH key, which every later login must match.
        if record.key_for(host).is_none() {
            ctx.check_not_suspended("log in to the host")?;
            let allowed_ranges = caches.policy.allowed_ranges.clone();
            let spec = JobSpec { login, allowed_ranges, steps: Vec::new(), operations: None };
            let progress = Job::ensure(&mut memory.job, "first login", ctx, spec);
            progress.report(&[steps::CONNECTION], &[], report)?;
            record.set_host_key(host, progress.host_key);
            record.save(ctx).await?;
            return Err(Problem::new(Reason::Provisioning, "logged in, and pinned the host's key").into());
        }
        let target = TargetCluster::find(caches, machine, cluster, host, ctx).await?;
        Provisioner { caches, machine, host, settings, target, record, login }.run(ctx, report, memory).await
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
        report.retain_conditions(|type_| is_step(type_) || type_ == API_SERVER_READY);
        report.details.summary.update(problem, report.unfinished.as_ref());
    }
}

async fn login(host: &Host, record: &Record, ctx: &mut ReconcileContext) -> ReconcileResult<Login> {
    let source = Login::source(host, FIELD)?;
    let inputs = ctx.files(source.iter().cloned().collect()).await?;
    let secret = source.map(|source| inputs.all(&source, "spec.machine.credentialsSecret")).transpose()?;
    Ok(Login::new(host, FIELD, secret, record.key_for(host))?)
}
