//! The Etcd controller. Each reconcile applies the StatefulSet and the objects around it, and then performs one step on
//! etcd's members, such as adding, promoting or restarting one.

mod handover;
mod members;
mod observe;
mod placement;
mod probe;
mod rebuild;
mod storage;
mod tenants;
mod trial;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::apps::v1::StatefulSet, apimachinery::pkg::api::resource::Quantity, jiff::Timestamp};
use kube::{ResourceExt, api::DeleteParams, core::ObjectMeta};
use observe::{Observed, StatefulSetState};
use probe::Probe;
use serde_json::json;

use super::{
    credentials::{self, Checked},
    observed::{self, Caches, Managed, PodState, rollout},
    placement::{Attempts, Trials},
};
use crate::{
    api::{
        matryoshka::{Etcd, EtcdState, EtcdStatus},
        names::CONTROL_PLANE_LABEL,
        problem::{Problem, Reason},
        version::Version,
    },
    etcd::{JoinPolicy, LearnerTimer},
    render::{
        Settings,
        etcd::{self, BOOTSTRAPPED_ANNOTATION, Plan, RESET_ANNOTATION, RESET_PENDING_ANNOTATION},
        quantity, versions,
    },
    runtime::{Cache, Controller, Figure, Lifetime, ReconcileContext, ReconcileResult, Report, Runtime, Sample},
    util::errors::describe,
};

const IDLE_POLL: Duration = Duration::from_secs(30);

pub struct Etcds {
    caches: Arc<Caches>,
    sets: Arc<Cache<Managed<StatefulSetState>>>,
    settings: Settings,
    started_at: Instant,
    trials: Trials,
}

#[derive(Default)]
pub struct Memory {
    credentials: Checked,
    learner: LearnerTimer,
    /// This is None while no members share a node.
    moves: Option<Attempts>,
}

impl Etcds {
    pub async fn start(runtime: &Arc<Runtime>, caches: Arc<Caches>, settings: Settings) -> Arc<Self> {
        let sets = observed::watch::<StatefulSet, _>(runtime).await;
        let trials = Trials::new(caches.pods.clone());
        Arc::new(Self { caches, sets, settings, started_at: Instant::now(), trials })
    }

    /// Applies the StatefulSet. With `plan.keeps_template`, an existing one keeps the pod template that another release
    /// of the operator wrote, and only its replicas and its checksum annotation are patched.
    ///
    /// `volumeClaimTemplates` is immutable, so a change to it recreates the StatefulSet while its pods keep running.
    async fn ensure_stateful_set(
        &self,
        plan: &Plan<'_>,
        seen: &mut Observed,
        count: usize,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let members = plan.members(count, storage::smallest_volume(plan, seen))?;
        let digests = ctx.digests(members.sources()).await?;
        let desired = members.render(&digests)?;
        if let Some(set) = seen.set.as_ref().filter(|set| plan.keeps_template && ctx.is_controller_of(&set.ownership)) {
            let checksum = rollout::checksum(&json!(desired));
            if (set.contents.replicas, &set.contents.checksum) != (count, &checksum) {
                let mut change = rollout::renewal(checksum);
                change["spec"]["replicas"] = count.into();
                ctx.patch(&self.sets, &plan.name, change).await?;
                seen.set = ctx.cached(&self.sets, &plan.name);
            }
            return Ok(());
        }
        let template = (!plan.storage.ephemeral).then(|| (plan.size, plan.storage.storage_class_name.clone()));
        if let Some(set) =
            seen.set.as_ref().filter(|set| set.ownership.is_terminating || set.contents.template != template)
        {
            if !set.ownership.is_terminating {
                let why = "its volume claim template changed";
                ctx.delete(&self.sets, &plan.name, &set.ownership.uid, DeleteParams::orphan(), why).await?;
            }
            return Err(Problem::new(Reason::RollingOut, "waiting for the old StatefulSet to be deleted").into());
        }
        // A new StatefulSet isn't told when the pods of an earlier one have gone. It would fail to create their
        // successors, and back off for longer than the wait takes.
        let is_stopping = |pod: &Arc<PodState>| pod.deleted_at.is_some_and(|end| Timestamp::now() < end);
        if seen.set.is_none() && seen.pods.values().any(is_stopping) {
            return Err(Problem::new(Reason::RollingOut, "waiting for the old StatefulSet's pods to stop").into());
        }
        let set = seen.set.insert(ctx.ensure(&self.sets, &desired, Lifetime::Owned).await?);
        // The StatefulSet adopts only pods without a controller. The host's garbage collector releases those of an
        // earlier one, unless its watch was down while that one was replaced.
        for pod in seen.pods.values().filter(|pod| !pod.is_gone) {
            if let Some(earlier) = pod.stateful_set.as_ref().filter(|uid| **uid != set.ownership.uid) {
                ctx.remove_owner(&self.caches.pods, &pod.name, &pod.uid, earlier).await?;
            }
        }
        Ok(())
    }
}

