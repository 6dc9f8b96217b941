//! Applies the NetworkPolicies, if they are enabled. Call these methods before creating a pod.

use std::sync::Arc;

use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::observed::{Managed, watch};
use crate::{
    api::{
        matryoshka::Etcd,
        problem::{Problem, Reason},
    },
    lifecycle::StoreName,
    render::network_policies::{self, Rules},
    runtime::{Cache, Lifetime, ReconcileContext, ReconcileResult, Runtime, Sharers, catch_problem},
};

/// Without rules nothing is watched, so the operator needs no permission for NetworkPolicies.
pub struct NetworkPolicies(Option<(Rules, Arc<Cache<Managed<()>>>)>);

impl NetworkPolicies {
    pub async fn start(runtime: &Arc<Runtime>, rules: Option<Rules>) -> Arc<Self> {
        Arc::new(Self(match rules {
            Some(rules) => Some((rules, watch::<NetworkPolicy, _>(runtime).await)),
            None => None,
        }))
    }

    pub async fn limit_egress(&self, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let Some((rules, policies)) = &self.0 else { return Ok(()) };
        let Some(policy) = rules.egress() else { return Ok(()) };
        ctx.share_with(Some(Sharers::Namespace));
        let applied = ctx.ensure(policies, &policy, Lifetime::Owned).await;
        ctx.share_with(None);
        applied.map(drop)
    }

    pub async fn allow_egress_to(
        &self,
        store: &StoreName,
        control_plane: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some((_, policies)) = self.0.as_ref().filter(|(rules, _)| rules.limits_egress()) else { return Ok(()) };
        ctx.ensure(policies, &network_policies::egress_to(store, control_plane), Lifetime::Owned).await?;
        self.limit_egress(ctx).await
    }

    pub async fn revoke_egress_to(
        &self,
        store: &StoreName,
        control_plane: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some((_, policies)) = &self.0 else { return Ok(()) };
        ctx.prune(policies, &store.object_name(control_plane)).await
    }

    /// The policy that an Etcd gets by default must never take it down, so a problem with that one is returned as `Some`.
    pub async fn ensure_for_etcd(
        &self,
        etcd: &Etcd,
        keeps_template: bool,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<Option<Problem>> {
        let Some((rules, policies)) = &self.0 else { return Ok(None) };
        let Some(policy) = rules.etcd(etcd) else { return Ok(None) };
        if rules.limits_egress() {
            ctx.ensure(policies, &policy, Lifetime::Owned).await?;
            return self.limit_egress(ctx).await.map(|()| None);
        }
        // An Etcd that an earlier release has rendered doesn't say whether its clients are on the host's network.
        if keeps_template {
            return Ok(None);
        }
        // A policy of the same name that a user has written takes the place of ours.
        let applied = catch_problem(ctx.ensure(policies, &policy, Lifetime::Owned).await)?;
        Ok(applied.err().filter(|problem| problem.reason != Reason::NotOwned))
    }
}
