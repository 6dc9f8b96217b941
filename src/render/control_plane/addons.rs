//! Renders CoreDNS and kube-proxy under the names that kubeadm gives them, and lists every object that the operator
//! manages inside the tenant's cluster.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{
    Endpoint, Plan,
    joining::{binding, config_map, grant},
    network,
};
use crate::{
    api::{
        matryoshka::{CoreDns, KubeProxy, ProxyMode},
        names::AGENT,
        problem::Problem,
        version::Version,
    },
    render::{
        flags::{self, Flags, Gate},
        images,
        inputs::{Inputs, Source, SourceKind},
        pod,
    },
    util::{encoding::to_yaml, hash::sha256},
};

pub const SYSTEM: Option<&str> = Some("kube-system");
/// This ConfigMap isn't named `kube-proxy`, because kubeadm would then fail unless it held a KubeProxyConfiguration.
const PROXY_FILES: &str = "kube-proxy-kubeconfig";
const PROXY_KUBECONFIG: &str = "/var/lib/kube-proxy/kubeconfig.conf";
const NFTABLES: Gate = Gate { name: "NFTablesProxyMode", alpha: 29, beta: 31, stable: Some(33) };
const PULL_SECRET: &str = "matryoshka-registry";
const PULL_FIELD: &str = "spec.addons.imagePullSecret";

/// An object inside a tenant.
#[derive(Clone, Debug)]
pub struct TenantObject {
    pub object: Value,
    /// Whether users may edit the object. The operator then leaves alone the fields they change, and an object they
    /// created.
    pub is_editable: bool,
    /// If false, the operator deletes the object, provided that the operator created it.
    pub is_wanted: bool,
    /// If true, the object is created if it is missing, but never updated. It is set while the control plane waits for
    /// its update to this release of the operator, so that upgrading the operator restarts no add-on.
    pub keeps_template: bool,
}

impl TenantObject {
    pub fn new(api_version: &str, kind: &str, namespace: Option<&str>, name: &str, mut object: Value) -> Self {
        object["apiVersion"] = api_version.into();
        object["kind"] = kind.into();
        object["metadata"]["name"] = name.into();
        if let Some(namespace) = namespace {
            object["metadata"]["namespace"] = namespace.into();
        }
        Self { object, is_editable: false, is_wanted: true, keeps_template: false }
    }

    pub fn editable(self) -> Self {
        Self { is_editable: true, ..self }
    }
}

pub fn account(name: &str) -> TenantObject {
    TenantObject::new("v1", "ServiceAccount", SYSTEM, name, json!({}))
}

