//! Computes the desired files of each Secret from its current files.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::core::ObjectMeta;

use super::{
    CaValidity, CredentialSummary, Credentials, DesiredSecret, ExistingSecret, OLDEST_FILE, Role, TRUSTED_FILE,
    encryption::{self, Providers},
    key_rotation::{self, IMPORTED, Phase, file, pair},
};
use crate::{
    pki::{self, Authority, Key, Profile},
    render::{secret, token},
    util::files::Files,
};

const MAX_EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(8760);

struct Issuer {
    authority: Authority,
    /// The CA's own certificate, followed by the other trusted CAs.
    trusted: Vec<u8>,
    /// The oldest CA that is still trusted. etcd's pods restart only when this changes, which is once per rotation.
    oldest: Vec<u8>,
    /// Certificates in which an earlier CA signs its successor's key. They are appended to each leaf's chain, so that a
    /// peer that trusts only the earlier CA accepts the leaf.
    cross_signed: Vec<u8>,
}

pub struct SecretBuilder<'a> {
    credentials: &'a Credentials,
    now: Timestamp,
    issuers: BTreeMap<&'a str, Issuer>,
    pub secrets: Vec<DesiredSecret>,
    pub summary: CredentialSummary,
}

impl<'a> SecretBuilder<'a> {
    pub fn new(credentials: &'a Credentials, now: Timestamp) -> Self {
        let (authorities, user_provided, imported, providers) = Default::default();
        let summary = CredentialSummary {
            first_expiry: Timestamp::MAX,
            next_renewal: Timestamp::MAX,
            authorities,
            user_provided,
            imported,
            providers,
            binds_values_to_keys: false,
        };
        Self { credentials, now, issuers: BTreeMap::new(), secrets: Vec::new(), summary }
    }

