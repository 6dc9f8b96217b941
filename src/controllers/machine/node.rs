//! A Machine's Node, and its pods, through the cluster's API.

use std::net::SocketAddr;

use k8s_openapi::{
    api::core::v1::{Node as NodeObject, Pod},
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::target::Target;
use crate::{
    api::{
        devops::MachineState,
        names,
        problem::{Problem, Reason},
        version::Version,
    },
    controllers::host_caches::{self, LIVE_PODS, running_version},
    hosts::{Address, Allowance, Marks, Settings, steps::CRI_SOCKET},
    pki::ClientIdentity,
    render::token,
    runtime::{
        ReconcileContext,
        tenant::{Error, Tenant},
    },
};

pub const UPGRADE_LABEL: &str = "platform.k8s.io/need-upgrade";
/// On a Node from before its drain until its pods are back. It says whether we cordoned it.
const UPGRADING: &str = "matryoshka.onmetal.de/upgrading";
const TOKEN_LIFE: SignedDuration = SignedDuration::from_mins(15);
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

pub struct Node {
    api: Result<Tenant, Problem>,
    name: String,
}

fn wait(message: String) -> Result<(), Problem> {
    Err(Problem::new(Reason::NodeNotReady, message))
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

impl Node {
    pub fn new(api: Result<Tenant, Problem>, address: &Address) -> Self {
        Self { api, name: address.node_name() }
    }

    fn api(&self) -> Result<&Tenant, Problem> {
        self.api.as_ref().map_err(Clone::clone)
    }

    fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    pub async fn look(&self) -> Result<Option<NodeObject>, Problem> {
        let found = self.api()?.get(&self.path()).await.map_err(Error::problem)?;
        found.map(serde_json::from_value).transpose().map_err(|error| Error::NoAnswer(error.to_string()).problem())
    }

    pub async fn change(&self, fields: Value) -> Result<(), Problem> {
        self.api()?.merge(&self.path(), &fields).await.map_err(Error::problem)
    }

    pub async fn mark(&self, marks: &Marks, found: Option<&NodeObject>, ctx: &ReconcileContext) -> Result<(), Problem> {
        let found = found.ok_or(Problem::new(Reason::Provisioning, "waiting for the Node"))?;
        let Some(change) = marks.change(found) else { return Ok(()) };
        ctx.check_not_suspended("set the Node's labels and taints")?;
        // Most often the Node has changed since it was read.
        self.change(change).await.map_err(|problem| Problem::new(Reason::RequestFailed, problem.message))
    }

    /// Puts back what a step has set, and a restore or a new registration has taken off.
    pub async fn keep_labels(&self, change: Value, found: &NodeObject, ctx: &ReconcileContext) -> Result<(), Problem> {
        let mut wanted = change["metadata"]["labels"].as_object().into_iter().flatten();
        match wanted.all(|(name, value)| found.labels().get(name).is_some_and(|has| value == has))
            || ctx.check_not_suspended("").is_err()
        {
            true => Ok(()),
            false => self.change(change).await,
        }
    }

    pub async fn delete(&self) -> Result<(), Problem> {
        self.api()?
            .delete(&self.path())
            .await
            .or_else(|error| if error.is(404) { Ok(()) } else { Err(error.problem()) })
    }

    /// One round of evictions on a cordoned Node. It succeeds once only pods are left that would come straight back.
    pub async fn evict(&self) -> Result<(), Problem> {
        let (api, mut pods) = (self.api()?, Vec::new());
        let note = |pod: Pod| {
            let stays = pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()));
            if !stays && pods.len() < 1000 {
                pods.push((
                    pod.namespace().unwrap_or_default(),
                    pod.name_any(),
                    pod.metadata.deletion_timestamp.is_some(),
                ));
            }
        };
        api.each(&format!("{LIVE_PODS},spec.nodeName={}", self.name), note).await.map_err(Error::problem)?;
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
        why.map_or(Ok(()), |why| wait(format!("draining: {why}")))
    }
}

pub fn version(node: &NodeObject) -> Option<Version> {
    running_version(&node.status.as_ref()?.node_info.as_ref()?.kubelet_version)
}

pub fn is_upgrading(node: &NodeObject) -> bool {
    node.annotations().contains_key(UPGRADING)
}

pub fn readiness(node: Option<&NodeObject>) -> Result<(), Problem> {
    let Some(node) = node else { return wait("the Node has not registered".into()) };
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    match conditions.find(|condition| condition.type_ == "Ready") {
        Some(ready) if ready.status == "True" => Ok(()),
        Some(ready) => {
            let said = ready.message.as_deref().unwrap_or_default();
            let cure = if said.contains("cni") { ". Install a network plugin in the cluster" } else { "" };
            wait(format!("the Node is not ready: {said}{cure}"))
        }
        None => wait("the Node has not reported yet".into()),
    }
}

