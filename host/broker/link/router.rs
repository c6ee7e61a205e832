//! The state of a shared connection: what its users have queued, and who awaits what. No I/O.

use std::collections::BTreeMap;
use std::task::Waker;

use bytes::{Buf as _, Bytes};
use tokio::sync::broadcast;

use super::connection::{Connection, Event, MAX_UNSENT_BYTES};
use super::core_writes::CoreWrites;
use super::mentions::Mentions;
use super::request::{Unanswered, Waiter};
use super::send_buffer::SendBuffer;
use super::subscription::{Received, Subscriber};
use super::wire::{self, Decimal, RawMessage};
use super::writer::Mailbox;
use crate::model::{Answer, Blocker, BlockerKind, Route, Write, WriterEvent, subject};

/// Refusing here leaves room for one more message of any size before the connection gives up.
const MAX_QUEUED_BYTES: usize = MAX_UNSENT_BYTES / 2;
/// Stands for a writer's number in the [`Token`] of a request.
pub const REQUESTS: usize = 0;
/// Set in the id of a handler's request to a service and of a webhook's write, and in no other request's.
pub const OF_A_HANDLER: u64 = 1 << 63;

#[derive(Clone, Debug)]
pub enum Notice {
    /// A shared connection broke; whatever was in flight on it may be lost.
    Disconnected(Blocker),
    Connected,
    /// The account may not use this subject.
    Denied {
        subject: String,
        blocker: Blocker,
    },
}

/// Says whom an answer is for. It is the last two tokens of a reply subject.
#[derive(Clone, Copy)]
pub struct Token {
    pub writer: usize,
    pub id: u64,
}

/// Where the answers to requests, to writers, or to handlers arrive. They are apart because a service
/// or a subscriber of an output learns its reply subject, and could otherwise answer for JetStream.
struct Inbox {
    /// Ends with a dot.
    prefix: String,
    is_subscribed: bool,
}

impl Inbox {
    /// The index of each, which is also the number of its subscription.
    const OF_REQUESTS: usize = 0;
    const OF_WRITERS: usize = 1;
    const OF_HANDLERS: usize = 2;

    fn filter(&self) -> String {
        format!("{}*.*", self.prefix)
    }
}

impl Token {
    fn inbox(self) -> usize {
        match self.writer {
            REQUESTS if self.id & OF_A_HANDLER != 0 => Inbox::OF_HANDLERS,
            REQUESTS => Inbox::OF_REQUESTS,
            _ => Inbox::OF_WRITERS,
        }
    }
}

pub struct Router {
    /// Why nothing can be sent. Until the first dial ends there is none, and sends wait for it.
    pub trouble: Option<Blocker>,
    /// The server has refused a subscription on this socket for being one too many.
    pub is_oversubscribed: bool,
    /// The connection has closed for good, and its writers move to another.
    pub is_retired: bool,
    pub max_payload: usize,
    pub requests: BTreeMap<u64, Waiter>,
    pub writers: BTreeMap<usize, Mailbox>,
    pub subscribers: BTreeMap<usize, Subscriber>,
    last_number: usize,
    inboxes: [Inbox; 3],
    queued: SendBuffer,
    /// What the connection has taken and not yet written.
    pub unsent_bytes: usize,
    core_writes: CoreWrites,
    mentions: Mentions,
    task: Option<Waker>,
    notices: broadcast::Sender<Notice>,
}

impl Router {
    pub fn new(
        inboxes: [String; 3],
        max_payload: usize,
        notices: broadcast::Sender<Notice>,
    ) -> Self {
        Self {
            trouble: None,
            is_oversubscribed: false,
            is_retired: false,
            max_payload,
            requests: BTreeMap::new(),
            writers: BTreeMap::new(),
            subscribers: BTreeMap::new(),
            last_number: Inbox::OF_HANDLERS,
            inboxes: inboxes.map(|inbox| Inbox { prefix: inbox + ".", is_subscribed: false }),
            queued: SendBuffer::default(),
            unsent_bytes: 0,
            core_writes: CoreWrites::default(),
            mentions: Mentions::default(),
            task: None,
            notices,
        }
    }

