//! Keeps a pipeline's own connection open, and ends it without dropping what is on its way.

use std::pin::Pin;
use std::time::Duration;

use bytes::{Buf as _, Bytes};
use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, Sleep, sleep};

use super::link::Link;
use super::wire::{self, Frame, MAX_MESSAGE_BYTES, RawMessage};
use super::{Broker, client, unreachable};
use crate::model::{Blocker, BlockerKind, Message, Position};

pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// Whatever has missed two heartbeats is gone.
pub const SILENCE: Duration = Duration::from_secs(5);
/// A pull counts a message's subject and reply beside its headers and payload.
const DELIVERY_OVERHEAD: usize = 8 << 10;

pub struct Session {
    pub broker: Broker,
    purpose: String,
    state: State,
    /// They are numbered from 0.
    subscriptions: usize,
    pub trouble: Option<Blocker>,
    pub heard_at: Instant,
    /// The most bytes that one delivery can count for.
    pub largest_message: usize,
    watchdog: Pin<Box<Sleep>>,
}

enum State {
    Dialing(BoxFuture<'static, Result<Link, Blocker>>),
    Open(Link),
    /// Unsubscribed, and taking what was already on its way.
    Closing(Link),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// It has no subscriptions yet.
    Opened,
    /// Something came, or nothing changed.
    Continues,
    /// A heartbeat's time has passed.
    Tick,
    Ended,
}

impl Session {
    pub fn new(broker: &Broker, purpose: String) -> Self {
        let mut session = Self {
            broker: broker.clone(),
            purpose,
            state: State::Closed,
            subscriptions: 0,
            trouble: None,
            heard_at: Instant::now(),
            largest_message: broker
                .max_payload()
                .saturating_add(DELIVERY_OVERHEAD)
                .min(MAX_MESSAGE_BYTES),
            watchdog: Box::pin(sleep(HEARTBEAT)),
        };
        session.dial(Duration::ZERO);
        session
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn send(&mut self, text: impl AsRef<[u8]>) {
        if let State::Open(link) = &mut self.state {
            link.send(text);
        }
    }

    /// `target` is a subject, and perhaps a queue group after a space.
    pub fn subscribe(&mut self, target: &str) {
        self.send(format!("SUB {target} {}\r\n", self.subscriptions));
        self.subscriptions += 1;
    }

    pub fn close(&mut self) {
        self.trouble = None;
        (0..self.subscriptions).for_each(|number| self.send(format!("UNSUB {number}\r\n")));
        self.send("PING\r\n");
        if let State::Open(link) = std::mem::replace(&mut self.state, State::Closed) {
            self.state = State::Closing(link);
            self.watchdog.as_mut().reset(Instant::now() + Duration::from_secs(1));
        }
    }

    /// Waits until something arrives or changes. It may be cancelled at any point. An error from
    /// `on_message` ends the connection.
    pub async fn receive(
        &mut self,
        on_message: impl FnMut(RawMessage<'_>) -> Result<(), Blocker>,
    ) -> News {
        let result = match &mut self.state {
            State::Closed => std::future::pending().await,
            State::Dialing(dialing) => dialing.await.map(|link| self.opened(link)),
            State::Open(link) | State::Closing(link) => tokio::select! {
                biased;
                result = link.exchange() => match result {
                    Ok(()) => self.read_frames(on_message),
                    Err(error) => Err(self.unreachable(&error.to_string())),
                },
                () = &mut self.watchdog => {
                    self.watchdog.as_mut().reset(Instant::now() + HEARTBEAT);
                    if self.is_open() { Ok(News::Tick) } else { Err(self.unreachable("it did not answer")) }
                }
            },
        };
        result.unwrap_or_else(|trouble| self.redial(trouble))
    }

    /// Ends a connection on which nothing has come for too long.
    pub fn expect_traffic(&mut self) -> News {
        match self.heard_at.elapsed() >= SILENCE {
            true => self.redial(self.unreachable("it has gone silent")),
            false => News::Continues,
        }
    }

    fn unreachable(&self, why: &str) -> Blocker {
        unreachable(&self.broker.0.settings, why)
    }

    fn dial(&mut self, delay: Duration) {
        let (broker, purpose) = (self.broker.clone(), self.purpose.clone());
        self.state = State::Dialing(
            sleep(delay).then(async move |()| Link::dial(&broker, &purpose).await).boxed(),
        );
    }

    fn redial(&mut self, trouble: Blocker) -> News {
        if matches!(self.state, State::Closing(_)) {
            self.state = State::Closed;
        } else {
            let is_first = self.trouble.replace(trouble).is_none();
            self.dial(Duration::from_millis(if is_first { 20 } else { fastrand::u64(250..1_000) }));
        }
        News::Ended
    }

    fn opened(&mut self, link: Link) -> News {
        self.largest_message = link
            .max_payload
            .saturating_add(DELIVERY_OVERHEAD)
            .clamp(self.largest_message, MAX_MESSAGE_BYTES);
        // Other troubles are over only once a subscription has worked.
        self.trouble.take_if(|trouble| trouble.kind == BlockerKind::Broker);
        (self.state, self.subscriptions, self.heard_at) = (State::Open(link), 0, Instant::now());
        News::Opened
    }

    fn read_frames(
        &mut self,
        mut on_message: impl FnMut(RawMessage<'_>) -> Result<(), Blocker>,
    ) -> Result<News, Blocker> {
        let (is_closing, settings) = (!self.is_open(), &self.broker.0.settings);
        let (State::Open(link) | State::Closing(link)) = &mut self.state else {
            return Ok(News::Continues);
        };
        self.heard_at = Instant::now();
        while let Some((frame, length)) = wire::parse(&link.received)
            .map_err(|garbled| unreachable(settings, &garbled.to_string()))?
        {
            match frame {
                Frame::Message(message) => on_message(message)?,
                Frame::Ping => link.send("PONG\r\n"),
                Frame::Pong if is_closing => return Err(unreachable(settings, "it was closed")),
                Frame::Error(text) => {
                    let text = String::from_utf8_lossy(text);
                    let denial =
                        client::denial(text.trim_matches('\'')).map(|(_, blocker)| blocker);
                    return Err(
                        denial.unwrap_or_else(|| unreachable(settings, &format!("it said {text}")))
                    );
                }
                _ => {}
            }
            link.received.advance(length);
        }
        Ok(News::Continues)
    }
}

impl RawMessage<'_> {
    /// Copies, so that a small message that is held for long does not pin the read buffer.
    pub fn decode(&self, position: Option<Position>, attempt: u32) -> Message {
        Message::decode(
            position,
            attempt,
            self.subject,
            Bytes::copy_from_slice(self.header_block),
            Bytes::copy_from_slice(self.payload),
        )
    }
}
