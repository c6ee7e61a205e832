//! Hosts and a broker on an unreliable network, in virtual time.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::account::{Account, Item, Kind};
use super::agenda::Due;
use super::broker::{Broker, DURABLE, MAX_PAYLOAD, PARTS_GRACE};
use super::canary::Flaw;
use super::host::Host;
use super::requests::Request;
use crate::config::{Config, Mode, Pipeline};
use crate::flow::{Flow, Flows, Input, Now, Role, Settings, Status};
use crate::model::*;
use crate::stored::tally::Tally;

pub const SECOND: Duration = Duration::from_secs(1);

/// Ways to break a host on purpose, which show that each invariant can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    ConfirmRefusedWrites,
    LoseRecords,
    LoseBookings,
    HidePending,
    ShortenLeases,
    HideBlockers,
    HideParked,
    RaiseLimits,
    IgnorePullSizes,
    ForgetPositions,
    HideBacklog,
    HideBookings,
    ForgetKeys,
}

pub struct World {
    pub broker: Broker,
    pub hosts: Vec<Option<Host>>,
    pub database: super::database::Database,
    pub settings: Settings,
    pub random: fastrand::Rng,
    pub start: Instant,
    pub longest_call: Duration,
    pub longest_latency: Duration,
    pub most_in_calls: usize,
    pub service_is_down: bool,
    /// How the canary fails, unless it is sound, and what hosts have said of it.
    pub canary_flaw: Option<Flaw>,
    pub tally: Tally,
    pub is_healed: bool,
    pub shed: usize,
    pub gone: usize,
    pub sabotage: Option<Sabotage>,
    pub is_traced: bool,
    pub agenda: BTreeMap<(Duration, u64), Due>,
    serial: u64,
    /// Until when a stop in progress has had an explanation.
    pub explained_at: Duration,
}

pub fn unreachable() -> Blocker {
    BlockerKind::Broker.because("cannot reach the broker")
}

pub fn parse(settings: &str) -> Option<Pipeline> {
    let source = if settings.contains("'core'") { "subjects = ['in.>']" } else { "stream = 'IN'" };
    let text = format!(
        "[pipelines.p]\nhandler = 'p.wasm'\nallow.publish = ['out.>']\n{source}\n{settings}"
    );
    Some(Config::parse(Path::new(""), &text).ok()?.pipelines["p"].clone())
}

impl World {
    pub fn new(seed: u64, pipeline: Pipeline, hosts: usize, budget: Amount) -> Self {
        let account = Account {
            items: Vec::new(),
            settings: pipeline.clone(),
            disturbed_until: vec![Duration::ZERO; hosts],
            given: vec![Vec::new(); hosts],
            duplicate_window: 120 * SECOND,
            progress_at: Duration::ZERO,
            violation: None,
        };
        let mut world = Self {
            broker: Broker::new(account, seed),
            hosts: (0..hosts).map(|_| None).collect(),
            database: Default::default(),
            most_in_calls: pipeline.concurrency * pipeline.batch_size(),
            settings: Settings {
                name: "p".into(),
                role: crate::flow::Role::Whole,
                namespace: Namespace::default(),
                pipeline,
                handler_digest: String::new(),
                canary: None,
                mask: Mask::default(),
                declared_subjects: vec!["out.*.*".into()],
                drain_timeout: 10 * SECOND,
                parts_grace: PARTS_GRACE,
                budget,
            },
            random: fastrand::Rng::with_seed(seed),
            start: Instant::now(),
            longest_call: SECOND / 10,
            longest_latency: SECOND / 50,
            service_is_down: false,
            canary_flaw: None,
            tally: Tally::default(),
            is_healed: false,
            shed: 0,
            gone: 0,
            sabotage: None,
            is_traced: false,
            agenda: BTreeMap::new(),
            serial: 0,
            explained_at: Duration::ZERO,
        };
        (0..hosts).for_each(|host| world.schedule(Duration::ZERO, Due::Start(host)));
        world
    }

    pub fn clock(&self) -> Now {
        Now { instant: self.start + self.broker.now, wall: Timestamp::UNIX_EPOCH + self.broker.now }
    }

    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn publish(&mut self, kind: Kind, key: u16, dedupe_key: u8, is_replay: bool) -> usize {
        let index = self.broker.account.items.len();
        // Only small messages are packed.
        let is_small = self.settings.pipeline.partitions.is_some() && self.random.u8(..8) > 0;
        let bytes = self.random.usize(..if is_small { 200 } else { MAX_PAYLOAD - 100 });
        let item = Item::new(kind, key, dedupe_key, bytes, self.broker.now);
        self.broker.account.items.push(Item { is_replay, ..item });
        let main =
            if self.settings.pipeline.mode == Mode::Core { Source::Core } else { Source::Stream };
        self.broker.append(if is_replay { Source::Replay } else { main }, index);
        self.explained_at = self.explained_at.max(self.broker.now);
        index
    }

    /// Ends a host's process, and starts another in its place a moment later.
    pub fn restart(&mut self, index: usize) {
        let Some(host) = self.hosts[index].take() else { return };
        let delay = self.latency();
        self.schedule(delay, Due::Request(host.peer(index), Request::Unsubscribe));
        self.broker.consumers[host.consumer].is_deleted |= host.consumer != DURABLE;
        let delay = SECOND.mul_f64(self.random.f64());
        self.schedule(delay, Due::Start(index));
    }

    pub fn start_host(&mut self, index: usize) {
        if let Some(per_key) = &mut self.settings.pipeline.per_key
            && self.sabotage == Some(Sabotage::RaiseLimits)
        {
            per_key.rate = None;
        }
        let is_ephemeral = self.settings.pipeline.mode == Mode::Ephemeral;
        let (settings, seed, now) = (self.settings.clone(), self.random.u64(..), self.clock());
        let flow = match settings.role {
            Role::Whole => Flows::new(settings, MAX_PAYLOAD, seed, now),
            _ => Flows::Whole(Box::new(Flow::new(settings, MAX_PAYLOAD, seed, now))),
        };
        if matches!(flow, Flows::Partitioned(_)) {
            self.broker.add_partitions();
        }
        self.hosts[index] = Some(Host {
            flow,
            process: self.serial(),
            connection: self.serial(),
            consumer: if is_ephemeral { self.broker.add_consumer() } else { DURABLE },
            wants_link: false,
            is_cut_off: false,
            is_short_of_memory: false,
            frozen: None,
            status: Status {
                state: State::Starting,
                blocker: None,
                held: Amount::default(),
                keys: None,
                room_for_outputs: 0,
            },
            undelivered: 0,
            fence: None,
            queued: Default::default(),
            running: Default::default(),
            arrivals: Default::default(),
            wake_at: None,
        });
        self.input(index, Input::Tick);
    }
}
