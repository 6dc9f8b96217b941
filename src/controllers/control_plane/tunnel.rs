//! Finds out whether the tunnel works, by asking kubelets for their health through every API server. The tunnel carries
//! an API server's connections to the tenant's nodes, for logs and exec.

use std::{net::SocketAddr, time::Duration};

use futures::future::join_all;

use super::Outcome;
use crate::{
    api::{
        names,
        problem::{Problem, Reason},
    },
    pki::ClientIdentity,
    runtime::tenant::{Error, Tenant},
};

pub const POLL: Duration = Duration::from_secs(15);
/// In a larger cluster, each probe continues where the last one ended.
const NODES_PER_PROBE: usize = 5;

#[derive(Default)]
pub struct ProbeCursor {
    /// The name of the node at which the next probe starts. It stays at a node that fails.
    next_node: String,
}

/// Returns None while no node is ready.
pub async fn probe(
    tenant: &Tenant,
    servers: &[(String, SocketAddr)],
    identity: &ClientIdentity,
    cursor: &mut ProbeCursor,
) -> Option<Outcome> {
    let down = |message| Some(Err(Problem::new(Reason::TunnelDown, message)));
    let mut nodes = match tenant.nodes("Status").await {
        Ok(nodes) => nodes,
        Err(error) => return down(format!("the nodes can't be listed: {error}")),
    };
    nodes.retain(|(name, status)| status.starts_with("Ready") && names::check_object_name("", name).is_ok());
    let start = nodes.iter().position(|(name, _)| *name >= cursor.next_node).unwrap_or(0);
    nodes.rotate_left(start);
    let (next_node, _) = nodes.get(NODES_PER_PROBE).or(nodes.first())?;
    cursor.next_node.clone_from(next_node);

    let pairs =
        nodes.iter().take(NODES_PER_PROBE).flat_map(|(node, _)| servers.iter().map(move |server| (node, server)));
    let check_kubelet = |(node, (pod, address)): (&'_ String, &'_ (String, SocketAddr))| {
        let node = node.clone();
        let pod = pod.clone();
        let client = Tenant::new(*address, "kubernetes", identity);
        async move {
            let answer = async { client?.check(&format!("/api/v1/nodes/{node}/proxy/healthz")).await };
            answer.await.err().map(|error: Error| (node, pod, error))
        }
    };
    let attempts: Vec<_> = pairs.map(check_kubelet).collect();
    match join_all(attempts).await.into_iter().flatten().next() {
        Some((node, pod, error)) => {
            let message = format!("pod {pod} can't reach the kubelet of node {node:?}, so logs and exec fail: {error}");
            cursor.next_node = node;
            down(message)
        }
        None => Some(Ok("Every API server reaches the kubelets".into())),
    }
}
