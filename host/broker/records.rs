//! Reads the records of a pipeline's keys.

use super::{Broker, Lookup, StoredMessage};
use crate::model::{Blocker, BlockerKind, Namespace};
use crate::stored::record::{Head, Name, Stored, Subjects, Unreadable};

/// Each try that fails has met a commit, which took away the parts that it was reading.
const MAX_TRIES: usize = 8;

pub struct Records {
    broker: Broker,
    pub stream: String,
    pub subjects: Subjects,
}

impl Records {
    pub fn new(broker: Broker, namespace: &Namespace, pipeline: &str) -> Self {
        let (stream, subjects) =
            (namespace.state_stream(pipeline), Subjects::new(namespace, pipeline));
        Self { broker, stream, subjects }
    }

    pub async fn read(&self, name: Name) -> Result<Option<Stored>, Blocker> {
        for _ in 0..MAX_TRIES {
            let Some(head) = self.last(&self.subjects.head(name)).await? else { return Ok(None) };
            if let Some(stored) = self.open(name, &head).await? {
                return Ok(Some(stored));
            }
        }
        Err(self.unreadable(name, Unreadable::Damaged))
    }

    /// The record that begins with this message, or `None` if its parts have gone since.
    pub async fn open(&self, name: Name, head: &StoredMessage) -> Result<Option<Stored>, Blocker> {
        let (revision, unreadable) = (head.sequence, |why| self.unreadable(name, why));
        let parts = match Head::decode(&head.payload).map_err(unreadable)? {
            Head::Whole(record) => return Ok(Some(Stored { record, revision, has_parts: false })),
            Head::InParts(parts) => parts,
        };
        let mut content = Vec::new();
        for index in 0..parts.count {
            let subject = self.subjects.part(name, parts.hash, index);
            let Some(part) = Box::pin(self.last(&subject)).await? else { return Ok(None) };
            content.extend_from_slice(&part.payload);
        }
        let record = parts.decode(&content).map_err(unreadable)?;
        Ok(Some(Stored { record, revision, has_parts: true }))
    }

    /// Deletes the parts of earlier versions. `before` is the first sequence that a later commit took.
    pub async fn free_parts(&self, name: Name, before: u64) -> Result<(), Blocker> {
        self.broker.purge(&self.stream, &self.subjects.all_parts(name), Some(before)).await
    }

    async fn last(&self, subject: &str) -> Result<Option<StoredMessage>, Blocker> {
        self.broker.stored_message(&self.stream, Lookup::Last { subject }).await
    }

    fn unreadable(&self, name: Name, why: Unreadable) -> Blocker {
        let (subject, stream) = (self.subjects.head(name), &self.stream);
        BlockerKind::Conflict
            .because(format!("the record on `{subject}` in stream {stream} cannot be read: {why}"))
    }
}
