//! The settings in the spec of Kamaji's TenantControlPlane. Each is taken out as it is carried over, so the rest can be named.

use serde_json::{Value, json};

use crate::util::encoding::without_nulls;

const DEPLOYMENT: &str = "controlPlane.deployment";
pub const COMPONENTS: [&str; 3] = ["apiServer", "controllerManager", "scheduler"];

/// These go on as they are, on the adopted Service or in the tenant's own objects.
const UNTOUCHED: [&str; 7] = [
    "controlPlane.service",
    "networkProfile.loadBalancerSourceRanges",
    "networkProfile.loadBalancerClass",
    "networkProfile.allowAddressAsExternalIP",
    "networkProfile.dnsServiceIPs",
    "kubernetes.kubelet.cgroupfs",
    "kubernetes.kubelet.configurationJSONPatches",
];

/// The starts of the flags that Kamaji derives, and for which it drops a user's. Here the user's would win.
const DERIVED_FLAGS: &str = "advertise-address= client-ca-file= enable-admission-plugins= service-cluster-ip-range= kubelet-client- \
    kubelet-preferred-address-types= proxy-client- requestheader-allowed-names= requestheader-client-ca-file= secure-port= \
    service-account-key-file= service-account-signing-key-file= tls-cert-file= tls-private-key-file= etcd-servers etcd-prefix= \
    etcd-cafile= etcd-certfile= etcd-keyfile= etcd-compaction-interval= egress-selector-config-file= kubeconfig= \
    authentication-kubeconfig= authorization-kubeconfig=";

/// What Kamaji's API server fills in, and so is nobody's wish.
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

/// Not within lists, where an empty map may mean something, as `emptyDir` does.
pub fn drop_empty(value: &mut Value) {
    let Some(fields) = value.as_object_mut() else { return };
    fields.values_mut().for_each(drop_empty);
    fields.retain(|_, field| !is_blank(field));
}

pub struct Fields {
    spec: Value,
    defaults: Value,
    pub notes: Vec<String>,
}

impl Fields {
    pub fn new(spec: &Value) -> Self {
        Self { spec: without_nulls(spec.clone()), defaults: defaults(), notes: Vec::new() }
    }

    /// Null if it is blank, or as Kamaji filled it in.
    pub fn take(&mut self, path: &str) -> Value {
        let taken = self.spec.pointer_mut(&pointer(path)).map(Value::take);
        taken
            .filter(|value| !is_blank(value) && self.defaults.pointer(&pointer(path)) != Some(value))
            .unwrap_or_default()
    }

    pub fn of_pods(&mut self, path: &str) -> Value {
        self.take(&format!("{DEPLOYMENT}.{path}"))
    }

    fn list(&mut self, path: &str) -> Option<&mut Vec<Value>> {
        self.spec.pointer_mut(&pointer(&format!("{DEPLOYMENT}.{path}")))?.as_array_mut()
    }

    fn take_flag(&mut self, name: &str) -> Vec<String> {
        let value = |argument: &Value| Some(argument.as_str()?.strip_prefix(name)?.strip_prefix('=')?.to_string());
        let taken = self.list("extraArgs.apiServer").map(|all| all.extract_if(.., |each| value(each).is_some()));
        taken.into_iter().flatten().filter_map(|each| value(&each)).collect()
    }

    /// The Secret and the key of the encryption's file, if the flag leads to one. Otherwise the flag and its volume stay.
    pub fn take_encryption(&mut self) -> Option<(String, String)> {
        let mut rest = Self::new(&self.spec);
        let path = rest.take_flag("--encryption-provider-config").pop()?;
        let key_in = |mount: &Value| {
            let below = path.strip_prefix(mount["mountPath"].as_str()?.trim_end_matches('/'))?;
            mount["subPath"].as_str().filter(|_| below.is_empty()).or(below.strip_prefix('/')).map(String::from)
        };
        let other_flags = json!(rest.list("extraArgs.apiServer")).to_string();
        let mounts = rest.list("additionalVolumeMounts.apiServer")?;
        let mount = mounts.iter().find(|mount| key_in(mount).is_some())?.clone();
        // Another flag may read a file beside it.
        mounts
            .retain(|each| *each != mount || each["mountPath"].as_str().is_some_and(|path| other_flags.contains(path)));
        let volume = rest.list("additionalVolumes")?.iter().find(|volume| volume["name"] == mount["name"])?.clone();
        let (file, mut items) = (key_in(&mount)?, volume["secret"]["items"].as_array().into_iter().flatten());
        let key = items.find(|item| item["path"] == *file).and_then(|item| item["key"].as_str()).unwrap_or(&file);
        let found = (volume["secret"]["secretName"].as_str()?.into(), key.into());
        *self = rest;
        Some(found)
    }

