//! Lists a control plane's root keys, such as its CAs, and the certificates that they sign. Their Secrets have the
//! names that Cluster API expects.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use super::{CLUSTER_NAME_LABEL, Endpoint, Plan};
use crate::{
    api::{
        matryoshka::Usage,
        names::{CONTROL_PLANE_LABEL, OPERATOR},
        problem::Problem,
    },
    pki::AltName,
    render::credentials::Credentials,
};

pub const SECRET_TYPE: &str = "cluster.x-k8s.io/secret";
/// The admin kubeconfig gets its rights from a binding of this group, so deleting the binding revokes them.
pub const ADMIN_GROUP: &str = "matryoshka:cluster-admins";
pub const KUBELET_CLIENT: &str = "kube-apiserver-kubelet-client";
pub const FRONT_PROXY_CLIENT: &str = "front-proxy-client";

impl Plan<'_> {
    pub fn secret_labels(&self) -> BTreeMap<String, String> {
        [(CLUSTER_NAME_LABEL.into(), self.record.cluster.name.clone()), (CONTROL_PLANE_LABEL.into(), self.name.clone())]
            .into()
    }

    pub fn credentials(&self, endpoint: &Endpoint) -> Result<Credentials, Problem> {
        let spec = self.spec.pki.clone().unwrap_or_default();
        let mut credentials = Credentials::new(&self.resource.metadata, &spec, SECRET_TYPE, self.secret_labels())?;
        let cluster_ca = &self.record.cluster.ca_secret;
        let proxy_ca = self.secret("proxy");
        match spec.ca_secret {
            Some(_) => credentials.user_authority(cluster_ca),
            None => credentials.authority(cluster_ca, "kubernetes"),
        }
        credentials.authority(&proxy_ca, "front-proxy-ca");
        credentials.token_key(&self.secret("sa"));
        if !self.wanted_datastore().is_external() {
            credentials.authority(&self.secret("etcd"), "etcd-ca");
            credentials.new_root = self.is_leaving_external().then(|| self.secret("etcd"));
        }

        credentials.server(
            &self.secret("apiserver"),
            cluster_ca,
            "kube-apiserver",
            &[Usage::Server],
            self.served_names(endpoint),
        );
        credentials.client(&self.secret(FRONT_PROXY_CLIENT), &proxy_ca, FRONT_PROXY_CLIENT, None);
        for (suffix, user, group) in [
            ("kubelet-client", KUBELET_CLIENT, None),
            ("admin", "kubernetes-admin", Some(ADMIN_GROUP)),
            ("operator", OPERATOR, Some("system:masters")),
        ] {
            credentials.client(&self.secret(suffix), cluster_ca, user, group);
        }
        // Each component also serves its metrics with this certificate, so it needn't generate RSA keys when it starts.
        for component in ["controller-manager", "scheduler"] {
            let user = format!("system:kube-{component}");
            let names = vec![AltName::Dns(format!("kube-{component}"))];
            credentials.server(&self.secret(component), cluster_ca, &user, &[Usage::Client, Usage::Server], names);
        }
        if self.has_sites() {
            credentials.client(&self.secret("sites"), cluster_ca, super::sites::USER, None);
        }
        credentials.signer(&self.secret("signer"), cluster_ca);
        self.add_rotation(&mut credentials);
        Ok(credentials)
    }

    /// Returns the names in the API server's certificate. The loopback names are for port-forwarding.
    fn served_names(&self, endpoint: &Endpoint) -> Vec<AltName> {
        let full_name = format!("kubernetes.default.svc.{}", self.network.domain);
        let hosts = ["localhost", "kubernetes", "kubernetes.default", "kubernetes.default.svc", &full_name];
        let addresses =
            self.network.service_addresses(1).chain([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
        let in_cluster = hosts.into_iter().map(|host| AltName::Dns(host.into())).chain(addresses.map(AltName::Ip));
        in_cluster.chain(endpoint.alt_names.iter().cloned()).collect()
    }
}