    /// Computes one Secret. A CA or key that the user provided is only read. A CA must be added before the Secrets that
    /// it issues. `phase` is set while the Secret's key is being rotated.
    pub fn add(&mut self, name: &'a str, role: &Role, existing: Option<&ExistingSecret>) -> Result<(), pki::Error> {
        let current = existing.map(|existing| &existing.files);
        let is_ours = existing.is_none_or(|existing| existing.is_ours);
        let phase = self.credentials.phases.get(name).copied();
        match role {
            Role::Authority(profile) if is_ours => self.add_authority(name, profile, current, phase)?,
            Role::Authority(_) | Role::UserAuthority => {
                let files = current.ok_or(pki::Error::UnreadableCertificate)?;
                self.record_expiry(pair(files)?.certificate.not_after(), None);
                self.add_issuer(name, files)?;
                self.summary.user_provided.push(name.into());
            }
            Role::TokenKey if is_ours => self.add_token_key(name, current, phase)?,
            Role::TokenKey => {
                current.map(|files| Key::parse(file(files, "tls.key"))).transpose()?;
                self.summary.user_provided.push(name.into());
            }
            Role::Encryption(desired) if is_ours && !current.is_some_and(encryption::covers_more) => {
                let providers = desired.apply(current.map(Providers::parse).transpose()?, phase)?;
                self.summary.providers = providers.names();
                self.summary.binds_values_to_keys = providers.bind_values_to_keys();
                self.write(name, desired.files(&providers, phase), true, None);
            }
            // The operator leaves this EncryptionConfiguration alone if the user wrote it, or if it covers resources
            // other than Secrets. A key rotation rewrites only Secrets, so those would become unreadable.
            Role::Encryption(_) => self.summary.user_provided.push(name.into()),
            Role::Leaf { issuer, profile } => {
                // An unreadable certificate is replaced. So is a CA or a self-signed one, whose key a leaf must not
                // reuse.
                let current = current.and_then(|files| pair(files).ok()).filter(|pair| !pair.is_root());
                let issuer = &self.issuers[issuer.as_str()];
                let existed = current.is_some();
                let is_due = current
                    .as_ref()
                    .is_some_and(|pair| pair.certificate.not_after() - profile.renew_before <= self.now);
                let mut issued = pki::ensure(profile, Some(&issuer.authority), current, self.now)?;
                issued.files.insert("ca.crt".into(), issuer.trusted.clone());
                issued.files.entry("tls.crt".into()).or_default().extend(&issuer.cross_signed);
                if self.credentials.with_oldest.as_deref() == Some(name) {
                    issued.files.insert(OLDEST_FILE.into(), issuer.oldest.clone());
                }
                self.record_expiry(issued.not_after, issued.renew_at);
                self.write(name, issued.files, false, if existed { issued.cause } else { None }).is_due = is_due;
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

    /// Creates or renews a CA that the operator manages, after applying the current phase of its rotation, if any.
    fn add_authority(
        &mut self,
        name: &'a str,
        profile: &Profile,
        current: Option<&Files>,
        phase: Option<Phase>,
    ) -> Result<(), pki::Error> {
        let (mut files, now) = (current.cloned().unwrap_or_default(), self.now);
        if let Some(phase) = phase
            && current.is_some()
        {
            key_rotation::cross_sign_next(&mut files, phase, profile, now)?;
            key_rotation::advance(&mut files, phase, || key_rotation::next_authority(profile, now))?;
        }
        // An imported CA is never renewed, because a renewal could encode its subject differently. Once a rotation has
        // replaced it, the two files differ, and the new CA is renewed as usual.
        if files.get(IMPORTED).is_some_and(|imported| imported == file(&files, "tls.crt")) {
            self.record_expiry(pair(&files)?.certificate.not_after(), None);
            self.add_issuer(name, &files)?;
            self.summary.imported.push(name.into());
            self.write(name, files, true, None);
            return Ok(());
        }
        let profile = key_rotation::with_name_of(profile, file(&files, "tls.crt"));
        let issued = pki::ensure(&profile, None, current.map(|_| pair(&files)).transpose()?, now)?;
        let files = key_rotation::carry_over(&files, issued.files);
        self.record_expiry(issued.not_after, issued.renew_at);
        self.add_issuer(name, &files)?;
        self.write(name, files, true, if current.is_some() { issued.cause } else { None });
        Ok(())
    }

    /// The Secret's `tls.crt` holds every trusted public key.
    fn add_token_key(&mut self, name: &str, current: Option<&Files>, phase: Option<Phase>) -> Result<(), pki::Error> {
        let algorithm = self.credentials.leaf.algorithm;
        let files_of_key = |key: Key| {
            Ok(Files::from([("tls.crt".into(), key.public_file()?.into()), ("tls.key".into(), key.file().into())]))
        };
        let mut files = match current {
            Some(files) => key_rotation::carry_over(files, files_of_key(Key::parse(file(files, "tls.key"))?)?),
            None => files_of_key(Key::generate(algorithm)?)?,
        };
        if let Some(phase) = phase {
            key_rotation::advance(&mut files, phase, || files_of_key(Key::generate(algorithm)?))?;
        }
        files.insert("tls.crt".into(), key_rotation::trusted(file(&files, "tls.crt"), &files));
        self.write(name, files, true, None);
        Ok(())
    }

    /// Keeps a CA for signing the leaves that are added later, and records when to warn that it will expire.
    fn add_issuer(&mut self, name: &'a str, files: &Files) -> Result<(), pki::Error> {
        let pair = pair(files)?;
        let certificate_pem = pair.certificate.to_pem();
        let ends_at = pair.certificate.not_after();
        let notice = (ends_at.duration_since(pair.certificate.not_before()) / 3).min(MAX_EXPIRY_WARNING);
        let hash = token::authority_hash(certificate_pem.as_bytes()).ok_or(pki::Error::UnreadableCertificate)?;
        self.summary.authorities.insert(name.into(), CaValidity { hash, warn_at: ends_at - notice, ends_at });
        let trusted = key_rotation::trusted(certificate_pem.as_bytes(), files);
        let cross_signed = key_rotation::cross_signed(files, self.now);
        let oldest = key_rotation::oldest(files).unwrap_or(certificate_pem).into();
        self.issuers.insert(name, Issuer { authority: Authority::new(pair, self.now)?, trusted, oldest, cross_signed });
        Ok(())
    }

    fn record_expiry(&mut self, expiry: Timestamp, renewal: Option<Timestamp>) {
        self.summary.first_expiry = self.summary.first_expiry.min(expiry);
        self.summary.next_renewal = self.summary.next_renewal.min(renewal.unwrap_or(expiry));
    }

    /// Adds a Secret to the result. `is_root` marks a CA, the service-account key or the encryption keys, which are
    /// applied first and may outlive the resource. `cause` says why a certificate was replaced, for the Event.
    fn write(&mut self, name: &str, files: Files, is_root: bool, cause: Option<&'static str>) -> &mut DesiredSecret {
        let owner = ObjectMeta { namespace: self.credentials.namespace.clone(), ..Default::default() };
        let mut secret = secret(&owner, name, self.credentials.type_, files);
        secret.metadata.labels = Some(self.credentials.labels.clone());
        self.secrets.push(DesiredSecret { secret, is_root, cause, is_due: false });
        self.secrets.last_mut().expect("a Secret has just been added")
    }
}
