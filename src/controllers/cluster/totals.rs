//! Sums the resources of a Cluster's Nodes and the requests of their pods, for the Cluster's status.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{Container, Node, Pod, PodSpec},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{api::devops::Totals, controllers::host_caches::LIVE_PODS, render::quantity, runtime::tenant::Tenant};

/// Well within a reconcile's timeout. A cluster that is too large to count in time keeps its previous totals.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Limits the number of resource names, because a tenant can invent any number of them.
const MAX_RESOURCE_NAMES: usize = 64;

/// Quantities by resource name, in thousandths.
#[derive(Clone, Default)]
struct Amounts(BTreeMap<String, u128>);

impl Amounts {
    fn combine(&mut self, more: impl IntoIterator<Item = (String, u128)>, operation: fn(u128, u128) -> u128) {
        for (name, amount) in more {
            if self.0.len() < MAX_RESOURCE_NAMES || self.0.contains_key(&name) {
                self.0.entry(name).and_modify(|sum| *sum = operation(*sum, amount)).or_insert(amount);
            }
        }
    }

    fn add(&mut self, more: Option<&BTreeMap<String, Quantity>>) {
        let read = |(name, amount): (&String, &Quantity)| Some((name.clone(), quantity::thousandths(amount)?));
        self.combine(more.into_iter().flatten().filter_map(read), u128::saturating_add);
    }

    fn quantities(self) -> BTreeMap<String, Quantity> {
        let text = |amount: u128| match amount {
            _ if !amount.is_multiple_of(1000) => format!("{amount}m"),
            1.. if amount.is_multiple_of(1000 << 20) => format!("{}Mi", amount / (1000 << 20)),
            1.. if amount.is_multiple_of(1000 << 10) => format!("{}Ki", amount / (1000 << 10)),
            _ => (amount / 1000).to_string(),
        };
        self.0.into_iter().map(|(name, amount)| (name, Quantity(text(amount)))).collect()
    }
}

/// Returns a pod's requests as the scheduler counts them: the peak, where sidecars run beside all later containers.
fn requests(pod: &PodSpec) -> Amounts {
    let requests_of = |container: &Container| container.resources.as_ref()?.requests.clone();
    let (mut running, mut peak) = (Amounts::default(), Amounts::default());
    for container in pod.init_containers.iter().flatten() {
        let mut while_running = running.clone();
        while_running.add(requests_of(container).as_ref());
        peak.combine(while_running.0.clone(), u128::max);
        if container.restart_policy.as_deref() == Some("Always") {
            running = while_running;
        }
    }
    pod.containers.iter().for_each(|container| running.add(requests_of(container).as_ref()));
    peak.combine(running.0, u128::max);
    peak.add(pod.overhead.as_ref());
    peak.combine([("pods".into(), 1000)], u128::max);
    peak
}

pub async fn count(api: &Tenant) -> Option<Totals> {
    let [mut capacity, mut allocatable, mut allocated] = <[Amounts; 3]>::default();
    let counting = async {
        let add_node = |node: Node| {
            let status = node.status.unwrap_or_default();
            capacity.add(status.capacity.as_ref());
            allocatable.add(status.allocatable.or(status.capacity).as_ref());
        };
        api.each("/api/v1/nodes?", add_node).await?;
        let add_pod = |pod: Pod| allocated.combine(requests(&pod.spec.unwrap_or_default()).0, u128::saturating_add);
        api.each(&format!("{LIVE_PODS},spec.nodeName!="), add_pod).await
    };
    tokio::time::timeout(TIMEOUT, counting).await.ok()?.ok()?;
    Some(Totals {
        capacity: capacity.quantities(),
        allocatable: allocatable.quantities(),
        allocated: allocated.quantities(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn a_pod_counts_with_its_peak_requests() {
        let pod = yaml(
            "{initContainers: [{name: s, restartPolicy: Always, resources: {requests: {cpu: 100m, memory: 1Mi}}},
                               {name: i, resources: {requests: {cpu: '2'}}}],
              containers: [{name: a, resources: {requests: {cpu: '0.3', memory: 1Gi}}}, {name: b}], overhead: {cpu: 50m}}",
        );
        assert_eq!(requests(&pod).quantities(), yaml("{cpu: 2150m, memory: 1025Mi, pods: '1'}"));
    }
}
