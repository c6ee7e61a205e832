//! A model of the broker: its streams, its consumers and what it sends to hosts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::account::{Account, Invariant, Kind};
use super::consumer::{Consumer, OpenPull, Peer, Served};
use super::records::Stores;
use crate::config::{Ack, Mode};
use crate::flow::{Announcement, Claimant, ControlKey, Mark};
use crate::model::*;

pub const REPLAYS: usize = 0;
pub const ADVISORIES: usize = 1;
pub const TIMERS: usize = 2;
/// The one that hosts share. Ephemeral ones come after it.
pub const DURABLE: usize = 3;
pub const MAX_PAYLOAD: usize = 4_000;
pub const PARTS_GRACE: Duration = Duration::from_secs(10);

/// What the broker has to say.
pub enum Sent {
    To(Peer, LinkEvent),
    ToAll(Announcement),
}

/// Only `One` and `Evict` are announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    One,
    Evict,
    Purge,
    PurgeSubject,
}

pub struct Broker {
    pub account: Account,
    /// For each source, the item behind each sequence that is still stored.
    pub streams: [BTreeMap<u64, usize>; 4],
    pub last_sequences: [u64; 4],
    pub consumers: Vec<Consumer>,
    pub listeners: Vec<Peer>,
    pub queue: super::queue::Queue,
    /// By their consumers.
    pub partitions: BTreeMap<usize, super::partitions::Copies>,
    pub control: BTreeMap<ControlKey, KvEntry>,
    /// The revision, holder and state of each dedupe key.
    pub claims: BTreeMap<Id, (u64, Claimant, Mark)>,
    pub revision: u64,
    pub stores: Stores,
    pub ids: BTreeMap<Id, usize>,
    pub is_full: bool,
    /// The stream of dead letters alone, and not that of their parts.
    pub refuses_letters: bool,
    /// When the parts with each key were last stored.
    pub parts: BTreeMap<String, Duration>,
    pub is_paused: bool,
    pub meter: super::rate::Meter,
    pub parking: super::parking::Parking,
    /// Whether the input stream has a size limit, and is at it.
    pub is_evicting: bool,
    /// What it says can be read again, and the heaviest message that was.
    pub max_reread: Option<usize>,
    pub heaviest_reread: usize,
    /// As 2.10 does after a purge of some subjects.
    pub keeps_purged_pending: bool,
    pub share: Share,
    /// Deleted before the shared consumer had delivered them.
    pub undelivered: u64,
    pub inactive_threshold: Option<Duration>,
    pub domain: &'static str,
    /// Whether another domain hears acks and stores writes too.
    pub has_twin: bool,
    pub denies_acks: bool,
    /// The one subject that the pipeline reads, while its consumers deliver all.
    pub stated_filter: Option<&'static str>,
    /// The consumers' filters, if outputs go to an interest stream.
    pub output_readers: Option<Vec<String>>,
    pub sent: Vec<Sent>,
    pub random: fastrand::Rng,
    pub now: Duration,
}

impl Broker {
    pub fn new(account: Account, seed: u64) -> Self {
        let side = |source| Consumer::new(source, Ack::Explicit, usize::MAX);
        let mut broker = Self {
            account,
            streams: Default::default(),
            last_sequences: [0; 4],
            consumers: vec![side(Source::Replay), side(Source::Advisory), side(Source::Timer)],
            listeners: Vec::new(),
            queue: Default::default(),
            partitions: BTreeMap::new(),
            control: BTreeMap::new(),
            claims: BTreeMap::new(),
            revision: 0,
            stores: Stores::default(),
            ids: BTreeMap::new(),
            is_full: false,
            refuses_letters: false,
            parts: BTreeMap::new(),
            is_paused: false,
            meter: Default::default(),
            parking: Default::default(),
            is_evicting: false,
            max_reread: None,
            heaviest_reread: 0,
            keeps_purged_pending: false,
            share: Share::All,
            undelivered: 0,
            inactive_threshold: None,
            domain: "",
            has_twin: false,
            denies_acks: false,
            stated_filter: None,
            output_readers: None,
            sent: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
        };
        broker.add_consumer();
        broker.consumers[DURABLE].is_deleted =
            matches!(broker.account.settings.mode, Mode::Core | Mode::Ephemeral);
        broker
    }

