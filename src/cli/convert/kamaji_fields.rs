//! Converts a TenantControlPlane's spec. Each converted field is removed, so that the rest can be reported.

use serde_json::{Value, json};

use crate::util::encoding::without_nulls;

const DEPLOYMENT: &str = "controlPlane.deployment";
pub const COMPONENTS: [&str; 3] = ["apiServer", "controllerManager", "scheduler"];

/// These fields need no conversion, because they stay in effect on the adopted Service or in the tenant's objects.
const UNTOUCHED: [&str; 7] = [
    "controlPlane.service",
    "networkProfile.loadBalancerSourceRanges",
    "networkProfile.loadBalancerClass",
    "networkProfile.allowAddressAsExternalIP",
    "networkProfile.dnsServiceIPs",
    "kubernetes.kubelet.cgroupfs",
    "kubernetes.kubelet.configurationJSONPatches",
];

/// Prefixes of the flags for which Kamaji ignores the user's value. The conversion drops these flags, because in a
/// ControlPlane the user's value would take effect.
const DERIVED_FLAGS: &str = "advertise-address= client-ca-file= enable-admission-plugins= service-cluster-ip-range= kubelet-client- \
    kubelet-preferred-address-types= proxy-client- requestheader-allowed-names= requestheader-client-ca-file= secure-port= \
    service-account-key-file= service-account-signing-key-file= tls-cert-file= tls-private-key-file= etcd-servers etcd-prefix= \
    etcd-cafile= etcd-certfile= etcd-keyfile= etcd-compaction-interval= egress-selector-config-file= kubeconfig= \
    authentication-kubeconfig= authorization-kubeconfig=";

/// The defaults that Kamaji's CRD fills in. A field with such a value counts as unset.
fn defaults() -> Value {
    let proxy = "registry.k8s.io/kas-network-proxy/proxy";
    json!({
        "kubernetes": {"kubelet": {"preferredAddressTypes": ["InternalIP", "ExternalIP", "Hostname"]}},
        "controlPlane": {"deployment": {
            "serviceAccountName": "default",
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "100%"}},
            "registrySettings": {
                "registry": "registry.k8s.io",
                "apiServerImage": "kube-apiserver",
                "controllerManagerImage": "kube-controller-manager",
                "schedulerImage": "kube-scheduler",
            },
        }},
        "addons": {"konnectivity": {
            "server": {"image": format!("{proxy}-server"), "port": 8132},
            "agent": {
                "image": format!("{proxy}-agent"),
                "mode": "DaemonSet",
                "tolerations": [{"key": "CriticalAddonsOnly", "operator": "Exists"}],
            },
        }},
    })
}

fn pointer(path: &str) -> String {
    format!("/{}", path.replace('.', "/"))
}

pub fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap_or_default()
}

fn is_blank(value: &Value) -> bool {
    [Value::Null, json!(""), json!([]), json!({})].contains(value)
}

/// Removes empty fields, except inside lists, where an empty map such as `emptyDir` can have a meaning.
pub fn drop_empty(value: &mut Value) {
    let Some(fields) = value.as_object_mut() else { return };
    fields.values_mut().for_each(drop_empty);
    fields.retain(|_, field| !is_blank(field));
}

/// The fields of a TenantControlPlane's spec that haven't been converted yet.
pub struct Fields {
    spec: Value,
    defaults: Value,
    pub warnings: Vec<String>,
}

impl Fields {
    pub fn new(spec: &Value) -> Self {
        Self { spec: without_nulls(spec.clone()), defaults: defaults(), warnings: Vec::new() }
    }

    /// Removes and returns a field. Returns null if the field is empty or has Kamaji's default.
    pub fn take(&mut self, path: &str) -> Value {
        let removed = self.spec.pointer_mut(&pointer(path)).map(Value::take);
        removed
            .filter(|value| !is_blank(value) && self.defaults.pointer(&pointer(path)) != Some(value))
            .unwrap_or_default()
    }

    pub fn take_deployment(&mut self, path: &str) -> Value {
        self.take(&format!("{DEPLOYMENT}.{path}"))
    }

