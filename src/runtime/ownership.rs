//! Whose an object is, and whether it still says what we last applied.
//!
//! The server defaults and rewrites what it is given, so comparing values would never settle.
//! Two facts do instead. A hash in an annotation tells that we want the same as last time. And
//! whoever changes or removes a field takes it out of our managed fields, so if those still cover
//! all that we want, nothing has drifted. Both live on the object, and so outlast a restart.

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

/// The value of [`HASH_ANNOTATION`] for an object that doesn't have it yet.
pub fn applied_hash(object: &Value) -> Value {
    short_hash(object.to_string(), 16).into()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifetime {
    /// Garbage-collected with the resource.
    Owned,
    /// A root of trust: created once, and never removed by us.
    Outlives,
}

/// The resource that a pass works for.
pub struct Owner {
    pub reference: OwnerReference,
    pub namespace: String,
    /// Its [`SHARD_LABEL`], which the resources that it writes get too.
    pub shard: Option<String>,
    /// Set while it writes what belongs to several resources, and so goes with none of them.
    pub shared_by: Option<Sharers>,
}

pub enum Sharers {
    /// Those of its own kind in the named set.
    Set(String),
    /// All in the namespace, of any kind.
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

    fn signature(&self) -> String {
        match &self.shared_by {
            Some(Sharers::Set(set)) => format!("{}s/{set}", self.reference.kind),
            Some(Sharers::Namespace) => "matryoshka".into(),
            None => format!("{}/{}", self.reference.kind, self.reference.name),
        }
    }

    /// Marks an object as ours, and then with the hash of the whole.
    pub fn stamp(&self, object: &mut Value, lifetime: Lifetime) {
        if lifetime == Lifetime::Owned && self.shared_by.is_none() {
            object["metadata"]["ownerReferences"] = json!([self.reference]);
        }
        let [version, kind] = ["apiVersion", "kind"].map(|field| object[field].as_str().unwrap_or_default());
        if let Some(shard) = self.shard.as_ref().filter(|_| api::is_served(version, kind)) {
            object["metadata"]["labels"][SHARD_LABEL] = shard.as_str().into();
        }
        object["metadata"]["annotations"][WRITER_ANNOTATION] = self.signature().into();
        object["metadata"]["annotations"][HASH_ANNOTATION] = applied_hash(object);
    }
}

/// What an existing object's metadata says of the two questions.
pub struct Ownership {
    pub uid: String,
    pub is_terminating: bool,
    pub(super) resource_version: Option<String>,
    /// `Kind/name`, with the API version in front if it isn't a kind of ours.
    holder: Option<String>,
    pub(super) is_collected: bool,
    hash: Option<String>,
    /// As JSON text, which takes a twentieth of the memory, and without the one part that differs between tenants.
    fields: Arc<str>,
    owner_uid: Box<str>,
    /// Whether `fields` cover the object that has this hash. It is the dearest part of a pass that changes nothing.
    is_whole: OnceLock<bool>,
}

const OWNER_UID: &str = "\0";

/// One copy of each text that is in use.
fn intern(text: String) -> Arc<str> {
    static KNOWN: Mutex<BTreeSet<Arc<str>>> = Mutex::new(BTreeSet::new());
    let mut known = KNOWN.lock();
    if let Some(found) = known.get(text.as_str()) {
        return found.clone();
    }
    if known.len().is_multiple_of(64) {
        known.retain(|each| Arc::strong_count(each) > 1);
    }
    let text = Arc::<str>::from(text);
    known.insert(text.clone());
    text
}

impl Ownership {
    pub fn new(metadata: &ObjectMeta) -> Self {
        let annotation = |name| metadata.annotations.as_ref()?.get(name).cloned();
        let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let holder = controller.map(|owner| match api::is_served(&owner.api_version, &owner.kind) {
            true => format!("{}/{}", owner.kind, owner.name),
            false => format!("{} {}/{}", owner.api_version, owner.kind, owner.name),
        });
        let ours = metadata.managed_fields.iter().flatten();
        let ours = ours.filter(|entry| entry.manager.as_ref().is_some_and(|manager| manager.starts_with(GROUP)));
        // A root has only the entry of its creation until it is first renewed.
        let entry = ours.max_by_key(|entry| entry.operation.as_deref() == Some("Apply"));
        let fields = entry.and_then(|entry| entry.fields_v1.as_ref()).map(|set| set.0.to_string()).unwrap_or_default();
        let owner_uid = controller.map(|owner| owner.uid.as_str()).filter(|uid| !uid.is_empty()).unwrap_or(OWNER_UID);
        Self {
            uid: metadata.uid.clone().unwrap_or_default(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            resource_version: metadata.resource_version.clone(),
            is_collected: holder.is_some(),
            holder: holder.or_else(|| annotation(WRITER_ANNOTATION)),
            hash: annotation(HASH_ANNOTATION),
            fields: intern(fields.replace(owner_uid, OWNER_UID)),
            owner_uid: owner_uid.into(),
            is_whole: OnceLock::new(),
        }
    }

    pub fn of(object: &Value) -> Self {
        Self::new(&serde_json::from_value(object["metadata"].clone()).unwrap_or_default())
    }

    /// By name and not by UID, so that a resource that was restored or made anew finds its objects.
    pub(super) fn is_held_by(&self, owner: &Owner) -> bool {
        self.holder == Some(owner.signature())
    }

    pub fn holder(&self) -> &str {
        self.holder.as_deref().unwrap_or("something else")
    }

    pub(super) fn is_current(&self, stamped: &Value) -> bool {
        self.hash.as_deref() == stamped["metadata"]["annotations"][HASH_ANNOTATION].as_str()
            && *self.is_whole.get_or_init(|| self.covers(stamped))
    }

    fn covers(&self, stamped: &Value) -> bool {
        // An object's identity is nobody's managed field.
        let mut wanted = stamped.clone();
        for (parent, field) in [("", "apiVersion"), ("", "kind"), ("/metadata", "name"), ("/metadata", "namespace")] {
            wanted.pointer_mut(parent).and_then(Value::as_object_mut).map(|fields| fields.remove(field));
        }
        serde_json::from_str(&self.fields.replace(OWNER_UID, &self.owner_uid))
            .is_ok_and(|fields| covers(&fields, &wanted))
    }
}

/// Whether a FieldsV1 set holds every field of a value. An empty set stands for a value held whole.
fn covers(set: &Value, wanted: &Value) -> bool {
    let Some(set) = set.as_object().filter(|set| !set.is_empty()) else { return true };
    match wanted {
        Value::Object(fields) => fields.iter().all(|(name, value)| match set.get(&format!("f:{name}")) {
            Some(inner) => covers(inner, value),
            None => value.as_object().is_some_and(Map::is_empty) || value.as_array().is_some_and(Vec::is_empty),
        }),
        Value::Array(items) => {
            let members: Vec<(Value, &Value)> = (set.iter())
                .filter_map(|(member, inner)| Some((serde_json::from_str(member.get(2..)?).ok()?, inner)))
                .collect();
            items.iter().all(|item| members.iter().any(|(id, inner)| identifies(id, item) && covers(inner, item)))
        }
        _ => true,
    }
}

/// A key may hold a field that the item left to its default, as a port does its protocol.
fn identifies(id: &Value, item: &Value) -> bool {
    match id.as_object() {
        Some(key) => key.iter().all(|(name, value)| item.get(name).is_none_or(|given| given == value)),
        None => id == item,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_or_item_that_left_our_set_is_drift() {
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
