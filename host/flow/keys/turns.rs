//! How a message joins its key, gets a turn, and gives that up.

use std::time::Instant;

use super::Keys;
use super::queue::{Outage, Queue, QueueId, Seat, Stance};
use super::spans::Order;
use crate::flow::held::{Entry, Slot, State, Wait};
use crate::flow::steps::Step;
use crate::flow::verdict::{Asked, Blame};
use crate::flow::{Flow, key};
use crate::model::{Failure, Source, text};

impl Keys {
    pub(super) fn seated<'a>(
        &mut self,
        entry: &'a mut Entry,
    ) -> Option<(&mut Queue, &'a mut Seat)> {
        let seat = entry.seat.as_deref_mut()?;
        Some((self.touch(seat.queue)?, seat))
    }

    /// Returns the message's stance, or `None` if it is parked already.
    fn join(&mut self, slot: Slot, entry: &mut Entry, now: Instant) -> Option<Stance> {
        if let Some((queue, seat)) = self.seated(entry) {
            queue.shift(
                seat,
                if seat.stance == Stance::Aside { Stance::Waiting } else { Stance::Returning },
            );
            return Some(seat.stance);
        }
        let (source, sequence) = (entry.key.source, entry.key.sequence);
        let position = if source == Source::Stream { sequence } else { self.latest.max(1) };
        self.latest = self.latest.max(position);
        let (key, places) =
            (key::hash(&self.key, &entry.message), self.reading.note_arrival(entry));
        self.room.arrivals.message_finished();
        let id = self.queue_of(key, now);
        let shelf = self.queues.get(id)?.shelf.as_ref();
        let order = shelf.map(|shelf| self.reading.order(shelf.ledger.spans, places));
        let queue = self.touch(id)?;
        let stance = match order {
            None | Some(Order::Before) => Stance::Waiting,
            Some(Order::After) => Stance::InLine,
            Some(Order::Among) => return None,
        };
        if let Some(shelf) = queue.shelf.as_mut().filter(|shelf| shelf.line.is_empty()) {
            shelf.line_since = now;
        }
        let rank = (position, source, sequence, slot);
        let seat = Seat {
            key,
            queue: id,
            places,
            rank,
            stance,
            ticket: None,
            turn: 0,
            unavailable_at: None,
        };
        queue.add(&seat);
        entry.seat = Some(Box::new(seat));
        Some(stance)
    }

    /// The message holds up no other from now on.
    pub fn pass(&mut self, entry: &mut Entry) {
        if let Some((queue, seat)) = self.seated(entry) {
            queue.shift(seat, Stance::Aside);
        }
    }

    /// Its call has ended in something other than an outage.
    pub fn note_answer(&mut self, entry: &mut Entry, is_success: bool, now: Instant) {
        let is_ordered = self.limits.is_ordered;
        let Some((queue, seat)) = self.seated(entry) else { return };
        if is_success {
            queue.latest_success = queue.latest_success.max(seat.turn);
        }
        if queue.outage.take_if(|outage| seat.turn > outage.since_turn).is_some() {
            queue.not_before = now;
        }
        if !is_ordered {
            queue.shift(seat, Stance::Aside);
        }
    }

    fn rest(&mut self, entry: &mut Entry) {
        let (is_ordered, attempt) = (self.limits.is_ordered, entry.message.attempt);
        let Some((queue, seat)) = self.seated(entry) else { return };
        if let Some((shelf, ticket)) = queue.shelf.as_mut().zip(seat.ticket) {
            shelf.note_attempt(ticket, attempt);
        }
        if seat.stance == Stance::Active || seat.stance == Stance::Aside && !is_ordered {
            queue.shift(seat, Stance::Resting);
            entry.steps.add(Step::Queue);
        }
    }

    /// Lets the holder of a dedupe key past a twin that waits for it.
    pub fn promote(&mut self, entry: &mut Entry) {
        if let Some((queue, seat)) = self.seated(entry).filter(|it| it.1.stance == Stance::Waiting)
        {
            queue.shift(seat, Stance::Returning);
        }
    }

    /// The flow lets the message go.
    pub fn vacate(&mut self, entry: &mut Entry) {
        let bytes = entry.whole_bytes;
        if let Some((queue, seat)) = self.seated(entry) {
            queue.remove(seat);
            if let Some((shelf, ticket)) = queue.shelf.as_mut().zip(seat.ticket) {
                shelf.unload(ticket, bytes);
            }
        }
    }

    /// All that the message leaves behind is stored.
    pub fn note_finished(&mut self, entry: &mut Entry) {
        let sequence = entry.key.sequence;
        if let Some((queue, seat)) = self.seated(entry)
            && let Some((shelf, ticket)) = queue.shelf.as_mut().zip(seat.ticket)
        {
            shelf.finish(ticket, sequence);
        }
    }

    fn is_next(&self, seat: &Seat) -> bool {
        let queue = self.queues.get(seat.queue).filter(|_| self.gates.is_open);
        queue.is_some_and(|it| it.active == 0 && it.next(self.limits) == Some(seat.rank.3))
    }

    /// Probes may take only a share of the workers, since a key that is down is often slow to say so.
    fn next_ready(&mut self, most_probes: usize) -> Option<QueueId> {
        let probe = (self.tally.probing < most_probes).then(|| self.probes.pop_front());
        probe.flatten().or_else(|| self.ready.pop_front())
    }
}

