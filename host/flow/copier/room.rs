//! How full the queue is. A copier books only what fits, so that back-pressure costs no refused write.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::book::Book;
use super::{Copier, Question};
use crate::flow::io::Asker;
use crate::flow::{Flow, Found, Lookup, key};
use crate::model::{Amount, Blocker, BlockerKind, Message, text};

const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(25), Duration::from_secs(1));
const FULL_FOR_LONG: Duration = Duration::from_secs(10);
const CENSUS_EVERY: Duration = Duration::from_secs(2);
/// What a stream adds to each message at most, for its subject, its header and its own record.
const OVERHEAD: usize = 400;

/// The queue at one moment.
#[derive(Debug)]
pub struct Queue {
    pub created: Timestamp,
    pub last_sequence: u64,
    pub held: Amount,
    pub limit: Amount,
    pub census: Option<Census>,
}

/// The partition that has the most copies.
#[derive(Debug, Default)]
pub struct Census {
    pub partition: u16,
    /// With 0, no partition has any.
    pub messages: usize,
    pub oldest: Option<Message>,
}

pub struct Room {
    /// Whether a message waits for room.
    pub is_short: bool,
    /// The queue's next sequence, when a census last found it empty.
    pub was_empty_at: Option<u64>,
    /// What it had at the last look, and all that is booked beyond that.
    taken: Amount,
    limit: Amount,
    is_looking: bool,
    looked_at: Instant,
    counted_at: Instant,
    pub booked_at: Instant,
    full_since: Option<Instant>,
    blocker: Option<Blocker>,
}

impl Room {
    pub fn new(now: Instant) -> Self {
        Self {
            is_short: false,
            was_empty_at: None,
            taken: Amount::default(),
            limit: Amount::default(),
            is_looking: false,
            looked_at: now,
            counted_at: now,
            booked_at: now,
            full_since: None,
            blocker: None,
        }
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        self.blocker.as_ref()
    }

    pub fn forget(&mut self) {
        (self.full_since, self.blocker, self.was_empty_at) = (None, None, None);
    }

    /// Returns the bytes that it has set aside. An empty queue gets to refuse what is too large for it.
    pub fn take(&mut self, mut amount: Amount, now: Instant) -> Option<u64> {
        amount.bytes += amount.messages * OVERHEAD;
        let after = self.taken + amount;
        self.is_short = self.taken.messages > 0
            && (after.messages > self.limit.messages || after.bytes > self.limit.bytes);
        if self.is_short {
            self.full_since.get_or_insert(now);
            return None;
        }
        (self.taken, self.booked_at) = (after, now);
        Some(amount.bytes as u64)
    }

    pub fn see(&mut self, queue: &Queue, book: &Book, now: Instant) {
        let next = queue.last_sequence.saturating_add(1);
        let booked = Amount {
            messages: book.end.saturating_sub(next) as usize,
            bytes: book.from(next).map(|line| line.bytes as usize).sum(),
        };
        (self.taken, self.limit, self.looked_at) = (queue.held + booked, queue.limit, now);
        if !self.is_over_half() && !self.is_short {
            (self.full_since, self.blocker) = (None, None);
        }
    }

    fn is_over_half(&self) -> bool {
        self.taken.messages > self.limit.messages / 2 || self.taken.bytes > self.limit.bytes / 2
    }
}

impl Flow {
    pub(super) fn watch_room(&mut self, copier: &mut Copier) {
        let (now, room) = (self.port.now, &mut copier.room);
        let is_closing = self.settings.pipeline.next_layout.is_some();
        let is_filling = room.is_over_half() && room.booked_at >= room.looked_at;
        if room.is_looking
            || !(room.is_short || is_filling || is_closing || room.full_since.is_some())
        {
            return;
        }
        // The longer nothing has moved, the less often it looks.
        let pause = (room.looked_at.saturating_duration_since(room.booked_at) / 4)
            .clamp(LOOK_EVERY.0, LOOK_EVERY.1);
        let at = room.looked_at + pause;
        if now < at {
            return copier.wake(at);
        }
        let is_long = room.full_since.is_some_and(|since| now >= since + FULL_FOR_LONG);
        let has_census = is_closing || is_long && now >= room.counted_at + CENSUS_EVERY;
        room.is_looking = true;
        self.port.look_up(Asker::Copier(Question::Room), Lookup::Queue { has_census });
    }

    pub(super) fn on_room(&mut self, copier: &mut Copier, found: Result<Found, Blocker>) {
        let (now, room) = (self.port.now, &mut copier.room);
        (room.is_looking, room.looked_at) = (false, now);
        let Ok(Found::Queue(queue)) = found else { return copier.lose_track(found.err(), now) };
        if queue.created != copier.book.head.queue_created || queue.last_sequence >= copier.book.end
        {
            return copier.lose_track(None, now);
        }
        room.see(&queue, &copier.book, now);
        let Some(census) = &queue.census else { return };
        room.counted_at = now;
        room.was_empty_at = (census.messages == 0).then(|| queue.last_sequence + 1);
        let is_stuck = room.is_short && now >= room.booked_at + FULL_FOR_LONG;
        let is_crowded = room.is_short
            && copier.layout.partitions > 1
            && room.is_over_half()
            && census.messages >= room.taken.messages - room.taken.messages / 10;
        room.blocker =
            (is_stuck || is_crowded).then(|| self.name_cause(&copier.queue, &queue, census));
    }

    fn name_cause(&self, name: &str, queue: &Queue, census: &Census) -> Blocker {
        let Census { partition, messages, oldest } = census;
        let key = self.settings.pipeline.partition_key().zip(oldest.as_ref());
        let oldest = key.map_or(String::new(), |(key, message)| match key::text(key, message) {
            Some(key) => format!(", the oldest with key `{}`", text::clip(&key, 100)),
            None => ", the oldest with no key".into(),
        });
        BlockerKind::Full.because(format!(
            "the queue {name} is full, so every partition's backlog waits: {messages} of its {} copies are in \
             partition {partition}{oldest}; fix what blocks that partition, set `per_key` so that a slow key's \
             messages are parked, or raise the stream's limits",
            queue.held.messages
        ))
    }
}
