//! The flags of kube-apiserver.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::{Component, Overlays, Process, authentication, authorization, egress, probes::Health, sidecar};
use crate::api::{
    matryoshka::{Aggregation, Audit, ComponentSpec, EtcdConnection, KubeAPIServer, KubeAPIServerSpec, KubeletClient},
    problem::Problem,
};

impl Component for KubeAPIServer {
    const BINARY: &str = "kube-apiserver";
    const ALL_REPLICAS_SERVE: bool = true;
    const FILE_FLAGS: &[&str] = &[authentication::FILE_FLAG, authorization::FILE_FLAG, egress::FILE_FLAG];

    fn common(&self) -> &ComponentSpec {
        &self.spec.component
    }

    fn overlays(&self) -> Overlays {
        Overlays::new(&self.spec.overlay, |spec| (spec.pod, spec.api_server_container))
    }

    fn configure(&self, process: &mut Process) -> Result<Health, Problem> {
        let spec = &self.spec;
        // The official binary has this file capability, so it can't be executed without it, whichever port it uses.
        process.capabilities.push("NET_BIND_SERVICE".into());
        serving(process, spec)?;
        shutdown(process);
        storage(process, &spec.etcd)?;
        policies(process, spec)?;
        if let Some(client) = &spec.kubelet_client {
            kubelet_client(process, client)?;
        }
        if let Some(layer) = &spec.aggregation {
            aggregation(process, layer)?;
        }
        let encryption = spec.encryption.as_ref().map(|encryption| &encryption.configuration_secret);
        let flag = ("encryption-provider-config", "encryption.yaml");
        process.selected_secret("spec.encryption.configurationSecret", "encryption", encryption, flag)?;
        if let Some(log) = &spec.audit {
            audit(process, log)?;
        }
        if let Some(sidecar_spec) = &spec.sidecar {
            process.sidecar_arguments = Some(sidecar::configure(process, sidecar_spec, &spec.secure_serving)?);
            process.sidecar_resources.clone_from(&sidecar_spec.resources);
        }
        let access = authentication::configure(process, &spec.authentication, &spec.service_account)?;
        // Restarting an API server doesn't fix etcd, so only the readiness probe checks etcd.
        Ok(Health { default_port: 6443, ready: "/readyz", live: "/livez?exclude=etcd", access })
    }
}

fn serving(process: &mut Process, spec: &KubeAPIServerSpec) -> Result<(), Problem> {
    match spec.port {
        Some(port) => process.flags.set_field("secure-port", "spec.port", port),
        None => process.flags.set("secure-port", 443),
    }
    process.flags.set("profiling", false);
    match service_ranges(&spec.service_cidrs)? {
        Some(ranges) => process.flags.set_field("service-cluster-ip-range", "spec.serviceCIDRs", ranges),
        None => process.flags.set("service-cluster-ip-range", "100.64.0.0/24"),
    }
    if let Some(text) = &spec.advertise_address {
        let advice =
            || format!("{text:?} must be an IP address; a hostname belongs in the certificate and kubeconfigs");
        let address: IpAddr = text.parse().map_err(|_| Problem::invalid("spec.advertiseAddress", advice()))?;
        process.flags.set_field("advertise-address", "spec.advertiseAddress", address);
    }
    process.serving_certificate(&spec.secure_serving)?;
    // Without a certificate, the API server writes a self-signed one, and needs a writable directory for it.
    if process.flags.value("tls-cert-file").is_none() {
        process.scratch("self-signed", "/var/run/kubernetes".into(), true);
    }
    Ok(())
}

fn service_ranges(texts: &[String]) -> Result<Option<String>, Problem> {
    let ranges = texts.iter().enumerate().map(|(index, text)| {
        let advice = || format!("{text:?} must be a range such as 10.112.0.0/16 or fd00:112::/108");
        text.parse::<IpNet>().map_err(|_| Problem::invalid(format!("spec.serviceCIDRs[{index}]"), advice()))
    });
    match ranges.collect::<Result<Vec<_>, _>>()?[..] {
        [] => Ok(None),
        [only] => Ok(Some(only.to_string())),
        [first, second] if first.addr().is_ipv4() != second.addr().is_ipv4() => Ok(Some(format!("{first},{second}"))),
        _ => Err(Problem::invalid("spec.serviceCIDRs", "give at most one IPv4 and one IPv6 range")),
    }
}

