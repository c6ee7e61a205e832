//! Reads stored messages.
//!
//! There are three ways: `api`, `direct` and `reader`. `choice` picks one for a single message, `scan`
//! goes through many, and `census` tells which are there without reading them.

mod api;
mod census;
mod choice;
mod direct;
mod reader;
mod scan;

use std::collections::HashMap;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

pub(super) use choice::max_reread;
pub use scan::Scan;

use super::link::{Received, Unanswered};
use super::pull::pull_call;
use super::{Broker, StreamInfo};
use crate::config::Retention;
use crate::model::{Blocker, BlockerKind, Message, Position, subject};

/// The most that reads which take turns may have on its way from the broker. A server cuts off a
/// client for which it holds 64 MiB, and the API's answers are a third larger than their messages.
const MAX_BYTES_AHEAD: usize = 24 << 20;
const READERS_AT_ONCE: usize = 4;
const SCANS_AT_ONCE: usize = 6;

/// Which stored message to fetch.
#[derive(Clone, Copy, Debug)]
pub enum Lookup<'a> {
    Sequence(u64),
    Last {
        subject: &'a str,
    },
    /// The first one that matches, at or after a sequence.
    Next {
        filter: &'a str,
        from: u64,
    },
}

impl Lookup<'_> {
    fn query(self) -> Value {
        match self {
            Self::Sequence(sequence) => json!({ "seq": sequence }),
            Self::Last { subject } => json!({ "last_by_subj": subject }),
            Self::Next { filter, from } => json!({ "next_by_subj": filter, "seq": from }),
        }
    }
}

#[derive(Clone, Debug)]
pub struct StoredMessage {
    pub sequence: u64,
    pub stored_at: Timestamp,
    pub subject: String,
    pub header_block: Bytes,
    pub payload: Bytes,
}

impl StoredMessage {
    pub fn position(&self, stream: &str) -> Position {
        let stored_at_ns = self.stored_at.as_nanosecond().try_into().unwrap_or(0);
        Position { stream: stream.into(), sequence: self.sequence, stored_at_ns }
    }

    pub fn into_message(self, stream: &str, attempt: u32) -> Message {
        let position = Some(self.position(stream));
        Message::decode(position, attempt, self.subject.as_bytes(), self.header_block, self.payload)
    }
}

/// What the caller of a read needs, and knows.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// Whether the payload may be left out.
    pub is_head: bool,
    /// The message has no more bytes than this, its subject included.
    pub at_most: usize,
}

impl Need {
    pub const WHOLE: Self = Self { is_head: false, at_most: usize::MAX };
    pub const HEAD: Self = Self { is_head: true, ..Self::WHOLE };
}

pub(super) struct Reads {
    streams: Mutex<HashMap<String, choice::Known>>,
    bytes_ahead: Semaphore,
    readers: Semaphore,
    scans: Semaphore,
}

impl Default for Reads {
    fn default() -> Self {
        Self {
            streams: Mutex::default(),
            bytes_ahead: Semaphore::new(MAX_BYTES_AHEAD),
            readers: Semaphore::new(READERS_AT_ONCE),
            scans: Semaphore::new(SCANS_AT_ONCE),
        }
    }
}

/// The API calls with which a host reads a stream through consumers that it makes for the purpose.
pub fn reader_calls(stream: &str) -> [String; 3] {
    let delete = format!("CONSUMER.DELETE.{stream}.*");
    [format!("CONSUMER.CREATE.{stream}"), pull_call(stream, "*"), delete]
}

impl Broker {
    /// Takes the bytes as they are. The answer is never older than the leader's was at the call,
    /// except that a replica may still show a large message that has just been deleted.
    ///
    /// It fails with a conflict where every way to read might cut a leaf link.
    pub async fn stored_message(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        self.read(stream, lookup, Need::WHOLE).await
    }

