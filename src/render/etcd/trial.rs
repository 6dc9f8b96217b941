//! Renders the pods that test a change to a member before the operator makes it.

use k8s_openapi::api::core::v1::{
    EphemeralVolumeSource, NodeSelectorRequirement, PersistentVolumeClaimTemplate, PersistentVolumeClaimVolumeSource,
    Pod, PodAffinityTerm, PodSpec, Volume,
};
use serde_json::json;

use super::{Plan, claim_name};
use crate::{api::problem::Problem, etcd::Move, render::pod, util::hash::sha256};

impl Plan<'_> {
    /// Returns a pod that succeeds only if a member's pod would be admitted and scheduled, its image pulled and its
    /// flags accepted. The pod lists the member's volume claim without mounting it, so that it is scheduled like that
    /// member.
    pub fn trial(&self, app: &str, ordinal: usize, volume_size: u64) -> Result<Pod, Problem> {
        Ok(self.trial_pod("trial", app, self.trial_spec(volume_size, Some(self.volume_of(ordinal)))?))
    }

    /// Returns a pod that asks the scheduler whether the member could move, with a new volume or with its own.
    ///
    /// The scheduler has no dry run, and a pod that it placed would use up the volume that the member needs. So this pod
    /// requires an affinity that no pod satisfies. The scheduler checks that after taints, resources and volumes, and so
    /// blames it only for nodes that have room.
    pub fn placement_trial(
        &self,
        app: &str,
        wanted: &Move<'_>,
        has_new_volume: bool,
        volume_size: u64,
    ) -> Result<Pod, Problem> {
        let data = if has_new_volume { self.new_volume() } else { self.volume_of(wanted.ordinal) };
        let mut spec = self.trial_spec(volume_size, (!self.storage.ephemeral).then_some(data))?;
        let affinity = spec.affinity.get_or_insert_default();
        let required = &mut affinity.node_affinity.get_or_insert_default();
        let terms = &mut required.required_during_scheduling_ignored_during_execution.get_or_insert_default();
        let terms = &mut terms.node_selector_terms;
        terms.resize_with(terms.len().max(1), Default::default);
        for term in terms {
            term.match_fields.get_or_insert_default().extend(wanted.excluded_nodes.iter().copied().map(other_node));
        }
        let unsatisfiable = PodAffinityTerm {
            topology_key: "kubernetes.io/hostname".into(),
            label_selector: Some(pod::app_selector("no-such-pod")),
            ..Default::default()
        };
        let pod_affinity = affinity.pod_affinity.get_or_insert_default();
        pod_affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default().push(unsatisfiable);
        Ok(self.trial_pod("placement", app, spec))
    }

    /// Returns whether the overlay requires something of the pods beside a member, which a placement trial can't test.
    pub fn has_required_pod_rules(&self, volume_size: u64) -> Result<bool, Problem> {
        let pod = self.members(1, volume_size)?.pod();
        let affinity = pod.affinity.unwrap_or_default();
        let required = [
            affinity.pod_affinity.and_then(|rules| rules.required_during_scheduling_ignored_during_execution),
            affinity.pod_anti_affinity.and_then(|rules| rules.required_during_scheduling_ignored_during_execution),
        ];
        let mut spread = pod.topology_spread_constraints.into_iter().flatten();
        Ok(required.into_iter().flatten().any(|terms| !terms.is_empty())
            || spread.any(|constraint| constraint.when_unsatisfiable == "DoNotSchedule"))
    }

    fn volume_of(&self, ordinal: usize) -> Volume {
        let claim = PersistentVolumeClaimVolumeSource { claim_name: claim_name(&self.name, ordinal), read_only: None };
        Volume { name: "data".into(), persistent_volume_claim: Some(claim), ..Default::default() }
    }

    /// Returns a volume like a member's, whose claim Kubernetes creates and deletes with the pod.
    fn new_volume(&self) -> Volume {
        let template = PersistentVolumeClaimTemplate { metadata: None, spec: self.claim(0).spec.unwrap_or_default() };
        let ephemeral = EphemeralVolumeSource { volume_claim_template: Some(template) };
        Volume { name: "data".into(), ephemeral: Some(ephemeral), ..Default::default() }
    }

    fn trial_spec(&self, volume_size: u64, data: Option<Volume>) -> Result<PodSpec, Problem> {
        let mut pod = self.members(1, volume_size)?.pod();
        pod.containers.truncate(1);
        let main = &mut pod.containers[0];
        main.command.get_or_insert_default().push("--version".into());
        main.ports = None;
        main.readiness_probe = None;
        main.liveness_probe = None;
        main.volume_mounts.get_or_insert_default().retain(|mount| mount.name != "data");
        pod.volumes.get_or_insert_default().extend(data);
        // The trial runs while the member still does, so rules that keep members apart must not apply to it.
        pod.affinity.iter_mut().for_each(|affinity| affinity.pod_anti_affinity = None);
        pod.init_containers = None;
        pod.topology_spread_constraints = None;
        pod.restart_policy = Some("Never".into());
        Ok(pod)
    }

    fn trial_pod(&self, purpose: &str, app: &str, spec: PodSpec) -> Pod {
        let name = format!("{}-{purpose}-{:.4}", self.name, hex::encode(sha256(json!(spec).to_string().as_bytes())));
        Pod { metadata: pod::run_once_metadata(name, pod::app_labels(app)), spec: Some(spec), status: None }
    }
}

/// A requirement on a field takes only one value.
fn other_node(node: &str) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: "metadata.name".into(), operator: "NotIn".into(), values: Some(vec![node.into()]) }
}