impl Controller<Etcd> for Etcds {
    type Details = EtcdState;
    type Memory = Memory;

    fn is_suspended(resource: &Etcd) -> bool {
        resource.spec.suspend
    }

    fn samples(metadata: &ObjectMeta, status: &EtcdStatus) -> Vec<Sample> {
        let owner =
            metadata.labels.as_ref().and_then(|labels| labels.get(CONTROL_PLANE_LABEL)).map_or("", String::as_str);
        let sample = |(figure, size): (Figure, &Option<String>)| {
            let value = quantity::bytes(&Quantity(size.clone()?))?.try_into().ok()?;
            Some(Sample { figure, value, label: Some(("control_plane", owner.into())) })
        };
        let sizes = [(Figure::EtcdSize, &status.details.database_size), (Figure::EtcdQuota, &status.details.quota)];
        sizes.into_iter().filter_map(sample).collect()
    }

    async fn reconcile(
        &self,
        resource: &Etcd,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
        memory: &mut Memory,
    ) -> ReconcileResult<String> {
        let mut plan = Plan::new(resource, &self.settings)?;
        report.ignored = plan.ignored();
        // An ephemeral etcd never sleeps, because stopping its pods would lose the data.
        let is_asleep = resource.spec.asleep && !plan.storage.ephemeral;
        if !is_asleep {
            report.poll_every(IDLE_POLL);
        }
        let mut seen = self.observe(&plan, ctx).await?;
        // Only a cluster of several members needs the preStop hook. A cluster that shrinks to one member keeps it,
        // because removing it would restart that member.
        plan.delays_stop |= seen.set.as_ref().is_some_and(|set| set.contents.delays_stop);
        self.placement_trial(&plan).expire(ctx, report).await?;
        self.ensure_claim_owners(resource, &seen, ctx).await?;
        retain_running_version(&mut plan, &seen, report)?;
        let is_bootstrapped = resource.annotations().contains_key(BOOTSTRAPPED_ANNOTATION);
        storage::check_ephemeral_unchanged(&plan, &seen, is_bootstrapped)?;
        // A claim without the operator's label isn't in the cache, so it is looked for only while no member runs.
        if seen.set.is_none() || (is_bootstrapped && seen.pods.values().all(|pod| !pod.is_ready())) {
            self.check_for_unlabelled_claims(&plan, &seen, ctx).await?;
        }

        let mut wanted = plan.credentials()?;
        let has_data = is_bootstrapped || seen.claims.values().any(|claim| claim.may_hold_data);
        wanted.missing_root_advice = has_data.then(|| plan.how_to_start_over());
        let root_key_lifetime = resource.spec.deletion_policy.unwrap_or_default().into();
        let issued = credentials::ensure(ctx, wanted, root_key_lifetime, &mut memory.credentials).await?;
        report.requeue_at(issued.next_renewal);
        report.details.endpoint =
            Some(etcd::client_url(&format!("{}.{}.svc", plan.name, resource.namespace().unwrap_or_default())));
        report.details.client_secret = Some(etcd::client_secret(&plan.name));

        let policy_problem = self.caches.network_policies.ensure_for_etcd(resource, plan.keeps_template, ctx).await?;
        report.unfinished = report.unfinished.take().or(policy_problem);
        self.rebuild_if_requested(resource, &plan, &mut seen, ctx, report).await?;
        if is_asleep {
            self.ensure_stateful_set(&plan, &mut seen, 0, ctx).await?;
            Probe::default().report(&plan, None, report);
            return Err(Problem::new(Reason::Asleep, "spec.asleep stops the members").into());
        }
        let probe = Probe::run(&plan, &seen, ctx).await?;
        handover::move_stopping_leader(&plan, &probe, ctx).await?;
        let cluster = probe.cluster(&plan, &seen);
        probe.report(&plan, cluster.as_ref(), report);
        placement::report(&plan, &seen, memory.moves.as_ref(), report);
        if cluster.is_some() {
            record_bootstrap(resource, &seen, ctx).await?;
            ensure_auth(resource, &plan, &probe, ctx, report).await;
            tenants::report_other_namespace(&plan, &probe, report).await;
        }
        // Without a quorum, a pod may start a new cluster only if no data can be lost by it: the cluster is new, or all
        // its members are empty and no volume could bring the data back.
        let is_new = !is_bootstrapped && seen.pod_count() == 1;
        let may_start_over = (plan.storage.ephemeral || !is_bootstrapped) && seen.is_all_empty();
        let (count, join_policy) = match &cluster {
            Some(cluster) => (cluster.pods_needed(), cluster.join_policy()),
            None if is_new || may_start_over => (1, JoinPolicy::Bootstrap),
            None => (seen.pod_count(), JoinPolicy::Closed),
        };
        // An annotation remembers that etcd starts over without its data. The join policy can't, because it may close
        // again before the new cluster has a quorum.
        let starts_over = is_bootstrapped && join_policy == JoinPolicy::Bootstrap;
        if starts_over && !resource.annotations().contains_key(RESET_PENDING_ANNOTATION) {
            ctx.annotate(RESET_PENDING_ANNOTATION, "true").await?;
        }
        ctx.ensure(&self.caches.config_maps, &plan.join_policy(&join_policy), Lifetime::Owned).await?;
        self.ensure_stateful_set(&plan, &mut seen, count, ctx).await?;
        // The Services come after the StatefulSet, because its first pod takes the longest. The client Service routes
        // to a single member before it is ready, because a rejected client would wait before it tries again.
        for service in plan.services(count == 1 && seen.pods.values().all(|pod| pod.unready.is_some())) {
            ctx.ensure(&self.caches.services, &service, Lifetime::Owned).await?;
        }
        self.caches.ensure_budget(ctx, &plan.disruption_budget(), plan.replicas > 1).await?;
        self.ensure_volume_sizes(&plan, &seen, ctx, report).await?;

        // Evaluate the cluster again, because applying the StatefulSet may have outdated pods or changed their number.
        if let Some(cluster) = probe.cluster(&plan, &seen) {
            self.ensure_spread(&plan, &seen, &cluster, ctx, report, &mut memory.moves).await?;
            let step = memory.learner.next_step(&cluster, Instant::now());
            return self.advance(&plan, &seen, &probe, (&cluster, step), ctx, report).await;
        }
        let is_bootstrapping = join_policy == JoinPolicy::Bootstrap;
        Err(self.repair_without_quorum(&plan, &seen, &probe, is_bootstrapping, ctx, report).await?.into())
    }
}

