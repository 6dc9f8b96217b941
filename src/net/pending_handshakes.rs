//! Limits how many new connections may be in their TLS handshake, and for how long.

use std::{collections::BTreeMap, io, time::Duration};

use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::oneshot, time::timeout};

use super::hello::{ParsedHello, Reader};

const MAX_PENDING: usize = 2048;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HandshakeError {
    #[error("the handshake took over 10 s")]
    TimedOut,
    #[error("too many handshakes are under way, and this was the oldest")]
    TooMany,
}

#[derive(Default)]
pub struct PendingHandshakes(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    last_number: u64,
    /// The handshakes in order of arrival. Dropping a sender cancels its handshake.
    pending: BTreeMap<u64, oneshot::Sender<()>>,
}

impl PendingHandshakes {
    /// At the limit the oldest handshake is cancelled, so that idle connections can't lock out a prompt client.
    pub async fn wait<T>(&self, handshake: impl Future<Output = T>) -> Result<T, HandshakeError> {
        let (sender, cancelled) = oneshot::channel();
        let number = {
            let Queue { last_number, pending } = &mut *self.0.lock();
            if pending.len() >= MAX_PENDING {
                pending.pop_first();
            }
            *last_number += 1;
            pending.insert(*last_number, sender);
            *last_number
        };
        // The future is boxed, so that a connection's task doesn't keep the memory that its handshake needed.
        let outcome = tokio::select! {
            finished = Box::pin(timeout(HANDSHAKE_TIMEOUT, handshake)) => finished.or(Err(HandshakeError::TimedOut)),
            _ = cancelled => Err(HandshakeError::TooMany),
        };
        self.0.lock().pending.remove(&number);
        outcome
    }
}

/// Reads the client's ClientHello. Returns the result of parsing it, and the bytes that were read.
pub async fn read_hello(client: &TcpStream) -> io::Result<(ParsedHello, Vec<u8>)> {
    let mut reader = Reader::default();
    loop {
        client.readable().await?;
        let mut chunk = [0; 4096];
        let parsed = match client.try_read(&mut chunk) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => reader.feed(&chunk[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Err(error) => return Err(error),
        };
        if let Some(parsed) = parsed {
            return Ok((parsed, reader.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::pending};

    use super::*;

    #[tokio::test]
    async fn the_oldest_handshake_is_cancelled_at_the_limit() {
        let handshakes = PendingHandshakes::default();
        let mut idle: Vec<_> = (0..MAX_PENDING).map(|_| Box::pin(handshakes.wait(pending::<()>()))).collect();
        assert!(idle.iter_mut().all(|handshake| handshake.now_or_never().is_none()));
        assert_eq!(handshakes.wait(async { "served" }).await, Ok("served"));
        assert_eq!(idle.remove(0).await, Err(HandshakeError::TooMany));
        assert_eq!((idle[0].as_mut().now_or_never(), handshakes.0.lock().pending.len()), (None, MAX_PENDING - 1));
    }
}
