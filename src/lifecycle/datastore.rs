//! Describes which etcd holds a control plane's data: its own, one that tenants share, or an external one. Also keeps
//! the [`Record`], the control plane's saved state, in step with what is observed of that data.

use std::fmt;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::{Observed, Record};
use crate::{
    api::{
        matryoshka::{ControlPlane, SharedKeys},
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    util::hash::short_hash,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Datastore {
    #[default]
    Managed,
    Shared(StoreName),
    External {
        prefix: String,
    },
}

/// Names a shared Etcd.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreName {
    pub namespace: String,
    pub name: String,
}

/// The state of the key that marks a tenant's data in a shared etcd as complete. A restore deletes this key first,
/// and writes it last.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Marker {
    /// The shared etcd didn't answer, or the control plane doesn't use one.
    #[default]
    Unknown,
    Missing,
    /// The key exists, and was written at this revision.
    Present(i64),
}

impl Datastore {
    /// The prefix that an API server gives its keys unless it is told otherwise.
    pub const DEFAULT_PREFIX: &str = "/registry";

    /// Returns the datastore that the spec asks for. `current` is the one in the record, if there is a record.
    pub fn wanted_by(resource: &ControlPlane, current: Option<&Self>) -> Self {
        let etcd = resource.spec.etcd.as_ref();
        let own_namespace = resource.namespace().unwrap_or("default".into());
        if let Some(external) = etcd.and_then(|etcd| etcd.external.as_ref()) {
            let prefix = match (&external.prefix, current) {
                (Some(prefix), _) | (None, Some(Self::External { prefix })) => prefix.clone(),
                _ if resource.spec.import.is_some() => Self::DEFAULT_PREFIX.into(),
                // Two control planes with the same prefix in one etcd would overwrite each other's data.
                _ => format!("/control-planes/{own_namespace}/{}", resource.name_any()),
            };
            return Self::External { prefix };
        }
        let Some(shared) = etcd.and_then(|etcd| etcd.shared.clone()) else { return Self::Managed };
        Self::Shared(StoreName { namespace: shared.namespace.unwrap_or(own_namespace), name: shared.name })
    }

    pub fn is_managed(&self) -> bool {
        *self == Self::Managed
    }

    pub fn is_external(&self) -> bool {
        matches!(self, Self::External { .. })
    }

    pub fn shared(&self) -> Option<&StoreName> {
        if let Self::Shared(store) = self { Some(store) } else { None }
    }
}

impl fmt::Display for Datastore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Managed => write!(out, "the control plane's own etcd"),
            Self::Shared(store) => write!(out, "the shared {store}"),
            Self::External { prefix } => write!(out, "an external etcd with the prefix {prefix}"),
        }
    }
}

impl fmt::Display for StoreName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Etcd {}/{}", self.namespace, self.name)
    }
}

impl StoreName {
    /// The names come from the spec or from the record, and are checked before they become part of a URL.
    pub fn check(&self) -> Result<(), Problem> {
        names::check_object_name("spec.etcd.shared.namespace", &self.namespace)?;
        names::check_object_name("spec.etcd.shared.name", &self.name)
    }

    pub fn starting(&self) -> Problem {
        Problem::new(Reason::ClusterNotReady, format!("waiting for {self} to start"))
    }

    /// Gives only the reason of the Etcd's `Ready` condition, because the message is private to the Etcd's owner.
    pub fn unready(&self, reason: Reason) -> Problem {
        let message = format!("{self} is not ready (reason: {reason:?}); ask its owner for details");
        if reason.is_progress_report() { self.starting() } else { Problem::new(Reason::StoreNotReady, message) }
    }

    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    /// Returns the name of the control plane's Secret and NetworkPolicy for this store.
    pub fn object_name(&self, control_plane: &str) -> String {
        names::fit(&format!("{control_plane}-store-{}", short_hash(self.host(), 3)), Limit::Deployment)
    }

    /// Returns the tenant's key prefix in this etcd. The prefix contains the tenant's namespace and name, so editing
    /// the record can't give access to another tenant's keys.
    /// The identity separates it from an earlier control plane of the same name.
    pub fn keys_of(&self, namespace: &str, control_plane: &str, identity: Option<&String>) -> SharedKeys {
        let identity = short_hash(identity.map_or("", String::as_str), 6);
        let prefix = format!("/tenants/{namespace}/{control_plane}/{identity}/");
        SharedKeys { namespace: self.namespace.clone(), name: self.name.clone(), prefix }
    }
}

impl SharedKeys {
    pub fn store(&self) -> StoreName {
        StoreName { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    /// Returns the name of the tenant's etcd role. It is a hash, to fit in a certificate's common name.
    pub fn role(&self) -> String {
        format!("tenant-{}", short_hash(&self.prefix, 16))
    }

    /// Returns the name of the tenant's etcd user. etcd can't revoke a certificate, so each rotation gives a new user.
    pub fn user(&self, record: &Record) -> String {
        let suffix = record.trust.etcd_rotation.as_ref().map(|id| format!("-{}", short_hash(id, 4)));
        self.role() + &suffix.unwrap_or_default()
    }

    /// Returns the control plane that has this key prefix.
    pub fn tenant_of(prefix: &str) -> Option<TenantName> {
        let mut parts = prefix.strip_prefix("/tenants/")?.split('/').map(String::from);
        Some(TenantName { namespace: parts.next()?, name: parts.next()? })
    }
}

/// Names a ControlPlane from outside its namespace.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantName {
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for TenantName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// Records what is known about the data: that it exists, where it is, and whether it is complete.
pub(super) fn record_facts(record: &mut Record, seen: &Observed) {
    if let Some(ready) = &seen.versions.newest_ready {
        record.has_data = true;
        record.version = record.last_version().max(Some(ready.clone())).map(|version| version.tag);
    }
    let desired = &seen.desired;
    if !record.has_data && record.datastore != desired.datastore {
        // There is nothing to move yet, so the control plane simply switches.
        record.cleanup.retain(|store| *store != desired.datastore);
        record.cleanup.push(std::mem::replace(&mut record.datastore, desired.datastore.clone()));
    }
    if record.datastore.is_managed() && desired.datastore.is_managed() {
        // The Etcd refuses to switch between volumes and ephemeral storage once it has data, whatever the spec says.
        let stays_ephemeral = record.has_data && record.is_ephemeral;
        record.is_ephemeral = !seen.etcd.has_volumes && (desired.is_ephemeral || stays_ephemeral);
    }
    match seen.marker {
        _ if record.datastore.shared().is_none() => record.is_data_missing = false,
        Marker::Unknown => {}
        marker => record.is_data_missing = marker == Marker::Missing,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_record_gives_a_tenant_keys_or_a_user_of_another(names in prop::array::uniform4("[ab]{1,2}"), identities in prop::array::uniform2("[ab/.]{0,4}")) {
            let store = StoreName { namespace: "n".into(), name: "s".into() };
            let [one, other] = [0, 1].map(|i| store.keys_of(&names[2 * i], &names[2 * i + 1], Some(&identities[i])));
            let is_same = names[..2] == names[2..] && identities[0] == identities[1];
            prop_assert_eq!([one.prefix.starts_with(&other.prefix), one.role() == other.role()], [is_same; 2]);
        }
    }
}
