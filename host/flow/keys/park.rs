//! Moves a key's waiting messages to its subject, a page at a time.
//!
//! A page is stored only if the subject's last one is as expected, so none overtakes another, and a
//! host that was deposed cannot write between two of its successor's.

use std::time::Instant;

use super::Keys;
use super::queue::{Queue, QueueId, Rank, Seat, Stance};
use super::shelf::{Sent, Shelf};
use super::spans::{Order, Places};
use crate::flow::Flow;
use crate::flow::held::{Fate, Held, Slot, State, Wait};
use crate::flow::steps::Step;
use crate::model::Source;
use crate::stored::copy;
use crate::stored::page::{self, Ledger, MAX_COPIES, Page, Spot};

/// For what a page holds beside its copies, as a rule.
const LEDGER_BYTES: usize = 512;

/// `None` for a message that is parked already, and is only held until its ack.
fn places_of(slot: Slot, held: &Held) -> Option<Places> {
    let entry = held.get(slot).filter(|entry| !matches!(entry.fate, Fate::Copied))?;
    Some(entry.seat.as_ref()?.places)
}

impl Shelf {
    /// The stream is full. A key with nothing parked goes on in memory.
    pub fn on_refusal(&mut self, now: Instant) {
        let Some(sent) = self.sent.take() else { return };
        self.was_refused = sent.slots.is_empty();
        self.is_dirty |= sent.has_progress;
        self.is_urgent = false;
        self.written_at = now;
        self.give_up_finished();
    }
}

impl Queue {
    /// Its last messages that can leave memory, newest first. Any that stay come before them all.
    /// `takes_started` adds those that wait for a retry or a probe, if none is in a call.
    pub(super) fn parkable(&self, takes_started: bool, held: &Held) -> Vec<Rank> {
        let can_leave = |rank: &&Rank| {
            held.get(rank.3).is_some_and(|entry| {
                let is_idle =
                    matches!(entry.state(), State::Queued | State::Delayed(_, Wait::Retry));
                let waits =
                    |seat: &Seat| matches!(seat.stance, Stance::Resting | Stance::Returning);
                takes_started && is_idle && entry.seat.as_deref().is_some_and(waits)
            })
        };
        let staying = self.started.iter().rfind(|rank| !can_leave(rank));
        let all = self.waiting.union(&self.started).filter(|rank| Some(*rank) > staying);
        let mut ranks: Vec<Rank> = all.copied().collect();
        ranks.reverse();
        ranks
    }

    /// A retry's delay becomes its key's, since a page has no room for it.
    pub(super) fn inherit_delay(&mut self, state: State) {
        if let State::Delayed(until, _) = state {
            self.not_before = self.not_before.max(until);
        }
    }
}

impl Keys {
    /// Lines up a key's messages. Returns how many.
    pub(super) fn park(
        &mut self,
        id: QueueId,
        takes_started: bool,
        held: &mut Held,
        now: Instant,
    ) -> usize {
        let may_park = self.gates.may_park && self.tally.parked_keys < self.room.max_parked_keys;
        let Some(queue) = self.queues.get_mut(id).filter(|it| may_park && it.shelf.is_none())
        else {
            return 0;
        };
        let ranks = queue.parkable(takes_started || queue.resting == 0, held);
        if ranks.is_empty() || ranks.iter().any(|rank| rank.1 == Source::Parked) {
            return 0;
        }
        queue.shelf.insert(Shelf::new(Some(0), self.errands.random.u64(..), now)).is_urgent = true;
        for (.., slot) in &ranks {
            held.state(*slot).into_iter().for_each(|state| queue.inherit_delay(state));
            let Some(entry) = held.set_state(*slot, State::Queued) else { continue };
            entry.steps.remove(Step::Queue);
            entry.seat.iter_mut().for_each(|seat| queue.shift(seat, Stance::InLine));
        }
        ranks.len()
    }
}

