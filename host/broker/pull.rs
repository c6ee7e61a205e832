//! A pipeline's own connection, which carries its pulls, its deliveries and its acks.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Broker;
use super::link::{Connection, Event, RawMessage, wire};
use super::resources::nanoseconds;
use crate::model::{
    AckCommand, AckHandle, AckPrefix, Blocker, BlockerKind, Delivery, LinkEvent, Message,
    MessageKey, Namespace, Position, Pull, PullSlot, PullStatus, Settlement, Source, subject,
};

const ACK_PREFIX: &str = "$JS.ACK.";
/// Subscriptions are numbered by lane, source and pull slot. Core mode has one lane, and its come last.
const FIRST_CORE_SID: usize = Source::Core as usize * PullSlot::PER_SOURCE;

pub struct PipelineLink {
    broker: Broker,
    connection: Connection,
    inboxes: Inboxes,
}

/// What is needed to read whatever arrives.
struct Inboxes {
    by_lane: Vec<[Option<Inbox>; Source::Core as usize]>,
    core_subjects: Vec<String>,
    own_subjects: Vec<String>,
    core_messages: u64,
    /// Since they were last tried.
    denied_acks: BTreeSet<AckPrefix>,
}

struct Inbox {
    stream: Arc<str>,
    pull_subject: String,
    /// Replies go to `<prefix>.<slot>.<serial>`.
    prefix: String,
    /// How many of its slots have a subscription.
    subscribed: usize,
}

impl Broker {
    pub fn pipeline_link(&self, pipeline: &str, namespace: &Namespace) -> PipelineLink {
        PipelineLink {
            broker: self.clone(),
            connection: Connection::new(self, format!("pipeline {pipeline}")),
            inboxes: Inboxes {
                by_lane: vec![Default::default()],
                core_subjects: Vec::new(),
                own_subjects: namespace.own_subjects(),
                core_messages: 0,
                denied_acks: BTreeSet::new(),
            },
        }
    }
}

fn sid(lane: usize, source: Source, index: usize) -> usize {
    lane * FIRST_CORE_SID + source as usize * PullSlot::PER_SOURCE + index
}

impl PipelineLink {
    pub fn pull(&mut self, Pull { slot, serial, consumer, amount, expires, heartbeat }: &Pull) {
        let (mut slot, by_lane) = (*slot, &mut self.inboxes.by_lane);
        let lane = slot.take_lane();
        by_lane.resize_with(by_lane.len().max(lane + 1), Default::default);
        let Some(inbox) = by_lane[lane].get_mut(slot.source as usize) else { return };
        let inbox = match inbox {
            Some(inbox) if inbox.subscribed > 0 && inbox.stream == consumer.stream => inbox,
            // A new prefix, so that the server drops the pulls that were made before.
            _ => {
                for index in 0..PullSlot::PER_SOURCE {
                    self.connection.unsubscribe(sid(lane, slot.source, index));
                }
                inbox.insert(Inbox {
                    stream: consumer.stream.clone(),
                    pull_subject: self
                        .broker
                        .api_subject(&pull_call(&consumer.stream, &consumer.name)),
                    prefix: self.broker.new_inbox(),
                    subscribed: 0,
                })
            }
        };
        // Partitions are many, so they subscribe only to the slots that they use.
        let wanted = if lane == 0 { PullSlot::PER_SOURCE } else { slot.index + 1 };
        for index in inbox.subscribed..wanted {
            let subject = format!("{}.{index}.*", inbox.prefix);
            self.connection.subscribe(sid(lane, slot.source, index), &subject, None);
            inbox.subscribed = index + 1;
        }
        let request = format!(
            r#"{{"batch":{},"max_bytes":{},"expires":{},"idle_heartbeat":{}}}"#,
            amount.messages,
            amount.bytes,
            expires.as_nanos(),
            heartbeat.as_nanos(),
        );
        let reply = format!("{}.{}.{serial}", inbox.prefix, slot.index);
        self.connection.publish(
            inbox.pull_subject.as_bytes(),
            reply.as_bytes(),
            request.as_bytes(),
        );
    }

