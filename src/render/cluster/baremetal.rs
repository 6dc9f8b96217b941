//! Renders the certificates, the Machines and kubeadm's configuration of a bare-metal Cluster.

use std::{collections::BTreeMap, net::IpAddr};

use json_patch::merge;
use serde_json::{Value, json};

use super::{AUDIT_POLICY, LOG_DIRECTORY, Plan, alt_names, audit_policy, kubeadm_flags, network, parse_flags};
use crate::{
    api::{
        devops::{Machine, MachineSpec},
        matryoshka::Kubeconfig,
        names::OPERATOR,
        problem::{Problem, Reason},
        version::Version,
    },
    pki::{self, AltName},
    render::{
        control_plane::{CLUSTER_NAME_LABEL, SECRET_TYPE, kubeconfig},
        credentials::Credentials,
        flags,
    },
    util::{encoding::without_nulls, files::Files, hash::short_hash},
};

pub const API_PORT: u16 = 6443;
pub const KUBEADM: &str = "kubeadm.k8s.io/v1beta4";
pub const PATCHES: &str = "/etc/kubernetes/patches";
/// Marks the Machines that a Cluster creates from `spec.machines`.
pub const CONTROL_PLANE_HOST_LABEL: &str = "matryoshka.onmetal.de/control-plane-host";
/// Each Secret's suffix, and the paths of its `tls.crt` and `tls.key` in kubeadm's directory.
pub const ROOTS: [(&str, &str, &str); 4] = [
    ("ca", "ca.crt", "ca.key"),
    ("proxy", "front-proxy-ca.crt", "front-proxy-ca.key"),
    ("sa", "sa.pub", "sa.key"),
    ("etcd", "etcd/ca.crt", "etcd/ca.key"),
];
/// The API's hostname. Each host's `/etc/hosts` maps it to every control-plane host.
pub(super) const API_NAME: &str = "api.matryoshka.internal";
const DOCUMENTS: [&str; 3] = ["ClusterConfiguration", "KubeletConfiguration", "KubeProxyConfiguration"];

/// The configuration that only a control-plane host gets.
#[derive(Clone)]
pub struct ControlPlaneHost {
    /// kubeadm's configuration documents, except for the host-specific InitConfiguration.
    pub documents: Vec<Value>,
    /// The path and the contents of each file that kubeadm needs on the host.
    pub files: Vec<(String, Vec<u8>)>,
    /// A hash of everything that must restart the static pods, except for the version.
    pub revision: String,
    /// A hash of everything that must restart etcd's pod. Empty if etcd is external.
    pub etcd_revision: String,
    /// The image tag that the host's etcd member must get before a Kubernetes upgrade.
    pub etcd_patch: Option<String>,
    pub data_directory: Option<String>,
    pub skips_addons: bool,
    /// Whether this host may create the cluster with `kubeadm init`.
    pub may_init: bool,
}

