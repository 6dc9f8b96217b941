//! Reads and changes a Machine's Node and its pods through the cluster's API.

use std::net::SocketAddr;

use k8s_openapi::{
    api::core::v1::{Node, Pod},
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::target::TargetCluster;
use crate::{
    api::{
        devops::MachineState,
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::host_caches::{self, LIVE_PODS, running_version},
    hosts::{Address, CountOrPercent, LabelsAndTaints, Settings, steps::CRI_SOCKET},
    pki::ClientIdentity,
    render::token,
    runtime::{
        ReconcileContext,
        tenant::{Error, Tenant},
    },
};

pub const UPGRADE_LABEL: &str = "platform.k8s.io/need-upgrade";
/// A Node annotation that lasts from an upgrade's drain until the pods are ready again. Its value says whether the
/// operator cordoned the Node.
const UPGRADING: &str = "matryoshka.onmetal.de/upgrading";
const TOKEN_TTL: SignedDuration = SignedDuration::from_mins(15);
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

pub struct NodeClient {
    api: Result<Tenant, Problem>,
    name: String,
}

fn not_ready(message: String) -> Result<(), Problem> {
    Err(Problem::new(Reason::NodeNotReady, message))
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

impl NodeClient {
    pub fn new(api: Result<Tenant, Problem>, address: &Address) -> Self {
        Self { api, name: address.node_name() }
    }

    fn api(&self) -> Result<&Tenant, Problem> {
        self.api.as_ref().map_err(Clone::clone)
    }

    fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    pub async fn get(&self) -> Result<Option<Node>, Problem> {
        let current_node = self.api()?.get(&self.path()).await.map_err(Error::problem)?;
        current_node
            .map(serde_json::from_value)
            .transpose()
            .map_err(|error| Error::NoAnswer(error.to_string()).problem())
    }

    pub async fn patch(&self, fields: Value) -> Result<(), Problem> {
        self.api()?.merge(&self.path(), &fields).await.map_err(Error::problem)
    }

    pub async fn ensure_labels_and_taints(
        &self,
        desired: &LabelsAndTaints,
        current_node: Option<&Node>,
        ctx: &ReconcileContext,
    ) -> Result<(), Problem> {
        let current_node = current_node.ok_or(Problem::new(Reason::Provisioning, "waiting for the Node"))?;
        let Some(change) = desired.patch(current_node) else { return Ok(()) };
        ctx.check_not_suspended("set the Node's labels and taints")?;
        // The usual cause is that the Node changed since it was read, so the reconcile is retried.
        self.patch(change).await.map_err(|problem| Problem::new(Reason::RequestFailed, problem.message))
    }

    /// Restores labels that a step set, and that a restore or a new registration of the Node removed.
    pub async fn ensure_labels(
        &self,
        change: Value,
        current_node: &Node,
        ctx: &ReconcileContext,
    ) -> Result<(), Problem> {
        let mut wanted = change["metadata"]["labels"].as_object().into_iter().flatten();
        let has_all = wanted.all(|(name, value)| current_node.labels().get(name).is_some_and(|actual| value == actual));
        if has_all || ctx.suspended_by.is_some() { Ok(()) } else { self.patch(change).await }
    }

    pub async fn delete(&self) -> Result<(), Problem> {
        let deleted = self.api()?.delete(&self.path()).await;
        deleted.or_else(|error| if error.is(404) { Ok(()) } else { Err(error.problem()) })
    }

    /// Runs one round of evictions on a cordoned Node. Succeeds once only DaemonSet pods and static pods are left.
    pub async fn evict(&self) -> Result<(), Problem> {
        let (api, mut pods) = (self.api()?, Vec::new());
        let collect = |pod: Pod| {
            let stays = pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()));
            if !stays && pods.len() < 1000 {
                let is_stopping = pod.metadata.deletion_timestamp.is_some();
                pods.push((pod.namespace().unwrap_or_default(), pod.name_any(), is_stopping));
            }
        };
        api.each(&format!("{LIVE_PODS},spec.nodeName={}", self.name), collect).await.map_err(Error::problem)?;
        let mut why = pods.first().map(|(namespace, name, _)| format!("pod {namespace}/{name} is still stopping"));
        for (namespace, name, _) in pods.iter().filter(|(_, _, is_stopping)| !is_stopping) {
            names::check_object_name("a pod's name", name)
                .and(names::check_object_name("a pod's namespace", namespace))?;
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            match api.create(&format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), &eviction).await {
                Err(error) if !error.is(404) => why = Some(format!("pod {namespace}/{name}: {error}")),
                _ => {}
            }
        }
        why.map_or(Ok(()), |why| not_ready(format!("draining: {why}")))
    }
}

pub fn version(node: &Node) -> Option<Version> {
    running_version(&node.status.as_ref()?.node_info.as_ref()?.kubelet_version)
}

pub fn is_upgrading(node: &Node) -> bool {
    node.annotations().contains_key(UPGRADING)
}

pub fn readiness(node: Option<&Node>) -> Result<(), Problem> {
    let Some(node) = node else { return not_ready("the Node has not registered".into()) };
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    match conditions.find(|condition| condition.type_ == "Ready") {
        Some(ready) if ready.status == "True" => Ok(()),
        Some(ready) => {
            let message = ready.message.as_deref().unwrap_or_default();
            let advice = if message.contains("cni") { ". Install a network plugin in the cluster" } else { "" };
            not_ready(format!("the Node is not ready: {message}{advice}"))
        }
        None => not_ready("the Node has not reported yet".into()),
    }
}

