//! Renders the network plugin flannel, if a Cluster's hook `cniInstall` names it. The operator never uninstalls it.

use serde_json::{Value, json};

use super::{Plan, network};
use crate::{
    render::{
        control_plane::{SYSTEM, TenantObject, account, grant, workload},
        images, pod,
    },
    util::encoding::without_nulls,
};

const SETTINGS: &str = "kube-flannel-cfg";

impl Plan<'_> {
    /// `control_plane_images` holds the image settings of the Cluster's ControlPlane, if there is one.
    pub fn flannel(&self, control_plane_images: Option<images::Sources>) -> Vec<TenantObject> {
        let range = |ipv4: bool| {
            self.network.pods.iter().find(|range| network::is_ipv4(range) == ipv4).map(ToString::to_string)
        };
        let mut backend = json!({"Type": "vxlan"});
        for (name, text) in self.spec.network_args.iter().flatten() {
            // flannel needs its ports as numbers and its switches as booleans.
            let scalar =
                serde_json::from_str::<Value>(text).ok().filter(|value| value.is_number() || value.is_boolean());
            backend[name] = scalar.unwrap_or(text.as_str().into());
        }
        let network = without_nulls(json!({
            "EnableIPv4": range(true).is_some(),
            "Network": range(true),
            "EnableIPv6": range(false).is_some(),
            "IPv6Network": range(false),
            "Backend": backend,
        }));
        let plugins = json!({"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
            {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ]});
        let data = json!({"data": {"net-conf.json": network.to_string(), "cni-conf.json": plugins.to_string()}});
        let rules = json!([
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]},
            {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]},
            {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
        ]);
        let objects = [
            account("flannel"),
            TenantObject::new("v1", "ConfigMap", SYSTEM, SETTINGS, data),
            TenantObject::new(
                "apps/v1",
                "DaemonSet",
                SYSTEM,
                "kube-flannel-ds",
                workload(&json!({"app": "flannel"}), self.flannel_pod(control_plane_images)),
            ),
        ];
        grant(None, "flannel", rules, &[("ServiceAccount", "flannel")])
            .into_iter()
            .chain(objects)
            .map(TenantObject::editable)
            .collect()
    }

    fn flannel_pod(&self, control_plane_images: Option<images::Sources>) -> Value {
        let cluster_images = || images::Sources { registry: self.spec.image_registry.clone(), ..Default::default() };
        let sources = control_plane_images.unwrap_or_else(cluster_images);
        let resources = pod::requests("100m", "50Mi");
        let [daemon, plugin] = images::FLANNEL.map(|official| sources.image(official));
        let paths = [
            ("run", "/run/flannel"),
            ("plugins", "/opt/cni/bin"),
            ("networks", "/etc/cni/net.d"),
            ("lock", "/run/xtables.lock"),
        ];
        let [run, plugins, networks, lock] = paths.map(|(name, path)| json!({"name": name, "mountPath": path}));
        let settings = json!({"name": "settings", "mountPath": "/etc/kube-flannel"});
        let volume = |(name, path)| json!({"name": name, "hostPath": {"path": path, "type": if name == "lock" { "FileOrCreate" } else { "DirectoryOrCreate" }}});
        let field_env = |name, field| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}});
        // flannel uses the Node's address, which follows `networkDevice`.
        let mut command = vec!["/opt/bin/flanneld", "--ip-masq", "--kube-subnet-mgr", "--iface=$(NODE_IP)"];
        // In dual stack, flannel finds an interface by its IPv6 address only with this flag, and crashes without it.
        if matches!(&self.network.pods[..], [first, _] if !network::is_ipv4(first)) {
            command.push("--public-ipv6=$(NODE_IP)");
        }
        json!({
            "serviceAccountName": "flannel",
            "priorityClassName": "system-node-critical",
            "hostNetwork": true,
            "tolerations": [{"operator": "Exists"}],
            "initContainers": [
                {"name": "plugin", "image": plugin, "command": ["cp", "-f", "/flannel", "/opt/cni/bin/flannel"], "resources": resources, "volumeMounts": [plugins]},
                {
                    "name": "network",
                    "image": daemon,
                    "command": ["cp", "-f", "/etc/kube-flannel/cni-conf.json", "/etc/cni/net.d/10-flannel.conflist"],
                    "resources": resources,
                    "volumeMounts": [networks, settings],
                },
            ],
            "containers": [{
                "name": "flannel",
                "image": daemon,
                "command": command,
                "env": [field_env("POD_NAME", "metadata.name"), field_env("POD_NAMESPACE", "metadata.namespace"), field_env("NODE_IP", "status.hostIP")],
                "resources": resources,
                "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
                "volumeMounts": [run, lock, settings],
            }],
            "volumes": paths.map(volume).into_iter().chain([json!({"name": "settings", "configMap": {"name": SETTINGS}})]).collect::<Value>(),
        })
    }
}
