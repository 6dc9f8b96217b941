//! Whether a control plane's Secrets are encrypted, and by whose keys.

use serde::{Deserialize, Serialize};

use super::{Plan, tuning::users_flags};
use crate::{
    api::{
        matryoshka::{ControlPlane, Root},
        problem::Problem,
    },
    render::credentials::{CredentialSummary, encryption::PLAIN},
};

const ENCRYPTION_FLAG: &str = "encryption-provider-config";

/// Stored, in the record, from when data may depend on the Secret with the encryption's keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Encryption {
    /// The providers that there were when all data was last rewritten. Empty if that is still to do.
    pub rewritten: Vec<String>,
}

impl Encryption {
    /// For a control plane that has no record yet. The servers that it is imported from couldn't read what it encrypted.
    pub(super) fn at_first(resource: &ControlPlane) -> Option<Self> {
        let is_wanted = wishes_encryption(resource).unwrap_or(resource.spec.import.is_none());
        (is_wanted && !has_own_encryption(resource)).then(Self::default)
    }
}

pub(super) fn wishes_encryption(resource: &ControlPlane) -> Option<bool> {
    resource.spec.encryption.as_ref()?.enabled
}

fn has_own_encryption(resource: &ControlPlane) -> bool {
    !users_flags(resource.spec.api_server.as_ref()).uses_default(ENCRYPTION_FLAG)
}

pub fn encrypts(providers: &[String]) -> bool {
    providers.first().is_some_and(|name| name != PLAIN)
}

impl Plan<'_> {
    pub(super) fn check_keys(&self) -> Result<(), Problem> {
        let is_plain =
            self.record.encryption.as_ref().is_none_or(|it| it.rewritten.first().is_some_and(|name| name == PLAIN));
        let is_turning = self.rotation().is_some_and(|it| it.has(Root::EncryptionKey));
        if has_own_encryption(self.resource)
            && (!is_plain || is_turning || wishes_encryption(self.resource) == Some(true))
        {
            let cure = format!(
                "--{ENCRYPTION_FLAG} is ours while spec.encryption is on. Leave it alone, set spec.encryption.enabled to false, \
                 and wait until the control plane is up to date"
            );
            return Err(Problem::invalid("spec.apiServer.extraArgs", cure));
        }
        self.token_overlap().map(drop)
    }

    pub fn has_encryption_flag(&self) -> bool {
        has_own_encryption(self.resource)
    }

    /// By a flag or by a Secret of their own, of which we can say nothing.
    pub fn has_users_encryption(&self, standing: &CredentialSummary) -> bool {
        has_own_encryption(self.resource) || standing.user_provided.contains(&self.root_secret(Root::EncryptionKey))
    }
}
