//! The members' volumes: whose they are, growing them, and saying why one is missing.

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
    runtime::{ReconcileContext, ReconcileError, ReconcileResult, Report, Summary},
};

/// The quota follows the volumes, and not the wish for larger ones.
pub fn smallest_volume(plan: &Plan<'_>, seen: &Observed) -> u64 {
    let bound = seen.claims.values().filter(|claim| claim.is_bound && !claim.is_terminating);
    bound.map(|claim| claim.requested.min(claim.capacity)).min().unwrap_or(plan.size)
}

pub fn check_kind(plan: &Plan<'_>, seen: &Observed, is_founded: bool) -> Result<(), Problem> {
    let would_lose_data = match plan.storage.ephemeral {
        true => seen.claims.values().any(|claim| claim.may_hold_data),
        false => is_founded && seen.set.as_ref().is_some_and(|set| set.contents.template.is_none()),
    };
    match would_lose_data {
        true => {
            let cure = format!("there is data, kept the other way; change it back. {}", plan.how_to_start_over());
            Err(Problem::invalid("spec.storage.ephemeral", cure))
        }
        false => Ok(()),
    }
}

impl Etcds {
    /// Under `Delete` the claims belong to the outermost resource, so that deleting a mere part of it loses nothing.
    pub(super) async fn keep_claims_owner(
        &self,
        resource: &Etcd,
        seen: &Observed,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let is_ours = |owner: &&OwnerReference| owner.api_version.split('/').next() == Some(GROUP);
        let outermost =
            resource.owner_references().iter().find(is_ours).cloned().or(resource.controller_owner_ref(&()));
        let wanted = outermost.filter(|_| resource.spec.deletion_policy == Some(DeletionPolicy::Delete));
        let wanted = wanted.map(|owner| OwnerReference { controller: None, block_owner_deletion: Some(true), ..owner });
        for claim in seen.claims.values().filter(|claim| !claim.is_terminating) {
            if !claim.owners.iter().filter(is_ours).eq(&wanted) {
                let owners: Vec<_> = claim.owners.iter().filter(|owner| !is_ours(owner)).chain(&wanted).collect();
                let metadata = json!({"resourceVersion": claim.resource_version, "ownerReferences": owners});
                ctx.patch(&self.caches.claims, &claim.name, json!({"metadata": metadata})).await?;
            }
        }
        Ok(())
    }

    /// A pod would mount such a claim by its name, and we would neither count nor spare its data.
    pub(super) async fn check_for_unlabelled_claims(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        for ordinal in (0..5).filter(|ordinal| !plan.storage.ephemeral && !seen.claims.contains_key(ordinal)) {
            let name = claim_name(&plan.name, ordinal);
            if ctx.get(&self.caches.claims, &name).await?.is_some_and(|claim| claim.group() != Some(&plan.app)) {
                let cure =
                    format!("if it holds this cluster's data, label it {APP_LABEL}={}; otherwise delete it", plan.app);
                return Err(Problem::new(Reason::NotOwned, format!("claim {name} isn't ours; {cure}")).into());
            }
        }
        Ok(())
    }

    /// A volume that can't grow is reported, and holds up nothing else.
    pub(super) async fn keep_volumes(
        &self,
        plan: &Plan<'_>,
        seen: &Observed,
        ctx: &mut ReconcileContext,
        report: &mut Report<EtcdState>,
    ) -> ReconcileResult<()> {
        let (class, size) = (&plan.storage.storage_class_name, quantity::text(plan.size));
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
                    match ctx.patch(&self.caches.claims, &claim.name, larger).await {
                        Err(ReconcileError::Problem(problem)) => {
                            state =
                                format!("can't grow, so set it back to {}: {problem}", quantity::text(claim.requested))
                        }
                        other => other?,
                    }
                }
                let message = format!("spec.storage.size: the volume of {} {state}", claim.name);
                report.unfinished = Some(Problem::new(Reason::StorageUnavailable, message));
            }
        }
        Ok(())
    }

    /// The StatefulSet makes both anew, if it still wants that ordinal.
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

    /// Fails if the pod waits for a volume that doesn't come. A claim for a missing class is replaced once the spec names no class.
    pub(super) async fn diagnose_volume(
        &self,
        ordinal: usize,
        seen: &Observed,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some(claim) = seen.claims.get(&ordinal).filter(|claim| !claim.is_bound) else { return Ok(()) };
        let is_late = Timestamp::now().duration_since(claim.created) > SignedDuration::from_secs(10);
        let mut reason = Reason::StorageUnavailable;
        let cause = match &claim.class {
            _ if claim.is_lost => Some("its volume no longer exists".into()),
            None => Some(
                "the host has no default StorageClass; make one, or set storageClassName or ephemeral in storage"
                    .into(),
            ),
            Some(class) if is_late => match ctx.last_warning(&claim.uid).await? {
                Some(why) if why.ends_with(&format!("{class:?} not found")) => {
                    let template = seen.set.as_ref().and_then(|set| set.contents.template.as_ref());
                    if !claim.may_hold_data && template.is_some_and(|(_, class)| class.is_none()) {
                        return self.discard(ordinal, seen, "its StorageClass doesn't exist", ctx).await;
                    }
                    Some(format!(
                        "the host has no StorageClass {class:?}; make it, or correct storage.storageClassName"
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
                return Err(
                    Problem::new(Reason::RollingOut, format!("waiting for the volume of {}", claim.name)).into()
                );
            }
        };
        let Some(cause) = cause else { return Ok(()) };
        Err(Problem::new(reason, format!("claim {} has no volume: {cause}", claim.name)).into())
    }
}
