//! `per_key`: keys take turns, each within its own limits, and one with too much waiting is parked.
//!
//! A key's messages are in this order: those that have had their turn, those that wait in memory,
//! those that are parked, and those in line to be parked. Whatever changes a key only marks it, and
//! [`Keys::review`] works out once a round what it may do next.

mod cooling;
mod errands;
mod park;
mod queue;
mod report;
mod room;
mod shelf;
mod spans;
mod turns;
mod unpark;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use slotmap::SlotMap;

pub use errands::{Errand, Parked};
pub use queue::Seat;

use super::shard::Phase;
use super::{Flow, Role, Settings};
use crate::config::{Key, PerKey, Pipeline};
use crate::model::{Id, IdBuilder, PausedKeys};
use cooling::Cooling;
use errands::Errands;
use queue::{Queue, QueueId, Tally};
use report::Report;
use room::Room;
use spans::Reading;

/// Messages without the key share one queue.
pub type QueueKey = Option<Id>;

pub struct Keys {
    key: Key,
    limits: Limits,
    /// Only keys that have a message, held or parked.
    queues: SlotMap<QueueId, Queue>,
    by_key: HashMap<QueueKey, QueueId>,
    cooling: Cooling,
    paused: HashSet<Id>,
    pauses_revision: Option<u64>,
    touched: Vec<QueueId>,
    wakes: BTreeSet<(Instant, QueueId)>,
    /// Keys that may have a turn, and those whose turn would be a probe.
    ready: VecDeque<QueueId>,
    probes: VecDeque<QueueId>,
    /// Of all queues, as each was last reviewed.
    tally: Tally,
    /// A replay goes behind this sequence, so that a busy key does not starve it.
    latest: u64,
    gates: Gates,
    reading: Reading,
    errands: Errands,
    room: Room,
    report: Report,
}

#[derive(Clone, Copy)]
struct Limits {
    is_ordered: bool,
    concurrency: usize,
    /// Zero for no rate.
    interval: Duration,
    max_waiting: usize,
}

/// What any key may do now.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Gates {
    /// The host runs, holds every pending message, and knows which keys are parked.
    is_open: bool,
    may_read: bool,
    may_park: bool,
    /// Progress is stored with no wait for more.
    is_draining: bool,
}

impl Limits {
    fn new(settings: &Pipeline, per_key: &PerKey) -> Self {
        Self {
            is_ordered: settings.order.is_some(),
            concurrency: settings.key_concurrency(),
            interval: per_key.rate.map_or(Duration::ZERO, |rate| rate.interval),
            max_waiting: per_key.max_waiting,
        }
    }
}

impl Keys {
    pub fn new(settings: &Settings, seed: u64, now: Instant) -> Option<Box<Self>> {
        let role = Some(settings.role).filter(|role| *role != Role::Copier)?;
        let settings = &settings.pipeline;
        let (per_key, key) = (settings.per_key.as_ref()?, settings.key()?);
        let basis = IdBuilder::default().bytes(&*settings.stream).bytes(key.to_string()).finish();
        Some(Box::new(Self {
            key: key.clone(),
            limits: Limits::new(settings, per_key),
            queues: SlotMap::with_key(),
            by_key: HashMap::new(),
            cooling: Cooling::new(now),
            paused: HashSet::new(),
            pauses_revision: None,
            touched: Vec::new(),
            wakes: BTreeSet::new(),
            ready: VecDeque::new(),
            probes: VecDeque::new(),
            tally: Tally::default(),
            latest: 0,
            gates: Gates::default(),
            reading: Reading::new(basis, role),
            errands: Errands::new(seed),
            room: Room::new(settings.partitions, now),
            report: Report::new(now),
        }))
    }

    /// Whatever waits does so under the new settings.
    pub fn configure(&mut self, settings: &Pipeline, has_new_handler: bool, now: Instant) {
        let Some(per_key) = &settings.per_key else { return };
        self.limits = Limits::new(settings, per_key);
        let interval = self.limits.interval;
        self.cooling.shorten(now + interval);
        for queue in self.queues.values_mut() {
            queue.pace = queue.pace.with_interval(interval, now);
            let longest = if has_new_handler { Duration::ZERO } else { settings.retry.max_delay.0 };
            queue.not_before = queue.not_before.min(now + longest);
        }
        self.touch_all();
    }

