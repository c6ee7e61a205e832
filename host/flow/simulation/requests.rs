//! How the broker serves what hosts send it.

use std::sync::Arc;
use std::time::Duration;

use super::agenda::{Channel, Due};
use super::broker::Sent;
use super::consumer::{OpenPull, Peer};
use super::world::{Sabotage, World, unreachable};
use crate::flow::{Found, Input, Lookup};
use crate::model::*;

pub enum Request {
    Pull(Pull),
    Listen,
    Unsubscribe,
    UnsubscribeLane(usize),
    Flush,
    Ack(AckCommand),
    TryAcks,
    AckDeleted(AckPrefix, Vec<u64>, u64),
    Write(WriteId, Arc<Write>),
}

/// The next heartbeat of a pull, or its end.
#[derive(Clone, Copy)]
pub struct PullTimer {
    consumer: usize,
    peer: Peer,
    serial: u64,
    expires_at: Duration,
    heartbeat: Duration,
}

impl World {
    pub fn serve(&mut self) {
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

    /// A lookup of a host that is cut off may take effect all the same.
    pub fn look_up(
        &mut self,
        host: usize,
        consumer: usize,
        lookup: Lookup,
    ) -> Result<Found, Blocker> {
        let is_cut_off = self.hosts[host].as_ref().is_some_and(|host| host.is_cut_off);
        if is_cut_off && self.random.u8(..4) > 0 {
            if let Lookup::Parking(errand) = lookup
                && self.random.bool()
            {
                let delay = Duration::from_secs(4).mul_f64(self.random.f64());
                self.schedule(delay, Due::Errand(host, errand));
            }
            return Err(unreachable());
        }
        let mut found = match lookup {
            Lookup::Parking(errand) => self.run_errand(host, errand)?,
            lookup => self.broker.look_up(lookup, consumer),
        };
        if let (Found::Snapshot(snapshot), Some(Sabotage::HidePending)) =
            (&mut found, self.sabotage)
        {
            snapshot.consumers.iter_mut().for_each(|(_, consumer)| consumer.pending = 0);
        }
        if let (Found::Snapshot(snapshot), Some(Sabotage::HideBacklog)) =
            (&mut found, self.sabotage)
        {
            snapshot.stream.iter_mut().for_each(|stream| stream.last_sequence = 0);
        }
        if let (Found::Record(_, stored), Some(Sabotage::ForgetPositions)) =
            (&mut found, self.sabotage)
        {
            stored.record.applied = None;
        }
        if let (Found::Timed(_, time), Some(Sabotage::HideBookings)) = (&mut found, self.sabotage) {
            *time += Duration::from_secs(self.serial());
        }
        if is_cut_off { Err(unreachable()) } else { Ok(found) }
    }

    pub fn request(&mut self, peer: Peer, request: Request) {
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
                    Due::PullTimer(PullTimer { consumer, peer, serial, expires_at, heartbeat }),
                );
            }
            Request::Listen if is_current => self.broker.listeners.push(peer),
            Request::Pull(_) | Request::Listen => {}
            Request::Unsubscribe => self.broker.unsubscribe(peer),
            Request::UnsubscribeLane(lane) => self.broker.unsubscribe_lane(peer, lane),
            Request::Flush => self.broker.sent.push(Sent::To(peer, LinkEvent::Flushed)),
            Request::Ack(_) | Request::AckDeleted(..) | Request::TryAcks
                if self.broker.denies_acks =>
            {
                let denial =
                    LinkEvent::Denied(None, BlockerKind::Denied.because("acks are denied"));
                self.broker.sent.push(Sent::To(peer, denial));
            }
            Request::TryAcks => {}
            Request::AckDeleted(AckPrefix(consumer), sequences, number) => {
                for sequence in sequences {
                    let handle =
                        AckHandle::new(format!("{consumer} {sequence} {number}").as_bytes(), 1, 1);
                    self.broker.hear(&handle.settle(Settlement::Ack));
                }
            }
            Request::Ack(command) => self.broker.hear(&command),
            Request::Write(_, write) if self.broker.loses(&write) => {}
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
                if is_current && !self.broker.loses(&write) {
                    self.send_to_host(
                        peer.host,
                        Channel::Writes,
                        Input::Writer(WriterEvent::Answer(id, answer)),
                    );
                }
            }
        }
    }

    pub fn on_pull_timer(&mut self, timer: PullTimer) {
        let PullTimer { consumer, peer, serial, expires_at, heartbeat } = timer;
        let (now, pulls) = (self.broker.now, &mut self.broker.consumers[consumer].pulls);
        let Some(at) = pulls.iter().position(|it| (it.peer, it.serial) == (peer, serial)) else {
            return;
        };
        let pull = pulls[at];
        if now >= expires_at {
            pulls.remove(at);
            return self.broker.tell(&pull, PullStatus::Ended);
        }
        self.broker.tell(&pull, PullStatus::Heartbeat);
        self.schedule(heartbeat.min(expires_at - now), Due::PullTimer(timer));
    }
}