    fn list(&mut self, path: &str) -> Option<&mut Vec<Value>> {
        self.spec.pointer_mut(&pointer(&format!("{DEPLOYMENT}.{path}")))?.as_array_mut()
    }

    fn take_flag(&mut self, name: &str) -> Vec<String> {
        let value = |argument: &Value| Some(argument.as_str()?.strip_prefix(name)?.strip_prefix('=')?.to_string());
        let removed = self
            .list("extraArgs.apiServer")
            .map(|arguments| arguments.extract_if(.., |argument| value(argument).is_some()));
        removed.into_iter().flatten().filter_map(|argument| value(&argument)).collect()
    }

    /// Removes `--encryption-provider-config` and its mount, and returns the Secret and key that hold the file. Changes
    /// nothing if the file isn't in a Secret.
    pub fn take_encryption(&mut self) -> Option<(String, String)> {
        let mut remaining = Self::new(&self.spec);
        let path = remaining.take_flag("--encryption-provider-config").pop()?;
        let key_in = |mount: &Value| {
            let below = path.strip_prefix(mount["mountPath"].as_str()?.trim_end_matches('/'))?;
            let key = if below.is_empty() { mount["subPath"].as_str() } else { below.strip_prefix('/') };
            key.map(String::from)
        };
        let other_flags = json!(remaining.list("extraArgs.apiServer")).to_string();
        let mounts = remaining.list("additionalVolumeMounts.apiServer")?;
        let mount = mounts.iter().find(|mount| key_in(mount).is_some())?.clone();
        // Keep the mount if another flag reads a file from it.
        mounts.retain(|other| {
            *other != mount || other["mountPath"].as_str().is_some_and(|path| other_flags.contains(path))
        });
        let volume =
            remaining.list("additionalVolumes")?.iter().find(|volume| volume["name"] == mount["name"])?.clone();
        let file = key_in(&mount)?;
        let mut items = volume["secret"]["items"].as_array().into_iter().flatten();
        let key = items.find(|item| item["path"] == *file).and_then(|item| item["key"].as_str()).unwrap_or(&file);
        let secret_and_key = (volume["secret"]["secretName"].as_str()?.into(), key.into());
        *self = remaining;
        Some(secret_and_key)
    }

    /// Returns the converted part of the ControlPlane's spec, which may still have empty fields.
    pub fn carry_over(&mut self) -> Value {
        UNTOUCHED.iter().for_each(|path| drop(self.take(path)));
        let has = |addon: &str| self.spec["addons"][addon].is_object();
        let [dns, proxy, tunnel] = ["coreDNS", "kubeProxy", "konnectivity"].map(|addon| (!has(addon)).then_some(false));
        let [services, pods] = [("service", "10.96.0.0/16"), ("pod", "10.244.0.0/16")].map(|(kind, default)| {
            let single_range = self.take(&format!("networkProfile.{kind}Cidr"));
            let ranges = self.take(&format!("networkProfile.{kind}Cidrs"));
            if ranges.is_array() { ranges } else { json!([single_range.as_str().unwrap_or(default)]) }
        });
        let domain = self.take("networkProfile.clusterDomain");
        let mut issuers = self.take_flag("--service-account-issuer");
        // Kamaji's default issuer ignores the cluster domain, whereas the operator's includes it.
        if issuers.is_empty() && domain.as_str().is_some_and(|domain| domain != "cluster.local") {
            issuers.push("https://kubernetes.default.svc.cluster.local".into());
        }
        let mut spec = json!({
            "version": self.take("kubernetes.version"),
            "replicas": self.take_deployment("replicas").as_i64().unwrap_or(2),
            "imageRegistry": self.take_deployment("registrySettings.registry"),
            "network": {"serviceCIDRs": services, "podCIDRs": pods, "dnsDomain": domain},
            "expose": {"extraSANs": self.take("networkProfile.certSANs")},
            "serviceAccountIssuers": issuers,
            "tunnel": {"enabled": tunnel},
            "addons": {"coreDNS": {"enabled": dns}, "kubeProxy": {"enabled": proxy}},
            "pods": {
                "nodeSelector": self.take_deployment("nodeSelector"),
                "nodeAffinity": self.take_deployment("affinity.nodeAffinity"),
                "tolerations": self.take_deployment("tolerations"),
                "runtimeClassName": self.take_deployment("runtimeClassName"),
            },
        });
        self.carry_over_components(&mut spec);
        spec
    }

