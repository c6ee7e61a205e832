//! The messages that a pipeline holds, and what they count for.

mod entry;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use slotmap::SlotMap;
use strum::EnumCount;

pub use entry::{Custody, Entry, Fate, Kind, State, Wait};

use super::Budget;
use super::canary::Trial;
use super::steps::{Step, Steps};
use super::writes::Writes;
use crate::model::{AckHandle, Amount, Blocker, Message, MessageKey, Source};

slotmap::new_key_type! {
    /// Names a held message. Slots have generations, so one that was given up matches no other.
    pub struct Slot;
}

/// What the flows of other partitions hold of the same budget.
#[derive(Clone, Copy, Default)]
pub struct Elsewhere {
    pub bytes: usize,
    pub at_work: usize,
}

pub struct Held {
    pub budget: Budget,
    pub elsewhere: Elsewhere,
    /// Memory that outputs and dead letters take.
    pub write_bytes: usize,
    /// A heavier message stays whole, since its stream could not supply it again.
    pub max_reread: Option<usize>,
    /// In the order in which they began to wait for room.
    pub unfetched: std::collections::VecDeque<Slot>,
    entries: SlotMap<Slot, Entry>,
    by_sequence: FxHashMap<(Source, u64), Slot>,
    tally: [[Amount; Kind::COUNT]; Source::ALL.len()],
    inputs: Amount,
    delays: BTreeSet<(Instant, Slot)>,
    /// How many messages have a lookup that failed and has not yet worked, and the latest reason.
    failing: (usize, Option<Blocker>),
}