    /// The server ignores a subscription that it has already.
    pub fn listen(&mut self, subjects: &[impl AsRef<str>], queue_group: &str) {
        self.inboxes.core_subjects = subjects.iter().map(|it| it.as_ref().to_owned()).collect();
        for (index, subject) in self.inboxes.core_subjects.iter().enumerate() {
            self.connection.subscribe(FIRST_CORE_SID + index, subject, Some(queue_group));
        }
    }

    /// What is already on its way still arrives.
    pub fn unsubscribe(&mut self, lane: usize) {
        let Some(inboxes) = self.inboxes.by_lane.get_mut(lane) else { return };
        inboxes.iter_mut().flatten().for_each(|inbox| inbox.subscribed = 0);
        let sids = 0..FIRST_CORE_SID + self.inboxes.core_subjects.len();
        sids.for_each(|sid| self.connection.unsubscribe(lane * FIRST_CORE_SID + sid));
    }

    /// No ack is confirmed: if one is lost the message comes again, and its writes are known by
    /// their ids.
    pub fn ack(&mut self, AckCommand { subject, settlement, .. }: &AckCommand) {
        let delayed;
        let body: &[u8] = match settlement {
            // An empty body is an ack, and the cheapest for the server to read.
            Some(Settlement::Ack) => b"",
            Some(Settlement::Nak(delay)) if delay.is_zero() => b"-NAK",
            Some(Settlement::Nak(delay)) => {
                delayed = format!(r#"-NAK {{"delay":{}}}"#, nanoseconds(*delay));
                delayed.as_bytes()
            }
            Some(Settlement::Term) => b"+TERM",
            None => b"+WPI",
        };
        self.connection.publish(subject, b"", body);
    }

    /// The server ignores a sequence that is not pending.
    pub fn ack_deleted(&mut self, prefix: &AckPrefix, sequences: &[u64], number: u64) {
        for sequence in sequences {
            self.connection.publish(prefix.subject(*sequence, number).as_bytes(), b"", b"");
        }
    }

    /// For each consumer whose acks were denied, sends one that settles nothing.
    pub fn try_denied_acks(&mut self) {
        for prefix in std::mem::take(&mut self.inboxes.denied_acks) {
            self.connection.publish(prefix.idle_subject().as_bytes(), b"", b"+WPI");
        }
    }

    pub fn flush(&mut self) {
        self.connection.flush();
    }

    /// Writes what the socket takes without waiting. [`Self::receive`] writes the rest.
    pub fn send_now(&mut self) {
        self.connection.send_now();
    }

    /// Waits until something arrives or changes. It may be cancelled at any point.
    pub async fn receive(&mut self, mut on_event: impl FnMut(LinkEvent)) {
        let reading = |event: Event<'_>| match event {
            // One subscription too many, which may be that of any source.
            Event::Denied { subject, blocker } if subject.is_empty() => {
                self.inboxes.forget_subscriptions();
                for (lane, source) in self.inboxes.sources() {
                    on_event(denial(lane, source, blocker.clone()));
                }
            }
            event => self.inboxes.read(event).into_iter().for_each(&mut on_event),
        };
        self.connection.receive(reading).await;
    }
}

fn denial(lane: usize, source: Source, blocker: Blocker) -> LinkEvent {
    match lane {
        0 => LinkEvent::Denied(Some(source), blocker),
        _ => LinkEvent::DeniedInLane(lane, source, blocker),
    }
}

impl Inboxes {
    /// Each with its lane and source.
    fn all(&mut self) -> impl Iterator<Item = (usize, Source, &mut Inbox)> {
        self.by_lane.iter_mut().enumerate().flat_map(|(lane, inboxes)| {
            let by_source = Source::ALL.into_iter().zip(inboxes);
            by_source.filter_map(move |(source, inbox)| Some((lane, source, inbox.as_mut()?)))
        })
    }

