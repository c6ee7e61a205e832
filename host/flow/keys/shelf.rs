//! What an owner knows of one parked key's subject.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;

use super::errands::Chore;
use super::queue::Rank;
use crate::flow::held::Slot;
use crate::stored::page::{Ledger, MAX_COPIES, Spans, Spot};

pub struct Shelf {
    /// The sequence of the last page, or 0 if there is none. `None` until that has been read.
    pub last: Option<u64>,
    /// As stored, with the progress since.
    pub ledger: Ledger,
    /// Messages that wait to be parked, and since when.
    pub line: BTreeSet<Rank>,
    pub line_since: Instant,
    /// Whether the line must leave memory even if its turn is near.
    pub is_urgent: bool,
    /// A page that is on its way, or may have been stored.
    pub sent: Option<Box<Sent>>,
    /// Whether there is progress that no page has.
    pub is_dirty: bool,
    /// Whether the stream had no room even to note that.
    pub was_refused: bool,
    pub written_at: Instant,
    /// Every message before it is finished or in memory.
    pub cursor: Cursor,
    /// The bytes of those in memory.
    pub loaded: usize,
    /// Pages that have been read and are not finished.
    pub open_pages: BTreeMap<u64, (Spot, Range<u64>)>,
    /// Finished pages. They are deleted once a write has shown that the stream is still the same one.
    pub finished: BTreeMap<u64, Spot>,
    pub to_delete: Vec<Spot>,
    pub has_parts: bool,
    /// The serial of the errand under way. A key has one at a time.
    pub errand: Option<u64>,
    pub last_chore: Chore,
    pub retry_at: Instant,
    pub is_due: bool,
    /// It waits for room in memory.
    pub is_starved: bool,
    /// Its share of memory is only a few messages.
    pub is_tight: bool,
    /// Whether the key's last turn may have gone to a message that was not parked.
    pub follows_delivered: bool,
}

pub struct Sent {
    pub nonce: u64,
    pub page: Bytes,
    pub end: u64,
    pub spans: Spans,
    pub slots: Vec<Slot>,
    pub has_progress: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub sequence: u64,
    pub number: u64,
}

/// Stands for a parked message's sequence. Whoever reads its page gets the same.
pub fn sequence_of(page: u64, index: usize) -> u64 {
    page.saturating_mul(MAX_COPIES as u64).saturating_add(index as u64)
}

pub fn page_of(sequence: u64) -> u64 {
    sequence / MAX_COPIES as u64
}

impl Shelf {
    pub fn new(last: Option<u64>, spell: u64, now: Instant) -> Box<Self> {
        Box::new(Self {
            last,
            ledger: Ledger { spell, ..Ledger::default() },
            line: BTreeSet::new(),
            line_since: now,
            is_urgent: false,
            sent: None,
            is_dirty: false,
            was_refused: false,
            written_at: now,
            cursor: Cursor::default(),
            loaded: 0,
            open_pages: BTreeMap::new(),
            finished: BTreeMap::new(),
            to_delete: Vec::new(),
            has_parts: false,
            errand: None,
            last_chore: Chore::Look,
            retry_at: now,
            is_due: false,
            is_starved: false,
            is_tight: false,
            follows_delivered: true,
        })
    }

    pub fn is_unsaved(&self) -> bool {
        self.sent.is_some() || self.is_dirty && (!self.was_refused || self.ledger.left() == 0)
    }

    pub fn note_attempt(&mut self, (spell, number): (u64, u64), attempt: u32) {
        if spell == self.ledger.spell && attempt > self.ledger.progress.attempt(number).max(1) {
            self.ledger.progress.set_attempt(number, attempt);
            self.is_dirty = true;
        }
    }

    pub fn finish(&mut self, (spell, number): (u64, u64), sequence: u64) {
        if spell == self.ledger.spell {
            self.ledger.progress.finish(number..number + 1);
            self.is_dirty = true;
            self.close_if_finished(page_of(sequence));
        }
    }

    pub fn close_if_finished(&mut self, page: u64) {
        if let Some((spot, numbers)) = self.open_pages.get(&page).cloned()
            && self.ledger.progress.are_finished(numbers)
        {
            self.open_pages.remove(&page);
            self.finished.insert(page, spot);
        }
    }

    /// A message leaves memory. If it is not finished, it is read again.
    pub fn unload(&mut self, (spell, number): (u64, u64), bytes: usize) {
        if spell == self.ledger.spell {
            self.loaded = self.loaded.saturating_sub(bytes);
            if !self.ledger.progress.are_finished(number..number + 1) {
                self.cursor = Cursor::default();
            }
        }
    }

    /// The last page stays, since the next write must name it.
    pub fn give_up_finished(&mut self) {
        let spent = self.finished.extract_if(..self.last.unwrap_or(0), |_, _| true);
        self.to_delete.extend(spent.map(|(_, spot)| spot));
    }
}