    pub fn add_consumer(&mut self) -> usize {
        let settings = &self.account.settings;
        self.consumers.push(Consumer::new(Source::Stream, settings.ack, settings.max_ack_pending));
        self.consumers.len() - 1
    }

    pub fn append(&mut self, source: Source, index: usize) {
        if source == Source::Core {
            return self.send_core(index);
        }
        if source != Source::Stream {
            *self.queue.spare.entry(index).or_default() += 1;
        }
        self.last_sequences[source as usize] += 1;
        self.streams[source as usize].insert(self.last_sequences[source as usize], index);
    }

    fn send_core(&mut self, index: usize) {
        let Some(peer) = self.random.choice(self.listeners.iter().copied()) else {
            return self.account.items[index].is_excused = true;
        };
        self.account.delivered(index, peer.host, self.now);
        let key = MessageKey { source: Source::Core, sequence: index as u64, stored_at_ns: 0 };
        let is_request = self.account.items[index].kind == Kind::Stray && index.is_multiple_of(2);
        let reply_to = is_request.then(|| format!("out.{index}.1.stray"));
        let message = Message { position: None, reply_to, ..self.message(index, 0, 1) };
        let (slot, bytes) = (PullSlot { source: Source::Core, index: 0 }, message.weight());
        let delivery = Delivery { key, message: message.into(), ack: None };
        self.sent.push(Sent::To(peer, LinkEvent::Delivered { slot, bytes, delivery }));
    }

    pub fn message(&mut self, index: usize, sequence: u64, attempt: u32) -> Message {
        let item = &self.account.items[index];
        let position = Position { stream: "IN".into(), sequence, stored_at_ns: sequence };
        let subject = format!("in.{}.{}", item.key, item.dedupe_key);
        let (headers, bytes) = match item.kind {
            Kind::Malformed => ("not headers", item.bytes),
            Kind::Marker => ("NATS/1.0\r\nNats-Marker-Reason: MaxAge\r\n\r\n", 0),
            _ => ("", item.bytes),
        };
        let payload = bytes::Bytes::from_static(&[0; MAX_PAYLOAD][..bytes]);
        let message =
            Message::decode(Some(position), attempt, subject.as_bytes(), headers.into(), payload);
        let id = IdBuilder::default().number(index as u64).finish();
        self.ids.insert(id, index);
        Message { id, ..message }
    }

    /// Delivers all that the open pulls allow.
    pub fn serve(&mut self) {
        self.fire_timers();
        for consumer in 0..self.consumers.len() {
            while self.serve_one(consumer) {}
        }
    }

    fn serve_one(&mut self, id: usize) -> bool {
        if self.partitions.contains_key(&id) {
            return self.serve_copy(id);
        }
        let (consumer, now) = (&mut self.consumers[id], self.now);
        let (source, stream) = (consumer.source, &self.streams[consumer.source as usize]);
        let Some(sequence) = consumer.candidate(stream, now, &mut self.random) else {
            return false;
        };
        let index = stream[&sequence];
        let deliveries = consumer.pending.get(&sequence).map_or(0, |pending| pending.deliveries);
        if consumer.max_deliver.is_some_and(|most| deliveries >= most) {
            consumer.pending.remove(&sequence);
            self.append(Source::Advisory, index);
            return true;
        }
        let bytes = self.account.items[index].bytes;
        self.deliver(id, sequence, bytes, &[index], |broker, deliveries| {
            let message = broker.message(index, sequence, deliveries);
            match source {
                Source::Timer => broker.fired_timer(index, message),
                Source::Stream => message,
                _ => message.stub(),
            }
        });
        true
    }

    /// Sends a stored message that carries these items. `message` makes it from its delivery count.
    pub fn deliver(
        &mut self,
        id: usize,
        sequence: u64,
        payload_bytes: usize,
        items: &[usize],
        message: impl FnOnce(&mut Self, u32) -> Message,
    ) {
        let (bytes, deadline) = (payload_bytes + 100, self.now + self.account.settings.ack_wait.0);
        let Served { pull, deliveries, number, has_lapsed } =
            match self.consumers[id].serve(sequence, bytes, deadline) {
                Ok(served) => served,
                Err(pull) => return self.tell(&pull, PullStatus::TooLarge),
            };
        for index in items {
            if has_lapsed {
                self.account.deadline_passed(*index);
            }
            self.account.delivered(*index, pull.peer.host, self.now);
        }
        let subject = format!("{id} {sequence} {number}");
        let delivery = Delivery {
            key: MessageKey { source: self.consumers[id].source, sequence, stored_at_ns: sequence },
            message: message(self, deliveries).into(),
            ack: Some(AckHandle::new(subject.as_bytes(), deliveries, number)),
        };
        self.sent
            .push(Sent::To(pull.peer, LinkEvent::Delivered { slot: pull.slot, bytes, delivery }));
    }

