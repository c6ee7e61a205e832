//! A pipeline's table of dedupe keys.
//!
//! A key's value is its holder's message id, with " done" after it once the outputs are stored. Until
//! then a header says where the holder is pending, and whether a host has it.

use super::kv::is_marker;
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

impl Claims {
    pub async fn claim(
        &self,
        key: Id,
        claimant: Claimant,
        replacing: Option<u64>,
    ) -> Result<Found, Blocker> {
        let mut after = replacing.unwrap_or(0);
        for _ in 0..MAX_TRIES {
            if self.write(key, claimant, Mark::Running, Some(after)).await? {
                return Ok(Found::Done);
            }
            after = match self.read(key).await? {
                None => 0,
                Some(entry) if is_marker(&entry) || is_held_by(&entry, claimant) => entry.sequence,
                Some(entry) if entry.payload.ends_with(DONE.as_bytes()) => {
                    return Ok(Found::Taken(None));
                }
                Some(entry) => return Ok(Found::Taken(Some(holder(&entry)))),
            };
        }
        Err(down(BlockerKind::Unavailable.because("a key keeps changing")))
    }

    pub async fn mark(&self, key: Id, claimant: Claimant, mark: Mark) -> Result<(), Blocker> {
        if mark == Mark::Done {
            return self.write(key, claimant, mark, None).await.map(drop);
        }
        for _ in 0..MAX_TRIES {
            let held = self.read(key).await?.filter(|entry| is_held_by(entry, claimant));
            let Some(entry) = held else { return Ok(()) };
            // A renewal may be late, so it shows life without ending the wait.
            let is_waiting = mark == Mark::Running && holder(&entry).is_waiting;
            let mark = if is_waiting { Mark::Waiting } else { mark };
            if self.write(key, claimant, mark, Some(entry.sequence)).await? {
                return Ok(());
            }
        }
        Err(down(BlockerKind::Unavailable.because("a key keeps changing")))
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
        after: Option<u64>,
    ) -> Result<bool, Blocker> {
        let Claimant { id, source, sequence } = claimant;
        let unfinished = |state: &str| {
            (Some(id.to_string()), vec![Header::new(CLAIM, format!("{source} {sequence} {state}"))])
        };
        let (value, headers) = match mark {
            Mark::Running => unfinished("running"),
            Mark::Waiting => unfinished("waiting"),
            Mark::Done => (Some(format!("{id}{DONE}")), Vec::new()),
            Mark::Free => (None, Vec::new()),
        };
        let key = key.to_string();
        match self
            .buckets
            .publish_with(headers, &self.table, &key, value.map(Into::into), after)
            .await
        {
            Ok(_) => Ok(true),
            Err(unwritten) => {
                unwritten.into_blocker().map_or(Ok(false), |blocker| Err(down(blocker)))
            }
        }
    }
}

fn down(why: Blocker) -> Blocker {
    why.kind.because(format!("the dedupe table is down: {why}"))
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