impl Held {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            elsewhere: Elsewhere::default(),
            write_bytes: 0,
            max_reread: None,
            unfetched: Default::default(),
            entries: SlotMap::with_key(),
            by_sequence: FxHashMap::default(),
            tally: Default::default(),
            inputs: Amount::default(),
            delays: BTreeSet::new(),
            failing: (0, None),
        }
    }

    pub fn insert(
        &mut self,
        key: MessageKey,
        message: Arc<Message>,
        ack: Option<AckHandle>,
        now: Instant,
    ) -> Slot {
        let amount = Amount { messages: 1, bytes: message.weight() };
        self.inputs += amount;
        self.tally[key.source as usize][Kind::Moving as usize] += amount;
        let slot = self.entries.insert(Entry {
            key,
            message,
            ack,
            renewed_at: now,
            custody: Custody::Broker,
            steps: Steps::default(),
            fate: Fate::Open,
            writes: Writes::default(),
            place: None,
            seat: None,
            claim: None,
            tie: None,
            has_receipt: false,
            has_given_way: false,
            trial: Trial::Unseen,
            wrapper: None,
            refund: None,
            waits: 0,
            whole_bytes: self.budget.largest_message,
            bytes: amount.bytes,
            state: State::Moving,
            is_failing: false,
        });
        if key.source != Source::Core {
            self.by_sequence.insert((key.source, key.sequence), slot);
        }
        slot
    }

    pub fn remove(&mut self, slot: Slot) -> Option<Entry> {
        self.set_state(slot, State::Moving);
        self.set_failing(slot, None);
        let entry = self.entries.remove(slot)?;
        let (amount, key) = (Amount { messages: 1, bytes: entry.bytes }, entry.key);
        self.inputs -= amount;
        self.tally[key.source as usize][Kind::Moving as usize] -= amount;
        if let Some(other) = self.by_sequence.remove(&(key.source, key.sequence))
            && other != slot
        {
            // A stream that was made again has given the sequence to another message.
            self.by_sequence.insert((key.source, key.sequence), other);
        }
        Some(entry)
    }

    pub fn get(&self, slot: Slot) -> Option<&Entry> {
        self.entries.get(slot)
    }

    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Entry> {
        self.entries.get_mut(slot)
    }

    pub fn find(&self, source: Source, sequence: u64) -> Option<Slot> {
        self.by_sequence.get(&(source, sequence)).copied()
    }

    pub fn state(&self, slot: Slot) -> Option<State> {
        self.get(slot).map(Entry::state)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Entry)> {
        self.entries.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Slot, &mut Entry)> {
        self.entries.iter_mut()
    }

    /// In stream order.
    pub fn select(&self, matches: impl Fn(&Entry) -> bool) -> Vec<Slot> {
        let matching = self.iter().filter(|(_, entry)| matches(entry));
        let mut found: Vec<_> = matching.map(|(slot, entry)| (entry.key, slot)).collect();
        found.sort_unstable();
        found.into_iter().map(|(_, slot)| slot).collect()
    }

    pub fn set_state(&mut self, slot: Slot, state: State) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(slot)?;
        let tally = &mut self.tally[entry.key.source as usize];
        let amount = Amount { messages: 1, bytes: entry.bytes };
        tally[Kind::from(entry.state) as usize] -= amount;
        tally[Kind::from(state) as usize] += amount;
        if let State::Delayed(until, _) = entry.state {
            self.delays.remove(&(until, slot));
        }
        if let State::Delayed(until, _) = state {
            self.delays.insert((until, slot));
        }
        entry.state = state;
        Some(entry)
    }

    pub fn set_bytes(&mut self, slot: Slot, bytes: usize) {
        let Some(entry) = self.entries.get_mut(slot) else { return };
        let tally = &mut self.tally[entry.key.source as usize][Kind::from(entry.state) as usize];
        tally.bytes = tally.bytes + bytes - entry.bytes;
        self.inputs.bytes = self.inputs.bytes + bytes - entry.bytes;
        entry.bytes = bytes;
    }

    pub fn set_message(&mut self, slot: Slot, message: Message) {
        self.set_bytes(slot, message.weight());
        if let Some(entry) = self.get_mut(slot) {
            entry.message = Arc::new(message);
        }
    }

    /// When bytes run short, keeps only the position of a message that has to wait.
    pub fn drop_payload(&mut self, slot: Slot) {
        if self.max_reread.is_none_or(|most| self.get(slot).is_some_and(|it| it.bytes <= most)) {
            self.drop_any_payload(slot);
        }
    }

    /// The same for a message of any weight, whose fetch may then block the pipeline and say why.
    pub fn drop_any_payload(&mut self, slot: Slot) {
        let is_short = self.inputs.bytes + self.elsewhere.bytes > self.budget.total.bytes / 4;
        let can_fetch = |entry: &&mut Entry| {
            entry.key.source == Source::Stream
                && entry.custody == Custody::Broker
                && !entry.is_stub()
        };
        if is_short && let Some(entry) = self.get_mut(slot).filter(can_fetch) {
            entry.steps.add(Step::Fetch);
            entry.whole_bytes = entry.bytes;
            let stub = entry.message.stub();
            self.set_message(slot, stub);
        }
    }

    /// Notes whether a message's latest lookup failed.
    pub fn set_failing(&mut self, slot: Slot, blocker: Option<Blocker>) {
        let Some(entry) = self.entries.get_mut(slot) else { return };
        let (count, latest) = &mut self.failing;
        *count = *count + usize::from(blocker.is_some()) - usize::from(entry.is_failing);
        entry.is_failing = blocker.is_some();
        if entry.is_failing {
            *latest = blocker;
        }
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.failing.1.as_ref().filter(|_| self.failing.0 > 0)
    }

    pub fn next_delay(&self) -> Option<Instant> {
        self.delays.first().map(|(until, _)| *until)
    }

    /// The delayed messages, soonest first.
    pub fn delayed(&self) -> impl DoubleEndedIterator<Item = (Instant, Slot)> {
        self.delays.iter().copied()
    }

    /// The messages themselves, without their writes.
    pub fn inputs(&self) -> Amount {
        self.inputs
    }

    pub fn total(&self) -> Amount {
        Amount { bytes: self.inputs.bytes + self.write_bytes, ..self.inputs }
    }

    pub fn amount(&self, kinds: &[Kind]) -> Amount {
        Source::ALL.into_iter().map(|source| self.amount_of(source, kinds)).sum()
    }

    pub fn count(&self, kinds: &[Kind]) -> usize {
        self.amount(kinds).messages
    }

    pub fn amount_of(&self, source: Source, kinds: &[Kind]) -> Amount {
        kinds.iter().map(|kind| self.tally[source as usize][*kind as usize]).sum()
    }

    pub fn total_of(&self, source: Source) -> Amount {
        self.tally[source as usize].iter().copied().sum()
    }

    /// Whole messages that will soon leave room.
    pub fn at_work(&self) -> usize {
        self.count(&[Kind::Preparing, Kind::Ready, Kind::Dispatched, Kind::Writing])
    }

    /// Messages that are in a call, or on their way to one.
    pub fn unfinished(&self) -> usize {
        self.count(&[Kind::Unfetched, Kind::Preparing, Kind::Ready, Kind::Dispatched])
    }
}
