//! Applies a Deployment, and reads the state of its rollout.

use std::sync::Arc;

use k8s_openapi::{
    api::apps::v1::{Deployment, DeploymentCondition, DeploymentStatus, ReplicaSet},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde_json::{Value, json};

use super::PodState;
use crate::{
    api::{
        matryoshka::Replicas,
        names::APP_LABEL,
        problem::{Problem, Reason},
    },
    render::CHECKSUM_ANNOTATION,
    runtime::{Cache, ConditionStatus, Lifetime, Ownership, ReconcileContext, ReconcileResult, Report, Summary},
};

pub struct Rollout {
    pub ownership: Ownership,
    generation: Option<i64>,
    status: DeploymentStatus,
    checksum: Value,
    replicas: Value,
}

impl Summary for Rollout {
    fn new(mut object: DynamicObject) -> Self {
        let status = serde_json::from_value(object.data["status"].take()).unwrap_or_default();
        let checksum = checksum(&object.data);
        let ownership = Ownership::new(&object.metadata);
        let replicas = object.data["spec"]["replicas"].take();
        Self { ownership, generation: object.metadata.generation, status, checksum, replicas }
    }
}

impl AsRef<Ownership> for Rollout {
    fn as_ref(&self) -> &Ownership {
        &self.ownership
    }
}

impl Rollout {
    fn condition(&self, type_: &str) -> Option<&DeploymentCondition> {
        self.status.conditions.iter().flatten().find(|condition| condition.type_ == type_)
    }

    /// Succeeds once exactly the wanted number of pods exist, and all are up to date and available.
    pub fn judge(&self, wanted: i32) -> Result<String, Problem> {
        let status = &self.status;
        if status.observed_generation < self.generation {
            return Err(Problem::new(Reason::RollingOut, "waiting for the host cluster's Deployment controller"));
        }
        let [total, updated, available] =
            [status.replicas, status.updated_replicas, status.available_replicas].map(Option::unwrap_or_default);
        if [total, updated, available] == [wanted; 3] {
            return Ok(if wanted == 0 {
                "Scaled to zero".into()
            } else {
                format!("{wanted} of {wanted} pods are ready")
            });
        }
        if let Some(failure) = self.condition("ReplicaFailure").filter(|condition| condition.status == "True") {
            let why = failure.message.as_deref().unwrap_or_default();
            // The message starts with the refused pod's name, which is new each time and would make the status churn.
            let why = why.split_once(" is forbidden: ").map_or(why, |(_, cause)| cause);
            let reason = if why.contains(" quota") { Reason::QuotaExceeded } else { Reason::PodRejected };
            return Err(Problem::new(reason, format!("the host cluster refuses the pods: {why}")));
        }
        let message =
            format!("pods up to date: {updated} of {wanted} wanted; available: {available} of {total} running");
        Err(Problem::new(Reason::RollingOut, message))
    }
}

/// Returns the checksum of the Secrets and ConfigMaps that a workload's pods read.
pub fn checksum(workload: &Value) -> Value {
    workload["spec"]["template"]["metadata"]["annotations"][CHECKSUM_ANNOTATION].clone()
}

/// Returns the patch that restarts a workload's pods with this checksum, and changes nothing else.
pub fn renewal(checksum: Value) -> Value {
    json!({"spec": {"template": {"metadata": {"annotations": {CHECKSUM_ANNOTATION: checksum}}}}})
}

/// Applies the Deployment. With `keeps_template`, an existing Deployment keeps its pod template, but is still scaled,
/// and still restarts when a certificate is renewed.
pub async fn ensure(
    cache: &Cache<Rollout>,
    wanted: &Deployment,
    keeps_template: bool,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<Arc<Rollout>> {
    let name = wanted.name_any();
    let Some(existing) =
        ctx.cached(cache, &name).filter(|rollout| keeps_template && ctx.is_controller_of(&rollout.ownership))
    else {
        return ctx.ensure(cache, wanted, Lifetime::Owned).await;
    };
    let wanted = json!(wanted);
    let checksum = checksum(&wanted);
    let replicas = &wanted["spec"]["replicas"];
    if (&existing.checksum, &existing.replicas) != (&checksum, replicas) {
        let mut patch = renewal(checksum);
        patch["spec"]["replicas"] = replicas.clone();
        ctx.patch(cache, &name, patch).await?;
    }
    Ok(ctx.cached(cache, &name).unwrap_or(existing))
}

/// Deletes the ReplicaSets of an earlier Deployment of this name, whose pods would run on with old settings. The host's
/// garbage collector never does, if its watch was down while the Deployment was deleted and created again.
pub async fn delete_stale_replica_sets(
    name: &str,
    rollout: &Rollout,
    app: &str,
    pods: &Cache<PodState>,
    ctx: &mut ReconcileContext,
) -> ReconcileResult<()> {
    let running = ctx.group(pods, app).iter().filter(|pod| !pod.is_gone).count();
    let is_counted = i32::try_from(running).is_ok_and(|running| running <= rollout.status.replicas.unwrap_or(0));
    if is_counted || rollout.status.observed_generation < rollout.generation || ctx.suspended_by.is_some() {
        return Ok(());
    }
    let (resource, mut stale) = (ApiResource::erase::<ReplicaSet>(&()), Vec::new());
    let is_earlier =
        |owner: &OwnerReference| owner.kind == "Deployment" && owner.name == name && owner.uid != rollout.ownership.uid;
    let collect =
        |set: DynamicObject| stale.extend(set.owner_references().iter().any(is_earlier).then_some(set.metadata));
    ctx.each(&resource, ListParams::default().labels(&format!("{APP_LABEL}={app}")), collect).await?;
    for set in stale {
        // If the cached Deployment is itself the earlier one, this ReplicaSet is the current one.
        let current = ctx.read::<DynamicObject>(&ApiResource::erase::<Deployment>(&()), name).await?;
        if current.and_then(|deployment| deployment.uid()).as_ref() == Some(&rollout.ownership.uid) {
            ctx.delete_unchanged(&resource, set.name.as_deref().unwrap_or_default(), &Ownership::new(&set)).await?;
        }
    }
    Ok(())
}

/// Copies the counts and conditions of the Deployment, if there is one.
pub fn mirror(rollout: Option<&Rollout>, report: &mut Report<Replicas>) {
    let count = |field: fn(&DeploymentStatus) -> Option<i32>| {
        Some(rollout.and_then(|rollout| field(&rollout.status)).unwrap_or(0))
    };
    report.details = Replicas {
        replicas: count(|status| status.replicas),
        updated_replicas: count(|status| status.updated_replicas),
        ready_replicas: count(|status| status.ready_replicas),
        available_replicas: count(|status| status.available_replicas),
        unavailable_replicas: count(|status| status.unavailable_replicas),
        selector: report.details.selector.take(),
    };
    for type_ in ["Available", "Progressing"] {
        let Some(condition) = rollout.and_then(|rollout| rollout.condition(type_)) else {
            report.condition(type_, ConditionStatus::Unknown, "NotReported", "No Deployment has reported this yet");
            continue;
        };
        let status = match condition.status.as_str() {
            "True" => ConditionStatus::True,
            "False" => ConditionStatus::False,
            _ => ConditionStatus::Unknown,
        };
        let reason = condition.reason.as_deref();
        let message = condition.message.as_deref();
        report.condition(type_, status, reason.unwrap_or("NotGiven"), message.unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn a_rollout_is_over_when_only_current_available_pods_are_left() {
        let failure = |why| {
            format!("observedGeneration: 2, conditions: [{{type: ReplicaFailure, status: 'True', message: '{why}'}}]")
        };
        for (wanted, status, expected) in [
            (2, "observedGeneration: 2, replicas: 2, updatedReplicas: 2, availableReplicas: 2".into(), None),
            (0, "observedGeneration: 2".into(), None),
            (0, String::new(), Some(Reason::RollingOut)),
            (
                1,
                "observedGeneration: 1, replicas: 1, updatedReplicas: 1, availableReplicas: 1".into(),
                Some(Reason::RollingOut),
            ),
            (
                1,
                "observedGeneration: 2, replicas: 2, updatedReplicas: 1, availableReplicas: 1".into(),
                Some(Reason::RollingOut),
            ),
            (1, failure("pods \"a\" is forbidden: exceeded quota: pods"), Some(Reason::QuotaExceeded)),
            (1, failure("pods \"a\" is forbidden: violates PodSecurity"), Some(Reason::PodRejected)),
        ] {
            let rollout = Rollout::new(yaml(&format!("{{metadata: {{generation: 2}}, status: {{{status}}}}}")));
            assert_eq!(rollout.judge(wanted).err().map(|problem| problem.reason), expected, "{status}");
        }
    }
}
