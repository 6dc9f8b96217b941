//! The format of a backup's files. This module does no I/O. docs/backups.md describes the format for other programs.
//!
//! These types are stored. Add fields with defaults, never rename one, and raise [`FORMAT`] only for a change that
//! older releases must refuse.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
};

use age::{pq, secrecy::ExposeSecret, x25519};
use anyhow::{Context, anyhow, ensure};
use k8s_openapi::{ByteString, jiff::Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    api::version::Version,
    util::{files::Files, hash::short_hash},
};

pub const FORMAT: u32 = 1;
/// The payload of a backup that holds a snapshot of a whole etcd.
pub const ETCD_SNAPSHOT: &str = "etcd-snapshot";
/// The payload of a backup that holds one tenant's keys from a shared or an external etcd.
pub const KEY_DUMP: &str = "key-dump";
pub const SNAPSHOT_FILE: &str = "snapshot.zst.age";
pub const CONTENTS_FILE: &str = "cluster.json.age";
/// The index is written last, so its presence shows that the backup is complete and verified.
pub const INDEX_FILE: &str = "index.json";
/// The files in the order in which to delete them, so that a half-deleted backup doesn't look complete.
pub const BACKUP_FILES: [&str; 3] = [INDEX_FILE, CONTENTS_FILE, SNAPSHOT_FILE];

/// The unencrypted description of a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub format: u32,
    /// [`ETCD_SNAPSHOT`] or [`KEY_DUMP`].
    pub payload: String,
    pub taken_at: Timestamp,
    pub kubernetes_version: String,
    pub etcd_version: String,
    pub revision: i64,
    pub keys: i64,
    /// `size` and `sha256` describe the stored snapshot, after compression and encryption.
    pub size: u64,
    pub sha256: String,
}

impl Index {
    /// Returns the version of the etcd that made a snapshot. A key dump has none, because every etcd can load it.
    pub fn snapshot_version(&self) -> Option<Version> {
        if self.payload == ETCD_SNAPSHOT { Version::parse(&self.etcd_version).ok() } else { None }
    }

    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let index: Value = serde_json::from_slice(bytes).with_context(|| format!("{INDEX_FILE} is damaged"))?;
        let (format, payload) = (&index["format"], &index["payload"]);
        ensure!(
            *format == FORMAT && (payload == ETCD_SNAPSHOT || payload == KEY_DUMP),
            "the backup has format {format} and payload {payload}, which need a later release of matryoshka"
        );
        serde_json::from_value(index).with_context(|| format!("{INDEX_FILE} is damaged"))
    }
}

/// Everything in a backup except etcd's data. It has no `Debug`, so that its keys can't reach a log.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    /// A copy of the index that can't be altered without the key, so its checksum authenticates the snapshot.
    /// None until the snapshot has been saved and verified.
    pub index: Option<Index>,
    pub name: String,
    pub spec: Value,
    /// The JSON of the ConfigMap `<name>-record`, which holds the settings that the data was written with.
    pub record: Value,
    /// The files of each Secret that holds a root key, such as a CA's, by the suffix of the Secret's name.
    pub roots: BTreeMap<String, BTreeMap<String, ByteString>>,
}

impl Contents {
    /// Identifies the cluster that the backup came from.
    pub fn cluster(&self) -> Option<String> {
        self.record["identity"].as_str().map(String::from)
    }

    pub fn root(&self, suffix: &str) -> Option<Files> {
        Some(self.roots.get(suffix)?.iter().map(|(key, file)| (key.clone(), file.0.clone())).collect())
    }
}

/// The user's age keys. The first key encrypts, and any key decrypts.
#[derive(Clone)]
pub struct Keys(Vec<Key>);

#[derive(Clone)]
enum Key {
    Classic(x25519::Identity),
    PostQuantum(Box<pq::Identity>),
}

impl Key {
    fn parse(line: &str) -> Option<Self> {
        line.parse().map(Self::Classic).or_else(|_| line.parse().map(|key| Self::PostQuantum(Box::new(key)))).ok()
    }

    fn identity(&self) -> &dyn age::Identity {
        match self {
            Self::Classic(key) => key,
            Self::PostQuantum(key) => &**key,
        }
    }

    fn recipient(&self) -> Box<dyn age::Recipient> {
        match self {
            Self::Classic(key) => Box::new(key.to_public()),
            Self::PostQuantum(key) => Box::new(key.to_public()),
        }
    }

    fn public_key(&self) -> String {
        match self {
            Self::Classic(key) => key.to_public().to_string(),
            Self::PostQuantum(key) => key.to_public().to_string(),
        }
    }
}

