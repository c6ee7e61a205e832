//! What is due when: the network's delays, and the passing of virtual time.

use std::time::Duration;

use super::account::Violation;
use super::consumer::Peer;
use super::faults::Fault;
use super::host::Host;
use super::requests::{PullTimer, Request};
use super::world::World;
use crate::flow::{Input, Lookup, LookupId};

#[derive(Clone, Copy)]
pub enum Channel {
    Link,
    Writes,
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
    /// It reaches the broker long after its host has given it up.
    Errand(usize, crate::flow::Errand),
    PullTimer(PullTimer),
    Start(usize),
    Fault(Fault),
}

impl World {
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

    pub fn is_current(&self, peer: Peer) -> bool {
        self.hosts[peer.host].as_ref().is_some_and(|host| host.connection == peer.connection)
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
            Due::Errand(host, errand) => _ = self.run_errand(host, errand),
            Due::PullTimer(timer) => self.on_pull_timer(timer),
            Due::Start(host) => self.start_host(host),
            Due::Fault(fault) => self.strike(fault),
        }
    }
}
