//! The inputs of `kubeadm join`: a short-lived bootstrap token, and the CA hash that identifies the cluster.

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::core::ObjectMeta;

use super::control_plane::BOOTSTRAPPERS;
use crate::{pki, util::hash::sha256};

/// Hashes the CA's public key, so the hash stays the same when the certificate is renewed.
pub fn authority_hash(certificate: &[u8]) -> Option<String> {
    pki::public_key(certificate).map(|key| format!("sha256:{}", hex::encode(sha256(&key))))
}

/// Returns the certificate in `file` that has this hash, as PEM.
pub fn with_hash(file: &[u8], hash: &str) -> Option<String> {
    pki::certificates(file)
        .map(|certificate| certificate.to_pem())
        .find(|pem| authority_hash(pem.as_bytes()).as_deref() == Some(hash))
}

/// Returns a new bootstrap token, and the Secret for kube-system that makes it valid.
pub fn mint(description: &str, expiry: Timestamp) -> Result<(String, Secret), pki::Error> {
    let id = word(pki::random::<6>()?);
    let secret = word(pki::random::<16>()?);
    let expiration = expiry.strftime("%FT%TZ").to_string();
    let data = [
        ("description", description),
        ("token-id", &id),
        ("token-secret", &secret),
        ("expiration", &expiration),
        ("usage-bootstrap-authentication", "true"),
        ("usage-bootstrap-signing", "true"),
        ("auth-extra-groups", BOOTSTRAPPERS.1),
    ];
    let object = Secret {
        metadata: ObjectMeta { name: Some(format!("bootstrap-token-{id}")), ..Default::default() },
        type_: Some("bootstrap.kubernetes.io/token".into()),
        string_data: Some(data.map(|(key, value)| (key.into(), value.into())).into()),
        ..Default::default()
    };
    Ok((format!("{id}.{secret}"), object))
}

/// Uses 32 of the 36 characters that a token allows, so that every character is equally likely.
fn word<const LENGTH: usize>(random: [u8; LENGTH]) -> String {
    random.into_iter().filter_map(|byte| char::from_digit((byte % 32).into(), 32)).collect()
}
