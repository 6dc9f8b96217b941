//! Renders the Secrets of a ControlPlane's or an Etcd's roots and leaves. A root is a CA, the service-account key or
//! the encryption key. A leaf is a certificate that a CA signs.

mod builder;
pub mod encryption;
pub mod key_rotation;

use std::collections::BTreeMap;

use builder::SecretBuilder;
use k8s_openapi::{
    api::core::v1::Secret,
    jiff::{SignedDuration, Timestamp},
};
use key_rotation::Phase;
use kube::core::ObjectMeta;

use crate::{
    api::{
        matryoshka::{Pki, Usage},
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    lifecycle::rotation::CaValidity,
    pki::{AltName, Profile},
    util::files::Files,
};

/// Renewal starts with a third of the lifetime left, which must be enough for a rollout or a kubelet's volume refresh.
const MIN_LIFETIME: SignedDuration = SignedDuration::from_mins(5);

pub const TRUSTED_FILE: &str = "trusted.crt";
/// Holds the oldest trusted CA, which changes only when a CA is removed.
pub const OLDEST_FILE: &str = "oldest.crt";

#[derive(Clone, Debug, PartialEq)]
enum Role {
    /// A CA that the operator creates and renews, unless the user has already provided the Secret.
    Authority(Profile),
    /// A CA that the user must provide, and that the operator only reads.
    UserAuthority,
    /// The key that signs service-account tokens. It has no certificate, so it never expires.
    TokenKey,
    Encryption(encryption::DesiredEncryption),
    Leaf {
        issuer: String,
        profile: Profile,
    },
    /// A CA's key and only its own certificate, as the CSR signer requires. A separate file holds all trusted CAs.
    Signer {
        issuer: String,
    },
}

/// The list of Secrets that a resource needs. [`Self::finish`] computes their contents.
#[derive(Clone, Debug, PartialEq)]
pub struct Credentials {
    namespace: Option<String>,
    type_: &'static str,
    labels: BTreeMap<String, String>,
    authority: Profile,
    leaf: Profile,
    /// Each issuer comes before the certificates that it signs.
    secrets: Vec<(String, Role)>,
    /// The root Secret that is kept even when the others are deleted with the resource.
    pub always_kept: Option<String>,
    /// The leaf Secret that also gets [`OLDEST_FILE`].
    pub with_oldest: Option<String>,
    /// The rotation phase of each root that is being replaced.
    pub phases: BTreeMap<String, Phase>,
    /// Set once data depends on the roots, so that a missing root is not recreated. Holds advice on what to do then.
    pub missing_root_advice: Option<String>,
    /// A root that no data depends on yet, so that it is created in spite of `missing_root_advice`.
    pub new_root: Option<String>,
}

pub struct ExistingSecret {
    pub files: Files,
    pub is_ours: bool,
}

pub struct DesiredSecret {
    pub secret: Secret,
    pub is_root: bool,
    /// Why an existing certificate was replaced.
    pub cause: Option<&'static str>,
    /// The Secret holds a leaf that has reached its time of renewal.
    pub is_due: bool,
}

/// Describes the Secrets as they are after being written. It holds no key material.
#[derive(Clone)]
pub struct CredentialSummary {
    pub first_expiry: Timestamp,
    pub next_renewal: Timestamp,
    /// Each CA's validity, by the name of its Secret.
    pub authorities: BTreeMap<String, CaValidity>,
    /// The root Secrets that the user provided, which the operator only reads.
    pub user_provided: Vec<String>,
    /// The imported CAs, which are never renewed. Only a rotation replaces them.
    pub imported: Vec<String>,
    /// The names of the encryption providers. The first one encrypts.
    pub providers: Vec<String>,
    /// Whether a provider's values decrypt only under the etcd key that they were written to.
    pub binds_values_to_keys: bool,
}

impl Credentials {
    pub fn new(
        owner: &ObjectMeta,
        spec: &Pki,
        type_: &'static str,
        labels: BTreeMap<String, String>,
    ) -> Result<Self, Problem> {
        let profile = |is_ca, field, duration| {
            Profile::lasting(is_ca, spec.key_algorithm.unwrap_or_default(), field, duration, MIN_LIFETIME)
        };
        if let Some(ca_secret) = &spec.ca_secret {
            names::check_object_name("spec.pki.caSecret", &ca_secret.name)?;
        }
        Ok(Self {
            namespace: owner.namespace.clone(),
            type_,
            labels,
            authority: profile(true, "spec.pki.caDuration", &spec.ca_duration)?,
            leaf: profile(false, "spec.pki.leafDuration", &spec.leaf_duration)?,
            secrets: Vec::new(),
            always_kept: None,
            with_oldest: None,
            phases: BTreeMap::new(),
            missing_root_advice: None,
            new_root: None,
        })
    }

    pub fn authority(&mut self, secret: &str, common_name: &str) {
        let profile = Profile { common_name: names::fit(common_name, Limit::CommonName), ..self.authority.clone() };
        self.secrets.push((secret.into(), Role::Authority(profile)));
    }

    pub fn user_authority(&mut self, secret: &str) {
        self.secrets.push((secret.into(), Role::UserAuthority));
    }

    pub fn token_key(&mut self, secret: &str) {
        self.secrets.push((secret.into(), Role::TokenKey));
    }

    pub fn encryption(&mut self, secret: &str, desired: encryption::DesiredEncryption) {
        self.secrets.push((secret.into(), Role::Encryption(desired)));
    }

    pub fn signer(&mut self, secret: &str, issuer: &str) {
        self.secrets.push((secret.into(), Role::Signer { issuer: issuer.into() }));
    }

    pub fn client(&mut self, secret: &str, issuer: &str, user: &str, group: Option<&str>) {
        let profile = Profile {
            common_name: user.into(),
            groups: group.into_iter().map(String::from).collect(),
            usages: [Usage::Client].into(),
            ..self.leaf.clone()
        };
        self.secrets.push((secret.into(), Role::Leaf { issuer: issuer.into(), profile }));
    }

    pub fn server(&mut self, secret: &str, issuer: &str, name: &str, usages: &[Usage], alt_names: Vec<AltName>) {
        let profile = Profile {
            common_name: name.into(),
            alt_names: alt_names.into_iter().collect(),
            usages: usages.iter().copied().collect(),
            ..self.leaf.clone()
        };
        self.secrets.push((secret.into(), Role::Leaf { issuer: issuer.into(), profile }));
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.secrets.iter().map(|(name, _)| name)
    }

    /// Returns whether the user may provide this Secret instead of letting the operator create it.
    pub fn may_be_user_provided(&self, secret: &str) -> bool {
        self.secrets.iter().any(|(name, role)| {
            name == secret && matches!(role, Role::Authority(_) | Role::TokenKey | Role::Encryption(_))
        })
    }

    /// Returns the Secrets that the operator must write, roots first. This may generate keys, which is slow.
    pub fn render(
        &self,
        existing_secrets: &BTreeMap<String, ExistingSecret>,
        now: Timestamp,
    ) -> Result<(Vec<DesiredSecret>, CredentialSummary), Problem> {
        let mut builder = SecretBuilder::new(self, now);
        for (name, role) in &self.secrets {
            let existing = existing_secrets.get(name);
            let is_needed =
                self.may_be_user_provided(name) && !matches!(role, Role::Encryption(desired) if desired.may_be_missing);
            if let Some(advice) = self.missing_root_advice.as_ref()
                && existing.is_none()
                && is_needed
                && self.new_root.as_ref() != Some(name)
            {
                let message = format!("Secret {name:?} held a root key, and is gone. Restore it. {advice}");
                return Err(Problem::new(Reason::RootLost, message));
            }
            builder.add(name, role, existing).map_err(|error| match existing {
                None if *role == Role::UserAuthority => {
                    Problem::new(Reason::SecretMissing, format!("spec.pki.caSecret: Secret {name:?} doesn't exist"))
                }
                Some(existing) if existing.is_ours && self.may_be_user_provided(name) => Problem::new(
                    Reason::RootLost,
                    format!("Secret {name:?} held a root key, and is now unusable: {error}. Restore it"),
                ),
                _ => {
                    // An unusable leaf is simply reissued, so an error here comes from its CA's Secret.
                    let name = if let Role::Leaf { issuer, .. } = role { issuer } else { name };
                    Problem::new(Reason::InvalidIssuer, format!("Secret {name:?}: {error}"))
                }
            })?;
        }
        builder.secrets.sort_by_key(|secret| !secret.is_root);
        Ok((builder.secrets, builder.summary))
    }
}
