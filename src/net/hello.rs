//! Parses a TLS ClientHello as it arrives, and keeps the bytes for the server that terminates the TLS.
//!
//! The fuzz target includes this file, so it must not import anything from this crate.

use rustls::server::{Accepted, Acceptor};

/// This is ten times the size of a browser's ClientHello with post-quantum keys.
pub const MAX_HELLO_BYTES: usize = 16 << 10;

pub enum ParsedHello {
    Hello(Box<Accepted>),
    NotTls,
    TooLong,
}

#[derive(Default)]
pub struct Reader {
    acceptor: Acceptor,
    /// All bytes fed so far, which may extend beyond the ClientHello.
    pub bytes: Vec<u8>,
}

impl Reader {
    /// Returns None while more bytes are needed.
    pub fn feed(&mut self, chunk: &[u8]) -> Option<ParsedHello> {
        let mut within_limit = &chunk[..chunk.len().min(MAX_HELLO_BYTES.saturating_sub(self.bytes.len()))];
        self.bytes.extend(chunk);
        while !within_limit.is_empty() {
            match (self.acceptor.read_tls(&mut within_limit), self.acceptor.accept()) {
                (Ok(1..), Ok(Some(hello))) => return Some(ParsedHello::Hello(hello.into())),
                (Ok(1..), Ok(None)) => {}
                _ => return Some(ParsedHello::NotTls),
            }
        }
        (self.bytes.len() >= MAX_HELLO_BYTES).then_some(ParsedHello::TooLong)
    }
}

impl ParsedHello {
    /// Returns the server name in lower case.
    pub fn server_name(&self) -> Option<String> {
        let Self::Hello(hello) = self else { return None };
        Some(hello.client_hello().server_name()?.trim_end_matches('.').to_ascii_lowercase())
    }

    pub fn offers(&self, protocol: &[u8]) -> bool {
        let Self::Hello(hello) = self else { return false };
        hello.client_hello().alpn().into_iter().flatten().any(|offered| offered == protocol)
    }
}
