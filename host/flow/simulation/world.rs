//! Hosts and a broker on an unreliable network, in virtual time.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::account::{Account, Invariant, Item, Kind, Violation};
use super::broker::{Broker, DURABLE, MAX_PAYLOAD, PARTS_GRACE, Sent};
use super::consumer::{OpenPull, Peer};
use super::faults::Fault;
use super::host::Host;
use crate::config::{Config, Mode, Pipeline};
use crate::flow::{Flow, Found, Input, Lookup, LookupId, Now, Settings, Status};
use crate::model::*;

pub const SECOND: Duration = Duration::from_secs(1);
/// No progress for this much more than the longest retry delay needs a blocker.
const SILENCE: Duration = Duration::from_secs(20);

/// Ways to break a host on purpose, which show that each invariant can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    ConfirmRefusedWrites,
    LoseRecords,
    HidePending,
    HideBlockers,
    IgnorePullSizes,
}

#[derive(Clone, Copy)]
pub enum Channel {
    Link,
    Writes,
}

pub enum Request {
    Pull(Pull),
    Listen,
    Unsubscribe,
    Flush,
    Ack(AckCommand),
    AckDeleted(usize, Vec<u64>, u64),
    Write(WriteId, Arc<Write>),
}

pub enum Due {
    /// For a host's process.
    Input(usize, u64, Input),
    /// For one of its connections.
    Arrival(Peer, Input),
    CallEnd {
        host: usize,
        process: u64,
        serial: u64,
        is_short_of_memory: bool,
    },
    Request(Peer, Request),
    Lookup {
        host: usize,
        process: u64,
        consumer: usize,
        id: LookupId,
        lookup: Lookup,
    },
    /// A heartbeat or the end of a pull.
    PullTimer {
        consumer: usize,
        peer: Peer,
        serial: u64,
        expires_at: Duration,
        heartbeat: Duration,
    },
    Start(usize),
    Fault(Fault),
}

