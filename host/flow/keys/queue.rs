//! One key's messages in memory, and when the next of them may have its turn.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::shelf::Shelf;
use super::spans::Places;
use super::{Limits, QueueKey};
use crate::flow::Pace;
use crate::flow::held::Slot;
use crate::model::{Holdup, Source};

/// This many waiting messages of a key that is at work stand in for a pull.
const NEAR_THE_FRONT: usize = 128;
/// A key that is held up for longer has no use for its messages yet.
const SOON: Duration = Duration::from_secs(1);
/// Probes try new messages until this many have been unavailable.
const MAX_SUSPECTS: usize = 16;

slotmap::new_key_type! {
    pub struct QueueId;
}

/// A stream sequence, or the highest number for a parked message, and what tells equals apart.
pub type Rank = (u64, Source, u64, Slot);

/// A message's place with its key, from its arrival until the flow lets it go.
pub struct Seat {
    pub key: QueueKey,
    pub(super) queue: QueueId,
    /// Kept here, since a stub would no longer show that it is a replay.
    pub(super) places: Places,
    pub(super) rank: Rank,
    pub(super) stance: Stance,
    /// For a parked message: its ledger's spell, and its number there.
    pub(super) ticket: Option<(u64, u64)>,
    /// The number of its latest turn among its key's.
    pub(super) turn: u64,
    /// How many turns its key had given when it was last unavailable.
    pub(super) unavailable_at: Option<u64>,
}

impl Seat {
    pub fn holds_up_others(&self) -> bool {
        self.stance != Stance::Aside
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    Waiting,
    /// It waits to be parked.
    InLine,
    Active,
    /// It has given up its turn for a delay.
    Resting,
    /// It waits for another turn.
    Returning,
    /// It holds up no other.
    Aside,
}

pub struct Outage {
    pub rounds: u32,
    /// Only a later turn than this can show that it is over.
    pub since_turn: u64,
    pub reason: String,
}

pub struct Queue {
    pub key: QueueKey,
    pub waiting: BTreeSet<Rank>,
    /// All that neither wait for a first turn nor are in line.
    pub started: BTreeSet<Rank>,
    pub returning: VecDeque<Slot>,
    pub active: usize,
    pub resting: usize,
    pub turns: u64,
    pub latest_success: u64,
    pub pace: Pace,
    /// For a probe, or for a retry of a message that has left memory.
    pub not_before: Instant,
    pub outage: Option<Box<Outage>>,
    pub is_paused: bool,
    pub shelf: Option<Box<Shelf>>,
    /// The rest is the review's.
    pub is_touched: bool,
    pub is_ready: bool,
    pub wake_at: Option<Instant>,
    pub counted: Tally,
}

/// What keys add up to.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Keys that are not parked and are at work, and their waiting messages that will soon be called.
    pub busy: usize,
    pub soon: usize,
    pub probing: usize,
    pub in_line: usize,
    pub parked_keys: usize,
    /// Keys with parked messages in memory.
    pub loaded_keys: usize,
    /// Keys whose progress or whose last page is not known to be stored.
    pub unsaved: usize,
}

impl Tally {
    pub fn replace(&mut self, old: Self, new: Self) {
        *self = Self {
            busy: self.busy + new.busy - old.busy,
            soon: self.soon + new.soon - old.soon,
            probing: self.probing + new.probing - old.probing,
            in_line: self.in_line + new.in_line - old.in_line,
            parked_keys: self.parked_keys + new.parked_keys - old.parked_keys,
            loaded_keys: self.loaded_keys + new.loaded_keys - old.loaded_keys,
            unsaved: self.unsaved + new.unsaved - old.unsaved,
        }
    }
}

