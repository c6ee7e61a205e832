//! Copies each message to its partition, in order and once, with many writes in flight.
//!
//! Each write expects the queue's last sequence, so none is stored behind one that was refused or
//! lost. That alone would let two copiers fill each other's gaps. So a message's sequence is first
//! booked in a ledger, by compare-and-set, and is never given to another. Whoever writes a sequence,
//! however late, then writes the same copy, and the queue's last sequence tells a successor exactly
//! which bookings are stored. One write of the ledger books all that has come since the one before.
//!
//! Small messages of one partition that are booked together share a copy, a pack, since the broker
//! takes about as long over a pack as over one message.
//!
//! This file books, `sync.rs` reads and stores the ledger, and `send.rs` writes the copies.

mod book;
mod gate;
mod room;
mod send;
mod sync;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

pub use gate::Gate;
pub use room::{Census, Queue};
pub use sync::Question;

use super::held::{Entry, Fate, Held, Kind, Slot, State};
use super::shard::Phase;
use super::steps::Step;
use super::{Depth, Flow, Role, Settings, key};
use crate::config::Layout;
use crate::model::{Amount, Blocker, BlockerKind, Id, Message, MessageKey, Source, WriteId};
use crate::stored::copy;
use crate::stored::ledger::ROW_BYTES;
use book::{Book, Standing};
use room::Room;
use sync::Sync;

const MAX_BOOKINGS: usize = 8_192;
/// Of the replays and timers that it has copied.
const MAX_REMEMBERED: usize = 1_024;
/// The queue may have this many subjects, even where `max_payload` is too small to list them.
const LEAST_SUBJECTS: usize = 2_048;
const FETCHES_AT_ONCE: usize = 64;

/// A sequence of the stream, behind which a message from another source goes.
type Rank = (u64, MessageKey);

pub struct Copier {
    token: String,
    layout: Layout,
    /// The queue's name.
    queue: String,
    /// Messages with no booking. One of the stream's is here from its delivery, even if not ready.
    waiting: BTreeMap<Rank, Slot>,
    latest: u64,
    book: Book,
    sync: Sync,
    room: Room,
    /// The next sequence to write, and the first whose booking is not known to be stored.
    cursor: u64,
    agreed: u64,
    /// The sequence and the weight of each write that has had no answer.
    in_flight: FxHashMap<WriteId, (u64, usize)>,
    /// Since when it has been able to get what was pending.
    pulling_since: Instant,
    /// Someone has moved the consumer back, and its messages are meant to run again.
    was_reset: bool,
    trouble: Option<Blocker>,
    disagreement: Option<Blocker>,
    pub wake_at: Option<Instant>,
    /// Messages for the flow to move on.
    copied: Vec<Slot>,
    to_fetch: Vec<Slot>,
}

/// Where the messages go whose key has this hash. It is stored in effect, so it never changes.
pub fn partition_of(key: Option<Id>, partitions: u16) -> u16 {
    key.map_or(0, |key| key.among(partitions))
}

fn find(held: &Held, key: MessageKey) -> Option<(Slot, &Entry)> {
    let slot = held.find(key.source, key.sequence)?;
    held.get(slot).filter(|it| it.key == key && it.steps.has(Step::Call)).map(|it| (slot, it))
}

fn is_ready(entry: &Entry) -> bool {
    matches!(entry.state(), State::Queued | State::Writing) && !entry.is_stub()
}

impl Copier {
    pub fn new(settings: &Settings, seed: u64, now: Instant) -> Option<Box<Self>> {
        let Settings { name, namespace, pipeline, role: Role::Copier, .. } = settings else {
            return None;
        };
        let layout = pipeline.layout();
        Some(Box::new(Self {
            token: format!("{seed:016x}"),
            queue: namespace.queue_stream(name),
            waiting: BTreeMap::new(),
            latest: 0,
            book: Book::default(),
            sync: Sync::new(now),
            room: Room::new(now),
            cursor: 0,
            agreed: 0,
            in_flight: FxHashMap::default(),
            pulling_since: now,
            was_reset: false,
            trouble: None,
            disagreement: pipeline.next_layout.as_ref().map(|file| layout.disagreement(file)),
            wake_at: None,
            copied: Vec::new(),
            to_fetch: Vec::new(),
            layout,
        }))
    }

