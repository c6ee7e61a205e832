//! Says whether a delivered message comes before its key's parked ones, is among them, or follows.
//!
//! A span needs sequences that only rise. A partition gets the same message of the source again if the
//! source's consumer is made anew, so it goes by the queue's sequences. It still heeds a span of the
//! source's, which was stored before the pipeline had partitions.

use crate::flow::Role;
use crate::flow::held::Entry;
use crate::model::{ConsumerSnapshot, Id, Source};
use crate::stored::page::{Span, Spans};
use crate::stored::timer::Fired;

#[derive(Clone, Copy)]
struct InStream {
    sequence: u64,
    stored_at_ns: u64,
}

/// Where a message is in its source and in the partitions' queue.
#[derive(Clone, Copy, Default)]
pub struct Places {
    source: Option<InStream>,
    queue: Option<InStream>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Before,
    /// It was parked, and its ack was lost.
    Among,
    After,
}

/// A consumer that was made again delivers anew, so messages that come before the parked ones may
/// still be in its backlog. No parked message is read until the host has come past those.
#[derive(Default)]
struct Frontier {
    /// The furthest sequence that the host has had, and the latest time.
    reached: (u64, u64),
    needed: Option<Span>,
}

impl Frontier {
    fn is_reached(&self) -> bool {
        self.needed.is_none_or(|it| self.reached.0 >= it.first || self.reached.1 > it.stored_at_ns)
    }

    fn note_arrival(&mut self, at: Option<InStream>) {
        if let Some(at) = at {
            self.reached = (self.reached.0.max(at.sequence), self.reached.1.max(at.stored_at_ns));
        }
    }

    fn need(&mut self, span: Option<Span>) {
        self.needed = self.needed.into_iter().chain(span).max_by_key(|span| span.first);
    }
}

/// What a flow knows of the streams in which its keys' spans lie.
pub struct Reading {
    /// What a stored span must have been made with.
    basis: Id,
    is_partition: bool,
    source: Frontier,
    queue: Frontier,
}

impl Reading {
    pub fn new(basis: Id, role: Role) -> Self {
        let (source, queue) = Default::default();
        Self { basis, is_partition: role != Role::Whole, source, queue }
    }

    /// For a takeover, or a consumer that is new.
    pub fn begin(&mut self, consumer: &ConsumerSnapshot) {
        self.source.reached = (if self.is_partition { 0 } else { consumer.reached }, 0);
        // A copy that has been delivered may not be open yet.
        self.queue.reached = (0, 0);
    }

    /// Replays and timers come out of order, and so are nowhere in the source.
    pub fn note_arrival(&mut self, Entry { key, message, .. }: &Entry) -> Places {
        let is_delivered = key.source == Source::Stream;
        let is_in_order = message.replayed.is_none() && Fired::of(message).is_none();
        let at = |sequence, stored_at_ns| InStream { sequence, stored_at_ns };
        let position = message.position.as_ref().filter(|_| is_delivered && is_in_order);
        let places = Places {
            source: position.map(|it| at(it.sequence, it.stored_at_ns)),
            queue: (is_delivered && self.is_partition).then(|| at(key.sequence, key.stored_at_ns)),
        };
        self.source.note_arrival(places.source);
        self.queue.note_arrival(places.queue);
        places
    }

    /// The host has had all that the consumer can deliver. For a partition, that is the source only
    /// as far as the copier has come.
    pub fn note_end(&mut self, copied_to: u64) {
        let next = if self.is_partition { copied_to.saturating_add(1) } else { u64::MAX };
        (self.source.reached.0, self.queue.reached.0) = (self.source.reached.0.max(next), u64::MAX);
    }

    /// For the spans of a ledger that another host may have written.
    pub fn note_spans(&mut self, spans: Spans) {
        self.source.need(spans.source.filter(|it| it.basis == self.basis));
        self.queue.need(spans.queue.filter(|it| it.basis == self.basis && self.is_partition));
    }

    pub fn forget_spans(&mut self) {
        (self.source.needed, self.queue.needed) = (None, None);
    }

    pub fn has_passed_spans(&self) -> bool {
        self.source.is_reached() && self.queue.is_reached()
    }

    pub fn order(&self, spans: Spans, places: Places) -> Order {
        match self.order_in(spans.source, places.source) {
            Order::After => self.order_in(spans.queue, places.queue),
            known => known,
        }
    }

    fn order_in(&self, span: Option<Span>, at: Option<InStream>) -> Order {
        let is_covered = |(span, at): &(Span, InStream)| {
            span.basis == self.basis
                && at.sequence <= span.last
                && at.stored_at_ns <= span.stored_at_ns
        };
        match span.zip(at).filter(is_covered) {
            Some((span, at)) if at.sequence < span.first => Order::Before,
            Some(_) => Order::Among,
            None => Order::After,
        }
    }

    /// The spans once more messages are parked, in this order, behind those that stay in memory.
    pub fn extend(
        &self,
        mut spans: Spans,
        staying: impl Iterator<Item = Places>,
        parked: impl Iterator<Item = Places>,
    ) -> Spans {
        let (basis, inherited) = (self.basis, spans.source);
        let own = |places: Places| match self.is_partition {
            true => {
                places.queue.filter(|_| self.order_in(inherited, places.source) == Order::After)
            }
            false => places.source,
        };
        let staying = staying.filter_map(own).max_by_key(|at| at.sequence);
        let span = if self.is_partition { &mut spans.queue } else { &mut spans.source };
        // A span must not cover a message that stays in memory, whose redelivery would be dropped.
        let unparked = staying.map_or(0, |at| at.sequence);
        span.take_if(|span| span.basis != basis || span.first <= unparked);
        for at in parked.filter_map(own).filter(|at| at.sequence > unparked) {
            let (last, stored_at_ns) = (at.sequence, at.stored_at_ns);
            let so_far = span.filter(|span| (span.first..last).contains(&span.last));
            let first = so_far.map_or(last, |span| span.first);
            *span = Some(Span { basis, first, last, stored_at_ns });
        }
        // With only reminders and replays parked, an empty span keeps what stays ahead of them.
        *span = span.or(staying.map(|InStream { sequence: last, stored_at_ns }| Span {
            basis,
            first: last.saturating_add(1),
            last,
            stored_at_ns,
        }));
        spans
    }
}
