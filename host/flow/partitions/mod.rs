//! Runs a pipeline with partitions on one host: the copier's flow, and one for each partition that
//! the host has. It has the interface of a flow, and like one has no I/O and no clock.
//!
//! `routing.rs` carries inputs to the flows and their outputs out. `owning.rs` starts and stops them.

mod assignment;
mod lanes;
mod looks;
mod owning;
mod pool;
mod routing;
mod share;
mod sharing;

use std::collections::VecDeque;
use std::time::Instant;

pub(super) use lanes::Ticket;
pub(super) use share::Share;

use super::io::Port;
use super::{Budget, Depth, Flow, Input, Now, Output, Role, Settings, Status};
use crate::model::{Amount, Blocker, BlockerKind, State};
use lanes::{COPIER, Lanes};
use looks::Looks;
use owning::Fitness;
use pool::Pool;
use routing::Connections;
use sharing::Sharing;

/// All the flows of a pipeline on a host.
pub enum Flows {
    Whole(Box<Flow>),
    Partitioned(Box<Partitioned>),
}

impl Flows {
    pub fn new(settings: Settings, max_payload: usize, seed: u64, now: Now) -> Self {
        match settings.pipeline.partitions {
            None => Self::Whole(Box::new(Flow::new(settings, max_payload, seed, now))),
            Some(count) => Self::Partitioned(Box::new(Partitioned::new(
                settings,
                count,
                max_payload,
                seed,
                now,
            ))),
        }
    }

    #[inline]
    pub fn handle(&mut self, input: Input, now: Now) {
        match self {
            Self::Whole(flow) => flow.handle(input, now),
            Self::Partitioned(flows) => flows.handle(input, now),
        }
    }

    #[inline]
    pub fn poll(&mut self) -> Option<Output> {
        match self {
            Self::Whole(flow) => flow.poll(),
            Self::Partitioned(flows) => flows.poll(),
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        match self {
            Self::Whole(flow) => flow.next_timeout(),
            Self::Partitioned(flows) => flows.next_timeout(),
        }
    }
}

pub struct Partitioned {
    settings: Settings,
    count: u16,
    max_payload: usize,
    /// That of the partitions' flows together.
    budget: Budget,
    port: Port,
    lanes: Lanes,
    pool: Pool,
    sharing: Sharing,
    fitness: Fitness,
    looks: Looks,
    connections: Connections,
    /// The lanes that await an answer to a flush, oldest first.
    flushes: VecDeque<Ticket>,
    /// Once the host is stopping, when it does so whatever is left.
    exit_at: Option<Instant>,
    /// The partitions that the host last said that it has.
    shown: Vec<u16>,
    is_shown: bool,
    random: fastrand::Rng,
    has_news: bool,
}

impl Partitioned {
    fn new(settings: Settings, count: u16, max_payload: usize, seed: u64, now: Now) -> Self {
        let (budget, lanes) =
            (share::for_partitions(&settings, max_payload), lanes::lane_of(count));
        let ack_wait = settings.pipeline.ack_wait.0;
        let mut new = Self {
            count,
            max_payload,
            budget,
            port: Port::new(now),
            lanes: Lanes::new(lanes),
            pool: Pool::new(&settings, budget, lanes, seed, now.instant),
            sharing: Sharing::new(format!("{seed:016x}"), count, ack_wait, now.instant),
            fitness: Fitness::default(),
            looks: Looks::new(now.instant),
            connections: Connections::default(),
            flushes: VecDeque::new(),
            exit_at: None,
            shown: Vec::new(),
            is_shown: true,
            random: fastrand::Rng::with_seed(seed),
            has_news: true,
            settings,
        };
        new.port.push(Output::Fence(None));
        new.lanes.insert(COPIER, Flow::new(new.settings_of(COPIER), max_payload, seed, now));
        new
    }

    /// The pool makes the batches and keeps the rates, so no flow does.
    fn settings_of(&self, lane: usize) -> Settings {
        let mut settings = self.settings.clone();
        let pipeline = &mut settings.pipeline;
        pipeline.rate = None;
        pipeline.rate_per_host = None;
        let for_each_key = pipeline.key_concurrency() as u64;
        pipeline.per_key.iter_mut().for_each(|per_key| per_key.concurrency = Some(for_each_key));
        pipeline.concurrency *= pipeline.batch_size();
        pipeline.batch = None;
        let Some(partition) = lanes::partition_of(lane) else {
            let budget = share::for_the_copier(&settings);
            return Settings { role: Role::Copier, budget, ..settings };
        };
        pipeline.max_ack_pending = pipeline.partition_max_ack_pending();
        let bytes = settings.budget.bytes / usize::from(self.count);
        let budget = Amount { bytes, ..settings.budget };
        Settings { role: Role::Partition(partition), budget, ..settings }
    }