    /// How many messages it asks for before it has seen how fast they go.
    pub fn capacity(&self) -> usize {
        self.enough_for_packs().max(256)
    }

    /// For each new delivery.
    pub fn admit(&mut self, slot: Slot, entry: &Entry) {
        if entry.key.source == Source::Stream {
            self.was_reset |= entry.ack.as_ref().is_some_and(|ack| ack.number == 1);
            self.wait(slot, entry.key);
        }
    }

    fn wait(&mut self, slot: Slot, key: MessageKey) {
        let behind = if key.source == Source::Stream { key.sequence } else { self.latest };
        self.latest = self.latest.max(behind);
        self.waiting.insert((behind, key), slot);
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.trouble.as_ref().or(self.disagreement.as_ref()).or(self.room.blocker())
    }

    pub fn awaits_room(&self) -> bool {
        self.room.is_short
    }

    /// The stream's messages that it has yet to copy.
    pub fn backlog(held: &Held) -> usize {
        held.amount_of(Source::Stream, &[Kind::Queued, Kind::Writing]).messages
    }

    fn wake(&mut self, at: Instant) {
        self.wake_at = Some(self.wake_at.map_or(at, |other| other.min(at)));
    }

    /// Of these messages, which come next, the first stubs are made whole again.
    fn fetch<'a>(next: impl Iterator<Item = (Slot, &'a Entry)>, to_fetch: &mut Vec<Slot>) {
        let is_stub = |(_, it): &(Slot, &Entry)| it.is_stub() && it.state() == State::Queued;
        to_fetch.extend(next.take(FETCHES_AT_ONCE).filter(is_stub).map(|(slot, _)| slot));
    }
}

impl Flow {
    /// A message waits here until its copy is stored.
    pub(super) fn await_copy(&mut self, slot: Slot) {
        let reached = self.shard.consumer(Source::Stream).map_or(0, |consumer| consumer.reached);
        let Some((copier, entry)) =
            self.copier.as_mut().zip(self.held.set_state(slot, State::Queued))
        else {
            return;
        };
        if entry.key.source != Source::Stream {
            copier.latest = copier.latest.max(reached);
            copier.wait(slot, entry.key);
        } else if self.shard.ownership.catching_up_since().is_some() {
            self.held.drop_payload(slot);
        }
    }

    pub(super) fn copy(&mut self) {
        let Some(mut copier) = self.copier.take() else { return };
        copier.wake_at = None;
        if copier.waiting.len() > 2 * self.held.inputs().messages + MAX_BOOKINGS {
            copier.waiting.retain(|_, slot| self.held.get(*slot).is_some());
        }
        let is_running = self.shard.phase == Phase::Running;
        if !(is_running && self.shard.link.is_open()) {
            copier.pulling_since = self.port.now;
        }
        if !is_running {
            copier.rest(self.port.now);
        } else if self.read_ledger(&mut copier) {
            // An earlier message may be missing, and would then count as copied.
            if self.shard.ownership.catching_up_since().is_none() {
                self.book(&mut copier);
                self.send_copies(&mut copier);
                self.close(&mut copier);
            }
            self.store_ledger(&mut copier);
            self.watch_room(&mut copier);
        }
        self.put_back(copier);
    }

    /// The copier is taken out of the flow while it works, so messages move on only now.
    fn put_back(&mut self, mut copier: Box<Copier>) {
        let (mut copied, to_fetch) =
            (std::mem::take(&mut copier.copied), std::mem::take(&mut copier.to_fetch));
        if copier.trouble.as_ref().is_some_and(|it| it.kind == BlockerKind::Missing) {
            self.refresher.request(Depth::Full);
        }
        for slot in copied.drain(..) {
            self.dispatcher.window.message_finished();
            self.conclude(slot, Fate::Copied, Vec::new());
        }
        copier.copied = copied;
        self.copier = Some(copier);
        for slot in to_fetch {
            self.proceed(slot);
            self.has_news = true;
        }
    }

