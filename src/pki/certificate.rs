//! Parses the certificates in Secrets, whether the operator or a user created them.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use x509_cert::{
    TbsCertificate,
    der::{Decode, Encode},
    ext::pkix::{BasicConstraints, KeyUsage},
    time::Time,
};

use super::{Error, key::Key, pem_blocks, to_pem};

#[derive(Clone)]
pub struct Certificate {
    /// The original bytes. Verification uses these, because clients do too.
    pub der: Vec<u8>,
    parsed: x509_cert::Certificate,
}

impl Certificate {
    pub fn from_der(der: Vec<u8>) -> Result<Self, Error> {
        let parsed = x509_cert::Certificate::from_der(&der).map_err(|_| Error::UnreadableCertificate)?;
        Ok(Self { der, parsed })
    }

    pub fn to_pem(&self) -> String {
        to_pem("CERTIFICATE", &self.der)
    }

    pub fn fields(&self) -> &TbsCertificate {
        self.parsed.tbs_certificate()
    }

    pub fn not_before(&self) -> Timestamp {
        timestamp(self.fields().validity().not_before)
    }

    pub fn not_after(&self) -> Timestamp {
        timestamp(self.fields().validity().not_after)
    }

    pub fn common_name(&self) -> Option<String> {
        Some(self.fields().subject().common_name().ok()??.value().into())
    }

    pub fn is_self_issued(&self) -> bool {
        self.fields().subject() == self.fields().issuer()
    }

    /// Returns None unless this is a CA.
    pub fn authority_constraints(&self) -> Option<BasicConstraints> {
        let (_, constraints) = self.fields().get_extension::<BasicConstraints>().ok()??;
        constraints.ca.then_some(constraints)
    }
}

/// Returns the certificates in a PEM file, skipping those that can't be parsed.
pub fn certificates(file: &[u8]) -> impl Iterator<Item = Certificate> + use<> {
    let blocks = pem_blocks(file).into_iter().filter(|block| block.tag() == "CERTIFICATE");
    blocks.filter_map(|block| Certificate::from_der(block.into_contents()).ok())
}

/// Returns when the first certificate in a file expires.
pub fn expiry(file: &[u8]) -> Option<Timestamp> {
    Some(certificates(file).next()?.not_after())
}

/// Returns the public key of the first certificate in a file, as DER.
pub fn public_key(file: &[u8]) -> Option<Vec<u8>> {
    certificates(file).next()?.fields().subject_public_key_info().to_der().ok()
}

fn timestamp(time: Time) -> Timestamp {
    // Only the "no expiry" date, the last second of 9999, is out of range.
    Timestamp::try_from(time.to_system_time()).unwrap_or(Timestamp::MAX)
}

/// A private key with its certificate, and the other certificates of the same file.
pub struct KeyPair {
    pub key: Key,
    pub certificate: Certificate,
    pub parents: Vec<Certificate>,
}

impl KeyPair {
    pub fn parse(certificate_file: &[u8], key_file: &[u8]) -> Result<Self, Error> {
        let mut certificates = pem_blocks(certificate_file)
            .into_iter()
            .filter(|block| block.tag() == "CERTIFICATE")
            .map(|block| Certificate::from_der(block.into_contents()))
            .collect::<Result<Vec<_>, _>>()?;
        if certificates.is_empty() {
            return Err(Error::UnreadableCertificate);
        }
        let key = Key::parse(key_file)?;
        let index = certificates.iter().position(|entry| entry.fields().subject_public_key_info() == key.public());
        let certificate = certificates.remove(index.ok_or(Error::KeyMismatch)?);
        Ok(Self { key, certificate, parents: certificates })
    }
}

/// A key pair that may sign certificates now.
pub struct Authority(pub(super) KeyPair);

impl Authority {
    pub fn new(pair: KeyPair, now: Timestamp) -> Result<Self, Error> {
        let certificate = &pair.certificate;
        let may_sign = certificate.fields().get_extension::<KeyUsage>()?.is_none_or(|(_, usage)| usage.key_cert_sign());
        if certificate.authority_constraints().is_none() || !may_sign {
            return Err(Error::NotAnAuthority);
        }
        if now < certificate.not_before() || now >= certificate.not_after() {
            return Err(Error::OutOfDate(certificate.not_before(), certificate.not_after()));
        }
        Ok(Self(pair))
    }

    /// Returns `ca.crt` without any chain, and `tls.key`.
    pub fn signing_files(&self) -> BTreeMap<String, Vec<u8>> {
        [("ca.crt".into(), self.0.certificate.to_pem().into()), ("tls.key".into(), self.0.key.file().into())].into()
    }
}
