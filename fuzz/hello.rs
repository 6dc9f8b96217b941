//! The first bytes of a connection, which anyone may send to the gateway and the sidecar.

#![no_main]

#[path = "../src/net/hello.rs"]
mod hello;

use std::sync::{Arc, LazyLock};

use hello::{MAX_HELLO_BYTES, Reader};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions().unwrap().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let (mut client, mut bytes) = (ClientConnection::new(Arc::new(config), "a.test".try_into().unwrap()).unwrap(), Vec::new());
    client.write_tls(&mut bytes).unwrap();
    bytes
});

fn read(bytes: &[u8], chunk: usize) -> Option<(Option<String>, bool)> {
    let mut reader = Reader::default();
    let verdict = bytes.chunks(chunk).find_map(|chunk| reader.feed(chunk));
    assert!(bytes.starts_with(&reader.bytes) && reader.bytes.len() < MAX_HELLO_BYTES + chunk);
    verdict.map(|verdict| (verdict.server_name(), verdict.offers(b"h2")))
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (chunk, raw) = (usize::from(input.0) + 1, input.1);
    // Also as damage to a valid hello, which random bytes would hardly ever get near.
    let damage = raw.iter().chain(std::iter::repeat(&0));
    let damaged: Vec<u8> = VALID.iter().zip(damage).map(|(byte, flip)| byte ^ flip).collect();
    for bytes in [raw, &damaged] {
        assert_eq!(read(bytes, chunk), read(bytes, 4096));
    }
});
