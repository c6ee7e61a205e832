//! A queue for each key. Every origin feeds the same ones, so none races another for a key.

use std::collections::{BTreeSet, HashMap, VecDeque};

use slotmap::SlotMap;

use crate::config::Key;
use crate::flow::held::{Held, Kind, Slot, State, Wait};
use crate::flow::key;
use crate::flow::keys::Keys;
use crate::model::{ConsumerSnapshot, Id, Source, text};

pub enum Order {
    Any,
    /// The broker keeps it, with one message pending.
    Strict,
    ByKey(KeyQueues),
    /// Under `per_key`, with an order key or without.
    InTurns(Box<Keys>),
}

impl Order {
    pub fn keys(&mut self) -> Option<&mut Keys> {
        if let Self::InTurns(keys) = self { Some(keys) } else { None }
    }

    /// Replays and timers go behind all that an earlier owner had, which may still owe outputs.
    pub fn begin_reading(&mut self, consumer: &ConsumerSnapshot) {
        match self {
            Self::ByKey(queues) => queues.latest = queues.latest.max(consumer.reached),
            Self::InTurns(keys) => keys.begin_reading(consumer),
            Self::Any | Self::Strict => {}
        }
    }

    pub fn as_keys(&self) -> Option<&Keys> {
        if let Self::InTurns(keys) = self { Some(keys) } else { None }
    }
}

/// This many waiting messages of a key that is at work will soon be called.
const NEAR_THE_FRONT: usize = 8;

/// Messages without the key share one queue.
type QueueKey = Option<Id>;

/// A stream sequence, or 0 for one that is put first, and what tells apart the messages that have it.
type Rank = (u64, Source, u64, Slot);

slotmap::new_key_type! {
    /// Names a queue, so that a message's key is looked up only once.
    struct QueueId;
}

pub struct Place {
    pub key: QueueKey,
    queue: QueueId,
    rank: Rank,
}

pub struct KeyQueues {
    key: Key,
    queues: SlotMap<QueueId, Queue>,
    by_key: HashMap<QueueKey, QueueId>,
    /// Queues that have a message waiting and none under way, in the order in which they came to that.
    /// One that has emptied since is skipped when it comes up.
    free: VecDeque<QueueId>,
    /// A replay goes behind this stream sequence, so that a busy key does not starve it.
    latest: u64,
    /// How many waiting messages are near the front of their queues.
    near_the_front: usize,
}

#[derive(Default)]
struct Queue {
    key: QueueKey,
    active: Option<Rank>,
    waiting: BTreeSet<Rank>,
    /// The key as text, once messages have had to wait.
    label: Option<String>,
}

impl Queue {
    fn add(&mut self, rank: Rank, near_the_front: &mut usize) {
        *near_the_front +=
            usize::from(self.waiting.insert(rank) && self.waiting.len() <= NEAR_THE_FRONT);
    }

    fn remove(&mut self, rank: &Rank, near_the_front: &mut usize) {
        *near_the_front -=
            usize::from(self.waiting.remove(rank) && self.waiting.len() < NEAR_THE_FRONT);
    }
}

impl KeyQueues {
    pub fn new(key: Key) -> Self {
        Self {
            key,
            queues: SlotMap::with_key(),
            by_key: HashMap::new(),
            free: VecDeque::new(),
            latest: 0,
            near_the_front: 0,
        }
    }

    /// Returns whether the message has others ahead of it.
    pub fn join(&mut self, slot: Slot, held: &mut Held) -> bool {
        let Some(entry) = held.set_state(slot, State::Queued) else { return false };
        let (source, sequence) = (entry.key.source, entry.key.sequence);
        let position = if source == Source::Stream { sequence } else { self.latest.max(1) };
        self.latest = self.latest.max(position);
        let key = key::hash(&self.key, &entry.message);
        let new = || self.queues.insert(Queue { key, ..Queue::default() });
        let id = *self.by_key.entry(key).or_insert_with(new);
        let place = Place { key, queue: id, rank: (position, source, sequence, slot) };
        let Some(queue) = self.queues.get_mut(id) else { return false };
        let has_others = queue.active.is_some() || !queue.waiting.is_empty();
        if has_others && queue.label.is_none() {
            queue.label = key::text(&self.key, &entry.message).map(|key| text::clip(&key, 100));
        }
        queue.add(place.rank, &mut self.near_the_front);
        if !has_others {
            self.free.push_back(id);
        }
        entry.place = Some(Box::new(place));
        has_others
    }

    /// The oldest message of some free queue, which is then busy.
    pub fn next(&mut self) -> Option<Slot> {
        loop {
            if let Some(queue) = self.queues.get_mut(self.free.pop_front()?) {
                let rank = *queue.active.insert(*queue.waiting.first()?);
                queue.remove(&rank, &mut self.near_the_front);
                return Some(rank.3);
            }
        }
    }

    pub fn leave(&mut self, place: &Place) {
        let Some(queue) = self.queues.get_mut(place.queue) else { return };
        let was_active = queue.active.take_if(|rank| *rank == place.rank).is_some();
        if !was_active {
            queue.remove(&place.rank, &mut self.near_the_front);
        }
        if queue.active.is_some() {
            return;
        }
        if queue.waiting.is_empty() {
            self.by_key.remove(&queue.key);
            self.queues.remove(place.queue);
            // Nothing comes up while the host catches up, however many messages come and go.
            if self.free.len() > 2 * self.queues.len() {
                self.free.retain(|id| self.queues.contains_key(*id));
            }
        } else if was_active {
            self.free.push_back(place.queue);
        }
    }

    /// Puts the holder of a dedupe key first, also before a twin that has the turn and waits. It has
    /// had its turn before, so only replays and messages that were finished can be ahead of it.
    pub fn promote(&mut self, slot: Slot, held: &mut Held) {
        let entry = held.get_mut(slot).filter(|entry| entry.state() == State::Queued);
        let Some(place) = entry.and_then(|entry| entry.place.as_mut()) else { return };
        let Some(queue) = self.queues.get_mut(place.queue) else { return };
        queue.remove(&place.rank, &mut self.near_the_front);
        place.rank.0 = 0;
        queue.add(place.rank, &mut self.near_the_front);
        let id = place.queue;
        let is_twin = |(.., active): &mut Rank| {
            matches!(held.state(*active), Some(State::Delayed(_, Wait::Twin)))
        };
        if let Some(twin) = queue.active.take_if(is_twin) {
            held.set_state(twin.3, State::Queued);
            queue.add(twin, &mut self.near_the_front);
            self.free.push_back(id);
        }
    }

    /// How many waiting messages stand in for a pull. Those behind a retry or deep in a long queue
    /// do not, and none do while too few keys are at work to fill the calls: a pull may find others.
    pub fn soon_called(&self, held: &Held, call_capacity: usize) -> usize {
        let at_work = held.unfinished() + held.count(&[Kind::Writing]);
        self.near_the_front.min(NEAR_THE_FRONT * at_work.saturating_sub(call_capacity))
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