/// A terminating pod keeps serving until proxies have stopped routing to it, and then closes its watches instead of
/// waiting to be killed.
fn shutdown(process: &mut Process) {
    process.flags.set("shutdown-delay-duration", "10s");
    if process.version.since(23) {
        process.flags.set("shutdown-send-retry-after", true);
    }
    if process.version.since(27) {
        process.flags.set("shutdown-watch-termination-grace-period", "5s");
    }
}

fn storage(process: &mut Process, etcd: &EtcdConnection) -> Result<(), Problem> {
    process.flags.set_list("etcd-servers", "spec.etcd.servers", &etcd.servers)?;
    if let Some(prefix) = &etcd.prefix {
        process.flags.set_field("etcd-prefix", "spec.etcd.prefix", prefix);
    }
    let authority = &etcd.certificate_authority_secret;
    process.selected_secret("spec.etcd.certificateAuthoritySecret", "etcd-ca", authority, ("etcd-cafile", "ca.crt"))?;
    if let Some(client) = &etcd.key_secret {
        let flags = [("etcd-certfile", "tls.crt"), ("etcd-keyfile", "tls.key")];
        process.secret("spec.etcd.keySecret", "etcd-key", &client.name, &flags)?;
        if client.key_or("tls.key") != "tls.key" {
            process.ignored.push("spec.etcd.keySecret.key: the keys are always tls.crt and tls.key".into());
        }
    }
    Ok(())
}

fn policies(process: &mut Process, spec: &KubeAPIServerSpec) -> Result<(), Problem> {
    authorization::configure(process);
    let flags = &mut process.flags;
    flags.set_list("enable-admission-plugins", "spec.admissionPlugins", &spec.admission_plugins)?;
    flags.set_switch("allow-privileged", "spec.allowPrivileged", spec.allow_privileged);
    flags.set("event-ttl", "1h");
    flags.set("kubelet-preferred-address-types", "InternalIP,Hostname,ExternalIP");
    flags.set_switches("runtime-config", "spec.runtimeConfig", &spec.runtime_config)
}

fn kubelet_client(process: &mut Process, client: &KubeletClient) -> Result<(), Problem> {
    let flags = [("kubelet-client-certificate", "tls.crt"), ("kubelet-client-key", "tls.key")];
    process.secret("spec.kubeletClient.keySecret", "kubelet-client", &client.key_secret.name, &flags)?;
    process.selected_secret(
        "spec.kubeletClient.certificateAuthoritySecret",
        "kubelet-ca",
        &client.certificate_authority_secret,
        ("kubelet-certificate-authority", "ca.crt"),
    )
}

fn aggregation(process: &mut Process, layer: &Aggregation) -> Result<(), Problem> {
    process.flags.set("requestheader-username-headers", "X-Remote-User");
    process.flags.set("requestheader-group-headers", "X-Remote-Group");
    process.flags.set("requestheader-extra-headers-prefix", "X-Remote-Extra-");
    process.flags.set_list("requestheader-allowed-names", "spec.aggregation.allowedNames", &layer.allowed_names)?;
    let flags = [("proxy-client-cert-file", "tls.crt"), ("proxy-client-key-file", "tls.key")];
    process.secret("spec.aggregation.keySecret", "front-proxy-client", &layer.key_secret.name, &flags)?;
    process.selected_secret(
        "spec.aggregation.certificateAuthoritySecret",
        "front-proxy-ca",
        &layer.certificate_authority_secret,
        ("requestheader-client-ca-file", "ca.crt"),
    )
}

fn audit(process: &mut Process, audit: &Audit) -> Result<(), Problem> {
    if audit.policy.get("rules").and_then(Value::as_array).is_none_or(Vec::is_empty) {
        return Err(Problem::invalid("spec.audit.policy.rules", "needs at least one rule, such as {level: Metadata}"));
    }
    let mut policy = audit.policy.clone();
    policy.entry("apiVersion").or_insert("audit.k8s.io/v1".into());
    policy.entry("kind").or_insert("Policy".into());
    process.inline("spec.audit.policy", "audit-policy-file", &policy.into())?;
    if audit.webhook_kubeconfig_secret.is_none() {
        process.flags.set("audit-log-path", "-");
    }
    let flag = ("audit-webhook-config-file", "kubeconfig");
    process.selected_secret(
        "spec.audit.webhookKubeconfigSecret",
        "audit-webhook",
        &audit.webhook_kubeconfig_secret,
        flag,
    )
}
