//! The filters that look into a dead letter, and what they have let through so far.

use std::time::{Duration, Instant};

use memchr::memmem;

use super::dead_letters::{Listing, Selection};
use super::matching::Match;
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Store};
use crate::model::{Blocker, Id, clock};

/// One filter reads for this long, and then lets the others and the index have their turn.
const TURN: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Content {
    /// Of the message, as its handler saw it.
    pub id: Option<Id>,
    /// The start of a digest.
    pub handler: Option<String>,
    pub matching: Option<Match>,
    /// In the payload.
    pub contains: Option<String>,
}

pub fn parse_id(written: &str) -> Result<Id, &'static str> {
    written.parse().map_err(|_| "write a message's id, which has 32 hex digits")
}

pub fn parse_digest(written: &str) -> Result<String, &'static str> {
    let digits = written.strip_prefix("sha256:").unwrap_or(written);
    let is_digest =
        (1..=64).contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_hexdigit());
    is_digest
        .then(|| digits.to_ascii_lowercase())
        .ok_or("write a handler's SHA-256 digest, or its first hex digits")
}

impl Content {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// How much of a letter the filters need, where the caller needs `wanted`.
    pub fn detail(&self, wanted: Detail) -> Detail {
        if self.matching.is_some() || self.contains.is_some() { Detail::Whole } else { wanted }
    }

    pub fn passes_summary(&self, letter: &DeadLetter) -> bool {
        self.id.is_none_or(|id| id.hex() == letter.id.as_bytes())
            && self.handler.as_ref().is_none_or(|it| letter.handler_digest.starts_with(it))
    }

    pub fn passes_message(&self, letter: &DeadLetter) -> bool {
        let is_in = |text: &String| memmem::find(&letter.payload, text.as_bytes()).is_some();
        self.contains.as_ref().is_none_or(is_in)
            && self.matching.as_ref().is_none_or(|it| it.has_letter(letter))
    }
}

/// The letters that have passed one such filter. A letter never changes, so each is read once.
pub(super) struct Sieve {
    pub content: Content,
    /// In the stream's order.
    pub passed: Vec<u64>,
    pub read_to: u64,
    pub is_caught_up: bool,
    pub wanted_at: Instant,
}

impl Sieve {
    pub fn new(content: Content) -> Self {
        Self {
            content,
            passed: Vec::new(),
            read_to: 0,
            is_caught_up: false,
            wanted_at: clock::now(),
        }
    }

    /// An empty one that goes on where this one has stopped.
    pub fn sequel(&self) -> Self {
        Self { read_to: self.read_to, ..Self::new(self.content.clone()) }
    }

    pub fn join(&mut self, sequel: Self) {
        self.passed.extend(sequel.passed);
        (self.read_to, self.is_caught_up) = (sequel.read_to, sequel.is_caught_up);
    }

    /// Reads for one turn, up to the letter `last`.
    pub async fn sift(&mut self, store: Store<'_>, last: u64) -> Result<(), Blocker> {
        let mut listing = Listing::new(store, Selection::default()).await?;
        listing.range = (listing.range.0.max(self.read_to + 1), last);
        let (detail, until) = (self.content.detail(Detail::Summary), clock::now() + TURN);
        while let Some((sequence, letter)) = listing.next(detail).await? {
            let has = self.content.passes_summary(&letter) && self.content.passes_message(&letter);
            self.passed.extend(has.then_some(sequence));
            self.read_to = sequence;
            if clock::now() > until {
                return Ok(());
            }
        }
        (self.read_to, self.is_caught_up) = (last, true);
        Ok(())
    }
}