impl Plan<'_> {
    fn addons(&self) -> (CoreDns, KubeProxy) {
        let addons = self.spec.addons.clone().unwrap_or_default();
        (addons.core_dns.unwrap_or_default(), addons.kube_proxy.unwrap_or_default())
    }

    /// Validates the pull Secret's name and kube-proxy's flags, and returns the fields that have no effect.
    pub(super) fn check_addons(&self) -> Result<Vec<String>, Problem> {
        const FIELD: &str = "spec.addons.kubeProxy";
        self.pull_secret()?;
        let (_, proxy) = self.addons();
        let mut flags = self.proxy_flags(&proxy)?;
        if proxy.enabled == Some(false) {
            return Ok(Vec::new());
        }
        // No spec field mounts a file, but the user may add one to the DaemonSet or its ConfigMap in the tenant.
        if flags.value("config").is_some_and(|path| !path.is_empty()) {
            return Ok(vec![format!(
                "{FIELD}.extraArgs: with --config, kube-proxy ignores all other flags. Put the file in the tenant's \
                 ConfigMap {PROXY_FILES}, with mode, clusterCIDR and `clientConnection: {{kubeconfig: {PROXY_KUBECONFIG}}}`"
            )]);
        }
        if flags.value("proxy-mode") == Some("nftables") && !flags.has_feature(&NFTABLES, &self.version) {
            let field = if flags.user_sets("proxy-mode") { "extraArgs" } else { "mode" };
            let advice = format!("nftables needs version 1.31 or later, and the feature gate {} on", NFTABLES.name);
            return Err(Problem::invalid(format!("{FIELD}.{field}"), advice));
        }
        if flags.user_sets("master") {
            flags.overridden.push(format!("{FIELD}.extraArgs: --master overrides the endpoint in the kubeconfig"));
        }
        Ok(flags.overridden)
    }

    /// Returns the Secret to copy into the tenant for pulling the add-ons' images.
    pub fn pull_secret(&self) -> Result<Option<Source>, Problem> {
        let reference = self.spec.addons.as_ref().and_then(|addons| addons.image_pull_secret.as_ref());
        reference.map(|secret| Source::new(SourceKind::Secret, &secret.name, PULL_FIELD)).transpose()
    }

    /// Returns the tenant's copy of the pull Secret. It is rendered apart from [`Self::tenant_objects`], so that a
    /// missing Secret doesn't block those objects.
    pub fn copied_pull_secret(&self, inputs: &Inputs<Vec<u8>>) -> Result<TenantObject, Problem> {
        let file = self.pull_secret()?.map(|source| inputs.file(&source, ".dockerconfigjson", PULL_FIELD).cloned());
        let file = file.transpose()?.map(|bytes| BASE64_STANDARD.encode(bytes));
        let fields = json!({"type": "kubernetes.io/dockerconfigjson", "data": {".dockerconfigjson": file}});
        let copy = TenantObject::new("v1", "Secret", SYSTEM, PULL_SECRET, fields).editable();
        Ok(TenantObject { is_wanted: file.is_some(), ..copy })
    }

    /// Returns every object that the operator manages inside the tenant. `authority` is the CA's certificate.
    pub fn tenant_objects(
        &self,
        endpoint: &Endpoint,
        version: &Version,
        authority: &[u8],
    ) -> Result<Vec<TenantObject>, Problem> {
        let (dns, proxy) = self.addons();
        let mut objects = self.joining(endpoint, version, authority);
        for (enabled, addon) in [
            (dns.enabled, self.core_dns(&dns, version)),
            (proxy.enabled, self.kube_proxy(&proxy, endpoint, version)?),
            (Some(self.has_agents(endpoint)), self.agent(endpoint)),
            (Some(self.has_provider_in_cluster()), service_lookup_grant()),
            (Some(self.has_sites()), self.sites_grants()),
        ] {
            objects.extend(
                addon.into_iter().map(|object| TenantObject { is_wanted: enabled != Some(false), ..object.editable() }),
            );
        }
        for rendered in &mut objects {
            let Some(pods) = rendered.object.pointer_mut("/spec/template") else { continue };
            // A key rotation changes this mark, which restarts the pods so that they get new tokens or drop the old CA.
            if let Some(mark) = &self.record.trust.addons_mark {
                pods["metadata"]["annotations"][super::rotation::ROTATED_ANNOTATION] = mark.as_str().into();
            }
            if self.pull_secret()?.is_some() {
                pods["spec"]["imagePullSecrets"] = json!([{"name": PULL_SECRET}]);
            }
            rendered.keeps_template = self.keeps_template;
        }
        objects.extend(self.sites_crds());
        Ok(objects)
    }

    fn core_dns(&self, spec: &CoreDns, version: &Version) -> Vec<TenantObject> {
        let labels = json!({"k8s-app": "kube-dns"});
        let corefile = format!(
            ".:53 {{\n    errors\n    health {{\n        lameduck 5s\n    }}\n    ready\n    \
             kubernetes {} in-addr.arpa ip6.arpa {{\n        pods insecure\n        fallthrough in-addr.arpa ip6.arpa\n    }}\n    \
             prometheus :9153\n    forward . /etc/resolv.conf\n    cache 30\n    loop\n    reload\n    loadbalance\n}}\n",
            self.network.domain
        );
        let ports = |number: &str| {
            [("dns", 53, "UDP"), ("dns-tcp", 53, "TCP"), ("metrics", 9153, "TCP")]
                .map(|(name, port, protocol)| json!({"name": name, number: port, "protocol": protocol}))
        };
        let addresses: Vec<_> = self.network.service_addresses(10).collect();
        let service = json!({
            "metadata": {"labels": labels},
            "spec": {
                "selector": labels,
                "clusterIP": addresses[0],
                "clusterIPs": addresses,
                "ipFamilyPolicy": if addresses.len() > 1 { "RequireDualStack" } else { "SingleStack" },
                "ports": ports("port"),
            },
        });
        let container = json!({
            "name": "coredns",
            "image": spec.image.clone().unwrap_or(self.pods.images.image(&images::core_dns(version))),
            "args": ["-conf", "/etc/coredns/Corefile"],
            "ports": ports("containerPort"),
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 2},
            "livenessProbe": {"httpGet": {"path": "/health", "port": 8080}, "initialDelaySeconds": 60, "timeoutSeconds": 5},
            "resources": pod::resources_or_default(&self.pods.resources.core_dns, "100m", "70Mi"),
            "securityContext": pod::restricted_container("", &["NET_BIND_SERVICE".into()]).security_context,
            "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns", "readOnly": true}],
        });
        let spread = json!({
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        });
        let mut deployment = workload(
            &labels,
            json!({
                "serviceAccountName": "coredns",
                "priorityClassName": "system-cluster-critical",
                "dnsPolicy": "Default",
                "tolerations": [{"key": "CriticalAddonsOnly", "operator": "Exists"}],
                "topologySpreadConstraints": [spread],
                "containers": [container],
                "volumes": [{"name": "config", "configMap": {"name": "coredns"}}],
            }),
        );
        deployment["spec"]["replicas"] = spec.replicas.unwrap_or(2).into();
        let rules = json!([
            {"apiGroups": [""], "resources": ["endpoints", "services", "pods", "namespaces"], "verbs": ["list", "watch"]},
            {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
        ]);
        let mut objects = Vec::from(grant(None, "system:coredns", rules, &[("ServiceAccount", "coredns")]));
        objects.extend([
            account("coredns"),
            config_map("kube-system", "coredns", "Corefile", corefile),
            TenantObject::new("v1", "Service", SYSTEM, "kube-dns", service),
            TenantObject::new("apps/v1", "Deployment", SYSTEM, "coredns", deployment),
        ]);
        objects
    }

    fn proxy_flags(&self, spec: &KubeProxy) -> Result<Flags, Problem> {
        let relocated = |problem| super::relocate_problem(problem, "addons.kubeProxy");
        let mut flags = Flags::new(&spec.extra_args, &[]).map_err(relocated)?;
        flags.set("kubeconfig", PROXY_KUBECONFIG);
        flags.set("hostname-override", "$(NODE_NAME)");
        flags.set_field("cluster-cidr", "spec.network.podCIDRs", network::texts(&self.network.pods).join(","));
        let name = |mode: ProxyMode| format!("{mode:?}").to_lowercase();
        match spec.mode {
            Some(mode) => flags.set_field("proxy-mode", "spec.addons.kubeProxy.mode", name(mode)),
            None => flags.set("proxy-mode", name(ProxyMode::default())),
        }
        Ok(flags)
    }

    fn kube_proxy(
        &self,
        spec: &KubeProxy,
        endpoint: &Endpoint,
        version: &Version,
    ) -> Result<Vec<TenantObject>, Problem> {
        let token = "/var/run/secrets/kubernetes.io/serviceaccount";
        let kubeconfig = to_yaml(&json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "default", "cluster": {"server": endpoint.url(), "certificate-authority": format!("{token}/ca.crt")}}],
            "users": [{"name": "default", "user": {"tokenFile": format!("{token}/token")}}],
            "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
            "current-context": "default",
        }));
        let flags = self.proxy_flags(spec)?;
        let arguments = flags.arguments().map(|argument| flags::escape(&argument, &["NODE_NAME"]));
        let container = json!({
            "name": "kube-proxy",
            "image": spec.image.clone().unwrap_or(self.pods.images.image(&images::kubernetes("kube-proxy", version))),
            "command": (["/usr/local/bin/kube-proxy".into()].into_iter().chain(arguments).collect::<Vec<_>>()),
            "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "resources": pod::resources_or_default(&self.pods.resources.kube_proxy, "10m", "32Mi"),
            "securityContext": {"privileged": true},
            "volumeMounts": [
                {"name": "config", "mountPath": "/var/lib/kube-proxy"},
                {"name": "xtables-lock", "mountPath": "/run/xtables.lock"},
                {"name": "modules", "mountPath": "/lib/modules", "readOnly": true},
            ],
        });
        let mut daemon_set = workload(
            &json!({"k8s-app": "kube-proxy"}),
            json!({
                "serviceAccountName": "kube-proxy",
                "priorityClassName": "system-node-critical",
                "hostNetwork": true,
                "tolerations": [{"operator": "Exists"}],
                "containers": [container],
                "volumes": [
                    {"name": "config", "configMap": {"name": PROXY_FILES}},
                    {"name": "xtables-lock", "hostPath": {"path": "/run/xtables.lock", "type": "FileOrCreate"}},
                    {"name": "modules", "hostPath": {"path": "/lib/modules"}},
                ],
            }),
        );
        daemon_set["spec"]["template"]["metadata"]["annotations"][pod::CHECKSUM_ANNOTATION] =
            hex::encode(sha256(kubeconfig.as_bytes())).into();
        Ok(vec![
            account("kube-proxy"),
            binding(None, "kubeadm:node-proxier", "system:node-proxier", &[("ServiceAccount", "kube-proxy")]),
            config_map("kube-system", PROXY_FILES, "kubeconfig.conf", kubeconfig),
            TenantObject::new("apps/v1", "DaemonSet", SYSTEM, "kube-proxy", daemon_set),
        ])
    }
}

/// Lets the node agents find the address of a Service that the API server asks for by name.
fn service_lookup_grant() -> Vec<TenantObject> {
    let rules = json!([{"apiGroups": [""], "resources": ["services"], "verbs": ["get"]}]);
    grant(None, "matryoshka:agent-services", rules, &[("ServiceAccount", AGENT)]).into()
}

pub fn workload(labels: &Value, mut pod: Value) -> Value {
    pod["nodeSelector"] = json!({"kubernetes.io/os": "linux"});
    json!({
        "metadata": {"labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}
