//! Checks whether the host cluster can run control planes.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Namespace, Node, Service},
    storage::v1::StorageClass,
};
use kube::{Api, ResourceExt, api::ListParams};
use tokio::time::timeout;

use super::{CHECK_TIMEOUT, Finding, Findings};
use crate::{
    api::{GROUP, names::LEFT_BEHIND_LABEL, storage_class},
    client::HostCluster,
};

const GATEWAY_SELECTOR: &str = "app.kubernetes.io/name=matryoshka-gateway";
const STORE_SELECTOR: &str = "app.kubernetes.io/name=matryoshka-backups";

/// Returns false if control planes can't be read at all. `for_create` adds the checks for creating a control plane.
pub async fn check(host: &HostCluster, for_create: bool, findings: &mut Findings) -> bool {
    if !(findings.check("host", version(host)).await && findings.check("kinds", crds(host)).await) {
        return false;
    }
    findings.check("operator", operator(host)).await;
    // Errors are ignored, because most host clusters have no gateway, and most tenants may not list all Services.
    let api = Api::<Service>::all(host.client.clone());
    let labels = ListParams::default().labels(GATEWAY_SELECTOR);
    if let Ok(Ok(services)) = timeout(CHECK_TIMEOUT, api.list(&labels)).await {
        for service in services {
            findings.check("gateway", gateway(host, service)).await;
        }
    }
    findings.check("host's nodes", nodes(host)).await;
    backup_store(host, findings).await;
    if for_create {
        left_behind(host, findings).await;
        findings.check("storage", storage(host)).await;
        findings.check("rights", permissions(host)).await;
        findings.check("namespace", namespace(host)).await;
    }
    true
}

/// Errors are ignored, because most tenants may not list all Deployments.
async fn backup_store(host: &HostCluster, findings: &mut Findings) {
    let (api, labels) = (Api::<Deployment>::all(host.client.clone()), ListParams::default().labels(STORE_SELECTOR));
    let Ok(Ok(stores)) = timeout(CHECK_TIMEOUT, api.list(&labels)).await else { return };
    for store in stores {
        let (name, namespace) = (store.name_any(), store.namespace().unwrap_or_default());
        let finding = match store.status.and_then(|status| status.ready_replicas) {
            Some(1..) => Finding::good(format!("{namespace}/{name} is running")),
            _ => Finding::bad(
                format!("{namespace}/{name} has no ready pod, so no backup can be saved there"),
                format!("see: kubectl -n {namespace} describe deployment,pods -l {STORE_SELECTOR}"),
            ),
        };
        findings.add("backup store", finding);
    }
}

/// Reports what deletions couldn't clean up. Errors are ignored, because only an administrator may list these records.
async fn left_behind(host: &HostCluster, findings: &mut Findings) {
    let (api, labels) = (Api::<ConfigMap>::all(host.client.clone()), ListParams::default().labels(LEFT_BEHIND_LABEL));
    let Ok(Ok(records)) = timeout(CHECK_TIMEOUT, api.list(&labels)).await else { return };
    for record in records {
        let (place, name) = (record.namespace().unwrap_or_default(), record.name_any());
        let origin = record.labels().get(LEFT_BEHIND_LABEL).cloned().unwrap_or_default();
        let fix = format!("clean up, and then run: kubectl -n {place} delete configmap {name}");
        for (subject, message) in record.data.unwrap_or_default() {
            findings.add("left behind", Finding::warning(format!("{origin}/{subject}: {message}"), &fix));
        }
    }
}

async fn version(host: &HostCluster) -> anyhow::Result<Finding> {
    Ok(match host.client.apiserver_version().await {
        Ok(version) => Finding::good(format!("Kubernetes {} at {}", version.git_version, host.url)),
        Err(error) => Finding::bad(
            format!("{}: {}", host.url, crate::cli::describe(&error.into())),
            "choose a cluster that kubectl can reach, with --context or --kubeconfig",
        ),
    })
}

async fn crds(host: &HostCluster) -> anyhow::Result<Finding> {
    let served = match host.client.list_api_group_resources(&format!("{GROUP}/v1alpha1")).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        response => response?.resources,
    };
    let mut missing = Vec::from(crate::api::kind_names());
    missing.retain(|kind| !served.iter().any(|resource| resource.kind == *kind));
    Ok(match missing.is_empty() {
        true => Finding::good("all CRDs are installed"),
        false => {
            let message = format!("the host cluster has no CRDs for {}", missing.join(", "));
            Finding::bad(message, "install or upgrade the matryoshka chart")
        }
    })
}