impl Plan<'_> {
    /// Validates the fields of a bare-metal Cluster, and returns the addresses of its control-plane hosts.
    pub(super) fn check_baremetal(&self) -> Result<Vec<IpAddr>, Problem> {
        let mut masters = Vec::new();
        for (index, host) in self.spec.machines.iter().flatten().enumerate() {
            let is_primary = |address: &IpAddr| address.is_ipv4() == network::is_ipv4(&self.network.pods[0]);
            let address = host.ip.parse().ok().filter(|address| is_primary(address) && !masters.contains(address));
            let advice = "must be an IP address of the first clusterCIDR's family, and unique in spec.machines";
            masters.push(address.ok_or(Problem::invalid(format!("spec.machines[{index}].ip"), advice))?);
        }
        if masters.is_empty() {
            return Err(Problem::invalid("spec.machines", "is required for baremetal: list one host, or three"));
        }
        let changes = self.spec.kubeadm.iter().filter_map(Value::as_object).flatten();
        if let Some((name, _)) =
            changes.clone().find(|(name, fields)| !DOCUMENTS.contains(&name.as_str()) || !fields.is_object())
        {
            let message = format!("must be an object under one of the keys {}", DOCUMENTS.join(", "));
            return Err(Problem::invalid(format!("spec.kubeadm.{name}"), message));
        }
        for field in [
            "kubernetesVersion",
            "controlPlaneEndpoint",
            "networking",
            "certificatesDir",
            "etcd/local/dataDir",
            "etcd/external",
        ] {
            let pointer = format!("/ClusterConfiguration/{field}");
            if self.spec.kubeadm.as_ref().is_some_and(|kubeadm| kubeadm.pointer(&pointer).is_some()) {
                let field = format!("spec.kubeadm.ClusterConfiguration.{}", field.replace('/', "."));
                return Err(Problem::invalid(field, "is derived from the Cluster's other fields; remove it"));
            }
        }
        // Deleting the cluster removes the subdirectory `member` of this path.
        let is_invalid = |path: String| !path.starts_with('/') || path.len() < 2 || path.contains(char::is_control);
        if self.data_directory().is_some_and(is_invalid) {
            let message = "must be the absolute path of a dedicated directory";
            return Err(Problem::invalid("spec.etcd.local.dataDir", message));
        }
        self.etcd().map(|_| masters)
    }

    /// Returns etcd's data directory, or None if etcd is external.
    pub fn data_directory(&self) -> Option<String> {
        let etcd = self.spec.etcd.clone().unwrap_or_default();
        let from_spec = etcd.local.and_then(|local| local.data_dir).filter(|path| !path.is_empty());
        etcd.external.is_none().then(|| from_spec.unwrap_or("/var/lib/etcd".into()))
    }

    /// The host and port at which nodes reach the API.
    pub fn hosts_endpoint(&self) -> String {
        self.balancer().map_or(format!("{API_NAME}:{API_PORT}"), |(host, port)| host.with_port(*port))
    }

    pub fn credentials(&self) -> Result<Credentials, Problem> {
        let mut credentials =
            Credentials::new(&self.resource.metadata, &Default::default(), SECRET_TYPE, self.secret_labels())?;
        let (cluster, etcd) = (self.secret("ca"), self.secret("etcd"));
        credentials.authority(&cluster, "kubernetes");
        credentials.authority(&self.secret("proxy"), "front-proxy-ca");
        credentials.token_key(&self.secret("sa"));
        credentials.client(&self.secret("admin"), &cluster, "kubernetes-admin", Some("kubeadm:cluster-admins"));
        credentials.client(&self.secret("operator"), &cluster, OPERATOR, Some("system:masters"));
        if self.data_directory().is_some() {
            credentials.authority(&etcd, "etcd-ca");
            credentials.client(&self.secret("etcd-client"), &etcd, OPERATOR, None);
        }
        credentials.missing_root_advice =
            self.record.as_ref().map(|_| "Each control-plane host has a copy in /etc/kubernetes/pki".into());
        Ok(credentials)
    }

    fn secret_labels(&self) -> BTreeMap<String, String> {
        [(CLUSTER_NAME_LABEL.into(), self.name.clone())].into()
    }

    pub fn kubeconfig(&self) -> Kubeconfig {
        let port = self.frontends.first().map_or(API_PORT, |(_, port)| *port);
        let host = self.annotated_address.map(AltName::Ip).or(self.frontends.first().map(|(host, _)| host.clone()));
        let server = format!("https://{}", host.unwrap_or(AltName::Ip(self.masters[0])).with_port(port));
        kubeconfig(self.metadata(&self.name), &self.name, ("admin", "kubeconfig"), &server, self.secret_labels())
    }

    pub fn machines(&self) -> impl Iterator<Item = Machine> {
        self.masters.iter().zip(self.spec.machines.iter().flatten()).map(|(address, host)| {
            let mut metadata =
                self.metadata(&format!("{}-{}", self.name, address.to_string().replace([':', '.'], "-")));
            metadata.labels.get_or_insert_default().insert(CONTROL_PLANE_HOST_LABEL.into(), "true".into());
            let spec =
                MachineSpec { cluster_name: self.name.clone(), machine: Some(host.clone()), ..Default::default() };
            Machine { metadata, spec, status: None }
        })
    }

    /// `secrets` holds the root keys and the admin certificate, by the suffix of the Secret's name. The admin
    /// certificate's expiry is part of the revision, so its renewal also renews the host's certificates.
    pub fn control_plane_host(
        &self,
        version: &Version,
        secrets: &BTreeMap<&str, Files>,
        may_init: bool,
    ) -> Result<ControlPlaneHost, Problem> {
        let file = |suffix: &str, key: &str| {
            let missing =
                || Problem::new(Reason::ClusterNotReady, format!("waiting for Secret {:?}", self.secret(suffix)));
            secrets.get(suffix).and_then(|files| files.get(key)).cloned().ok_or_else(missing)
        };
        let mut files = vec![(AUDIT_POLICY.into(), audit_policy().into())];
        for (suffix, public, private) in
            ROOTS.into_iter().filter(|(suffix, ..)| *suffix != "etcd" || self.data_directory().is_some())
        {
            files.push((format!("/etc/kubernetes/pki/{public}"), file(suffix, "tls.crt")?));
            files.push((format!("/etc/kubernetes/pki/{private}"), file(suffix, "tls.key")?));
        }
        let mut documents = self.documents()?;
        let hash = |value: Value| short_hash(value.to_string(), 8);
        let renewal = pki::expiry(&file("admin", "tls.crt")?).map(|time| time.as_second());
        let revision = hash(json!([documents, files, renewal]));
        let patch = json!({"metadata": {"annotations": {"matryoshka.onmetal.de/revision": revision}}}).to_string();
        files.extend(
            ["apiserver", "controller-manager", "scheduler"]
                .map(|part| (format!("{PATCHES}/kube-{part}.json"), patch.clone().into())),
        );
        let etcd_revision = self.data_directory().map(|_| hash(documents[0]["etcd"].clone())).unwrap_or_default();
        documents[0]["kubernetesVersion"] = version.tag.as_str().into();
        let data_directory = self.data_directory();
        let skips_addons = self.skips_addons();
        let etcd_patch = self.record.as_ref().and_then(|record| record.etcd_patch.clone());
        Ok(ControlPlaneHost {
            documents,
            files,
            revision,
            etcd_revision,
            etcd_patch,
            data_directory,
            skips_addons,
            may_init,
        })
    }

    fn etcd(&self) -> Result<Value, Problem> {
        let etcd = self.spec.etcd.clone().unwrap_or_default();
        let local = etcd.local.unwrap_or_default();
        let texts = |names: Vec<AltName>| names.iter().map(ToString::to_string).collect::<Value>();
        Ok(match etcd.external {
            Some(external) => json!({"external": external}),
            None => json!({"local": {
                "dataDir": self.data_directory(),
                "extraArgs": arguments(parse_flags("spec.etcd.local.extraArgs", &local.extra_args)?),
                "serverCertSANs": texts(alt_names("spec.etcd.local.serverCertSANs", &local.server_cert_sans)?),
                "peerCertSANs": texts(alt_names("spec.etcd.local.peerCertSANs", &local.peer_cert_sans)?),
            }}),
        })
    }

    fn documents(&self) -> Result<Vec<Value>, Problem> {
        let volumes = [("audit-policy", AUDIT_POLICY, "File"), ("audit-log", LOG_DIRECTORY, "DirectoryOrCreate")];
        let volumes = volumes.into_iter().filter(|(_, path, _)| self.uses_path(path));
        let volume =
            |(name, path, type_)| json!({"name": name, "hostPath": path, "mountPath": path, "pathType": type_});
        // Each host's address goes only in its own certificate, so that adding a host restarts no other.
        let is_master = |name: &String| self.masters.iter().any(|address| address.to_string() == *name);
        let names: Vec<String> = self.certificate_names().into_iter().filter(|name| !is_master(name)).collect();
        let registry = self.image_registry();
        let cluster = json!({
            "apiVersion": KUBEADM,
            "clusterName": self.name,
            "controlPlaneEndpoint": self.hosts_endpoint(),
            "imageRepository": registry,
            "dns": {"imageRepository": registry.map(|registry| format!("{registry}/coredns"))},
            "networking": {
                "dnsDomain": self.network.domain,
                "podSubnet": network::joined(&self.network.pods),
                "serviceSubnet": network::joined(&self.network.services),
            },
            "etcd": self.etcd()?,
            "apiServer": {"certSANs": names, "extraArgs": arguments(self.flags[0].clone()), "extraVolumes": volumes.map(volume).collect::<Value>()},
            "controllerManager": {"extraArgs": arguments(flags::merge_pairs(self.mask_flags_for_kubeadm(), self.flags[1].clone()).into_iter().collect())},
            "scheduler": {"extraArgs": arguments(self.flags[2].clone())},
        });
        let kubelet = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "cgroupDriver": "systemd"});
        // kube-proxy would otherwise remove the IPVS rules of the load balancer that has these addresses.
        let frontends = self.frontends.iter().filter_map(|(host, _)| host.address());
        let frontends = frontends.map(|address| ipnet::IpNet::from(address).to_string());
        let proxy = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "mode": if self.uses_ipvs() { "ipvs" } else { "iptables" },
            "ipvs": self.uses_ipvs().then(|| json!({"excludeCIDRs": frontends.collect::<Value>()})),
        });
        let finish = |(kind, mut document): (&str, Value)| {
            document["kind"] = kind.into();
            let generated = document.clone();
            self.spec
                .kubeadm
                .iter()
                .filter_map(|kubeadm| kubeadm.get(kind))
                .for_each(|changes| merge(&mut document, changes));
            kubeadm_flags::merge(&generated, &mut document);
            without_nulls(document)
        };
        Ok(DOCUMENTS.into_iter().zip([cluster, kubelet, proxy]).map(finish).collect())
    }

    /// In a single-stack cluster, kubeadm checks the range against the flag that has no IP family suffix.
    fn mask_flags_for_kubeadm(&self) -> impl Iterator<Item = (String, String)> {
        let is_single = self.network.pods.len() == 1;
        self.network
            .mask_flags()
            .map(move |(name, size)| (if is_single { "node-cidr-mask-size".into() } else { name }, size))
    }
}

fn arguments(flags: BTreeMap<String, String>) -> Value {
    flags.iter().map(|(name, value)| json!({"name": name, "value": flags::escape(value, &[])})).collect()
}