    /// Where a message is and when it was stored, for which its payload need not travel.
    pub async fn stored_position(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<Position>, Blocker> {
        Ok(self.read(stream, lookup, Need::HEAD).await?.map(|stored| stored.position(stream)))
    }

    /// The sequence of the first message after `after` that any of the filters matches.
    pub async fn next_sequence(
        &self,
        stream: &str,
        filters: &[String],
        after: u64,
    ) -> Result<Option<u64>, Blocker> {
        let (mut sequences, from) = (Vec::new(), after.saturating_add(1));
        for filter in filters {
            let next = self.stored_position(stream, Lookup::Next { filter, from }).await?;
            sequences.extend(next.map(|position| position.sequence));
        }
        Ok(sequences.into_iter().min())
    }

    /// The sequence from which on every message was stored at or after this time.
    pub async fn first_from(&self, stream: &StreamInfo, at: Timestamp) -> Result<u64, Blocker> {
        let (mut low, mut high) = (stream.state.first_seq.max(1), stream.state.last_seq + 1);
        while low < high {
            let middle = low.midpoint(high);
            let lookup = Lookup::Next { filter: ">", from: middle };
            match self.stored_position(&stream.config.name, lookup).await? {
                Some(found) if i128::from(found.stored_at_ns) < at.as_nanosecond() => {
                    low = found.sequence.saturating_add(1).min(high);
                }
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// When the first message that matches, at or after `from`, was stored.
    pub async fn first_stored_at(
        &self,
        stream: &str,
        filter: &str,
        from: u64,
    ) -> Result<Option<Timestamp>, Blocker> {
        // Such a message may be too large to read, but the stream knows the time of its first.
        if self.may_be_beyond_leaf()
            && let Some(info) = self.stream(stream).await?
            && info.config.retention == Retention::Workqueue
            && info.state.messages > 0
            && from <= info.state.first_seq
            && info.state.first_ts > Timestamp::UNIX_EPOCH
            && matches_all(filter, &info)
        {
            return Ok(Some(info.state.first_ts));
        }
        let found = self.read(stream, Lookup::Next { filter, from }, Need::HEAD).await?;
        Ok(found.map(|found| found.stored_at))
    }

    /// For callers that start any number of reads. It waits until the connection has room.
    pub async fn read_in_turn(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        need: Need,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let bytes = MAX_BYTES_AHEAD / self.reads_at_once();
        let _room = self.0.reads.bytes_ahead.acquire_many(bytes as u32).await;
        // In a box, so that the many that wait are small.
        Box::pin(self.read(stream, lookup, need)).await
    }

    /// How many of those may be under way. A message's size is known only once it has come, so each
    /// counts as the largest that the broker takes.
    pub fn reads_at_once(&self) -> usize {
        (MAX_BYTES_AHEAD / self.max_payload().max(1)).clamp(1, 64)
    }

    /// The most bytes of headers and payload that can be read back from `subject` by direct get.
    pub fn max_readable(&self, subject: &str) -> usize {
        match self.may_be_beyond_leaf() {
            true => direct::max_bytes(self.max_payload()).saturating_sub(subject.len()),
            false => self.max_payload(),
        }
    }
}

fn matches_all(filter: &str, StreamInfo { config, .. }: &StreamInfo) -> bool {
    filter == ">"
        || !config.is_fed() && config.subjects.iter().all(|it| subject::covers(filter, it))
}

/// `None` for the status that says that there is no such message.
fn read_reply(
    stream: &str,
    reply: Received,
    read: impl FnOnce(Received) -> Option<StoredMessage>,
) -> Result<Option<StoredMessage>, Blocker> {
    let first_line = reply.header_block.split(|byte| *byte == b'\r').next().unwrap_or_default();
    let status = String::from_utf8_lossy(first_line).into_owned();
    match read(reply) {
        None if status.starts_with("NATS/1.0 404") => Ok(None),
        None => Err(BlockerKind::Conflict
            .because(format!("stream {stream} answers a read with `{}`", status.escape_debug()))),
        found => Ok(found),
    }
}

fn unserved(why: Unanswered, subject: &str) -> Blocker {
    match why {
        Unanswered::NoResponders => BlockerKind::Missing
            .because(format!("nobody answers `{subject}`; the account may lack that import")),
        why => why.explain(subject),
    }
}
