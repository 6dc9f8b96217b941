//! The CA, certificate and key that a TLS client needs.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde_json::Value;

/// All fields are PEM.
#[derive(Clone, PartialEq)]
pub struct ClientIdentity {
    pub authority: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl ClientIdentity {
    pub fn of_secret(mut files: BTreeMap<String, Vec<u8>>) -> Self {
        let mut take = |key| files.remove(key).unwrap_or_default();
        Self { authority: take("ca.crt"), certificate: take("tls.crt"), key: take("tls.key") }
    }

    /// Reads only embedded data, because a tenant could edit the file to name a command or a local path.
    pub fn of_kubeconfig(file: &[u8]) -> Option<Self> {
        let file: Value = serde_saphyr::from_slice(file).ok()?;
        let data = |pointer| Some(serde_json::from_value::<ByteString>(file.pointer(pointer)?.clone()).ok()?.0);
        Some(Self {
            authority: data("/clusters/0/cluster/certificate-authority-data")?,
            certificate: data("/users/0/user/client-certificate-data")?,
            key: data("/users/0/user/client-key-data")?,
        })
    }

    /// Returns the CA certificates as DER.
    pub fn authorities(&self) -> Vec<Vec<u8>> {
        super::pem_blocks(&self.authority).into_iter().map(pem::Pem::into_contents).collect()
    }
}