    fn sources(&mut self) -> impl Iterator<Item = (usize, Source)> {
        let core = (!self.core_subjects.is_empty()).then_some((0, Source::Core));
        self.all().map(|(lane, source, _)| (lane, source)).chain(core)
    }

    fn forget_subscriptions(&mut self) {
        self.all().for_each(|(.., inbox)| inbox.subscribed = 0);
    }

    fn read(&mut self, event: Event<'_>) -> Option<LinkEvent> {
        Some(match event {
            Event::Message(raw)
                if raw.subscription >= FIRST_CORE_SID && !self.core_subjects.is_empty() =>
            {
                self.read_core(&raw)
            }
            Event::Message(raw) => {
                let (lane, sid) =
                    (raw.subscription / FIRST_CORE_SID, raw.subscription % FIRST_CORE_SID);
                let (source, index) = (sid / PullSlot::PER_SOURCE, sid % PullSlot::PER_SOURCE);
                let mut slot = PullSlot { source: *Source::ALL.get(source)?, index };
                slot.put_in_lane(lane);
                let inbox = self.by_lane.get(lane)?.get(source)?.as_ref()?;
                // A publisher can forge a status line, but only the server can leave out the reply.
                match raw.reply.is_empty() {
                    true => inbox.read_status(slot, &raw)?,
                    false => inbox.read_delivery(slot, &raw)?,
                }
            }
            Event::Opened { max_payload } => LinkEvent::Opened { max_payload },
            Event::Lost(blocker) => {
                self.forget_subscriptions();
                LinkEvent::Lost(blocker)
            }
            Event::Flushed => LinkEvent::Flushed,
            Event::Denied { subject, blocker } => self.read_denial(&subject, blocker),
        })
    }

    fn read_core(&mut self, raw: &RawMessage<'_>) -> LinkEvent {
        // Whoever publishes chooses the reply subject, and must not aim the host at the system's.
        let may_answer = |reply: &&str| {
            subject::validate(reply).is_ok()
                && !reply.starts_with('$')
                && !subject::any_covers(&self.own_subjects, reply)
        };
        let reply_to = str::from_utf8(raw.reply).ok().filter(may_answer).map(str::to_owned);
        let message = Message { reply_to, ..raw.decode(None, 1) };
        self.core_messages += 1;
        let key =
            MessageKey { source: Source::Core, sequence: self.core_messages, stored_at_ns: 0 };
        LinkEvent::Delivered {
            slot: PullSlot { source: Source::Core, index: 0 },
            bytes: message.weight(),
            delivery: Delivery { key, message: Arc::new(message), ack: None },
        }
    }

    fn read_denial(&mut self, subject: &str, blocker: Blocker) -> LinkEvent {
        for (lane, source, inbox) in self.all() {
            let rest = subject.strip_prefix(&inbox.prefix);
            if inbox.pull_subject == subject || rest.is_some_and(|rest| rest.starts_with('.')) {
                inbox.subscribed = 0;
                return denial(lane, source, blocker);
            }
        }
        if !subject.starts_with(ACK_PREFIX) {
            return LinkEvent::Denied(Some(Source::Core), blocker);
        }
        if self.denied_acks.len() < Source::ALL.len() {
            self.denied_acks.insert(AckPrefix::of(subject));
        }
        LinkEvent::Denied(None, blocker)
    }
}

impl Inbox {
    fn read_delivery(&self, slot: PullSlot, raw: &RawMessage<'_>) -> Option<LinkEvent> {
        let [count, sequence, number, stored_at_ns] = parse_ack_subject(raw.reply)?;
        let position = Position { stream: self.stream.clone(), sequence, stored_at_ns };
        let count = count.try_into().unwrap_or(u32::MAX);
        Some(LinkEvent::Delivered {
            slot,
            bytes: raw.subject.len() + raw.reply.len() + raw.header_block.len() + raw.payload.len(),
            delivery: Delivery {
                key: MessageKey { source: slot.source, sequence, stored_at_ns },
                message: Arc::new(raw.decode(Some(position), count)),
                ack: Some(AckHandle::new(raw.reply, count, number)),
            },
        })
    }