    /// Kamaji runs all three components in one pod. Its additional containers move to the API server's pod.
    fn carry_over_components(&mut self, spec: &mut Value) {
        let metadata = self.take_deployment("podAdditionalMetadata");
        let volumes = self.take_deployment("additionalVolumes");
        let containers = self.take_deployment("additionalContainers");
        let init_containers = self.take_deployment("additionalInitContainers");
        let joined = |list: Value| {
            Some(items(&list).iter().filter_map(Value::as_str).collect::<Vec<_>>().join(","))
                .filter(|text| !text.is_empty())
        };
        let api_server_flags = [
            // Compaction is off, because the etcd is shared and this tenant's etcd user may only access its own prefix.
            ("etcd-compaction-interval", Some("0".into())),
            ("enable-admission-plugins", joined(self.take("kubernetes.admissionControllers"))),
            ("kubelet-preferred-address-types", joined(self.take("kubernetes.kubelet.preferredAddressTypes"))),
        ];
        for component in COMPONENTS {
            let is_api_server = component == COMPONENTS[0];
            let mounts = self.take_deployment(&format!("additionalVolumeMounts.{component}"));
            let added = if is_api_server { api_server_flags.as_slice() } else { &[] };
            let added = added.iter().filter_map(|(name, value)| Some(json!(format!("--{name}={}", value.as_ref()?))));
            let flag = |argument: &Value| argument.as_str().unwrap_or_default().trim_start_matches('-').to_string();
            let is_derived = |argument: &Value| DERIVED_FLAGS.split(' ').any(|start| flag(argument).starts_with(start));
            let user_flags = items(&self.take_deployment(&format!("extraArgs.{component}")));
            let (dropped, user_flags): (Vec<_>, Vec<_>) = user_flags.into_iter().partition(is_derived);
            let warning = |argument| {
                format!(
                    "spec.{DEPLOYMENT}.extraArgs.{component}: --{} is left out, because the operator sets it",
                    flag(argument)
                )
            };
            self.warnings.extend(dropped.iter().map(warning));
            let arguments: Value = added.chain(user_flags).collect();
            let [containers, init_containers] =
                [&containers, &init_containers].map(|list| if is_api_server { items(list) } else { Vec::new() });
            let container_mounts =
                containers.iter().chain(&init_containers).flat_map(|container| items(&container["volumeMounts"]));
            let mounted_names: Vec<Value> =
                items(&mounts).into_iter().chain(container_mounts).map(|mount| mount["name"].clone()).collect();
            let volumes: Value =
                items(&volumes).into_iter().filter(|volume| mounted_names.contains(&volume["name"])).collect();
            spec["resources"][component] = self.take_deployment(&format!("resources.{component}"));
            spec[component] = json!({"extraArgs": arguments, "overlay": {"metadata": metadata, "spec": {
                "additionalVolumes": volumes,
                "additionalContainers": containers,
                "additionalInitContainers": init_containers,
                format!("{component}Container"): {"additionalVolumeMounts": mounts},
            }}});
        }
    }

    /// Returns the paths of the fields that are set but weren't converted. A map three levels below `spec` is reported
    /// as a whole, unless Kamaji fills in defaults there, which would hide the fields that the user has set.
    pub fn unconverted(&self) -> Vec<String> {
        fn find(path: String, value: &Value, default: &Value, depth: usize) -> Vec<String> {
            let inner = |(name, field): (&String, _)| find(format!("{path}.{name}"), field, &default[name], depth + 1);
            match value.as_object().map(|fields| fields.iter().flat_map(inner).collect::<Vec<_>>()) {
                Some(within) if within.is_empty() || depth < 3 || default.is_object() => within,
                None if is_blank(value) || value == false || value == default => Vec::new(),
                _ => vec![path],
            }
        }
        find("spec".into(), &self.spec, &self.defaults, 0)
    }
}