    /// For a request, a writer or a subscription. Never an inbox's, and never used again.
    pub fn next_number(&mut self) -> usize {
        self.last_number += 1;
        self.last_number
    }

    /// Queues a write, whose answer goes to `token`.
    pub fn write(&mut self, write: &Write, token: Token) -> Result<(), Unanswered> {
        self.admit(&write.subject, write.size())?;
        if write.route == Route::Core {
            self.core_writes.queue(write, token, &mut self.queued);
            return Ok(());
        }
        self.subscribe_inbox(token.inbox());
        let (writer, id) = (Decimal::of(token.writer as u64), Decimal::of(token.id));
        self.queued
            .write(write, &[self.inboxes[token.inbox()].prefix.as_bytes(), &writer, b".", &id]);
        Ok(())
    }

    pub fn publish(&mut self, subject: &str, reply: &str, body: &[u8]) -> Result<(), Unanswered> {
        self.admit(subject, body.len())?;
        self.queued.publish(subject.as_bytes(), reply.as_bytes(), body);
        Ok(())
    }

    pub fn subscribe(&mut self, subscriber: Subscriber) -> usize {
        let sid = self.next_number();
        if self.trouble.is_none() {
            self.subscribe_inbox(Inbox::OF_REQUESTS);
            subscriber.encode(sid, &mut self.queued);
            self.wake_task();
        }
        self.subscribers.insert(sid, subscriber);
        sid
    }

    pub fn unsubscribe(&mut self, sid: usize) {
        self.subscribers.remove(&sid);
        if self.trouble.is_none() {
            self.queued.unsubscribe(sid);
            self.wake_task();
        }
    }

    /// Refuses what cannot be sent now, and what would make the server hang up on everyone.
    fn admit(&mut self, subject: &str, size: usize) -> Result<(), Unanswered> {
        if let Some(trouble) = &self.trouble {
            return Err(Unanswered::Because(trouble.clone()));
        }
        if !(1..=subject::MAX_BYTES).contains(&subject.len())
            || subject.bytes().any(|byte| byte <= b' ')
        {
            return Err(Unanswered::Unfit(
                "its subject is empty or too long, or holds a space or a control character".into(),
            ));
        }
        if size > self.max_payload {
            return Err(Unanswered::Unfit(format!(
                "it takes {size} bytes with its headers, and the broker's max_payload is {}",
                self.max_payload
            )));
        }
        if self.unsent_bytes + self.queued.remaining() > MAX_QUEUED_BYTES {
            return Err(Unanswered::Because(BlockerKind::Broker.because(
                "the broker cannot keep up with this host's writes: it is overloaded, or the \
                 network is slow",
            )));
        }
        self.wake_task();
        Ok(())
    }

