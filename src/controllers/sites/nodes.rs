//! Sets the labels, annotations and taints that NodeUnits and NodeGroups give to the Nodes, in batches.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node as NodeObject;
use kube::api::{ApiResource, DynamicObject};
use serde_json::Value;

use super::{Sites, Spec};
use crate::{
    api::problem::{Problem, Reason},
    controllers::observed::Managed,
    render::sites::{self, Node},
    runtime::{BatchWriter, Cache, ReconcileError, Runtime, Summary},
};

const WRITES_AT_ONCE: usize = 8;

struct CachedNode {
    node: Node,
    version: Option<String>,
}

impl Summary for CachedNode {
    fn new(mut object: DynamicObject) -> Self {
        object.data["status"] = serde_json::json!({"conditions": object.data["status"]["conditions"].take()});
        let node = NodeObject { metadata: object.metadata, ..serde_json::from_value(object.data).unwrap_or_default() };
        Self { node: Node::of(&node), version: node.metadata.resource_version }
    }

    fn has_changed_since(&self, earlier: &Self) -> bool {
        self.node != earlier.node
    }
}

/// Keeps the Nodes up to date. They are watched only once the NodeUnit CRD is installed, so that a cluster without
/// sites spends no memory on them.
pub async fn ensure_forever(sites: Arc<Sites>, runtime: Arc<Runtime>) {
    sites.units.installed().await;
    let nodes = Cache::whole(&runtime, ApiResource::erase::<NodeObject>(&())).await;
    let mut writer = BatchWriter::new(&runtime, &["Node", "NodeUnit", "NodeGroup"]);
    loop {
        let needs_retry = write_batch(&sites, &nodes, &writer).await;
        writer.next_batch(needs_retry).await;
    }
}

/// Plans and writes one batch. Returns true if a write failed.
async fn write_batch(sites: &Sites, cache: &Cache<CachedNode>, writer: &BatchWriter) -> bool {
    let nodes = writer.all(cache);
    let units = writer.all(&sites.units);
    let groups = writer.all(&sites.groups);
    // Planning runs on its own thread, because it takes a while for thousands of Nodes.
    let planning = tokio::task::spawn_blocking(move || {
        let planned =
            sites::plan(&Vec::from_iter(nodes.iter().map(|cached| &cached.node)), &decoded(&units), &decoded(&groups));
        (planned, nodes)
    });
    let Ok(((mut layout, changes), nodes)) = planning.await else { return true };
    let writes = changes.into_iter().map(|(index, fields)| write(writer, cache, &nodes[index].node, fields));
    let mut failures: Vec<_> =
        stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).filter_map(std::future::ready).collect().await;
    failures.sort_by_key(|(name, _)| *name);
    for (index, (name, problem)) in failures.iter().enumerate() {
        layout.report_node_failure(name, problem);
        if index == 0 && !problem.reason.is_routine() {
            tracing::warn!(nodes = failures.len(), "{problem}");
        }
    }

    let layout = Arc::new(layout);
    let earlier = std::mem::replace(&mut *sites.layout.lock(), layout.clone());
    changed(&layout.units, &earlier.units).for_each(|name| writer.wake("NodeUnit", name));
    changed(&layout.groups, &earlier.groups).for_each(|name| writer.wake("NodeGroup", name));
    !failures.is_empty()
}

/// Patches a Node. On failure it returns the Node's name and the problem. Any change to the Node since the plan is a
/// conflict, except a heartbeat.
async fn write<'a>(
    writer: &BatchWriter,
    cache: &Cache<CachedNode>,
    node: &'a Node,
    mut fields: Value,
) -> Option<(&'a str, Problem)> {
    let outcome = async {
        let current = cache.get(&(String::new(), node.name.clone())).filter(|current| current.node == *node);
        fields["metadata"]["resourceVersion"] = current.ok_or(ReconcileError::Conflict)?.version.clone().into();
        writer.patch(cache, &node.name, fields).await
    };
    let problem = match outcome.await.err()? {
        ReconcileError::Problem(problem) => problem,
        ReconcileError::Conflict => Problem::new(Reason::RollingOut, "a Node changed during the update; retrying"),
    };
    Some((&node.name, problem))
}

fn decoded<K>(resources: &[Arc<Managed<Spec<K>>>]) -> Vec<&K> {
    resources.iter().filter_map(|object| object.contents.0.as_ref()).collect()
}

fn changed<'a, T: PartialEq>(
    current: &'a BTreeMap<String, T>,
    earlier: &BTreeMap<String, T>,
) -> impl Iterator<Item = &'a String> {
    current.iter().filter(|(name, value)| earlier.get(*name) != Some(value)).map(|(name, _)| name)
}
