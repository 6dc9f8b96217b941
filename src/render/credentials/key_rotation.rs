//! Rotates the key in a root Secret, which holds a CA or the service-account key.
//!
//! `tls.key` is always the signing key. Each phase is one idempotent write. Only the last phase removes trust, so it
//! does no harm if the saved stage of a rotation is older than the Secret, as it may be in a backup.

use k8s_openapi::jiff::Timestamp;

use crate::{
    pki::{self, Authority, Key, KeyPair, Profile},
    util::files::Files,
};

const NEXT_CERTIFICATE: &str = "next.crt";
const NEXT_KEY: &str = "next.key";
const PREVIOUS: &str = "previous.crt";
/// Holds each CA's key, cross-signed by the previous CA. The newest certificate is first.
const CROSS_SIGNED: &str = "bridge.crt";
/// Holds an imported CA certificate. That CA is never renewed, because the operator could encode its subject
/// differently.
pub const IMPORTED: &str = "imported.crt";
const MAX_CROSS_SIGNED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// A new key is generated, and trusted in addition to the old key.
    Trust,
    /// The new key signs, and the old private key is deleted.
    Move,
    /// The old key is no longer trusted.
    Drop,
}

pub(super) fn file<'a>(files: &'a Files, key: &str) -> &'a [u8] {
    files.get(key).map_or(&[], Vec::as_slice)
}

pub fn pair(files: &Files) -> Result<KeyPair, pki::Error> {
    KeyPair::parse(file(files, "tls.crt"), file(files, "tls.key"))
}

/// Empties a file instead of removing it, because server-side apply can't remove a key that a restore has written.
fn take(files: &mut Files, key: &str) -> Vec<u8> {
    files.get_mut(key).map(std::mem::take).unwrap_or_default()
}

/// Applies one phase to a root's files. `make` generates the `tls.crt` and `tls.key` of a new root.
pub(super) fn advance(
    files: &mut Files,
    phase: Phase,
    make: impl FnOnce() -> Result<Files, pki::Error>,
) -> Result<(), pki::Error> {
    match (phase, file(files, NEXT_KEY).is_empty()) {
        (Phase::Trust, true) => {
            let mut next = make()?;
            files.extend(
                [(NEXT_CERTIFICATE, "tls.crt"), (NEXT_KEY, "tls.key")]
                    .map(|(to, from)| (to.into(), take(&mut next, from))),
            );
        }
        (Phase::Move, false) => {
            let old = take(files, "tls.crt");
            files.entry(PREVIOUS.into()).or_default().extend(old);
            let next =
                [("tls.crt", NEXT_CERTIFICATE), ("tls.key", NEXT_KEY)].map(|(to, from)| (to.into(), take(files, from)));
            files.extend(next);
        }
        (Phase::Drop, _) => drop(take(files, PREVIOUS)),
        _ => {}
    }
    Ok(())
}

/// Signs the next CA's key with the current CA. Most programs read their CA only at startup, and this certificate keeps
/// them working. Call this before [`advance`], which discards the current key.
pub(super) fn cross_sign_next(
    files: &mut Files,
    phase: Phase,
    profile: &Profile,
    now: Timestamp,
) -> Result<(), pki::Error> {
    if phase == Phase::Move
        && !file(files, NEXT_KEY).is_empty()
        && let Ok(old) = Authority::new(pair(files)?, now)
    {
        let profile = with_name_of(profile, file(files, NEXT_CERTIFICATE));
        let newest = pki::cross_sign(&profile, Key::parse(file(files, NEXT_KEY))?, &old, now)?;
        let earlier = pki::certificates(file(files, CROSS_SIGNED))
            .take(MAX_CROSS_SIGNED - 1)
            .map(|certificate| certificate.to_pem());
        files.insert(CROSS_SIGNED.into(), [newest].into_iter().chain(earlier).collect::<String>().into());
    }
    Ok(())
}

/// Gives each new CA a different name, because OpenSSL treats a certificate whose issuer has its name as self-signed.
pub(super) fn next_authority(profile: &Profile, now: Timestamp) -> Result<Files, pki::Error> {
    let common_name = format!("{}-{}", profile.common_name, now.strftime("%Y%m%d-%H%M%S%.3f"));
    Ok(pki::ensure(&Profile { common_name, ..profile.clone() }, None, None, now)?.files)
}

/// Returns the profile with the certificate's common name, if that name came from [`next_authority`].
pub(super) fn with_name_of(profile: &Profile, certificate: &[u8]) -> Profile {
    let common_name = pki::certificates(certificate).next().and_then(|certificate| certificate.common_name());
    let rotated_name = common_name.filter(|name| name.starts_with(&format!("{}-", profile.common_name)));
    Profile { common_name: rotated_name.unwrap_or(profile.common_name.clone()), ..profile.clone() }
}

/// Returns the unexpired cross-signed certificates, which are appended to each leaf's chain.
pub(super) fn cross_signed(files: &Files, now: Timestamp) -> Vec<u8> {
    let valid = pki::certificates(file(files, CROSS_SIGNED)).take_while(|certificate| now < certificate.not_after());
    valid.flat_map(|certificate| certificate.to_pem().into_bytes()).collect()
}

/// Returns all trusted CAs. The signing CA is first, so the file differs in each phase and the pods that read it
/// restart.
pub fn trusted(signer: &[u8], files: &Files) -> Vec<u8> {
    [signer, file(files, NEXT_CERTIFICATE), file(files, PREVIOUS)].concat()
}

/// Returns the oldest previous CA, if one is still trusted.
pub(super) fn oldest(files: &Files) -> Option<String> {
    Some(pki::certificates(file(files, PREVIOUS)).next()?.to_pem())
}

/// Adds the files that a rotation has left in `earlier` to `files`.
pub(super) fn carry_over(earlier: &Files, mut files: Files) -> Files {
    let kept =
        [NEXT_CERTIFICATE, NEXT_KEY, PREVIOUS, CROSS_SIGNED].into_iter().filter_map(|key| earlier.get_key_value(key));
    files.extend(kept.map(|(key, file)| (key.clone(), file.clone())));
    files
}
