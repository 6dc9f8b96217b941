//! Finds the Node that has an address. Kubelets' certificates aren't verified, so whoever carries the connection to a
//! kubelet can pose as that kubelet. Only the agent on the same node may therefore carry it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use http::{Request, header::ACCEPT, uri::Authority};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::{Sidecar, agents::Agent};
use crate::net::within;

/// The API server reuses its connections, so listing the Nodes on demand is cheaper than watching them.
const MAX_AGE: Duration = Duration::from_secs(2);
/// The table that kubectl prints is a small part of the Nodes' size. The API server's cache answers even without etcd.
const TABLE_PATH: &str = "/api/v1/nodes?includeObject=None&resourceVersion=0";
const TABLE_TYPE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const KUBELET_PORT: u16 = 10250;
/// The API server dials a kubelet at one of these.
const ADDRESS_COLUMNS: [&str; 3] = ["Name", "Internal-IP", "External-IP"];

#[derive(Default)]
pub struct NodeCache(Mutex<Option<(Instant, NodeAddresses)>>);

/// The names of the Nodes that have each address or hostname.
#[derive(Default)]
struct NodeAddresses(BTreeMap<String, BTreeSet<String>>);

#[derive(Deserialize)]
struct Table {
    #[serde(rename = "columnDefinitions")]
    columns: Vec<Column>,
    rows: Option<Vec<Row>>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
}

#[derive(Deserialize)]
struct Row {
    cells: Vec<String>,
}

/// Gives all spellings of an address or a hostname the same text.
fn normalize(host: &str) -> String {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    address.map_or_else(|_| host.to_lowercase(), |address| address.to_canonical().to_string())
}

impl NodeAddresses {
    fn of(table: Table) -> Self {
        let mut addresses = Self::default();
        for Row { cells } in table.rows.unwrap_or_default() {
            let named_cells = table.columns.iter().zip(&cells);
            for (_, host) in named_cells.filter(|(column, _)| ADDRESS_COLUMNS.contains(&column.name.as_str())) {
                addresses.0.entry(normalize(host)).or_default().insert(cells[0].clone());
            }
        }
        addresses
    }

    /// A kubelet writes its own Node's addresses, so of two Nodes with the same address, either may be lying.
    fn node_of(&self, host: &str) -> anyhow::Result<Option<String>> {
        match self.0.get(&normalize(host)).into_iter().flatten().collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [node] => Ok(Some(node.clone())),
            [first, second, ..] => bail!(
                "the Nodes {first} and {second} both have the address {host}; delete a Node that is gone, or give each \
                 its own address"
            ),
        }
    }
}

impl Sidecar {
    /// Returns the Node that has the target's address or hostname. The sidecar has no credentials of its own, so it lists
    /// the Nodes with the token of one of the `agents`. If that fails, the last list is used.
    pub(super) async fn node_of(&self, target: &Authority, agents: &[Arc<Agent>]) -> anyhow::Result<Option<String>> {
        let mut cache = self.nodes.0.lock().await;
        if cache.as_ref().is_none_or(|(listed_at, _)| listed_at.elapsed() > MAX_AGE) {
            let listed = within(2, "the request", Box::pin(self.list_nodes(agents))).await;
            match listed.or_else(|error| cache.take().map(|(_, last)| last).ok_or(error)) {
                Ok(addresses) => *cache = Some((Instant::now(), addresses)),
                Err(error) if target.port_u16() == Some(KUBELET_PORT) => {
                    return Err(error.context("couldn't list the Nodes"));
                }
                // Other targets go ahead, because creating the agents' right to list Nodes may itself call a webhook.
                Err(_) => {}
            }
        }
        cache.as_ref().map_or(Ok(None), |(_, addresses)| addresses.node_of(target.host()))
    }

    async fn list_nodes(&self, agents: &[Arc<Agent>]) -> anyhow::Result<NodeAddresses> {
        let authorization = agents.first().context("no agent has given a token")?.authorization.lock().clone();
        let request = Request::get(TABLE_PATH).header(ACCEPT, TABLE_TYPE);
        let (status, body) = self.ask_api_server(request, &authorization, "").await?;
        ensure!(status.is_success(), "the API server answered {status}");
        Ok(NodeAddresses::of(serde_json::from_slice(&body)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::yaml;

    #[test]
    fn an_address_has_one_node_or_is_refused() {
        let addresses = NodeAddresses::of(yaml(
            "{columnDefinitions: [{name: Name}, {name: Version}, {name: Internal-IP}, {name: External-IP}], rows: [
                {cells: [10.0.0.1, v1, 10.0.0.1, <none>]}, {cells: [b, v1, 'fd00:0::2', 10.0.0.3]}, {cells: [c, v1, '::ffff:10.0.0.3', <none>]}]}",
        ));
        let node_of = |host| addresses.node_of(host).unwrap();
        assert_eq!(node_of("10.0.0.1").as_deref(), Some("10.0.0.1"));
        assert_eq!([node_of("[fd00::2]"), node_of("B")], [Some("b".into()), Some("b".into())]);
        assert_eq!([node_of("10.0.0.9"), node_of("v1")], [None, None]);
        assert!(addresses.node_of("10.0.0.3").unwrap_err().to_string().contains("the Nodes b and c both"));
    }
}
