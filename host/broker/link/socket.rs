//! Moves bytes both ways on one TCP or TLS stream.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf as _, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};

use super::send_buffer::SendBuffer;

const READ_BYTES: usize = 64 << 10;

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub struct Socket {
    pub transport: Box<dyn Transport>,
    pub received: BytesMut,
    pub unsent: SendBuffer,
    is_full: bool,
    /// It was full and has taken more, which shows that the other end is reading.
    pub has_drained: bool,
}

impl Socket {
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self {
            transport: Box::new(transport),
            received: BytesMut::new(),
            unsent: SendBuffer::default(),
            is_full: false,
            has_drained: false,
        }
    }

    /// Writes as much as it can, and is ready once it has read something. It reads even while it
    /// cannot write, since the server may be waiting for just that.
    pub fn poll_exchange(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let written = self.poll_write(context);
        self.received.reserve(READ_BYTES);
        // A server says why it hangs up, so what it sent comes before a failure to write.
        match (pin!(self.transport.read_buf(&mut self.received)).poll(context), written) {
            (Poll::Ready(Ok(0)), _) => Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            (Poll::Ready(read), _) => Poll::Ready(read.map(drop)),
            (Poll::Pending, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
            (Poll::Pending, _) => Poll::Pending,
        }
    }

    pub fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unsent.has_remaining() {
            // A task that has used up its turn is told to wait too, though the socket has room.
            let may_write = tokio::task::coop::has_budget_remaining();
            let written = pin!(self.transport.write_buf(&mut self.unsent)).poll(context);
            self.is_full |= written.is_pending() && may_write;
            if ready!(written)? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.has_drained |= std::mem::take(&mut self.is_full);
        }
        Pin::new(&mut self.transport).poll_flush(context)
    }

    /// Gives back the room that a large message took.
    pub fn shrink(&mut self) {
        if self.received.len() < READ_BYTES {
            self.received = BytesMut::from(&self.received[..]);
        }
    }
}

/// What went wrong, to follow a colon.
pub fn describe(error: &io::Error) -> String {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        BrokenPipe | ConnectionReset | UnexpectedEof => "the connection was lost".into(),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    #[test]
    fn reads_while_it_cannot_write() {
        let (near, mut far) = tokio::io::duplex(16);
        let mut socket = Socket::new(near);
        let mut context = Context::from_waker(std::task::Waker::noop());
        socket.unsent.put([&[0; 100]]);
        far.write_all(b"PING\r\n").now_or_never().unwrap().unwrap();
        assert!(socket.poll_exchange(&mut context).is_ready());
        assert_eq!((&socket.received[..], socket.unsent.remaining()), (&b"PING\r\n"[..], 84));
        assert!(!socket.has_drained);

        far.read_exact(&mut [0; 16]).now_or_never().unwrap().unwrap();
        assert!(socket.poll_exchange(&mut context).is_pending());
        assert!(socket.has_drained);
    }
}