    pub fn tell(&mut self, pull: &OpenPull, status: PullStatus) {
        let event = LinkEvent::Status { slot: pull.slot, serial: pull.serial, status };
        self.sent.push(Sent::To(pull.peer, event));
    }

    pub fn next_redelivery(&self) -> Option<Duration> {
        let pulled = self.consumers.iter().filter(|consumer| !consumer.pulls.is_empty());
        let times =
            pulled.flat_map(|consumer| consumer.pending.values().map(|pending| pending.due_at));
        times.filter(|at| *at > self.now).chain(self.stores.next_due()).min()
    }

    pub fn unsubscribe(&mut self, peer: Peer) {
        self.listeners.retain(|listener| *listener != peer);
        self.consumers.iter_mut().for_each(|it| it.pulls.retain(|pull| pull.peer != peer));
    }

    pub fn hear(&mut self, command: &AckCommand) {
        let words = str::from_utf8(&command.subject).unwrap().split(' ');
        let [id, sequence, number] = words.map(|it| it.parse().unwrap()).collect::<Vec<u64>>()[..]
        else {
            unreachable!()
        };
        let (consumer, ack_wait) =
            (&mut self.consumers[id as usize], self.account.settings.ack_wait.0);
        let settled = consumer.hear(sequence, number, command.settlement, self.now, ack_wait);
        if self.partitions.contains_key(&(id as usize)) {
            return settled.into_iter().for_each(|it| self.settle_copy(id as usize, it));
        }
        let stream = &mut self.streams[consumer.source as usize];
        for sequence in settled {
            if let Some(index) =
                stream.get(&sequence).filter(|it| !self.queue.copied.contains_key(it))
            {
                self.account.settled(*index);
                if consumer.source == Source::Replay {
                    self.account.replay_settled(*index);
                }
            }
            if consumer.source != Source::Stream {
                stream.remove(&sequence);
            }
        }
    }

    pub fn store(&mut self, write: &Write) -> Answer {
        let words: Vec<&str> = write.subject.split('.').collect();
        let header = |name| headers::find(&write.headers, name).unwrap();
        match words[..] {
            _ if write.route == Route::Core => {
                return Answer::Unsent(BlockerKind::Denied.because("permission is denied"));
            }
            ["out", _, _, "stray"] => return Answer::NoStream,
            _ if self.is_full || self.refuses_letters && words[1] == "dlq" => {
                return Answer::Refused(Scope::Room, "maximum bytes exceeded".into());
            }
            ["caddis", "queue", ..] => return self.store_copy(write),
            ["caddis", "state", ..] => return self.store_record(write),
            ["caddis", "timers", ..] => return self.store_timer(write),
            ["out", index, output] => {
                let (index, output): (usize, _) = (index.parse().unwrap(), output.parse().unwrap());
                if output == 1 && self.account.items[index].kind == Kind::Oversized {
                    return Answer::Refused(Scope::Message, "message too large".into());
                }
                self.check_output(index, write);
                self.account.output_stored(index, output, self.now);
            }
            ["caddis", "parts", id, hash, _] => {
                self.parts.insert(format!("{id}.{hash}"), self.now);
            }
            ["caddis", "dlq", _] => {
                let parts = headers::find(&write.headers, "Caddis-Payload-Parts");
                let stored_at = parts.map(|it| self.parts[it.split_once(' ').unwrap().0]);
                let is_whole = stored_at.is_none_or(|at| self.now < at + PARTS_GRACE);
                let what = |_: &Account| "a letter came after a sweep could take its parts".into();
                self.account.check(Invariant::NothingLost, is_whole, what);
                let (index, id) =
                    (self.ids[&header("Caddis-Id").parse().unwrap()], header(headers::MESSAGE_ID));
                let is_applied = self.account.items[index].applied.is_some();
                // A database may stay down, after a commit, for as long as the message has attempts.
                let is_in_doubt =
                    self.account.settings.has_databases() && header("Caddis-Cause") == "retry";
                let is_exact = !is_applied
                    || is_in_doubt
                    || ["output", "max-deliveries"].contains(&header("Caddis-Cause"));
                self.account.check_item(Invariant::Exact, is_exact, index, "is applied and dead");
                let max_deliver = self.consumers[DURABLE].max_deliver;
                self.account.letter_stored(
                    index,
                    id.into(),
                    header("Caddis-Cause"),
                    max_deliver,
                    self.now,
                );
            }
            _ => {}
        }
        let stream = if write.subject.starts_with("caddis") { "CADDIS_DLQ" } else { "OUT" };
        Answer::Stored(1, Keeper::new(stream, self.domain))
    }

