//! What `kubeadm join` is given: a short-lived token, and the hash by which it knows the cluster.

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use serde_json::json;

use super::{control_plane::JOINERS, typed};
use crate::{pki, util::hash::sha256};

/// It stays the same when the CA is renewed.
pub fn authority_hash(certificate: &[u8]) -> Option<String> {
    pki::public_key(certificate).map(|key| format!("sha256:{}", hex::encode(sha256(&key))))
}

/// Of the certificates in a file, the one with this hash, as PEM.
pub fn with_hash(file: &[u8], hash: &str) -> Option<String> {
    pki::certificates(file)
        .map(|each| each.to_pem())
        .find(|each| authority_hash(each.as_bytes()).as_deref() == Some(hash))
}

/// The token, and the Secret in kube-system that makes it valid.
pub fn mint(description: &str, expiry: Timestamp) -> Result<(String, Secret), pki::Error> {
    let (id, secret) = (word(pki::random::<6>()?), word(pki::random::<16>()?));
    let object = typed(json!({
        "metadata": {"name": format!("bootstrap-token-{id}")},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "description": description,
            "token-id": id,
            "token-secret": secret,
            "expiration": expiry.strftime("%FT%TZ").to_string(),
            "usage-bootstrap-authentication": "true",
            "usage-bootstrap-signing": "true",
            "auth-extra-groups": JOINERS.1,
        },
    }));
    Ok((format!("{id}.{secret}"), object))
}

/// From 32 of the 36 characters that a token may have, so that a random byte favours none.
fn word<const LENGTH: usize>(random: [u8; LENGTH]) -> String {
    random.into_iter().filter_map(|byte| char::from_digit((byte % 32).into(), 32)).collect()
}
