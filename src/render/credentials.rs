//! A set of roots and the leaves that they sign, as Secrets. ControlPlane and Etcd each have one.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::Secret,
    jiff::{SignedDuration, Timestamp},
};
use kube::core::ObjectMeta;

use super::{
    inputs::Files,
    names::{self, Limit},
};
use crate::{
    api::{
        matryoshka::{Pki, Usage},
        problem::{Problem, Reason},
    },
    pki::{self, AltName, Authority, Key, KeyPair, Profile},
};

/// Renewal leaves a third of this, which must cover a rollout, or the kubelet's refresh of a volume.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone, Debug, PartialEq)]
enum Role {
    /// Made and renewed by us, unless somebody else's is there.
    Authority(Profile),
    OwnAuthority,
    /// Signs service-account tokens. It has no certificate, and so never expires.
    TokenKey,
    Leaf {
        issuer: String,
        profile: Profile,
    },
    /// A CA's key beside its certificate alone, as the CSR signer takes no chain.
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

#[derive(Clone, Copy)]
pub struct Dates {
    pub first_expiry: Timestamp,
    pub next_renewal: Timestamp,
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
        self.secrets.iter().any(|(name, role)| name == secret && matches!(role, Role::Authority(_) | Role::TokenKey))
    }

    /// The Secrets that are ours to write, roots first. This may generate keys, which is slow.
    pub fn finish(&self, found: &BTreeMap<String, Found>, now: Timestamp) -> Result<(Vec<Made>, Dates), Problem> {
        let mut work = Work {
            all: self,
            now,
            authorities: BTreeMap::new(),
            made: Vec::new(),
            dates: Dates { first_expiry: Timestamp::MAX, next_renewal: Timestamp::MAX },
        };
        for (name, role) in &self.secrets {
            let found = found.get(name);
            if let Some(cure) = self.has_data.as_ref().filter(|_| found.is_none() && self.may_be_given(name)) {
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
        Ok((work.made, work.dates))
    }
}

struct Work<'a> {
    all: &'a Credentials,
    now: Timestamp,
    authorities: BTreeMap<&'a str, Authority>,
    made: Vec<Made>,
    dates: Dates,
}

fn file<'a>(files: &'a Files, key: &str) -> &'a [u8] {
    files.get(key).map_or(&[], Vec::as_slice)
}

fn pair(files: &Files) -> Result<KeyPair, pki::Error> {
    KeyPair::parse(file(files, "tls.crt"), file(files, "tls.key"))
}

impl<'a> Work<'a> {
    fn add(&mut self, name: &'a str, role: &Role, found: Option<&Found>) -> Result<(), pki::Error> {
        let (current, is_ours) = (found.map(|found| &found.files), found.is_none_or(|found| found.is_ours));
        match role {
            Role::Authority(profile) if is_ours => {
                let files = self.ensure(name, profile, None, current.map(pair).transpose()?)?;
                self.authorities.insert(name, Authority::new(pair(&files)?, self.now)?);
            }
            Role::Authority(_) | Role::OwnAuthority => {
                let pair = pair(current.ok_or(pki::Error::UnreadableCertificate)?)?;
                self.note(pair.certificate.not_after(), None);
                self.authorities.insert(name, Authority::new(pair, self.now)?);
            }
            Role::TokenKey => {
                let key = match current {
                    Some(files) => Key::parse(file(files, "tls.key"))?,
                    None => Key::generate(self.all.leaf.algorithm)?,
                };
                if is_ours {
                    let files = [("tls.crt".into(), key.public_file()?.into()), ("tls.key".into(), key.file().into())];
                    self.write(name, files.into(), true, None);
                }
            }
            Role::Leaf { issuer, profile } => {
                let current = current.and_then(|files| pair(files).ok()).filter(|pair| !pair.is_root());
                self.ensure(name, profile, Some(issuer), current)?;
            }
            Role::Signer { issuer } => {
                let files = self.authorities[issuer.as_str()].signing_files();
                self.write(name, files, false, None);
            }
        }
        Ok(())
    }

    fn ensure(
        &mut self,
        name: &str,
        profile: &Profile,
        issuer: Option<&str>,
        current: Option<KeyPair>,
    ) -> Result<Files, pki::Error> {
        let existed = current.is_some();
        let issued = pki::ensure(profile, issuer.map(|issuer| &self.authorities[issuer]), current, self.now)?;
        self.note(issued.not_after, issued.renew_at);
        self.write(name, issued.files.clone(), issuer.is_none(), issued.cause.filter(|_| existed));
        Ok(issued.files)
    }

    fn note(&mut self, expiry: Timestamp, renewal: Option<Timestamp>) {
        self.dates.first_expiry = self.dates.first_expiry.min(expiry);
        self.dates.next_renewal = self.dates.next_renewal.min(renewal.unwrap_or(expiry));
    }

    fn write(&mut self, name: &str, files: Files, is_root: bool, cause: Option<&'static str>) {
        let owner = ObjectMeta { namespace: self.all.namespace.clone(), ..Default::default() };
        let mut secret = super::secret(&owner, name, self.all.type_, files);
        secret.metadata.labels = Some(self.all.labels.clone());
        self.made.push(Made { secret, is_root, cause });
    }
}
