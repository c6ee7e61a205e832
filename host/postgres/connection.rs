//! One connection. Statements queue up, and go out together in one write.
//!
//! A wait may be dropped at any point, and the next one goes on from there. No statement is ever
//! named, so nothing ties a connection to one server behind PgBouncer.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::BytesMut;
use postgres_protocol::message::backend::{Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};

use super::dial::Canceller;
use super::values;
use crate::model::SqlValue;

const RESET: &str = "DISCARD ALL";
const READ_BYTES: usize = 8 << 10;
/// An idle connection keeps no larger buffer.
const KEPT_BYTES: usize = 64 << 10;

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub struct Connection {
    transport: Box<dyn Transport>,
    received: BytesMut,
    pub unsent: BytesMut,
    has_grown: bool,
    /// The exchanges that the server has yet to end with `ReadyForQuery`.
    pub awaited: usize,
    /// The statements that are queued since the last exchange was.
    queued: usize,
    pub is_in_transaction: bool,
    pub is_utf8: bool,
    /// It must not be used again.
    pub is_spoilt: bool,
    pub is_encrypted: bool,
    /// No pooler stands before the server.
    pub is_direct: bool,
    pub canceller: Option<Arc<Canceller>>,
    /// The settings that each transaction begins with.
    pub safeguards: Arc<[String]>,
}

impl Connection {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            transport,
            received: BytesMut::new(),
            unsent: BytesMut::new(),
            has_grown: false,
            // The login ends like an exchange.
            awaited: 1,
            queued: 0,
            is_in_transaction: false,
            is_utf8: true,
            is_spoilt: false,
            is_encrypted: false,
            is_direct: false,
            canceller: None,
            safeguards: Arc::default(),
        }
    }

    /// Leaves a closed connection in its place.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(Box::new(tokio::io::empty())))
    }

    /// Queues a statement whose rows nobody reads.
    pub fn command(&mut self, statement: &str) {
        self.queue(statement, &[], None);
    }

    /// With `most_rows`, the answer describes its rows and stops after that many. 0 is no limit.
    pub fn queue(&mut self, statement: &str, parameters: &[SqlValue], most_rows: Option<i32>) {
        let to = &mut self.unsent;
        let (types, formats) =
            (parameters.iter().map(values::type_of), parameters.iter().map(values::format_of));
        let encode = |value, to: &mut BytesMut| Ok(values::encode(value, to));
        let is_written = frontend::parse("", statement, types, to).is_ok()
            && frontend::bind("", "", formats, parameters, encode, None, to).is_ok()
            && (most_rows.is_none() || frontend::describe(b'P', "", to).is_ok())
            && frontend::execute("", most_rows.unwrap_or(0), to).is_ok();
        self.queued += 1;
        self.has_grown |= self.unsent.len() > KEPT_BYTES;
        if !is_written {
            // Half a message must never be sent.
            self.take();
        }
    }

    /// Ends an exchange, and returns how many statements it has. The first that fails skips the rest.
    pub fn sync(&mut self) -> usize {
        frontend::sync(&mut self.unsent);
        self.awaited += 1;
        std::mem::take(&mut self.queued)
    }

    /// Ends the exchange that ends a transaction, and undoes all that outlives that. Returns how many
    /// statements come before the reset.
    pub fn sync_and_reset(&mut self) -> usize {
        let before = self.queued;
        if self.is_direct {
            self.command(RESET);
            self.sync();
        } else {
            // In the same write, or PgBouncer would first give the server to another client. In an
            // exchange of its own, or a refused commit would skip it.
            self.sync();
            self.reset();
        }
        before
    }

    pub fn reset(&mut self) {
        self.is_spoilt |= frontend::query(RESET, &mut self.unsent).is_err();
        self.awaited += 1;
    }

    /// The length of the next message, before the rest of it is read.
    pub async fn peek(&mut self) -> io::Result<usize> {
        loop {
            if let Some(header) = Header::parse(&self.received)? {
                let length = usize::try_from(header.len()).unwrap_or(usize::MAX);
                self.has_grown |= length > KEPT_BYTES;
                return Ok(length);
            }
            poll_fn(|context| self.poll_exchange(context)).await?;
        }
    }

    /// Takes a message of any length, so it follows [`Self::peek`].
    pub async fn next(&mut self) -> io::Result<Message> {
        let message = loop {
            match Message::parse(&mut self.received)? {
                Some(message) => break message,
                None => poll_fn(|context| self.poll_exchange(context)).await?,
            }
        };
        match &message {
            Message::ReadyForQuery(ready) => {
                self.awaited = self.awaited.saturating_sub(1);
                self.is_in_transaction = ready.status() != b'I';
            }
            Message::ParameterStatus(status) if status.name()? == "client_encoding" => {
                self.is_utf8 = status.value()? == "UTF8";
            }
            _ => {}
        }
        Ok(message)
    }

    /// Is ready once it has read something. It reads even while it cannot write, since the server
    /// may be waiting for just that.
    fn poll_exchange(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let written = self.poll_write(context);
        self.received.reserve(READ_BYTES);
        match (pin!(self.transport.read_buf(&mut self.received)).poll(context), written) {
            (Poll::Ready(Ok(0)), _) => {
                Poll::Ready(Err(io::Error::other("it closed the connection")))
            }
            (Poll::Ready(read), _) => Poll::Ready(read.map(drop)),
            (Poll::Pending, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
            (Poll::Pending, _) => Poll::Pending,
        }
    }

    fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            if ready!(pin!(self.transport.write_buf(&mut self.unsent)).poll(context))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        Pin::new(&mut self.transport).poll_flush(context)
    }

    /// Whether nothing of a transaction is left on it.
    pub fn is_clean(&self) -> bool {
        !self.is_spoilt && self.awaited == 0 && !self.is_in_transaction && self.unsent.is_empty()
    }

    /// Whether another call can have it. A server speaks to an idle connection only as it hangs up.
    pub fn is_reusable(&mut self) -> bool {
        if !self.is_clean() || !self.received.is_empty() {
            return false;
        }
        if std::mem::take(&mut self.has_grown) {
            (self.received, self.unsent) = Default::default();
        }
        self.poll_exchange(&mut Context::from_waker(Waker::noop())).is_pending()
    }
}

impl Drop for Connection {
    /// Spares the server's log a line about an unexpected end.
    fn drop(&mut self) {
        if self.awaited == 0 && self.unsent.is_empty() {
            frontend::terminate(&mut self.unsent);
            _ = self.poll_write(&mut Context::from_waker(Waker::noop()));
        }
    }
}
