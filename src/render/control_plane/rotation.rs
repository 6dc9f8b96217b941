//! Turns the stage of a rotation into what each root's Secret holds, and says which roots can be rotated. A root is a
//! CA, the service-account key or the encryption key, and a rotation replaces roots with new ones.

use clap::ValueEnum;
use k8s_openapi::jiff::SignedDuration;

use super::{Plan, encryption::initial_encryption};
use crate::{
    api::{
        matryoshka::{Root, RotationStage},
        problem::Problem,
    },
    lifecycle::{
        Action, Keys,
        encryption::{PLAIN, encrypts},
        rotation::{Rotation, is_paused},
    },
    pki,
    render::credentials::{
        CredentialSummary, Credentials,
        encryption::{DesiredEncryption, rotated_file},
        key_rotation::Phase,
    },
};

/// This label is on a Node that has switched to a new CA. It holds the start of that CA's hash.
pub const AUTHORITY_LABEL: &str = "matryoshka.onmetal.de/authority";
/// This annotation is on the add-ons' pods, which restart when it changes.
pub(super) const ROTATED_ANNOTATION: &str = "matryoshka.onmetal.de/rotated";

/// Returns the value of [`AUTHORITY_LABEL`] for a CA.
pub fn node_mark(hash: &str) -> String {
    format!("{:.32}", hash.trim_start_matches("sha256:"))
}

impl Plan<'_> {
    pub fn rotation(&self) -> Option<&Rotation> {
        self.record.trust.rotation.as_ref()
    }

    pub fn rotate_command(&self) -> String {
        format!("matryoshka rotate {} -n {}", self.name, self.namespace())
    }

    pub fn token_overlap(&self) -> Result<SignedDuration, Problem> {
        const FIELD: &str = "spec.rotation.tokenOverlap";
        let configured = pki::parse_duration(FIELD, &self.spec.rotation.clone().unwrap_or_default().token_overlap)?;
        let overlap =
            Some(configured.unwrap_or(SignedDuration::from_hours(1))).filter(|overlap| overlap.as_hours() <= 8760);
        overlap.ok_or(Problem::invalid(FIELD, "must be at most 8760h"))
    }

    pub fn root_secret(&self, root: Root) -> String {
        match root {
            Root::Ca => self.record.cluster.ca_secret.clone(),
            Root::EtcdCa => self.secret("etcd"),
            Root::FrontProxyCa => self.secret("proxy"),
            Root::ServiceAccountKey => self.secret("sa"),
            Root::EncryptionKey => self.secret("encryption"),
        }
    }

    /// A rotation that turns encryption off has no new key. It switches to the `identity` provider (`PLAIN`).
    fn next_provider(&self) -> &str {
        let to_new_key = self.rotation().filter(|rotation| rotation.request.action != Action::SetEncryption(false));
        to_new_key.map_or(PLAIN, |rotation| &rotation.id)
    }

    /// Returns the key of the encryption Secret that the API servers read, if it isn't the default one.
    pub(super) fn encryption_file(&self) -> Option<String> {
        let rotation = self.rotation().filter(|rotation| rotation.has(Root::EncryptionKey))?;
        matches!(rotation.stage, RotationStage::Moving | RotationStage::Waiting)
            .then(|| rotated_file(self.next_provider()))
    }

    /// Adds the encryption keys, and the phase of each root that is being rotated.
    pub(super) fn add_rotation(&self, credentials: &mut Credentials) {
        let (record, rotation) = (&self.record, self.rotation());
        if let Some(rotation) = rotation {
            let phase = match rotation.stage {
                RotationStage::Trusting => Phase::Trust,
                RotationStage::Moving | RotationStage::Waiting => Phase::Move,
                RotationStage::Dropping => Phase::Drop,
            };
            credentials.phases = rotation.roots.iter().map(|root| (self.root_secret(*root), phase)).collect();
        }
        if record.has_encryption() {
            // An old key may be removed once all data has been rewritten. While data is restored, or moved to another
            // etcd, `rewritten` is left empty so that every key stays, because that data may need any of them.
            let unpaused_encryption = if is_paused(record) { None } else { record.encryption.as_ref() };
            let desired = DesiredEncryption {
                starts_encrypted: record.encryption.is_some() && initial_encryption(self.resource).is_some(),
                may_be_missing: record.encryption.is_none(),
                next: self.next_provider().into(),
                rewritten: unpaused_encryption.map(|encryption| encryption.rewritten.clone()).unwrap_or_default(),
            };
            let secret = self.root_secret(Root::EncryptionKey);
            credentials.encryption(&secret, desired);
            // The data in an external etcd outlives the control plane whatever the deletion policy, so its keys must too.
            credentials.always_kept = record.datastore.is_external().then_some(secret);
        }
    }

    /// Returns what the state machine needs to know of the root keys.
    pub fn keys(&self, credentials: &CredentialSummary) -> Keys {
        let with_obstacle = |root: &Root| Some((*root, self.why_not_rotatable(*root, credentials)?));
        Keys {
            providers: credentials.providers.clone(),
            has_own_encryption: self.has_own_encryption(credentials),
            binds_values_to_keys: credentials.binds_values_to_keys,
            unrotatable_roots: Root::value_variants().iter().filter_map(with_obstacle).collect(),
            ca: credentials.authorities.get(&self.record.cluster.ca_secret).cloned(),
        }
    }

    /// Returns the end of the sentence "The root can't be rotated, because", or None if it can be rotated.
    fn why_not_rotatable(&self, root: Root, credentials: &CredentialSummary) -> Option<String> {
        let secret = self.root_secret(root);
        Some(match root {
            _ if credentials.user_provided.contains(&secret) => {
                format!("you supply Secret {secret:?}, and the operator only reads it")
            }
            Root::EtcdCa if self.record.datastore.is_external() => "etcd is external".into(),
            // The shared etcd's CA belongs to its owner, so the rotation replaces the tenant's user there.
            Root::EtcdCa if self.record.datastore.shared().is_some() => return None,
            Root::EtcdCa if self.record.is_ephemeral && self.etcd_replicas() == 1 => {
                "restarting etcd's only member would lose its ephemeral data. First raise spec.etcd.managed.replicas \
                 to 3, and wait for the new members to join"
                    .into()
            }
            Root::EncryptionKey if !encrypts(&credentials.providers) => "spec.encryption is off".into(),
            _ => return None,
        })
    }
}
