//! Finds out which resource owns an object, and whether the object still matches what the operator last applied.
//!
//! The API server adds defaults and rewrites values, so a comparison of values would never settle. The operator checks
//! two things instead. Both are stored on the object, so they survive a restart:
//! - A hash in an annotation shows that the desired object is unchanged.
//! - The operator's managed fields show that nothing has drifted, if they still cover the desired object. A field that
//!   someone else changes or removes is no longer among them.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::ObjectMeta;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use crate::{
    api::{
        self, GROUP,
        matryoshka::DeletionPolicy,
        names::{SHARD_LABEL, WRITER_ANNOTATION},
    },
    util::hash::short_hash,
};

pub const HASH_ANNOTATION: &str = "matryoshka.onmetal.de/applied";

/// Returns the value of [`HASH_ANNOTATION`] for an object that doesn't have the annotation yet.
pub fn applied_hash(object: &Value) -> Value {
    short_hash(object.to_string(), 16).into()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifetime {
    /// The object is garbage-collected with the resource.
    Owned,
    /// The object, such as a CA, is created once and stays when the resource is deleted.
    Outlives,
}

/// The resource that is being reconciled.
pub struct Owner {
    pub reference: OwnerReference,
    pub namespace: String,
    /// The resource's [`SHARD_LABEL`], which its child resources get too.
    pub shard: Option<String>,
    /// This is set while writing objects that several resources share. Such objects get no owner reference.
    pub shared_by: Option<Sharers>,
}

/// The resources that own an object together.
pub enum Sharers {
    /// A named group of resources of one kind. For example, the Backups of one control plane share their volume claim.
    Set(String),
    /// All resources in the namespace, of any kind.
    Namespace,
}

impl From<DeletionPolicy> for Lifetime {
    fn from(policy: DeletionPolicy) -> Self {
        if policy == DeletionPolicy::Delete { Self::Owned } else { Self::Outlives }
    }
}

impl Owner {
    pub fn field_manager(&self) -> String {
        match self.shared_by {
            Some(Sharers::Namespace) => format!("{GROUP}/Namespace"),
            _ => format!("{GROUP}/{}", self.reference.kind),
        }
    }

    fn writer_id(&self) -> String {
        match &self.shared_by {
            Some(Sharers::Set(set)) => format!("{}s/{set}", self.reference.kind),
            Some(Sharers::Namespace) => "matryoshka".into(),
            None => format!("{}/{}", self.reference.kind, self.reference.name),
        }
    }

    /// Marks an object as written for this owner, and then adds the hash of the whole object.
    pub fn stamp(&self, object: &mut Value, lifetime: Lifetime) {
        if lifetime == Lifetime::Owned && self.shared_by.is_none() {
            object["metadata"]["ownerReferences"] = json!([self.reference]);
        }
        let [version, kind] = ["apiVersion", "kind"].map(|field| object[field].as_str().unwrap_or_default());
        if let Some(shard) = self.shard.as_ref()
            && api::is_served(version, kind)
        {
            object["metadata"]["labels"][SHARD_LABEL] = shard.as_str().into();
        }
        object["metadata"]["annotations"][WRITER_ANNOTATION] = self.writer_id().into();
        object["metadata"]["annotations"][HASH_ANNOTATION] = applied_hash(object);
    }
}

/// What an existing object's metadata says about its owner and about drift.
pub struct Ownership {
    pub uid: String,
    pub is_terminating: bool,
    pub(super) resource_version: Option<String>,
    /// The owner as `Kind/name`, with the API version in front if the kind isn't one of the operator's.
    holder: Option<String>,
    pub(super) has_controller: bool,
    hash: Option<String>,
    /// The managed fields as JSON text, which takes a twentieth of the memory. The owner's UID is replaced with a
    /// placeholder, so that tenants can share the text.
    fields: Arc<str>,
    owner_uid: Box<str>,
    /// Caches whether `fields` cover the object with this hash, which is the costliest part of an idle reconcile.
    covers_desired: OnceLock<bool>,
}

/// Stands for the owner's UID in the text of the managed fields.
const UID_PLACEHOLDER: &str = "\0";

/// Returns a shared copy of the text, so that equal texts are stored only once.
fn intern(text: String) -> Arc<str> {
    static KNOWN: Mutex<BTreeSet<Arc<str>>> = Mutex::new(BTreeSet::new());
    let mut known = KNOWN.lock();
    if let Some(shared) = known.get(text.as_str()) {
        return shared.clone();
    }
    // Texts that no object uses any more are dropped only now and then, because that scans the whole set.
    if known.len().is_multiple_of(64) {
        known.retain(|text| Arc::strong_count(text) > 1);
    }
    let text = Arc::<str>::from(text);
    known.insert(text.clone());
    text
}

impl Ownership {
    /// Whether the operator last applied this stamped object, even if somebody has changed it since.
    pub(super) fn was_last_applied(&self, stamped: &Value) -> bool {
        self.hash.as_deref() == stamped["metadata"]["annotations"][HASH_ANNOTATION].as_str()
    }

    pub fn new(metadata: &ObjectMeta) -> Self {
        let annotation = |name| metadata.annotations.as_ref()?.get(name).cloned();
        let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let holder = controller.map(|owner| match api::is_served(&owner.api_version, &owner.kind) {
            true => format!("{}/{}", owner.kind, owner.name),
            false => format!("{} {}/{}", owner.api_version, owner.kind, owner.name),
        });
        let entries = metadata.managed_fields.iter().flatten();
        let entries = entries.filter(|entry| entry.manager.as_ref().is_some_and(|manager| manager.starts_with(GROUP)));
        // A root CA's Secret is created and not applied, so it has no Apply entry until its first renewal.
        let entry = entries.max_by_key(|entry| entry.operation.as_deref() == Some("Apply"));
        let fields = entry.and_then(|entry| entry.fields_v1.as_ref()).map(|set| set.0.to_string()).unwrap_or_default();
        let owner_uid =
            controller.map(|owner| owner.uid.as_str()).filter(|uid| !uid.is_empty()).unwrap_or(UID_PLACEHOLDER);
        Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            resource_version: metadata.resource_version.clone(),
            has_controller: holder.is_some(),
            holder: holder.or_else(|| annotation(WRITER_ANNOTATION)),
            hash: annotation(HASH_ANNOTATION),
            fields: intern(fields.replace(owner_uid, UID_PLACEHOLDER)),
            owner_uid: owner_uid.into(),
            covers_desired: OnceLock::new(),
        }
    }

    pub fn of(object: &Value) -> Self {
        Self::new(&serde_json::from_value(object["metadata"].clone()).unwrap_or_default())
    }

    /// Compares names and not UIDs, so that a restored or recreated resource finds its objects.
    pub(super) fn is_owned_by(&self, owner: &Owner) -> bool {
        self.holder == Some(owner.writer_id())
    }

    pub fn holder(&self) -> &str {
        self.holder.as_deref().unwrap_or("something else")
    }

    /// Returns whether applying `stamped`, the desired object after [`Owner::stamp`], would change nothing.
    pub(super) fn is_current(&self, stamped: &Value) -> bool {
        self.hash.as_deref() == stamped["metadata"]["annotations"][HASH_ANNOTATION].as_str()
            && *self.covers_desired.get_or_init(|| self.covers(stamped))
    }

    fn covers(&self, stamped: &Value) -> bool {
        // The fields that identify an object never appear in managed fields.
        let mut wanted = stamped.clone();
        for (parent, field) in [("", "apiVersion"), ("", "kind"), ("/metadata", "name"), ("/metadata", "namespace")] {
            wanted.pointer_mut(parent).and_then(Value::as_object_mut).map(|fields| fields.remove(field));
        }
        serde_json::from_str(&self.fields.replace(UID_PLACEHOLDER, &self.owner_uid))
            .is_ok_and(|fields| covers(&fields, &wanted))
    }
}