    fn read_status(&self, slot: PullSlot, raw: &RawMessage<'_>) -> Option<LinkEvent> {
        let serial = raw.subject.rsplit(|byte| *byte == b'.').next().and_then(wire::number)?;
        let block = String::from_utf8_lossy(raw.header_block);
        let line = block.lines().next().unwrap_or_default().trim_start_matches("NATS/1.0").trim();
        let subject = &self.pull_subject;
        let status = match line.split_once(' ').unwrap_or((line, "")) {
            ("100", _) => PullStatus::Heartbeat,
            ("404" | "408", _) | ("409", "Batch Completed") => PullStatus::Ended,
            ("409", "Message Size Exceeds MaxBytes") => PullStatus::TooLarge,
            ("409", "Exceeded MaxWaiting") => PullStatus::Crowded,
            ("409", "Consumer Deleted") => PullStatus::ConsumerDeleted,
            ("503", _) | ("409", "Leadership Change" | "Server Shutdown") => {
                PullStatus::Unserved(BlockerKind::Missing.because(format!(
                    "nobody answers pulls on `{subject}`: the consumer has no leader, or the account lacks that import"
                )))
            }
            _ => PullStatus::Refused(
                BlockerKind::Conflict.because(format!("the broker refuses pulls on `{subject}`: {line}")),
            ),
        };
        Some(LinkEvent::Status { slot, serial, status })
    }
}

pub fn pull_call(stream: &str, consumer: &str) -> String {
    format!("CONSUMER.MSG.NEXT.{stream}.{consumer}")
}

/// Filters for both forms of a consumer's ack subjects.
pub fn ack_subjects(stream: &str, consumer: &str) -> [String; 2] {
    [format!("{ACK_PREFIX}{stream}.{consumer}.>"), format!("{ACK_PREFIX}*.*.{stream}.{consumer}.>")]
}

/// The four numbers of `$JS.ACK.[domain.account.]stream.consumer.count.sequence.delivery.time.pending[.more]`.
pub(super) fn parse_ack_subject(subject: &[u8]) -> Option<[u64; 4]> {
    let tokens = subject.strip_prefix(ACK_PREFIX.as_bytes())?.split(|byte| *byte == b'.');
    let names = if tokens.clone().count() == 7 { 2 } else { 4 };
    let mut numbers = tokens.skip(names).map(wire::number::<u64>);
    Some([numbers.next()??, numbers.next()??, numbers.next()??, numbers.next()??])
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUBJECTS: [&str; 3] = [
        "$JS.ACK.IN.p.3.40.50.600.7",
        "$JS.ACK._.hash.IN.p.3.40.50.600.7",
        "$JS.ACK.hub.hash.IN.p.3.40.50.600.7.later",
    ];

    #[test]
    fn reads_both_forms_of_ack_subject() {
        for subject in SUBJECTS {
            assert_eq!(parse_ack_subject(subject.as_bytes()), Some([3, 40, 50, 600]));
        }
        assert_eq!(parse_ack_subject(b"$JS.ACK.IN.p.3"), None);
    }

    #[test]
    fn fuzz_an_ack_subject_gives_only_numbers_that_it_has() {
        crate::fuzz::text(&SUBJECTS, |subject| {
            let Some(numbers) = parse_ack_subject(subject.as_bytes()) else { return };
            let tokens: Vec<_> = subject.split('.').map(|token| token.parse().ok()).collect();
            assert!([4, 6].iter().any(|at| tokens.get(*at..at + 4) == Some(&numbers.map(Some))));
        });
    }
}
