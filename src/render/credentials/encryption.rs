//! The keys with which an API server encrypts Secrets, in the file that it reads.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::succession::{Phase, file};
use crate::{
    pki,
    util::{encoding::to_yaml, files::Files},
};

/// The provider that stores data as it is. It always stays, so that what was stored before encryption still reads.
pub const PLAIN: &str = "identity";
pub const FILE: &str = "encryption.yaml";

/// The first writes, and all read. It has no `Debug`, so that it can't reach a log.
pub struct Providers(Vec<Value>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wish {
    /// Whether a Secret that is made now has a key that writes.
    pub starts_encrypted: bool,
    /// No data depends on the Secret yet, although there is data.
    pub is_new_to_data: bool,
    /// The provider that a rotation leads to.
    pub next: String,
    /// The providers that there were when all data was last rewritten, if those that only read may now go.
    pub rewritten: Vec<String>,
}

/// Whether all data is stored with the first of `providers`. One that has come since may be there for data that has too.
pub fn is_rewritten(providers: &[String], rewritten: &[String]) -> bool {
    providers.first() == rewritten.first() && providers.iter().all(|name| rewritten.contains(name))
}

fn entries(files: &Files) -> Vec<Value> {
    let mut whole: Value = serde_saphyr::from_slice(file(files, FILE)).unwrap_or_default();
    whole.get_mut("resources").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default()
}

/// Only Secrets are rewritten, so a file that covers anything else is its writer's, and keeps every key.
pub(super) fn covers_more(files: &Files) -> bool {
    entries(files).iter().enumerate().any(|(index, entry)| index > 0 || entry["resources"] != json!(["secrets"]))
}

/// Of a file that somebody else wrote.
pub fn check(files: &Files) -> Result<(), pki::Error> {
    if covers_more(files) { Ok(()) } else { Providers::parse(files).map(drop) }
}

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
        providers.filter(|all| !all.is_empty() && !covers_more(files)).map(Self).ok_or(pki::Error::UnreadableEncryption)
    }

    pub fn files(&self) -> Files {
        let resources = json!([{"resources": ["secrets"], "providers": self.0}]);
        let whole = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources});
        [(FILE.into(), to_yaml(&whole).into())].into()
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(name).collect()
    }

    /// Adds, for reading, those that it lacks.
    pub fn learn(&mut self, others: Self) {
        let known = self.names();
        self.0.extend(others.0.into_iter().filter(|other| !known.contains(&name(other))));
    }

    /// Secretbox, as AES-GCM needs a new key every 200,000 writes, and AES-CBC isn't authenticated.
    fn add_key(&mut self, name: &str) -> Result<(), pki::Error> {
        self.learn(Self(vec![
            json!({"secretbox": {"keys": [{"name": name, "secret": BASE64_STANDARD.encode(pki::random::<32>()?)}]}}),
        ]));
        Ok(())
    }

    fn lead_with(&mut self, wanted: &str) {
        self.0.sort_by_key(|provider| name(provider) != wanted);
    }
}

impl Wish {
    pub(super) fn apply(&self, current: Option<Providers>, phase: Option<Phase>) -> Result<Providers, pki::Error> {
        let is_new = current.is_none();
        let mut providers = current.unwrap_or_else(Providers::plain);
        providers.learn(Providers::plain());
        if is_new && self.starts_encrypted {
            let first = hex::encode(pki::random::<5>()?);
            providers.add_key(&first)?;
            providers.lead_with(&first);
        }
        match phase {
            Some(Phase::Trust) if self.next == PLAIN => {}
            Some(Phase::Trust) => providers.add_key(&self.next)?,
            Some(Phase::Move) => providers.lead_with(&self.next),
            Some(Phase::Drop) | None if is_rewritten(&providers.names(), &self.rewritten) => {
                providers.0.truncate(1);
                providers.learn(Providers::plain());
            }
            Some(Phase::Drop) | None => {}
        }
        Ok(providers)
    }
}
