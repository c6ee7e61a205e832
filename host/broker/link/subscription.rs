//! A subscription on a shared connection, which outlasts reconnects.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_util::Stream;

use super::send_buffer::SendBuffer;
use super::shared::SharedConnection;
use super::wire::RawMessage;

/// Past this, messages are dropped, as core NATS does for any slow subscriber.
const MAX_QUEUED_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub struct Received {
    pub subject: String,
    pub reply: Option<String>,
    pub header_block: Bytes,
    pub payload: Bytes,
    /// It is the server's word that a request with this reply subject reached nobody.
    pub is_no_responders: bool,
}

impl Received {
    pub(super) fn copy(message: &RawMessage<'_>) -> Self {
        let reply = str::from_utf8(message.reply).ok().filter(|reply| !reply.is_empty());
        Self {
            subject: String::from_utf8_lossy(message.subject).into_owned(),
            reply: reply.map(str::to_owned),
            header_block: Bytes::copy_from_slice(message.header_block),
            payload: Bytes::copy_from_slice(message.payload),
            is_no_responders: message.is_no_responders(),
        }
    }

    fn weight(&self) -> usize {
        let subjects = self.subject.len() + self.reply.as_ref().map_or(0, String::len);
        size_of::<Self>() + subjects + self.header_block.len() + self.payload.len()
    }
}

/// The router's end of a subscription.
#[derive(Default)]
pub struct Subscriber {
    subject: String,
    queue_group: Option<String>,
    queue: VecDeque<Received>,
    queued_bytes: usize,
    /// Messages were dropped since the queue was last empty.
    has_overflowed: bool,
    reader: Option<Waker>,
}

impl Subscriber {
    pub fn encode(&self, sid: usize, buffer: &mut SendBuffer) {
        buffer.subscribe(sid, &self.subject, self.queue_group.as_deref());
    }

    pub fn deliver(&mut self, message: &RawMessage<'_>) {
        if self.queued_bytes >= MAX_QUEUED_BYTES {
            if !std::mem::replace(&mut self.has_overflowed, true) {
                tracing::warn!(
                    "dropping messages on `{}`, which arrive faster than this host can read them",
                    self.subject
                );
            }
            return;
        }
        let received = Received::copy(message);
        self.queued_bytes += received.weight();
        self.queue.push_back(received);
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    fn poll_next(&mut self, context: &Context<'_>) -> Poll<Option<Received>> {
        let Some(received) = self.queue.pop_front() else {
            self.queue.shrink_to(16);
            self.has_overflowed = false;
            self.reader = Some(context.waker().clone());
            return Poll::Pending;
        };
        self.queued_bytes -= received.weight();
        Poll::Ready(Some(received))
    }
}

/// Misses what is published while its connection is down. Dropping it unsubscribes.
pub struct Subscription {
    connection: Arc<SharedConnection>,
    sid: usize,
}

impl SharedConnection {
    pub fn subscribe(self: &Arc<Self>, subject: &str, queue_group: Option<&str>) -> Subscription {
        let subscriber = Subscriber {
            subject: subject.into(),
            queue_group: queue_group.map(str::to_owned),
            ..Subscriber::default()
        };
        Subscription { connection: self.clone(), sid: self.router().subscribe(subscriber) }
    }
}

impl Stream for Subscription {
    type Item = Received;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Received>> {
        let mut router = self.connection.router();
        router.subscribers.get_mut(&self.sid).map_or(Poll::Ready(None), |s| s.poll_next(context))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.connection.router().unsubscribe(self.sid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reader_loses_what_is_past_the_bound() {
        let (mut subscriber, payload) = (Subscriber::default(), &vec![0; 1 << 20]);
        let message =
            RawMessage { subject: b"a", subscription: 1, reply: b"", header_block: b"", payload };
        let context = Context::from_waker(Waker::noop());
        for _ in 0..2 {
            (0..50).for_each(|_| subscriber.deliver(&message));
            let kept = (0..).take_while(|_| subscriber.poll_next(&context).is_ready()).count();
            assert_eq!(kept, MAX_QUEUED_BYTES >> 20);
        }
    }
}
