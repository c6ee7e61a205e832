//! The ledger as a copier keeps it, with what that copier alone knows of each booking.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustc_hash::FxHashMap;

use crate::model::{Amount, MessageKey, Source};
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
    fn rows(&self) -> usize {
        self.booking.keys.len().max(1)
    }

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
    /// How many rows of the ledger those take.
    rows: usize,
    /// For each partition, the sequence of a copy that can take more messages. No ledger has had it yet.
    packs: FxHashMap<u16, u64>,
    /// How many messages have been booked since the ledger was last taken to be stored.
    pub fresh: usize,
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

    /// The first sequence that the queue may not have had.
    pub fn next(&self) -> u64 {
        self.lines.front().map_or(self.end, Line::first)
    }

    /// The ledger to store. Another copier may go by it, so none of its packs grows any more.
    pub fn seal(&mut self) -> Ledger {
        self.packs.clear();
        (self.fresh, self.is_changed) = (0, false);
        Ledger {
            head: Head { next: self.next(), ..self.head.clone() },
            bookings: self.lines.iter().map(|line| line.booking.clone()).collect(),
            copied: self.copied.iter().map(|(key, _)| *key).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.rows
    }

    /// How many rows of the ledger remember a replay or a timer.
    pub fn remembered(&self) -> usize {
        self.copied.len()
    }

    pub fn has_open_packs(&self) -> bool {
        !self.packs.is_empty()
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

    fn push(&mut self, booking: Booking, bytes: u64, in_doubt: u32) {
        self.listed.extend(booking.keys.iter().map(|key| (*key, Standing::Booked)));
        self.end += booking.parts + 1;
        let line = Line { booking, last: self.end - 1, bytes, in_doubt, is_confirmed: false };
        self.rows += line.rows();
        self.lines.push_back(line);
        self.is_changed = true;
    }

    fn pop_if(&mut self, is_done: impl FnOnce(&mut Line) -> bool) -> Option<Line> {
        self.lines.pop_front_if(is_done).inspect(|line| self.rows -= line.rows())
    }

    /// Books a copy of its own for a message. Later ones of the stream may join it, up to `most`.
    pub fn add(&mut self, partition: u16, key: MessageKey, parts: u64, bytes: u64, most: Amount) {
        self.push(Booking { keys: vec![key], parts }, bytes, 0);
        self.fresh += 1;
        let has_room = most.messages > 1 && (bytes as usize) < most.bytes;
        match key.source == Source::Stream && parts == 0 && has_room {
            true => self.packs.insert(partition, self.end - 1),
            false => self.packs.remove(&partition),
        };
    }

    /// The sequence of the partition's last copy, if it is within `most` with that many more bytes.
    pub fn pack_with_room(&mut self, partition: u16, bytes: usize, most: Amount) -> Option<u64> {
        let line = self.at(*self.packs.get(&partition)?)?;
        let has_room = line.rows() < most.messages && line.bytes as usize + bytes <= most.bytes;
        has_room.then_some(line.last)
    }

    pub fn join(&mut self, pack: u64, key: MessageKey, bytes: u64) {
        let Some(line) = self.at(pack) else { return };
        line.booking.keys.push(key);
        line.bytes += bytes;
        self.listed.insert(key, Standing::Booked);
        (self.rows, self.fresh) = (self.rows + 1, self.fresh + 1);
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

    /// Returns the messages, if this was the last of their writes.
    pub fn confirm(&mut self, sequence: u64, now: Instant) -> Vec<MessageKey> {
        let Some(line) = self.at(sequence).filter(|it| it.last == sequence) else { return vec![] };
        line.is_confirmed = true;
        let keys = line.booking.keys.clone();
        while let Some(line) = self.pop_if(|line| line.is_confirmed) {
            line.booking.keys.into_iter().for_each(|key| self.note_copied(key, now));
        }
        keys
    }

    /// The queue has had every sequence up to `last`. One for which nobody can have stored the copy
    /// went to a stranger's message, so that copy is booked again.
    pub fn settle_through(&mut self, last: u64, now: Instant) {
        self.end = self.end.max(last + 1);
        self.packs.clear();
        while let Some(line) = self.pop_if(|line| line.last <= last) {
            if line.in_doubt > 0 || line.booking.keys.is_empty() {
                line.booking.keys.into_iter().for_each(|key| self.note_copied(key, now));
            } else {
                self.push(line.booking, line.bytes, 0);
            }
        }
    }

    /// For a queue that was made again, whose sequences begin anew.
    pub fn renumber(&mut self, next: u64) {
        (self.end, self.rows) = (next, 0);
        for line in std::mem::take(&mut self.lines) {
            self.push(line.booking, line.bytes, 0);
        }
    }

    /// Gives up the bookings from this sequence on whose messages will not come. Returns whether
    /// there were any.
    pub fn vacate(&mut self, sequence: u64, is_gone: impl Fn(MessageKey) -> bool) -> bool {
        let before = self.listed.len();
        for line in self.lines.range_mut(self.index_of(sequence)..) {
            self.rows -= line.rows();
            for key in line.booking.keys.extract_if(.., |key| is_gone(*key)) {
                self.listed.remove(&key);
                self.is_changed = true;
                self.packs.clear();
            }
            self.rows += line.rows();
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
