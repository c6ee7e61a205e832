//! Finds the parked keys, and reads their messages back as each key has use for them.

use std::sync::Arc;
use std::time::Instant;

use super::queue::{Queue, QueueId, Seat, Stance};
use super::shelf::{Cursor, Shelf, page_of, sequence_of};
use super::{Keys, Limits, QueueKey};
use crate::flow::steps;
use crate::flow::{Change, Claimant, Flow, Lookup, Output, Role, Settings};
use crate::model::{ConsumerSnapshot, MessageKey, Position, Source};
use crate::stored::page::{Page, Spot};

/// A key reads on when it has fewer waiting messages than this.
const LOW: usize = 64;
/// While a key is down, it reads only enough for some probes.
const FOR_PROBES: usize = 4;

impl Keys {
    pub(super) fn shelf(&mut self, id: QueueId) -> Option<&mut Shelf> {
        self.touch(id)?.shelf.as_deref_mut()
    }

    pub fn awaits_end(&self) -> bool {
        !self.reading.has_passed_spans()
    }

    /// For a takeover, or a consumer that is new.
    pub fn begin_reading(&mut self, consumer: &ConsumerSnapshot) {
        self.latest = self.latest.max(consumer.reached);
        self.reading.begin(consumer);
    }
}

impl Queue {
    pub(super) fn read_at(&self, shelf: &Shelf, limits: Limits) -> Option<Instant> {
        let is_steady = self.outage.is_none() && limits.interval.is_zero() && !shelf.is_tight;
        let is_hungry = self.waiting.len() < if is_steady { LOW } else { 1 }
            && self.takes_new(limits)
            && !self.is_paused
            && !shelf.is_starved;
        // Under a rate, a message that is read early is there for its turn.
        let at = if shelf.is_tight { self.free_at() } else { self.not_before };
        (is_hungry && shelf.cursor.number < shelf.ledger.end).then_some(at)
    }
}

fn owns(settings: &Settings, key: QueueKey) -> bool {
    match (settings.role, settings.pipeline.partitions) {
        (Role::Partition(own), Some(count)) => crate::flow::copier::partition_of(key, count) == own,
        _ => true,
    }
}

impl Flow {
    /// A host that has had all that the consumer can deliver has come past everything.
    pub(in crate::flow) fn follow_frontier(&mut self, consumer: &ConsumerSnapshot) {
        let received = self.shard.ownership.catch_up().and_then(|it| it.has_all_up_to());
        if let Some(keys) = self.shard.order.keys()
            && let Some(end) = self.end.reached.take()
            && consumer.was_created_at(end.consumer.created)
            && consumer.backlog == 0
            && received >= Some(consumer.deliveries)
        {
            keys.reading.note_end(end.copied_to);
        }
    }

    pub(super) fn on_listing(&mut self, parked: &[QueueKey]) {
        let (now, settings) = (self.port.now, &self.settings);
        let Some(keys) = self.shard.order.keys() else { return };
        keys.report.is_stale = true;
        let first_turn_at = keys.cooling.take_over(keys.limits.interval, now);
        for queue in keys.queues.values_mut() {
            queue.pace.defer_to(first_turn_at);
        }
        for key in parked.iter().copied().filter(|key| owns(settings, *key)) {
            let (id, spell) = (keys.queue_of(key, now), keys.errands.random.u64(..));
            let Some(queue) = keys.touch(id) else { continue };
            queue.shelf = Some(Shelf::new(None, spell, now));
            for (.., slot) in queue.waiting.clone() {
                if let Some(seat) = self.held.get_mut(slot).and_then(|entry| entry.seat.as_mut()) {
                    queue.shift(seat, Stance::InLine);
                }
            }
        }
    }

    /// Goes on from the subject's last page, or from nothing.
    pub(super) fn on_last(&mut self, id: QueueId, last: Option<(Spot, Page)>) {
        let now = self.port.now;
        let Some(keys) = self.shard.order.keys() else { return };
        let spell = keys.errands.random.u64(..);
        last.iter().for_each(|(_, page)| keys.reading.note_spans(page.ledger.spans));
        let Some(shelf) = keys.shelf(id) else { return };
        let line = std::mem::take(&mut shelf.line);
        match last {
            None => *shelf = Shelf { line, ..*Shelf::new(Some(0), spell, now) },
            Some((spot, page)) if shelf.sent.as_ref().is_some_and(|it| it.nonce == page.nonce) => {
                shelf.line = line;
                return self.on_page_stored(id, spot);
            }
            Some((spot, Page { ledger, copies, .. })) => {
                if ledger.spell == shelf.ledger.spell {
                    shelf.ledger.end = shelf.ledger.end.max(ledger.end);
                    shelf.ledger.spans = ledger.spans;
                    shelf.is_dirty = true;
                } else {
                    *shelf = Shelf { ledger, ..*Shelf::new(None, spell, now) };
                }
                shelf.line = line;
                shelf.last = Some(spot.sequence);
                shelf.sent = None;
                shelf.has_parts |= spot.parts.is_some();
                shelf.finished.extend(copies.is_empty().then_some((spot.sequence, spot)));
            }
        }
        self.sort_line(id);
    }

