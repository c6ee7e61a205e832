//! Turns delivered copies back into the messages that they carry, in the queue's order.
//!
//! An entry's `key` and `ack` are then the copy's, and its `message` is the original. A pack stays an
//! entry too, which the broker counts and hears from, and each of its members gets one more. So that
//! these have sequences of their own, a partition's flow multiplies those of the queue by [`STRIDE`].
//!
//! `progress.rs` decides when a pack is acked.

mod progress;

use std::collections::BTreeMap;

pub use progress::{Checkpoint, Packs};

use super::held::{Custody, Entry, Fate, Slot, State};
use super::steps::{self, Step, Steps};
use super::{Claimant, Flow, Lookup, Role};
use crate::model::{AckHandle, ConsumerSnapshot, Message, MessageKey, Position, Source};
use crate::stored::copy::{self, Content};

const STRIDE: u64 = copy::MAX_PACKED as u64 + 1;
const FETCHES_AT_ONCE: usize = 64;

/// Where the copy of a message is stored.
pub struct Wrapper {
    pub position: Position,
    /// Matches its parts, if it has any.
    pub parts: Option<String>,
    pub is_pack: bool,
}

/// Copies that are not open yet. A host then holds as few entries as the broker has pending.
#[derive(Default)]
pub struct Unopened {
    copies: BTreeMap<MessageKey, Slot>,
    /// Whether the first waits for `max_ack_pending` to have room for its members.
    is_held_up: bool,
    /// How many messages the last one had.
    last_size: usize,
}

impl Unopened {
    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    /// How many messages the next copies are likely to have.
    pub fn usual_size(&self) -> usize {
        self.last_size.max(1)
    }
}

fn pack_of(member: MessageKey) -> MessageKey {
    MessageKey { sequence: member.sequence / STRIDE * STRIDE, ..member }
}

impl Entry {
    fn is_pack(&self) -> bool {
        self.wrapper.as_ref().is_some_and(|wrapper| wrapper.is_pack)
    }

    /// Its place in its pack, from 0.
    pub fn member(&self) -> Option<usize> {
        self.wrapper.as_ref().and((self.key.sequence % STRIDE).checked_sub(1)).map(|it| it as usize)
    }

    /// Whether the broker has a delivery of it pending. A member's handle only stands for its pack's.
    pub fn has_own_ack(&self) -> bool {
        self.ack.is_some() && self.member().is_none()
    }

    /// How to get the whole message that this stub, replay or advisory stands for.
    pub fn fetch(&self) -> Lookup {
        match &self.wrapper {
            Some(wrapper) => Lookup::FetchCopy {
                position: wrapper.position.clone(),
                member: self.member(),
                attempt: self.message.attempt,
            },
            None => Lookup::Fetch(self.key.source, self.message.clone(), self.whole_bytes),
        }
    }

    /// A member's hand-backs are counted from its pack's attempt, as if that were its next delivery.
    fn handle_for_a_member(&self) -> Option<AckHandle> {
        let deliveries = self.message.attempt.saturating_sub(1);
        self.ack.as_ref().map(|ack| AckHandle::new(b"", deliveries, ack.number))
    }
}

impl Flow {
    pub(super) fn delivers_copies(&self, source: Source) -> bool {
        source == Source::Stream && matches!(self.settings.role, Role::Partition(_))
    }

    /// How many of the flow's sequences one of the source's stream stands for.
    pub(super) fn stride(&self, source: Source) -> u64 {
        if self.delivers_copies(source) { STRIDE } else { 1 }
    }

    /// The consumer in the flow's sequences.
    pub(super) fn in_strides(&self, source: Source, it: &ConsumerSnapshot) -> ConsumerSnapshot {
        let stride = self.stride(source);
        let end_of = |sequence: u64| sequence.saturating_mul(stride).saturating_add(stride - 1);
        ConsumerSnapshot { reached: end_of(it.reached), floor: end_of(it.floor), ..it.clone() }
    }