/// Returns whether a FieldsV1 set contains every field of a value. An empty set means that the whole value is managed.
fn covers(set: &Value, wanted: &Value) -> bool {
    let Some(set) = set.as_object().filter(|set| !set.is_empty()) else { return true };
    match wanted {
        Value::Object(fields) => fields.iter().all(|(name, value)| match set.get(&format!("f:{name}")) {
            Some(inner) => covers(inner, value),
            None => value.as_object().is_some_and(Map::is_empty) || value.as_array().is_some_and(Vec::is_empty),
        }),
        Value::Array(items) => {
            // In managed fields, a list item's key is `k:` or `v:` followed by JSON.
            let members: Vec<(Value, &Value)> = (set.iter())
                .filter_map(|(member, inner)| Some((serde_json::from_str(member.get(2..)?).ok()?, inner)))
                .collect();
            items.iter().all(|item| members.iter().any(|(id, inner)| identifies(id, item) && covers(inner, item)))
        }
        _ => true,
    }
}

/// Returns whether a FieldsV1 list member's key or value identifies the item. A key may contain a field that the item
/// leaves to its default, such as a port's protocol.
fn identifies(id: &Value, item: &Value) -> bool {
    match id.as_object() {
        Some(key) => key.iter().all(|(name, value)| item.get(name).is_none_or(|item_value| item_value == value)),
        None => id == item,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_or_item_missing_from_the_managed_fields_is_drift() {
        let wanted = json!({"args": ["a"], "finalizers": ["x"], "ports": [{"port": 1, "name": "n"}], "empty": {}});
        let port = r#"k:{"port":1,"protocol":"TCP"}"#;
        let set = json!({
            "f:args": {},
            "f:finalizers": {".": {}, r#"v:"x""#: {}},
            "f:ports": {".": {}, port: {".": {}, "f:port": {}, "f:name": {}}},
        });
        assert!(covers(&set, &wanted));
        let in_port = format!("/f:ports/{port}");
        for (parent, member) in
            [("", "f:args"), ("/f:finalizers", r#"v:"x""#), ("/f:ports", port), (&in_port, "f:name")]
        {
            let mut set = set.clone();
            set.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(member).unwrap();
            assert!(!covers(&set, &wanted), "{member}");
        }
    }
}
