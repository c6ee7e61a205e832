//! The flows of one pipeline on a host. The copier has lane 0, and partition `n` lane `n + 1`.
//!
//! Only a flow that has news, or whose timer is due, gets a round.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::share::Load;
use crate::flow::outbox::Outbox;
use crate::flow::{Flow, Input, Now};
use crate::model::{Blocker, BlockerKind, KeysStatus, State};

pub const COPIER: usize = 0;

pub fn lane_of(partition: u16) -> usize {
    usize::from(partition) + 1
}

pub fn partition_of(lane: usize) -> Option<u16> {
    lane.checked_sub(1)?.try_into().ok()
}

/// Names a flow, which an answer for an earlier one in its lane must not reach.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub lane: usize,
    serial: u64,
}

impl Ticket {
    pub fn partition(&self) -> Option<u16> {
        partition_of(self.lane)
    }
}

pub struct Lane {
    pub flow: Flow,
    pub ticket: Ticket,
    /// These three are as of its last round.
    pub state: State,
    pub load: Load,
    pub makes_calls: bool,
    wake_at: Option<Instant>,
    has_news: bool,
}

pub struct Lanes {
    /// What the partitions' flows take together.
    pub load: Load,
    /// Lanes that wait for room in the budget, to pull and to fetch, in the order in which they began to.
    pub starved: [VecDeque<usize>; 2],
    lanes: Vec<Option<Box<Lane>>>,
    /// Each lane's next flow takes over the last one's outbox, so that no write's id comes twice.
    outboxes: BTreeMap<usize, Outbox>,
    serial: u64,
    news: VecDeque<usize>,
    timers: BTreeSet<(Instant, usize)>,
    blockers: BTreeMap<usize, Blocker>,
    /// What each partition says under `per_key`, and all of them together.
    keys: BTreeMap<usize, Arc<KeysStatus>>,
    pub all_keys: Option<Arc<KeysStatus>>,
    are_keys_stale: bool,
    /// How many partitions' flows are in each state.
    states: BTreeMap<State, usize>,
}

impl Lanes {
    pub fn new(count: usize) -> Self {
        Self {
            load: Load::default(),
            starved: Default::default(),
            lanes: (0..count).map(|_| None).collect(),
            outboxes: BTreeMap::new(),
            serial: 0,
            news: VecDeque::new(),
            timers: BTreeSet::new(),
            blockers: BTreeMap::new(),
            keys: BTreeMap::new(),
            all_keys: None,
            are_keys_stale: false,
            states: BTreeMap::new(),
        }
    }

    pub fn get(&self, lane: usize) -> Option<&Lane> {
        self.lanes.get(lane)?.as_deref()
    }