pub struct World {
    pub broker: Broker,
    pub hosts: Vec<Option<Host>>,
    pub settings: Settings,
    pub random: fastrand::Rng,
    pub start: Instant,
    pub longest_call: Duration,
    pub longest_latency: Duration,
    pub most_in_calls: usize,
    pub service_is_down: bool,
    pub is_healed: bool,
    pub shed: usize,
    pub gone: usize,
    pub sabotage: Option<Sabotage>,
    pub is_traced: bool,
    pub agenda: BTreeMap<(Duration, u64), Due>,
    serial: u64,
    /// Until when a stop in progress has had an explanation.
    explained_at: Duration,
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
            duplicate_window: 120 * SECOND,
            progress_at: Duration::ZERO,
            violation: None,
        };
        let mut world = Self {
            broker: Broker::new(account, seed),
            hosts: (0..hosts).map(|_| None).collect(),
            most_in_calls: pipeline.concurrency * pipeline.batch_size(),
            settings: Settings {
                name: "p".into(),
                namespace: Namespace::default(),
                pipeline,
                handler_digest: String::new(),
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

    pub fn latency(&mut self) -> Duration {
        Duration::from_micros(1) + self.longest_latency.mul_f64(self.random.f64().powi(2))
    }

    pub fn schedule(&mut self, delay: Duration, due: Due) {
        let serial = self.serial();
        self.agenda.insert((self.broker.now + delay, serial), due);
    }

    /// The delay of the next thing on one direction of one connection.
    fn delay_on(&mut self, index: usize, lane: usize) -> Option<(Peer, Duration)> {
        let (now, latency) = (self.broker.now, self.latency());
        let host = self.hosts[index].as_mut().filter(|host| !host.is_cut_off)?;
        host.arrivals[lane] = host.arrivals[lane].max(now + latency);
        Some((host.peer(index), host.arrivals[lane] - now))
    }

    pub fn send_to_broker(&mut self, index: usize, channel: Channel, request: Request) {
        if let Some((peer, delay)) = self.delay_on(index, channel as usize) {
            self.schedule(delay, Due::Request(peer, request));
        }
    }

    pub fn send_to_host(&mut self, index: usize, channel: Channel, input: Input) {
        if let Some((peer, delay)) = self.delay_on(index, 2 + channel as usize) {
            self.schedule(delay, Due::Arrival(peer, input));
        }
    }

    fn is_current(&self, peer: Peer) -> bool {
        self.hosts[peer.host].as_ref().is_some_and(|host| host.connection == peer.connection)
    }

    pub fn publish(&mut self, kind: Kind, key: u8, dedupe_key: u8, is_replay: bool) -> usize {
        let index = self.broker.account.items.len();
        self.broker.account.items.push(Item {
            kind,
            key,
            dedupe_key,
            bytes: self.random.usize(..MAX_PAYLOAD - 100),
            is_replay,
            published_at: self.broker.now,
            calls: Vec::new(),
            deliveries: 0,
            holders: Default::default(),
            is_disturbed: false,
            failures: 0,
            wasted: 0,
            outputs: Default::default(),
            letters: Default::default(),
            finished_by: Default::default(),
            is_excused: false,
            reports: Vec::new(),
            is_evicted: false,
            had_last_copy: false,
        });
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

    fn start_host(&mut self, index: usize) {
        let is_ephemeral = self.settings.pipeline.mode == Mode::Ephemeral;
        self.hosts[index] = Some(Host {
            flow: Flow::new(self.settings.clone(), MAX_PAYLOAD, self.random.u64(..), self.clock()),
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

    pub fn run_for(&mut self, span: Duration) -> Result<(), Violation> {
        let end = self.broker.now + span;
        loop {
            self.serve();
            self.watch();
            if let Some(violation) = &self.broker.account.violation {
                return Err(violation.clone());
            }
            let awake = self.hosts.iter().enumerate().filter_map(|(index, host)| {
                Some((host.as_ref().filter(|host| host.frozen.is_none())?.wake_at?, index))
            });
            let (tick, due) = (awake.min(), self.agenda.keys().next().map(|key| key.0));
            let redelivery = self.broker.next_redelivery();
            let next = [tick.map(|it| it.0), due, redelivery].into_iter().flatten().min();
            let Some(next) = next.filter(|next| *next <= end) else {
                self.broker.now = end;
                return Ok(());
            };
            self.broker.now = self.broker.now.max(next);
            if due == Some(next) {
                let (_, due) = self.agenda.pop_first().unwrap();
                self.happen(due);
            } else if let Some((_, host)) = tick.filter(|(at, _)| *at == next) {
                self.input(host, Input::Tick);
            }
        }
    }

    /// Ends every fault, and runs until nothing is left.
    pub fn drain(&mut self) -> Result<(), Violation> {
        self.heal();
        let deadline = self.broker.now + 600 * SECOND;
        while !self.is_drained() || self.statuses().any(|it| it.blocker.is_some()) {
            let (is_in_time, said) =
                (self.broker.now < deadline, || self.statuses().collect::<Vec<_>>());
            let said =
                if is_in_time { String::new() } else { format!("stuck, saying {:?}", said()) };
            self.broker.account.check(Invariant::NeverSilent, is_in_time, |_| said);
            self.run_for(SECOND / 2)?;
        }
        // Nothing tells which core messages were shed, so those that never ran must be as many.
        let account = &mut self.broker.account;
        let unrun = account.items.iter_mut().filter(|it| {
            !(it.is_excused || it.is_disturbed) && it.calls.is_empty() && it.letters.is_empty()
        });
        unrun.take(self.shed).for_each(|item| item.is_excused = true);
        account.ended();
        self.run_for(Duration::ZERO)
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.hosts.iter().flatten().map(|host| &host.status)
    }

    fn is_drained(&self) -> bool {
        let is_arriving =
            |due: &Due| matches!(due, Due::Arrival(_, Input::Link(LinkEvent::Delivered { .. })));
        self.hosts
            .iter()
            .all(|host| host.as_ref().is_some_and(|host| host.status.held == Amount::default()))
            && (0..self.broker.consumers.len()).all(|consumer| self.broker.is_drained(consumer))
            && !self.agenda.values().any(is_arriving)
    }

    /// While there is work and none gets done, some host must say why.
    fn watch(&mut self) {
        let (now, progress_at) = (self.broker.now, self.broker.account.progress_at);
        let is_explained = |host: &Host| {
            host.status.blocker.is_some()
                || matches!(host.status.state, State::Paused | State::Draining)
        };
        if self.hosts.iter().flatten().any(is_explained) {
            self.explained_at = now;
        } else if now
            >= self.explained_at.max(progress_at)
                + self.settings.pipeline.retry.max_delay.0
                + SILENCE
        {
            let said =
                format!("no progress and no blocker: {:?}", self.statuses().collect::<Vec<_>>());
            let is_drained = self.is_drained();
            self.broker.account.check(Invariant::NeverSilent, is_drained, |_| said);
            self.explained_at = now;
        }
    }

    fn serve(&mut self) {
        self.broker.serve();
        for sent in std::mem::take(&mut self.broker.sent) {
            match sent {
                Sent::To(peer, event) if self.is_current(peer) => {
                    self.send_to_host(peer.host, Channel::Link, Input::Link(event))
                }
                Sent::To(..) => {}
                Sent::ToAll(announcement) => {
                    for host in 0..self.hosts.len() {
                        self.send_to_host(host, Channel::Writes, Input::Announced(announcement));
                    }
                }
            }
        }
    }

    pub fn happen(&mut self, due: Due) {
        let addressee = match &due {
            Due::Input(host, process, _) | Due::CallEnd { host, process, .. } => {
                Some((*host, Some(*process)))
            }
            Due::Arrival(peer, _) => Some((peer.host, None)),
            _ => None,
        };
        if let Some((index, process)) = addressee {
            let is_meant = |host: &&mut Host| process.is_none_or(|process| process == host.process);
            let Some(host) = self.hosts[index].as_mut().filter(is_meant) else { return };
            if let Some(waiting) = &mut host.frozen {
                return waiting.push(due);
            }
        }
        match due {
            Due::Input(host, _, input) => self.input(host, input),
            Due::Arrival(peer, input) if self.is_current(peer) => self.input(peer.host, input),
            Due::Arrival(..) => {}
            Due::CallEnd { host, serial, is_short_of_memory, .. } => {
                self.end_call(host, serial, is_short_of_memory)
            }
            Due::Request(peer, request) => self.request(peer, request),
            Due::Lookup { host, process, consumer, id, lookup } => {
                let found = self.look_up(host, consumer, lookup);
                let latency = self.latency();
                self.schedule(latency, Due::Input(host, process, Input::Found(id, found)));
            }
            Due::PullTimer { consumer, peer, serial, expires_at, heartbeat } => {
                let (now, pulls) = (self.broker.now, &mut self.broker.consumers[consumer].pulls);
                let Some(at) = pulls.iter().position(|it| (it.peer, it.serial) == (peer, serial))
                else {
                    return;
                };
                let pull = pulls[at];
                if now >= expires_at {
                    pulls.remove(at);
                    return self.broker.tell(&pull, PullStatus::Ended);
                }
                self.broker.tell(&pull, PullStatus::Heartbeat);
                let timer = Due::PullTimer { consumer, peer, serial, expires_at, heartbeat };
                self.schedule(heartbeat.min(expires_at - now), timer);
            }
            Due::Start(host) => self.start_host(host),
            Due::Fault(fault) => self.strike(fault),
        }
    }

    /// A lookup of a host that is cut off may take effect all the same.
    fn look_up(&mut self, host: usize, consumer: usize, lookup: Lookup) -> Result<Found, Blocker> {
        let is_cut_off = self.hosts[host].as_ref().is_some_and(|host| host.is_cut_off);
        if is_cut_off && self.random.u8(..4) > 0 {
            return Err(unreachable());
        }
        let mut found = self.broker.look_up(lookup, consumer);
        if let (Found::Snapshot(snapshot), Some(Sabotage::HidePending)) =
            (&mut found, self.sabotage)
        {
            snapshot.consumers.iter_mut().for_each(|(_, consumer)| consumer.pending = 0);
        }
        if is_cut_off { Err(unreachable()) } else { Ok(found) }
    }

    fn request(&mut self, peer: Peer, request: Request) {
        let is_current = self.is_current(peer);
        match request {
            Request::Pull(Pull { slot, serial, consumer, amount, expires, heartbeat })
                if is_current =>
            {
                let consumer: usize = consumer.name.parse().unwrap();
                self.broker.consumers[consumer].pulls.push_back(OpenPull {
                    peer,
                    slot,
                    serial,
                    left: amount,
                });
                let (expires_at, heartbeat) = (
                    self.broker.now + expires,
                    if heartbeat.is_zero() { expires } else { heartbeat },
                );
                self.schedule(
                    heartbeat,
                    Due::PullTimer { consumer, peer, serial, expires_at, heartbeat },
                );
            }
            Request::Listen if is_current => self.broker.listeners.push(peer),
            Request::Pull(_) | Request::Listen => {}
            Request::Unsubscribe => self.broker.unsubscribe(peer),
            Request::Flush => self.broker.sent.push(Sent::To(peer, LinkEvent::Flushed)),
            Request::AckDeleted(consumer, sequences, number) => {
                for sequence in sequences {
                    let handle =
                        AckHandle::new(format!("{consumer} {sequence} {number}").as_bytes(), 1, 1);
                    self.broker.hear(&handle.settle(Settlement::Ack));
                }
            }
            Request::Ack(command) => self.broker.hear(&command),
            Request::Write(id, write) => {
                let mut answer = self.broker.store(&write);
                if self.sabotage == Some(Sabotage::ConfirmRefusedWrites) {
                    answer = Answer::Done(1);
                }
                if is_current && self.broker.has_twin && !write.subject.ends_with("stray") {
                    let twins =
                        WriterEvent::Answer(id, Answer::Stored(1, Keeper::new("OUT", "twin")));
                    self.send_to_host(peer.host, Channel::Writes, Input::Writer(twins));
                }
                if is_current {
                    self.send_to_host(
                        peer.host,
                        Channel::Writes,
                        Input::Writer(WriterEvent::Answer(id, answer)),
                    );
                }
            }
        }
    }
}