    fn now(&self) -> Now {
        Now { instant: self.port.now, wall: self.port.wall }
    }

    fn poll(&mut self) -> Option<Output> {
        if std::mem::take(&mut self.has_news) {
            self.advance();
        }
        self.port.next()
    }

    fn next_timeout(&self) -> Option<Instant> {
        let timers = [
            self.lanes.next_timeout(),
            self.pool.call_at(self.port.now),
            self.sharing.next_timeout(),
            self.looks.next_timeout(),
            Some(self.looks.all_at),
            self.exit_at,
        ];
        timers.into_iter().flatten().min()
    }

    fn advance(&mut self) {
        let now = self.now();
        if self.looks.are_all_due(now.instant) {
            self.lanes.wake_all(|_, flow| flow.refresher.request(Depth::Quick));
        }
        self.lanes.wake_due(now.instant);
        self.follow_sharing();
        self.run_rounds();
        for lane in self.pool.end_aborted(&mut self.port) {
            self.lanes.wake(lane);
        }
        self.run_rounds();
        self.feed_starved();
        self.pool.dispatch(&mut self.port);
        self.looks.advance(&mut self.port);
        self.choose_wish();
        self.sharing.advance(&mut self.port);
        self.show_partitions();
        self.lanes.add_up_keys();
        let status = self.status();
        self.port.push(Output::Status(status));
    }

    fn run_rounds(&mut self) {
        while let Some(lane) = self.lanes.next_with_news() {
            self.run_round(lane);
        }
    }

    /// Gives the flows that wait for room a round each, until one still has none.
    fn feed_starved(&mut self) {
        for line in 0..self.lanes.starved.len() {
            while let Some(&first) = self.lanes.starved[line].front() {
                self.lanes.wake(first);
                self.run_rounds();
                if self.lanes.starved[line].front() == Some(&first) {
                    break;
                }
            }
        }
    }

    fn status(&self) -> Status {
        let (load, copier) = (self.lanes.load, self.lanes.get(COPIER));
        let mut held =
            load.inputs + Amount { messages: 0, bytes: load.write_bytes + load.record_bytes };
        held += copier.map_or(Amount::default(), |copier| copier.flow.held.total());
        Status {
            state: self.state(copier.map_or(State::Stopped, |copier| copier.state)),
            blocker: self.blocker(),
            held,
            keys: self.lanes.all_keys.clone(),
            room_for_outputs: self.budget.room_for_outputs(load.write_bytes),
        }
    }

    fn state(&self, copier: State) -> State {
        let any = |state| self.lanes.any_partition_is(state);
        let is_empty = self.lanes.partitions() == 0;
        match (self.exit_at, copier) {
            (Some(at), _) if self.port.now >= at => State::Stopped,
            (Some(_), State::Stopped) if is_empty && self.sharing.has_left() => State::Stopped,
            (Some(_), _) => State::Draining,
            _ if any(State::Running) || any(State::Draining) => State::Running,
            (_, State::Paused) => State::Paused,
            _ if self.sharing.until.is_none() || any(State::Starting) => State::Starting,
            _ if is_empty => copier,
            _ => State::Running,
        }
    }

    fn blocker(&self) -> Option<Blocker> {
        let of_a_flow = self.lanes.blocker().map(|(lane, blocker)| {
            let is_its_own =
                matches!(blocker.kind, BlockerKind::MaxAckPending | BlockerKind::Takeover);
            match lanes::partition_of(lane).filter(|_| is_its_own) {
                Some(partition) => {
                    blocker.kind.because(format!("partition {partition}: {blocker}"))
                }
                None => blocker.clone(),
            }
        });
        let outage = || self.pool.dispatcher.blocker(self.port.now);
        let unowned = self.sharing.unowned.as_ref().filter(|_| self.exit_at.is_none());
        // A partition that nobody runs fills the queue in the end, which blocks the copier.
        let is_the_copiers = self.lanes.blocker().is_some_and(|(lane, it)| {
            lane == COPIER && it.kind == BlockerKind::Full && unowned.is_some()
        });
        let of_all = || self.sharing.trouble.as_ref().or_else(outage).or(unowned).cloned();
        of_a_flow.filter(|_| !is_the_copiers).or_else(of_all)
    }
}

#[cfg(test)]
impl Flows {
    pub(super) fn each(&self) -> Vec<&Flow> {
        match self {
            Self::Whole(flow) => vec![flow],
            Self::Partitioned(flows) => flows.lanes.iter().map(|lane| &lane.flow).collect(),
        }
    }

    /// What they may hold together.
    pub(super) fn budget(&self) -> Budget {
        let mut budget = self.each()[0].held.budget;
        if let Self::Partitioned(flows) = self {
            budget.total += flows.budget.total;
        }
        budget
    }
}
