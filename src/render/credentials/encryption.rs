//! Manages the EncryptionConfiguration, which holds the keys with which an API server encrypts Secrets.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::key_rotation::{Phase, file};
use crate::{
    lifecycle::encryption::{PLAIN, is_rewritten},
    pki,
    util::{encoding::to_yaml, files::Files},
};

pub const FILE: &str = "encryption.yaml";

/// Names a copy of [`FILE`] that the Secret holds only while a rotation switches the API servers to `provider`.
///
/// A kubelet may start a pod from its cached copy of a Secret. An API server that got the earlier file would go on
/// encrypting with the old key, which is about to be dropped. With this name, it can't start until its pod has the
/// current Secret.
pub fn rotated_file(provider: &str) -> String {
    format!("encrypts-with-{provider}.yaml")
}

/// The first provider encrypts, and all of them decrypt. There is no `Debug`, so that the keys can't reach a log.
pub struct Providers(Vec<Value>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DesiredEncryption {
    /// Whether a new configuration starts with a key that encrypts.
    pub starts_encrypted: bool,
    /// Whether the Secret may be missing although etcd has data, because none of that data is encrypted yet.
    pub may_be_missing: bool,
    /// The name of the provider that a rotation switches to.
    pub next: String,
    /// The providers that existed when all data was last rewritten. Empty unless old providers may now be removed.
    pub rewritten: Vec<String>,
}

fn entries(files: &Files) -> Vec<Value> {
    let mut configuration: Value = serde_saphyr::from_slice(file(files, FILE)).unwrap_or_default();
    configuration.get_mut("resources").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default()
}

/// Returns whether the file encrypts more than Secrets. The operator rewrites only Secrets, so it never changes such a
/// file.
pub(super) fn covers_more(files: &Files) -> bool {
    entries(files).iter().enumerate().any(|(index, entry)| index > 0 || entry["resources"] != json!(["secrets"]))
}

/// Validates a file that the operator didn't write.
pub fn check(files: &Files) -> Result<(), pki::Error> {
    if covers_more(files) { Ok(()) } else { Providers::parse(files).map(drop) }
}

/// Returns the name of the provider's first key, or a KMS provider's own name, or else `identity`, which has neither.
fn name(provider: &Value) -> String {
    let settings = provider.as_object().and_then(|kinds| kinds.values().next()).unwrap_or(&Value::Null);
    settings["keys"][0]["name"].as_str().or(settings["name"].as_str()).unwrap_or(PLAIN).into()
}

impl Providers {
    pub fn plain() -> Self {
        Self(vec![json!({PLAIN: {}})])
    }

    pub fn parse(files: &Files) -> Result<Self, pki::Error> {
        let providers = entries(files).first().and_then(|entry| entry["providers"].as_array().cloned());
        providers
            .filter(|list| !list.is_empty() && !covers_more(files))
            .map(Self)
            .ok_or(pki::Error::UnreadableEncryption)
    }

    pub fn files(&self) -> Files {
        let resources = json!([{"resources": ["secrets"], "providers": self.0}]);
        let configuration = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": resources,
        });
        [(FILE.into(), to_yaml(&configuration).into())].into()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(name).collect()
    }

    /// AES-GCM and KMS authenticate a value together with its etcd key, prefix included. Only an import brings them.
    pub fn bind_values_to_keys(&self) -> bool {
        self.0.iter().any(|provider| provider["aesgcm"].is_object() || provider["kms"].is_object())
    }

    /// Appends the providers that are not in the list yet, so that they can decrypt.
    pub fn add_missing(&mut self, others: Self) {
        let known = self.names();
        self.0.extend(others.0.into_iter().filter(|other| !known.contains(&name(other))));
    }

    /// Uses secretbox, because AES-GCM needs a new key every 200,000 writes and AES-CBC isn't authenticated.
    fn add_key(&mut self, name: &str) -> Result<(), pki::Error> {
        self.add_missing(Self(vec![
            json!({"secretbox": {"keys": [{"name": name, "secret": BASE64_STANDARD.encode(pki::random::<32>()?)}]}}),
        ]));
        Ok(())
    }

    fn move_to_front(&mut self, wanted: &str) {
        self.0.sort_by_key(|provider| name(provider) != wanted);
    }
}

impl DesiredEncryption {
    pub(super) fn files(&self, providers: &Providers, phase: Option<Phase>) -> Files {
        let mut files = providers.files();
        if phase == Some(Phase::Move) {
            files.insert(rotated_file(&self.next), files[FILE].clone());
        }
        files
    }

    /// Returns the providers for this phase of a rotation. A new key only decrypts at first, so that every API server
    /// has it before any encrypts with it. Old keys are removed once all Secrets have been rewritten. The `identity`
    /// provider (`PLAIN`) needs no key and always stays, so that unencrypted data remains readable.
    pub(super) fn apply(&self, current: Option<Providers>, phase: Option<Phase>) -> Result<Providers, pki::Error> {
        let is_new = current.is_none();
        let mut providers = current.unwrap_or_else(Providers::plain);
        providers.add_missing(Providers::plain());
        if is_new && self.starts_encrypted {
            let first = hex::encode(pki::random::<5>()?);
            providers.add_key(&first)?;
            providers.move_to_front(&first);
        }
        match phase {
            Some(Phase::Trust) if self.next == PLAIN => {}
            Some(Phase::Trust) => providers.add_key(&self.next)?,
            Some(Phase::Move) => providers.move_to_front(&self.next),
            Some(Phase::Drop) | None if is_rewritten(&providers.names(), &self.rewritten) => {
                providers.0.truncate(1);
                providers.add_missing(Providers::plain());
            }
            Some(Phase::Drop) | None => {}
        }
        Ok(providers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotated_file_exists_only_while_the_api_servers_switch_to_the_new_key() {
        let desired = DesiredEncryption { starts_encrypted: true, next: "new".into(), ..Default::default() };
        let mut current = None;
        let writers = [None, Some(Phase::Trust), Some(Phase::Move), Some(Phase::Drop), None].map(|phase| {
            let applied = desired.apply(current.take(), phase).unwrap();
            let providers = current.insert(applied);
            let copy = desired.files(providers, phase).remove(&rotated_file("new"))?;
            Some(Providers::parse(&[(FILE.into(), copy)].into()).unwrap().names().remove(0))
        });
        assert_eq!(writers.each_ref().map(Option::as_deref), [None, None, Some("new"), None, None]);
    }
}
