//! Manages the members' volumes: sets their owner, expands them, and explains why one is missing.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::OwnerReference,
    jiff::{SignedDuration, Timestamp},
};
use kube::{Resource, ResourceExt, api::DeleteParams};
use serde_json::json;

use super::{Etcds, Observed};
use crate::{
    api::{
        GROUP,
        matryoshka::{DeletionPolicy, Etcd, EtcdState},
        names::APP_LABEL,
        problem::{Problem, Reason},
    },
    controllers::observed::starting_or,
    render::{
        etcd::{Plan, claim_name},
        quantity,
    },
    runtime::{ReconcileContext, ReconcileResult, Report, Summary, catch_problem},
};

const NO_CLASS_HINT: &str = "create one, or set storageClassName or ephemeral in storage";

/// Returns the size that etcd's quota is derived from. A requested size counts only once the volumes have reached it.
pub fn smallest_volume(plan: &Plan<'_>, seen: &Observed) -> u64 {
    let bound = seen.claims.values().filter(|claim| claim.is_bound && !claim.is_terminating);
    bound.map(|claim| claim.requested.min(claim.capacity)).min().unwrap_or(plan.size)
}

/// Refuses a switch between ephemeral storage and volumes while etcd holds data, because the members would restart
/// empty. A StatefulSet without a volume claim template is an ephemeral one.
pub fn check_ephemeral_unchanged(plan: &Plan<'_>, seen: &Observed, is_bootstrapped: bool) -> Result<(), Problem> {
    let would_lose_data = match plan.storage.ephemeral {
        true => seen.claims.values().any(|claim| claim.may_hold_data),
        false => is_bootstrapped && seen.set.as_ref().is_some_and(|set| set.contents.template.is_none()),
    };
    if !would_lose_data {
        return Ok(());
    }
    let hint = format!("this can't change while etcd holds data; change it back. {}", plan.how_to_start_over());
    Err(Problem::invalid("spec.storage.ephemeral", hint))
}

impl Etcds {
    /// Under the `Delete` policy the top-level resource owns the claims, so that deleting only its Etcd loses no data.
    pub(super) async fn ensure_claim_owners(
        &self,
        resource: &Etcd,
        seen: &Observed,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let is_operator_kind = |owner: &&OwnerReference| owner.api_version.split('/').next() == Some(GROUP);
        let top_level =
            resource.owner_references().iter().find(is_operator_kind).cloned().or(resource.controller_owner_ref(&()));
        let deletes_volumes = resource.spec.deletion_policy == Some(DeletionPolicy::Delete);
        let wanted = if deletes_volumes { top_level } else { None };
        let wanted = wanted.map(|owner| OwnerReference { controller: None, block_owner_deletion: Some(true), ..owner });
        for claim in seen.claims.values().filter(|claim| !claim.is_terminating) {
            if !claim.owners.iter().filter(is_operator_kind).eq(&wanted) {
                let owners: Vec<_> =
                    claim.owners.iter().filter(|owner| !is_operator_kind(owner)).chain(&wanted).collect();
                let metadata = json!({"resourceVersion": claim.resource_version, "ownerReferences": owners});
                ctx.patch(&self.caches.claims, &claim.name, json!({"metadata": metadata})).await?;
            }
        }
        Ok(())
    }

    /// A pod would mount an unlabelled claim by its name, but the operator would neither see nor protect its data.
    pub(super) async fn check_for_unlabelled_claims(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        for ordinal in (0..5).filter(|ordinal| !plan.storage.ephemeral && !seen.claims.contains_key(ordinal)) {
            let name = claim_name(&plan.name, ordinal);
            if ctx.get(&self.caches.claims, &name).await?.is_some_and(|claim| claim.group() != Some(&plan.app)) {
                let hint =
                    format!("if it holds this cluster's data, label it {APP_LABEL}={}; otherwise delete it", plan.app);
                let message = format!("claim {name} doesn't belong to this Etcd; {hint}");
                return Err(Problem::new(Reason::NotOwned, message).into());
            }
        }
        Ok(())
    }

