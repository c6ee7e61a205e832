//! The dead letters that the broker holds: reading, replaying and dropping them.

mod claim;
mod drop;
mod replay;
mod sweep;

use std::collections::BTreeMap;

use bytes::Bytes;
use tokio::sync::Semaphore;

pub use replay::Queued;
pub use sweep::Sweeper;

use crate::broker::{Broker, Lookup, StoredMessage};
use crate::dead_letter::{Bulky, DeadLetter, Parts, Unreadable};
use crate::model::{Blocker, BlockerKind, Namespace, Refusal};

/// The most that may be on its way from the broker, or read and not yet used. A server cuts off a
/// client for which it holds 64 MiB, and its answers are a third larger than the messages in them.
pub const MAX_BYTES_AHEAD: usize = 32 << 20;
/// For the whole process, since the redrives of a host share a connection, as do its console's jobs.
static ON_THE_WAY: Semaphore = Semaphore::const_new(MAX_BYTES_AHEAD);

#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub broker: &'a Broker,
    pub namespace: &'a Namespace,
}

/// How much of a large letter to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Enough to list and filter it.
    Summary,
    Whole,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Broker(#[from] Blocker),
    #[error("dead letter {0} cannot be read: {1}")]
    Unreadable(u64, Unreadable),
    #[error("dead letter {0} cannot be read: its stored parts are gone or altered")]
    PartsGone(u64),
}

impl Store<'_> {
    /// The number of dead letters of each pipeline.
    pub async fn counts(&self) -> Result<BTreeMap<String, u64>, Blocker> {
        let (stream, prefix) =
            (self.namespace.dead_letter_stream(), self.namespace.dead_letter_subject(""));
        let counts = self.broker.count_by_subject(&stream, &format!("{prefix}*")).await?;
        Ok(counts
            .into_iter()
            .filter_map(|(subject, count)| Some((subject.strip_prefix(&prefix)?.into(), count)))
            .collect())
    }

    /// How many of a pipeline's replays are queued or under way.
    pub async fn replaying(&self, pipeline: &str) -> Result<u64, Blocker> {
        let reader = self.broker.consumer(&self.namespace.replay_stream(), pipeline).await?;
        Ok(reader.map_or(0, |reader| reader.backlog + reader.unacked))
    }

    /// The sequences of the oldest letter and of the latest.
    pub async fn range(&self) -> Result<(u64, u64), Blocker> {
        let stream = self.broker.stream(&self.namespace.dead_letter_stream()).await?;
        Ok(stream.map_or((1, 0), |stream| (stream.state.first_seq.max(1), stream.state.last_seq)))
    }

    pub async fn get(
        &self,
        sequence: u64,
        detail: Detail,
    ) -> Result<Option<DeadLetter>, ReadError> {
        match self.letter(Lookup::Sequence(sequence)).await? {
            Some(stored) => self.read(stored, detail).await,
            None => Ok(None),
        }
    }

    async fn has(&self, sequence: u64) -> Result<bool, Blocker> {
        Ok(self.letter(Lookup::Sequence(sequence)).await?.is_some())
    }

    /// The first letter at or after a sequence, of one pipeline or of any, still to be read.
    pub async fn next(
        &self,
        from: u64,
        pipeline: Option<&str>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        self.letter(Lookup::Next {
            filter: &self.namespace.dead_letter_subject(pipeline.unwrap_or("*")),
            from,
        })
        .await
    }

    /// `None` if it has been replayed or dropped since it was fetched, and its parts with it.
    pub async fn read(
        &self,
        stored: StoredMessage,
        detail: Detail,
    ) -> Result<Option<DeadLetter>, ReadError> {
        match self.open(stored.sequence, &stored.header_block, stored.payload, detail).await {
            Err(ReadError::PartsGone(sequence)) if !self.has(sequence).await? => Ok(None),
            result => result.map(Some),
        }
    }

    /// How many reads may be under way. A message's size is known only once it has come, so each
    /// counts as the largest that the broker takes.
    pub fn reads_at_once(&self) -> usize {
        (MAX_BYTES_AHEAD / self.broker.max_payload().max(1)).max(1)
    }

    async fn letter(&self, lookup: Lookup<'_>) -> Result<Option<StoredMessage>, Blocker> {
        self.fetch(&self.namespace.dead_letter_stream(), lookup).await
    }

    async fn fetch(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let _room = ON_THE_WAY.acquire_many((MAX_BYTES_AHEAD / self.reads_at_once()) as u32).await;
        absent_if_missing(self.broker.stored_message(stream, lookup).await)
    }

    async fn part(&self, subject: &str) -> Result<Option<StoredMessage>, Blocker> {
        absent_if_missing(
            self.broker
                .stored_message(&self.namespace.parts_stream(), Lookup::Last { subject })
                .await,
        )
    }

    async fn open(
        &self,
        sequence: u64,
        header_block: &[u8],
        payload: Bytes,
        detail: Detail,
    ) -> Result<DeadLetter, ReadError> {
        let (mut letter, parts) = DeadLetter::decode(header_block, payload)
            .map_err(|problem| ReadError::Unreadable(sequence, problem))?;
        for parts in parts {
            if detail == Detail::Whole
                || matches!(
                    parts.field,
                    Bulky::Subject | Bulky::Code | Bulky::Reason | Bulky::History
                )
            {
                parts.field.set(
                    &mut letter,
                    self.join(&parts).await?.ok_or(ReadError::PartsGone(sequence))?.into(),
                );
            }
        }
        Ok(letter)
    }

    async fn join(&self, parts: &Parts) -> Result<Option<Vec<u8>>, Blocker> {
        let mut content = Vec::new();
        for index in 0..parts.count {
            let Some(part) =
                self.part(&self.namespace.parts_subject(&format!("{}.{index}", parts.key))).await?
            else {
                return Ok(None);
            };
            content.extend_from_slice(&part.payload);
        }
        Ok(parts.key.ends_with(&Parts::hash(&content).to_string()).then_some(content))
    }
}

fn refused(refusal: Refusal) -> Blocker {
    match refusal {
        Refusal::ForNow(blocker) => blocker,
        Refusal::Never(reason) => BlockerKind::Full.because(reason),
    }
}

/// A stream that does not exist yet holds nothing.
fn absent_if_missing<T>(result: Result<Option<T>, Blocker>) -> Result<Option<T>, Blocker> {
    match result {
        Err(blocker) if blocker.kind == BlockerKind::Missing => Ok(None),
        result => result,
    }
}
