//! The ledger as a copier keeps it, with what that copier alone knows of each booking.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustc_hash::FxHashMap;

use crate::model::{MessageKey, Source};
use crate::stored::ledger::{Booking, Head, Ledger, Through};

/// Where a message stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    New,
    Booked,
    Copied,
}

pub struct Line {
    pub booking: Booking,
    /// The sequence of its copy. Those of its parts come just before.
    pub last: u64,
    pub bytes: u64,
    /// How many writes of its copy may be stored, now or later. Another copier's count as one.
    pub in_doubt: u32,
    is_confirmed: bool,
}

impl Line {
    pub fn first(&self) -> u64 {
        self.last - self.booking.parts
    }
}

#[derive(Default)]
pub struct Book {
    pub head: Head,
    /// Whether it has something that must be stored.
    pub is_changed: bool,
    /// The first sequence that has no booking.
    pub end: u64,
    lines: VecDeque<Line>,
    /// Replays and timers come in any order, so each is remembered for a while.
    copied: VecDeque<(MessageKey, Instant)>,
    listed: FxHashMap<MessageKey, Standing>,
}

impl Book {
    pub fn open(Ledger { head, bookings, copied }: Ledger, now: Instant) -> Self {
        let mut book = Self { end: head.next, head, ..Self::default() };
        copied.into_iter().for_each(|key| book.note_copied(key, now));
        bookings.into_iter().for_each(|booking| book.push(booking, 0, 1));
        book
    }

    pub fn ledger(&self) -> Ledger {
        Ledger {
            head: Head {
                next: self.lines.front().map_or(self.end, Line::first),
                ..self.head.clone()
            },
            bookings: self.lines.iter().map(|line| line.booking).collect(),
            copied: self.copied.iter().map(|(key, _)| *key).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.lines.len()
    }

    pub fn standing(&self, key: MessageKey) -> Standing {
        let covers = |through: Through| {
            key.source == Source::Stream
                && key.sequence <= through.sequence
                && key.stored_at_ns <= through.stored_at_ns
        };
        match self.listed.get(&key) {
            Some(standing) => *standing,
            None if self.head.through.is_some_and(covers) => Standing::Copied,
            None => Standing::New,
        }
    }

    pub fn push(&mut self, booking: Booking, bytes: u64, in_doubt: u32) {
        self.listed.extend(booking.key.map(|key| (key, Standing::Booked)));
        self.end += booking.parts + 1;
        let last = self.end - 1;
        self.lines.push_back(Line { booking, last, bytes, in_doubt, is_confirmed: false });
        self.is_changed = true;
    }

    /// For a message of the stream, when every earlier one has been booked.
    pub fn pass(&mut self, key: MessageKey, consumer_created: Timestamp) {
        let latest = self.head.through.map_or(0, |through| through.stored_at_ns);
        let stored_at_ns = latest.max(key.stored_at_ns);
        self.head.through =
            Some(Through { sequence: key.sequence, stored_at_ns, consumer_created });
    }

    fn index_of(&self, sequence: u64) -> usize {
        self.lines.partition_point(|line| line.last < sequence)
    }

    /// The bookings that have this sequence or a later one.
    pub fn from(&self, sequence: u64) -> impl Iterator<Item = &Line> {
        self.lines.range(self.index_of(sequence)..)
    }

    pub fn at(&mut self, sequence: u64) -> Option<&mut Line> {
        self.lines.get_mut(self.index_of(sequence)).filter(|line| line.first() <= sequence)
    }

    /// Returns the message, if this was the last of its writes.
    pub fn confirm(&mut self, sequence: u64, now: Instant) -> Option<MessageKey> {
        let line = self.at(sequence).filter(|line| line.last == sequence)?;
        line.is_confirmed = true;
        let key = line.booking.key;
        while let Some(line) = self.lines.pop_front_if(|line| line.is_confirmed) {
            line.booking.key.into_iter().for_each(|key| self.note_copied(key, now));
        }
        key
    }

    /// The queue has had every sequence up to `last`. One for which nobody can have stored the copy
    /// went to a stranger's message, so that copy is booked again.
    pub fn settle_through(&mut self, last: u64, now: Instant) {
        self.end = self.end.max(last + 1);
        while let Some(line) = self.lines.pop_front_if(|line| line.last <= last) {
            match line.booking.key {
                Some(key) if line.in_doubt > 0 => self.note_copied(key, now),
                Some(_) => self.push(line.booking, line.bytes, 0),
                None => {}
            }
        }
    }

    /// For a queue that was made again, whose sequences begin anew.
    pub fn renumber(&mut self, next: u64) {
        self.end = next;
        for line in std::mem::take(&mut self.lines) {
            self.push(line.booking, line.bytes, 0);
        }
    }

    /// Gives up the bookings from this sequence on whose messages will not come. Returns whether
    /// there were any.
    pub fn vacate(&mut self, sequence: u64, is_gone: impl Fn(MessageKey) -> bool) -> bool {
        let before = self.listed.len();
        for line in self.lines.range_mut(self.index_of(sequence)..) {
            if let Some(key) = line.booking.key.take_if(|key| is_gone(*key)) {
                self.listed.remove(&key);
                self.is_changed = true;
            }
        }
        self.listed.len() < before
    }

    fn note_copied(&mut self, key: MessageKey, now: Instant) {
        if key.source == Source::Stream {
            self.listed.remove(&key);
        } else {
            self.listed.insert(key, Standing::Copied);
            self.copied.push_back((key, now));
        }
    }

    /// One whose ack was lost has come again by `age`, if the copier has been pulling `since` then.
    /// It may then be held for long, behind messages that wait for room.
    pub fn forget_copied(
        &mut self,
        most: usize,
        age: Duration,
        since: Instant,
        now: Instant,
        is_held: impl Fn(MessageKey) -> bool,
    ) {
        while let Some((key, at)) = self.copied.front().copied()
            && (self.copied.len() > most || now >= at.max(since) + age && !is_held(key))
        {
            self.copied.pop_front();
            self.listed.remove(&key);
        }
    }
}