    pub fn get_mut(&mut self, lane: usize) -> Option<&mut Lane> {
        self.lanes.get_mut(lane)?.as_deref_mut()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Lane> {
        self.lanes.iter().flatten().map(|lane| &**lane)
    }

    pub fn insert(&mut self, lane: usize, mut flow: Flow) {
        if let Some(outbox) = self.outboxes.remove(&lane) {
            flow.outbox.follow(outbox);
        }
        self.serial += 1;
        self.lanes[lane] = Some(Box::new(Lane {
            flow,
            ticket: Ticket { lane, serial: self.serial },
            state: State::Starting,
            load: Load::default(),
            makes_calls: false,
            wake_at: None,
            has_news: false,
        }));
        *self.states.entry(State::Starting).or_default() += usize::from(lane != COPIER);
        self.wake(lane);
    }

    pub fn remove(&mut self, lane: usize) {
        let Some(gone) = self.lanes[lane].take() else { return };
        self.load.replace(gone.load, Load::default());
        *self.states.entry(gone.state).or_default() -= 1;
        self.blockers.remove(&lane);
        self.are_keys_stale |= self.keys.remove(&lane).is_some();
        self.starved.iter_mut().for_each(|line| line.retain(|it| *it != lane));
        if let Some(at) = gone.wake_at {
            self.timers.remove(&(at, lane));
        }
        self.outboxes.insert(lane, gone.flow.outbox);
    }

    /// The flow gets a round, so it may be changed.
    pub fn wake(&mut self, index: usize) -> Option<&mut Flow> {
        let lane = self.lanes.get_mut(index)?.as_mut()?;
        if !std::mem::replace(&mut lane.has_news, true) {
            self.news.push_back(index);
        }
        Some(&mut lane.flow)
    }

    pub fn wake_all(&mut self, mut change: impl FnMut(usize, &mut Flow)) {
        for lane in 0..self.lanes.len() {
            if let Some(flow) = self.wake(lane) {
                change(lane, flow);
            }
        }
    }

    pub fn tell(&mut self, lane: usize, input: Input, now: Now) {
        if let Some(flow) = self.wake(lane) {
            flow.handle(input, now);
        }
    }

    pub fn tell_all(&mut self, input: impl Fn() -> Input, now: Now) {
        self.wake_all(|_, flow| flow.handle(input(), now));
    }

    pub fn answer(&mut self, ticket: Ticket, input: Input, now: Now) {
        if self.get(ticket.lane).is_some_and(|lane| lane.ticket.serial == ticket.serial) {
            self.tell(ticket.lane, input, now);
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn wake_due(&mut self, now: Instant) {
        while let Some((at, lane)) = self.timers.first().copied()
            && at <= now
        {
            self.timers.pop_first();
            if let Some(lane) = self.get_mut(lane) {
                lane.wake_at = None;
            }
            self.wake(lane);
        }
    }

    pub fn next_with_news(&mut self) -> Option<usize> {
        let index = self.news.pop_front()?;
        if let Some(lane) = self.get_mut(index) {
            lane.has_news = false;
        }
        Some(index)
    }

    /// Takes note of how a flow is after its round.
    pub fn end_round(&mut self, index: usize, state: State, blocker: Option<Blocker>) {
        let Some(lane) = &mut self.lanes[index] else { return };
        let is_stopped = state == State::Stopped;
        match blocker.filter(|_| !is_stopped) {
            Some(blocker) => self.blockers.insert(index, blocker),
            None => self.blockers.remove(&index),
        };
        // A timer that is early costs one round, and moving it later would cost more.
        let wake_at = lane.flow.next_timeout().filter(|_| !is_stopped);
        if let Some(at) = wake_at.filter(|at| lane.wake_at.is_none_or(|set| *at < set)) {
            if let Some(set) = lane.wake_at.replace(at) {
                self.timers.remove(&(set, index));
            }
            self.timers.insert((at, index));
        }
        let before = std::mem::replace(&mut lane.state, state);
        if index == COPIER {
            return;
        }
        let load = lane.flow.taken();
        self.load.replace(std::mem::replace(&mut lane.load, load), load);
        if before != state {
            *self.states.entry(before).or_default() -= 1;
            *self.states.entry(state).or_default() += 1;
        }
        let is_starved = lane.flow.share.as_ref().is_some_and(|share| share.is_starved);
        for (line, waits) in
            self.starved.iter_mut().zip([is_starved, lane.flow.awaits_room_to_fetch()])
        {
            match (line.iter().position(|it| *it == index), waits && !is_stopped) {
                (None, true) => line.push_back(index),
                (Some(place), false) => _ = line.remove(place),
                _ => {}
            }
        }
    }

    pub fn note_keys(&mut self, index: usize, keys: Arc<KeysStatus>) {
        let before = self.keys.insert(index, keys.clone());
        self.are_keys_stale |= before.is_none_or(|before| !Arc::ptr_eq(&before, &keys));
    }

    pub fn add_up_keys(&mut self) {
        if std::mem::take(&mut self.are_keys_stale) {
            let mut all = KeysStatus::merge(self.keys.values().map(|keys| &**keys));
            all.parked.take_if(|_| self.keys.values().any(|keys| keys.parked.is_none()));
            self.all_keys = Some(Arc::new(all));
        }
    }

    /// How many partitions have a flow here.
    pub fn partitions(&self) -> usize {
        self.states.values().sum()
    }

    pub fn any_partition_is(&self, state: State) -> bool {
        self.states.get(&state).is_some_and(|count| *count > 0)
    }

    /// A partition's comes first, since a full queue that blocks the copier may follow from it.
    /// But that queue says more than a crowded consumer: it names the key too, and all partitions wait.
    pub fn blocker(&self) -> Option<(usize, &Blocker)> {
        let mut blockers = self.blockers.range(COPIER + 1..).chain(self.blockers.range(..=COPIER));
        let is_full = self.blockers.get(&COPIER).is_some_and(|it| it.kind == BlockerKind::Full);
        let first = blockers.find(|(_, it)| !is_full || it.kind != BlockerKind::MaxAckPending);
        first.map(|(lane, blocker)| (*lane, blocker))
    }
}
