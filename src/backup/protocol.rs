//! What the platform's backup store and its clients agree on.
//!
//! The store is an HTTPS file server. Each backup is the directory `NAMESPACE/NAME/ID`.
//!
//! | Request | Does |
//! |---|---|
//! | `GET`, `HEAD`, `PUT`, `DELETE /files/DIRECTORY/FILE` | Reads, writes or deletes a file |
//! | `GET /list[/NAMESPACE[/NAME]]` | Returns a JSON list of [`Directory`] |
//!
//! The operator's token permits everything. A job gets a [`directory_token`], which permits it to read one directory,
//! and to write the backup's own files there until the backup is complete.

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

pub const STORE_PORT: u16 = 8443;
/// The key of a token in a Secret.
pub const TOKEN_FILE: &str = "token";
/// The key of the store's URL in a Backup's Secret.
pub const URL_FILE: &str = "url";

/// The backup's own age key, encrypted with the platform's key. Only the operator writes it.
pub const SEALED_KEY_FILE: &str = "key.age";
/// Says whom the backup belongs to. Only the operator writes it, and a job can write only where it exists.
pub const OWNER_FILE: &str = "owner.json";

/// The limit for every file except the snapshot, because those are read into memory whole.
pub const LARGEST_SMALL_FILE: u64 = 2 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Directory {
    pub path: String,
    /// The directory has the index and the two files that the index describes.
    pub is_complete: bool,
}

/// The token is derived from the operator's, so the store needs no list of tokens.
pub fn directory_token(operator_token: &str, directory: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, operator_token.as_bytes()), directory.as_bytes()))
}