    /// The consumer as if it had delivered only what is open, and each member by itself.
    pub(super) fn as_opened(&self, it: &ConsumerSnapshot) -> ConsumerSnapshot {
        let mut consumer = it.clone();
        consumer.backlog += self.unopened.copies.len() as u64;
        if self.packs.len() > 0 || self.unopened.is_held_up {
            consumer.pending = consumer.pending.max(self.opened() as u64);
            consumer.max_ack_pending = Some(self.max_pending());
        }
        consumer
    }

    fn opened(&self) -> usize {
        let others = self.unopened.copies.len() + self.packs.len();
        self.held.total_of(Source::Stream).messages.saturating_sub(others)
    }

    /// Asks whether a pending message is still stored.
    pub(super) fn exists(&self, claimant: Claimant) -> Lookup {
        if claimant.source == Source::Parked {
            return self.page_exists(claimant);
        }
        let consumer = self.shard.consumer(claimant.source);
        match consumer.filter(|_| self.delivers_copies(claimant.source)) {
            Some(it) => Lookup::CopyExists(it.name.stream.clone(), claimant.sequence / STRIDE),
            None => Lookup::Exists(claimant),
        }
    }

    pub(super) fn unpack(&mut self, slot: Slot) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        let (key, position) = (entry.key, entry.message.position.clone());
        let wrapper =
            |parts, is_pack| position.map(|it| Box::new(Wrapper { position: it, parts, is_pack }));
        entry.steps.add(Step::Open);
        match copy::decode(&entry.message) {
            Content::Blank => return self.conclude(slot, Fate::FinishedBefore, Vec::new()),
            Content::Whole(message) => {
                entry.wrapper = wrapper(None, false);
                self.held.set_message(slot, *message);
            }
            Content::InParts(parts) => {
                entry.wrapper = wrapper(Some(parts.filter()), false);
                entry.whole_bytes = parts.bytes;
                entry.steps.add(Step::Fetch);
            }
            Content::Pack(_) => entry.wrapper = wrapper(None, true),
        }
        if self.packs.has_opened(key) {
            // Only its ack was lost.
            return self.conclude(slot, Fate::FinishedBefore, Vec::new());
        }
        self.unopened.copies.insert(key, slot);
        self.held.set_state(slot, State::Queued);
        if self.unopened.is_held_up || !self.shard.may_start() {
            self.held.drop_payload(slot);
        }
    }

    /// Opens the copies that are next, unless an earlier one may be missing.
    pub(super) fn open_copies(&mut self) {
        self.unopened.is_held_up = false;
        while let Some((&key, &slot)) = self.unopened.copies.first_key_value()
            && self.shard.may_start()
        {
            let Some(entry) = self.held.get(slot).filter(|it| it.steps.has(Step::Open)) else {
                self.unopened.copies.pop_first();
                continue;
            };
            let is_pack = entry.is_pack();
            self.unopened.is_held_up = self.opened() >= self.max_pending();
            if self.unopened.is_held_up {
                return;
            }
            let is_finished = !is_pack && self.hand_backs.is_finished(key);
            if entry.is_stub() && !is_finished {
                return self.fetch_unopened();
            }
            self.unopened.copies.pop_first();
            self.packs.note_opened(key);
            self.unopened.last_size = 1;
            match (is_pack, is_finished) {
                (true, _) => self.open_pack(slot, key),
                (_, true) => self.conclude(slot, Fate::FinishedBefore, Vec::new()),
                _ => self.complete_step(slot, Step::Open),
            }
        }
    }

    fn fetch_unopened(&mut self) {
        let partitions = usize::from(self.settings.pipeline.partitions.unwrap_or(1));
        let (room, mut bytes) = (self.held.budget.total.bytes / 16 / partitions, 0);
        for slot in Vec::from_iter(self.unopened.copies.values().take(FETCHES_AT_ONCE).copied()) {
            let Some(entry) = self.held.get(slot).filter(|_| bytes <= room) else { continue };
            bytes += if entry.is_stub() { entry.whole_bytes } else { entry.bytes() };
            if entry.is_stub() && entry.state() == State::Queued {
                self.proceed(slot);
            }
        }
    }

    /// The members of an unopened pack that only this host has. Each needs a dead letter of its own.
    pub(super) fn open_last_copy(&mut self, slot: Slot) -> Vec<Slot> {
        let is_last_copy = self.held.get(slot).is_some_and(|entry| {
            entry.is_pack()
                && entry.steps.has(Step::Open)
                && !entry.is_stub()
                && matches!(entry.custody, Custody::Host { .. })
        });
        if is_last_copy { self.admit_members(slot).1 } else { Vec::new() }
    }

    /// Returns the pack's size, and its unfinished members.
    fn admit_members(&mut self, slot: Slot) -> (usize, Vec<Slot>) {
        let Some(entry) = self.held.set_state(slot, State::Opened) else { return (0, Vec::new()) };
        (entry.steps, entry.fate) = (Steps::default(), Fate::FinishedBefore);
        let (key, copy) = (entry.key, entry.message.clone());
        self.held.set_message(slot, copy.stub());
        let messages = match copy::decode(&copy) {
            Content::Pack(pack) => Vec::from_iter(pack.messages(&copy)),
            _ => Vec::new(),
        };
        let size = messages.len();
        let mut members = Vec::with_capacity(size);
        for (sequence, message) in (key.sequence + 1..).zip(messages) {
            members.extend(self.admit_member(slot, MessageKey { sequence, ..key }, message));
        }
        (size, members)
    }

    fn open_pack(&mut self, slot: Slot, key: MessageKey) {
        let (size, members) = self.admit_members(slot);
        self.unopened.last_size = size;
        if members.is_empty() {
            return self.conclude(slot, Fate::FinishedBefore, Vec::new());
        }
        self.packs.add(key, slot, size, members.len());
        self.renew_members(slot);
        for member in members {
            if self.held.state(member) == Some(State::Moving) {
                self.proceed(member);
            }
        }
    }

    /// `None` if it is finished.
    fn admit_member(&mut self, pack: Slot, key: MessageKey, mut message: Message) -> Option<Slot> {
        // One that was kept when its consumer went goes on from where it is.
        let kept = self.held.find(key.source, key.sequence);
        let kept = kept.filter(|slot| self.held.get(*slot).is_some_and(|it| it.key == key));
        if kept.is_some() || self.hand_backs.is_finished(key) {
            return kept;
        }
        let pack = self.held.get(pack)?;
        let refund =
            self.note_of(key, pack.ack.as_ref().is_some_and(|it| it.deliveries > 1)).refund;
        message.attempt = message.attempt.saturating_add_signed(refund.saturating_neg()).max(1);
        let (custody, position) = (pack.custody, pack.wrapper.as_ref()?.position.clone());
        let slot = self.held.insert(key, message.into(), None, self.port.now);
        let entry = self.held.get_mut(slot)?;
        entry.wrapper = Some(Box::new(Wrapper { position, parts: None, is_pack: false }));
        (entry.steps, entry.custody, entry.refund) =
            (steps::at_admission(key.source), custody, Some(refund));
        Some(slot)
    }

    /// For each delivery of a pack that is open: its members can be handed back with it.
    pub(super) fn renew_members(&mut self, pack: Slot) {
        let Some(key) = self.held.get(pack).map(|pack| pack.key) else { return };
        for sequence in (key.sequence + 1..).take(self.packs.size_of(key)) {
            let Some(slot) = self.held.find(key.source, sequence) else { continue };
            let handle = self.held.get(pack).and_then(Entry::handle_for_a_member);
            if let Some(member) = self.held.get_mut(slot).filter(|it| pack_of(it.key) == key) {
                member.ack = handle;
            }
        }
    }

    /// For an entry that has left the flow.
    pub(super) fn forget_copy(&mut self, entry: &Entry, was_finished: bool) {
        if self.delivers_copies(entry.key.source) {
            self.unopened.copies.remove(&entry.key);
            self.has_news |= self.unopened.is_held_up;
            self.packs.remove(entry.key, was_finished || entry.custody != Custody::Broker);
        }
    }

    pub(super) fn free_copy(&mut self, slot: Slot) {
        let wrapper = self.held.get(slot).and_then(|entry| entry.wrapper.as_deref());
        if let Some(Wrapper { position, parts: Some(filter), .. }) = wrapper {
            self.look_up(slot, Lookup::FreeCopy(position.stream.clone(), filter.clone()));
        }
    }
}
