//! What can happen to hosts and their broker.

use std::time::Duration;

use super::agenda::{Channel, Due};
use super::broker::{DURABLE, Deletion, MAX_PAYLOAD, Sent};
use super::canary::Flaw;
use super::consumer::Consumer;
use super::host::Host;
use super::requests::Request;
use super::world::{SECOND, World, unreachable};
use crate::config::{Mode, Period, Rate};
use crate::flow::{Announcement, Input, Stop};
use crate::model::*;

/// A number names a host.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Stop(usize, Stop),
    Reload { has_new_handler: bool },
    Pause(bool),
    Full(bool),
    Twin(bool),
    ServiceDown(bool),
    ShortOfMemory(usize, bool),
    Key(super::parking::KeyFault),
    Purge,
    PurgeKey(u16),
    Delete,
    Evict,
    ChangeLeader,
    TouchRecords,
    RemakeConsumer,
    Crash(usize),
    Freeze(usize),
    Thaw(usize),
    CutOff(usize),
    Reconnect(usize),
}

impl World {
    /// Strikes now, and ends the fault a while later. Hard faults are those that may cause reruns.
    pub fn strike_at_random(&mut self, may_be_hard: bool) {
        let (host, hosts) = (self.random.usize(..self.hosts.len()), 0..self.hosts.len());
        let faults: Vec<(Fault, Option<Fault>)> = match self.random.u8(..if may_be_hard {
            22
        } else {
            14
        }) {
            0 | 1 => vec![(Fault::Stop(host, Stop::Shutdown), None)],
            2 => hosts.map(|host| (Fault::Stop(host, Stop::Reload), None)).collect(),
            3 => vec![(Fault::Reload { has_new_handler: self.random.bool() }, None)],
            4 | 5 => vec![(Fault::Pause(true), Some(Fault::Pause(false)))],
            6 if self.random.u8(..3) == 0 => {
                [Fault::Twin, Fault::Full].map(|fault| (fault(true), Some(fault(false)))).into()
            }
            6 => vec![(Fault::Full(true), Some(Fault::Full(false)))],
            7 | 8 => vec![(Fault::ServiceDown(true), Some(Fault::ServiceDown(false)))],
            9 => vec![(Fault::ShortOfMemory(host, true), Some(Fault::ShortOfMemory(host, false)))],
            10 if self.random.bool() => vec![(Fault::Purge, None)],
            10 => vec![(Fault::PurgeKey(self.random.u16(..4)), None)],
            11 => vec![(Fault::Delete, None)],
            12 => vec![(Fault::Evict, None)],
            13 if self.settings.pipeline.has_records() && self.random.bool() => {
                vec![(Fault::TouchRecords, None)]
            }
            13 => vec![(Fault::ChangeLeader, None)],
            14 | 19 => vec![(Fault::Crash(host), None)],
            15 | 16 => vec![(Fault::Freeze(host), Some(Fault::Thaw(host)))],
            20 => vec![(Fault::RemakeConsumer, None)],
            17 | 18 => vec![(Fault::CutOff(host), Some(Fault::Reconnect(host)))],
            _ => hosts.map(|host| (Fault::CutOff(host), Some(Fault::Reconnect(host)))).collect(),
        };
        if self.random.u8(..6) == 0 {
            let (flaw, percent) = (self.random.choice(Flaw::ALL).unwrap(), self.random.u8(1..=100));
            self.begin_canary(flaw, percent);
        }
        let length = (5 * SECOND).mul_f64(self.random.f64().powi(2));
        for (fault, end) in faults {
            self.strike(fault);
            if let Some(end) = end {
                self.schedule(length, Due::Fault(end));
            }
        }
    }

    pub fn heal(&mut self) {
        self.is_healed = true;
        self.end_canary();
        self.broker.stores.max_timer_bytes = None;
        self.agenda.retain(|_, due| !matches!(due, Due::Fault(_)));
        let ends = (0..self.hosts.len()).flat_map(|host| {
            [Fault::Thaw(host), Fault::Reconnect(host), Fault::ShortOfMemory(host, false)]
        });
        for fault in ends.chain([
            Fault::Pause(false),
            Fault::Full(false),
            Fault::ServiceDown(false),
            Fault::Twin(false),
            Fault::Key(super::parking::KeyFault::Heal),
        ]) {
            self.strike(fault);
        }
    }

    fn tell(&mut self, index: usize, input: Input) {
        if let Some(host) = &self.hosts[index] {
            self.happen(Due::Input(index, host.process, input));
        }
    }

