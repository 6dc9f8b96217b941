//! Checks one control plane: the status that the operator reports, and whether its API is reachable from here.

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Node},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{Finding, Findings, host::is_node_ready};
use crate::{
    cli::{
        access::{Access, TenantCredential},
        status::{describe_operation, expiry},
        terminal::{self, Mark},
    },
    client::{ControlPlaneView, HostCluster},
};

pub async fn check(host: &HostCluster, control_plane: &ControlPlaneView, findings: &mut Findings) {
    findings.add(&control_plane.name(), overall(host, control_plane));
    for operation in &control_plane.status.details.operations {
        let (label, state, message) = describe_operation(operation);
        findings.add(&label, Finding::new(state, message));
    }
    for (part, condition) in control_plane.parts() {
        findings.add(part, from_condition(host, control_plane, condition));
    }
    if let Some(condition) = control_plane.condition("BackedUp") {
        findings.add("backup", from_condition(host, control_plane, condition));
    }
    if let Some(condition) = control_plane.condition("PlatformCurrent") {
        findings.add("platform", from_condition(host, control_plane, condition));
    }
    for notice in control_plane.notices() {
        findings.add(&notice.type_, Finding::new(Mark::Warning, &notice.message));
    }
    if let Some(earliest) = &control_plane.status.details.certificates_expire_at {
        let (state, when) = expiry(earliest.0);
        let fix = "check that the operator is running and spec.suspend is off. If you supplied the CA, renew it";
        let fix = (state == Mark::Bad).then(|| fix.into());
        findings.add("certificates", Finding { fix, ..Finding::new(state, format!("the earliest {when}")) });
    }
    if control_plane.spec()["etcd"]["managed"]["storage"]["ephemeral"] == true {
        let fix = "for data that matters, create a control plane without ephemeral storage";
        findings
            .add("storage", Finding::warning("etcd's storage is ephemeral, so the data is lost with its pods", fix));
    }
    if control_plane.status.details.ready_replicas > Some(0) {
        let mut tenant = None;
        findings.check("from here", check_connection(host, control_plane, &mut tenant)).await;
        if let Some(tenant) = tenant {
            findings.check("workers", workers(tenant, control_plane)).await;
        }
    }
}

fn overall(host: &HostCluster, control_plane: &ControlPlaneView) -> Finding {
    let first_false = ["Ready", "UpToDate"]
        .into_iter()
        .filter_map(|type_| control_plane.condition(type_))
        .find(|condition| condition.status != "True");
    match first_false {
        _ if !control_plane.is_observed() => {
            Finding::bad("no operator has seen the latest spec", "check the operator's log")
        }
        Some(condition) => from_condition(host, control_plane, condition),
        None => Finding::good("ready and up to date"),
    }
}

/// Returns the name of the component that a condition reports on, the spec's field for its resources, and the field for
/// its other settings. A summary such as `Ready` names its component only in its message.
fn component_fields(condition_type: &str) -> (&'static str, &'static str, &'static str) {
    match condition_type {
        "EtcdReady" => ("etcd", "spec.resources.etcd", "spec.etcd.managed"),
        "APIServerReady" => ("the API server", "spec.resources.apiServer", "spec.apiServer"),
        "ControllerManagerReady" => {
            ("the controller manager", "spec.resources.controllerManager", "spec.controllerManager")
        }
        "SchedulerReady" => ("the scheduler", "spec.resources.scheduler", "spec.scheduler"),
        "SitesReady" => ("the sites controller", "spec.resources.sites", "spec.pods"),
        _ => ("the failing component", "spec.resources", "its part of the spec"),
    }
}

