//! Issues the certificate that a `Profile` describes, and verifies it with a second library, webpki.

use std::{net::IpAddr, time::SystemTime};

use aws_lc_rs::digest;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_cert::{
    SubjectPublicKeyInfo, TbsCertificate,
    attr::AttributeTypeAndValue,
    builder::{self, Builder, CertificateBuilder, profile::BuilderProfile},
    der::{
        Any, Encode, Tag,
        asn1::{BitString, Ia5String, OctetString},
        oid::db::{rfc4519, rfc5280},
    },
    ext::{
        Extension, ToExtension,
        pkix::{
            AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages, SubjectAltName,
            SubjectKeyIdentifier, name::GeneralName,
        },
    },
    name::{Name, RdnSequence, RelativeDistinguishedName},
    request::RequestBuilder,
    serial_number::SerialNumber,
    spki::SubjectPublicKeyInfoRef,
    time::Validity,
};

use super::{Error, KeyPair, Profile, certificate::Certificate, key::Key, profile::AltName};
use crate::api::matryoshka::{KeyAlgorithm, Usage};

/// Backdating lets a client whose clock is behind accept a new certificate.
pub const BACKDATE: SignedDuration = SignedDuration::from_mins(5);

/// Everything in a certificate except its serial number and dates. Both issuing a certificate and checking whether an
/// existing one is still right use this value, so the two can't disagree.
pub struct Contents {
    subject: Name,
    issuer: Name,
    extensions: Vec<Extension>,
}

impl Contents {
    pub fn new(profile: &Profile, key: &Key, issuer: Option<&KeyPair>) -> Result<Self, Error> {
        let subject = subject(profile)?;
        let subject_id = key_identifier(key.public())?;
        let (issuer, issuer_id) = match issuer.map(|pair| pair.certificate.fields()) {
            None => (subject.clone(), subject_id.clone()),
            Some(issuer) => match issuer.get_extension::<SubjectKeyIdentifier>()? {
                Some((_, id)) => (issuer.subject().clone(), id.0),
                None => (issuer.subject().clone(), key_identifier(issuer.subject_public_key_info())?),
            },
        };
        let key_usage = match (profile.is_ca, key.is_rsa()) {
            (true, _) => KeyUsages::DigitalSignature | KeyUsages::KeyCertSign | KeyUsages::CRLSign,
            (false, true) => KeyUsages::DigitalSignature | KeyUsages::KeyEncipherment,
            (false, false) => KeyUsages::DigitalSignature.into(),
        };
        let authority = AuthorityKeyIdentifier { key_identifier: Some(issuer_id), ..Default::default() };
        let mut extensions = vec![
            (true, &BasicConstraints { ca: profile.is_ca, path_len_constraint: None }).to_extension(&subject, &[])?,
            (true, &KeyUsage(key_usage)).to_extension(&subject, &[])?,
            (false, &SubjectKeyIdentifier(subject_id)).to_extension(&subject, &[])?,
            (false, &authority).to_extension(&subject, &[])?,
        ];
        if !profile.usages.is_empty() {
            let purposes = profile.usages.iter().map(|usage| match usage {
                Usage::Server => rfc5280::ID_KP_SERVER_AUTH,
                Usage::Client => rfc5280::ID_KP_CLIENT_AUTH,
            });
            extensions.push((false, &ExtendedKeyUsage(purposes.collect())).to_extension(&subject, &[])?);
        }
        if !profile.alt_names.is_empty() {
            let names = profile.alt_names.iter().map(general_name).collect::<Result<_, _>>()?;
            extensions.push((false, &SubjectAltName(names)).to_extension(&subject, &[])?);
        }
        Ok(Self { subject, issuer, extensions })
    }

    pub fn matches(&self, certificate: &Certificate) -> bool {
        let fields = certificate.fields();
        *fields.subject() == self.subject
            && *fields.issuer() == self.issuer
            && fields.extensions() == Some(&self.extensions)
    }
}

impl BuilderProfile for Contents {
    fn get_issuer(&self, _: &Name) -> Name {
        self.issuer.clone()
    }

    fn get_subject(&self) -> Name {
        self.subject.clone()
    }

    fn build_extensions(
        &self,
        _: SubjectPublicKeyInfoRef<'_>,
        _: SubjectPublicKeyInfoRef<'_>,
        _: &TbsCertificate,
    ) -> builder::Result<Vec<Extension>> {
        Ok(self.extensions.clone())
    }
}

fn subject(profile: &Profile) -> Result<Name, Error> {
    let groups = profile.groups.iter().map(|group| (rfc4519::O, group));
    let mut parts = RdnSequence::default();
    for (oid, text) in groups.chain([(rfc4519::CN, &profile.common_name)]) {
        let value = Any::new(Tag::Utf8String, text.as_bytes())?;
        parts.push(RelativeDistinguishedName::try_from(vec![AttributeTypeAndValue { oid, value }])?);
    }
    Ok(Name::hazmat_from_rdn_sequence(parts))
}

