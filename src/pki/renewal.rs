//! Decides whether a certificate must be reissued, and builds the files of its Secret.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

use super::{
    Authority, Error, KeyPair, Profile,
    certificate::Certificate,
    issue::{BACKDATE, Contents, expiry_time, issue, verify},
    key::Key,
};

pub struct Issued {
    /// `tls.crt`, `tls.key` and `ca.crt`.
    pub files: BTreeMap<String, Vec<u8>>,
    pub not_after: Timestamp,
    /// This is None if the certificate expires with its issuer, because a new one would last no longer.
    pub renew_at: Option<Timestamp>,
    /// Why a new certificate was issued, if one was.
    pub cause: Option<&'static str>,
}

impl KeyPair {
    /// A root is a CA or a self-signed certificate. Clients trust its key directly, so a renewal must keep that key.
    pub fn is_root(&self) -> bool {
        self.certificate.authority_constraints().is_some() || self.certificate.is_self_issued()
    }
}

/// Returns the current pair if it matches the profile and isn't due for renewal, and otherwise issues a new one.
/// Generating an RSA key can take seconds.
pub fn ensure(
    profile: &Profile,
    issuer: Option<&Authority>,
    current: Option<KeyPair>,
    now: Timestamp,
) -> Result<Issued, Error> {
    let issuer = issuer.map(|authority| &authority.0);
    let cause = match &current {
        None => Some("there was no usable certificate"),
        Some(current) => cause_to_reissue(profile, issuer, current, now)?,
    };
    let pair = match current {
        Some(current) if cause.is_none() => current,
        Some(current) if current.is_root() => issue(profile, current.key, issuer, now)?,
        _ => issue(profile, Key::generate(profile.algorithm)?, issuer, now)?,
    };
    Ok(Issued {
        files: files(&pair, profile, issuer),
        not_after: pair.certificate.not_after(),
        renew_at: renewal_time(profile, issuer, &pair.certificate),
        cause,
    })
}

/// Signs a new CA's key with the old CA, and returns the certificate as PEM. A client that trusts only the old CA
/// accepts the new CA's leaves if their chains include this certificate. It doesn't help the old CA's leaves.
pub fn cross_sign(profile: &Profile, new: Key, old: &Authority, now: Timestamp) -> Result<String, Error> {
    Ok(issue(profile, new, Some(&old.0), now)?.certificate.to_pem())
}

fn cause_to_reissue(
    profile: &Profile,
    issuer: Option<&KeyPair>,
    current: &KeyPair,
    now: Timestamp,
) -> Result<Option<&'static str>, Error> {
    let certificate = &current.certificate;
    let issued = certificate.not_before().checked_add(BACKDATE).unwrap_or(Timestamp::MAX);
    Ok(if !current.is_root() && current.key.algorithm() != Some(profile.algorithm) {
        Some("the key algorithm changed")
    } else if !Contents::new(profile, &current.key, issuer)?.matches(certificate) {
        Some("its names, usages or issuer changed")
    } else if certificate.not_after() != expiry_time(profile, issuer, issued) {
        Some("its lifetime changed")
    } else if renewal_time(profile, issuer, certificate).is_some_and(|due| due <= now) {
        Some("it was due for renewal")
    } else if verify(current, profile, &issuer.unwrap_or(current).certificate, now).is_err() {
        Some("it no longer verified against its issuer")
    } else {
        None
    })
}

fn renewal_time(profile: &Profile, issuer: Option<&KeyPair>, certificate: &Certificate) -> Option<Timestamp> {
    let ends_with_issuer = issuer.is_some_and(|issuer| issuer.certificate.not_after() <= certificate.not_after());
    (!ends_with_issuer).then(|| certificate.not_after() - profile.renew_before)
}

/// `ca.crt` holds only the signing CA, because trusting its parent would also admit the clients of every sibling CA.
/// `tls.crt` includes the intermediates, for peers that do trust the parent.
fn files(pair: &KeyPair, profile: &Profile, issuer: Option<&KeyPair>) -> BTreeMap<String, Vec<u8>> {
    let ancestors = issuer.into_iter().flat_map(|issuer| [&issuer.certificate].into_iter().chain(&issuer.parents));
    let chain = [&pair.certificate].into_iter().chain(ancestors.filter(|parent| !parent.is_self_issued()));
    let authority = if profile.is_ca { pair } else { issuer.unwrap_or(pair) };
    BTreeMap::from([
        ("tls.crt".into(), chain.map(Certificate::to_pem).collect::<String>().into()),
        ("tls.key".into(), pair.key.file().to_vec()),
        ("ca.crt".into(), authority.certificate.to_pem().into()),
    ])
}