/// Records in an annotation that the cluster has started. Call this while the cluster has a quorum. If an ephemeral
/// cluster has started again without its data, the reset annotation gets the first pod's UID, which restarts etcd's clients.
async fn record_bootstrap(resource: &Etcd, seen: &Observed, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
    let annotations = resource.annotations();
    match seen.pods.get(&0) {
        _ if !annotations.contains_key(BOOTSTRAPPED_ANNOTATION) => ctx.annotate(BOOTSTRAPPED_ANNOTATION, "true").await,
        Some(pod) if annotations.contains_key(RESET_PENDING_ANNOTATION) => {
            let changes = json!({RESET_ANNOTATION: pod.uid, RESET_PENDING_ANNOTATION: null});
            ctx.edit_own_metadata(json!({"annotations": changes})).await
        }
        _ => Ok(()),
    }
}

/// Enables authentication in a shared etcd. It is never disabled again, because the tenants' certificates stay valid.
async fn ensure_auth(
    resource: &Etcd,
    plan: &Plan<'_>,
    probe: &Probe,
    ctx: &ReconcileContext,
    report: &mut Report<EtcdState>,
) {
    if resource.spec.shared_with.is_empty() {
        return;
    }
    let Some((leader, _)) = probe.leader() else { return };
    let enable = async {
        // Despite a refused version, existing tenants keep running and the cluster is still repaired.
        versions::check_etcd_shareable(&plan.version).map_err(|hint| {
            Problem::new(Reason::VersionRefused, format!("spec.sharedWith: no new tenant is accepted, because {hint}"))
        })?;
        let failed =
            |error| Problem::new(Reason::RequestFailed, format!("couldn't enable etcd's auth: {}", describe(&error)));
        if !leader.is_auth_enabled().await.map_err(failed)? {
            ctx.check_not_suspended("enable authentication in etcd")?;
            leader.enable_auth(&etcd::ADMINS).await.map_err(failed)?;
        }
        Ok(())
    };
    // A failure doesn't end the reconcile, because a full store refuses this write and must still be repaired.
    match enable.await {
        Ok(()) => report.details.is_shared = true,
        Err(problem) => report.unfinished = report.unfinished.take().or(Some(problem)),
    }
}

/// Stays on the running version if the upgrade is refused, so that repair and certificate renewal continue.
fn retain_running_version(plan: &mut Plan<'_>, seen: &Observed, report: &mut Report<EtcdState>) -> Result<(), Problem> {
    let Some(running) = report.details.version.as_ref().and_then(|text| Version::parse(text).ok()) else {
        return Ok(());
    };
    let Err(hint) = versions::check_etcd_upgrade(&running, &plan.version) else { return Ok(()) };
    let refusal = Problem::new(Reason::VersionRefused, format!("spec.version: {hint}"));
    plan.image = seen.set.as_ref().and_then(|set| set.contents.image.clone()).ok_or(refusal.clone())?;
    (plan.version, report.unfinished) = (running, Some(refusal));
    Ok(())
}
