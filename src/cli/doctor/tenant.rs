//! Whether one control plane works: what its operator says, and what it shows from this machine.

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Node},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{Finding, Findings, host::is_node_ready};
use crate::cli::{
    access::{Access, Published},
    host::Host,
    hosted::{self, Hosted},
    status::expiry,
    terminal::Mark,
};

pub async fn examine(host: &Host, hosted: &Hosted, findings: &mut Findings) {
    findings.add(&hosted.name(), whole(host, hosted));
    for (part, condition) in hosted.parts() {
        findings.add(part, of_condition(host, hosted, condition));
    }
    if let Some(condition) = hosted.condition("PlatformCurrent") {
        findings.add(
            "platform",
            Finding { state: crate::cli::hosted::mark(condition), message: condition.message.clone(), cure: None },
        );
    }
    for notice in hosted.notices() {
        findings.add(&notice.type_, Finding { state: Mark::Warning, message: notice.message.clone(), cure: None });
    }
    if let Some(first) = &hosted.status.details.certificates_expire_at {
        let (state, when) = expiry(first.0);
        let cure = (state == Mark::Bad)
            .then(|| "the operator renews all but your own CA, unless it is down or suspended".into());
        findings.add("certificates", Finding { state, message: format!("the first {when}"), cure });
    }
    if hosted.spec()["etcd"]["managed"]["storage"]["ephemeral"] == true {
        findings.add(
            "storage",
            Finding::warning("the data goes with etcd's pods", "for data that matters, make one without ephemeral"),
        );
    }
    if hosted.status.details.ready_replicas > Some(0) {
        let mut tenant = None;
        findings.check("from here", reach(host, hosted, &mut tenant)).await;
        if let Some(tenant) = tenant {
            findings.check("workers", workers(tenant, hosted)).await;
        }
    }
}

fn whole(host: &Host, hosted: &Hosted) -> Finding {
    let first_false = ["Ready", "UpToDate"]
        .into_iter()
        .filter_map(|type_| hosted.condition(type_))
        .find(|each| each.status != "True");
    match first_false {
        _ if !hosted.is_observed() => Finding::bad("no operator has seen its latest spec", "see the operator's log"),
        Some(condition) => of_condition(host, hosted, condition),
        None => Finding::good("ready and up to date"),
    }
}

/// Most messages name their own cure. These quote the host, which names none.
fn of_condition(host: &Host, hosted: &Hosted, condition: &Condition) -> Finding {
    let kubectl = format!("kubectl -n {}", host.namespace);
    let is_store_down =
        hosted.condition("EtcdReady").is_some_and(|etcd| etcd.status == "False" && etcd.reason != "Crashing");
    let cure = match condition.reason.as_str() {
        "ImagePullFailed" => Some("check spec.version, spec.imageRegistry and the overlay's imagePullSecrets".into()),
        "Unschedulable" => {
            Some("add capacity to the host, or change the resources or tolerations in the part's overlay".into())
        }
        "QuotaExceeded" => Some(format!("raise the quota; see: {kubectl} describe quota")),
        "PodRejected" => Some("change the part's overlay to fit the host's admission rules".into()),
        "Crashing" if is_store_down => Some("mend etcd first".into()),
        "Crashing" | "ContainerCannotStart" => {
            Some("undo the last change to the part's flags, gates, image or overlay".into())
        }
        "PodStarting" | "PodNotReady" | "NotWorking" | "MemberDown" | "QuorumLost" => {
            Some(format!("see: {kubectl} get pods, and their logs"))
        }
        "Unreachable" => {
            Some("let the operator and the gateway reach this namespace on ports 6443, 7443 and 2379".into())
        }
        "TunnelDown" => {
            Some("in the tenant, see: kubectl -n kube-system describe pods -l k8s-app=matryoshka-agent".into())
        }
        _ => None,
    };
    Finding { state: hosted::mark(condition), message: condition.message.clone(), cure }
}

async fn reach(host: &Host, hosted: &Hosted, tenant: &mut Option<Client>) -> anyhow::Result<Finding> {
    let published = Published::read(host, hosted).await?;
    let access = Access::open(host, &published, true).await?;
    let client = access.client().await?;
    let version = client.apiserver_version().await?.git_version;
    *tenant = Some(client);
    let endpoint = &published.endpoint;
    Ok(match access.is_forwarded {
        false => Finding::good(format!("{version} answers at {endpoint}")),
        true if endpoint.contains(".svc:") => {
            Finding::good(format!("{version} answers through a port-forward; its endpoint is inside the host"))
        }
        true => Finding::warning(
            format!("{version} answers through a port-forward, but not at {endpoint}"),
            "if it should from here, check spec.expose, DNS and the firewall",
        ),
    })
}

async fn workers(tenant: Client, hosted: &Hosted) -> anyhow::Result<Finding> {
    let nodes = Api::<Node>::all(tenant.clone()).list(&ListParams::default().limit(500)).await?.items;
    if let Some(node) = nodes.iter().find(|node| !is_node_ready(node)) {
        let cure = "a new cluster needs a network plugin; otherwise see the node's conditions";
        return Ok(Finding::warning(format!("node {:?} isn't ready", node.name_any()), cure));
    }
    let dns = Api::<Deployment>::namespaced(tenant, "kube-system").get_opt("coredns").await?;
    let has_dns = dns.and_then(|dns| dns.status?.ready_replicas) > Some(0);
    Ok(match nodes.len() {
        0 => Finding::good(format!("none has joined; `matryoshka join-command {}` tells how", hosted.name())),
        count if has_dns || hosted.spec()["addons"]["coreDNS"]["enabled"] == false => {
            Finding::good(format!("{count} are ready"))
        }
        _ => Finding::warning(
            "no CoreDNS pod is ready",
            "in the tenant, see: kubectl -n kube-system describe pods -l k8s-app=kube-dns",
        ),
    })
}
