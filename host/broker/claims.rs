//! A pipeline's table of dedupe keys.
//!
//! A key's value is its holder's message id, with " done" after it once the outputs are stored. Until
//! then a header says where the holder is pending, and whether a host has it.

use std::task::{Context, Poll};

use bytes::Bytes;

use super::kv::{is_marker, revision};
use super::link::{ANSWER_WITHIN, Request, Unanswered};
use super::{Buckets, StoredMessage};
use crate::flow::{Claimant, Found, Holder, Mark};
use crate::model::{Blocker, BlockerKind, Header, Id, Source, headers};

const CLAIM: &str = "Caddis-Claim";
const DONE: &str = " done";
/// Each try that fails has met another's write.
const MAX_TRIES: usize = 16;

pub struct Claims {
    pub buckets: Buckets,
    pub table: String,
}

/// The write with which a claim, or a mark as done, begins. Most need no other.
pub struct FirstWrite {
    request: Request,
    key: Id,
    claimant: Claimant,
    /// Whether it was stored, once that is known.
    outcome: Option<Result<bool, Box<Blocker>>>,
}

impl Claims {
    /// Sends a claim of a key that is free, or at the revision `replacing`.
    pub fn start_claim(&self, key: Id, claimant: Claimant, replacing: Option<u64>) -> FirstWrite {
        let request = self.send(key, claimant, Mark::Running, Some(replacing.unwrap_or(0)));
        FirstWrite { request, key, claimant, outcome: None }
    }

    pub fn start_done(&self, key: Id, claimant: Claimant) -> FirstWrite {
        let request = self.send(key, claimant, Mark::Done, None);
        FirstWrite { request, key, claimant, outcome: None }
    }

    /// Whether the write was stored, which is [`Found::Done`]. If not, it needs [`Self::finish`].
    pub fn poll(&self, write: &mut FirstWrite, context: &mut Context<'_>) -> Poll<bool> {
        write.request.poll_reply(context).map(|reply| {
            matches!(write.outcome.insert(self.was_stored(reply).map_err(Box::new)), Ok(true))
        })
    }

    pub async fn finish(&self, write: FirstWrite) -> Result<Found, Blocker> {
        let FirstWrite { request, key, claimant, outcome } = write;
        let is_stored = match outcome {
            Some(outcome) => outcome.map_err(|blocker| *blocker)?,
            None => self.was_stored(request.reply(ANSWER_WITHIN).await)?,
        };
        if is_stored {
            return Ok(Found::Done);
        }
        // Only a claim expects a revision, so only a claim gets here.
        for _ in 1..MAX_TRIES {
            let after = match self.read(key).await? {
                None => 0,
                Some(entry) if is_marker(&entry) || is_held_by(&entry, claimant) => entry.sequence,
                Some(entry) if entry.payload.ends_with(DONE.as_bytes()) => {
                    return Ok(Found::Taken(None));
                }
                Some(entry) => return Ok(Found::Taken(Some(holder(&entry)))),
            };
            if self.write(key, claimant, Mark::Running, after).await? {
                return Ok(Found::Done);
            }
        }
        Err(down(BlockerKind::Unavailable.because("other hosts keep changing a dedupe key")))
    }

    /// Does nothing unless the claimant holds the key.
    pub async fn mark(&self, key: Id, claimant: Claimant, mark: Mark) -> Result<(), Blocker> {
        for _ in 0..MAX_TRIES {
            let held = self.read(key).await?.filter(|entry| is_held_by(entry, claimant));
            let Some(entry) = held else { return Ok(()) };
            // A renewal may be late, so it shows life without ending the wait.
            let is_waiting = mark == Mark::Running && holder(&entry).is_waiting;
            let mark = if is_waiting { Mark::Waiting } else { mark };
            if self.write(key, claimant, mark, entry.sequence).await? {
                return Ok(());
            }
        }
        Err(down(BlockerKind::Unavailable.because("other hosts keep changing a dedupe key")))
    }

    async fn read(&self, key: Id) -> Result<Option<StoredMessage>, Blocker> {
        self.buckets.last(&self.table, &key.to_string()).await.map_err(down)
    }

    /// Returns false if the key's revision is not `after`.
    async fn write(
        &self,
        key: Id,
        claimant: Claimant,
        mark: Mark,
        after: u64,
    ) -> Result<bool, Blocker> {
        self.was_stored(self.send(key, claimant, mark, Some(after)).reply(ANSWER_WITHIN).await)
    }

    fn send(&self, key: Id, claimant: Claimant, mark: Mark, after: Option<u64>) -> Request {
        let (Claimant { id, source, sequence }, key) = (claimant, key.hex());
        let value = |end: &str| Some([&id.hex(), end.as_bytes()].concat().into());
        let unfinished = |state: &str| {
            // With room for the expected revision.
            let mut headers = Vec::with_capacity(2);
            headers.push(Header::new(CLAIM, format!("{source} {sequence} {state}")));
            (value(""), headers)
        };
        let (value, headers) = match mark {
            Mark::Running => unfinished("running"),
            Mark::Waiting => unfinished("waiting"),
            Mark::Done => (value(DONE), Vec::new()),
            Mark::Free => (None, Vec::new()),
        };
        let key = str::from_utf8(&key).unwrap_or_default();
        self.buckets.send(&self.buckets.change(headers, &self.table, key, value, after))
    }

    fn was_stored(&self, reply: Result<Bytes, Unanswered>) -> Result<bool, Blocker> {
        match revision(reply, &self.table) {
            Ok(_) => Ok(true),
            Err(unwritten) => unwritten.into_blocker().map_or(Ok(false), |why| Err(down(why))),
        }
    }
}

fn down(why: Blocker) -> Blocker {
    why.kind.because(format!("the dedupe bucket is unavailable: {why}"))
}

fn is_held_by(entry: &StoredMessage, claimant: Claimant) -> bool {
    entry.payload == claimant.id.to_string().as_bytes()
}

fn holder(entry: &StoredMessage) -> Holder {
    let headers = headers::parse(&entry.header_block).unwrap_or_default();
    let words: Vec<&str> = headers::find(&headers, CLAIM).unwrap_or_default().split(' ').collect();
    let claimant = || {
        Some(Claimant {
            id: str::from_utf8(&entry.payload).ok()?.parse().ok()?,
            source: words.first()?.parse::<Source>().ok()?,
            sequence: words.get(1)?.parse().ok()?,
        })
    };
    Holder {
        revision: entry.sequence,
        claimant: claimant(),
        is_waiting: words.get(2) == Some(&"waiting"),
    }
}
