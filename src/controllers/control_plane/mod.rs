//! The ControlPlane controller. It does the I/O around the pure `lifecycle` module, which makes the decisions. Start
//! reading at `reconcile_resource`, and then at `reconcile_spec`.
//!
//! The modules here share these terms:
//!
//! - The *tenant* is the cluster that a control plane serves. The *host* is the cluster that runs its pods.
//! - The *record* is a ConfigMap with the lifecycle's state: where the data is, and which stage each operation is in.
//! - The *plan* is a validated spec together with the record. Every object is rendered from the plan.
//! - The *children* are the Etcd, KubeAPIServer, KubeControllerManager, KubeScheduler and Kubeconfig resources.
//! - The *class* is the ControlPlaneClass, which adds defaults to the spec and can lock its fields.
//! - The *platform* is the class and the operator's release. An *update* rolls a change of either out to a control plane.
//!   Only a few run at once, and each holds a *permit* of the `RolloutLimiter`.

mod access;
mod apply;
mod backups;
mod children;
mod cluster_api;
mod crash_loops;
mod exposure;
mod health;
mod kubeconfig_readers;
mod metrics;
mod observe;
mod operations;
mod origin;
mod platform;
mod probe;
mod record;
mod refresh;
mod rollout_limiter;
mod shared_store;
mod status;
mod tasks;
mod tunnel;
mod validate;
mod wake_limiter;

use std::sync::Arc;

use children::ChildCaches;
use health::Health;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{ResourceExt, api::ApiResource, core::ObjectMeta};
use kubeconfig_readers::KubeconfigReaders;
use parking_lot::Mutex;
use record::StoredRecord;
pub use rollout_limiter::RolloutLimiter;
use serde_json::Value;
use validate::ChosenSpec;
pub use wake_limiter::WakeLimiter;

use super::{credentials::Checked, observed::Caches};
use crate::{
    api::{
        matryoshka::{ControlPlane, ControlPlaneState, ControlPlaneStatus},
        problem::{Problem, Reason},
    },
    lifecycle,
    render::{Settings, control_plane::ChildNames, gateway},
    runtime::{Cache, Controller, ReconcileContext, ReconcileResult, Report, Runtime, Sample, catch_problem},
};

/// The controller, with the state that the reconciles of all ControlPlanes share.
pub struct ControlPlanes {
    caches: Arc<Caches>,
    children: ChildCaches,
    settings: Settings,
    rollouts: Arc<RolloutLimiter>,
    wakes: Arc<WakeLimiter>,
    /// When the next backup of the default schedule may start, in any control plane.
    next_backup_at: Mutex<Timestamp>,
    /// The Leases in which the shared gateway reports that a tenant is in use. None if there is no shared gateway.
    activity: Option<Arc<Cache<observe::Activity>>>,
    /// None if there is no tenant role.
    kubeconfig_readers: Option<KubeconfigReaders>,
}

/// What one reconcile of a control plane hands on to the next. It is only in memory, and is safe to lose.
#[derive(Default)]
pub struct Memory {
    credentials: Checked,
    route: exposure::RouteApi,
    stores: shared_store::Memberships,
    probe: probe::ProbeMemory,
    timers: observe::Timers,
    sleep: tasks::SleepMemory,
    secret_rewrite: refresh::SecretRewrite,
    rollout_permit: Option<rollout_limiter::RolloutPermit>,
    /// The revision of the Secrets that were last copied for Cluster API.
    copied_secrets: Option<u64>,
    /// The time that has been reserved for a backup of the default schedule.
    backup_starts_at: Option<Timestamp>,
}

/// Everything that one reconcile of one control plane works with.
struct Scope<'a> {
    controller: &'a ControlPlanes,
    caches: &'a Caches,
    children: &'a ChildCaches,
    ctx: &'a mut ReconcileContext,
    report: &'a mut Report<ControlPlaneState>,
    memory: &'a mut Memory,
    /// Completes the sentence "The update waits until ...", if running work delays an update of the class or operator.
    update_waits_until: Option<&'static str>,
    /// The spec of the Cluster API Cluster that owns the control plane.
    cluster_spec: Option<Value>,
}

/// The message of a true condition, or the reason and the message of a false one.
type Outcome = Result<String, Problem>;

