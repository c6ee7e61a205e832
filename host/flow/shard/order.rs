//! A queue for each key. Every origin feeds the same ones, so none races another for a key.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Key;
use crate::flow::held::{Held, Slot, State, Wait};
use crate::flow::key;
use crate::model::{Id, Source, text};

pub enum Order {
    Any,
    /// The broker keeps it, with one message pending.
    Strict,
    ByKey(KeyQueues),
}

/// Messages without the key share one queue.
type QueueKey = Option<Id>;

/// A stream sequence, or 0 for one that is put first, and what tells apart the messages that have it.
type Rank = (u64, Source, u64, Slot);

pub struct Place {
    queue: QueueKey,
    rank: Rank,
}

pub struct KeyQueues {
    key: Key,
    queues: BTreeMap<QueueKey, Queue>,
    /// Queues that have a message waiting and none under way.
    free: BTreeSet<QueueKey>,
    /// A replay goes behind this stream sequence, so that a busy key does not starve it.
    latest: u64,
}

#[derive(Default)]
struct Queue {
    active: Option<Rank>,
    waiting: BTreeSet<Rank>,
    /// The key as text, once messages have had to wait.
    label: Option<String>,
}

impl KeyQueues {
    pub fn new(key: Key) -> Self {
        Self { key, queues: BTreeMap::new(), free: BTreeSet::new(), latest: 0 }
    }

    /// Returns whether the message has others ahead of it.
    pub fn join(&mut self, slot: Slot, held: &mut Held) -> bool {
        let Some(entry) = held.set_state(slot, State::Queued) else { return false };
        let (source, sequence) = (entry.key.source, entry.key.sequence);
        let position = if source == Source::Stream { sequence } else { self.latest.max(1) };
        self.latest = self.latest.max(position);
        let place = Place {
            queue: key::hash(&self.key, &entry.message),
            rank: (position, source, sequence, slot),
        };
        let queue = self.queues.entry(place.queue).or_default();
        let has_others = queue.active.is_some() || !queue.waiting.is_empty();
        if has_others && queue.label.is_none() {
            queue.label = key::text(&self.key, &entry.message).map(|key| text::clip(&key, 100));
        }
        queue.waiting.insert(place.rank);
        if !has_others {
            self.free.insert(place.queue);
        }
        entry.place = Some(Box::new(place));
        has_others
    }

    /// The oldest message of some free queue, which is then busy.
    pub fn next(&mut self) -> Option<Slot> {
        let queue = self.queues.get_mut(&self.free.pop_first()?)?;
        queue.active = queue.waiting.pop_first();
        queue.active.map(|(.., slot)| slot)
    }

    pub fn leave(&mut self, place: &Place) {
        let Some(queue) = self.queues.get_mut(&place.queue) else { return };
        if queue.active.take_if(|rank| *rank == place.rank).is_none() {
            queue.waiting.remove(&place.rank);
        }
        if queue.active.is_some() {
            return;
        }
        if queue.waiting.is_empty() {
            self.queues.remove(&place.queue);
            self.free.remove(&place.queue);
        } else {
            self.free.insert(place.queue);
        }
    }

    /// Puts the holder of a dedupe key first, also before a twin that has the turn and waits. It has
    /// had its turn before, so only replays and messages that were finished can be ahead of it.
    pub fn promote(&mut self, slot: Slot, held: &mut Held) {
        let entry = held.get_mut(slot).filter(|entry| entry.state() == State::Queued);
        let Some(place) = entry.and_then(|entry| entry.place.as_mut()) else { return };
        let Some(queue) = self.queues.get_mut(&place.queue) else { return };
        queue.waiting.remove(&place.rank);
        place.rank.0 = 0;
        queue.waiting.insert(place.rank);
        let key = place.queue;
        let is_twin = |(.., active): &mut Rank| {
            matches!(held.state(*active), Some(State::Delayed(_, Wait::Twin)))
        };
        if let Some(twin) = queue.active.take_if(is_twin) {
            held.set_state(twin.3, State::Queued);
            queue.waiting.insert(twin);
            self.free.insert(key);
        }
    }

    pub fn len(&self) -> usize {
        self.queues.len()
    }

    /// The length of the longest queue, and its key unless its messages have none.
    pub fn longest(&self) -> Option<(usize, Option<&str>)> {
        let size = |queue: &Queue| queue.waiting.len() + usize::from(queue.active.is_some());
        self.queues.values().map(|queue| (size(queue), queue.label.as_deref())).max()
    }
}
