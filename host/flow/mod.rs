//! Every decision about a pipeline's messages, with no I/O and no clock.
//!
//! The caller gives [`Flow::handle`] each thing that happens, with the time. It then takes outputs
//! from [`Flow::poll`] until there are none, and carries them out in that order. If nothing happens
//! before [`Flow::next_timeout`], it sends [`Input::Tick`].
//!
//! `message.rs` has the way of one message, from its delivery to its ack. Start there.

mod backlog;
mod canary;
mod copier;
mod dedupe;
mod deletions;
mod dispatch;
mod drain;
mod end;
mod filters;
mod hand_back;
mod held;
mod intake;
mod io;
pub mod key;
mod keys;
mod life_cycle;
mod message;
mod outbox;
mod partitions;
mod records;
mod refresh;
mod refusals;
mod routes;
mod shard;
#[cfg(test)]
mod simulation;
mod status;
mod steps;
mod timers;
pub mod transaction;
mod unpack;
mod upkeep;
mod verdict;
mod waves;
mod window;
mod writes;

use std::sync::Arc;
use std::time::Instant;

pub use canary::{Canary, Ruling, Version, judge};
pub use copier::{Census, Queue, partition_of};
pub use dispatch::Pace;
pub use io::{
    Announcement, Call, Change, Claimant, ControlKey, Depth, Event, Found, Holder, Input, Lookup,
    LookupId, Mark, Now, Output, Role, Settings, Status, Stop,
};
pub use keys::{Errand, Parked};
pub use partitions::Flows;
pub use upkeep::keep_alive_every;
pub use verdict::{Asked, Backoff, Verdict};
pub use window::Budget;

use crate::model::{Blocker, SizeLimits};
use backlog::Backlog;
use copier::{Copier, Gate};
use deletions::Deletions;
use dispatch::Dispatcher;
use end::End;
use hand_back::HandBacks;
use held::Held;
use io::{Asker, Port};
use outbox::Outbox;
use records::Records;
use refresh::Refresher;
use routes::Routes;
use shard::Shard;
use timers::Timers;
use unpack::{Packs, Unopened};
use upkeep::Upkeep;
use waves::Waves;

pub struct Flow {
    settings: Settings,
    port: Port,
    held: Held,
    shard: Shard,
    /// For [`Role::Copier`].
    copier: Option<Box<Copier>>,
    gate: Gate,
    /// These two are for [`Role::Partition`].
    unopened: Unopened,
    packs: Packs,
    dispatcher: Dispatcher,
    outbox: Outbox,
    routes: Routes,
    records: Records,
    timers: Timers,
    waves: Waves,
    end: End,
    hand_backs: HandBacks,
    deletions: Deletions,
    backlog: Backlog,
    refresher: Refresher,
    upkeep: Upkeep,
    backoff: Backoff,
    /// For a partition's flow.
    share: Option<Box<partitions::Share>>,
    sizes: Arc<SizeLimits>,
    /// Whether an input has come since the last [`Self::advance`].
    has_news: bool,
}

impl Flow {
    /// `seed` is for jitter, and for the name under which this host holds the leader lease.
    pub fn new(settings: Settings, max_payload: usize, seed: u64, now: Now) -> Self {
        let mut port = Port::new(now);
        let mut shard = Shard::new(&settings.pipeline, max_payload, seed, &mut port);
        if let Some(keys) = keys::Keys::new(&settings, seed, port.now) {
            shard.order = shard::Order::InTurns(keys);
        }
        Self {
            held: Held::new(Budget::new(&settings, max_payload)),
            shard,
            copier: Copier::new(&settings, seed, port.now),
            gate: Gate::default(),
            unopened: Unopened::default(),
            packs: Packs::default(),
            dispatcher: Dispatcher::new(&settings.pipeline, port.now),
            outbox: Outbox::new(port.now),
            routes: Routes::new(&settings),
            records: Records::new(&settings),
            timers: Timers::new(&settings),
            waves: Waves::default(),
            end: End::default(),
            hand_backs: HandBacks::new(seed),
            deletions: Deletions::default(),
            backlog: Backlog::default(),
            refresher: Refresher::default(),
            upkeep: Upkeep::default(),
            backoff: Backoff::new(settings.pipeline.retry.clone(), seed),
            sizes: Arc::new(SizeLimits { max_payload, streams: Vec::new() }),
            share: None,
            has_news: true,
            settings,
            port,
        }
    }