fn general_name(name: &AltName) -> Result<GeneralName, Error> {
    Ok(match name {
        AltName::Dns(name) => GeneralName::DnsName(Ia5String::new(name)?),
        AltName::Ip(IpAddr::V4(address)) => GeneralName::IpAddress(OctetString::new(address.octets())?),
        AltName::Ip(IpAddr::V6(address)) => GeneralName::IpAddress(OctetString::new(address.octets())?),
    })
}

/// Returns the first 160 bits of the public key's SHA-256, which is method 1 of RFC 7093.
fn key_identifier(key: &SubjectPublicKeyInfo) -> Result<OctetString, Error> {
    let hash = digest::digest(&digest::SHA256, key.subject_public_key.raw_bytes());
    Ok(OctetString::new(&hash.as_ref()[..20])?)
}

/// Returns the expiry of a certificate that is issued at the given time.
pub fn expiry_time(profile: &Profile, issuer: Option<&KeyPair>, issued: Timestamp) -> Timestamp {
    let full_term_end = issued.checked_add(profile.duration).unwrap_or(Timestamp::MAX);
    issuer.map_or(full_term_end, |issuer| full_term_end.min(issuer.certificate.not_after()))
}

/// Signs and verifies a certificate for the key. Without an issuer, the certificate is self-signed.
pub fn issue(profile: &Profile, key: Key, issuer: Option<&KeyPair>, now: Timestamp) -> Result<KeyPair, Error> {
    let path_limit = issuer.and_then(|issuer| issuer.certificate.authority_constraints()?.path_len_constraint);
    if profile.is_ca && path_limit == Some(0) {
        return Err(Error::PathTooLong);
    }
    let pair = KeyPair { certificate: sign(profile, &key, issuer, now)?, key, parents: Vec::new() };
    verify(&pair, profile, &issuer.unwrap_or(&pair).certificate, now)?;
    Ok(pair)
}

fn sign(profile: &Profile, key: &Key, issuer: Option<&KeyPair>, now: Timestamp) -> Result<Certificate, Error> {
    let serial = super::random::<16>()?;
    let validity = Validity::new(
        SystemTime::from(now - BACKDATE).try_into()?,
        SystemTime::from(expiry_time(profile, issuer, now)).try_into()?,
    );
    let contents = Contents::new(profile, key, issuer)?;
    let mut builder = CertificateBuilder::new(contents, SerialNumber::new(&serial)?, validity, key.public().clone())?;
    let signer = issuer.map_or(key, |issuer| &issuer.key);
    let signature = signer.sign(&builder.finalize(signer)?)?;
    Certificate::from_der(builder.assemble(BitString::from_bytes(&signature)?, signer)?.to_der()?)
}

/// Returns a certificate signing request for the profile's subject, as PEM.
pub fn signing_request(profile: &Profile, key: &Key) -> Result<String, Error> {
    let mut builder = RequestBuilder::new(subject(profile)?)?;
    let signature = key.sign(&builder.finalize(key)?)?;
    Ok(super::to_pem("CERTIFICATE REQUEST", &builder.assemble(BitString::from_bytes(&signature)?, key)?.to_der()?))
}

/// Verifies the pair as a TLS peer would. A CA is verified through a temporary leaf that it signs.
pub fn verify(pair: &KeyPair, profile: &Profile, trusted: &Certificate, now: Timestamp) -> Result<(), Error> {
    let (leaf, intermediates) = if profile.is_ca {
        let probe = Profile { is_ca: false, common_name: "probe".into(), alt_names: [].into(), ..profile.clone() };
        let leaf = sign(&probe, &Key::generate(KeyAlgorithm::EcdsaP256)?, Some(pair), now)?;
        (leaf.der, vec![CertificateDer::from(pair.certificate.der.as_slice())])
    } else {
        (pair.certificate.der.clone(), Vec::new())
    };
    let usage = match profile.usages.first() {
        Some(Usage::Client) => webpki::KeyUsage::client_auth(),
        _ => webpki::KeyUsage::server_auth(),
    };
    let leaf = CertificateDer::from(leaf);
    let trusted = CertificateDer::from(trusted.der.as_slice());
    webpki::EndEntityCert::try_from(&leaf)?.verify_for_usage(
        webpki::ALL_VERIFICATION_ALGS,
        &[webpki::anchor_from_trusted_cert(&trusted)?],
        &intermediates,
        UnixTime::since_unix_epoch(now.as_duration().unsigned_abs()),
        usage,
        None,
        None,
    )?;
    Ok(())
}