impl Flow {
    pub(in crate::flow) fn join_key(&mut self, slot: Slot) {
        let Some(keys) = self.shard.order.keys() else { return };
        let Some(entry) = self.held.set_state(slot, State::Queued) else { return };
        match keys.join(slot, entry, self.port.now) {
            None => self.conclude_parked(slot),
            Some(Stance::InLine) if keys.gates.may_park => {}
            Some(_) if entry.seat.as_deref().is_some_and(|seat| keys.is_next(seat)) => {}
            Some(_) => self.held.drop_payload(slot),
        }
    }

    /// Its next call needs another turn. Under an order, no later message gets one first.
    pub(in crate::flow) fn give_up_turn(&mut self, slot: Slot) {
        if let Some(keys) = self.shard.order.keys()
            && let Some(entry) = self.held.get_mut(slot).filter(|entry| entry.awaits_call())
        {
            keys.rest(entry);
        }
    }

    /// One turn for each key in a round. Calls queue for the workers no deeper than they soon start,
    /// and under a rate not at all.
    pub(super) fn give_turns(&mut self) {
        let (now, capacity) = (self.port.now, self.dispatcher.call_capacity(&self.held));
        let partitions = usize::from(self.settings.pipeline.partitions.unwrap_or(1));
        let most_probes = capacity.div_ceil(4 * partitions);
        let ahead = self.dispatcher.window.ahead();
        while let Some(keys) = self.shard.order.keys().filter(|keys| keys.gates.is_open)
            && self.held.unfinished()
                < capacity + if keys.limits.interval.is_zero() { ahead } else { 0 }
            && let Some(id) = keys.next_ready(most_probes)
        {
            let limits = keys.limits;
            let Some(queue) = keys.queues.get_mut(id) else { continue };
            queue.is_ready = false;
            let slot = queue.next(limits);
            let slot = slot.filter(|_| queue.turn_at(limits).is_some_and(|at| at <= now));
            let mut is_follower = false;
            if let Some(seat) = slot.and_then(|slot| self.held.get_mut(slot)?.seat.as_deref_mut()) {
                queue.turns += 1;
                seat.turn = queue.turns;
                queue.pace.spend(1, now);
                queue.shift(seat, Stance::Active);
                if let Some(shelf) = queue.shelf.as_mut().filter(|_| limits.is_ordered) {
                    is_follower = shelf.follows_delivered && seat.ticket.is_some();
                    shelf.follows_delivered = seat.ticket.is_none();
                }
            }
            keys.review(id, now);
            match slot {
                Some(slot) if is_follower => self.follow_copies(slot),
                Some(slot) => self.proceed(slot),
                None => {}
            }
        }
    }

    /// Pauses the message's key, unless a call that began since its last has succeeded.
    pub(in crate::flow) fn pause_key(&mut self, slot: Slot, failure: Box<Failure>) {
        let (now, asked) = (self.port.now, Asked::of(&failure));
        self.dispatcher.window.message_finished();
        let Some((keys, entry)) = self.shard.order.keys().zip(self.held.get_mut(slot)) else {
            return;
        };
        let Some((queue, seat)) = keys.seated(entry) else { return };
        if seat.unavailable_at.replace(queue.turns).is_some_and(|at| at < queue.latest_success) {
            return self.fail(slot, failure.into(), Blame::Straggler);
        }
        let new = || Box::new(Outage { rounds: 0, since_turn: 0, reason: String::new() });
        let outage = queue.outage.get_or_insert_with(new);
        outage.reason = text::clip(&failure.reason, 100);
        // Calls that were under way together are one sign of it.
        if seat.turn > outage.since_turn {
            outage.rounds = outage.rounds.saturating_add(1);
            outage.since_turn = queue.turns;
        }
        let delay = self.backoff.probe_delay(outage.rounds, asked);
        queue.not_before = queue.not_before.max(now + delay);
        let has_turn = seat.stance == Stance::Active;
        entry.steps.add(Step::Call);
        if !has_turn {
            return self.delay(slot, delay, Wait::Outage);
        }
        entry.steps.add(Step::Queue);
        self.put_record_aside(slot, false);
        self.proceed(slot);
    }
}
