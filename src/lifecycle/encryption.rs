//! Tracks which encryption keys the tenant's stored Secrets may still need. A *provider* is one entry of the API
//! server's encryption configuration. The first provider encrypts new writes, and the others only decrypt.

use serde::{Deserialize, Serialize};

use super::{Observed, Record};
use crate::api::matryoshka::{Root, RotationStage};

/// The provider that stores data unencrypted. It is never removed, so that data from before encryption stays readable.
pub const PLAIN: &str = "identity";

/// The [`Record`] holds this value from the moment when stored data may depend on the encryption keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Encryption {
    /// The providers that existed when all Secrets were last rewritten. It is empty if a rewrite is still to come.
    pub rewritten: Vec<String>,
}

/// Whether new data is encrypted, given the providers' names.
pub fn encrypts(providers: &[String]) -> bool {
    providers.first().is_some_and(|name| name != PLAIN)
}

/// Whether all data is stored with the first provider. A provider that was added after the last rewrite may have come
/// with restored data that needs it.
pub fn is_rewritten(providers: &[String], rewritten: &[String]) -> bool {
    providers.first() == rewritten.first() && providers.iter().all(|name| rewritten.contains(name))
}

pub(super) fn needs_rewrite(record: &Record, seen: &Observed) -> bool {
    let Some((encryption, keys)) = record.encryption.as_ref().zip(seen.keys.as_ref()) else { return false };
    // Before a rotation's stage `Waiting`, some API servers still write with the old key.
    let rotation = record.trust.rotation.as_ref().filter(|rotation| rotation.has(Root::EncryptionKey));
    let is_too_early = rotation.is_some_and(|rotation| rotation.stage < RotationStage::Waiting);
    !is_too_early && !keys.providers.is_empty() && !is_rewritten(&keys.providers, &encryption.rewritten)
}