    pub fn follow_pauses(&mut self, paused: &PausedKeys) {
        if self.pauses_revision.replace(paused.revision) == Some(paused.revision) {
            return;
        }
        self.report.is_stale = true;
        let paused =
            paused.keys.iter().map(|text| super::key::hash_text(&self.key, text)).collect();
        let before = std::mem::replace(&mut self.paused, paused);
        for key in Vec::from_iter(before.symmetric_difference(&self.paused).copied()) {
            if let Some(queue) = self.by_key.get(&Some(key)).copied().and_then(|id| self.touch(id))
            {
                queue.is_paused = !before.contains(&key);
            }
        }
        // The order of a hash set must not decide whose turn comes first.
        self.touched.sort_unstable();
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let wake = self.wakes.first().map(|(at, _)| *at);
        let timers =
            [wake, self.errands.next_timeout(), self.room.next_timeout(), self.report.at()];
        timers.into_iter().flatten().min()
    }

    pub fn has_news(&self) -> bool {
        !self.touched.is_empty()
    }

    fn touch(&mut self, id: QueueId) -> Option<&mut Queue> {
        let queue = self.queues.get_mut(id)?;
        if !std::mem::replace(&mut queue.is_touched, true) {
            self.touched.push(id);
        }
        Some(queue)
    }

    fn touch_all(&mut self) {
        Vec::from_iter(self.queues.keys()).into_iter().for_each(|id| _ = self.touch(id));
    }

    /// Makes the queue if there is none.
    fn queue_of(&mut self, key: QueueKey, now: Instant) -> QueueId {
        *self.by_key.entry(key).or_insert_with(|| {
            let pace = self.cooling.take(key, self.limits.interval, now);
            let is_paused = key.is_some_and(|key| self.paused.contains(&key));
            self.queues.insert(Queue::new(key, pace, is_paused, now))
        })
    }

    /// Lines a key up for whatever it may do now, and notes when that will next change by itself.
    fn review(&mut self, id: QueueId, now: Instant) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        queue.is_touched = false;
        self.report.is_stale = true;
        let turn_at = queue.turn_at(self.limits);
        if turn_at.is_some_and(|at| at <= now) && !std::mem::replace(&mut queue.is_ready, true) {
            if queue.outage.is_some() { &mut self.probes } else { &mut self.ready }.push_back(id);
        }
        let errand_at = queue.next_errand(self.limits, self.gates, now).map(|(at, _)| at);
        if errand_at.is_some_and(|at| at <= now)
            && let Some(shelf) = &mut queue.shelf
            && !std::mem::replace(&mut shelf.is_due, true)
        {
            self.errands.due.push_back(id);
        }
        let wake_at = turn_at.into_iter().chain(errand_at).filter(|at| *at > now).min();
        if wake_at != queue.wake_at {
            if let Some(at) = std::mem::replace(&mut queue.wake_at, wake_at) {
                self.wakes.remove(&(at, id));
            }
            self.wakes.extend(wake_at.map(|at| (at, id)));
        }
        queue.shrink();
        let tally = queue.tally();
        self.tally.replace(std::mem::replace(&mut queue.counted, tally), tally);
        if queue.is_empty() {
            self.cooling.put(queue.key, queue.pace, now);
            self.by_key.remove(&queue.key);
            self.queues.remove(id);
            // Nothing comes up while the gates are shut, however many keys come and go.
            for line in [&mut self.ready, &mut self.probes] {
                if line.len() > 2 * self.queues.len() + 64 {
                    line.retain(|id| self.queues.contains_key(*id));
                }
            }
        }
    }
}

impl Flow {
    pub(super) fn advance_keys(&mut self) {
        let (now, phase) = (self.port.now, self.shard.phase);
        let may_start = self.shard.may_start();
        let Some(keys) = self.shard.order.keys() else { return };
        let is_open = may_start && keys.errands.is_listed();
        let gates = Gates {
            is_open,
            may_read: is_open && keys.reading.has_passed_spans(),
            may_park: keys.errands.has_room(now) && is_open,
            is_draining: matches!(phase, Phase::Draining(_)),
        };
        if std::mem::replace(&mut keys.gates, gates) != gates {
            keys.touch_all();
        }
        if is_open && !gates.may_read {
            self.refresher.request(super::Depth::Quick);
        }
        while let Some(&(at, id)) = keys.wakes.first().filter(|(at, _)| *at <= now) {
            keys.wakes.remove(&(at, id));
            if let Some(queue) = keys.touch(id) {
                queue.wake_at = None;
            }
        }
        self.review_keys();
        self.give_turns();
        self.review_keys();
        self.make_room();
        self.run_errands();
        self.review_keys();
        self.report_keys();
    }

    fn review_keys(&mut self) {
        let now = self.port.now;
        let Some(keys) = self.shard.order.keys() else { return };
        for id in std::mem::take(&mut keys.touched) {
            let is_over = |queue: &Queue| queue.waiting.len() > keys.limits.max_waiting;
            if keys.queues.get(id).is_some_and(is_over) {
                keys.park(id, false, &mut self.held, now);
            }
            keys.review(id, now);
        }
    }
}
