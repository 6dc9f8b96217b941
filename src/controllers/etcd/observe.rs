//! Reads the StatefulSet, pods and volume claims of one Etcd.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::api::DynamicObject;
use serde_json::Value;

use super::{Etcds, probe};
use crate::{
    controllers::{
        observed::{Contents, Managed, PodState, VolumeClaim, rollout},
        placement::Placement,
    },
    etcd::Volume,
    render::{
        etcd::{self, Plan},
        quantity,
    },
    runtime::{ReconcileContext, ReconcileResult},
};

pub struct StatefulSetState {
    pub replicas: usize,
    /// This is None until the StatefulSet controller has seen the latest template.
    pub revision: Option<String>,
    pub image: Option<String>,
    pub checksum: Value,
    /// Whether the pods have the preStop hook, which leaves time to move the leadership away.
    pub delays_stop: bool,
    /// The size and StorageClass of new volumes, or None if storage is ephemeral.
    pub template: Option<(u64, Option<String>)>,
}

impl Contents for StatefulSetState {
    fn of(object: DynamicObject) -> Self {
        let checksum = rollout::checksum(&object.data);
        let set: StatefulSet = object.try_parse().unwrap_or_default();
        let spec = set.spec.unwrap_or_default();
        let status = set.status.unwrap_or_default();
        let claim = spec.volume_claim_templates.into_iter().flatten().find_map(|claim| claim.spec);
        let main = spec.template.spec.and_then(|pod| pod.containers.into_iter().next()).unwrap_or_default();
        Self {
            replicas: spec.replicas.unwrap_or(1).unsigned_abs() as usize,
            revision: if status.observed_generation >= set.metadata.generation { status.update_revision } else { None },
            image: main.image,
            delays_stop: main.lifecycle.is_some(),
            checksum,
            template: claim.map(|claim| {
                let size = claim.resources.and_then(|resources| quantity::bytes(resources.requests?.get("storage")?));
                (size.unwrap_or(0), claim.storage_class_name)
            }),
        }
    }
}

/// The objects of one Etcd. Pods and claims are keyed by ordinal.
pub struct Observed {
    pub set: Option<Arc<Managed<StatefulSetState>>>,
    pub pods: BTreeMap<usize, Arc<PodState>>,
    pub claims: BTreeMap<usize, Arc<VolumeClaim>>,
}

impl Observed {
    /// Counts a pod for every retained volume, so that the members can form a quorum even without a StatefulSet.
    pub fn pod_count(&self) -> usize {
        let count_for_volumes = self
            .claims
            .iter()
            .filter(|(_, claim)| claim.may_hold_data && !claim.is_terminating)
            .map(|(ordinal, _)| ordinal + 1)
            .max();
        self.set.as_ref().map(|set| set.contents.replicas).max(count_for_volumes).unwrap_or(1).clamp(1, 5)
    }

    pub fn placement(&self) -> Placement<'_> {
        let running = self.pods.iter().filter(|(_, pod)| !pod.is_finished);
        Placement::new(running.filter_map(|(ordinal, pod)| Some((*ordinal, pod.node.as_deref()?))))
    }

    pub fn is_all_empty(&self) -> bool {
        (0..self.pod_count())
            .all(|ordinal| self.pods.get(&ordinal).is_some_and(|pod| probe::volume(pod) == Volume::Empty))
    }
}

impl Etcds {
    pub(super) async fn observe(&self, plan: &Plan<'_>, ctx: &mut ReconcileContext) -> ReconcileResult<Observed> {
        let set = ctx.get(&self.sets, &plan.name).await?;
        ctx.check_owned("StatefulSet", &plan.name, set.as_ref().map(|set| &set.ownership))?;
        let pods = ctx.group(&self.caches.pods, &plan.app);
        let claims = ctx.group(&self.caches.claims, &plan.app);
        let ordinal_of =
            |name: &str, expected: &dyn Fn(usize) -> String| etcd::ordinal(name).filter(|n| expected(*n) == name);
        let pod = |pod: Arc<PodState>| Some((ordinal_of(&pod.name, &|n| plan.pod_name(n))?, pod));
        let claim =
            |claim: Arc<VolumeClaim>| Some((ordinal_of(&claim.name, &|n| etcd::claim_name(&plan.name, n))?, claim));
        Ok(Observed {
            set,
            pods: pods.into_iter().filter_map(pod).collect(),
            claims: claims.into_iter().filter_map(claim).collect(),
        })
    }
}