impl Queue {
    pub fn new(key: QueueKey, pace: Pace, is_paused: bool, now: Instant) -> Self {
        Self {
            key,
            waiting: BTreeSet::new(),
            started: BTreeSet::new(),
            returning: VecDeque::new(),
            active: 0,
            resting: 0,
            turns: 0,
            latest_success: 0,
            pace,
            not_before: now,
            outage: None,
            is_paused,
            shelf: None,
            is_touched: false,
            is_ready: false,
            wake_at: None,
            counted: Tally::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.started.is_empty() && self.shelf.is_none()
    }

    /// Collections keep memory when they are emptied, which adds up over many parked keys.
    pub fn shrink(&mut self) {
        let is_idle = self.waiting.is_empty() && self.started.is_empty();
        if let Some(shelf) = self.shelf.as_mut().filter(|it| is_idle && it.line.is_empty()) {
            self.waiting = BTreeSet::new();
            self.started = BTreeSet::new();
            self.returning = VecDeque::new();
            shelf.line = BTreeSet::new();
            // With nothing in memory, any page that is not finished will be read again.
            shelf.open_pages.clear();
        }
    }

    pub fn add(&mut self, seat: &Seat) {
        match (seat.stance, &mut self.shelf) {
            (Stance::InLine, Some(shelf)) => shelf.line.insert(seat.rank),
            (Stance::Waiting | Stance::InLine, _) => self.waiting.insert(seat.rank),
            _ => self.started.insert(seat.rank),
        };
        match seat.stance {
            Stance::Active => self.active += 1,
            Stance::Resting => self.resting += 1,
            Stance::Returning => self.returning.push_back(seat.rank.3),
            _ => {}
        }
    }

    pub fn remove(&mut self, seat: &Seat) {
        match (seat.stance, &mut self.shelf) {
            (Stance::InLine, Some(shelf)) => shelf.line.remove(&seat.rank),
            (Stance::Waiting | Stance::InLine, _) => self.waiting.remove(&seat.rank),
            _ => self.started.remove(&seat.rank),
        };
        match seat.stance {
            Stance::Active => self.active -= 1,
            Stance::Resting => self.resting -= 1,
            Stance::Returning => {
                let index = self.returning.iter().position(|slot| *slot == seat.rank.3);
                index.and_then(|index| self.returning.remove(index));
            }
            _ => {}
        }
    }

    pub fn shift(&mut self, seat: &mut Seat, stance: Stance) {
        self.remove(seat);
        seat.stance = stance;
        self.add(seat);
    }

    /// Whether a message that has had no turn yet may be next.
    pub fn takes_new(&self, limits: Limits) -> bool {
        match limits.is_ordered {
            true => self.resting + self.returning.len() == 0,
            false => self.resting < limits.max_waiting && self.returning.len() < MAX_SUSPECTS,
        }
    }

    /// Every other probe is with a new message, in case only the earlier ones are unavailable.
    pub fn next(&self, limits: Limits) -> Option<Slot> {
        let new = self.waiting.first().filter(|_| self.takes_new(limits)).map(|rank| rank.3);
        let again = self.returning.front().copied();
        match &self.outage {
            Some(outage) if outage.rounds % 2 == 1 => new.or(again),
            _ => again.or(new),
        }
    }

    pub fn free_at(&self) -> Instant {
        self.not_before.max(self.pace.next_at())
    }

    pub fn turn_at(&self, limits: Limits) -> Option<Instant> {
        let most = if self.outage.is_some() { 1 } else { limits.concurrency };
        let may_start = !self.is_paused && self.active < most && self.next(limits).is_some();
        may_start.then(|| self.free_at())
    }

    /// Whether more than other messages' calls keeps it waiting.
    pub fn is_held_up(&self, limits: Limits, now: Instant) -> bool {
        self.is_paused
            || self.outage.is_some()
            || self.free_at() > now + SOON
            || self.resting > 0 && (self.waiting.is_empty() || !self.takes_new(limits))
    }

    pub fn holdup(&self, limits: Limits, now: Instant) -> Holdup {
        let only_rests = self.waiting.is_empty() && self.returning.is_empty();
        match () {
            _ if self.is_paused => Holdup::Paused,
            _ if self.outage.is_some() => Holdup::Unavailable,
            _ if self.not_before > now => Holdup::Retry,
            _ if self.resting > 0 && (only_rests || !self.takes_new(limits)) => Holdup::Retry,
            _ if self.pace.next_at() > now => Holdup::Rate,
            _ if self.active >= limits.concurrency => Holdup::Concurrency,
            _ => Holdup::Turn,
        }
    }

    pub fn tally(&self) -> Tally {
        let shelf = self.shelf.as_deref();
        let is_busy =
            shelf.is_none() && self.outage.is_none() && (self.active > 0 || self.is_ready);
        Tally {
            busy: is_busy.into(),
            soon: if is_busy { self.waiting.len().min(NEAR_THE_FRONT) } else { 0 },
            probing: (self.outage.is_some() && self.active > 0).into(),
            in_line: shelf.map_or(0, |shelf| shelf.line.len()),
            parked_keys: shelf.is_some().into(),
            loaded_keys: shelf.is_some_and(|shelf| shelf.loaded > 0).into(),
            unsaved: shelf.is_some_and(Shelf::is_unsaved).into(),
        }
    }
}