    /// Takes in as many of a page's unfinished messages as the key has a share of memory for.
    pub(super) fn on_page(&mut self, id: QueueId, spot: Spot, page: Page) {
        if !self.has_room_to_read(id) {
            return;
        }
        let (now, share) = (self.port.now, self.share_of_memory());
        let stream: Arc<str> = self.settings.namespace.parked_stream(&self.settings.name).into();
        let Some(queue) = self.shard.order.keys().and_then(|keys| keys.touch(id)) else { return };
        let most = if queue.outage.is_some() { FOR_PROBES } else { usize::MAX };
        let Some(shelf) = &mut queue.shelf else { return };
        let (numbers, progress) = (page.numbers(), &mut shelf.ledger.progress);
        // Only a finished page is ever deleted, unless an operator discards one.
        let missing = shelf.cursor.number..numbers.start;
        if !progress.are_finished(missing.clone()) {
            progress.finish(missing);
            shelf.is_dirty = true;
        }
        let next = Cursor { sequence: spot.sequence.saturating_add(1), number: numbers.end };
        let (mut cursor, mut seats) = (next, Vec::new());
        shelf.is_tight = false;
        for ((index, copy), number) in page.copies.into_iter().enumerate().zip(numbers.clone()) {
            let sequence = sequence_of(spot.sequence, index);
            if progress.are_finished(number..number + 1)
                || self.held.find(Source::Parked, sequence).is_some()
            {
                continue;
            }
            if seats.len() >= most || !seats.is_empty() && shelf.loaded >= share {
                cursor = Cursor { sequence: spot.sequence, number };
                shelf.is_tight = seats.len() < 2 * LOW;
                break;
            }
            let position =
                Position { stream: Arc::clone(&stream), sequence, stored_at_ns: page.nonce };
            let mut message = Page::message_of(copy, position);
            message.attempt = message.attempt.max(progress.attempt(number));
            let key = MessageKey { source: Source::Parked, sequence, stored_at_ns: 0 };
            let slot = self.held.insert(key, message.into(), None, now);
            let Some(entry) = self.held.get_mut(slot) else { continue };
            entry.steps = steps::at_admission(key.source);
            entry.refund = Some(0);
            entry.whole_bytes = entry.bytes();
            shelf.loaded += entry.whole_bytes;
            let (rank, stance) = ((u64::MAX, key.source, sequence, slot), Stance::Aside);
            let ticket = Some((shelf.ledger.spell, number));
            seats.push(Seat {
                key: queue.key,
                queue: id,
                places: Default::default(),
                rank,
                stance,
                ticket,
                turn: 0,
                unavailable_at: None,
            });
        }
        shelf.cursor = cursor;
        shelf.has_parts |= spot.parts.is_some();
        shelf.open_pages.insert(spot.sequence, (spot, numbers));
        shelf.close_if_finished(spot.sequence);
        seats.iter().for_each(|seat| queue.add(seat));
        for seat in seats {
            let slot = seat.rank.3;
            if let Some(entry) = self.held.get_mut(slot) {
                entry.seat = Some(Box::new(seat));
            }
            self.proceed(slot);
        }
    }

    /// Its line waits in memory, and it has no subject from now on.
    pub(super) fn unpark(&mut self, id: QueueId) {
        let Some(shelf) = self.shard.order.keys().and_then(|keys| keys.shelf(id)) else { return };
        for (.., slot) in shelf.line.clone() {
            self.leave_line(slot);
        }
        if let Some(queue) = self.shard.order.keys().and_then(|keys| keys.touch(id)) {
            queue.shelf = None;
        }
    }

    /// Another host may be next to own the keys, so what this one knows of parking no longer counts.
    pub(in crate::flow) fn forget_parked(&mut self) {
        let Some(keys) = self.shard.order.keys() else { return };
        keys.errands.forget();
        keys.reading.forget_spans();
        keys.room.starved.clear();
        keys.report.is_stale = true;
        let shelves = keys.queues.iter().filter_map(|(id, it)| Some((id, it.shelf.as_ref()?)));
        let (ids, dirty): (Vec<_>, Vec<_>) = shelves
            .map(|(id, it)| {
                (id, it.is_dirty || it.sent.as_ref().is_some_and(|sent| sent.has_progress))
            })
            .unzip();
        if let unsaved @ 1.. = dirty.into_iter().filter(|is_dirty| *is_dirty).count() {
            self.port.push(Output::Log(Change::Unsaved(unsaved)));
        }
        for slot in self.held.select(|entry| entry.key.source == Source::Parked) {
            self.release(slot, None);
        }
        ids.into_iter().for_each(|id| self.unpark(id));
    }

    /// Whether the page of a parked holder of a dedupe key is still stored.
    pub(in crate::flow) fn page_exists(&self, holder: Claimant) -> Lookup {
        let stream = self.settings.namespace.parked_stream(&self.settings.name);
        Lookup::CopyExists(stream.into(), page_of(holder.sequence))
    }
}