    /// A volume that can't grow is reported, and blocks nothing else.
    pub(super) async fn ensure_volume_sizes(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        let class = &plan.storage.storage_class_name;
        let size = quantity::text(plan.size);
        for (ordinal, claim) in seen.claims.iter().filter(|(_, claim)| !claim.is_terminating) {
            let differs =
                plan.storage.ephemeral || claim.requested != plan.size || (class.is_some() && *class != claim.class);
            if !claim.may_hold_data && differs {
                self.discard(*ordinal, seen, "it never had a volume, and spec.storage changed", ctx).await?;
            } else if claim.requested > plan.size {
                report
                    .ignored
                    .push(format!("spec.storage.size: the volume of {} is larger, and can't shrink", claim.name));
            } else if claim.is_bound && claim.capacity.min(claim.requested) < plan.size {
                let mut state = "is growing".to_string();
                if claim.requested < plan.size {
                    let larger = json!({"spec": {"resources": {"requests": {"storage": size}}}});
                    if let Err(problem) = catch_problem(ctx.patch(&self.caches.claims, &claim.name, larger).await)? {
                        state = format!(
                            "can't grow, so set the size back to {}: {problem}",
                            quantity::text(claim.requested)
                        );
                    }
                }
                let message = format!("spec.storage.size: the volume of {} {state}", claim.name);
                report.unfinished = Some(Problem::new(Reason::StorageUnavailable, message));
            }
        }
        Ok(())
    }

    /// Deletes a claim and its pod. The StatefulSet recreates both, if it still has that ordinal.
    pub(super) async fn discard(
        &self,
        ordinal: usize,
        seen: &Observed,
        why: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        if let Some(claim) = seen.claims.get(&ordinal).filter(|claim| !claim.is_terminating) {
            ctx.delete(&self.caches.claims, &claim.name, &claim.uid, DeleteParams::default(), why).await?;
        }
        self.restart(ordinal, seen, why, ctx).await
    }

    /// Fails if the pod's claim gets no volume. A claim for a missing class is replaced once the spec names none.
    pub(super) async fn diagnose_volume(
        &self,
        ordinal: usize,
        seen: &Observed,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some(claim) = seen.claims.get(&ordinal).filter(|claim| !claim.is_bound) else { return Ok(()) };
        let has_timed_out = Timestamp::now().duration_since(claim.created) > SignedDuration::from_secs(10);
        let mut reason = Reason::StorageUnavailable;
        let cause = match &claim.class {
            _ if claim.is_lost => Some("its volume no longer exists".into()),
            None => Some(format!("the host cluster has no default StorageClass; {NO_CLASS_HINT}")),
            Some(class) if has_timed_out => match ctx.last_warning(&claim.uid).await? {
                Some(why) if claim.is_class_missing(&why) => {
                    let template = seen.set.as_ref().and_then(|set| set.contents.template.as_ref());
                    if !claim.may_hold_data && template.is_some_and(|(_, class)| class.is_none()) {
                        return self.discard(ordinal, seen, "its StorageClass doesn't exist", ctx).await;
                    }
                    Some(format!(
                        "the host cluster has no StorageClass {class:?}; create it, or correct storage.storageClassName"
                    ))
                }
                warning => {
                    // A cloud's provisioner also warns of a request that timed out, and then tries again.
                    reason = starting_or(reason, claim.created, Timestamp::now());
                    warning
                        .map(|why| format!("{why}; check storage.size, storage.storageClassName and its provisioner"))
                }
            },
            Some(_) => {
                let message = format!("waiting for the volume of {}", claim.name);
                return Err(Problem::new(Reason::RollingOut, message).into());
            }
        };
        let Some(cause) = cause else { return Ok(()) };
        Err(Problem::new(reason, format!("claim {} has no volume: {cause}", claim.name)).into())
    }
}
