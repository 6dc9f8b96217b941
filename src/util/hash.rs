//! SHA-256, for checksums and for the hashes in names.

use aws_lc_rs::digest;

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
    hash
}

/// Returns the first `length` bytes of the input's SHA-256, in hexadecimal.
pub fn short_hash(input: impl AsRef<[u8]>, length: usize) -> String {
    hex::encode(&sha256(input.as_ref())[..length])
}
