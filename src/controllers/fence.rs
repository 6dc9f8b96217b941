//! Keeps the NetworkPolicies, where the platform wants them. Call before making a pod.

use std::sync::Arc;

use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::observed::{Written, watch};
use crate::{
    api::matryoshka::Etcd,
    render::{
        control_plane::shared_store::StoreName,
        fence::{self, Rules},
    },
    runtime::{Cache, Halt, Lifetime, Pass, Runtime, Sharers},
};

/// Without rules it needs no right to the kind.
pub struct Fence(Option<(Rules, Arc<Cache<Written<()>>>)>);

impl Fence {
    pub async fn start(runtime: &Arc<Runtime>, rules: Option<Rules>) -> Arc<Self> {
        Arc::new(Self(match rules {
            Some(rules) => Some((rules, watch::<NetworkPolicy, _>(runtime).await)),
            None => None,
        }))
    }

    pub async fn limit_egress(&self, pass: &mut Pass) -> Result<(), Halt> {
        let Some((rules, policies)) = &self.0 else { return Ok(()) };
        pass.share_with(Some(Sharers::Namespace));
        let kept = pass.ensure(policies, &rules.egress(), Lifetime::Owned).await;
        pass.share_with(None);
        kept.map(drop)
    }

    pub async fn open_to(&self, store: &StoreName, control_plane: &str, pass: &mut Pass) -> Result<(), Halt> {
        let Some((_, policies)) = &self.0 else { return Ok(()) };
        pass.ensure(policies, &fence::egress_to(store, control_plane), Lifetime::Owned).await?;
        self.limit_egress(pass).await
    }

    pub async fn close_to(&self, store: &StoreName, control_plane: &str, pass: &mut Pass) -> Result<(), Halt> {
        let Some((_, policies)) = &self.0 else { return Ok(()) };
        pass.prune(policies, &store.object_name(control_plane)).await
    }

    pub async fn surround(&self, etcd: &Etcd, pass: &mut Pass) -> Result<(), Halt> {
        let Some((rules, policies)) = &self.0 else { return Ok(()) };
        pass.ensure(policies, &rules.etcd(etcd), Lifetime::Owned).await?;
        self.limit_egress(pass).await
    }
}