    fn partition_for(&self, copier: &Copier, message: &Message) -> u16 {
        let hash = self.settings.pipeline.partition_key().and_then(|it| key::hash(it, message));
        partition_of(hash, copier.layout.partitions)
    }

    /// A pack is opened as a whole, so it is small beside what a partition may have pending. Each size
    /// of pack has a subject in each partition, and a list of them must fit through a leaf link.
    fn largest_pack(&self, partitions: u16) -> Amount {
        let Settings { namespace, name, pipeline, .. } = &self.settings;
        let listed = self.sizes.max_payload / 4 * 3 / namespace.listed_copy_subject_bytes(name);
        let sizes = listed.max(LEAST_SUBJECTS) / usize::from(partitions.max(1));
        let share = sizes.min(pipeline.partition_max_ack_pending() / 8);
        let bytes = copy::room_in_a_pack(self.sizes.max_payload);
        Amount { messages: share.min(copy::MAX_PACKED), bytes }
    }

    /// The ledger is one message.
    fn most_bookings(&self) -> usize {
        (self.sizes.max_payload / (2 * ROW_BYTES)).clamp(1, MAX_BOOKINGS)
    }

    /// Books the waiting messages in their order, as far as the queue and the ledger have room.
    fn book(&mut self, copier: &mut Copier) {
        let (now, max_payload) = (self.port.now, self.sizes.max_payload);
        let Some(consumer) = self.shard.consumer(Source::Stream) else { return };
        let was_reset = std::mem::take(&mut copier.was_reset);
        let through = &mut copier.book.head.through;
        let forgotten =
            through.take_if(|it| was_reset || !consumer.was_created_at(it.consumer_created));
        copier.book.is_changed |= forgotten.is_some();
        let most = self.most_bookings();
        let age = 2 * self.shard.ack_wait + Duration::from_secs(10);
        let is_held = |key| find(&self.held, key).is_some();
        copier.book.forget_copied(
            most.div_ceil(2).min(MAX_REMEMBERED),
            age,
            copier.pulling_since,
            now,
            is_held,
        );
        copier.room.is_short = false;
        let largest_pack = self.largest_pack(copier.layout.partitions);
        while let Some((&(_, key), &slot)) = copier.waiting.first_key_value() {
            let entry = self.held.get(slot).filter(|entry| entry.steps.has(Step::Call));
            match entry.map(|entry| (entry, copier.book.standing(key))) {
                None | Some((_, Standing::Booked)) => {}
                Some((_, Standing::Copied)) => copier.copied.push(slot),
                _ if self.settings.pipeline.next_layout.is_some() || copier.book.len() >= most => {
                    return;
                }
                Some((entry, _)) if !is_ready(entry) => {
                    let next =
                        copier.waiting.values().filter_map(|it| Some((*it, self.held.get(*it)?)));
                    return Copier::fetch(next, &mut copier.to_fetch);
                }
                Some((entry, _)) => {
                    let parts = copy::parts_needed(&entry.message, max_payload);
                    let (partition, bytes) =
                        (self.partition_for(copier, &entry.message), copy::size(&entry.message));
                    let pack = copier.book.pack_with_room(partition, bytes, largest_pack);
                    let pack = pack.filter(|_| key.source == Source::Stream);
                    let messages = if pack.is_some() { 0 } else { parts + 1 };
                    let Some(bytes) = copier.room.take(Amount { messages, bytes }, now) else {
                        return;
                    };
                    match pack {
                        Some(pack) => copier.book.join(pack, key, bytes),
                        None => copier.book.add(partition, key, parts as u64, bytes, largest_pack),
                    }
                    // One from an earlier consumer says nothing of what this one has yet to bring.
                    if key.source == Source::Stream && entry.ack.is_some() {
                        copier.book.pass(key, consumer.created);
                    }
                }
            }
            copier.waiting.pop_first();
        }
    }
}