/// Takes a valid spec through one step of the state machine, applies the children, and returns their health.
async fn reconcile_spec(scope: &mut Scope<'_>, spec: &ChosenSpec, stored: &StoredRecord) -> ReconcileResult<Health> {
    let mut plan = validate::plan(scope, spec, stored).await?;
    // The Service, the certificates and the user in a shared etcd, which the steps below need to reach the tenant.
    let mut access = access::ensure(scope, &mut plan, stored.exists()).await?;
    let seen = observe::observe(scope, &plan, &access)?;

    // Tasks are the I/O of the record's stages, such as running a job. They run only for a record that is already
    // saved, so that a restarted operator can resume them.
    let tasks = if stored.exists() { lifecycle::tasks(&plan.record, &seen) } else { Vec::new() };
    let task_results = tasks::run(scope, &plan, &access, &seen, &tasks).await?;
    let step = lifecycle::step(&plan.record, &seen, &task_results);
    let record_has_changed = !stored.exists() || step.record != plan.record;
    plan.record.clone_from(&step.record);
    stored.save(scope, &plan).await?;
    if record_has_changed {
        // The new record may call for other certificates, or for another etcd.
        access = access::ensure(scope, &mut plan, true).await?;
    }
    plan.workloads = lifecycle::posture(&plan.record, &seen);

    status::report_deletion_policy(scope, &plan, access.credentials.is_ok());
    status::report_lifecycle(scope, &plan, &step, &seen).await?;
    let maintenance = catch_problem(apply::maintain(scope, &plan, &step, &seen).await)?;
    let health = apply::apply(scope, &mut plan, spec, &mut access, &step).await?;
    Ok(status::summarize(scope, &plan, &step, health, access.exposure_problem, maintenance.err()))
}

/// Chooses the spec to use, reconciles it, and then starts or advances any update of the class or the operator.
///
/// An invalid spec is replaced by the last valid one. So this returns two values: the health under the spec that was
/// used, and the reason why the current spec was refused, if it was.
async fn reconcile_resource(
    scope: &mut Scope<'_>,
    resource: &ControlPlane,
) -> ReconcileResult<(Result<Health, Problem>, Option<Problem>)> {
    platform::resume_update(scope, resource);
    cluster_api::observe_owner(scope, resource).await?;
    let names = ChildNames::of(&resource.name_any());
    scope.children.propagate_suspension(&names, scope.ctx).await?;
    let stored = catch_problem(StoredRecord::read(scope, &names.record).await)?;
    // Without a usable record no update can finish, so its permit is released. A failed request is only temporary.
    let stored = stored.inspect_err(|problem| {
        if problem.reason != Reason::RequestFailed {
            platform::abandon_update(scope)
        }
    })?;
    let class = platform::resolve_class(scope, resource, scope.ctx.stored_spec(), stored.record.as_ref())?;

    let (health, refusal) = match catch_problem(validate::choose_spec(scope, resource, &class, &stored).await)? {
        Ok(spec) => (catch_problem(reconcile_spec(scope, &spec, &stored).await)?, spec.refusal),
        Err(problem) => (Err(problem), None),
    };
    let unfinished = health.as_ref().map_or_else(Some, |health| health.unfinished.as_ref());
    platform::advance_update(scope, resource, &class, stored.record.as_ref(), unfinished);
    Ok((health.map_err(|problem| class.explain(problem)), refusal.map(|problem| class.explain(problem))))
}

impl ControlPlanes {
    pub async fn start(
        runtime: &Arc<Runtime>,
        caches: Arc<Caches>,
        settings: Settings,
        tenant_role: Option<String>,
        (rollouts, wakes): (Arc<RolloutLimiter>, Arc<WakeLimiter>),
    ) -> Arc<Self> {
        let leases = ApiResource::erase::<Lease>(&());
        let activity = match &settings.gateway {
            Some(gateway) => Some(Cache::in_namespace(runtime, leases, &gateway.namespace, gateway::LABEL).await),
            None => None,
        };
        let kubeconfig_readers = match tenant_role {
            Some(role) => Some(KubeconfigReaders::start(runtime, role).await),
            None => None,
        };
        let children = ChildCaches::start(runtime).await;
        Arc::new(Self {
            caches,
            children,
            settings,
            rollouts,
            wakes,
            next_backup_at: Mutex::default(),
            activity,
            kubeconfig_readers,
        })
    }
}

impl Controller<ControlPlane> for ControlPlanes {
    type Details = ControlPlaneState;
    type Memory = Memory;

    const FINALIZER: Option<&'static str> = Some(shared_store::FINALIZER);
    const ALWAYS_ADDS_FINALIZER: bool = false;

    fn is_suspended(resource: &ControlPlane) -> bool {
        resource.spec.suspend
    }

    fn samples(metadata: &ObjectMeta, status: &ControlPlaneStatus) -> Vec<Sample> {
        metrics::samples(metadata, status)
    }

    async fn reconcile(
        &self,
        resource: &ControlPlane,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        let (caches, children) = (&*self.caches, &self.children);
        let mut scope = Scope {
            controller: self,
            caches,
            children,
            ctx,
            report,
            memory,
            update_waits_until: None,
            cluster_spec: None,
        };
        let result = catch_problem(reconcile_resource(&mut scope, resource).await)?;
        let (health, refusal) = result.unwrap_or_else(|problem| (Err(problem), None));
        Ok(status::finish(&mut scope, resource, health, refusal)?)
    }

    async fn finalize(
        &self,
        resource: &ControlPlane,
        ctx: &mut ReconcileContext,
        report: &mut Report<ControlPlaneState>,
        memory: &mut Memory,
    ) -> ReconcileResult<()> {
        *memory = Memory::default();
        shared_store::finalize(resource, ctx, report).await
    }
}
