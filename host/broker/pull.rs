//! Pulls from one consumer, and knows exactly what its open pulls may still bring.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::link::{MAX_MESSAGE_BYTES, RawMessage, wire};
use super::resources::{duration, limit};
use super::session::{HEARTBEAT, News, SILENCE, Session};
use super::{Broker, ConsumerInfo};
use crate::model::{Amount, Blocker, BlockerKind, Delivery, Position, Receipt, Source, Ticket};

const LONG_PULL: Duration = Duration::from_secs(30);
/// A deep pull suits the pace of the moment. Left open, it would hoard whatever comes later.
const BRIEF_PULL: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Pulled {
    pub deliveries: Vec<Delivery>,
    pub consumer_was_deleted: bool,
    /// Nobody serves the consumer: it is gone, or between leaders.
    pub consumer_is_silent: bool,
    /// Deliveries may have been lost with the connection.
    pub was_cut_off: bool,
}

pub struct Puller {
    session: Session,
    pulls: Pulls,
}

struct Pulls {
    source: Source,
    stream: Arc<str>,
    /// The subject that pulls go to.
    subject: String,
    inbox: String,
    /// A subscription and at most one pull each: a delivery names its subscription, not its pull.
    lanes: [Option<OpenPull>; 2],
    made: u64,
    /// The most that the consumer lets one pull ask for.
    most: Amount,
    longest: Duration,
    needs_acks: bool,
    /// A message was too large for a pull of this many bytes.
    outgrown: usize,
    /// Pulls in a row that nobody served.
    unserved: u32,
    has_worked: bool,
}

struct OpenPull {
    serial: u64,
    left: Amount,
    has_delivered: bool,
    heard_at: Instant,
}

impl Broker {
    pub fn puller(&self, consumer: &ConsumerInfo, source: Source) -> Puller {
        let pulls = Pulls {
            source,
            stream: consumer.stream_name.as_str().into(),
            subject: self.api_subject(&pull_call(&consumer.stream_name, &consumer.name)),
            inbox: String::new(),
            lanes: [None, None],
            made: 0,
            most: Amount::default(),
            longest: LONG_PULL,
            needs_acks: true,
            outgrown: 0,
            unserved: 0,
            has_worked: false,
        };
        let mut puller =
            Puller { session: Session::new(self, format!("pull {}", consumer.name)), pulls };
        puller.follow(consumer);
        puller
    }
}

impl Puller {
    pub fn trouble(&self) -> Option<&Blocker> {
        self.session.trouble.as_ref()
    }

    /// The least bytes that a pull must ask for.
    pub fn largest_message(&self) -> usize {
        self.session.largest_message.max(2 * self.pulls.outgrown).min(MAX_MESSAGE_BYTES)
    }

    pub fn is_closed(&self) -> bool {
        self.session.is_closed()
    }

    pub fn can_pull(&self) -> bool {
        self.session.is_open() && self.pulls.lanes.iter().any(Option::is_none)
    }

    /// What the open pulls may still bring.
    pub fn asked(&self) -> Amount {
        self.pulls.lanes.iter().flatten().fold(Amount::default(), |sum, pull| Amount {
            messages: sum.messages + pull.left.messages,
            bytes: sum.bytes + pull.left.bytes,
        })
    }

    pub fn follow(&mut self, consumer: &ConsumerInfo) {
        let (config, most) = (&consumer.config, |value| limit(value).unwrap_or(usize::MAX));
        self.pulls.most =
            Amount { messages: most(config.max_batch), bytes: most(config.max_bytes) };
        self.pulls.longest =
            if config.max_expires > 0 { duration(config.max_expires) } else { LONG_PULL };
        self.pulls.needs_acks = config.ack_policy != "none";
    }

    /// A pull for more messages than can be `at_work` at once is brief.
    pub fn pull(&mut self, amount: Amount, at_work: usize) {
        let pulls = &mut self.pulls;
        let Some(lane) =
            pulls.lanes.iter().position(Option::is_none).filter(|_| self.session.is_open())
        else {
            return;
        };
        let left = Amount {
            messages: amount.messages.min(pulls.most.messages),
            bytes: amount.bytes.min(pulls.most.bytes),
        };
        let expires =
            pulls.longest.min(if left.messages > at_work { BRIEF_PULL } else { LONG_PULL });
        let heartbeat = if expires > 2 * HEARTBEAT { HEARTBEAT } else { Duration::ZERO };
        let request = format!(
            r#"{{"batch":{},"max_bytes":{},"expires":{},"idle_heartbeat":{}}}"#,
            left.messages,
            left.bytes,
            expires.as_nanos(),
            heartbeat.as_nanos(),
        );
        pulls.made += 1;
        let reply = format!("{}.{lane}.{}", pulls.inbox, pulls.made);
        self.session.publish(&pulls.subject, &reply, &request);
        pulls.lanes[lane] = Some(OpenPull {
            serial: pulls.made,
            left,
            has_delivered: false,
            heard_at: Instant::now(),
        });
    }

    /// Ends the pulls without dropping a delivery that is on its way.
    pub fn close(&mut self) {
        self.session.close();
    }

