//! Applies the NetworkPolicies, if they are enabled. Call these methods before creating a pod.

use std::sync::Arc;

use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::observed::{Managed, watch};
use crate::{
    api::matryoshka::Etcd,
    lifecycle::StoreName,
    render::network_policies::{self, Rules},
    runtime::{Cache, Lifetime, ReconcileContext, ReconcileResult, Runtime, Sharers},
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
        ctx.share_with(Some(Sharers::Namespace));
        let applied = ctx.ensure(policies, &rules.egress(), Lifetime::Owned).await;
        ctx.share_with(None);
        applied.map(drop)
    }

    pub async fn allow_egress_to(
        &self,
        store: &StoreName,
        control_plane: &str,
        ctx: &mut ReconcileContext,
    ) -> ReconcileResult<()> {
        let Some((_, policies)) = &self.0 else { return Ok(()) };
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

    pub async fn ensure_for_etcd(&self, etcd: &Etcd, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        let Some((rules, policies)) = &self.0 else { return Ok(()) };
        ctx.ensure(policies, &rules.etcd(etcd), Lifetime::Owned).await?;
        self.limit_egress(ctx).await
    }
}
