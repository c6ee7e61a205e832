//! A connection that dials again whenever it is lost. It has no task: its owner polls it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Buf as _;
use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep};

use super::complaint::Complaint;
use super::dial::{Dialed, Dialer};
use super::failure::{ConnectError, Failure};
use super::send_buffer::SendBuffer;
use super::socket::Socket;
use super::wire::{self, Frame, RawMessage};
use crate::broker::{Broker, mapping};
use crate::model::{Blocker, BlockerKind};

const PING_AFTER: Duration = Duration::from_secs(2);
const PONG_WITHIN: Duration = Duration::from_secs(3);
/// A socket that ends sooner counts as a failed dial, so that a lasting fault is no busy loop.
const STABLE_AFTER: Duration = Duration::from_secs(1);
const MAX_REDIAL_DELAY: Duration = Duration::from_secs(1);
/// A server that leaves more than this unread is taken for lost.
pub const MAX_UNSENT_BYTES: usize = 512 << 20;

#[derive(Debug)]
pub enum Event<'a> {
    /// It has no subscriptions yet.
    Opened {
        max_payload: usize,
    },
    Message(RawMessage<'a>),
    /// The server has read everything up to the oldest unanswered [`Connection::flush`].
    Flushed,
    /// The account may not use this subject. The connection stays open. The subject is empty for a
    /// subscription past the limit, since the server does not say which it was.
    Denied {
        subject: String,
        blocker: Blocker,
    },
    /// The socket broke, or a dial failed. Subscriptions, flushes and unsent bytes are gone.
    Lost(Blocker),
}

pub struct Connection {
    dialer: Arc<Dialer>,
    purpose: String,
    state: State,
    /// Since the last stable socket.
    failures: u32,
}

enum State {
    Dialing(BoxFuture<'static, Result<Dialed, ConnectError>>),
    Open(Box<Open>),
}

struct Open {
    socket: Socket,
    max_payload: usize,
    address: SocketAddr,
    is_encrypted: bool,
    /// Those that await their PONG, oldest first.
    pings: VecDeque<Ping>,
    opened_at: Instant,
    heard_at: Instant,
    /// A PING has gone out since anything was heard.
    is_in_doubt: bool,
    watchdog: Pin<Box<Sleep>>,
}

#[derive(PartialEq)]
enum Ping {
    Flush,
    Liveness,
}

impl Connection {
    /// `purpose` names it in the server's list of clients.
    pub fn new(broker: &Broker, purpose: String) -> Self {
        Self::start(broker.0.dialer.clone(), purpose, None)
    }

