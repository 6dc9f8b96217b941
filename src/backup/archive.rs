//! Compresses a snapshot with zstd and encrypts it with age, and reverses both. Both stream, so memory use is bounded.

use std::io::{self, Read, Write};

use anyhow::{Context, ensure};
use aws_lc_rs::digest;

use super::Keys;

/// The fastest zstd level that still finds the repetition in Kubernetes objects.
const LEVEL: i32 = 1;

/// Counts and hashes the bytes that are read or written.
struct Measured<T> {
    inner: T,
    size: u64,
    hash: digest::Context,
}

impl<T> Measured<T> {
    fn new(inner: T) -> Self {
        Self { inner, size: 0, hash: digest::Context::new(&digest::SHA256) }
    }

    fn measure(&mut self, bytes: &[u8]) -> usize {
        self.size += bytes.len() as u64;
        self.hash.update(bytes);
        bytes.len()
    }

    fn finish(self) -> (u64, String) {
        (self.size, hex::encode(self.hash.finish().as_ref()))
    }
}

impl<T: Write> Write for Measured<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map(|count| self.measure(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<T: Read> Read for Measured<T> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.inner.read(bytes).map(|count| self.measure(&bytes[..count]))
    }
}

/// Compresses and encrypts what `fill` writes. Returns the size and checksum of the stored file.
pub fn pack(
    keys: &Keys,
    stored: impl Write,
    fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<(u64, String)> {
    let mut compressed = zstd::Encoder::new(keys.encryptor()?.wrap_output(Measured::new(stored))?, LEVEL)?;
    fill(&mut compressed)?;
    Ok(compressed.finish()?.finish()?.finish())
}

/// Decrypts and decompresses `stored` into `plain`. `expected` is the size and checksum that [`pack`] returned.
pub fn unpack(keys: &Keys, stored: impl Read, expected: (u64, &str), mut plain: impl Write) -> anyhow::Result<()> {
    let mut stored = Measured::new(stored);
    let mut decoder = zstd::Decoder::new(keys.decrypt(&mut stored)?)?;
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = decoder.read(&mut buffer).context("the file is cut short or altered")? {
        plain.write_all(&buffer[..count]).context("couldn't write the snapshot to the pod's scratch space")?;
    }
    drop(decoder);
    let (size, checksum) = stored.finish();
    ensure!((size, checksum.as_str()) == expected, "the file's checksum differs from the one that was saved");
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 48, ..seeded() })]

        #[test]
        fn a_snapshot_unpacks_intact_or_fails(words in prop::collection::vec(any::<u64>(), 0..20_000), at in any::<prop::sample::Index>()) {
            let keys = || Keys::parse(Keys::generate_file().as_bytes()).unwrap();
            let (key, data) = (keys(), words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
            let save = || {
                let mut stored = Vec::new();
                let sum = pack(&key, &mut stored, |out| Ok(out.write_all(&data)?)).unwrap();
                (stored, sum)
            };
            let (stored, (size, checksum)) = save();
            let read = |key: &Keys, stored: &[u8]| {
                let mut plain = Vec::new();
                unpack(key, stored, (size, &checksum), &mut plain).ok().map(|()| plain)
            };
            let (at, mut altered) = (at.index(stored.len()), stored.clone());
            altered[at] ^= 1;
            prop_assert!(read(&key, &stored) == Some(data.clone()));
            for bad in [&altered, &stored[..at], &[&stored[..], b"x"].concat(), &save().0] {
                prop_assert!(read(&key, bad).is_none());
            }
            prop_assert!(read(&keys(), &stored).is_none());
        }
    }
}