    pub fn strike(&mut self, fault: Fault) {
        if self.is_traced {
            println!("{:9.3?} {fault:?}", self.broker.now);
        }
        let (now, account) = (self.broker.now, &mut self.broker.account);
        match fault {
            Fault::Freeze(host) | Fault::CutOff(host) => account.disturb(host, Duration::MAX),
            // Its old pulls and its late words can still reach the broker.
            Fault::Crash(host) => account.disturb(host, now + 5 * SECOND),
            Fault::Thaw(host) | Fault::Reconnect(host) if account.disturbed_until[host] > now => {
                let is_other_on = |it: &Host| match fault {
                    Fault::Thaw(_) => it.is_cut_off,
                    _ => it.frozen.is_some(),
                };
                if !self.hosts[host].as_ref().is_some_and(is_other_on) {
                    account.disturb(host, now + 5 * SECOND);
                }
            }
            _ => {}
        }
        let stored = |world: &Self| world.broker.streams[Source::Stream as usize].clone();
        match fault {
            Fault::Stop(host, cause) => self.tell(host, Input::Stop(cause)),
            Fault::Reload { has_new_handler } => {
                let pipeline = &mut self.settings.pipeline;
                pipeline.concurrency = self.random.usize(1..=8);
                pipeline.rate_per_host =
                    Some(Rate { interval: SECOND / 30 }).filter(|_| self.random.u8(..4) == 0);
                pipeline.retry.initial_delay =
                    Period(Duration::from_millis(self.random.u64(..300)));
                self.reload(has_new_handler);
            }
            Fault::Pause(is_paused) => {
                self.broker.is_paused = is_paused;
                self.broker.sent.push(Sent::ToAll(Announcement::Changed));
            }
            Fault::Key(fault) => self.strike_key(fault),
            Fault::Twin(has_twin) => self.broker.has_twin = has_twin,
            Fault::Full(is_full) => self.broker.is_full = is_full,
            Fault::ServiceDown(is_down) => self.service_is_down = is_down,
            Fault::ShortOfMemory(index, is_short) => {
                if let Some(host) = &mut self.hosts[index] {
                    host.is_short_of_memory = is_short;
                }
            }
            Fault::Purge => stored(self)
                .keys()
                .for_each(|sequence| self.broker.delete(*sequence, Deletion::Purge)),
            Fault::PurgeKey(key) => {
                for (sequence, index) in stored(self) {
                    if self.broker.account.items[index].key == key {
                        self.broker.delete(sequence, Deletion::PurgeSubject);
                    }
                }
            }
            Fault::Delete => {
                let stored = stored(self);
                for sequence in self.random.choose_multiple(stored.into_keys(), 3) {
                    self.broker.delete(sequence, Deletion::One);
                }
            }
            Fault::Evict => {
                let stored = stored(self);
                let count = self.random.usize(..=stored.len());
                stored
                    .keys()
                    .take(count)
                    .for_each(|sequence| self.broker.delete(*sequence, Deletion::Evict));
            }
            Fault::ChangeLeader => self.broker.end_pulls(PullStatus::Unserved(unreachable())),
            Fault::TouchRecords => self.broker.touch_records(),
            Fault::RemakeConsumer => self.remake_consumer(),
            Fault::Crash(host) => self.restart(host),
            Fault::Freeze(index) => {
                if let Some(host) = &mut self.hosts[index] {
                    host.frozen.get_or_insert_default();
                }
            }
            Fault::Thaw(index) => {
                let waiting = self.hosts[index].as_mut().and_then(|host| host.frozen.take());
                waiting.into_iter().flatten().for_each(|due| self.happen(due));
            }
            Fault::CutOff(host) => self.cut_off(host),
            Fault::Reconnect(host) => self.reconnect(host),
        }
    }

    /// Someone deletes it, and a host makes it again from its ack floor.
    fn remake_consumer(&mut self) {
        let (now, old) = (self.broker.now, &self.broker.consumers[DURABLE]);
        if self.settings.pipeline.mode != Mode::Durable || now < old.created + 2 * SECOND {
            return;
        }
        let mut new = Consumer::new(old.source, old.policy, old.max_ack_pending);
        new.reached = old.floor();
        new.created = now;
        self.broker.end_pulls(PullStatus::ConsumerDeleted);
        self.broker.consumers[DURABLE] = new;
        // A host that has yet to notice records a hand-back for the old consumer.
        for index in self.broker.streams[Source::Stream as usize].values() {
            self.broker.account.items[*index].wasted += 1;
        }
        for host in 0..self.hosts.len() {
            let until = self.broker.account.disturbed_until[host].max(now + 15 * SECOND);
            self.broker.account.disturb(host, until);
        }
    }

    pub fn reload(&mut self, has_new_handler: bool) {
        let pipeline = &self.settings.pipeline;
        self.most_in_calls = self.most_in_calls.max(pipeline.concurrency * pipeline.batch_size());
        for host in 0..self.hosts.len() {
            let settings = Box::new(self.settings.clone());
            self.tell(host, Input::Reload { settings, has_new_handler });
        }
    }

    /// What the host had sent is lost from some point on, or arrives late. The broker notices later still.
    fn cut_off(&mut self, index: usize) {
        let connection = self.serial();
        let Some(host) = self.hosts[index].as_mut().filter(|host| !host.is_cut_off) else { return };
        let (peer, wants_link) = (host.peer(index), host.wants_link);
        host.is_cut_off = true;
        host.connection = connection;
        let is_sent = |_: &_, due: &mut Due| matches!(due, Due::Request(from, _) if *from == peer);
        let sent: Vec<Due> = self.agenda.extract_if(.., is_sent).map(|(_, due)| due).collect();
        let (kept, delay) =
            (self.random.usize(..=sent.len()), (4 * SECOND).mul_f64(self.random.f64().powi(3)));
        for due in sent.into_iter().take(kept).chain([Due::Request(peer, Request::Unsubscribe)]) {
            self.schedule(delay, due);
        }
        self.tell(index, Input::Writer(WriterEvent::Lost(unreachable())));
        if wants_link {
            self.tell(index, Input::Link(LinkEvent::Lost(unreachable())));
        }
    }

    fn reconnect(&mut self, index: usize) {
        let Some(host) = self.hosts[index].as_mut().filter(|host| host.is_cut_off) else { return };
        host.is_cut_off = false;
        if host.wants_link {
            self.send_to_host(
                index,
                Channel::Link,
                Input::Link(LinkEvent::Opened { max_payload: MAX_PAYLOAD }),
            );
        }
        self.send_to_host(index, Channel::Writes, Input::Writer(WriterEvent::Opened));
        self.send_to_host(index, Channel::Writes, Input::Announced(Announcement::Changed));
    }
}
