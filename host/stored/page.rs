//! A parked key's subject holds pages. Each has copies of some messages, and the key's ledger as it
//! was when the page was written. So the last page says all that a new owner needs to know.
//!
//! A page is the byte 1, which is its version, and then a [`Page`] in postcard's format.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::copy::{self, Content};
use crate::model::{Cause, Failure, Id, Message, Position};

const VERSION: u8 = 1;
pub const MAX_COPIES: usize = 1_024;
const MAX_BYTES: usize = 256 << 10;

/// What one stored message holds. The rest of a larger page goes in parts.
pub fn max_bytes(max_payload: usize) -> usize {
    MAX_BYTES.min(max_payload / 2).max(1)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Tells a writer that got no answer whether the last page is its own.
    pub nonce: u64,
    pub ledger: Ledger,
    /// They have the last numbers before the ledger's `end`. A page with none only notes progress.
    pub copies: Vec<Bytes>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// Names one time of being parked, in which messages are numbered from 0.
    pub spell: u64,
    /// The start of the key's text.
    pub label: Option<String>,
    /// How many messages have been parked.
    pub end: u64,
    pub spans: Spans,
    pub progress: Progress,
}

/// A flow extends the one for the stream that it reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spans {
    pub source: Option<Span>,
    /// In the queue of a pipeline with partitions.
    pub queue: Option<Span>,
}

/// Each of the key's messages in this stretch of its stream is parked or finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// Of the stream's name and of the setting that gave the key.
    pub basis: Id,
    pub first: u64,
    pub last: u64,
    /// When `last` was stored. A stream that is made again has later times for the same sequences.
    pub stored_at_ns: u64,
}

/// Every message before `next` is finished, except the open ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    next: u64,
    /// With the attempt that each is on, or 0 if its copy has that.
    open: BTreeMap<u64, u32>,
}

/// Where a page is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub sequence: u64,
    pub parts: Option<Id>,
}

impl Page {
    pub fn copy_of(message: &Message) -> Bytes {
        let writes = copy::encode(message, message.attempt, String::new(), 0, Id::random);
        writes.into_iter().next().map(|write| write.payload).unwrap_or_default()
    }

    /// `position` is the page's, for a copy that cannot be read.
    pub fn message_of(copy: Bytes, position: Position) -> Message {
        let copy = Message::decode(Some(position), 1, b"", Bytes::new(), copy);
        match copy::decode(&copy) {
            Content::Whole(message) => *message,
            _ => {
                copy.with_flaw(Failure::new(Cause::Malformed, "unreadable-copy", "it is not whole"))
            }
        }
    }

    pub fn numbers(&self) -> Range<u64> {
        self.ledger.end - self.copies.len() as u64..self.ledger.end
    }

    pub fn encode(&self) -> Bytes {
        postcard::to_extend(self, vec![VERSION]).unwrap_or_default().into()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let page: Self = postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()?;
        let Ledger { end, progress, .. } = &page.ledger;
        let is_sound = page.copies.len() <= MAX_COPIES
            && (page.copies.len() as u64..u64::MAX / 2).contains(end)
            && progress.next <= *end
            && progress.open.keys().all(|number| *number < progress.next);
        is_sound.then_some(page)
    }
}

impl Ledger {
    /// How many of the parked messages are not finished.
    pub fn left(&self) -> u64 {
        self.end.saturating_sub(self.progress.next) + self.progress.open.len() as u64
    }
}

impl Progress {
    pub fn are_finished(&self, numbers: Range<u64>) -> bool {
        numbers.is_empty() || numbers.end <= self.next && self.open.range(numbers).next().is_none()
    }

    pub fn attempt(&self, number: u64) -> u32 {
        self.open.get(&number).copied().unwrap_or(0)
    }

    pub fn set_attempt(&mut self, number: u64, attempt: u32) {
        self.open_before(number + 1);
        self.open.entry(number).and_modify(|noted| *noted = attempt);
    }

    pub fn finish(&mut self, numbers: Range<u64>) {
        self.open_before(numbers.start);
        self.open.extract_if(numbers.clone(), |_, _| true).for_each(drop);
        self.next = self.next.max(numbers.end);
    }

    fn open_before(&mut self, end: u64) {
        self.open.extend((self.next..end).map(|number| (number, 0)));
        self.next = self.next.max(end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Page {
        let mut ledger = Ledger { spell: 7, label: Some("a".into()), end: 9, ..Ledger::default() };
        let basis = "01".repeat(16).parse().unwrap();
        ledger.spans.source = Some(Span { basis, first: 3, last: 20, stored_at_ns: 5 });
        ledger.progress.finish(0..2);
        ledger.progress.finish(4..5);
        ledger.progress.set_attempt(2, 3);
        Page { nonce: 6, ledger, copies: vec!["x".into()] }
    }

    #[test]
    fn progress_keeps_what_was_passed_over() {
        let Ledger { progress, .. } = sample().ledger;
        let finished = Vec::from_iter((0..9).filter(|n| progress.are_finished(*n..n + 1)));
        assert_eq!(finished, [0, 1, 4]);
        assert_eq!([2, 3].map(|number| progress.attempt(number)), [3, 0]);
        assert_eq!(sample().ledger.left(), 6);
    }

    #[test]
    fn the_format_is_fixed() {
        let stored = format!("0106070101610901{}0314050005020203030001 0178", "01".repeat(16));
        let stored = hex::decode(stored.replace(' ', "")).unwrap();
        assert_eq!(sample().encode(), stored);
        assert_eq!(Page::decode(&stored), Some(sample()));
    }

    #[test]
    fn fuzz_a_page_that_decodes_has_sound_numbers() {
        crate::fuzz::bytes(&[&sample().encode()[..]], |bytes| {
            if let Some(page) = Page::decode(bytes) {
                assert!(page.ledger.left() <= page.numbers().end);
            }
        });
    }
}