    pub fn delete(&mut self, sequence: u64, how: Deletion) {
        let stream = &mut self.streams[Source::Stream as usize];
        let Some(index) = stream.remove(&sequence) else { return };
        self.is_evicting |= how == Deletion::Evict;
        self.account.items[index].is_excused = true;
        self.account.items[index].is_evicted = how == Deletion::Evict;
        self.undelivered += u64::from(sequence > self.consumers[DURABLE].reached);
        let readers = self.consumers.len() - self.partitions.len();
        for consumer in &mut self.consumers[DURABLE..readers] {
            if how == Deletion::PurgeSubject && self.keeps_purged_pending {
                continue;
            }
            let is_announced = matches!(how, Deletion::One | Deletion::Evict);
            let Some(pending) = consumer.pending.remove(&sequence).filter(|_| is_announced) else {
                continue;
            };
            // Under `ack = "all"` that settles every earlier message too.
            for swept in
                consumer.settle(sequence, pending.number).iter().filter_map(|it| stream.get(it))
            {
                self.account.items[*swept].is_excused = true;
                self.account.items[*swept].is_evicted = true;
            }
            self.sent.push(Sent::ToAll(Announcement::MessageDeleted(sequence)));
        }
    }

    /// Ends the durable consumer's pulls. A change of leader ends one partition's too.
    pub fn end_pulls(&mut self, status: PullStatus) {
        let is_deletion = status == PullStatus::ConsumerDeleted;
        let partition =
            self.random.choice(self.partitions.keys().copied()).filter(|_| !is_deletion);
        let ids = [DURABLE].into_iter().chain(partition);
        for pull in Vec::from_iter(ids.flat_map(|id| std::mem::take(&mut self.consumers[id].pulls)))
        {
            self.tell(&pull, status.clone());
        }
    }

    pub fn is_drained(&self, id: usize) -> bool {
        if let Some(copies) = self.partitions.get(&id) {
            return copies.is_empty();
        }
        let consumer = &self.consumers[id];
        let is_stored = |sequence| self.streams[consumer.source as usize].contains_key(sequence);
        consumer.is_deleted
            || !consumer.pending.keys().any(is_stored) && self.backlog(consumer) == 0
    }

    fn backlog(&self, consumer: &Consumer) -> u64 {
        self.streams[consumer.source as usize]
            .range(consumer.reached + 1..)
            .take_while(|it| consumer.sees(*it.0))
            .count() as u64
    }

    pub fn describe(&self, id: usize) -> (Source, ConsumerSnapshot) {
        let consumer = &self.consumers[id];
        let snapshot = ConsumerSnapshot {
            name: Arc::new(ConsumerName { stream: "IN".into(), name: id.to_string() }),
            created: jiff::Timestamp::UNIX_EPOCH + consumer.created,
            filters: [self.stated_filter.unwrap_or(">").into()].into(),
            widened_filters: self
                .stated_filter
                .filter(|_| id >= DURABLE)
                .map(|_| [">".into()].into()),
            ack_wait: self.account.settings.ack_wait.0,
            max_deliver: consumer.max_deliver,
            max_ack_pending: Some(consumer.max_ack_pending)
                .filter(|_| consumer.policy != Ack::None),
            max_pull: Amount { messages: usize::MAX, bytes: usize::MAX },
            inactive_threshold: self.inactive_threshold,
            deliveries: consumer.deliveries,
            reached: consumer.reached,
            floor: consumer.floor(),
            pending: consumer.pending.len() as u64,
            backlog: self.backlog(consumer),
            ..Default::default()
        };
        (consumer.source, snapshot)
    }
}