impl Flow {
    /// Makes the next page, with the front of the line or only to note progress. Returns false if the
    /// first message has to be fetched before that.
    pub(super) fn write_page(&mut self, id: QueueId, takes_line: bool) -> bool {
        let (now, held) = (self.port.now, &self.held);
        let mut room = page::max_bytes(self.sizes.max_payload).saturating_sub(LEDGER_BYTES);
        let Some(keys) = self.shard.order.keys() else { return false };
        let label = keys.queues.get(id).and_then(|queue| queue.label(&keys.key, held));
        let Some(Queue { shelf: Some(shelf), waiting, started, .. }) = keys.queues.get_mut(id)
        else {
            return false;
        };
        let (mut copies, mut slots, mut stubs, mut is_whole) = (vec![], vec![], vec![], true);
        for (.., slot) in shelf.line.iter().take(if takes_line { MAX_COPIES } else { 0 }) {
            let Some(entry) = held.get(*slot) else { continue };
            let bytes =
                if entry.is_stub() { entry.whole_bytes } else { copy::size(&entry.message) };
            if bytes + 4 > room && slots.len() + stubs.len() > 0 {
                break;
            }
            room = room.saturating_sub(bytes + 4);
            is_whole &= entry.state() == State::Queued && !entry.is_stub();
            if !is_whole {
                stubs.push(*slot);
                continue;
            }
            copies.push(Page::copy_of(&entry.message));
            slots.push(*slot);
        }
        let staying = waiting.iter().chain(&*started).take_while(|_| takes_line);
        let staying = staying.filter_map(|rank| places_of(rank.3, held));
        let parked = slots.iter().filter_map(|slot| places_of(*slot, held));
        let spans = keys.reading.extend(shelf.ledger.spans, staying, parked);
        let is_ready = !takes_line || !copies.is_empty();
        if is_ready {
            let (nonce, end) =
                (keys.errands.random.u64(..), shelf.ledger.end + copies.len() as u64);
            shelf.ledger.label = label;
            let page =
                Page { nonce, ledger: Ledger { end, spans, ..shelf.ledger.clone() }, copies };
            let (page, has_progress) = (page.encode(), std::mem::take(&mut shelf.is_dirty));
            shelf.sent = Some(Box::new(Sent { nonce, page, end, spans, slots, has_progress }));
        } else {
            shelf.retry_at = now + super::errands::LINGER;
        }
        for slot in stubs {
            if let Some(entry) = self.held.get_mut(slot)
                && entry.state() == State::Queued
                && entry.is_stub()
            {
                entry.steps.add(Step::Park);
                self.proceed(slot);
            }
        }
        is_ready
    }

    /// It has been fetched for a page.
    pub(in crate::flow) fn await_page(&mut self, slot: Slot) {
        let seat = self.held.set_state(slot, State::Queued).and_then(|entry| entry.seat.as_ref());
        if let Some((keys, seat)) = self.shard.order.keys().zip(seat)
            && let Some(Queue { shelf: Some(shelf), .. }) = keys.touch(seat.queue)
        {
            shelf.retry_at = self.port.now;
        }
    }

    pub(super) fn on_page_stored(&mut self, id: QueueId, spot: Spot) {
        let Some(shelf) = self.shard.order.keys().and_then(|keys| keys.shelf(id)) else { return };
        let Some(sent) = shelf.sent.take() else { return };
        shelf.last = Some(spot.sequence);
        shelf.ledger.end = sent.end;
        shelf.ledger.spans = sent.spans;
        shelf.has_parts |= spot.parts.is_some();
        shelf.was_refused = false;
        shelf.written_at = self.port.now;
        shelf.give_up_finished();
        if sent.slots.is_empty() {
            shelf.finished.insert(spot.sequence, spot);
            return;
        }
        shelf.is_urgent &= shelf.line.len() > sent.slots.len();
        shelf.line_since = self.port.now;
        sent.slots.into_iter().for_each(|slot| self.conclude_parked(slot));
    }

    /// Its copy claims its dedupe key anew.
    pub(super) fn conclude_parked(&mut self, slot: Slot) {
        if let Some(entry) = self.held.get_mut(slot).filter(|entry| entry.awaits_call()) {
            entry.claim = None;
            self.conclude(slot, Fate::Copied, Vec::new());
        }
    }

    /// Sorts the line by a ledger that this host did not write.
    pub(super) fn sort_line(&mut self, id: QueueId) {
        let Some(keys) = self.shard.order.keys() else { return };
        keys.touch(id);
        let Some(shelf) = keys.queues.get(id).and_then(|queue| queue.shelf.as_ref()) else {
            return;
        };
        let order = |(.., slot): &Rank| {
            let places = places_of(*slot, &self.held)?;
            Some((*slot, keys.reading.order(shelf.ledger.spans, places)))
        };
        for (slot, order) in Vec::from_iter(shelf.line.iter().filter_map(order)) {
            match order {
                Order::Before => self.leave_line(slot),
                Order::Among => self.conclude_parked(slot),
                Order::After => {}
            }
        }
    }

    /// It waits in memory again.
    pub(super) fn leave_line(&mut self, slot: Slot) {
        if let Some(entry) = self.held.get_mut(slot).filter(|entry| entry.steps.has(Step::Park)) {
            entry.steps.remove(Step::Park);
            let bytes = entry.message.weight();
            self.held.set_bytes(slot, bytes);
            self.held.set_failing(slot, None);
            self.held.set_state(slot, State::Queued);
        }
        let Some((keys, entry)) = self.shard.order.keys().zip(self.held.get_mut(slot)) else {
            return;
        };
        let stance = if entry.state() == State::Queued { Stance::Waiting } else { Stance::Aside };
        if let Some((queue, seat)) = keys.seated(entry) {
            queue.shift(seat, stance);
        }
    }
}
