//! A TLS server's certificate, which follows its files. Kubernetes replaces those when the certificate is renewed.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::client::certificates;

const REREAD_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct ServingCertificate {
    certificate_file: PathBuf,
    key_file: PathBuf,
    last: Mutex<Option<(Instant, Arc<CertifiedKey>)>>,
}

impl ServingCertificate {
    pub fn new(certificate_file: PathBuf, key_file: PathBuf) -> Self {
        Self { certificate_file, key_file, last: Mutex::default() }
    }

    pub fn read(&self) -> anyhow::Result<Arc<CertifiedKey>> {
        let key = PrivateKeyDer::from_pem_file(&self.key_file)
            .with_context(|| format!("couldn't read the private key in {}", self.key_file.display()))?;
        Ok(CertifiedKey::from_der(certificates(&self.certificate_file)?, key, &default_provider())?.into())
    }

    /// Returns the settings of a server that asks for no client certificate.
    pub fn into_config(self) -> anyhow::Result<ServerConfig> {
        Ok(ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(self)))
    }
}

impl ResolvesServerCert for ServingCertificate {
    /// The two files may not match while they are being replaced, so an error keeps the last certificate.
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() > REREAD_AFTER)
            && let Ok(current) = self.read()
        {
            *last = Some((Instant::now(), current));
        }
        last.as_ref().map(|(_, certificate)| certificate.clone())
    }
}