    fn wake_task(&mut self) {
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    /// It goes ahead of any other subscription, so that a limit on their number never falls on it.
    fn subscribe_inbox(&mut self, index: usize) {
        let inbox = &mut self.inboxes[index];
        if !std::mem::replace(&mut inbox.is_subscribed, true) {
            self.queued.subscribe(index, &inbox.filter(), None);
        }
    }

    /// Gives the connection what is queued. `task` is woken when there is more.
    pub fn hand_over(&mut self, connection: &mut Connection, task: &Waker) {
        self.task = Some(task.clone());
        let Some(max_payload) = connection.max_payload() else { return };
        let flushes = self.core_writes.finish(&mut self.queued);
        connection.append(&mut self.queued, flushes);
        self.max_payload = max_payload;
        self.unsent_bytes = connection.unsent_bytes();
    }

    pub fn on_event(&mut self, event: Event<'_>) {
        match event {
            Event::Message(reply) if reply.subscription < self.inboxes.len() => {
                self.on_reply(&reply)
            }
            Event::Message(message) => {
                if let Some(subscriber) = self.subscribers.get_mut(&message.subscription) {
                    subscriber.deliver(&message);
                }
            }
            Event::Flushed => {
                for (token, refusal) in self.core_writes.on_flushed() {
                    match refusal {
                        None => self.answer(token, || Ok(Bytes::new()), || Answer::Done(0)),
                        Some(why) => self.answer(
                            token,
                            || Err(Unanswered::Because(why.clone())),
                            || Answer::Unsent(why.clone()),
                        ),
                    }
                }
            }
            Event::Opened { max_payload } => self.on_opened(max_payload),
            Event::Denied { subject, blocker } => self.on_denied(subject, blocker),
            Event::Lost(blocker) => self.on_lost(blocker),
        }
    }

    fn on_reply(&mut self, reply: &RawMessage<'_>) {
        let Some(token) = self.token_of(reply) else { return };
        if reply.is_no_responders() {
            self.answer(token, || Err(Unanswered::NoResponders), || Answer::NoStream);
        } else if token.writer == REQUESTS
            && let Some(Waiter { gatherer: Some(gatherer), .. }) = self.requests.get(&token.id)
        {
            gatherer.try_send(Received::copy(reply)).ok();
        } else {
            let body = reply.payload;
            self.answer(token, || Ok(Bytes::copy_from_slice(body)), || Answer::read(body));
        }
    }

    fn token_of(&self, reply: &RawMessage<'_>) -> Option<Token> {
        let prefix = self.inboxes.get(reply.subscription)?.prefix.as_bytes();
        let mut numbers = reply.subject.strip_prefix(prefix)?.splitn(2, |b| *b == b'.');
        let token =
            Token { writer: wire::number(numbers.next()?)?, id: wire::number(numbers.next()?)? };
        (token.inbox() == reply.subscription).then_some(token)
    }

    fn answer(
        &mut self,
        token: Token,
        for_request: impl FnOnce() -> Result<Bytes, Unanswered>,
        for_writer: impl FnOnce() -> Answer,
    ) {
        if token.writer == REQUESTS {
            if let Some(waiter) = self.requests.remove(&token.id) {
                waiter.reply.send(for_request()).ok();
            }
        } else if let Some(mailbox) = self.writers.get_mut(&token.writer) {
            mailbox.deliver(WriterEvent::Answer(token.id, for_writer()));
        }
    }

    fn on_opened(&mut self, max_payload: usize) {
        self.max_payload = max_payload;
        if self.trouble.take().is_some() {
            if !self.subscribers.is_empty() {
                self.subscribe_inbox(Inbox::OF_REQUESTS);
            }
            for (sid, subscriber) in &self.subscribers {
                subscriber.encode(*sid, &mut self.queued);
            }
            self.notices.send(Notice::Connected).ok();
        }
        self.tell_writers(|| WriterEvent::Opened);
    }

    fn on_denied(&mut self, subject: String, blocker: Blocker) {
        // A handler's request accounts for one denial, which then puts no output in doubt.
        if !self.core_writes.has_sent(&subject)
            && let Some((_, waiter)) =
                self.requests.extract_if(OF_A_HANDLER.., |_, it| it.subject == subject).next()
        {
            waiter.reply.send(Err(Unanswered::Because(blocker))).ok();
            return;
        }
        self.is_oversubscribed |= subject.is_empty();
        let denied = self.inboxes.each_mut().map(|inbox| {
            let is_denied = subject == inbox.filter();
            // The next write asks again, since the permission may be granted by then.
            inbox.is_subscribed &= !is_denied;
            is_denied
        });
        let waiting = self.requests.len();
        let is_unheard = |id| denied[Token { writer: REQUESTS, id }.inbox()];
        self.fail_requests(|id, it| is_unheard(id) || it.subject == subject, &blocker);
        // A pipeline shows what its own writes are denied, with its secrets masked.
        let may_be_a_writers =
            !(self.writers.is_empty() || subject.is_empty() || denied[Inbox::OF_WRITERS]);
        if self.requests.len() == waiting && !may_be_a_writers {
            self.mentions.warn(&blocker.detail);
        }
        if !subject.is_empty() && !denied.contains(&true) {
            self.core_writes.on_denied(&subject, &blocker);
        }
        self.tell_writers(|| WriterEvent::Denied {
            subject: subject.clone(),
            blocker: blocker.clone(),
        });
        self.notices.send(Notice::Denied { subject, blocker }).ok();
    }

    fn on_lost(&mut self, blocker: Blocker) {
        if self.trouble.replace(blocker.clone()).is_some() {
            return;
        }
        self.queued = SendBuffer::default();
        self.unsent_bytes = 0;
        self.is_oversubscribed = false;
        self.inboxes.iter_mut().for_each(|inbox| inbox.is_subscribed = false);
        self.core_writes.forget();
        self.fail_requests(|_, _| true, &blocker);
        self.tell_writers(|| WriterEvent::Lost(blocker.clone()));
        self.notices.send(Notice::Disconnected(blocker)).ok();
    }

    pub fn retire(&mut self) {
        let blocker = BlockerKind::Broker.because("the writes move to another connection");
        self.is_retired = true;
        self.trouble = Some(blocker.clone());
        self.tell_writers(|| WriterEvent::Lost(blocker.clone()));
    }

    fn fail_requests(&mut self, matches: impl Fn(u64, &Waiter) -> bool, blocker: &Blocker) {
        for (_, waiter) in self.requests.extract_if(.., |id, waiter| matches(*id, waiter)) {
            waiter.reply.send(Err(Unanswered::Because(blocker.clone()))).ok();
        }
    }

    fn tell_writers(&mut self, event: impl Fn() -> WriterEvent) {
        self.writers.values_mut().for_each(|mailbox| mailbox.deliver(event()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handlers_denied_requests_leave_a_core_write_alone() {
        let mut router =
            Router::new(["a", "b", "c"].map(Into::into), 1 << 20, broadcast::Sender::new(1));
        let requests = [
            (1, "live", Route::Core),
            (u64::MAX, "ask", Route::Stored),
            (OF_A_HANDLER, "ask", Route::Stored),
        ];
        let replies = requests.map(|(id, subject, route)| {
            let write = Write::new(subject.into(), Vec::new(), Bytes::new(), route);
            router.write(&write, Token { writer: REQUESTS, id }).unwrap();
            let (reply, receiver) = tokio::sync::oneshot::channel();
            router.requests.insert(id, Waiter { subject: write.subject, reply, gatherer: None });
            receiver
        });
        router.core_writes.finish(&mut router.queued);
        for _ in 0..2 {
            let blocker = BlockerKind::Denied.because("no");
            router.on_event(Event::Denied { subject: "ask".into(), blocker });
        }
        router.on_event(Event::Flushed);
        assert_eq!(
            replies.map(|mut reply| reply.try_recv().unwrap().is_ok()),
            [true, false, false]
        );
    }

    #[test]
    fn the_queue_is_bounded_and_ends_with_the_socket() {
        let mut router =
            Router::new(["a", "b", "c"].map(Into::into), 1 << 20, broadcast::Sender::new(1));
        let write = Write::new("out".into(), Vec::new(), vec![0; 1 << 20].into(), Route::Core);
        let token = Token { writer: REQUESTS, id: 1 };
        let accepted = (0..1_000).filter(|_| router.write(&write, token).is_ok()).count();
        assert_eq!(accepted, MAX_QUEUED_BYTES >> 20);

        router.on_event(Event::Lost(BlockerKind::Broker.because("gone")));
        assert!(router.write(&write, token).is_err());
        router.on_event(Event::Opened { max_payload: 1 << 20 });
        let flushes = router.core_writes.finish(&mut router.queued);
        assert_eq!((router.queued.remaining(), flushes), (0, 0));
    }
}
