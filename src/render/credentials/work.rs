//! Works out the files of each Secret, given those that it has.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::core::ObjectMeta;

use super::{
    CaValidity, CredentialSummary, Credentials, Found, Made, OLDEST_FILE, Role, TRUSTED_FILE,
    encryption::{self, Providers},
    succession::{self, IMPORTED, Phase, file, pair},
};
use crate::{
    pki::{self, Authority, Key, Profile},
    render::{secret, token},
    util::files::Files,
};

const LONGEST_NOTICE: SignedDuration = SignedDuration::from_hours(8760);

struct Issuer {
    authority: Authority,
    /// Its own certificate, and then those that are trusted beside it.
    trusted: Vec<u8>,
    oldest: Vec<u8>,
    bridges: Vec<u8>,
}

pub struct Work<'a> {
    all: &'a Credentials,
    now: Timestamp,
    issuers: BTreeMap<&'a str, Issuer>,
    pub made: Vec<Made>,
    pub standing: CredentialSummary,
}

impl<'a> Work<'a> {
    pub fn new(all: &'a Credentials, now: Timestamp) -> Self {
        let (authorities, given, imported, providers) = Default::default();
        let standing = CredentialSummary {
            first_expiry: Timestamp::MAX,
            next_renewal: Timestamp::MAX,
            authorities,
            given,
            imported,
            providers,
        };
        Self { all, now, issuers: BTreeMap::new(), made: Vec::new(), standing }
    }

    pub fn add(&mut self, name: &'a str, role: &Role, found: Option<&Found>) -> Result<(), pki::Error> {
        let (current, is_ours) = (found.map(|found| &found.files), found.is_none_or(|found| found.is_ours));
        let phase = self.all.phases.get(name).copied();
        match role {
            Role::Authority(profile) if is_ours => self.keep_authority(name, profile, current, phase)?,
            Role::Authority(_) | Role::OwnAuthority => {
                let files = current.ok_or(pki::Error::UnreadableCertificate)?;
                self.note(pair(files)?.certificate.not_after(), None);
                self.add_issuer(name, files)?;
                self.standing.given.push(name.into());
            }
            Role::TokenKey if is_ours => self.keep_token_key(name, current, phase)?,
            Role::TokenKey => {
                current.map(|files| Key::parse(file(files, "tls.key"))).transpose()?;
                self.standing.given.push(name.into());
            }
            Role::Encryption(wish) if is_ours && !current.is_some_and(encryption::covers_more) => {
                let providers = wish.apply(current.map(Providers::parse).transpose()?, phase)?;
                self.standing.providers = providers.names();
                self.write(name, providers.files(), true, None);
            }
            Role::Encryption(_) => self.standing.given.push(name.into()),
            Role::Leaf { issuer, profile } => {
                let current = current.and_then(|files| pair(files).ok()).filter(|pair| !pair.is_root());
                let (issuer, existed) = (&self.issuers[issuer.as_str()], current.is_some());
                let mut issued = pki::ensure(profile, Some(&issuer.authority), current, self.now)?;
                issued.files.insert("ca.crt".into(), issuer.trusted.clone());
                issued.files.entry("tls.crt".into()).or_default().extend(&issuer.bridges);
                if self.all.with_oldest.as_deref() == Some(name) {
                    issued.files.insert(OLDEST_FILE.into(), issuer.oldest.clone());
                }
                self.note(issued.not_after, issued.renew_at);
                self.write(name, issued.files, false, issued.cause.filter(|_| existed));
            }
            Role::Signer { issuer } => {
                let issuer = &self.issuers[issuer.as_str()];
                let mut files = issuer.authority.signing_files();
                files.insert(TRUSTED_FILE.into(), issuer.trusted.clone());
                self.write(name, files, false, None);
            }
        }
        Ok(())
    }

    fn keep_authority(
        &mut self,
        name: &'a str,
        profile: &Profile,
        current: Option<&Files>,
        phase: Option<Phase>,
    ) -> Result<(), pki::Error> {
        let (mut files, now) = (current.cloned().unwrap_or_default(), self.now);
        if let Some(phase) = phase.filter(|_| current.is_some()) {
            succession::bridge(&mut files, phase, profile, now)?;
            succession::advance(&mut files, phase, || succession::next_authority(profile, now))?;
        }
        if files.get(IMPORTED).is_some_and(|imported| imported == file(&files, "tls.crt")) {
            self.note(pair(&files)?.certificate.not_after(), None);
            self.add_issuer(name, &files)?;
            self.standing.imported.push(name.into());
            self.write(name, files, true, None);
            return Ok(());
        }
        let profile = succession::named_as(profile, file(&files, "tls.crt"));
        let issued = pki::ensure(&profile, None, current.map(|_| pair(&files)).transpose()?, now)?;
        let files = succession::carry_over(&files, issued.files);
        self.note(issued.not_after, issued.renew_at);
        self.add_issuer(name, &files)?;
        self.write(name, files, true, issued.cause.filter(|_| current.is_some()));
        Ok(())
    }

    /// Its `tls.crt` holds every public key that is trusted.
    fn keep_token_key(&mut self, name: &str, current: Option<&Files>, phase: Option<Phase>) -> Result<(), pki::Error> {
        let algorithm = self.all.leaf.algorithm;
        let own = |key: Key| {
            Ok(Files::from([("tls.crt".into(), key.public_file()?.into()), ("tls.key".into(), key.file().into())]))
        };
        let mut files = match current {
            Some(files) => succession::carry_over(files, own(Key::parse(file(files, "tls.key"))?)?),
            None => own(Key::generate(algorithm)?)?,
        };
        if let Some(phase) = phase {
            succession::advance(&mut files, phase, || own(Key::generate(algorithm)?))?;
        }
        files.insert("tls.crt".into(), succession::trusted(file(&files, "tls.crt"), &files));
        self.write(name, files, true, None);
        Ok(())
    }

    fn add_issuer(&mut self, name: &'a str, files: &Files) -> Result<(), pki::Error> {
        let pair = pair(files)?;
        let (own, ends_at) = (pair.certificate.to_pem(), pair.certificate.not_after());
        let notice = (ends_at.duration_since(pair.certificate.not_before()) / 3).min(LONGEST_NOTICE);
        let hash = token::authority_hash(own.as_bytes()).ok_or(pki::Error::UnreadableCertificate)?;
        self.standing.authorities.insert(name.into(), CaValidity { hash, warn_at: ends_at - notice, ends_at });
        let (trusted, bridges) = (succession::trusted(own.as_bytes(), files), succession::bridges(files, self.now));
        let oldest = succession::oldest(files).unwrap_or(own).into();
        self.issuers.insert(name, Issuer { authority: Authority::new(pair, self.now)?, trusted, oldest, bridges });
        Ok(())
    }

    fn note(&mut self, expiry: Timestamp, renewal: Option<Timestamp>) {
        self.standing.first_expiry = self.standing.first_expiry.min(expiry);
        self.standing.next_renewal = self.standing.next_renewal.min(renewal.unwrap_or(expiry));
    }

    fn write(&mut self, name: &str, files: Files, is_root: bool, cause: Option<&'static str>) {
        let owner = ObjectMeta { namespace: self.all.namespace.clone(), ..Default::default() };
        let mut secret = secret(&owner, name, self.all.type_, files);
        secret.metadata.labels = Some(self.all.labels.clone());
        self.made.push(Made { secret, is_root, cause });
    }
}
