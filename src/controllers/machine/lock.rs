//! A lock that lets only one host per cluster be disrupted at a time. It is a ConfigMap that the holding Machine owns.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, core::ObjectMeta};

use crate::{
    api::{
        devops::Machine,
        names::{self, APP_LABEL, Limit},
        problem::{Problem, Reason},
    },
    controllers::host_caches::HostCaches,
    runtime::{Lifetime, ReconcileContext, ReconcileResult},
};

pub struct NodeLock<'a> {
    caches: &'a HostCaches,
    lock: ConfigMap,
}

impl<'a> NodeLock<'a> {
    pub fn of(caches: &'a HostCaches, machine: &Machine) -> Self {
        let cluster = &machine.spec.cluster_name;
        let metadata = ObjectMeta {
            name: Some(names::fit(&format!("{cluster}-node-turn"), Limit::Deployment)),
            labels: Some([(APP_LABEL.into(), names::app_label("Cluster", cluster))].into()),
            ..Default::default()
        };
        Self { caches, lock: ConfigMap { metadata, ..Default::default() } }
    }

    pub fn is_held(&self, ctx: &mut ReconcileContext) -> bool {
        ctx.cached(&self.caches.shared.config_maps, &self.lock.name_any()).is_some_and(|lock| ctx.owns(&lock.ownership))
    }

    pub async fn acquire(&self, ctx: &mut ReconcileContext) -> ReconcileResult<Result<(), Problem>> {
        let maps = &self.caches.shared.config_maps;
        let lock = ctx.get(maps, &self.lock.name_any()).await?;
        if let Some(lock) = lock.filter(|lock| !ctx.owns(&lock.ownership)) {
            let message = format!("hosts change one at a time, and the lock is held by {}", lock.ownership.holder());
            return Ok(Err(Problem::new(Reason::WaitingForTurn, message)));
        }
        match ctx.check_not_suspended("upgrade the host") {
            Ok(()) => ctx.ensure(maps, &self.lock, Lifetime::Owned).await.map(|_| Ok(())),
            refusal => Ok(refusal),
        }
    }

    pub async fn release(&self, ctx: &mut ReconcileContext) -> ReconcileResult<()> {
        ctx.prune(&self.caches.shared.config_maps, &self.lock.name_any()).await
    }
}