    /// As part of a ControlPlane's spec, with blanks.
    pub fn carry_over(&mut self) -> Value {
        UNTOUCHED.iter().for_each(|path| drop(self.take(path)));
        let has = |addon: &str| self.spec["addons"][addon].is_object();
        let [dns, proxy, tunnel] = ["coreDNS", "kubeProxy", "konnectivity"].map(|addon| (!has(addon)).then_some(false));
        let [services, pods] = [("service", "10.96.0.0/16"), ("pod", "10.244.0.0/16")].map(|(kind, usual)| {
            let (one, all) =
                (self.take(&format!("networkProfile.{kind}Cidr")), self.take(&format!("networkProfile.{kind}Cidrs")));
            if all.is_array() { all } else { json!([one.as_str().unwrap_or(usual)]) }
        });
        let domain = self.take("networkProfile.clusterDomain");
        let mut issuers = self.take_flag("--service-account-issuer");
        // Kamaji's doesn't follow the domain, as ours does.
        if issuers.is_empty() && domain.as_str().is_some_and(|domain| domain != "cluster.local") {
            issuers.push("https://kubernetes.default.svc.cluster.local".into());
        }
        let mut spec = json!({
            "version": self.take("kubernetes.version"),
            "replicas": self.of_pods("replicas").as_i64().unwrap_or(2),
            "imageRegistry": self.of_pods("registrySettings.registry"),
            "network": {"serviceCIDRs": services, "podCIDRs": pods, "dnsDomain": domain},
            "expose": {"extraSANs": self.take("networkProfile.certSANs")},
            "serviceAccountIssuers": issuers,
            "tunnel": {"enabled": tunnel},
            "addons": {"coreDNS": {"enabled": dns}, "kubeProxy": {"enabled": proxy}},
            "pods": {
                "nodeSelector": self.of_pods("nodeSelector"),
                "nodeAffinity": self.of_pods("affinity.nodeAffinity"),
                "tolerations": self.of_pods("tolerations"),
                "runtimeClassName": self.of_pods("runtimeClassName"),
            },
        });
        self.carry_over_components(&mut spec);
        spec
    }

    /// Kamaji runs the three in one pod, so its other containers go beside the API server.
    fn carry_over_components(&mut self, spec: &mut Value) {
        let (metadata, volumes) = (self.of_pods("podAdditionalMetadata"), self.of_pods("additionalVolumes"));
        let (containers, first) = (self.of_pods("additionalContainers"), self.of_pods("additionalInitContainers"));
        let joined = |list: Value| {
            Some(items(&list).iter().filter_map(Value::as_str).collect::<Vec<_>>().join(","))
                .filter(|it| !it.is_empty())
        };
        let own_flags = [
            // Its user may touch only its own prefix, and the store is shared.
            ("etcd-compaction-interval", Some("0".into())),
            ("enable-admission-plugins", joined(self.take("kubernetes.admissionControllers"))),
            ("kubelet-preferred-address-types", joined(self.take("kubernetes.kubelet.preferredAddressTypes"))),
        ];
        for component in COMPONENTS {
            let (is_first, mounts) =
                (component == COMPONENTS[0], self.of_pods(&format!("additionalVolumeMounts.{component}")));
            let own = own_flags
                .iter()
                .filter(|_| is_first)
                .filter_map(|(name, value)| Some(json!(format!("--{name}={}", value.as_ref()?))));
            let flag = |argument: &Value| argument.as_str().unwrap_or_default().trim_start_matches('-').to_string();
            let is_derived = |argument: &Value| DERIVED_FLAGS.split(' ').any(|start| flag(argument).starts_with(start));
            let given = items(&self.of_pods(&format!("extraArgs.{component}")));
            let (dropped, given): (Vec<_>, Vec<_>) = given.into_iter().partition(is_derived);
            let note = |argument| {
                format!(
                    "spec.{DEPLOYMENT}.extraArgs.{component}: --{} is left out, as the operator sets it",
                    flag(argument)
                )
            };
            self.notes.extend(dropped.iter().map(note));
            let arguments: Value = own.chain(given).collect();
            let [containers, first] = [&containers, &first].map(|list| if is_first { items(list) } else { Vec::new() });
            let others = containers.iter().chain(&first).flat_map(|container| items(&container["volumeMounts"]));
            let used: Vec<Value> =
                items(&mounts).into_iter().chain(others).map(|mount| mount["name"].clone()).collect();
            let volumes: Value = items(&volumes).into_iter().filter(|volume| used.contains(&volume["name"])).collect();
            spec["resources"][component] = self.of_pods(&format!("resources.{component}"));
            spec[component] = json!({"extraArgs": arguments, "overlay": {"metadata": metadata, "spec": {
                "additionalVolumes": volumes,
                "additionalContainers": containers,
                "additionalInitContainers": first,
                format!("{component}Container"): {"additionalVolumeMounts": mounts},
            }}});
        }
    }

    /// The fields that say something and weren't taken, each as high up as it can be named.
    pub fn left(&self) -> Vec<String> {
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
