//! Where a new connection waits until it has said what it wants, for a short time and among few others.

use std::{collections::BTreeMap, io, time::Duration};

use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::oneshot};

use super::hello::{Reader, Verdict};

const SEATS: usize = 2048;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Dismissal {
    #[error("the handshake took over 10 s")]
    TimedOut,
    #[error("too many handshakes are under way, and this was the oldest")]
    Crowded,
}

/// The seats by order of arrival. Dropping a sender dismisses its guest.
#[derive(Default)]
pub struct PendingHandshakes(Mutex<(u64, BTreeMap<u64, oneshot::Sender<()>>)>);

impl PendingHandshakes {
    /// A full lobby dismisses its oldest guest, so that idle connections can't lock out one that speaks at once.
    pub async fn wait<T>(&self, handshake: impl Future<Output = T>) -> Result<T, Dismissal> {
        let (sender, dismissed) = oneshot::channel();
        let number = {
            let (last, seats) = &mut *self.0.lock();
            if seats.len() >= SEATS {
                seats.pop_first();
            }
            *last += 1;
            seats.insert(*last, sender);
            *last
        };
        // Boxed, so that a connection's task doesn't keep the room that its handshake needed.
        let outcome = tokio::select! {
            finished = Box::pin(tokio::time::timeout(PATIENCE, handshake)) => finished.or(Err(Dismissal::TimedOut)),
            _ = dismissed => Err(Dismissal::Crowded),
        };
        self.0.lock().1.remove(&number);
        outcome
    }
}

/// What the client's first bytes are, and those bytes.
pub async fn read_hello(client: &TcpStream) -> io::Result<(Verdict, Vec<u8>)> {
    let mut reader = Reader::default();
    loop {
        client.readable().await?;
        let mut chunk = [0; 4096];
        let verdict = match client.try_read(&mut chunk) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => reader.feed(&chunk[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Err(error) => return Err(error),
        };
        if let Some(verdict) = verdict {
            return Ok((verdict, reader.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::pending};

    use super::*;

    #[tokio::test]
    async fn a_full_lobby_dismisses_its_oldest_guest() {
        let handshakes = PendingHandshakes::default();
        let mut idle: Vec<_> = (0..SEATS).map(|_| Box::pin(handshakes.wait(pending::<()>()))).collect();
        assert!(idle.iter_mut().all(|guest| guest.now_or_never().is_none()));
        assert_eq!(handshakes.wait(async { "served" }).await, Ok("served"));
        assert_eq!(idle.remove(0).await, Err(Dismissal::Crowded));
        assert_eq!((idle[0].as_mut().now_or_never(), handshakes.0.lock().1.len()), (None, SEATS - 1));
    }
}