    /// Waits until something arrives or changes. It may be cancelled at any point.
    pub async fn receive(&mut self, pulled: &mut Pulled) {
        let (session, pulls) = (&mut self.session, &mut self.pulls);
        let mut now = None;
        let receiving = session.receive(|message| {
            let now = *now.get_or_insert_with(Instant::now);
            // A publisher can forge a status line, but only the server can leave out the reply.
            if message.reply.is_empty() {
                return pulls.on_status(&message, now, pulled);
            }
            pulled.deliveries.extend(pulls.on_delivery(&message, now));
            Ok(())
        });
        let news = receiving.await;
        if news == News::Tick {
            let is_silent = |pull: &mut OpenPull| pull.heard_at.elapsed() >= SILENCE;
            pulls.lanes.iter_mut().for_each(|lane| _ = lane.take_if(is_silent));
        }
        if news == News::Opened {
            // A new inbox, so that the server drops the pulls of the old connection.
            pulls.inbox = session.broker.new_inbox();
            (0..pulls.lanes.len())
                .for_each(|lane| session.subscribe(&format!("{}.{lane}.*", pulls.inbox)));
        }
        if std::mem::take(&mut pulls.has_worked) && news != News::Ended {
            (session.trouble, pulls.unserved) = (None, 0);
        }
        if news == News::Ended {
            (pulls.lanes, pulled.was_cut_off) = ([None, None], true);
        } else if pulls.unserved >= 10 {
            let problem = format!(
                "nobody answers pulls on `{}`: the consumer has no leader, or the account lacks that import",
                pulls.subject
            );
            session.trouble = Some(BlockerKind::Missing.because(problem));
        }
    }
}

impl Pulls {
    fn on_delivery(&mut self, raw: &RawMessage<'_>, now: Instant) -> Option<Delivery> {
        let size = raw.subject.len() + raw.reply.len() + raw.header_block.len() + raw.payload.len();
        self.has_worked = true;
        self.lanes.get_mut(raw.subscription)?.take_if(|pull| {
            pull.left = Amount {
                messages: pull.left.messages.saturating_sub(1),
                bytes: pull.left.bytes.saturating_sub(size),
            };
            (pull.has_delivered, pull.heard_at) = (true, now);
            pull.left.messages == 0 || pull.left.bytes == 0
        });
        let [count, sequence, number, stored_at_ns] = parse_ack_subject(raw.reply)?;
        let position = Position { stream: self.stream.clone(), sequence, stored_at_ns };
        Some(Delivery {
            ticket: Ticket { source: self.source, sequence, stored_at_ns },
            message: raw.decode(Some(position), count.try_into().unwrap_or(u32::MAX)),
            receipt: self
                .needs_acks
                .then(|| Receipt::new(Bytes::copy_from_slice(raw.reply), number)),
        })
    }

    fn on_status(
        &mut self,
        raw: &RawMessage<'_>,
        now: Instant,
        pulled: &mut Pulled,
    ) -> Result<(), Blocker> {
        let refused = |why: &str| {
            Err(BlockerKind::Conflict
                .because(format!("the broker refuses pulls on `{}`: {why}", self.subject)))
        };
        let serial = raw.subject.rsplit(|byte| *byte == b'.').next().and_then(wire::number::<u64>);
        let Some(lane) = self.lanes.get_mut(raw.subscription) else { return Ok(()) };
        let Some(pull) = lane.take_if(|pull| Some(pull.serial) == serial) else { return Ok(()) };
        let block = String::from_utf8_lossy(raw.header_block);
        let status = block.lines().next().unwrap_or_default().trim_start_matches("NATS/1.0").trim();
        match status.split_once(' ').unwrap_or((status, "")) {
            ("100", _) => *lane = Some(OpenPull { heard_at: now, ..pull }),
            ("409", "Message Size Exceeds MaxBytes") if !pull.has_delivered => {
                if pull.left.bytes >= self.most.bytes {
                    return refused(
                        "the next message is larger than the consumer's max_bytes for a pull",
                    );
                }
                // It was stored when the broker allowed larger messages than it does now.
                self.outgrown = self.outgrown.max(pull.left.bytes);
            }
            ("409", "Consumer Deleted") => pulled.consumer_was_deleted = true,
            ("503", _) | ("409", "Leadership Change" | "Server Shutdown") => {
                (pulled.consumer_is_silent, self.unserved) =
                    (true, self.unserved.saturating_add(1));
                return Ok(());
            }
            ("404" | "408", _) | ("409", "Batch Completed" | "Message Size Exceeds MaxBytes") => {}
            _ => return refused(status),
        }
        self.has_worked = true;
        Ok(())
    }
}

pub fn pull_call(stream: &str, consumer: &str) -> String {
    format!("CONSUMER.MSG.NEXT.{stream}.{consumer}")
}

/// The four numbers of `$JS.ACK.[domain.account.]stream.consumer.count.sequence.delivery.time.pending[.more]`.
fn parse_ack_subject(subject: &[u8]) -> Option<[u64; 4]> {
    let tokens = subject.strip_prefix(b"$JS.ACK.")?.split(|byte| *byte == b'.');
    let names = if tokens.clone().count() == 7 { 2 } else { 4 };
    let mut numbers = tokens.skip(names).map(wire::number::<u64>);
    Some([numbers.next()??, numbers.next()??, numbers.next()??, numbers.next()??])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_both_forms_of_ack_subject() {
        let expected = Some([3, 40, 50, 600]);
        assert_eq!(parse_ack_subject(b"$JS.ACK.IN.p.3.40.50.600.7"), expected);
        assert_eq!(parse_ack_subject(b"$JS.ACK._.hash.IN.p.3.40.50.600.7"), expected);
        assert_eq!(parse_ack_subject(b"$JS.ACK.hub.hash.IN.p.3.40.50.600.7.later"), expected);
        assert_eq!(parse_ack_subject(b"$JS.ACK.IN.p.3"), None);
    }
}