async fn operator(host: &HostCluster) -> anyhow::Result<Finding> {
    let labels = ListParams::default().labels("app.kubernetes.io/name=matryoshka");
    let deployments = Api::<Deployment>::all(host.client.clone()).list(&labels).await?;
    let watches_namespace = |deployment: &&Deployment| {
        let containers = deployment.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers);
        let flags = containers.flat_map(|container| &container.args).flatten().filter_map(|flag| flag.split_once('='));
        let watched = flags.filter(|(name, _)| ["--namespace", "--namespaces"].contains(name));
        let watched: Vec<&str> = watched.flat_map(|(_, names)| names.split(',')).collect();
        watched.is_empty() || watched.contains(&host.namespace.as_str())
    };
    let Some(deployment) = deployments.iter().find(watches_namespace) else {
        let message = format!("no matryoshka operator watches namespace {:?}", host.namespace);
        return Ok(Finding::bad(
            message,
            "install the matryoshka chart, or add this namespace to its watchNamespaces. \
             Ignore this if you run the operator without Helm",
        ));
    };
    let name = deployment.name_any();
    let namespace = deployment.namespace().unwrap_or_default();
    Ok(match deployment.status.as_ref().and_then(|status| status.ready_replicas) {
        Some(1..) => Finding::good(format!("{namespace}/{name} is running")),
        _ => Finding::bad(
            format!("{namespace}/{name} has no ready pod"),
            format!("see: kubectl -n {namespace} describe deployment,pods -l app.kubernetes.io/name=matryoshka"),
        ),
    })
}

async fn gateway(host: &HostCluster, service: Service) -> anyhow::Result<Finding> {
    let name = service.name_any();
    let namespace = service.namespace().unwrap_or_default();
    let deployment = Api::<Deployment>::namespaced(host.client.clone(), &namespace).get_opt(&name).await?;
    let is_running = deployment.and_then(|deployment| deployment.status?.ready_replicas).is_some_and(|ready| ready > 0);
    let has_address = service.spec.and_then(|spec| spec.type_).is_none_or(|type_| type_ != "LoadBalancer")
        || service
            .status
            .and_then(|status| status.load_balancer?.ingress)
            .is_some_and(|addresses| !addresses.is_empty());
    Ok(match (is_running, has_address) {
        (true, true) => Finding::good(format!("{namespace}/{name} is running")),
        (_, false) => Finding::warning(
            format!("Service {namespace}/{name} has no address"),
            "install a load balancer controller in the host cluster, or set the chart's gateway.service.type=NodePort",
        ),
        (false, true) => Finding::warning(
            format!("{namespace}/{name} has no ready pod"),
            format!("see: kubectl -n {namespace} describe deployment,pods -l {GATEWAY_SELECTOR}"),
        ),
    })
}

pub fn is_node_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

async fn nodes(host: &HostCluster) -> anyhow::Result<Finding> {
    let nodes = Api::<Node>::all(host.client.clone()).list(&ListParams::default().limit(500)).await?;
    let is_schedulable = |node: &&Node| {
        let mut taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten();
        is_node_ready(node) && taints.all(|taint| taint.effect == "PreferNoSchedule")
    };
    Ok(match nodes.iter().filter(is_schedulable).count() {
        0 if nodes.iter().any(is_node_ready) => Finding::warning(
            "all ready nodes have taints",
            "tolerate the taints in each control plane's spec.pods.tolerations",
        ),
        0 => Finding::bad("no node is ready", "add a node; see: kubectl describe nodes"),
        count => Finding::good(format!("{count} of {} nodes can run pods", nodes.items.len())),
    })
}

async fn storage(host: &HostCluster) -> anyhow::Result<Finding> {
    let classes = Api::<StorageClass>::all(host.client.clone()).list(&ListParams::default()).await?;
    Ok(match storage_class::default_of(&classes.items) {
        Some(class) if class.allow_volume_expansion == Some(true) => {
            Finding::good(format!("the default StorageClass is {}", class.name_any()))
        }
        Some(class) => {
            let name = class.name_any();
            Finding::good(format!("the default StorageClass is {name}; it doesn't allow volume expansion"))
        }
        None => Finding::bad(
            "the host cluster has no default StorageClass",
            "mark a StorageClass as the default, or set storageClassName or ephemeral in spec.etcd.managed.storage",
        ),
    })
}

async fn permissions(host: &HostCluster) -> anyhow::Result<Finding> {
    Ok(match host.is_allowed("create", GROUP, "controlplanes").await? {
        true => Finding::good(format!("you may create control planes in {:?}", host.namespace)),
        false => Finding::bad(
            format!("you may not create control planes in {:?}", host.namespace),
            "ask an administrator for the chart's tenant role, or the edit role, in that namespace",
        ),
    })
}

async fn namespace(host: &HostCluster) -> anyhow::Result<Finding> {
    let name = &host.namespace;
    Ok(match Api::<Namespace>::all(host.client.clone()).get_opt(name).await? {
        Some(namespace) if namespace.metadata.deletion_timestamp.is_none() => Finding::good(format!("{name:?} exists")),
        Some(_) => Finding::bad(format!("{name:?} is being deleted"), "choose another namespace with -n"),
        None => Finding::bad(
            format!("{name:?} doesn't exist"),
            format!(
                "run: kubectl create namespace {name}. If it was deleted by mistake, run: matryoshka undelete NAME -n {name}"
            ),
        ),
    })
}
