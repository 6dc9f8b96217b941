//! Renders the objects that the admin, the API server and `kubeadm join` need inside a tenant.

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::{
    Endpoint, Plan, TenantObject,
    certificates::{ADMIN_GROUP, KUBELET_CLIENT},
    network,
};
use crate::{
    api::{matryoshka::RotationStage, version::Version},
    pki,
    render::images,
    util::encoding::to_yaml,
};

const RBAC: &str = "rbac.authorization.k8s.io";
pub const BOOTSTRAPPERS: (&str, &str) = ("Group", "system:bootstrappers:kubeadm:default-node-token");
const NODES: (&str, &str) = ("Group", "system:nodes");

/// Returns a ClusterRoleBinding, or a RoleBinding if there is a namespace. ServiceAccount subjects are in kube-system.
pub(super) fn binding(namespace: Option<&str>, name: &str, role: &str, subjects: &[(&str, &str)]) -> TenantObject {
    let scope = if namespace.is_some() { "Role" } else { "ClusterRole" };
    let subject = |(kind, name): &(&str, &str)| match *kind {
        "ServiceAccount" => json!({"kind": kind, "name": name, "namespace": "kube-system"}),
        _ => json!({"apiGroup": RBAC, "kind": kind, "name": name}),
    };
    let fields = json!({
        "roleRef": {"apiGroup": RBAC, "kind": scope, "name": role},
        "subjects": subjects.iter().map(subject).collect::<Value>(),
    });
    TenantObject::new(&format!("{RBAC}/v1"), &format!("{scope}Binding"), namespace, name, fields)
}

/// Returns a role with these rules, and its binding.
pub fn grant(namespace: Option<&str>, name: &str, rules: Value, subjects: &[(&str, &str)]) -> [TenantObject; 2] {
    let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
    let role = TenantObject::new(&format!("{RBAC}/v1"), kind, namespace, name, json!({"rules": rules}));
    [role, binding(namespace, name, name, subjects)]
}

pub(super) fn config_map(namespace: &str, name: &str, key: &str, text: String) -> TenantObject {
    TenantObject::new("v1", "ConfigMap", Some(namespace), name, json!({"data": {key: text}}))
}

pub fn admin_binding() -> TenantObject {
    binding(None, "matryoshka:cluster-admins", "cluster-admin", &[("Group", ADMIN_GROUP)])
}

impl Plan<'_> {
    pub(super) fn joining(&self, endpoint: &Endpoint, version: &Version, authority: &[u8]) -> Vec<TenantObject> {
        let requests = "system:certificates.k8s.io:certificatesigningrequests";
        let mut objects = Vec::from(
            [
                ("matryoshka:kubelet-client", "system:kubelet-api-admin", ("User", KUBELET_CLIENT)),
                ("kubeadm:kubelet-bootstrap", "system:node-bootstrapper", BOOTSTRAPPERS),
                ("kubeadm:node-autoapprove-bootstrap", &format!("{requests}:nodeclient"), BOOTSTRAPPERS),
                ("kubeadm:node-autoapprove-certificate-rotation", &format!("{requests}:selfnodeclient"), NODES),
            ]
            .map(|(name, role, subject)| binding(None, name, role, &[subject])),
        );
        objects.push(admin_binding());
        let get_nodes = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]);
        objects.extend(grant(None, "kubeadm:get-nodes", get_nodes, &[BOOTSTRAPPERS]));
        for (namespace, name, map, readers) in [
            (
                "kube-public",
                "kubeadm:bootstrap-signer-clusterinfo",
                "cluster-info",
                &[("User", "system:anonymous")][..],
            ),
            ("kube-system", "kubeadm:nodes-kubeadm-config", "kubeadm-config", &[BOOTSTRAPPERS, NODES]),
            ("kube-system", "kubeadm:kubelet-config", "kubelet-config", &[BOOTSTRAPPERS, NODES]),
        ] {
            let rule =
                json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [map], "verbs": ["get"]});
            objects.extend(grant(Some(namespace), name, json!([rule]), readers));
        }

        // Once a rotation has moved every server to the new CA, a joining node doesn't need the old one.
        let has_moved = self.rotation().is_some_and(|rotation| rotation.stage >= RotationStage::Waiting);
        let signer = if has_moved { pki::certificates(authority).next() } else { None };
        let authority = signer.map_or(authority.into(), |signer| signer.to_pem().into_bytes());
        let cluster = json!({"server": endpoint.url(), "certificate-authority-data": ByteString(authority)});
        let discovery = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
        objects.push(config_map("kube-public", "cluster-info", "kubeconfig", to_yaml(&discovery)));
        objects.extend(kubernetes_endpoints(endpoint));
        let kubeadm = self.kubeadm_configuration(endpoint, version);
        objects.push(config_map("kube-system", "kubeadm-config", "ClusterConfiguration", to_yaml(&kubeadm)).editable());
        objects.push(
            config_map("kube-system", "kubelet-config", "kubelet", to_yaml(&self.kubelet_configuration())).editable(),
        );
        objects
    }

    /// Uses v1beta3 for as long as the version skew policy allows a kubeadm that doesn't know v1beta4.
    fn kubeadm_configuration(&self, endpoint: &Endpoint, version: &Version) -> Value {
        json!({
            "apiVersion": if version.since(34) { "kubeadm.k8s.io/v1beta4" } else { "kubeadm.k8s.io/v1beta3" },
            "kind": "ClusterConfiguration",
            "clusterName": self.record.cluster.name,
            "kubernetesVersion": version.tag,
            "controlPlaneEndpoint": endpoint.authority(),
            "imageRepository": self.pods.images.registry.as_deref().unwrap_or(images::KUBERNETES_REGISTRY).trim_end_matches('/'),
            "networking": {
                "dnsDomain": self.network.domain,
                "serviceSubnet": network::texts(&self.network.services).join(","),
                "podSubnet": network::texts(&self.network.pods).join(","),
            },
        })
    }

    /// The configuration is minimal, so that older kubelets accept it. kubeadm fills in the rest.
    fn kubelet_configuration(&self) -> Value {
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "clusterDNS": self.network.service_addresses(10).take(1).collect::<Vec<_>>(),
            "clusterDomain": self.network.domain,
            "cgroupDriver": "systemd",
            "rotateCertificates": true,
            "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"}},
        })
    }
}

/// Returns the EndpointSlice and the Endpoints of the tenant's `kubernetes` Service. Proxies may read either.
pub fn kubernetes_endpoints(endpoint: &Endpoint) -> Vec<TenantObject> {
    let Some(address) = endpoint.advertised else { return Vec::new() };
    let ports = json!([{"name": "https", "port": address.port(), "protocol": "TCP"}]);
    let slice = json!({
        "metadata": {"labels": {"kubernetes.io/service-name": "kubernetes"}},
        "addressType": if address.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": [{"addresses": [address.ip()], "conditions": {"ready": true}}],
        "ports": ports,
    });
    let list = json!({
        "metadata": {"labels": {"endpointslice.kubernetes.io/skip-mirror": "true"}},
        "subsets": [{"addresses": [{"ip": address.ip()}], "ports": ports}],
    });
    vec![
        TenantObject::new("discovery.k8s.io/v1", "EndpointSlice", Some("default"), "kubernetes", slice),
        TenantObject::new("v1", "Endpoints", Some("default"), "kubernetes", list),
    ]
}
