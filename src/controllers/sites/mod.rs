//! The controllers for sites. A NodeUnit is a set of Nodes, such as those at one location, and a NodeGroup is a set of
//! NodeUnits. One task computes every Node's labels and taints from all of them, and writes the Nodes. Each reconcile
//! reports its own part of that result, the `Layout`.

mod group;
mod nodes;

use std::sync::Arc;

use kube::{
    Resource, ResourceExt,
    api::{ApiResource, DynamicObject},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::observed::{Contents, Managed};
use crate::{
    api::site::{NodeGroup, NodeUnit, NodeUnitState},
    render::sites::{Layout, describe_missing},
    runtime::{Cache, Controller, ReconcileContext, ReconcileError, ReconcileResult, Report, Runtime, drive},
};

/// A resource without its status, or None if it doesn't decode.
struct Spec<K>(Option<K>);

impl<K: Resource + DeserializeOwned + Send + Sync + 'static> Contents for Spec<K> {
    fn of(mut object: DynamicObject) -> Self {
        object.metadata.managed_fields = None;
        object.data["status"] = ().into();
        // SuperEdge's original CRDs accept a resource without a spec.
        object.data["spec"] = object.data["spec"].as_object().cloned().unwrap_or_default().into();
        Self(object.try_parse().ok())
    }
}

struct Sites {
    units: Arc<Cache<Managed<Spec<NodeUnit>>>>,
    groups: Arc<Cache<Managed<Spec<NodeGroup>>>>,
    /// The units and groups as they were last applied to the Nodes.
    layout: Mutex<Arc<Layout>>,
}

pub async fn start(runtime: &Arc<Runtime>) {
    let sites = Arc::new(Sites {
        units: Cache::whole(runtime, ApiResource::erase::<NodeUnit>(&())).await,
        groups: Cache::whole(runtime, ApiResource::erase::<NodeGroup>(&())).await,
        layout: Mutex::default(),
    });
    tokio::spawn(nodes::ensure_forever(sites.clone(), runtime.clone()));
    drive::<NodeUnit, _>(runtime, sites.clone()).await;
    drive::<NodeGroup, _>(runtime, sites).await;
}

impl Controller<NodeUnit> for Sites {
    type Details = NodeUnitState;
    type Memory = ();

    fn is_suspended(_: &NodeUnit) -> bool {
        false
    }

    async fn reconcile(
        &self,
        resource: &NodeUnit,
        _: &mut ReconcileContext,
        report: &mut Report<NodeUnitState>,
        (): &mut (),
    ) -> ReconcileResult<String> {
        let layout = self.layout.lock().clone();
        // The layout may predate this spec. A conflict retries the reconcile without writing a stale status.
        let unit = layout.units.get(&resource.name_any()).filter(|unit| unit.spec == resource.spec);
        let unit = unit.ok_or(ReconcileError::Conflict)?;
        let with_readiness = |state: bool| unit.members.iter().filter(move |(_, is_ready)| **is_ready == state);
        let [readynodes, notreadynodes]: [Vec<_>; 2] =
            [true, false].map(|state| with_readiness(state).map(|(name, _)| name.clone()).collect());
        let readyrate = Some(format!("{}/{}", readynodes.len(), unit.members.len()));
        report.details = NodeUnitState { readyrate, readynodes, notreadynodes };
        let missing = describe_missing(&unit.spec.nodes, |node| unit.members.contains_key(node), "Node");
        let message = format!("spec.setnode and spec.unschedulable are applied to every member Node{missing}");
        unit.problem.clone().map_or(Ok(message), |problem| Err(problem.into()))
    }
}
