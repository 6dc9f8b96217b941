//! Renders a control plane's connection to a shared Etcd, in which each control plane has its own user and key prefix.

use serde_json::{Value, json};

use super::{Plan, SECRET_TYPE, record::wants_ephemeral, tuning::flags_from_user};
use crate::{
    api::{
        matryoshka::{Pki, SharedKeys},
        problem::Problem,
    },
    lifecycle::StoreName,
    render::{credentials::Credentials, etcd},
};

/// If this annotation holds the ControlPlane's UID, deleting the ControlPlane also deletes its data in the shared etcd,
/// whatever the deletion policy.
pub const PURGE_ANNOTATION: &str = "matryoshka.onmetal.de/purge";
/// With this annotation set to `true`, a control plane that has nodes may move to a shared etcd.
pub const FORCE_MOVE_ANNOTATION: &str = "matryoshka.onmetal.de/force-move";
/// The reason of the Event that reports that a control plane's keys in the shared etcd couldn't be deleted.
pub const KEYS_KEPT: &str = "KeysKept";
/// This names the shared etcd's CA among the Secrets of [`Plan::shared_credentials`]. No real Secret can have this name.
pub const STORE_AUTHORITY: &str = "the shared etcd's CA";
const RESERVED_FLAGS: [&str; 4] = ["etcd-prefix", "etcd-compaction-interval", "etcd-servers", "etcd-servers-overrides"];

impl Plan<'_> {
    pub fn shared_keys(&self, store: &StoreName) -> SharedKeys {
        store.keys_of(&self.namespace(), &self.name, self.record.identity.as_ref())
    }

    pub(super) fn check_shared_store(&self) -> Result<(), Problem> {
        let wanted = self.wanted_datastore();
        let current = &self.record.datastore;
        // Until the data has moved, the spec and the record (the saved state) may name different stores.
        let stores: Vec<&StoreName> = wanted.shared().into_iter().chain(current.shared()).collect();
        stores.iter().try_for_each(|store| store.check())?;
        let flags = flags_from_user(self.spec.api_server.as_ref());
        // Repeating the operator's own value does no harm, and a control plane that was converted from Kamaji does that.
        let agrees = |flag| flag == "etcd-compaction-interval" && matches!(flags.value(flag), Some("0" | "0s" | "0m"));
        let conflicts = |flag: &&'static str| (flags.user_sets(flag) || flags.user_removes(flag)) && !agrees(*flag);
        if let Some(flag) = RESERVED_FLAGS.into_iter().find(conflicts)
            && !stores.is_empty()
        {
            let advice = format!("the operator sets --{flag} for a shared etcd; don't set or remove it");
            return Err(Problem::invalid("spec.apiServer.extraArgs", advice));
        }
        match wants_ephemeral(self.resource) && self.record.has_data && current.shared().is_some() {
            true => Err(Problem::invalid(
                "spec.etcd.managed.storage.ephemeral",
                "data can't move from a shared etcd to ephemeral storage; set this field to false",
            )),
            false => Ok(()),
        }
    }

    pub(super) fn shared_connection(&self, store: &StoreName) -> Value {
        let secret = json!({"name": store.object_name(&self.name)});
        let keys = self.shared_keys(store);
        json!({
            "servers": [etcd::client_url(&store.host())],
            "certificateAuthoritySecret": secret,
            "keySecret": secret,
            "prefix": keys.prefix.trim_end_matches('/'),
        })
    }

    pub fn shared_credentials(&self, store: &StoreName) -> Result<Credentials, Problem> {
        let spec = Pki { ca_secret: None, ..self.spec.pki.clone().unwrap_or_default() };
        let mut credentials = Credentials::new(&self.resource.metadata, &spec, SECRET_TYPE, self.secret_labels())?;
        credentials.user_authority(STORE_AUTHORITY);
        credentials.client(
            &store.object_name(&self.name),
            STORE_AUTHORITY,
            &self.shared_keys(store).user(&self.record),
            None,
        );
        Ok(credentials)
    }
}
