//! Copies bytes between a client and a server. All connections share one buffer, so an idle connection holds none. A
//! connection keeps only the bytes that its receiver was too slow to take.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const CHUNK: usize = 64 << 10;
/// How long one direction may continue after the other has ended. TLS has no use for a half-closed connection.
const LINGER: Duration = Duration::from_secs(30);
/// Closing with unread input would reset the connection and lose sent data, so up to this much input is discarded.
const MAX_DISCARDED: usize = 64 << 10;

thread_local! {
    static BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK].into());
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

#[derive(Default)]
struct Direction {
    unsent: Vec<u8>,
    needs_flush: bool,
    has_read_all: bool,
    is_done: bool,
    /// How many bytes were discarded since the receiver closed. This is None while the receiver is connected.
    discarded: Option<usize>,
}

impl Direction {
    /// A failure ends only this direction, because the other may still have data to deliver. For example, a server that
    /// has closed resets the connection at the client's next ping, while its last response is still on its way.
    fn poll(&mut self, context: &mut Context, from: &mut impl Stream, to: &mut impl Stream) -> Poll<()> {
        while !self.is_done {
            if ready!(self.step(context, Pin::new(from), Pin::new(to))).is_err() {
                *self = Self { discarded: Some(0), is_done: self.has_read_all, ..Self::default() };
            }
        }
        Poll::Ready(())
    }

    /// Fails if the receiver has closed the connection.
    fn step(
        &mut self,
        context: &mut Context,
        from: Pin<&mut impl Stream>,
        to: Pin<&mut impl Stream>,
    ) -> Poll<io::Result<()>> {
        if !self.unsent.is_empty() {
            let sent = ready!(to.poll_write(context, &self.unsent))?;
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            (self.unsent, self.needs_flush) = (self.unsent[sent..].into(), true);
        } else if self.needs_flush {
            ready!(to.poll_flush(context))?;
            self.needs_flush = false;
        } else if self.has_read_all {
            ready!(to.poll_shutdown(context))?;
            self.is_done = true;
        } else {
            return BUFFER.with_borrow_mut(|buffer| {
                let mut buffer = ReadBuf::new(buffer);
                // A failed read fills nothing, and so counts as the end.
                ready!(from.poll_read(context, &mut buffer)).ok();
                Poll::Ready(self.forward(context, buffer.filled(), to))
            });
        }
        Poll::Ready(Ok(()))
    }

    fn forward(&mut self, context: &mut Context, chunk: &[u8], to: Pin<&mut impl Stream>) -> io::Result<()> {
        self.has_read_all = chunk.is_empty();
        if let Some(discarded) = &mut self.discarded {
            *discarded += chunk.len();
            self.is_done = self.has_read_all || *discarded > MAX_DISCARDED;
        } else if !self.has_read_all {
            let sent = if let Poll::Ready(sent) = to.poll_write(context, chunk) { sent? } else { 0 };
            (self.unsent, self.needs_flush) = (chunk[sent..].into(), true);
        }
        Ok(())
    }
}

/// `read_ahead` holds bytes already read from the client. Either side may close at any time, so a relay never fails.
pub fn relay(client: impl Stream, read_ahead: Vec<u8>, server: impl Stream) -> impl Future<Output = ()> {
    relay_unless(|_| false, client, read_ahead, server)
}

/// Like [`relay`], but sends nothing to the server while `is_paused`. `is_paused` must wake the task after the pause.
pub async fn relay_unless(
    is_paused: impl Fn(&Context) -> bool,
    mut client: impl Stream,
    read_ahead: Vec<u8>,
    mut server: impl Stream,
) {
    let mut upstream = Direction { unsent: read_ahead, ..Default::default() };
    let mut downstream = Direction::default();
    let mut linger = None;
    let both = poll_fn(|context| {
        let upstream =
            if is_paused(context) { Poll::Pending } else { upstream.poll(context, &mut client, &mut server) };
        let downstream = downstream.poll(context, &mut server, &mut client);
        match (upstream.is_ready(), downstream.is_ready()) {
            (true, true) => Poll::Ready(()),
            (false, false) => Poll::Pending,
            _ => linger.get_or_insert_with(|| Box::pin(tokio::time::sleep(LINGER))).as_mut().poll(context),
        }
    });
    both.await;
}
