//! Private keys: generating, reading and signing.

use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    rsa::KeySize,
    signature::{
        ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P384_SHA384_ASN1_SIGNING, ECDSA_P521_SHA512_ASN1_SIGNING, EcdsaKeyPair,
        Ed25519KeyPair, KeyPair, RSA_PKCS1_SHA256, RsaKeyPair,
    },
};
use x509_cert::{
    AlgorithmIdentifier, SubjectPublicKeyInfo,
    der::{
        Any, Decode, Document, Encode,
        oid::db::{rfc5912, rfc8410},
    },
    spki::{self, DynSignatureAlgorithmIdentifier, EncodePublicKey},
};

use super::{Error, pem_blocks, to_pem};
use crate::api::matryoshka::KeyAlgorithm;

pub struct Key {
    signer: Signer,
    public: SubjectPublicKeyInfo,
    /// The original PEM file, so that an existing key is never re-encoded.
    file: Vec<u8>,
}

enum Signer {
    P256(EcdsaKeyPair),
    P384(EcdsaKeyPair),
    P521(EcdsaKeyPair),
    Rsa(RsaKeyPair),
    Ed25519(Ed25519KeyPair),
}

impl Key {
    pub fn generate(algorithm: KeyAlgorithm) -> Result<Self, Error> {
        // EC keys use SEC1, because kube-apiserver can't read a service-account key from an EC key in PKCS#8.
        let ecdsa = |curve| -> Result<String, Error> {
            Ok(to_pem("EC PRIVATE KEY", EcdsaKeyPair::generate(curve)?.private_key().as_der()?.as_ref()))
        };
        let rsa = |size| -> Result<String, Error> {
            Ok(to_pem("PRIVATE KEY", RsaKeyPair::generate(size)?.as_der()?.as_ref()))
        };
        let file = match algorithm {
            KeyAlgorithm::EcdsaP256 => ecdsa(&ECDSA_P256_SHA256_ASN1_SIGNING),
            KeyAlgorithm::EcdsaP384 => ecdsa(&ECDSA_P384_SHA384_ASN1_SIGNING),
            KeyAlgorithm::Rsa2048 => rsa(KeySize::Rsa2048),
            KeyAlgorithm::Rsa3072 => rsa(KeySize::Rsa3072),
            KeyAlgorithm::Rsa4096 => rsa(KeySize::Rsa4096),
        }?;
        Self::parse(file.as_bytes())
    }

    /// Reads PKCS#1, SEC1 or PKCS#8.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let blocks = pem_blocks(file);
        let der =
            blocks.iter().find(|block| block.tag().ends_with("PRIVATE KEY")).ok_or(Error::UnreadableKey)?.contents();
        let signer = (EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_ASN1_SIGNING, der).map(Signer::P256))
            .or_else(|_| EcdsaKeyPair::from_private_key_der(&ECDSA_P384_SHA384_ASN1_SIGNING, der).map(Signer::P384))
            .or_else(|_| EcdsaKeyPair::from_private_key_der(&ECDSA_P521_SHA512_ASN1_SIGNING, der).map(Signer::P521))
            .or_else(|_| RsaKeyPair::from_pkcs8(der).map(Signer::Rsa))
            .or_else(|_| RsaKeyPair::from_der(der).map(Signer::Rsa))
            .or_else(|_| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der).map(Signer::Ed25519))
            .map_err(|_| Error::UnreadableKey)?;
        let public = match &signer {
            Signer::P256(key) | Signer::P384(key) | Signer::P521(key) => key.public_key().as_der(),
            Signer::Rsa(key) => key.public_key().as_der(),
            Signer::Ed25519(key) => key.public_key().as_der(),
        }?;
        Ok(Self { signer, public: SubjectPublicKeyInfo::from_der(public.as_ref())?, file: file.to_vec() })
    }

    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn public_file(&self) -> Result<String, Error> {
        Ok(to_pem("PUBLIC KEY", &self.public.to_der()?))
    }

    pub fn public(&self) -> &SubjectPublicKeyInfo {
        &self.public
    }

    /// Returns None for a key type that the operator reads but doesn't generate.
    pub fn algorithm(&self) -> Option<KeyAlgorithm> {
        match &self.signer {
            Signer::P256(_) => Some(KeyAlgorithm::EcdsaP256),
            Signer::P384(_) => Some(KeyAlgorithm::EcdsaP384),
            Signer::Rsa(key) => match key.public_modulus_len() * 8 {
                2048 => Some(KeyAlgorithm::Rsa2048),
                3072 => Some(KeyAlgorithm::Rsa3072),
                4096 => Some(KeyAlgorithm::Rsa4096),
                _ => None,
            },
            Signer::P521(_) | Signer::Ed25519(_) => None,
        }
    }

    pub fn is_rsa(&self) -> bool {
        matches!(self.signer, Signer::Rsa(_))
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let random = SystemRandom::new();
        Ok(match &self.signer {
            Signer::P256(key) | Signer::P384(key) | Signer::P521(key) => key.sign(&random, message)?.as_ref().into(),
            Signer::Ed25519(key) => key.try_sign(message)?.as_ref().into(),
            Signer::Rsa(key) => {
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(&RSA_PKCS1_SHA256, &random, message, &mut signature)?;
                signature
            }
        })
    }
}

// x509-cert's builder requires these traits of a signer.

impl DynSignatureAlgorithmIdentifier for Key {
    fn signature_algorithm_identifier(&self) -> spki::Result<AlgorithmIdentifier> {
        let oid = match self.signer {
            Signer::P256(_) => rfc5912::ECDSA_WITH_SHA_256,
            Signer::P384(_) => rfc5912::ECDSA_WITH_SHA_384,
            Signer::P521(_) => rfc5912::ECDSA_WITH_SHA_512,
            Signer::Rsa(_) => rfc5912::SHA_256_WITH_RSA_ENCRYPTION,
            Signer::Ed25519(_) => rfc8410::ID_ED_25519,
        };
        Ok(AlgorithmIdentifier { oid, parameters: self.is_rsa().then(Any::null) })
    }
}

impl signature::Keypair for Key {
    type VerifyingKey = PublicKey;

    fn verifying_key(&self) -> PublicKey {
        PublicKey(self.public.clone())
    }
}

#[derive(Clone)]
pub struct PublicKey(SubjectPublicKeyInfo);

impl EncodePublicKey for PublicKey {
    fn to_public_key_der(&self) -> spki::Result<Document> {
        Ok(Document::encode_msg(&self.0)?)
    }
}
