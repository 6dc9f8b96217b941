//! The contents of a Secret or a ConfigMap, by key.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::hash::sha256;

pub type Files = BTreeMap<String, Vec<u8>>;
/// The hash of each file, for readers that only need to know that it exists and whether it changed.
pub type Digests = BTreeMap<String, [u8; 32]>;

pub fn secret_files(secret: Secret) -> Files {
    let binary = secret.data.into_iter().flatten().map(|(key, file)| (key, file.0));
    binary.chain(secret.string_data.into_iter().flatten().map(|(key, text)| (key, text.into()))).collect()
}

pub fn config_map_files(map: ConfigMap) -> Files {
    let binary = map.binary_data.into_iter().flatten().map(|(key, file)| (key, file.0));
    binary.chain(map.data.into_iter().flatten().map(|(key, text)| (key, text.into()))).collect()
}

pub fn digests(files: &Files) -> Digests {
    files.iter().map(|(key, file)| (key.clone(), sha256(file))).collect()
}
