//! Keys, certificates and the decision to renew. This module does no I/O, and takes the time as an input.

mod certificate;
mod identity;
mod issue;
mod key;
mod profile;
mod renewal;
#[cfg(test)]
mod tests;

pub use certificate::{Authority, Certificate, KeyPair, certificates, expiry, public_key};
pub use identity::ClientIdentity;
pub use issue::signing_request;
pub use key::Key;
pub use profile::{AltName, Profile, parse_duration};
pub use renewal::{Issued, cross_sign, ensure};

/// What is wrong with key material. The messages never quote the material.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("tls.crt holds no readable PEM certificate")]
    UnreadableCertificate,
    #[error("tls.key must hold an unencrypted PEM key: RSA of 2048 bits or more, ECDSA or Ed25519")]
    UnreadableKey,
    #[error("tls.key doesn't match any certificate in tls.crt")]
    KeyMismatch,
    #[error("encryption.yaml holds no EncryptionConfiguration")]
    UnreadableEncryption,
    #[error("the certificate is not a CA: it needs CA:TRUE, and keyCertSign if it lists key usages")]
    NotAnAuthority,
    #[error("the issuer has a path length of 0, so it may not sign another CA; use an issuer that may")]
    PathTooLong,
    #[error("the certificate is valid only from {0} to {1}; renew it")]
    OutOfDate(k8s_openapi::jiff::Timestamp, k8s_openapi::jiff::Timestamp),
    #[error("clients would refuse certificates that this CA signs: {0}")]
    Unverifiable(#[from] webpki::Error),
    #[error("encoding failed: {0}")]
    Encoding(#[from] x509_cert::der::Error),
    #[error("building the certificate failed: {0}")]
    Building(#[from] x509_cert::builder::Error),
    #[error("a cryptographic operation failed")]
    Crypto(#[from] aws_lc_rs::error::Unspecified),
}

/// Returns the PEM blocks of a file, ignoring any text around them.
pub fn pem_blocks(file: &[u8]) -> Vec<pem::Pem> {
    pem::parse_many(file).unwrap_or_default()
}

fn to_pem(label: &str, der: &[u8]) -> String {
    let unix_lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), unix_lines)
}

pub fn random<const LENGTH: usize>() -> Result<[u8; LENGTH], Error> {
    let mut bytes = [0; LENGTH];
    aws_lc_rs::rand::fill(&mut bytes)?;
    Ok(bytes)
}