/// Keeps the previous values if the Node is gone, because they show that the host once joined.
pub fn report(node: Option<&Node>, state: &mut MachineState) {
    if let Some(status) = node.and_then(|node| node.status.as_ref()) {
        state.addresses = status.addresses.as_ref().map(|addresses| addresses.iter().take(32).cloned().collect());
        state.machine_info = serde_json::from_value(json!(status.node_info)).ok();
    }
}

/// The calls to the cluster's API that a Machine's background job makes. Each method makes one attempt, and its error
/// says what the job is waiting for.
pub struct NodeOperations {
    servers: Vec<SocketAddr>,
    identity: ClientIdentity,
    address: Address,
    version: Version,
    drains: bool,
    max_unready: CountOrPercent,
}

impl NodeOperations {
    pub fn new(target: &TargetCluster, settings: &Settings, address: &Address, version: Version) -> Self {
        let servers = target.servers.clone();
        let identity = target.identity.clone();
        let drains = !settings.skips_drain;
        let max_unready = settings.max_unready;
        Self { servers, identity, address: address.clone(), version, drains, max_unready }
    }

    /// Returns the settings whose change must restart a running job.
    pub fn restart_key(&self) -> String {
        let Self { servers, identity, address, version, drains, max_unready } = self;
        format!("{:?}", (servers, &identity.certificate, address.node_name(), &version.tag, drains, max_unready))
    }

    /// Connects again for each call, because the job may be restarting the API server that answered last.
    async fn node(&self) -> NodeClient {
        NodeClient::new(host_caches::connect_to_any(&self.servers, &self.identity).await, &self.address)
    }

    /// Returns the cluster's kubelet configuration, or null if it can't be read, for example before `kubeadm init`.
    pub async fn kubelet_config(&self) -> Value {
        let Ok(api) = self.node().await.api else { return Value::Null };
        let map = api.get("/api/v1/namespaces/kube-system/configmaps/kubelet-config").await.ok().flatten();
        map.and_then(|map| serde_saphyr::from_str(map["data"]["kubelet"].as_str()?).ok()).unwrap_or_default()
    }

    /// A control-plane host skips the drain if the API is down, because it may be about to create or repair the API.
    pub async fn drain_for_upgrade(&self, is_master: bool) -> Result<(), Problem> {
        let node = self.node().await;
        let current_node = node.get().await.or_else(|problem| if is_master { Ok(None) } else { Err(problem) })?;
        let Some(current_node) =
            current_node.filter(|current_node| version(current_node).is_some_and(|running| running < self.version))
        else {
            return Ok(());
        };
        if !is_upgrading(&current_node) {
            let cordons = self.drains && current_node.spec.is_none_or(|spec| spec.unschedulable != Some(true));
            // kubeadm needs the cri-socket annotation, which a Node loses when it registers again.
            let annotations = json!({UPGRADING: if cordons { "cordoned" } else { "" }, "kubeadm.alpha.kubernetes.io/cri-socket": CRI_SOCKET});
            let mut fields = json!({"metadata": {"annotations": annotations}});
            if cordons {
                fields["spec"]["unschedulable"] = true.into();
            }
            node.patch(fields).await?;
        }
        if self.drains { node.evict().await } else { Ok(()) }
    }

    pub async fn check_node(&self, must_be_ready: bool) -> Result<(), Problem> {
        let current_node = self.node().await.get().await?;
        match current_node.as_ref().and_then(version) {
            Some(running) if running != self.version => not_ready(format!("the Node still reports {running}")),
            Some(_) if !must_be_ready => Ok(()),
            _ => readiness(current_node.as_ref()),
        }
    }

    /// Ends an upgrade: uncordons the Node if the operator cordoned it, and then waits until few enough pods in the
    /// whole cluster are unready, so that the next host isn't drained too early.
    pub async fn resume(&self) -> Result<(), Problem> {
        let node = self.node().await;
        let Some(current_node) = node.get().await?.filter(is_upgrading) else { return Ok(()) };
        if current_node.annotations()[UPGRADING] == "cordoned" {
            node.patch(json!({"metadata": {"annotations": {UPGRADING: ""}}, "spec": {"unschedulable": null}})).await?;
        }
        let (mut total, mut unready, mut example) = (0, 0, String::new());
        let count = |pod: Pod| {
            total += 1;
            if pod.metadata.deletion_timestamp.is_none() && !host_caches::is_ready(&pod) {
                (unready, example) = (unready + 1, full_name(&pod));
            }
        };
        node.api()?.each(LIVE_PODS, count).await.map_err(Error::problem)?;
        let allowed = self.max_unready.of(total);
        if unready > allowed {
            return not_ready(format!(
                "{unready} pods are not ready, such as {example}, and upgrade.strategy.maxUnready allows {allowed}"
            ));
        }
        node.patch(json!({"metadata": {"annotations": {UPGRADING: null}, "labels": {UPGRADE_LABEL: null}}})).await
    }

    pub async fn create_token(&self) -> Result<String, Problem> {
        let minted = token::mint(&format!("For node {}", self.address.node_name()), Timestamp::now() + TOKEN_TTL);
        let (token, secret) = minted.map_err(|error| Problem::new(Reason::StepFailed, error.to_string()))?;
        self.node().await.api()?.create(SECRETS, &json!(secret)).await.map(|()| token).map_err(Error::problem)
    }

    /// Deletes the bootstrap token. Errors are ignored, because the token soon expires by itself.
    pub async fn revoke(&self, token: &str) {
        if let Ok(api) = self.node().await.api() {
            api.delete(&format!("{SECRETS}/bootstrap-token-{}", &token[..6])).await.ok();
        }
    }
}
