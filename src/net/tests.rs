use std::sync::Arc;

use proptest::prelude::*;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::{
    hello::{MAX_HELLO_BYTES, ParsedHello, Reader},
    relay::relay,
};
use crate::testing::seeded;

fn hello(name: &str, protocols: &[Vec<u8>]) -> Vec<u8> {
    let mut config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    config.alpn_protocols = protocols.into();
    let mut client = ClientConnection::new(Arc::new(config), name.to_string().try_into().unwrap()).unwrap();
    let mut bytes = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut bytes).unwrap();
    }
    bytes
}

/// Splits the handshake message into TLS records of this size.
fn in_records(hello: &[u8], size: usize) -> Vec<u8> {
    let record = |part: &[u8]| [&hello[..3], &u16::try_from(part.len()).unwrap().to_be_bytes(), part].concat();
    hello[5..].chunks(size).flat_map(record).collect()
}

fn read(bytes: &[u8], chunk: usize) -> (Option<ParsedHello>, Vec<u8>) {
    let mut reader = Reader::default();
    (bytes.chunks(chunk).find_map(|chunk| reader.feed(chunk)), reader.bytes)
}

#[test]
fn an_ip_address_gives_no_server_name_and_plain_http_is_not_tls() {
    let (parsed, _) = read(&hello("192.0.2.1", &[]), 4096);
    assert!(matches!(&parsed, Some(hello @ ParsedHello::Hello(_)) if hello.server_name().is_none()));
    assert!(matches!(read(b"GET / HTTP/1.1\r\n\r\n", 4096).0, Some(ParsedHello::NotTls)));
}

#[test]
fn a_hello_past_the_limit_is_refused_without_reading_on() {
    let (parsed, kept) = read(&hello("a.test", &vec![vec![b'x'; 250]; 100]), 4096);
    assert!(matches!(parsed, Some(ParsedHello::TooLong)));
    assert_eq!(kept.len(), MAX_HELLO_BYTES);
}

#[tokio::test]
async fn a_response_arrives_complete_if_the_client_writes_after_the_server_has_closed() {
    let (mut client, client_side) = duplex(16);
    let (server_side, mut server) = duplex(4096);
    server.write_all(&[7; 4096]).await.unwrap();
    drop(server);
    let relayed = tokio::spawn(relay(client_side, Vec::new(), server_side));
    let mut answer = Vec::new();
    client.write_all(&[0; 100]).await.unwrap();
    client.read_to_end(&mut answer).await.unwrap();
    assert_eq!(answer, [7; 4096]);
    drop(client);
    relayed.await.unwrap();
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_hello_is_read_however_it_is_split(
        name in "[a-zA-Z]{1,20}(\\.[a-zA-Z]{1,20}){0,4}",
        protocols in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..30), 0..4),
        record in 4..2000_usize,
        chunk in 1..3000_usize,
    ) {
        let bytes = in_records(&hello(&name, &protocols), record);
        prop_assert!(read(&bytes[..bytes.len() - 1], chunk).0.is_none());
        let (parsed, kept) = read(&bytes, chunk);
        let parsed = parsed.unwrap();
        prop_assert_eq!((parsed.server_name(), kept), (Some(name.to_lowercase()), bytes));
        prop_assert!(protocols.iter().all(|each| parsed.offers(each)) && !parsed.offers(b""));
    }

    #[test]
    fn a_damaged_hello_gives_the_same_result_however_it_is_split(
        damage in prop::collection::vec((0..250_usize, any::<u8>()), 1..4),
        chunk in 1..300_usize,
    ) {
        let mut bytes = hello("a.test", &[]);
        let length = bytes.len();
        damage.into_iter().for_each(|(index, byte)| bytes[index % length] = byte);
        let (whole, _) = read(&bytes, 4096);
        let (cut, kept) = read(&bytes, chunk);
        prop_assert_eq!(whole.map(|each| each.server_name()), cut.map(|each| each.server_name()));
        prop_assert!(bytes.starts_with(&kept));
    }

    #[test]
    fn every_byte_is_relayed_in_order_through_any_buffers(
        upstream in prop::collection::vec(any::<u8>(), 0..2000),
        downstream in prop::collection::vec(any::<u8>(), 0..2000),
        sizes in (1..500_usize, 1..500_usize, 0..100_usize),
    ) {
        let (mut client, client_side) = duplex(sizes.0);
        let (server_side, mut server) = duplex(sizes.1);
        let (ahead, rest) = upstream.split_at(sizes.2.min(upstream.len()));
        let (mut asked, mut answered) = (Vec::new(), Vec::new());
        // The answer starts only after the request has ended, and so needs the half-closed connection.
        let asking = async {
            client.write_all(rest).await?;
            client.shutdown().await?;
            client.read_to_end(&mut answered).await
        };
        let answering = async {
            server.read_to_end(&mut asked).await?;
            server.write_all(&downstream).await?;
            server.shutdown().await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (asking, answering, ()) = runtime.block_on(async { tokio::join!(asking, answering, relay(client_side, ahead.into(), server_side)) });
        prop_assert!(asking.is_ok() && answering.is_ok());
        prop_assert_eq!((asked, answered), (upstream, downstream));
    }
}
