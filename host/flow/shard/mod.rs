//! A set of keys with one owner, and where their messages come from. Each flow has one.

mod acks;
mod catch_up;
mod lease;
mod link;
mod order;
mod origin;
mod ownership;
mod phase;

use std::time::{Duration, Instant};

pub use lease::{Standing, lease_term, safe_part};
pub use order::{Order, Place};
pub use origin::Listening;
pub use ownership::PATIENCE;
pub use phase::{Drain, Phase, Reason, Stage, Stopping};

use super::held::{Entry, Held, Slot};
use super::io::Port;
use crate::config::{self, Ack, Mode, Pipeline};
use crate::model::{ConsumerSnapshot, Source};
use acks::{Acks, Due};
use link::Link;
use order::KeyQueues;
use origin::Origin;
use ownership::Ownership;

pub struct Shard {
    pub phase: Phase,
    /// When it last stopped running.
    pub drain_began: Instant,
    pub stopping: Option<Stopping>,
    /// Whether `caddis pause` holds, once that is known.
    pub is_paused: Option<bool>,
    pub link: Link,
    pub ownership: Ownership,
    pub order: Order,
    origins: [Origin; Source::ALL.len()],
    /// The shortest of its consumers', since one sweep renews every ack deadline.
    pub ack_wait: Duration,
    pub swept_at: Instant,
    /// A failure on this delivery is a message's last.
    pub max_deliveries: u32,
    /// Whether the main source can deliver a message again.
    pub has_retries: bool,
    /// Whether a call's outputs are stored one by one.
    pub keeps_order: bool,
    /// Whether the consumer goes when the host stops.
    pub is_ephemeral: bool,
}

impl Shard {
    pub fn new(settings: &Pipeline, max_payload: usize, seed: u64, port: &mut Port) -> Self {
        let origin = |source| {
            let acks = match (source, settings.ack) {
                (Source::Stream, Ack::All) => Acks::Cumulative(Default::default()),
                (Source::Stream, Ack::None) | (Source::Core | Source::Parked, _) => Acks::Never,
                _ => Acks::Each(Vec::new()),
            };
            let listens = source == Source::Core && settings.mode == Mode::Core;
            Origin::new(source, acks, if listens { Listening::Wanted } else { Listening::Never })
        };
        let mut shard = Self {
            phase: Phase::Starting,
            drain_began: port.now,
            stopping: None,
            is_paused: None,
            link: Link::new(max_payload),
            ownership: Ownership::new(settings, seed, port),
            order: match &settings.order {
                Some(config::Order::By(key)) => Order::ByKey(KeyQueues::new(key.clone())),
                Some(config::Order::Strict) => Order::Strict,
                None => Order::Any,
            },
            origins: Source::ALL.map(origin),
            ack_wait: settings.ack_wait.0,
            swept_at: port.now,
            max_deliveries: 1,
            has_retries: settings.has_retries(),
            keeps_order: settings.order.is_some(),
            is_ephemeral: settings.mode == Mode::Ephemeral,
        };
        shard.follow_consumers(settings);
        if !settings.has_one_active_host() {
            // Beside the first snapshot, which saves a start some round trips.
            shard.link.connect(port);
        }
        shard
    }

    /// Ack deadlines and attempts follow the consumers' live settings, not the file's.
    pub fn follow_consumers(&mut self, settings: &Pipeline) {
        let acked = self.origins.iter().filter(|origin| origin.acks.needs_handle());
        let waits = acked.filter_map(|origin| Some(origin.consumer.as_ref()?.ack_wait));
        self.ack_wait = waits.fold(settings.ack_wait.0, Duration::min);
        let limit = self.consumer(Source::Stream).and_then(|consumer| consumer.max_deliver);
        self.max_deliveries = if self.has_retries { limit.unwrap_or(u32::MAX) } else { 1 };
    }

    pub fn origin(&self, source: Source) -> &Origin {
        &self.origins[source as usize]
    }

    pub fn origin_mut(&mut self, source: Source) -> &mut Origin {
        &mut self.origins[source as usize]
    }

    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.origins.iter()
    }

    pub fn acks(&mut self, source: Source) -> &mut Acks {
        &mut self.origin_mut(source).acks
    }

    pub fn consumer(&self, source: Source) -> Option<&ConsumerSnapshot> {
        self.origin(source).consumer.as_ref()
    }

    /// Everything of the source up to this sequence is settled.
    pub fn floor(&self, source: Source) -> u64 {
        self.consumer(source).map_or(0, |consumer| consumer.floor)
    }

    /// Whether this host must hold every pending message.
    pub fn is_exclusive(&self) -> bool {
        matches!(self.ownership, Ownership::Exclusive(_))
    }

    /// Whether messages that wait will go back to the broker.
    pub fn is_handing_back(&self) -> bool {
        self.has_retries && matches!(self.phase, Phase::Draining(_))
    }

    /// Whether no other host ever reads the source's consumer.
    pub fn is_private(&self, source: Source) -> bool {
        self.is_ephemeral && source == Source::Stream
    }

    /// Whether the record of hand-backs that this host has is the last word on the source.
    pub fn knows_hand_backs(&self, source: Source) -> bool {
        self.is_private(source) || self.ownership.leadership().is_some()
    }

    /// Forgets every pull and subscription.
    pub fn forget_pulls(&mut self) {
        self.origins.iter_mut().for_each(Origin::forget_pulls);
    }

    pub fn enqueue(&mut self, slot: Slot, held: &mut Held) {
        if let Order::ByKey(queues) = &mut self.order
            && (queues.join(slot, held) || self.ownership.catching_up_since().is_some())
        {
            held.drop_payload(slot);
        }
    }

    pub fn dequeue(&mut self, entry: &mut Entry) {
        if let (Order::ByKey(queues), Some(place)) = (&mut self.order, entry.place.take()) {
            queues.leave(&place);
        } else if let Order::InTurns(keys) = &mut self.order {
            keys.pass(entry);
        }
    }

    /// No key moves on while an earlier message of it may be missing, or in a drain.
    pub fn may_start(&self) -> bool {
        matches!(self.phase, Phase::Running) && self.ownership.catching_up_since().is_none()
    }

    pub fn next_turn(&mut self) -> Option<Slot> {
        let may_start = self.may_start();
        let Order::ByKey(queues) = &mut self.order else { return None };
        may_start.then(|| queues.next())?
    }

    pub fn promote(&mut self, slot: Slot, held: &mut Held) {
        if let Order::ByKey(queues) = &mut self.order {
            queues.promote(slot, held);
        } else if let Some((keys, entry)) = self.order.keys().zip(held.get_mut(slot)) {
            keys.promote(entry);
        }
    }

    /// The finished messages that can leave now.
    pub fn due_acks(&mut self, held: &Held) -> Vec<Due> {
        let (mut due, is_complete) = (Vec::new(), self.ownership.catching_up_since().is_none());
        for origin in self.origins.iter_mut().filter(|_| self.link.can_settle()) {
            origin.acks.take_due(held, is_complete, &mut due);
        }
        due
    }

    pub fn next_timeout(&self, now: Instant) -> Option<Instant> {
        let pulls = self.origins.iter().filter_map(Origin::next_timeout);
        let stop = self.stopping.iter().flat_map(|stop| [stop.give_up_at, stop.exit_at]);
        let timers = pulls.chain(stop).chain(self.phase.next_timeout()).filter(|at| *at > now);
        timers.chain(self.ownership.next_timeout()).min()
    }
}