    /// Begins with `first`, if there is one, in place of a dial.
    pub(super) fn start(dialer: Arc<Dialer>, purpose: String, first: Option<Dialed>) -> Self {
        let state = match first {
            Some(dialed) => State::Dialing(std::future::ready(Ok(dialed)).boxed()),
            None => State::dial(dialer.clone(), purpose.clone(), Duration::ZERO),
        };
        Self { dialer, purpose, state, failures: 0 }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    pub fn unsent_bytes(&self) -> usize {
        match &self.state {
            State::Open(open) => open.socket.unsent.remaining(),
            State::Dialing(_) => 0,
        }
    }

    /// The server may change it while the connection is open.
    pub(super) fn max_payload(&self) -> Option<usize> {
        match &self.state {
            State::Open(open) => Some(open.max_payload),
            State::Dialing(_) => None,
        }
    }

    /// `reply` may be empty. Like all that is sent, it is dropped unless the connection is open.
    pub fn publish(&mut self, subject: &[u8], reply: &[u8], payload: &[u8]) {
        if let State::Open(open) = &mut self.state {
            open.socket.unsent.publish(subject, reply, payload);
        }
    }

    pub fn subscribe(&mut self, sid: usize, subject: &str, queue_group: Option<&str>) {
        if let State::Open(open) = &mut self.state {
            open.socket.unsent.subscribe(sid, subject, queue_group);
        }
    }

    pub fn unsubscribe(&mut self, sid: usize) {
        if let State::Open(open) = &mut self.state {
            open.socket.unsent.unsubscribe(sid);
        }
    }

    /// Asks for one [`Event::Flushed`].
    pub fn flush(&mut self) {
        if let State::Open(open) = &mut self.state {
            open.ping(Ping::Flush);
        }
    }

    /// `encoded` holds this many PINGs, and each gives an [`Event::Flushed`].
    pub(super) fn append(&mut self, encoded: &mut SendBuffer, flushes: usize) {
        if let State::Open(open) = &mut self.state {
            open.pings.extend((0..flushes).map(|_| Ping::Flush));
            open.socket.unsent.append(encoded);
        }
    }

    /// Writes what the socket takes without waiting. The rest, and any failure, is left to
    /// [`Self::receive`].
    pub fn send_now(&mut self) {
        if let State::Open(open) = &mut self.state {
            unconstrained(poll_fn(|context| open.socket.poll_write(context))).now_or_never();
        }
    }

    /// Writes what is queued, and returns once it has given at least one event. It may be
    /// cancelled at any point.
    pub async fn receive(&mut self, mut on_event: impl FnMut(Event<'_>)) {
        poll_fn(|context| self.poll_receive(context, &mut on_event)).await;
    }

    /// Does no I/O after its first event, so `on_event` may take a lock and keep it.
    pub(super) fn poll_receive(
        &mut self,
        context: &mut Context<'_>,
        on_event: &mut impl FnMut(Event<'_>),
    ) -> Poll<()> {
        let blocker = match &mut self.state {
            State::Dialing(dialing) => match ready!(dialing.poll_unpin(context)) {
                Ok(dialed) => {
                    on_event(Event::Opened { max_payload: dialed.max_payload });
                    self.state = State::Open(Open::new(dialed).into());
                    return Poll::Ready(());
                }
                Err(error) => BlockerKind::Broker.because(error.to_string()),
            },
            State::Open(open) => {
                let Err(why) = ready!(open.poll_receive(context, &self.dialer, on_event)) else {
                    return Poll::Ready(());
                };
                if open.opened_at.elapsed() >= STABLE_AFTER {
                    self.failures = 0;
                }
                BlockerKind::Broker.because(self.dialer.on_loss(open.address, why).to_string())
            }
        };
        let longest = Duration::from_millis(20) + Duration::from_millis(100) * self.failures;
        let delay = longest.min(MAX_REDIAL_DELAY).mul_f64(0.5 + fastrand::f64() / 2.0);
        self.failures = self.failures.saturating_add(1);
        self.state = State::dial(self.dialer.clone(), self.purpose.clone(), delay);
        on_event(Event::Lost(blocker));
        Poll::Ready(())
    }
}

impl State {
    fn dial(dialer: Arc<Dialer>, purpose: String, delay: Duration) -> Self {
        Self::Dialing(Box::pin(async move {
            sleep(delay).await;
            dialer.dial(&purpose).await
        }))
    }
}

impl Open {
    fn new(Dialed { socket, max_payload, address, is_encrypted }: Dialed) -> Self {
        Self {
            socket,
            max_payload,
            address,
            is_encrypted,
            pings: VecDeque::new(),
            opened_at: Instant::now(),
            heard_at: Instant::now(),
            is_in_doubt: false,
            watchdog: Box::pin(sleep(PING_AFTER)),
        }
    }

    fn ping(&mut self, ping: Ping) {
        self.socket.unsent.put([b"PING\r\n"]);
        self.pings.push_back(ping);
    }

    /// The error says why the socket is lost.
    fn poll_receive(
        &mut self,
        context: &mut Context<'_>,
        dialer: &Dialer,
        on_event: &mut impl FnMut(Event<'_>),
    ) -> Poll<Result<(), Failure>> {
        loop {
            if self.socket.unsent.remaining() > MAX_UNSENT_BYTES {
                return Poll::Ready(Err(Failure::Unreachable(
                    "it does not read what is sent".into(),
                )));
            }
            let exchanged = self.socket.poll_exchange(context);
            let has_read = exchanged?.is_ready();
            // On a slow link a PING waits behind a large write, whose progress must do instead.
            if std::mem::take(&mut self.socket.has_drained) || has_read {
                self.heard_at = Instant::now();
                if std::mem::take(&mut self.is_in_doubt) {
                    self.watchdog.as_mut().reset(self.heard_at + PING_AFTER);
                }
            }
            if self.read_frames(dialer, on_event)? {
                return Poll::Ready(Ok(()));
            }
            if !has_read {
                ready!(self.watchdog.poll_unpin(context));
                self.check_liveness()?;
            }
        }
    }

    fn check_liveness(&mut self) -> Result<(), Failure> {
        if self.is_in_doubt {
            return Err(Failure::Silent);
        }
        self.socket.shrink();
        let (now, mut next) = (Instant::now(), self.heard_at + PING_AFTER);
        if now >= next {
            self.ping(Ping::Liveness);
            self.is_in_doubt = true;
            next = now + PONG_WITHIN;
        }
        self.watchdog.as_mut().reset(next);
        Ok(())
    }

    /// Returns whether it gave an event.
    fn read_frames(
        &mut self,
        dialer: &Dialer,
        on_event: &mut impl FnMut(Event<'_>),
    ) -> Result<bool, Failure> {
        let mut has_given = false;
        while let Some((frame, length)) = wire::parse(&self.socket.received)? {
            let event = match frame {
                Frame::Message(message) => Some(Event::Message(message)),
                Frame::Pong => {
                    (self.pings.pop_front() == Some(Ping::Flush)).then_some(Event::Flushed)
                }
                Frame::Error(said) => match Complaint::read(said) {
                    Complaint::Denied { subject, blocker } => {
                        let subject = mapping::as_sent(&dialer.settings.api_prefix, subject);
                        Some(Event::Denied { subject, blocker })
                    }
                    Complaint::Fatal(failure) => return Err(failure),
                },
                Frame::Ping => {
                    self.socket.unsent.put([b"PONG\r\n"]);
                    None
                }
                Frame::Info(json) => {
                    self.max_payload =
                        dialer.on_info(json, self.is_encrypted).unwrap_or(self.max_payload);
                    None
                }
                Frame::Ok => None,
            };
            if let Some(event) = event {
                on_event(event);
                has_given = true;
            }
            self.socket.received.advance(length);
        }
        Ok(has_given)
    }
}
