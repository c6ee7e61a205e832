//! The dead letters that the broker holds: reading, replaying and dropping them.

mod claim;
mod drop;
mod replay;
mod sweep;

use std::collections::BTreeMap;

use bytes::Bytes;

pub use drop::Reserved;
pub use replay::Queued;
pub use sweep::Sweeper;

use crate::broker::{Broker, Lookup, Need, Scan, StoredMessage};
pub use crate::dead_letter::Detail;
use crate::dead_letter::{DeadLetter, Parts, Unreadable};
use crate::model::{Blocker, BlockerKind, Namespace, Refusal};

/// The most letters to replay or drop together, and the weight at which a batch is full.
pub const MAX_BATCH: usize = 2_048;
pub const MAX_BATCH_BYTES: usize = 4 << 20;
const WRITES_AT_ONCE: usize = 512;

/// With its sequence. Several are always in the order of their sequences.
pub type Letter = (u64, DeadLetter);

#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub broker: &'a Broker,
    pub namespace: &'a Namespace,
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

impl<'a> Store<'a> {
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
        let need = Need { is_head: detail == Detail::Summary, ..Need::WHOLE };
        let stream = self.namespace.dead_letter_stream();
        match self.fetch(&stream, Lookup::Sequence(sequence), need).await? {
            Some(stored) => self.read(&stored, detail).await,
            None => Ok(None),
        }
    }

    /// Goes through the letters of one pipeline or of any, which are still to be read.
    pub fn scan(&self, pipeline: Option<&str>, range: (u64, u64), detail: Detail) -> Scan<'a> {
        let filter = self.namespace.dead_letter_subject(pipeline.unwrap_or("*"));
        let stream = self.namespace.dead_letter_stream();
        self.broker.scan(&stream, &filter, range, detail == Detail::Summary)
    }

    /// `None` if it has been replayed or dropped since it was fetched, and its parts with it.
    pub async fn read(
        &self,
        stored: &StoredMessage,
        detail: Detail,
    ) -> Result<Option<DeadLetter>, ReadError> {
        // The rare steps are in boxes, so that the usual future is small.
        match self.open(stored.sequence, &stored.header_block, &stored.payload, detail).await {
            Err(ReadError::PartsGone(at)) if Box::pin(self.existing(&[at])).await?.is_empty() => {
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    async fn existing(&self, sequences: &[u64]) -> Result<Vec<u64>, Blocker> {
        absent_if_missing(
            self.broker.existing(&self.namespace.dead_letter_stream(), sequences).await,
        )
    }

    async fn fetch(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        need: Need,
    ) -> Result<Option<StoredMessage>, Blocker> {
        absent_if_missing(self.broker.read_in_turn(stream, lookup, need).await)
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
        payload: &Bytes,
        detail: Detail,
    ) -> Result<DeadLetter, ReadError> {
        let (mut letter, parts) = DeadLetter::decode(header_block, payload, detail)
            .map_err(|problem| ReadError::Unreadable(sequence, problem))?;
        for parts in parts {
            let content = Box::pin(self.join(&parts)).await?;
            parts.field.set(&mut letter, content.ok_or(ReadError::PartsGone(sequence))?);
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
pub fn absent_if_missing<T: Default>(result: Result<T, Blocker>) -> Result<T, Blocker> {
    match result {
        Err(blocker) if blocker.kind == BlockerKind::Missing => Ok(T::default()),
        result => result,
    }
}