/// What was known stays if the Node is gone, as it tells that the host once joined.
pub fn report(node: Option<&NodeObject>, state: &mut MachineState) {
    if let Some(status) = node.and_then(|node| node.status.as_ref()) {
        state.addresses = status.addresses.as_ref().map(|all| all.iter().take(32).cloned().collect());
        state.machine_info = serde_json::from_value(json!(status.node_info)).ok();
    }
}

/// What a job does through the cluster's API. Each is one try, whose error says what it waits for.
pub struct Duties {
    servers: Vec<SocketAddr>,
    identity: ClientIdentity,
    address: Address,
    version: Version,
    drains: bool,
    max_unready: Allowance,
}

impl Duties {
    pub fn new(target: &Target, settings: &Settings, address: &Address, version: Version) -> Self {
        let (servers, identity) = (target.servers.clone(), target.identity.clone());
        Self {
            servers,
            identity,
            address: address.clone(),
            version,
            drains: !settings.skips_drain,
            max_unready: settings.max_unready,
        }
    }

    /// All that a running job must start again to learn of.
    pub fn terms(&self) -> String {
        let Self { servers, identity, address, version, drains, max_unready } = self;
        format!("{:?}", (servers, &identity.certificate, address.node_name(), &version.tag, drains, max_unready))
    }

    /// Anew each time, as the job may be restarting the API server that answered last.
    async fn node(&self) -> Node {
        Node::new(host_caches::answering(&self.servers, &self.identity).await, &self.address)
    }

    /// Returns what kubeadm would give the kubelet, or null if that can't be read, as before the cluster is founded.
    pub async fn kubelet_config(&self) -> Value {
        let Ok(api) = self.node().await.api else { return Value::Null };
        let map = api.get("/api/v1/namespaces/kube-system/configmaps/kubelet-config").await.ok().flatten();
        map.and_then(|map| serde_saphyr::from_str(map["data"]["kubelet"].as_str()?).ok()).unwrap_or_default()
    }

    /// With no API there is nothing to drain: the host may be about to found the cluster, or to mend it.
    pub async fn drain_for_upgrade(&self, is_master: bool) -> Result<(), Problem> {
        let node = self.node().await;
        let found = node.look().await.or_else(|problem| if is_master { Ok(None) } else { Err(problem) })?;
        let Some(found) = found.filter(|found| version(found).is_some_and(|running| running < self.version)) else {
            return Ok(());
        };
        if !is_upgrading(&found) {
            let cordons = self.drains && found.spec.is_none_or(|spec| spec.unschedulable != Some(true));
            // kubeadm needs the second, which a Node that registered again has lost.
            let notes = json!({UPGRADING: if cordons { "cordoned" } else { "" }, "kubeadm.alpha.kubernetes.io/cri-socket": CRI_SOCKET});
            let mut fields = json!({"metadata": {"annotations": notes}});
            if cordons {
                fields["spec"]["unschedulable"] = true.into();
            }
            node.change(fields).await?;
        }
        if self.drains { node.evict().await } else { Ok(()) }
    }

    pub async fn check_node(&self, must_be_ready: bool) -> Result<(), Problem> {
        let found = self.node().await.look().await?;
        match found.as_ref().and_then(version) {
            Some(running) if running != self.version => wait(format!("the Node still reports {running}")),
            Some(_) if !must_be_ready => Ok(()),
            _ => readiness(found.as_ref()),
        }
    }

    pub async fn resume(&self) -> Result<(), Problem> {
        let node = self.node().await;
        let Some(found) = node.look().await?.filter(is_upgrading) else { return Ok(()) };
        if found.annotations()[UPGRADING] == "cordoned" {
            node.change(json!({"metadata": {"annotations": {UPGRADING: ""}}, "spec": {"unschedulable": null}})).await?;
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
            return wait(format!(
                "{unready} pods are not ready, such as {example}, and upgrade.strategy.maxUnready allows {allowed}"
            ));
        }
        node.change(json!({"metadata": {"annotations": {UPGRADING: null}, "labels": {UPGRADE_LABEL: null}}})).await
    }

    pub async fn mint_token(&self) -> Result<String, Problem> {
        let minted = token::mint(&format!("For node {}", self.address.node_name()), Timestamp::now() + TOKEN_LIFE);
        let (token, secret) = minted.map_err(|error| Problem::new(Reason::StepFailed, error.to_string()))?;
        self.node().await.api()?.create(SECRETS, &json!(secret)).await.map(|()| token).map_err(Error::problem)
    }

    /// If this fails, the token soon expires.
    pub async fn revoke(&self, token: &str) {
        if let Ok(api) = self.node().await.api() {
            api.delete(&format!("{SECRETS}/bootstrap-token-{}", &token[..6])).await.ok();
        }
    }
}
