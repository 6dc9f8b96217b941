//! A control plane's place in an Etcd that many share, and its move from one store to another.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Plan, SECRET_TYPE, operation::Stage, tuning::users_flags};
use crate::{
    api::{
        matryoshka::{ControlPlane, Pki, SharedKeys},
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    render::{credentials::Credentials, etcd},
    util::hash::{sha256, short_hash},
};

/// On a ControlPlane that is about to be deleted: its keys go too, whatever its policy.
pub const PURGE_ANNOTATION: &str = "matryoshka.onmetal.de/purge";
/// The reason of the Event that says that keys couldn't be removed.
pub const KEYS_KEPT: &str = "KeysKept";
/// Stands for the store's CA among the Secrets of [`Plan::shared_credentials`]. No Secret can have this name.
pub const STORE_AUTHORITY: &str = "the shared etcd's CA";
const OUR_FLAGS: [&str; 4] = ["etcd-prefix", "etcd-compaction-interval", "etcd-servers", "etcd-servers-overrides"];

/// Where the data is, unless that is an external etcd. Stored, in the record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Home {
    #[default]
    Own,
    Shared(StoreName),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoreName {
    pub namespace: String,
    pub name: String,
}

impl Home {
    pub fn wanted_by(resource: &ControlPlane) -> Self {
        let Some(given) = resource.spec.etcd.as_ref().and_then(|store| store.shared.clone()) else { return Self::Own };
        let namespace = given.namespace.or(resource.metadata.namespace.clone()).unwrap_or("default".into());
        Self::Shared(StoreName { namespace, name: given.name })
    }

    pub fn is_own(&self) -> bool {
        *self == Self::Own
    }

    pub fn shared(&self) -> Option<&StoreName> {
        if let Self::Shared(store) = self { Some(store) } else { None }
    }
}

impl std::fmt::Display for Home {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Own => write!(out, "an etcd of its own"),
            Self::Shared(StoreName { namespace, name }) => write!(out, "the shared Etcd {namespace}/{name}"),
        }
    }
}

impl StoreName {
    pub fn check(&self) -> Result<(), Problem> {
        names::check_object_name("spec.etcd.shared.namespace", &self.namespace)?;
        names::check_object_name("spec.etcd.shared.name", &self.name)
    }

    pub fn starting(&self) -> Problem {
        Problem::new(Reason::ClusterNotReady, format!("waiting for Etcd {}/{} to start", self.namespace, self.name))
    }

    /// Only the reason of its `Ready` condition, as the message is its owner's.
    pub fn unready(&self, reason: Reason) -> Problem {
        let message = format!("Etcd {}/{} says {reason:?}; ask its owner", self.namespace, self.name);
        if reason.is_progress() { self.starting() } else { Problem::new(Reason::StoreNotReady, message) }
    }

    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.name, self.namespace)
    }

    /// Of the control plane's Secret and NetworkPolicy for this store.
    pub fn object_name(&self, control_plane: &str) -> String {
        names::fit(
            &format!("{control_plane}-store-{:.6}", hex::encode(sha256(self.host().as_bytes()))),
            Limit::Deployment,
        )
    }

    /// The prefix follows from names that a tenant can't choose for another. The identity keeps out an earlier cluster of the name.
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

    /// Also its role, and its certificate's common name, which has no room for the prefix itself.
    pub fn user(&self) -> String {
        format!("tenant-{}", short_hash(&self.prefix, 16))
    }
}

impl Plan<'_> {
    pub fn shared_keys(&self, store: &StoreName) -> SharedKeys {
        store.keys_of(&self.namespace(), &self.name, self.record.identity.as_ref())
    }

    /// Where the spec wants the data, if that isn't where it is.
    pub fn destination(&self) -> Option<Home> {
        Some(Home::wanted_by(self.resource)).filter(|wanted| *wanted != self.record.home)
    }

    pub(super) fn check_shared_store(&self) -> Result<(), Problem> {
        let (wanted, tuning) = (Home::wanted_by(self.resource), self.spec.api_server.as_ref());
        let mut stores = wanted.shared().into_iter().chain(self.record.home.shared()).peekable();
        if stores.peek().is_none() {
            return Ok(());
        }
        stores.try_for_each(StoreName::check)?;
        let flags = users_flags(tuning);
        // Saying what we say does no harm, and a control plane that was converted from Kamaji does.
        let agrees = |flag| flag == "etcd-compaction-interval" && matches!(flags.value(flag), Some("0" | "0s" | "0m"));
        if let Some(flag) =
            OUR_FLAGS.into_iter().find(|flag| (flags.user_sets(flag) || flags.user_removes(flag)) && !agrees(*flag))
        {
            return Err(Problem::invalid(
                "spec.apiServer.extraArgs",
                format!("--{flag} is ours with a shared etcd; leave it alone"),
            ));
        }
        let storage = self.spec.etcd.as_ref().and_then(|store| store.managed.as_ref()?.storage.as_ref());
        let unfinished = self.record.operation.as_ref().filter(|operation| operation.stage != Stage::Starting);
        let may_go_back = unfinished.and_then(|operation| operation.moving.as_ref()).is_some_and(|it| it.from.is_own());
        match storage.is_some_and(|storage| storage.ephemeral) && !may_go_back {
            true => Err(Problem::invalid("spec.etcd.managed.storage.ephemeral", "the data can move only to a volume")),
            false => Ok(()),
        }
    }

    pub(super) fn shared_connection(&self, store: &StoreName) -> Value {
        let (secret, keys) = (json!({"name": store.object_name(&self.name)}), self.shared_keys(store));
        json!({
            "servers": [etcd::client_url(&store.host())],
            "certificateAuthoritySecret": secret,
            "keySecret": secret,
            "prefix": keys.prefix.trim_end_matches('/'),
        })
    }

    pub fn shared_credentials(&self, store: &StoreName) -> Result<Credentials, Problem> {
        let spec = Pki { ca_secret: None, ..self.spec.pki.clone().unwrap_or_default() };
        let mut all = Credentials::new(&self.resource.metadata, &spec, SECRET_TYPE, self.secret_labels())?;
        all.user_authority(STORE_AUTHORITY);
        all.client(&store.object_name(&self.name), STORE_AUTHORITY, &self.shared_keys(store).user(), None);
        Ok(all)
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
            let [one, other] = [0, 1].map(|it| store.keys_of(&names[2 * it], &names[2 * it + 1], Some(&identities[it])));
            let is_same = names[..2] == names[2..] && identities[0] == identities[1];
            prop_assert_eq!([one.prefix.starts_with(&other.prefix), one.user() == other.user()], [is_same; 2]);
        }
    }
}
