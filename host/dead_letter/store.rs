//! Reads dead letters from the broker.

use std::collections::BTreeMap;

use super::format::{Bulky, Parts};
use super::{DeadLetter, Unreadable};
use crate::broker::{Broker, Lookup, StoredMessage};
use crate::model::{Blocker, BlockerKind, Namespace};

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

    pub async fn get(&self, sequence: u64) -> Result<Option<DeadLetter>, ReadError> {
        match self.fetch(Lookup::Sequence(sequence)).await? {
            Some(stored) => self.open(stored, Detail::Whole).await.map(Some),
            None => Ok(None),
        }
    }

    /// The first letter at or after a sequence, of one pipeline or of any.
    pub async fn next(
        &self,
        from: u64,
        pipeline: Option<&str>,
        detail: Detail,
    ) -> Result<Option<(u64, DeadLetter)>, ReadError> {
        let filter = &self.namespace.dead_letter_subject(pipeline.unwrap_or("*"));
        match self.fetch(Lookup::Next { filter, from }).await? {
            Some(stored) => Ok(Some((stored.sequence, self.open(stored, detail).await?))),
            None => Ok(None),
        }
    }

    async fn fetch(&self, lookup: Lookup<'_>) -> Result<Option<StoredMessage>, Blocker> {
        match self.broker.stored_message(&self.namespace.dead_letter_stream(), lookup).await {
            // No host has run yet.
            Err(blocker) if blocker.kind == BlockerKind::Missing => Ok(None),
            result => result,
        }
    }

    async fn open(&self, stored: StoredMessage, detail: Detail) -> Result<DeadLetter, ReadError> {
        let unreadable = |problem| ReadError::Unreadable(stored.sequence, problem);
        let (mut letter, parts) =
            DeadLetter::decode(&stored.header_block, stored.payload).map_err(unreadable)?;
        for parts in parts {
            if detail == Detail::Whole
                || matches!(parts.field, Bulky::Subject | Bulky::Code | Bulky::Reason)
            {
                let content = self.join(&parts).await?;
                let gone = || {
                    Unreadable(format!(
                        "its parts in stream {} are gone or altered",
                        self.namespace.parts_stream()
                    ))
                };
                parts.field.set(&mut letter, content.ok_or_else(gone).map_err(unreadable)?.into());
            }
        }
        Ok(letter)
    }

    async fn join(&self, parts: &Parts) -> Result<Option<Vec<u8>>, Blocker> {
        let (stream, mut content) = (self.namespace.parts_stream(), Vec::new());
        for index in 0..parts.count {
            let subject = &self.namespace.parts_subject(&format!("{}.{index}", parts.key));
            let Some(part) = self.broker.stored_message(&stream, Lookup::Last { subject }).await?
            else {
                return Ok(None);
            };
            content.extend_from_slice(&part.payload);
        }
        Ok(parts.key.ends_with(&Parts::hash(&content).to_string()).then_some(content))
    }
}
