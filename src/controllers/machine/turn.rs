//! Lets one host of a cluster be disturbed at a time. The turn is a ConfigMap, which goes with the Machine that has it.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, core::ObjectMeta};

use crate::{
    api::{
        devops::Machine,
        problem::{Problem, Reason},
    },
    controllers::fleet::Fleet,
    render::names::{self, APP_LABEL, Limit},
    runtime::{Halt, Lifetime, Pass},
};

pub struct Turn<'a> {
    fleet: &'a Fleet,
    lock: ConfigMap,
}

impl<'a> Turn<'a> {
    pub fn of(fleet: &'a Fleet, machine: &Machine) -> Self {
        let cluster = &machine.spec.cluster_name;
        let metadata = ObjectMeta {
            name: Some(names::fit(&format!("{cluster}-node-turn"), Limit::Deployment)),
            labels: Some([(APP_LABEL.into(), names::app_label("Cluster", cluster))].into()),
            ..Default::default()
        };
        Self { fleet, lock: ConfigMap { metadata, ..Default::default() } }
    }

    pub fn is_held(&self, pass: &mut Pass) -> bool {
        pass.cached(&self.fleet.common.config_maps, &self.lock.name_any()).is_some_and(|lock| pass.owns(&lock.claim))
    }

    pub async fn take(&self, pass: &mut Pass) -> Result<Result<(), Problem>, Halt> {
        let maps = &self.fleet.common.config_maps;
        let lock = pass.get(maps, &self.lock.name_any()).await?;
        if let Some(lock) = lock.filter(|lock| !pass.owns(&lock.claim)) {
            let message = format!("hosts change one at a time, and it is the turn of {}", lock.claim.holder());
            return Ok(Err(Problem::new(Reason::WaitingForTurn, message)));
        }
        match pass.check_active("upgrade the host") {
            Ok(()) => pass.ensure(maps, &self.lock, Lifetime::Owned).await.map(|_| Ok(())),
            refusal => Ok(refusal),
        }
    }

    pub async fn end(&self, pass: &mut Pass) -> Result<(), Halt> {
        pass.prune(&self.fleet.common.config_maps, &self.lock.name_any()).await
    }
}
