//! Sends a pipeline's writes without waiting, and gathers the answers in bulk.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::request::Unanswered;
use super::router::Token;
use super::shared::SharedConnection;
use crate::model::{Answer, Blocker, Write, WriteId, WriterEvent};

/// Far more than a pipeline has in flight, but any number of subscribers may answer one write.
const MAX_UNREAD_EVENTS: usize = 1 << 20;

/// The router's end of a writer.
#[derive(Default)]
pub struct Mailbox {
    events: Vec<WriterEvent>,
    /// A loss among the events.
    unread_loss: Option<Blocker>,
    reader: Option<Waker>,
}

impl Mailbox {
    pub fn deliver(&mut self, event: WriterEvent) {
        match &event {
            WriterEvent::Lost(blocker) => self.unread_loss = Some(blocker.clone()),
            WriterEvent::Opened => {}
            _ if self.events.len() >= MAX_UNREAD_EVENTS => return,
            _ => {}
        }
        self.events.push(event);
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

/// Stays on one connection until a loss, so its writes reach the server in the order in which they were sent.
pub struct Writer {
    connection: Arc<SharedConnection>,
    /// Takes over if the connection retires.
    fallback: Arc<SharedConnection>,
    number: usize,
}

impl Writer {
    pub(super) fn new(connection: Arc<SharedConnection>, fallback: Arc<SharedConnection>) -> Self {
        let mut router = connection.router();
        let (number, mut mailbox) = (router.next_number(), Mailbox::default());
        if let Some(trouble) = router.trouble.clone() {
            mailbox.deliver(WriterEvent::Lost(trouble));
        }
        router.writers.insert(number, mailbox);
        drop(router);
        Self { connection, fallback, number }
    }

    pub fn send(&mut self, writes: &[(WriteId, Arc<Write>)]) {
        if writes.is_empty() {
            return;
        }
        let mut router = self.connection.router();
        // On a new socket these would overtake lost writes that the caller has yet to send again.
        let loss = router.writers.get(&self.number).and_then(|mailbox| mailbox.unread_loss.clone());
        for (id, write) in writes {
            let queued = match &loss {
                None => router.write(write, Token { writer: self.number, id: *id }),
                Some(blocker) => Err(Unanswered::Because(blocker.clone())),
            };
            if let Err(why) = queued
                && let Some(mailbox) = router.writers.get_mut(&self.number)
            {
                mailbox.deliver(WriterEvent::Answer(*id, Answer::unanswered(why, &write.subject)));
            }
        }
    }

    /// Waits for one event and takes all that have come. It may be cancelled at any point.
    pub async fn receive(&mut self, events: &mut Vec<WriterEvent>) {
        let is_retired = poll_fn(|context| {
            let mut router = self.connection.router();
            let mailbox = router.writers.entry(self.number).or_default();
            if mailbox.events.is_empty() {
                mailbox.reader = Some(context.waker().clone());
                return Poll::Pending;
            }
            mailbox.unread_loss = None;
            events.append(&mut mailbox.events);
            Poll::Ready(router.is_retired)
        })
        .await;
        if is_retired {
            *self = Self::new(self.fallback.clone(), self.fallback.clone());
            events.push(WriterEvent::Opened);
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.connection.router().writers.remove(&self.number);
    }
}
