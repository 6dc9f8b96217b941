//! How a root's Secret passes from one key to the next.
//!
//! `tls.key` always signs. Each step is one write, and can be taken again with no effect. Only the last takes trust away,
//! so a record that is behind its Secret, as in a backup, does no harm.

use k8s_openapi::jiff::Timestamp;

use crate::{
    pki::{self, Authority, Key, KeyPair, Profile},
    util::files::Files,
};

const NEXT_CERTIFICATE: &str = "next.crt";
const NEXT_KEY: &str = "next.key";
const PREVIOUS: &str = "previous.crt";
/// Each CA's key, certified by the one before it. The newest is first.
const BRIDGES: &str = "bridge.crt";
/// Another issuer's certificate, which is never renewed while it signs: ours could spell its name differently.
pub const IMPORTED: &str = "imported.crt";
const MOST_BRIDGES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// A new key is made, and trusted beside the old.
    Trust,
    /// It signs, and the old one's private half is gone.
    Move,
    /// The old one is no longer trusted.
    Drop,
}

pub(super) fn file<'a>(files: &'a Files, key: &str) -> &'a [u8] {
    files.get(key).map_or(&[], Vec::as_slice)
}

pub fn pair(files: &Files) -> Result<KeyPair, pki::Error> {
    KeyPair::parse(file(files, "tls.crt"), file(files, "tls.key"))
}

/// A file is emptied and not removed, as applying can't remove one that a restore has put there.
fn take(files: &mut Files, key: &str) -> Vec<u8> {
    files.get_mut(key).map(std::mem::take).unwrap_or_default()
}

/// `make` gives the `tls.crt` and the `tls.key` of a new root.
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

/// Call on a CA before [`advance`], which discards the key that this signs with. Most programs read their CA only as they
/// start, and the bridge is what keeps them working.
pub(super) fn bridge(files: &mut Files, phase: Phase, profile: &Profile, now: Timestamp) -> Result<(), pki::Error> {
    if phase == Phase::Move
        && !file(files, NEXT_KEY).is_empty()
        && let Ok(old) = Authority::new(pair(files)?, now)
    {
        let profile = named_as(profile, file(files, NEXT_CERTIFICATE));
        let newest = pki::cross_sign(&profile, Key::parse(file(files, NEXT_KEY))?, &old, now)?;
        let earlier = pki::certificates(file(files, BRIDGES)).take(MOST_BRIDGES - 1).map(|each| each.to_pem());
        files.insert(BRIDGES.into(), [newest].into_iter().chain(earlier).collect::<String>().into());
    }
    Ok(())
}

/// Each successor has a name of its own, as OpenSSL would take a bridge between namesakes for self-signed.
pub(super) fn next_authority(profile: &Profile, now: Timestamp) -> Result<Files, pki::Error> {
    let common_name = format!("{}-{}", profile.common_name, now.strftime("%Y%m%d-%H%M%S%.3f"));
    Ok(pki::ensure(&Profile { common_name, ..profile.clone() }, None, None, now)?.files)
}

/// With the name of the successor in this file, if it has one.
pub(super) fn named_as(profile: &Profile, certificate: &[u8]) -> Profile {
    let found = pki::certificates(certificate).next().and_then(|it| it.common_name());
    let successor = found.filter(|name| name.starts_with(&format!("{}-", profile.common_name)));
    Profile { common_name: successor.unwrap_or(profile.common_name.clone()), ..profile.clone() }
}

/// For the end of each leaf's chain.
pub(super) fn bridges(files: &Files, now: Timestamp) -> Vec<u8> {
    let valid = pki::certificates(file(files, BRIDGES)).take_while(|each| now < each.not_after());
    valid.flat_map(|each| each.to_pem().into_bytes()).collect()
}

/// The one that signs is first, so each phase gives another file, and pods that read it roll.
pub fn trusted(own: &[u8], files: &Files) -> Vec<u8> {
    [own, file(files, NEXT_CERTIFICATE), file(files, PREVIOUS)].concat()
}

/// None unless an earlier CA is still trusted.
pub(super) fn oldest(files: &Files) -> Option<String> {
    Some(pki::certificates(file(files, PREVIOUS)).next()?.to_pem())
}

pub(super) fn carry_over(earlier: &Files, mut files: Files) -> Files {
    let kept = [NEXT_CERTIFICATE, NEXT_KEY, PREVIOUS, BRIDGES].into_iter().filter_map(|key| earlier.get_key_value(key));
    files.extend(kept.map(|(key, file)| (key.clone(), file.clone())));
    files
}