    pub fn handle(&mut self, input: Input, now: Now) {
        self.has_news = true;
        if self.port.set_time(now) {
            // First, so that a host which was frozen does nothing more on a lease that has ended.
            self.follow_lease();
        }
        match input {
            Input::Tick => {}
            Input::Link(event) => self.on_link(event),
            Input::Returned(call, outcomes) => self.on_return(call, outcomes),
            Input::Writer(event) => self.on_writer(event),
            Input::Found(LookupId(asker), found) => self.on_found(asker, found),
            Input::Announced(announcement) => self.on_announcement(announcement),
            Input::Reload { settings, has_new_handler } => self.reload(*settings, has_new_handler),
            Input::Stop(stop) => self.stop(stop),
        }
    }

    /// The last output of each round is [`Output::Status`].
    pub fn poll(&mut self) -> Option<Output> {
        if std::mem::take(&mut self.has_news) {
            self.advance();
        }
        self.port.next()
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let timers = [
            self.held.next_delay(),
            self.sweep_at(),
            self.outbox.retry_at(),
            self.dispatcher.call_at(&self.held, self.call_policy(), self.port.now),
            self.shard.next_timeout(self.port.now),
            self.hand_backs.next_timeout(),
            self.packs.store_at().filter(|at| *at > self.port.now),
            self.timers.next_timeout(),
            self.shard.order.as_keys().and_then(|keys| keys.next_timeout()),
            self.refresh_at(),
            self.upkeep_at(),
            self.copier.as_ref().and_then(|copier| copier.wake_at),
            self.gate.next_timeout(self.port.now),
            self.own_trouble().map(|(at, _)| at),
        ];
        timers.into_iter().flatten().min()
    }

    /// Does whatever the inputs and the time now allow. Work is done here for many inputs at once.
    fn advance(&mut self) {
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.lease.advance(&mut self.port);
        }
        self.follow_goal();
        self.sweep();
        self.resend_writes();
        self.timers.pass_time(self.port.now);
        self.release_waves();
        self.advance_records();
        self.open_copies();
        self.resume_waiting();
        self.copy();
        self.dispatch();
        self.send_waiting_acks();
        self.shed_waiting();
        self.drain();
        self.advance_record();
        self.pull();
        self.audit();
        self.refresh();
        self.keep_up();
        self.has_news |= self.has_stirred_keys();
        self.has_news |= self.shard.order.as_keys().is_some_and(|keys| keys.has_news());
        let status = self.status();
        self.port.push(Output::Status(status));
    }

    fn on_found(&mut self, asker: Asker, found: Result<Found, Blocker>) {
        match asker {
            Asker::Message(slot, serial) => self.on_lookup(slot, serial, found),
            Asker::Refresher => self.on_refresh(found),
            Asker::Copier(question) => self.on_copier_answer(question, found),
            Asker::Gate(asked_at) => self.on_gate(asked_at, found),
            Asker::Probe => self.on_probe(found),
            Asker::Lease => {
                if let Some(leadership) = self.shard.ownership.leadership_mut() {
                    leadership.lease.on_answer(found, &mut self.port);
                }
                self.follow_lease();
            }
            Asker::Parking(serial) => self.on_errand(serial, found),
            Asker::Record => self.on_record_answer(found),
            Asker::Rate(serial) => self.dispatcher.on_rate_answer(serial, found, self.port.now),
            Asker::Route(subject) => self.on_route(&subject, found),
            Asker::Gaps(consumer) => self.on_gaps(*consumer, found),
            Asker::End(moment) => self.on_next_message(moment, found),
            Asker::Audit(slot) => self.on_audit(slot, found),
            Asker::Leaving => self.shard.phase = shard::Phase::Stopped,
            Asker::Nobody | Asker::Lane(_) => {}
            Asker::Renewal(slot) => self.on_renewal(slot),
        }
    }
}
