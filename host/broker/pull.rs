//! Pulls from one consumer, and knows exactly what its open pulls may still bring.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf as _, Bytes};
use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, Sleep, sleep};

use super::link::Link;
use super::resources::{duration, limit};
use super::wire::{self, Frame, RawMessage};
use super::{Broker, ConsumerInfo, client, unreachable};
use crate::model::{Amount, Blocker, BlockerKind, Delivery, Message, Position, Receipt, Ticket};

const EXPIRES: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_secs(2);
/// A pull that has missed two heartbeats is gone.
const SILENCE: Duration = Duration::from_secs(5);
/// A pull counts a message's subject and reply beside its headers and payload.
const DELIVERY_OVERHEAD: usize = 8 << 10;

#[derive(Debug, Default)]
pub struct Pulled {
    pub deliveries: Vec<Delivery>,
    pub consumer_was_deleted: bool,
    /// Nobody serves the consumer: it is gone, or between leaders.
    pub consumer_is_silent: bool,
}

pub struct Puller {
    broker: Broker,
    stream: Arc<str>,
    consumer: String,
    state: State,
    /// A subscription and at most one pull each: a delivery names its subscription, not its pull.
    lanes: [Option<OpenPull>; 2],
    inbox: String,
    pulls: u64,
    caps: Caps,
    largest_message: usize,
    trouble: Option<Blocker>,
    heard_at: Instant,
    watchdog: Pin<Box<Sleep>>,
}

enum State {
    Dialing(BoxFuture<'static, Result<Link, Blocker>>),
    Open(Link),
    /// Unsubscribed, and taking what was already on its way.
    Closing(Link),
    Closed,
}

struct OpenPull {
    serial: u64,
    left: Amount,
    has_delivered: bool,
    heard_at: Instant,
}

/// The most that the consumer lets one pull ask for.
struct Caps {
    amount: Amount,
    expires: Duration,
}

impl Broker {
    pub fn puller(&self, stream: &str, consumer: &str) -> Puller {
        let mut puller = Puller {
            broker: self.clone(),
            stream: stream.into(),
            consumer: consumer.into(),
            state: State::Closed,
            lanes: [None, None],
            inbox: String::new(),
            pulls: 0,
            caps: Caps {
                amount: Amount { messages: usize::MAX, bytes: usize::MAX },
                expires: EXPIRES,
            },
            largest_message: self.max_payload() + DELIVERY_OVERHEAD,
            trouble: None,
            heard_at: Instant::now(),
            watchdog: Box::pin(sleep(SILENCE)),
        };
        puller.dial(Duration::ZERO);
        puller
    }
}

impl Puller {
    pub fn trouble(&self) -> Option<&Blocker> {
        self.trouble.as_ref()
    }

