//! Decides whether a control plane's Secrets are encrypted, and with whose keys.

use super::{Plan, tuning::flags_from_user};
use crate::{
    api::{
        matryoshka::{ControlPlane, Root},
        problem::Problem,
    },
    lifecycle::encryption::{Encryption, PLAIN},
    render::credentials::CredentialSummary,
};

const ENCRYPTION_FLAG: &str = "encryption-provider-config";

/// A new control plane is encrypted by default. An imported one isn't, because the API servers that it takes over from
/// couldn't decrypt its Secrets.
pub(super) fn initial_encryption(resource: &ControlPlane) -> Option<Encryption> {
    let is_wanted = wanted_encryption(resource).unwrap_or(resource.spec.import.is_none());
    (is_wanted && !has_encryption_flag(resource)).then(Encryption::default)
}

pub(super) fn wanted_encryption(resource: &ControlPlane) -> Option<bool> {
    resource.spec.encryption.as_ref()?.enabled
}

fn has_encryption_flag(resource: &ControlPlane) -> bool {
    !flags_from_user(resource.spec.api_server.as_ref()).uses_default(ENCRYPTION_FLAG)
}

impl Plan<'_> {
    /// Refuses the user's own encryption flag while the operator's keys are needed, and validates `spec.rotation`.
    pub(super) fn check_keys(&self) -> Result<(), Problem> {
        // `rewritten` lists the providers at the last rewrite of all Secrets. If the first was `identity` (`PLAIN`),
        // the Secrets are stored unencrypted, and none depends on the operator's keys.
        let is_decrypted = |encryption: &Encryption| encryption.rewritten.first().is_some_and(|name| name == PLAIN);
        let needs_our_keys = !self.record.encryption.as_ref().is_none_or(is_decrypted)
            || self.record.is_rotating(Root::EncryptionKey)
            || wanted_encryption(self.resource) == Some(true);
        if self.has_encryption_flag() && needs_our_keys {
            let advice = format!(
                "the operator sets --{ENCRYPTION_FLAG} while spec.encryption is on. To set or remove it yourself, first \
                 set spec.encryption.enabled to false, and wait until the control plane is up to date"
            );
            return Err(Problem::invalid("spec.apiServer.extraArgs", advice));
        }
        self.token_overlap().map(drop)
    }

    /// Whether the user sets or removes the flag that names the encryption configuration.
    pub fn has_encryption_flag(&self) -> bool {
        has_encryption_flag(self.resource)
    }

    /// Whether the user supplies the encryption configuration, by that flag or in a Secret.
    pub fn has_own_encryption(&self, credentials: &CredentialSummary) -> bool {
        self.has_encryption_flag() || credentials.user_provided.contains(&self.root_secret(Root::EncryptionKey))
    }
}
