//! Reads a TLS ClientHello as it arrives, and keeps the bytes for whoever ends the TLS.
//!
//! The fuzz target includes this file, so it uses nothing else of ours.

use rustls::server::{Accepted, Acceptor};

/// Ten times a browser's with post-quantum keys.
pub const LONGEST_HELLO: usize = 16 << 10;

pub enum Verdict {
    Hello(Box<Accepted>),
    NotTls,
    TooLong,
}

#[derive(Default)]
pub struct Reader {
    acceptor: Acceptor,
    /// All that was fed, which may go beyond the hello.
    pub bytes: Vec<u8>,
}

impl Reader {
    /// None while more is needed.
    pub fn feed(&mut self, chunk: &[u8]) -> Option<Verdict> {
        let mut allowed = &chunk[..chunk.len().min(LONGEST_HELLO.saturating_sub(self.bytes.len()))];
        self.bytes.extend(chunk);
        while !allowed.is_empty() {
            match (self.acceptor.read_tls(&mut allowed), self.acceptor.accept()) {
                (Ok(1..), Ok(Some(hello))) => return Some(Verdict::Hello(hello.into())),
                (Ok(1..), Ok(None)) => {}
                _ => return Some(Verdict::NotTls),
            }
        }
        (self.bytes.len() >= LONGEST_HELLO).then_some(Verdict::TooLong)
    }
}

impl Verdict {
    /// In lower case.
    pub fn server_name(&self) -> Option<String> {
        let Self::Hello(hello) = self else { return None };
        Some(hello.client_hello().server_name()?.trim_end_matches('.').to_ascii_lowercase())
    }

    pub fn offers(&self, protocol: &[u8]) -> bool {
        let Self::Hello(hello) = self else { return false };
        hello.client_hello().alpn().into_iter().flatten().any(|offered| offered == protocol)
    }
}