/// Adds a fix to conditions whose message only quotes the host cluster. Other messages already say what to do.
fn from_condition(host: &HostCluster, control_plane: &ControlPlaneView, condition: &Condition) -> Finding {
    let kubectl = format!("kubectl -n {}", host.namespace);
    // The other components crash while etcd is down, so etcd has to be fixed first. If etcd itself crashes, it gets the
    // usual advice for a crash.
    let is_etcd_down =
        control_plane.condition("EtcdReady").is_some_and(|etcd| etcd.status == "False" && etcd.reason != "Crashing");
    let (component, resources, settings) = component_fields(&condition.type_);
    let fix = match condition.reason.as_str() {
        "ImagePullFailed" => Some("check spec.version, spec.imageRegistry and spec.pods.imagePullSecrets".into()),
        "Unschedulable" => Some(format!(
            "make room for {component}: add capacity to the host cluster, lower the requests in {resources}, or change \
             spec.pods.nodeSelector or spec.pods.tolerations. An overlay overrides these fields"
        )),
        "QuotaExceeded" => Some(format!("raise the quota; see: {kubectl} describe quota")),
        "PodRejected" => {
            Some(format!("make {component} satisfy the host cluster's admission rules, by changing {settings}"))
        }
        "Crashing" if is_etcd_down => Some("fix etcd first".into()),
        "Crashing" | "ContainerCannotStart" => {
            Some(format!("undo the last change to the flags, image or pod settings of {component}; see {settings}"))
        }
        "PodStarting" | "PodNotReady" | "NotWorking" | "MemberDown" | "QuorumLost" => {
            Some(format!("check the pods and their logs; see: {kubectl} get pods"))
        }
        "Unreachable" => {
            Some("let the operator and the gateway reach this namespace on ports 6443, 7443 and 2379".into())
        }
        "BackupFailing" | "BackupOverdue" => Some(format!(
            "for the state of each Backup, run: matryoshka backups {} -n {}",
            control_plane.name(),
            host.namespace
        )),
        "TunnelDown" => {
            Some("in the tenant cluster, see: kubectl -n kube-system describe pods -l k8s-app=matryoshka-agent".into())
        }
        _ => None,
    };
    Finding {
        reason: Some(condition.reason.clone()),
        fix,
        ..Finding::new(terminal::mark(condition), &condition.message)
    }
}

/// On success, stores a client for the tenant's API in `tenant`.
async fn check_connection(
    host: &HostCluster,
    control_plane: &ControlPlaneView,
    tenant: &mut Option<Client>,
) -> anyhow::Result<Finding> {
    let credential = TenantCredential::read(host, control_plane).await?;
    let access = Access::open(host, &credential, true).await?;
    let client = access.client().await?;
    let version = client.apiserver_version().await?.git_version;
    *tenant = Some(client);
    let endpoint = &credential.endpoint;
    Ok(match access.is_forwarded {
        false => Finding::good(format!("API server {version} answers at {endpoint}")),
        true if endpoint.contains(".svc:") => Finding::good(format!(
            "API server {version} answers through a port-forward; the endpoint is internal to the host cluster"
        )),
        true => Finding::warning(
            format!("API server {version} answers through a port-forward, but not at {endpoint}"),
            "if the endpoint should be reachable from this machine, check spec.expose, DNS and the firewall",
        ),
    })
}

async fn workers(tenant: Client, control_plane: &ControlPlaneView) -> anyhow::Result<Finding> {
    let nodes = Api::<Node>::all(tenant.clone()).list(&ListParams::default().limit(500)).await?.items;
    if let Some(node) = nodes.iter().find(|node| !is_node_ready(node)) {
        let fix = "install a network plugin (CNI) if the cluster has none; otherwise check the node's conditions";
        return Ok(Finding::warning(format!("node {:?} isn't ready", node.name_any()), fix));
    }
    let dns = Api::<Deployment>::namespaced(tenant, "kube-system").get_opt("coredns").await?;
    let has_dns = dns.and_then(|dns| dns.status?.ready_replicas) > Some(0);
    Ok(match nodes.len() {
        0 => Finding::good(format!(
            "no node has joined; to add one, run: matryoshka join-command {}",
            control_plane.name()
        )),
        count if has_dns || control_plane.spec()["addons"]["coreDNS"]["enabled"] == false => {
            Finding::good(format!("{count} of {count} nodes are ready"))
        }
        _ => Finding::warning(
            "no CoreDNS pod is ready",
            "in the tenant cluster, see: kubectl -n kube-system describe pods -l k8s-app=kube-dns",
        ),
    })
}
