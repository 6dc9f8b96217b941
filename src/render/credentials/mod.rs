//! A set of roots and the leaves that they sign, as Secrets. ControlPlane and Etcd each have one.

pub mod encryption;
pub mod succession;
mod work;

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Secret,
    jiff::{SignedDuration, Timestamp},
};
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};
use succession::Phase;
use work::Work;

use crate::{
    api::{
        matryoshka::{Pki, Usage},
        names::{self, Limit},
        problem::{Problem, Reason},
    },
    pki::{AltName, Profile},
    util::files::Files,
};

/// Renewal leaves a third of this, which must cover a rollout, or the kubelet's refresh of a volume.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_mins(5);

pub const TRUSTED_FILE: &str = "trusted.crt";
/// The oldest CA that is trusted, which changes only when one is dropped.
pub const OLDEST_FILE: &str = "oldest.crt";

#[derive(Clone, Debug, PartialEq)]
enum Role {
    /// Made and renewed by us, unless somebody else's is there.
    Authority(Profile),
    OwnAuthority,
    /// Signs service-account tokens. It has no certificate, and so never expires.
    TokenKey,
    Encryption(encryption::Wish),
    Leaf {
        issuer: String,
        profile: Profile,
    },
    /// A CA's key beside its certificate alone, as the CSR signer takes no other. All that are trusted have a file of their own.
    Signer {
        issuer: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Credentials {
    namespace: Option<String>,
    type_: &'static str,
    labels: BTreeMap<String, String>,
    authority: Profile,
    leaf: Profile,
    /// Each issuer comes before its leaves.
    secrets: Vec<(String, Role)>,
    /// The root that stays even when the others go with the resource.
    pub always_kept: Option<String>,
    /// The leaf that also gets [`OLDEST_FILE`].
    pub with_oldest: Option<String>,
    /// The roots that are being replaced.
    pub phases: BTreeMap<String, Phase>,
    /// Set once data depends on the roots, so that a missing one is not made anew. It tells how to start over.
    pub has_data: Option<String>,
}

pub struct Found {
    pub files: Files,
    pub is_ours: bool,
}

pub struct Made {
    pub secret: Secret,
    pub is_root: bool,
    /// Why an existing certificate was replaced.
    pub cause: Option<&'static str>,
}

/// What the Secrets say once they are written. It holds no key.
#[derive(Clone)]
pub struct CredentialSummary {
    pub first_expiry: Timestamp,
    pub next_renewal: Timestamp,
    /// By their Secrets.
    pub authorities: BTreeMap<String, CaValidity>,
    /// The roots that somebody else made, and that we only read.
    pub given: Vec<String>,
    /// The CAs that only a rotation replaces.
    pub imported: Vec<String>,
    /// The names of the encryption's providers. The first writes.
    pub providers: Vec<String>,
}

/// Of a CA's certificate. Stored, in the record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CaValidity {
    /// As `kubeadm join` takes it.
    pub hash: String,
    pub warn_at: Timestamp,
    pub ends_at: Timestamp,
}

impl Credentials {
    pub fn new(
        owner: &ObjectMeta,
        spec: &Pki,
        type_: &'static str,
        labels: BTreeMap<String, String>,
    ) -> Result<Self, Problem> {
        let profile = |is_ca, field, duration| {
            Profile::lasting(is_ca, spec.key_algorithm.unwrap_or_default(), field, duration, SHORTEST_LIFE)
        };
        if let Some(own) = &spec.ca_secret {
            names::check_object_name("spec.pki.caSecret", &own.name)?;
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
            has_data: None,
        })
    }

    pub fn authority(&mut self, secret: &str, common_name: &str) {
        let profile = Profile { common_name: names::fit(common_name, Limit::CommonName), ..self.authority.clone() };
        self.secrets.push((secret.into(), Role::Authority(profile)));
    }

    pub fn own_authority(&mut self, secret: &str) {
        self.secrets.push((secret.into(), Role::OwnAuthority));
    }

    pub fn token_key(&mut self, secret: &str) {
        self.secrets.push((secret.into(), Role::TokenKey));
    }

    pub fn encryption(&mut self, secret: &str, wish: encryption::Wish) {
        self.secrets.push((secret.into(), Role::Encryption(wish)));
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

    /// Whether the Secret is one that we would make, but will use if somebody else did.
    pub fn may_be_given(&self, secret: &str) -> bool {
        self.secrets.iter().any(|(name, role)| {
            name == secret && matches!(role, Role::Authority(_) | Role::TokenKey | Role::Encryption(_))
        })
    }

    /// The Secrets that are ours to write, roots first. This may generate keys, which is slow.
    pub fn finish(
        &self,
        found: &BTreeMap<String, Found>,
        now: Timestamp,
    ) -> Result<(Vec<Made>, CredentialSummary), Problem> {
        let mut work = Work::new(self, now);
        for (name, role) in &self.secrets {
            let found = found.get(name);
            let is_needed = self.may_be_given(name) && !matches!(role, Role::Encryption(wish) if wish.is_new_to_data);
            if let Some(cure) = self.has_data.as_ref().filter(|_| found.is_none() && is_needed) {
                let message = format!("Secret {name:?} held a root key, and is gone. Restore it. {cure}");
                return Err(Problem::new(Reason::RootLost, message));
            }
            work.add(name, role, found).map_err(|error| match found {
                None if *role == Role::OwnAuthority => {
                    Problem::new(Reason::SecretMissing, format!("spec.pki.caSecret: Secret {name:?} doesn't exist"))
                }
                Some(found) if found.is_ours && self.may_be_given(name) => Problem::new(
                    Reason::RootLost,
                    format!("Secret {name:?} held a root key, and now {error}. Restore it"),
                ),
                _ => {
                    let name = if let Role::Leaf { issuer, .. } = role { issuer } else { name };
                    Problem::new(Reason::InvalidIssuer, format!("Secret {name:?}: {error}"))
                }
            })?;
        }
        work.made.sort_by_key(|made| !made.is_root);
        Ok((work.made, work.standing))
    }
}
