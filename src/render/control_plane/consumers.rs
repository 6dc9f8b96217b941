//! Lists the pods and Secrets that depend on the root keys (the CAs, the service-account key and the encryption key),
//! so that a rotation can tell when all of them have the new keys.

use std::collections::BTreeSet;

use super::{Endpoint, Plan};
use crate::{
    api::{matryoshka::Root, problem::Problem},
    pki::ClientIdentity,
    render::{
        component,
        credentials::key_rotation,
        etcd,
        inputs::{Inputs, Source},
        references::{self, Reference},
    },
    util::files::Files,
};

/// The pods of one workload, and the Secrets and ConfigMaps that they read.
pub struct Consumer {
    pub app: String,
    read: Vec<Reference>,
}

impl Consumer {
    pub fn sources(&self) -> BTreeSet<Source> {
        self.read.iter().map(|reference| reference.source.clone()).collect()
    }

    /// Returns the checksum annotation of a pod that started with these inputs.
    pub fn checksum(&self, digests: &Inputs<[u8; 32]>) -> String {
        references::checksum(&self.read, digests)
    }
}

/// A Secret that another controller derives from one of the control plane's.
pub struct DerivedSecret {
    pub name: String,
    pub origin: String,
    /// Returns whether this Secret's files (the first argument) match those of its origin (the second).
    pub is_current: fn(Files, Files) -> bool,
}

impl Plan<'_> {
    /// Returns the workloads that read the keys. The API servers come first.
    pub fn consumers(&self, endpoint: &Endpoint) -> Result<Vec<Consumer>, Problem> {
        let (pods, settings) = (self.wanted_pods(), self.settings);
        let plans = [
            component::Plan::new(&self.api_server(endpoint, &pods)?, settings)?,
            component::Plan::new(&self.controller_manager(&pods)?, settings)?,
            component::Plan::new(&self.scheduler(&pods)?, settings)?,
        ];
        let components = self.children.components().into_iter().zip(plans);
        let mut consumers: Vec<_> = components.map(|((_, app), plan)| Consumer { app, read: plan.read }).collect();
        if let Some(resource) = self.etcd()
            && self.rotates_etcd()
        {
            let plan = etcd::Plan::new(&resource, settings)?;
            consumers.push(Consumer { read: plan.members(1, plan.size)?.read, app: plan.app });
        }
        if self.has_sites() {
            consumers.push(Consumer { app: self.sites_app(), read: self.sites_references()? });
        }
        Ok(consumers)
    }

    pub fn derived_secrets(&self) -> Vec<DerivedSecret> {
        let embeds_certificate: fn(Files, Files) -> bool = |file, leaf| {
            file.get("kubeconfig").and_then(|file| ClientIdentity::of_kubeconfig(file))
                == Some(ClientIdentity::of_secret(leaf))
        };
        let trusts_root: fn(Files, Files) -> bool = |leaf, root| {
            leaf.get("ca.crt").cloned()
                == root.get("tls.crt").map(|certificate| key_rotation::trusted(certificate, &root))
        };
        let users = ["controller-manager", "scheduler"].into_iter().chain(self.has_sites().then_some("sites"));
        let kubeconfigs =
            users.map(|user| (format!("{user}-kubeconfig"), user)).chain([("kubeconfig".into(), "admin")]);
        let kubeconfigs = kubeconfigs.map(|(file, user)| DerivedSecret {
            name: self.secret(&file),
            origin: self.secret(user),
            is_current: embeds_certificate,
        });
        let leaves = if self.rotates_etcd() {
            vec![etcd::client_secret(&self.children.etcd), etcd::member_secret(&self.children.etcd)]
        } else {
            Vec::new()
        };
        kubeconfigs
            .chain(leaves.into_iter().map(|name| DerivedSecret {
                name,
                origin: self.root_secret(Root::EtcdCa),
                is_current: trusts_root,
            }))
            .collect()
    }

    /// Whether the members of the control plane's own Etcd get a new CA.
    pub fn rotates_etcd(&self) -> bool {
        self.record.is_rotating(Root::EtcdCa) && self.record.datastore.is_managed()
    }
}