impl Keys {
    /// Returns a new key file in the format of age-keygen.
    #[expect(deprecated, reason = "every version of age reads this kind, and its public half is never published")]
    pub fn generate_file() -> String {
        let key = x25519::Identity::generate();
        format!("# An age key for matryoshka's backups.\n{}\n", key.to_string().expose_secret())
    }

    /// Parses a key file. The error never quotes the file, because that could reveal a key.
    pub fn parse(file: &[u8]) -> anyhow::Result<Self> {
        let text = String::from_utf8_lossy(file);
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
        let key = |(number, line): (usize, &str)| {
            Key::parse(line).with_context(|| format!("line {number} is not an age key; make the file with age-keygen"))
        };
        let keys: Vec<_> =
            lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(key).collect::<Result<_, _>>()?;
        ensure!((1..=100).contains(&keys.len()), "the key file must hold 1 to 100 keys; make the file with age-keygen");
        Ok(Self(keys))
    }

    /// Returns hashes and not the public keys, because anyone with a public key could forge a backup.
    pub fn fingerprints(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|key| short_hash(key.public_key(), 8))
    }

    /// Returns the token for a job that serves a backup. The job's clients derive it from the same key file.
    pub(super) fn job_token(&self) -> String {
        short_hash(format!("job token {}", self.0[0].public_key()), 32)
    }

    pub(super) fn encryptor(&self) -> anyhow::Result<age::Encryptor> {
        Ok(age::Encryptor::with_recipients([&*self.0[0].recipient()].into_iter())?)
    }

    pub(super) fn decrypt<R: Read>(&self, file: R) -> anyhow::Result<impl Read + use<R>> {
        let opened = age::Decryptor::new(file).and_then(|file| file.decrypt(self.0.iter().map(Key::identity)));
        opened.map_err(|error| match error {
            age::DecryptError::NoMatchingKeys => {
                anyhow!("the file was encrypted with another key; put the backup's age key in the key Secret")
            }
            age::DecryptError::Io(error) if error.kind() == std::io::ErrorKind::Other => {
                anyhow!("the read failed: {error}")
            }
            error => anyhow!("the file is damaged: {error}"),
        })
    }

    pub fn encrypt_bytes(&self, plain: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut file = self.encryptor()?.wrap_output(Vec::new())?;
        file.write_all(plain)?;
        Ok(file.finish()?)
    }

    pub fn decrypt_bytes(&self, file: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut plain = Vec::new();
        self.decrypt(file)?.read_to_end(&mut plain).context("the file is damaged")?;
        Ok(plain)
    }

    pub fn seal(&self, contents: &Contents) -> anyhow::Result<Vec<u8>> {
        self.encrypt_bytes(&serde_json::to_vec(contents)?)
    }

    pub fn open(&self, file: &[u8]) -> anyhow::Result<Contents> {
        let plain = self.decrypt_bytes(file).context(CONTENTS_FILE)?;
        serde_json::from_slice(&plain).map_err(|_| anyhow!("{CONTENTS_FILE} isn't of a format that this release knows"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_reads_the_same_however_it_was_saved() {
        let (first, second) = (Keys::generate_file(), pq::Identity::generate().to_string().expose_secret().to_string());
        let read = |text: &str| Keys::parse(text.as_bytes()).map(|keys| Vec::from_iter(keys.fingerprints()));
        let expected = [read(&first).unwrap(), read(&second).unwrap()].concat();
        assert_eq!(read(&format!("\u{feff}{first}\n  {second}").replace('\n', "\r\n")).unwrap(), expected);
        for (text, cause) in
            [("", "1 to 100"), ("age1public", "line 1 is no"), (&first[..first.len() - 2], "line 2 is no")]
        {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("AGE-SECRET"), "{error}");
        }
    }

    #[test]
    fn the_first_key_encrypts_and_any_decrypts() {
        let (old, new) = (Keys::generate_file(), pq::Identity::generate().to_string().expose_secret().to_string());
        let keys = |text: &str| Keys::parse(text.as_bytes()).unwrap();
        let (both, contents) =
            (keys(&format!("{new}\n{old}")), crate::testing::yaml("{name: a, spec: {}, record: {}, roots: {}}"));
        assert_eq!(both.open(&keys(&old).seal(&contents).unwrap()).unwrap().name, "a");
        let sealed = both.seal(&contents).unwrap();
        assert!(keys(&new).open(&sealed).is_ok());
        assert!(keys(&old).open(&sealed).is_err_and(|error| format!("{error:#}").contains("another key")));
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let error = Index::parse(br#"{"format": 1, "payload": "other"}"#).unwrap_err();
        assert!(error.to_string().contains("\"other\", which need a later release"));
    }
}