    /// The least bytes that a pull must ask for.
    pub fn largest_message(&self) -> usize {
        self.largest_message
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn can_pull(&self) -> bool {
        matches!(self.state, State::Open(_)) && self.lanes.iter().any(Option::is_none)
    }

    /// What the open pulls may still bring.
    pub fn asked(&self) -> Amount {
        self.lanes.iter().flatten().fold(Amount::default(), |sum, pull| Amount {
            messages: sum.messages + pull.left.messages,
            bytes: sum.bytes + pull.left.bytes,
        })
    }

    pub fn follow(&mut self, consumer: &ConsumerInfo) {
        let config = &consumer.config;
        let most = |value| limit(value).unwrap_or(usize::MAX);
        self.caps = Caps {
            amount: Amount { messages: most(config.max_batch), bytes: most(config.max_bytes) },
            expires: if config.max_expires > 0 {
                EXPIRES.min(duration(config.max_expires))
            } else {
                EXPIRES
            },
        };
    }

    pub fn pull(&mut self, amount: Amount) {
        let (State::Open(link), Some(lane)) =
            (&mut self.state, self.lanes.iter().position(Option::is_none))
        else {
            return;
        };
        let Caps { amount: most, expires } = self.caps;
        let left = Amount {
            messages: amount.messages.min(most.messages),
            bytes: amount.bytes.min(most.bytes),
        };
        let request = format!(
            r#"{{"batch":{},"max_bytes":{},"expires":{},"idle_heartbeat":{}}}"#,
            left.messages,
            left.bytes,
            expires.as_nanos(),
            HEARTBEAT.min(expires / 3).as_nanos(),
        );
        self.pulls += 1;
        let subject = self.broker.api_subject(&pull_call(&self.stream, &self.consumer));
        link.send(format!(
            "PUB {subject} {}.{lane}.{} {}\r\n{request}\r\n",
            self.inbox,
            self.pulls,
            request.len()
        ));
        self.lanes[lane] = Some(OpenPull {
            serial: self.pulls,
            left,
            has_delivered: false,
            heard_at: Instant::now(),
        });
    }

    /// Ends the pulls without dropping a delivery that is on its way.
    pub fn close(&mut self) {
        self.trouble = None;
        if let State::Open(mut link) | State::Closing(mut link) =
            std::mem::replace(&mut self.state, State::Closed)
        {
            link.send("UNSUB 0\r\nUNSUB 1\r\nPING\r\n");
            self.state = State::Closing(link);
            self.watchdog.as_mut().reset(Instant::now() + Duration::from_secs(1));
        }
    }

    /// Waits until something arrives or changes. It may be cancelled at any point.
    pub async fn receive(&mut self, pulled: &mut Pulled) {
        match &mut self.state {
            State::Closed => std::future::pending().await,
            State::Dialing(dialing) => match dialing.await {
                Ok(link) => self.opened(link),
                Err(trouble) => self.redial(trouble),
            },
            State::Open(link) | State::Closing(link) => tokio::select! {
                biased;
                result = link.exchange() => match result {
                    Ok(()) => self.read_frames(pulled),
                    Err(error) => self.redial(unreachable(&self.broker.0.settings, &error.to_string())),
                },
                () = &mut self.watchdog => self.check_silence(),
            },
        }
    }

    fn dial(&mut self, delay: Duration) {
        let (broker, purpose) = (self.broker.clone(), format!("pull {}", self.consumer));
        self.state = State::Dialing(
            sleep(delay).then(async move |()| Link::dial(&broker, &purpose).await).boxed(),
        );
    }

    fn redial(&mut self, trouble: Blocker) {
        self.lanes = [None, None];
        if matches!(self.state, State::Closing(_)) {
            self.state = State::Closed;
            return;
        }
        let is_first = self.trouble.replace(trouble).is_none();
        self.dial(Duration::from_millis(if is_first { 20 } else { fastrand::u64(250..1_000) }));
    }

    fn opened(&mut self, mut link: Link) {
        // A new inbox, so that the server drops the pulls of the old connection.
        self.inbox = self.broker.0.control.nats.new_inbox();
        link.send(format!("SUB {0}.0.* 0\r\nSUB {0}.1.* 1\r\n", self.inbox));
        self.largest_message = self
            .largest_message
            .max(link.max_payload.saturating_add(DELIVERY_OVERHEAD).min(1 << 30));
        // Other troubles are over only once a pull has worked.
        self.trouble.take_if(|trouble| trouble.kind == BlockerKind::Broker);
        self.heard_at = Instant::now();
        self.state = State::Open(link);
    }

    fn check_silence(&mut self) {
        let now = Instant::now();
        self.watchdog.as_mut().reset(now + HEARTBEAT);
        let mut has_lost_pull = false;
        for lane in &mut self.lanes {
            has_lost_pull |= lane.take_if(|pull| now >= pull.heard_at + SILENCE).is_some();
        }
        if matches!(self.state, State::Closing(_))
            || has_lost_pull && now >= self.heard_at + SILENCE
        {
            self.redial(unreachable(&self.broker.0.settings, "pulls get no answer"));
        }
    }

    fn read_frames(&mut self, pulled: &mut Pulled) {
        let (State::Open(link) | State::Closing(link)) = &mut self.state else { return };
        let mut received = std::mem::take(&mut link.received);
        self.heard_at = Instant::now();
        let result = loop {
            match wire::parse(&received) {
                Ok(None) => break Ok(()),
                Err(garbled) => {
                    break Err(unreachable(&self.broker.0.settings, &garbled.to_string()));
                }
                Ok(Some((frame, length))) => match self.on_frame(frame, pulled) {
                    Ok(()) => received.advance(length),
                    Err(trouble) => break Err(trouble),
                },
            }
        };
        match (result, &mut self.state) {
            (Err(trouble), _) => self.redial(trouble),
            (Ok(()), State::Open(link) | State::Closing(link)) => link.received = received,
            _ => {}
        }
    }

    fn on_frame(&mut self, frame: Frame<'_>, pulled: &mut Pulled) -> Result<(), Blocker> {
        match (frame, &mut self.state) {
            // A publisher can forge a status line, but only the server can leave out the reply.
            (Frame::Message(message), _) if message.reply.is_empty() => {
                return self.on_status(&message, pulled);
            }
            (Frame::Message(message), _) => pulled.deliveries.extend(self.on_delivery(&message)),
            (Frame::Ping, State::Open(link)) => link.send("PONG\r\n"),
            (Frame::Pong, State::Closing(_)) => {
                (self.state, self.lanes) = (State::Closed, [None, None])
            }
            (Frame::Error(text), _) => {
                let text = String::from_utf8_lossy(text);
                let denial = client::denial(text.trim_matches('\'')).map(|(_, blocker)| blocker);
                return Err(denial.unwrap_or_else(|| {
                    unreachable(&self.broker.0.settings, &format!("it said {text}"))
                }));
            }
            _ => {}
        }
        Ok(())
    }

    fn on_delivery(&mut self, raw: &RawMessage<'_>) -> Option<Delivery> {
        let size = raw.subject.len() + raw.reply.len() + raw.header_block.len() + raw.payload.len();
        self.trouble = None;
        self.lanes.get_mut(raw.subscription)?.take_if(|pull| {
            pull.left = Amount {
                messages: pull.left.messages.saturating_sub(1),
                bytes: pull.left.bytes.saturating_sub(size),
            };
            (pull.has_delivered, pull.heard_at) = (true, self.heard_at);
            pull.left.messages == 0 || pull.left.bytes == 0
        });
        let (attempt, ticket) = parse_ack_subject(raw.reply)?;
        let position = Position {
            stream: self.stream.clone(),
            sequence: ticket.sequence,
            stored_at_ns: ticket.stored_at_ns,
        };
        // Copies, so that a small message that is held for long does not pin the read buffer.
        let [header_block, payload, address] =
            [raw.header_block, raw.payload, raw.reply].map(Bytes::copy_from_slice);
        let message = Message::decode(position, attempt, raw.subject, header_block, payload);
        Some(Delivery { ticket, message, receipt: Receipt::new(address) })
    }

    fn on_status(&mut self, raw: &RawMessage<'_>, pulled: &mut Pulled) -> Result<(), Blocker> {
        let serial = raw.subject.rsplit(|byte| *byte == b'.').next().and_then(wire::number::<u64>);
        let Some(lane) = self.lanes.get_mut(raw.subscription) else { return Ok(()) };
        let Some(mut pull) = lane.take_if(|pull| Some(pull.serial) == serial) else {
            return Ok(());
        };
        let block = String::from_utf8_lossy(raw.header_block);
        let status = block.lines().next().unwrap_or_default().trim_start_matches("NATS/1.0").trim();
        match status.split_once(' ').unwrap_or((status, "")) {
            ("100", _) => {
                pull.heard_at = self.heard_at;
                *lane = Some(pull);
            }
            ("409", "Message Size Exceeds MaxBytes") if !pull.has_delivered => {
                if pull.left.bytes >= self.caps.amount.bytes {
                    return Err(self.refused(
                        "the next message is larger than the consumer's max_bytes for a pull",
                    ));
                }
                // It was stored when the broker allowed larger messages than it does now.
                self.largest_message = self.largest_message.max(2 * pull.left.bytes).min(1 << 30);
            }
            ("409", "Consumer Deleted") => pulled.consumer_was_deleted = true,
            ("503", _) | ("409", "Leadership Change" | "Server Shutdown") => {
                pulled.consumer_is_silent = true
            }
            ("404" | "408", _) | ("409", "Batch Completed" | "Message Size Exceeds MaxBytes") => {}
            _ => return Err(self.refused(status)),
        }
        self.trouble = None;
        Ok(())
    }

    fn refused(&self, why: &str) -> Blocker {
        BlockerKind::Conflict.because(format!(
            "consumer `{}` of stream {} refuses pulls: {why}",
            self.consumer, self.stream
        ))
    }
}

pub fn pull_call(stream: &str, consumer: &str) -> String {
    format!("CONSUMER.MSG.NEXT.{stream}.{consumer}")
}

/// Reads `$JS.ACK.[domain.account.]stream.consumer.count.sequence.delivery.time.pending[.more]`.
fn parse_ack_subject(subject: &[u8]) -> Option<(u32, Ticket)> {
    let tokens = subject.strip_prefix(b"$JS.ACK.")?.split(|byte| *byte == b'.');
    let names = if tokens.clone().count() == 7 { 2 } else { 4 };
    let mut numbers = tokens.skip(names).map(wire::number::<u64>);
    let (count, sequence, stored_at_ns) = (numbers.next()??, numbers.next()??, numbers.nth(1)??);
    Some((count.try_into().unwrap_or(u32::MAX), Ticket { sequence, stored_at_ns }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_forms_of_ack_subject() {
        let expected = Some((3, Ticket { sequence: 40, stored_at_ns: 600 }));
        assert_eq!(parse_ack_subject(b"$JS.ACK.IN.p.3.40.50.600.7"), expected);
        assert_eq!(parse_ack_subject(b"$JS.ACK._.hash.IN.p.3.40.50.600.7"), expected);
        assert_eq!(parse_ack_subject(b"$JS.ACK.hub.hash.IN.p.3.40.50.600.7.later"), expected);
        assert_eq!(parse_ack_subject(b"$JS.ACK.IN.p.3"), None);
    }
}
